//! Another rank of the group, or this one, and the packets that go to it.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::{Group, Note};
use crate::loss::Ledger;
use crate::nic::Purpose;
use crate::paths::Paths;
use crate::wire::Seq;
use crate::wire::group::{Header, Item};
use crate::{Buffer, Handle, Introduction, MAX_PACKET_BYTES, Nic, Post};

const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Debug)]
pub(super) struct Member {
    pub paths: Paths,
    /// Its rails, in a staged group that can fail over. They are paired at the first packet to it,
    /// since a NIC has few address handles and most ranks of a group never talk.
    pub unpaired: Option<Box<Introduction>>,
    /// Whether it is on the group's list of active members.
    pub listed: bool,
    pub outbound: Outbound,
    pub inbound: Inbound,
    /// Empty, or room for a header and then items that have no bytes.
    outbox: Vec<u8>,
    /// Tallies, and questions and answers about writes, which go in the outbox as it has room.
    pub remarks: VecDeque<Item<'static>>,
    /// The last acknowledgement that it was sent.
    acked: Seq,
    /// The flags that it has been sent.
    pub told: u8,
    /// Whether a packet has ever passed between us.
    pub met: bool,
    /// It has said that it is closing.
    pub left: bool,
    /// Nothing can reach it any more.
    pub gone: bool,
    pub ledger: Ledger,
    /// Of all-gathers.
    pub chunks_sent: usize,
    pub chunks_received: usize,
    /// Whether the tally that goes with our farewell has been queued.
    signed_off: bool,
}

impl Member {
    /// Our operations to it are numbered from `ours`, and its to us from `theirs`.
    pub fn new(rank: usize, handle: &Handle, ours: Seq, theirs: Seq) -> Self {
        Self {
            paths: Paths::new(rank, handle.endpoint, handle.address.clone()),
            unpaired: None,
            listed: false,
            outbound: Outbound::new(ours),
            inbound: Inbound::new(theirs),
            outbox: Vec::new(),
            remarks: VecDeque::new(),
            acked: theirs,
            told: 0,
            met: false,
            left: false,
            gone: false,
            ledger: Ledger::default(),
            chunks_sent: 0,
            chunks_received: 0,
            signed_off: false,
        }
    }

    pub fn on_header(&mut self, header: Header) {
        (self.met, self.paths.heard) = (true, true);
        self.left |= header.flags != 0;
        self.outbound.on_ack(Seq(header.ack.get()));
    }

    pub fn has_items(&self) -> bool {
        self.outbox.len() > HEADER_BYTES || !self.remarks.is_empty()
    }

    /// Whether an item with `len` bytes fits in the packet that is being filled.
    pub fn has_room(&self, len: usize) -> bool {
        self.outbox.len().max(HEADER_BYTES) + Item::MAX_HEAD_BYTES + len <= MAX_PACKET_BYTES
    }

    pub fn queue(&mut self, item: &Item<'_>) {
        self.outbox.resize(self.outbox.len().max(HEADER_BYTES), 0);
        item.encode(&mut self.outbox);
    }

    pub fn drop_items(&mut self) {
        self.outbox.clear();
        self.remarks.clear();
    }

    /// Whether it should hear how far we have got, although there is nothing else to say.
    fn is_owed_an_ack(&self, depth: usize) -> bool {
        let untold = self.inbound.first.since(self.acked).unwrap_or(0);
        untold >= if self.left { 1 } else { (depth / 4).max(1) }
    }
}

impl Group {
    /// Pairs the rails to `rank` if that has been put off. Returns false if it has failed.
    pub(super) fn pair_now(&mut self, nic: &mut impl Nic, rank: usize) -> bool {
        let Member { paths, unpaired, .. } = &mut self.members[rank];
        let Some(them) = unpaired.take() else { return true };
        let paired = paths.pair(nic, &self.config.introduction, &them);
        paired.map_err(|error| self.lose(rank, error.into())).is_ok()
    }

