//! The entry points for memory and messages. `Size` is `int` in older tables and `size_t` in newer.

use std::ffi::{c_int, c_void};
use std::ptr::{self, null_mut};

use arrayvec::ArrayVec;
use nccl_sys::ncclResult_t;
use weft_runtime::{DmaBuf, Error, MAX_GROUP, MemoryHandle, Message, RequestId, Result};

use crate::boundary::{self, array, guard, out};
use crate::handles::{self, Held};

pub unsafe extern "C" fn reg_mr<Size: TryInto<usize>>(
    comm: *mut c_void,
    data: *mut c_void,
    size: Size,
    kind: c_int,
    mhandle: *mut *mut c_void,
) -> ncclResult_t {
    // SAFETY: NCCL passes an open comm, memory that it keeps until `deregMr`, and an out-parameter.
    guard("regMr", || unsafe { register(comm, data, size, kind, None, mhandle) })
}

pub unsafe extern "C" fn reg_mr_dmabuf(
    comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    mhandle: *mut *mut c_void,
) -> ncclResult_t {
    // SAFETY: NCCL passes an open comm, memory that it keeps until `deregMr`, and an out-parameter.
    // It keeps the descriptor open for the call.
    guard("regMrDmaBuf", || unsafe {
        register(comm, data, size, kind, boundary::dmabuf(fd, offset), mhandle)
    })
}

unsafe fn register(
    comm: *mut c_void,
    data: *mut c_void,
    size: impl TryInto<usize>,
    kind: c_int,
    dmabuf: Option<DmaBuf<'_>>,
    mhandle: *mut *mut c_void,
) -> Result<()> {
    // SAFETY: `mhandle` is NCCL's out-parameter, and `comm` is an open comm.
    let (mhandle, Held { comm, .. }) =
        unsafe { (out("mhandle", mhandle, null_mut())?, handles::comm(comm)?) };
    let kind = boundary::memory_kind(kind)?;
    // SAFETY: NCCL keeps the memory until `deregMr`, and leaves a request's part of it alone.
    let handle = unsafe { comm.register(data as u64, boundary::size(size)?, kind, dmabuf) }?;
    *mhandle = ptr::without_provenance_mut(handle.0 as usize);
    Ok(())
}

/// NCCL passes a null handle after a failed registration, and a null comm after a failed connect.
pub unsafe extern "C" fn dereg_mr(comm: *mut c_void, mhandle: *mut c_void) -> ncclResult_t {
    guard("deregMr", || {
        if mhandle.is_null() {
            return Ok(());
        }
        // SAFETY: `comm` is null or an open comm.
        unsafe { handles::comm(comm) }?.comm.deregister(MemoryHandle(mhandle.addr() as u64))
    })
}

#[inline(never)]
pub unsafe extern "C" fn isend(
    comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    tag: c_int,
    mhandle: *mut c_void,
    phandle: *mut c_void,
    request: *mut *mut c_void,
) -> ncclResult_t {
    guard(
        "isend",
        #[inline(always)]
        || {
            // SAFETY: `request` is NCCL's out-parameter, and `comm` is an open comm.
            let (request, Held { comm: sender, profile }) =
                unsafe { (out("request", request, null_mut())?, handles::comm(comm)?) };
            let message = message(data, size, tag, mhandle)?;
            let posted = sender.send(&message).inspect_err(|error| profile.fail(error))?;
            *request = handles::give_request(comm, posted);
            if let Some(posted) = posted {
                // SAFETY: `phandle` is NCCL's profiler handle for this send.
                unsafe { profile.start(posted, phandle, message.len) };
            }
            Ok(())
        },
    )
}

