//! Stands before a real CUDA driver, and makes up for what the emulated device lacks of a real one.
//!
//! The emulated device is a process of its own, and can open VMM memory only if that was created
//! with a shareable handle. NCCL creates GIN's signals without one, and Weft the buffer of its probe.
//! So `scripts/on-device` offers this library as `libcuda.so.1`, and the driver as `libcuda-real.so`.
//! It changes one field of `cuMemCreate`'s argument.
//!
//! For GPU-driven GIN it does two things more. The device's rings are ordinary pages, which the driver
//! refuses to map as I/O memory, so it drops that flag. And a counter comes to the device as a DMA-BUF
//! with no address, so it notes the address of each export.

#![allow(non_snake_case)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::{LazyLock, Mutex};

use cuda_sys::*;
use libloading::Library;

const POSIX_DESCRIPTOR: c_uint = 1;

type Create = unsafe extern "C" fn(*mut u64, usize, Option<&CUmemAllocationProp>, u64) -> CUresult;
type Register = unsafe extern "C" fn(*mut c_void, usize, c_uint) -> CUresult;
type Export = unsafe extern "C" fn(&mut c_int, u64, usize, c_uint, u64) -> CUresult;
type Find = unsafe extern "C" fn(*const c_char, *mut usize, c_int, u64) -> CUresult;
type FindV2 = unsafe extern "C" fn(*const c_char, *mut usize, c_int, u64, *mut c_uint) -> CUresult;

/// By descriptor, the address of the last export that had that number.
static EXPORTS: Mutex<BTreeMap<c_int, u64>> = Mutex::new(BTreeMap::new());

/// # Safety
/// `F` is the type of the driver's function `name`.
unsafe fn real<F: Copy>(name: &CStr) -> F {
    // SAFETY: it is the CUDA driver, which the loader has opened already.
    static DRIVER: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libcuda-real.so") }.unwrap());
    // SAFETY: by the caller's promise.
    *unsafe { DRIVER.get(name.to_bytes_with_nul()) }.unwrap()
}

/// # Safety
/// As for the driver's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemCreate(
    handle: *mut u64,
    size: usize,
    properties: Option<&CUmemAllocationProp>,
    flags: u64,
) -> CUresult {
    let mut properties = properties.copied();
    let is_private = |it: &&mut CUmemAllocationProp| {
        it.requestedHandleTypes == 0 && it.location.type_ == CU_MEM_LOCATION_TYPE_DEVICE
    };
    if let Some(private) = properties.as_mut().filter(is_private) {
        private.requestedHandleTypes = POSIX_DESCRIPTOR;
    }
    // SAFETY: that is its type, and the caller vouches for the arguments.
    unsafe { real::<Create>(c"cuMemCreate")(handle, size, properties.as_ref(), flags) }
}

/// # Safety
/// As for the driver's function.
unsafe extern "C" fn register_host(start: *mut c_void, len: usize, flags: c_uint) -> CUresult {
    // SAFETY: that is its type, and the caller vouches for the arguments.
    unsafe {
        // rdma-core maps rings for writing alone, and ordinary pages are pinned for reading too.
        if flags & CU_MEMHOSTREGISTER_IOMEMORY != 0 {
            libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE);
        }
        real::<Register>(c"cuMemHostRegister_v2")(start, len, flags & !CU_MEMHOSTREGISTER_IOMEMORY)
    }
}

/// # Safety
/// As for the driver's function, which is asked for a DMA-BUF.
unsafe extern "C" fn export(
    fd: &mut c_int,
    start: u64,
    len: usize,
    kind: c_uint,
    flags: u64,
) -> CUresult {
    // SAFETY: that is its type, and the caller vouches for the arguments.
    let result =
        unsafe { real::<Export>(c"cuMemGetHandleForAddressRange")(fd, start, len, kind, flags) };
    if result == CUDA_SUCCESS {
        EXPORTS.lock().unwrap().insert(*fd, start);
    }
    result
}

/// Tells the address of byte 0 of a DMA-BUF.
#[unsafe(no_mangle)]
extern "C" fn shareableCudaExportedFrom(fd: c_int, start: &mut u64) -> CUresult {
    let found = EXPORTS.lock().unwrap().get(&fd).map(|&address| *start = address);
    found.map_or(CUDA_ERROR_INVALID_VALUE, |()| CUDA_SUCCESS)
}

/// # Safety
/// As for the driver's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    found: *mut usize,
    version: c_int,
    flags: u64,
) -> CUresult {
    // SAFETY: that is its type, and the caller vouches for the arguments.
    unsafe {
        let result = real::<Find>(c"cuGetProcAddress")(name, found, version, flags);
        substitute(result, name, found, version)
    }
}

/// # Safety
/// As for the driver's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    found: *mut usize,
    version: c_int,
    flags: u64,
    status: *mut c_uint,
) -> CUresult {
    // SAFETY: that is its type, and the caller vouches for the arguments.
    unsafe {
        let result = real::<FindV2>(c"cuGetProcAddress_v2")(name, found, version, flags, status);
        substitute(result, name, found, version)
    }
}

/// Puts our function in the place of one that the driver has found. The CUDA runtime looks up the
/// function for look-ups too.
///
/// # Safety
/// The driver has just given `result` for these arguments.
unsafe fn substitute(
    result: CUresult,
    name: *const c_char,
    found: *mut usize,
    version: c_int,
) -> CUresult {
    if result != CUDA_SUCCESS {
        return result;
    }
    // SAFETY: the driver has read the one and written the other.
    let (name, found) = unsafe { (CStr::from_ptr(name), &mut *found) };
    *found = match name.to_bytes() {
        _ if *found == 0 => 0,
        b"cuMemCreate" => cuMemCreate as Create as usize,
        b"cuMemHostRegister" if version >= 6050 => register_host as Register as usize,
        b"cuMemGetHandleForAddressRange" => export as Export as usize,
        b"cuGetProcAddress" if version < 12000 => cuGetProcAddress as Find as usize,
        b"cuGetProcAddress" => cuGetProcAddress_v2 as FindV2 as usize,
        _ => *found,
    };
    result
}
