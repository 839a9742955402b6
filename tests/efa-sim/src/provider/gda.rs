//! The operations by which an application learns what a GPU needs in order to post work, and counters.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use efa_model::cuda::DmaBufRange;
use efa_model::queues::LOCAL_KEY;
use libfabric_sys::gda::*;
use libfabric_sys::*;

use super::domain::Domain;
use super::endpoint::Endpoint;
use super::object::{Kind, close, header, pointer, publish, state};
use super::threading::Lane;
use super::{call, mr, refuse};
use crate::config::config;
use crate::error::{EINVAL, ENOSYS, EOPNOTSUPP, Rule};
use crate::nic::{Id, Region, address_handle};

const WORD: usize = size_of::<u64>();

pub struct Counter {
    pub id: Id,
    pub domain: Arc<Domain>,
}

impl Kind for Counter {
    type Fid = fid_cntr;
    const CLASS: u32 = FI_CLASS_CNTR;
    const NAME: &str = "counter";

    fn control_lane(&self) -> Option<Arc<Lane>> {
        self.domain.control.clone()
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.domain.engine.close(|nics| nics.close_counter(self.id));
    }
}

pub unsafe extern "C" fn open_ops(
    domain: *mut fid,
    name: *const c_char,
    _flags: u64,
    out: *mut *mut c_void,
    _context: *mut c_void,
) -> c_int {
    static OPS: fi_efa_ops_gda = fi_efa_ops_gda {
        query_addr,
        query_qp_wqs,
        query_cq: Some(refuse),
        cq_open_ext: Some(refuse),
        get_mr_lkey,
        cntr_open_ext,
    };
    // SAFETY: the caller passes a domain, a name, and a place for the table.
    call("fi_open_ops", || unsafe {
        match state::<Domain>(domain)?.fabric.direct {
            _ if CStr::from_ptr(name) != FI_EFA_GDA_OPS || !config().since(2, 3) => Err(EINVAL),
            false => Err(EOPNOTSUPP),
            true => {
                out.write(pointer(&OPS).cast());
                Ok(())
            }
        }
    })
}

unsafe extern "C" fn query_addr(
    endpoint: *mut fid_ep,
    index: fi_addr_t,
    handle: *mut u16,
    number: *mut u16,
    key: *mut u32,
) -> c_int {
    // SAFETY: the caller passes an endpoint, and places for the three numbers.
    call("query_addr", || unsafe {
        state::<Endpoint>(endpoint)?.transfer(|nics, enabled| {
            let address = nics.av(enabled.av).get(index).ok_or(EINVAL)?;
            handle.write(address_handle(address).ok_or(EINVAL)?);
            number.write(address.qpn);
            key.write(address.qkey);
            Ok(())
        })
    })
}

unsafe extern "C" fn query_qp_wqs(
    endpoint: *mut fid_ep,
    sends: *mut fi_efa_wq_attr,
    receives: *mut fi_efa_wq_attr,
) -> c_int {
    // SAFETY: the caller passes an endpoint, and places for the two queues.
    call("query_qp_wqs", || unsafe {
        // The receive queue is not simulated.
        receives.write(fi_efa_wq_attr::default());
        state::<Endpoint>(endpoint)?.transfer(|nics, enabled| {
            nics.expose_send_queue(enabled.id).map(|queue| sends.write(queue))
        })
    })
}

unsafe extern "C" fn get_mr_lkey(region: *mut fid_mr) -> u64 {
    // SAFETY: the caller passes a region.
    unsafe { (*region).key & u64::from(LOCAL_KEY) }
}

unsafe extern "C" fn cntr_open_ext(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
    places: *mut fi_efa_comp_cntr_init_attr,
) -> c_int {
    static FID: fi_ops =
        table!(fi_ops { close: close::<Counter> } refuse bind control ops_open tostr ops_set);
    static OPS: fi_ops_cntr =
        table!(fi_ops_cntr { readerr: readerr, add: add } refuse read set wait adderr seterr);
    call("cntr_open_ext", || {
        // SAFETY: the caller passes a domain and its two kinds of attributes.
        let (domain, attr, places) =
            unsafe { (state::<Domain>(domain)?, attr.as_ref(), places.as_ref().ok_or(EINVAL)?) };
        if !config().since(2, 6) {
            Rule(31).abort("before libfabric 2.6, the table ends before cntr_open_ext");
        }
        // An older API promises counters of 64 bits, which the NIC's are not.
        let is_plain = attr.is_none_or(|it| it.events == FI_CNTR_EVENTS_COMP && it.flags == 0);
        if !(config().nic_counts() && domain.fabric.api >= fi_version(2, 5) && is_plain) {
            return Err(EOPNOTSUPP);
        }
        let fi_efa_memory_location { fd, offset, type_, .. } = places.comp_cntr_ext_mem;
        if places.flags != FI_EFA_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM
            || type_ != FI_EFA_MEMORY_LOCATION_DMABUF
        {
            let why = "only a count in a DMA-BUF, with its errors on the host, is simulated";
            return Err(Rule(31).refuse(ENOSYS, why));
        }
        let start = DmaBufRange::nameless(fd, offset, WORD as u64).address(false);
        let start = start.map_err(|(errno, why)| Rule(10).refuse(errno, why))?;
        if !start.is_multiple_of(WORD as u64) {
            return Err(Rule(31).refuse(EINVAL, "a counter is not an aligned word"));
        }
        let region = Region {
            domain: domain.id,
            nic: domain.nic,
            start,
            len: WORD,
            access: 0,
            hmem: true,
            backing: mr::pin(start, WORD)?,
            closed: false.into(),
            local_work: 0.into(),
        };
        let id = domain.control(|nics| nics.open_counter(region))?;
        let fid = fid_cntr { fid: header::<Counter>(&FID, context), ops: pointer(&OPS) };
        // SAFETY: the caller passes a place for the object.
        unsafe { publish(fid, Counter { id, domain: domain.clone() }, out) }
    })
}

unsafe extern "C" fn readerr(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the caller passes a counter.
    let counter = unsafe { state::<Counter>(counter) };
    counter.and_then(|it| it.domain.engine.with(|nics| Ok(nics.counter(it.id).errors))).unwrap_or(0)
}

unsafe extern "C" fn add(counter: *mut fid_cntr, amount: u64) -> c_int {
    call("fi_cntr_add", || {
        // SAFETY: the caller passes a counter.
        let counter = unsafe { state::<Counter>(counter) }?;
        counter.domain.engine.with(|nics| {
            nics.add_to_counter(counter.id, amount);
            Ok(())
        })
    })
}
