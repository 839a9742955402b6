//! Writes a profile as a sysfs tree. All links are relative, so the tree can be moved.

use std::fmt::Display;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::machines::{Cards, Link, Root, Shape};
use crate::{PciAddress, Profile, ibdev, verbs_device};

const AMAZON: u16 = 0x1d0f;
const NVIDIA: u16 = 0x10de;

/// What a PCI function is.
#[derive(Clone, Copy)]
struct Kind {
    class: u32,
    vendor: u16,
    device: u16,
    driver: &'static str,
}

const BRIDGE: Kind = Kind { class: 0x06_04_00, vendor: AMAZON, device: 0x0200, driver: "pcieport" };

pub(crate) fn write(profile: &Profile, sys: &Path, gpu: Option<PciAddress>) -> io::Result<()> {
    let tree = Tree { profile, sys, swap: gpu.zip(profile.gpus().first().copied()) };

    let dmi = Path::new("devices/virtual/dmi/id");
    tree.file(dmi, "product_name", profile.instance_type)?;
    tree.file(dmi, "sys_vendor", "Amazon EC2")?;
    tree.link(Path::new("class/dmi/id"), dmi)?;

    let loopback = Path::new("devices/virtual/net/lo");
    tree.file(loopback, "mtu", 65536)?;
    tree.link(Path::new("class/net/lo"), loopback)?;

    let modalias = format!("cpu:type:{}:feature:,0000,0001", profile.hardware.cpu_type);
    tree.file(Path::new("devices/system/cpu"), "modalias", modalias)?;
    for (node, cpumap) in profile.hardware.cpumaps.iter().enumerate() {
        tree.file(Path::new(&format!("devices/system/node/node{node}")), "cpumap", cpumap)?;
    }
    tree.verbs()?;
    profile.hardware.roots.iter().enumerate().try_for_each(|(index, root)| tree.root(index, root))
}

/// A tree under way. Paths are relative to `sys`.
struct Tree<'a> {
    profile: &'a Profile,
    sys: &'a Path,
    /// Two addresses that change places.
    swap: Option<(PciAddress, PciAddress)>,
}

