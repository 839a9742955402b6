//! What a GPU can do. None of this needs a context.

use std::ffi::{c_int, c_uint};

use cuda_sys::{
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES, CUDA_ERROR_INVALID_VALUE,
    CUdevice,
};

use crate::driver::call;
use crate::{Driver, Error, NoDmaBuf, Result};

/// What one GPU offers a NIC.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The number of the GPU among those that the process sees.
    pub ordinal: u32,
    /// The GPU's PCI address as sysfs spells it, such as `0000:5a:00.0`.
    pub pci_bus_id: String,
    /// Whether the GPU supports GPUDirect RDMA. NCCL passes no GPU buffers otherwise.
    pub gpudirect_rdma: bool,
    /// Whether the driver, the GPU and the kernel all support DMA-BUF, or which does not.
    pub dmabuf: Result<(), NoDmaBuf>,
}

impl Driver {
    /// How many GPUs the process sees.
    pub fn device_count(&self) -> Result<u32> {
        let mut count: c_int = 0;
        // SAFETY: the call writes one int.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }?;
        Ok(count.unsigned_abs())
    }

    /// What GPU `ordinal` can do.
    pub fn capabilities(&self, ordinal: u32) -> Result<Capabilities> {
        let device = self.device(ordinal)?;
        Ok(Capabilities {
            ordinal,
            pci_bus_id: self.pci_bus_id(device)?,
            gpudirect_rdma: self.supports(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)?,
            dmabuf: self.dmabuf_support(device)?,
        })
    }

    pub(crate) fn device(&self, ordinal: u32) -> Result<CUdevice> {
        let (mut device, ordinal) = (0, ordinal.cast_signed());
        // SAFETY: the call writes one int.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal)) }?;
        Ok(device)
    }

    pub(crate) fn supports(&self, device: CUdevice, attribute: c_uint) -> Result<bool> {
        let mut value = 0;
        // SAFETY: the call writes one int.
        match unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device)) } {
            // The attribute is newer than the driver.
            Err(Error::Call { code: CUDA_ERROR_INVALID_VALUE, .. }) => Ok(false),
            result => result.map(|()| value != 0),
        }
    }

    /// Whether the GPU has a C2C link to its CPU. The driver has no attribute for that, but such a
    /// GPU walks the host's page tables and one that has only PCIe does not. It serves only for messages.
    pub fn has_c2c_link(&self, ordinal: u32) -> bool {
        let attribute = CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
        self.device(ordinal).and_then(|device| self.supports(device, attribute)).unwrap_or(false)
    }

    pub(crate) fn dmabuf_support(&self, device: CUdevice) -> Result<Result<(), NoDmaBuf>> {
        Ok(if self.api.cuMemGetHandleForAddressRange.is_none() {
            Err(NoDmaBuf::OldDriver(self.version()))
        } else if !self.supports(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? {
            Err(NoDmaBuf::Unsupported)
        } else {
            kernel_support(&rustix::system::uname().release().to_string_lossy())
        })
    }

    fn pci_bus_id(&self, device: CUdevice) -> Result<String> {
        let mut text = [0u8; 32];
        let len = text.len() as c_int;
        let out = text.as_mut_ptr().cast();
        // SAFETY: the call writes at most `len` bytes.
        unsafe { call!(self, cuDeviceGetPCIBusId(out, len, device)) }?;
        let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
        Ok(String::from_utf8_lossy(text).to_lowercase())
    }
}

/// Refuses a kernel that is too old for DMA-BUF. A release that cannot be parsed is accepted.
fn kernel_support(release: &str) -> Result<(), NoDmaBuf> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse::<u32>().ok());
    match numbers.next().flatten().zip(numbers.next().flatten()) {
        Some(version) if version < (5, 12) => Err(NoDmaBuf::OldKernel(release.into())),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_before_5_12_have_no_dmabuf() {
        for old in ["5.10.234-225.910.amzn2.x86_64", "5.4.0-1103-aws", "4.18.0", "5.11"] {
            assert_eq!(kernel_support(old), Err(NoDmaBuf::OldKernel(old.into())));
        }
        for good in ["5.12.0", "5.15.0-1084-aws", "6.1.0", "6.8-rc1", "10.0", "custom", ""] {
            assert_eq!(kernel_support(good), Ok(()), "{good}");
        }
    }
}
