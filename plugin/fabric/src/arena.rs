//! Host memory of our own, for the NIC to use.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::Error;

struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping is only a range of addresses, which any thread may unmap.
unsafe impl Send for Mapping {}
// SAFETY: a shared mapping gives no access to its bytes, which are reached through disjoint chunks.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and the last chunk of it is gone.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Zeroed pages, handed out in chunks.
///
/// An arena has whole pages that hold nothing else, because registered pages may be missing from
/// the child of a `fork`.
pub struct Arena {
    mapping: Arc<Mapping>,
    used: usize,
}

/// A part of an [`Arena`], which the chunk keeps mapped. A chunk that has been posted to a NIC must
/// be left alone until that operation ends.
pub struct Chunk {
    _mapping: Arc<Mapping>,
    bytes: NonNull<[u8]>,
}

// SAFETY: a chunk is the only way to its bytes.
unsafe impl Send for Chunk {}

impl Arena {
    /// Maps at least `len` bytes.
    pub fn new(len: usize) -> Result<Self, Error> {
        let len = len.max(1).next_multiple_of(rustix::param::page_size());
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, disturbs nothing.
        let start = unsafe {
            mmap_anonymous(
                ptr::null_mut(),
                len,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE,
            )
        }
        .map_err(|errno| Error {
            call: "mmap",
            code: errno.raw_os_error(),
            text: errno.to_string(),
        })?;
        let start =
            NonNull::new(start.cast()).ok_or_else(|| Error::invalid("mmap", "it returned null"))?;
        Ok(Self { mapping: Arc::new(Mapping { start, len }), used: 0 })
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.mapping.start.as_ptr() as u64
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.mapping.len
    }

    /// The next `len` bytes. Panics if there are not so many left.
    pub fn take(&mut self, len: usize) -> Chunk {
        assert!(len <= self.mapping.len - self.used, "the arena was made too small");
        // SAFETY: the offset is within the mapping.
        let start = unsafe { self.mapping.start.add(self.used) };
        self.used += len;
        Chunk {
            _mapping: Arc::clone(&self.mapping),
            bytes: NonNull::slice_from_raw_parts(start, len),
        }
    }
}

impl Chunk {
    pub(crate) fn for_nic(&self) -> *mut std::ffi::c_void {
        self.bytes.as_ptr().cast()
    }
}

impl std::ops::Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised, and no other chunk's.
        unsafe { self.bytes.as_ref() }
    }
}

impl std::ops::DerefMut for Chunk {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are mapped, initialised and no other chunk's, and this chunk is
        // borrowed exclusively.
        unsafe { self.bytes.as_mut() }
    }
}
