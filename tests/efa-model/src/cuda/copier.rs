//! Copies to and from GPU memory in batches, since on a time-sliced GPU each wait may cost a slice.

use super::driver::*;
use super::{Channel, DeviceMemory, STAGING, buffer_id};
use crate::error::fatal;
use crate::nic::BLOCK;

/// The bytes at the end of a block that hold an LL128 flag.
const FLAG: usize = 8;

/// The allocation that was registered has been freed.
pub struct Stale;

/// Bytes that are copied on from the pinned buffer to their destination when the batch has
/// finished.
struct Download {
    staged: usize,
    out: usize,
    len: usize,
}

/// A batch of copies. A process has only one, since all copies share the pinned buffers.
#[derive(Default)]
pub struct Copier {
    channel: Option<Channel>,
    /// How much of the channel's buffer the batch takes up.
    used: usize,
    downloads: Vec<Download>,
}

impl Copier {
    /// Whether no copy is under way.
    pub fn is_idle(&self) -> bool {
        self.channel.is_none()
    }

    /// Starts to fill `out`.
    ///
    /// # Safety
    /// `out` stays valid, and unused, until [`Self::finish`] has been called.
    pub unsafe fn read(
        &mut self,
        memory: &DeviceMemory,
        offset: usize,
        out: *mut [u8],
    ) -> Result<(), Stale> {
        let Channel { driver, stream, .. } = memory.channel;
        let (from, len) = (memory.start + offset as u64, out.len());
        let staged = self.enqueue(memory, len, |staged| {
            // SAFETY: `enqueue` has reserved `len` pinned bytes, and the driver checks the GPU's
            // address.
            unsafe { call!(driver, cuMemcpyDtoHAsync_v2(staged, from, len, stream)) }
        })?;
        self.downloads.extend(staged.map(|staged| Download {
            staged,
            out: out.expose_provenance(),
            len,
        }));
        Ok(())
    }

    /// Starts to copy `bytes` into `memory` at `offset`.
    pub fn write(
        &mut self,
        memory: &DeviceMemory,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Stale> {
        let upload = |staged: usize| {
            // SAFETY: `enqueue` has reserved that many pinned bytes.
            unsafe { (staged as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            memory.upload(offset, staged, bytes.len())
        };
        self.enqueue(memory, bytes.len(), upload).map(drop)
    }

    /// Waits for the batch, and for no other work on the GPU.
    pub fn finish(&mut self) {
        let Some(Channel { driver, context, stream, .. }) = self.channel.take() else { return };
        // SAFETY: the channel's stream is never destroyed.
        let wait = || unsafe { call!(driver, cuStreamSynchronize(stream)) };
        if unless_exiting(driver.within(context, wait)).is_some() {
            for &Download { staged, out, len } in &self.downloads {
                // SAFETY: the copy to the pinned buffer is over, and `read`'s caller keeps `out`.
                unsafe { (out as *mut u8).copy_from_nonoverlapping(staged as *const u8, len) };
            }
        }
        self.downloads.clear();
        self.used = 0;
    }

    /// Calls `copy`, in the memory's context, with the address of `len` free pinned bytes. Returns
    /// that address, or `None` if the process is exiting.
    fn enqueue(
        &mut self,
        memory: &DeviceMemory,
        len: usize,
        copy: impl FnOnce(usize) -> Outcome,
    ) -> Result<Option<usize>, Stale> {
        assert!(len <= STAGING);
        let channel = memory.channel;
        if self.used + len > STAGING || self.channel.is_some_and(|it| it.stream != channel.stream) {
            self.finish();
        }
        let staged = channel.staging + self.used;
        let is_stale = || memory.buffer_id.is_some_and(|id| buffer_id(memory.anchor) != Some(id));
        let outcome = channel.driver.within(channel.context, || match is_stale() {
            true => Ok(Err(Stale)),
            false => copy(staged).map(Ok),
        });
        if matches!(outcome, Err(("cuCtxPushCurrent_v2", code)) if code != DEINITIALIZED) {
            return Err(Stale);
        }
        Ok(unless_exiting(outcome).transpose()?.map(|()| {
            (self.channel, self.used) = (Some(channel), self.used + len.next_multiple_of(BLOCK));
            staged
        }))
    }
}

impl DeviceMemory {
    /// Fills `out` before it returns, without waiting for a [`Copier`]'s batch. It uses the default
    /// stream, so it is for a process that runs no kernels.
    pub fn read_now(&self, offset: usize, out: &mut [u8]) {
        let (Channel { driver, context, .. }, from) = (self.channel, self.start + offset as u64);
        // SAFETY: `out` has room for the bytes, and the driver checks the other side.
        let copy = || unsafe { call!(driver, cuMemcpyDtoH_v2(out.as_mut_ptr(), from, out.len())) };
        unless_exiting(driver.within(context, copy));
    }

    /// Queues the copy of staged bytes to the GPU. Where the profile promises order, the end of
    /// each aligned block lands after the rest of that block.
    fn upload(&self, offset: usize, staged: usize, len: usize) -> Outcome {
        let (Channel { driver, stream, .. }, to) = (self.channel, self.start + offset as u64);
        let copy = |at: usize, len: usize| match len {
            0 => Ok(()),
            // SAFETY: the range is within the staged bytes, and the driver checks the other side.
            _ => unsafe {
                call!(driver, cuMemcpyHtoDAsync_v2(to + at as u64, staged + at, len, stream))
            },
        };
        let head = len.min((to as usize).next_multiple_of(BLOCK) - to as usize);
        let height = (len - head) / BLOCK;
        let Some(rows_driver) = row_copies().filter(|_| self.whole_blocks && height > 0) else {
            return copy(0, len);
        };
        copy(0, head)?;
        for (column, width) in [(0, BLOCK - FLAG), (BLOCK - FLAG, FLAG)] {
            let rows = |memory_type| Rows { memory_type, pitch: BLOCK, ..Rows::default() };
            let from = Rows { host: staged + head + column, ..rows(HOST_MEMORY) };
            let to = Rows { device: to + (head + column) as u64, ..rows(DEVICE_MEMORY) };
            // SAFETY: the rows are within the staged bytes, and the driver checks the others.
            unsafe {
                call!(rows_driver, cuMemcpy2DAsync_v2(&Copy2d { from, to, width, height }, stream))
            }?;
        }
        copy(head + height * BLOCK, (len - head) % BLOCK)
    }
}

/// The value, or `None` if the driver has shut down. Any other error ends the process.
fn unless_exiting<T>(outcome: Outcome<T>) -> Option<T> {
    match outcome {
        Err((name, code)) if code != DEINITIALIZED => {
            fatal(format_args!("{name} gave error {code} while the NIC reached GPU memory"))
        }
        outcome => outcome.ok(),
    }
}
