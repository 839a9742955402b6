//! PCI functions, and their place in the tree as NCCL sees it.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::sysfs;

/// The address of a PCI function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    /// The domain, or segment.
    pub domain: u16,
    /// The bus.
    pub bus: u8,
    /// The device on the bus.
    pub device: u8,
    /// The function of the device.
    pub function: u8,
}

impl PciAddress {
    /// The address that a sysfs folder is named for, if it is a PCI function's.
    pub(crate) fn of(dir: &Path) -> Option<Self> {
        let (domain, rest) = sysfs::name(dir)?.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        Some(Self {
            domain: u16::from_str_radix(domain, 16).ok()?,
            bus: byte(bus)?,
            device: byte(device)?,
            function: byte(function)?,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

/// A PCIe link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Link {
    /// Per lane, in GT/s.
    pub rate: f32,
    pub lanes: u8,
}

impl Link {
    /// The fastest link that NCCL knows.
    pub const FASTEST: Self = Self { rate: 64.0, lanes: 16 };

    pub fn is_slower_than(self, other: Self) -> bool {
        self.rate * f32::from(self.lanes) < other.rate * f32::from(other.lanes)
    }

    /// The link from a function up to its port, at the best speed and width that both ends support.
    /// The link's current speed would mislead, since an idle GPU lowers it.
    fn above(dir: &Path) -> Option<Self> {
        let own = Self::limit(dir)?;
        let port = dir.parent().and_then(Self::limit).unwrap_or(own);
        Some(Self { rate: own.rate.min(port.rate), lanes: own.lanes.min(port.lanes) })
    }

    /// The best link that one function supports, if sysfs gives a real one. Hypervisors give
    /// "Unknown", 0 lanes or 255 lanes for a link that they do not model.
    fn limit(dir: &Path) -> Option<Self> {
        let rate: f32 = sysfs::number(dir, "max_link_speed")?;
        let lanes = sysfs::number(dir, "max_link_width")?;
        // NCCL reads a rate that it does not know as 8 GT/s, so a faster rate is capped.
        let link = Self { rate: rate.min(Self::FASTEST.rate), lanes };
        (rate >= 2.5 && (1..=32).contains(&lanes)).then_some(link)
    }
}

/// What identifies a kind of PCI function; 0 where sysfs does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Ids {
    pub class: u32,
    pub vendor: u32,
    pub device: u32,
    pub subsystem_vendor: u32,
    pub subsystem_device: u32,
}

impl Ids {
    pub fn read(dir: &Path) -> Self {
        let id = |name| sysfs::hex(dir, name).unwrap_or(0);
        Self {
            class: id("class"),
            vendor: id("vendor"),
            device: id("device"),
            subsystem_vendor: id("subsystem_vendor"),
            subsystem_device: id("subsystem_device"),
        }
    }

    /// The EFA generation, from 1, if this is an EFA device.
    pub fn efa_generation(self) -> Option<u32> {
        (self.vendor == 0x1d0f && self.device >> 4 == 0xefa).then_some((self.device & 0xf) + 1)
    }

    /// Whether this is an NVIDIA display or 3D controller, and not, say, an NVSwitch.
    pub fn is_gpu(self) -> bool {
        self.vendor == 0x10de && self.class >> 16 == 0x03
    }
}

/// A PCI function and the link above it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    pub address: PciAddress,
    pub ids: Ids,
    pub link: Option<Link>,
}

impl Node {
    fn read(dir: &Path) -> Option<Self> {
        Some(Self { address: PciAddress::of(dir)?, ids: Ids::read(dir), link: Link::above(dir) })
    }
}

/// A GPU or a NIC.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub node: Node,
    /// The function's sysfs folder, with symbolic links resolved.
    pub path: PathBuf,
    /// The folder of its host bridge.
    pub root: PathBuf,
    /// The switches above it, from the top. Each is named for its upstream port.
    pub switches: Vec<Node>,
    /// The NUMA node, or -1 if it is unknown, as in sysfs and in NCCL.
    pub numa_node: i32,
}

impl Endpoint {
    pub fn read(dir: &Path) -> Option<Self> {
        let path = dir.canonicalize().ok()?;
        let functions = || path.ancestors().take_while(|dir| PciAddress::of(dir).is_some());
        // Going up, downstream and upstream ports alternate, and the last one is the root port.
        let mut switches: Vec<_> = functions().skip(2).step_by(2).filter_map(Node::read).collect();
        switches.reverse();
        let numa_node = functions().filter_map(|dir| sysfs::number(dir, "numa_node")).max();
        let root = functions().last()?.parent()?.to_owned();
        let numa_node = numa_node.unwrap_or(-1).max(-1);
        Some(Self { node: Node::read(&path)?, path, root, switches, numa_node })
    }

    /// How many switches are above both endpoints, or `None` if they are under different host
    /// bridges.
    pub fn shared_switches(&self, other: &Self) -> Option<usize> {
        let pairs = self.switches.iter().zip(&other.switches);
        (self.root == other.root).then(|| pairs.take_while(|(a, b)| a.address == b.address).count())
    }
}
