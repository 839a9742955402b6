//! The GIN progress thread, which moves staged data and signals into GPU memory.
//!
//! A kernel may be spinning until these jobs are done, so nothing here waits for the device. The
//! thread copies through a NIC where it can, and otherwise through one non-blocking stream of its
//! own. Pinned memory is never unpinned.

mod adds;
mod batch;
mod copies;
mod gdrcopy;
mod pinned;
mod stopwatch;
mod stream;
mod tickets;
mod worker;

use std::cell::Cell;
use std::convert::Infallible;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic;
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender};

use self::batch::Batch;
pub use self::copies::Loopback;
pub use self::pinned::Pinned;
pub use self::stopwatch::Stopwatch;
pub(crate) use self::stream::Stream;
pub use self::stream::{Direction, Transfer};
use self::worker::{Message, Progress};
use crate::{Context, Result};

/// How a [`Mover`] works.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MoverOptions {
    /// The most jobs that share their waits for the GPU. With 1 (or 0), each job waits by itself.
    pub batch: usize,
    /// The GDRCopy library to try for signals, by path or by file name.
    pub gdrcopy: Option<PathBuf>,
    /// Whether to warn, once in a process, when a job has to go through the driver.
    pub warns_of_hangs: bool,
}

impl Default for MoverOptions {
    fn default() -> Self {
        Self { batch: 1024, gdrcopy: None, warns_of_hangs: false }
    }
}

/// One piece of work for a [`Mover`].
///
/// Jobs that touch the same bytes take effect in order, and an add becomes visible only after every
/// earlier copy has landed. The adds of one sender become visible in order, though several adds to
/// one word may appear at once.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Copies from pinned host memory to the GPU.
    Upload { from: u64, to: u64, len: u32 },
    /// Copies from the GPU to pinned host memory.
    Download { from: u64, to: u64, len: u32 },
    /// Adds to an aligned 64-bit word on the GPU, with wrapping. It is atomic among the movers of
    /// one GPU in this process, but not against a kernel's stores.
    Add { address: u64, value: u64, sender: u32 },
}

/// A point in a [`Mover`]'s queue. It does not borrow the mover, so a caller can release the lock
/// that guards the mover before it waits.
#[must_use = "jobs may touch their memory until the fence has been waited for"]
#[derive(Debug)]
pub struct Fence(Receiver<Infallible>);

impl Fence {
    /// Returns once every job before the fence has finished or failed, so that none can touch
    /// memory. There is no timeout, since a copy that the GPU has been given cannot be cancelled.
    pub fn wait(self) {
        let _ = self.0.recv();
    }
}

/// A thread that applies [`Job`]s in one CUDA context. Dropping the mover finishes the jobs and
/// joins the thread.
#[derive(Debug)]
pub struct Mover {
    context: Context,
    queue: Sender<Message>,
    /// The number of jobs submitted. The `Cell` keeps threads from sharing the mover, since tickets
    /// would then not follow the queue's order.
    submitted: Cell<u64>,
    progress: Arc<Progress>,
    thread: Option<JoinHandle<()>>,
    by_gdrcopy: bool,
    scratch: Range<u64>,
}

impl Mover {
    /// Starts the thread. If GDRCopy cannot be used, that is logged and the driver serves instead.
    pub fn start(context: &Context, options: MoverOptions) -> Result<Self> {
        Self::start_with(context, options, None)
    }

    /// Like [`Self::start`], but copies through `nic` where that reaches the GPU memory. The NIC
    /// must also reach the jobs' host memory and [`Self::scratch`].
    pub fn start_with(
        context: &Context,
        options: MoverOptions,
        nic: Option<Box<dyn Loopback>>,
    ) -> Result<Self> {
        let batch = context.within(|| Batch::new(context, &options, nic))?;
        let (by_gdrcopy, scratch) = (batch.by_gdrcopy(), batch.scratch());
        let (queue, messages) = crossbeam_channel::unbounded();
        let progress = Arc::<Progress>::default();
        let thread =
            worker::spawn(context.clone(), batch, options.batch, messages, progress.clone())?;
        let (context, submitted, thread) = (context.clone(), Cell::new(0), Some(thread));
        Ok(Self { context, queue, submitted, progress, thread, by_gdrcopy, scratch })
    }

    /// The host memory through which the words of adds are read and stored. It is never unmapped.
    pub fn scratch(&self) -> Range<u64> {
        self.scratch.clone()
    }

    /// A stopwatch that runs while the thread works on a batch.
    pub fn stopwatch(&self) -> Stopwatch {
        self.progress.stopwatch.clone()
    }

    /// Whether adds go through GDRCopy, wherever it can map the word.
    pub fn signals_by_gdrcopy(&self) -> bool {
        self.by_gdrcopy
    }

    /// Queues a job and returns its ticket, counting from 1. Neither waits nor calls CUDA.
    ///
    /// # Safety
    /// The memory that the job names, and the context, must stay alive until the job has
    /// [completed](Self::completed) or failed, or a later [`Fence`] has been waited for. Until then
    /// the CPU must not write what the job reads, nor touch what the job writes. GPU memory that
    /// was added to must not be freed before the fence of a [`forget`](Self::forget).
    pub unsafe fn submit(&self, job: Job) -> u64 {
        // The thread is gone only after a failure, which `completed` reports.
        let _ = self.queue.send(Message::Job(job));
        self.submitted.set(self.submitted.get() + 1);
        self.submitted.get()
    }

    /// The ticket up to which every job has taken effect. After a failure it always returns the
    /// first error, and by then no job touches memory any more.
    pub fn completed(&self) -> Result<u64> {
        match self.progress.error.get() {
            Some(error) => Err(error.clone()),
            None => Ok(self.progress.tickets.completed()),
        }
    }

    /// Has the thread drop GDRCopy's mappings of `range`, after the jobs submitted so far. Neither
    /// waits nor calls CUDA.
    pub fn forget(&self, range: Range<u64>) -> Fence {
        let (waiter, released) = crossbeam_channel::bounded(0);
        // If the thread has ended, the failed send drops `waiter`, so waiting for the fence returns
        // at once.
        let _ = self.queue.send(Message::Forget { range, waiter });
        Fence(released)
    }

    /// A fence after the jobs submitted so far. Neither waits nor calls CUDA.
    pub fn fence(&self) -> Fence {
        self.forget(0..0)
    }

    /// At least `len` bytes of pinned host memory for this mover's copies, with any contents.
    pub fn pin(&self, len: usize) -> Result<Pinned> {
        self.context.within(|| Pinned::new(&self.context, len))
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        let _ = self.queue.send(Message::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
