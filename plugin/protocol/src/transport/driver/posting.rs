//! Starts packets and transfers, and gives the peers that had to wait their turns.

use weft_buffer::Buffer;

use super::{TURNS, Transport};
use crate::nic::{Nic, Op};
use crate::transport::outbox::Mark;
use crate::transport::peer::{Blocked, Peer, Posted};
use crate::transport::peers::PeerId;
use crate::transport::stripe::Ways;
use crate::transport::transfer::{Job, Keys, Parts, Transfer, TransferId, Work};

/// The most that a frame adds to the message behind it.
const MESSAGE_OVERHEAD_BYTES: usize = 96;

impl Transport {
    /// Whether frames wait for `peer` that a message of `len` bytes would take along.
    pub fn has_frames_for(&self, peer: PeerId, len: u32) -> bool {
        let outbox = &self.peers[peer].outbox;
        !outbox.is_empty() && outbox.has_room(MESSAGE_OVERHEAD_BYTES + len as usize)
    }

    /// Posts a packet with the frames that wait for peer `id`, the frame that `encode` appends, and
    /// the message in `payload`. If that cannot be done now, it returns `None` and queues nothing.
    #[inline]
    pub fn send_now(
        &mut self,
        nic: &mut impl Nic,
        id: PeerId,
        encode: impl FnOnce(&mut Vec<u8>),
        payload: Buffer,
    ) -> Option<Mark> {
        let len = MESSAGE_OVERHEAD_BYTES + payload.len() as usize;
        let fits = |peer: &Peer| peer.outbox.has_room(len);
        if !fits(&self.peers[id]) {
            self.take_extra_turn(nic, id);
        }
        let peer = Some(&mut self.peers[id]).filter(|peer| fits(peer) && peer.loss.is_none())?;
        let (waiting, mark) = (peer.outbox.open_len(), peer.outbox.push(encode));
        match peer.post_packet(id, nic, &mut self.load, payload) {
            Ok(lane) => {
                peer.lanes.get_mut(lane).count_sent(&mut self.load, payload.len());
                peer.messages.0 += 1;
                self.load.messages.0 += 1;
                return Some(mark);
            }
            Err(Blocked::Failed(error)) => self.lose(id, *error),
            Err(Blocked::ByItself | Blocked::ByRail) => peer.outbox.truncate(waiting),
        }
        None
    }

    /// Starts a write or a read, with its first stripe on the lane whose `turn` it is. Stripes that
    /// already wait for the peer go first.
    #[inline(always)]
    pub(in crate::transport) fn start_stripes(
        &mut self,
        nic: &mut impl Nic,
        job: Job,
        keys: &Keys,
        turn: &mut u8,
    ) -> TransferId {
        let (id, transfer) = self.transfers.claim();
        transfer.job = job;
        transfer.keys = *keys;
        let (len, striping) = (job.buffer.len() as u32, &self.config.striping);
        if !striping.is_whole(len) {
            self.start_several(nic, id, turn);
            return id;
        }
        // Most messages have one stripe, which is posted here without the general loop.
        let peer = &mut self.peers[job.peer.unwrap_or(0) as PeerId];
        let lane = striping.choose(len, &mut peer.lanes, &self.load, turn);
        (transfer.ways[0], transfer.parts) = (lane, Parts::new(1));
        peer.messages.0 += job.messages();
        self.load.messages.0 += job.messages();
        let op = Op { lane, id, ..Op::default() };
        if peer.takes_transfer()
            && !peer.lanes.any_down()
            && let Ok(rail) = job.post((op, true), keys, nic, peer, &mut self.load)
        {
            transfer.parts.on_posted(0, rail);
            return id;
        }
        self.post_from_queue(nic, id);
        id
    }

    #[inline(never)]
    fn start_several(&mut self, nic: &mut impl Nic, id: TransferId, turn: &mut u8) {
        let Transfer { job, ways, parts, .. } = &mut self.transfers[id];
        let (Some(to), Work::Striped(stripes)) = (job.peer, &mut job.work) else { return };
        let (len, peer) = (job.buffer.len() as u32, &mut self.peers[to as PeerId]);
        (stripes.cut, *ways) = self.config.striping.cut(len, &mut peer.lanes, &self.load, turn);
        *parts = Parts::new(stripes.cut.count);
        self.post_now(nic, id, to as PeerId);
    }

