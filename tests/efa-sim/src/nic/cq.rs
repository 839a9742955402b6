//! Completion queues, and the contexts that operations borrow until their entry is read.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libfabric_sys::{FI_ADDR_NOTAVAIL, FI_REMOTE_WRITE, fi_addr_t};

use super::endpoint::Endpoint;
use super::{Address, Buffer, Event, Id, Nics};
use crate::error::{EAGAIN, EAVAIL, ENOMEM, Result, Rule, Status};
use crate::network::{NicId, Resource, network};

/// What the caller passed as an operation's context.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub pointer: usize,
    /// Whether a success gets an entry.
    pub reported: bool,
    /// Whether the provider owns the 64 bytes at `pointer`.
    pub borrowed: bool,
}

/// The `fi_context2`s in flight, each with its endpoint and the stamp that it was filled with.
#[derive(Default)]
pub struct Contexts(BTreeMap<usize, (Id, u64)>);

type Context2 = [u64; 8];

impl Contexts {
    /// Fills a context with a pattern. Even a post that fails does this.
    pub fn stamp(&self, context: Context, serial: u64) {
        if !context.borrowed {
            return;
        }
        let (pointer, len) = (context.pointer, size_of::<Context2>());
        if self.0.range(pointer.saturating_sub(len - 1)..pointer + len).next().is_some() {
            Rule(4)
                .abort(format_args!("the context at {pointer:#x} is, or overlaps, one in flight"));
        }
        // SAFETY: under `FI_CONTEXT2` the caller lends these bytes.
        unsafe { (pointer as *mut Context2).write_unaligned(Self::pattern(serial)) };
    }

    pub fn hold(&mut self, context: Context, endpoint: Id, serial: u64) {
        if context.borrowed {
            self.0.insert(context.pointer, (endpoint, serial));
        }
    }

    fn give_back(&mut self, context: Context) {
        let pointer = context.pointer;
        let Some((_, serial)) = context.borrowed.then(|| self.0.remove(&pointer)).flatten() else {
            return;
        };
        // SAFETY: the caller lends the context until its entry is read, which is now.
        if unsafe { (pointer as *const Context2).read_unaligned() } != Self::pattern(serial) {
            Rule(4).abort(format_args!("the context at {pointer:#x} changed while in flight"));
        }
    }

    pub fn forget(&mut self, endpoint: Id) {
        self.0.retain(|_, (owner, _)| *owner != endpoint);
    }

    fn pattern(serial: u64) -> Context2 {
        [0xefa0_efa0_0000_0000 ^ serial; 8]
    }
}

/// The queue of its endpoint in which an entry takes up a slot until the entry is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Transmit,
    Receive,
    None,
}

pub struct Entry {
    pub endpoint: Id,
    pub slot: Slot,
    pub context: Context,
    pub flags: u64,
    pub len: usize,
    pub data: u32,
    pub tag: u64,
    pub source: Option<Address>,
    pub status: Status,
    /// The operation's buffer. It counts as in use until the entry is read, since the caller cannot
    /// know sooner that the NIC is done with it.
    pub buffer: Buffer,
}

impl Entry {
    pub fn new(endpoint: Id, slot: Slot, context: Context, flags: u64, status: Status) -> Self {
        let buffer = Buffer::EMPTY;
        Self {
            endpoint,
            slot,
            context,
            flags,
            status,
            buffer,
            len: 0,
            data: 0,
            tag: 0,
            source: None,
        }
    }

    fn is_visible(&self) -> bool {
        self.context.reported || self.flags & FI_REMOTE_WRITE != 0
    }
}

pub struct CompletionQueue {
    nic: NicId,
    size: usize,
    direct: bool,
    entries: VecDeque<Entry>,
    /// On `efa`: remote writes since the last poll, which sit in the device's CQ.
    unpolled_writes: usize,
    /// The `efa` endpoints whose software has packets to handle at the next poll.
    backlogged: Vec<Id>,
    /// Whether a poll would find anything to do. It is read without the lock.
    attention: Arc<AtomicBool>,
}

impl CompletionQueue {
    pub fn discard(&mut self, endpoint: Id) {
        self.entries.retain(|entry| entry.endpoint != endpoint);
    }

    pub fn note_backlog(&mut self, endpoint: Id) {
        if !self.backlogged.contains(&endpoint) {
            self.backlogged.push(endpoint);
        }
        self.attention.store(true, Relaxed);
    }

