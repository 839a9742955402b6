//! Endpoint options, each from the release that brought it.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;

use super::endpoint::Endpoint;
use super::object::state;
use super::{call, items};
use crate::config::{INLINE, MAX_RMA, MTU, SOFTWARE_INJECT, config, provider_switch};
use crate::error::{EINVAL, ENOPROTOOPT, EOPNOTSUPP, ETOOSMALL, Result, Rule};
use crate::nic::{Limits, Options};

const HOMOGENEOUS_PEERS: c_int = FI_OPT_EFA_RNR_RETRY + 7;
const USE_UNSOLICITED_WRITE_RECV: c_int = FI_OPT_EFA_RNR_RETRY + 8;

#[derive(Clone, Copy)]
enum Name {
    RnrRetry,
    EmulatedRead,
    EmulatedWrite,
    DeviceRdma,
    SendsInOrder,
    WritesInOrder,
    HomogeneousPeers,
    Unsolicited,
    CudaApi,
    SharedMemory,
    Limit(fn(&mut Limits) -> &mut usize),
}

impl Name {
    fn of(level: c_int, number: c_int) -> Result<Self> {
        let (name, major, minor) = match (number, number as u32) {
            (FI_OPT_EFA_RNR_RETRY, _) => (Self::RnrRetry, 1, 14),
            (FI_OPT_EFA_EMULATED_READ, _) => (Self::EmulatedRead, 1, 18),
            (FI_OPT_EFA_EMULATED_WRITE, _) => (Self::EmulatedWrite, 1, 18),
            (FI_OPT_EFA_USE_DEVICE_RDMA, _) => (Self::DeviceRdma, 1, 18),
            (FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES, _) => (Self::SendsInOrder, 1, 18),
            (FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, _) => (Self::WritesInOrder, 1, 18),
            (HOMOGENEOUS_PEERS, _) => (Self::HomogeneousPeers, 2, 2),
            (USE_UNSOLICITED_WRITE_RECV, _) => (Self::Unsolicited, 2, 5),
            (_, FI_OPT_CUDA_API_PERMITTED) => (Self::CudaApi, 1, 18),
            (_, FI_OPT_SHARED_MEMORY_PERMITTED) => (Self::SharedMemory, 1, 21),
            (_, FI_OPT_MAX_MSG_SIZE) => (Self::Limit(|it| &mut it.message), 1, 22),
            (_, FI_OPT_MAX_RMA_SIZE) => (Self::Limit(|it| &mut it.rma), 1, 22),
            (_, FI_OPT_INJECT_MSG_SIZE) => (Self::Limit(|it| &mut it.inject_message), 1, 22),
            (_, FI_OPT_INJECT_RMA_SIZE) => (Self::Limit(|it| &mut it.inject_rma), 2, 0),
            _ => return Err(ENOPROTOOPT),
        };
        let known = level == FI_OPT_ENDPOINT as c_int && config().since(major, minor);
        known.then_some(name).ok_or(ENOPROTOOPT)
    }

    fn len(self) -> usize {
        if matches!(self, Self::RnrRetry | Self::Limit(_)) { size_of::<usize>() } else { 1 }
    }
}

fn device_limits(direct: bool) -> Limits {
    let (inject_message, inject_rma) =
        if direct { (INLINE, 0) } else { (SOFTWARE_INJECT, SOFTWARE_INJECT) };
    let (message, rma) = if direct { (MTU, MAX_RMA) } else { (usize::MAX, usize::MAX) };
    Limits { message, rma, inject_message, inject_rma }
}

/// The options of a new endpoint that was opened with these mode bits.
pub fn defaults(direct: bool, api: u32, mode: u64) -> Options {
    let config = config();
    let declined = direct && config.since(2, 4) && mode & FI_RX_CQ_DATA != 0;
    // The variable came with libfabric 2.0. `fi_getinfo` ignores it, and so offers RMA as if a
    // write took no receive.
    let allowed =
        !config.since(2, 0) || provider_switch("FI_EFA_USE_UNSOLICITED_WRITE_RECV").unwrap_or(true);
    Options {
        limits: device_limits(direct),
        rnr_retries: if direct { 7 } else { 3 },
        unsolicited: config.unsolicited && config.since(1, 22) && allowed && !declined,
        device_rdma: direct || crate::config::device_rdma(api),
        homogeneous_peers: false,
        shared_memory: provider_switch("FI_EFA_ENABLE_SHM_TRANSFER").unwrap_or(true),
        cuda_api: api >= fi_version(1, 18) && config.since(1, 18),
    }
}

