//! The registrations of a port, and the cache that lets them share regions.
//!
//! The cache holds nothing that is not in use, and it trusts only the range of a live handle, never
//! the region behind it. That region may be larger, and the rest of it freed and mapped anew.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use arrayvec::ArrayVec;
use slab::Slab;
use weft_fabric::{Access, Descriptor, RegionId};
use weft_gpu::Identity;
use weft_protocol::net::{CommId, Communicator};
use weft_protocol::{Buffer, MAX_MESSAGE_BYTES, MAX_RAILS};

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{MemoryHandle, Message};

/// How many of the nearest handles the cache looks at. A miss costs only time.
const CANDIDATES: usize = 16;
const MAX_HANDLES: usize = 1 << 20;

/// The comm that a registration was made on, and that releases it on closing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner {
    pub communicator: Communicator,
    pub comm: CommId,
}

/// A range that a comm wants registered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    /// `None` for a GIN window.
    pub owner: Option<Owner>,
    pub address: u64,
    pub len: usize,
    pub access: Access,
}

impl Wanted {
    pub fn check(&self) -> Result<()> {
        let Self { address, len, .. } = *self;
        if len > 0 && (address == 0 || address.checked_add(len as u64).is_none()) {
            return Err(Error::argument(format_args!(
                "there cannot be {len} bytes at {address:#x}"
            )));
        }
        Ok(())
    }

    /// The error for bytes that lie outside this registration.
    #[cold]
    #[inline(never)]
    fn misfit(&self, address: u64, len: usize) -> Error {
        let Self { address: start, len: size, .. } = self;
        Error::argument(format_args!(
            "{len} bytes at {address:#x} are outside their registration of {size} bytes at {start:#x}"
        ))
    }

    fn communicator(&self) -> Option<Communicator> {
        self.owner.map(|owner| owner.communicator)
    }

    /// The key in `by_address` of this range, as the entry at `index`.
    fn key(&self, index: usize) -> (Option<Communicator>, Access, u64, usize) {
        (self.communicator(), self.access, self.address, index)
    }

    #[inline]
    fn holds(&self, address: u64, len: usize) -> bool {
        len <= self.len && address.wrapping_sub(self.address) <= (self.len - len) as u64
    }
}

/// What memory backs a range of addresses, which decides whether its region can be shared.
#[derive(Clone, Debug)]
pub(crate) enum Backing {
    Host,
    /// GPU memory. Its `identity` tells it from any later allocation at the same addresses. NCCL's
    /// DMA-BUF may map it by another path than ours does, so the two share no region.
    Gpu {
        identity: Identity,
        exported_by_nccl: bool,
    },
    /// Memory whose identity is not known, so that its region is never shared.
    Unknown {
        on_host: bool,
    },
}

impl Backing {
    fn serves(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Host, Self::Host) => true,
            (
                Self::Gpu { identity: a, exported_by_nccl: x },
                Self::Gpu { identity: b, exported_by_nccl: y },
            ) => x == y && a.contains(b),
            _ => false,
        }
    }
}

/// Memory that is registered on every rail.
#[derive(Debug, Default)]
pub(crate) struct Region {
    pub on_rail: ArrayVec<RegionId, MAX_RAILS>,
    pub descriptors: ArrayVec<Descriptor, MAX_RAILS>,
    pub keys: ArrayVec<u64, MAX_RAILS>,
    /// Added to a local address, this gives the address that peers write to.
    pub to_remote: u64,
    /// A number that no other region of this port has had.
    pub serial: u64,
    pub len: usize,
}

#[derive(Debug)]
struct Entry {
    handle: MemoryHandle,
    wanted: Wanted,
    backing: Backing,
    on_host: bool,
    /// Whether a comm other than its owner has used it.
    is_lent: bool,
    region: Arc<Region>,
}

#[derive(Debug)]
pub(crate) struct Registry {
    entries: Slab<Entry>,
    /// The sum of the sizes of its regions.
    pub registered_bytes: u64,
    by_address: BTreeSet<(Option<Communicator>, Access, u64, usize)>,
    by_owner: BTreeSet<(Option<Owner>, usize)>,
    shares: bool,
    /// How many regions there have been.
    regions: u64,
}

impl Registry {
    pub fn new(shares: bool) -> Self {
        Self {
            entries: Slab::new(),
            registered_bytes: 0,
            by_address: BTreeSet::new(),
            by_owner: BTreeSet::new(),
            shares,
            regions: 0,
        }
    }

    /// Checks a message of the comm `user` against its registration, and returns its buffer. A
    /// length beyond the largest message is cut to that.
    #[inline]
    pub fn buffer(
        &mut self,
        &Message { address, len, handle, .. }: &Message,
        user: Owner,
    ) -> Result<Buffer> {
        if len == 0 {
            return Ok(Buffer::EMPTY);
        }
        let (index, entry) = self.entry(handle)?;
        if entry.wanted.owner != Some(user) {
            entry.lend(user)?;
        }
        if !entry.wanted.holds(address, len) {
            return Err(entry.wanted.misfit(address, len));
        }
        let len = len.min(MAX_MESSAGE_BYTES as usize) as u64;
        // SAFETY: the range has been checked against a live registration, whose maker has vouched
        // for the memory and its kind.
        Ok(unsafe { Buffer::new(index as u32, address, len, entry.on_host) })
    }

    #[inline]
    pub fn region(&self, buffer: Buffer) -> &Region {
        &self.entries[buffer.region() as usize].region
    }

