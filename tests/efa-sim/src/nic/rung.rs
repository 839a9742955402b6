//! Send queues that their owner fills and rings by itself, as a GPU does, with no call to the provider.
//!
//! A doorbell is a plain store, so the NICs look at it from time to time. The owner learns only
//! from a counter that entries are free again. Completions are dropped, as on a NIC whose queue
//! nobody reads.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use efa_model::mapping::Mapping;
use efa_model::nic::{MAX_NICS, MAX_RMA};
use efa_model::queues::{LOCAL_KEY, NARROW, SendEntry, WIDE, opcode, send};
use libfabric_sys::gda::fi_efa_wq_attr;
use libfabric_sys::iovec;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use zerocopy::IntoBytes;

use super::cq::Context;
use super::initiator::Op;
use super::{Address, Buffer, Id, Nics, Post, Time, Verb, descriptor};
use crate::config::INLINE;
use crate::error::{ENOMEM, Result, Rule, Status};
use crate::network::NicId;

/// The shortest and the longest time between two looks at the doorbells.
const INTERVALS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];
/// The fewest entries that rdma-core gives a send queue.
const LEAST_DEPTH: usize = 32;
/// As on a real NIC, a doorbell does not start its page.
const DOORBELL_OFFSET: usize = 64;

/// The doorbell's page, and then the entries.
pub struct SendQueue {
    pages: Mapping,
    entry_bytes: usize,
    depth: usize,
    taken: u32,
    /// How many of the entries that were taken have not finished.
    unfinished: usize,
}

impl SendQueue {
    fn new(depth: usize, entry_bytes: usize) -> std::io::Result<Self> {
        let (file, page) =
            (memfd_create("efa-sim-ring", MemfdFlags::CLOEXEC)?, rustix::param::page_size());
        let len = page + (depth * entry_bytes).next_multiple_of(page);
        ftruncate(&file, len as u64)?;
        Ok(Self {
            pages: Mapping::part_of(file, 0, len)?,
            entry_bytes,
            depth,
            taken: 0,
            unfinished: 0,
        })
    }

    fn doorbell(&self) -> *mut u32 {
        self.pages.start().wrapping_add(DOORBELL_OFFSET).cast()
    }

    fn entries(&self) -> *mut u8 {
        self.pages.start().wrapping_add(rustix::param::page_size())
    }

    fn take(&mut self) -> Option<SendEntry> {
        // SAFETY: the doorbell is an aligned word of the mapping.
        if unsafe { AtomicU32::from_ptr(self.doorbell()) }.load(Acquire) == self.taken {
            return None;
        }
        let (mut entry, slot) = (SendEntry::default(), self.taken as usize);
        // SAFETY: the entry lies in the mapping, and is no longer than a `SendEntry`.
        unsafe {
            let from = self.entries().add(slot % self.depth * self.entry_bytes);
            entry.as_mut_bytes().as_mut_ptr().copy_from(from, self.entry_bytes);
        }
        (self.taken, self.unfinished) = (self.taken.wrapping_add(1), self.unfinished + 1);
        if usize::from(entry.flags & send::PHASE) != slot / self.depth % 2 {
            Rule(31).abort("a doorbell was rung for an entry that has not been written");
        }
        if self.unfinished > self.depth {
            Rule(31).abort(format_args!("a send queue of {} entries was overrun", self.depth));
        }
        Some(entry)
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        let is_mapped = |address: *mut u8| efa_model::cuda::is_on_device(address as u64).is_some();
        if is_mapped(self.entries()) || is_mapped(self.doorbell().cast()) {
            Rule(31)
                .abort("an endpoint was closed while a GPU could still write to its send queue");
        }
    }
}

/// The number by which a work request names the NIC of `address`.
pub fn address_handle(address: Address) -> Option<u16> {
    address.nic().map(|nic| u16::from(nic.host) * MAX_NICS as u16 + u16::from(nic.index))
}

