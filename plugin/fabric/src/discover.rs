//! Choosing a provider, and listing its NICs.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::net::IpAddr;
use std::ptr;

use libfabric_sys as sys;

use crate::info::Info;
use crate::library::{NEWEST_API, text};
use crate::{Error, Libfabric, NicInfo, Version};

/// The providers that can serve where there is no EFA, best first. Any other comes after them.
/// In libfabric 1.17, `net` is what later became `tcp`, and `tcp` needs the slower `ofi_rxm`.
const RANKING: [&str; 5] = ["verbs;ofi_rxm", "tcp", "net", "tcp;ofi_rxm", "net;ofi_rxm"];

/// The providers that offer something only where the host has their kind of NIC, which is far
/// faster than tcp.
const FAST_PROVIDERS: [&str; 6] = ["cxi", "gni", "opx", "psm2", "usnic", "verbs"];

/// What the user's settings say about the choice of a provider and its interfaces.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hints<'a> {
    /// Whether to ask for a provider that takes GPU memory.
    pub gpu_memory: bool,
    /// Whether writes on `efa-direct` should use up receives even if the NIC has no need.
    pub writes_use_receives: bool,
    /// The only IP interfaces to use, if any are named.
    pub interfaces: &'a [String],
    /// IP interfaces not to use.
    pub excluded: &'a [String],
    /// The value of `NCCL_SOCKET_IFNAME`. It is ignored if any `interfaces` are named.
    pub socket_ifname: &'a str,
    /// Whether an IPv6 address will do.
    pub ipv6: bool,
}

#[derive(Clone, Copy)]
struct Query {
    provider: Option<&'static CStr>,
    fabric: Option<&'static CStr>,
    caps: u64,
    mode: u64,
    api: Version,
    /// How many bytes a work request must be able to hold. With 0, the provider chooses.
    inject_size: usize,
}

impl Libfabric {
    /// The NICs of the best provider that can serve, each listed once. libfabric itself applies
    /// `FI_PROVIDER`.
    pub fn discover(&self, hints: &Hints<'_>) -> Result<Vec<NicInfo>, Error> {
        // Only EFA is asked for these capabilities, since tcp would then leave out loopback.
        let everywhere = sys::FI_LOCAL_COMM | sys::FI_REMOTE_COMM;
        let direct = |mode| Query {
            provider: Some(c"efa"),
            fabric: Some(c"efa-direct"),
            caps: everywhere,
            mode,
            api: NEWEST_API,
            inject_size: 0,
        };
        // Offering `FI_RX_CQ_DATA` turns EFA's unsolicited write receive off, so that query comes
        // second.
        let efa =
            [direct(0), direct(sys::FI_RX_CQ_DATA), Query { fabric: Some(c"efa"), ..direct(0) }];
        let efa = &efa[usize::from(hints.writes_use_receives)..];
        let with_gpu = efa
            .iter()
            .map(|&query| Query { caps: everywhere | sys::FI_HMEM, ..query })
            .filter(|_| hints.gpu_memory);
        let others = Query { provider: None, fabric: None, caps: 0, ..direct(sys::FI_RX_CQ_DATA) };

        for query in with_gpu.chain(efa.iter().copied()).chain([others]) {
            let offers = best(self.query(query)?, hints);
            if !offers.is_empty() {
                return Ok(offers);
            }
        }
        Ok(Vec::new())
    }

    /// Asks for a `nic` of `efa-direct` again, under another `api` and with work requests that hold
    /// `inject_size` bytes.
    pub(crate) fn rediscover(
        &self,
        nic: &NicInfo,
        api: Version,
        inject_size: usize,
    ) -> Result<Option<NicInfo>, Error> {
        let when = |condition, bits| if condition { bits } else { 0 };
        let offers = self.query(Query {
            provider: Some(c"efa"),
            fabric: Some(c"efa-direct"),
            caps: sys::FI_LOCAL_COMM
                | sys::FI_REMOTE_COMM
                | when(nic.profile.gpu_memory, sys::FI_HMEM),
            mode: when(nic.profile.writes_use_receives, sys::FI_RX_CQ_DATA),
            api,
            inject_size,
        })?;
        Ok(offers.into_iter().find(|offer| offer.domain == nic.domain))
    }

