//! Room in the completion queues, and bounce buffers. No transfer ever waits for any of it.

use weft_buffer::Buffer;

use crate::limits::MAX_EAGER_BYTES;

#[derive(Debug, Default)]
pub struct Budget {
    /// How many completions granted buffers can put on one rail, and how many fit in its queue.
    landings: usize,
    max_landings: usize,
    pub has_overflowed: bool,
    bounces: Buffer,
    /// The empty bounce buffers, and how many of them have not been lent as credits.
    free_bounces: Vec<u16>,
    spare_credits: usize,
}

impl Budget {
    pub fn new(max_landings: usize, bounces: Buffer) -> Self {
        let count = (bounces.len() / MAX_EAGER_BYTES as u64) as u16;
        let (free_bounces, spare_credits) = ((0..count).rev().collect(), count.into());
        Self { max_landings, bounces, free_bounces, spare_credits, ..Self::default() }
    }

    /// Reserves room in the completion queues, which nothing else protects from overrun. A buffer
    /// that finds none is still granted, and is then written with no cookies.
    pub fn reserve_landings(&mut self, count: usize) -> bool {
        let has_room = self.landings + count <= self.max_landings;
        if has_room {
            self.landings += count;
        } else {
            self.has_overflowed = true;
        }
        has_room
    }

    pub fn release_landings(&mut self, count: usize) {
        self.landings -= count;
    }

    /// Whether a new connection gets credits. Half are kept for connections that carry small messages.
    pub fn has_plenty_of_credits(&self) -> bool {
        self.spare_credits > self.bounces.len() as usize / MAX_EAGER_BYTES / 2
    }

    /// Lends up to the `wanted` credits.
    pub fn lend_credits(&mut self, wanted: usize) -> usize {
        let lent = wanted.min(self.spare_credits);
        self.spare_credits -= lent;
        lent
    }

    pub fn return_credits(&mut self, count: usize) {
        self.spare_credits += count;
    }

    /// Takes a bounce buffer, for a message that has spent a credit.
    pub fn take_bounce(&mut self) -> u16 {
        self.free_bounces.pop().expect("each credit stands for a free bounce buffer")
    }

    pub fn free_bounce(&mut self, bounce: u16) {
        self.free_bounces.push(bounce);
        self.spare_credits += 1;
    }

    /// The first `len` bytes of a bounce buffer.
    pub fn bounce(&self, bounce: u16, len: u32) -> Buffer {
        self.bounces.slice(u64::from(bounce) * MAX_EAGER_BYTES as u64, len.into())
    }
}
