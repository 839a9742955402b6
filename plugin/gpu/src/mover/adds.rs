//! Additions to 64-bit words in GPU memory. The CPU does each as a read and then a store.
//!
//! A batch reads each word once, and then stores in *waves*. The stores of one wave may become
//! visible in any order. So a wave has at most one store for each word, and a sender's add goes
//! into a later wave than its previous add unless both are to the same word.

use std::ops::Range;
use std::path::Path;

use parking_lot::Mutex;

use super::copies::Copies;
use super::gdrcopy::Mappings;
use super::stream::{Direction, Transfer};
use crate::{Driver, Error, Result};

const WORD: u64 = size_of::<u64>() as u64;

/// The most stores, and the most senders, that wait at once.
const MAX_STORES: usize = 1024;

/// Allocations start at multiples of this, so one copy can read all the words in such a block.
const BLOCK: u64 = 256;
/// The scratch space for the words that are read. One copy reads a block from its first wanted word
/// to its last, so at worst two words take up a whole block.
const READ_BYTES: u64 = MAX_STORES as u64 * BLOCK / 2;

/// If more bytes than this are queued for copying, they are waited for before the GPU's lock is
/// taken, so that other movers do not wait for them too.
const LONG_BACKLOG: usize = 256 << 10;

/// A GPU's lock is held from the read of a word until the store to it has landed. The locks are per
/// GPU and not per address, because one word can be mapped at several addresses.
static GPU_LOCKS: [Mutex<()>; 16] = [const { Mutex::new(()) }; 16];

/// A word that has adds waiting.
struct Word {
    address: u64,
    /// The index of the word's latest store.
    latest: usize,
    /// The address in the scratch space to which the word's value was read.
    slot: u64,
}

/// One or more adds to a word, which become visible in a single store.
#[derive(Clone, Copy)]
struct Store {
    wave: u32,
    /// The store's number within its batch, which picks its word of the scratch space.
    number: u32,
    address: u64,
    sum: u64,
}

impl Store {
    /// The word of the scratch space through which this store passes.
    fn slot(&self, copies: &Copies) -> u64 {
        copies.stream.scratch().address() + READ_BYTES + u64::from(self.number) * WORD
    }
}

pub(super) struct Adds {
    /// Sorted by address.
    words: Vec<Word>,
    stores: Vec<Store>,
    /// The senders, sorted, each with the index of the store that holds its latest add.
    senders: Vec<(u32, usize)>,
    lock: &'static Mutex<()>,
    mappings: Option<Mappings>,
}

impl Adds {
    /// The scratch space holds the words that are read, and then one word for each store.
    pub const SCRATCH_LEN: usize = READ_BYTES as usize + MAX_STORES * WORD as usize;

    pub fn new(driver: &Driver, ordinal: u32, gdrcopy: Option<&Path>) -> Self {
        let mappings = gdrcopy.and_then(|path| {
            Mappings::open(path, driver.has_c2c_link(ordinal))
                .inspect_err(|reason| log::info!("GIN: no GDRCopy: {reason}"))
                .ok()
        });
        Self {
            words: Vec::with_capacity(MAX_STORES),
            stores: Vec::with_capacity(MAX_STORES),
            senders: Vec::with_capacity(MAX_STORES),
            lock: &GPU_LOCKS[ordinal as usize % GPU_LOCKS.len()],
            mappings,
        }
    }

    pub fn by_gdrcopy(&self) -> bool {
        self.mappings.is_some()
    }

    pub fn is_full(&self) -> bool {
        self.stores.len().max(self.senders.len()) == MAX_STORES
    }

    pub fn touches(&self, range: Range<u64>) -> bool {
        let first = self.words.partition_point(|word| word.address + (WORD - 1) < range.start);
        self.words.get(first).is_some_and(|word| word.address < range.end)
    }

    pub fn push(&mut self, address: u64, value: u64, sender: u32) -> Result<()> {
        if !address.is_multiple_of(WORD) {
            return Err(Error::Unaligned { address });
        }
        let Self { words, stores, senders, .. } = self;
        let known_sender = senders.binary_search_by_key(&sender, |&(sender, _)| sender);
        let earliest = known_sender.map_or(0, |index| {
            let before = stores[senders[index].1];
            before.wave + u32::from(before.address != address)
        });
        let known_word = words.binary_search_by_key(&address, |word| word.address);
        let joined = known_word.ok().map(|index| words[index].latest);
        let latest = joined.filter(|&store| stores[store].wave >= earliest).unwrap_or_else(|| {
            stores.push(Store { wave: earliest, number: stores.len() as u32, address, sum: 0 });
            stores.len() - 1
        });
        stores[latest].sum = stores[latest].sum.wrapping_add(value);
        match known_word {
            Ok(index) => words[index].latest = latest,
            Err(index) => words.insert(index, Word { address, latest, slot: 0 }),
        }
        match known_sender {
            Ok(index) => senders[index].1 = latest,
            Err(index) => senders.insert(index, (sender, latest)),
        }
        Ok(())
    }

