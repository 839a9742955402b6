//! One entry of a send queue, as the NIC that has fetched it understands it.

use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use efa_model::config::Replay;
use efa_model::error::{Status, say};
use efa_model::nic::{MAX_RMA, MTU, NicId, Verb};
use efa_model::scramble::Plan;
use efa_model::time::Time;

use crate::abi::queues::{CompletionEntry, SendEntry, completion, opcode, send};
use crate::abi::verbs::{access, counted};
use crate::objects::{AddressHandle, Objects, QueuePair};

pub enum Stage {
    /// These pieces have yet to land.
    Travelling(Plan),
    /// The outcome is on its way back.
    Answered(Status),
}

pub struct Work {
    pub qp: Rc<QueuePair>,
    pub entry: SendEntry,
    pub verb: Verb,
    pub len: usize,
    /// The initiator's NIC and the target's.
    pub nics: [NicId; 2],
    pub stage: Stage,
    /// Since when the work's path has been broken.
    pub blocked_since: Option<Time>,
    /// How often in a row the target has had no receive posted for this work.
    pub refusals: u32,
    /// The work's address handle, and that handle's count of aborts when the work started.
    address: (Weak<AddressHandle>, u32),
}

/// The next entry that has been rung, and whether its writer had finished it.
pub fn take_entry(qp: &QueuePair) -> Option<(SendEntry, Result<(), Status>)> {
    let phase = qp.sends.phase();
    let entry = qp.sends.take()?;
    if (entry.flags & send::PHASE != 0) == phase {
        return Some((entry, Ok(())));
    }
    say(format_args!("process {} rang for an entry that it had not written", qp.process.pid));
    Some((entry, Err(Status::BrokenQueue)))
}

/// The kind of operation that a counter sees in `entry`.
pub fn counted_as(entry: &SendEntry) -> u32 {
    match entry.operation & send::OPCODE {
        opcode::READ => counted::READS,
        opcode::WRITE => counted::WRITES,
        _ => counted::SENDS,
    }
}

/// The completion that the initiator gets.
pub fn send_completion(entry: &SendEntry, status: Status) -> CompletionEntry {
    let flags =
        completion::OF_SEND_QUEUE | (entry.operation & send::OPCODE) << completion::OPCODE_SHIFT;
    CompletionEntry { id: entry.id, status: status as u8, flags, ..Default::default() }
}

impl Work {
    /// Checks an entry as the initiator's NIC does. Returns the work, and how long it takes to
    /// reach its target.
    pub fn start(
        qp: &Rc<QueuePair>,
        entry: SendEntry,
        objects: &Objects,
    ) -> Result<(Self, Duration), Status> {
        let (process, config) = (&qp.process, &qp.process.config);
        let (verb, limit, rights) = match entry.operation & send::OPCODE {
            opcode::SEND => (Verb::Send, MTU, 0),
            opcode::READ if config.nic_reads() => (Verb::Read, MAX_RMA, access::LOCAL_WRITE),
            opcode::WRITE if config.nic_writes() => (Verb::Write, MAX_RMA, 0),
            _ => return Err(Status::UnsupportedOperation),
        };
        entry.check_inline(qp.sends.entry_bytes)?;
        let ah = objects.address_handle(&qp.pd, entry.ah).ok_or(Status::BadAddressHandle)?;
        let buffers = entry.local_buffers();
        let len = buffers.iter().map(|buffer| buffer.len as usize).sum();
        let len = entry.inline_bytes().map_or(len, <[u8]>::len);
        if len > limit {
            return Err(Status::BadLocalLength);
        }
        if !buffers.iter().all(|&buffer| qp.pd.find(buffer, rights).is_some()) {
            return Err(Status::BadLocalKey);
        }

        let counters = process.ledger.counters(qp.pd.nic);
        counters.count_start(verb, len);
        let (plan, replays) = match verb {
            Verb::Send => (Plan::whole(len), false),
            Verb::Read => process.scrambler().plan(buffers[0].address, len, Replay::Never),
            Verb::Write => {
                process.scrambler().plan(entry.remote_buffer().address, len, config.replay)
            }
        };
        counters.replays.fetch_add(replays.into(), Relaxed);
        let work = Self {
            qp: qp.clone(),
            entry,
            verb,
            len,
            nics: [qp.pd.nic, ah.peer],
            stage: Stage::Travelling(plan),
            blocked_since: None,
            refusals: 0,
            address: (Rc::downgrade(&ah), ah.aborts.get()),
        };
        if verb == Verb::Read
            && work.is_loopback()
            && process.paths().fails_loopback_reads(qp.pd.nic)
        {
            return Err(Status::BadAddressHandle);
        }
        let delay = work.flight_time() + process.paths().slowness(work.nics, len);
        Ok((work, delay))
    }

    /// How long one packet of this work takes to travel. Each call draws a new delay.
    pub fn flight_time(&self) -> Duration {
        self.qp.process.config.wire_delay + self.qp.process.scrambler().delay()
    }

    /// Whether the work targets its own queue pair, and so never leaves the NIC.
    pub fn is_loopback(&self) -> bool {
        self.nics[0] == self.nics[1] && self.entry.target_qp == self.qp.number
    }

    pub fn has_lost_its_address(&self) -> bool {
        let (ah, aborts) = &self.address;
        ah.upgrade().is_none_or(|ah| ah.aborts.get() != *aborts)
    }

    /// The queue pair that the work names, if it is there and ready.
    pub fn target<'a>(&self, objects: &'a Objects) -> Option<&'a Rc<QueuePair>> {
        objects.queue_pair(self.nics[1], self.entry.target_qp).filter(|target| {
            let attributes = target.attributes.get();
            attributes.is_ready && attributes.qkey == self.entry.qkey
        })
    }

    /// Whether the faults of both ends let packets pass.
    pub fn has_path(&self, target: Option<&QueuePair>) -> bool {
        let ends = [&self.qp.process, &target.unwrap_or(&self.qp).process];
        ends.iter().all(|end| end.paths().is_open(&end.ledger, self.nics, ends.map(|end| end.pid)))
    }

    /// Whether the work is tried again after its target had no receive posted.
    pub fn may_retry(&self) -> bool {
        self.qp.attributes.get().rnr_retries.is_none_or(|retries| self.refusals < retries)
    }

    pub fn go_to_next_piece(&mut self) {
        self.refusals = 0;
        if let Stage::Travelling(plan) = &mut self.stage {
            plan.advance();
        }
    }
}
