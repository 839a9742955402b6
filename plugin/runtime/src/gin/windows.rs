//! Registering and deregistering windows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_fabric::{Access, Memory};
use weft_gpu::{Context, Driver, Fence};
use weft_protocol::{Buffer, Failure};

use super::loopback::Loopback;
use super::memory::{GpuSide, Retired};
use super::rank::Rank;
use crate::background::Source;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{DmaBuf, MemoryKind};
use crate::network::Network;
use crate::port::Port;
use crate::rails::Wanted;
use crate::{fork, registration};

/// How long a deregistration lets our own operations on the window finish, before it aborts.
const DRAIN: Duration = Duration::from_millis(500);

pub(super) struct Windows {
    network: Arc<Network>,
    port: Arc<Port<Rank>>,
    /// The application's CUDA context, since NCCL's GIN threads have none; or why there is none.
    context: Result<Context, String>,
    device: usize,
    /// Set once the GPU thread runs. It tells `weft status` when that thread is stuck.
    gpu_side: Option<Source>,
    retired: Retired,
    loopback: Loopback,
    by_number: BTreeMap<u32, Buffer>,
}

impl Windows {
    /// Captures the CUDA context of the calling thread.
    pub fn new(network: &Arc<Network>, device: usize, port: Arc<Port<Rank>>) -> Self {
        let context =
            network.driver().and_then(Driver::current_context).map_err(|error| error.to_string());
        let context =
            context.and_then(|context| context.ok_or_else(|| "none was current".to_owned()));
        Self {
            network: Arc::clone(network),
            port,
            context,
            device,
            gpu_side: None,
            loopback: Loopback::default(),
            retired: Retired::default(),
            by_number: BTreeMap::new(),
        }
    }

