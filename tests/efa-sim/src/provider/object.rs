//! Joins a libfabric `fid_*` struct to the Rust state behind it.
//!
//! An object that another one uses, such as a CQ bound to an endpoint, is held by an `Arc`.
//! `fi_close` answers `-FI_EBUSY` while that `Arc` has other references.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::{fi_ops, fid};

use super::call;
use super::threading::Lane;
use crate::error::{EBUSY, EINVAL, Result, say};

pub trait Kind: Sized {
    /// The C struct, which starts with a `fid`.
    type Fid;
    const CLASS: u32;
    const NAME: &str;

    /// The lane that closing the object has to be alone in.
    fn control_lane(&self) -> Option<Arc<Lane>> {
        None
    }
}

#[repr(C)]
struct Object<T: Kind> {
    fid: T::Fid,
    state: Arc<T>,
}

/// The `fid` at the start of a new object.
pub fn header<T: Kind>(ops: &'static fi_ops, context: *mut c_void) -> fid {
    fid { fclass: T::CLASS as usize, context, ops: pointer(ops) }
}

/// A mutable pointer to a static table. libfabric declares its tables mutable, but never writes to
/// them.
pub fn pointer<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// Hands a new object to the caller.
///
/// # Safety
/// `out` is valid for a write.
pub unsafe fn publish<T: Kind>(fid: T::Fid, state: T, out: *mut *mut T::Fid) -> Result<()> {
    let object = Box::into_raw(Box::new(Object { fid, state: Arc::new(state) }));
    // SAFETY: the caller vouches for `out`.
    unsafe { out.write(object.cast()) };
    Ok(())
}

/// The state of an object, unless it is of another class.
///
/// # Safety
/// `object` is null, or an object of this provider that stays open for `'a`.
pub unsafe fn state<'a, T: Kind>(object: *mut impl Sized) -> Result<&'a Arc<T>> {
    // SAFETY: every object starts with a `fid`, whose class tells its type.
    unsafe {
        if object.is_null() || (*object.cast::<fid>()).fclass != T::CLASS as usize {
            return Err(EINVAL);
        }
        Ok(&(*object.cast::<Object<T>>()).state)
    }
}

pub unsafe extern "C" fn close<T: Kind>(object: *mut fid) -> c_int {
    call("fi_close", || {
        // SAFETY: the caller passes an open object.
        let state = unsafe { state::<T>(object) }?;
        if Arc::strong_count(state) > 1 {
            say(format_args!("cannot close this {}: other objects still use it", T::NAME));
            return Err(EBUSY);
        }
        let lane = state.control_lane();
        let _alone = Lane::enter(&lane);
        // SAFETY: `publish` made this box, and the caller gives it up.
        drop(unsafe { Box::from_raw(object.cast::<Object<T>>()) });
        Ok(())
    })
}
