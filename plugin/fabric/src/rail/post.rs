//! Posting operations.

use std::ffi::c_void;

use libfabric_sys as sys;

use super::contexts::{Context, Role};
use super::{Descriptor, Packet, Rail, Remote};
use crate::fid::{call, call_known};
use crate::{Error, WriteStyle};

/// A range of our own registered memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Local {
    pub descriptor: Descriptor,
    pub address: u64,
    pub len: u32,
}

/// An RDMA write.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    /// The peer, as [`Rail::insert`] named it.
    pub to: u64,
    /// The bytes to write.
    pub from: Local,
    /// The destination.
    pub at: Remote,
    /// What the target's completion carries. With `None` the target gets no completion, and ours
    /// comes only once the bytes are in place.
    pub data: Option<u32>,
}

/// Why an operation was not posted.
#[derive(Debug)]
pub enum Refusal {
    /// The provider cannot take it now.
    Busy,
    /// The rail has no idle context for this kind of operation.
    Full,
    /// The operation is invalid, or the rail has failed.
    Failed(Box<Error>),
}

impl<T: Copy + Default> Rail<T> {
    /// Sends a copy of `head` followed by `body`. Panics if they are longer than a packet.
    ///
    /// # Safety
    /// `to` is from [`Self::insert`], and has not been removed.
    #[inline]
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
        let descriptor = context.descriptor.0;
        let (bytes, (front, back)) =
            (context.chunk.for_nic(), context.chunk[..len].split_at_mut(head.len()));
        front.copy_from_slice(head);
        if !body.is_empty() {
            back.copy_from_slice(body);
        }
        // SAFETY: the bytes are in the region of that descriptor. They and the context are left
        // alone until the completion. `open` has checked that the provider has this function.
        match unsafe { call_known!(endpoint, msg.send(bytes, len, descriptor, to, pointer)) } {
            0.. => Ok(()),
            status => Err(self.refuse(index, "fi_send", status)),
        }
    }

    /// Sends a copy of `head` followed by `body`, which the NIC reads in place. It leaves from the
    /// endpoint for writes, and completes as a write does. Panics unless the profile
    /// [`sends_in_place`](crate::Profile::sends_in_place) and `head` has at most 32 bytes.
    ///
    /// # Safety
    /// As for [`Self::write`], with `body` as the source.
    pub unsafe fn send_in_place(
        &mut self,
        to: u64,
        head: &[u8],
        body: Local,
        note: T,
    ) -> Result<(), Refusal> {
        let Some((index, context, pointer)) = self.contexts.take(Role::Transfer) else {
            return Err(Refusal::Full);
        };
        context.note = note;
        context.chunk[..head.len()].copy_from_slice(head);
        let mut descriptors = [context.descriptor.0, body.descriptor.0];
        let parts = [
            sys::iovec { iov_base: context.chunk.for_nic(), iov_len: head.len() },
            sys::iovec { iov_base: body.address as *mut c_void, iov_len: body.len as usize },
        ];
        let (parts, descriptors) = (parts.as_ptr(), descriptors.as_mut_ptr());
        // SAFETY: each part is in the region of its descriptor: the head in the context's own buffer,
        // and the body by the caller's promise. The provider copies both lists during the call.
        match unsafe { call!(self.data, msg.sendv(parts, descriptors, 2, to, pointer)) } {
            0.. => Ok(()),
            status => Err(self.refuse(index, "fi_sendv", status)),
        }
    }

    /// Posts a write.
    ///
    /// # Safety
    /// `write.to` is from [`Self::insert`], and has not been removed. `write.from` lies in the open
    /// region of this rail that has its descriptor.
    #[inline]
    pub unsafe fn write(&mut self, write: Write, note: T) -> Result<(), Refusal> {
        // The cold arm builds its own copy of `write`. Passing the original would force that into
        // memory on the hot path too.
        let Write { to, from, at, data } = write;
        // SAFETY: by the caller's promise.
        unsafe {
            match data {
                Some(_) if self.profile.write_style == WriteStyle::Plain => {
                    self.write_plainly(write, note)
                }
                _ => self.write_with_care(Write { to, from, at, data }, note),
            }
        }
    }

    /// The immediate data of `write`, with its length in the upper half if the profile needs that.
    #[inline]
    fn cq_data(&self, write: &Write) -> u64 {
        let len = if self.profile.length_in_data { write.from.len } else { 0 };
        write.data.map_or(0, |data| u64::from(len) << 32 | u64::from(data))
    }

    /// # Safety
    /// As for [`Self::write`].
    #[inline(always)]
    unsafe fn write_plainly(&mut self, write: Write, note: T) -> Result<(), Refusal> {
        let data = self.cq_data(&write);
        // SAFETY: by the caller's promise.
        let post = |rail: &Self, context| unsafe { rail.post_writedata(write, data, context) };
        self.transfer("fi_writedata", note, post).map(drop)
    }

    /// # Safety
    /// As for [`Self::write`].
    #[inline]
    unsafe fn post_writedata(&self, write: Write, data: u64, context: *mut c_void) -> isize {
        let Write { to, from: Local { descriptor, address, len }, at, .. } = write;
        let (bytes, len) = (address as *const c_void, len as usize);
        // SAFETY: by the caller's promise. `open` has checked that the provider has this function.
        unsafe {
            call_known!(
                self.data,
                rma.writedata(bytes, len, descriptor.0, data, to, at.address, at.key, context)
            )
        }
    }

    /// Posts a write that has no immediate data, or whose [`WriteStyle`] works round a provider's bug.
    ///
    /// # Safety
    /// As for [`Self::write`].
    #[cold]
    #[inline(never)]
    unsafe fn write_with_care(&mut self, write: Write, note: T) -> Result<(), Refusal> {
        if write.data.is_none() {
            // A NIC's acknowledgement means delivery. A software protocol must be asked for delivery.
            let flags = if self.profile.direct { 0 } else { sys::FI_DELIVERY_COMPLETE };
            // SAFETY: by the caller's promise.
            return unsafe { self.write_with_flags(write, flags, note) };
        }
        if self.profile.write_style == WriteStyle::DataFollows {
            // SAFETY: by the caller's promise.
            return unsafe { self.write_in_two(write, note) };
        }
        if self.addresses.greeted.contains(&write.to) {
            // SAFETY: by the caller's promise.
            return unsafe { self.write_plainly(write, note) };
        }
        // `FI_DELIVERY_COMPLETE` makes the provider start its handshake, and refuse writes until
        // that ends.
        let flags = sys::FI_REMOTE_CQ_DATA | sys::FI_DELIVERY_COMPLETE;
        // SAFETY: by the caller's promise.
        unsafe { self.write_with_flags(write, flags, note) }?;
        self.addresses.greeted.insert(write.to);
        Ok(())
    }

    /// # Safety
    /// As for [`Self::write`].
    unsafe fn write_in_two(&mut self, write: Write, note: T) -> Result<(), Refusal> {
        let Write { to, from, at, .. } = write;
        let (bytes, len) = (from.address as *const c_void, from.len as usize);
        // SAFETY: by the caller's promise.
        let index = self.transfer("fi_write", note, |rail, context| unsafe {
            call!(
                rail.data,
                rma.write(bytes, len, from.descriptor.0, to, at.address, at.key, context)
            )
        })?;
        // These providers keep nothing in a context, so the two writes can share one. The second is
        // never retried: on a new connection it would announce bytes that were lost with the old one.
        let empty = Write { from: Local { len: 0, ..from }, ..write };
        // SAFETY: by the caller's promise. The context stays posted, since the first write holds it.
        let status = unsafe {
            self.post_writedata(empty, self.cq_data(&write), self.contexts.pointer(index))
        };
        let Context { parts, error, .. } = &mut self.contexts.all[index];
        match self.library.check("fi_writedata", status) {
            Ok(()) => *parts += 1,
            Err(refusal) => *error = Some(refusal.into()),
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::write`].
    unsafe fn write_with_flags(
        &mut self,
        write: Write,
        flags: u64,
        note: T,
    ) -> Result<(), Refusal> {
        let (Write { to, from, at, .. }, data) = (write, self.cq_data(&write));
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
            // SAFETY: by the caller's promise. The provider copies the message and its lists during
            // the call.
            unsafe { call!(rail.data, rma.writemsg(&raw const message, flags)) }
        })
        .map(drop)
    }

    /// Like [`Self::write`], but with `FI_MORE`, so that the doorbell waits for the next write. The
    /// caller must post that write at once. It is only for `efa-direct`.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn write_with_more(&mut self, write: Write, note: T) -> Result<(), Refusal> {
        // If no context is left for the next write, that cannot ring the doorbell, so this one must.
        let more = if self.contexts.has_two_idle(Role::Transfer) { sys::FI_MORE } else { 0 };
        let flags = more | if write.data.is_some() { sys::FI_REMOTE_CQ_DATA } else { 0 };
        // SAFETY: by the caller's promise.
        unsafe { self.write_with_flags(write, flags, note) }
    }

    /// Posts a read from `at` in the memory of `peer` into `to`.
    ///
    /// # Safety
    /// As for [`Self::write`], with `peer` as the address and `to` as the local bytes.
    pub unsafe fn read(
        &mut self,
        peer: u64,
        at: Remote,
        to: Local,
        note: T,
    ) -> Result<(), Refusal> {
        let (bytes, len) = (to.address as *mut c_void, to.len as usize);
        // SAFETY: by the caller's promise.
        self.transfer("fi_read", note, |rail, context| unsafe {
            call!(
                rail.data,
                rma.read(bytes, len, to.descriptor.0, peer, at.address, at.key, context)
            )
        })
        .map(drop)
    }

    /// Reads one byte and discards it, for the sake of the ordering that a read brings.
    ///
    /// # Safety
    /// As for [`Self::send`].
    pub unsafe fn touch(&mut self, peer: u64, at: Remote, note: T) -> Result<(), Refusal> {
        let sink = Local { descriptor: self.own, address: self.sink.for_nic() as u64, len: 1 };
        // SAFETY: the sink is in the region of that descriptor, and nothing reads it.
        unsafe { self.read(peer, at, sink, note) }
    }

    /// Takes back a packet's buffer, which a later [`Self::poll`] posts again.
    ///
    /// # Safety
    /// The packet came from this rail.
    #[inline]
    pub unsafe fn recycle(&mut self, packet: Packet) {
        self.repost(packet.context);
    }

    /// Posts as many of the idle receives as the provider takes.
    #[inline]
    pub(super) fn post_receives(&mut self) -> Result<(), Box<Error>> {
        while let Some((index, context, pointer)) = self.contexts.take(Role::Receive) {
            let (role, mut descriptor) = (context.role, context.descriptor.0);
            let (endpoint, chunk) = match role {
                Role::Receive => (self.control.as_ref().unwrap_or(&self.data), &context.chunk),
                _ => (&self.data, &self.sink),
            };
            let buffer = sys::iovec { iov_base: chunk.for_nic(), iov_len: chunk.len() };
            let message = sys::fi_msg {
                msg_iov: &raw const buffer,
                desc: &raw mut descriptor,
                iov_count: 1,
                addr: sys::FI_ADDR_UNSPEC,
                context: pointer,
                data: 0,
            };
            // The doorbell rings with the last receive for an endpoint, or with one that is refused.
            let has_more = self.profile.direct && self.contexts.next_receive() == Some(role);
            let flags = sys::FI_COMPLETION | if has_more { sys::FI_MORE } else { 0 };
            // SAFETY: the chunk is in the region of that descriptor. A packet's chunk is not handed out
            // before its completion, and nothing reads the sink. `open` has checked for this function.
            let status = unsafe { call_known!(endpoint, msg.recvmsg(&raw const message, flags)) };
            if status < 0 {
                let Refusal::Failed(error) = self.refuse(index, "fi_recv", status) else { break };
                return Err(error);
            }
        }
        Ok(())
    }

    /// Calls `post` with a context, which the operation keeps until it completes. Returns its index.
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

    /// Releases the context `index` of an operation that the provider has refused, and says why.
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
