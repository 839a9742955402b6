//! Registering memory, by address and by DMA-BUF.

use std::iter::repeat_with;

use efa_model::counts::Resource;
use efa_model::cuda::stand_in::Run;
use efa_model::error::{EFAULT, EINVAL, EOPNOTSUPP, say};

use super::ioctl::Ioctl;
use super::{Call, Outcome, Refusal};
use crate::abi::queues::LOCAL_KEY;
use crate::abi::verbs::{MrResponse, RegisterMr, access, attribute};
use crate::bus::{Memory, Place};
use crate::objects::{Object, Objects, Region};
use crate::protocol::{Answer, Question, Range};

pub fn register(call: Call, ioctl: &Ioctl, objects: &mut Objects) -> Outcome {
    ioctl.respond(&create(call, ioctl.arguments()?, None, objects)?, &())
}

pub fn register_dmabuf(call: Call, ioctl: &Ioctl, objects: &mut Objects) -> Outcome {
    let address = ioctl.input(attribute::DMABUF_ADDRESS)?;
    let request = RegisterMr {
        start: address,
        len: ioctl.input(attribute::DMABUF_LENGTH)?,
        address,
        pd: ioctl.handle(attribute::DMABUF_PD)?,
        access: ioctl.input(attribute::DMABUF_ACCESS)?,
    };
    let dmabuf = (ioctl.input(attribute::DMABUF_FD)?, ioctl.input(attribute::DMABUF_OFFSET)?);
    let response = create(call, request, Some(dmabuf), objects)?;
    ioctl.output(attribute::DMABUF_LOCAL_KEY, &response.local_key)?;
    ioctl.output(attribute::DMABUF_REMOTE_KEY, &response.remote_key)?;
    Ok(ioctl.output_handle(attribute::DMABUF_HANDLE, response.handle)?)
}

fn create(
    mut call: Call,
    request: RegisterMr,
    dmabuf: Option<(i32, u64)>,
    objects: &mut Objects,
) -> Outcome<MrResponse> {
    let RegisterMr { start, len, address, .. } = request;
    let (pd, access) = (call.pd(objects, request.pd)?, checked_access(&call, request.access)?);
    if len == 0 || start.checked_add(len).is_none() {
        return Err(EINVAL.into());
    }
    let writable = access & access::LOCAL_WRITE != 0;
    let memory = pin(&mut call, Range { address: Some(start), len, writable, dmabuf })?;
    let (process, on_gpu) = (&call.process, memory.is_on_gpu());
    match (dmabuf, on_gpu) {
        (Some(_), _) => process.check_call("register_dmabuf")?,
        (None, true) => process.check_call("register_gpu_address")?,
        (None, false) => process.check_call("register_host_address")?,
    }
    if on_gpu && !process.config.profile.gpudirect {
        return Err(EFAULT.into());
    }

    let _lease = call.lease(Resource::Mr)?;
    let mut keys = repeat_with(|| process.scrambler().bits());
    let key =
        keys.find(|&key| key & LOCAL_KEY != 0 && !pd.has_key(key)).expect("the keys never end");
    let is_target = access & access::REMOTE_WRITE != 0;
    process.ledger.counters(pd.nic).count_registration(dmabuf.is_some(), on_gpu, is_target);
    let region = Region { pd, key, address, len, access, memory, _lease };
    let handle = objects.insert(call.owner(), Object::Mr(region.into()));
    Ok(MrResponse { handle, local_key: key & LOCAL_KEY, remote_key: key })
}

/// The rights that were asked for, if Linux and this NIC allow them.
fn checked_access(call: &Call, wanted: u32) -> Outcome<u32> {
    let (config, wanted) = (&call.process.config, wanted & !access::OPTIONAL);
    if wanted & access::REMOTE_WRITE != 0 && wanted & access::LOCAL_WRITE == 0 {
        return Err(EINVAL.into());
    }
    let reads = if config.nic_reads() { access::REMOTE_READ } else { 0 };
    let writes = if config.nic_writes() { access::REMOTE_WRITE } else { 0 };
    let is_supported = wanted & !(access::LOCAL_WRITE | reads | writes) == 0;
    is_supported.then_some(wanted).ok_or(EOPNOTSUPP.into())
}

pub fn pin(call: &mut Call, range: Range) -> Outcome<std::rc::Rc<Memory>> {
    let place = match call.answer.take() {
        Some(Answer::Host(address)) => Place::Host(Run { address, len: range.len }),
        Some(Answer::StandIn(runs)) => Place::StandIn(runs),
        Some(Answer::Gpu(shared)) => {
            let imported = shared.import(&call.files, call.process.config.whole_blocks);
            Place::Gpu(imported.map_err(|why| {
                say(format_args!("the device cannot open a process's GPU memory: {why}"));
                EFAULT
            })?)
        }
        Some(Answer::EventFile(_)) | None => return Err(Refusal::Ask(Question::Pin(range))),
    };
    Ok(Memory::pin(call.process.clone(), call.file.nic, place)?)
}
