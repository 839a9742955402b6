//! Registering and deregistering memory on a port. CUDA is called outside the port's lock.

use std::os::fd::AsFd;
use std::sync::Once;

use rustix::process::{Resource, getrlimit};
use weft_fabric::{Memory, Source};
use weft_gpu::Fence;
use weft_protocol::ConnectionId;

use super::checksum::Checksums;
use super::registry::{Backing, Region};
use super::{Machine, MemoryHandle, Port, Rails, Wanted};
use crate::{DmaBuf, Error, ErrorKind, GpuDirect, MemoryKind, Result, housekeeping};

impl<M: Machine> Port<M> {
    /// # Safety
    /// As for [`crate::Comm::register`].
    pub unsafe fn register(
        &self,
        wanted: Wanted,
        kind: MemoryKind,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<MemoryHandle> {
        wanted.check()?;
        self.with(|_, rails| {
            let gpu = self.gpudirect.as_ref().filter(|_| kind == MemoryKind::Gpu);
            if let Some((checksums, gpu)) = rails.checksums.as_mut().zip(gpu)
                && let Some(context) = gpu.context_of(wanted.address)
            {
                checksums.expect_gpu(&context)?;
            }
            rails.registry.check_room()
        })?;
        if wanted.len == 0 {
            return self.with(|_, rails| {
                Ok(rails.registry.add(
                    wanted,
                    Backing::Unknown { on_host: true },
                    Region::default(),
                ))
            });
        }
        let registration = Registration { port: self, wanted };
        match (kind, dmabuf, &self.gpudirect) {
            (MemoryKind::Host, None, _) => registration
                .share_or(Backing::Host, |backing| registration.open(backing, Source::Host)),
            (MemoryKind::Gpu, None, Some(gpu)) => registration.gpu_by_address(gpu),
            (_, Some(dmabuf), Some(gpu)) if gpu.dmabuf => registration.by_dmabuf(gpu, kind, dmabuf),
            (_, Some(_), _) => {
                Err(Error::argument(format_args!("{} takes no DMA-BUF", self.device)))
            }
            (MemoryKind::Gpu, None, None) => Err(Error::argument(format_args!(
                "{} takes no GPU memory, since GPUDirect is off",
                self.device
            ))),
        }
    }
}

impl Port {
    pub fn deregister(&self, handle: MemoryHandle) -> Result<()> {
        if housekeeping::is_forked_child() {
            return Ok(());
        }
        let mut fence = None;
        let released = self.with(|endpoint, rails| {
            let number = rails.registry.number(handle)?;
            fence = rails.checksums.as_ref().and_then(Checksums::fence);
            let idle = !endpoint.is_using(number);
            if idle {
                // SAFETY: nothing uses it.
                unsafe { rails.release(number) };
            }
            Ok(idle)
        });
        fence.into_iter().for_each(Fence::wait);
        match released {
            Ok(false) => self.abort(),
            Err(error) if error.kind() == ErrorKind::Argument => return Err(error),
            // If the port is closed, that has released everything.
            Ok(true) | Err(_) => {}
        }
        Ok(())
    }

    /// Deregisters what a comm that is closing has left.
    pub fn deregister_all(&self, owner: ConnectionId) {
        while !housekeeping::is_forked_child()
            && let Ok(Some(handle)) = self.with(|_, rails| Ok(rails.registry.first_of(owner)))
        {
            let _ = self.deregister(handle);
        }
    }
}

/// A call of [`Port::register`], whose caller has vouched for the memory.
struct Registration<'a, M> {
    port: &'a Port<M>,
    wanted: Wanted,
}

