//! An operation on the application's memory, from its first part being queued to its last one ending.
//!
//! A stripe whose write has timed out may have landed all the same, and the target may be reusing
//! its buffer. So the stripe is *unconfirmed* until the target has answered a question about it.

use weft_buffer::Buffer;

use super::arrival::Attempts;
use super::lanes::each_bit;
use super::load::{Load, Pool};
use super::peer::{Blocked, Peer, Posted, check};
use super::peers::PeerId;
use super::stripe::{self, Cut, Ways};
use crate::limits::MAX_RAILS;
use crate::nic::{Nic, NicError, Op, Write};
use crate::wire::{Answer, Cookie, Eager, Flow, Link, Question, Seq};

/// Rails may fail in turn, so an upload goes round them more than once.
const MAX_UPLOAD_FAILURES: u8 = 2 * MAX_RAILS as u8;

/// Names a transfer until its end has been reported to the client.
pub type TransferId = u32;

/// The client's names for a transfer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Owner {
    /// The index of the connection's link.
    pub connection: u32,
    /// The index of a request, or of a bounce buffer.
    pub item: u32,
    /// The number of the buffer or operation.
    pub seq: Seq,
}

/// The keys of one of the target's registrations, by its rails.
pub type Keys = [u64; MAX_RAILS];

/// Where a write goes, or a read comes from.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    pub address: u64,
    pub keys: &'a Keys,
    /// If the stripes carry no cookies, the client must tell the target once they are in place.
    pub takes_cookies: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// A write, and whether its stripes carried cookies.
    Write(bool),
    /// A read of a peer's memory. It is cut and posted as a write is, and is harmless twice.
    Read,
    /// The move of an eager message from a bounce buffer into GPU memory, with a bit for each rail tried.
    Upload(u8),
    /// An eager message that the NIC reads in place.
    Send,
    #[default]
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

/// What a write or a read needs beside its keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stripes {
    pub to: Link,
    pub address: u64,
    pub cut: Cut,
    pub attempts: Attempts,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Work {
    /// A write or a read. Its parts are stripes, and `Transfer::ways` holds their lanes.
    Striped(Stripes),
    /// An eager message that is sent in place, as one part on one lane.
    Send { to: Link, frame: Eager },
    /// A loopback write from a bounce buffer into GPU memory, as one part on one local rail.
    Upload { from: Buffer, failures: u8 },
    /// One read for each local rail to be flushed.
    #[default]
    Flush,
}

/// What a transfer is to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Job {
    pub owner: Owner,
    pub buffer: Buffer,
    /// `None` for an upload or a flush.
    pub peer: Option<u32>,
    pub kind: Kind,
    pub work: Work,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Transfer {
    pub job: Job,
    /// The peer's keys, for a write or a read.
    pub keys: Keys,
    pub ways: Ways,
    pub parts: Parts,
}

/// How far a transfer has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parts {
    /// Masks, with a bit for each part. A part is `counted` in the statistics when first posted.
    waiting: u8,
    posted: u8,
    unconfirmed: u8,
    counted: u8,
    /// The mask of rails that have posted parts. A rail with several is cleared when the first ends.
    rails: u8,
    /// Whether the transfer has failed or been cancelled, so that nothing more is posted.
    is_stopped: bool,
}

impl Parts {
    /// `count` parts, all waiting to be posted.
    pub fn new(count: u8) -> Self {
        Self { waiting: u8::MAX >> (8 - count), ..Self::default() }
    }

    #[inline]
    pub fn on_posted(&mut self, part: u8, rail: u8) {
        self.counted |= 1 << part;
        (self.waiting, self.posted) = (self.waiting & !(1 << part), self.posted | 1 << part);
        self.rails |= 1 << rail;
    }

    /// A part has completed or failed on `rail`.
    pub fn on_completion(&mut self, part: u8, rail: u8) {
        (self.posted, self.rails) = (self.posted & !(1 << part), self.rails & !(1 << rail));
    }

