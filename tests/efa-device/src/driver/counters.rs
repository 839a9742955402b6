//! Counters of finished work, whose values a NIC stores in memory of the process's choice.

use std::rc::Rc;

use efa_model::counts::Resource;
use efa_model::cuda::stand_in::Run;
use efa_model::error::{EBUSY, EINVAL, EOPNOTSUPP, Result};
use efa_model::nic::MAX_COUNT;

use super::ioctl::Ioctl;
use super::{Call, Outcome, memory};
use crate::abi::verbs::{Location, attribute, counted};
use crate::bus::{Memory, Place};
use crate::objects::{Count, Counter, Object, Objects};
use crate::protocol::Range;
use crate::traffic::Traffic;

const IN_DMABUF: u32 = 0;
const WORD: u64 = size_of::<u64>() as u64;

pub fn describe(call: &Call, ioctl: &Ioctl) -> Outcome {
    let config = &call.process.config;
    if !config.nic_counts() {
        return Err(EOPNOTSUPP.into());
    }
    ioctl.output(attribute::MOST_COUNTERS, &(config.limit(Resource::Counter) as u32))?;
    ioctl.output(attribute::HIGHEST_COUNT, &MAX_COUNT)?;
    Ok(ioctl.output(attribute::COUNTABLE_OPERATIONS, &counted::ALL)?)
}

pub fn create(mut call: Call, ioctl: &Ioctl, objects: &mut Objects) -> Outcome {
    let (successes, errors): (Location, Location) =
        (ioctl.input(attribute::COUNTER_SUCCESSES_AT)?, ioctl.input(attribute::COUNTER_ERRORS_AT)?);
    // A command can ask its caller to pin only one range.
    if !call.process.config.nic_counts() || errors.kind == IN_DMABUF {
        return Err(EOPNOTSUPP.into());
    }
    if [successes, errors].iter().any(|it| it.len != WORD || !it.address.is_multiple_of(WORD)) {
        return Err(EINVAL.into());
    }
    let dmabuf = (successes.kind == IN_DMABUF).then_some((successes.fd, successes.address));
    let address = dmabuf.is_none().then_some(successes.address);
    let successes = memory::pin(&mut call, Range { address, len: WORD, writable: true, dmabuf })?;
    let errors = Place::Host(Run { address: errors.address, len: WORD });
    let errors = Memory::pin(call.process.clone(), call.file.nic, errors)?;
    call.process.check_call("cntr_open_ext")?;
    let _lease = call.lease(Resource::Counter)?;
    let counter = Counter { successes: Count::new(successes), errors: Count::new(errors), _lease };
    let handle = objects.insert(call.owner(), Object::Counter(counter.into()));
    Ok(ioctl.output_handle(attribute::COUNTER_HANDLE, handle)?)
}

/// Attaches a counter to a queue pair. That is allowed only before the queue pair is ready, and
/// each operation can have only one counter.
pub fn attach(call: &Call, ioctl: &Ioctl, objects: &Objects) -> Outcome {
    let Object::Qp(qp) = objects.get(&call.file, ioctl.handle(attribute::ATTACH_QP)?)? else {
        return Err(EINVAL.into());
    };
    let counter = find(call, ioctl.handle(attribute::ATTACH_COUNTER)?, objects)?;
    match ioctl.input::<u32>(attribute::ATTACH_OPERATIONS)? {
        operations if operations & !counted::ALL != 0 => Err(EOPNOTSUPP.into()),
        _ if qp.attributes.get().is_ready => Err(EINVAL.into()),
        operations if qp.counter_of(operations).is_some() => Err(EBUSY.into()),
        operations => {
            qp.counters.borrow_mut().push((operations, counter));
            Ok(())
        }
    }
}

pub fn modify(call: &Call, ioctl: &Ioctl, objects: &Objects, traffic: &mut Traffic) -> Outcome {
    let counter = find(call, ioctl.handle(attribute::COUNTER_HANDLE)?, objects)?;
    let is_set = |id| ioctl.input::<u64>(id).map(|flag| flag != 0);
    let count = counter.count(is_set(attribute::COUNTER_OF_ERRORS)?);
    let base = if is_set(attribute::COUNTER_ADDS)? { count.value.get() } else { 0 };
    count.value.set(base.wrapping_add(ioctl.input(attribute::COUNTER_VALUE)?) & MAX_COUNT);
    traffic.show(count);
    Ok(())
}

pub fn destroy(call: &Call, ioctl: &Ioctl, objects: &mut Objects) -> Outcome {
    Ok(objects.remove(&call.file, ioctl.handle(attribute::COUNTER_HANDLE)?).map(drop)?)
}

fn find(call: &Call, handle: u32, objects: &Objects) -> Result<Rc<Counter>> {
    let Object::Counter(counter) = objects.get(&call.file, handle)? else { return Err(EINVAL) };
    Ok(counter.clone())
}
