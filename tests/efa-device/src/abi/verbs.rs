//! The commands of Linux's user verbs, and the parts that the efa driver adds to them.

/// An ioctl calls a method of an object. Each constant is the object's number and the method's.
pub mod method {
    /// Wraps one of the older commands.
    pub const INVOKE_WRITE: (u16, u16) = (0, 0);
    pub const QUERY_GID_ENTRY: (u16, u16) = (0, 6);
    pub const QUERY_COUNTERS: (u16, u16) = (0, 8);
    pub const ATTACH_COUNTER: (u16, u16) = (4, 2);
    pub const REG_DMABUF_MR: (u16, u16) = (7, 4);
    pub const CREATE_COUNTER: (u16, u16) = (19, 0);
    pub const DESTROY_COUNTER: (u16, u16) = (19, 1);
    pub const MODIFY_COUNTER: (u16, u16) = (19, 2);
}

/// The attributes of those methods.
pub mod attribute {
    pub const CORE_IN: u16 = 0;
    pub const CORE_OUT: u16 = 1;
    pub const COMMAND: u16 = 2;
    pub const DRIVER_IN: u16 = 0x1000;
    pub const DRIVER_OUT: u16 = 0x1001;

    pub const GID_ENTRY: u16 = 3;

    pub const DMABUF_HANDLE: u16 = 0;
    pub const DMABUF_PD: u16 = 1;
    pub const DMABUF_OFFSET: u16 = 2;
    pub const DMABUF_LENGTH: u16 = 3;
    pub const DMABUF_ADDRESS: u16 = 4;
    pub const DMABUF_FD: u16 = 5;
    pub const DMABUF_ACCESS: u16 = 6;
    pub const DMABUF_LOCAL_KEY: u16 = 7;
    pub const DMABUF_REMOTE_KEY: u16 = 8;

    pub const MOST_COUNTERS: u16 = 0;
    pub const HIGHEST_COUNT: u16 = 1;
    pub const COUNTABLE_OPERATIONS: u16 = 2;

    pub const COUNTER_HANDLE: u16 = 0;
    pub const COUNTER_OF_ERRORS: u16 = 1;
    pub const COUNTER_ADDS: u16 = 2;
    pub const COUNTER_VALUE: u16 = 3;
    pub const COUNTER_SUCCESSES_AT: u16 = 0x1000;
    pub const COUNTER_ERRORS_AT: u16 = 0x1001;

    pub const ATTACH_QP: u16 = 0;
    pub const ATTACH_COUNTER: u16 = 1;
    pub const ATTACH_OPERATIONS: u16 = 2;

    /// The flag that marks an output attribute as written.
    pub const VALID_OUTPUT: u16 = 2;
}

/// The older commands.
pub mod command {
    pub const GET_CONTEXT: u32 = 0;
    pub const QUERY_DEVICE: u32 = 1;
    pub const QUERY_PORT: u32 = 2;
    pub const ALLOC_PD: u32 = 3;
    pub const DEALLOC_PD: u32 = 4;
    pub const CREATE_AH: u32 = 5;
    pub const DESTROY_AH: u32 = 8;
    pub const REG_MR: u32 = 9;
    pub const DEREG_MR: u32 = 13;
    pub const CREATE_CQ: u32 = 18;
    pub const DESTROY_CQ: u32 = 20;
    pub const CREATE_QP: u32 = 24;
    pub const MODIFY_QP: u32 = 26;
    pub const DESTROY_QP: u32 = 27;
    /// Marks the extended form of a command, whose input does not start with a response's address.
    pub const EXTENDED: u32 = 1 << 31;
}

/// The rights of a memory region.
pub mod access {
    pub const LOCAL_WRITE: u32 = 1;
    pub const REMOTE_WRITE: u32 = 2;
    pub const REMOTE_READ: u32 = 4;
    /// Flags that a driver may ignore, such as relaxed ordering.
    pub const OPTIONAL: u32 = 0x3ff0_0000;
}

/// What a device says that it can do.
pub mod capability {
    pub const RDMA_READ: u32 = 1;
    pub const RNR_RETRY: u32 = 1 << 1;
    /// A completion carries the GID of a sender that has no address handle.
    pub const SENDER_GID: u32 = 1 << 3;
    pub const ORDERED_BLOCKS: u32 = 1 << 4;
    pub const RDMA_WRITE: u32 = 1 << 5;
    pub const UNSOLICITED_WRITES: u32 = 1 << 6;
    pub const COUNTERS: u32 = 1 << 8;
}

/// The operations of a queue pair that a counter can count.
pub mod counted {
    pub const SENDS: u32 = 1;
    pub const READS: u32 = 1 << 2;
    pub const WRITES: u32 = 1 << 4;
    pub const REMOTE_WRITES: u32 = 1 << 5;
    pub const ALL: u32 = SENDS | READS | WRITES | REMOTE_WRITES;
}

/// The bits that say which fields of [`ModifyQp`] are valid.
pub mod modify {
    pub const STATE: u32 = 1;
    pub const QKEY: u32 = 1 << 6;
    pub const RNR_RETRY: u32 = 1 << 11;
}

