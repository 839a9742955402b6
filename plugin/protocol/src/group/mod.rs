//! GPU-initiated networking: one-sided puts, gets and signals among the ranks of a group.
//!
//! Each rank numbers its operations to each other rank. Their data lands in any order, and the
//! target carries out their [`Action`]s in the order of those numbers, so that a signal shows only
//! after all that came before it. Acknowledgements bound how many are in flight.
//!
//! A group is *direct* if every rank's NICs can write to every kind of window: data then goes by
//! RDMA. Otherwise it goes in packets, which the target checks and places. That is the only safe
//! way on tcp, where a write that is under way keeps landing after its window is deregistered.

mod collective;
mod failover;
mod gather;
mod inbound;
mod loss;
mod member;
mod outbound;
mod report;
mod watch;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use slab::Slab;

use self::gather::Gather;
use self::member::Member;
use self::outbound::Stripe;
use crate::nic::Purpose;
use crate::paths::PROBE;
use crate::report::Start;
use crate::stripe::Scheduler;
pub use crate::wire::group::Place;
use crate::wire::group::{Action, Header, Item, WindowRecord};
use crate::{Buffer, Event, Failure, Handle, Introduction, Nic, NicError, Op};

/// The most ranks in a group, by the bits that a write's cookie has for them.
pub const MAX_RANKS: usize = 1 << 16;
/// The size of the blocks in which staged data leaves the GPU.
pub const BLOCK_BYTES: usize = 128 << 10;
/// How many such blocks a [`Memory`] has.
pub const BLOCKS: u16 = 64;

/// What the CPU and the GPU's copy engines do for a group.
///
/// Work on GPU memory takes effect later, in the order in which it was given. Each piece gets a
/// *ticket*, and tickets count up from 1.
pub trait Memory {
    /// Starts to copy `len` bytes of GPU memory into a block.
    fn download(&mut self, from: u64, block: u16, len: u32) -> u64;
    /// The address of a block.
    fn block(&self, block: u16) -> u64;
    /// Keeps `bytes` in a staging slot, and starts to copy them to GPU memory.
    fn upload(&mut self, bytes: &[u8], slot: usize, to: u64) -> u64;
    /// Starts to add to an aligned word of GPU memory.
    fn add_on_gpu(&mut self, address: u64, value: u64) -> u64;
    /// Adds to an aligned word of host memory, atomically and after all earlier stores.
    fn add_on_host(&mut self, address: u64, value: u64);
    /// The last ticket whose work has taken effect.
    fn completed(&mut self) -> Result<u64, NicError>;
}

/// What a rank is and how it behaves.
#[derive(Clone, Debug)]
pub struct Config {
    /// What it tells the others.
    pub introduction: Introduction,
    /// Equal on endpoints whose providers understand each other.
    pub fabric: u32,
    /// Whether its NICs write natively, to GPU memory too.
    pub direct: bool,
    /// Whether the GPU sees a NIC's writes only after a read through that NIC.
    pub flushes: bool,
    /// Whether the provider makes connections, and refuses a packet only for want of one.
    pub connects: bool,
    /// No stripe is cut smaller than this.
    pub min_stripe_bytes: u32,
    /// How many remote writes one rail's completion queue has room for.
    pub max_landings: usize,
    /// How long a rank that has never answered is waited for.
    pub connect_timeout: Duration,
    /// How long a rank may be silent once one of the rails to it has failed.
    pub peer_timeout: Duration,
}

/// This rank's part of a window.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Its registration, in a direct group.
    pub region: u32,
    /// Its address in this process.
    pub address: u64,
    /// Its size in bytes.
    pub len: u64,
    /// Whether the CPU can read and write it.
    pub on_host: bool,
}

impl Extent {
    fn buffer(self, offset: u64, len: u32) -> Buffer {
        Buffer { region: self.region, address: self.address + offset, len, on_host: self.on_host }
    }
}

