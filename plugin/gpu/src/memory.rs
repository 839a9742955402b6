//! What lies behind a range of addresses, and whether it is still the same memory.

use std::ffi::{c_uint, c_void};
use std::ops::Range;
use std::{fmt, ptr};

use cuda_sys::*;

use crate::driver::call;
use crate::{Context, Driver, Error, Result};

/// The kind of memory that a whole range consists of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Host memory. An address that CUDA does not know, or has freed, also counts as host memory.
    Host {
        /// Whether CUDA has pinned the whole range.
        pinned: bool,
    },
    /// Memory that migrates between CPU and GPU.
    Managed,
    /// Memory of one GPU.
    Device(DeviceMemory),
}

/// A range of one GPU's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceMemory {
    /// The number of the GPU among those that the process sees.
    pub ordinal: u32,
    /// The range, and the allocations that are mapped there.
    pub identity: Identity,
    /// Whether the whole range was allocated so that a NIC may reach it.
    pub rdma_capable: bool,
    /// The context that allocated the memory. VMM and pool memory belong to no context.
    pub context: Option<Context>,
}

/// A range of addresses together with the allocations that were mapped there.
///
/// The identities of one range differ if any part of it was freed or unmapped in between.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    range: Range<u64>,
    /// In address order, without gaps.
    segments: Vec<Segment>,
}

/// One allocation, or one mapping within a VMM reservation. The driver never reuses the ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Segment {
    end: u64,
    buffer_id: u64,
    block_id: u64,
}

impl Identity {
    /// Whether `other` lies within this range and is the same memory, so that a registration made
    /// for `self` can serve it. What has become of the rest of this range does not matter.
    pub fn contains(&self, other: &Self) -> bool {
        let first = self.segments.partition_point(|segment| segment.end <= other.range.start);
        self.range.start <= other.range.start
            && other.range.end <= self.range.end
            && self.segments[first..].starts_with(&other.segments)
    }

    /// The addresses that were classified.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Pageable,
    Pinned,
    Managed,
    Device(u32),
    /// Reserved for VMM, with nothing mapped.
    Hole,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pageable | Self::Pinned => f.write_str("host memory"),
            Self::Managed => f.write_str("managed memory"),
            Self::Device(ordinal) => write!(f, "memory of GPU {ordinal}"),
            Self::Hole => f.write_str("unmapped addresses"),
        }
    }
}

/// What the driver says of one address.
#[derive(Clone, Copy, Debug)]
struct Piece {
    kind: Kind,
    /// The allocation or mapping that holds the address. Its `end` is past the address, unless the
    /// driver gave no bounds.
    segment: Segment,
    vmm: bool,
    rdma_capable: bool,
    context: usize,
}

/// The range being classified. An empty range is treated as the one byte at its address.
#[derive(Clone, Copy)]
struct Query {
    address: u64,
    len: usize,
    end: u64,
}

impl Query {
    fn past(self, end: u64) -> Error {
        Error::PastAllocation { address: self.address, len: self.len, end }
    }

    fn mixed(self, first: Kind, second: Kind) -> Error {
        let (first, second) = (first.to_string(), second.to_string());
        Error::Mixed { address: self.address, len: self.len, first, second }
    }
}

impl Driver {
    /// Finds out what `len` bytes at `address` are. Needs no current context and touches no byte.
    pub fn classify(&self, address: u64, len: usize) -> Result<Memory> {
        let end = address.checked_add(len.max(1) as u64).ok_or(Error::Overflow { address, len })?;
        let query = Query { address, len, end };
        let first = self.piece(address)?;
        match first.kind {
            Kind::Hole => Err(Error::Unmapped { address }),
            Kind::Pageable | Kind::Pinned => self.host_range(query, first),
            Kind::Managed if first.segment.end < end => Err(query.past(first.segment.end)),
            Kind::Managed => Ok(Memory::Managed),
            Kind::Device(ordinal) => self.device_range(query, first, ordinal).map(Memory::Device),
        }
    }

    /// Classifies a range that starts in host memory. Pinned memory is checked piece by piece. The
    /// driver knows no bounds for pageable memory, so once that is met, only the range's last byte
    /// is checked.
    fn host_range(&self, query: Query, first: Piece) -> Result<Memory> {
        let (mut piece, mut at) = (first, query.address);
        let mut pinned = first.kind == Kind::Pinned;
        while piece.segment.end < query.end && at < query.end - 1 {
            at = if piece.segment.end > at { piece.segment.end } else { query.end - 1 };
            piece = self.piece(at)?;
            match piece.kind {
                Kind::Pinned => {}
                Kind::Pageable => pinned = false,
                Kind::Hole => return Err(Error::Unmapped { address: at }),
                other => return Err(query.mixed(first.kind, other)),
            }
        }
        Ok(Memory::Host { pinned })
    }

    fn device_range(&self, query: Query, first: Piece, ordinal: u32) -> Result<DeviceMemory> {
        let mut segments = vec![first.segment];
        let (mut last, mut rdma_capable) = (first, first.rdma_capable);
        while last.segment.end < query.end {
            let at = last.segment.end;
            let next = self.piece(at)?;
            // Two plain allocations may happen to touch; that does not make them one buffer.
            let continues =
                (last.vmm && next.vmm) || next.segment.buffer_id == last.segment.buffer_id;
            if !continues || next.segment.end <= at {
                return Err(query.past(at));
            }
            if next.kind != first.kind {
                return Err(query.mixed(first.kind, next.kind));
            }
            segments.push(next.segment);
            rdma_capable &= next.rdma_capable;
            last = next;
        }
        let identity = Identity { range: query.address..query.end, segments };
        Ok(DeviceMemory { ordinal, identity, rdma_capable, context: self.context(first.context) })
    }