    pub fn push(&mut self, entry: Entry) {
        self.unpolled_writes += usize::from(entry.flags & FI_REMOTE_WRITE != 0);
        self.entries.push_back(entry);
        self.attention.store(true, Relaxed);
        let held = if self.direct { self.entries.len() } else { self.unpolled_writes };
        if held > self.size {
            Rule(19).abort(format_args!("a CQ of {} entries was overrun", self.size));
        }
    }
}

impl Nics {
    pub fn open_cq(
        &mut self,
        nic: NicId,
        size: usize,
        direct: bool,
    ) -> Result<(Id, Arc<AtomicBool>)> {
        if !network().acquire(self.me, nic, Resource::Cq) {
            return Err(Rule(25).refuse(ENOMEM, "the NIC has no CQ left"));
        }
        let (id, flag) = (self.new_id(), Arc::<AtomicBool>::default());
        let (entries, backlogged, attention) = (VecDeque::new(), Vec::new(), flag.clone());
        let cq = CompletionQueue {
            nic,
            size,
            direct,
            entries,
            unpolled_writes: 0,
            backlogged,
            attention,
        };
        self.cqs.insert(id, cq);
        Ok((id, flag))
    }

    pub fn close_cq(&mut self, id: Id) {
        let cq = self.cqs.remove(&id).expect("an open CQ");
        network().release(self.me, cq.nic, Resource::Cq);
    }

    pub(super) fn cq(&mut self, id: Id) -> &mut CompletionQueue {
        self.cqs.get_mut(&id).expect("an open CQ")
    }

    /// Writes an entry to its CQ after a delay of its own.
    pub(super) fn complete(&mut self, mut entry: Entry) {
        let Endpoint { setup, software, .. } = self.endpoint(entry.endpoint);
        software.stale_context = entry.context.pointer;
        let cq = if entry.slot == Slot::Transmit { setup.tx_cq } else { setup.rx_cq };
        if entry.status != Status::Ok {
            network().counters(setup.nic).errors.fetch_add(1, Relaxed);
            if !setup.direct {
                entry.data = self.scrambler.bits();
            }
        }
        if !entry.context.reported {
            entry.buffer = Buffer::EMPTY;
        }
        let delay = self.scrambler.delay();
        self.after(delay, Event::Complete(cq, entry));
    }

    /// Hands up to `count` entries to `take`, each with its source, and stops at an error.
    pub fn read_cq(
        &mut self,
        id: Id,
        count: usize,
        mut take: impl FnMut(usize, &Entry, fi_addr_t),
    ) -> Result<usize> {
        self.cq(id).unpolled_writes = 0;
        for endpoint in std::mem::take(&mut self.cq(id).backlogged) {
            self.run_software(endpoint);
        }
        let mut taken = 0;
        let mut stop = EAGAIN;
        while let Some(entry) = self.cq(id).entries.front() {
            if entry.status != Status::Ok {
                stop = EAVAIL;
                break;
            }
            if taken == count && entry.is_visible() {
                return Ok(taken);
            }
            let entry = self.pop(id);
            if entry.is_visible() {
                take(taken, &entry, self.source_of(&entry));
                taken += 1;
            }
        }
        self.cq(id).attention.store(stop == EAVAIL, Relaxed);
        if taken > 0 { Ok(taken) } else { Err(stop) }
    }

    /// Takes the error that blocks a CQ.
    pub fn read_cq_error(&mut self, id: Id) -> Result<Entry> {
        match self.cq(id).entries.front() {
            Some(entry) if entry.status != Status::Ok => Ok(self.pop(id)),
            _ => Err(EAGAIN),
        }
    }

    fn pop(&mut self, id: Id) -> Entry {
        let entry = self.cq(id).entries.pop_front().expect("an entry");
        self.contexts.give_back(entry.context);
        let endpoint = self.endpoint(entry.endpoint);
        match entry.slot {
            Slot::Transmit => endpoint.tx_used -= 1,
            Slot::Receive => endpoint.rx_used -= 1,
            Slot::None => {}
        }
        entry
    }

    fn source_of(&self, entry: &Entry) -> fi_addr_t {
        let setup = &self.endpoints[&entry.endpoint].setup;
        let source = entry.source.filter(|_| setup.reports_source);
        source.map_or(FI_ADDR_NOTAVAIL, |source| self.avs[&setup.av].source(&source))
    }
}
