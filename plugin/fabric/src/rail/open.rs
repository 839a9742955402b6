//! Opening a rail.

use std::ffi::c_int;
use std::iter::repeat_n;
use std::ptr;

use libfabric_sys as sys;
use slab::Slab;

use super::addresses::Addresses;
use super::completion::Batch;
use super::contexts::{Contexts, Role};
use super::domain::Domain;
use super::region::Region;
use super::{Access, Memory, Rail, Source, Writes};
use crate::error::FORBIDDING_CUDA;
use crate::fid::{Fid, call, has};
use crate::offer::Info;
use crate::{Arena, Error, Libfabric, Offer};

/// The most writes and reads in flight.
const TRANSFERS: usize = 1024;
/// How many packets can be in flight, and how many receives are posted for them.
const PACKETS: usize = 128;
/// On tcp a packet can wait in its socket. Receives take turns, and so few stay in the CPU's cache.
const TCP_RECEIVES: usize = 16;
/// The receives posted for writes to use up.
const WRITE_RECEIVES: usize = 256;
/// A completion queue is not cut below this, which leaves room for writes beside all that we post.
const LEAST_CQ_SIZE: usize = 4096;
const SINK_BYTES: usize = 128;

/// How to open a [`Rail`].
#[derive(Clone, Copy, Debug)]
pub struct RailOptions {
    /// Set if it carries packets as well as writes.
    pub packets: Option<PacketOptions>,
    /// The entries of its completion queue. A NIC that refuses so many gives as many as it can.
    pub cq_size: usize,
    /// The most completions taken in one read.
    pub batch: usize,
    /// Whether a thread can sleep on it, which makes each completion dearer.
    pub waitable: bool,
}

/// How a [`Rail`] carries packets. Where it can, it gives them an endpoint of their own, so that
/// they never queue behind writes.
#[derive(Clone, Copy, Debug)]
pub struct PacketOptions {
    /// The size of the largest.
    pub max_bytes: usize,
    /// Whether they should have that endpoint.
    pub own_endpoint: bool,
    /// Whether it asks for the low-latency traffic class, where there is one.
    pub low_latency: bool,
}

/// What an endpoint is bound to.
struct Bindings<'a> {
    domain: &'a Fid<sys::fid_domain>,
    av: &'a Fid<sys::fid_av>,
    cq: &'a Fid<sys::fid_cq>,
    eq: Option<&'a Fid<sys::fid_eq>>,
}

impl<T: Copy + Default> Rail<T> {
    /// How many completion entries are left for peers' writes, whatever we post.
    pub fn room_for_writes(&self) -> usize {
        match self.capabilities.cq_on_nic {
            true => self.cq_size.saturating_sub(TRANSFERS + 2 * PACKETS + WRITE_RECEIVES),
            false => usize::MAX,
        }
    }

