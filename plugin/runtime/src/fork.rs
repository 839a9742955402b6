//! What the child of a `fork` must leave alone, and descriptors that it does not keep open.
//!
//! A data loader may outlive the rank that forked it. If it held that rank's keepalive sockets, the
//! rank's peers would never learn of its death.

use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The process that has ports open, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Records whether this process has ports open.
pub(crate) fn set_has_ports(has_ports: bool) {
    OWNER.store(if has_ports { std::process::id() } else { 0 }, Ordering::Relaxed);
}

/// Whether the open ports are a parent's. A child has none of the parent's threads, and may find
/// their locks held.
pub(crate) fn is_child() -> bool {
    ![0, std::process::id()].contains(&OWNER.load(Ordering::Relaxed))
}

/// A bit for each descriptor that a child must not keep, up to Linux's usual limit. They are
/// atomics because the fork handler can take no lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

pub(crate) struct Uninherited<T: AsRawFd>(T);

impl<T: AsRawFd> Uninherited<T> {
    pub fn new(owner: T) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler has no preconditions, and this library is never unmapped.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(disown)) });
        let this = Self(owner);
        this.mark(AtomicU64::fetch_or, 0);
        this
    }

    fn mark(&self, change: fn(&AtomicU64, u64, Ordering) -> u64, flip: u64) {
        let fd = self.0.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(fd / 64) {
            change(word, (1 << (fd % 64)) ^ flip, Ordering::SeqCst);
        }
    }
}

impl<T: AsRawFd> std::ops::Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        self.mark(AtomicU64::fetch_and, u64::MAX);
    }
}

/// Runs in the child. Replaces each marked descriptor with `/dev/null`, so that its number stays taken.
extern "C" fn disown() {
    for (index, word) in
        MARKED.iter().enumerate().filter(|(_, word)| word.load(Ordering::SeqCst) != 0)
    {
        let bits = word.swap(0, Ordering::SeqCst);
        // SAFETY: these calls are allowed after a fork, and touch only descriptors that are ours.
        unsafe {
            let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
            for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                libc::dup3(null, (index * 64 + bit) as i32, libc::O_CLOEXEC);
            }
            libc::close(null);
        }
    }
}
