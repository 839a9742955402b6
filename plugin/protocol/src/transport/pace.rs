//! How fast a lane is.
//!
//! Avoiding a good rail costs far more than using a slow one. So a lane is compared with the median
//! of the others, and is slow only if many of its writes in a row were late.

/// Smaller writes say more about latency than about speed.
pub const MIN_TIMED_BYTES: u32 = 32 << 10;
/// How many writes a pace is the average of, and how many must be late in a row for a lane to be slow.
pub const WRITES: u8 = 16;
/// How many writes in a row must be on time for a lane to be fast again.
const RECOVERY_WRITES: u8 = 2;
/// How many times the usual time makes a write late.
const SLOW_FACTOR: f32 = 4.0;
/// More than a healthy round trip takes.
const ROUND_TRIP_MICROS: f32 = 100.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// Decaying sums of the times and the lengths of the lane's writes.
    micros: f32,
    bytes: f32,
    last_done: u32,
    /// How many writes in a row have contradicted `is_slow`.
    streak: u8,
    pub is_slow: bool,
}

impl Pace {
    /// `None` until a write has been timed.
    pub fn micros_per_byte(&self) -> Option<f32> {
        (self.bytes > 0.0).then(|| self.micros / self.bytes)
    }

    /// Compares the time for which a write had the lane to itself with the `usual` microseconds a
    /// byte of the other lanes. Returns whether the write was late.
    pub fn on_write(&mut self, len: u32, posted: u32, now: u32, usual: Option<f32>) -> bool {
        let since_posted = now.wrapping_sub(posted);
        let since_last = if self.bytes > 0.0 { now.wrapping_sub(self.last_done) } else { u32::MAX };
        // A write that found the lane idle also took a round trip, which a pipeline hides.
        let latency = if since_posted <= since_last { ROUND_TRIP_MICROS } else { 0.0 };
        let (busy, len) = (since_posted.min(since_last) as f32, len as f32);
        let kept = 1.0 - 1.0 / f32::from(WRITES);
        (self.micros, self.bytes) = (self.micros * kept + busy, self.bytes * kept + len);
        self.last_done = now;

        let Some(usual) = usual else { return false };
        let is_late = busy > latency + SLOW_FACTOR * usual * len;
        self.streak = if is_late == self.is_slow { 0 } else { self.streak + 1 };
        if self.streak == if self.is_slow { RECOVERY_WRITES } else { WRITES } {
            *self = Self { micros: busy, bytes: len, last_done: now, streak: 0, is_slow: is_late };
        }
        is_late
    }
}
