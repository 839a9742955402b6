//! The ranks of a group together: their all-gathers, which of them are watched, and how a failure spreads.
//!
//! A kernel that waits for a signal makes no call, so no rank can tell whom it depends on. Each
//! therefore watches its *neighbours*, which are the ranks at a distance of a power of two, and the
//! next rank that has not left. A rank that finds a failure tells all that it has met, and they do the same.

use std::collections::VecDeque;
use std::time::Instant;

use zerocopy::FromBytes;

use super::local::{Local, Mode};
use super::member::{Acquaintance, Member};
use super::memory::{BLOCKS, Memory};
use super::pulls;
use super::records::{Part, RankRecord, Record};
use crate::failure::{Failure, Result};
use crate::gather::{Chunk, Gather};
use crate::nic::{Fault, Nic, NicError};
use crate::transport::{Io, Transport};
use crate::wire::{Close, Control, Reason};

/// The most staging blocks that the puts to one rank may hold.
const MAX_BLOCK_SHARE: usize = 16;

/// How far the group is from its end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    Running,
    /// Queued operations still go. Once all are delivered, each rank but strangers gets a `Close`.
    Leaving,
    Failed(Failure),
}

#[derive(Debug)]
pub struct Ranks {
    pub local: Local,
    pub members: Vec<Member>,
    phase: Phase,
    /// The members that may have something to do.
    active: VecDeque<usize>,
    /// The all-gather under way or about to be, and the next, which a faster rank may have begun.
    /// Number 0 introduces the ranks, and each later one makes the window of its number, or `records`.
    gathers: [Gather; 2],
    pub gathering_since: Instant,
    /// Set while the all-gather is one of [`super::Group::gather`], and filled when that ends.
    pub records: Option<Vec<Record>>,
    /// Names a rank whose settings differ from ours, if any do.
    pub disagreement: Option<Failure>,
    /// The rank that could not register the last window, if one could not.
    pub unregistered_rank: Option<usize>,
    /// How many ranks in a row after this one are known to be absent, and how many after those are
    /// watched in their place.
    absent_successors: usize,
    watched_successors: usize,
}

