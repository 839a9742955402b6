//! Lets other threads see that the mover's thread is stuck.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Times the batch that a [`Mover`](super::Mover) is working on. Clones share one clock.
#[derive(Clone, Debug, Default)]
pub struct Stopwatch(Arc<Mutex<Option<Instant>>>);

impl Stopwatch {
    /// How long the current batch has been running, or `None` between batches. This call never
    /// waits for the driver.
    pub fn elapsed(&self) -> Option<Duration> {
        self.0.lock().map(|start| start.elapsed())
    }

    pub(super) fn time<T>(&self, batch: impl FnOnce() -> T) -> T {
        *self.0.lock() = Some(Instant::now());
        let outcome = batch();
        *self.0.lock() = None;
        outcome
    }
}
