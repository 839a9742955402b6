//! The protocol's [`Memory`]: the GPU thread, and the pinned buffers through which it stages data.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use weft_fabric::NicInfo;
use weft_gpu::{Context, Fence, Job, Mover, MoverOptions, Pinned, Stopwatch};
use weft_protocol::gin::{BLOCK_BYTES, BLOCKS, Memory};
use weft_protocol::{Buffer, Fault, MAX_EAGER_BYTES, NicError};

use super::loopback::Loopback;
use crate::error::Result;
use crate::network::Network;
use crate::rails::order_stores;

/// A batch of the GPU thread that has taken this long is reported as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(3);
const BLOCKS_BYTES: usize = BLOCKS as usize * BLOCK_BYTES;

/// Carries out the protocol's work on memory. The unsafe calls below rest on two promises of the
/// protocol: it names only bytes of a live window, and reuses a block or a slot only once the work
/// on it has completed.
#[derive(Default)]
pub(super) struct Copier {
    gpu: Option<GpuSide>,
    retired: Retired,
    /// Whether the present batch has been reported as stuck.
    is_stuck: bool,
}

/// Where a [`Copier`] leaves its [`GpuSide`] when the port closes. Dropping a `GpuSide` waits for
/// the GPU, which must not happen under the port's lock.
#[derive(Clone, Default)]
pub(super) struct Retired(Arc<Mutex<Option<GpuSide>>>);

impl Retired {
    /// If the port has closed, waits until the GPU thread has ended.
    pub fn join(&self) {
        let gpu = self.0.lock().take();
        drop(gpu);
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        *self.retired.0.lock() = self.gpu.take();
    }
}

/// The GPU thread and its staging memory, which are made for the first GPU window.
pub(super) struct GpuSide {
    /// Declared first, so that its thread has ended before the staging memory is released.
    mover: Mover,
    /// The blocks followed by the slots, and their total size. `None` in a direct group.
    staging: Option<(Pinned, usize)>,
    /// The number of the staging memory's registration, if large puts are pulled.
    pub region: u32,
    pub stopwatch: Stopwatch,
}

impl GpuSide {
    /// Starts the GPU thread. It serves signals, and with `staging_slots` it stages data too. If
    /// the `nics` can make its copies, `loopback` is opened on them.
    pub fn start(
        network: &Network,
        context: &Context,
        staging_slots: Option<usize>,
        (loopback, nics): (&Loopback, &[Arc<NicInfo>]),
    ) -> Result<Self> {
        let settings = &network.settings;
        let gdrcopy = settings.gdrcopy.clone().unwrap_or_else(|| "libgdrapi.so.2".into());
        let options = MoverOptions {
            batch: settings.gin_signal_batch,
            gdrcopy: (!settings.disable_gdrcopy).then_some(gdrcopy),
            warns_of_hangs: !settings.disable_gin_hang_warning,
        };
        let mover = Mover::start_with(context, options, Some(Box::new(loopback.clone())))?;
        let staging = staging_slots
            .map(|slots| BLOCKS_BYTES + slots * MAX_EAGER_BYTES)
            .map(|len| mover.pin(len).map(|pinned| (pinned, len)))
            .transpose()?;
        // The NIC is opened even with GDRCopy, for any page that GDRCopy cannot map.
        if settings.gin_loopback && network.gpudirect.is_some() {
            let staged = staging.as_ref().map(|(it, len)| it.address()..it.address() + *len as u64);
            // SAFETY: pinned memory is never unmapped.
            if let Err(error) = unsafe { loopback.open(network, nics, mover.scratch(), staged) } {
                log::info!("GIN: no NIC can copy for the GPU thread: {error}");
            }
        }
        let copier = if loopback.is_open() { "a NIC" } else { "the CUDA driver" };
        let data = match staging {
            Some(_) => format!("staged through host memory by {copier}"),
            None => "written by the NICs".to_owned(),
        };
        let signals = if mover.signals_by_gdrcopy() { "GDRCopy" } else { copier };
        log::info!("GIN: GPU windows are {data}; signals go through {signals}");
        Ok(Self { stopwatch: mover.stopwatch(), mover, staging, region: 0 })
    }

