//! Reaching a real GPU's memory from another process, whose copies do not wait for its owner.
//!
//! A DMA-BUF is of no use for that, since only a kernel driver can map it. So plain allocations are
//! shared by CUDA IPC, and VMM memory by a descriptor for each mapping.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::driver::*;
use super::{Channel, DeviceMemory, find_anchor};

const POSIX_DESCRIPTOR: c_uint = 1;
const LAZY_PEER_ACCESS: c_uint = 1;

/// Where the first mapping of a range starts, and the size and a descriptor of each.
type Mappings = (u64, Vec<usize>, Vec<OwnedFd>);

/// `CUipcMemHandle`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[repr(C)]
pub(super) struct IpcHandle([u64; 8]);

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location_type: c_uint,
    device: c_int,
    flags: c_uint,
}

entry_points! {
    /// The entry points that only the real driver has.
    Sharing, sharing {
        cuInit(c_uint);
        cuMemGetAddressRange_v2(&mut u64, &mut usize, u64);
        cuIpcGetMemHandle(&mut IpcHandle, u64);
        cuIpcOpenMemHandle_v2(&mut u64, IpcHandle, c_uint);
        cuIpcCloseMemHandle(u64);
        cuMemRetainAllocationHandle(&mut u64, u64);
        cuMemExportToShareableHandle(&mut c_int, u64, c_uint, u64);
        cuMemImportFromShareableHandle(&mut u64, usize, c_uint);
        cuMemRelease(u64);
        cuMemAddressReserve(&mut u64, usize, usize, u64, u64);
        cuMemAddressFree(u64, usize);
        cuMemMap(u64, usize, usize, u64, u64);
        cuMemUnmap(u64, usize);
        cuMemSetAccess(u64, usize, &Access, usize);
    }
}

/// How another process can open a range of GPU memory.
#[derive(Serialize, Deserialize)]
pub struct Shared {
    /// The range's address in the process that owns it.
    address: u64,
    device: c_int,
    /// The offset of the range from the start of what is shared. It may be slightly negative.
    offset: i64,
    parts: Parts,
}

#[derive(Serialize, Deserialize)]
enum Parts {
    Allocation(IpcHandle),
    /// The size of each mapping, in order. The mappings' descriptors are sent with the same
    /// message.
    Mappings(Vec<usize>),
}

fn drivers() -> Outcome<(&'static Driver, &'static Sharing)> {
    driver().zip(sharing()).ok_or(("loading libcuda.so.1", -1))
}

fn explain((name, code): (&str, c_int)) -> String {
    format!("{name} gave error {code}")
}

impl Shared {
    /// Shares a range of this process's memory. `None` if the driver does not know it.
    pub fn export(start: u64, len: u64) -> Option<Result<(Self, Vec<OwnedFd>), String>> {
        let ((driver, sharing), anchor) = (drivers().ok()?, find_anchor(start, len)?);
        let export = || {
            let device = driver.attribute(DEVICE_ORDINAL, anchor)? as c_int;
            // VMM memory starts and ends at page bounds, so the driver knows its first byte.
            let (base, parts, files) = match sharing.export_mappings(start, start + len)? {
                Some((base, sizes, files)) => (base, Parts::Mappings(sizes), files),
                None => {
                    let (base, mut handle) = (sharing.range_of(anchor)?.0, IpcHandle::default());
                    // SAFETY: the call writes one handle.
                    unsafe { call!(sharing, cuIpcGetMemHandle(&mut handle, base)) }?;
                    (base, Parts::Allocation(handle), Vec::new())
                }
            };
            Ok((
                Self { address: start, device, offset: start.wrapping_sub(base) as i64, parts },
                files,
            ))
        };
        let exported = driver.context_of(anchor).and_then(|context| driver.within(context, export));
        Some(exported.map_err(explain))
    }

    /// Opens the memory in this process. With `whole_blocks`, writes keep the order of each block.
    pub fn import(&self, files: &[OwnedFd], whole_blocks: bool) -> Result<Imported, String> {
        let import = || {
            let (driver, sharing) = drivers()?;
            // SAFETY: the call takes no pointer.
            unsafe { call!(sharing, cuInit(0)) }?;
            let context = driver.primary_context(self.device)?;
            driver.within(context, || {
                let channel = Channel::of(driver, context)?;
                let mut opened = Opened { context, base: 0, reserved: 0, mapped: 0 };
                opened.open(sharing, self, files)?;
                let start = opened.base.wrapping_add_signed(self.offset);
                let memory =
                    DeviceMemory { channel, start, anchor: start, buffer_id: None, whole_blocks };
                Ok(Imported { memory, address: self.address, _opened: opened })
            })
        };
        import().map_err(explain)
    }
}

