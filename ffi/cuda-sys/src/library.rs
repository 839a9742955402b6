//! Opens the driver and looks up its entry points.

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::{mem, ptr};

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};

use crate::{CU_GET_PROC_ADDRESS_LEGACY_STREAM, CUDA_SUCCESS, CUresult};

/// A loaded CUDA driver. It is never unloaded, since it keeps threads and exit handlers.
#[derive(Clone, Copy)]
pub struct Library {
    /// `cuGetProcAddress` with the signature of CUDA 11.3, which later drivers still export under
    /// this name.
    cuGetProcAddress: unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64) -> CUresult,
}

impl Library {
    /// The name under which the driver is installed.
    pub const SONAME: &str = "libcuda.so.1";

    /// Opens the driver at `path`, or by the loader's search if `path` has no slash.
    ///
    /// # Safety
    /// Opening a library runs its constructors. If it exports `cuGetProcAddress`, it must be a
    /// CUDA driver.
    pub unsafe fn open(path: &OsStr) -> Result<Self, libloading::Error> {
        // SAFETY: the caller promises that the library is a CUDA driver.
        unsafe { Self::open_with(path, RTLD_NOW | RTLD_LOCAL) }
    }

    /// The system's driver, if the process has loaded it already.
    pub fn loaded() -> Option<Self> {
        // SAFETY: `RTLD_NOLOAD` runs no constructor, and `libcuda.so.1` is the CUDA driver.
        unsafe { Self::open_with(Self::SONAME.as_ref(), RTLD_NOW | libc::RTLD_NOLOAD) }.ok()
    }

    /// # Safety
    /// As for [`Self::open`].
    unsafe fn open_with(path: &OsStr, flags: c_int) -> Result<Self, libloading::Error> {
        // SAFETY: the caller promises that the library is a CUDA driver, and the field has the type
        // of the driver's `cuGetProcAddress`.
        unsafe {
            let handle = Handle::open(Some(path), flags)?;
            let library = Self { cuGetProcAddress: *handle.get(b"cuGetProcAddress\0")? };
            handle.into_raw();
            Ok(library)
        }
    }

    /// The function `name` as CUDA `version` declares it, if this driver has it.
    ///
    /// # Safety
    /// `F` is a pointer to a function of that signature.
    pub unsafe fn entry_point<F: Copy>(&self, name: &str, version: c_int) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let name = CString::new(name).ok()?;
        let mut found = ptr::null_mut();
        let flags = CU_GET_PROC_ADDRESS_LEGACY_STREAM;
        // SAFETY: both pointers are valid for the call, which needs no `cuInit`.
        let result = unsafe { (self.cuGetProcAddress)(name.as_ptr(), &mut found, version, flags) };
        // SAFETY: the pointer is not null, and the caller vouches for its type.
        (result == CUDA_SUCCESS && !found.is_null()).then(|| unsafe { mem::transmute_copy(&found) })
    }
}
