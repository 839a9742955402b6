//! Cutting a message into stripes, and choosing lanes for them.
//!
//! A connection's lanes take turns at the first stripe, so its receiver knows which rail to poll next.

use super::lanes::{Lanes, each_bit, first_from};
use super::load::Load;
use crate::limits::MAX_RAILS;

/// LL128 reads lines of this size while they land, so none is split between two writes.
const LINE_BYTES: u32 = 128;
/// A rail keeps its turn until it is this far behind, so that chance does not skew the shares.
const SLACK_STRIPES: u64 = 8;

/// How messages are spread over rails.
#[derive(Clone, Copy, Debug)]
pub struct Striping {
    /// A message has one stripe for each of this many bytes, up to one a lane. It is at least 128.
    pub stripe_bytes: u32,
    /// Whether a remainder gets a stripe too. If every lane is usable, the number of stripes is
    /// then lowered to a divisor of the number of lanes.
    pub rounds_up: bool,
    /// Set if threads drive the rails after the first. Those rails take messages of this size or
    /// more. The first rail takes smaller ones, which spares them the handover to another core.
    pub threaded_bytes: Option<u32>,
    /// If the provider emulates writes with packets, their size, a multiple of 128; otherwise 0. A
    /// longer write costs another round trip, so a message of up to 8 packets gets a stripe for each.
    pub packet_bytes: u32,
}

impl Striping {
    /// Whether `len` bytes take one stripe, however many lanes there are.
    #[inline]
    pub fn is_whole(self, len: u32) -> bool {
        !self.goes_in_packets(len)
            && (len <= self.stripe_bytes || (!self.rounds_up && len / 2 < self.stripe_bytes))
    }

    #[inline]
    fn goes_in_packets(self, len: u32) -> bool {
        len <= self.packet_bytes * MAX_RAILS as u32 && len > self.packet_bytes
    }

    #[inline]
    fn usable(self, len: u32, lanes: &mut Lanes) -> u8 {
        match self.threaded_bytes {
            None => lanes.for_message(),
            Some(least) if len < least => 1,
            Some(_) => lanes.select(|lane| lane.local > 0),
        }
    }

    /// Picks the lane for a message of one stripe, and advances `turn`.
    #[inline]
    pub fn choose(self, len: u32, lanes: &mut Lanes, load: &Load, turn: &mut u8) -> u8 {
        let usable = self.usable(len, lanes);
        let lane = pick(len, lanes, load, usable, *turn);
        *turn = lane + 1;
        lane
    }

    /// Cuts a message that fails [`Self::is_whole`]. The first stripe takes the lane whose `turn`
    /// it is. The others are evenly spaced, so that the next message takes other lanes.
    #[inline]
    pub fn cut(self, len: u32, lanes: &mut Lanes, load: &Load, turn: &mut u8) -> (Cut, Ways) {
        if self.goes_in_packets(len) {
            let (share, count) = (self.packet_bytes, len.div_ceil(self.packet_bytes));
            let cut = Cut { count: count as u8, share, last: len - share * (count - 1) };
            return (cut, [self.choose(len, lanes, load, turn); MAX_RAILS]);
        }
        let (mut free, mut next, mut ways) = (self.usable(len, lanes), *turn, [0; MAX_RAILS]);
        let width = free.count_ones();
        let most =
            (len + if self.rounds_up { self.stripe_bytes - 1 } else { 0 }) / self.stripe_bytes;
        let mut count = most.min(width).min(len / LINE_BYTES);
        while self.rounds_up && width == lanes.len().into() && width % count != 0 {
            count -= 1;
        }
        let (share, step) = (len / count / LINE_BYTES * LINE_BYTES, (width / count) as u8);
        for way in ways.iter_mut().take(count as usize) {
            *way = match count == width {
                true => first_from(next, free),
                false => pick(share, lanes, load, free, next),
            };
            (free, next) = (free & !(1 << *way), *way + step);
            next -= if next >= lanes.len() { lanes.len() } else { 0 };
        }
        *turn = ways[0] + 1;
        (Cut { count: count as u8, share, last: len - share * (count - 1) }, ways)
    }
}

/// How a message is cut.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cut {
    pub count: u8,
    /// The length of each stripe but the last, and of the last.
    share: u32,
    last: u32,
}

impl Cut {
    pub fn whole(len: u32) -> Self {
        Self { count: 1, share: 0, last: len }
    }

    /// The offset and the length of a stripe.
    #[inline]
    pub fn stripe(self, index: u8) -> (u32, u32) {
        let len = if index + 1 == self.count { self.last } else { self.share };
        (self.share * u32::from(index), len)
    }
}

/// The lane of each stripe.
pub type Ways = [u8; MAX_RAILS];

