//! The arguments of operations. The plugin is left to check that they make sense.

use std::marker::PhantomData;
use std::ptr::null_mut;

use nccl_sys::{NCCL_NET_SIGNAL_OP_ADD, NCCL_NET_SIGNAL_OP_INC};

use crate::opaque::Opaque;

/// An offset into a window, on whichever rank the operation says.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub(crate) handle: Opaque,
    pub(crate) offset: u64,
    window: PhantomData<&'a ()>,
}

impl Place<'_> {
    /// No window: the source and destination of a signal without data.
    pub const NULL: Self = Self { handle: null_mut(), offset: 0, window: PhantomData };

    /// A place behind any handle.
    ///
    /// # Safety
    /// The handle stays registered while this lives, or the plugin is known to refuse it.
    pub unsafe fn from_raw(handle: Opaque, offset: usize) -> Self {
        Self { handle, offset: offset as u64, window: PhantomData }
    }
}

/// The bytes that a put or a get moves.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// The source of a put, or the destination of a get.
    pub local: Place<'a>,
    /// The other end, on `rank`.
    pub remote: Place<'a>,
    /// The size in bytes.
    pub size: usize,
    /// The other rank, which may be the caller itself.
    pub rank: u32,
    /// The hint that more operations for that rank follow, in Rma v15.
    pub aggregates: bool,
}

impl<'a> Transfer<'a> {
    /// `size` bytes between `local` and `remote` on `rank`.
    pub fn new(local: Place<'a>, rank: usize, remote: Place<'a>, size: usize) -> Self {
        Self { local, remote, size, rank: rank.try_into().unwrap_or(u32::MAX), aggregates: false }
    }

    /// What goes with a signal that has no data.
    pub fn nothing(rank: usize) -> Self {
        Self::new(Place::NULL, rank, Place::NULL, 0)
    }
}

/// A change to a 64-bit word on the target of a put.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    /// The word.
    pub place: Place<'a>,
    /// One of `NCCL_NET_SIGNAL_OP_*`.
    pub op: u32,
    /// What an ADD adds.
    pub value: u64,
    /// Whether the signal must wait for earlier puts too. In the Gin tables it always must.
    pub is_strong: bool,
}

impl<'a> Signal<'a> {
    /// Adds 1. `value` is set to another number, to show that the plugin ignores it.
    pub fn inc(place: Place<'a>) -> Self {
        Self { op: NCCL_NET_SIGNAL_OP_INC, ..Self::add(place, 0x5A1E) }
    }

    /// Adds `value`.
    pub fn add(place: Place<'a>, value: u64) -> Self {
        Self { place, op: NCCL_NET_SIGNAL_OP_ADD, value, is_strong: true }
    }
}
