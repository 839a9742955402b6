//! A file shared through memory. No descriptor stays open.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// A shared mapping of a file. Dropping it unmaps the file.
pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping only owns an address range, which belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: a shared mapping gives out only a raw pointer, whose users order their own accesses.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the file at `path`, which is made of `len` zeros if it is not there yet.
    pub fn create(path: &Path, len: usize) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        if file.metadata()?.len() == 0 {
            file.set_len(len as u64)?;
        }
        Self::map(&file, len)
    }

    /// Maps the file at `path`, which must have `len` bytes.
    pub fn open(path: &Path, len: usize) -> io::Result<Self> {
        Self::map(&File::options().read(true).write(true).open(path)?, len)
    }

    fn map(file: &File, len: usize) -> io::Result<Self> {
        if file.metadata()?.len() != len as u64 {
            return Err(io::Error::other("another version of the simulator uses this folder"));
        }
        Self::part_of(file, 0, len)
    }

    /// Maps `len` bytes of a file, from `offset` on.
    pub fn part_of(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused range.
        let start =
            unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, offset)? };
        Ok(Self { start: start.cast(), len })
    }

    /// The first byte, which is page-aligned.
    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value mapped the range, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
