//! The GPUs, the NCCL devices beside them, and their rails.

use serde::Serialize;
use weft_topology::Layout;

use super::case::Case;
use super::probe::{Fabric, Gpus, Network};
use crate::text::{counted, nic_name, printable};

#[derive(Serialize)]
pub struct Gpu {
    pub pci: String,
    /// The GPU's number in CUDA, if the process sees it.
    pub ordinal: Option<u32>,
}

/// What NCCL sees as one NIC.
#[derive(Serialize)]
pub struct Device {
    pub name: String,
    pub speed_mbps: u32,
    /// The addresses of the GPUs on its switch.
    pub gpus: Vec<String>,
    rails: Vec<Rail>,
}

#[derive(Serialize)]
struct Rail {
    nic: String,
    pci: Option<String>,
    /// The speed of the NIC, which several rails may share.
    speed_mbps: u32,
}

/// Lists the GPUs that sysfs shows, and then any other that CUDA knows.
pub(super) fn gpus(case: &Case<'_>, found: &Gpus) -> Vec<Gpu> {
    let mut all: Vec<_> = case.host.gpu_addresses().iter().map(ToString::to_string).collect();
    let others = found.gpus.iter().map(|gpu| gpu.pci.clone()).filter(|pci| !all.contains(pci));
    all.extend(others.collect::<Vec<_>>());
    let ordinal = |pci: &str| found.gpus.iter().find(|gpu| gpu.pci == pci).map(|gpu| gpu.ordinal);
    all.into_iter().map(|pci| Gpu { ordinal: ordinal(&pci), pci }).collect()
}

/// Lists the devices that the plugin reports. If it does not start, lists those that it would make
/// of the NICs.
pub(super) fn devices(
    case: &Case<'_>,
    network: Option<&Network>,
    layout: Option<&Layout>,
    fabric: &Fabric,
) -> Vec<Device> {
    let planned = layout.map_or(&[][..], |layout| &layout.devices);
    let listed = match network {
        Some(network) => network.devices.clone(),
        None => planned.iter().map(|device| (device.name.clone(), device.speed_mbps)).collect(),
    };
    let device = |(name, speed_mbps): (String, u32)| {
        let plan = planned.iter().find(|plan| plan.name == name);
        let nics: Vec<_> = match plan {
            Some(plan) => plan.nics.iter().map(|&nic| fabric.nics[nic].for_layout()).collect(),
            None => vec![weft_topology::Nic { name: name.clone(), pci: None, speed_mbps: None }],
        };
        let rail = |nic: &weft_topology::Nic| Rail {
            nic: nic_name(&nic.name).to_owned(),
            pci: nic.pci.map(|pci| pci.to_string()),
            speed_mbps: plan.map_or(speed_mbps, |plan| plan.speed_mbps / nics.len() as u32),
        };
        let rails = nics.iter().cycle().take(case.settings.rails.unwrap_or(nics.len())).map(rail);
        let gpus = nics[0].pci.iter().flat_map(|&pci| case.host.gpus_beside(pci));
        let (gpus, rails) = (gpus.map(|gpu| gpu.to_string()).collect(), rails.collect());
        Device { name, speed_mbps, gpus, rails }
    };
    listed.into_iter().map(device).collect()
}

/// Writes a rate such as `400 Gb/s (50 GB/s)`. It has bytes too, since NCCL's benchmarks count
/// those.
pub fn rate(mbps: u64) -> String {
    format!("{} Gb/s ({} GB/s)", mbps as f64 / 1e3, mbps as f64 / 8e3)
}

struct Node(String, Vec<Node>);

pub fn draw(gpus: &[Gpu], devices: &[Device]) -> String {
    let gpu = |gpu: &Gpu| match gpu.ordinal {
        Some(ordinal) => format!("GPU {ordinal} at {}", gpu.pci),
        None => format!("GPU at {} (not visible)", gpu.pci),
    };
    let mut places: Vec<(&[String], Vec<Node>)> = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        match places.iter_mut().find(|(gpus, _)| *gpus == device.gpus) {
            Some((_, nodes)) => nodes.push(device.node(index)),
            None => places.push((&device.gpus, vec![device.node(index)])),
        }
    }
    let mut top = Vec::new();
    for (beside, nodes) in places {
        let names: Vec<_> = gpus.iter().filter(|it| beside.contains(&it.pci)).map(gpu).collect();
        match names.is_empty() {
            true => top.extend(nodes),
            false => top.push(Node(names.join(", "), nodes)),
        }
    }
    let is_alone = |it: &&Gpu| devices.iter().all(|device| !device.gpus.contains(&it.pci));
    let alone = gpus.iter().filter(is_alone);
    top.extend(alone.map(|it| Node(format!("{}, with no device beside it", gpu(it)), Vec::new())));
    branches(&top, "")
}

impl Device {
    fn node(&self, index: usize) -> Node {
        let rail = |(index, rail): (usize, &Rail)| {
            let at = rail.pci.as_ref().map_or(String::new(), |pci| format!(" at {pci}"));
            let gbps = f64::from(rail.speed_mbps) / 1e3;
            Node(format!("rail {index}: {}{at}, {gbps} Gb/s", rail.nic), Vec::new())
        };
        let (rails, rate) = (counted(self.rails.len(), "rail"), rate(self.speed_mbps.into()));
        let label = format!("device {index}: {}, {rails}, {rate}", self.name);
        Node(label, self.rails.iter().enumerate().map(rail).collect())
    }
}

fn branches(nodes: &[Node], indent: &str) -> String {
    let branch = |(index, Node(label, children)): (usize, &Node)| {
        let (fork, stem) =
            if index + 1 == nodes.len() { ("└─", "   ") } else { ("├─", "│  ") };
        let below = branches(children, &format!("{indent}{stem}"));
        format!("{indent}{fork} {}\n{below}", printable(label))
    };
    nodes.iter().enumerate().map(branch).collect()
}
