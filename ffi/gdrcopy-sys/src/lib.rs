//! The part of GDRCopy 2 that Weft uses, found at run time.
//!
//! Calls that return an `int` give 0 or an `errno` value. None of them is thread-safe, not even
//! on different handles.

#![allow(non_camel_case_types)]

use std::ffi::{OsStr, c_int, c_ulong, c_void};

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};

/// An open connection to GDRCopy's driver.
pub type gdr_t = *mut c_void;

/// A pinned range of GPU memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gdr_mh_t {
    /// Opaque.
    pub h: c_ulong,
}

/// The unit of pinning. Only a range that starts at a multiple of it can be mapped.
pub const GPU_PAGE_SIZE: usize = 1 << 16;

/// Asks for a mapping through PCIe where the GPU also has a coherent link. Fails elsewhere.
pub const GDR_PIN_FLAG_FORCE_PCIE: u32 = 1;

/// The entry points of a loaded library. It is never unloaded.
#[derive(Clone, Copy, Debug)]
pub struct Api {
    /// Opens a connection to GDRCopy's kernel driver. Returns null if there is no such driver.
    pub gdr_open: unsafe extern "C" fn() -> gdr_t,
    /// Closes the connection, and unpins any range that is still pinned.
    pub gdr_close: unsafe extern "C" fn(gdr_t) -> c_int,
    /// Pins a range. Takes an address, a size, and two obsolete tokens that are 0.
    pub gdr_pin_buffer:
        unsafe extern "C" fn(gdr_t, c_ulong, usize, u64, u32, *mut gdr_mh_t) -> c_int,
    /// Pins a range. Takes an address, a size and flags. Exists from GDRCopy 2.5 on.
    pub gdr_pin_buffer_v2:
        Option<unsafe extern "C" fn(gdr_t, c_ulong, usize, u32, *mut gdr_mh_t) -> c_int>,
    /// Unpins a range. Call `gdr_unmap` first.
    pub gdr_unpin_buffer: unsafe extern "C" fn(gdr_t, gdr_mh_t) -> c_int,
    /// Maps a pinned range for the CPU. The mapping is usually write-combined.
    pub gdr_map: unsafe extern "C" fn(gdr_t, gdr_mh_t, *mut *mut c_void, usize) -> c_int,
    /// Undoes `gdr_map`. Takes the address and the size of the mapping.
    pub gdr_unmap: unsafe extern "C" fn(gdr_t, gdr_mh_t, *mut c_void, usize) -> c_int,
}

impl Api {
    /// The name under which the library is installed.
    pub const SONAME: &str = "libgdrapi.so.2";

    /// Opens the library at `path`, or by the loader's search if `path` has no slash.
    ///
    /// # Safety
    /// Opening a library runs its constructors. If it exports these names, it must be GDRCopy 2.
    pub unsafe fn open(path: &OsStr) -> Result<Self, libloading::Error> {
        // SAFETY: the caller vouches for the library, and the fields' types are GDRCopy's.
        unsafe {
            let handle = Handle::open(Some(path), RTLD_NOW | RTLD_LOCAL)?;
            let recent = version(&handle) >= (2, 5);
            let api = Self {
                gdr_open: *handle.get(b"gdr_open\0")?,
                gdr_close: *handle.get(b"gdr_close\0")?,
                gdr_pin_buffer: *handle.get(b"gdr_pin_buffer\0")?,
                gdr_pin_buffer_v2: match recent {
                    true => Some(*handle.get(b"gdr_pin_buffer_v2\0")?),
                    false => None,
                },
                gdr_unpin_buffer: *handle.get(b"gdr_unpin_buffer\0")?,
                gdr_map: *handle.get(b"gdr_map\0")?,
                gdr_unmap: *handle.get(b"gdr_unmap\0")?,
            };
            handle.into_raw();
            Ok(api)
        }
    }
}

/// The library's version, or zeros if the library is too old to report one.
///
/// # Safety
/// As for [`Api::open`].
unsafe fn version(handle: &Handle) -> (c_int, c_int) {
    type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int);
    let (mut major, mut minor) = (0, 0);
    // SAFETY: `GetVersion` is the function's signature, and the call writes two ints.
    unsafe {
        if let Ok(get_version) = handle.get::<GetVersion>(b"gdr_runtime_get_version\0") {
            get_version(&mut major, &mut minor);
        }
    }
    (major, minor)
}
