//! The lanes to one peer, and which of them work.
//!
//! A lane is *down* from a timeout on it until a probe gets through. It may have recovered unseen,
//! so when all lanes are down, all are probed at once. The peer is lost only if each probe fails.

use arrayvec::ArrayVec;
use weft_status::{LaneState, Traffic};

use super::load::{Load, Pool};
use super::pace::{self, Pace};
use crate::limits::MAX_RAILS;
use crate::nic::{Fault, Host, Nic, NicError, RailChange, Route};
use crate::wire::Address;

/// For each of this many packets in flight to a peer, the next packet goes one lane further on.
const PACKETS_PER_LANE: u16 = 8;
/// How many more writes, by any lane, are timed after a late one.
const SUSPECT_WRITES: u8 = 3 * MAX_RAILS as u8;

/// A local rail paired with a remote one.
#[derive(Debug, Default)]
pub struct Lane {
    pub local: u8,
    pub remote: u8,
    /// The routes for writes and for packets. A GIN group inserts the second only when it is
    /// needed, since a NIC has few address handles and most ranks of a large group never talk.
    pub write_route: Option<Route>,
    pub packet_route: Option<Route>,
    /// How many writes and packets are in flight on this lane.
    pub writes: u16,
    pub packets: u16,
    traffic: Traffic,
    pace: Pace,
    /// Why the lane went down, until the user has been told. That waits until a probe shows that
    /// the peer is alive, since a dead peer fails every lane.
    unreported: Option<NicError>,
}

impl Lane {
    /// Applies `add` to the counters of this lane and of its rail.
    #[inline]
    pub fn count(&mut self, load: &mut Load, add: impl Fn(&mut Traffic)) {
        add(&mut load.rail_mut(self.local).traffic);
        add(&mut self.traffic);
    }

    /// Counts a write, or a message in a packet.
    #[inline]
    pub fn count_sent(&mut self, load: &mut Load, len: u64) {
        self.count(load, |it| {
            it.sent_messages += 1;
            it.sent_bytes += len;
        });
    }

    #[inline]
    pub fn count_received(&mut self, load: &mut Load, len: u64) {
        self.count(load, |it| {
            it.received_messages += 1;
            it.received_bytes += len;
        });
    }
}

#[derive(Debug, Default)]
pub struct Lanes {
    lanes: Vec<Lane>,
    /// Whether lanes can stand in for each other. If not, only the first takes packets.
    fails_over: bool,
    /// The lane that packets take while few are in flight.
    home: u8,
    packets: u16,
    /// Masks, with a bit for each lane.
    all: u8,
    down: u8,
    slow: u8,
    to_probe: u8,
    probing: u8,
    /// Whether the probes under way were posted together, after every lane had gone down.
    is_last_round: bool,
    /// Why the first of the lanes that are down failed.
    cause: Option<NicError>,
    /// Counts the messages planned, to give slow lanes a turn.
    messages: u8,
    /// How many more writes to time. Timing is costly, so it is done in bursts, and after a late write.
    to_time: u8,
}

impl Lanes {
    /// Adds lanes up to `count`, as the peer does too: the end with fewer rails uses them in rotation.
    pub fn extend(&mut self, count: usize, (ours, theirs): (usize, usize), fails_over: bool) {
        let pair = |lane| ((lane % ours) as u8, (lane % theirs) as u8);
        let added = (self.lanes.len()..count).map(pair);
        self.lanes.reserve_exact(added.len());
        self.lanes.extend(added.map(|(local, remote)| Lane { local, remote, ..Lane::default() }));
        self.all = u8::MAX >> (MAX_RAILS - self.lanes.len());
        self.fails_over = fails_over && self.lanes.len() > 1;
        self.time_a_burst();
    }

    /// Inserts the peer's `rails`. EFA takes writes only from addresses that it knows, so both ends
    /// do this before any write.
    pub fn open(&mut self, nic: &mut impl Nic, rails: &[Address]) -> Result<(), NicError> {
        for lane in self.lanes.iter_mut().filter(|lane| lane.write_route.is_none()) {
            let address = &rails[usize::from(lane.remote) % rails.len()];
            lane.write_route = Some(nic.insert(lane.local, address)?);
        }
        Ok(())
    }

    pub fn close(self, nic: &mut impl Nic) {
        for Lane { local, write_route, packet_route, .. } in self.lanes {
            write_route.into_iter().chain(packet_route).for_each(|route| nic.remove(local, route));
        }
    }

    pub fn set_home(&mut self, seed: u64) {
        self.home = if self.fails_over { (seed % self.lanes.len() as u64) as u8 } else { 0 };
    }

    pub fn len(&self) -> u8 {
        self.lanes.len() as u8
    }

    pub fn get(&self, lane: u8) -> &Lane {
        &self.lanes[usize::from(lane)]
    }

    pub fn get_mut(&mut self, lane: u8) -> &mut Lane {
        &mut self.lanes[usize::from(lane)]
    }

    /// The mask of the lanes for which `is_wanted` holds.
    pub fn select(&self, is_wanted: impl Fn(&Lane) -> bool) -> u8 {
        self.lanes.iter().rev().fold(0, |bits, lane| bits << 1 | u8::from(is_wanted(lane)))
    }

