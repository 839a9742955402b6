//! Memory registration, by address and by DMA-BUF.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use efa_model::cuda::{self, DeviceMemory, DmaBufRange};
use libfabric_sys::*;

use super::domain::Domain;
use super::object::{Kind, close, header, publish, state};
use super::threading::Lane;
use super::{call, items};
use crate::config::config;
use crate::engine::process;
use crate::error::{EBADFLAGS, EFAULT, EINVAL, ENOSYS, EOPNOTSUPP, Result, Rule};
use crate::network::network;
use crate::nic::{Backing, Region, descriptor, is_readable};

const ACCESS: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

pub static OPS: fi_ops_mr = table!(fi_ops_mr { reg: reg, regv: regv, regattr: regattr });

struct Mr {
    key: u32,
    domain: Arc<Domain>,
}

impl Kind for Mr {
    type Fid = fid_mr;
    const CLASS: u32 = FI_CLASS_MR;
    const NAME: &str = "MR";

    fn control_lane(&self) -> Option<Arc<Lane>> {
        self.domain.control.clone()
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.domain.engine.close(|nics| nics.deregister(self.key));
    }
}

struct Request {
    /// An array of `fi_mr_dmabuf` if the flags say so.
    iov: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    flags: u64,
    iface: fi_hmem_iface,
    context: *mut c_void,
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    _key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let iov = &iovec { iov_base: start.cast_mut(), iov_len: len };
    let request = Request { iov, count: 1, access, offset, flags, iface: FI_HMEM_SYSTEM, context };
    call("fi_mr_reg", || match flags & FI_MR_DMABUF {
        // SAFETY: the caller's arguments are passed on, with an iov that outlives the call.
        0 => unsafe { register(domain, &request, out) },
        _ => Err(EBADFLAGS),
    })
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    iov: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    _key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let request = Request { iov, count, access, offset, flags, iface: FI_HMEM_SYSTEM, context };
    // SAFETY: the caller's arguments are passed on.
    call("fi_mr_regv", || unsafe { register(domain, &request, out) })
}

unsafe extern "C" fn regattr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the attributes are valid, and only fields that 1.17 has are read.
    call("fi_mr_regattr", || unsafe {
        let request = Request {
            iov: (*attr).__bindgen_anon_1.mr_iov,
            count: (*attr).iov_count,
            access: (*attr).access,
            offset: (*attr).offset,
            flags,
            iface: (*attr).iface,
            context: (*attr).context,
        };
        register(domain, &request, out)
    })
}

/// # Safety
/// The arguments are as for `fi_mr_regattr`.
unsafe fn register(domain: *mut fid, request: &Request, out: *mut *mut fid_mr) -> Result<()> {
    static FID: fi_ops =
        table!(fi_ops { close: close::<Mr> } refuse bind control ops_open tostr ops_set);
    // SAFETY: the caller passes a domain.
    let domain = unsafe { state::<Domain>(domain) }?;
    let _alone = Lane::enter(&domain.control);
    check(domain, request)?;
    let by_dmabuf = request.flags & FI_MR_DMABUF != 0;
    let hmem = domain.hmem && request.iface == FI_HMEM_CUDA;
    let (start, len, backing) = if by_dmabuf {
        // SAFETY: with that flag, the iov is a DMA-BUF.
        import(unsafe { request.iov.cast::<fi_mr_dmabuf>().as_ref() }.ok_or(EINVAL)?)?
    } else {
        // SAFETY: the caller passes one iov.
        let iov = unsafe { items(request.iov, 1) }.first().ok_or(EINVAL)?;
        (iov.iov_base as u64, iov.iov_len, pin(iov.iov_base as u64, iov.iov_len)?)
    };
    let on_gpu = matches!(backing, Backing::Device(_));
    // Without GPUDirect, only the `efa` fabric can serve, by calling CUDA.
    if on_gpu && !config().profile.gpudirect && (by_dmabuf || !hmem) {
        return Err(EFAULT);
    }
    if on_gpu && !by_dmabuf {
        process().check_call("register_gpu_address")?;
    }
    let known_access = request.access != 0 && request.access & !ACCESS == 0;
    let region = Region {
        domain: domain.id,
        nic: domain.nic,
        start,
        len,
        access: if known_access { request.access } else { FI_SEND | FI_RECV },
        hmem,
        backing,
        closed: false.into(),
        local_work: 0.into(),
    };
    let is_writable = region.access & FI_REMOTE_WRITE != 0 || region.writable_by_nic();
    let key = domain.engine.with(|nics| nics.register(region))?;
    network().counters(domain.nic).count_registration(by_dmabuf, on_gpu, is_writable);
    let fid = fid_mr {
        fid: header::<Mr>(&FID, request.context),
        mem_desc: descriptor(key),
        key: key.into(),
    };
    // SAFETY: the caller passes a place for the object.
    unsafe { publish(fid, Mr { key, domain: domain.clone() }, out) }
}

fn check(domain: &Domain, request: &Request) -> Result<()> {
    let config = config();
    if request.flags & FI_MR_DMABUF != 0
        && !(domain.fabric.api >= fi_version(1, 20) && config.since(1, 20))
    {
        return Err(Rule(10).refuse(EBADFLAGS, "FI_MR_DMABUF needs API version 1.20"));
    }
    if request.flags & !(FI_MR_DMABUF | FI_HMEM_DEVICE_ONLY) != 0 {
        return Err(EBADFLAGS);
    }
    if request.count != 1 || request.offset != 0 {
        return Err(EINVAL);
    }
    match request.iface {
        FI_HMEM_SYSTEM => {}
        FI_HMEM_CUDA if config.cuda && cuda::has_driver() => {}
        _ => {
            return Err(
                Rule(3).refuse(ENOSYS, "this libfabric does not support that kind of memory")
            );
        }
    }
    let lacks = |access: u64, supported: bool| request.access & access != 0 && !supported;
    let beyond_the_nic = lacks(FI_READ | FI_REMOTE_READ, config.nic_reads())
        || lacks(FI_WRITE | FI_REMOTE_WRITE, config.nic_writes());
    if domain.fabric.direct && beyond_the_nic { Err(EOPNOTSUPP) } else { Ok(()) }
}

/// Finds the memory at an address. GPU memory takes the peer-memory driver's path.
pub fn pin(start: u64, len: usize) -> Result<Backing> {
    let last = len.checked_sub(1).and_then(|span| start.checked_add(span as u64)).ok_or(EINVAL)?;
    if is_readable(start) && is_readable(last) {
        return Ok(Backing::Host(start as usize));
    }
    DeviceMemory::pin(start, len, config()).map(Backing::Device).ok_or(EFAULT)
}

/// Gives the address by which a range of a DMA-BUF is named, its length, and its memory.
fn import(dmabuf: &fi_mr_dmabuf) -> Result<(u64, usize, Backing)> {
    process().check_call("register_dmabuf")?;
    let &fi_mr_dmabuf { fd, offset, len, base_addr } = dmabuf;
    let range = DmaBufRange { fd, base: base_addr as u64, offset, len: len as u64 };
    let address = range.address(config().tolerated.contains(&10));
    let address = address.map_err(|(errno, why)| Rule(10).refuse(errno, why))?;
    Ok((range.base.wrapping_add(offset), len, pin(address, len)?))
}
