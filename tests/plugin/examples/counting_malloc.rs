//! An allocator to preload. It forwards to the C library's, and counts what one library asks for.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

/// The plugin's background thread runs by the clock, and on no call's path.
const UNCOUNTED_THREAD: &CStr = c"weft-background";
const DEPTH: usize = 24;

/// The base address of the library that is watched, or 0.
static WATCHED: AtomicUsize = AtomicUsize::new(0);
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Starts to count for the library that holds `address`.
#[unsafe(no_mangle)]
extern "C" fn start_counting(address: *const c_void) {
    // The first backtrace loads the unwinder, which allocates.
    stack(&mut [null_mut(); DEPTH]);
    COUNT.store(0, SeqCst);
    WATCHED.store(library_of(address), SeqCst);
}

#[unsafe(no_mangle)]
extern "C" fn stop_counting() -> usize {
    WATCHED.store(0, SeqCst);
    COUNT.load(SeqCst)
}

/// An allocation belongs to the nearest caller outside this library and the C library. The stack
/// of the first goes to stderr, for `addr2line`.
fn note() {
    let watched = WATCHED.load(SeqCst);
    if watched == 0 {
        return;
    }
    let mut frames = [null_mut(); DEPTH];
    let frames = stack(&mut frames);
    let passed = [note as *const c_void, __libc_malloc as *const c_void].map(library_of);
    let mut callers = frames.iter().map(|&frame| library_of(frame));
    let is_watched = callers.find(|library| !passed.contains(library)) == Some(watched);
    if is_watched && !is_uncounted_thread() && COUNT.fetch_add(1, SeqCst) == 0 {
        // SAFETY: the length is the slice's.
        unsafe { backtrace_symbols_fd(frames.as_ptr(), frames.len() as c_int, 2) };
    }
}

fn stack(frames: &mut [*mut c_void; DEPTH]) -> &[*mut c_void] {
    // SAFETY: the length is the array's.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), DEPTH as c_int) };
    &frames[..depth as usize]
}

fn library_of(address: *const c_void) -> usize {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: it takes any address, and zeros are a valid value where it finds nothing.
    unsafe {
        libc::dladdr(address, found.as_mut_ptr());
        found.assume_init().dli_fbase.addr()
    }
}

fn is_uncounted_thread() -> bool {
    let mut name = [0_u8; 16];
    // SAFETY: a thread's name has at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    CStr::from_bytes_until_nul(&name) == Ok(UNCOUNTED_THREAD)
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),+) => $real:ident;)+) => {$(
        unsafe extern "C" {
            fn $real($($argument: $type),+) -> *mut c_void;
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),+) -> *mut c_void {
            note();
            // SAFETY: the two functions have the same contract.
            unsafe { $real($($argument),+) }
        }
    )+};
}

forward! {
    malloc(size: usize) => __libc_malloc;
    calloc(count: usize, size: usize) => __libc_calloc;
    realloc(old: *mut c_void, size: usize) => __libc_realloc;
    aligned_alloc(alignment: usize, size: usize) => __libc_memalign;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(out: &mut *mut c_void, alignment: usize, size: usize) -> c_int {
    // SAFETY: it takes every alignment that this function does.
    *out = unsafe { aligned_alloc(alignment, size) };
    if out.is_null() { libc::ENOMEM } else { 0 }
}

unsafe extern "C" {
    fn backtrace_symbols_fd(frames: *const *mut c_void, count: c_int, fd: c_int);
}
