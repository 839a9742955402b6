//! A failed libfabric call or operation.

use libfabric_sys as sys;

/// The call that forbids the provider to copy with CUDA.
pub(crate) const FORBIDDING_CUDA: &str = "fi_setopt(FI_OPT_CUDA_API_PERMITTED)";

/// What failed, and libfabric's words for why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {text}")]
pub struct Error {
    /// The libfabric function, or the kind of operation.
    pub call: &'static str,
    /// A positive `FI_E*` number.
    pub code: i32,
    /// The cause.
    pub text: String,
}

impl Error {
    /// An error that Weft has found itself, with the code `FI_EINVAL`.
    pub fn invalid(call: &'static str, text: impl Into<String>) -> Self {
        Self { call, code: sys::FI_EINVAL, text: text.into() }
    }

    /// The failure of a system call.
    pub fn of_system(call: &'static str, error: &std::io::Error) -> Self {
        Self { call, code: error.raw_os_error().unwrap_or(0), text: error.to_string() }
    }

    /// Whether the peer or the path to it is at fault, rather than this host.
    pub fn is_remote(&self) -> bool {
        matches!(
            self.code,
            sys::FI_ECANCELED
                | sys::FI_ECONNABORTED
                | sys::FI_ECONNREFUSED
                | sys::FI_ECONNRESET
                | sys::FI_EHOSTDOWN
                | sys::FI_EHOSTUNREACH
                | sys::FI_EKEYREJECTED
                | sys::FI_ENETUNREACH
                | sys::FI_ENOTCONN
                | sys::FI_EREMOTEIO
                | sys::FI_ESHUTDOWN
                | sys::FI_ETIMEDOUT
                | libc::EPIPE
        )
    }

    /// Whether a NIC has timed out, so that the fault may lie with one path and not with the peer.
    pub fn is_timeout(&self) -> bool {
        matches!(self.code, sys::FI_ECONNABORTED | sys::FI_EHOSTUNREACH | sys::FI_ETIMEDOUT)
    }

    /// The most common cause of this error, in words for the user.
    pub fn likely_cause(&self) -> Option<&'static str> {
        match self.code {
            sys::FI_EHOSTUNREACH => Some(
                "the peer has never answered; on EFA, the security group must allow all traffic to and from itself; if it does, the process has probably ended, or this NIC is down",
            ),
            sys::FI_EKEYREJECTED => Some(
                "the peer has probably aborted the communicator, and so closed the memory that the transfer names",
            ),
            _ if self.is_timeout() => Some(
                "this NIC, the peer's host or the path between them has probably failed, or the peer's process has ended",
            ),
            _ if self.is_remote() => Some(
                "the peer's process has probably ended, or has aborted the communicator; on tcp, a connection may have been reset",
            ),
            _ => None,
        }
    }

    /// Whether EFA has refused to do without CUDA's copies, because it has found that the NIC
    /// cannot reach a GPU.
    pub fn is_gpu_unreachable(&self) -> bool {
        self.call == FORBIDDING_CUDA && self.code == sys::FI_EOPNOTSUPP
    }

    /// Whether libfabric was built without what was asked of it, or is too old for it.
    pub fn is_unimplemented(&self) -> bool {
        self.code == sys::FI_ENOSYS
    }

    /// Whether the NIC or the process has run out of something.
    pub fn is_exhaustion(&self) -> bool {
        matches!(self.code, sys::FI_ENOMEM | sys::FI_ENOSPC | sys::FI_EMFILE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A local NIC that is down gives the same statuses as a peer that is down.
    #[test]
    fn every_timeout_names_the_local_nic_among_its_causes() {
        for code in [sys::FI_ECONNABORTED, sys::FI_EHOSTUNREACH, sys::FI_ETIMEDOUT] {
            let cause = Error { call: "a send", code, text: String::new() }.likely_cause();
            assert!(cause.is_some_and(|cause| cause.contains("this NIC")), "{code}: {cause:?}");
        }
    }

    /// EFA may report a killed peer by any of these.
    #[test]
    fn every_remote_error_names_a_dead_process_among_its_causes() {
        for code in [sys::FI_ECONNABORTED, sys::FI_EHOSTUNREACH, sys::FI_ENOTCONN] {
            let cause = Error { call: "a send", code, text: String::new() }.likely_cause();
            assert!(cause.is_some_and(|cause| cause.contains("process")), "{code}: {cause:?}");
        }
    }
}
