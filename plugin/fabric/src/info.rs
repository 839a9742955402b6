//! One NIC as a provider offers it.

use std::ptr::NonNull;

use libfabric_sys as sys;

use crate::library::text;
use crate::profile::Advertised;
use crate::{Error, Libfabric, Profile, Version};

/// The most entries that Weft lets a queue of the `efa` fabric have. That fabric pins 9 KB for each
/// entry, which by default is 110 MB for an endpoint.
const EFA_DEPTH: usize = 1024;

/// A list of `fi_info` that libfabric has allocated, so that each struct has the size that this
/// version expects.
pub(crate) struct Info {
    pub library: Libfabric,
    head: NonNull<sys::fi_info>,
}

// SAFETY: the list is plain data with one owner.
unsafe impl Send for Info {}
// SAFETY: the list is changed, through `as_ptr`, only while one thread has it to itself: as it is
// made, or in a private copy.
unsafe impl Sync for Info {}

impl Info {
    /// # Safety
    /// `head` is null, or a list from this library that nothing else frees.
    pub unsafe fn own(
        library: Libfabric,
        call: &'static str,
        head: *mut sys::fi_info,
    ) -> Result<Self, Error> {
        let head =
            NonNull::new(head).ok_or_else(|| library.error(call, sys::FI_ENOMEM as isize))?;
        Ok(Self { library, head })
    }

    /// A copy of one entry, or a blank one for null.
    ///
    /// # Safety
    /// `entry` is null or valid.
    pub unsafe fn copy(library: Libfabric, entry: *const sys::fi_info) -> Result<Self, Error> {
        // SAFETY: `fi_dupinfo` takes null or a valid entry, and nothing else frees the copy.
        unsafe { Self::own(library, "fi_dupinfo", (library.sys.fi_dupinfo)(entry)) }
    }

    pub fn try_clone(&self) -> Result<Self, Error> {
        // SAFETY: the head is valid.
        unsafe { Self::copy(self.library, self.as_ptr()) }
    }

    pub fn as_ptr(&self) -> *mut sys::fi_info {
        self.head.as_ptr()
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and is not used again.
        unsafe { (self.library.sys.fi_freeinfo)(self.as_ptr()) }
    }
}

/// One NIC or interface of the chosen provider.
pub struct NicInfo {
    pub(crate) info: Info,
    /// The provider, such as `efa` or `tcp;ofi_rxm`.
    pub provider: String,
    /// The fabric, such as `efa-direct` or a subnet.
    pub fabric: String,
    /// The domain: a NIC or an interface.
    pub domain: String,
    /// The PCI domain, bus, device and function, where the provider knows them.
    pub pci: Option<(u16, u8, u8, u8)>,
    /// The speed of the link, where the provider knows it.
    pub speed_mbps: Option<u32>,
    /// The IP address, on a provider that uses sockets.
    pub ip: Option<std::net::IpAddr>,
    /// How the provider behaves.
    pub profile: Profile,
}

impl NicInfo {
    /// A number that is equal for NICs that speak one protocol, on any host.
    pub fn wire_protocol(&self) -> u32 {
        let name = if self.profile.efa { &self.fabric } else { &self.provider };
        // FNV-1a, since the standard library's hashes may change between releases.
        name.bytes()
            .fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
    }

