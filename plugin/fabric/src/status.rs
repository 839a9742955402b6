//! The statuses with which EFA ends an operation, as `prov_errno` has them.
//!
//! A status means the same in every libfabric, but the `err` beside it does not: `err` is always
//! `FI_EIO` before 1.22, and 1.22 gives status 13 the `err` that later versions give status 15.

use libfabric_sys as sys;

/// A `prov_errno` of the efa provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(pub i32);

impl Status {
    /// Our own queue pair or address handle went away under the operation.
    const FLUSHED: Self = Self(1);
    const INTERNAL_ERROR: Self = Self(2);
    /// The target has no such region, most often because it has closed it.
    const BAD_REMOTE_ADDRESS: Self = Self(7);
    const RESET_BY_PEER: Self = Self(8);
    const NO_SUCH_QUEUE_PAIR: Self = Self(9);
    const BAD_ANSWER: Self = Self(12);
    const UNRESPONSIVE: Self = Self(13);
    const UNKNOWN_TO_PEER: Self = Self(14);
    const UNREACHABLE: Self = Self(15);
    /// The ends differ in whether writes use up receives.
    pub const FEATURE_MISMATCH: Self = Self(18);
    /// The `efa` fabric's own numbers for `UNRESPONSIVE`, after its handshake and before it.
    const SILENT_AFTER_HANDSHAKE: Self = Self(4124);
    const SILENT_BEFORE_HANDSHAKE: Self = Self(4126);

    /// The `FI_E*` number for this status, if the status tells where the fault lies.
    pub fn code(self) -> Option<i32> {
        match self {
            Self::FLUSHED => Some(sys::FI_EIO),
            Self::BAD_REMOTE_ADDRESS => Some(sys::FI_EKEYREJECTED),
            Self::RESET_BY_PEER
            | Self::UNRESPONSIVE
            | Self::SILENT_AFTER_HANDSHAKE
            | Self::SILENT_BEFORE_HANDSHAKE => Some(sys::FI_ECONNABORTED),
            Self::NO_SUCH_QUEUE_PAIR | Self::UNKNOWN_TO_PEER => Some(sys::FI_ENOTCONN),
            Self::BAD_ANSWER => Some(sys::FI_EREMOTEIO),
            Self::UNREACHABLE => Some(sys::FI_EHOSTUNREACH),
            _ => None,
        }
    }

    /// Whether the failure concerns one peer, and leaves the endpoint working for the others.
    pub fn concerns_one_peer(self) -> bool {
        self != Self::FLUSHED && self.code().is_some()
    }

    /// Whether our own queue pair has failed.
    pub fn ends_queue_pair(self) -> bool {
        matches!(self, Self::FLUSHED | Self::INTERNAL_ERROR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn error(status: i32) -> Error {
        Error { call: "a send", code: Status(status).code().unwrap(), text: String::new() }
    }

    #[test]
    fn only_a_peer_that_never_answered_draws_the_hint_about_security_groups() {
        for status in [8, 13, 15, 4124, 4126] {
            assert!(error(status).is_timeout(), "{status}");
            let cause = error(status).likely_cause().unwrap();
            assert_eq!(cause.contains("security group"), status == 15, "{status}");
        }
    }

    #[test]
    fn flushed_work_is_not_blamed_on_the_peer() {
        assert!(!error(1).is_remote() && !Status(1).concerns_one_peer());
        assert!(error(9).is_remote() && Status(9).concerns_one_peer());
    }
}
