//! Registered memory, and the bus over which a NIC reaches it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};

use arrayvec::ArrayVec;
use efa_model::cuda::{self, Copier, DeviceMemory, Stale};
use efa_model::hidden::HiddenWrites;
use libfabric_sys::{FI_READ, FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_SEND, FI_WRITE};

use super::{BLOCK, Id, Time};
use crate::config::config;
use crate::error::Rule;
use crate::network::NicId;

/// Whether the CPU could read the byte at `address`.
pub fn is_readable(address: u64) -> bool {
    let mut byte = 0u8;
    let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: 1 };
    // SAFETY: the kernel checks the remote address, and the local one is that of `byte`.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    let faulted = std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
    // A sandbox may forbid the call, and the kernel cannot follow every mapping of the driver's.
    read == 1 || cuda::is_on_device(address).map_or(!faulted, |on_device| !on_device)
}

/// Where a region's first byte really is.
pub enum Backing {
    Host(usize),
    Device(DeviceMemory),
}

pub struct Region {
    pub domain: Id,
    pub nic: NicId,
    /// The address by which the region's first byte is named, locally and remotely.
    pub start: u64,
    pub len: usize,
    /// libfabric's access flags.
    pub access: u64,
    /// Whether the provider was told that this is GPU memory.
    pub hmem: bool,
    pub backing: Backing,
    pub closed: AtomicBool,
    /// Operations of this process that name the region as a local buffer.
    pub local_work: AtomicUsize,
}

impl Region {
    pub fn contains(&self, address: u64, len: usize) -> bool {
        let room = address.checked_sub(self.start).and_then(|at| self.len.checked_sub(at as usize));
        room.is_some_and(|room| len <= room)
    }

    pub fn is_device(&self) -> bool {
        matches!(self.backing, Backing::Device(_))
    }

    /// Whether peers may write to the region, and name it by its host address.
    pub fn is_plain_target(&self) -> bool {
        self.writable_by_nic()
            && matches!(self.backing, Backing::Host(start) if start as u64 == self.start)
    }

    pub fn locally_writable(&self) -> bool {
        let reads = if config().since(2, 5) { FI_READ } else { 0 };
        self.access & (FI_RECV | reads | FI_REMOTE_WRITE) != 0 || self.writable_by_nic()
    }

    /// Whether the NIC lets a peer write to the region. Before libfabric 2.5 the provider gives
    /// every region all the rights that the NIC has.
    pub fn writable_by_nic(&self) -> bool {
        config().nic_writes() && (self.access & FI_REMOTE_WRITE != 0 || !config().since(2, 5))
    }

    /// Whether the NIC lets a peer read the region. The provider grants that more often than it is
    /// asked for.
    pub fn readable_by_nic(&self) -> bool {
        let emulated_writes = if config().nic_writes() { 0 } else { FI_WRITE };
        self.access & (FI_REMOTE_READ | FI_SEND | emulated_writes) != 0 || !config().since(2, 5)
    }
}

/// Part of a buffer. Without a region it is host memory that the `efa` fabric copies.
pub struct Segment {
    region: Option<Arc<Region>>,
    address: u64,
    len: usize,
    local: bool,
}

impl Segment {
    /// A posted buffer, which counts as work on its region for as long as it lives.
    pub fn local(region: Option<Arc<Region>>, address: u64, len: usize) -> Self {
        region.iter().for_each(|region| _ = region.local_work.fetch_add(1, Relaxed));
        Self { region, address, len, local: true }
    }

    pub fn remote(region: Arc<Region>, address: u64, len: usize) -> Self {
        Self { region: Some(region), address, len, local: false }
    }

    /// The GPU memory and the offset in it, or else the host address, of the byte at `offset`.
    fn locate(&self, offset: usize) -> (Option<(&Arc<Region>, &DeviceMemory)>, usize) {
        let Some(region) = &self.region else { return (None, self.address as usize + offset) };
        let offset = (self.address - region.start) as usize + offset;
        match &region.backing {
            Backing::Host(start) => (None, start + offset),
            Backing::Device(memory) => (Some((region, memory)), offset),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if let (Some(region), true) = (&self.region, self.local) {
            region.local_work.fetch_sub(1, Relaxed);
        }
    }
}

pub enum Buffer {
    /// Bytes that were copied when they were posted.
    Inline(Vec<u8>),
    Segments(ArrayVec<Segment, 4>),
}

impl Buffer {
    pub const EMPTY: Self = Self::Inline(Vec::new());

