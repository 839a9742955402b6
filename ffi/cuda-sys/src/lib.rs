//! The part of the CUDA driver API that Weft uses, found at run time.
//!
//! Each entry point is looked up by its name and by the CUDA version that fixed its signature, so
//! one binary serves every driver from CUDA 11.3 on. An entry point that the driver lacks is
//! `None`.

#![allow(non_camel_case_types, non_snake_case)]

mod library;
#[allow(missing_docs)]
mod types;

use std::ffi::{c_char, c_int, c_uint, c_void};

pub use library::Library;
pub use types::*;

/// Declares a table of entry points, each as `VERSION => name(arguments);`, and its `resolve`.
#[macro_export]
macro_rules! entry_points {
    (
        $(#[$meta:meta])*
        $vis:vis struct $table:ident { $($version:literal => $name:ident($($arg:ty),*);)* }
    ) => {
        $(#[$meta])*
        #[allow(missing_docs, non_snake_case, clippy::type_complexity)]
        #[derive(Clone, Copy)]
        $vis struct $table {
            $(pub $name: Option<unsafe extern "C" fn($($arg),*) -> $crate::CUresult>,)*
        }

        impl $table {
            /// Asks the driver for each entry point.
            $vis fn resolve(library: &$crate::Library) -> Self {
                Self {$($name: {
                    let (name, version) = (stringify!($name), $version);
                    // SAFETY: the table gives each name the signature that it has at that version.
                    unsafe { library.entry_point(name, version) }
                },)*}
            }
        }
    };
}

entry_points! {
    /// The entry points that the plugin calls.
    pub struct Api {
        2000 => cuInit(c_uint);
        2020 => cuDriverGetVersion(*mut c_int);
        6000 => cuGetErrorName(CUresult, *mut *const c_char);
        6000 => cuGetErrorString(CUresult, *mut *const c_char);

        2000 => cuDeviceGetCount(*mut c_int);
        2000 => cuDeviceGet(*mut CUdevice, c_int);
        2000 => cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
        4010 => cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);

        7000 => cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
        7000 => cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        11000 => cuDevicePrimaryCtxRelease(CUdevice);
        4000 => cuCtxGetCurrent(*mut CUcontext);
        4000 => cuCtxPushCurrent(CUcontext);
        4000 => cuCtxPopCurrent(*mut CUcontext);
        2000 => cuCtxGetDevice(*mut CUdevice);
        10010 => cuThreadExchangeStreamCaptureMode(*mut c_uint);

        4000 => cuPointerGetAttribute(*mut c_void, c_uint, CUdeviceptr);
        7000 => cuPointerGetAttributes(c_uint, *mut c_uint, *mut *mut c_void, CUdeviceptr);
        11070 => cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, c_uint, u64);

        3020 => cuMemAlloc(*mut CUdeviceptr, usize);
        10020 => cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, c_uint);
        10020 => cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
        10020 => cuMemAddressFree(CUdeviceptr, usize);
        10020 => cuMemCreate(*mut CUmemHandle, usize, *const CUmemAllocationProp, u64);
        10020 => cuMemRelease(CUmemHandle);
        10020 => cuMemMap(CUdeviceptr, usize, usize, CUmemHandle, u64);
        10020 => cuMemUnmap(CUdeviceptr, usize);
        10020 => cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
        11000 => cuMemRetainAllocationHandle(*mut CUmemHandle, *mut c_void);
        10020 => cuMemGetAllocationPropertiesFromHandle(*mut CUmemAllocationProp, CUmemHandle);
        6050 => cuMemHostRegister(*mut c_void, usize, c_uint);
        4000 => cuMemHostUnregister(*mut c_void);
        3020 => cuMemHostGetDevicePointer(*mut CUdeviceptr, *mut c_void, c_uint);

        5050 => cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
        5050 => cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
        4000 => cuStreamDestroy(CUstream);
        2000 => cuStreamSynchronize(CUstream);
        3020 => cuMemcpyHtoDAsync(CUdeviceptr, *const c_void, usize, CUstream);
        3020 => cuMemcpyDtoHAsync(*mut c_void, CUdeviceptr, usize, CUstream);
        11070 => cuStreamWriteValue64(CUstream, CUdeviceptr, u64, c_uint);
    }
}

entry_points! {
    /// The entry points that an application needs besides, and that the plugin never calls.
    pub struct ApplicationApi {
        4000 => cuCtxSetCurrent(CUcontext);
        2000 => cuStreamCreate(*mut CUstream, c_uint);
        2000 => cuStreamQuery(CUstream);
    }
}
