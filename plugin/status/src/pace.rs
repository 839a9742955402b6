//! When the next snapshot is due. The pause after a snapshot is in proportion to what it cost, so
//! neither the size of a job nor the number of readers can raise the share of time that snapshots
//! take.

use std::time::{Duration, Instant};

/// The shortest pause as a multiple of the last snapshot's cost: first when a reader waits, and
/// then when none does.
const ASKED: u32 = 200;
const UNASKED: u32 = 2000;
/// The shortest pause when no reader waits. Snapshots then serve only to leave a recent one behind
/// if the process is stopped.
const UNASKED_REST: Duration = Duration::from_secs(1);

/// The schedule of one process's snapshots.
pub struct Pace {
    last: Instant,
    cost: Duration,
    is_asked: bool,
}

impl Pace {
    /// Starts the schedule of a process that has posted nothing until `now`.
    pub fn new(now: Instant) -> Self {
        Self { last: now, cost: Duration::ZERO, is_asked: false }
    }

    /// Whether to take a snapshot now. A reader's request stands until it is answered.
    pub fn is_due(&mut self, now: Instant, is_asked: bool) -> bool {
        self.is_asked |= is_asked;
        let rest = match self.is_asked {
            true => self.least_rest(),
            false => (self.cost * UNASKED).max(UNASKED_REST),
        };
        now.duration_since(self.last) >= rest
    }

    /// The pause after the last snapshot, if a reader waits.
    pub fn least_rest(&self) -> Duration {
        self.cost * ASKED
    }

    /// Records a snapshot that was finished at `now`.
    pub fn on_taken(&mut self, now: Instant, cost: Duration) {
        *self = Self { cost, ..Self::new(now) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many snapshots are taken in 1000 s, if each costs `cost_us`.
    fn taken(cost_us: u64, is_asked: impl Fn(u32) -> bool) -> usize {
        let start = Instant::now();
        let mut pace = Pace::new(start);
        let turns = (1..=20_000).filter(|&turn| {
            let now = start + turn * Duration::from_millis(50);
            let is_due = pace.is_due(now, is_asked(turn));
            is_due.then(|| pace.on_taken(now, Duration::from_micros(cost_us))).is_some()
        });
        turns.count()
    }

    #[test]
    fn cheap_snapshots_come_each_second_and_on_every_request() {
        assert_eq!(taken(100, |_| false), 1000);
        assert_eq!(taken(100, |_| true), 20_000);
    }

    #[test]
    fn dear_snapshots_take_a_fixed_share_of_the_time() {
        assert_eq!(taken(50_000, |_| false), 10);
        assert_eq!(taken(50_000, |_| true), 100);
    }

    #[test]
    fn a_request_that_comes_too_soon_is_answered_later() {
        assert_eq!(taken(1_000_000, |_| false), 1);
        assert_eq!(taken(1_000_000, |turn| turn == 30), 2);
    }
}