impl Tree<'_> {
    /// Writes the device files as libibverbs finds them. Each has the number of its NIC.
    fn verbs(&self) -> io::Result<()> {
        let class = Path::new("class/infiniband_verbs");
        self.file(class, "abi_version", 6)?;
        self.profile.nics().iter().enumerate().try_for_each(|(index, nic)| {
            let (dir, (major, minor)) = (class.join(format!("uverbs{index}")), verbs_device(index));
            self.file(&dir, "ibdev", &nic.ibdev)?;
            self.file(&dir, "dev", format_args!("{major}:{minor}"))?;
            self.file(&dir, "abi_version", 1)
        })
    }

    fn root(&self, index: usize, root: &Root) -> io::Result<()> {
        let hardware = &self.profile.hardware;
        let mut above = PathBuf::from(format!("devices/pci0000:{:02x}", root.bus));
        if let Shape::Switched { uplink } = hardware.shape {
            for bus in [root.bus, root.bus + 1] {
                let address = PciAddress::new(bus, 0, 0);
                above = self.function(&above, root, address, BRIDGE, Some(uplink))?;
            }
        }

        let device = self.profile.nic_device_id();
        let efa = Kind { class: 0x02_00_00, vendor: AMAZON, device, driver: "efa" };
        for (position, &place) in root.nics.iter().enumerate() {
            let nic = self.endpoint(&above, root, place, efa, hardware.nic_link)?;
            let name = ibdev(hardware.address(root, place));
            self.infiniband(&nic, &name, node_guid(hardware.cards, index, position))?;
        }

        let device = hardware.gpu_device_id;
        let gpu = Kind { class: 0x03_02_00, vendor: NVIDIA, device, driver: "nvidia" };
        for &place in root.gpus {
            self.endpoint(&above, root, place, gpu, Some(hardware.gpu_link))?;
        }
        Ok(())
    }

    /// Writes a NIC or a GPU, with the downstream port above it if there is a switch.
    fn endpoint(
        &self,
        above: &Path,
        root: &Root,
        place: u8,
        kind: Kind,
        link: Option<Link>,
    ) -> io::Result<PathBuf> {
        let above = match self.profile.hardware.shape {
            Shape::Flat => above.to_owned(),
            Shape::Switched { .. } => {
                let port = place - (root.bus + 3);
                let address = PciAddress::new(root.bus + 2, port / 8, port % 8);
                self.function(above, root, address, BRIDGE, link)?
            }
        };
        self.function(&above, root, self.profile.hardware.address(root, place), kind, link)
    }

    fn function(
        &self,
        above: &Path,
        root: &Root,
        address: PciAddress,
        kind: Kind,
        link: Option<Link>,
    ) -> io::Result<PathBuf> {
        let name = match self.swap {
            Some((one, other)) | Some((other, one)) if address == one => other.to_string(),
            _ => address.to_string(),
        };
        let dir = above.join(&name);
        self.file(&dir, "class", format_args!("{:#08x}", kind.class))?;
        for prefix in ["", "subsystem_"] {
            self.file(&dir, &format!("{prefix}vendor"), format_args!("{:#06x}", kind.vendor))?;
            self.file(&dir, &format!("{prefix}device"), format_args!("{:#06x}", kind.device))?;
        }
        let Kind { vendor, device, class, .. } = kind;
        let ids = format!("v{vendor:08X}d{device:08X}sv{vendor:08X}sd{device:08X}");
        let [_, base, sub, interface] = class.to_be_bytes();
        self.file(
            &dir,
            "modalias",
            format_args!("pci:{ids}bc{base:02X}sc{sub:02X}i{interface:02X}"),
        )?;
        self.file(&dir, "numa_node", root.numa_node)?;
        if let Some(Link(rate, lanes)) = link {
            for prefix in ["max", "current"] {
                let speed = format!("{rate}.0 GT/s PCIe");
                self.file(&dir, &format!("{prefix}_link_speed"), speed)?;
                self.file(&dir, &format!("{prefix}_link_width"), lanes)?;
            }
        }
        let driver = Path::new("bus/pci/drivers").join(kind.driver);
        self.link(&driver.join(&name), &dir)?;
        self.link(&dir.join("driver"), &driver)?;
        // NCCL takes a device for PCI only if this link resolves.
        self.link(&dir.join("subsystem"), Path::new("bus/pci"))?;
        self.link(&Path::new("bus/pci/devices").join(&name), &dir)?;
        Ok(dir)
    }

    fn infiniband(&self, nic: &Path, name: &str, guid: u64) -> io::Result<()> {
        let dir = nic.join("infiniband").join(name);
        let words = [48, 32, 16, 0].map(|shift| format!("{:04x}", (guid >> shift) & 0xffff));
        self.file(&dir, "node_guid", words.join(":"))?;
        self.file(&dir, "node_type", "7: unspecified")?;
        let port = dir.join("ports/1");
        self.file(&port, "state", "4: ACTIVE")?;
        self.file(&port, "rate", format_args!("{} Gb/sec", self.profile.hardware.nic_gbps))?;
        self.link(&dir.join("device"), nic)?;
        self.link(&Path::new("class/infiniband").join(name), &dir)
    }

    fn file(&self, dir: &Path, name: &str, value: impl Display) -> io::Result<()> {
        let dir = self.sys.join(dir);
        fs::create_dir_all(&dir)?;
        fs::write(dir.join(name), format!("{value}\n"))
    }

    fn link(&self, link: &Path, target: &Path) -> io::Result<()> {
        let dir = link.parent().unwrap_or(Path::new(""));
        fs::create_dir_all(self.sys.join(dir))?;
        let to_top: PathBuf = dir.components().map(|_| "..").collect();
        symlink(to_top.join(target), self.sys.join(link))
    }
}

/// From the top: four bytes of MAC address, the card's PCI domain (2) and bus (1) on the physical
/// host, and the device's index on the card.
fn node_guid(cards: Cards, root: usize, position: usize) -> u64 {
    let (card_root, card, index) = match cards {
        Cards::Single => (root, position, 0),
        Cards::Neighbours => (root, position / 2, (position ^ (root >> (position / 2))) & 1),
        Cards::AcrossRoots => (root / 2, position, root % 2),
    };
    let mac = 0x5e21_0000 | root << 8 | position;
    (mac as u64) << 32 | ((0x10 + card_root * 8 + card) << 8 | index) as u64
}