    /// The provider and the name of each NIC of a fast fabric other than EFA, whether or not Weft
    /// could use it.
    pub fn fast_nics(&self) -> Vec<(String, String)> {
        // SAFETY: null hints are allowed, and make libfabric list all that it has.
        let Ok(Some(list)) = (unsafe { self.list(NEWEST_API, ptr::null()) }) else {
            return Vec::new();
        };
        let (mut nics, mut entry) = (BTreeSet::new(), list.as_ptr());
        while !entry.is_null() {
            // SAFETY: `entry` is in the list, which is alive, and has its attributes.
            unsafe {
                let provider = text((*(*entry).fabric_attr).prov_name);
                if FAST_PROVIDERS.contains(&&*provider) {
                    nics.insert((provider, text((*(*entry).domain_attr).name)));
                }
                entry = (*entry).next;
            }
        }
        Vec::from_iter(nics)
    }

    /// What libfabric offers for these `hints`, if anything.
    ///
    /// # Safety
    /// `hints` is null, or points to a valid `fi_info`.
    unsafe fn list(&self, api: Version, hints: *const sys::fi_info) -> Result<Option<Info>, Error> {
        let (version, mut head) = (self.api_version(api), ptr::null_mut());
        // SAFETY: the caller vouches for `hints`, and `head` has room for the answer.
        let status = unsafe {
            (self.sys.fi_getinfo)(version, ptr::null(), ptr::null(), 0, hints, &raw mut head)
        };
        if status == -sys::FI_ENODATA {
            return Ok(None);
        }
        self.check("fi_getinfo", status as isize)?;
        // SAFETY: `fi_getinfo` has just made the list, and nothing else frees it.
        unsafe { Info::own(*self, "fi_getinfo", head) }.map(Some)
    }

    fn query(&self, query: Query) -> Result<Vec<NicInfo>, Error> {
        let hints = self.hints(query)?;
        // SAFETY: the hints are valid.
        let Some(list) = unsafe { self.list(query.api, hints.as_ptr()) }? else {
            return Ok(Vec::new());
        };
        let (mut offers, mut entry) = (Vec::new(), list.as_ptr());
        while !entry.is_null() {
            // SAFETY: `entry` is in the list, which is alive.
            unsafe {
                offers.extend(NicInfo::new(Info::copy(*self, entry)?));
                entry = (*entry).next;
            }
        }
        Ok(offers)
    }

    fn hints(&self, query: Query) -> Result<Info, Error> {
        // SAFETY: a blank `fi_info` has all its attribute structs, and only fields that libfabric
        // 1.17 has are written. The names are from `malloc`, as `fi_freeinfo` needs.
        unsafe {
            let hints = Info::copy(*self, ptr::null())?;
            let info = hints.as_ptr();
            (*info).caps = sys::FI_MSG | sys::FI_RMA | sys::FI_SOURCE | query.caps;
            (*info).mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | query.mode;
            (*(*info).ep_attr).type_ = sys::FI_EP_RDM;
            (*(*info).tx_attr).inject_size = query.inject_size;
            let domain = (*info).domain_attr;
            (*domain).threading = sys::FI_THREAD_DOMAIN;
            (*domain).data_progress = sys::FI_PROGRESS_MANUAL;
            (*domain).cq_data_size = 4;
            (*domain).mr_mode = sys::FI_MR_LOCAL
                | sys::FI_MR_VIRT_ADDR
                | sys::FI_MR_ALLOCATED
                | sys::FI_MR_PROV_KEY
                | sys::FI_MR_HMEM;
            let copy = |name: Option<&CStr>| {
                name.map_or(ptr::null_mut(), |name| libc::strdup(name.as_ptr()))
            };
            (*(*info).fabric_attr).prov_name = copy(query.provider);
            (*(*info).fabric_attr).name = copy(query.fabric);
            Ok(hints)
        }
    }
}

