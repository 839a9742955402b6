//! A monotonic clock that a benchmark can stop, so that none of a plugin's choices depends on how
//! long something took.

use std::ffi::{c_int, c_void};
use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libc::{CLOCK_MONOTONIC, clockid_t, timespec};

type Function = unsafe extern "C" fn(clockid_t, *mut timespec) -> c_int;

static STOPPED_AT: OnceLock<timespec> = OnceLock::new();

/// The C library's function. It is found without a lock, since a signal handler may read the clock.
fn real() -> Function {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    let mut found = FOUND.load(Relaxed);
    if found.is_null() {
        // SAFETY: the name is a C string.
        found = unsafe { libc::dlsym(libc::RTLD_NEXT, c"clock_gettime".as_ptr()) };
        FOUND.store(found, Relaxed);
    }
    // SAFETY: the C library comes after this one, and has that function with this type.
    unsafe { mem::transmute::<*mut c_void, Function>(found) }
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    match STOPPED_AT.get() {
        Some(&stopped) if clock == CLOCK_MONOTONIC => {
            // SAFETY: the caller passes a valid pointer to a `timespec`.
            unsafe { time.write(stopped) };
            0
        }
        // SAFETY: the C library's function has the same contract as this one.
        _ => unsafe { real()(clock, time) },
    }
}

/// Stops this process's monotonic clock permanently. The device's clock keeps running.
#[unsafe(no_mangle)]
extern "C" fn efa_device_stop_clock() {
    let mut now = timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { real()(CLOCK_MONOTONIC, &mut now) };
    STOPPED_AT.get_or_init(|| now);
}
