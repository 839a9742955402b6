//! The structs that the kernels of NCCL 2.31 and 2.32 read. A pointer is an address of the GPU's.
//!
//! The fields that kernels keep for themselves, and those that they never read, start as zeros and
//! have names with an underscore here. The offsets are literals from NCCL's headers, so a slip
//! fails the build.

use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Declares structs, each with its size, and each field with its offset.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident = $size:literal { $($(#[$note:meta])* $offset:literal => $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name {
            $($(#[$note])* pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $size $(&& offset_of!($name, $field) == $offset)*);
    )*};
}

layouts! {
    /// One of the streams among which a kernel chooses. NCCL is given an array of them.
    Context = 240 {
        0 => data: Endpoint,
        80 => put_value: Endpoint,
        /// This and `signals` each point to an array of pointers to a [`Count`].
        160 => counters: u64,
        168 => signals: u64,
        176 => counter_count: u32,
        180 => signal_count: u32,
        184 => ranks: u32,
        188 => rank: u32,
        /// The index into each window's array at which this context finds its [`Window`].
        192 => rail: u32,
        /// A signal with no data is an empty write from our scratch space to the peer's.
        196 => scratch_key: u32,
        200 => _padding: u64,
        208 => scratch: u64,
        /// This and `remote_scratch_keys` point to arrays by rank, of `u64` and of `u32`.
        216 => remote_scratches: u64,
        224 => remote_scratch_keys: u64,
        232 => pool_key: u32,
        236 => pool_slot_bytes: u32,
    }

    /// A queue pair that posts.
    Endpoint = 80 {
        0 => queue_pair: u64,
        8 => _completion_queue: u64,
        /// This, `numbers` and `keys` point to arrays of `u16`, `u16` and `u32`, in rows of one
        /// entry for each rank. Row 0 is the target of writes with no signal, and row 1 + s is the
        /// target of signal s.
        16 => address_handles: u64,
        24 => numbers: u64,
        32 => keys: u64,
        40 => _lock: u64,
        /// Points to the NIC's count of this queue pair's finished work.
        48 => finished: u64,
        /// The kernels' count of the work that they have posted.
56 => submitted: u64,
        64 => entries: u32,
        68 => _padding: u32,
        /// Points to the pool. In backend version 1, a put-value is written from the slot of the
        /// pool that goes with its entry of the queue.
        72 => pool: u64,
    }

    /// A counter or a signal. The endpoint of a signal is not read.
    Count = 96 {
        0 => endpoint: Endpoint,
        80 => value: u64,
        88 => _value_at_reset: u64,
    }

    /// The start of a queue pair, in both backend versions.
    SendQueue = 64 {
        0 => _mask: u64,
        8 => max_buffers: u32,
        12 => entries: u32,
        16 => entry_mask: u32,
        20 => entries_log2: u32,
        24 => max_batch: u32,
        28 => _positions: [u32; 5],
        48 => ring: u64,
        56 => doorbell: u64,
    }

    QueuePairV1 = 128 {
        0 => sends: SendQueue,
        64 => _limits: [u32; 2],
        72 => _receives: [u64; 7],
    }

    QueuePairV2 = 144 {
        0 => sends: SendQueue,
        /// This and the next four fields say where the parts of a work request start.
        /// `inline_write_at` is 0 in a queue that takes no inline write.
        64 => remote_buffer_at: u8,
        65 => local_buffer_at: u8,
        66 => send_buffers_at: u8,
        67 => inline_send_at: u8,
        68 => inline_write_at: u8,
        69 => _padding: [u8; 3],
        72 => inline_bytes: u32,
        76 => max_rdma_buffers: u32,
        80 => entry_bytes: u16,
        82 => _more_padding: [u16; 3],
        88 => _receives: [u64; 7],
    }

    /// A window on one rail. A [`Part`] for each rank follows it.
    Window = 16 {
        0 => local_key: u32,
        4 => ranks: u32,
        8 => address: u64,
    }

    Part = 16 {
        0 => address: u64,
        8 => key: u32,
        12 => _padding: u32,
    }
}
