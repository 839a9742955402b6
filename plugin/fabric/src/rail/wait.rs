//! Sleeping until a rail has something to do.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};

use libfabric_sys as sys;

use super::Rail;
use crate::Error;
use crate::fid::call;

impl<T: Copy + Default> Rail<T> {
    /// A descriptor that turns readable when the rail needs a poll, once [`Self::may_sleep`] has
    /// returned true. The rail must have been opened as `waitable`.
    pub fn doorbell(&self) -> Result<OwnedFd, Error> {
        const CALL: &str = "fi_control(FI_GETWAIT)";
        let mut fd: c_int = -1;
        // SAFETY: the wait object of such a queue is one descriptor, for which there is room.
        self.library.check(CALL, unsafe {
            call!(self.cq.fid(), ops.control(sys::FI_GETWAIT as c_int, (&raw mut fd).cast()))
        })?;
        if fd < 0 {
            return Err(Error::invalid(CALL, "it gave no descriptor"));
        }
        // SAFETY: the descriptor is open for as long as the completion queue is.
        let copy = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
        copy.map_err(|error| Error::of_system("dup", &error))
    }

    /// Whether the rail needs no poll until its [doorbell](Self::doorbell) turns readable.
    pub fn may_sleep(&mut self) -> bool {
        let mut queue = self.cq.fid().as_ptr();
        let _alone = self.domain.control.lock();
        // SAFETY: the list has one open queue of this fabric.
        unsafe { call!(self.domain.fabric, ops.trywait(&raw mut queue, 1)) == 0 }
    }
}
