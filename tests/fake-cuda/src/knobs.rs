//! The `FAKE_CUDA_*` variables.

use std::collections::HashMap;
use std::time::Duration;

use crate::state::{Code, UNKNOWN};

pub struct Knobs {
    pub pci_bus_ids: Vec<String>,
    pub version: i32,
    pub missing: Vec<String>,
    pub failing: HashMap<String, Code>,
    pub gpudirect: bool,
    pub vmm_rdma: bool,
    pub dmabuf: bool,
    pub pcie_mapping: bool,
    pub c2c: bool,
    pub maps_io: bool,
    pub capturing: bool,
    pub wait_cost: Duration,
    pub stalled: bool,
}

impl Knobs {
    pub fn from_environment() -> Self {
        let mut knobs = Self {
            pci_bus_ids: numbered_bus_ids(2),
            version: 13000,
            missing: Vec::new(),
            failing: HashMap::new(),
            gpudirect: true,
            vmm_rdma: true,
            dmabuf: true,
            pcie_mapping: false,
            c2c: false,
            maps_io: true,
            capturing: false,
            wait_cost: Duration::ZERO,
            stalled: false,
        };
        let mut variables: Vec<_> = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, value)| name.starts_with("FAKE_CUDA_") && !value.is_empty())
            .collect();
        // By name, so that a list of addresses overrides a count.
        variables.sort();
        for (name, value) in variables {
            if knobs.set(&name, &value).is_none() {
                eprintln!("stand-in CUDA driver: cannot make sense of {name}={value}");
                std::process::abort();
            }
        }
        knobs
    }

    pub fn set(&mut self, name: &str, value: &str) -> Option<()> {
        let list = || value.split(',').map(str::trim).filter(|item| !item.is_empty());
        let flag = || matches!(value, "0" | "1").then_some(value == "1");
        match name.strip_prefix("FAKE_CUDA_")? {
            "DEVICES" => self.pci_bus_ids = numbered_bus_ids(value.parse().ok()?),
            "PCI_BUS_IDS" => self.pci_bus_ids = list().map(str::to_uppercase).collect(),
            "VERSION" => self.version = value.parse().ok()?,
            "MISSING" => self.missing = list().map(String::from).collect(),
            "FAIL" => self.failing = list().map(failure).collect::<Option<_>>()?,
            "GPUDIRECT" => self.gpudirect = flag()?,
            "VMM_RDMA" => self.vmm_rdma = flag()?,
            "DMABUF" => self.dmabuf = flag()?,
            "PCIE_MAPPING" => self.pcie_mapping = flag()?,
            "C2C" => self.c2c = flag()?,
            "MAPS_IO" => self.maps_io = flag()?,
            "CAPTURING" => self.capturing = flag()?,
            "WAIT_US" => self.wait_cost = Duration::from_micros(value.parse().ok()?),
            "STALLED" => self.stalled = flag()?,
            _ => return None,
        }
        Some(())
    }
}

fn numbered_bus_ids(count: u8) -> Vec<String> {
    (0..count).map(|index| format!("0000:{:02X}:00.0", index.wrapping_add(0x1a))).collect()
}

fn failure(item: &str) -> Option<(String, Code)> {
    match item.split_once('=') {
        Some((name, code)) => Some((name.into(), code.parse().ok()?)),
        None => Some((item.into(), UNKNOWN)),
    }
}
