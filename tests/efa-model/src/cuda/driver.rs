//! The few entry points of the CUDA driver that the rigs use.
//!
//! The rigs load these themselves, so that they share no code with the plugin under test.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::Mutex;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

pub const CONTEXT: c_uint = 1;
pub const MEMORY_TYPE: c_uint = 2;
pub const BUFFER_ID: c_uint = 7;
pub const IS_MANAGED: c_uint = 8;
pub const DEVICE_ORDINAL: c_uint = 9;
pub const HOST_MEMORY: c_uint = 1;
pub const DEVICE_MEMORY: c_uint = 2;
pub const NON_BLOCKING: c_uint = 1;
pub const RELAXED_CAPTURE: c_uint = 2;
pub const DEINITIALIZED: c_int = 4;

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Default)]
pub struct Rows {
    pub x: usize,
    pub y: usize,
    pub memory_type: c_uint,
    pub host: usize,
    pub device: u64,
    pub array: usize,
    pub pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub from: Rows,
    pub to: Rows,
    pub width: usize,
    pub height: usize,
}

/// Declares a struct of entry points, and a function that loads them all or none.
macro_rules! entry_points {
    ($(#[$doc:meta])* $table:ident, $get:ident { $($name:ident($($arg:ty),*);)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($arg),*) -> std::ffi::c_int,)*
        }

        pub(super) fn $get() -> Option<&'static $table> {
            static TABLE: std::sync::OnceLock<$table> = std::sync::OnceLock::new();
            let load = || {
                let library = $crate::cuda::driver::library()?;
                // SAFETY: these are the driver's signatures, with handles as integers.
                unsafe { Some($table { $($name: *library.get(stringify!($name).as_bytes()).ok()?,)* }) }
            };
            TABLE.get().or_else(|| load().map(|table| TABLE.get_or_init(|| table)))
        }
    };
}
pub(super) use entry_points;

/// The driver, which stays loaded.
pub fn library() -> Option<ManuallyDrop<Library>> {
    // SAFETY: a library of this name is a CUDA driver.
    unsafe {
        Library::open(Some("libcuda.so.1"), RTLD_NOW | RTLD_LOCAL).ok().map(ManuallyDrop::new)
    }
}

entry_points! {
    /// The entry points that both the real driver and the stand-in have.
    Driver, driver {
        cuPointerGetAttribute(*mut c_void, c_uint, u64);
        cuDevicePrimaryCtxRetain(&mut usize, c_int);
        cuCtxPushCurrent_v2(usize);
        cuCtxPopCurrent_v2(&mut usize);
        cuThreadExchangeStreamCaptureMode(&mut c_uint);
        cuStreamCreate(&mut usize, c_uint);
        cuStreamSynchronize(usize);
        cuMemHostAlloc(&mut usize, usize, c_uint);
        cuMemcpyHtoDAsync_v2(u64, usize, usize, usize);
        cuMemcpyDtoHAsync_v2(usize, u64, usize, usize);
        cuMemcpyDtoH_v2(*mut u8, u64, usize);
    }
}

entry_points! {
    /// The stand-in driver lacks this entry point and does not need it, since no kernel there can
    /// watch a copy happen.
    RowCopies, row_copies {
        cuMemcpy2DAsync_v2(&Copy2d, usize);
    }
}

/// Calls the driver, and yields its error with the name of the call. Needs an `unsafe` block.
macro_rules! call {
    ($driver:expr, $name:ident($($arg:expr),*)) => {
        $crate::cuda::driver::check(stringify!($name), ($driver.$name)($($arg),*))
    };
}
pub(super) use call;

pub type Outcome<T = ()> = Result<T, (&'static str, c_int)>;

pub fn check(name: &'static str, code: c_int) -> Outcome {
    if code == 0 { Ok(()) } else { Err((name, code)) }
}

impl Driver {
    pub fn attribute(&self, attribute: c_uint, address: u64) -> Outcome<u64> {
        let mut value = 0u64;
        // SAFETY: no attribute that is asked for has more than eight bytes.
        unsafe { call!(self, cuPointerGetAttribute((&raw mut value).cast(), attribute, address)) }?;
        Ok(value)
    }

    pub fn within<T>(&self, context: usize, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        // SAFETY: the driver gave this handle.
        unsafe { call!(self, cuCtxPushCurrent_v2(context)) }?;
        let result = work();
        // SAFETY: this undoes the push.
        unsafe { call!(self, cuCtxPopCurrent_v2(&mut 0)) }.and(result)
    }

    /// The context that owns an address. Mapped memory has none, and gets its device's primary one.
    pub fn context_of(&self, address: u64) -> Outcome<usize> {
        if let Ok(context @ 1..) = self.attribute(CONTEXT, address) {
            return Ok(context as usize);
        }
        self.primary_context(self.attribute(DEVICE_ORDINAL, address)? as c_int)
    }

    /// A device's primary context, which is retained once and for good.
    pub fn primary_context(&self, device: c_int) -> Outcome<usize> {
        static PRIMARY: Mutex<BTreeMap<c_int, usize>> = Mutex::new(BTreeMap::new());
        let mut primary = PRIMARY.lock().unwrap();
        let context = primary.entry(device).or_default();
        if *context == 0 {
            // SAFETY: the call writes one handle.
            unsafe { call!(self, cuDevicePrimaryCtxRetain(context, device)) }?;
        }
        Ok(*context)
    }
}
