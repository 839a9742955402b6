//! Registering memory on a port. CUDA is called outside the port's lock, unless checksums are on.

use std::os::fd::AsFd;
use std::sync::Once;

use rustix::process::{Resource, getrlimit};
use weft_fabric::{Memory, Source};

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{DmaBuf, MemoryHandle, MemoryKind};
use crate::network::GpuDirect;
use crate::port::{Machine, Port};
use crate::rails::{Backing, Region, Wanted};

/// Registers memory, and returns a new handle on a region that is either new or shared.
///
/// # Safety
/// The memory is of that kind, and stays valid until the handle is released or the port is closed.
pub(crate) unsafe fn register<M: Machine>(
    port: &Port<M>,
    wanted: Wanted,
    kind: MemoryKind,
    dmabuf: Option<DmaBuf<'_>>,
) -> Result<MemoryHandle> {
    wanted.check()?;
    port.with(|_, rails| {
        let gpu = port.gpudirect.as_ref().filter(|_| kind == MemoryKind::Gpu);
        if let Some((checksums, gpu)) = rails.checksums.as_mut().zip(gpu)
            && let Some(context) = gpu.context_of(wanted.address)
        {
            checksums.expect_gpu(&context)?;
        }
        rails.registry.check_room()
    })?;
    if wanted.len == 0 {
        return port.with(|_, rails| {
            Ok(rails.registry.add(wanted, Backing::Unknown { on_host: true }, Region::default()))
        });
    }
    let registration = Registration { port, wanted };
    match (kind, dmabuf, &port.gpudirect) {
        (MemoryKind::Host, None, _) => {
            registration.share_or(Backing::Host, |backing| registration.open(backing, Source::Host))
        }
        (MemoryKind::Gpu, None, Some(gpu)) => registration.gpu_by_address(gpu),
        (_, Some(dmabuf), Some(gpu)) if gpu.dmabuf => registration.by_dmabuf(gpu, kind, dmabuf),
        (_, Some(_), _) => Err(Error::argument(format_args!("{} takes no DMA-BUF", port.device))),
        (MemoryKind::Gpu, None, None) => Err(Error::argument(format_args!(
            "{} takes no GPU memory, since GPUDirect is off",
            port.device
        ))),
    }
}

/// Calls `register` with each way in which a NIC may take GPU memory, until one works: the `dmabuf`
/// if there is one, and otherwise our own DMA-BUF and then the address. The memory's context must
/// be current.
pub(crate) fn by_any_way<T>(
    gpu: &GpuDirect,
    (address, len): (u64, usize),
    dmabuf: Option<DmaBuf<'_>>,
    mut register: impl FnMut(&Memory<'_>) -> Result<T>,
) -> Result<T> {
    let mut register = |source: Source<'_>| register(&Memory { address, len, source });
    if let Some(DmaBuf { fd, offset }) = dmabuf {
        let ordinal = gpu.driver.current_context()?.map(|context| context.ordinal()).transpose()?;
        return register(Source::DmaBuf { ordinal, fd, offset });
    }
    let weft_gpu::Prepared { memory, access } = gpu.driver.prepare(address, len, gpu.dmabuf)?;
    let by_address = Source::Gpu { ordinal: memory.ordinal };
    let weft_gpu::Access::DmaBuf(ours) = access else { return register(by_address) };
    let (ordinal, fd) = (Some(memory.ordinal), ours.fd.as_fd());
    register(Source::DmaBuf { ordinal, fd, offset: ours.offset })
        .or_else(|refusal| register(by_address).or(Err(refusal)))
}

/// A call of [`register`], whose caller has vouched for the memory.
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

    /// Registers GPU memory that came with no DMA-BUF: by one that we export, or else by address.
    fn gpu_by_address(&self, gpu: &GpuDirect) -> Result<MemoryHandle> {
        let Wanted { address, len, .. } = self.wanted;
        let backing = match gpu.driver.classify(address, len)? {
            weft_gpu::Memory::Device(memory) => {
                Backing::Gpu { identity: memory.identity, exported_by_nccl: false }
            }
            // `prepare`, below, reports what is wrong with such memory.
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
                    log::info!(
                        "registering GPU memory by address, which needs a peer-memory driver unless \
                         libfabric can make a DMA-BUF of it: {why}"
                    )
                });
            }
            let opened = self.open(backing, Source::Gpu { ordinal: memory.ordinal });
            opened.map_err(|error| error.at(format_args!("not by DMA-BUF ({why}), nor by address")))
        })
    }

    /// Registers memory by the DMA-BUF that NCCL has exported. NCCL closes the descriptor afterwards.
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
                // The range may mix GPU and host segments. The DMA-BUF says all that the NIC needs.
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
            log::debug!("{}: registering {len} bytes by NCCL's DMA-BUF", self.port.device);
            self.open(backing, Source::DmaBuf { ordinal, fd, offset })
        })
    }

    /// Registers the memory on every rail, or on none.
    fn open(&self, backing: Backing, source: Source<'_>) -> Result<MemoryHandle> {
        let Wanted { address, len, access, .. } = self.wanted;
        self.port.with(|_, rails| {
            let mut region = Region { len, ..Region::default() };
            for index in 0..rails.set.len() {
                let registered = rails.set.with(index, |rail| {
                    // SAFETY: the memory is valid until `deregister`, which aborts if an operation on
                    // it has not ended.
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
                            rails.set.name(index),
                            len,
                            source,
                            Some(rails.registry.registered_bytes),
                            &error,
                        );
                        // SAFETY: the region has no handle yet, so no operation or peer can be
                        // using it.
                        unsafe { rails.close_region(&region) };
                        return Err(error);
                    }
                }
            }
            Ok(rails.registry.add(self.wanted, backing, region))
        })
    }
}

/// The error for a failed registration. `total` is how many bytes the communicator has registered.
pub(crate) fn failure(
    nic: &str,
    len: usize,
    source: Source<'_>,
    total: Option<u64>,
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
    let total =
        total.map(|total| format!("the communicator has {total} bytes registered in total, and "));
    let total = total.unwrap_or_default();
    Error::new(
        ErrorKind::System,
        format_args!(
            "cannot register {len} bytes of {kind} on {nic}: {error}; {total}the memlock limit is {limit}{hint}"
        ),
    )
}
