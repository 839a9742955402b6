//! The pointers that NCCL holds for comms and requests. The data path resolves them with no lookup.
//!
//! A comm is a box aligned to 256 bytes. A request is its comm's address plus its number, so it
//! needs no memory of its own. Every handle that is not a pointer is odd, and so is never taken for
//! a comm.

use std::ffi::{c_int, c_void};
use std::ptr;

use weft_runtime::{Comm, Error, MAX_REQUESTS, RequestId, Result, gin};

use crate::profiler::Profile;

/// A send or receive comm, as NCCL holds it.
#[repr(align(256))]
pub struct Held {
    pub comm: Comm,
    pub profile: Profile,
}

const NUMBER: usize = align_of::<Held>() - 1;
const _: () = assert!(MAX_REQUESTS - 1 <= NUMBER);

/// Boxes a comm for NCCL to hold. A connection that is not made yet gives null.
pub fn give_comm(comm: Option<Comm>, device: c_int) -> *mut c_void {
    comm.map_or(ptr::null_mut(), |comm| {
        let profile = Profile::new(device, comm.is_sender());
        Box::into_raw(Box::new(Held { comm, profile })).cast()
    })
}

/// # Safety
/// `pointer` is null, odd, or from [`give_comm`] and not closed during `'a`.
#[inline]
pub unsafe fn comm<'a>(pointer: *mut c_void) -> Result<&'a Held> {
    if pointer.is_null() || pointer.addr() & NUMBER != 0 {
        return Err(Error::argument("the comm is NULL, or is not a comm"));
    }
    // SAFETY: the pointer has passed the check above, so the caller promises an open comm.
    Ok(unsafe { &*pointer.cast() })
}

/// Closes a comm. `sender` says which direction it must have. Null is accepted, since NCCL passes
/// that after a failed connect.
///
/// # Safety
/// `pointer` meets the contract of [`comm`], and nothing uses the comm or its requests again.
pub unsafe fn close_comm(pointer: *mut c_void, sender: bool) -> Result<()> {
    if pointer.is_null() {
        return Ok(());
    }
    // SAFETY: the caller meets the contract of `comm`.
    if unsafe { comm(pointer) }?.comm.is_sender() != sender {
        return Err(Error::argument("the comm is of the other direction"));
    }
    // SAFETY: the pointer came from `give_comm`, and the caller gives the box up.
    drop(unsafe { Box::from_raw(pointer.cast::<Held>()) });
    Ok(())
}

/// The handle for a `request` of `comm`. No request gives null, which tells NCCL to try again.
#[inline]
pub fn give_request(comm: *mut c_void, request: Option<RequestId>) -> *mut c_void {
    request.map_or(ptr::null_mut(), |RequestId(number)| {
        comm.map_addr(|address| address | usize::from(number))
    })
}

/// # Safety
/// `pointer` is null, or from [`give_request`] on a comm that is not closed during `'a`.
#[inline]
pub unsafe fn request<'a>(pointer: *mut c_void) -> Result<(&'a Held, RequestId)> {
    // SAFETY: with the request's number masked off, the pointer is null or that of an open comm.
    let comm = unsafe { comm(pointer.map_addr(|address| address & !NUMBER)) }
        .map_err(|_| crate::boundary::null("request"))?;
    Ok((comm, RequestId((pointer.addr() & NUMBER) as u16)))
}

/// The box of a GIN comm. NCCL holds the address of the second field, which is 8 bytes past a
/// multiple of 256, and so is never taken for a net comm.
#[repr(C, align(256))]
struct Group(u64, gin::Comm);

const GROUP_OFFSET: usize = std::mem::offset_of!(Group, 1);

pub fn give_group(comm: gin::Comm) -> *mut c_void {
    Box::into_raw(Box::new(Group(0, comm))).wrapping_byte_add(GROUP_OFFSET).cast()
}

/// # Safety
/// `pointer` is null, another handle of ours, or from [`give_group`] and not closed during `'a`.
#[inline]
pub unsafe fn group<'a>(pointer: *mut c_void) -> Result<&'a gin::Comm> {
    if pointer.addr() & NUMBER != GROUP_OFFSET {
        return Err(Error::argument("the collComm is NULL, or is not a collComm"));
    }
    // SAFETY: the pointer is a group's, and the caller promises that the group is open.
    Ok(unsafe { &*pointer.cast() })
}

/// # Safety
/// `pointer` meets the contract of [`group`], and nothing uses the comm again.
pub unsafe fn close_group(pointer: *mut c_void) -> Result<()> {
    if !pointer.is_null() {
        // SAFETY: a pointer that `group` accepts came from `give_group`, and the caller gives the
        // box up.
        unsafe {
            group(pointer)
                .map(|_| drop(Box::from_raw(pointer.byte_sub(GROUP_OFFSET).cast::<Group>())))
        }?;
    }
    Ok(())
}

/// The handle for a GIN request or window that has this `number`.
#[inline]
pub fn give_number(number: usize) -> *mut c_void {
    ptr::without_provenance_mut(number << 1 | 1)
}

#[inline]
pub fn number(handle: *mut c_void) -> Option<usize> {
    (handle.addr() & 1 == 1).then_some(handle.addr() >> 1)
}

/// The number of the window that `handle` names. Anything but a handle gives 0, which no window
/// has.
#[inline]
pub fn window(handle: *mut c_void) -> u32 {
    number(handle).and_then(|number| number.try_into().ok()).unwrap_or(0)
}
