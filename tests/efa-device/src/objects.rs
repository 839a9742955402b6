//! What the processes of a network have made on its NICs, and how a NIC looks those things up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use efa_model::error::{EBUSY, EINVAL, Result};
use efa_model::nic::NicId;
use slab::Slab;

use crate::abi::queues::{Buffer, CompletionEntry, LOCAL_KEY, ReceiveEntry, SendEntry, completion};
use crate::bus::Memory;
use crate::process::{DeviceFile, Lease, Process};
use crate::rings::{CompletionRings, WorkRing};

/// Names an object in commands. None is used twice.
pub type Handle = u32;

pub struct ProtectionDomain {
    pub nic: NicId,
    /// The domain's regions, by local key.
    regions: RefCell<BTreeMap<u32, Weak<Region>>>,
    /// The number of the address handle for each peer.
    peers: RefCell<BTreeMap<NicId, u16>>,
    _lease: Lease,
}

pub struct Region {
    pub pd: Rc<ProtectionDomain>,
    /// The remote key, whose lower bits are the local one.
    pub key: u32,
    /// The address by which transfers name the first byte.
    pub address: u64,
    pub len: u64,
    pub access: u32,
    pub memory: Rc<Memory>,
    pub _lease: Lease,
}

/// The route from a protection domain to a peer. Creating one twice for the same peer returns the
/// same handle.
pub struct AddressHandle {
    pub pd: Rc<ProtectionDomain>,
    pub number: u16,
    pub peer: NicId,
    /// How often the handle has been destroyed. Each destruction aborts all work through the
    /// handle, even if another user still holds it. That is why libfabric 2.2 moved its handles
    /// into the domain.
    pub aborts: Cell<u32>,
    _lease: Lease,
}

pub struct CompletionQueue {
    pub rings: CompletionRings,
    pub tells_gids: bool,
    pub _lease: Lease,
}

/// A counter of the finished operations of the queue pairs to which it is attached.
pub struct Counter {
    pub successes: Rc<Count>,
    pub errors: Rc<Count>,
    pub _lease: Lease,
}

/// One of a counter's two values, and the word in which the NIC shows it.
pub struct Count {
    pub value: Cell<u64>,
    pub word: Rc<Memory>,
}

pub struct QueuePair {
    pub process: Rc<Process>,
    pub pd: Rc<ProtectionDomain>,
    pub number: u16,
    pub sends: WorkRing<SendEntry>,
    pub receives: WorkRing<ReceiveEntry>,
    /// The completion queue for sends, and the ring in it that this queue pair fills. The next
    /// field is its counterpart for receives.
    pub send_cq: (Rc<CompletionQueue>, u16),
    pub receive_cq: (Rc<CompletionQueue>, u16),
    /// Whether a write with an immediate lands without taking a receive.
    pub unsolicited: bool,
    pub attributes: Cell<QpAttributes>,
    /// The attached counters, each with the operations that it counts.
    pub counters: RefCell<Vec<(u32, Rc<Counter>)>>,
    pub _lease: Lease,
}

/// What a process can change on a queue pair.
#[derive(Clone, Copy, Default)]
pub struct QpAttributes {
    pub is_ready: bool,
    pub qkey: u32,
    /// How often work is tried again when its target has no receive. `None` is for ever.
    pub rnr_retries: Option<u32>,
}

pub enum Object {
    Pd(Rc<ProtectionDomain>),
    Mr(Rc<Region>),
    Ah(Rc<AddressHandle>),
    Cq(Rc<CompletionQueue>),
    Qp(Rc<QueuePair>),
    Counter(Rc<Counter>),
}

/// The process and the device file through which an object was made.
#[derive(Clone)]
pub struct Owner {
    pub process: Rc<Process>,
    pub file: Rc<DeviceFile>,
}

#[derive(Default)]
pub struct Objects {
    last_handle: Handle,
    all: BTreeMap<Handle, (Owner, Object)>,
    queue_pairs: BTreeMap<(NicId, u16), Rc<QueuePair>>,
    /// Each NIC's address handles, by number.
    address_handles: BTreeMap<NicId, Slab<Weak<AddressHandle>>>,
}

impl ProtectionDomain {
    pub fn new(nic: NicId, lease: Lease) -> Self {
        Self { nic, regions: RefCell::default(), peers: RefCell::default(), _lease: lease }
    }

    pub fn has_key(&self, key: u32) -> bool {
        self.regions.borrow().contains_key(&(key & LOCAL_KEY))
    }

    /// The region that holds `buffer` and has the rights `access`, and where the buffer starts in it.
    pub fn find(&self, buffer: Buffer, access: u32) -> Option<(Rc<Region>, u64)> {
        let region = self.regions.borrow().get(&(buffer.key & LOCAL_KEY))?.upgrade()?;
        let offset = buffer.address.checked_sub(region.address)?;
        let fits = offset.checked_add(buffer.len.into())? <= region.len;
        (fits && region.access & access == access).then_some((region, offset))
    }

    /// The number of the address handle for `peer`.
    pub fn handle_for(&self, peer: NicId) -> Option<u16> {
        self.peers.borrow().get(&peer).copied()
    }
}

impl Count {
    pub fn new(word: Rc<Memory>) -> Rc<Self> {
        Rc::new(Self { value: Cell::new(0), word })
    }
}

impl Counter {
    pub fn count(&self, of_errors: bool) -> &Rc<Count> {
        if of_errors { &self.errors } else { &self.successes }
    }
}

