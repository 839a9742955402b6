//! The calls that NCCL's GIN and RMA tables come down to.

use std::time::Instant;

use weft_buffer::Buffer;
use weft_status::{Awaited, Direction, Peer};
use zerocopy::{FromZeros, IntoBytes};

use super::dispatch::Dispatch;
use super::local::{Local, Options};
use super::member::{Acquaintance, Member};
use super::memory::Memory;
use super::outbound::Move;
use super::ranks::{Phase, Ranks};
use super::records::{Part, RankRecord, Record};
use super::requests::{Kind, Request};
use crate::failure::{Failure, Result};
use crate::limits::MAX_RANKS;
use crate::nic::{Host, Nic, NicError};
use crate::report::ReportSlice;
use crate::transport::{Config, Connection, State, Transport};
use crate::wire::{Action, Handle, Introduction, Place};

/// A signal: 64 bits to add to a word of the target's.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Signal {
    pub at: Place,
    pub value: u64,
}

/// One rank of a group. Nothing here waits: `tick` drives it, and a failure is the whole group's.
#[derive(Debug)]
pub struct Group {
    transport: Transport,
    ranks: Ranks,
}

impl Group {
    /// Starts to join the ranks that have these `handles`, as `rank`. See [`Self::is_gathering`].
    pub fn new(
        nic: &mut impl Nic,
        config: Config,
        options: Options,
        (handles, rank): (&[Handle], usize),
        now: Instant,
    ) -> Result<Self> {
        if handles.len() > MAX_RANKS {
            return Err(Failure::TooManyRanks(MAX_RANKS));
        }
        let own =
            handles.get(rank).filter(|own| own.contact.endpoint == config.introduction.endpoint);
        let own =
            own.ok_or(Failure::Misuse("the handle at this rank is not that of this listener"))?;
        if handles.iter().any(|handle| handle.fabric != config.fabric) {
            return Err(Failure::OtherFabric);
        }
        let mut transport = Transport::new(config, Buffer::EMPTY, now);
        // A link has the secret of the rank that receives its frames, and the index of their sender.
        let member = |(other, handle): (usize, &Handle)| {
            let peer = transport.with(nic).add_peer(handle.contact.clone());
            let (link, remote) = (own.listener.with_index(other), handle.listener.with_index(rank));
            Member::new(Connection::new(&mut transport, peer, link, Some(remote)))
        };
        let members = handles.iter().enumerate().map(member).collect();
        let Config { introduction, max_landings, .. } = transport.config.clone();
        let record = RankRecord {
            is_direct: options.direct,
            pulls: options.pulls,
            max_landings: max_landings.try_into().unwrap_or(u32::MAX),
            settings: RankRecord::hash_settings(&introduction.settings),
            introduction: Introduction { settings: String::new(), ..introduction },
        };
        Ok(Self { transport, ranks: Ranks::new(Local::new(rank, options), members, &record, now) })
    }

    /// The group's failure, if it has one.
    pub fn check(&self) -> Result {
        if let Phase::Failed(failure) = self.ranks.phase() { Err(failure.clone()) } else { Ok(()) }
    }

    /// Whether the joining, or the last [`Self::add_window`] or [`Self::gather`], still waits for other ranks.
    pub fn is_gathering(&self) -> Result<bool> {
        self.check().map(|()| self.ranks.is_gathering())
    }

    /// Whether data goes by RDMA, so that windows must be registered on the rails.
    pub fn is_direct(&self) -> bool {
        self.ranks.local.mode.is_direct
    }

    /// Whether large puts are pulled, so that host windows and the staging memory must be registered.
    pub fn pulls(&self) -> bool {
        self.ranks.local.mode.pulls
    }

    /// Whether our part of a window is registered on the rails.
    pub fn registers(&self, own: Buffer) -> bool {
        self.ranks.local.mode.registers(own)
    }

    /// Whether the group is direct, and has more ranks than its completion queues have room for.
    pub fn has_overflowed(&self) -> bool {
        self.is_direct() && !self.ranks.local.mode.takes_cookies
    }

    /// How many staging slots of [`crate::MAX_EAGER_BYTES`] GPU windows need, unless `is_direct`.
    pub fn staging_slots(&self) -> usize {
        self.ranks.members.len() * self.ranks.local.mode.depth
    }

    /// Starts to make a window of `own` and each other rank's part, and returns its number. A rank that
    /// could not register its part must still call this, with `None`, so that no other rank hangs.
    pub fn add_window(&mut self, nic: &impl Nic, own: Option<Buffer>) -> Result<u32> {
        if self.is_gathering()? {
            return Err(Failure::Misuse("another window is being registered"));
        }
        let (number, mut record) = (self.ranks.gather().number, Part::new_zeroed());
        if let Some(own) = own {
            (record.is_registered, record.on_host) = (1, own.on_host().into());
            (record.len, record.address) = (own.len().into(), (own.address() % 8).into());
            if self.is_direct() && !own.is_empty() {
                let target = nic.target(own);
                record.address = target.address.into();
                record.keys.iter_mut().zip(target.keys).for_each(|(to, &key)| *to = key.into());
            }
            self.ranks.local.windows.begin(number, own);
        }
        self.ranks.gathering_since = self.transport.now;
        self.ranks.gather().begin(record.as_bytes());
        Ok(number)
    }

