//! EC2 machines for tests: their NICs, their GPUs and a sysfs tree for each.
//!
//! The EFA rigs take their NICs from a [`Profile`], and the plugin reads the tree that the same
//! profile writes, so the two agree as libfabric and sysfs do on a real machine.

#![forbid(unsafe_code)]

mod address;
mod hwloc;
mod machines;
mod sysfs;

use std::io;
use std::path::Path;

pub use address::PciAddress;
use machines::Hardware;

/// One instance type.
#[derive(Debug)]
pub struct Profile {
    /// The short name, such as `p5`.
    pub name: &'static str,
    /// What DMI gives as the product name, such as `p5.48xlarge`.
    pub instance_type: &'static str,
    /// The EFA generation, 1 to 4.
    pub generation: u8,
    /// Whether the NICs can reach GPU memory.
    pub gpudirect: bool,
    /// Whether a write to GPU memory may stay invisible until a read follows it.
    pub needs_flush: bool,
    /// How many NCCL devices a plugin should make of the NICs.
    pub devices: usize,
    /// How many NICs each of those devices should have. On `p6e-gb200` this leaves half the NICs
    /// unused: they are second ways into the same cards.
    pub rails: usize,
    hardware: Hardware,
}

/// One EFA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    /// Its name under `class/infiniband`, such as `rdmap79s0`.
    pub ibdev: String,
    /// Its PCI address.
    pub pci: PciAddress,
    /// Its line rate.
    pub gbps: u32,
}

impl Profile {
    /// Every profile.
    pub const ALL: &'static [Profile] = machines::ALL;

    /// The profile with this short name.
    pub fn named(name: &str) -> Option<&'static Profile> {
        Self::ALL.iter().find(|profile| profile.name == name)
    }

    /// The EFA devices, in bus order.
    pub fn nics(&self) -> Vec<Nic> {
        let roots = self.hardware.roots.iter();
        roots
            .flat_map(|root| root.nics.iter().map(|&place| self.hardware.address(root, place)))
            .map(|pci| Nic { ibdev: ibdev(pci), pci, gbps: self.hardware.nic_gbps })
            .collect()
    }

    /// The PCI device id of the EFA devices.
    pub fn nic_device_id(&self) -> u16 {
        0xefa0 + u16::from(self.generation) - 1
    }

    /// The GPUs, in bus order.
    pub fn gpus(&self) -> Vec<PciAddress> {
        let roots = self.hardware.roots.iter();
        roots
            .flat_map(|root| root.gpus.iter().map(|&place| self.hardware.address(root, place)))
            .collect()
    }

    /// Writes the machine's sysfs under `root`, which is created if need be and must not hold a
    /// tree already.
    pub fn write_sysfs(&self, root: &Path) -> io::Result<()> {
        sysfs::write(self, root, None)
    }

    /// Like [`write_sysfs`](Self::write_sysfs), with GPU 0 at the address of a real GPU. A PCI
    /// function that had that address takes GPU 0's, and keeps its name and its place in the tree.
    pub fn write_sysfs_with_gpu(&self, root: &Path, gpu: PciAddress) -> io::Result<()> {
        sysfs::write(self, root, Some(gpu))
    }
}

/// The PCI devices of a tree that a profile wrote under `root`, as a file for `HWLOC_XMLFILE`.
pub fn hwloc_xml(root: &Path) -> io::Result<String> {
    hwloc::describe(root)
}

/// The major and minor number of `/dev/infiniband/uverbsN`, for the NIC at that place in a profile.
pub fn verbs_device(index: usize) -> (u32, u32) {
    (231, 192 + index as u32)
}

/// The name that rdma-core's udev rule gives the EFA device at `pci`.
fn ibdev(pci: PciAddress) -> String {
    format!("rdmap{}s{}", pci.bus, pci.device)
}
