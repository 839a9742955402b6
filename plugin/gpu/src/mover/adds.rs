//! Adds to words in GPU memory, each of which is a read and a store.

use std::ops::Range;
use std::path::Path;

use parking_lot::Mutex;

use super::gdrcopy::Mappings;
use super::stream::{Direction, Stream, Transfer};
use crate::{Driver, Error, Result};

const WORD: u64 = size_of::<u64>() as u64;

/// The most distinct words that wait at once.
const MAX_WORDS: usize = 1024;

/// Allocations start at multiples of this, so one copy can read all the words in such a block.
const BLOCK: u64 = 256;

/// Copies of more bytes than this are waited for before the lock is taken, not under it.
const LONG_BACKLOG: usize = 256 << 10;

/// Held from a read until its store has landed. They go by GPU and not by address, because one
/// word can be mapped at several.
static GPU_LOCKS: [Mutex<()>; 16] = [const { Mutex::new(()) }; 16];

/// All the waiting adds to one word.
struct Word {
    address: u64,
    sum: u64,
    /// The place of the last of them among all adds.
    order: u64,
    /// Where in the scratch space the word is read to.
    slot: u64,
}

pub(super) struct Adds {
    /// Sorted by address, except during `apply`.
    words: Vec<Word>,
    count: u64,
    lock: &'static Mutex<()>,
    mappings: Option<Mappings>,
}

impl Adds {
    /// A block takes up scratch space from its first word to its last: at worst all, for two.
    pub const SCRATCH_LEN: usize = MAX_WORDS * BLOCK as usize / 2;

    pub fn new(driver: &Driver, ordinal: u32, gdrcopy: Option<&Path>) -> Self {
        let mappings = gdrcopy.and_then(|path| {
            Mappings::open(path, driver.has_c2c_link(ordinal))
                .inspect_err(|reason| tracing::info!("GIN: no GDRCopy: {reason}"))
                .ok()
        });
        let lock = &GPU_LOCKS[ordinal as usize % GPU_LOCKS.len()];
        Self { words: Vec::with_capacity(MAX_WORDS), count: 0, lock, mappings }
    }

    pub fn by_gdrcopy(&self) -> bool {
        self.mappings.is_some()
    }

    pub fn is_full(&self) -> bool {
        self.words.len() == MAX_WORDS
    }

    pub fn touches(&self, range: Range<u64>) -> bool {
        let first = self.words.partition_point(|word| word.address + (WORD - 1) < range.start);
        self.words.get(first).is_some_and(|word| word.address < range.end)
    }

    pub fn push(&mut self, address: u64, value: u64) -> Result<()> {
        if !address.is_multiple_of(WORD) {
            return Err(Error::Unaligned { address });
        }
        let found = self.words.binary_search_by_key(&address, |word| word.address);
        let index = found.unwrap_or_else(|index| {
            self.words.insert(index, Word { address, sum: 0, order: 0, slot: 0 });
            index
        });
        self.count += 1;
        let word = &mut self.words[index];
        (word.sum, word.order) = (word.sum.wrapping_add(value), self.count);
        Ok(())
    }

    /// Makes the adds show, after all that is queued on `stream`.
    pub fn apply(&mut self, stream: &mut Stream) -> Result<()> {
        if self.words.is_empty() {
            return Ok(());
        }
        if self.mappings.is_some() || stream.backlog() > LONG_BACKLOG {
            stream.wait()?;
        }
        let _exclusive = self.lock.lock();
        self.apply_mapped();
        let queued = self.read(stream).and_then(|()| self.store(stream));
        self.words.clear();
        // Also after a failure: a store that landed late would undo another mover's add.
        queued.and(stream.wait())
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        if let Some(mappings) = &mut self.mappings {
            mappings.forget(range);
        }
    }

    /// Stops at the first word that cannot be mapped, so that the driver keeps the rest in order.
    fn apply_mapped(&mut self) {
        let Some(mappings) = &mut self.mappings else { return };
        self.words.sort_unstable_by_key(|word| word.order);
        let done = mappings.add_all(self.words.iter().map(|word| (word.address, word.sum)));
        self.words.drain(..done);
        self.words.sort_unstable_by_key(|word| word.address);
    }

    fn read(&mut self, stream: &mut Stream) -> Result<()> {
        let mut host = stream.scratch();
        for block in self.words.chunk_by_mut(|a, b| a.address / BLOCK == b.address / BLOCK) {
            let device = block[0].address;
            let len = block[block.len() - 1].address - device + WORD;
            block.iter_mut().for_each(|word| word.slot = host + (word.address - device));
            stream.copy(Transfer {
                direction: Direction::Down,
                host,
                device,
                len: len as usize,
            })?;
            host += len;
        }
        stream.wait()
    }

    fn store(&mut self, stream: &mut Stream) -> Result<()> {
        self.words.sort_unstable_by_key(|word| word.order);
        self.words.iter().try_for_each(|word| {
            // SAFETY: the slot is an aligned word of the scratch space, and `read` has filled it.
            let old = unsafe { (word.slot as *const u64).read() };
            stream.store(word.address, old.wrapping_add(word.sum), word.slot)
        })
    }
}