    /// The mask of the local rails that these lanes use.
    pub fn local_rails(&self) -> u8 {
        self.lanes.iter().fold(0, |bits, lane| bits | 1 << lane.local)
    }

    /// The most stripes of one message that reach one local rail. After a failover all of them may.
    /// Stripes of one packet each are not counted, since their provider holds completions in software.
    pub fn stripes_per_rail(&self) -> usize {
        self.select(|lane| lane.local == 0 || self.fails_over).count_ones() as usize
    }

    /// The lane that ends at `rail` and has the route `from`, if given. `None` means another sender.
    #[inline]
    pub fn arrival_lane(&mut self, rail: u8, from: Option<Route>) -> Option<&mut Lane> {
        let fits = |lane: &Lane| lane.local == rail && (from.is_none() || from == lane.write_route);
        // A lane has the number of its local rail, unless the peer has more rails than this end.
        match fits(self.lanes.get(usize::from(rail))?) {
            true => self.lanes.get_mut(usize::from(rail)),
            false => self.lanes.iter_mut().find(|lane| fits(lane)),
        }
    }

    /// The mask of lanes for the next message: those that work. Every 16th message may take the
    /// slow lanes too, so that their recovery is noticed.
    #[inline]
    pub fn for_message(&mut self) -> u8 {
        if self.down | self.slow == 0 {
            return self.all;
        }
        self.messages = (self.messages + 1) % pace::WRITES;
        self.best(if self.messages == 0 { 0 } else { self.slow }).unwrap_or(self.all)
    }

    /// The lanes that can take packets.
    pub fn for_packets(&self) -> u8 {
        if self.fails_over { self.all } else { 1 }
    }

    /// The lane for the next packet, unless all are down.
    pub fn for_packet(&self) -> Option<u8> {
        if !self.fails_over || (self.down | self.slow == 0 && self.packets < PACKETS_PER_LANE) {
            return Some(self.home);
        }
        let turn = usize::from(self.home) + usize::from(self.packets / PACKETS_PER_LANE);
        Some(first_from((turn % self.lanes.len()) as u8, self.working()?))
    }

    /// The lane for a message that is sent in place: that of packets, unless it has many writes.
    pub fn for_send(&self) -> u8 {
        let first = self.for_packet().unwrap_or(0);
        if !self.fails_over || self.get(first).writes < PACKETS_PER_LANE {
            return first;
        }
        let lanes = each_bit(self.working().unwrap_or(self.all));
        lanes.min_by_key(|&lane| self.get(lane).writes / PACKETS_PER_LANE).unwrap_or(first)
    }

    /// The lanes that are neither down nor slow, or else those that are not down, if there are any.
    pub fn working(&self) -> Option<u8> {
        self.best(self.slow)
    }

    fn best(&self, avoided: u8) -> Option<u8> {
        let up = self.all & !self.down;
        [up & !avoided, up].into_iter().find(|&lanes| lanes != 0)
    }

    pub fn is_down(&self, lane: u8) -> bool {
        self.down >> lane & 1 == 1
    }

    pub fn any_down(&self) -> bool {
        self.down != 0
    }

    /// Whether no packet is in flight, probes aside.
    pub fn is_silent(&self) -> bool {
        self.packets == 0
    }

    /// Whether nothing at all is in flight.
    pub fn is_idle(&self) -> bool {
        self.is_silent() && self.probing == 0 && self.select(|lane| lane.writes > 0) == 0
    }

    #[inline]
    pub fn begin_packet(&mut self, lane: u8, load: &mut Load) {
        self.packets += 1;
        let lane = self.get_mut(lane);
        lane.packets += 1;
        load.begin(Pool::Packets, lane.local, 0);
    }

    #[inline]
    pub fn end_packet(&mut self, lane: u8, load: &mut Load) {
        self.packets -= 1;
        let lane = self.get_mut(lane);
        lane.packets -= 1;
        load.end(Pool::Packets, lane.local, 0);
    }

    /// The mask of rails on which packets to this peer may be in flight.
    pub fn packet_rails(&self) -> u8 {
        let home = self.get(self.home);
        if home.packets == self.packets { 1 << home.local } else { u8::MAX }
    }

    /// An operation has failed on `lane`. Returns the error unless another lane may take over.
    #[cold]
    pub fn fail(&mut self, lane: u8, error: NicError, load: &mut Load) -> Result<(), NicError> {
        self.get_mut(lane).count(load, |it| it.errors += 1);
        if error.fault != Fault::Path || !self.fails_over {
            return Err(error);
        }
        // The first error says most. A lane that was never used reports only that it had no answer.
        if self.down == 0 {
            self.cause = Some(error.clone());
        }
        if !self.is_down(lane) {
            self.down |= 1 << lane;
            self.get_mut(lane).unreported = Some(error);
            // If the whole host has gone, the others should not time out one after another.
            self.probe(self.all & !self.down);
        }
        Ok(())
    }

