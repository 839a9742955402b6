//! The part of the CUDA runtime that aws-ofi-nccl and libfabric use. NVIDIA's own would not accept
//! the stand-in driver. This one takes any `libcuda.so.1`.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::transmute_copy;
use std::ptr::null_mut;
use std::sync::LazyLock;

const VERSION: c_int = 13000;
const SUCCESS: c_int = 0;
const ERROR_NO_DEVICE: c_int = 100;
const ERROR_NOT_SUPPORTED: c_int = 801;

type Opaque = *mut c_void;

thread_local! {
    /// The device that `cudaSetDevice` has chosen.
    static DEVICE: Cell<c_int> = const { Cell::new(0) };
}

struct Driver {
    library: usize,
    get_proc_address:
        unsafe extern "C" fn(*const c_char, *mut Opaque, c_int, u64, *mut c_int) -> c_int,
    init: unsafe extern "C" fn(c_uint) -> c_int,
    get_current: unsafe extern "C" fn(*mut Opaque) -> c_int,
    set_current: unsafe extern "C" fn(Opaque) -> c_int,
    retain_primary: unsafe extern "C" fn(*mut Opaque, c_int) -> c_int,
}

static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| {
    // SAFETY: the driver is sound to load, is never closed, and declares its functions so.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        (!library.is_null()).then_some(())?;
        Some(Driver {
            library: library.expose_provenance(),
            get_proc_address: function(library, c"cuGetProcAddress_v2")?,
            init: function(library, c"cuInit")?,
            get_current: function(library, c"cuCtxGetCurrent")?,
            set_current: function(library, c"cuCtxSetCurrent")?,
            retain_primary: function(library, c"cuDevicePrimaryCtxRetain")?,
        })
    }
});

/// # Safety
/// `library` is a handle for `dlsym`, and `F` is the type of its function `name`.
pub unsafe fn function<F>(library: Opaque, name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for both.
    unsafe {
        let symbol = libc::dlsym(library, name.as_ptr());
        (!symbol.is_null()).then(|| transmute_copy(&symbol))
    }
}

impl Driver {
    fn start(&self) -> bool {
        // SAFETY: the call takes no pointer.
        unsafe { (self.init)(0) == SUCCESS }
    }

    /// A plugin may count on NCCL to have made a context current. Where none is, takes the primary
    /// one of the thread's device.
    fn enter(&self) -> bool {
        let (mut context, device) = (null_mut(), DEVICE.get());
        // SAFETY: the pointers are to a local, and the context comes from the driver.
        unsafe {
            self.start()
                && (self.get_current)(&mut context) == SUCCESS
                && (!context.is_null()
                    || (self.retain_primary)(&mut context, device) == SUCCESS
                        && (self.set_current)(context) == SUCCESS)
        }
    }
}

/// Takes the place of a function that the driver lacks, since a plugin may look up more than it
/// calls.
extern "C" fn unsupported() -> c_int {
    eprintln!("peer-shim: the plugin called a CUDA function that this driver lacks");
    ERROR_NOT_SUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn cudaRuntimeGetVersion(version: &mut c_int) -> c_int {
    *version = VERSION;
    SUCCESS
}

/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetDriverEntryPointByVersion(
    name: *const c_char,
    found: &mut Opaque,
    version: c_int,
    flags: u64,
    status: Option<&mut c_int>,
) -> c_int {
    let Some(driver) = DRIVER.as_ref().filter(|driver| driver.enter()) else {
        return ERROR_NO_DEVICE;
    };
    // SAFETY: the caller vouches for the name, and the driver takes a null status.
    let result = unsafe { (driver.get_proc_address)(name, found, version, flags, null_mut()) };
    if result != SUCCESS || found.is_null() {
        *found = unsupported as Opaque;
    }
    if let Some(status) = status {
        *status = SUCCESS;
    }
    SUCCESS
}

/// Exports functions of the runtime that only pass their arguments on to the driver.
macro_rules! forward {
    ($($name:ident = $target:literal($($arg:ident: $type:ty),*) if $ready:expr;)*) => {$(
        /// # Safety
        /// As for the CUDA runtime's function.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> c_int {
            let Some(driver) = DRIVER.as_ref().filter(|driver| $ready(driver)) else {
                return ERROR_NO_DEVICE;
            };
            // SAFETY: the driver's function takes the same arguments, for which the caller vouches.
            unsafe {
                let found = function::<unsafe extern "C" fn($($type),*) -> c_int>(driver.library as _, $target);
                found.map_or_else(|| unsupported(), |call| call($($arg),*))
            }
        }
    )*};
}

