//! What every entry point does: guard against a panic, check pointers, and give a result code.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nccl_sys::{
    NCCL_PTR_CUDA, NCCL_PTR_HOST, ncclInternalError, ncclInvalidArgument, ncclInvalidUsage,
    ncclRemoteError, ncclResult_t, ncclSuccess, ncclSystemError,
};
use weft_runtime::{DmaBuf, Error, ErrorKind, MemoryKind, Result};

use crate::session;

/// An exported table of entry points.
#[repr(transparent)]
pub struct Table<T>(pub T);

// SAFETY: a table is never written, and its pointers lead only to statics.
unsafe impl<T> Sync for Table<T> {}

/// Defines entry points that only rearrange their arguments and call another entry point.
macro_rules! adapters {
    ($($name:ident($($argument:tt: $type:ty),*) => $call:expr;)*) => {$(
        unsafe extern "C" fn $name($($argument: $type),*) -> ncclResult_t {
            // SAFETY: the callee has the same contract with NCCL as the adapter, and gets NCCL's
            // arguments.
            unsafe { $call }
        }
    )*};
}
pub(crate) use adapters;

/// `Any` is a handle or an address that NCCL passes in. `Out` is an out-parameter for one.
pub type Any = *mut c_void;
pub type Out = *mut *mut c_void;
/// Runs the body of the entry point named `call`. An error or a panic is logged, and becomes NCCL's
/// result code.
#[inline]
pub fn guard(call: &str, body: impl FnOnce() -> Result<()>) -> ncclResult_t {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => ncclSuccess,
        Ok(Err(error)) => report(call, &error),
        Err(payload) => report(call, &Error::from_panic(&*payload)),
    }
}

/// Logs `error` the first time that it is met, and aborts the process if `WEFT_ABORT_ON_ERROR` asks
/// for that. Repeats are not logged, because NCCL's GIN thread ignores errors and calls again at
/// once.
#[cold]
pub fn warn(call: &str, error: &Error) {
    /// A failure of these calls need not end the job: NCCL stages a buffer that is refused, or
    /// tries to register it in another way.
    const TOLERATED: [&str; 3] = ["regMr", "regMrDmaBuf", "regMrSym"];
    let is_fatal = !TOLERATED.contains(&call);
    if error.is_unreported() {
        log::warn!("{call}: {error}");
        if is_fatal {
            weft_runtime::on_error();
        }
    }
    if is_fatal && session::network().is_ok_and(|it| it.aborts_on_error()) {
        use std::io::Write;
        let _ =
            writeln!(std::io::stderr(), "Weft: {call}: {error} (fatal, by WEFT_ABORT_ON_ERROR)");
        std::process::abort();
    }
}

#[cold]
fn report(call: &str, error: &Error) -> ncclResult_t {
    warn(call, error);
    match error.kind() {
        ErrorKind::Argument => ncclInvalidArgument,
        ErrorKind::Usage => ncclInvalidUsage,
        ErrorKind::System => ncclSystemError,
        ErrorKind::Remote => ncclRemoteError,
        ErrorKind::Internal => ncclInternalError,
    }
}

#[cold]
pub fn null(name: &str) -> Error {
    Error::argument(format_args!("`{name}` is NULL"))
}

/// Sets the out-parameter `name` to `initial`, and borrows it. Null is an error.
///
/// # Safety
/// `pointer` is null, or valid for writes during the call.
#[inline]
pub unsafe fn out<'a, T>(name: &str, pointer: *mut T, initial: T) -> Result<&'a mut T> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller promises that the pointer is valid, and the write initialises the value
    // before a reference to it is made.
    unsafe {
        pointer.write(initial);
        Ok(&mut *pointer)
    }
}

/// Borrows the array argument `name`. Null is an error.
///
/// # Safety
/// `pointer` is null, or points to `len` values that last for the call.
#[inline]
pub unsafe fn array<'a, T>(name: &str, pointer: *const T, len: usize) -> Result<&'a [T]> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: the pointer is not null, so the caller promises `len` values there.
    Ok(unsafe { std::slice::from_raw_parts(pointer, len) })
}

/// Converts a size, and refuses a negative one. Older tables pass an `int`, which an adapter may
/// already have sign-extended to a `usize`.
#[inline]
pub fn size(value: impl TryInto<usize>) -> Result<usize> {
    let size = value.try_into().ok().filter(|&size| size as isize >= 0);
    size.ok_or_else(|| Error::argument("a size is negative"))
}

pub fn memory_kind(kind: c_int) -> Result<MemoryKind> {
    match kind {
        NCCL_PTR_HOST => Ok(MemoryKind::Host),
        NCCL_PTR_CUDA => Ok(MemoryKind::Gpu),
        _ => Err(Error::argument(format_args!("{kind} is not a type of memory"))),
    }
}

/// The DMA-BUF that NCCL has passed, or `None` for a negative descriptor, by which NCCL means a
/// plain registration.
///
/// # Safety
/// The descriptor stays open during `'a`.
pub unsafe fn dmabuf<'a>(fd: c_int, offset: u64) -> Option<DmaBuf<'a>> {
    // SAFETY: the descriptor is not negative, and the caller keeps it open.
    (fd >= 0).then(|| DmaBuf { fd: unsafe { BorrowedFd::borrow_raw(fd) }, offset })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(guard("test", || panic!("a bug")), ncclInternalError);
    }
}