    /// Applies the waiting adds, so that they become visible after everything queued in `copies`.
    pub fn apply(&mut self, copies: &mut Copies) -> Result<()> {
        if self.stores.is_empty() {
            return Ok(());
        }
        copies.barrier()?;
        if self.mappings.is_some() || copies.stream.backlog() > LONG_BACKLOG {
            copies.wait()?;
        }
        self.stores.sort_unstable_by_key(|store| (store.wave, store.address));
        let _exclusive = self.lock.lock();
        self.apply_mapped();
        let queued = self.read(copies).and_then(|()| self.store(copies));
        self.words.clear();
        self.stores.clear();
        self.senders.clear();
        // Wait even after a failure: a store that landed late would undo another mover's add.
        queued.and(copies.wait())
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        if let Some(mappings) = &mut self.mappings {
            mappings.forget(range);
        }
    }

    /// Applies stores through GDRCopy, if it is in use. Stops at the first word that cannot be
    /// mapped, so that the remaining stores keep their order.
    fn apply_mapped(&mut self) {
        let Self { mappings: Some(mappings), stores, words, .. } = self else { return };
        let done = mappings.add_all(stores.iter().map(|store| (store.address, store.sum)));
        stores.drain(..done);
        words.retain(|word| stores.iter().any(|store| store.address == word.address));
    }

    fn read(&mut self, copies: &mut Copies) -> Result<()> {
        let (mut host, mut unread) = (copies.stream.scratch().address(), &mut self.words[..]);
        while let Some(device) = unread.first().map(|word| word.address) {
            let span = |word: &Word| (word.address - device + WORD) as usize;
            let joins = |word: &&Word| {
                word.address / BLOCK == device / BLOCK && copies.can_span(device, span(word))
            };
            let together;
            (together, unread) =
                unread.split_at_mut(1 + unread[1..].iter().take_while(joins).count());
            together.iter_mut().for_each(|word| word.slot = host + (word.address - device));
            let len = span(&together[together.len() - 1]);
            copies.copy(Transfer { direction: Direction::Down, host, device, len })?;
            host += len as u64;
        }
        copies.wait()
    }

    fn store(&self, copies: &mut Copies) -> Result<()> {
        for wave in self.stores.chunk_by(|a, b| a.wave == b.wave) {
            for store in wave {
                // SAFETY: `value_of` gives an aligned word of the scratch space, which `read` has filled.
                let value = unsafe { &mut *self.value_of(store) };
                *value = value.wrapping_add(store.sum);
            }
            match self.store_wave(wave.iter(), copies) {
                Err(timeout @ Error::StoreTimedOut(_)) => {
                    self.store_again(wave, copies, timeout)?
                }
                stored => stored?,
            }
        }
        Ok(())
    }

    fn store_wave<'a>(
        &self,
        wave: impl Iterator<Item = &'a Store>,
        copies: &mut Copies,
    ) -> Result<()> {
        for store in wave {
            // SAFETY: `value_of` gives an aligned word of the scratch space, which `read` has filled.
            let value = unsafe { *self.value_of(store) };
            copies.store(store.address, value, store.slot(copies))?;
        }
        copies.barrier()
    }

    /// Repeats the stores of `wave` whose words still have their old values. A word that was 0 and is 0
    /// may have been stored, seen and reset, unless it is never reset. A repeat could raise that signal
    /// twice, so `timeout` is returned.
    #[cold]
    fn store_again(&self, wave: &[Store], copies: &mut Copies, timeout: Error) -> Result<()> {
        for store in wave {
            let (host, device) = (store.slot(copies), store.address);
            copies.copy(Transfer {
                direction: Direction::Down,
                host,
                device,
                len: WORD as usize,
            })?;
        }
        copies.wait()?;
        let mut missed = Vec::new();
        for store in wave.iter().filter(|store| store.sum != 0) {
            // SAFETY: both are aligned words of the scratch space, which copies have filled.
            let (found, new) =
                unsafe { (*(store.slot(copies) as *const u64), *self.value_of(store)) };
            match found == new.wrapping_sub(store.sum) {
                true if found == 0 && copies.may_be_reset(store.address) => return Err(timeout),
                true => missed.push(store),
                false => {}
            }
        }
        self.store_wave(missed.into_iter(), copies)
    }

    /// Where the scratch space has the latest value of that store's word.
    fn value_of(&self, store: &Store) -> *mut u64 {
        self.words[self.words.partition_point(|word| word.address < store.address)].slot as *mut u64
    }
}
