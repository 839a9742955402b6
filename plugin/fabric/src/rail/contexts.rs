//! The context of each operation: 64 bytes that the provider may use, and what we keep with it.

use std::collections::VecDeque;
use std::ffi::c_void;

use libfabric_sys as sys;

use super::{Descriptor, Trouble};
use crate::{Arena, Chunk, Error};

/// What a context is for. A context never changes its role.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// A receive for a packet.
    Receive,
    /// A receive for a peer's write to consume, where writes with data need one.
    WriteReceive,
    Send,
    /// A write or a read.
    Transfer,
}

pub(super) struct Context<T> {
    pub role: Role,
    /// How many completions the operation awaits. It ends with the last, and reports the first `error`.
    pub parts: u8,
    pub error: Option<Box<Error>>,
    pub note: T,
    /// The context's buffer, and how much of it a send has filled.
    pub chunk: Chunk,
    pub len: u32,
    /// The descriptor of the region that holds `chunk`.
    pub descriptor: Descriptor,
    next_idle: u32,
}

pub(super) struct Contexts<T> {
    /// The provider's bytes, for as many contexts as there can ever be. They never move, so a
    /// pointer gives an index by arithmetic. Their pages are not touched until they are used.
    scratch: Chunk,
    scratch_slots: usize,
    pub all: Vec<Context<T>>,
    /// The heads of the lists of idle receives, sends and transfers.
    idle: [u32; 3],
    /// Transfer contexts that are kept out of use, oldest first. The context of a failed transfer swaps
    /// with the oldest, so that a repeated report of that failure is not taken for a new operation's.
    resting: VecDeque<usize>,
}

const BYTES: usize = size_of::<sys::fi_context2>();
const _: () = assert!(BYTES.is_power_of_two());
/// Ends a list.
const NONE: u32 = u32::MAX;

impl Role {
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::WriteReceive)
    }

    #[inline]
    fn list(self) -> usize {
        (self as usize).saturating_sub(1)
    }
}

impl<T: Copy + Default> Contexts<T> {
    /// An empty set, with room for `most` contexts.
    pub fn new(most: usize) -> Result<Self, Error> {
        let scratch = Arena::new(most * BYTES)?.take(most * BYTES);
        let (all, resting) = Default::default();
        Ok(Self { scratch, scratch_slots: most, all, idle: [NONE; 3], resting })
    }

    /// Adds idle contexts, whose buffers are in the region of `descriptor`.
    pub fn add(&mut self, wanted: impl Iterator<Item = (Role, Chunk)>, descriptor: Descriptor) {
        let first = self.all.len();
        self.all.extend(wanted.map(|(role, chunk)| {
            let (error, note) = Default::default();
            Context { role, parts: 0, error, note, chunk, len: 0, descriptor, next_idle: NONE }
        }));
        assert!(self.all.len() <= self.scratch_slots, "there are more contexts than was foreseen");
        (first..self.all.len()).rev().for_each(|index| self.release(index));
    }

    /// Moves `spares` idle transfer contexts to `resting`.
    pub fn rest(&mut self, spares: usize) {
        for _ in 0..spares {
            let Some((index, context, _)) = self.take(Role::Transfer) else { return };
            context.parts = 0;
            self.resting.push_back(index);
        }
    }

    /// Takes an idle context, which then awaits one completion. Both kinds of receive share one list.
    #[inline]
    pub fn take(&mut self, role: Role) -> Option<(usize, &mut Context<T>, *mut c_void)> {
        let index = self.idle[role.list()] as usize;
        let pointer = self.pointer(index);
        let context = self.all.get_mut(index)?;
        (self.idle[role.list()], context.parts) = (context.next_idle, 1);
        Some((index, context, pointer))
    }

    /// Makes a context idle. It must be neither posted nor idle already.
    #[inline]
    pub fn release(&mut self, index: usize) {
        let context = &mut self.all[index];
        let first = &mut self.idle[context.role.list()];
        (context.parts, context.next_idle) = (0, std::mem::replace(first, index as u32));
    }

    #[inline]
    pub fn has_idle(&self, role: Role) -> bool {
        self.idle[role.list()] != NONE
    }

    pub fn has_two_idle(&self, role: Role) -> bool {
        self.all.get(self.idle[role.list()] as usize).is_some_and(|first| first.next_idle != NONE)
    }

    /// The role of the receive that is taken next, if any is idle.
    pub fn next_receive(&self) -> Option<Role> {
        Some(self.all.get(self.idle[Role::Receive.list()] as usize)?.role)
    }

    #[inline]
    pub fn pointer(&self, index: usize) -> *mut c_void {
        self.scratch.for_nic().wrapping_byte_add(index.wrapping_mul(BYTES))
    }

    /// The posted context at `pointer`, and its index. `None` for any other pointer, such as null.
    #[inline]
    pub fn find(&mut self, pointer: *mut c_void) -> Option<(usize, &mut Context<T>)> {
        let index = self.index_of(pointer);
        Some((index, self.all.get_mut(index).filter(|context| context.parts > 0)?))
    }

    /// The role of the context at `pointer`, if that is one of ours and is not posted.
    pub fn role_of_unposted(&self, pointer: *mut c_void) -> Option<Role> {
        let context = self.all.get(self.index_of(pointer))?;
        (context.parts == 0).then_some(context.role)
    }

    #[inline]
    fn index_of(&self, pointer: *mut c_void) -> usize {
        // The rotation turns a misaligned offset into an index that is far out of range.
        let offset = pointer.addr().wrapping_sub(self.scratch.for_nic().addr());
        offset.rotate_right(BYTES.ilog2())
    }

    /// Takes a completion of a send or a transfer that has failed, now or in an earlier part. With
    /// the last completion, it frees the context and returns the failure.
    #[cold]
    #[inline(never)]
    pub fn fail(&mut self, index: usize, failure: Option<Box<Error>>) -> Option<Box<Trouble<T>>> {
        let Context { role, parts, error, note, chunk, len, .. } = &mut self.all[index];
        *error = error.take().or(failure);
        *parts = parts.checked_sub(1)?;
        let error = *error.take_if(|_| *parts == 0)?;
        let trouble = match role {
            Role::Send => Trouble::Undelivered(*note, error, chunk[..*len as usize].to_vec()),
            _ => Trouble::Failed(*note, error),
        };
        let rested = (*role == Role::Transfer).then(|| self.resting.pop_front()).flatten();
        if rested.is_some() {
            self.resting.push_back(index);
        }
        self.release(rested.unwrap_or(index));
        Some(trouble.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_transfers_context_rests_while_there_are_spares() {
        const SPARES: usize = 3;
        let mut arena = Arena::new(1).unwrap();
        let wanted = (0..=SPARES).map(|_| (Role::Transfer, arena.take(0)));
        let (mut contexts, mut used) = (Contexts::<()>::new(SPARES + 1).unwrap(), Vec::new());
        contexts.add(wanted, Descriptor(std::ptr::null_mut()));
        contexts.rest(SPARES);
        for _ in 0..2 * (SPARES + 1) {
            let (index, _, pointer) = contexts.take(Role::Transfer).unwrap();
            assert!(!contexts.has_idle(Role::Transfer));
            assert!(contexts.fail(index, Some(Error::invalid("fi_write", "").into())).is_some());
            assert!(contexts.role_of_unposted(pointer) == Some(Role::Transfer));
            used.push(index);
        }
        assert_eq!(used, [3, 0, 1, 2, 3, 0, 1, 2]);
    }
}