impl Ranks {
    /// Starts the first all-gather, with our own `record`.
    pub fn new(local: Local, members: Vec<Member>, record: &RankRecord, now: Instant) -> Self {
        let mut first = Gather::new(0, members.len(), RankRecord::bytes(&record.introduction));
        first.begin(&record.encode());
        Self {
            gathers: [first, Gather::new(1, members.len(), size_of::<Part>())],
            local,
            members,
            phase: Phase::Running,
            active: VecDeque::new(),
            gathering_since: now,
            records: None,
            disagreement: None,
            unregistered_rank: None,
            absent_successors: 0,
            watched_successors: 1,
        }
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.phase, Phase::Failed(_))
    }

    pub fn gather(&mut self) -> &mut Gather {
        &mut self.gathers[0]
    }

    pub fn is_gathering(&self) -> bool {
        self.gathers[0].is_running()
    }

    /// The rank that the running all-gather waits for.
    pub fn awaited_rank(&self) -> Option<usize> {
        let round = self.gathers[0].awaited_round().filter(|_| self.is_gathering())?;
        Some((self.local.rank + (1 << round)) % self.members.len())
    }

    /// Marks `rank` as met, and gives it a turn at the next tick.
    pub fn activate(&mut self, rank: usize) {
        self.members[rank].acquaintance = Acquaintance::Met;
        if !std::mem::replace(&mut self.members[rank].is_active, true) {
            self.active.push_back(rank);
        }
    }

    pub fn leave(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Leaving;
            for rank in 0..self.members.len() {
                if self.members[rank].acquaintance != Acquaintance::Stranger {
                    self.activate(rank);
                }
            }
        }
    }

    /// Fails the group, and tells the ranks that are not strangers and the neighbours.
    pub fn fail(&mut self, transport: &mut Transport, failure: Failure) {
        if self.has_failed() {
            return;
        }
        let reason = reason_for(&failure);
        self.phase = Phase::Failed(failure);
        for rank in 0..self.members.len() {
            if self.members[rank].acquaintance != Acquaintance::Stranger || self.is_neighbour(rank)
            {
                self.members[rank].close(transport, reason);
            }
        }
    }

    pub fn blame(&self, transport: &Transport, rank: usize, cause: Failure) -> Failure {
        Failure::Rank { rank, host: transport.peers()[rank].host.clone(), cause: cause.into() }
    }

    /// Unwraps the `outcome` of work for `rank`. An error fails the group, and gives the default value.
    pub fn check<T: Default>(
        &mut self,
        transport: &mut Transport,
        rank: usize,
        outcome: Result<T>,
    ) -> T {
        outcome.unwrap_or_else(|cause| {
            let is_ours = matches!(cause, Failure::Nic(NicError { fault: Fault::Local, .. }));
            let failure = if is_ours { cause } else { self.blame(transport, rank, cause) };
            self.fail(transport, failure);
            T::default()
        })
    }

    /// Gives the all-gather and each active member a turn.
    pub fn serve_all(&mut self, io: &mut Io<impl Nic>, memory: &mut impl Memory) {
        if self.is_gathering()
            && !self.has_failed()
            && let Err(failure) = self.advance_gather(io)
        {
            self.fail(io.transport, failure);
        }
        // With an operation undelivered we send no `Close`, so that its target takes us for dead.
        let may_close = self.phase == Phase::Leaving
            && !self.active.iter().any(|&rank| self.members[rank].is_owed(io.transport));
        for _ in 0..self.active.len() {
            let Some(rank) = self.active.pop_front() else { break };
            self.serve(io, memory, rank);
            let member = &mut self.members[rank];
            if may_close && member.has_sent_all() {
                member.close(io.transport, Reason::Done);
            }
            let is_untold = self.phase == Phase::Leaving && member.connection.is_open();
            member.is_active =
                (member.has_work() || is_untold) && !matches!(self.phase, Phase::Failed(_));
            if member.is_active {
                self.active.push_back(rank);
            }
        }
    }

    pub fn serve(&mut self, io: &mut Io<impl Nic>, memory: &mut impl Memory, rank: usize) {
        if let Phase::Failed(failure) = &self.phase {
            return self.members[rank].close(io.transport, reason_for(failure));
        }
        self.local.block_share =
            (usize::from(BLOCKS) / (self.active.len() + 1)).clamp(1, MAX_BLOCK_SHARE);
        let outcome = self.members[rank].serve(io, memory, &mut self.local);
        self.check(io.transport, rank, outcome);
    }

    fn advance_gather(&mut self, io: &mut Io<impl Nic>) -> Result {
        let (ranks, gather) = (self.members.len(), self.gathers[0].number);
        while let Some(Chunk { round, number, bytes }) = self.gathers[0].next_chunk() {
            let to = (self.local.rank + ranks - (1 << round)) % ranks;
            if self.members[to].is_absent() {
                return Err(self.blame(io.transport, to, Failure::PeerClosed));
            }
            let frame = Control::Chunk { gather, round, number, bytes };
            self.members[to].connection.queue(io.transport, &frame);
            self.members[to].chunks_sent += 1;
            self.gathers[0].on_sent();
            self.activate(to);
        }
        if let Some(rank) = self.awaited_rank() {
            self.members[rank].acquaintance = Acquaintance::Met;
            if self.members[rank].has_nothing_more() {
                return Err(self.blame(io.transport, rank, Failure::PeerClosed));
            }
            return Ok(());
        }
        // The all-gather ends only once our chunks are posted, since no later call may come.
        if self.neighbours().any(|rank| !io.transport.peers()[rank].has_posted_all()) {
            return Ok(());
        }
        self.gathers.swap(0, 1);
        let next = Gather::new(gather.wrapping_add(2), ranks, size_of::<Part>());
        let finished = std::mem::replace(&mut self.gathers[1], next);
        let records = finished.records_by_rank(self.local.rank);
        if self.local.mode.depth == 0 {
            let records = records.map(RankRecord::decode).collect::<Option<Vec<_>>>();
            let records = records.ok_or(Failure::Violation("an introduction is malformed"))?;
            return self.meet(io, &records);
        }
        if let Some(wanted) = &mut self.records {
            wanted.extend(records.filter_map(|record| Record::try_from(record).ok()));
            return Ok(());
        }
        let parts: Vec<_> =
            records.filter_map(|record| Part::read_from_bytes(record).ok()).collect();
        self.unregistered_rank = parts.iter().position(|part| part.is_registered == 0);
        match self.unregistered_rank {
            None => self.local.windows.complete(gather, parts),
            // A flush may be reading the window, so it is removed as any other is.
            Some(_) => self.local.windows.retire(gather),
        }
        Ok(())
    }

    fn meet(&mut self, io: &mut Io<impl Nic>, records: &[RankRecord]) -> Result {
        // Every rank must find a disagreement by itself, so the group does not fail for it here.
        self.disagreement = records.iter().enumerate().find_map(|(rank, record)| {
            let cause = record.check_settings(&io.transport.config.introduction.settings).err()?;
            Some(Failure::Rank {
                rank,
                host: record.introduction.host.clone(),
                cause: cause.into(),
            })
        });
        let mode = Mode::agree(records, io.transport.config.fails_over);
        for (rank, RankRecord { introduction, .. }) in records.iter().enumerate() {
            io.meet(rank, introduction, mode.is_direct || mode.pulls)?;
            self.members[rank].inbound.depth = mode.depth;
        }
        self.local.mode = mode;
        Ok(())
    }

    fn neighbours(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, ranks) = (self.local.rank, self.members.len());
        let either_way =
            move |distance| [(rank + distance) % ranks, (rank + ranks - distance) % ranks];
        self.gathers[0].distances().flat_map(either_way)
    }

    /// How many steps round the ring `rank` comes after this one.
    fn distance_to(&self, rank: usize) -> usize {
        (rank + self.members.len() - self.local.rank) % self.members.len()
    }

    fn is_neighbour(&self, rank: usize) -> bool {
        let distance = self.distance_to(rank);
        distance != 0
            && (distance.is_power_of_two() || (self.members.len() - distance).is_power_of_two())
    }

    /// Skips the next ranks that are absent. The more have left, the more are hailed at once, so
    /// that a rank that is still there is soon found.
    fn update_successors(&mut self) {
        let (rank, ranks) = (self.local.rank, self.members.len());
        let successor = |steps: usize| &self.members[(rank + 1 + steps) % ranks];
        while self.absent_successors + 1 < ranks && successor(self.absent_successors).is_absent() {
            self.absent_successors += 1;
        }
        let is_found = successor(self.absent_successors).acquaintance == Acquaintance::Met;
        self.watched_successors = if is_found { 1 } else { self.absent_successors.max(1) };
    }

    /// Called each second for each rank, from 0 up.
    pub fn watch(&mut self, transport: &mut Transport, rank: usize) {
        let (timeout, is_joining) = (transport.config.connect_timeout, self.local.mode.depth == 0);
        if rank == 0 {
            self.update_successors();
            if is_joining && transport.now >= self.gathering_since + timeout {
                let awaited = self.awaited_rank().unwrap_or(self.local.rank);
                self.check::<()>(transport, awaited, Err(Failure::TimedOut(timeout)));
            }
        }
        let steps = self.distance_to(rank).wrapping_sub(self.absent_successors + 1);
        let is_successor = steps < self.watched_successors;
        let is_awaited = self.is_neighbour(rank) && self.awaited_rank() == Some(rank);
        let is_watched = is_awaited || (!is_joining && (is_successor || self.is_neighbour(rank)));
        let member = &mut self.members[rank];
        if self.phase != Phase::Running || !(is_watched || member.acquaintance == Acquaintance::Met)
        {
            return;
        }
        let (counts, unacked) = (member.counts(), member.outbound.oldest_unacked());
        if !member.is_absent()
            && (is_watched || member.is_active || unacked.is_some() && transport.config.is_lossy())
        {
            member.connection.on_wait();
        }
        if is_joining {
            return;
        }
        if member.acquaintance == Acquaintance::Stranger {
            member.acquaintance = Acquaintance::Hailed;
            member.connection.request_count(transport, counts);
        }
        // A target cannot know what it misses, so the rank with unacknowledged operations asks. It does
        // not ask for queued ones alone, since the requests would take the room that those wait for.
        let is_busy = member.is_active && !member.outbound.has_queued();
        let is_owed = is_awaited || is_busy || member.acquaintance == Acquaintance::Hailed;
        let awaited =
            unacked.or(is_owed.then_some(counts.arrived)).filter(|_| transport.config.is_lossy());
        let outcome = member
            .connection
            .watch(transport, counts, awaited)
            .and_then(|()| pulls::watch(transport, &member.connection, &mut member.inbound));
        self.check(transport, rank, outcome);
    }

    pub fn on_close(
        &mut self,
        transport: &mut Transport,
        rank: usize,
        close: Close,
    ) -> Result<bool> {
        let is_new = self.members[rank].connection.on_close(close);
        let is_other = |other| other != self.local.rank && other < self.members.len();
        match close.reason {
            _ if self.phase != Phase::Running => {}
            Reason::Done => self.members[rank].has_left = true,
            Reason::RankFailed(other) if is_other(other as usize) => {
                let failure = self.blame(transport, other as usize, Failure::ReportedBy(rank));
                self.fail(transport, failure);
            }
            _ => return Err(Failure::PeerAborted),
        }
        Ok(is_new)
    }

    pub fn on_chunk(&mut self, rank: usize, gather: u32, chunk: Chunk) -> bool {
        let distance = Some(self.distance_to(rank));
        let gather = self.gathers.iter_mut().find(|it| it.number == gather);
        let gather = gather.filter(|it| it.distances().nth(chunk.round.into()) == distance);
        let is_new = gather.is_some_and(|gather| gather.receive(chunk));
        self.members[rank].chunks_received += usize::from(is_new);
        is_new
    }
}

/// What the other ranks are told of a `failure`.
fn reason_for(failure: &Failure) -> Reason {
    let Failure::Rank { rank, cause, .. } = failure else { return Reason::Aborted };
    let is_gone =
        matches!(**cause, Failure::Nic(_) | Failure::PeerAborted | Failure::ReportedBy(_));
    if is_gone { Reason::RankFailed(*rank as u32) } else { Reason::Aborted }
}
