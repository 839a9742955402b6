//! An operation on the application's memory, from its first part being queued to its last one ending.
//!
//! A stripe whose write has timed out may have landed all the same, and its buffer may be the
//! target's again. So it is *unconfirmed* until the target has answered a question about it.

use weft_buffer::Buffer;

use super::arrival::Attempts;
use super::lanes::each_bit;
use super::load::{Load, Pool};
use super::peer::{Blocked, Peer, Posted, check};
use super::peers::PeerId;
use super::stripe::{self, Cut};
use crate::limits::MAX_RAILS;
use crate::nic::{Nic, NicError, Op, Purpose, Write};
use crate::wire::{Answer, Control, Cookie, Link, Question, Seq};

/// Rails may fail in turn, so an upload goes round them more than once.
const MAX_UPLOAD_FAILURES: u8 = 2 * MAX_RAILS as u8;

/// It names its transfer until that has been reported to the client.
pub type TransferId = u32;

/// The client's names for a transfer.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// The index of the connection's link.
    pub connection: u32,
    /// A request, or a bounce buffer.
    pub item: u32,
    /// The number of the buffer or operation.
    pub seq: Seq,
}

/// The keys of one of the target's registrations, by its rails.
pub type Keys = [u64; MAX_RAILS];

/// Where a write goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub address: u64,
    pub keys: Keys,
    /// If the stripes carry no cookies, the client must tell the target once they are in place.
    pub takes_cookies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A write, and whether its stripes carried cookies.
    Write(bool),
    /// The move of an eager message from a bounce buffer into GPU memory, with a bit for each rail tried.
    Upload(u8),
    Flush,
}

/// A transfer that has ended, and can no longer touch anything.
#[derive(Debug)]
pub struct Finished {
    pub owner: Owner,
    pub kind: Kind,
    pub len: u32,
    /// A cancelled transfer has no error.
    pub error: Option<NicError>,
}

#[derive(Debug)]
pub enum Work {
    /// Its parts are stripes, and their ways are lanes.
    Write { peer: PeerId, to: Link, destination: Destination, cut: Cut, attempts: Attempts },
    /// It has one part, whose way is a rail.
    Upload { from: Buffer, rails: u8, failures: u8 },
    /// Its parts are reads, and their ways are rails.
    Flush,
}

#[derive(Debug)]
pub struct Transfer {
    pub owner: Owner,
    pub buffer: Buffer,
    pub work: Work,
    ways: [u8; MAX_RAILS],
    /// A bit for each part.
    waiting: u8,
    posted: u8,
    unconfirmed: u8,
    /// Whether it has failed or been cancelled, so that nothing more is posted.
    is_stopped: bool,
    error: Option<NicError>,
}

impl Transfer {
    /// Has a part for each bit of `ways`.
    #[inline(always)]
    pub fn new(owner: Owner, buffer: Buffer, work: Work, ways: u8) -> Self {
        let (waiting, mut each) = (u8::MAX >> (8 - ways.count_ones()), [0; MAX_RAILS]);
        each.iter_mut().zip(each_bit(ways)).for_each(|(place, way)| *place = way);
        let (posted, unconfirmed, is_stopped, error) = Default::default();
        Self { owner, buffer, work, ways: each, waiting, posted, unconfirmed, is_stopped, error }
    }

    /// The peer that a write goes to.
    pub fn peer(&self) -> Option<PeerId> {
        if let Work::Write { peer, .. } = self.work { Some(peer) } else { None }
    }

    pub fn has_ended(&self) -> bool {
        self.waiting | self.posted | self.unconfirmed == 0
    }

