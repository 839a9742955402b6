//! Opening rails within a NIC's limits, and saying what has run out.
//!
//! An EFA NIC has a few hundred queue pairs for all processes of its host, and each endpoint takes one.

use weft_fabric::NicInfo;

use crate::error::{Error, ErrorKind};
use crate::network::Network;
use crate::rails::{Plan, Rails};

/// How many processes may share a NIC: one for each GPU of a host.
const PROCESSES_PER_NIC: usize = 8;
const OTHER_USERS: &str = "other ranks on this host, NVSHMEM, NIXL and GPU-driven GIN";

/// Why rails could not be opened.
pub(crate) struct Refusal {
    pub error: Error,
    /// Whether something has run out, so that rails which are already open could still serve.
    pub is_exhaustion: bool,
}

/// The queue pairs that the rails of `plan` take on `nic`.
fn needed(plan: &Plan<'_>, nic: &NicInfo) -> usize {
    plan.nics.iter().filter(|other| other.domain == nic.domain).count()
        * nic.profile.endpoints_per_rail
}

/// How many ports of this `plan` a device should have before its communicators share them.
///
/// Where an abort harms no other tenant, they share early, and leave most of the NIC to GIN and to
/// other processes. Elsewhere one abort fails them all, so they share only when they must.
pub(crate) fn most_ports(network: &Network, plan: &Plan<'_>) -> usize {
    let first = &plan.nics[0];
    match (first.profile.max_endpoints, network.settings.max_queue_pairs) {
        _ if !first.profile.keys_fence_writes => usize::MAX,
        (Some(_), Some(cap)) => cap / 2 / needed(plan, first),
        (Some(count), None) => count / PROCESSES_PER_NIC / needed(plan, first),
        (None, _) => usize::MAX,
    }
}

/// How many more queue pairs this process may open on `nic`, if no other process has any, and a
/// text that explains the limit.
pub(crate) fn room(network: &Network, nic: &NicInfo) -> (usize, String) {
    let (open, count) = (nic.open_endpoints(), nic.profile.max_endpoints.unwrap_or(usize::MAX));
    let (limit, whose) = match network.settings.max_queue_pairs.filter(|&cap| cap < count) {
        Some(cap) => (cap, "that WEFT_MAX_QUEUE_PAIRS allows"),
        None => (count, "of the NIC"),
    };
    let why = format!("this process already has {open} of the {limit} queue pairs {whose}");
    (limit.saturating_sub(open), why)
}

/// Opens rails, unless they would exceed the user's cap. The caller holds the device's `opening` lock.
pub(crate) fn open(network: &Network, plan: &Plan<'_>) -> Result<Rails, Refusal> {
    for nic in plan.nics.iter().filter(|nic| nic.profile.max_endpoints.is_some()) {
        let (name, open, needed) = (&nic.domain, nic.open_endpoints(), needed(plan, nic));
        if let Some(cap) = network.settings.max_queue_pairs.filter(|&cap| open + needed > cap) {
            let text = format!(
                "cannot open {name}: it would take {needed} more queue pairs, and this process has \
                 {open} of the {cap} that WEFT_MAX_QUEUE_PAIRS allows it; raise that, unless the rest \
                 are needed by other ranks on this host, NVSHMEM or NIXL"
            );
            return Err(Refusal {
                error: Error::new(ErrorKind::System, text),
                is_exhaustion: true,
            });
        }
    }
    Rails::open(network, plan).map_err(|error| Refusal {
        error: explain_open_failure(&plan.nics[0], &error),
        is_exhaustion: error.is_exhaustion(),
    })
}

/// libfabric gives one error for queue pairs and for locked memory, so both are named.
pub(crate) fn explain_open_failure(nic: &NicInfo, error: &weft_fabric::Error) -> Error {
    let hint = match nic.profile.max_endpoints {
        _ if !error.is_exhaustion() => String::new(),
        Some(count) => format!(
            "; the NIC's {count} queue pairs may be used up: this process has {}, and their other users \
             are {OTHER_USERS}. If not, check `ulimit -l` and `ulimit -n`",
            nic.open_endpoints()
        ),
        None => "; check `ulimit -l` and `ulimit -n`".to_owned(),
    };
    Error::new(ErrorKind::System, format_args!("cannot open {}: {error}{hint}", nic.domain))
}