#[derive(Debug)]
struct Window {
    own: Extent,
    /// By rank. Empty until all have told.
    parts: Vec<WindowRecord>,
    /// The requests and flushes that touch `own` or need `parts`.
    uses: usize,
    /// It is about to be removed, so nothing new should lean on it.
    retiring: bool,
}

/// Whether `len` bytes at `offset` lie within `size` bytes.
fn fits(offset: u64, len: u64, size: u64) -> bool {
    offset.checked_add(len).is_some_and(|end| end <= size)
}

#[derive(Debug)]
struct Request {
    /// Its transfers and writes that have not ended.
    parts: u32,
    /// The windows that it uses until then. 0 is none.
    windows: [u32; 2],
    kind: Kind,
    rank: usize,
    start: Start,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Put,
    Get,
    /// The answer to a get, which nobody tests.
    Reply,
}

/// What a posted operation was for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Note {
    /// With the request whose data it carries, if any.
    Packet {
        rank: usize,
        request: Option<usize>,
    },
    Write {
        stripe: usize,
    },
    Flush {
        rank: usize,
        window: u32,
    },
}

/// One rank of a group. Nothing here waits: `tick` drives it, and a failure is the whole group's.
#[derive(Debug)]
pub struct Group {
    config: Config,
    rank: usize,
    members: Vec<Member>,
    /// The members with something to send, or to wait for.
    active: VecDeque<usize>,
    /// The all-gather under way, and the next, which a faster rank may have begun.
    gathers: [Gather; 2],
    /// How many operations may be in flight to one rank. 0 until all have been introduced.
    depth: usize,
    direct: bool,
    /// Whether rails after the first carry anything: writes, or packets after a failover.
    uses_all_rails: bool,
    windows: BTreeMap<u32, Window>,
    /// The rank that could not register the last window, if one could not.
    spoiler: Option<usize>,
    requests: Slab<Request>,
    /// The writes that have not ended, or are in doubt.
    stripes: Slab<Stripe>,
    scheduler: Scheduler,
    free_blocks: Vec<u16>,
    completed: u64,
    packets_in_flight: usize,
    /// As of the last tick.
    now: Instant,
    gathering_since: Instant,
    next_watch: Instant,
    leaving: bool,
    failure: Option<Failure>,
    dropped: u64,
}

impl Group {
    /// Starts to join the ranks that have these `handles`, as `rank`. See [`Self::is_gathering`].
    pub fn new(
        config: Config,
        handles: &[Handle],
        rank: usize,
        now: Instant,
    ) -> Result<Self, Failure> {
        if handles.len() > MAX_RANKS {
            return Err(Failure::TooManyRanks(MAX_RANKS));
        }
        if handles.get(rank).is_none_or(|own| own.endpoint != config.introduction.endpoint) {
            return Err(Failure::Misuse("the handle at this rank is not that of this listener"));
        }
        if handles.iter().any(|handle| handle.fabric != config.fabric) {
            return Err(Failure::OtherFabric);
        }
        let first = |handle: &Handle| handle.listener.first_seq();
        Ok(Self {
            members: handles
                .iter()
                .enumerate()
                .map(|(index, handle)| {
                    Member::new(index, handle, first(&handles[rank]), first(handle))
                })
                .collect(),
            active: VecDeque::new(),
            gathers: collective::first_gathers(&config, handles.len()),
            depth: 0,
            direct: false,
            uses_all_rails: false,
            windows: BTreeMap::new(),
            spoiler: None,
            requests: Slab::new(),
            stripes: Slab::new(),
            scheduler: Scheduler::new(config.min_stripe_bytes, None),
            free_blocks: (0..BLOCKS).rev().collect(),
            completed: 0,
            packets_in_flight: 0,
            now,
            gathering_since: now,
            next_watch: now,
            leaving: false,
            failure: None,
            dropped: 0,
            config,
            rank,
        })
    }

    /// The group's failure, if it has one.
    pub fn check(&self) -> Result<(), Failure> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Whether data goes by RDMA, so that windows must be registered on the rails.
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    /// How many staging slots of [`crate::MAX_EAGER_BYTES`] GPU windows need, unless it is direct.
    pub fn staging_slots(&self) -> usize {
        self.members.len() * self.depth
    }

