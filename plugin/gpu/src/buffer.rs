//! GPU memory that the plugin allocates for itself.

use cuda_sys::*;

use crate::driver::call;
use crate::mover::Stream;
use crate::{Context, Direction, Driver, Result, Transfer};

/// A small allocation that a NIC can reach, such as the one that probes GPUDirect.
///
/// `cuMemFree` waits for the device, where a kernel may in turn be waiting for the plugin. So the
/// buffer is made by the VMM calls, which release memory without waiting for kernels. On a GPU
/// whose VMM memory cannot serve RDMA it comes from `cuMemAlloc` and is never freed.
#[derive(Debug)]
pub struct DeviceBuffer {
    context: Context,
    address: u64,
    size: usize,
    stage: Stage,
}

/// What dropping a buffer has to undo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Permanent,
    Reserved,
    Mapped,
}

impl DeviceBuffer {
    /// Allocates at least `len` bytes on the GPU of `context`. Safe during a graph capture.
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        let driver = &context.driver;
        let device = driver.device(context.ordinal()?)?;
        let vmm = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        context.within(|| match driver.supports(device, vmm)? {
            true => Self::mapped(context, device, len),
            false => Self::permanent(context, len),
        })
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes, which is what was asked for or more.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Copies `bytes` to `offset`, and waits for that copy but for no other work on the GPU. Panics
    /// if the bytes do not fit.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.copy(Direction::Up, offset, bytes.as_ptr() as u64, bytes.len())
    }

    /// Fills `bytes` from `offset`. It waits and panics as [`Self::write`] does.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.copy(Direction::Down, offset, bytes.as_mut_ptr() as u64, bytes.len())
    }

    fn copy(&self, direction: Direction, offset: usize, host: u64, len: usize) -> Result<()> {
        assert!(offset + len <= self.size, "the bytes run past their buffer");
        self.context.within(|| {
            let mut stream = Stream::new(&self.context, 1)?;
            stream.copy(Transfer { direction, host, device: self.address + offset as u64, len })?;
            stream.wait()
        })
    }

    fn permanent(context: &Context, len: usize) -> Result<Self> {
        let (mut address, size) = (0, round_up(len, rustix::param::page_size()));
        // SAFETY: the call writes one address.
        unsafe { call!(context.driver, cuMemAlloc(&mut address, size)) }?;
        Ok(Self { context: context.clone(), address, size, stage: Stage::Permanent })
    }

    fn mapped(context: &Context, device: CUdevice, len: usize) -> Result<Self> {
        let driver = &context.driver;
        let location = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: device };
        let properties = CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            location,
            gpuDirectRDMACapable: 1,
            ..Default::default()
        };
        let (mut granule, option) = (0, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        // SAFETY: the call reads `properties` and writes one size.
        unsafe { call!(driver, cuMemGetAllocationGranularity(&mut granule, &properties, option)) }?;

        let (mut address, size, hint, flags) = (0, round_up(len, granule), 0, 0);
        // SAFETY: the call writes one address.
        unsafe { call!(driver, cuMemAddressReserve(&mut address, size, granule, hint, flags)) }?;
        let mut buffer = Self { context: context.clone(), address, size, stage: Stage::Reserved };

        let (mut handle, offset) = (0, 0);
        // SAFETY: the call reads `properties` and writes one handle.
        unsafe { call!(driver, cuMemCreate(&mut handle, size, &properties, flags)) }?;
        // SAFETY: this function has just reserved the addresses and created the handle.
        let mapped = unsafe { call!(driver, cuMemMap(address, size, offset, handle, flags)) };
        // SAFETY: the handle is not used again. A mapping keeps the memory alive by itself.
        let released = unsafe { call!(driver, cuMemRelease(handle)) };
        mapped?;
        buffer.stage = Stage::Mapped;
        released?;

        let (access, count) =
            (CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE }, 1);
        // SAFETY: the call reads one descriptor, and this function has just made the mapping.
        unsafe { call!(driver, cuMemSetAccess(address, size, &access, count)) }?;
        Ok(buffer)
    }

    fn release(&self, driver: &Driver) -> Result<()> {
        let (address, size) = (self.address, self.size);
        let mut unmapped = Ok(());
        if self.stage == Stage::Mapped {
            // SAFETY: this buffer owns the mapping, and is being dropped.
            unmapped = unsafe { call!(driver, cuMemUnmap(address, size)) };
        }
        // SAFETY: this buffer owns the reservation, and is being dropped.
        unmapped.and(unsafe { call!(driver, cuMemAddressFree(address, size)) })
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.stage == Stage::Permanent {
            return;
        }
        // VMM memory outlives contexts, so it is released even if the buffer's context is gone.
        let _guard = self.context.enter();
        let driver = &self.context.driver;
        let mut released = None;
        let _ = driver.outside_capture(|| {
            released = Some(self.release(driver));
            Ok(())
        });
        if let Err(error) = released.unwrap_or_else(|| self.release(driver)) {
            log::warn!("cannot free {} bytes of GPU memory: {error}", self.size);
        }
    }
}

/// Rounds `len` up to a multiple of `unit`. A length that would overflow is returned unchanged, for
/// the driver to refuse.
fn round_up(len: usize, unit: usize) -> usize {
    len.max(1).checked_next_multiple_of(unit).unwrap_or(len)
}