impl QueuePair {
    /// The counter of any of these `operations`.
    pub fn counter_of(&self, operations: u32) -> Option<Rc<Counter>> {
        let counters = self.counters.borrow();
        counters.iter().find(|(counted, _)| counted & operations != 0).map(|(_, it)| it.clone())
    }
    /// Shows a completion to the process.
    pub fn complete(&self, entry: CompletionEntry) {
        let is_send = entry.flags & completion::OF_SEND_QUEUE != 0;
        let (cq, ring) = if is_send { &self.send_cq } else { &self.receive_cq };
        // A program that uses counters may never read the queue, so a full queue then drops new
        // entries.
        if self.counters.borrow().is_empty() || !cq.rings.is_full(*ring) {
            cq.rings.push(*ring, CompletionEntry { qp: self.number, ..entry });
        }
    }
}

impl Objects {
    pub fn insert(&mut self, owner: Owner, object: Object) -> Handle {
        match &object {
            Object::Mr(region) => {
                region
                    .pd
                    .regions
                    .borrow_mut()
                    .insert(region.key & LOCAL_KEY, Rc::downgrade(region));
            }
            Object::Qp(qp) => _ = self.queue_pairs.insert((qp.pd.nic, qp.number), qp.clone()),
            _ => {}
        }
        self.last_handle += 1;
        self.all.insert(self.last_handle, (owner, object));
        self.last_handle
    }

    /// An object that was made through `file`.
    pub fn get(&self, file: &DeviceFile, handle: Handle) -> Result<&Object> {
        let found = self.all.get(&handle).filter(|(owner, _)| owner.file.inode == file.inode);
        found.map(|(_, object)| object).ok_or(EINVAL)
    }

    /// Removes an object. Fails if other objects depend on it.
    pub fn remove(&mut self, file: &DeviceFile, handle: Handle) -> Result<Object> {
        match self.get(file, handle)? {
            Object::Pd(pd) if Rc::strong_count(pd) > 1 => Err(EBUSY),
            Object::Cq(cq) if Rc::strong_count(cq) > 1 => Err(EBUSY),
            Object::Counter(counter) if Rc::strong_count(counter) > 1 => Err(EBUSY),
            _ => Ok(self.unlink(handle)),
        }
    }

    /// Removes every object that a process has made.
    pub fn remove_all_of(&mut self, process: &Rc<Process>) -> Vec<Object> {
        let its = self.all.iter().filter(|(_, (owner, _))| Rc::ptr_eq(&owner.process, process));
        let handles: Vec<_> = its.map(|(&handle, _)| handle).collect();
        handles.into_iter().map(|handle| self.unlink(handle)).collect()
    }

    fn unlink(&mut self, handle: Handle) -> Object {
        let (_, object) = self.all.remove(&handle).expect("an object that was just found");
        match &object {
            Object::Mr(region) => {
                _ = region.pd.regions.borrow_mut().remove(&(region.key & LOCAL_KEY))
            }
            Object::Qp(qp) => _ = self.queue_pairs.remove(&(qp.pd.nic, qp.number)),
            Object::Ah(ah) => {
                ah.aborts.set(ah.aborts.get() + 1);
                let is_same = |(_, other): &(_, Object)| matches!(other, Object::Ah(other) if Rc::ptr_eq(ah, other));
                if Rc::strong_count(ah) == 1 || !self.all.values().any(is_same) {
                    ah.pd.peers.borrow_mut().remove(&ah.peer);
                    self.address_handles.entry(ah.pd.nic).or_default().remove(ah.number.into());
                }
            }
            Object::Pd(_) | Object::Cq(_) | Object::Counter(_) => {}
        }
        object
    }

    /// The address handle from `pd` to `peer`. If there is none yet, one is made, and `lease`
    /// charges it to the NIC's limit.
    pub fn reach(
        &mut self,
        pd: Rc<ProtectionDomain>,
        peer: NicId,
        lease: impl FnOnce() -> Result<Lease>,
    ) -> Result<Rc<AddressHandle>> {
        if let Some(known) = pd.handle_for(peer).and_then(|number| self.address_handle(&pd, number))
        {
            return Ok(known);
        }
        let (lease, slot) =
            (lease()?, self.address_handles.entry(pd.nic).or_default().vacant_entry());
        let number = slot.key() as u16;
        pd.peers.borrow_mut().insert(peer, number);
        let ah = Rc::new(AddressHandle { pd, number, peer, aborts: Cell::new(0), _lease: lease });
        slot.insert(Rc::downgrade(&ah));
        Ok(ah)
    }

    pub fn address_handle(
        &self,
        pd: &Rc<ProtectionDomain>,
        number: u16,
    ) -> Option<Rc<AddressHandle>> {
        let ah = self.address_handles.get(&pd.nic)?.get(number.into())?.upgrade()?;
        Rc::ptr_eq(&ah.pd, pd).then_some(ah)
    }

    /// The lowest number that is free, so that numbers are soon used again.
    pub fn free_qp_number(&self, nic: NicId) -> u16 {
        (0..).find(|&number| self.queue_pair(nic, number).is_none()).expect("a NIC has a limit")
    }

    pub fn queue_pair(&self, nic: NicId, number: u16) -> Option<&Rc<QueuePair>> {
        self.queue_pairs.get(&(nic, number))
    }

    pub fn queue_pairs(&self) -> impl Iterator<Item = &Rc<QueuePair>> {
        self.queue_pairs.values()
    }
}
