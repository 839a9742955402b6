//! What sysfs shows of the machine.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::pci::{Endpoint, Ids, Link, Node, PciAddress};
use crate::platform::{Platform, Quirk};
use crate::sysfs;

/// The GPUs and EFA devices of a machine, whether or not this process may use them.
#[derive(Clone, Debug)]
pub struct Host {
    pub(crate) root: PathBuf,
    instance_type: Option<String>,
    /// In bus order.
    pub(crate) gpus: Vec<Endpoint>,
    /// In bus order.
    pub(crate) efas: Vec<Efa>,
    /// Whether NCCL, left to read `/sys` itself, would find a different tree.
    pub(crate) differs_from_sys: bool,
}

/// An EFA device that sysfs shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EfaDevice {
    /// The device's PCI address.
    pub pci: PciAddress,
    /// Its RDMA device, such as `rdmap79s0`, if it has one.
    pub ibdev: Option<String>,
    /// The kernel driver that is bound to it; it should be `efa`.
    pub driver: Option<String>,
    /// The name of its file in `/dev/infiniband`, such as `uverbs0`, if it has one.
    pub uverbs: Option<String>,
}

/// The place of a GPU or a NIC in the PCI tree that NCCL sees.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    /// The NUMA node, or -1 if it is unknown.
    pub numa_node: i32,
    /// The addresses of the switches above the device, from the top.
    pub switches: Vec<String>,
}

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The folder of its PCI function, if it has one.
    pub pci_path: Option<PathBuf>,
    /// Its speed, if the driver reports one.
    pub speed_mbps: Option<u32>,
}

#[derive(Clone, Debug)]
pub(crate) struct Efa {
    pub endpoint: Endpoint,
    pub device: EfaDevice,
    pub guid: Option<NodeGuid>,
    pub speed_mbps: Option<u32>,
}

/// An EFA device's node GUID, which tells where it sits on the physical host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NodeGuid {
    /// The low bytes of the device's MAC address.
    pub mac: u32,
    /// The PCI domain and bus of its card.
    pub card: u32,
    /// Its index among the devices of that card.
    pub index: u8,
}

impl Host {
    /// Reads the tree at `sysfs_root`, normally `/sys`. What cannot be read is left out.
    pub fn scan(sysfs_root: &Path) -> Self {
        let mut host = Self {
            root: sysfs_root.to_owned(),
            instance_type: sysfs::text(sysfs_root, "devices/virtual/dmi/id/product_name")
                .or_else(|| sysfs::text(sysfs_root, "class/dmi/id/product_name")),
            gpus: Vec::new(),
            efas: Vec::new(),
            differs_from_sys: sysfs_root.canonicalize().is_ok_and(|root| root != Path::new("/sys")),
        };
        for dir in pci_functions(sysfs_root) {
            let ids = Ids::read(&dir);
            if ids.is_gpu() {
                host.gpus.extend(Endpoint::read(&dir));
            } else if ids.efa_generation().is_some() {
                host.efas.extend(Endpoint::read(&dir).map(Efa::read));
            }
        }
        match host.platform().quirk {
            Some(Quirk::HiddenSwitches) => host.restore_switches(),
            Some(Quirk::HiddenNumaNodes) => host.restore_numa_nodes(),
            Some(Quirk::SharedCards) | None => {}
        }
        host
    }

    /// The DMI product name, which on EC2 is the instance type.
    pub fn instance_type(&self) -> Option<&str> {
        self.instance_type.as_deref()
    }

    /// The row of the platform table for this instance type.
    pub fn platform(&self) -> Platform {
        Platform::of(self.instance_type())
    }

    /// The EFA devices on the PCI bus, usable or not, in bus order.
    pub fn efa_devices(&self) -> Vec<EfaDevice> {
        self.efas.iter().map(|efa| efa.device.clone()).collect()
    }

    /// The NVIDIA GPUs on the PCI bus, usable or not, in bus order.
    pub fn gpu_addresses(&self) -> Vec<PciAddress> {
        self.gpus.iter().map(|gpu| gpu.node.address).collect()
    }

    /// The position of the GPU or EFA device with this address. Switches that the machine hides are
    /// included only if NCCL reads Weft's topology file (`has_our_file`).
    pub fn position(&self, address: &str, has_our_file: bool) -> Option<Position> {
        let mut endpoints = self.gpus.iter().chain(self.efas.iter().map(|efa| &efa.endpoint));
        let ours = endpoints.find(|it| it.node.address.to_string() == address)?;
        let endpoint = if has_our_file { ours.clone() } else { Endpoint::read(&ours.path)? };
        let switches = endpoint.switches.iter().map(|switch| switch.address.to_string()).collect();
        Some(Position { numa_node: endpoint.numa_node, switches })
    }