    /// The mask of rails to poll. Parts end at about the same time, so one will do until the first has.
    #[inline]
    pub fn awaited_rails(&self) -> u8 {
        match self.rails {
            0 => u8::MAX,
            rails if self.posted == self.counted => rails & rails.wrapping_neg(),
            rails => rails,
        }
    }

    pub fn is_posted(&self) -> bool {
        self.posted != 0
    }

    pub fn has_ended(&self) -> bool {
        self.waiting | self.posted | self.unconfirmed == 0
    }

    /// Whether some part waits to be posted or confirmed.
    pub fn is_held(&self) -> bool {
        self.waiting | self.unconfirmed != 0
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Marks a part to be posted again.
    pub fn retry(&mut self, part: u8) {
        self.waiting |= 1 << part;
    }

    /// Gives up the parts that the NIC does not have. Returns whether that has ended the transfer.
    pub fn stop(&mut self) -> bool {
        let was_held = self.is_held();
        (self.is_stopped, self.waiting, self.unconfirmed) = (true, 0, 0);
        was_held && self.has_ended()
    }
}

impl Job {
    pub fn is_for(&self, peer: PeerId) -> bool {
        self.peer == Some(peer as u32)
    }

    /// How many sent messages this job counts as.
    #[inline]
    pub fn messages(&self) -> u64 {
        (self.kind != Kind::Read).into()
    }

    /// Posts the part that `op` names to `peer`, and returns its rail. `is_new` is false for a retry.
    #[inline(always)]
    pub fn post(
        &self,
        (mut op, is_new): (Op, bool),
        keys: &Keys,
        nic: &mut impl Nic,
        peer: &mut Peer,
        load: &mut Load,
    ) -> Posted<u8> {
        let offset;
        (offset, op.len) = match self.work {
            Work::Striped(stripes) => stripes.cut.stripe(op.part),
            _ => (0, self.buffer.len() as u32),
        };
        op.stamp = peer.lanes.stamp(nic, op.len);
        let lane = peer.lanes.get_mut(op.lane);
        let rail = lane.local;
        if !load.admits(Pool::Transfers, rail, lane.writes) {
            return Err(if lane.writes > 0 { Blocked::ByItself } else { Blocked::ByRail });
        }
        let post = match self.work {
            Work::Striped(Stripes { address, .. }) => {
                let write = Write {
                    rail,
                    to: lane.write_route.expect("a peer is opened for writes before any is made"),
                    source: self.buffer.slice(offset.into(), op.len.into()),
                    address: address.wrapping_add(offset.into()),
                    key: keys[usize::from(lane.remote) % MAX_RAILS],
                    cookie: self.cookie(op.part),
                };
                if self.kind == Kind::Read { nic.read(write, op) } else { nic.write(write, op) }
            }
            Work::Send { to, frame } => {
                let route =
                    lane.packet_route.expect("a peer's addresses are inserted as it connects");
                nic.send_in_place(rail, route, &Flow::eager_bytes(to, frame), self.buffer, op)
            }
            Work::Upload { .. } | Work::Flush => unreachable!("it goes to no peer"),
        };
        check(post, &mut peer.liveness.writes.was_refused)?;
        load.begin(Pool::Transfers, rail, op.len);
        lane.writes += 1;
        match (is_new, self.kind) {
            (false, _) => {}
            (true, Kind::Read) => lane.count_received(load, op.len.into()),
            (true, _) => lane.count_sent(load, op.len.into()),
        }
        Ok(rail)
    }