    fn piece(&self, address: u64) -> Result<Piece> {
        let [memory_type, managed, mapped, ordinal, context, buffer_id, start, size, rdma] =
            self.pointer_attributes(address)?;
        let end = if start <= address { start.saturating_add(size) } else { 0 };
        let mut piece = Piece {
            kind: Kind::Pageable,
            segment: Segment { end, buffer_id, block_id: 0 },
            vmm: false,
            rdma_capable: rdma != 0,
            context: context as usize,
        };
        piece.kind = match memory_type as c_uint {
            _ if managed != 0 => Kind::Managed,
            CU_MEMORYTYPE_HOST => Kind::Pinned,
            0 if end <= address => return Ok(piece),
            _ if mapped == 0 => Kind::Hole,
            _ => Kind::Device(ordinal as u32),
        };
        if let Kind::Pinned | Kind::Device(_) = piece.kind {
            self.narrow_to_mapping(address, &mut piece)?;
        }
        Ok(piece)
    }

    /// Narrows `piece` to the one mapping that holds `address`, and corrects its kind. For VMM
    /// memory the pointer attributes describe the whole reservation, and may report host memory as
    /// the device's.
    fn narrow_to_mapping(&self, address: u64, piece: &mut Piece) -> Result<()> {
        let location = self.vmm_location(address)?;
        piece.vmm = location.is_some();
        if !piece.vmm && piece.context != 0 {
            return Ok(());
        }
        let attribute = |attribute| self.pointer_attribute(attribute, address);
        // An old driver does not report a mapping's bounds. Then the piece ends at the next address
        // where a mapping could begin, and the driver is asked again there.
        let mapping_end = attribute(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR)
            .zip(attribute(CU_POINTER_ATTRIBUTE_MAPPING_SIZE))
            .map(|(base, size)| base.saturating_add(size))
            .filter(|&end| end > address)
            .unwrap_or((address | (VMM_GRANULE - 1)).saturating_add(1));
        // Pool memory has no context either, but one of its mappings holds many allocations, so its
        // piece also ends with the allocation.
        piece.segment.end =
            if piece.vmm { mapping_end } else { mapping_end.min(piece.segment.end) };
        piece.segment.block_id = attribute(CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID).unwrap_or(0);
        let host = CU_MEM_LOCATION_TYPE_HOST..=CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT;
        if location.is_some_and(|location| host.contains(&location.type_)) {
            piece.kind = Kind::Pinned;
        }
        Ok(())
    }

    /// Where the VMM memory at `address` lives, or `None` if it is not VMM memory.
    fn vmm_location(&self, address: u64) -> Result<Option<CUmemLocation>> {
        let (mut handle, address) = (0, address as *mut c_void);
        // SAFETY: the call writes one handle, and only looks the address up.
        if unsafe { call!(self, cuMemRetainAllocationHandle(&mut handle, address)) }.is_err() {
            return Ok(None);
        }
        let mut properties = CUmemAllocationProp::default();
        // SAFETY: the call fills in `properties`, and the handle was retained above.
        let described =
            unsafe { call!(self, cuMemGetAllocationPropertiesFromHandle(&mut properties, handle)) };
        // SAFETY: this gives back the reference taken above.
        unsafe { call!(self, cuMemRelease(handle)) }?;
        described.map(|()| Some(properties.location))
    }

    /// Reads nine attributes of `address` in one call. They are 1, 4 or 8 bytes wide, and a zeroed
    /// little-endian `u64` can receive any of those.
    fn pointer_attributes(&self, address: u64) -> Result<[u64; 9]> {
        const { assert!(cfg!(target_endian = "little")) };
        let mut names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_MAPPED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
        ];
        let mut values = [0u64; 9];
        let mut slots = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (count, attributes, data) =
            (names.len() as c_uint, names.as_mut_ptr(), slots.as_mut_ptr());
        // SAFETY: both arrays have `count` entries, and each slot has room for its attribute.
        unsafe { call!(self, cuPointerGetAttributes(count, attributes, data, address)) }?;
        if self.trace {
            let answers: Vec<_> = (names.iter().zip(values))
                .map(|(name, value)| format!("{name}={value:#x}"))
                .collect();
            log::info!("attributes of {address:#x}: {}", answers.join(", "));
        }
        Ok(values)
    }

    /// Reads an attribute that older drivers lack, and that cannot be asked for in a batch.
    fn pointer_attribute(&self, attribute: c_uint, address: u64) -> Option<u64> {
        let mut value = 0u64;
        let data = ptr::from_mut(&mut value).cast();
        // SAFETY: `value` has room for any attribute that this module asks for.
        unsafe { call!(self, cuPointerGetAttribute(data, attribute, address)) }.ok()?;
        if self.trace {
            log::info!("attributes of {address:#x}: {attribute}={value:#x}");
        }
        Some(value)
    }
}

/// VMM mappings begin and end at multiples of this on every GPU that supports GPUDirect RDMA.
const VMM_GRANULE: u64 = 2 << 20;
