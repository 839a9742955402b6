//! Posting operations.

use std::ffi::c_void;

use libfabric_sys as sys;

use super::contexts::{Context, Role};
use super::{Descriptor, Packet, Rail};
use crate::fid::{call, call_known};
use crate::{Error, WriteStyle};

/// Bytes of a region.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Local {
    pub descriptor: Descriptor,
    pub address: u64,
    pub len: u32,
}

/// A place in a peer's memory, or in our own as a peer would name it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Remote {
    pub address: u64,
    pub key: u64,
}

/// Why an operation was not posted.
#[derive(Debug)]
pub enum Refusal {
    /// The provider cannot take it now.
    Busy,
    /// As many of its kind are in flight as there are contexts for.
    Full,
    /// It is wrong, or the rail has failed.
    Failed(Box<Error>),
}

impl<T: Copy + Default> Rail<T> {
    /// Sends a copy of `head` followed by `body`. Panics if they are longer than a packet.
    ///
    /// # Safety
    /// `to` is from [`Self::insert`], and has not been removed.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        to: u64,
        head: &[u8],
        body: &[u8],
        note: T,
    ) -> Result<(), Refusal> {
        let endpoint = self.packet_endpoint().fid().cast::<sys::fid_ep>();
        let Some((index, context, pointer)) = self.contexts.take(Role::Send) else {
            return Err(Refusal::Full);
        };
        let len = head.len() + body.len();
        (context.note, context.len) = (note, len as u32);
        let (bytes, (front, back)) =
            (context.chunk.for_nic(), context.chunk[..len].split_at_mut(head.len()));
        front.copy_from_slice(head);
        if !body.is_empty() {
            back.copy_from_slice(body);
        }
        // SAFETY: the bytes are in the region of that descriptor. They and the context are left
        // alone until the completion. `open` has seen that the function is there.
        match unsafe { call_known!(endpoint, msg.send(bytes, len, self.own.0, to, pointer)) } {
            0.. => Ok(()),
            status => Err(self.refuse(index, "fi_send", status)),
        }
    }

    /// Writes `from` to a peer, whose completion will carry `data`.
    ///
    /// # Safety
    /// As for [`Self::send`]. `from` lies in an open region of this rail that has its descriptor.
    #[inline(always)]
    pub unsafe fn write(
        &mut self,
        to: u64,
        from: Local,
        at: Remote,
        data: u32,
        note: T,
    ) -> Result<(), Refusal> {
        let data = u64::from(data)
            | if self.capabilities.length_in_data { u64::from(from.len) << 32 } else { 0 };
        // SAFETY: by the caller's promise.
        unsafe {
            if self.capabilities.write_style != WriteStyle::Plain {
                return self.write_with_care(to, from, at, data, note);
            }
            let post = |rail: &Self, context| rail.write_with_data(to, from, at, data, context);
            self.transfer("fi_writedata", note, post).map(drop)
        }
    }

    /// # Safety
    /// As for [`Self::write`].
    #[inline(always)]
    unsafe fn write_with_data(
        &self,
        to: u64,
        Local { descriptor, address, len }: Local,
        at: Remote,
        data: u64,
        context: *mut c_void,
    ) -> isize {
        let (bytes, len) = (address as *const c_void, len as usize);
        // SAFETY: by the caller's promise. `open` has seen that the function is there.
        unsafe {
            call_known!(
                self.data,
                rma.writedata(bytes, len, descriptor.0, data, to, at.address, at.key, context)
            )
        }
    }

    /// Writes in one of the styles that steer round a provider's fault.
    ///
    /// # Safety
    /// As for [`Self::write`].
    #[cold]
    #[inline(never)]
    unsafe fn write_with_care(
        &mut self,
        to: u64,
        from: Local,
        at: Remote,
        data: u64,
        note: T,
    ) -> Result<(), Refusal> {
        if self.capabilities.write_style == WriteStyle::DataFollows {
            // SAFETY: by the caller's promise.
            return unsafe { self.write_in_two(to, from, at, data, note) };
        }
        if self.addresses.greeted.contains(&to) {
            // SAFETY: by the caller's promise.
            let post =
                |rail: &Self, context| unsafe { rail.write_with_data(to, from, at, data, context) };
            return self.transfer("fi_writedata", note, post).map(drop);
        }
        // Asked for delivery, the provider starts its handshake and is busy until that is over.
        let flags = sys::FI_REMOTE_CQ_DATA | sys::FI_DELIVERY_COMPLETE;
        // SAFETY: by the caller's promise.
        unsafe { self.write_with_flags(to, from, at, data, flags, note) }?;
        self.addresses.greeted.insert(to);
        Ok(())
    }

    /// # Safety
    /// As for [`Self::write`].
    unsafe fn write_in_two(
        &mut self,
        to: u64,
        from: Local,
        at: Remote,
        data: u64,
        note: T,
    ) -> Result<(), Refusal> {
        let (bytes, len) = (from.address as *const c_void, from.len as usize);
        // SAFETY: by the caller's promise.
        let index = self.transfer("fi_write", note, |rail, context| unsafe {
            call!(
                rail.data,
                rma.write(bytes, len, from.descriptor.0, to, at.address, at.key, context)
            )
        })?;
        // These providers keep nothing in a context, so the two can share one. The second is never
        // tried again: on a new connection it would announce bytes that were lost with the old.
        let (nothing, context) = (Local { len: 0, ..from }, self.contexts.pointer(index));
        // SAFETY: as above.
        let status = unsafe { self.write_with_data(to, nothing, at, data, context) };
        let Context { parts, error, .. } = &mut self.contexts.all[index];
        match self.library.check("fi_writedata", status) {
            Ok(()) => *parts += 1,
            Err(refusal) => *error = Some(refusal.into()),
        }
        Ok(())
    }

    /// Writes `from` without telling the target. It completes once the bytes are in place.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn write_through(
        &mut self,
        to: u64,
        from: Local,
        at: Remote,
        note: T,
    ) -> Result<(), Refusal> {
        // A NIC's acknowledgement means as much. A software protocol has to be asked.
        let flags = if self.capabilities.direct { 0 } else { sys::FI_DELIVERY_COMPLETE };
        // SAFETY: by the caller's promise.
        unsafe { self.write_with_flags(to, from, at, 0, flags, note) }
    }

    /// # Safety
    /// As for [`Self::write`].
    unsafe fn write_with_flags(
        &mut self,
        to: u64,
        from: Local,
        at: Remote,
        data: u64,
        flags: u64,
        note: T,
    ) -> Result<(), Refusal> {
        let (mut descriptor, flags) = (from.descriptor.0, flags | sys::FI_COMPLETION);
        self.transfer("fi_writemsg", note, |rail, context| {
            let iov =
                sys::iovec { iov_base: from.address as *mut c_void, iov_len: from.len as usize };
            let target = sys::fi_rma_iov { addr: at.address, len: iov.iov_len, key: at.key };
            let message = sys::fi_msg_rma {
                msg_iov: &raw const iov,
                desc: &raw mut descriptor,
                iov_count: 1,
                addr: to,
                rma_iov: &raw const target,
                rma_iov_count: 1,
                context,
                data,
            };
            // SAFETY: as in `write`. The provider copies the message and its lists during the call.
            unsafe { call!(rail.data, rma.writemsg(&raw const message, flags)) }
        })
        .map(drop)
    }

    /// Reads one byte, for the sake of the ordering that a read brings.
    ///
    /// # Safety
    /// As for [`Self::send`].
    pub unsafe fn touch(&mut self, to: u64, at: Remote, note: T) -> Result<(), Refusal> {
        self.transfer("fi_read", note, |rail, context| {
            // SAFETY: the sink is in the region of that descriptor, and nothing reads it.
            unsafe {
                call!(
                    rail.data,
                    rma.read(rail.sink.for_nic(), 1, rail.own.0, to, at.address, at.key, context)
                )
            }
        })
        .map(drop)
    }

    /// Takes back a packet's buffer, which the next [`Self::poll`] posts again.
    ///
    /// # Safety
    /// The packet came from this rail.
    #[inline(always)]
    pub unsafe fn recycle(&mut self, packet: Packet) {
        self.repost(packet.context);
    }

    /// Posts as many of the idle receives as the provider takes.
    #[inline(always)]
    pub(super) fn post_receives(&mut self) -> Result<(), Box<Error>> {
        while let Some((index, context, pointer)) = self.contexts.take(Role::Receive) {
            let (endpoint, chunk) = match context.role {
                Role::Receive => (self.control.as_ref().unwrap_or(&self.data), &context.chunk),
                _ => (&self.data, &self.sink),
            };
            // SAFETY: the chunk is in the region of that descriptor. A packet's is not handed out
            // before its completion, and nothing reads the sink. `open` has seen the function.
            let status = unsafe {
                call_known!(
                    endpoint,
                    msg.recv(
                        chunk.for_nic(),
                        chunk.len(),
                        self.own.0,
                        sys::FI_ADDR_UNSPEC,
                        pointer
                    )
                )
            };
            if status < 0 {
                let Refusal::Failed(error) = self.refuse(index, "fi_recv", status) else { break };
                return Err(error);
            }
        }
        Ok(())
    }

    /// Calls `post` with a context that is the operation's until it completes, and gives its number.
    #[inline(always)]
    fn transfer(
        &mut self,
        call: &'static str,
        note: T,
        post: impl FnOnce(&Self, *mut c_void) -> isize,
    ) -> Result<usize, Refusal> {
        let Some((index, context, pointer)) = self.contexts.take(Role::Transfer) else {
            return Err(Refusal::Full);
        };
        context.note = note;
        match post(self, pointer) {
            0.. => Ok(index),
            status => Err(self.refuse(index, call, status)),
        }
    }

    /// The provider has not taken the operation that has context `index`.
    #[cold]
    #[inline(never)]
    fn refuse(&mut self, index: usize, call: &'static str, status: isize) -> Refusal {
        self.contexts.release(index);
        match status == -sys::FI_EAGAIN as isize {
            true => Refusal::Busy,
            false => Refusal::Failed(self.library.error(call, status).into()),
        }
    }
}
