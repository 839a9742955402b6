//! A queue of packets from one process to another. Either process may die at any point without
//! harming the other.

use std::io;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::Mapping;

const CAPACITY: usize = 2 << 20;
const LINE: usize = 64;
/// Space that large packets must leave free, so that acknowledgements and probes get through.
const RESERVE: usize = 128 << 10;
/// In place of a payload's length: the next packet is at the start of the ring.
const WRAP: usize = usize::MAX;

#[repr(C, align(128))]
struct Cursor {
    /// Bytes since the ring was made.
    bytes: AtomicUsize,
    waiting: AtomicBool,
}

#[repr(C)]
struct Cursors {
    writer: Cursor,
    reader: Cursor,
}

#[repr(C)]
struct Record<H> {
    payload_len: usize,
    header: H,
}

/// One end of a ring whose packets have a header of type `H`, which holds no pointers.
pub struct Ring<H> {
    mapping: Mapping,
    /// The reader's cursor as the writer last saw it.
    read: usize,
    /// The end of what the writer has appended, published or not.
    written: usize,
    header: PhantomData<H>,
}

impl<H: Copy> Ring<H> {
    const FILE_LEN: usize = size_of::<Cursors>() + CAPACITY;
    const RECORD_LEN: usize = size_of::<Record<H>>().next_multiple_of(LINE);

    /// Makes the writing end.
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        Mapping::create(path, Self::FILE_LEN).map(Self::new)
    }

    /// Opens the reading end, and then removes the file, whose name is no longer needed.
    pub(super) fn adopt(path: &Path) -> io::Result<Self> {
        let mapping = Mapping::open(path, Self::FILE_LEN)?;
        let _ = std::fs::remove_file(path);
        Ok(Self::new(mapping))
    }

    fn new(mapping: Mapping) -> Self {
        // Touch every page now, so that the ring's growth does not look like a leak in the program
        // under test.
        for offset in (0..Self::FILE_LEN).step_by(4096) {
            // SAFETY: the byte is in the mapping, and its value is not used.
            unsafe { mapping.start().add(offset).read_volatile() };
        }
        Self { mapping, read: 0, written: 0, header: PhantomData }
    }

    /// Appends a packet of `len` bytes that `fill` provides, unless there is no room. The reader
    /// does not see the packet until [`Self::publish`].
    pub fn push(&mut self, header: H, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let written = self.written;
        let size = Self::RECORD_LEN + len.next_multiple_of(LINE);
        let tail = CAPACITY - written % CAPACITY;
        let start = if size > tail { written + tail } else { written };
        let reserve = if len > 1024 { RESERVE } else { 0 };
        if !self.has_room(start + size + reserve) {
            return false;
        }
        // SAFETY: the reader has left everything from `written` to `start + size`. Records are
        // aligned to a line, and this one does not cross the end of the ring.
        unsafe {
            self.at(written).cast::<usize>().write(WRAP);
            self.at(start).cast::<Record<H>>().write(Record { payload_len: len, header });
            fill(std::slice::from_raw_parts_mut(self.at(start).add(Self::RECORD_LEN), len));
        }
        self.written = start + size;
        true
    }

    pub fn publish(&self) {
        self.cursors().writer.bytes.store(self.written, SeqCst);
    }

    fn has_room(&mut self, end: usize) -> bool {
        if end - self.read > CAPACITY {
            self.cursors().reader.waiting.store(true, SeqCst);
            self.read = self.cursors().reader.bytes.load(SeqCst);
        }
        end - self.read <= CAPACITY
    }

    /// Hands the oldest packet, if there is one, to `consume`. If `consume` returns `None`, the
    /// packet stays in the ring.
    pub fn pop<T>(&mut self, consume: impl FnOnce(H, &[u8]) -> Option<T>) -> Option<T> {
        let mut start = self.cursors().reader.bytes.load(Relaxed);
        if start == self.cursors().writer.bytes.load(SeqCst) {
            return None;
        }
        // SAFETY: the writer, which runs this same code, has published a record here or at the
        // start of the ring, and leaves it alone until the reader's cursor has passed it.
        let (header, payload) = unsafe {
            if self.at(start).cast::<usize>().read() == WRAP {
                start = start.next_multiple_of(CAPACITY);
            }
            let record = self.at(start).cast::<Record<H>>().read();
            let payload = self.at(start).add(Self::RECORD_LEN);
            (record.header, std::slice::from_raw_parts(payload, record.payload_len))
        };
        let result = consume(header, payload)?;
        let end = start + Self::RECORD_LEN + payload.len().next_multiple_of(LINE);
        self.cursors().reader.bytes.store(end, SeqCst);
        Some(result)
    }

    /// Whether the writer has run short of room since the reader last asked.
    pub fn writer_waits(&self) -> bool {
        let waiting = &self.cursors().reader.waiting;
        waiting.load(SeqCst) && waiting.swap(false, SeqCst)
    }

    fn cursors(&self) -> &Cursors {
        // SAFETY: the mapping starts with the cursors, which are atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    fn at(&self, cursor: usize) -> *mut u8 {
        self.mapping.start().wrapping_add(size_of::<Cursors>() + cursor % CAPACITY)
    }
}
