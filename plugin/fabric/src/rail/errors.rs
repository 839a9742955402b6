//! Reading error entries, and finding out which operation or peer each one concerns.

use std::ffi::{c_char, c_void};
use std::ptr;

use libfabric_sys as sys;

use super::contexts::Role;
use super::{Rail, Trouble};
use crate::fid::call;
use crate::library::text;
use crate::status::Status;
use crate::{Error, Profile};

/// The most entries that one call of `check_events` takes from the event queue.
const EVENTS_PER_LOOK: usize = 1024;

/// What an error concerns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Subject {
    /// Our operation that has this context.
    Context(usize),
    /// One peer, which the provider does not name.
    SomePeer,
    Rail,
}

/// An error entry, and room for the fields that newer libraries may add.
#[derive(Default)]
#[repr(C)]
struct Padded<T>(T, [u64; 8]);

/// The context of the operation that has failed, or null if the entry's context is left over from
/// another operation.
fn context_of(entry: &sys::fi_cq_err_entry, profile: &Profile) -> *mut c_void {
    let is_stale = if entry.flags & (sys::FI_REMOTE_WRITE | sys::FI_REMOTE_READ) != 0 {
        !profile.writes_name_receives
    } else {
        // Our own writes are never empty on EFA, so each has a buffer.
        profile.handshakes_borrow_contexts
            && entry.flags & sys::FI_WRITE != 0
            && entry.buf.is_null()
    };
    if is_stale { ptr::null_mut() } else { entry.op_context }
}

impl<T> Rail<T> {
    /// The next error entry, if there is one. Its data is valid until the queue is read again.
    fn next_error_entry(&mut self) -> Result<Option<sys::fi_cq_err_entry>, Error> {
        let mut padded = Padded::<sys::fi_cq_err_entry>::default();
        // SAFETY: the entry is zeroed, and at least as large as the library's.
        let status = unsafe { call!(self.cq, ops.readerr((&raw mut padded).cast(), 0)) };
        if status != -sys::FI_EAGAIN as isize {
            self.library.check("fi_cq_readerr", status)?;
        }
        Ok((status > 0).then_some(padded.0))
    }
}

impl<T> Drop for Rail<T> {
    fn drop(&mut self) {
        self.sweeper.find_accepted();
        // From libfabric 2.3.1, a read of `efa-direct`'s queue that meets an error behind some
        // successes leaves the NIC's poll open until that error is taken. Closing an endpoint
        // meanwhile would use freed memory, or spin on a lock that this thread holds.
        if self.profile.direct {
            // Reading errors takes no new completions from the NIC, so the loop ends.
            while let Ok(Some(_)) = self.next_error_entry() {}
        }
    }
}

