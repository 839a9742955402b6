//! The wires, the completion queues and the clock.
//!
//! Work takes effect after a random delay, and each end hears of it after another. On a rail that is
//! down it times out, and may still land, in whole or in part, until its poster has seen the error.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use slab::Slab;
use weft_protocol::wire::{Control, Flow};
use weft_protocol::{Buffer, Event, Fault, Landing, MAX_RAILS, NicError, Op, Post, Route, Write};

use crate::Counters;
use crate::memory::{Memory, at};
use crate::nic::{error, key};
use crate::scenario::{Micros, SECOND, Scenario, up_to};

/// A cookie has few bits to tell its uses apart, so a repeat of one comes within this many events.
const REPEAT_HORIZON: u64 = 16;

/// One rail of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spot(pub usize, pub u8);

impl From<Route> for Spot {
    fn from(route: Route) -> Self {
        Self((route.0 >> 8) as usize, route.0 as u8)
    }
}

impl From<Spot> for Route {
    fn from(Spot(rank, rail): Spot) -> Self {
        Self((rank as u64) << 8 | u64::from(rail))
    }
}

#[derive(Debug)]
pub enum Work {
    Packet(Vec<u8>),
    /// A packet whose message is read only as it arrives.
    InPlace(Vec<u8>, Buffer),
    Write(Write),
    Read(Write),
    Flush(Buffer),
    Upload {
        from: Buffer,
        to: Buffer,
    },
}

impl Work {
    /// 0 for a packet, and otherwise 1.
    fn kind(&self) -> usize {
        (!matches!(self, Self::Packet(_))).into()
    }

    fn needs_receive(&self) -> bool {
        matches!(self, Self::Packet(_) | Self::InPlace(..))
    }

    /// For the trace.
    fn describe(&self) -> String {
        let Self::Packet(packet) = self else { return format!("{self:x?}") };
        let (mut rest, mut text) = (&packet[..], String::new());
        while let Some((frame, after)) = Flow::decode(rest)
            .map(|(to, frame, after)| (format!("{to:x?} {frame:x?}"), after))
            .or_else(|| Control::decode(rest).map(|it| (format!("{:x?} {:x?}", it.0, it.1), it.2)))
        {
            (rest, text) = (after, format!("{text}\n{:16}{frame:.240}", ""));
        }
        text
    }
}

struct Flight {
    number: u64,
    posted: Micros,
    from: Spot,
    to: Spot,
    work: Work,
    op: Op,
    /// Its poster has seen it end.
    over: Cell<bool>,
    has_timed_out: Cell<bool>,
}

pub struct Report {
    pub event: Event<'static>,
    flight: Rc<Flight>,
    /// A repeat is lost once its rank has taken this many events.
    expiry: Option<u64>,
}

impl Report {
    /// Repeats, and completions of writes that have timed out, use the spare part of a queue.
    fn is_landing(&self) -> bool {
        self.expiry.is_none()
            && matches!(self.event, Event::Landed(_))
            && !self.flight.has_timed_out.get()
    }
}

enum Step {
    Arrive(Rc<Flight>),
    /// Work that will time out gets through after all.
    Stray(Rc<Flight>),
    Report(Spot, Report),
    Wake(usize),
}

#[derive(Default)]
pub struct Rail {
    pub outages: Vec<Range<Micros>>,
    pub slow_until: Micros,
    /// One entry for each `insert`.
    pub routes: Vec<Spot>,
    pub queue: VecDeque<Report>,
    /// Events that a scripted test has made up. They are read before the queue.
    pub injected: VecDeque<Event<'static>>,
    /// The next write through it lands, but its target is not told and its writer times out.
    pub loses_next_write: bool,
    landings: usize,
    /// The packets, and the other operations.
    in_flight: [usize; 2],
}

