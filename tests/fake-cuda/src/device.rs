//! Initialisation, and what the driver and its GPUs say of themselves.

use std::ffi::{CString, c_char, c_int, c_uint};

use cuda_sys::*;

use crate::state::*;

impl State {
    pub fn init(&mut self, flags: c_uint) -> Result {
        require(flags == 0, INVALID_VALUE)?;
        require(!self.knobs.pci_bus_ids.is_empty(), NO_DEVICE)?;
        self.initialised = true;
        Ok(())
    }

    pub fn version(&self, out: Out<c_int>) -> Result {
        put(out, self.knobs.version)
    }

    pub fn error_name(&self, code: Code, out: Out<*const c_char>) -> Result {
        put(out, describe(code).ok_or(INVALID_VALUE)?[0].as_ptr())
    }

    pub fn error_string(&self, code: Code, out: Out<*const c_char>) -> Result {
        put(out, describe(code).ok_or(INVALID_VALUE)?[1].as_ptr())
    }

    pub fn device_count(&self, out: Out<c_int>) -> Result {
        put(out, self.knobs.pci_bus_ids.len() as c_int)
    }

    pub fn device(&self, out: Out<CUdevice>, ordinal: c_int) -> Result {
        self.check_device(ordinal)?;
        put(out, ordinal)
    }

    pub fn device_attribute(&self, out: Out<c_int>, attribute: c_uint, device: CUdevice) -> Result {
        self.check_device(device)?;
        let knobs = &self.knobs;
        let pci = |field| {
            let text = knobs.pci_bus_ids[device as usize].split([':', '.']).nth(field);
            text.and_then(|text| c_int::from_str_radix(text, 16).ok()).ok_or(INVALID_VALUE)
        };
        let value = match attribute {
            33 => pci(1)?, // PCI bus
            34 => pci(2)?, // PCI device
            50 => pci(0)?, // PCI domain
            41 | 102 => 1, // unified addressing, VMM
            75 => 9,       // compute capability, major
            76 => 0,       // and minor
            117 => 1,      // the host can flush RDMA writes
            118 => 0,      // which are not ordered without that
            CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES => knobs.c2c.into(),
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED => knobs.gpudirect.into(),
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED => {
                (knobs.gpudirect && knobs.vmm_rdma).into()
            }
            CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED if knobs.version >= 11070 => knobs.dmabuf.into(),
            _ => return Err(INVALID_VALUE),
        };
        put(out, value)
    }

    pub fn pci_bus_id(&self, out: Text, len: c_int, device: CUdevice) -> Result {
        self.check_device(device)?;
        let id = CString::new(&*self.knobs.pci_bus_ids[device as usize]).or(Err(INVALID_VALUE))?;
        let bytes = id.as_bytes_with_nul();
        require(!out.0.is_null() && len >= bytes.len() as c_int, INVALID_VALUE)?;
        // SAFETY: the caller has room for `len` bytes.
        unsafe { out.0.copy_from_nonoverlapping(id.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// No GPU reaches the memory of another.
    pub fn can_access_peer(&self, out: Out<c_int>, device: CUdevice, peer: CUdevice) -> Result {
        self.check_device(device).and(self.check_device(peer))?;
        put(out, 0)
    }

    pub fn flush_rdma_writes(&self, _target: c_uint, _scope: c_uint) -> Result {
        self.current().map(drop)
    }
}

/// A C caller's buffer for a string.
#[repr(transparent)]
pub struct Text(*mut c_char);
