//! How the thread tells its owner which jobs have taken effect.
//!
//! `tests/loom` checks this file, by compiling it with loom's types as `super::atomic`.

use super::atomic::{AtomicU64, Ordering};

/// The count of finished jobs. Jobs finish in order, so the count is also the ticket of the last
/// finished job.
#[derive(Debug, Default)]
pub(super) struct Tickets(AtomicU64);

impl Tickets {
    /// Publishes that `jobs` more jobs have finished with their memory.
    pub fn complete(&self, jobs: u64) {
        self.0.fetch_add(jobs, Ordering::Release);
    }

    /// The ticket of the last finished job. The caller may read what the jobs up to that one wrote,
    /// and overwrite what they read.
    #[inline]
    pub fn completed(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}