    /// Whether it has parts that neither the NIC has nor have ended.
    pub fn is_held(&self) -> bool {
        self.waiting | self.unconfirmed != 0
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    #[inline(always)]
    pub fn finish(self) -> Finished {
        let kind = match self.work {
            Work::Write { destination, .. } => Kind::Write(destination.takes_cookies),
            Work::Upload { rails, .. } => Kind::Upload(rails),
            Work::Flush => Kind::Flush,
        };
        Finished { owner: self.owner, kind, len: self.buffer.len() as u32, error: self.error }
    }

    /// Posts the stripes that wait. This is transfer `id`, and a write to `peer`.
    #[inline(always)]
    pub fn post_stripes(
        &mut self,
        id: TransferId,
        nic: &mut impl Nic,
        peer: &mut Peer,
        load: &mut Load,
    ) -> Posted {
        let Work::Write { to, ref destination, cut, attempts, .. } = self.work else {
            return Ok(());
        };
        let first = Cookie::new(to.index(), self.owner.seq, cut.count);
        for index in each_bit(self.waiting) {
            let ((offset, len), way) = (cut.stripe(index), &mut self.ways[usize::from(index)]);
            if peer.lanes.is_down(*way) {
                *way = relocate(peer, load, *way, len)?;
            }
            let (stamp, lane) = (peer.lanes.stamp(nic, len), peer.lanes.get_mut(*way));
            if !load.admits(Pool::Transfers, lane.local, lane.writes) {
                return Err(if lane.writes > 0 { Blocked::ByItself } else { Blocked::ByRail });
            }
            let write = Write {
                rail: lane.local,
                to: lane.write_route.expect("a peer is opened for writes before any is made"),
                source: self.buffer.slice(offset.into(), len.into()),
                address: destination.address.wrapping_add(offset.into()),
                key: destination.keys[usize::from(lane.remote) % MAX_RAILS],
                cookie: destination.takes_cookies.then(|| first.stripe(index, attempts.of(index))),
            };
            let post = nic.write(&write, Op { purpose: Purpose::Transfer, index, id, stamp });
            check(post, &mut peer.liveness.writes.was_refused)?;
            lane.writes += 1;
            load.begin(Pool::Transfers, write.rail);
            (self.waiting, self.posted) = (self.waiting & !(1 << index), self.posted | 1 << index);
        }
        Ok(())
    }

    /// Posts the waiting parts of an upload or a flush. This is transfer `id`.
    pub fn post_local(&mut self, id: TransferId, nic: &mut impl Nic, load: &mut Load) -> Posted {
        for index in each_bit(self.waiting) {
            let (rail, op) = (self.way(index), Op { index, id, ..Op::default() });
            let post = match self.work {
                Work::Upload { from, .. } => nic.upload(rail, from, self.buffer, op),
                Work::Flush => nic.flush(rail, self.buffer, op),
                Work::Write { .. } => return Ok(()),
            };
            check(post, &mut false)?;
            load.begin(Pool::Transfers, rail);
            (self.waiting, self.posted) = (self.waiting & !(1 << index), self.posted | 1 << index);
        }
        Ok(())
    }

    /// The lane of a stripe, or the rail of another part.
    pub fn way(&self, index: u8) -> u8 {
        self.ways[usize::from(index) % MAX_RAILS]
    }

    /// The length of a stripe.
    pub fn stripe_len(&self, index: u8) -> u32 {
        if let Work::Write { cut, .. } = self.work { cut.stripe(index).1 } else { 0 }
    }

    /// The NIC has finished with a part, for better or worse.
    pub fn on_completion(&mut self, index: u8) {
        self.posted &= !(1 << index);
    }

    /// A stripe no longer counts against its rail.
    pub fn unload(&self, index: u8, peer: &Peer, load: &mut Load) {
        let rail = peer.lanes.get(self.way(index)).local;
        load.rail_mut(rail).bytes -= u64::from(self.stripe_len(index));
    }

    /// Has a stripe posted again.
    pub fn retry(&mut self, index: u8) {
        self.waiting |= 1 << index;
    }

    /// Has an upload posted again by the next of so many rails. Returns false if it has failed too often.
    pub fn retry_upload(&mut self, rail_count: usize) -> bool {
        let Work::Upload { rails, failures, .. } = &mut self.work else { return false };
        self.ways[0] = (self.ways[0] + 1) % rail_count as u8;
        (*rails, *failures) = (*rails | 1 << self.ways[0], *failures + 1);
        rail_count > 1 && *failures < MAX_UPLOAD_FAILURES
    }

    /// A stripe has timed out. Asks the target about it, unless it carried no cookie: the target then
    /// still waits for word of the whole write. Returns whether it can be posted again at once.
    pub fn on_timeout(&mut self, id: TransferId, index: u8, peer: &mut Peer) -> bool {
        let Some((to, question)) = self.question(id, index) else { return true };
        self.unconfirmed |= 1 << index;
        peer.outbox.push(|out| Control::Ask(question).encode(to, out));
        false
    }

    /// Takes the answer to a question that was put `to` that connection. Returns whether it was awaited.
    pub fn on_answer(&mut self, to: Link, Answer { question, missing }: Answer) -> bool {
        let index = question.cookie.index();
        let is_awaited = self.unconfirmed >> index & 1 == 1
            && self.question(question.transfer, index) == Some((to, question));
        if is_awaited && let Work::Write { attempts, .. } = &mut self.work {
            self.unconfirmed &= !(1 << index);
            if missing {
                attempts.disown(question.cookie);
            }
        }
        is_awaited
    }

    fn question(&self, transfer: TransferId, index: u8) -> Option<(Link, Question)> {
        let Work::Write { to, destination, cut, attempts, .. } = &self.work else { return None };
        let seq = self.owner.seq;
        let cookie = Cookie::new(to.index(), seq, cut.count).stripe(index, attempts.of(index));
        destination.takes_cookies.then_some((*to, Question { transfer, seq, cookie }))
    }

    /// Gives up the parts that the NIC does not have, and gives a bit for each.
    pub fn stop(&mut self, error: Option<NicError>) -> u8 {
        if !std::mem::replace(&mut self.is_stopped, true) {
            self.error = error;
        }
        std::mem::take(&mut self.waiting) | std::mem::take(&mut self.unconfirmed)
    }
}

/// Moves a stripe of `len` bytes from a lane that is down to the least loaded one that works.
#[cold]
fn relocate(peer: &Peer, load: &mut Load, from: u8, len: u32) -> Result<u8, Blocked> {
    let to = stripe::lightest(&peer.lanes, load, peer.lanes.working().ok_or(Blocked::ByItself)?);
    load.rail_mut(peer.lanes.get(from).local).bytes -= u64::from(len);
    load.rail_mut(peer.lanes.get(to).local).bytes += u64::from(len);
    Ok(to)
}