    /// Once all lanes are down, starts the last round of probes. Fails once all of those have failed.
    #[cold]
    pub fn check_last_round(&mut self) -> Result<(), NicError> {
        let is_due = self.down == self.all && self.probing | self.to_probe == 0;
        let Some(cause) = self.cause.as_ref().filter(|_| is_due) else { return Ok(()) };
        if self.is_last_round {
            let text = format!("no rail is left; the first to fail was {cause}").into();
            return Err(NicError { text, fault: Fault::Path });
        }
        (self.is_last_round, self.to_probe) = (true, self.all);
        Ok(())
    }

    /// Asks for a probe on each of these `lanes` that has none in flight.
    pub fn probe(&mut self, lanes: u8) {
        self.to_probe |= lanes & !self.probing;
    }

    /// The lanes that wait for their probes to be posted.
    pub fn to_probe(&self) -> u8 {
        self.to_probe
    }

    /// Like [`Self::to_probe`], but puts off until the next watch a down lane whose rail is crowded.
    pub fn due_probes(&mut self, load: &Load) -> u8 {
        if self.down != self.all {
            self.to_probe &= !(self.down & self.select(|lane| load.is_crowded(lane.local)));
        }
        self.to_probe
    }

    pub fn begin_probe(&mut self, lane: u8, load: &mut Load) {
        self.to_probe &= !(1 << lane);
        self.probing |= 1 << lane;
        load.begin(Pool::Packets, self.get(lane).local, 0);
    }

    pub fn end_probe(&mut self, lane: u8, load: &mut Load) {
        self.probing &= !(1 << lane);
        load.end(Pool::Packets, self.get(lane).local, 0);
    }

    /// A probe by `lane` has reached the peer on `host`.
    pub fn on_probe_answered(&mut self, nic: &mut impl Host, lane: u8, host: &str) {
        self.is_last_round = false;
        for lane in &mut self.lanes {
            if let Some(error) = lane.unreported.take() {
                nic.report(lane.local, host, RailChange::Failed(error));
            }
        }
        if self.is_down(lane) {
            self.down &= !(1 << lane);
            nic.report(self.get(lane).local, host, RailChange::Recovered);
        }
    }

    /// Tries the lanes that are down again, and times some more writes.
    pub fn watch(&mut self) {
        if self.down != self.all {
            self.probe(self.down);
        }
        self.time_a_burst();
    }

    fn time_a_burst(&mut self) {
        self.to_time = if self.fails_over { pace::WRITES * self.lanes.len() as u8 } else { 0 };
    }

    /// The timestamp for a write of `len` bytes that is being posted, or 0 if it is not timed.
    #[inline]
    pub fn stamp(&self, nic: &impl Host, len: u32) -> u32 {
        if self.to_time > 0 && len >= pace::MIN_TIMED_BYTES { nic.micros().max(1) } else { 0 }
    }

    /// A timed write, whose timestamp is `posted`, has reached the peer on `host`.
    #[cold]
    #[inline(never)]
    pub fn on_timed(&mut self, nic: &mut impl Host, lane: u8, len: u32, posted: u32, host: &str) {
        self.to_time = self.to_time.saturating_sub(u8::from(self.slow == 0));
        let others =
            (0..).zip(&self.lanes).filter(|&(other, _)| other != lane && !self.is_down(other));
        let mut paces: ArrayVec<f32, MAX_RAILS> =
            others.filter_map(|(_, other)| other.pace.micros_per_byte()).collect();
        paces.sort_unstable_by(f32::total_cmp);

        let Lane { pace, local, .. } = &mut self.lanes[usize::from(lane)];
        if pace.on_write(len, posted, nic.micros(), paces.get(paces.len() / 2).copied()) {
            self.to_time = self.to_time.max(SUSPECT_WRITES);
        }
        if pace.is_slow != (self.slow >> lane & 1 == 1) {
            self.slow ^= 1 << lane;
            let change = if pace.is_slow { RailChange::Slow } else { RailChange::Fast };
            nic.report(*local, host, change);
        }
    }

    pub fn report(&self) -> Vec<weft_status::Lane> {
        let report = |(index, lane): (u8, &Lane)| weft_status::Lane {
            rail: lane.local,
            peer_rail: lane.remote,
            state: match (self.is_down(index), lane.pace.is_slow) {
                (true, _) => LaneState::Down,
                (_, true) => LaneState::Slow,
                _ => LaneState::Up,
            },
            bytes_per_second: (lane.pace.micros_per_byte().filter(|&micros| micros > 0.0))
                .map(|micros| (1e6 / micros) as u64),
            traffic: lane.traffic,
        };
        (0..).zip(&self.lanes).map(report).collect()
    }
}

/// The index of the first bit that is set, starting at bit `turn` and wrapping round.
pub fn first_from(turn: u8, bits: u8) -> u8 {
    turn.wrapping_add(bits.rotate_right(turn.into()).trailing_zeros() as u8) % 8
}

/// The numbers of the bits that are set, lowest first.
pub fn each_bit(mut bits: u8) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let number = std::num::NonZero::new(bits)?.trailing_zeros() as u8;
        bits &= bits - 1;
        Some(number)
    })
}
