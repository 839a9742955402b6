//! The RDMA devices of a machine, of any make.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use crate::host::Host;
use crate::sysfs;

/// The folder of the files through which a process opens RDMA devices.
pub const DEVICE_FILES: &str = "/dev/infiniband";

impl Host {
    /// The NICs in sysfs that belong to fast fabrics other than EFA: Slingshot NICs, and InfiniBand
    /// or RoCE NICs that have an active port.
    pub fn other_fast_nics(&self) -> Vec<String> {
        let is_active =
            |port: &Path| sysfs::text(port, "state").is_some_and(|it| it.ends_with(": ACTIVE"));
        let mut nics = sysfs::entries(&self.root.join("class/infiniband"));
        // An RDMA device that has no `device` link is emulated in software, and does not count.
        nics.retain(|nic| {
            let is_efa =
                self.efas.iter().any(|efa| efa.device.ibdev.as_deref() == sysfs::name(nic));
            let ports = sysfs::entries(&nic.join("ports"));
            !is_efa && nic.join("device").exists() && ports.iter().any(|port| is_active(port))
        });
        nics.extend(sysfs::entries(&self.root.join("class/cxi")));
        nics.iter().filter_map(|nic| sysfs::name(nic).map(str::to_owned)).collect()
    }

    /// The RDMA devices whose files this process sees but cannot open, each with its file and the
    /// cause. A single such device makes libfabric's EFA provider offer no device at all. A device
    /// whose file is missing does no harm, since the provider skips it.
    pub fn blocked_rdma_devices(&self) -> Vec<String> {
        let blocked = |dir: &Path| {
            let (file, ibdev) = (sysfs::name(dir)?, sysfs::text(dir, "ibdev")?);
            let opened =
                File::options().read(true).write(true).open(Path::new(DEVICE_FILES).join(file));
            let error = opened.err().filter(|error| error.kind() != ErrorKind::NotFound)?;
            Some(format!("{ibdev} ({file}: {error})"))
        };
        let devices = sysfs::entries(&self.root.join("class/infiniband_verbs"));
        devices.iter().filter_map(|dir| blocked(dir)).collect()
    }

    /// Whether the host's EFA devices can do RDMA. Devices of the first generation can only on a
    /// platform with GPUDirect.
    pub fn efa_has_rdma(&self) -> bool {
        let mut generations = self.efas.iter().map(|efa| efa.endpoint.node.ids.efa_generation());
        self.platform().gpudirect || generations.any(|generation| generation > Some(1))
    }
}