    /// Refuses a registration past the limit.
    pub fn check_room(&self) -> Result<()> {
        if self.entries.len() < MAX_HANDLES {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::System,
            format_args!("the port has reached its limit of {MAX_HANDLES} registrations"),
        ))
    }

    /// The number by which the protocol knows a window's `handle`.
    pub fn number(&mut self, handle: MemoryHandle) -> Result<u32> {
        self.entry(handle).map(|(index, _)| index as u32)
    }

    /// The number of a `handle` of this communicator, and the comm that has used it if only one has.
    pub fn user_of(
        &mut self,
        handle: MemoryHandle,
        communicator: Communicator,
    ) -> Result<(u32, Option<CommId>)> {
        let (index, entry) = self.entry(handle)?;
        let owner = entry
            .wanted
            .owner
            .filter(|it| it.communicator == communicator)
            .ok_or_else(no_such_handle)?;
        Ok((index as u32, (!entry.is_lent).then_some(owner.comm)))
    }

    /// Any handle that `comm` owns, or with `None` that any comm of the communicator owns.
    pub fn first_of(
        &self,
        communicator: Communicator,
        comm: Option<CommId>,
    ) -> Option<MemoryHandle> {
        let index = match comm.map(|comm| Some(Owner { communicator, comm })) {
            Some(owner) => self.by_owner.range((owner, 0)..=(owner, usize::MAX)).next()?.1,
            None => {
                let first = (Some(communicator), Access::Source, 0, 0);
                self.by_address.range(first..).next().filter(|key| key.0 == first.0)?.3
            }
        };
        Some(self.entries[index].handle)
    }

    /// The numbers of a communicator's handles, each with whether it is for sending.
    pub fn all_of(&self, communicator: Communicator) -> Vec<(u32, bool)> {
        let theirs =
            self.entries.iter().filter(|(_, it)| it.wanted.communicator() == Some(communicator));
        theirs.map(|(index, entry)| (index as u32, entry.wanted.access == Access::Source)).collect()
    }

    /// A new handle on an existing region, if one covers the `wanted` range.
    pub fn share(&mut self, wanted: Wanted, backing: &Backing) -> Option<MemoryHandle> {
        // Peers keep a window's key, and only closing its region takes that back.
        let shares = self.shares && !matches!(wanted.access, Access::Window | Access::Pulled);
        // Closing a region aborts all that use it, so communicators share none.
        let (communicator, access, address, _) = wanted.key(0);
        let before = self
            .by_address
            .range((communicator, access, 0, 0)..=(communicator, access, address, usize::MAX));
        let mut nearest = before.rev().take(CANDIDATES).map(|&(.., index)| &self.entries[index]);
        let found = nearest.find(|entry| {
            shares
                && entry.wanted.holds(wanted.address, wanted.len)
                && entry.backing.serves(backing)
        })?;
        Some(self.add_entry(wanted, backing.clone(), Arc::clone(&found.region)))
    }

    /// The first handle on a new region.
    pub fn add(&mut self, wanted: Wanted, backing: Backing, region: Region) -> MemoryHandle {
        self.registered_bytes += region.len as u64;
        self.regions += 1;
        self.add_entry(wanted, backing, Region { serial: self.regions, ..region }.into())
    }

    /// Forgets a handle. Returns its region if no other handle shares that.
    pub fn remove(&mut self, number: u32) -> Option<Region> {
        let (index, region) = (number as usize, self.take_region(number));
        let Entry { wanted, .. } = self.entries.remove(index);
        self.by_address.remove(&wanted.key(index));
        self.by_owner.remove(&(wanted.owner, index));
        region
    }

    /// Takes the region from a handle, which stays. Returns the region if no other handle shares it.
    pub fn take_region(&mut self, number: u32) -> Option<Region> {
        let region = std::mem::take(&mut self.entries[number as usize].region);
        Arc::into_inner(region).inspect(|region| self.registered_bytes -= region.len as u64)
    }

    fn add_entry(&mut self, wanted: Wanted, backing: Backing, region: Arc<Region>) -> MemoryHandle {
        // The low half is odd, so that a handle is never null and never looks like an aligned pointer.
        static SERIAL: AtomicU32 = AtomicU32::new(1);
        let index = self.entries.vacant_key();
        let handle =
            MemoryHandle((index as u64) << 32 | u64::from(SERIAL.fetch_add(2, Ordering::Relaxed)));
        let on_host = matches!(backing, Backing::Host | Backing::Unknown { on_host: true });
        self.entries.insert(Entry { handle, wanted, backing, on_host, is_lent: false, region });
        self.by_address.insert(wanted.key(index));
        self.by_owner.insert((wanted.owner, index));
        handle
    }

    #[inline]
    fn entry(&mut self, handle: MemoryHandle) -> Result<(usize, &mut Entry)> {
        let index = (handle.0 >> 32) as usize;
        let entry = self.entries.get_mut(index).filter(|entry| entry.handle == handle);
        Ok((index, entry.ok_or_else(no_such_handle)?))
    }
}

impl Entry {
    /// Lets `user`, which is not the owner, use this registration, if communicator and direction match.
    #[cold]
    fn lend(&mut self, user: Owner) -> Result<()> {
        if self.wanted.communicator() != Some(user.communicator) {
            return Err(no_such_handle());
        }
        if matches!(user.comm, CommId::Send(_)) != (self.wanted.access == Access::Source) {
            return Err(Error::argument(
                "the memory was registered on a comm of the other direction",
            ));
        }
        self.is_lent = true;
        Ok(())
    }
}

#[cold]
fn no_such_handle() -> Error {
    Error::argument("the memory handle is NULL, deregistered, or from another communicator")
}
