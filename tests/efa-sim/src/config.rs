//! The settings of this process, read once, and the variables of the real provider that the
//! simulator imitates.

use std::sync::LazyLock;

pub use efa_model::config::Replay;
use efa_model::config::{Config, parse_switch};
pub use efa_model::nic::{INLINE, MAX_RMA, MTU};
use libfabric_sys::fi_version;

use crate::error::Rule;

/// The largest operation that the `efa` fabric injects, in bytes.
pub const SOFTWARE_INJECT: usize = 4096;

pub fn config() -> &'static Config {
    static CONFIG: LazyLock<Config> = LazyLock::new(Config::from_environment);
    &CONFIG
}

/// Whether the `efa` fabric starts out using the NIC's reads and writes at this API version.
pub fn device_rdma(api: u32) -> bool {
    let default = api >= fi_version(1, 18) || config().profile.generation >= 3;
    let forced = provider_switch("FI_EFA_USE_DEVICE_RDMA");
    if forced == Some(true) && !config().nic_reads() {
        Rule(2).abort("FI_EFA_USE_DEVICE_RDMA=1 was set, and this NIC has no RDMA read");
    }
    config().nic_reads() && forced.unwrap_or(default)
}

/// Reads one of the real provider's own boolean variables.
pub fn provider_switch(name: &str) -> Option<bool> {
    parse_switch(&std::env::var(name).ok()?)
}