    /// Opens a rail on the NIC of `offer`.
    pub fn open(offer: &Offer, options: RailOptions) -> Result<Self, Error> {
        let (info, capabilities) = (offer.info.try_clone()?, offer.capabilities);
        let library = info.library;
        // Locals are dropped last to first, so an early return closes things in the right order too.
        let packet_bytes = options.packets.map_or(0, |packets| packets.max_bytes);
        let packets = if options.packets.is_some() { PACKETS } else { 0 };
        let mut arena = Arena::new(SINK_BYTES + 2 * packets * packet_bytes)?;
        let domain = Domain::open(offer, &info)?;
        let eq = capabilities.efa.then(|| open_eq(&library, &domain.fabric)).transpose()?;
        let (cq, cq_size) = open_cq(offer, &domain.domain, options)?;
        let bindings =
            Bindings { domain: &domain.domain, av: &domain.av, cq: &cq, eq: eq.as_ref() };
        let (data, writes) = open_endpoint(offer, &info, &bindings, true)?;
        let control = options
            .packets
            .map(|packets| open_control(offer, &info, &bindings, packets))
            .transpose()?
            .flatten();
        check_data_path(&cq, &data, control.as_ref().unwrap_or(&data))?;
        // Last, since the `efa` fabric leaks its shared memory if a region is open when that is turned off.
        let memory = Memory { address: arena.address(), len: arena.size(), source: Source::Host };
        // SAFETY: the arena lives as long as its chunks, which the rail drops after its regions.
        let own =
            unsafe { Region::open(&library, &domain.domain, capabilities, &memory, Access::Own) }?;
        let mut regions = Slab::new();
        let descriptor = own.descriptor();
        regions.insert(own);

        let data_address = address_of(&library, &data)?;
        let control_address = address_of(&library, control.as_ref().unwrap_or(&data))?;

        // On an endpoint that takes packets too, the packets' receives serve.
        let takes_packets = packets > 0 && control.is_none();
        let write_receives = match capabilities.writes_name_receives && !takes_packets {
            true => WRITE_RECEIVES.min(capabilities.rx_depth),
            // In one tcp domain, all packets that wait for a receive form one queue. A stray one at
            // the data endpoint would head that for ever.
            false => usize::from(offer.is_tcp() && control.is_some()),
        };
        let sink = arena.take(SINK_BYTES);
        let receives = if offer.is_tcp() { TCP_RECEIVES } else { PACKETS };
        let transfers = TRANSFERS.min(capabilities.tx_depth);
        let spares = if capabilities.may_repeat_errors { transfers } else { 0 };
        let roles = [
            (Role::Receive, receives.min(packets).min(capabilities.rx_depth), packet_bytes),
            (Role::WriteReceive, write_receives, 0),
            (Role::Send, packets, packet_bytes),
            (Role::Transfer, transfers + spares, 0),
        ];
        let each = roles.into_iter().flat_map(|(role, count, len)| repeat_n((role, len), count));
        let contexts = Contexts::new(each.map(|(role, len)| (role, arena.take(len))), spares);

        let mut rail = Self {
            addresses: Addresses::default(),
            batch: Batch::new(options.batch),
            name: offer.domain.clone(),
            control,
            data,
            regions,
            cq,
            cq_size,
            eq,
            domain,
            contexts,
            own: descriptor,
            sink,
            library,
            capabilities,
            data_address,
            control_address,
            writes,
        };
        rail.post_receives().map_err(|error| *error)?;
        Ok(rail)
    }
}

/// These are called for each message, so they are looked for only once.
fn check_data_path(
    cq: &Fid<sys::fid_cq>,
    data: &Fid<sys::fid_ep>,
    control: &Fid<sys::fid_ep>,
) -> Result<(), Error> {
    // SAFETY: the three are open.
    let complete = unsafe {
        has!(cq, ops.readfrom)
            && has!(data, rma.writedata)
            && has!(data, msg.recv)
            && has!(control, msg.recv)
            && has!(control, msg.send)
    };
    let lacking = || Error::invalid("fi_endpoint", "the provider lacks a function for transfers");
    complete.then_some(()).ok_or_else(lacking)
}

/// Without an event queue, EFA aborts the process on an internal error.
fn open_eq(library: &Libfabric, fabric: &Fid<sys::fid_fabric>) -> Result<Fid<sys::fid_eq>, Error> {
    let mut attr = sys::fi_eq_attr { size: 16, wait_obj: sys::FI_WAIT_NONE, ..Default::default() };
    // SAFETY: the fabric is open, and the call stores an event queue.
    unsafe {
        Fid::open(library, "fi_eq_open", |out| {
            call!(fabric, ops.eq_open(&raw mut attr, out, ptr::null_mut()))
        })
    }
}

