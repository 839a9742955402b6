//! Writes to GPU memory that have left a NIC and cannot be seen yet.
//!
//! Where a flush is needed, PCIe holds such writes until the same NIC reads from a GPU. A kernel
//! that polls a flag still sees the flag eventually, so each write also has a time at which it
//! lands by itself.

use std::collections::VecDeque;

use crate::nic::NicId;
use crate::time::Time;

/// The hidden writes, oldest first. A `W` holds the bytes of one write and their destination.
pub struct HiddenWrites<W>(VecDeque<(NicId, Time, W)>);

impl<W> Default for HiddenWrites<W> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<W> HiddenWrites<W> {
    /// Hides a write that came through `nic`, until `due` at the latest.
    pub fn hide(&mut self, nic: NicId, due: Time, write: W) {
        self.0.push_back((nic, due, write));
    }

    /// Takes the writes that a read through `nic` pushes ahead of it.
    pub fn flush(&mut self, nic: NicId) -> impl Iterator<Item = W> + use<W> {
        let (flushed, others): (VecDeque<_>, _) = self.0.drain(..).partition(|it| it.0 == nic);
        self.0 = others;
        flushed.into_iter().map(|(_, _, write)| write)
    }

    /// Takes the oldest write, if it has waited long enough.
    pub fn take_due(&mut self, now: Time) -> Option<W> {
        (self.due() <= now).then(|| self.0.pop_front())?.map(|(_, _, write)| write)
    }

    /// When the oldest write lands by itself.
    pub fn due(&self) -> Time {
        self.0.front().map_or(Time::NEVER, |&(_, due, _)| due)
    }
}

/// Changes `read`, the bytes at `read_at`, as a write of `written` to `written_at` changes memory.
pub fn overlay(read: &mut [u8], read_at: u64, written: &[u8], written_at: u64) {
    let start = read_at.max(written_at);
    let read = read.iter_mut().skip((start - read_at) as usize);
    read.zip(written.iter().skip((start - written_at) as usize))
        .for_each(|(out, &byte)| *out = byte);
}