    /// How many packets and writes were ignored: malformed, repeated, late, or from a stranger.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Whether `request` is done. Once it is, it is forgotten.
    pub fn test(&mut self, request: usize) -> Result<bool, Failure> {
        self.check()?;
        let found = self.requests.get(request).filter(|found| found.kind != Kind::Reply);
        let done =
            found.ok_or(Failure::Misuse("the request was already reported done"))?.parts == 0;
        if done {
            self.requests.remove(request);
        }
        Ok(done)
    }

    /// Starts what is queued for `rank` now, and not at the next tick.
    pub fn transmit(&mut self, nic: &mut impl Nic, memory: &mut impl Memory, rank: usize) {
        let outcome = self.issue(nic, memory, rank);
        self.note(outcome);
        self.speak(nic, rank);
    }

    /// Drives everything. Returns whether the network had news.
    pub fn tick(&mut self, nic: &mut impl Nic, memory: &mut impl Memory, now: Instant) -> bool {
        self.now = now;
        match memory.completed() {
            Ok(ticket) => self.completed = ticket,
            Err(error) => self.fail(error.into()),
        }
        self.serve_all(nic, memory);
        let news = nic
            .poll(self.uses_all_rails, |nic, rail, event| self.on_event(nic, memory, rail, event));
        if news {
            self.serve_all(nic, memory);
        }
        if now >= self.next_watch {
            self.watch(nic, now);
        }
        news
    }

    fn serve_all(&mut self, nic: &mut impl Nic, memory: &mut impl Memory) {
        if self.gathers[0].is_running() && self.failure.is_none() {
            let outcome = self.advance_gather(nic);
            self.note(outcome);
        }
        for _ in 0..self.active.len() {
            let Some(rank) = self.active.pop_front() else { break };
            if self.failure.is_none() {
                let outcome =
                    self.apply(nic, memory, rank).and_then(|()| self.issue(nic, memory, rank));
                self.note(outcome);
            }
            self.speak(nic, rank);
            match self.has_business(rank) {
                true => self.active.push_back(rank),
                false => self.members[rank].listed = false,
            }
        }
    }

    fn on_event(
        &mut self,
        nic: &mut impl Nic,
        memory: &mut impl Memory,
        rail: u8,
        event: Event<'_>,
    ) {
        let heeded = match event {
            Event::Finished(op, result) => return self.on_finished(nic, op, result),
            Event::Undelivered(op, error, bytes) => {
                return self.on_undelivered(nic, op, error, bytes);
            }
            // A group fails as a whole, whichever rank is at fault.
            Event::Unattributed(error) | Event::Broken(error) => return self.fail(error.into()),
            Event::Landed { from, cookie, len } => self.on_landed(rail, from, cookie, len),
            Event::Packet(bytes) if *bytes == *PROBE => Some(()),
            Event::Packet(bytes) => self.on_packet(nic, memory, rail, &bytes),
        };
        self.dropped += u64::from(heeded.is_none());
    }

    /// Like each handler of what peers send, gives `None` if it ignored something.
    fn on_packet(
        &mut self,
        nic: &mut impl Nic,
        memory: &mut impl Memory,
        rail: u8,
        mut bytes: &[u8],
    ) -> Option<()> {
        let header = Header::decode(&mut bytes)
            .filter(|header| header.endpoint == self.config.introduction.endpoint)?;
        let rank = header.from.get() as usize;
        self.members.get_mut(rank)?.on_header(header);
        self.activate(rank);
        if header.flags & Header::FAILED != 0 && !self.leaving {
            self.fail(self.blame(rank, Failure::PeerAborted));
        }
        // It has not heard of our failure, whose news may have gone with a broken connection.
        if self.failure.is_some() && header.flags == 0 && self.is_lossy() {
            (self.members[rank].told, self.members[rank].gone) = (0, false);
        }
        let mut heeded = Some(());
        while !bytes.is_empty() && self.failure.is_none() {
            let item = match Item::decode(&mut bytes)? {
                Item::Act { seq, action } => {
                    self.on_put(nic, memory, (rank, rail), seq, action, None)
                }
                Item::Put { seq, to, action, bytes } => {
                    self.on_put(nic, memory, (rank, rail), seq, action, Some((to, bytes)))
                }
                Item::Ask { doubt } => self.on_ask(rank, doubt),
                Item::Answer { doubt, missing } => self.on_answer(rank, doubt, missing),
                Item::Tally { count, asks } => self.on_tally(rank, count, asks),
                Item::Gather { gather, round, chunk, bytes } => {
                    self.on_gather(rank, gather, round, chunk, bytes)
                }
            };
            heeded = heeded.and(item);
        }
        heeded
    }

