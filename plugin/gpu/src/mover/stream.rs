//! The mover's stream.

use std::ffi::c_void;
use std::ptr;

use cuda_sys::{CU_STREAM_NON_BLOCKING, CU_STREAM_WRITE_VALUE_DEFAULT, CUstream};

use super::Pinned;
use crate::driver::call;
use crate::{Context, Result};

/// Which way a [`Transfer`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the GPU.
    Up,
    /// From the GPU.
    Down,
}

/// A copy between host memory and the GPU.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub direction: Direction,
    pub host: u64,
    pub device: u64,
    pub len: usize,
}

/// A non-blocking stream of the highest priority. The caller makes the stream's context current for
/// every method but `drop`.
pub(crate) struct Stream {
    context: Context,
    handle: usize,
    /// Pinned memory through which words are copied. It stops being pinned when the context is
    /// destroyed, which is how `drop` detects that.
    scratch: Pinned,
    /// The bytes queued since the last wait.
    backlog: usize,
    writes_values: bool,
}

impl Stream {
    pub fn new(context: &Context, scratch_len: usize) -> Result<Self> {
        let (driver, scratch) = (&context.driver, Pinned::new(context, scratch_len)?);
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: the call writes two ints.
        unsafe { call!(driver, cuCtxGetStreamPriorityRange(&mut least, &mut greatest)) }?;
        let (mut stream, flags) = (ptr::null_mut(), CU_STREAM_NON_BLOCKING);
        // SAFETY: the call writes one pointer.
        unsafe { call!(driver, cuStreamCreateWithPriority(&mut stream, flags, greatest)) }?;
        let (context, handle) = (context.clone(), stream as usize);
        Ok(Self { context, handle, scratch, backlog: 0, writes_values: true })
    }

    pub fn scratch(&self) -> &Pinned {
        &self.scratch
    }

    pub fn backlog(&self) -> usize {
        self.backlog
    }

    /// Queues a copy. The memory belongs to a job or to the scratch space.
    pub fn copy(&mut self, Transfer { direction, host, device, len }: Transfer) -> Result<()> {
        let (driver, stream) = (&self.context.driver, self.handle as CUstream);
        let host = host as *mut c_void;
        self.backlog += len;
        // SAFETY: the caller of `Mover::submit` keeps a job's memory alive, and the scratch space
        // is never unmapped.
        unsafe {
            match direction {
                Direction::Up => call!(driver, cuMemcpyHtoDAsync(device, host, len, stream)),
                Direction::Down => call!(driver, cuMemcpyDtoHAsync(host, device, len, stream)),
            }
        }
    }

    /// Queues one store of a whole word. If that takes a copy, the value passes through the scratch
    /// word at `slot`.
    pub fn store(&mut self, address: u64, value: u64, slot: u64) -> Result<()> {
        if self.writes_values {
            let (driver, stream) = (&self.context.driver, self.handle as CUstream);
            let flags = CU_STREAM_WRITE_VALUE_DEFAULT;
            self.backlog += size_of::<u64>();
            // SAFETY: the caller of `Mover::submit` keeps the word's memory alive.
            match unsafe { call!(driver, cuStreamWriteValue64(stream, address, value, flags)) } {
                Ok(()) => return Ok(()),
                Err(error) => log::info!("GIN: signals are stored by 8-byte copies: {error}"),
            }
            self.writes_values = false;
        }
        // SAFETY: the slot is an aligned word of the scratch space that no queued copy uses.
        unsafe { (slot as *mut u64).write(value) };
        let len = size_of::<u64>();
        self.copy(Transfer { direction: Direction::Up, host: slot, device: address, len })
    }

    /// Waits for all that was queued on this stream, and for nothing else.
    pub fn wait(&mut self) -> Result<()> {
        if self.backlog > 0 {
            let stream = self.handle as CUstream;
            // SAFETY: the stream lives as long as the context, which outlives the jobs.
            unsafe { call!(self.context.driver, cuStreamSynchronize(stream)) }?;
            self.backlog = 0;
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Destroying a context destroys its streams, and the driver does not check for a stale
        // handle. Being able to enter the context proves nothing, since a primary context comes
        // back after a reset. So test whether the scratch space is still pinned. A failed query
        // looks like unpinned memory, so the query is made twice.
        if !(0..2).any(|_| self.scratch.is_pinned(&self.context.driver)) {
            return;
        }
        let (context, stream) = (self.context.clone(), self.handle as CUstream);
        // Each step is tried even if the previous one failed, so that nothing leaks.
        let _guard = context.enter();
        let waited = context.within(|| self.wait());
        // SAFETY: this value owns the stream, whose context is alive. The call does not wait for
        // the device.
        let destroyed = unsafe { call!(context.driver, cuStreamDestroy(stream)) }.and(waited);
        if let Err(error) = destroyed {
            log::debug!("GIN: closing a stream: {error}");
        }
    }
}