efa_model::layouts! {
    /// The head of an ioctl. Its attributes follow.
    Header = 24 {
        _length: u16,
        object: u16,
        method: u16,
        attributes: u16,
        _rest: [u32; 4],
    }

    Attribute = 16 {
        id: u16,
        len: u16,
        flags: u16,
        _reserved: u16,
        /// An input of up to 8 bytes, an object's handle, or else an address.
        data: u64,
    }

    /// Where a counter's value is kept.
    Location = 32 {
        /// 0 for a DMA-BUF, and 1 for an address.
        kind: u32,
        fd: i32,
        _flags: [u32; 2],
        /// An address, or for a DMA-BUF an offset.
        address: u64,
        len: u64,
    }

    GidEntry = 32 {
        gid: [u8; 16],
        _index: u32,
        port: u32,
        _rest: [u32; 2],
    }

    ContextResponse = 8 {
        event_fd: i32,
        completion_vectors: u32,
    }

    EfaContextResponse = 24 {
        _mask: u32,
        /// Which commands have a driver's part: bit 0 for the query, bit 1 for address handles.
        extended_commands: u32,
        sub_cqs: u16,
        inline_bytes: u16,
        max_send_ring_bytes: u32,
        max_batch: u16,
        min_send_depth: u16,
        wide_inline_bytes: u16,
        _rest: u16,
    }

    /// The command's plain form gets all but the last two fields.
    DeviceResponse = 184 {
        _versions_and_guids: [u64; 3],
        max_mr_bytes: u64,
        page_sizes: u64,
        vendor: u32,
        part: u32,
        _hardware_version: u32,
        max_qps: u32,
        max_qp_depth: u32,
        _flags: u32,
        max_buffers: u32,
        max_rdma_buffers: u32,
        max_cqs: u32,
        max_cq_entries: u32,
        max_mrs: u32,
        max_pds: u32,
        _other_transports: [u32; 14],
        max_ahs: u32,
        _shared_queues: [u32; 5],
        partition_keys: u16,
        _ack_delay: u8,
        ports: u8,
        _reserved: u32,
        _mask: u32,
        response_length: u32,
    }

    EfaDeviceResponse = 24 {
        _mask: u32,
        max_send_depth: u32,
        max_receive_descriptors: u32,
        max_send_buffers: u16,
        max_receive_buffers: u16,
        max_rdma_bytes: u32,
        capabilities: u32,
    }

    PortResponse = 40 {
        _flags: u32,
        max_message_bytes: u32,
        _counters: [u32; 2],
        gids: u32,
        partition_keys: u16,
        _lids: [u16; 2],
        state: u8,
        max_mtu: u8,
        active_mtu: u8,
        _subnet: [u8; 5],
        width: u8,
        speed: u8,
        physical_state: u8,
        _rest: [u8; 3],
    }

    /// The driver's response for a protection domain, and for an address handle.
    EfaNumberResponse = 8 {
        _mask: u32,
        number: u16,
        _reserved: u16,
    }

    CreateAh = 32 {
        _user_handle: u64,
        pd: u32,
        _reserved: u32,
        gid: [u8; 16],
    }

    RegisterMr = 32 {
        start: u64,
        len: u64,
        /// The address by which transfers name the first byte.
        address: u64,
        pd: u32,
        access: u32,
    }

    MrResponse = 12 {
        handle: u32,
        local_key: u32,
        remote_key: u32,
    }

    CreateCq = 16 {
        _user_handle: u64,
        entries: u32,
        _vector: u32,
    }

    EfaCreateCq = 12 {
        _mask: u32,
        entry_bytes: u32,
        sub_cqs: u16,
        /// Bit 1 asks for senders' GIDs.
        flags: u8,
        _reserved: u8,
    }

    /// The command's plain form gets only the first two fields.
    CqResponse = 16 {
        handle: u32,
        entries: u32,
        _mask: u32,
        response_length: u32,
    }

    EfaCqResponse = 40 {
        /// Bit 0 says that there is a doorbell.
        mask: u32,
        _reserved: u32,
        ring_key: u64,
        ring_bytes: u64,
        _number_and_doorbell_offset: u64,
        doorbell_key: u64,
    }

    CreateQp = 48 {
        _user_handle: u64,
        pd: u32,
        send_cq: u32,
        receive_cq: u32,
        _shared_queue: u32,
        capacity: QpCapacity,
        _signals_all: u8,
        kind: u8,
        _rest: u16,
    }

    QpCapacity = 20 {
        send_depth: u32,
        receive_depth: u32,
        send_buffers: u32,
        receive_buffers: u32,
        inline_bytes: u32,
    }

    EfaCreateQp = 20 {
        _mask: u32,
        receive_ring_bytes: u32,
        send_ring_bytes: u32,
        _kind: u32,
        /// Bit 0 asks for unsolicited write receive.
        flags: u16,
        _service_level: u16,
    }

    /// The command's plain form gets all but the last two fields.
    QpResponse = 40 {
        handle: u32,
        number: u32,
        capacity: QpCapacity,
        _reserved: u32,
        _mask: u32,
        response_length: u32,
    }

    EfaQpResponse = 64 {
        _mask_and_offsets: [u32; 4],
        receive_ring_key: u64,
        receive_ring_bytes: u64,
        receive_doorbell_key: u64,
        send_doorbell_key: u64,
        send_ring_key: u64,
        send_sub_cq: u16,
        receive_sub_cq: u16,
        _reserved: u32,
    }

    ModifyQp = 112 {
        _paths: [u32; 16],
        handle: u32,
        mask: u32,
        qkey: u32,
        _connection: [u32; 5],
        state: u8,
        _transport: [u8; 10],
        rnr_retry: u8,
        _rest: u32,
    }
}
