//! What the CPU and the GPU's copy engines do for a group.

use weft_buffer::Buffer;

use crate::nic::NicError;

/// The size of the blocks in which staged data leaves the GPU.
pub const BLOCK_BYTES: usize = 128 << 10;
/// How many staging blocks a [`Memory`] has.
pub const BLOCKS: u16 = 64;

/// Work on GPU memory takes effect later, in the order in which it was given. Each piece gets a
/// *ticket*, and tickets count up from 1.
pub trait Memory {
    /// Starts to copy GPU memory, of at most [`BLOCK_BYTES`], into a block.
    fn download(&mut self, from: Buffer, block: u16) -> u64;
    /// The memory of a block.
    fn block(&self, block: u16) -> Buffer;
    /// The first `len` bytes of the staging slots from `first` on.
    fn slots(&mut self, first: usize, len: u64) -> Buffer;
    /// Starts to copy staging slots `from` into the GPU memory `to`, which has the same size.
    fn upload(&mut self, from: Buffer, to: Buffer) -> u64;
    /// Starts to add to an aligned word of GPU memory. Only the adds of one `sender` must show in order.
    fn add_on_gpu(&mut self, sender: usize, word: Buffer, value: u64) -> u64;
    /// Adds to an aligned word of host memory, atomically and after all earlier stores.
    fn add_on_host(&mut self, word: Buffer, value: u64);
    /// The last ticket whose work has taken effect.
    fn completed(&mut self) -> Result<u64, NicError>;
}