    /// # Safety
    /// The memory is of that kind, and stays valid until the window is deregistered or the port closes.
    pub unsafe fn register(
        &mut self,
        address: u64,
        len: usize,
        kind: Result<MemoryKind>,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<u32> {
        // SAFETY: by the caller's promise.
        let own = kind.and_then(|kind| unsafe { self.prepare(address, len, kind, dmabuf) });
        let number = self
            .port
            .with(|rank, rails| Ok(rank.group.add_window(rails, own.as_ref().ok().copied())?))?;
        let gathered = self.port.wait(|rank, _| Ok(!rank.group.is_gathering()?));
        let own = own?;
        let outcome =
            gathered.and_then(|()| self.port.with(|rank, _| Ok(rank.group.window_outcome()?)));
        outcome.inspect_err(|_| self.withdraw(number, own))?;
        self.by_number.insert(number, own);
        Ok(number)
    }

    pub fn declare_never_reset(&self, number: u32) {
        if let Some(own) = self.by_number.get(&number).filter(|own| !own.on_host()) {
            self.loopback.declare_never_reset(own.address()..own.address() + own.len());
        }
    }

    pub fn deregister(&mut self, number: u32) -> Result<()> {
        let unknown =
            || Error::argument("the window's handle is deregistered, or from another comm");
        let own = self.by_number.remove(&number).ok_or_else(unknown)?;
        self.withdraw(number, own);
        Ok(())
    }

    fn withdraw(&self, number: u32, own: Buffer) {
        if fork::is_child() {
            return;
        }
        let (deadline, mut is_removed, mut fence) = (Instant::now() + DRAIN, false, None);
        let drained = self.port.wait(|Rank { group, copier, .. }, rails| {
            group.check()?;
            is_removed = group.try_remove_window(number);
            if is_removed && group.registers(own) {
                // SAFETY: the window has been removed, so no operation of ours uses the region.
                // Closing it stops the writes of peers, which only a NIC makes.
                unsafe { rails.release(own.region()) };
            }
            if is_removed && !own.on_host() {
                fence = copier.forget(own.address()..own.address() + own.len());
            }
            Ok(is_removed || Instant::now() >= deadline)
        });
        if !is_removed {
            self.port.abort(drained.err().unwrap_or_else(|| Failure::Aborted.into()));
        }
        fence.into_iter().for_each(Fence::wait);
        self.retired.join();
        if !own.on_host() {
            self.loopback.remove(&(own.address()..own.address() + own.len()));
        }
    }

    /// Gets this rank's part of a window ready.
    ///
    /// # Safety
    /// As for [`Self::register`].
    unsafe fn prepare(
        &mut self,
        address: u64,
        len: usize,
        kind: MemoryKind,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Buffer> {
        let wanted = Wanted { owner: None, address, len, access: Access::Window };
        wanted.check()?;
        let (direct, pulls, slots) = self.port.with(|Rank { group, .. }, _| {
            Ok((group.is_direct(), group.pulls(), group.staging_slots()))
        })?;
        let (on_host, mut region) = (kind == MemoryKind::Host || len == 0, 0);
        let mut _entered = None;
        if !on_host {
            let context = self.context.as_ref().map_err(|why| {
                Error::new(ErrorKind::Usage, format_args!("a GPU window needs the CUDA context in which the GIN comm was made, but {why}"))
            })?;
            _entered = Some(context.enter()?);
            if !direct {
                check_gpu_memory(self.network.driver()?, address, len)?;
            }
            if self.gpu_side.is_none() {
                let nics = (&self.loopback, &self.network.devices[self.device].rails[..]);
                let mut gpu =
                    GpuSide::start(&self.network, context, (!direct).then_some(slots), nics)?;
                if pulls {
                    // SAFETY: the staging memory outlasts the rails.
                    gpu.region = unsafe {
                        self.register_for_pulls(
                            gpu.staging().address(),
                            gpu.staging().len() as usize,
                        )
                    }?;
                }
                let stopwatch = gpu.stopwatch.clone();
                self.port.tidy(|rank, _| rank.copier.install(gpu, self.retired.clone()));
                self.gpu_side = Some(Source::signals(&self.network, move || stopwatch.elapsed()));
            }
        }
        if direct {
            // SAFETY: by the caller's promise.
            let handle = unsafe { registration::register(&self.port, wanted, kind, dmabuf) }?;
            region = self.port.with(|_, rails| rails.registry.number(handle))?;
        } else if pulls && on_host {
            // SAFETY: by the caller's promise.
            region = unsafe { self.register_for_pulls(address, len) }?;
        }
        if let Some(gpu) = self.network.gpudirect().filter(|_| !on_host && self.loopback.is_open())
        {
            // SAFETY: by the caller's promise.
            let add = |memory: &Memory<'_>| unsafe { self.loopback.add(memory) };
            if let Err(error) = registration::by_any_way(gpu, (address, len), dmabuf, add) {
                log::info!("GIN: no NIC can copy to a window of {len} bytes: {error}");
            }
        }
        // SAFETY: by the caller's promise. The protocol drops the buffer when the window is removed.
        Ok(unsafe { Buffer::new(region, address, len as u64, on_host) })
    }

    /// Registers host memory for pulls, and returns the number of the registration.
    ///
    /// # Safety
    /// The range is host memory, and stays valid until the registration is released or the port closes.
    unsafe fn register_for_pulls(&self, address: u64, len: usize) -> Result<u32> {
        let wanted = Wanted { owner: None, address, len, access: Access::Pulled };
        // SAFETY: by the caller's promise.
        let handle = unsafe { registration::register(&self.port, wanted, MemoryKind::Host, None) }?;
        self.port.with(|_, rails| rails.registry.number(handle))
    }
}

/// Checks a window that will be staged. The driver copies across segments of any kind, so long as
/// all of the range is mapped.
fn check_gpu_memory(driver: &Driver, address: u64, len: usize) -> Result<()> {
    match driver.classify(address, len) {
        Ok(weft_gpu::Memory::Device(_) | weft_gpu::Memory::Host { pinned: true })
        | Err(weft_gpu::Error::Mixed { .. }) => Ok(()),
        Ok(weft_gpu::Memory::Managed) => Err(weft_gpu::Error::Managed { address }.into()),
        Ok(weft_gpu::Memory::Host { .. }) => Err(weft_gpu::Error::NotGpuMemory { address }.into()),
        Err(error) => Err(error.into()),
    }
}
