//! What to say of a host that has a faster network than the one that Weft has found.

use weft_fabric::{Libfabric, NicInfo};
use weft_topology::{DEVICE_FILES, Host, list};

use crate::environment::variables::user_value;

/// The warning for a host on which sysfs shows EFA devices, although libfabric offers none.
pub(super) fn unused_efa(host: &Host) -> Option<String> {
    let devices = Some(host.efa_devices()).filter(|devices| !devices.is_empty())?;
    let blocked = host.blocked_rdma_devices();
    let fix = if let Some(filter) =
        user_value("FI_PROVIDER").filter(|filter| filter.contains("efa") == filter.starts_with('^'))
    {
        format!("unset FI_PROVIDER={filter}")
    } else if devices.iter().all(|device| device.ibdev.is_none()) {
        "load the efa kernel module, which the EFA installer provides".to_owned()
    } else if !blocked.is_empty() {
        format!(
            "it gives up at an RDMA device that it cannot open, so allow or hide the files in {DEVICE_FILES} of {}",
            list(blocked.iter())
        )
    } else {
        format!(
            "use the EFA installer's libfabric (WEFT_LIBFABRIC=/opt/amazon/efa/lib), and give a container the devices in {DEVICE_FILES}"
        )
    };
    let names = list(
        devices.iter().map(|device| device.ibdev.clone().unwrap_or_else(|| device.pci.to_string())),
    );
    Some(format!("libfabric offers none of this host's EFA devices ({names}); {fix}"))
}

/// The warning for a `chosen` provider that runs over sockets beside another kind of fast NIC,
/// unless the user has asked for that provider.
pub(super) fn unused_fabric(chosen: &NicInfo, library: &Libfabric, host: &Host) -> Option<String> {
    let core = chosen.provider.split(';').next().filter(|_| chosen.profile.copies_in_kernel)?;
    let is_meant = |filter: String| {
        !filter.starts_with('^')
            && filter.split([',', ';']).all(|it| it == core || it.starts_with("ofi_"))
    };
    if user_value("FI_PROVIDER").is_some_and(|filter| is_meant(filter.to_lowercase())) {
        return None;
    }
    let offered = library
        .fast_nics()
        .into_iter()
        .map(|(provider, nic)| format!("{nic} of provider {provider}"));
    let nics =
        [offered.collect(), host.other_fast_nics()].into_iter().find(|nics| !nics.is_empty())?;
    Some(format!(
        "provider {core} is far slower than this host's {}, which Weft cannot drive; use the NCCL plugin that is \
         made for that fabric, or NCCL's own InfiniBand transport, or set FI_PROVIDER={core} if {core} is meant",
        list(nics.iter())
    ))
}
