//! One end of a connection.

use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;
use weft_fabric::Access;
use weft_protocol::net::{CommId, Endpoint, RecvId, RequestId};
use weft_protocol::{Buffer, MAX_GROUP, MAX_MESSAGE_BYTES};
use weft_status::Party;

use super::tenant::Tenant;
use crate::background;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{DmaBuf, MemoryHandle, MemoryKind, Message};
use crate::rails::{Owner, Rails, Wanted};
use crate::registration;

/// A send comm or a receive comm. Any thread may call it. Dropping it closes it.
pub struct Comm {
    tenant: Arc<Tenant>,
    owner: Owner,
    /// The first failure, which every later call repeats.
    failure: OnceLock<Error>,
}

impl Comm {
    pub(super) fn new(tenant: Arc<Tenant>, comm: CommId) -> Self {
        Self { owner: Owner { communicator: tenant.id, comm }, tenant, failure: OnceLock::new() }
    }

    /// Whether it came from `connect`.
    pub fn is_sender(&self) -> bool {
        matches!(self.owner.comm, CommId::Send(_))
    }

    /// Registers `len` bytes at `address`. Each call gives a handle of its own.
    ///
    /// # Safety
    /// The memory is of that kind, and stays valid until the handle is deregistered or this comm
    /// is dropped. While a request names a part of it, nothing else on the CPU uses that part.
    pub unsafe fn register(
        &self,
        address: u64,
        len: usize,
        kind: MemoryKind,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<MemoryHandle> {
        let access = if self.is_sender() { Access::Source } else { Access::Target };
        let wanted = Wanted { owner: Some(self.owner), address, len, access };
        let registered = self.tenant.with(|_, _| Ok(())).and_then(|()| {
            // SAFETY: by the caller's promise.
            unsafe { registration::register(&self.tenant.port, wanted, kind, dmabuf) }
        });
        let confirmed = registered.and_then(|handle| self.tenant.confirm(handle));
        confirmed.map_err(|error| self.tenant.explain(error))
    }

    /// When this returns, no transfer through `handle` touches the memory again.
    pub fn deregister(&self, handle: MemoryHandle) -> Result<()> {
        self.tenant.deregister(handle)
    }

    /// Starts a send, unless the receiver is not ready for it.
    #[inline]
    pub fn send(&self, message: &Message) -> Result<Option<RequestId>> {
        self.call(
            #[inline(always)]
            |endpoint, rails| {
                let CommId::Send(id) = self.owner.comm else {
                    return Err(Error::argument("this is a receive comm"));
                };
                if message.len > MAX_MESSAGE_BYTES as usize {
                    return Err(too_large(message.len));
                }
                let buffer = rails.registry.buffer(message, self.owner)?;
                Ok(endpoint.send(rails, id, buffer, message.tag)?)
            },
        )
    }

    /// Posts a group of at most [`MAX_GROUP`] buffers, unless there is no room for now.
    pub fn receive(&self, group: &[Message]) -> Result<Option<RequestId>> {
        self.call(|endpoint, rails| {
            let (id, buffers) = (self.receiver()?, self.buffers(rails, group)?);
            Ok(endpoint.receive(rails, id, &buffers)?)
        })
    }

    /// Like [`Self::receive`] for one buffer, as in every collective, with the loops compiled away.
    #[inline]
    pub fn receive_one(&self, message: &Message) -> Result<Option<RequestId>> {
        self.call(
            #[inline(always)]
            |endpoint, rails| {
                let id = self.receiver()?;
                let buffer = rails.registry.buffer(message, self.owner)?;
                Ok(endpoint.receive(rails, id, &[(buffer, message.tag)])?)
            },
        )
    }

    /// Makes what has been received into `group` visible to the GPU. `None` means that it already is.
    pub fn flush(&self, group: &[Message]) -> Result<Option<RequestId>> {
        self.call(|endpoint, rails| {
            let (id, buffers) = (self.receiver()?, self.buffers(rails, group)?);
            match buffers.iter().rfind(|(buffer, _)| !buffer.on_host()) {
                Some(&(buffer, _)) if self.tenant.flushes => Ok(endpoint.flush(rails, id, buffer)?),
                _ => Ok(None),
            }
        })
    }

    /// Whether `request` is done. If so its sizes go to `report`, and it is forgotten.
    #[inline(always)]
    pub fn test(&self, request: RequestId, report: impl FnMut(&[u32])) -> Result<bool> {
        self.call(
            #[inline(always)]
            |endpoint, rails| Ok(endpoint.test(rails, self.owner.comm, request, report)?),
        )
    }

    fn buffers(
        &self,
        rails: &mut Rails,
        group: &[Message],
    ) -> Result<ArrayVec<(Buffer, i32), MAX_GROUP>> {
        group
            .iter()
            .map(|message| Ok((rails.registry.buffer(message, self.owner)?, message.tag)))
            .collect()
    }

    #[inline]
    fn receiver(&self) -> Result<RecvId> {
        match self.owner.comm {
            CommId::Recv(id) => Ok(id),
            CommId::Send(_) => Err(Error::argument("this is a send comm")),
        }
    }

    #[inline]
    fn call<T>(&self, body: impl FnOnce(&mut Endpoint, &mut Rails) -> Result<T>) -> Result<T> {
        self.tenant.with(body).map_err(|error| self.explain(error))
    }

    #[cold]
    #[inline(never)]
    fn explain(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Argument {
            return self.tenant.explain(error);
        }
        let located = || {
            let peer =
                self.tenant.with(|endpoint, rails| Ok(endpoint.peer(rails, self.owner.comm)));
            let peer = peer.ok().flatten();
            let name = match &peer {
                Some(Party { host, rank: Some(rank), .. }) => format!("{host} (rank {rank})"),
                Some(Party { host, .. }) => host.clone(),
                None => "a peer".to_owned(),
            };
            let verb = if self.is_sender() { "sending to" } else { "receiving from" };
            let place = format!("{} {verb} {name}", self.tenant.port.place());
            self.tenant.record.explain(&error, place, peer)
        };
        self.failure.get_or_init(located).clone()
    }
}

#[cold]
fn too_large(len: usize) -> Error {
    Error::argument(format_args!("{len} bytes are more than the largest message, 1 GiB"))
}

impl Drop for Comm {
    fn drop(&mut self) {
        let mut is_waiting = false;
        self.tenant.tidy(|endpoint, _| is_waiting = endpoint.is_waiting(self.owner.comm));
        if is_waiting {
            background::on_abort();
        }
        self.tenant.deregister_all(Some(self.owner.comm));
        self.tenant.tidy(|endpoint, rails| endpoint.close(rails, self.owner.comm));
    }
}
