//! Random numbers that a benchmark can make repeatable, so that a plugin that picks its rails at
//! random picks the same rails in every run.

use std::ffi::{c_uint, c_void};
use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

static IS_SEEDED: AtomicBool = AtomicBool::new(false);
/// How many random bytes have been given out since the seeding.
static GIVEN: AtomicU64 = AtomicU64::new(0);

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, len: usize, flags: c_uint) -> isize {
    // Rust's hash maps ask with a flag, at moments that depend on how threads are scheduled.
    if flags != 0 || !IS_SEEDED.load(Relaxed) {
        // SAFETY: the caller vouches for the buffer.
        return unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags) } as isize;
    }
    let first = GIVEN.fetch_add(len as u64, Relaxed);
    for offset in 0..len {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(first + offset as u64);
        // SAFETY: the caller vouches for `len` bytes.
        unsafe { buffer.cast::<u8>().add(offset).write(hasher.finish() as u8) };
    }
    len as isize
}

/// Gives this process the same random numbers in every run from now on. Two processes that call it
/// get the same identities, so they must not meet.
#[unsafe(no_mangle)]
extern "C" fn efa_device_seed_random() {
    IS_SEEDED.store(true, Relaxed);
}
