//! How others see that the thread is stuck.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Times a [`Mover`](super::Mover)'s present batch. Its clones show the same.
#[derive(Clone, Debug, Default)]
pub struct Stopwatch(Arc<Mutex<Option<Instant>>>);

impl Stopwatch {
    /// For how long the batch has been under way, if one is. It never waits for the driver.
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
