//! The time after an error or an abort in which no further snapshot is saved.
//!
//! One fault makes NCCL tear down one communicator after another, and each later snapshot would show
//! less of the cause than the first.

use std::time::{Duration, Instant};

const LENGTH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Aftermath {
    start: Option<Instant>,
}

impl Aftermath {
    pub fn includes(&self, now: Instant) -> bool {
        self.start.is_some_and(|start| now.saturating_duration_since(start) < LENGTH)
    }

    /// Notes trouble at `now`, and says whether to save it. Trouble that is not saved does not
    /// prolong the aftermath, or a job that survives frequent errors would never be saved again.
    pub fn admits_trouble(&mut self, now: Instant) -> bool {
        let is_new = !self.includes(now);
        if is_new {
            self.start = Some(now);
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trouble_that_is_not_saved_does_not_prolong_the_aftermath() {
        let (start, mut aftermath) = (Instant::now(), Aftermath::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        let saved = (0..30).step_by(4).filter(|&seconds| aftermath.admits_trouble(at(seconds)));
        assert_eq!(Vec::from_iter(saved), [0, 12, 24]);
        assert_eq!([33, 34].map(|seconds| aftermath.includes(at(seconds))), [true, false]);
    }
}