    /// Sends the waiting items, and behind them `last` with `payload` as its bytes, which are
    /// a part of `request`. Returns whether the packet went.
    /// If not, the items still wait and `last` is forgotten.
    pub(super) fn send(
        &mut self,
        nic: &mut impl Nic,
        rank: usize,
        last: Option<&Item<'_>>,
        payload: Buffer,
        request: Option<usize>,
    ) -> bool {
        if !self.pair_now(nic, rank) {
            return false;
        }
        let flags = self.flags_for(rank);
        let member = &mut self.members[rank];
        let (waiting, ack) = (member.outbox.len().max(HEADER_BYTES), member.inbound.first);
        let header = Header {
            endpoint: member.paths.endpoint.into(),
            from: (self.rank as u32).into(),
            ack: ack.0.into(),
            flags,
        };
        member.outbox.resize(waiting, 0);
        member.outbox[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        if let Some(item) = last {
            item.encode_before(&mut member.outbox, payload.len);
        }
        let post = member.paths.send(
            nic,
            &member.outbox,
            payload,
            Purpose::Group(Note::Packet { rank, request }),
        );
        member.outbox.truncate(waiting);
        match post {
            Post::Posted => {
                member.outbox.clear();
                (member.acked, member.told, member.met) = (ack, flags, true);
                request.into_iter().for_each(|request| self.requests[request].parts += 1);
                self.packets_in_flight += 1;
                return true;
            }
            // One that is closing may have closed, and is not worth a second try.
            Post::Busy if member.left && self.config.connects => member.gone = true,
            Post::Busy | Post::Full => {}
            Post::Failed(error) => self.lose(rank, error.into()),
        }
        false
    }

    fn flags_for(&self, rank: usize) -> u8 {
        let member = &self.members[rank];
        // A farewell waits for the packets before it, which it could otherwise overtake.
        let finished =
            self.leaving && member.outbound.is_idle() && member.paths.packets_in_flight == 0;
        let flag = |set: bool, flag: u8| if set { flag } else { 0 };
        member.told | flag(finished, Header::LEAVING) | flag(self.failure.is_some(), Header::FAILED)
    }

    pub(super) fn has_something_to_say(&self, rank: usize) -> bool {
        let member = &self.members[rank];
        let news = !member.left && self.flags_for(rank) != member.told;
        let routine =
            self.failure.is_none() && (member.has_items() || member.is_owed_an_ack(self.depth));
        member.paths.has_undelivered() || (!member.gone && (news || routine))
    }

    /// Sends what has not gone along with some data.
    pub(super) fn speak(&mut self, nic: &mut impl Nic, rank: usize) {
        while let Some((op, error)) = self.members[rank].paths.resend(nic) {
            self.on_finished(nic, op, Err(error));
        }
        // Once it has our farewell it asks no more, and must know what is still to come.
        if self.leaving
            && self.is_lossy()
            && !self.members[rank].left
            && self.flags_for(rank) == Header::LEAVING
            && !std::mem::replace(&mut self.members[rank].signed_off, true)
        {
            self.tell_tally(rank, false);
        }
        let member = &mut self.members[rank];
        while member.has_room(0)
            && let Some(remark) = member.remarks.pop_front()
        {
            member.queue(&remark);
        }
        if !member.paths.has_undelivered() && self.has_something_to_say(rank) {
            self.send(nic, rank, None, Buffer::EMPTY, None);
        }
    }

    /// Whether it must stay on the list of active members.
    pub(super) fn has_business(&self, rank: usize) -> bool {
        let member = &self.members[rank];
        let untold = self.leaving && member.told == 0 && !member.left && !member.gone;
        let unfinished = untold || !member.outbound.is_idle() || member.inbound.has_work();
        self.has_something_to_say(rank) || (unfinished && self.failure.is_none())
    }
}