    pub fn staging(&self) -> Buffer {
        let (pinned, len) = self.staging.as_ref().expect("a direct group stages nothing");
        // SAFETY: that much host memory is pinned, and stays so until the group's port has closed.
        unsafe { Buffer::new(self.region, pinned.address(), *len as u64, true) }
    }
}

impl Copier {
    pub fn install(&mut self, gpu: GpuSide, retired: Retired) {
        (self.gpu, self.retired) = (Some(gpu), retired);
    }

    /// Returns a fence, after which no work that has been submitted touches `range` again.
    pub fn forget(&self, range: Range<u64>) -> Option<Fence> {
        self.gpu.as_ref().map(|gpu| gpu.mover.forget(range))
    }

    /// Says once that a batch is stuck, and once that it has ended after all.
    pub fn watch(&mut self) {
        let waited = self.gpu.as_ref().and_then(|gpu| gpu.stopwatch.elapsed());
        let is_stuck = waited.is_some_and(|waited| waited >= STUCK_AFTER);
        match (std::mem::replace(&mut self.is_stuck, is_stuck), is_stuck) {
            (false, true) => log::warn!(
                "GIN: a batch of signals and copies has been stuck for {STUCK_AFTER:?}. If it goes through the \
                 CUDA driver, it is probably behind the kernel that waits for it, and the job has hung. The usual \
                 causes are a kernel's first launch (set CUDA_MODULE_LOADING=EAGER), freeing GPU memory, and \
                 CUDA_DEVICE_MAX_CONNECTIONS=1"
            ),
            (true, false) => log::info!("GIN: the batch that was stuck has ended"),
            _ => {}
        }
    }

    fn gpu(&self) -> &GpuSide {
        self.gpu.as_ref().expect("the GPU thread starts before the first GPU window is made")
    }

    fn submit(&self, job: Job) -> u64 {
        // SAFETY: both sides are valid until the job completes, or a deregistration has waited for it.
        unsafe { self.gpu().mover.submit(job) }
    }
}

impl Memory for Copier {
    fn download(&mut self, from: Buffer, block: u16) -> u64 {
        let to = self.block(block).slice(0, from.len());
        self.submit(Job::Download {
            from: from.address(),
            to: to.address(),
            len: from.len() as u32,
        })
    }

    fn block(&self, block: u16) -> Buffer {
        self.gpu().staging().slice(u64::from(block) * BLOCK_BYTES as u64, BLOCK_BYTES as u64)
    }

    fn slots(&mut self, first: usize, len: u64) -> Buffer {
        self.gpu().staging().slice((BLOCKS_BYTES + first * MAX_EAGER_BYTES) as u64, len)
    }

    fn upload(&mut self, from: Buffer, to: Buffer) -> u64 {
        let (len, to) = (from.len(), to.slice(0, from.len()).address());
        self.submit(Job::Upload { from: from.address(), to, len: len as u32 })
    }

    fn add_on_gpu(&mut self, sender: usize, word: Buffer, value: u64) -> u64 {
        self.submit(Job::Add { address: word.slice(0, 8).address(), value, sender: sender as u32 })
    }

    fn add_on_host(&mut self, word: Buffer, value: u64) {
        let pointer = word.slice(0, 8).address() as *mut u64;
        assert!(word.on_host() && pointer.is_aligned(), "a signal is no word of host memory");
        // A kernel may be polling the signal, and must see the data first.
        order_stores();
        // SAFETY: the assertion has shown an aligned word of host memory, and its window is live.
        unsafe { AtomicU64::from_ptr(pointer) }.fetch_add(value, Ordering::Release);
    }

    #[inline]
    fn completed(&mut self) -> Result<u64, NicError> {
        let completed = self.gpu.as_ref().map_or(Ok(0), |gpu| gpu.mover.completed());
        completed.map_err(|error| NicError {
            text: format!("the GPU thread: {error}").into(),
            fault: Fault::Local,
        })
    }
}