    /// What `class/net` says of the interface with this name.
    pub fn interface(&self, name: &str) -> Interface {
        // An alias such as `eth0:1` has no folder of its own.
        let dir = self.root.join("class/net").join(name.split(':').next().unwrap_or(name));
        // The folder of a virtio interface is one level below that of its PCI function.
        let pci_path = dir.join("device").canonicalize().ok().and_then(|device| {
            device.ancestors().take(2).find(|dir| PciAddress::of(dir).is_some()).map(Path::to_owned)
        });
        // An unknown speed is -1, which old kernels print unsigned.
        let speed = sysfs::number::<i32>(&dir, "speed").filter(|&speed| speed > 0);
        Interface { pci_path, speed_mbps: speed.map(i32::unsigned_abs) }
    }

    fn endpoints_mut(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.gpus.iter_mut().chain(self.efas.iter_mut().map(|efa| &mut efa.endpoint))
    }

    /// Puts a switch above each root bus, in a PCI domain that no real function has.
    fn restore_switches(&mut self) {
        let link = self.gpus.first().and_then(|gpu| gpu.node.link).or(Some(Link::FASTEST));
        for endpoint in self.endpoints_mut().filter(|endpoint| endpoint.switches.is_empty()) {
            let bus = endpoint.node.address.bus;
            let address = PciAddress { domain: 0xffff, bus, device: 0, function: 0 };
            endpoint.switches.push(Node { address, ids: Ids::default(), link });
        }
        self.differs_from_sys = true;
    }

    fn restore_numa_nodes(&mut self) {
        let on_node_0 = self.gpus.len().div_ceil(2);
        for (position, endpoint) in self.endpoints_mut().enumerate() {
            endpoint.numa_node = i32::from(position >= on_node_0);
        }
        self.differs_from_sys = true;
    }
}

/// The folders of all PCI functions, in bus order. A container may have only the RDMA devices'.
fn pci_functions(root: &Path) -> impl Iterator<Item = PathBuf> {
    let rdma = sysfs::entries(&root.join("class/infiniband"));
    let rdma = rdma.iter().filter_map(|ibdev| ibdev.join("device").canonicalize().ok());
    let all = rdma.chain(sysfs::entries(&root.join("bus/pci/devices")));
    let by_address: BTreeMap<_, _> =
        all.filter_map(|dir| Some((PciAddress::of(&dir)?, dir))).collect();
    by_address.into_values()
}

impl Efa {
    fn read(endpoint: Endpoint) -> Self {
        let ibdev = sysfs::entries(&endpoint.path.join("infiniband")).into_iter().next();
        let ibdev = ibdev.as_deref();
        let driver = endpoint.path.join("driver").read_link().ok();
        let uverbs = sysfs::entries(&endpoint.path.join("infiniband_verbs")).into_iter().next();
        let gbps = ibdev.and_then(|dir| sysfs::number::<u16>(dir, "ports/1/rate"));
        Self {
            device: EfaDevice {
                pci: endpoint.node.address,
                ibdev: ibdev.and_then(sysfs::name).map(str::to_owned),
                uverbs: uverbs.as_deref().and_then(sysfs::name).map(str::to_owned),
                driver: driver.as_deref().and_then(sysfs::name).map(str::to_owned),
            },
            guid: ibdev.and_then(NodeGuid::read),
            speed_mbps: gbps.filter(|&gbps| gbps > 0).map(|gbps| u32::from(gbps) * 1000),
            endpoint,
        }
    }
}

impl NodeGuid {
    /// Reads the GUID. Returns `None` for the zeros that old drivers give.
    fn read(ibdev: &Path) -> Option<Self> {
        let digits = sysfs::text(ibdev, "node_guid")?.replace(':', "");
        let guid = u64::from_str_radix(&digits, 16).ok().filter(|&guid| guid != 0)?;
        Some(Self { mac: (guid >> 32) as u32, card: guid as u32 >> 8, index: guid as u8 })
    }
}

/// Names the device and, if it cannot work, why: `0000:4f:00.0 (no driver)`.
impl fmt::Display for EfaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.ibdev, &self.driver) {
            (Some(ibdev), _) => f.write_str(ibdev),
            (None, Some(driver)) => write!(f, "{} (driver {driver}, no RDMA device)", self.pci),
            (None, None) => write!(f, "{} (no driver)", self.pci),
        }
    }
}
