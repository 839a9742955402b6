//! Opening a rail.

use std::ffi::c_int;
use std::iter::repeat_n;
use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};

use libfabric_sys as sys;
use slab::Slab;

use super::addresses::Addresses;
use super::completion::Batch;
use super::contexts::{Contexts, Role};
use super::domain::{Domain, DomainLease, Nic};
use super::pools::{CQ_ENTRIES_FOR_GROWTH, Pools};
use super::region::Region;
use super::sockets::Sweeper;
use super::{Access, Memory, Rail, Source, Writes};
use crate::error::FORBIDDING_CUDA;
use crate::fid::{Fid, call, has};
use crate::info::Info;
use crate::{Arena, Error, Libfabric, NicInfo};

/// A completion queue is never cut below this size, which leaves room for peers' writes beside all
/// that we post.
const LEAST_CQ_SIZE: usize = 4096;
const SINK_BYTES: usize = 128;
/// The room that each transfer has for the header of a message that is sent in place.
const HEAD_BYTES: usize = 32;

/// How to open a [`Rail`].
#[derive(Clone, Copy, Debug)]
pub struct RailOptions {
    /// Set if the rail carries packets as well as writes.
    pub packets: Option<PacketOptions>,
    /// The entries of the completion queue, not counting those that are added for the pools to grow
    /// into. A NIC that refuses so many gives as many as it can.
    pub cq_size: usize,
    /// The most completions taken in one read.
    pub batch: usize,
    /// Whether a thread can sleep until the rail has work, which makes each completion cost more.
    pub waitable: bool,
}

/// How a [`Rail`] carries packets. Where the provider allows, packets get an endpoint of their own,
/// so that they never queue behind writes.
#[derive(Clone, Copy, Debug)]
pub struct PacketOptions {
    /// The size of the largest packet.
    pub max_bytes: usize,
    /// Whether packets should have an endpoint of their own.
    pub own_endpoint: bool,
    /// Whether that endpoint asks for the low-latency traffic class, where there is one.
    pub low_latency: bool,
    /// How many receives are posted again together, where that saves doorbells.
    pub receive_batch: usize,
}

/// What an endpoint is bound to.
struct Bindings<'a> {
    domain: &'a DomainLease,
    cq: &'a Fid<sys::fid_cq>,
    eq: Option<&'a Fid<sys::fid_eq>>,
}

/// An endpoint, which is counted against its NIC while it is open.
pub(crate) struct Endpoint {
    fid: Fid<sys::fid_ep>,
    nic: Arc<Nic>,
}

