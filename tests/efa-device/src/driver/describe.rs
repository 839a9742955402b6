//! What a NIC says of itself. `docs/contributing/device.md` tells which of these figures are guesses.

use efa_model::config::Config;
use efa_model::counts::Resource;
use efa_model::error::ENODEV;
use efa_model::nic::{INLINE, MAX_BATCH, MAX_RMA, MTU, WIDE_INLINE};

use super::ioctl::Ioctl;
use super::{Call, Outcome, Refusal};
use crate::abi::queues::NARROW;
use crate::abi::verbs::*;
use crate::protocol::{Answer, Question};

const MAX_SEND_BUFFERS: u16 = 2;
pub const MAX_RECEIVE_BUFFERS: u16 = 3;

/// The most that a queue pair can be asked for.
pub fn capacity(config: &Config) -> QpCapacity {
    // rdma-core rounds each ring up to a power of two, so no other limit could be reached.
    let depth = |entries: usize| 1 << entries.ilog2();
    QpCapacity {
        // rdma-core never rings for a whole send queue at once, and crashes on a queue of one
        // entry.
        send_depth: depth(config.tx_depth).max(2),
        // libfabric divides this by the buffers of a receive, and rounds down to a power of two.
        receive_depth: 4 * depth(config.rx_depth),
        send_buffers: MAX_SEND_BUFFERS.into(),
        receive_buffers: MAX_RECEIVE_BUFFERS.into(),
        inline_bytes: if config.nic_counts() { WIDE_INLINE } else { INLINE } as u32,
    }
}

/// How many rings a completion queue has. libfabric's own data path reads only one, and is used on
/// every device after the first generation.
pub fn sub_cqs(config: &Config) -> u16 {
    if config.profile.generation == 1 { 2 } else { 1 }
}

pub fn capabilities(config: &Config) -> u32 {
    let optional = [
        (capability::RDMA_READ, config.nic_reads()),
        (capability::RDMA_WRITE, config.nic_writes()),
        (capability::UNSOLICITED_WRITES, config.nic_writes() && config.unsolicited),
        (capability::ORDERED_BLOCKS, config.promises_order()),
        (capability::COUNTERS, config.nic_counts()),
    ];
    let present = optional.into_iter().filter(|&(_, is_present)| is_present);
    present.fold(capability::RNR_RETRY | capability::SENDER_GID, |all, (bit, _)| all | bit)
}

pub fn context(call: &Call, ioctl: &Ioctl) -> Outcome {
    let Some(Answer::EventFile(event_fd)) = call.answer else {
        return Err(Refusal::Ask(Question::EventFile));
    };
    let config = &call.process.config;
    let QpCapacity { send_depth, inline_bytes, .. } = capacity(config);
    let efa = EfaContextResponse {
        extended_commands: 0b11,
        sub_cqs: sub_cqs(config),
        inline_bytes: INLINE as u16,
        max_send_ring_bytes: send_depth * NARROW as u32,
        wide_inline_bytes: inline_bytes as u16,
        max_batch: MAX_BATCH as u16,
        min_send_depth: send_depth.min(32) as u16,
        ..Default::default()
    };
    ioctl.respond(&ContextResponse { event_fd, completion_vectors: 1 }, &efa)
}

pub fn device(call: &Call, ioctl: &Ioctl) -> Outcome {
    let config = &call.process.config;
    let (limit, capacity) = (|resource| config.limit(resource) as u32, capacity(config));
    let core = DeviceResponse {
        max_mr_bytes: 1 << 37,
        page_sizes: 0xffff_f000,
        vendor: 0x1d0f,
        part: config.profile.nic_device_id().into(),
        max_qps: limit(Resource::Qp),
        max_qp_depth: capacity.send_depth.min(capacity.receive_depth),
        max_buffers: capacity.send_buffers,
        max_rdma_buffers: config.nic_reads().into(),
        max_cqs: limit(Resource::Cq),
        max_cq_entries: config.max_cq_entries as u32,
        max_mrs: limit(Resource::Mr),
        max_pds: limit(Resource::Pd),
        max_ahs: limit(Resource::Ah),
        partition_keys: 1,
        ports: 1,
        response_length: size_of::<DeviceResponse>() as u32,
        ..Default::default()
    };
    let efa = EfaDeviceResponse {
        max_send_depth: capacity.send_depth,
        max_receive_descriptors: capacity.receive_depth,
        max_send_buffers: MAX_SEND_BUFFERS,
        max_receive_buffers: MAX_RECEIVE_BUFFERS,
        max_rdma_bytes: if config.nic_reads() { MAX_RMA as u32 } else { 0 },
        capabilities: capabilities(config),
        ..Default::default()
    };
    ioctl.respond(&core, &efa)
}

pub fn port(call: &Call, ioctl: &Ioctl) -> Outcome {
    const ACTIVE: u8 = 4;
    const LINK_UP: u8 = 5;
    const MTU_4096: u8 = 5;
    let (_, nic) =
        call.process.config.nics.iter().find(|(id, _)| *id == call.file.nic).ok_or(ENODEV)?;
    // InfiniBand's codes for 4 or 8 lanes, and for 25 or 50 Gb/s on each.
    let (width, speed) = match nic.gbps {
        ..=100 => (2, 32),
        101..=200 => (2, 64),
        _ => (4, 64),
    };
    let response = PortResponse {
        max_message_bytes: MTU as u32,
        gids: 1,
        partition_keys: 1,
        state: ACTIVE,
        max_mtu: MTU_4096,
        active_mtu: MTU_4096,
        width,
        speed,
        physical_state: LINK_UP,
        ..Default::default()
    };
    ioctl.respond(&response, &())
}

pub fn gid(call: &Call, ioctl: &Ioctl) -> Outcome {
    let entry = GidEntry { gid: call.file.nic.gid(), port: 1, ..Default::default() };
    Ok(ioctl.output(attribute::GID_ENTRY, &entry)?)
}
