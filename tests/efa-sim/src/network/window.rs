//! Host memory to which, in the fast mode, an initiator writes directly.
//!
//! That mode has no thread, yet a program may watch a mailbox without reading any CQ. So a process
//! lists its writable regions, and a small write without CQ data is placed by its initiator.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{Network, ProcessId};

const SLOTS: usize = 1024;

#[repr(C)]
struct Window {
    /// Zero if the slot is free.
    key: AtomicU32,
    start: AtomicU64,
    len: AtomicU64,
}

/// One process's regions, each in the slot that its key picks.
#[repr(C)]
pub struct Windows([Window; SLOTS]);

impl Windows {
    pub fn has_room_for(&self, key: u32) -> bool {
        self.slot(key).key.load(Relaxed) == 0
    }

    /// Lists a region, unless its slot is taken.
    pub fn open(&self, key: u32, start: u64, len: usize) {
        if self.has_room_for(key) {
            let window = self.slot(key);
            window.start.store(start, Relaxed);
            window.len.store(len as u64, Relaxed);
            window.key.store(key, Release);
        }
    }

    pub fn close(&self, key: u32) {
        let _ = self.slot(key).key.compare_exchange(key, 0, Release, Relaxed);
    }

    pub(super) fn close_all(&self) {
        self.0.iter().map(|window| window.key.load(Relaxed)).for_each(|key| self.close(key));
    }

    pub fn covers(&self, key: u32, address: u64, len: usize) -> bool {
        let window = self.slot(key);
        let room = || {
            window.len.load(Relaxed).checked_sub(address.checked_sub(window.start.load(Relaxed))?)
        };
        key != 0 && window.key.load(Acquire) == key && room().is_some_and(|room| len as u64 <= room)
    }

    fn slot(&self, key: u32) -> &Window {
        &self.0[key as usize % SLOTS]
    }
}

impl Network {
    /// Writes into a window of another process, or of this one.
    pub(crate) fn write_window(
        &self,
        owner: ProcessId,
        address: u64,
        bytes: &[u8],
    ) -> io::Result<()> {
        let iovec = |start: u64| libc::iovec { iov_base: start as *mut _, iov_len: bytes.len() };
        let (local, remote) = (iovec(bytes.as_ptr() as u64), iovec(address));
        // SAFETY: the local bytes are only read, and their owner has registered the remote ones.
        match unsafe { libc::process_vm_writev(self.pid(owner) as i32, &local, 1, &remote, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}