impl std::ops::Deref for Endpoint {
    type Target = Fid<sys::fid_ep>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.fid
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.nic.endpoints.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<T: Copy + Default> Rail<T> {
    /// Opens a rail on the NIC of `offer`.
    pub fn open(offer: &NicInfo, options: RailOptions) -> Result<Self, Error> {
        let (info, profile) = (offer.info.try_clone()?, offer.profile);
        let library = info.library;
        // Locals are dropped last to first, so an early return closes things in the right order too.
        let mut arena;
        let nic = Nic::named(&offer.domain);
        let opening = profile.shares_domains.then(|| nic.opening.lock());
        let domain = DomainLease::open(offer, &nic)?;
        let control_lock = domain.control.clone();
        let alone = control_lock.lock();
        let eq = profile.efa.then(|| open_eq(&domain)).transpose()?;
        let grows = profile.cq_on_nic && options.packets.is_some();
        let wanted = options.cq_size + if grows { CQ_ENTRIES_FOR_GROWTH } else { 0 };
        let (cq, cq_entries) = open_cq(offer, &domain, wanted, options.waitable)?;
        let bindings = Bindings { domain: &domain, cq: &cq, eq: eq.as_ref() };
        let (data, writes) = open_endpoint(offer, &info, &bindings, true)?;
        let control = match options.packets {
            Some(packets) if packets.own_endpoint => {
                open_control(offer, &info, &bindings, packets)?
            }
            _ => None,
        };
        check_data_path(&cq, &data, control.as_ref().unwrap_or(&data))?;
        let data_address = address_of(&library, &data)?;
        let control_address = address_of(&library, control.as_ref().unwrap_or(&data))?;
        drop((alone, opening));

        let packet_bytes = options.packets.map(|packets| packets.max_bytes);
        let short_cq = (cq_entries < wanted).then_some(cq_entries);
        let pools = Pools::new(&profile, packet_bytes, control.is_some(), short_cq);
        let spares = if profile.may_repeat_errors { pools.transfers } else { 0 };
        let head_bytes = if profile.sends_in_place { HEAD_BYTES } else { 0 };
        let heads = head_bytes * (pools.transfers + spares);
        arena = Arena::new(SINK_BYTES + pools.packets.total() * pools.packet_bytes + heads)?;
        // The arena is registered last, since the `efa` fabric leaks its shared memory if a region
        // is open when an endpoint turns shared memory off.
        let memory = Memory { address: arena.address(), len: arena.size(), source: Source::Host };
        // SAFETY: the arena lives as long as its chunks, which the rail drops after its regions.
        let own = unsafe { Region::open(&domain, &memory, Access::Own) }?;
        let (descriptor, sink) = (own.descriptor(), arena.take(SINK_BYTES));

        let mut contexts = Contexts::new(pools.most_contexts() + spares)?;
        let packets = pools.packets.roles().map(|role| (role, pools.packet_bytes));
        let each = packets
            .chain(repeat_n((Role::WriteReceive, 0), pools.write_receives))
            .chain(repeat_n((Role::Transfer, head_bytes), pools.transfers + spares));
        contexts.add(each.map(|(role, len)| (role, arena.take(len))), descriptor);
        contexts.rest(spares);

        let sweeper = match profile.forgets_sockets {
            true => Sweeper::new(vec![data_address.clone(), control_address.clone()]),
            false => Sweeper::default(),
        };
        let receive_batch = options
            .packets
            .filter(|_| profile.direct)
            .map_or(1, |it| it.receive_batch.min(pools.packets.receives / 2));
        let mut rail = Self {
            addresses: Addresses::new(&domain),
            batch: Batch::new(options.batch, receive_batch),
            name: offer.domain.clone(),
            regions: Slab::from_iter([(0, own)]),
            cq_size: cq_entries.min(options.cq_size),
            own: descriptor,
            control,
            data,
            cq,
            cq_entries,
            eq,
            domain,
            sweeper,
            pools,
            contexts,
            sink,
            library,
            profile,
            data_address,
            control_address,
            writes,
        };
        rail.post_receives().map_err(|error| *error)?;
        Ok(rail)
    }
}

/// Checks that the provider has the functions of the data path, which then calls them with no
/// check.
fn check_data_path(
    cq: &Fid<sys::fid_cq>,
    data: &Fid<sys::fid_ep>,
    control: &Fid<sys::fid_ep>,
) -> Result<(), Error> {
    // SAFETY: the queue and both endpoints are open.
    let complete = unsafe {
        has!(cq, ops.readfrom)
            && has!(data, rma.writedata)
            && has!(data, msg.recvmsg)
            && has!(control, msg.recvmsg)
            && has!(control, msg.send)
    };
    let lacking = || Error::invalid("fi_endpoint", "the provider lacks a function for transfers");
    complete.then_some(()).ok_or_else(lacking)
}

/// Opens an event queue. Without one, EFA aborts the process on an internal error.
pub(crate) fn open_eq(domain: &Domain) -> Result<Fid<sys::fid_eq>, Error> {
    let mut attr = sys::fi_eq_attr { size: 16, wait_obj: sys::FI_WAIT_NONE, ..Default::default() };
    // SAFETY: the fabric is open, and the call stores an event queue.
    unsafe {
        domain.open_object("fi_eq_open", |out| {
            call!(domain.fabric, ops.eq_open(&raw mut attr, out, ptr::null_mut()))
        })
    }
}

/// Opens a completion queue of `size` entries, or of fewer if the NIC refuses, and returns it with
/// its size. libfabric does not tell a NIC's limit, nor whether a refusal is for the size.
fn open_cq(
    offer: &NicInfo,
    domain: &Domain,
    mut size: usize,
    waitable: bool,
) -> Result<(Fid<sys::fid_cq>, usize), Error> {
    loop {
        match domain.open_cq(size, if waitable { sys::FI_WAIT_FD } else { sys::FI_WAIT_NONE }) {
            Err(error)
                if offer.profile.cq_on_nic && size > LEAST_CQ_SIZE && !error.is_exhaustion() =>
            {
                log::debug!("{}: no completion queue of {size} entries: {error}", offer.domain);
                // The NIC rounds a size up to a power of two, so the next size worth trying is the
                // power below.
                size = size.next_power_of_two() / 2;
            }
            opened => return opened.map(|cq| (cq, size)),
        }
    }
}

/// Opens an endpoint for packets alone, or returns `None` where the provider allows none.
fn open_control(
    offer: &NicInfo,
    info: &Info,
    to: &Bindings<'_>,
    packets: PacketOptions,
) -> Result<Option<Endpoint>, Error> {
    let do_without = |cause| {
        // Every rail of the process has the same provider, and so the same cause.
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            log::info!(
                "packets have no endpoint of their own, and can queue behind writes: {cause}"
            );
        });
        Ok(None)
    };
    if offer.profile.has_own_protocol {
        return do_without("the efa fabric sizes the NIC's completion queue for one endpoint");
    }
    let one_per_vector = "before libfabric 2.2, EFA binds only one endpoint to an address vector";
    if offer.profile.endpoints_per_rail == 1 {
        return do_without(one_per_vector);
    }
    if packets.low_latency && offer.profile.efa {
        // SAFETY: this `fi_info` is the rail's own copy, and `NicInfo::new` has checked that it has
        // a `tx_attr`.
        unsafe { (*(*info.as_ptr()).tx_attr).tclass = sys::FI_TC_LOW_LATENCY };
    }
    if offer.profile.direct {
        // A packet names its own connection, so the provider need not look up where each is from.
        // SAFETY: this `fi_info` is the rail's own copy, and `NicInfo::new` has checked that it has
        // an `rx_attr`.
        unsafe {
            (*info.as_ptr()).caps &= !sys::FI_SOURCE;
            (*(*info.as_ptr()).rx_attr).caps &= !sys::FI_SOURCE;
        }
    }
    match open_endpoint(offer, info, to, false) {
        Err(error) if error.code == sys::FI_ENOSYS => do_without(one_per_vector),
        opened => opened.map(|(endpoint, _)| Some(endpoint)),
    }
}

