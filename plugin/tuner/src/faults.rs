//! The table of what is known to be wrong in NCCL's releases. `docs/reference/tuner.md` has the evidence.

use std::ops::RangeInclusive;

use crate::loading::MAX_NAME_BYTES;
use crate::release::{Nccl, Release};

/// Something that some releases of NCCL do wrong, with any network plugin.
#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    /// The fault's name in `WEFT_DISABLE_GUARD`.
    pub name: &'static str,
    /// The releases that have the fault.
    pub releases: RangeInclusive<Release>,
    /// Completes "NCCL 2.28.9 ...".
    pub effect: &'static str,
    /// Whether the fault corrupts data or crashes. An NCCL that hides its version is presumed to
    /// have every grave fault that it could have, and no other fault.
    pub is_grave: bool,
    /// The NCCL variables that avoid the fault. A value of `None` stands for the name of the
    /// plugin's library.
    variables: &'static [(&'static str, Option<&'static str>)],
}

/// NVLS is faulty over EFA. aws-ofi-nccl turns NVLS off for these releases too.
pub const NVLS_OVER_EFA: Fault = Fault {
    name: "nvls-over-efa",
    releases: Release::OLDEST..=Release::new(18, 4),
    effect: "has a fault in NVLS over EFA",
    is_grave: true,
    variables: &[("NCCL_NVLS_ENABLE", Some("0"))],
};

/// NCCL's profiler callback dereferences a pointer that is set only if the profiler has asked for
/// certain events.
pub const PROFILER_CRASH: Fault = Fault {
    name: "profiler-crash",
    releases: Release::new(27, 0)..=Release::series(27),
    effect: "crashes if a profiler is loaded and the network reports an event to it",
    is_grave: true,
    variables: &[],
};

/// NCCL forgets the plugin's name, so the next communicator looks for `libnccl-net.so`. NCCL reads
/// the variable that avoids this before it loads any plugin, so only the user can set it.
pub const FORGETS_PLUGIN: Fault = Fault {
    name: "forgets-plugin",
    releases: Release::new(28, 0)..=Release::series(29),
    effect: "forgets the network plugin's name when its last communicator goes",
    is_grave: false,
    variables: &[("NCCL_NET_PLUGIN_REF_COUNT", Some("1"))],
};

/// NCCL lists the network plugin's library as a GIN plugin too, but without a name, and so cannot
/// open it again.
pub const FORGETS_GIN: Fault = Fault {
    name: "forgets-gin",
    releases: Release::new(29, 7)..=Release::new(30, 4),
    effect: "loses the network plugin's GIN when its last communicator goes",
    is_grave: false,
    variables: &[("NCCL_GIN_PLUGIN", None), ("NCCL_GIN_PLUGIN_REF_COUNT", Some("1"))],
};

/// PAT gives wrong averages. The range of releases stays open until the sweep in `tests/gpu` shows
/// a release to be right. The variable also keeps all-gather off PAT, so it is used only where
/// Weft's tuner is not.
pub const PAT_AVERAGES: Fault = Fault {
    name: "pat-averages",
    releases: Release::new(31, 0)..=Release::LAST,
    effect: "gives wrong averages and pre-multiplied sums in a reduce-scatter by PAT",
    is_grave: true,
    variables: &[("NCCL_PAT_ENABLE", Some("0"))],
};

/// Every fault, ordered from the oldest releases to the newest.
pub const ALL: [&Fault; 5] =
    [&NVLS_OVER_EFA, &PROFILER_CRASH, &FORGETS_PLUGIN, &FORGETS_GIN, &PAT_AVERAGES];

impl Fault {
    /// Whether `nccl` has this fault, or must be presumed to have it.
    pub fn affects(&self, nccl: Nccl) -> bool {
        nccl.may_be(&self.releases) && (self.is_grave || nccl.release().is_some())
    }

    /// The variables that avoid this fault. `plugin` is a name by which NCCL can open the plugin.
    ///
    /// Returns `None` if a variable needs that name, and the name is missing, is too long, or has a
    /// character that NCCL's lists or Weft's treat specially.
    pub fn variables<'a>(&self, plugin: Option<&'a str>) -> Option<Vec<(&'static str, &'a str)>> {
        let fits = |name: &&str| name.len() <= MAX_NAME_BYTES && !name.contains([' ', ',', '$']);
        let plugin = plugin.filter(fits);
        self.variables.iter().map(|&(name, value)| Some((name, value.or(plugin)?))).collect()
    }
}