    /// Fails if the ranks differ in a setting that they must share. This rank should then leave.
    pub fn join_outcome(&self) -> Result {
        self.ranks.disagreement.clone().map_or(Ok(()), Err)
    }

    /// Starts to gather a `record` from each rank.
    pub fn gather(&mut self, record: &Record) -> Result {
        if self.is_gathering()? {
            return Err(Failure::Misuse("another collective is under way"));
        }
        (self.ranks.gathering_since, self.ranks.records) = (self.transport.now, Some(Vec::new()));
        self.ranks.gather().begin(record);
        Ok(())
    }

    /// By rank, the records of the [`Self::gather`] that has just ended.
    pub fn take_records(&mut self) -> Vec<Record> {
        self.ranks.records.take().unwrap_or_default()
    }

    /// Fails if a rank could not register the last window, which the caller must then remove.
    pub fn window_outcome(&self) -> Result {
        let blame = |rank| Err(self.ranks.blame(&self.transport, rank, Failure::NoWindow));
        self.ranks.unregistered_rank.map_or(Ok(()), blame)
    }

    /// Forgets a window unless an operation of ours may still touch it, and returns whether it did.
    /// After a failure it never does. What peers still send for a forgotten window is dropped.
    pub fn try_remove_window(&mut self, window: u32) -> bool {
        let Local { windows, requests, mode, .. } = &mut self.ranks.local;
        windows.retire(window);
        let is_read = |own: Buffer| mode.registers(own) && self.transport.is_using(own.region());
        let is_idle = !requests.is_using(window) && !windows.whole(window).is_some_and(is_read);
        if is_idle && !self.ranks.has_failed() {
            self.ranks.local.windows.remove(window);
            return true;
        }
        false
    }

    /// Puts `len` bytes `from` our window `to` that of `rank`, and then gives the `signal`. The request
    /// is done when the source may be used again, and all of it has left this rank.
    pub fn put(
        &mut self,
        rank: usize,
        from: Place,
        to: Place,
        len: u64,
        signal: Option<Signal>,
    ) -> Result<usize> {
        self.check_rank(rank)?;
        let mut action = Action::None;
        if let Some(Signal { at, value }) = signal {
            let part = self.ranks.local.windows.part(rank, at, 8, "signal")?;
            if !part.address.get().wrapping_add(at.offset).is_multiple_of(8) {
                return Err(Failure::Misuse("the signal is not an aligned 64-bit word"));
            }
            action = Action::Signal { at, value };
        }
        let (Ranks { members, local, .. }, put) = (&mut self.ranks, Move { from, to, len, action });
        let request = members[rank].outbound.put(local, rank, put, self.transport.now)?;
        if members[rank].has_work() {
            self.ranks.activate(rank);
        }
        Ok(request)
    }

    /// Gets `len` bytes `from` the window of `rank` `to` ours, where the GPU sees them once it is done.
    pub fn get(&mut self, rank: usize, from: Place, to: Place, len: u64) -> Result<usize> {
        if len == 0 {
            return self.put(rank, to, from, 0, None);
        }
        self.check_rank(rank)?;
        let Ranks { members, local, .. } = &mut self.ranks;
        let get = Move { from, to, len, action: Action::None };
        let request = members[rank].outbound.get(local, rank, get, self.transport.now)?;
        self.ranks.activate(rank);
        Ok(request)
    }

    fn check_rank(&self, rank: usize) -> Result {
        self.check()?;
        if rank < self.ranks.members.len() {
            Ok(())
        } else {
            Err(Failure::Misuse("there is no such rank"))
        }
    }

    /// Whether `request` is done. Once it is, it is forgotten.
    pub fn test(&mut self, request: usize) -> Result<bool> {
        self.check()?;
        let found = self.ranks.local.requests.0.get(request).filter(|it| it.kind != Kind::Reply);
        let Some(found) = found else {
            return Err(Failure::Misuse("the request was already reported done"));
        };
        if self.is_done(found) {
            self.ranks.local.requests.0.remove(request);
            return Ok(true);
        }
        // A rank that has left may have gone with our packet on its way.
        let state = self.ranks.members[found.rank].connection.state();
        if found.parts == 0 && matches!(state, State::Lost(_)) {
            let failure = self.ranks.blame(&self.transport, found.rank, Failure::PeerClosed);
            self.ranks.fail(&mut self.transport, failure);
        }
        self.check().map(|()| false)
    }

