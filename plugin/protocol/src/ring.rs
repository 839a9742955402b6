//! A window of entries, indexed by their sequence numbers.

use crate::wire::Seq;

/// Holds the entries numbered from `first` up to `end`. Its storage is a power of two, and doubles
/// when it is full, so an idle connection has none.
#[derive(Debug)]
pub struct Ring<T> {
    entries: Box<[T]>,
    first: Seq,
    len: usize,
}

impl<T: Copy + Default> Ring<T> {
    pub fn new(first: Seq) -> Self {
        Self { entries: Box::default(), first, len: 0 }
    }

    pub fn first(&self) -> Seq {
        self.first
    }

    /// The number that the next entry gets.
    pub fn end(&self) -> Seq {
        self.first.plus(self.len)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, seq: Seq) -> Option<&T> {
        self.entries.get(self.place(seq)?)
    }

    pub fn get_mut(&mut self, seq: Seq) -> Option<&mut T> {
        self.entries.get_mut(self.place(seq)?)
    }

    /// Adds an entry with stale contents, which the caller overwrites in place.
    #[inline]
    pub fn push(&mut self) -> &mut T {
        if self.len == self.entries.len() {
            self.grow();
        }
        let place = self.end().0 as usize & (self.entries.len() - 1);
        self.len += 1;
        &mut self.entries[place]
    }

    /// Extends the ring with default entries as far as `seq`, and returns that entry. Returns
    /// `None` if `seq` is before the first entry, or `limit` or more past it.
    #[inline]
    pub fn reach(&mut self, seq: Seq, limit: usize) -> Option<&mut T> {
        let offset = seq.since(self.first).filter(|&offset| offset < limit)?;
        while self.len <= offset {
            *self.push() = T::default();
        }
        self.get_mut(seq)
    }

    /// Drops the first entry. The ring must not be empty.
    pub fn pop(&mut self) {
        (self.first, self.len) = (self.first.plus(1), self.len - 1);
    }

    /// Drops entries from the front for as long as they are finished, and gives the first that stays.
    #[inline]
    pub fn retire(&mut self, mut is_finished: impl FnMut(Seq, &T) -> bool) -> Option<&T> {
        while self.len > 0 {
            let entry = &self.entries[self.first.0 as usize & (self.entries.len() - 1)];
            if !is_finished(self.first, entry) {
                return Some(entry);
            }
            (self.first, self.len) = (self.first.plus(1), self.len - 1);
        }
        None
    }

    /// The entries from number `start` on, or all of them if `start` is before the first.
    pub fn iter_from(&self, start: Seq) -> impl Iterator<Item = (Seq, &T)> {
        (start.since(self.first).unwrap_or(0)..self.len).map(|step| {
            let seq = self.first.plus(step);
            (seq, &self.entries[seq.0 as usize & (self.entries.len() - 1)])
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (Seq, &T)> {
        self.iter_from(self.first)
    }

    /// The numbers of the present entries, without borrowing the ring.
    pub fn numbers(&self) -> impl Iterator<Item = Seq> + use<T> {
        let first = self.first;
        (0..self.len).map(move |step| first.plus(step))
    }

    #[inline]
    fn place(&self, seq: Seq) -> Option<usize> {
        let is_held = (seq.0.wrapping_sub(self.first.0) as usize) < self.len;
        is_held.then(|| seq.0 as usize & self.entries.len().wrapping_sub(1))
    }

    #[cold]
    fn grow(&mut self) {
        let size = (2 * self.entries.len()).max(8);
        let mut entries = vec![T::default(); size];
        self.iter().for_each(|(seq, &entry)| entries[seq.0 as usize % size] = entry);
        self.entries = entries.into();
    }
}
