//! `WEFT_CHECKSUM`: a CRC on every packet and every stripe. It is for finding a bad NIC, and is slow.

use std::cell::Cell;
use std::time::{Duration, Instant};

use weft_gpu::{Context, Fence, Job, Mover, MoverOptions, Pinned};
use weft_protocol::Buffer;

/// How many bytes a checksum adds to a packet.
pub(super) const TRAILER_BYTES: usize = 4;
const CHUNK_BYTES: usize = 1 << 20;
/// How long a write may take to show in GPU memory, where nothing has flushed it.
const SETTLING: Duration = Duration::from_millis(500);
const COPY_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 30 });

#[derive(Default)]
pub(crate) struct Checksums {
    sealed: Vec<u8>,
    /// The mover that reads GPU memory, and its buffer. The mover's thread ends before the buffer goes.
    gpu: Option<(Mover, Pinned)>,
    /// The ticket of the last copy. Between calls, that copy is unfinished only if it has timed out.
    last_ticket: Cell<u64>,
}

impl Checksums {
    /// Starts the mover. It must be called before any GPU buffer is summed.
    pub fn expect_gpu(&mut self, context: &Context) -> weft_gpu::Result<()> {
        if self.gpu.is_none() {
            let mover =
                Mover::start(context, MoverOptions { gdrcopy: None, ..MoverOptions::default() })?;
            let buffer = mover.pin(CHUNK_BYTES)?;
            self.gpu = Some((mover, buffer));
        }
        Ok(())
    }

    /// `Some` if a copy that timed out may still read its buffer. A deregistration must then wait
    /// for the fence before it returns, which it can do after releasing the port's lock.
    pub fn fence(&self) -> Option<Fence> {
        let (mover, _) = self.gpu.as_ref()?;
        self.is_stuck(mover).then(|| mover.fence())
    }

    /// Whether the last copy is unfinished. A failed mover does not count, since it touches no memory.
    fn is_stuck(&self, mover: &Mover) -> bool {
        mover.completed().is_ok_and(|completed| completed < self.last_ticket.get())
    }

    /// The packet, with its checksum behind it.
    pub fn seal(&mut self, frames: &[u8], payload: &[u8]) -> &[u8] {
        self.sealed.clear();
        self.sealed.extend_from_slice(frames);
        self.sealed.extend_from_slice(payload);
        let sum = crc32fast::hash(&self.sealed);
        self.sealed.extend(sum.to_le_bytes());
        &self.sealed
    }

    /// The length of a packet without its checksum, or `None` if the checksum is wrong.
    pub fn unseal(packet: &[u8]) -> Option<usize> {
        let (bytes, &sum) = packet.split_last_chunk::<TRAILER_BYTES>()?;
        (crc32fast::hash(bytes) == u32::from_le_bytes(sum)).then_some(bytes.len())
    }

    /// # Safety
    /// `buffer` can be read. After an error it must stay readable until [`Self::fence`] has been
    /// waited for, or `self` is dropped.
    pub unsafe fn sum(&self, buffer: Buffer) -> Result<u32, String> {
        if buffer.on_host() {
            // SAFETY: by the caller's promise.
            return Ok(crc32fast::hash(unsafe {
                std::slice::from_raw_parts(buffer.address() as *const u8, buffer.len() as usize)
            }));
        }
        let (mover, pinned) = self
            .gpu
            .as_ref()
            .ok_or("no CUDA context was current when the memory was registered")?;
        if self.is_stuck(mover) {
            return Err("an earlier copy from the GPU is still stuck".to_owned());
        }
        let mut hasher = crc32fast::Hasher::new();
        for offset in (0..buffer.len() as u32).step_by(CHUNK_BYTES) {
            let (from, len) = (
                buffer.address() + u64::from(offset),
                (buffer.len() as u32 - offset).min(CHUNK_BYTES as u32),
            );
            // SAFETY: our buffer outlives the mover, and nothing reads it while a copy is unfinished.
            // The caller vouches for the source, also past a timeout.
            let ticket = unsafe { mover.submit(Job::Download { from, to: pinned.address(), len }) };
            self.last_ticket.set(ticket);
            let deadline = Instant::now() + COPY_TIMEOUT;
            while mover.completed().map_err(|error| error.to_string())? < ticket {
                if Instant::now() >= deadline {
                    return Err(format!("a copy from the GPU is stuck after {COPY_TIMEOUT:?}"));
                }
                std::thread::yield_now();
            }
            // SAFETY: the copy has filled that much of our buffer.
            hasher.update(unsafe {
                std::slice::from_raw_parts(pinned.address() as *const u8, len as usize)
            });
        }
        Ok(hasher.finalize())
    }

    /// Whether `buffer` has that `sum`.
    ///
    /// # Safety
    /// As for [`Self::sum`].
    pub unsafe fn matches(&self, buffer: Buffer, sum: u32) -> Result<bool, String> {
        let deadline = Instant::now() + SETTLING;
        // SAFETY: by the caller's promise.
        while unsafe { self.sum(buffer) }? != sum {
            if buffer.on_host() || Instant::now() >= deadline {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use weft_test_gpu::StandIn;

    use super::*;

    #[test]
    fn a_copy_that_timed_out_has_ended_once_the_fence_is_passed() {
        let stand_in = StandIn::new(&[]);
        let gpu = stand_in.cuda().primary(0).unwrap();
        gpu.make_current().unwrap();
        let driver = weft_gpu::Driver::load(Some(stand_in.path()), false).unwrap();
        let memory = gpu.alloc(4).unwrap();
        memory.write(0, b"weft").unwrap();
        let mut checksums = Checksums::default();
        checksums.expect_gpu(&driver.current_context().unwrap().unwrap()).unwrap();
        // SAFETY: the memory outlives `checksums`.
        let buffer = unsafe { Buffer::new(0, memory.address(), 4, false) };
        // SAFETY: the memory outlives `checksums`.
        let sum = || unsafe { checksums.sum(buffer) };

        stand_in.set("FAKE_CUDA_STALLED", "1");
        let (first, second, fence) = (sum(), sum(), checksums.fence());
        stand_in.set("FAKE_CUDA_STALLED", "0");
        assert!(first.unwrap_err().contains("is stuck after"));
        assert!(second.unwrap_err().contains("an earlier copy"));
        fence.unwrap().wait();
        assert!(checksums.fence().is_none());
        assert_eq!(sum(), Ok(crc32fast::hash(b"weft")));
    }
}