    /// Starts a `job` that is not striped. `ways` has the lane or rail of each part, and their number.
    pub(in crate::transport) fn start(
        &mut self,
        nic: &mut impl Nic,
        job: Job,
        ways: (Ways, u8),
    ) -> TransferId {
        let (id, transfer) = self.transfers.claim();
        (transfer.job, transfer.ways, transfer.parts) = (job, ways.0, Parts::new(ways.1));
        match job.peer {
            Some(to) => {
                self.transmit(nic);
                self.post_now(nic, id, to as PeerId)
            }
            None => {
                self.enqueue(id);
                self.post_local(nic)
            }
        }
        id
    }

    #[inline(always)]
    fn post_now(&mut self, nic: &mut impl Nic, id: TransferId, to: PeerId) {
        let (transfer, peer) = (&mut self.transfers[id], &mut self.peers[to]);
        peer.messages.0 += transfer.job.messages();
        self.load.messages.0 += transfer.job.messages();
        if !peer.takes_transfer() || transfer.post_to(id, nic, peer, &mut self.load).is_err() {
            self.post_from_queue(nic, id);
        }
    }

    /// Queues a transfer that was not posted at once. The queue's code handles refusals and errors.
    #[inline(never)]
    fn post_from_queue(&mut self, nic: &mut impl Nic, id: TransferId) {
        self.enqueue(id);
        self.transmit(nic);
    }

    /// Gives the peers that have something to post a turn each.
    #[inline]
    pub fn transmit(&mut self, nic: &mut impl Nic) {
        if self.peers.ready_len() > 0 {
            self.take_turns(nic);
        }
        if !self.local.is_empty() {
            self.post_local(nic);
        }
    }

    #[inline(never)]
    fn take_turns(&mut self, nic: &mut impl Nic) {
        for _ in 0..self.peers.ready_len().min(TURNS) {
            let Some(id) = self.peers.next_ready() else { break };
            self.take_turn(nic, id, false);
        }
    }

    #[inline(never)]
    pub(super) fn take_extra_turn(&mut self, nic: &mut impl Nic, id: PeerId) {
        self.take_turn(nic, id, self.peers[id].is_ready);
    }

    /// Gives one peer a turn. Packets go first, since a grant must not wait behind a large write.
    #[inline(always)]
    fn take_turn(&mut self, nic: &mut impl Nic, id: PeerId, stays_ready: bool) {
        let peer = &mut self.peers[id];
        (peer.is_ready, peer.is_parked) = (stays_ready, false);
        let posted = match peer.loss {
            None => peer.post_packets(id, nic, &mut self.load),
            Some(_) => Err(Blocked::ByItself),
        };
        if posted.is_err() || !peer.transfers.is_empty() || peer.holders == 0 {
            self.continue_turn(nic, id, posted);
        }
    }

    /// Does the rest of a turn. `posted` is the outcome of posting the peer's packets.
    #[inline(never)]
    fn continue_turn(&mut self, nic: &mut impl Nic, id: PeerId, posted: Posted) {
        match posted {
            Ok(()) | Err(Blocked::ByItself) => {}
            Err(Blocked::ByRail) => _ = self.peers.make_ready(id),
            Err(Blocked::Failed(error)) => self.lose(id, *error),
        }
        match self.peers[id].loss {
            None => self.post_transfers(nic, id),
            Some(_) => self.drop_work(id),
        }
        self.peers.end_turn(nic, id);
    }

    fn post_transfers(&mut self, nic: &mut impl Nic, to: PeerId) {
        while let Some(&id) = self.peers[to].transfers.front() {
            let transfer = self.transfers.get_mut(id).filter(|it| it.job.is_for(to));
            match transfer.map(|it| it.post_to(id, nic, &mut self.peers[to], &mut self.load)) {
                None | Some(Ok(())) => {}
                Some(Err(Blocked::ByItself)) => return,
                Some(Err(Blocked::ByRail)) => {
                    self.peers.make_ready(to);
                    return;
                }
                Some(Err(Blocked::Failed(error))) => self.stop(id, Some(*error)),
            }
            self.peers[to].transfers.pop_front();
        }
    }

    #[inline(never)]
    fn post_local(&mut self, nic: &mut impl Nic) {
        while let Some(&id) = self.local.front() {
            let transfer = self.transfers.get_mut(id);
            match transfer.map(|it| it.post_local(id, nic, &mut self.load)) {
                None | Some(Ok(())) => {}
                Some(Err(Blocked::ByItself | Blocked::ByRail)) => return,
                Some(Err(Blocked::Failed(error))) => self.stop(id, Some(*error)),
            }
            self.local.pop_front();
        }
    }
}