impl<M: Machine> Registration<'_, M> {
    fn share_or(
        &self,
        backing: Backing,
        open: impl FnOnce(Backing) -> Result<MemoryHandle>,
    ) -> Result<MemoryHandle> {
        let shared = self.port.with(|_, rails| Ok(rails.registry.share(self.wanted, &backing)))?;
        shared.map_or_else(|| open(backing), Ok)
    }

    /// GPU memory that came with no DMA-BUF. It gets one of ours where that works.
    fn gpu_by_address(&self, gpu: &GpuDirect) -> Result<MemoryHandle> {
        let Wanted { address, len, .. } = self.wanted;
        let backing = match gpu.driver.classify(address, len)? {
            weft_gpu::Memory::Device(memory) => {
                Backing::Gpu { identity: memory.identity, exported_by_nccl: false }
            }
            // `prepare` says what is wrong with it.
            _ => Backing::Unknown { on_host: false },
        };
        self.share_or(backing, |backing| {
            let weft_gpu::Prepared { memory, access } =
                gpu.driver.prepare(address, len, gpu.dmabuf)?;
            let why = match access {
                weft_gpu::Access::DmaBuf(ours) => {
                    let source = Source::DmaBuf {
                        ordinal: Some(memory.ordinal),
                        fd: ours.fd.as_fd(),
                        offset: ours.offset,
                    };
                    match self.open(backing.clone(), source) {
                        Ok(handle) => return Ok(handle),
                        Err(error) => error.to_string(),
                    }
                }
                weft_gpu::Access::Address(why) => why.to_string(),
            };
            if gpu.dmabuf {
                static SAID: Once = Once::new();
                SAID.call_once(|| {
                    tracing::info!(
                        "registering GPU memory by address, which needs a peer-memory driver unless \
                         libfabric can make a DMA-BUF of it: {why}"
                    )
                });
            }
            let opened = self.open(backing, Source::Gpu { ordinal: memory.ordinal });
            opened.map_err(|error| error.at(format_args!("not by DMA-BUF ({why}), nor by address")))
        })
    }

    /// Memory that NCCL has exported. It closes the descriptor when we return.
    fn by_dmabuf(
        &self,
        gpu: &GpuDirect,
        kind: MemoryKind,
        DmaBuf { fd, offset }: DmaBuf<'_>,
    ) -> Result<MemoryHandle> {
        let Wanted { address, len, .. } = self.wanted;
        let (backing, ordinal) = match kind {
            MemoryKind::Host => (Backing::Unknown { on_host: true }, None),
            MemoryKind::Gpu => match gpu.driver.classify(address, len) {
                Ok(weft_gpu::Memory::Device(memory)) => (
                    Backing::Gpu { identity: memory.identity, exported_by_nccl: true },
                    Some(memory.ordinal),
                ),
                // It may mix segments of GPU and host. The DMA-BUF says all that the NIC needs.
                _ => {
                    let current = gpu
                        .driver
                        .current_context()?
                        .map(|context| context.ordinal())
                        .transpose()?;
                    (Backing::Unknown { on_host: false }, Some(current.unwrap_or(0)))
                }
            },
        };
        self.share_or(backing, |backing| {
            tracing::debug!("{}: registering {len} bytes by NCCL's DMA-BUF", self.port.device);
            self.open(backing, Source::DmaBuf { ordinal, fd, offset })
        })
    }

    /// Registers the memory on every rail, or on none.
    fn open(&self, backing: Backing, source: Source<'_>) -> Result<MemoryHandle> {
        let Wanted { address, len, access, .. } = self.wanted;
        self.port.with(|_, rails| {
            let mut region = Region { len, ..Region::default() };
            for index in 0..rails.bank.len() {
                let registered = rails.bank.with(index, |rail| {
                    // SAFETY: the memory is valid until `deregister`, which closes the rails if an
                    // operation on it has not ended.
                    let id = unsafe { rail.register(&Memory { address, len, source }, access) }?;
                    Ok((id, rail.descriptor(id), rail.remote(id)))
                });
                match registered {
                    Ok((id, descriptor, remote)) => {
                        region.descriptors.push(descriptor);
                        region.on_rail.push(id);
                        region.keys.push(remote.key);
                        region.to_remote = remote.address.wrapping_sub(address);
                    }
                    Err(error) => {
                        let error = failure(
                            rails.bank.name(index),
                            len,
                            source,
                            rails.registry.registered_bytes,
                            &error,
                        );
                        // SAFETY: nothing has been able to name it.
                        unsafe { rails.close_region(&region) };
                        return Err(error);
                    }
                }
            }
            Ok(rails.registry.add(self.wanted, backing, region))
        })
    }
}

impl Rails {
    /// Forgets the handle that has this number, and closes its region if no other shares that.
    ///
    /// # Safety
    /// No operation through that handle is in flight.
    pub unsafe fn release(&mut self, number: u32) {
        if let Some(region) = self.registry.remove(number) {
            // SAFETY: that was its last handle, and each was idle when it went.
            unsafe { self.close_region(&region) };
        }
    }

    /// # Safety
    /// No operation on the region is in flight.
    unsafe fn close_region(&mut self, region: &Region) {
        for (index, &id) in region.on_rail.iter().enumerate() {
            // SAFETY: by the caller's promise.
            self.bank.with(index, |rail| unsafe { rail.deregister(id) });
        }
    }
}

fn failure(
    nic: &str,
    len: usize,
    source: Source<'_>,
    total: u64,
    error: &weft_fabric::Error,
) -> Error {
    let kind = match source {
        Source::Host => "host memory",
        Source::Gpu { .. } => "GPU memory",
        Source::DmaBuf { .. } => "a DMA-BUF",
    };
    let limit = getrlimit(Resource::Memlock).current;
    let hint = if limit.is_some() && error.is_exhaustion() {
        ", so try `ulimit -l unlimited`"
    } else {
        ""
    };
    let limit = limit.map_or("unlimited".to_owned(), |bytes| format!("{bytes} bytes"));
    Error::new(
        ErrorKind::System,
        format_args!(
            "cannot register {len} bytes of {kind} on {nic}: {error}; the communicator has \
             {total} bytes registered in total, and the memlock limit is {limit}{hint}"
        ),
    )
}
