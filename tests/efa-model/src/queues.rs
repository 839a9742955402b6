//! The entries of EFA's send, receive and completion queues.

use zerocopy::IntoBytes;

use crate::error::Status;
use crate::nic::{INLINE, WIDE_INLINE};

/// Declares structs that are exchanged as bytes, each with the size that it must have.
#[macro_export]
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident = $size:literal { $($(#[$note:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name {
            $($(#[$note])* pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

/// The sizes of a send queue's entries. A wide one has room for the bytes of a small write.
pub const NARROW: usize = 64;
pub const WIDE: usize = size_of::<SendEntry>();

/// The operations, as both kinds of entry number them.
pub mod opcode {
    pub const SEND: u8 = 0;
    pub const READ: u8 = 1;
    pub const WRITE: u8 = 2;
}

/// The bits of [`SendEntry::operation`] above the opcode, and of [`SendEntry::flags`].
pub mod send {
    pub const OPCODE: u8 = 0x0f;
    pub const HAS_IMMEDIATE: u8 = 1 << 4;
    pub const INLINE: u8 = 1 << 5;

    pub const PHASE: u8 = 1;
}

/// The bits of [`CompletionEntry::flags`].
pub mod completion {
    pub const PHASE: u8 = 1;
    pub const OF_SEND_QUEUE: u8 = 1 << 1;
    pub const OF_RECEIVE_QUEUE: u8 = 2 << 1;
    pub const HAS_IMMEDIATE: u8 = 1 << 3;
    pub const OPCODE_SHIFT: u8 = 4;
    /// A write with an immediate has landed without taking a receive.
    pub const UNSOLICITED: u8 = 1 << 7;
}

/// The mask of a local key, which has 24 bits. A remote key has 32.
pub const LOCAL_KEY: u32 = 0x00ff_ffff;
/// Marks the last descriptor of a receive, in [`ReceiveEntry::key_and_flags`].
pub const LAST_OF_RECEIVE: u32 = 1 << 31;
/// In [`CompletionEntry::sender_ah`], a sender for which the receiver has no address handle.
pub const UNKNOWN_SENDER: u16 = 0xffff;

layouts! {
    /// An entry of a send queue. A narrow entry lacks the last field.
    SendEntry = 128 {
        id: u16,
        operation: u8,
        flags: u8,
        target_qp: u16,
        /// The bytes of an inline send or write. Otherwise, how many buffers there are.
        count: u16,
        immediate: u32,
        ah: u16,
        _hints: u16,
        qkey: u32,
        _reserved: [u32; 3],
        /// A send's buffers or its inline bytes. For RDMA, the remote buffer and then the local one.
        buffers: [Buffer; 2],
        _more_inline_bytes: [u64; 8],
    }

    Buffer = 16 {
        len: u32,
        key: u32,
        address: u64,
    }

    /// One buffer of a receive.
    ReceiveEntry = 16 {
        address: u64,
        id: u16,
        len: u16,
        key_and_flags: u32,
    }

    /// An entry of a completion queue. A completion of a send queue uses only the first four
    /// fields.
    CompletionEntry = 32 {
        id: u16,
        status: u8,
        flags: u8,
        qp: u16,
        /// The lower half of the length.
        len: u16,
        sender_ah: u16,
        sender_qp: u16,
        immediate: u32,
        /// The GID of an unknown sender. For a write, the upper half of the length.
        extra: [u8; 16],
    }
}

impl SendEntry {
    /// The bytes of a send or a write that carries them itself.
    pub fn inline_bytes(&self) -> Option<&[u8]> {
        let remote_buffers = usize::from(self.operation & send::OPCODE != opcode::SEND);
        let start = std::mem::offset_of!(Self, buffers) + remote_buffers * size_of::<Buffer>();
        let len = usize::from(self.count).min(WIDE_INLINE);
        (self.operation & send::INLINE != 0).then(|| &self.as_bytes()[start..][..len])
    }

    /// Checks that the entry's inline bytes, if it has any, fit a queue whose entries have
    /// `entry_bytes`.
    pub fn check_inline(&self, entry_bytes: usize) -> Result<(), Status> {
        let limit = match (self.operation & send::OPCODE, entry_bytes) {
            _ if self.operation & send::INLINE == 0 => return Ok(()),
            (opcode::SEND, NARROW) => INLINE,
            (opcode::SEND | opcode::WRITE, WIDE) => WIDE_INLINE,
            _ => return Err(Status::UnsupportedOperation),
        };
        if usize::from(self.count) <= limit { Ok(()) } else { Err(Status::BadLocalLength) }
    }

    /// The initiator's buffers.
    pub fn local_buffers(&self) -> &[Buffer] {
        match self.operation & send::OPCODE {
            _ if self.inline_bytes().is_some() => &[],
            opcode::SEND => &self.buffers[..usize::from(self.count).min(2)],
            _ => &self.buffers[1..],
        }
    }

    /// The target's buffer, for RDMA.
    pub fn remote_buffer(&self) -> Buffer {
        self.buffers[0]
    }

    pub fn immediate(&self) -> Option<u32> {
        (self.operation & send::HAS_IMMEDIATE != 0).then_some(self.immediate)
    }
}
