//! A range of memory that safe code can narrow but not make up.
//!
//! It has a crate to itself so that `weft-protocol`, which forbids `unsafe`, has no way to make one:
//! every address that the protocol hands to a NIC or a copy lies within a range that it was given.
//!
//! ```compile_fail,E0133
//! weft_buffer::Buffer::new(0, 0x1000, 8, true);
//! ```

/// A range of memory that its owner has lent to the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    address: u64,
    len: u64,
    region: u32,
    on_host: bool,
}

impl Buffer {
    /// No memory at all.
    pub const EMPTY: Self = Self { address: 0, len: 0, region: 0, on_host: true };

    /// The `len` bytes at `address`, which belong to the registration numbered `region`.
    ///
    /// # Safety
    /// The receiver of this buffer, or of a part of it, may access those bytes: with the CPU if
    /// they are `on_host`, and otherwise through a NIC or the GPU's driver. The bytes stay valid
    /// until the last such access has ended.
    #[inline]
    pub const unsafe fn new(region: u32, address: u64, len: u64, on_host: bool) -> Self {
        Self { address, len, region, on_host }
    }

    /// The address of the first byte, in this process.
    #[inline]
    pub fn address(self) -> u64 {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> u64 {
        self.len
    }

    /// Whether the buffer has no bytes. Its address and region then mean nothing.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The number of the registration that the bytes belong to.
    #[inline]
    pub fn region(self) -> u32 {
        self.region
    }

    /// Whether the buffer has any bytes of the registration numbered `region`.
    #[inline]
    pub fn is_in(self, region: u32) -> bool {
        self.region == region && !self.is_empty()
    }

    /// Whether the CPU can read and write the bytes.
    #[inline]
    pub fn on_host(self) -> bool {
        self.on_host
    }

    /// The `len` bytes at `offset`, or `None` if they are not all within the buffer.
    #[inline]
    pub fn get(self, offset: u64, len: u64) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| Self {
            address: self.address + offset,
            len,
            ..self
        })
    }

    /// Like [`Self::get`], but panics if the bytes are not all within the buffer.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn slice(self, offset: u64, len: u64) -> Self {
        self.get(offset, len).expect("a slice lies outside its buffer")
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self::EMPTY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_never_reaches_outside_the_whole() {
        // SAFETY: the test passes the buffer to nothing that accesses memory.
        let buffer = unsafe { Buffer::new(3, 0x1000, 16, false) };
        for (offset, len) in [(0, 17), (16, 1), (17, 0), (1, u64::MAX), (u64::MAX, 2)] {
            assert_eq!(buffer.get(offset, len), None, "{len} bytes at {offset}");
        }
        let part = buffer.slice(4, 12);
        assert_eq!((part.address(), part.len(), part.region()), (0x1004, 12, 3));
        assert!(part.is_in(3) && !part.on_host() && !buffer.slice(16, 0).is_in(3));
    }
}
