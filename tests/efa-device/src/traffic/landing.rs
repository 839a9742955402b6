//! What happens when a piece of an operation reaches its target: the checks, and the copy.
//!
//! Keys are looked up anew for each piece, so a region that has been closed is never touched.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use efa_model::error::Status;
use efa_model::nic::{MAX_COUNT, NicId, Verb};
use efa_model::paths::Strays;
use efa_model::scramble::Piece;

use super::work::Work;
use crate::abi::queues::*;
use crate::abi::verbs::{access, counted};
use crate::bus::Bus;
use crate::objects::{Count, QueuePair, Region};

/// What a receiver learns of a message, beside its bytes.
#[derive(Clone, Copy)]
struct Envelope {
    nic: NicId,
    qp: u16,
    immediate: Option<u32>,
}

#[derive(Default)]
pub struct Landing {
    pub bus: Bus,
    /// The completions that targets are owed for what has just landed.
    pub received: Vec<(Rc<QueuePair>, CompletionEntry)>,
    /// The counts that have risen, and have yet to be stored in their process's memory.
    pub risen: Vec<Rc<Count>>,
    /// The state of stray messages, by the id of the process that receives them.
    strays: BTreeMap<u32, Strays<Envelope>>,
    /// Holds a piece between its source and its target.
    payload: Vec<u8>,
}

/// Takes the buffers of the oldest posted receive. The first buffer carries the receive's id.
pub fn take_receive(qp: &QueuePair) -> Option<ArrayVec<ReceiveEntry, 4>> {
    let mut buffers = ArrayVec::new();
    while let Some(buffer) = qp.receives.take() {
        buffers.push(buffer);
        if buffer.key_and_flags & LAST_OF_RECEIVE != 0 || buffers.is_full() {
            break;
        }
    }
    (!buffers.is_empty()).then_some(buffers)
}

impl Landing {
    /// Counts an operation that has ended, if `qp` has a counter for it. Returns whether `qp` has
    /// one.
    pub fn count(&mut self, qp: &QueuePair, operation: u32, has_failed: bool) -> bool {
        let Some(counter) = qp.counter_of(operation) else { return false };
        let count = counter.count(has_failed);
        count.value.set((count.value.get() + 1) & MAX_COUNT);
        if !self.risen.iter().any(|other| Rc::ptr_eq(other, count)) {
            self.risen.push(count.clone());
        }
        true
    }
    /// Lands one piece. After [`Status::ReceiverNotReady`] the same piece can be tried again.
    pub fn land(
        &mut self,
        work: &Work,
        target: &Rc<QueuePair>,
        piece: Piece,
    ) -> Result<(), Status> {
        let mut payload = std::mem::take(&mut self.payload);
        payload.resize(piece.len.max(payload.len()), 0);
        let bytes = &mut payload[..piece.len];
        let outcome = match work.verb {
            Verb::Send => self.send(work, target, bytes),
            Verb::Write => self.write(work, target, piece, bytes),
            Verb::Read => self.read(work, target, piece, bytes),
        };
        self.payload = payload;
        outcome
    }

    fn send(
        &mut self,
        work: &Work,
        target: &Rc<QueuePair>,
        bytes: &mut [u8],
    ) -> Result<(), Status> {
        if target.receives.is_empty() {
            return Err(Status::ReceiverNotReady);
        }
        if let Some(inline) = work.entry.inline_bytes() {
            bytes.copy_from_slice(inline);
        }
        let mut rest = &mut *bytes;
        for &buffer in work.entry.local_buffers() {
            let part =
                rest.split_off_mut(..buffer.len as usize).expect("they add up to the length");
            self.read_local(work, buffer, 0, part)?;
        }
        damage(work, target, 0, bytes);
        self.receive(target, work.envelope(), bytes)?;

        let (process, sent) = (&target.process, (work.envelope(), &*bytes));
        let strays = self.strays.entry(process.pid).or_default();
        let stray = strays.beside(sent, target.pd.nic, &process.paths(), &mut process.scrambler());
        if let Some((envelope, bytes)) = stray {
            // Nobody posted the stray message, so nobody is told if it fails.
            let _ = self.receive(target, envelope, &bytes);
        }
        Ok(())
    }

