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

/// A table, which is never written and points only to statics.
#[repr(transparent)]
pub struct Table<T>(pub T);

// SAFETY: as above.
unsafe impl<T> Sync for Table<T> {}

/// Defines entry points that differ from another only in their arguments.
macro_rules! adapters {
    ($($name:ident($($argument:tt: $type:ty),*) => $call:expr;)*) => {$(
        unsafe extern "C" fn $name($($argument: $type),*) -> ncclResult_t {
            // SAFETY: NCCL's promises about the arguments are passed on with them.
            unsafe { $call }
        }
    )*};
}
pub(crate) use adapters;

/// Any of the objects that NCCL holds, and a place for one.
pub type Any = *mut c_void;
pub type Out = *mut *mut c_void;
/// Runs the body of the entry point `call`. An error goes to the log, and its kind to NCCL.
#[inline]
pub fn guard(call: &str, body: impl FnOnce() -> Result<()>) -> ncclResult_t {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => ncclSuccess,
        Ok(Err(error)) => report(call, &error),
        Err(payload) => report(call, &Error::from_panic(&*payload)),
    }
}

/// Logs an error, unless it has been. NCCL's GIN thread ignores errors, and calls again at once.
#[cold]
pub fn warn(call: &str, error: &Error) {
    /// NCCL stages a buffer that is refused, or tries it in another way.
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

/// The out-parameter `name`, set to `initial`.
///
/// # Safety
/// `pointer` is null, or valid for writes during the call.
#[inline]
pub unsafe fn out<'a, T>(name: &str, pointer: *mut T, initial: T) -> Result<&'a mut T> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: by the caller's promise. It holds a value before a reference to it is made.
    unsafe {
        pointer.write(initial);
        Ok(&mut *pointer)
    }
}

/// The array argument `name`.
///
/// # Safety
/// `pointer` is null, or points to `len` values that last for the call.
#[inline]
pub unsafe fn array<'a, T>(name: &str, pointer: *const T, len: usize) -> Result<&'a [T]> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: by the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer, len) })
}

/// A size, which older tables pass as an `int`. That may have been widened already.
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

/// `None` for a negative descriptor, by which NCCL means a plain registration.
///
/// # Safety
/// The descriptor stays open during `'a`.
pub unsafe fn dmabuf<'a>(fd: c_int, offset: u64) -> Option<DmaBuf<'a>> {
    // SAFETY: by the caller's promise.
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
