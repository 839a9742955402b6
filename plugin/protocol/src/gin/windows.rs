//! The windows of a group, and the checks of every range that is named in one.

use std::collections::BTreeMap;

use weft_buffer::Buffer;

use super::records::Part;
use crate::failure::{Failure, Result};
use crate::wire::Place;

/// What a range is for, as an error names it.
type Role = &'static str;

pub const NO_SUCH_WINDOW: Failure =
    Failure::Misuse("a window's handle is NULL, deregistered, or from another comm");

#[derive(Debug)]
struct Window {
    own: Buffer,
    /// Each rank's part. Empty until the window's all-gather has ended.
    parts: Vec<Part>,
    /// The window is about to be removed, so no flush may start on it.
    is_retiring: bool,
}

#[derive(Debug, Default)]
pub struct Windows(BTreeMap<u32, Window>);

impl Windows {
    /// Adds a window before its all-gather ends, since a faster rank may already use it.
    pub fn begin(&mut self, number: u32, own: Buffer) {
        self.0.insert(number, Window { own, parts: Vec::new(), is_retiring: false });
    }

    pub fn complete(&mut self, number: u32, parts: Vec<Part>) {
        self.0.entry(number).and_modify(|window| window.parts = parts);
    }

    pub fn is_incomplete(&self, number: u32) -> bool {
        self.0.get(&number).is_some_and(|window| window.parts.is_empty() && !window.is_retiring)
    }

    pub fn retire(&mut self, number: u32) {
        self.0.entry(number).and_modify(|window| window.is_retiring = true);
    }

    pub fn remove(&mut self, number: u32) {
        self.0.remove(&number);
    }

    /// All of our part of a window.
    pub fn whole(&self, number: u32) -> Option<Buffer> {
        self.0.get(&number).map(|window| window.own)
    }

    /// A byte of GPU memory that a flush can read, if there is one.
    pub fn flush_target(&self) -> Option<Buffer> {
        self.0.values().find(|it| !it.own.on_host() && !it.is_retiring)?.own.get(0, 1)
    }

    pub fn is_retiring(&self, number: u32) -> bool {
        self.0.get(&number).is_some_and(|window| window.is_retiring)
    }

    /// The `len` bytes `at` that place in our own part. `None` if the window has gone.
    #[inline]
    pub fn own(&self, at: Place, len: u64, role: Role) -> Result<Option<Buffer>> {
        let Some(own) = self.whole(at.window) else { return Ok(None) };
        match own.get(at.offset, len) {
            None => Err(Failure::OutsideWindow { role, offset: at.offset, len, size: own.len() }),
            found => Ok(found),
        }
    }

    /// The part that `rank` has, if it holds `len` bytes `at` that place.
    #[inline]
    pub fn part(&self, rank: usize, at: Place, len: u64, role: Role) -> Result<&Part> {
        let part = self.0.get(&at.window).and_then(|window| window.parts.get(rank));
        let Some(part) = part else { return Err(NO_SUCH_WINDOW) };
        let (offset, size) = (at.offset, part.len.get());
        let fits = offset.checked_add(len).is_some_and(|end| end <= size);
        if fits { Ok(part) } else { Err(Failure::OutsideWindow { role, offset, len, size }) }
    }
}