fn open_endpoint(
    offer: &NicInfo,
    info: &Info,
    to: &Bindings<'_>,
    for_writes: bool,
) -> Result<(Endpoint, Writes), Error> {
    let bindings = [(to.domain.av().fid(), 0), (to.cq.fid(), sys::FI_TRANSMIT | sys::FI_RECV)];
    let bindings = bindings.into_iter().chain(to.eq.map(|eq| (eq.fid(), 0)));
    // SAFETY: the bound objects belong to the rail, which closes its endpoints first.
    let endpoint = unsafe { to.domain.open_endpoint(info, bindings) }?;
    let writes = if offer.profile.efa {
        set_efa_options(offer, &endpoint, for_writes)?
    } else {
        Writes::default()
    };
    Ok((enable(&info.library, endpoint, &to.domain.nic)?, writes))
}

/// Enables an endpoint, and counts it against its NIC. On EFA, this makes the queue pair.
pub(crate) fn enable(
    library: &Libfabric,
    endpoint: Fid<sys::fid_ep>,
    nic: &Arc<Nic>,
) -> Result<Endpoint, Error> {
    // SAFETY: the endpoint is open, and `FI_ENABLE` takes no argument.
    library.check("fi_enable", unsafe {
        call!(endpoint.fid(), ops.control(sys::FI_ENABLE as c_int, ptr::null_mut()))
    })?;
    nic.endpoints.fetch_add(1, Ordering::Relaxed);
    Ok(Endpoint { fid: endpoint, nic: Arc::clone(nic) })
}

fn set_efa_options(
    offer: &NicInfo,
    endpoint: &Fid<sys::fid_ep>,
    for_writes: bool,
) -> Result<Writes, Error> {
    const LEVEL: c_int = sys::FI_OPT_ENDPOINT as c_int;
    let set = |option: c_int, value: bool| {
        // SAFETY: the endpoint is open, and the value has the one byte that the call is told of.
        unsafe { call!(endpoint, ops.setopt(LEVEL, option, (&raw const value).cast(), 1)) }
    };
    let set_if_known = |call, option: u32, value| match set(option as c_int, value) {
        status if status == -sys::FI_ENOPROTOOPT as isize => Ok(()),
        status => offer.info.library.check(call, status),
    };
    // A flush read through shared memory would never cross PCIe.
    set_if_known(
        "fi_setopt(FI_OPT_SHARED_MEMORY_PERMITTED)",
        sys::FI_OPT_SHARED_MEMORY_PERMITTED,
        false,
    )?;
    if offer.profile.gpu_memory {
        // A CUDA call by the provider could wait for the NCCL kernel that waits for the provider.
        set_if_known(FORBIDDING_CUDA, sys::FI_OPT_CUDA_API_PERMITTED, false)?;
    }
    let (mut emulated, mut len) = (0u8, 1);
    // SAFETY: there is room for as many bytes as `len` says.
    let known = unsafe {
        call!(
            endpoint,
            ops.getopt(
                LEVEL,
                sys::FI_OPT_EFA_EMULATED_WRITE,
                (&raw mut emulated).cast(),
                &raw mut len
            )
        )
    } == 0;
    let native = known && emulated == 0;
    let probe = || set(sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true);
    let in_order = (for_writes && native)
        .then(|| offer.info.library.check("asking for ordered writes", probe()));
    Ok(Writes { in_order, native })
}

pub(crate) fn address_of(
    library: &Libfabric,
    endpoint: &Fid<sys::fid_ep>,
) -> Result<Vec<u8>, Error> {
    let mut address = vec![0; 256];
    let mut len = address.len();
    // SAFETY: there is room for as many bytes as `len` says.
    library.check("fi_getname", unsafe {
        call!(endpoint, cm.getname(address.as_mut_ptr().cast(), &raw mut len))
    })?;
    address.truncate(len);
    Ok(address)
}
