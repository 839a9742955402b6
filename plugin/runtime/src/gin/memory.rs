//! The protocol's [`Memory`]: the GPU thread, and the pinned buffers through which it stages data.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use weft_gpu::{Context, Fence, Job, Mover, MoverOptions, Pinned};
use weft_protocol::gin::{BLOCK_BYTES, BLOCKS, Memory};
use weft_protocol::{Buffer, Fault, MAX_EAGER_BYTES, NicError};
use weft_settings::Settings;

use crate::error::Result;
use crate::rails::order_stores;

/// How many hardware queues a context's streams share.
const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const BLOCKS_BYTES: usize = BLOCKS as usize * BLOCK_BYTES;

/// The unsafe calls below rest on the protocol's promises. It names only bytes of a live window,
/// and uses a block or a slot again only once the work on it has completed.
#[derive(Default)]
pub(super) struct Copier {
    gpu: Option<GpuSide>,
    retired: Retired,
}

/// Where a [`Copier`] leaves its GPU side when the port closes. To drop that waits for the GPU,
/// which must not happen under the port's lock.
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

/// Made for the first GPU window.
pub(super) struct GpuSide {
    /// First, so that its thread has ended before the staging memory goes.
    mover: Mover,
    /// The blocks, then the slots, and their size. `None` where the NICs reach the GPU themselves.
    staging: Option<(Pinned, usize)>,
    /// The number of the staging memory's registration, if large puts are pulled.
    pub region: u32,
}

impl GpuSide {
    /// With `staging_slots`, data is staged too. Without, only signals need the GPU thread.
    pub fn start(
        context: &Context,
        settings: &Settings,
        staging_slots: Option<usize>,
    ) -> Result<Self> {
        let gdrcopy = settings.gdrcopy.clone().unwrap_or_else(|| "libgdrapi.so.2".into());
        let options = MoverOptions {
            batch: settings.gin_signal_batch,
            gdrcopy: (!settings.disable_gdrcopy).then_some(gdrcopy),
        };
        let mover = Mover::start(context, options)?;
        let staging = staging_slots
            .map(|slots| BLOCKS_BYTES + slots * MAX_EAGER_BYTES)
            .map(|len| mover.pin(len).map(|pinned| (pinned, len)))
            .transpose()?;
        tracing::info!(
            "GIN: GPU windows are {}; signals go through {}",
            if staging.is_some() { "staged through host memory" } else { "written by the NICs" },
            if mover.signals_by_gdrcopy() { "GDRCopy" } else { "the CUDA driver" },
        );
        let needs_stream = staging.is_some() || !mover.signals_by_gdrcopy();
        if needs_stream && std::env::var(QUEUES).is_ok_and(|count| count.trim() == "1") {
            tracing::warn!(
                "GIN: with {QUEUES}=1, ncclWaitSignal blocks the GPU's only queue, which its signal needs, \
                 and hangs. Raise it, or avoid that call; kernels that wait for signals are not affected."
            );
        }
        Ok(Self { mover, staging, region: 0 })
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

    /// Once the fence has been waited for, no work that was given before touches `range` again.
    pub fn forget(&self, range: Range<u64>) -> Option<Fence> {
        self.gpu.as_ref().map(|gpu| gpu.mover.forget(range))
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

    fn add_on_gpu(&mut self, word: Buffer, value: u64) -> u64 {
        self.submit(Job::Add { address: word.slice(0, 8).address(), value })
    }

    fn add_on_host(&mut self, word: Buffer, value: u64) {
        let pointer = word.slice(0, 8).address() as *mut u64;
        assert!(word.on_host() && pointer.is_aligned(), "a signal is no word of host memory");
        // A kernel may be polling the signal, and must see the data first.
        order_stores();
        // SAFETY: it is an aligned word of a host window.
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