/// `*request` may hold a hint that the receive can be reported done early. It is ignored: NCCL
/// would then stop calling, and nothing would drive the network.
#[inline(never)]
pub unsafe extern "C" fn irecv(
    comm: *mut c_void,
    n: c_int,
    data: *mut *mut c_void,
    sizes: *mut usize,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
    phandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ncclResult_t {
    guard(
        "irecv",
        #[inline(always)]
        || {
            // SAFETY: `request` is NCCL's out-parameter, `comm` is an open comm, and each array is
            // null or has `n` entries.
            unsafe {
                let (request, held) = (out("request", request, null_mut())?, handles::comm(comm)?);
                let group = Group::new(n, data, sizes, tags, mhandles)?;
                let posted = match n {
                    1 => {
                        let message = group.message(0)?;
                        held.note_receive(held.comm.receive_one(&message), &[message], phandles)
                    }
                    _ => receive_many(held, group, phandles),
                };
                *request = handles::give_request(comm, posted?);
            }
            Ok(())
        },
    )
}

/// Like [`irecv`], for the tables in which a size is an `int`.
pub unsafe extern "C" fn irecv_of_ints(
    comm: *mut c_void,
    n: c_int,
    data: *mut *mut c_void,
    sizes: *mut c_int,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ncclResult_t {
    let mut wide = [0; MAX_GROUP];
    // SAFETY: `sizes` is read only if it is not null and `n` is a valid count, and then it has `n`
    // entries. The other arguments go unchanged to `irecv`, which refuses wrong ones.
    unsafe {
        let is_sound = !sizes.is_null() && (1..=MAX_GROUP as c_int).contains(&n);
        for (place, size) in wide.iter_mut().enumerate().take(if is_sound { n as usize } else { 0 })
        {
            *size = sizes.add(place).read() as usize;
        }
        let sizes = if sizes.is_null() { null_mut() } else { wide.as_mut_ptr() };
        irecv(comm, n, data, sizes, tags, mhandles, null_mut(), request)
    }
}

/// # Safety
/// As for [`Held::note_receive`].
#[inline(never)]
unsafe fn receive_many(
    held: &Held,
    group: Group<'_, usize>,
    phandles: *mut *mut c_void,
) -> Result<Option<RequestId>> {
    let messages = group.messages()?;
    // SAFETY: by the caller's promise.
    unsafe { held.note_receive(held.comm.receive(&messages), &messages, phandles) }
}

impl Held {
    /// Tells the profiler the `outcome` of posting `messages`, and passes it on.
    ///
    /// # Safety
    /// `phandles` is null, or has NCCL's profiler handle for each of the `messages`.
    #[inline]
    unsafe fn note_receive(
        &self,
        outcome: Result<Option<RequestId>>,
        messages: &[Message],
        phandles: *mut *mut c_void,
    ) -> Result<Option<RequestId>> {
        let posted = outcome.inspect_err(|error| self.profile.fail(error))?;
        if let (Some(posted), false) = (posted, phandles.is_null()) {
            for (place, message) in messages.iter().enumerate() {
                // SAFETY: by the caller's promise.
                unsafe { self.profile.start(posted, phandles.add(place).read(), message.len) };
            }
        }
        Ok(posted)
    }
}

pub unsafe extern "C" fn iflush(
    comm: *mut c_void,
    n: c_int,
    data: *mut *mut c_void,
    sizes: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ncclResult_t {
    guard("iflush", || {
        let tags = [0; MAX_GROUP];
        // SAFETY: `request` is NCCL's out-parameter, `comm` is an open comm, and each array is null
        // or has at least `n` entries.
        let (request, Held { comm: receiver, profile }, group) = unsafe {
            (
                out("request", request, null_mut())?,
                handles::comm(comm)?,
                Group::new(n, data, sizes, tags.as_ptr(), mhandles)?.messages()?,
            )
        };
        let posted = receiver.flush(&group).inspect_err(|error| profile.fail(error))?;
        *request = handles::give_request(comm, posted);
        Ok(())
    })
}

pub unsafe extern "C" fn test(
    request: *mut c_void,
    done: *mut c_int,
    sizes: *mut c_int,
) -> ncclResult_t {
    guard(
        "test",
        #[inline(always)]
        || {
            // SAFETY: `done` is NCCL's out-parameter, and `request` belongs to an open comm.
            let (done, (Held { comm, profile }, request)) =
                unsafe { (out("done", done, 0)?, handles::request(request)?) };
            // SAFETY: `sizes` is not null when this is called, and has room for each buffer of the
            // request.
            let tell = |place: usize, bytes: u32| unsafe { sizes.add(place).write(bytes as c_int) };
            let report = |moved: &[u32]| match *moved {
                _ if sizes.is_null() => {}
                [bytes] => tell(0, bytes),
                _ => moved.iter().enumerate().for_each(|(place, &bytes)| tell(place, bytes)),
            };
            if comm.test(request, report).inspect_err(|error| profile.fail(error))? {
                profile.finish(request);
                *done = 1;
            }
            Ok(())
        },
    )
}

#[inline]
fn message(
    data: *mut c_void,
    size: impl TryInto<usize>,
    tag: c_int,
    mhandle: *mut c_void,
) -> Result<Message> {
    Ok(Message {
        address: data as u64,
        len: boundary::size(size)?,
        tag,
        handle: MemoryHandle(mhandle.addr() as u64),
    })
}

/// The arrays in which NCCL describes the buffers of a receive or a flush.
struct Group<'a, Size> {
    data: &'a [*mut c_void],
    sizes: &'a [Size],
    tags: &'a [c_int],
    mhandles: &'a [*mut c_void],
}

impl<Size: TryInto<usize> + Copy> Group<'_, Size> {
    /// # Safety
    /// Each pointer is null, or points to `n` values if `n` is from 1 to [`MAX_GROUP`].
    #[inline]
    unsafe fn new(
        n: c_int,
        data: *const *mut c_void,
        sizes: *const Size,
        tags: *const c_int,
        mhandles: *const *mut c_void,
    ) -> Result<Self> {
        let Some(n) = usize::try_from(n).ok().filter(|n| (1..=MAX_GROUP).contains(n)) else {
            return Err(no_such_group(n));
        };
        // SAFETY: by the caller's promise.
        unsafe {
            Ok(Self {
                data: array("data", data, n)?,
                sizes: array("sizes", sizes, n)?,
                tags: array("tags", tags, n)?,
                mhandles: array("mhandles", mhandles, n)?,
            })
        }
    }

    #[inline]
    fn message(&self, place: usize) -> Result<Message> {
        message(self.data[place], self.sizes[place], self.tags[place], self.mhandles[place])
    }

    fn messages(&self) -> Result<ArrayVec<Message, MAX_GROUP>> {
        let mut messages = ArrayVec::new();
        for place in 0..self.data.len() {
            messages.push(self.message(place)?);
        }
        Ok(messages)
    }
}

#[cold]
fn no_such_group(n: c_int) -> Error {
    Error::argument(format_args!("a group has 1 to {MAX_GROUP} buffers, not {n}"))
}