    /// Places a message in the oldest receive.
    fn receive(&mut self, qp: &Rc<QueuePair>, from: Envelope, bytes: &[u8]) -> Result<(), Status> {
        let buffers = take_receive(qp).ok_or(Status::ReceiverNotReady)?;
        let (status, outcome) = match self.scatter(qp, &buffers, bytes) {
            Ok(()) => (Status::Ok, Ok(())),
            Err(status @ Status::BadLocalLength) => (status, Err(Status::BadRemoteLength)),
            Err(status @ Status::BadLocalKey) => (status, Err(Status::RemoteFailure)),
            Err(status) => return Err(status),
        };
        let mut entry = receive_completion(qp, from, opcode::SEND, bytes.len());
        (entry.id, entry.status) = (buffers[0].id, status as u8);
        if entry.sender_ah == UNKNOWN_SENDER && qp.receive_cq.0.tells_gids {
            entry.extra = from.nic.gid();
        }
        self.received.push((qp.clone(), entry));
        let counters = qp.process.ledger.counters(qp.pd.nic);
        counters.receives.fetch_add(1, Relaxed);
        counters.receive_bytes.fetch_add(bytes.len() as u64, Relaxed);
        outcome
    }

    fn scatter(
        &mut self,
        qp: &QueuePair,
        buffers: &[ReceiveEntry],
        mut bytes: &[u8],
    ) -> Result<(), Status> {
        if bytes.len() > buffers.iter().map(|buffer| usize::from(buffer.len)).sum() {
            return Err(Status::BadLocalLength);
        }
        for &ReceiveEntry { address, len, key_and_flags: key, .. } in buffers {
            let found = qp.pd.find(Buffer { len: len.into(), key, address }, access::LOCAL_WRITE);
            let (region, offset) = found.ok_or(Status::BadLocalKey)?;
            let part =
                bytes.split_off(..bytes.len().min(len.into())).expect("at most what is left");
            self.bus.write(&region.memory, offset, part).or(Err(Status::NoSuchQp))?;
        }
        Ok(())
    }

    fn write(
        &mut self,
        work: &Work,
        target: &Rc<QueuePair>,
        piece: Piece,
        bytes: &mut [u8],
    ) -> Result<(), Status> {
        let (region, offset) = remote_region(work, target, access::REMOTE_WRITE)
            .inspect_err(|&status| self.report_refusal(work, target, status))?;
        let has_immediate = work.entry.immediate().is_some();
        if has_immediate && work.qp.unsolicited != target.unsolicited {
            return Err(Status::FeatureMismatch);
        }
        let tells_target = has_immediate && piece.completes;
        if tells_target && !target.unsolicited && target.receives.is_empty() {
            return Err(Status::ReceiverNotReady);
        }
        match work.entry.inline_bytes() {
            Some(inline) => bytes.copy_from_slice(&inline[piece.offset..][..piece.len]),
            None => self.read_local(work, work.entry.local_buffers()[0], piece.offset, bytes)?,
        }
        damage(work, target, piece.offset, bytes);
        self.bus
            .write(&region.memory, offset + piece.offset as u64, bytes)
            .or(Err(Status::NoSuchQp))?;
        if piece.completes {
            let counters = target.process.ledger.counters(target.pd.nic);
            counters.remote_writes.fetch_add(1, Relaxed);
            counters.remote_write_bytes.fetch_add(work.len as u64, Relaxed);
            let is_counted = self.count(target, counted::REMOTE_WRITES, false);
            counters.counted_arrivals.fetch_add(is_counted.into(), Relaxed);
        }
        if tells_target {
            self.tell_of_write(work, target, Status::Ok);
        }
        Ok(())
    }

    /// Gives the target an error completion for a write with an immediate that had a bad key, if a
    /// fault asks for that.
    fn report_refusal(&mut self, work: &Work, target: &Rc<QueuePair>, status: Status) {
        if status == Status::BadRemoteAddress
            && work.entry.immediate().is_some()
            && (target.unsolicited || !target.receives.is_empty())
            && target.process.paths().reports_refusals(target.pd.nic)
        {
            self.tell_of_write(work, target, status);
        }
    }

