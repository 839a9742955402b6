//! Contents for messages, made and checked at the speed of `memcpy` even in a debug build.

use std::ops::Range;
use std::sync::LazyLock;

use crate::Memory;

const BLOCK_BYTES: usize = 64 << 10;
const BLANK_BYTE: u8 = 0xA5;

/// Each block of a pattern is a window into this noise, placed by the seed and the block's index.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let words = (0..2 * BLOCK_BYTES as u64 / 8).map(mix);
    let bytes = words.flat_map(u64::to_le_bytes);
    bytes.map(|b| if b == BLANK_BYTE { 0 } else { b }).collect()
});
static BLANK: [u8; BLOCK_BYTES] = [BLANK_BYTE; BLOCK_BYTES];

/// The output function of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

/// What a range of memory should hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// One byte, repeated, that no other pattern contains. It fills guards, and buffers that are
    /// about to receive.
    Blank,
    /// Noise that depends on the seed and on the distance from the start of the range.
    Seeded(u64),
}

/// The first byte that differs from a pattern.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("byte {index} of {size} is {found:#04x}, not {expected:#04x}")]
pub struct Mismatch {
    /// Its distance from the start of the range.
    pub index: usize,
    /// The size of the range.
    pub size: usize,
    /// What the memory holds.
    pub found: u8,
    /// What the pattern has.
    pub expected: u8,
}

impl Pattern {
    /// Writes the pattern over `range`.
    pub fn fill(self, memory: &dyn Memory, range: Range<usize>) {
        for (start, block) in self.blocks(range.len()) {
            memory.write(range.start + start, block);
        }
    }

    /// Compares every byte of `range` with the pattern.
    pub fn check(self, memory: &dyn Memory, range: Range<usize>) -> Result<(), Mismatch> {
        let mut scratch = vec![0; range.len().min(BLOCK_BYTES)];
        for (start, expected) in self.blocks(range.len()) {
            let found = &mut scratch[..expected.len()];
            memory.read(range.start + start, found);
            if found != expected {
                let same = found.iter().zip(expected).take_while(|(a, b)| a == b);
                let index = same.count();
                return Err(Mismatch {
                    index: start + index,
                    size: range.len(),
                    found: found[index],
                    expected: expected[index],
                });
            }
        }
        Ok(())
    }

    /// The first `size` bytes, in pieces, each with its offset.
    fn blocks(self, size: usize) -> impl Iterator<Item = (usize, &'static [u8])> {
        (0..size).step_by(BLOCK_BYTES).map(move |start| {
            let source = match self {
                Self::Blank => &BLANK[..],
                Self::Seeded(seed) => {
                    &NOISE[mix(mix(seed) ^ start as u64) as usize % BLOCK_BYTES..]
                }
            };
            (start, &source[..BLOCK_BYTES.min(size - start)])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HostMemory;

    const SIZE: usize = 3 * BLOCK_BYTES + 5;

    fn filled() -> HostMemory {
        let memory = HostMemory::new(SIZE).unwrap();
        Pattern::Seeded(1).fill(&memory, 0..SIZE);
        assert_eq!(Pattern::Seeded(1).check(&memory, 0..SIZE), Ok(()));
        memory
    }

    #[test]
    fn finds_one_unwritten_byte() {
        for index in [0, BLOCK_BYTES - 1, BLOCK_BYTES, SIZE - 1] {
            let memory = filled();
            Pattern::Blank.fill(&memory, index..index + 1);
            let mismatch = Pattern::Seeded(1).check(&memory, 0..SIZE).unwrap_err();
            assert_eq!((mismatch.index, mismatch.found), (index, BLANK_BYTE));
        }
    }

    #[test]
    fn tells_seeds_and_places_apart() {
        let memory = filled();
        assert!(Pattern::Seeded(2).check(&memory, 0..8).is_err());
        for shift in [1, 128, BLOCK_BYTES] {
            assert!(Pattern::Seeded(1).check(&memory, shift..shift + 8).is_err());
        }
    }
}
