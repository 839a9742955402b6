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
    /// From it.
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

/// A non-blocking stream of the highest priority. Its context is current for all but `drop`.
pub(crate) struct Stream {
    context: Context,
    handle: usize,
    /// Where words stop on their way. It also shows whether the context has been destroyed.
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

    /// Queues a copy, whose memory is a job's or the scratch space.
    pub fn copy(&mut self, Transfer { direction, host, device, len }: Transfer) -> Result<()> {
        let (driver, stream) = (&self.context.driver, self.handle as CUstream);
        let host = host as *mut c_void;
        self.backlog += len;
        // SAFETY: whoever submitted a job vouches for its memory, and the scratch space is ours.
        unsafe {
            match direction {
                Direction::Up => call!(driver, cuMemcpyHtoDAsync(device, host, len, stream)),
                Direction::Down => call!(driver, cuMemcpyDtoHAsync(host, device, len, stream)),
            }
        }
    }

    /// Queues one store of a whole word. If that takes a copy, it goes through scratch at `slot`.
    pub fn store(&mut self, address: u64, value: u64, slot: u64) -> Result<()> {
        if self.writes_values {
            let (driver, stream) = (&self.context.driver, self.handle as CUstream);
            let flags = CU_STREAM_WRITE_VALUE_DEFAULT;
            self.backlog += size_of::<u64>();
            // SAFETY: whoever submitted the job vouches for the word.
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
        // A context takes its streams along, and the driver does not check a stale handle. That
        // the context can be entered proves nothing: a primary one comes back after a reset.
        // A query that merely failed looks the same, so it is made twice.
        if !(0..2).any(|_| self.scratch.is_pinned(&self.context.driver)) {
            return;
        }
        let (context, stream) = (self.context.clone(), self.handle as CUstream);
        // Each step is tried whatever became of the one before, so that nothing leaks.
        let _guard = context.enter();
        let waited = context.within(|| self.wait());
        // SAFETY: the stream is ours and alive. The call does not wait for the device.
        let destroyed = unsafe { call!(context.driver, cuStreamDestroy(stream)) }.and(waited);
        if let Err(error) = destroyed {
            log::debug!("GIN: closing a stream: {error}");
        }
    }
}
