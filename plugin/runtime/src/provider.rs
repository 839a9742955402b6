//! How the plugin asks libfabric for a provider and its NICs.
//!
//! `weft doctor` and `weft check` call this too, so that they examine what a job would get.

use weft_fabric::{Hints, Libfabric, NicInfo};
use weft_settings::Settings;
use weft_topology::Host;

use crate::environment::defaults;
use crate::environment::variables::user_value;
pub use crate::rails::rail_options;

/// The variables by which a user can rule out every provider or interface.
const FILTERS: [&str; 4] =
    ["FI_PROVIDER", "FI_TCP_IFACE", "WEFT_EXCLUDE_TCP_IF", "OFI_NCCL_EXCLUDE_TCP_IF"];

/// Gives this process the `FI_*` variables that the plugin sets before it loads libfabric.
pub fn prepare_environment(settings: &Settings) {
    let has_efa = !Host::scan(&settings.sysfs_root).efa_devices().is_empty();
    defaults::before_libfabric(has_efa, settings);
}

/// Lists the NICs of the best provider that the settings and the user's variables allow. With
/// `gpu_memory`, a provider that takes GPU memory is preferred.
pub fn find_nics(
    library: &Libfabric,
    settings: &Settings,
    gpu_memory: bool,
) -> Result<Vec<NicInfo>, weft_fabric::Error> {
    let named = user_value("FI_TCP_IFACE").unwrap_or_default();
    let interfaces: Vec<_> =
        named.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect();
    library.discover(&Hints {
        gpu_memory,
        writes_use_receives: settings.disable_unsolicited_write,
        interfaces: &interfaces,
        excluded: &settings.exclude_tcp_if,
        socket_ifname: &user_value("NCCL_SOCKET_IFNAME").unwrap_or_default(),
        ipv6: settings.use_ipv6_tcp,
    })
}

/// Says what to do when [`find_nics`] finds none. `describe` gives `NAME=value` for a variable that
/// the user has set.
pub fn advise_on_no_provider(describe: impl Fn(&str) -> Option<String>) -> String {
    let set: Vec<_> = FILTERS.into_iter().filter_map(describe).collect();
    if set.is_empty() {
        "install one that has the efa or tcp provider".to_owned()
    } else {
        format!("check {}", set.join(" and "))
    }
}