pub unsafe extern "C" fn get(
    endpoint: fid_t,
    level: c_int,
    number: c_int,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    call("fi_getopt", || {
        // SAFETY: the caller passes an endpoint.
        let endpoint = unsafe { state::<Endpoint>(endpoint) }?;
        let mut options = endpoint.draft.lock().unwrap().options;
        let emulates = |nic_can: bool| !(endpoint.is_direct() || options.device_rdma && nic_can);
        let name = Name::of(level, number)?;
        let value = match name {
            Name::RnrRetry => options.rnr_retries,
            Name::EmulatedRead => emulates(config().nic_reads()).into(),
            Name::EmulatedWrite => emulates(config().nic_writes()).into(),
            Name::DeviceRdma if !endpoint.is_direct() => options.device_rdma.into(),
            Name::Limit(field) => *field(&mut options.limits),
            _ => return Err(ENOPROTOOPT),
        };
        // SAFETY: the caller has room for `*len` bytes.
        unsafe {
            if *len < name.len() {
                return Err(ETOOSMALL);
            }
            *len = name.len();
            out.cast::<u8>().copy_from(value.to_le_bytes().as_ptr(), *len);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn set(
    endpoint: fid_t,
    level: c_int,
    number: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    call("fi_setopt", || {
        // SAFETY: the caller passes an endpoint, and `len` bytes.
        let (endpoint, bytes) =
            unsafe { (state::<Endpoint>(endpoint)?, items(value.cast::<u8>(), len)) };
        let name = Name::of(level, number)?;
        if bytes.len() != name.len() {
            let why = format_args!("option {number} has {} bytes, not {len}", name.len());
            return Err(Rule(24).refuse(EINVAL, why));
        }
        if endpoint.is_enabled() {
            Rule(24).note(format_args!("option {number} is set after fi_enable, to no effect"));
            if matches!(name, Name::RnrRetry) {
                return Err(EINVAL);
            }
        }
        let value = bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte));
        apply(endpoint, name, value, &mut endpoint.draft.lock().unwrap().options)
    })
}

fn apply(endpoint: &Endpoint, name: Name, value: usize, options: &mut Options) -> Result<()> {
    let (config, direct, on) = (config(), endpoint.is_direct(), value != 0);
    let has_cuda = || config.cuda && efa_model::cuda::has_driver();
    let nic_writes = options.device_rdma && config.nic_writes();
    let forced_rdma = provider_switch("FI_EFA_USE_DEVICE_RDMA");
    match name {
        Name::RnrRetry => options.rnr_retries = value,
        Name::EmulatedRead | Name::EmulatedWrite => return Err(ENOPROTOOPT),
        Name::Limit(field) if value > *field(&mut device_limits(direct)) => return Err(EINVAL),
        Name::Limit(field) => *field(&mut options.limits) = value,
        Name::SendsInOrder if on && !(direct && config.promises_order()) => return Err(EOPNOTSUPP),
        Name::WritesInOrder if on && !(nic_writes && config.promises_order()) => {
            return Err(EOPNOTSUPP);
        }
        Name::SendsInOrder | Name::WritesInOrder => {}
        Name::Unsolicited if direct && !on && endpoint.mode & FI_RX_CQ_DATA == 0 => {
            return Err(EOPNOTSUPP);
        }
        Name::Unsolicited => options.unsolicited &= on,
        Name::DeviceRdma if direct && !on && endpoint.caps & FI_RMA != 0 => return Err(EOPNOTSUPP),
        _ if direct => {}
        Name::DeviceRdma if forced_rdma.is_some_and(|forced| forced != on) => return Err(EINVAL),
        Name::DeviceRdma if on && !config.nic_reads() => return Err(EOPNOTSUPP),
        Name::DeviceRdma => options.device_rdma = on,
        Name::CudaApi if !has_cuda() => return Err(EINVAL),
        Name::CudaApi if !on && !config.profile.gpudirect => return Err(EOPNOTSUPP),
        Name::CudaApi => options.cuda_api = on,
        Name::SharedMemory => options.shared_memory &= on,
        Name::HomogeneousPeers => options.homogeneous_peers = on,
    }
    Ok(())
}
