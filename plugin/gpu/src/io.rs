//! Another device's memory, mapped so that kernels can store to it.

use std::ffi::c_void;

use cuda_sys::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_IOMEMORY};

use crate::driver::call;
use crate::{Context, Result};

/// A NIC's ring or doorbell, mapped for a GPU. Dropping the mapping may wait for the GPU's kernels.
#[derive(Debug)]
pub struct IoMapping {
    context: Context,
    /// The CPU's address of the first page.
    pages: u64,
    address: u64,
}

impl IoMapping {
    /// Maps the pages that hold `len` bytes at the CPU's address `start`.
    ///
    /// # Safety
    /// The pages must be a device's memory, and must stay mapped until the result is dropped.
    pub unsafe fn new(context: &Context, start: u64, len: usize) -> Result<Self> {
        let (driver, page) = (&context.driver, rustix::param::page_size());
        let skew = start % page as u64;
        let (pages, size) = (start - skew, (skew as usize + len).next_multiple_of(page));
        let (host, flags) =
            (pages as *mut c_void, CU_MEMHOSTREGISTER_IOMEMORY | CU_MEMHOSTREGISTER_DEVICEMAP);
        context.within(|| {
            // SAFETY: the caller promises that the pages are a device's and stay mapped.
            unsafe { call!(driver, cuMemHostRegister(host, size, flags)) }?;
            let (mut mapping, mut on_gpu) =
                (Self { context: context.clone(), pages, address: 0 }, 0);
            // SAFETY: the call writes one address.
            unsafe { call!(driver, cuMemHostGetDevicePointer(&mut on_gpu, host, 0)) }?;
            mapping.address = on_gpu + skew;
            Ok(mapping)
        })
    }

    /// The GPU's address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for IoMapping {
    fn drop(&mut self) {
        let (driver, host) = (&self.context.driver, self.pages as *mut c_void);
        // SAFETY: `new` registered these pages, and only this drop unregisters them.
        let unmapped = self.context.within(|| unsafe { call!(driver, cuMemHostUnregister(host)) });
        if let Err(error) = unmapped {
            // This is expected if the context has been destroyed, which removes its mappings.
            log::debug!("cannot take a NIC's memory from the GPU: {error}");
        }
    }
}
