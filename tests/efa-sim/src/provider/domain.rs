//! Domains. Each is a protection domain on one NIC.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;

use super::fabric::Fabric;
use super::hints::Attributes;
use super::object::{Kind, close, header, pointer, publish, state};
use super::threading::Lane;
use super::{av, call, cq, endpoint, gda, info, mr};
use crate::config::config;
use crate::engine::Engine;
use crate::error::{EINVAL, ENODEV, Result, fatal};
use crate::network::NicId;
use crate::nic::{Id, Nics};

pub struct Domain {
    pub id: Id,
    pub nic: NicId,
    pub engine: Arc<Engine>,
    pub fabric: Arc<Fabric>,
    pub hmem: bool,
    pub needs_descriptors: bool,
    /// The least size of the NIC's queue beneath a CQ. The `efa` fabric needs room there for work
    /// of its own.
    pub least_cq_size: usize,
    threading: fi_threading,
    lane: Arc<Lane>,
    /// The lane of calls that set things up, if the caller promised to keep them apart.
    pub control: Option<Arc<Lane>>,
}

impl Kind for Domain {
    type Fid = fid_domain;
    const CLASS: u32 = FI_CLASS_DOMAIN;
    const NAME: &str = "domain";
}

impl Domain {
    /// Runs a call that sets something up.
    pub fn control<T>(&self, work: impl FnOnce(&mut Nics) -> Result<T>) -> Result<T> {
        let _alone = Lane::enter(&self.control);
        self.engine.with(work)
    }

    /// The lane of a new CQ, and of the endpoints that will be bound to it.
    pub fn data_lane(&self) -> Option<Arc<Lane>> {
        match self.threading {
            FI_THREAD_UNSPEC | FI_THREAD_SAFE => None,
            FI_THREAD_DOMAIN => Some(self.lane.clone()),
            _ => Some(Arc::default()),
        }
    }
}

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    static FID: fi_ops = table!(fi_ops { close: close::<Domain>, ops_open: gda::open_ops } refuse bind control tostr ops_set);
    static OPS: fi_ops_domain = table!(fi_ops_domain { av_open: av::open, cq_open: cq::open, endpoint: endpoint::open }
            refuse scalable_ep cntr_open poll_open stx_ctx srx_ctx query_atomic query_collective endpoint2);
    call("fi_domain", || {
        // SAFETY: the caller passes a fabric, and an entry from `fi_getinfo`.
        let (fabric, info) =
            unsafe { (state::<Fabric>(fabric)?, Attributes::read(info.as_ref().ok_or(EINVAL)?)) };
        if info.mode & FI_MSG_PREFIX != 0 {
            fatal("offering FI_MSG_PREFIX switches it on, and it is not simulated");
        }
        if fabric.direct && info.mode & FI_CONTEXT2 == 0 {
            return Err(EINVAL);
        }
        let name = info.domain_name().ok_or(EINVAL)?;
        let (nic, _) =
            config().nics.iter().find(|(_, nic)| info::domain_name(nic) == name).ok_or(ENODEV)?;
        let engine = Engine::shared()?;
        let lane = Arc::<Lane>::default();
        let unified = info.domain.control_progress == FI_PROGRESS_CONTROL_UNIFIED
            && !matches!(info.domain.threading, FI_THREAD_UNSPEC | FI_THREAD_SAFE);
        let domain = Domain {
            id: engine.with(|nics| Ok(nics.new_id()))?,
            nic: *nic,
            engine,
            fabric: fabric.clone(),
            hmem: info.caps & FI_HMEM != 0,
            needs_descriptors: fabric.direct || info.domain.mr_mode & FI_MR_LOCAL != 0,
            least_cq_size: if fabric.direct { 0 } else { (info.tx.size + info.rx.size).max(8192) },
            threading: info.domain.threading,
            control: unified.then(|| lane.clone()),
            lane,
        };
        let fid = header::<Domain>(&FID, context);
        // SAFETY: the caller passes a place for the object.
        unsafe {
            publish(fid_domain { fid, ops: pointer(&OPS), mr: pointer(&mr::OPS) }, domain, out)
        }
    })
}