    /// The cookie for the present attempt at a stripe, if it takes one.
    #[inline(always)]
    fn cookie(&self, part: u8) -> Option<Cookie> {
        let (Work::Striped(Stripes { to, cut, attempts, .. }), Kind::Write(true)) =
            (self.work, self.kind)
        else {
            return None;
        };
        Some(Cookie::new(to.index(), self.owner.seq, cut.count).stripe(part, attempts.of(part)))
    }
}

impl Transfer {
    /// Posts the waiting parts to `peer`. `id` is this transfer's number.
    #[inline(never)]
    pub fn post_to(
        &mut self,
        id: TransferId,
        nic: &mut impl Nic,
        peer: &mut Peer,
        load: &mut Load,
    ) -> Posted {
        let Self { job, ref keys, ref mut ways, ref mut parts } = *self;
        while parts.waiting != 0 {
            let part = parts.waiting.trailing_zeros() as u8;
            let lane = &mut ways[usize::from(part)];
            if peer.lanes.is_down(*lane) {
                *lane = relocate(peer, load)?;
            }
            let op = Op { lane: *lane, part, id, ..Op::default() };
            let rail = job.post((op, parts.counted >> part & 1 == 0), keys, nic, peer, load)?;
            parts.on_posted(part, rail);
        }
        Ok(())
    }

    /// Posts the waiting parts of an upload or a flush. `id` is this transfer's number.
    pub fn post_local(&mut self, id: TransferId, nic: &mut impl Nic, load: &mut Load) -> Posted {
        for part in each_bit(self.parts.waiting) {
            let (rail, op) = (self.ways[usize::from(part)], Op { part, id, ..Op::default() });
            let post = match self.job.work {
                Work::Upload { from, .. } => nic.upload(rail, from, self.job.buffer, op),
                Work::Flush => nic.flush(rail, self.job.buffer, op),
                Work::Striped(_) | Work::Send { .. } => return Ok(()),
            };
            check(post, &mut false)?;
            load.begin(Pool::Transfers, rail, 0);
            self.parts.on_posted(part, rail);
        }
        Ok(())
    }

    /// Moves a failed upload to the next rail. Returns false with one rail, or after many failures.
    pub fn retry_upload(&mut self, rail_count: usize) -> bool {
        let (Work::Upload { failures, .. }, Kind::Upload(rails)) =
            (&mut self.job.work, &mut self.job.kind)
        else {
            return false;
        };
        self.ways[0] = (self.ways[0] + 1) % rail_count as u8;
        (*rails, *failures) = (*rails | 1 << self.ways[0], *failures + 1);
        rail_count > 1 && *failures < MAX_UPLOAD_FAILURES
    }

    /// A part has timed out. If it carried a cookie, it becomes unconfirmed, and this returns the
    /// question for its target. Any other part is harmless twice, and can be posted again at once.
    pub fn on_timeout(&mut self, id: TransferId, index: u8) -> Option<(Link, Question)> {
        self.question(id, index).inspect(|_| self.parts.unconfirmed |= 1 << index)
    }

    /// Whether it waits for the answer to a `question` that is put `to` that connection.
    pub fn awaits(&self, to: Link, question: Question) -> bool {
        let index = question.cookie.index();
        self.parts.unconfirmed >> index & 1 == 1
            && self.question(question.transfer, index) == Some((to, question))
    }

    /// Takes the answer to a question that was put `to` that connection. Returns whether it was awaited.
    pub fn on_answer(&mut self, to: Link, Answer { question, missing }: Answer) -> bool {
        let (index, is_awaited) = (question.cookie.index(), self.awaits(to, question));
        if is_awaited && let Work::Striped(Stripes { attempts, .. }) = &mut self.job.work {
            self.parts.unconfirmed &= !(1 << index);
            if missing {
                attempts.disown(question.cookie);
            }
        }
        is_awaited
    }

    fn question(&self, transfer: TransferId, index: u8) -> Option<(Link, Question)> {
        let Work::Striped(Stripes { to, .. }) = self.job.work else { return None };
        Some((to, Question { transfer, seq: self.job.owner.seq, cookie: self.job.cookie(index)? }))
    }
}

/// The least loaded lane that works, for a part whose lane is down.
#[cold]
fn relocate(peer: &Peer, load: &Load) -> Result<u8, Blocked> {
    Ok(stripe::lightest(&peer.lanes, load, peer.lanes.working().ok_or(Blocked::ByItself)?))
}