    /// Gives the target its completion for a write. The caller has checked that a receive is
    /// posted, if the target needs one.
    fn tell_of_write(&mut self, work: &Work, target: &Rc<QueuePair>, status: Status) {
        let mut entry = receive_completion(target, work.envelope(), opcode::WRITE, work.len);
        entry.status = status as u8;
        entry.extra[..2].copy_from_slice(&((work.len >> 16) as u16).to_ne_bytes());
        match target.unsolicited {
            true => entry.flags |= completion::UNSOLICITED,
            false => entry.id = take_receive(target).expect("one was seen")[0].id,
        }
        self.received.push((target.clone(), entry));
    }

    fn read(
        &mut self,
        work: &Work,
        target: &QueuePair,
        piece: Piece,
        bytes: &mut [u8],
    ) -> Result<(), Status> {
        let (source, from) = remote_region(work, target, access::REMOTE_READ)?;
        let local = work.qp.pd.find(work.entry.local_buffers()[0], access::LOCAL_WRITE);
        let ((sink, to), offset) = (local.ok_or(Status::BadLocalKey)?, piece.offset as u64);
        self.bus.read(&source.memory, from + offset, bytes).or(Err(Status::NoSuchQp))?;
        let is_flush = piece.completes && source.memory.is_on_gpu() && work.len > 0;
        target.process.ledger.counters(target.pd.nic).flushes.fetch_add(is_flush.into(), Relaxed);
        damage(work, &work.qp, piece.offset, bytes);
        self.bus.write(&sink.memory, to + offset, bytes).or(Err(Status::BadLocalKey))
    }

    /// Fills `out` from one of the initiator's buffers, from `offset` on.
    fn read_local(
        &mut self,
        work: &Work,
        buffer: Buffer,
        offset: usize,
        out: &mut [u8],
    ) -> Result<(), Status> {
        let (region, start) = work.qp.pd.find(buffer, 0).ok_or(Status::BadLocalKey)?;
        self.bus.read(&region.memory, start + offset as u64, out).or(Err(Status::BadLocalKey))
    }
}

impl Work {
    fn envelope(&self) -> Envelope {
        Envelope { nic: self.nics[0], qp: self.qp.number, immediate: self.entry.immediate() }
    }
}

/// The target's region that an RDMA operation names, and where the operation starts in it.
fn remote_region(
    work: &Work,
    target: &QueuePair,
    rights: u32,
) -> Result<(Rc<Region>, u64), Status> {
    target.pd.handle_for(work.nics[0]).ok_or(Status::UnknownPeer)?;
    let buffer = Buffer { len: work.len as u32, ..work.entry.remote_buffer() };
    let found = target.pd.find(buffer, rights).filter(|(region, _)| region.key == buffer.key);
    found.ok_or(Status::BadRemoteAddress)
}

/// Flips a bit in the piece at `offset`, if a fault of the NIC that receives it says so.
fn damage(work: &Work, receiver: &QueuePair, offset: usize, bytes: &mut [u8]) {
    if let Some(at) =
        receiver.process.paths().damaged_byte(receiver.pd.nic, work.len, offset, bytes)
    {
        bytes[at] ^= 1;
    }
}

/// The completion that a target gets. It names the sender by the target's own address handle for
/// the sender.
fn receive_completion(qp: &QueuePair, from: Envelope, opcode: u8, len: usize) -> CompletionEntry {
    let has_immediate = if from.immediate.is_some() { completion::HAS_IMMEDIATE } else { 0 };
    CompletionEntry {
        flags: completion::OF_RECEIVE_QUEUE | has_immediate | opcode << completion::OPCODE_SHIFT,
        len: len as u16,
        sender_ah: qp.pd.handle_for(from.nic).unwrap_or(UNKNOWN_SENDER),
        sender_qp: from.qp,
        immediate: from.immediate.unwrap_or(0),
        ..Default::default()
    }
}