/// The queue and its size. libfabric does not tell a NIC's limit, nor that a refusal is for the size.
fn open_cq(
    offer: &Offer,
    domain: &Fid<sys::fid_domain>,
    options: RailOptions,
) -> Result<(Fid<sys::fid_cq>, usize), Error> {
    let mut size = options.cq_size;
    loop {
        let mut attr = sys::fi_cq_attr {
            size,
            format: sys::FI_CQ_FORMAT_DATA,
            wait_obj: if options.waitable { sys::FI_WAIT_FD } else { sys::FI_WAIT_NONE },
            ..Default::default()
        };
        // SAFETY: the domain is open, and the call stores a completion queue.
        let opened = unsafe {
            Fid::open(&offer.info.library, "fi_cq_open", |out| {
                call!(domain, ops.cq_open(&raw mut attr, out, ptr::null_mut()))
            })
        };
        match opened {
            Err(error)
                if offer.capabilities.cq_on_nic
                    && size > LEAST_CQ_SIZE
                    && !error.is_exhaustion() =>
            {
                tracing::debug!("{}: no completion queue of {size} entries: {error}", offer.domain);
                // The NIC rounds a size up to a power of two, so none in between would fare better.
                size = size.next_power_of_two() / 2;
            }
            opened => return opened.map(|cq| (cq, size)),
        }
    }
}

/// An endpoint for packets alone, where one can be had and is worth having.
fn open_control(
    offer: &Offer,
    info: &Info,
    to: &Bindings<'_>,
    packets: PacketOptions,
) -> Result<Option<Fid<sys::fid_ep>>, Error> {
    // The `efa` fabric sizes the NIC's completion queue for one endpoint.
    if !packets.own_endpoint || offer.capabilities.has_own_protocol {
        return Ok(None);
    }
    if packets.low_latency && offer.capabilities.efa {
        // SAFETY: this copy is the rail's own, and an offer has its `tx_attr`.
        unsafe { (*(*info.as_ptr()).tx_attr).tclass = sys::FI_TC_LOW_LATENCY };
    }
    match open_endpoint(offer, info, to, false) {
        // Before libfabric 2.2, EFA binds only one endpoint to an address vector.
        Err(error) if error.code == sys::FI_ENOSYS => Ok(None),
        opened => opened.map(|(endpoint, _)| Some(endpoint)),
    }
}

fn open_endpoint(
    offer: &Offer,
    info: &Info,
    to: &Bindings<'_>,
    for_writes: bool,
) -> Result<(Fid<sys::fid_ep>, Writes), Error> {
    let library = &info.library;
    // SAFETY: the domain was opened from `info`, and the call stores an endpoint.
    let endpoint = unsafe {
        Fid::open(library, "fi_endpoint", |out| {
            call!(to.domain, ops.endpoint(info.as_ptr(), out, ptr::null_mut()))
        })
    }?;
    let bindings = [(to.av.fid(), 0), (to.cq.fid(), sys::FI_TRANSMIT | sys::FI_RECV)];
    for (object, flags) in bindings.into_iter().chain(to.eq.map(|eq| (eq.fid(), 0))) {
        // SAFETY: both are open, and the rail closes the endpoint first.
        library.check("fi_ep_bind", unsafe {
            call!(endpoint.fid(), ops.bind(object.as_ptr(), flags))
        })?;
    }
    let writes = if offer.capabilities.efa {
        set_efa_options(offer, &endpoint, for_writes)?
    } else {
        Writes::default()
    };
    // SAFETY: this command takes no argument.
    library.check("fi_enable", unsafe {
        call!(endpoint.fid(), ops.control(sys::FI_ENABLE as c_int, ptr::null_mut()))
    })?;
    Ok((endpoint, writes))
}

fn set_efa_options(
    offer: &Offer,
    endpoint: &Fid<sys::fid_ep>,
    for_writes: bool,
) -> Result<Writes, Error> {
    const LEVEL: c_int = sys::FI_OPT_ENDPOINT as c_int;
    let set = |option: c_int, value: bool| {
        // SAFETY: the value is as long as we say.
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
    if offer.capabilities.gpu_memory {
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

fn address_of(library: &Libfabric, endpoint: &Fid<sys::fid_ep>) -> Result<Vec<u8>, Error> {
    let mut address = vec![0; 256];
    let mut len = address.len();
    // SAFETY: there is room for as many bytes as `len` says.
    library.check("fi_getname", unsafe {
        call!(endpoint, cm.getname(address.as_mut_ptr().cast(), &raw mut len))
    })?;
    address.truncate(len);
    Ok(address)
}
