//! Memory, as NCCL describes it.

use std::os::fd::BorrowedFd;

/// The kind of memory, as NCCL states it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum MemoryKind {
    Host,
    Gpu,
}

/// A DMA-BUF in which the memory to register starts at `offset`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct DmaBuf<'a> {
    pub fd: BorrowedFd<'a>,
    pub offset: u64,
}

/// Names one registration. A handle that is stale or made up is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryHandle(pub u64);

/// Bytes to send, or room to receive them. With no bytes, the address and handle do not matter.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Message {
    pub address: u64,
    pub len: usize,
    pub tag: i32,
    pub handle: MemoryHandle,
}