/// The first `usable` lane from `turn` on, or the next if all the others have far less in flight.
/// Comparing with one other would not do: a rail that has just been polled always has less.
#[inline]
fn pick(len: u32, lanes: &Lanes, load: &Load, usable: u8, turn: u8) -> u8 {
    let (lane, slack) = (first_from(turn, usable), u64::from(len) * SLACK_STRIPES);
    let bytes = |lane| load.rail(lanes.get(lane).local).bytes;
    let Some(excess) = bytes(lane).checked_sub(slack) else { return lane };
    let is_behind = each_bit(usable & !(1 << lane)).all(|other| bytes(other) <= excess);
    if is_behind { first_from(lane + 1, usable) } else { lane }
}

/// The least loaded of the `usable` lanes.
pub fn lightest(lanes: &Lanes, load: &Load, usable: u8) -> u8 {
    each_bit(usable).min_by_key(|&lane| load.rail(lanes.get(lane).local).bytes).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOWN: Striping =
        Striping { stripe_bytes: 1024, rounds_up: false, threaded_bytes: None, packet_bytes: 0 };
    const UP: Striping = Striping { rounds_up: true, ..DOWN };

    /// Returns a function that plans a message of a given length, on `rails` rails with that `load`.
    fn planner(by: Striping, rails: usize, load: Load) -> impl FnMut(u32) -> (Cut, Vec<u8>) {
        let (mut lanes, mut turn) = (Lanes::default(), 0);
        lanes.extend(rails, (rails, rails), false);
        move |len| {
            let (cut, ways) = match by.is_whole(len) {
                true => (Cut::whole(len), [by.choose(len, &mut lanes, &load, &mut turn); _]),
                false => by.cut(len, &mut lanes, &load, &mut turn),
            };
            (cut, ways[..cut.count.into()].into())
        }
    }

    #[test]
    fn stripes_cover_the_message_on_line_bounds_and_share_no_lane() {
        let sizes = [128, 200, 128 << 10].map(|stripe_bytes| Striping { stripe_bytes, ..DOWN });
        for by in sizes.into_iter().flat_map(|it| [it, Striping { rounds_up: true, ..it }]) {
            for mut plan in (1..=8).map(|rails| planner(by, rails, Load::default())) {
                for len in (1..3000).chain((12..=30).flat_map(|it| [(1 << it) - 1, 1 << it])) {
                    let ((cut, lanes), mut end) = (plan(len), 0);
                    for (offset, len) in (0..cut.count).map(|index| cut.stripe(index)) {
                        assert!(offset == end && offset % 128 == 0 && len > 0);
                        let least = by.stripe_bytes >> u8::from(by.rounds_up);
                        assert!(cut.count == 1 || len >= least / 128 * 128);
                        end += len;
                    }
                    let lanes = lanes.iter().fold(0_u8, |bits, lane| bits | 1 << lane);
                    assert_eq!((end, lanes.count_ones()), (len, cut.count.into()));
                }
            }
        }
    }

    #[test]
    fn rounding_up_gives_a_divisor_of_the_rails() {
        let lengths = [1024, 1025, 2048, 3072, 3073, 9000];
        let counts = |by| lengths.map(planner(by, 4, Load::default())).map(|(cut, _)| cut.count);
        assert_eq!((counts(UP), counts(DOWN)), ([1, 2, 2, 2, 4, 4], [1, 1, 2, 3, 3, 4]));
    }

    #[test]
    fn a_message_of_up_to_eight_packets_takes_one_lane_and_a_stripe_for_each() {
        let mut plan = planner(Striping { packet_bytes: 128, ..DOWN }, 2, Load::default());
        let plans = [128, 129, 1024, 1025].map(&mut plan);
        assert_eq!(plans.each_ref().map(|it| &it.1[..]), [&[0][..], &[1; 2], &[0; 8], &[1]]);
        assert_eq!([0, 1].map(|index| plans[1].0.stripe(index)), [(0, 128), (128, 1)]);
    }

    #[test]
    fn idle_rails_take_turns_and_a_loaded_one_is_passed_over() {
        let mut load = Load::default();
        load.rail_mut(0).bytes = 1000;
        assert_eq!([100; 6].map(planner(DOWN, 4, load)).map(|it| it.1[0]), [1, 2, 3, 1, 2, 3]);
        let halves = [2048; 4].map(planner(UP, 4, Load::default()));
        assert_eq!(halves.map(|it| it.1), [[0, 2], [1, 3], [2, 0], [3, 1]]);
    }

    #[test]
    fn a_rail_whose_completions_have_just_been_read_takes_no_turn_from_the_others() {
        let mut load = Load::default();
        (0..3).for_each(|rail| load.rail_mut(rail).bytes = 1000);
        assert_eq!([100; 4].map(planner(DOWN, 4, load)).map(|it| it.1[0]), [0, 1, 2, 3]);
    }

    #[test]
    fn with_threads_the_first_rail_takes_the_small_messages_and_no_others() {
        let plan = planner(Striping { threaded_bytes: Some(512), ..DOWN }, 3, Load::default());
        let lanes = [511, 511, 512, 512, 512, 1 << 20].map(plan).map(|it| it.1);
        assert_eq!(lanes, [&[0][..], &[0], &[1], &[2], &[1], &[2, 1]]);
    }
}
