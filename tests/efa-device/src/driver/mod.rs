//! The kernel's part: the commands that rdma-core sends through a device file.
//!
//! Few ioctl methods are needed. When most methods are refused, rdma-core falls back to an older
//! command, wrapped in `INVOKE_WRITE`.

mod counters;
mod describe;
mod ioctl;
mod memory;
mod queues;

use std::os::fd::OwnedFd;
use std::rc::Rc;

use efa_model::counts::Resource;
use efa_model::error::{EINVAL, EOPNOTSUPP, Errno, say};
use efa_model::nic::NicId;

use self::ioctl::Ioctl;
use crate::abi::verbs::{CreateAh, EfaNumberResponse, attribute, command, method};
use crate::objects::{Handle, Object, Objects, Owner, ProtectionDomain};
use crate::process::{DeviceFile, Lease, Process};
use crate::protocol::{Answer, Question};
use crate::traffic::Traffic;

/// Who has sent a command, and what came with it.
pub struct Call {
    pub process: Rc<Process>,
    pub file: Rc<DeviceFile>,
    pub answer: Option<Answer>,
    pub files: Vec<OwnedFd>,
}

/// Why a command was not carried out.
pub enum Refusal {
    Failed(Errno),
    /// The command can be carried out once the caller has answered this question.
    Ask(Question),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

type Outcome<T = ()> = Result<T, Refusal>;

impl Call {
    fn owner(&self) -> Owner {
        Owner { process: self.process.clone(), file: self.file.clone() }
    }

    fn lease(&self, resource: Resource) -> Result<Lease, Errno> {
        self.process.lease(self.file.nic, resource)
    }

    fn pd(&self, objects: &Objects, handle: Handle) -> Result<Rc<ProtectionDomain>, Errno> {
        let Object::Pd(pd) = objects.get(&self.file, handle)? else { return Err(EINVAL) };
        Ok(pd.clone())
    }
}

/// Carries out the ioctl at `address` in the caller's memory.
pub fn ioctl(call: Call, address: u64, objects: &mut Objects, traffic: &mut Traffic) -> Outcome {
    let ioctl = &Ioctl::read(call.process.clone(), address)?;
    match ioctl.method {
        method::INVOKE_WRITE => {}
        method::QUERY_GID_ENTRY => return describe::gid(&call, ioctl),
        method::REG_DMABUF_MR => return memory::register_dmabuf(call, ioctl, objects),
        method::QUERY_COUNTERS => return counters::describe(&call, ioctl),
        method::CREATE_COUNTER => return counters::create(call, ioctl, objects),
        method::ATTACH_COUNTER => return counters::attach(&call, ioctl, objects),
        method::MODIFY_COUNTER => return counters::modify(&call, ioctl, objects, traffic),
        method::DESTROY_COUNTER => return counters::destroy(&call, ioctl, objects),
        _ => return Err(Errno(libc::EPROTONOSUPPORT).into()),
    }
    // rdma-core first sends a command with no input, to learn whether commands can be wrapped.
    if !ioctl.has(attribute::CORE_IN) {
        return Err(Errno(libc::ENOSPC).into());
    }
    let destroy = |objects: &mut Objects, traffic: &mut Traffic, handle| {
        traffic.forget(&objects.remove(&call.file, handle)?);
        ioctl.respond(&(), &())
    };
    match ioctl.command()? {
        command::GET_CONTEXT => describe::context(&call, ioctl),
        command::QUERY_DEVICE => describe::device(&call, ioctl),
        command::QUERY_PORT => describe::port(&call, ioctl),
        command::ALLOC_PD => create_pd(&call, ioctl, objects),
        command::CREATE_AH => create_ah(&call, ioctl, objects),
        command::REG_MR => memory::register(call, ioctl, objects),
        command::CREATE_CQ => queues::create_cq(&call, ioctl, objects),
        command::CREATE_QP => queues::create_qp(&call, ioctl, objects),
        command::MODIFY_QP => queues::modify_qp(&call, ioctl, objects),
        command::DESTROY_CQ | command::DESTROY_QP => destroy(objects, traffic, ioctl.arguments()?),
        command::DEALLOC_PD | command::DESTROY_AH | command::DEREG_MR => {
            destroy(objects, traffic, ioctl.input(attribute::CORE_IN)?)
        }
        other => {
            say(format_args!("the device does not have verbs command {other}"));
            Err(EOPNOTSUPP.into())
        }
    }
}

fn create_pd(call: &Call, ioctl: &Ioctl, objects: &mut Objects) -> Outcome {
    let pd = ProtectionDomain::new(call.file.nic, call.lease(Resource::Pd)?);
    let handle = objects.insert(call.owner(), Object::Pd(pd.into()));
    ioctl.respond(&handle, &EfaNumberResponse { number: handle as u16, ..Default::default() })
}

fn create_ah(call: &Call, ioctl: &Ioctl, objects: &mut Objects) -> Outcome {
    let request: CreateAh = ioctl.arguments()?;
    // EFA refuses a GID that it cannot reach, such as one in another availability zone.
    let peer = NicId::of_gid(request.gid).ok_or(EINVAL)?;
    let ah = objects.reach(call.pd(objects, request.pd)?, peer, || call.lease(Resource::Ah))?;
    let response = EfaNumberResponse { number: ah.number, ..Default::default() };
    ioctl.respond(&objects.insert(call.owner(), Object::Ah(ah)), &response)
}
