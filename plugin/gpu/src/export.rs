//! Makes GPU memory ready for a NIC: as a DMA-BUF where that works, else by its address.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use cuda_sys::{CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::driver::call;
use crate::{DeviceMemory, Driver, Error, Memory, NoDmaBuf, Result, Version};

/// The first driver that knows the flag for a mapping through PCIe.
const PCIE_MAPPING_SINCE: Version = Version { major: 12, minor: 8 };

/// GPU memory, and how to register it.
#[derive(Debug)]
pub struct Prepared {
    /// The GPU and the allocations that the range consists of.
    pub memory: DeviceMemory,
    /// How a NIC gets access to the memory.
    pub access: Access,
}

/// The two ways to register GPU memory.
#[derive(Debug)]
pub enum Access {
    /// Through this DMA-BUF.
    DmaBuf(DmaBuf),
    /// By address, which needs a peer-memory driver. The value says why there is no DMA-BUF.
    Address(NoDmaBuf),
}

/// An exported range. The fields are those of libfabric's `fi_mr_dmabuf`.
#[derive(Debug)]
pub struct DmaBuf {
    /// The DMA-BUF, which covers the range rounded outwards to host pages. The descriptor may be
    /// closed once the range is registered.
    pub fd: OwnedFd,
    /// The address that byte 0 of `fd` stands for, a multiple of the page size.
    pub base: u64,
    /// Where the range starts within `fd`.
    pub offset: u64,
    /// The length of the range, not rounded.
    pub len: usize,
}

impl Driver {
    /// Gets `len` bytes of GPU memory at `address` ready for registration. Needs no current context.
    ///
    /// Host memory, managed memory and GPU memory that no NIC can reach are errors.
    pub fn prepare(&self, address: u64, len: usize, allow_dmabuf: bool) -> Result<Prepared> {
        let memory = match self.classify(address, len)? {
            Memory::Device(memory) => memory,
            Memory::Managed => return Err(Error::Managed { address }),
            Memory::Host { .. } => return Err(Error::NotGpuMemory { address }),
        };
        let support = match allow_dmabuf {
            true => self.dmabuf_support(self.device(memory.ordinal)?)?,
            false => Err(NoDmaBuf::Disabled),
        };
        let refused = |error| NoDmaBuf::Refused(Box::new(error));
        let access = match support.and_then(|()| self.export(&memory, len).map_err(refused)) {
            Ok(dmabuf) => Access::DmaBuf(dmabuf),
            Err(reason) if memory.rdma_capable => Access::Address(reason),
            Err(reason) => return Err(Error::NotRdmaCapable { address, reason }),
        };
        Ok(Prepared { memory, access })
    }

    fn export(&self, memory: &DeviceMemory, len: usize) -> Result<DmaBuf> {
        let _guard = match &memory.context {
            Some(context) => Some(context.enter()?),
            None => self.enter_existing(memory.ordinal)?,
        };
        let range = memory.identity.range();
        let pages = round_outwards(&range, rustix::param::page_size() as u64);
        let fd = self.export_through_pcie(&pages).or_else(|why| {
            self.export_pages(&pages, 0).inspect(|_| self.log_default_mapping(memory.ordinal, &why))
        })?;
        Ok(DmaBuf { fd, base: pages.start, offset: range.start - pages.start, len })
    }

    fn export_through_pcie(&self, pages: &Range<u64>) -> Result<OwnedFd, String> {
        let version = self.version();
        if version < PCIE_MAPPING_SINCE {
            return Err(format!(
                "that needs CUDA {PCIE_MAPPING_SINCE}, and the driver has {version}"
            ));
        }
        self.export_pages(pages, CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE)
            .map_err(|error| error.to_string())
    }

    /// Logs, once, that a DMA-BUF got no mapping through PCIe. A GPU that has only PCIe refuses the
    /// flag and loses nothing, so nothing is logged for such a GPU.
    fn log_default_mapping(&self, ordinal: u32, why: &str) {
        if !self.no_pcie_mapping.is_completed() && self.has_c2c_link(ordinal) {
            self.no_pcie_mapping.call_once(|| {
                log::info!(
                    "GPU {ordinal} has a C2C link, and its DMA-BUFs get the default mapping in \
                     place of one through PCIe: {why}"
                )
            });
        }
    }

    fn export_pages(&self, pages: &Range<u64>, flags: u64) -> Result<OwnedFd> {
        let (address, size) = (pages.start, (pages.end - pages.start) as usize);
        let mut fd: c_int = -1;
        let (out, kind) = (ptr::from_mut(&mut fd).cast(), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: for this kind of handle the call writes one int.
        unsafe { call!(self, cuMemGetHandleForAddressRange(out, address, size, kind, flags)) }?;
        // SAFETY: on success `fd` is a new descriptor, which nothing else owns.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        // A child process that inherited the descriptor would keep the GPU memory pinned. The call
        // fails only for an invalid descriptor.
        let _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
        Ok(fd)
    }
}

fn round_outwards(range: &Range<u64>, page: u64) -> Range<u64> {
    range.start / page * page..range.end.div_ceil(page).saturating_mul(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_round_outwards_to_pages_of_any_size() {
        assert_eq!(round_outwards(&(0x1_1000..0x1_3000), 0x1000), 0x1_1000..0x1_3000);
        assert_eq!(round_outwards(&(0x1_1fff..0x1_2001), 0x1000), 0x1_1000..0x1_3000);
        assert_eq!(round_outwards(&(0x1_1000..0x2_0001), 0x1_0000), 0x1_0000..0x3_0000);
    }
}