impl Sharing {
    /// The start and size of the allocation, or the VMM mapping, at `address`.
    fn range_of(&self, address: u64) -> Outcome<(u64, usize)> {
        let (mut base, mut size) = (0, 0);
        // SAFETY: the call writes two numbers.
        unsafe { call!(self, cuMemGetAddressRange_v2(&mut base, &mut size, address)) }?;
        Ok((base, size))
    }

    /// Exports each VMM mapping of the range. Returns `None` if the range is not VMM memory.
    fn export_mappings(&self, start: u64, end: u64) -> Outcome<Option<Mappings>> {
        let (mut first, mut sizes, mut files, mut next) = (None, Vec::new(), Vec::new(), start);
        while next < end {
            let (mut handle, mut fd) = (0, -1);
            // SAFETY: each call writes one number, and the descriptor is new.
            unsafe {
                match call!(self, cuMemRetainAllocationHandle(&mut handle, next)) {
                    Err(_) if first.is_none() => return Ok(None),
                    retained => retained?,
                }
                let exported =
                    call!(self, cuMemExportToShareableHandle(&mut fd, handle, POSIX_DESCRIPTOR, 0));
                call!(self, cuMemRelease(handle)).and(exported)?;
                files.push(OwnedFd::from_raw_fd(fd));
            }
            let (base, size) = self.range_of(next)?;
            first.get_or_insert(base);
            sizes.push(size);
            next = base + size as u64;
        }
        Ok(first.map(|base| (base, sizes, files)))
    }
}

/// Another process's GPU memory. No copy may be under way when it is dropped.
pub struct Imported {
    /// The range that was shared.
    pub memory: DeviceMemory,
    /// The range's address in the process that owns it.
    pub address: u64,
    _opened: Opened,
}

/// What has to be undone on drop, even if opening failed halfway.
struct Opened {
    context: usize,
    base: u64,
    /// The bytes of a VMM reservation, and how many of them are mapped. Zeros for CUDA IPC.
    reserved: usize,
    mapped: usize,
}

impl Opened {
    fn open(&mut self, sharing: &Sharing, shared: &Shared, files: &[OwnedFd]) -> Outcome {
        let sizes = match &shared.parts {
            // SAFETY: the call writes one address.
            &Parts::Allocation(handle) => unsafe {
                return call!(
                    sharing,
                    cuIpcOpenMemHandle_v2(&mut self.base, handle, LAZY_PEER_ACCESS)
                );
            },
            Parts::Mappings(sizes) => sizes,
        };
        let total = sizes.iter().sum();
        let read_and_write = Access { location_type: 1, device: shared.device, flags: 3 };
        // SAFETY: each call writes at most one number, and maps only into the new reservation.
        unsafe {
            call!(sharing, cuMemAddressReserve(&mut self.base, total, 0, 0, 0))?;
            self.reserved = total;
            for (&size, file) in sizes.iter().zip(files) {
                let (mut handle, fd) = (0, file.as_raw_fd() as usize);
                call!(sharing, cuMemImportFromShareableHandle(&mut handle, fd, POSIX_DESCRIPTOR))?;
                let mapped =
                    call!(sharing, cuMemMap(self.base + self.mapped as u64, size, 0, handle, 0));
                call!(sharing, cuMemRelease(handle)).and(mapped)?;
                self.mapped += size;
            }
            call!(sharing, cuMemSetAccess(self.base, total, &read_and_write, 1))
        }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let Some((driver, sharing)) = drivers().ok().filter(|_| self.base != 0) else { return };
        // SAFETY: this value mapped the range, and its owner has waited for every copy.
        let close = || unsafe {
            if self.reserved == 0 {
                return call!(sharing, cuIpcCloseMemHandle(self.base));
            }
            if self.mapped > 0 {
                call!(sharing, cuMemUnmap(self.base, self.mapped))?;
            }
            call!(sharing, cuMemAddressFree(self.base, self.reserved))
        };
        if let Err(failure) = driver.within(self.context, close) {
            crate::error::say(explain(failure));
        }
    }
}
