//! The device's end of the rings that a process maps.
//!
//! A doorbell holds how many entries have been produced, in 16 bits. Stores overwrite each other, so
//! the device takes every entry up to the count that it finds.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};

use efa_model::error::{EINVAL, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::queues::{CompletionEntry, completion};
use crate::process::{DeviceFile, Pages};

/// A ring of `T` that a process fills: a send queue or a receive queue.
pub struct WorkRing<T> {
    pub entries: Pages,
    pub doorbell: Pages,
    /// How many bytes of a `T` each entry holds.
    pub entry_bytes: usize,
    depth: usize,
    taken: Cell<usize>,
    /// What the doorbell held at the last [`newly_rung`](Self::newly_rung).
    seen: Cell<u16>,
    kind: PhantomData<T>,
}

impl<T: FromBytes + IntoBytes> WorkRing<T> {
    pub fn new(file: &Rc<DeviceFile>, bytes: u32, entry_bytes: usize) -> Result<Self> {
        let depth = bytes as usize / entry_bytes;
        if !depth.is_power_of_two() || depth > 1 << 15 {
            return Err(EINVAL);
        }
        let (entries, doorbell) = (file.pages(bytes as usize)?, file.pages(size_of::<u32>())?);
        let (taken, seen) = Default::default();
        Ok(Self { entries, doorbell, entry_bytes, depth, taken, seen, kind: PhantomData })
    }

    fn produced(&self) -> u16 {
        // SAFETY: the doorbell is an aligned word of a mapping that lives as long as the ring.
        unsafe { AtomicU32::from_ptr(self.doorbell.entry(0)) }.load(Acquire) as u16
    }

    pub fn is_empty(&self) -> bool {
        self.produced() == self.taken.get() as u16
    }

    /// How many entries have been rung since the last call.
    pub fn newly_rung(&self) -> u16 {
        let produced = self.produced();
        produced.wrapping_sub(self.seen.replace(produced))
    }

    /// Whether the next entry is on an odd lap of the ring.
    pub fn phase(&self) -> bool {
        self.taken.get() / self.depth % 2 == 1
    }

    /// A copy of the next entry that has been rung. The entry is copied because completions come
    /// out of order, so the process may reuse the slot before the entry's work is done.
    pub fn take(&self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        let index = self.taken.replace(self.taken.get() + 1) % self.depth;
        let (mut entry, words) = (T::new_zeroed(), self.entry_bytes / size_of::<u64>());
        for (word, at) in entry.as_mut_bytes().as_chunks_mut().0[..words].iter_mut().zip(0..) {
            // SAFETY: the word lies in the mapping.
            *word = unsafe { self.entries.entry::<u64>(index * words + at).read_volatile() }
                .to_ne_bytes();
        }
        Some(entry)
    }
}

/// The rings of one completion queue, which lie one after another.
///
/// The process never says reliably how far it has read, so the device cannot see an overrun.
pub struct CompletionRings {
    pub entries: Pages,
    pub doorbell: Pages,
    depth: usize,
    produced: Vec<Cell<usize>>,
    /// The ring that the next work queue gets.
    next: Cell<u16>,
}

impl CompletionRings {
    pub fn new(file: &Rc<DeviceFile>, depth: usize, rings: u16) -> Result<Self> {
        let entries = file.pages(depth * usize::from(rings) * size_of::<CompletionEntry>())?;
        let (doorbell, produced) =
            (file.pages(size_of::<u32>())?, vec![Cell::new(0); rings.into()]);
        Ok(Self { entries, doorbell, depth, produced, next: Cell::new(0) })
    }

    /// Picks the ring for a new work queue.
    pub fn assign(&self) -> u16 {
        self.next.replace((self.next.get() + 1) % self.produced.len() as u16)
    }

    /// Whether `ring` is full, judging by its doorbell. A process that reads the queue rings that
    /// only now and then.
    pub fn is_full(&self, ring: u16) -> bool {
        // SAFETY: the doorbell is an aligned word of a mapping that lives as long as the rings.
        let read = unsafe { AtomicU32::from_ptr(self.doorbell.entry(0)) }.load(Acquire) as u16;
        usize::from((self.produced[usize::from(ring)].get() as u16).wrapping_sub(read))
            >= self.depth
    }

    pub fn push(&self, ring: u16, entry: CompletionEntry) {
        const FLAGS: usize = offset_of!(CompletionEntry, flags);
        let produced = &self.produced[usize::from(ring)];
        let count = produced.replace(produced.get() + 1);
        // The ring starts as zeros, so the first lap has the phase bit set.
        let phase = if (count / self.depth).is_multiple_of(2) { completion::PHASE } else { 0 };
        let index = usize::from(ring) * self.depth + count % self.depth;
        let slot = self.entries.entry::<CompletionEntry>(index).cast::<u8>();
        // SAFETY: the slot lies in the mapping. The process reads it only once it has seen the
        // phase change, which the last store makes.
        unsafe {
            for (at, &byte) in entry.as_bytes().iter().enumerate().filter(|&(at, _)| at != FLAGS) {
                slot.add(at).write_volatile(byte);
            }
            AtomicU8::from_ptr(slot.add(FLAGS)).store(entry.flags | phase, Release);
        }
    }
}