forward! {
    cudaGetDeviceCount = c"cuDeviceGetCount"(count: *mut c_int) if Driver::start;
    cudaGetDevice = c"cuCtxGetDevice"(device: *mut c_int) if Driver::enter;
    cudaDeviceSynchronize = c"cuCtxSynchronize"() if Driver::enter;
    cudaMalloc = c"cuMemAlloc_v2"(out: *mut Opaque, len: usize) if Driver::enter;
    cudaFree = c"cuMemFree_v2"(address: Opaque) if Driver::enter;
    cudaHostAlloc = c"cuMemHostAlloc"(out: *mut Opaque, len: usize, flags: c_uint) if Driver::enter;
    cudaFreeHost = c"cuMemFreeHost"(address: Opaque) if Driver::enter;
    cudaHostRegister = c"cuMemHostRegister_v2"(at: Opaque, len: usize, flags: c_uint) if Driver::enter;
    cudaHostUnregister = c"cuMemHostUnregister"(address: Opaque) if Driver::enter;
    // The direction follows these arguments, and the driver tells it from the addresses.
    cudaMemcpy = c"cuMemcpy"(to: Opaque, from: Opaque, len: usize) if Driver::enter;
    cudaIpcGetMemHandle = c"cuIpcGetMemHandle"(handle: Opaque, address: Opaque) if Driver::enter;
    cudaIpcCloseMemHandle = c"cuIpcCloseMemHandle"(address: Opaque) if Driver::enter;
    cudaIpcOpenMemHandle = c"cuIpcOpenMemHandle_v2"(out: *mut Opaque, handle: IpcHandle, flags: c_uint)
        if Driver::enter;
}

/// # Safety
/// As for the CUDA runtime's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemcpyAsync(
    to: Opaque,
    from: Opaque,
    len: usize,
    _direction: c_int,
    stream: Opaque,
) -> c_int {
    type Copy = unsafe extern "C" fn(Opaque, Opaque, usize, Opaque) -> c_int;
    let Some(driver) = DRIVER.as_ref().filter(|driver| driver.enter()) else {
        return ERROR_NO_DEVICE;
    };
    // SAFETY: that is the type of the driver's function, and the caller vouches for the arguments.
    unsafe {
        function::<Copy>(driver.library as _, c"cuMemcpyAsync")
            .map_or_else(|| unsupported(), |copy| copy(to, from, len, stream))
    }
}

#[repr(C)]
struct IpcHandle([u8; 64]);

#[unsafe(no_mangle)]
extern "C" fn cudaSetDevice(device: c_int) -> c_int {
    DEVICE.set(device);
    // SAFETY: a null context leaves the thread with none, so that `enter` takes the device's.
    let is_set =
        |driver: &Driver| driver.start() && unsafe { (driver.set_current)(null_mut()) } == SUCCESS;
    if DRIVER.as_ref().is_some_and(|driver| is_set(driver) && driver.enter()) {
        SUCCESS
    } else {
        ERROR_NO_DEVICE
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: c_int) -> *const c_char {
    describe(c"cuGetErrorName", code)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: c_int) -> *const c_char {
    describe(c"cuGetErrorString", code)
}

/// What the driver's function `name` says of an error. The runtime has the same codes.
fn describe(name: &CStr, code: c_int) -> *const c_char {
    type Describe = unsafe extern "C" fn(c_int, &mut *const c_char) -> c_int;
    let mut text = std::ptr::null();
    // SAFETY: both functions have that type, and store null or a string that lasts.
    unsafe {
        if let Some(call) =
            DRIVER.as_ref().and_then(|it| function::<Describe>(it.library as _, name))
        {
            call(code, &mut text);
        }
    }
    if text.is_null() { c"unknown error".as_ptr() } else { text }
}
