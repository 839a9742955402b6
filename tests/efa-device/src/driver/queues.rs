//! Making completion queues and queue pairs.

use std::cell::{Cell, RefCell};

use efa_model::counts::Resource;
use efa_model::error::{EINVAL, EOPNOTSUPP};
use efa_model::nic::INLINE;

use super::ioctl::Ioctl;
use super::{Call, Outcome, describe};
use crate::abi::queues::{CompletionEntry, NARROW, ReceiveEntry, WIDE};
use crate::abi::verbs::*;
use crate::objects::{CompletionQueue, Object, Objects, QueuePair};
use crate::rings::{CompletionRings, WorkRing};

pub fn create_cq(call: &Call, ioctl: &Ioctl, objects: &mut Objects) -> Outcome {
    const WITH_SENDER_GID: u8 = 1 << 1;
    let (CreateCq { entries, .. }, config) = (ioctl.arguments()?, &call.process.config);
    let efa: EfaCreateCq = ioctl.input(attribute::DRIVER_IN)?;
    let is_valid = (1..=config.max_cq_entries).contains(&(entries as usize))
        && efa.entry_bytes as usize == size_of::<CompletionEntry>()
        && efa.sub_cqs == describe::sub_cqs(config);
    if !is_valid {
        return Err(EINVAL.into());
    }
    let _lease = call.lease(Resource::Cq)?;
    let rings = CompletionRings::new(&call.file, entries as usize, efa.sub_cqs)?;
    let response = EfaCqResponse {
        mask: 1,
        ring_key: rings.entries.key,
        ring_bytes: rings.entries.len as u64,
        doorbell_key: rings.doorbell.key,
        ..Default::default()
    };
    let cq = CompletionQueue { rings, tells_gids: efa.flags & WITH_SENDER_GID != 0, _lease };
    let handle = objects.insert(call.owner(), Object::Cq(cq.into()));
    let response_length = size_of::<CqResponse>() as u32;
    ioctl.respond(&CqResponse { handle, entries, response_length, ..Default::default() }, &response)
}

pub fn create_qp(call: &Call, ioctl: &Ioctl, objects: &mut Objects) -> Outcome {
    const WITH_UNSOLICITED_WRITES: u16 = 1;
    let (request, efa): (CreateQp, EfaCreateQp) =
        (ioctl.arguments()?, ioctl.input(attribute::DRIVER_IN)?);
    let unsolicited = efa.flags & WITH_UNSOLICITED_WRITES != 0;
    check_qp(call, &request, &efa, unsolicited)?;
    let cq = |handle| match objects.get(&call.file, handle)? {
        Object::Cq(cq) => Ok((cq.clone(), cq.rings.assign())),
        _ => Err(EINVAL),
    };
    let qp = QueuePair {
        process: call.process.clone(),
        pd: call.pd(objects, request.pd)?,
        _lease: call.lease(Resource::Qp)?,
        number: objects.free_qp_number(call.file.nic),
        sends: WorkRing::new(&call.file, efa.send_ring_bytes, entry_bytes(&request))?,
        receives: WorkRing::new(&call.file, efa.receive_ring_bytes, size_of::<ReceiveEntry>())?,
        send_cq: cq(request.send_cq)?,
        receive_cq: cq(request.receive_cq)?,
        unsolicited,
        attributes: Cell::default(),
        counters: RefCell::default(),
    };
    let efa = EfaQpResponse {
        receive_ring_key: qp.receives.entries.key,
        receive_ring_bytes: qp.receives.entries.len as u64,
        receive_doorbell_key: qp.receives.doorbell.key,
        send_doorbell_key: qp.sends.doorbell.key,
        send_ring_key: qp.sends.entries.key,
        send_sub_cq: qp.send_cq.1,
        receive_sub_cq: qp.receive_cq.1,
        ..Default::default()
    };
    let core = QpResponse {
        number: qp.number.into(),
        handle: objects.insert(call.owner(), Object::Qp(qp.into())),
        capacity: request.capacity,
        response_length: size_of::<QpResponse>() as u32,
        ..Default::default()
    };
    ioctl.respond(&core, &efa)
}

fn entry_bytes(request: &CreateQp) -> usize {
    if request.capacity.inline_bytes as usize > INLINE { WIDE } else { NARROW }
}

fn check_qp(call: &Call, request: &CreateQp, efa: &EfaCreateQp, unsolicited: bool) -> Outcome {
    /// EFA's own transport. The emulated device has no datagram queue pairs.
    const SRD: u8 = 0xff;
    let config = &call.process.config;
    let lacks_unsolicited = describe::capabilities(config) & capability::UNSOLICITED_WRITES == 0;
    if request.kind != SRD || (unsolicited && lacks_unsolicited) {
        return Err(EOPNOTSUPP.into());
    }
    let (wanted, most) = (request.capacity, describe::capacity(config));
    let fits = wanted.send_depth <= most.send_depth
        && wanted.receive_depth <= most.receive_depth
        && wanted.send_buffers <= most.send_buffers
        && wanted.receive_buffers <= most.receive_buffers
        && wanted.inline_bytes <= most.inline_bytes
        && efa.send_ring_bytes as usize == wanted.send_depth as usize * entry_bytes(request)
        && efa.send_ring_bytes as usize <= most.send_depth as usize * NARROW;
    fits.then_some(()).ok_or(EINVAL.into())
}

pub fn modify_qp(call: &Call, ioctl: &Ioctl, objects: &Objects) -> Outcome {
    /// The states in which a queue pair receives, and in which it sends as well.
    const READY: [u8; 2] = [2, 3];
    const RETRY_FOR_EVER: u8 = 7;
    let request: ModifyQp = ioctl.input(attribute::CORE_IN)?;
    let Object::Qp(qp) = objects.get(&call.file, request.handle)? else {
        return Err(EINVAL.into());
    };
    let mut attributes = qp.attributes.get();
    if request.mask & modify::STATE != 0 {
        attributes.is_ready = READY.contains(&request.state);
    }
    if request.mask & modify::QKEY != 0 {
        attributes.qkey = request.qkey;
    }
    if request.mask & modify::RNR_RETRY != 0 {
        attributes.rnr_retries =
            (request.rnr_retry < RETRY_FOR_EVER).then_some(request.rnr_retry.into());
    }
    qp.attributes.set(attributes);
    ioctl.respond(&(), &())
}