impl Nics {
    /// The send queue of an endpoint, which the NIC watches from now on.
    pub fn expose_send_queue(&mut self, id: Id) -> Result<fi_efa_wq_attr> {
        if !self.send_queues.contains_key(&id) {
            let setup = &self.endpoints[&id].setup;
            let depth = setup.tx_depth.max(LEAST_DEPTH).next_power_of_two();
            let entry_bytes = if setup.inline_bytes > INLINE { WIDE } else { NARROW };
            self.send_queues.insert(id, SendQueue::new(depth, entry_bytes).or(Err(ENOMEM))?);
            self.next_look = Time::now();
        }
        let queue = &self.send_queues[&id];
        Ok(fi_efa_wq_attr {
            buffer: queue.entries().expose_provenance(),
            entry_size: queue.entry_bytes as u32,
            num_entries: queue.depth as u32,
            doorbell: queue.doorbell().expose_provenance(),
            max_batch: (efa_model::nic::MAX_BATCH * NARROW / queue.entry_bytes) as u32,
            caps: 0,
        })
    }

    /// Starts the work that has been rung.
    pub(super) fn look_at_doorbells(&mut self, now: Time) {
        for id in self.send_queues.keys().copied().collect::<Vec<_>>() {
            while let Some(entry) = self.send_queues.get_mut(&id).and_then(SendQueue::take) {
                self.last_rung = now;
                self.start_entry(id, &entry);
            }
        }
        let interval = (now.since(self.last_rung) / 3).clamp(INTERVALS[0], INTERVALS[1]);
        self.next_look = if self.send_queues.is_empty() { Time::NEVER } else { now + interval };
    }

    /// Frees an entry of the endpoint's exposed send queue. Returns false if the endpoint has no
    /// such queue.
    pub(super) fn end_entry(&mut self, id: Id) -> bool {
        self.send_queues.get_mut(&id).map(|queue| queue.unfinished -= 1).is_some()
    }

    fn start_entry(&mut self, id: Id, entry: &SendEntry) {
        let verb = match entry.operation & send::OPCODE {
            opcode::READ => Verb::Read,
            opcode::WRITE => Verb::Write,
            _ => Rule(31).abort("only reads and writes are simulated on a queue that a GPU fills"),
        };
        let (serial, remote) = (self.new_id(), entry.remote_buffer());
        let local = entry.local_buffers().first().copied().unwrap_or(remote);
        let key = self.regions.keys().copied().find(|key| key & LOCAL_KEY == local.key);
        let post = Post {
            iov: &[iovec { iov_base: local.address as *mut c_void, iov_len: local.len as usize }],
            descriptors: &[key.map_or(std::ptr::null_mut(), descriptor)],
            peer: 0,
            context: 0,
            flags: 0,
            data: 0,
            tag: None,
            address: remote.address,
            key: remote.key.into(),
        };
        let (setup, handle) = (&self.endpoints[&id].setup, usize::from(entry.ah));
        let nic = NicId { host: (handle / MAX_NICS) as u8, index: (handle % MAX_NICS) as u8 };
        let buffer =
            entry.check_inline(self.send_queues[&id].entry_bytes).and_then(|()| {
                match entry.inline_bytes() {
                    _ if !self.has_handle(setup.av, nic.gid()) => Err(Status::BadAddressHandle),
                    Some(bytes) if bytes.len() == remote.len as usize => {
                        Ok(Buffer::Inline(bytes.to_vec()))
                    }
                    None if key.is_none() => Err(Status::BadLocalKey),
                    None if local.len == remote.len && local.len as usize <= MAX_RMA => self
                        .gather(setup, &post, verb == Verb::Read)
                        .unwrap_or(Err(Status::BadLocalKey)),
                    _ => Err(Status::BadLocalLength),
                }
            });
        let target = Address::new(nic, entry.target_qp, entry.qkey);
        let header = self.header(id, serial, verb, target, &post);
        self.ops.insert(serial, Op::new(id, header, Context::default(), buffer));
        self.start(serial);
    }
}
