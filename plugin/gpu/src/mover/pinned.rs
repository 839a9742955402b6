//! Pinned host memory, from a pool that never shrinks.
//!
//! `cuMemFreeHost` and `cuMemHostUnregister` wait for the device, so neither is ever called. Weft
//! maps the pages itself and only registers them with CUDA, because pages from `cuMemHostAlloc`
//! would be freed while still in use when the application destroys its context.

use std::ffi::c_void;
use std::ptr;

use parking_lot::Mutex;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::driver::call;
use crate::{Context, Driver, Error, Memory, Result};

static POOL: Mutex<Vec<Block>> = Mutex::new(Vec::new());

#[derive(Clone, Debug)]
struct Block {
    address: u64,
    size: usize,
    /// The context that last pinned the block. It may have been destroyed since.
    owner: Context,
}

/// Page-aligned host memory that the GPU copies to and from without the CPU's help.
///
/// The CPU can use the memory even after its context is destroyed. Dropping this value calls no
/// CUDA function: the memory stays pinned, and is reused by the next
/// [`Mover::pin`](super::Mover::pin) of a similar size.
#[derive(Debug)]
pub struct Pinned(Block);

impl Pinned {
    /// Takes a block from the pool or maps a new one, and pins it. The caller must have entered
    /// `context`.
    pub(super) fn new(context: &Context, len: usize) -> Result<Self> {
        let driver = &context.driver;
        let mut pinned = Self(match Block::reuse(context, len) {
            Some(block) => block,
            None => Block::map(context, len)?,
        });
        if !pinned.is_pinned(driver) {
            let (address, size, flags) = (pinned.address() as *mut c_void, pinned.size(), 0);
            // SAFETY: the pool mapped these pages, and never unmaps them.
            unsafe { call!(driver, cuMemHostRegister(address, size, flags)) }?;
            pinned.0.owner = context.clone();
        }
        Ok(pinned)
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The size in bytes, which is what was asked for or more.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// False once the context that pinned the memory has been destroyed or reset, or the driver has
    /// shut down.
    pub(super) fn is_pinned(&self, driver: &Driver) -> bool {
        self.0.is_pinned(driver)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        POOL.lock().push(self.0.clone());
    }
}

impl Block {
    /// Takes from the pool the smallest block that fits, wastes at most half, and is not pinned by
    /// another context. Among equal blocks it takes the one that was used last.
    fn reuse(context: &Context, len: usize) -> Option<Self> {
        let most = len.max(rustix::param::page_size()).saturating_mul(2);
        let mut pool = POOL.lock();
        let usable = pool.iter().enumerate().rev().filter(|(_, block)| {
            (len..=most).contains(&block.size)
                && block.owner.driver.is_same_library(&context.driver)
                && (block.owner == *context || !block.is_pinned(&context.driver))
        });
        let (index, _) = usable.min_by_key(|(_, block)| block.size)?;
        Some(pool.remove(index))
    }

    fn map(context: &Context, len: usize) -> Result<Self> {
        // A size that cannot be rounded is left for the kernel to refuse.
        let size = len.max(1).checked_next_multiple_of(rustix::param::page_size()).unwrap_or(len);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let pages = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) };
        let pages = pages.map_err(|error| Error::HostMemory { len, reason: error.to_string() })?;
        // Before Linux 5.12, a write after a fork would give this process a copy of the page, while
        // the GPU kept the original.
        // SAFETY: the pages were mapped just above, and no child process needs them.
        let _ = unsafe { mm::madvise(pages, size, Advice::LinuxDontFork) };
        Ok(Self { address: pages as u64, size, owner: context.clone() })
    }

    fn is_pinned(&self, driver: &Driver) -> bool {
        driver.classify(self.address, 1) == Ok(Memory::Host { pinned: true })
    }
}
