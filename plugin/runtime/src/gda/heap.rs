//! GPU memory for the kernels' structs and the NICs' counters.
//!
//! The driver allocates 2 MiB at the least, so a comm cuts all that it needs from few allocations.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use range_alloc::RangeAllocator;
use weft_gpu::{Context, DeviceBuffer};
use zerocopy::FromBytes;

use crate::error::Result;

pub struct Heap {
    pub context: Context,
    chunks: Mutex<Vec<Arc<Chunk>>>,
}

struct Chunk {
    buffer: DeviceBuffer,
    offsets: Mutex<RangeAllocator<usize>>,
}

/// A part of a heap, which is freed when it is dropped. It has whole pages of the host's size, so
/// that a DMA-BUF of it holds nothing else.
pub struct Block {
    chunk: Arc<Chunk>,
    offsets: Range<usize>,
}

/// A copy of a block.
pub struct Contents {
    address: u64,
    bytes: Vec<u8>,
}

impl Contents {
    /// The value that was at this `address` on the GPU, if it lies in the block.
    pub fn at<T: FromBytes>(&self, address: u64) -> Option<T> {
        let bytes = self.bytes.get(address.checked_sub(self.address)? as usize..)?;
        Some(T::read_from_prefix(bytes).ok()?.0)
    }
}

impl Heap {
    pub fn new(context: Context) -> Self {
        Self { context, chunks: Mutex::default() }
    }

    /// Takes a block of at least `len` bytes, with any contents.
    pub fn take(&self, len: usize) -> Result<Block> {
        let len = len.max(1).next_multiple_of(rustix::param::page_size());
        let cut = |chunk: &Arc<Chunk>| {
            let offsets = chunk.offsets.lock().allocate_range(len).ok()?;
            Some(Block { chunk: Arc::clone(chunk), offsets })
        };
        let mut chunks = self.chunks.lock();
        if let Some(block) = chunks.iter().find_map(cut) {
            return Ok(block);
        }
        let buffer = DeviceBuffer::new(&self.context, len)?;
        let chunk =
            Arc::new(Chunk { offsets: RangeAllocator::new(0..buffer.size()).into(), buffer });
        chunks.push(Arc::clone(&chunk));
        Ok(cut(&chunk).expect("a new chunk has room"))
    }

    /// Takes a block, and fills it with the bytes that `build` makes for the block's address. Their
    /// length must not depend on the address.
    pub fn place(&self, build: impl Fn(u64) -> Vec<u8>) -> Result<Block> {
        let block = self.take(build(0).len())?;
        block.write(&build(block.address())).map(|()| block)
    }
}

impl Block {
    pub fn address(&self) -> u64 {
        self.chunk.buffer.address() + self.offsets.start as u64
    }

    pub fn size(&self) -> usize {
        self.offsets.len()
    }

    /// Copies the block from the GPU.
    pub fn read(&self) -> Result<Contents> {
        let mut bytes = vec![0; self.size()];
        self.chunk.buffer.read(self.offsets.start, &mut bytes)?;
        Ok(Contents { address: self.address(), bytes })
    }

    /// Copies `bytes` to the start of the block.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.size(), "the bytes run past their block");
        Ok(self.chunk.buffer.write(self.offsets.start, bytes)?)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.chunk.offsets.lock().free_range(self.offsets.clone());
    }
}
