//! Registering and deregistering windows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_fabric::Access;
use weft_gpu::{Context, Driver, Fence};
use weft_protocol::group::Extent;

use super::memory::{GpuSide, Retired};
use super::{Comm, Rank};
use crate::port::{Rails, Wanted};
use crate::{DmaBuf, Error, ErrorKind, MemoryKind, Network, Result};

/// How long a deregistration lets our own operations on the window finish, before it aborts.
const DRAIN: Duration = Duration::from_millis(500);

pub(super) struct Windows {
    network: Arc<Network>,
    /// The application's, since NCCL's GIN threads have none; or why there is none.
    context: Result<Context, String>,
    has_gpu_side: bool,
    retired: Retired,
    by_number: BTreeMap<u32, Extent>,
}

impl Windows {
    /// Captures the CUDA context of the calling thread.
    pub fn new(network: &Arc<Network>) -> Self {
        let context =
            network.driver().and_then(Driver::current_context).map_err(|error| error.to_string());
        let context =
            context.and_then(|context| context.ok_or_else(|| "none was current".to_owned()));
        Self {
            network: Arc::clone(network),
            context,
            has_gpu_side: false,
            retired: Retired::default(),
            by_number: BTreeMap::new(),
        }
    }
}

impl Comm {
    /// Makes a window of `len` bytes at `address` and the other ranks' parts, and gives its number.
    /// It returns when all have called it, and fails on all if it does on one: so a call that is
    /// already known to be wrong comes here too, with that error for its `kind`.
    ///
    /// # Safety
    /// The memory is of that kind, and stays valid until the window is deregistered or this comm is
    /// dropped. Other ranks may read and write it at any time.
    pub unsafe fn register(
        &self,
        address: u64,
        len: usize,
        kind: Result<MemoryKind>,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<u32> {
        self.check()?;
        let mut windows = self.windows.lock();
        let own = kind.and_then(|kind| {
            // SAFETY: by the caller's promise.
            unsafe { self.prepare(&mut windows, address, len, kind, dmabuf) }
        });
        let number = self
            .call(|rank, rails| Ok(rank.group.add_window(rails, own.as_ref().ok().copied())?))?;
        let gathered = self.finish_gather();
        let own = own?;
        windows.by_number.insert(number, own);
        let outcome = gathered
            .and_then(|()| self.owner.port.with(|rank, _| Ok(rank.group.window_outcome()?)));
        outcome.map(|()| number).inspect_err(|_| self.withdraw(&mut windows, number))
    }

    /// When this returns, nothing touches the window's memory again. It does not wait for peers.
    /// It waits for the copies that the GPU has been given, but not under the port's lock.
    pub fn deregister(&self, number: u32) -> Result<()> {
        let mut windows = self.windows.lock();
        if !windows.by_number.contains_key(&number) {
            return Err(Error::argument(
                "the window's handle is deregistered, or from another comm",
            ));
        }
        self.withdraw(&mut windows, number);
        Ok(())
    }

    fn withdraw(&self, windows: &mut Windows, number: u32) {
        let Some(own) = windows.by_number.remove(&number) else { return };
        if crate::housekeeping::is_forked_child() {
            return;
        }
        let (deadline, mut removed, mut fence) = (Instant::now() + DRAIN, false, None);
        let _ = self.wait(|rank, rails| {
            rank.group.check()?;
            removed = rank.remove_if_idle(rails, number, own);
            if removed && !own.on_host {
                fence = rank.copier.forget(own.address..own.address + own.len);
            }
            Ok(removed || Instant::now() >= deadline)
        });
        if !removed {
            self.owner.port.abort();
        }
        fence.into_iter().for_each(Fence::wait);
        windows.retired.join();
    }

    /// Gets this rank's part of a window ready.
    ///
    /// # Safety
    /// As for [`Self::register`].
    unsafe fn prepare(
        &self,
        windows: &mut Windows,
        address: u64,
        len: usize,
        kind: MemoryKind,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Extent> {
        let wanted = Wanted { owner: None, address, len, access: Access::Window };
        wanted.check()?;
        let (direct, slots) =
            self.call(|rank, _| Ok((rank.group.is_direct(), rank.group.staging_slots())))?;
        let mut own = Extent {
            region: 0,
            address,
            len: len as u64,
            on_host: kind == MemoryKind::Host || len == 0,
        };
        let mut _entered = None;
        if !own.on_host {
            let context = windows.context.as_ref().map_err(|why| {
                Error::new(ErrorKind::Usage, format_args!("a GPU window needs the CUDA context in which the GIN comm was made, but {why}"))
            })?;
            _entered = Some(context.enter()?);
            if !direct {
                check_gpu_memory(windows.network.driver()?, address, len)?;
            }
            if !windows.has_gpu_side {
                let gpu =
                    GpuSide::start(context, &windows.network.settings, (!direct).then_some(slots))?;
                self.owner.port.tidy(|rank, _| rank.copier.install(gpu, windows.retired.clone()));
                windows.has_gpu_side = true;
            }
        }
        if direct {
            // SAFETY: by the caller's promise.
            let handle = unsafe { self.owner.port.register(wanted, kind, dmabuf) }?;
            own.region = self.call(|_, rails| rails.registry.number(handle))?;
        }
        Ok(own)
    }
}

impl Rank {
    fn remove_if_idle(&mut self, rails: &mut Rails, number: u32, own: Extent) -> bool {
        self.group.retire_window(number);
        if self.group.is_using(number) {
            return false;
        }
        self.group.remove_window(number);
        if self.group.is_direct() {
            // SAFETY: nothing of ours uses it, and closing it stops a NIC's own writes from peers.
            unsafe { rails.release(own.region) };
        }
        true
    }
}

/// The driver copies across segments of any kind, so long as all of the range is mapped.
fn check_gpu_memory(driver: &Driver, address: u64, len: usize) -> Result<()> {
    match driver.classify(address, len) {
        Ok(weft_gpu::Memory::Device(_) | weft_gpu::Memory::Host { pinned: true })
        | Err(weft_gpu::Error::Mixed { .. }) => Ok(()),
        Ok(weft_gpu::Memory::Managed) => Err(weft_gpu::Error::Managed { address }.into()),
        Ok(weft_gpu::Memory::Host { .. }) => Err(weft_gpu::Error::NotGpuMemory { address }.into()),
        Err(error) => Err(error.into()),
    }
}
