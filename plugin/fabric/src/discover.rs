//! Choosing a provider, and listing its NICs.

use std::ffi::CStr;
use std::net::IpAddr;
use std::ptr;

use libfabric_sys as sys;

use crate::info::Info;
use crate::{Error, Libfabric, NicInfo};

/// The providers that can serve where there is no EFA, best first. Any other comes after them.
/// In libfabric 1.17, `net` is what later became `tcp`, and `tcp` needs the slower `ofi_rxm`.
const RANKING: [&str; 5] = ["verbs;ofi_rxm", "tcp", "net", "tcp;ofi_rxm", "net;ofi_rxm"];

/// What the user has said about the network.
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
    /// Whether an IPv6 address will do.
    pub ipv6: bool,
}

#[derive(Clone, Copy)]
struct Query {
    provider: Option<&'static CStr>,
    fabric: Option<&'static CStr>,
    caps: u64,
    mode: u64,
}

impl Libfabric {
    /// The NICs of the best provider that can serve, each once. libfabric applies `FI_PROVIDER`.
    pub fn discover(&self, hints: &Hints<'_>) -> Result<Vec<NicInfo>, Error> {
        // Other providers are asked for neither, since tcp would then leave out loopback.
        let everywhere = sys::FI_LOCAL_COMM | sys::FI_REMOTE_COMM;
        let direct = |mode| Query {
            provider: Some(c"efa"),
            fabric: Some(c"efa-direct"),
            caps: everywhere,
            mode,
        };
        // To offer `FI_RX_CQ_DATA` turns EFA's unsolicited write receive off, so it comes second.
        let efa =
            [direct(0), direct(sys::FI_RX_CQ_DATA), Query { fabric: Some(c"efa"), ..direct(0) }];
        let efa = &efa[usize::from(hints.writes_use_receives)..];
        let with_gpu = efa
            .iter()
            .map(|&query| Query { caps: everywhere | sys::FI_HMEM, ..query })
            .filter(|_| hints.gpu_memory);
        let others = Query { provider: None, fabric: None, caps: 0, mode: sys::FI_RX_CQ_DATA };

        for query in with_gpu.chain(efa.iter().copied()).chain([others]) {
            let offers = best(self.query(query)?, hints);
            if !offers.is_empty() {
                return Ok(offers);
            }
        }
        Ok(Vec::new())
    }

    fn query(&self, query: Query) -> Result<Vec<NicInfo>, Error> {
        let hints = self.hints(query)?;
        let mut head = ptr::null_mut();
        // SAFETY: the hints are valid, and `head` has room for the answer.
        let status = unsafe {
            (self.sys.fi_getinfo)(
                self.api_version(),
                ptr::null(),
                ptr::null(),
                0,
                hints.as_ptr(),
                &raw mut head,
            )
        };
        if status == -sys::FI_ENODATA {
            return Ok(Vec::new());
        }
        self.check("fi_getinfo", status as isize)?;
        // SAFETY: the list is new, and ours.
        let list = unsafe { Info::own(*self, "fi_getinfo", head) }?;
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

/// The offers of the best provider that the hints leave, one for each domain.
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

    if hints.interfaces.is_empty() && !offers.iter().all(is_loopback) {
        offers.retain(|offer| !is_loopback(offer) || !hints.excluded.contains(&offer.domain));
    }
    // libfabric lists an interface once for each address and more, and NCCL needs unique names.
    offers.sort_by_key(|offer| offer.ip.is_some_and(|ip| ip.is_ipv6()));
    let mut seen = std::collections::BTreeSet::new();
    offers.retain(|offer| seen.insert(offer.domain.clone()));
    offers
}
