//! How a thread sleeps without missing work, while those who give it work seldom make a system call.
//!
//! `tests/loom` checks this file, by compiling it with loom's types as `crate::atomic`.

use crate::atomic::{AtomicBool, Ordering, fence};

/// Whether one thread is asleep, or about to be.
///
/// Each side stores, fences, and then loads what the other stores. So either the sleeper sees the
/// work, or the waker sees the sleeper.
#[derive(Default)]
pub(super) struct Sleeper {
    asleep: AtomicBool,
}

impl Sleeper {
    /// Call this after publishing work. It calls `ring` if the thread may have missed that work.
    #[inline]
    pub fn wake(&self, ring: impl FnOnce()) {
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            ring();
        }
    }

    /// Runs `wait`, which must look for work and block only if there is none. A `ring` must end the
    /// blocking even if it came first, as a write to an eventfd does.
    pub fn sleep<T>(&self, wait: impl FnOnce() -> T) -> T {
        // Plain stores would do for these swaps. But loom does not order a store against another
        // thread's swap, and then reports a lost wake-up that the memory model forbids.
        self.asleep.swap(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let outcome = wait();
        self.asleep.swap(false, Ordering::Relaxed);
        outcome
    }
}