/// Keeps the offers of the best provider that the `hints` allow, one for each domain.
fn best(mut offers: Vec<NicInfo>, hints: &Hints<'_>) -> Vec<NicInfo> {
    let is_loopback = |offer: &NicInfo| offer.ip.is_some_and(|ip| ip.is_loopback());
    let by_ip = |offer: &NicInfo| !offer.provider.starts_with("verbs") && offer.ip.is_some();
    offers.retain(|offer| match offer.ip.filter(|_| by_ip(offer)) {
        None => true,
        Some(IpAddr::V6(ip)) if !hints.ipv6 || ip.is_unicast_link_local() => false,
        Some(_) if !hints.interfaces.is_empty() => hints.interfaces.contains(&offer.domain),
        Some(ip) => ip.is_loopback() || !hints.excluded.contains(&offer.domain),
    });
    let rank = |offer: &NicInfo| {
        RANKING.iter().position(|&name| name == offer.provider).unwrap_or(RANKING.len())
    };
    let Some(first) = offers.iter().min_by_key(|offer| rank(offer)) else { return offers };
    let provider = first.provider.clone();
    offers.retain(|offer| offer.provider == provider);

    // `NCCL_SOCKET_IFNAME` is meant for NCCL's own sockets, so it is ignored if it allows no
    // interface that can serve Weft.
    let is_allowed = |offer: &NicInfo| !by_ip(offer) || allows(hints.socket_ifname, &offer.domain);
    if hints.interfaces.is_empty() && offers.iter().any(is_allowed) {
        offers.retain(is_allowed);
    }
    if hints.interfaces.is_empty() && !offers.iter().all(is_loopback) {
        offers.retain(|offer| !is_loopback(offer) || !hints.excluded.contains(&offer.domain));
    }
    // libfabric lists an interface at least once for each of its addresses, and NCCL needs unique
    // names. IPv4 is preferred.
    offers.sort_by_key(|offer| offer.ip.is_some_and(|ip| ip.is_ipv6()));
    let mut seen = BTreeSet::new();
    offers.retain(|offer| seen.insert(offer.domain.clone()));
    offers
}

/// Whether NCCL would use `interface` under this value of `NCCL_SOCKET_IFNAME`. The value is a list
/// of prefixes, or after `=` a list of whole names. A leading `^` excludes what the list matches.
fn allows(socket_ifname: &str, interface: &str) -> bool {
    // NCCL ignores a value of one character.
    if socket_ifname.len() < 2 {
        return true;
    }
    let (excludes, list) =
        socket_ifname.strip_prefix('^').map_or((false, socket_ifname), |it| (true, it));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |it| (true, it));
    let names = list.split(',').filter_map(|entry| entry.split(':').next());
    let matches =
        |name: &str| if is_exact { interface == name } else { interface.starts_with(name) };
    names.filter(|name| !name.is_empty()).any(matches) != excludes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn socket_ifname_is_read_as_nccl_reads_it() {
        for (value, allowed) in [
            ("", "eth1 eth10 ib0"),
            ("e", "eth1 eth10 ib0"),
            ("eth1", "eth1 eth10"),
            ("=eth1,ib", "eth1"),
            ("^lo,eth,", "ib0"),
            ("^=eth1", "eth10 ib0"),
            ("ib0:1", "ib0"),
        ] {
            let found = ["eth1", "eth10", "ib0"].into_iter().filter(|it| allows(value, it));
            assert_eq!(Vec::from_iter(found).join(" "), allowed, "{value}");
        }
    }
}