#[derive(Default)]
pub struct Host {
    pub memory: Memory,
    pub rails: [Rail; MAX_RAILS],
    /// Its rails are closed.
    pub gone: bool,
    /// It has gone, and another process takes the packets for its address.
    pub is_replaced: bool,
    /// No connection for writes can be made to it.
    pub refuses_writes: bool,
    /// A read of its memory never ends, as when its end of a TCP connection is gone.
    pub ignores_reads: bool,
    pub stopped_until: Micros,
    /// When it last got on with its work, or a fault last held it up. That may be in the future.
    pub active_at: Micros,
    /// How much longer than usual its faults may take to be noticed.
    pub grace: Micros,
    pub packets_sent: usize,
    /// The length of each stripe that a rank has read at an address here, which this rank cannot count.
    pub bytes_read: BTreeMap<(usize, u64), u64>,
    /// It was killed, aborted or cut off, or has lost something, which excuses errors.
    pub doomed: bool,
    pub lossy_until: Micros,
    pub drops_until: Micros,
    /// How many events it has taken.
    pub events: u64,
    /// The sender of each packet that has landed here, and that it has not seen yet.
    pub unseen: Vec<usize>,
    wake_at: Option<Micros>,
}

impl Host {
    /// No wait of its own, or for it, counts until then.
    pub fn hold_up(&mut self, until: Micros) {
        self.active_at = self.active_at.max(until);
    }
}

pub struct Network {
    pub scenario: Scenario,
    pub rng: SmallRng,
    pub hosts: Vec<Host>,
    pub now: Micros,
    pub traced: bool,
    pub counters: Counters,
    epoch: Instant,
    agenda: BinaryHeap<Reverse<(Micros, usize)>>,
    steps: Slab<Step>,
    posts: u64,
}

impl Network {
    pub fn new(scenario: Scenario, rng: SmallRng, traced: bool) -> Self {
        let hosts = scenario.rails.iter().map(|_| Host::default()).collect();
        let (counters, agenda, steps) = Default::default();
        let epoch = Instant::now();
        Self { scenario, rng, hosts, now: 0, traced, counters, epoch, agenda, steps, posts: 0 }
    }

    pub fn instant(&self) -> Instant {
        self.epoch + Duration::from_micros(self.now)
    }

    pub fn count(&mut self, what: &'static str) {
        *self.counters.entry(what).or_default() += 1;
    }

    pub fn is_down(&self, Spot(rank, rail): Spot) -> bool {
        self.hosts[rank].rails[usize::from(rail)].outages.iter().any(|it| it.contains(&self.now))
    }

    /// Whether nothing is on its way, and all that has come has been read.
    pub fn is_idle(&self) -> bool {
        let mut rails = self.hosts.iter().filter(|host| !host.gone).flat_map(|host| &host.rails);
        self.steps.iter().all(|(_, step)| matches!(step, Step::Wake(_)))
            && rails.all(|rail| rail.queue.is_empty() && rail.injected.is_empty())
    }

    /// Lets `time` pass, in which no rank has a turn.
    pub fn run_for(&mut self, time: Micros) {
        let end = self.now + time;
        while self.next_turn(end).is_some() {}
        self.now = end;
    }

    pub fn fork_rng(&mut self) -> SmallRng {
        SmallRng::from_rng(&mut self.rng)
    }

    pub fn is_doomed(&self, ends: [usize; 2]) -> bool {
        ends.iter().any(|&rank| self.hosts[rank].doomed)
    }

    pub fn rail(&mut self, Spot(rank, rail): Spot) -> &mut Rail {
        &mut self.hosts[rank].rails[usize::from(rail)]
    }

    /// Gives `rank` a turn after `delay` at the latest.
    pub fn wake(&mut self, rank: usize, delay: Micros) {
        if self.hosts[rank].wake_at.is_none_or(|at| self.now + delay < at) {
            self.hosts[rank].wake_at = Some(self.now + delay);
            self.schedule(delay, Step::Wake(rank));
        }
    }

    /// Runs until it is some rank's turn, unless that is after `end`.
    pub fn next_turn(&mut self, end: Micros) -> Option<usize> {
        loop {
            let Reverse((time, step)) = *self.agenda.peek().filter(|it| it.0.0 <= end)?;
            self.agenda.pop();
            self.now = time;
            match self.steps.remove(step) {
                Step::Arrive(flight) => self.arrive(&flight),
                Step::Stray(flight) => self.stray(&flight),
                Step::Report(spot, report) => self.enqueue(spot, report),
                Step::Wake(rank) => {
                    if self.hosts[rank].wake_at.take_if(|at| *at == time).is_some() {
                        return Some(rank);
                    }
                }
            }
        }
    }