    /// Reads one entry, and adjusts it for opening rails. Returns `None` if Weft cannot use the
    /// entry.
    pub(crate) fn new(info: Info) -> Option<Self> {
        // SAFETY: each pointer in an `fi_info` is null or valid, and the strings are C strings. No
        // field newer than libfabric 1.17 is read, nor a reference made that would span one.
        unsafe {
            let entry = info.as_ptr();
            let (domain, fabric) =
                (NonNull::new((*entry).domain_attr)?.as_ptr(), (*entry).fabric_attr.as_ref()?);
            let (provider, fabric) = (text(fabric.prov_name), text(fabric.name));
            let (data_bytes, version) = ((*domain).cq_data_size, info.library.version());
            let (tx, rx) = ((*entry).tx_attr.as_mut()?, (*entry).rx_attr.as_mut()?);
            if provider == "efa" && fabric != "efa-direct" {
                (tx.size, rx.size) = (tx.size.min(EFA_DEPTH), rx.size.min(EFA_DEPTH));
            }
            let advertised = Advertised {
                provider: &provider,
                fabric: &fabric,
                caps: (*entry).caps,
                mode: (*entry).mode,
                mr_mode: (*domain).mr_mode,
                key_bytes: (*domain).mr_key_size,
                data_bytes,
                tx_depth: tx.size,
                rx_depth: rx.size,
                endpoints: (*domain).ep_cnt,
            };
            let profile = Profile::new(&advertised, version);
            if profile.shares_domains {
                // A poll of `efa-direct` touches only its own queue and endpoints, and takes no
                // lock at `FI_THREAD_COMPLETION`. A poll of the `efa` fabric works for every
                // endpoint of the domain and may write to any of its queues, so it needs the
                // provider's locks.
                (*domain).threading =
                    if profile.direct { sys::FI_THREAD_COMPLETION } else { sys::FI_THREAD_SAFE };
            }
            if profile.efa && version >= Version(1, 21) {
                // With this, and a level below `FI_THREAD_SAFE`, EFA takes no lock to poll. It is
                // set here because libfabric 2 does not pass it on from the hints.
                (*domain).control_progress = sys::FI_PROGRESS_CONTROL_UNIFIED;
            } else if profile.efa {
                // These versions have no option that turns shared memory off, and a flush through
                // shared memory would never cross PCIe. Without this bit they reach their own host
                // through the NIC.
                (*entry).caps &= !sys::FI_LOCAL_COMM;
            }
            let nic = (*entry).nic.as_ref();
            let bus = nic
                .and_then(|nic| nic.bus_attr.as_ref())
                .filter(|bus| bus.bus_type == sys::FI_BUS_PCI);
            let pci = bus
                .map(|bus| bus.attr.pci)
                .map(|at| (at.domain_id, at.bus_id, at.device_id, at.function_id));
            let speed =
                nic.and_then(|nic| nic.link_attr.as_ref()).map(|link| link.speed / 1_000_000);
            let speed_mbps =
                speed.and_then(|speed| speed.try_into().ok()).filter(|&speed| speed > 0);
            let (domain, ip) = (text((*domain).name), ip_address(&*entry));
            // This leaves out shared memory, and the entry that tcp gives when it has no interface.
            let by_socket =
                matches!(provider.split(';').next(), Some("tcp" | "net" | "udp" | "sockets"));
            let reaches_peers =
                if by_socket { ip.is_some() } else { (*entry).caps & sys::FI_REMOTE_COMM != 0 };
            // The `ofi_rxm` of 1.17 does not say how long a write was.
            let tells_lengths =
                data_bytes >= 8 || version > Version(1, 17) || !provider.contains("ofi_rxm");
            (data_bytes >= 4 && tells_lengths && reaches_peers).then_some(Self {
                provider,
                fabric,
                domain,
                pci,
                speed_mbps,
                ip,
                profile,
                info,
            })
        }
    }
}

/// # Safety
/// `entry` is as a provider returned it.
unsafe fn ip_address(entry: &sys::fi_info) -> Option<std::net::IpAddr> {
    let fits = |format, len| {
        entry.addr_format == format && !entry.src_addr.is_null() && entry.src_addrlen >= len
    };
    if fits(sys::FI_SOCKADDR_IN, size_of::<libc::sockaddr_in>()) {
        // SAFETY: `fits` has checked that the address is a whole `sockaddr_in`.
        let address = unsafe { entry.src_addr.cast::<libc::sockaddr_in>().read_unaligned() };
        Some(address.sin_addr.s_addr.to_ne_bytes().into())
    } else if fits(sys::FI_SOCKADDR_IN6, size_of::<libc::sockaddr_in6>()) {
        // SAFETY: `fits` has checked that the address is a whole `sockaddr_in6`.
        let address = unsafe { entry.src_addr.cast::<libc::sockaddr_in6>().read_unaligned() };
        Some(address.sin6_addr.s6_addr.into())
    } else {
        None
    }
}
