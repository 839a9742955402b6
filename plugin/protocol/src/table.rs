//! Numbered entries that are looked up, or come and go, with every message.
//!
//! It is a slab whose entries are filled in place, and stay there when released. `slab::Slab` moves
//! each entry in and out, which takes several times as many instructions.

use std::ops::{Index, IndexMut};

/// In place of the next vacant number, this marks an entry that is in use.
const CLAIMED: u32 = u32::MAX;

#[derive(Debug, Default)]
pub struct Table<T> {
    /// Each entry, with the next number on the free list or [`CLAIMED`].
    entries: Vec<(u32, T)>,
    vacant: u32,
}

impl<T: Default> Table<T> {
    /// The number that is claimed next. It reaches `n` only once `n` entries have been in use together.
    pub fn vacant(&self) -> u32 {
        self.vacant
    }

    /// Claims a number, and returns it with its entry, whose contents are stale.
    #[inline]
    pub fn claim(&mut self) -> (u32, &mut T) {
        let number = self.vacant;
        let (next, entry) = match number as usize >= self.entries.len() {
            true => grow(&mut self.entries),
            false => &mut self.entries[number as usize],
        };
        self.vacant = std::mem::replace(next, CLAIMED);
        (number, entry)
    }

    /// An exclusive upper bound on the numbers that have been claimed.
    pub fn limit(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn release(&mut self, number: u32) {
        self.entries[number as usize].0 = std::mem::replace(&mut self.vacant, number);
    }

    pub fn get(&self, number: u32) -> Option<&T> {
        self.entries.get(number as usize).filter(|it| it.0 == CLAIMED).map(|it| &it.1)
    }

    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.entries.get_mut(number as usize).filter(|it| it.0 == CLAIMED).map(|it| &mut it.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.entries).filter(|(_, it)| it.0 == CLAIMED).map(|(at, it)| (at, &it.1))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().filter(|it| it.0 == CLAIMED).map(|it| &mut it.1)
    }
}

#[cold]
#[inline(never)]
fn grow<T: Default>(entries: &mut Vec<(u32, T)>) -> &mut (u32, T) {
    let number = entries.len();
    entries.push((number as u32 + 1, T::default()));
    &mut entries[number]
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        let (next, entry) = &self.entries[number as usize];
        debug_assert_eq!(*next, CLAIMED);
        entry
    }
}

impl<T> IndexMut<u32> for Table<T> {
    fn index_mut(&mut self, number: u32) -> &mut T {
        let (next, entry) = &mut self.entries[number as usize];
        debug_assert_eq!(*next, CLAIMED);
        entry
    }
}
