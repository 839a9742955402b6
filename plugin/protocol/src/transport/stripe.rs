//! Cutting a message into stripes, and choosing the least loaded lanes for them.

use super::config::Config;
use super::lanes::{Lanes, each_bit, first_from};
use super::load::Load;

/// LL128 reads lines of this size while they land, so none is split between two writes.
const LINE_BYTES: u32 = 128;
/// A rail keeps its turn until it is this far behind, so that chance does not skew the shares.
const SLACK_STRIPES: u64 = 4;

/// How a message is cut.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cut {
    pub count: u8,
    /// The length of each stripe but the last, and of the last.
    share: u32,
    last: u32,
}

impl Cut {
    #[inline(always)]
    fn new(len: u32, count: u32) -> Self {
        let share = len / count / LINE_BYTES * LINE_BYTES;
        Self { count: count as u8, share, last: len - share * (count - 1) }
    }

    /// The offset and the length of a stripe.
    #[inline(always)]
    pub fn stripe(self, index: u8) -> (u32, u32) {
        let len = if index + 1 == self.count { self.last } else { self.share };
        (self.share * u32::from(index), len)
    }
}

/// Cuts `len` bytes, at least one, and gives a bit for the lane of each stripe. Lanes of about equal
/// load take turns, which `turn` remembers.
#[inline(always)]
pub fn plan(config: &Config, len: u32, lanes: &mut Lanes, load: &Load, turn: &mut u8) -> (Cut, u8) {
    let usable = match config.threaded_bytes {
        None => lanes.for_message(),
        Some(least) if len < least => 1,
        Some(_) => lanes.select(|lane| lane.local > 0),
    };
    let most = len / config.min_stripe_bytes.max(LINE_BYTES);
    if most <= 1 {
        return (Cut::new(len, 1), pick(len, lanes, load, usable, turn));
    }
    if most >= usable.count_ones() {
        return (Cut::new(len, usable.count_ones()), usable);
    }
    let add = |taken: u8, _| taken | pick(len / most, lanes, load, usable & !taken, turn);
    (Cut::new(len, most), (0..most).fold(0, add))
}

/// The bit of the first of the `usable` lanes, from `turn` on, that is not far behind.
#[inline(always)]
fn pick(len: u32, lanes: &Lanes, load: &Load, usable: u8, turn: &mut u8) -> u8 {
    let slack = u64::from(len) * SLACK_STRIPES;
    let bytes = |lane| load.rail(lanes.get(lane).local).bytes;
    let mut lane = first_from(*turn, usable);
    if bytes(lane) >= slack {
        let limit = bytes(lightest(lanes, load, usable)) + slack;
        let near = lanes.select(|lane| load.rail(lane.local).bytes < limit);
        lane = first_from(*turn, usable & near);
    }
    *turn = lane + 1;
    1 << lane
}

/// The least loaded of the `usable` lanes.
pub fn lightest(lanes: &Lanes, load: &Load, usable: u8) -> u8 {
    each_bit(usable).min_by_key(|&lane| load.rail(lanes.get(lane).local).bytes).unwrap_or(0)
}