    pub fn post(&mut self, from: Spot, to: Spot, work: Work, op: Op) -> Post {
        let (kind, is_write) = (work.kind(), matches!(work, Work::Write(_)));
        let is_refused = (is_write && self.hosts[to.0].refuses_writes)
            || self.rng.random_bool(self.scenario.refusals);
        let is_returned = is_refused && is_write && self.scenario.returns;
        if self.rail(from).in_flight[kind] >= self.scenario.capacity || is_refused != is_returned {
            return Post::Busy;
        }
        self.rail(from).in_flight[kind] += 1;
        self.hosts[from.0].packets_sent += 1 - kind;
        self.posts += 1;
        trace!(self, "#{} {from:?} -> {to:?}: {}", self.posts, work.describe());
        let slow = self.rail(from).slow_until.max(self.rail(to).slow_until) > self.now;
        let delay = self.jitter()
            + if slow { 30 * (self.scenario.jitter + self.scenario.reaction).min(3000) } else { 0 };
        let (number, posted, (over, has_timed_out)) = (self.posts, self.now, Default::default());
        let flight = Rc::new(Flight { number, posted, from, to, work, op, over, has_timed_out });
        if is_returned {
            self.count("writes handed back");
            let report = Report { event: Event::Returned(op), flight, expiry: None };
            let backoff = if self.hosts[to.0].refuses_writes { SECOND / 10 } else { 0 };
            self.schedule(delay + backoff, Step::Report(from, report));
        } else {
            self.schedule(delay, Step::Arrive(flight));
        }
        Post::Posted
    }

    pub fn poll(&mut self, spot: Spot, batch: &mut VecDeque<Event<'static>>) {
        if let Some(event) = self.rail(spot).injected.pop_front() {
            return batch.push_back(event);
        }
        if self.rail(spot).queue.is_empty() {
            return;
        }
        for _ in 0..self.rng.random_range(1..=16) {
            let Some(report) = self.rail(spot).queue.pop_front() else { break };
            self.rail(spot).landings -= usize::from(report.is_landing());
            let Report { event, flight, expiry } = report;
            let is_foreign = self.hosts[spot.0].is_replaced && !matches!(event, Event::Packet(_));
            if is_foreign || expiry.is_some_and(|expiry| self.hosts[spot.0].events > expiry) {
                continue;
            }
            let Host { events, unseen, .. } = &mut self.hosts[spot.0];
            *events += 1;
            if let (Event::Packet(_), None) = (&event, expiry) {
                unseen.swap_remove(unseen.iter().position(|&rank| rank == flight.from.0).unwrap());
            }
            let outcome = match &event {
                Event::Finished(_) => Some("done"),
                Event::Returned(_) => Some("handed back"),
                Event::Failed(_, error) | Event::Undelivered(_, error, _) => Some(&*error.text),
                _ => None,
            };
            trace!(self, "#{} {spot:?} sees: {}", flight.number, outcome.unwrap_or("arrived"));
            if outcome.is_some() {
                flight.over.set(true);
                self.rail(spot).in_flight[flight.work.kind()] -= 1;
            }
            batch.push_back(event);
        }
    }

    pub fn reaction(&mut self) -> Micros {
        self.rng.random_range(1..=self.scenario.reaction)
    }

    fn jitter(&mut self) -> Micros {
        self.rng.random_range(1..=self.scenario.jitter)
    }

    fn schedule(&mut self, delay: Micros, step: Step) {
        self.agenda.push(Reverse((self.now + delay, self.steps.insert(step))));
    }

