//! Endpoints: binding, enabling and naming.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use libfabric_sys::*;

use super::av::Av;
use super::cq::Cq;
use super::domain::Domain;
use super::fabric::Eq;
use super::gda::Counter;
use super::hints::Attributes;
use super::object::{Kind, close, header, pointer, publish, state};
use super::threading::Lane;
use super::{call, options, transfer};
use crate::config::config;
use crate::error::*;
use crate::nic::{Address, Counted, Id, Nics, Options, Setup};

/// The transmit or the receive half of an endpoint.
#[derive(Clone, Default)]
pub struct Side {
    cq: Option<Arc<Cq>>,
    depth: usize,
    /// The flags of the calls that take none.
    pub default_flags: u64,
    /// The flags that every call has: `FI_COMPLETION`, unless completions are selective.
    pub forced_flags: u64,
}

/// What an endpoint is told before it is enabled.
pub struct Draft {
    pub options: Options,
    av: Option<Arc<Av>>,
    eq: Option<Arc<Eq>>,
    /// Keeps open the counters that `counted` names.
    counters: Vec<Arc<Counter>>,
    counted: Counted,
    tx: Side,
    rx: Side,
}

pub struct Enabled {
    pub id: Id,
    pub av: Id,
    address: Address,
    lanes: [Option<Arc<Lane>>; 2],
    pub tx: Side,
    pub rx: Side,
}

pub struct Endpoint {
    pub caps: u64,
    pub mode: u64,
    orders_sends: bool,
    inline_bytes: usize,
    pub draft: Mutex<Draft>,
    enabled: OnceLock<Enabled>,
    domain: Arc<Domain>,
}

impl Kind for Endpoint {
    type Fid = fid_ep;
    const CLASS: u32 = FI_CLASS_EP;
    const NAME: &str = "endpoint";

    fn control_lane(&self) -> Option<Arc<Lane>> {
        self.domain.control.clone()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some(enabled) = self.enabled.get() {
            self.domain.engine.close(|nics| nics.close_endpoint(enabled.id));
        }
    }
}

impl Endpoint {
    pub fn is_direct(&self) -> bool {
        self.domain.fabric.direct
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled.get().is_some()
    }

    /// Runs a call of the data path.
    pub fn transfer(&self, work: impl FnOnce(&mut Nics, &Enabled) -> Result<()>) -> Result<()> {
        let early = || Rule(23).abort("an endpoint is used before fi_enable");
        let enabled = self.enabled.get().unwrap_or_else(early);
        let _alone = enabled.lanes.each_ref().map(Lane::enter);
        self.domain.engine.with(|nics| work(nics, enabled))
    }

