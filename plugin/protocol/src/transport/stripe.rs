//! Cutting a message into stripes, and choosing the least loaded lanes for them.

use super::lanes::{Lanes, each_bit, first_from};
use super::load::Load;

/// LL128 reads lines of this size while they land, so none is split between two writes.
const LINE_BYTES: u32 = 128;
/// A rail keeps its turn until it is this far behind, so that chance does not skew the shares.
const SLACK_STRIPES: u64 = 4;

/// The `min_stripe_bytes` and the `threaded_bytes` of a [`Config`](super::Config).
pub type Sizes = (u32, Option<u32>);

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
pub fn plan(sizes: Sizes, len: u32, lanes: &mut Lanes, load: &Load, turn: &mut u8) -> (Cut, u8) {
    let (min_stripe_bytes, threaded_bytes) = sizes;
    let usable = match threaded_bytes {
        None => lanes.for_message(),
        Some(least) if len < least => 1,
        Some(_) => lanes.select(|lane| lane.local > 0),
    };
    let most = len / min_stripe_bytes.max(LINE_BYTES);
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives a function that plans a message of some length, on so many `rails` with that `load`.
    fn planner(sizes: Sizes, rails: usize, load: Load) -> impl FnMut(u32) -> (Cut, u8) {
        let (mut lanes, mut turn) = (Lanes::default(), 0);
        lanes.extend(rails, (rails, rails), false);
        move |len| plan(sizes, len, &mut lanes, &load, &mut turn)
    }

    #[test]
    fn stripes_cover_the_message_on_line_bounds() {
        for (least, rails) in
            [0, 200, 128 << 10].into_iter().flat_map(|it| (1..=8).map(move |n| (it, n)))
        {
            let mut plan = planner((least, None), rails, Load::default());
            for len in (1..3000).chain((12..=30).flat_map(|bits| [(1 << bits) - 1, 1 << bits])) {
                let ((cut, lanes), mut end) = (plan(len), 0);
                for (offset, len) in (0..cut.count).map(|index| cut.stripe(index)) {
                    assert!(offset == end && offset % 128 == 0 && len > 0);
                    assert!(cut.count == 1 || len >= least / 128 * 128);
                    end += len;
                }
                assert_eq!((end, lanes.count_ones()), (len, cut.count.into()));
            }
        }
    }

    #[test]
    fn idle_rails_take_turns_and_a_loaded_one_is_passed_over() {
        let mut load = Load::default();
        load.rail_mut(0).bytes = 1000;
        let lanes = [100; 6].map(planner((1024, None), 4, load)).map(|(_, lanes)| lanes);
        assert_eq!(lanes, [2, 4, 8, 2, 4, 8]);
    }

    #[test]
    fn with_threads_the_first_rail_takes_the_small_messages_and_no_others() {
        let plans =
            [511, 511, 512, 512, 512, 1 << 20].map(planner((1024, Some(512)), 3, Load::default()));
        assert_eq!(plans.map(|(_, lanes)| lanes), [1, 1, 2, 4, 2, 6]);
    }
}
