//! The few functions that libfabric exports. Every other call goes through a table of function
//! pointers in one of its objects.

use std::ffi::{OsStr, c_char, c_int, c_void};

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};

use crate::{fi_fabric_attr, fi_info, fid_fabric};

/// A loaded libfabric. It is never unloaded, since its providers keep threads and exit handlers.
#[allow(missing_docs)]
#[derive(Clone, Copy)]
pub struct Library {
    pub fi_version: unsafe extern "C" fn() -> u32,
    pub fi_getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fi_fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Opens the library at `path`, or by the loader's search if `path` has no slash.
    ///
    /// # Safety
    /// Opening a library runs its constructors. If it exports libfabric's names, it must be libfabric.
    pub unsafe fn open(path: &OsStr) -> Result<Self, libloading::Error> {
        // SAFETY: the caller vouches for the library, and the field types are those of `fabric.h`.
        // `dlsym` yields each symbol's newest version, whose structs begin with the fields we know.
        unsafe {
            let handle = Handle::open(Some(path), RTLD_NOW | RTLD_LOCAL)?;
            let library = Self {
                fi_version: *handle.get(b"fi_version\0")?,
                fi_getinfo: *handle.get(b"fi_getinfo\0")?,
                fi_dupinfo: *handle.get(b"fi_dupinfo\0")?,
                fi_freeinfo: *handle.get(b"fi_freeinfo\0")?,
                fi_fabric: *handle.get(b"fi_fabric\0")?,
                fi_strerror: *handle.get(b"fi_strerror\0")?,
            };
            handle.into_raw();
            Ok(library)
        }
    }
}
