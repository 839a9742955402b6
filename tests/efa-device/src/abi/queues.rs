//! The entries of EFA's send, receive and completion queues.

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

/// The bits of a local key. A remote one has 32.
pub const LOCAL_KEY: u32 = 0x00ff_ffff;
/// Marks the last descriptor of a receive, in [`ReceiveEntry::key_and_flags`].
pub const LAST_OF_RECEIVE: u32 = 1 << 31;
/// In [`CompletionEntry::sender_ah`], a sender for which the receiver has no address handle.
pub const UNKNOWN_SENDER: u16 = 0xffff;

layouts! {
    SendEntry = 64 {
        id: u16,
        operation: u8,
        flags: u8,
        target_qp: u16,
        /// The bytes of an inline send. Otherwise, how many buffers there are.
        count: u16,
        immediate: u32,
        ah: u16,
        _hints: u16,
        qkey: u32,
        _reserved: [u32; 3],
        /// A send's buffers or its inline bytes. For RDMA, the remote buffer and then the local one.
        buffers: [Buffer; 2],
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

    /// That of a send queue uses only the first four fields.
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
