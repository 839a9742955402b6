//! The provider as libfabric and its callers see it: C objects and tables over the NICs.
//!
//! Every `unsafe extern "C"` function here has the contract that libfabric's manual gives the call
//! of the same name: its pointers are valid, and its objects are open ones of this provider.

/// A table of functions. Those after `refuse` answer `-FI_ENOSYS`.
macro_rules! table {
    ($table:ident { $($field:ident: $function:expr),* $(,)? } $(refuse $($refused:ident)*)?) => {
        libfabric_sys::$table {
            size: size_of::<libfabric_sys::$table>(),
            $($field: Some($function),)*
            $($($refused: {
                // SAFETY: in the C ABIs of x86-64 and aarch64 a function may ignore its
                // arguments, and a caller may take only the low half of its result.
                #[allow(clippy::missing_transmute_annotations)]
                Some(unsafe { std::mem::transmute($crate::provider::refuse as extern "C" fn() -> isize) })
            },)*)?
        }
    };
}

mod av;
mod cq;
mod domain;
mod endpoint;
mod fabric;
mod gda;
mod hints;
mod info;
mod mr;
mod object;
mod options;
mod threading;
mod transfer;

use std::ffi::{CStr, c_char};

use libfabric_sys::{fi_provider, fi_version};

use crate::engine::process;
use crate::error::{ENOSYS, Result};

/// The entry point that libfabric looks for.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    // libfabric writes into this, and keeps it for as long as the process lives.
    static mut PROVIDER: fi_provider = fi_provider {
        // Of two providers with one name, libfabric keeps the one with the higher version.
        version: fi_version(999, 0),
        fi_version: fi_version(2, 99),
        context: libfabric_sys::fi_context { internal: [std::ptr::null_mut(); 4] },
        name: c"efa".as_ptr(),
        getinfo: Some(info::getinfo),
        fabric: Some(fabric::open),
        cleanup: None,
    };
    &raw mut PROVIDER
}

extern "C" fn refuse() -> isize {
    -ENOSYS.0 as isize
}

/// Runs the call `name`, unless a fault is due for it, and gives C its count or its error.
fn counted(name: &str, work: impl FnOnce() -> Result<usize>) -> isize {
    let fault = process().check_call(name);
    // A caller cannot recover from a failed close, so the close takes effect despite the fault.
    let result = if name == "fi_close" {
        work().and(fault.map(|()| 0))
    } else {
        fault.and_then(|()| work())
    };
    result.map_or_else(|errno| -errno.0 as isize, |count| count as isize)
}

/// Like [`counted`], for a call that returns zero on success.
fn call(name: &str, work: impl FnOnce() -> Result<()>) -> i32 {
    counted(name, || work().map(|()| 0)) as i32
}

/// # Safety
/// `text` is null, or a C string that outlives `'a`.
unsafe fn text<'a>(text: *const c_char) -> Option<&'a str> {
    // SAFETY: the pointer is not null, so the caller promises a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_default())
}

/// # Safety
/// `start` is null, or points to `count` items that outlive `'a`.
unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the pointer is not null, so the caller promises `count` items.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// Copies as much of `text` as fits, with a final zero, and gives the size of all of it.
///
/// # Safety
/// `out` is null, or has room for `room` bytes.
unsafe fn put_text(text: &str, out: *mut c_char, room: usize) -> usize {
    if !out.is_null() && room > 0 {
        let len = text.len().min(room - 1);
        // SAFETY: `len + 1` bytes fit.
        unsafe {
            out.copy_from_nonoverlapping(text.as_ptr().cast(), len);
            out.add(len).write(0);
        }
    }
    text.len() + 1
}