impl<T: Copy + Default> Rail<T> {
    #[cold]
    #[inline(never)]
    pub(super) fn take_error(&mut self) -> Option<Box<Trouble<T>>> {
        match self.batch.error.take()? {
            (Subject::Context(context), error) => self.contexts.fail(context, Some(error)),
            (Subject::SomePeer, error) => Some(Trouble::Unattributed(*error).into()),
            (Subject::Rail, error) => Some(Trouble::Broken(*error).into()),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn on_poll_error(&mut self, status: isize) {
        // No later poll may take another error before this one has been reported.
        self.batch.pending = true;
        let error = if status == -(sys::FI_EAVAIL as isize) {
            self.read_error().unwrap_or_else(|error| Some((Subject::Rail, error)))
        } else {
            Some((Subject::Rail, self.library.error("fi_cq_readfrom", status)))
        };
        self.batch.error = error.map(|(subject, error)| (subject, error.into()));
    }

    /// Takes an error entry, and returns the error with its subject. Returns `None` if there is
    /// nothing to report.
    fn read_error(&mut self) -> Result<Option<(Subject, Error)>, Error> {
        let Some(entry) = self.next_error_entry()? else { return Ok(None) };
        let pointer = context_of(&entry, &self.profile);
        if self.profile.may_repeat_errors
            && self.contexts.role_of_unposted(pointer) == Some(Role::Transfer)
        {
            // The entry is for one more packet of a transfer that has failed already. With each
            // such entry the provider unlinks that transfer from its list again, so later writes
            // may never be sent.
            let mut error = self.error_of("a transfer with a peer", entry.err, entry.prov_errno);
            error.text += "; before 2.3.1, libfabric cannot go on with other peers after that";
            return Ok(Some((Subject::Rail, error)));
        }
        let found = self.contexts.find(pointer).map(|(index, context)| (index, context.role));
        let operation = match found {
            Some((_, Role::Send)) => "a send",
            Some((_, Role::Transfer)) => "an RDMA transfer",
            None if self.profile.efa => "a transfer with a peer",
            _ => "a receive",
        };
        let (mut error, status) =
            (self.error_of(operation, entry.err, entry.prov_errno), entry.prov_errno);
        if self.profile.efa {
            error.text += &format!(" (status {status}: {})", self.explain(&entry));
            // Before libfabric 2.4, `connect` cannot see that the ends differ in whether writes use
            // up receives.
            if Status(status) == Status::FEATURE_MISMATCH {
                error.text += "; set WEFT_DISABLE_UNSOLICITED_WRITE=1 on all hosts";
            }
        }
        let subject = match found {
            Some((index, role)) if !role.is_receive() => Subject::Context(index),
            // `efa-direct` has no connections to lose, so a receive is cancelled only if its queue
            // pair has failed.
            Some(_) if self.profile.direct && entry.err == sys::FI_ECANCELED => Subject::Rail,
            // The NIC has refused a peer's write, and the writer has an error of its own.
            None if self.profile.keys_fence_writes && !Status(status).ends_queue_pair() => {
                log::debug!("{}: {error}", self.name);
                return Ok(None);
            }
            // A peer's write or a handshake has failed here, and the peer may never know.
            None if self.profile.efa => self.subject_without_context(Status(status)),
            // An incoming packet was too long, or its sender went away. The rail goes on receiving
            // from others.
            _ => {
                log::debug!("{}: {error}", self.name);
                found.into_iter().for_each(|(index, _)| self.repost(index));
                return Ok(None);
            }
        };
        Ok(Some((subject, error)))
    }

    fn subject_without_context(&self, status: Status) -> Subject {
        let spares_others = self.profile.has_own_protocol && status.concerns_one_peer();
        if spares_others { Subject::SomePeer } else { Subject::Rail }
    }

    /// The error for the `err` and `prov_errno` of an entry.
    fn error_of(&self, operation: &'static str, code: i32, status: i32) -> Error {
        let by_status = Status(status).code().filter(|_| self.profile.efa);
        self.library.error(operation, by_status.unwrap_or(code) as isize)
    }

    fn explain(&self, entry: &sys::fi_cq_err_entry) -> String {
        let mut buffer = [0 as c_char; 512];
        let cq = self.cq.as_ptr();
        // SAFETY: the entry is the last one read, so its data is still valid. The last byte of the
        // buffer stays 0, and the result is null, that buffer or another C string.
        unsafe {
            let Some(strerror) = (*cq).ops.as_ref().and_then(|ops| ops.strerror) else {
                return String::new();
            };
            text(strerror(
                cq,
                entry.prov_errno,
                entry.err_data,
                buffer.as_mut_ptr(),
                buffer.len() - 1,
            ))
        }
    }

    /// Looks in the event queue for errors that belong to no operation of ours. The worst of them
    /// is then reported as a [`Trouble`].
    pub fn check_events(&mut self) {
        let Some(eq) = self.eq.as_ref().filter(|_| self.batch.error.is_none()) else { return };
        // A peer that dies leaves one entry for each of its writes that was under way.
        for _ in 0..EVENTS_PER_LOOK {
            let mut padded = Padded::<sys::fi_eq_err_entry>::default();
            // SAFETY: the entry is zeroed, and at least as large as the library's.
            if unsafe { call!(eq, ops.readerr((&raw mut padded).cast(), 0)) } <= 0 {
                break;
            }
            let sys::fi_eq_err_entry { err, prov_errno, .. } = padded.0;
            let subject = self.subject_without_context(Status(prov_errno));
            let operation =
                if subject == Subject::Rail { "the provider" } else { "a transfer with a peer" };
            let mut error = self.error_of(operation, err, prov_errno);
            let hint = if error.is_exhaustion() { "; check `ulimit -l`" } else { "" };
            error.text += &format!(" (status {prov_errno}){hint}");
            (self.batch.error, self.batch.pending) = (Some((subject, error.into())), true);
            if subject == Subject::Rail {
                break;
            }
        }
    }

    /// Handles a completion for a context that is not posted. If the context is a receive's, two
    /// packets have landed in its buffer and one of them is lost, which nothing else would ever
    /// show.
    #[cold]
    #[inline(never)]
    pub(super) fn on_unposted(&mut self, context: *mut c_void) -> Option<Box<Trouble<T>>> {
        self.contexts.role_of_unposted(context).filter(|role| role.is_receive())?;
        let text = "one receive has completed twice, so a packet is lost; this is a bug in Weft or in libfabric";
        Some(Trouble::Broken(Error::invalid("fi_recv", text)).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Version;
    use crate::profile::Advertised;

    const SOMETHING: *mut c_void = ptr::without_provenance_mut(64);

    fn is_believed(fabric: &str, version: Version, flags: u64, buf: *mut c_void) -> bool {
        let info = Advertised { provider: "efa", fabric, ..Advertised::default() };
        let entry =
            sys::fi_cq_err_entry { op_context: SOMETHING, flags, buf, ..Default::default() };
        context_of(&entry, &Profile::new(&info, version)) == SOMETHING
    }

    #[test]
    fn a_peers_failed_transfer_names_a_context_only_on_efa_direct() {
        for flags in [sys::FI_REMOTE_WRITE, sys::FI_REMOTE_READ] {
            assert!(!is_believed("efa", Version(1, 22), sys::FI_RMA | flags, SOMETHING));
        }
        assert!(is_believed("efa-direct", Version(2, 6), sys::FI_REMOTE_WRITE, ptr::null_mut()));
    }

    #[test]
    fn a_failed_handshake_of_an_old_libfabric_is_not_taken_for_a_write_of_ours() {
        let write = sys::FI_RMA | sys::FI_WRITE;
        assert!(!is_believed("efa", Version(1, 20), write, ptr::null_mut()));
        assert!(is_believed("efa", Version(1, 20), write, SOMETHING));
        // `efa-direct` never gives the buffer.
        assert!(is_believed("efa-direct", Version(2, 1), write, ptr::null_mut()));
    }
}
