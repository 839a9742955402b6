//! The sizes that all endpoints agree on.

/// The most rails that an endpoint has, and the most stripes in a message.
pub const MAX_RAILS: usize = 8;
/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;
/// The largest message: NCCL's limit, and that of one EFA write.
pub const MAX_MESSAGE_BYTES: u32 = 1 << 30;
/// The largest message that travels in a packet, and the size of a bounce buffer.
pub const MAX_EAGER_BYTES: usize = 8192;
/// The largest packet: an eager message and some grants, within EFA's limit of 8928 bytes.
pub const MAX_PACKET_BYTES: usize = MAX_EAGER_BYTES + 512;
/// The most unfinished requests on a comm. NCCL may have 32 sends for each buffer of a receive.
pub const MAX_REQUESTS: usize = 32 * MAX_GROUP;
/// The most credits of one comm: the depth of NCCL's pipeline.
pub(crate) const MAX_CREDITS: u8 = 8;
/// The most comms, and the most listeners, of one endpoint.
pub const MAX_CONNECTIONS: usize = 1 << 20;
/// The most ranks in a GIN group, by the bits that a write's cookie has for them.
pub const MAX_RANKS: usize = 1 << 16;