    fn on_undelivered(&mut self, nic: &mut impl Nic, op: Op, error: NicError, bytes: Vec<u8>) {
        let Purpose::Group(Note::Packet { rank, .. }) = op.purpose else {
            return self.on_finished(nic, op, Err(error));
        };
        let paths = &mut self.members[rank].paths;
        match paths.on_failure(nic, op.lane, error) {
            Ok(()) => {
                paths.keep(bytes, op);
                self.activate(rank);
            }
            Err(error) => self.on_finished(nic, op, Err(error)),
        }
    }

    fn on_finished(&mut self, nic: &mut impl Nic, op: Op, result: Result<(), NicError>) {
        match op.purpose {
            Purpose::Group(Note::Packet { rank, request }) => {
                let paths = &mut self.members[rank].paths;
                paths.packets_in_flight -= 1;
                self.packets_in_flight -= 1;
                match result {
                    Ok(()) => paths.on_acknowledged(),
                    Err(error) => self.lose(rank, error.into()),
                }
                request.into_iter().for_each(|request| self.end_part(request));
            }
            Purpose::Group(Note::Write { stripe }) => self.on_written(nic, op, stripe, result),
            Purpose::Group(Note::Flush { rank, window }) => {
                self.note(result.map_err(Into::into));
                self.members[rank].inbound.reads -= 1;
                self.release(window);
            }
            Purpose::Probe { peer } => {
                if let Err(error) = self.members[peer].paths.on_probed(nic, op.lane, result) {
                    self.lose(peer, error.into());
                }
            }
            Purpose::Frames { .. } | Purpose::Message { .. } | Purpose::Job { .. } => {}
        }
    }

    fn open_request(&mut self, kind: Kind, rank: usize, len: u64, windows: [u32; 2]) -> usize {
        for window in windows {
            self.windows.entry(window).and_modify(|window| window.uses += 1);
        }
        self.requests.insert(Request {
            parts: 1,
            windows,
            kind,
            rank,
            start: Start::new(self.now, len),
        })
    }

    fn end_part(&mut self, index: usize) {
        let request = &mut self.requests[index];
        request.parts -= 1;
        if request.parts > 0 {
            return;
        }
        let (windows, kind) = (request.windows, request.kind);
        if kind == Kind::Reply {
            self.requests.remove(index);
        }
        windows.into_iter().for_each(|window| self.release(window));
    }

    fn release(&mut self, window: u32) {
        if let Some(window) = self.windows.get_mut(&window) {
            window.uses -= 1;
        }
    }

    fn activate(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.members[rank].listed, true) {
            self.active.push_back(rank);
        }
    }

    fn note(&mut self, outcome: Result<(), Failure>) {
        if let Err(failure) = outcome {
            self.fail(failure);
        }
    }

    fn blame(&self, rank: usize, cause: Failure) -> Failure {
        Failure::Rank { rank, host: self.members[rank].paths.host.clone(), cause: cause.into() }
    }
}

/// A signal: 64 bits to add to a word of the target's.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Signal {
    pub at: Place,
    pub value: u64,
}

impl From<Signal> for Action {
    fn from(Signal { at, value }: Signal) -> Self {
        Self::Signal { at, value }
    }
}