    fn is_done(&self, request: &Request) -> bool {
        let Member { connection, outbound, has_left, .. } = &self.ranks.members[request.rank];
        request.parts == 0
            && (connection.is_delivered(&self.transport, request.last_packet)
                || outbound.is_acked(request.last_seq)
                || (*has_left && request.is_signal_alone()))
    }

    /// Starts what is queued for `rank` now, and not at the next tick.
    pub fn transmit(&mut self, nic: &mut impl Nic, memory: &mut impl Memory, rank: usize) {
        self.ranks.serve(&mut self.transport.with(nic), memory, rank);
        self.transport.transmit(nic);
    }

    /// Like [`Self::transmit`], for all ranks.
    pub fn transmit_all(&mut self, nic: &mut impl Nic, memory: &mut impl Memory) {
        self.ranks.serve_all(&mut self.transport.with(nic), memory);
        self.transport.transmit(nic);
    }

    /// Fails the group for an error that came with no completion, and tells the other ranks.
    pub fn fail(&mut self, error: NicError) {
        self.ranks.fail(&mut self.transport, error.into());
    }

    /// Drives everything, and does a slice of what is due at `now`. Returns whether anything happened.
    pub fn tick(&mut self, nic: &mut impl Nic, memory: &mut impl Memory, now: Instant) -> bool {
        let Self { transport, ranks } = self;
        match memory.completed() {
            Ok(ticket) => ranks.local.completed = ticket,
            Err(error) => ranks.fail(transport, error.into()),
        }
        ranks.serve_all(&mut transport.with(nic), memory);
        let has_events = transport.tick(nic, &mut Dispatch { ranks, memory }, now);
        if has_events {
            ranks.serve_all(&mut transport.with(nic), memory);
        }
        transport.transmit(nic);
        has_events
    }

    /// Whether more is due than the last [`Self::tick`] has done.
    pub fn is_watching(&self) -> bool {
        self.transport.is_watching()
    }

    /// Starts to close. Queued operations still go, and then each rank that we know gets a `Close`.
    pub fn leave(&mut self) {
        self.ranks.leave();
    }

    /// Fails the group, and tells the others. The rails are about to be closed.
    pub fn abort(&mut self) {
        self.ranks.fail(&mut self.transport, Failure::Aborted);
    }

    /// Whether every packet has been delivered, or never will be.
    pub fn is_silent(&self) -> bool {
        self.transport.is_silent()
    }

    /// Whether the rails can be closed without losing anything that another rank needs.
    pub fn is_drained(&self) -> bool {
        let is_served = |member: &Member| {
            let peer = &self.transport.peers()[member.connection.peer];
            // A rank that has left may have closed, and then the provider refuses packets for it.
            if member.is_absent() {
                let is_refused = peer.liveness.packets.was_refused && peer.lanes.is_silent();
                return peer.is_silent() || is_refused;
            }
            let is_told =
                member.acquaintance == Acquaintance::Stranger || !member.connection.is_open();
            is_told && peer.is_silent() && member.has_sent_all() && member.outbound.in_flight() == 0
        };
        let Self { ranks, transport } = self;
        if ranks.has_failed() { transport.is_silent() } else { ranks.members.iter().all(is_served) }
    }

    /// How many packets and writes were ignored: malformed, repeated, late, or from a stranger.
    pub fn dropped(&self) -> u64 {
        self.transport.dropped
    }

    /// One slice of the group's traffic and stalls at `now`, for [`crate::collect_report`].
    pub fn report(&self, nic: &impl Host, now: Instant, start: usize) -> ReportSlice {
        let (Ranks { members, local, .. }, is_well) = (&self.ranks, !self.ranks.has_failed());
        let awaited = self.ranks.awaited_rank().filter(|_| is_well);
        let indices = start..members.len().max(local.requests.0.capacity());
        self.transport.report(now, indices, &mut |slice, index| {
            if awaited == Some(index) {
                let awaits = if local.mode.depth == 0 { Awaited::Connect } else { Awaited::Window };
                slice.add_wait(index, (Direction::Receive, awaits), 0, self.ranks.gathering_since);
            }
            let is_met = members.get(index).is_some_and(|it| it.acquaintance == Acquaintance::Met);
            if is_met || awaited == Some(index) {
                let peer = self.transport.peers()[index].report(nic);
                slice.peers.push((index, Peer { gin_rank: Some(index as u32), ..peer }));
            }
            let request = local.requests.0.get(index).filter(|it| is_well && !self.is_done(it));
            let Some(&Request { kind, rank, len, since, .. }) = request else { return };
            let is_full = members[rank].outbound.in_flight() >= local.mode.depth;
            let wait = match kind {
                Kind::Get | Kind::Read => (Direction::Receive, Awaited::Data),
                _ if is_full => (Direction::Send, Awaited::Acknowledgement),
                Kind::Put | Kind::Reply => (Direction::Send, Awaited::Nic),
            };
            slice.add_wait(rank, wait, len, since);
        })
    }
}
