//! The variables that a platform needs, and the settings that peers must then share.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};
use weft_settings::Settings;
use weft_tuner::{Nccl, Release};

use super::variables::{self, Defaults, user_value};

const TOPO_FILE: &str = "NCCL_TOPO_FILE";

/// Ranks that differ in one of these variables cut or route their messages differently, and hang or
/// corrupt data.
const MUST_AGREE: [&str; 7] = [
    "NCCL_BUFFSIZE",
    "NCCL_NVLS_CHUNKSIZE",
    "NCCL_NVLSTREE_MAX_CHUNKSIZE",
    "NCCL_P2P_LL_THRESHOLD",
    "NCCL_P2P_NET_CHUNKSIZE",
    "NCCL_PAT_ENABLE",
    "NCCL_PROTO",
];

/// Ranks that differ in this variable run different kernels. It is on by default.
const GIN_KERNELS: &str = "NCCL_SYM_GIN_KERNELS_ENABLE";
const FIRST_WITH_GIN_KERNELS: Release = Release::new(29, 7);

/// Publishes the variables that libfabric must find when it loads. Returns the defaults that were
/// published before, so that a failed `init` can restore them.
///
/// On an older kernel, EFA aborts a process that forks unless `FI_EFA_FORK_SAFE` was set
/// beforehand. EFA also aborts if that is set together with huge pages.
pub(crate) fn before_libfabric(has_efa: bool, settings: &Settings) -> Defaults {
    let before = variables::published();
    let fork_safe = !user_value("FI_EFA_USE_HUGE_PAGE").is_some_and(|value| is_on(&value));
    // Before libfabric 2.4, only a variable can turn unsolicited write receive off.
    let solicited = settings.disable_unsolicited_write;
    let wanted = [
        ("FI_EFA_FORK_SAFE", "1", has_efa && fork_safe),
        ("FI_EFA_USE_UNSOLICITED_WRITE_RECV", "0", has_efa && solicited),
        // libfabric 2.6 keeps the NIC's counters off unless it is asked.
        ("FI_EFA_USE_HW_CNTR", "1", has_efa && settings.gda.unwrap_or_else(variables::selects_gda)),
        // From libfabric 2.5, EFA would itself make a DMA-BUF of memory that is given by address.
        ("FI_HMEM_CUDA_USE_DMABUF", "0", has_efa && settings.disable_dmabuf),
        // Each tcp domain fills 1,024 buffers of this size, 16 KiB by default, for tagged messages
        // that come early. Weft sends no tagged messages, and for other users libfabric allocates
        // what does not fit.
        ("FI_TCP_MAX_RX_SIZE", "128", !has_efa),
    ];
    let wanted =
        wanted.into_iter().filter(|&(name, _, wanted)| wanted && user_value(name).is_none());
    let nccl = before.iter().filter(|(name, _)| !name.starts_with("FI_")).cloned();
    variables::publish(
        &wanted.map(|(name, value, _)| (name.into(), value.into())).chain(nccl).collect(),
    );
    before
}

/// Whether libfabric reads `value` as true. libfabric ignores a value that it cannot read.
fn is_on(value: &str) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// A file in memory that holds the topology for NCCL to read, until it is dropped.
pub(crate) struct TopologyFile(File);

impl TopologyFile {
    /// Returns `None` if the user has named a topology file, or if the file cannot be written.
    pub(crate) fn new(xml: &str) -> Option<Self> {
        if let Some(path) = user_value(TOPO_FILE) {
            log::info!(
                "{TOPO_FILE}={path} stands in place of Weft's topology; it must give each device the bandwidth of all its rails"
            );
            return None;
        }
        let written =
            memfd_create("weft-topology", MemfdFlags::CLOEXEC).map_err(Into::into).and_then(|fd| {
                let mut file = File::from(fd);
                file.write_all(xml.as_bytes()).map(|()| Self(file))
            });
        written
            .inspect_err(|error| {
                log::warn!("cannot give NCCL the topology, so it will misjudge the NICs: {error}")
            })
            .ok()
    }
}

impl Drop for TopologyFile {
    fn drop(&mut self) {
        let mut defaults = variables::published();
        defaults.retain(|(name, _)| name != TOPO_FILE);
        variables::publish(&defaults);
    }
}

/// Publishes NCCL's defaults where the user set none.
pub(crate) fn publish(wanted: &[(&str, &str)], topology: Option<&TopologyFile>) {
    let mut defaults = variables::published();
    defaults.retain(|(name, _)| name.starts_with("FI_"));
    let wanted = wanted.iter().filter(|(name, _)| user_value(name).is_none());
    defaults.extend(wanted.map(|&(name, value)| (name.into(), value.into())));
    defaults.extend(
        topology.map(|file| (TOPO_FILE.into(), format!("/proc/self/fd/{}", file.0.as_raw_fd()))),
    );
    variables::publish(&defaults);
    if !defaults.is_empty() {
        let list: Vec<_> = defaults.iter().map(|(name, value)| format!("{name}={value}")).collect();
        log::info!("set {}", list.join(" "));
    }
}

/// The variables of NCCL's that peers must share, as lines of `name=value`.
pub(crate) fn required_settings(nccl: Nccl) -> String {
    let value =
        |name| std::env::var(name).ok().filter(|it| !it.is_empty()).map(|it| canonical(&it));
    let has_gin_kernels = nccl.release().is_none_or(|release| release >= FIRST_WITH_GIN_KERNELS);
    let gin_kernels = value(GIN_KERNELS).filter(|value| has_gin_kernels && value != "1");
    let mut required = String::new();
    for (name, value) in
        MUST_AGREE.map(|name| (name, value(name))).into_iter().chain([(GIN_KERNELS, gin_kernels)])
    {
        if let Some(value) = value {
            let _ = writeln!(required, "{name}={value}");
        }
    }
    required
}

/// One spelling for the values that NCCL reads alike.
fn canonical(value: &str) -> String {
    let value = value.trim().to_lowercase();
    let number = value.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
    number.map_or(value, |number| number.to_string())
}