    pub fn len(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Segments(segments) => segments.iter().map(|segment| segment.len).sum(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.regions().any(|region| region.closed.load(Relaxed))
    }

    pub fn is_device(&self) -> bool {
        self.regions().any(|region| region.is_device())
    }

    fn regions(&self) -> impl Iterator<Item = &Arc<Region>> {
        self.segments().iter().filter_map(|segment| segment.region.as_ref())
    }

    fn segments(&self) -> &[Segment] {
        match self {
            Self::Inline(_) => &[],
            Self::Segments(segments) => segments,
        }
    }

    /// Cuts `len` bytes at `offset` into (segment, offset in it, range of those bytes).
    fn spans(
        &self,
        offset: usize,
        len: usize,
    ) -> impl Iterator<Item = (&Segment, usize, std::ops::Range<usize>)> {
        let mut next = 0;
        self.segments().iter().filter_map(move |segment| {
            let start = next;
            next += segment.len;
            let (from, to) = (start.max(offset), next.min(offset + len));
            (from < to).then(|| (segment, from - start, from - offset..to - offset))
        })
    }
}

impl From<Segment> for Buffer {
    fn from(segment: Segment) -> Self {
        Self::Segments([segment].into_iter().collect())
    }
}

/// A write to GPU memory that has left the NIC and cannot be seen yet.
struct Hidden {
    region: Arc<Region>,
    offset: usize,
    bytes: Vec<u8>,
}

impl Hidden {
    /// Makes the write visible. An error means that the memory has been freed, and then nobody
    /// needs the write.
    fn land(&self, copier: &mut Copier) {
        if let Backing::Device(memory) = &self.region.backing {
            let _ = copier.write(memory, self.offset, &self.bytes);
        }
    }
}

/// The PCIe bus. Where a flush is needed, it holds a NIC's writes to a GPU until that NIC reads
/// from a GPU.
///
/// An access to GPU memory is complete only after [`Self::finish`]. `transmit` calls that before
/// anything that depends on the access can be seen.
#[derive(Default)]
pub struct Bus {
    hidden: HiddenWrites<Hidden>,
    copier: Copier,
}

impl Bus {
    pub fn write(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8]) {
        for (segment, offset, range) in buffer.spans(offset, bytes.len()) {
            let bytes = &bytes[range];
            match segment.locate(offset) {
                // SAFETY: the application registered or posted this range for the NIC to write.
                (None, address) => unsafe { write_host(address as *mut u8, bytes) },
                (Some((region, memory)), offset) if config().hide.is_zero() => {
                    insist(region, self.copier.write(memory, offset, bytes));
                }
                (Some((region, _)), offset) => {
                    let write = Hidden { region: region.clone(), offset, bytes: bytes.to_vec() };
                    self.hidden.hide(region.nic, Time::now() + config().hide, write);
                }
            }
        }
    }

    /// Reads from `buffer` into `out`. A read `through_nic` first flushes that NIC's earlier
    /// writes.
    ///
    /// # Safety
    /// `out` stays valid, and unused, until the bus is idle.
    pub unsafe fn read(
        &mut self,
        buffer: &Buffer,
        offset: usize,
        out: &mut [u8],
        through_nic: bool,
    ) {
        if let Buffer::Inline(bytes) = buffer {
            return out.copy_from_slice(&bytes[offset..][..out.len()]);
        }
        for (segment, offset, range) in buffer.spans(offset, out.len()) {
            let out = &mut out[range];
            match segment.locate(offset) {
                // SAFETY: the application registered or posted this range for the NIC to read.
                (None, address) => unsafe {
                    out.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, out.len());
                },
                (Some((region, memory)), offset) => {
                    if through_nic {
                        self.flush(region.nic);
                    }
                    // SAFETY: the caller keeps `out` valid until the bus is idle.
                    insist(region, unsafe { self.copier.read(memory, offset, out) });
                }
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.copier.is_idle()
    }

    pub fn finish(&mut self) {
        self.copier.finish();
    }

    pub fn flush(&mut self, nic: NicId) {
        self.hidden.flush(nic).for_each(|write| write.land(&mut self.copier));
    }

    /// Lands the hidden writes that have waited long enough, since a kernel that polls a flag does
    /// see it eventually.
    pub fn settle(&mut self, now: Time) {
        while let Some(write) = self.hidden.take_due(now) {
            write.land(&mut self.copier);
        }
    }

    pub fn due(&self) -> Time {
        self.hidden.due()
    }
}

/// Aborts if the access found the GPU memory freed. A real NIC would silently reach the old pages.
fn insist(region: &Region, access: Result<(), Stale>) {
    if access.is_err() {
        let start = region.start;
        Rule(10).abort(format_args!("the GPU memory at {start:#x} was freed, yet its MR is used"));
    }
}

/// Copies `bytes` to host memory. Where the profile promises it, each aligned block is written in
/// order, which `memcpy` does not guarantee.
///
/// # Safety
/// `to` must be valid for writes of `bytes.len()` bytes.
unsafe fn write_host(to: *mut u8, bytes: &[u8]) {
    const WORD: usize = size_of::<u64>();
    let head = if config().whole_blocks { to.align_offset(WORD) } else { usize::MAX };
    let (head, rest) = bytes.split_at(head.min(bytes.len()));
    let (words, tail) = rest.as_chunks::<WORD>();
    // SAFETY: the three parts add up to the caller's range, and the words are aligned.
    unsafe {
        to.copy_from_nonoverlapping(head.as_ptr(), head.len());
        let mut next = to.add(head.len()).cast::<u64>();
        for word in words {
            // x86 keeps stores in order by itself.
            if !cfg!(target_arch = "x86_64") && next.addr() % BLOCK == BLOCK - WORD {
                fence(Release);
            }
            AtomicU64::from_ptr(next).store(u64::from_ne_bytes(*word), Relaxed);
            next = next.add(1);
        }
        next.cast::<u8>().copy_from_nonoverlapping(tail.as_ptr(), tail.len());
    }
}