    fn arrive(&mut self, flight: &Rc<Flight>) {
        let Flight { from, to, .. } = **flight;
        let is_ignored = self.hosts[to.0].ignores_reads && matches!(flight.work, Work::Read(_));
        if self.hosts[from.0].gone || is_ignored {
            return;
        }
        let (target, is_packet) = (&self.hosts[to.0], flight.work.needs_receive());
        let is_gone = target.gone && !(target.is_replaced && is_packet);
        let must_wait = match is_packet {
            true => target.unseen.len() >= self.scenario.receives && !target.gone,
            false => self.scenario.writes_need_target && self.now < target.stopped_until,
        };
        let (mut delay, mut result) = (self.report_delay(), Ok(()));
        if self.is_down(from) || self.is_down(to) {
            flight.has_timed_out.set(true);
            self.count("operations timed out");
            delay = self.rng.random_range(1..=self.scenario.timeout);
            result = Err(error(Fault::Path));
            let after = match self.rng.random_range(0..4) {
                0 => Some(0),
                1 => Some(self.rng.random_range(0..=delay + self.scenario.jitter)),
                _ => None,
            };
            after.into_iter().for_each(|after| self.schedule(after, Step::Stray(flight.clone())));
        } else if is_gone {
            result = Err(error(Fault::Peer));
        } else if self.is_fenced(flight) {
            self.count("operations on closed regions");
            result = Err(NicError { text: "the key is closed".into(), fault: Fault::Peer });
        } else if let Work::Write(write) = &flight.work
            && std::mem::take(&mut self.rail(from).loses_next_write)
        {
            self.copy(flight, write, write.source.len());
            result = Err(error(Fault::Path));
        } else if self.swallows(flight) {
            trace!(self, "#{} vanishes", flight.number);
            self.count("operations completed, and lost");
            self.hosts[to.0].doomed = true;
            // A write with no cookie completes only once its bytes are in place.
            if matches!(flight.work, Work::Write(Write { cookie: None, .. })) {
                result = Err(error(Fault::Peer));
            }
        } else if !must_wait && self.drops(flight) {
            trace!(self, "#{} is dropped at its target", flight.number);
            self.count("operations dropped at their targets");
            self.hosts[to.0].doomed = true;
            if matches!(flight.work, Work::Upload { .. }) {
                return;
            }
        } else if must_wait {
            self.count("operations held up by their targets");
            let backoff = (self.now - flight.posted).min(SECOND / 4);
            return self.schedule(backoff, Step::Arrive(flight.clone()));
        } else {
            self.perform(flight, 0);
        }
        let event = match (result, &flight.work) {
            (Err(error), Work::Packet(bytes)) => {
                Event::Undelivered(flight.op, error, bytes.clone())
            }
            (Err(error), _) => Event::Failed(flight.op, error),
            (Ok(()), _) => Event::Finished(flight.op),
        };
        let report = Report { event, flight: flight.clone(), expiry: None };
        self.schedule(delay, Step::Report(from, report));
    }

    fn is_fenced(&self, Flight { to, work, .. }: &Flight) -> bool {
        match *work {
            Work::Packet(_) | Work::InPlace(..) => false,
            Work::Write(write) | Work::Read(write) => {
                self.hosts[to.0].memory.is_closed(write.address)
            }
            Work::Flush(it) | Work::Upload { to: it, .. } => {
                self.hosts[to.0].memory.is_closed(it.address())
            }
        }
    }

    fn swallows(&mut self, Flight { from, to, work, .. }: &Flight) -> bool {
        self.hosts[from.0].lossy_until.max(self.hosts[to.0].lossy_until) > self.now
            && matches!(work, Work::Packet(_) | Work::Write(_))
            && self.rng.random_bool(0.3)
    }

    fn drops(&self, Flight { to, work, .. }: &Flight) -> bool {
        self.hosts[to.0].drops_until > self.now
            && matches!(work, Work::Upload { .. } | Work::Write(Write { cookie: Some(_), .. }))
    }

    fn stray(&mut self, flight: &Rc<Flight>) {
        let is_gone = self.hosts[flight.from.0].gone || self.hosts[flight.to.0].gone;
        if flight.over.get() || is_gone || self.is_fenced(flight) {
            return;
        }
        self.count("operations timed out, and landed");
        match flight.work {
            Work::Write(write) if self.rng.random_bool(0.3) => {
                trace!(self, "#{} lands in part", flight.number);
                self.copy(flight, &write, write.source.len().div_ceil(2));
            }
            // Its completion may be held up for as long as some hundred other operations take.
            Work::Write(_) if self.rng.random() => {
                let pace = self.scenario.jitter + self.scenario.reaction;
                let holdup = self.rng.random_range(0..=SECOND.min(500 * pace));
                self.perform(flight, holdup);
            }
            _ => self.perform(flight, 0),
        }
    }

