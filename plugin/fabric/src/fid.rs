//! Owning a libfabric object, and calling through its tables.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use libfabric_sys as sys;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::{Error, Libfabric};

/// Calls `object->table->function(object, arguments...)` as libfabric's inline functions do, and
/// gives the status as an `isize`. It goes inside an `unsafe` block that vouches for the arguments.
macro_rules! call {
    ($object:expr, $table:ident.$function:ident($($argument:expr),*)) => {{
        let object = $object.as_ptr();
        match (*object).$table.as_ref().and_then(|table| table.$function) {
            Some(function) => function(object.cast() $(, $argument)*) as isize,
            None => -libfabric_sys::FI_ENOSYS as isize,
        }
    }};
}
pub(crate) use call;

/// Like [`call`], but for the data path: the caller also vouches that the table has the function.
macro_rules! call_known {
    ($object:expr, $table:ident.$function:ident($($argument:expr),*)) => {{
        let object = $object.as_ptr();
        (*(*object).$table).$function.unwrap_unchecked()(object.cast() $(, $argument)*) as isize
    }};
}
pub(crate) use call_known;

/// Whether an object's table has a function. Like [`call`], it goes inside an `unsafe` block.
macro_rules! has {
    ($object:expr, $table:ident.$function:ident) => {
        (*$object.as_ptr()).$table.as_ref().is_some_and(|table| table.$function.is_some())
    };
}
pub(crate) use has;

/// Serialises the control calls on a shared domain, which Weft promises by asking for
/// `FI_PROGRESS_CONTROL_UNIFIED`. Posting and polling never take this lock, and a domain that is
/// not shared has none.
#[derive(Clone, Default)]
pub(crate) struct ControlLock(Option<Arc<ReentrantMutex<()>>>);

impl ControlLock {
    pub fn new(is_shared: bool) -> Self {
        Self(is_shared.then(Arc::default))
    }

    pub fn lock(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        self.0.as_ref().map(|lock| lock.lock())
    }
}

/// An open libfabric object, whose struct starts with a `fid`. Dropping it closes the object. So a
/// struct that holds several must list each object before those that it was opened on or bound to.
pub(crate) struct Fid<T>(NonNull<T>, ControlLock);

// SAFETY: libfabric ties no object to a thread. This type is not `Sync`, and a queue has the
// same owner as its endpoints, which gives the serial access that the threading level asks for.
unsafe impl<T> Send for Fid<T> {}

impl<T> Fid<T> {
    /// Takes ownership of the object that `open` creates.
    ///
    /// # Safety
    /// If `open` returns 0, it has stored null or a new object that starts with a `fid`.
    pub unsafe fn open(
        library: &Libfabric,
        call: &'static str,
        open: impl FnOnce(*mut *mut T) -> isize,
    ) -> Result<Self, Error> {
        let mut object = ptr::null_mut();
        library.check(call, open(&raw mut object))?;
        let object =
            NonNull::new(object).ok_or_else(|| Error::invalid(call, "it returned no object"))?;
        Ok(Self(object, ControlLock::default()))
    }

    /// Makes the object take `lock` while it closes.
    pub fn closing_under(mut self, lock: &ControlLock) -> Self {
        self.1 = lock.clone();
        self
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub fn fid(&self) -> NonNull<sys::fid> {
        self.0.cast()
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        let _alone = self.1.lock();
        // SAFETY: the object is open, and is not used again.
        let status = unsafe { call!(self.fid(), ops.close()) };
        if status != 0 {
            log::warn!("fi_close of a {} failed with status {status}", std::any::type_name::<T>());
        }
    }
}