    fn bind_cq(&self, cq: &Arc<Cq>, flags: u64) -> Result<()> {
        if flags & (FI_TRANSMIT | FI_RECV) == 0
            || flags & !(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION) != 0
        {
            return Err(EBADFLAGS);
        }
        let Draft { tx, rx, .. } = &mut *self.draft.lock().unwrap();
        for (side, _) in
            [(tx, FI_TRANSMIT), (rx, FI_RECV)].into_iter().filter(|(_, bit)| flags & bit != 0)
        {
            if side.cq.is_some() || cq.domain.id != self.domain.id {
                return Err(EINVAL);
            }
            side.cq = Some(cq.clone());
            side.forced_flags =
                if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    fn bind_counter(&self, counter: &Arc<Counter>, flags: u64) -> Result<()> {
        if flags == 0 || flags & !(FI_WRITE | FI_READ | FI_REMOTE_WRITE) != 0 {
            return Err(EBADFLAGS);
        }
        let Draft { counters, counted, .. } = &mut *self.draft.lock().unwrap();
        let Counted { writes, reads, remote_writes } = counted;
        let slots = [(writes, FI_WRITE), (reads, FI_READ), (remote_writes, FI_REMOTE_WRITE)];
        for (slot, _) in slots.into_iter().filter(|(_, bit)| flags & bit != 0) {
            if slot.is_some() || counter.domain.id != self.domain.id {
                return Err(EINVAL);
            }
            *slot = Some(counter.id);
            counters.push(counter.clone());
        }
        Ok(())
    }

    fn enable(&self) -> Result<()> {
        let draft = self.draft.lock().unwrap();
        if self.is_enabled() {
            return Err(EOPBADSTATE);
        }
        let (Some(tx_cq), Some(rx_cq)) = (&draft.tx.cq, &draft.rx.cq) else { return Err(ENOCQ) };
        let av = draft.av.as_ref().ok_or(ENOAV)?;
        let setup = Setup {
            domain: self.domain.id,
            nic: self.domain.nic,
            direct: self.is_direct(),
            av: av.id,
            tx_cq: tx_cq.id,
            rx_cq: rx_cq.id,
            eq: draft.eq.as_ref().map(|eq| eq.errors.clone()),
            tx_depth: draft.tx.depth,
            rx_depth: draft.rx.depth,
            needs_descriptors: self.domain.needs_descriptors,
            reports_source: self.caps & FI_SOURCE != 0,
            directs_receives: self.caps & FI_DIRECTED_RECV != 0,
            orders_sends: self.orders_sends,
            options: draft.options,
            inline_bytes: self.inline_bytes,
            counted: draft.counted,
        };
        if setup.direct && setup.reports_source {
            av.readers.lock().unwrap().push(Arc::downgrade(&rx_cq.lookups));
        }
        let (id, address) = self.domain.control(|nics| nics.enable(setup))?;
        let lane_of = |cq: &Cq| cq.lane.as_ref().map(Arc::as_ptr);
        let lanes =
            [tx_cq.lane.clone(), rx_cq.lane.clone().filter(|_| lane_of(rx_cq) != lane_of(tx_cq))];
        let enabled =
            Enabled { id, av: av.id, address, lanes, tx: draft.tx.clone(), rx: draft.rx.clone() };
        self.enabled.set(enabled).or(Err(EOPBADSTATE))
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    call("fi_endpoint", || {
        // SAFETY: the caller passes a domain, and an entry from `fi_getinfo`.
        let (domain, info) =
            unsafe { (state::<Domain>(domain)?, Attributes::read(info.as_ref().ok_or(EINVAL)?)) };
        let (config, fabric) = (config(), &domain.fabric);
        if info.tx.size > super::hints::tx_depth(fabric.direct, info.tx.inject_size)
            || info.rx.size > config.rx_depth
        {
            return Err(Rule(18).refuse(EINVAL, "a queue is deeper than the NIC allows"));
        }
        let side = |size: usize, limit, default_flags| Side {
            depth: if size == 0 { limit } else { size },
            default_flags,
            ..Side::default()
        };
        let draft = Draft {
            options: options::defaults(fabric.direct, fabric.api, info.mode),
            av: None,
            eq: None,
            counters: Vec::new(),
            counted: Counted::default(),
            tx: side(info.tx.size, config.tx_depth, info.tx.op_flags),
            rx: side(info.rx.size, config.rx_depth, info.rx.op_flags),
        };
        let endpoint = Endpoint {
            caps: info.caps,
            mode: info.mode,
            orders_sends: !fabric.direct && info.tx.msg_order & FI_ORDER_SAS != 0,
            inline_bytes: info.tx.inject_size,
            draft: Mutex::new(draft),
            enabled: OnceLock::new(),
            domain: domain.clone(),
        };
        // SAFETY: the caller passes a place for the object.
        unsafe { publish(tables(context), endpoint, out) }
    })
}

fn tables(context: *mut c_void) -> fid_ep {
    static FID: fi_ops = table!(fi_ops { close: close::<Endpoint>, bind: bind, control: control } refuse ops_open tostr ops_set);
    static OPS: fi_ops_ep = table!(fi_ops_ep { cancel: cancel, getopt: options::get, setopt: options::set }
        refuse tx_ctx rx_ctx rx_size_left tx_size_left);
    static CM: fi_ops_cm = table!(fi_ops_cm { getname: getname } refuse setname getpeer connect listen accept reject shutdown join);
    static ATOMIC: fi_ops_atomic = table!(fi_ops_atomic {} refuse write writev writemsg inject readwrite readwritev
        readwritemsg compwrite compwritev compwritemsg writevalid readwritevalid compwritevalid);
    fid_ep {
        fid: header::<Endpoint>(&FID, context),
        ops: pointer(&OPS),
        cm: pointer(&CM),
        msg: pointer(&transfer::MSG),
        rma: pointer(&transfer::RMA),
        tagged: pointer(&transfer::TAGGED),
        atomic: pointer(&ATOMIC),
        collective: null_mut(),
    }
}

unsafe extern "C" fn bind(endpoint: *mut fid, other: *mut fid, flags: u64) -> c_int {
    call("fi_ep_bind", || {
        // SAFETY: the caller passes an endpoint, and another object.
        let (endpoint, cq, av, eq) = unsafe {
            (state::<Endpoint>(endpoint)?, state(other), state::<Av>(other), state(other))
        };
        if endpoint.is_enabled() {
            return Err(EOPBADSTATE);
        }
        if let Ok(cq) = cq {
            return endpoint.bind_cq(cq, flags);
        }
        // SAFETY: the caller passes an open object as `other`.
        if let Ok(counter) = unsafe { state(other) } {
            return endpoint.bind_counter(counter, flags);
        }
        let mut draft = endpoint.draft.lock().unwrap();
        match (av, eq) {
            (Ok(av), _) if draft.av.is_none() && av.domain.id == endpoint.domain.id => {
                // Before 2.2 an address vector served one endpoint (`efa_base_ep_bind_av`).
                if av.bound.swap(true, Ordering::Relaxed) && !config().since(2, 2) {
                    return Err(ENOSYS);
                }
                draft.av = Some(av.clone())
            }
            (_, Ok(eq)) if draft.eq.is_none() => draft.eq = Some(Arc::clone(eq)),
            _ => return Err(EINVAL),
        }
        Ok(())
    })
}

unsafe extern "C" fn control(endpoint: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    if command != FI_ENABLE as c_int {
        return -ENOSYS.0;
    }
    // SAFETY: the caller passes an endpoint.
    call("fi_enable", || unsafe { state::<Endpoint>(endpoint) }?.enable())
}

unsafe extern "C" fn getname(endpoint: fid_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller passes an endpoint, and room for `*len` bytes.
    call("fi_getname", || unsafe {
        let endpoint = state::<Endpoint>(endpoint)?;
        if len.replace(Address::LEN) < Address::LEN {
            return Err(ETOOSMALL);
        }
        let early = || {
            Rule(23).note("the name of an endpoint is all zeros before fi_enable");
            [0; Address::LEN]
        };
        let name = endpoint.enabled.get().map_or_else(early, |enabled| enabled.address.to_bytes());
        out.cast::<[u8; Address::LEN]>().write(name);
        Ok(())
    })
}

unsafe extern "C" fn cancel(endpoint: fid_t, context: *mut c_void) -> isize {
    call("fi_cancel", || {
        // SAFETY: the caller passes an endpoint.
        let endpoint = unsafe { state::<Endpoint>(endpoint) }?;
        if endpoint.is_direct() {
            return Err(Rule(28).refuse(ENOSYS, "efa-direct cannot cancel"));
        }
        endpoint.transfer(|nics, enabled| {
            nics.cancel(enabled.id, context.addr());
            Ok(())
        })
    }) as isize
}