    fn perform(&mut self, flight: &Rc<Flight>, holdup: Micros) {
        let Flight { from, to, .. } = **flight;
        trace!(self, "#{} lands", flight.number);
        match flight.work {
            Work::Packet(ref bytes) => {
                self.hosts[to.0].unseen.push(from.0);
                self.announce(flight, holdup, || Event::Packet(bytes.clone().into()));
            }
            Work::InPlace(ref frame, source) => {
                let bytes = [&frame[..], self.hosts[from.0].memory.bytes(source)].concat();
                self.hosts[to.0].unseen.push(from.0);
                self.announce(flight, holdup, || Event::Packet(bytes.clone().into()));
            }
            Work::Write(write) => {
                self.copy(flight, &write, write.source.len());
                let Some(cookie) = write.cookie else { return self.count("writes with no cookie") };
                let (from, len) = (Some(from.into()), write.source.len() as u32);
                let landing = Landing { rail: to.1, from, cookie, len };
                self.announce(flight, holdup, || Event::Landed(landing));
            }
            Work::Read(Write { source: buffer, address, key: given, .. }) => {
                assert!(
                    self.rail(to).routes.contains(&from),
                    "the target does not know the reader"
                );
                let memory = &mut self.hosts[to.0].memory;
                assert_eq!(given, key(memory.region_of(address), to.1), "a read has the wrong key");
                let bytes = memory.bytes(at(address, buffer.len() as usize)).to_vec();
                self.hosts[to.0].bytes_read.insert((from.0, address), bytes.len() as u64);
                self.store(from, buffer.address(), &bytes);
            }
            Work::Flush(buffer) => {
                self.hosts[to.0].memory.bytes(buffer);
                self.hosts[to.0].memory.flush(to.1);
            }
            Work::Upload { from: bounce, to: buffer } => {
                let bytes = self.hosts[to.0].memory.bytes(bounce).to_vec();
                self.store(to, buffer.address(), &bytes);
            }
        }
    }

    fn copy(&mut self, &Flight { from, to, .. }: &Flight, write: &Write, len: u64) {
        assert!(self.rail(from).routes.contains(&to), "a route was removed under its work");
        assert!(self.rail(to).routes.contains(&from), "the target does not know the writer");
        let region = self.hosts[to.0].memory.region_of(write.address);
        assert_eq!(write.key, key(region, to.1), "a write has the wrong key");
        let bytes = self.hosts[from.0].memory.bytes(write.source.slice(0, len)).to_vec();
        self.store(to, write.address, &bytes);
    }

    fn store(&mut self, Spot(rank, rail): Spot, address: u64, bytes: &[u8]) {
        self.hosts[rank].memory.fill(address, bytes);
        if self.scenario.flushes {
            self.hosts[rank].memory.hide(rail, at(address, bytes.len()));
        }
    }

    /// Tells the target, now and then twice.
    fn announce(
        &mut self,
        flight: &Rc<Flight>,
        mut delay: Micros,
        event: impl Fn() -> Event<'static>,
    ) {
        let horizon = match flight.work {
            Work::Packet(_) | Work::InPlace(..) => u64::MAX,
            _ => self.hosts[flight.to.0].events + REPEAT_HORIZON,
        };
        let repeat = self.rng.random_bool(self.scenario.repeats).then_some(Some(horizon));
        for expiry in [None].into_iter().chain(repeat) {
            let report = Report { event: event(), flight: flight.clone(), expiry };
            delay += self.report_delay();
            self.schedule(delay, Step::Report(flight.to, report));
        }
    }

    fn report_delay(&mut self) -> Micros {
        match self.rng.random_bool(self.scenario.lateness) {
            true => up_to(&mut self.rng, self.scenario.latest),
            false => self.jitter(),
        }
    }

    fn enqueue(&mut self, spot: Spot, report: Report) {
        if self.hosts[spot.0].gone && !self.hosts[spot.0].is_replaced {
            return;
        }
        let (room, rail) = (self.scenario.max_landings, self.rail(spot));
        rail.landings += usize::from(report.is_landing());
        assert!(rail.landings <= room, "the completion queue of {spot:?} was overrun");
        rail.queue.push_back(report);
        let delay = self.reaction();
        self.wake(spot.0, delay);
    }
}
