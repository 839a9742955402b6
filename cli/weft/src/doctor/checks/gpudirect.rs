//! Whether NCCL would make use of a network that takes GPU memory.
//!
//! It does so between a GPU and a device that are no further apart than `NCCL_NET_GDR_LEVEL` allows,
//! by the topology file if that has them, and otherwise by sysfs.

use std::fs;

use roxmltree::Document;
use weft_topology::{Layout, Position, list};
use weft_tuner::protocols::integer;

use super::gpus::lacking_gpudirect;
use crate::doctor::case::Case;
use crate::doctor::report::{Check, Report};

const LEVEL: &str = "NCCL_NET_GDR_LEVEL";
const READ: &str = "NCCL_NET_GDR_READ";
const TOPO_FILE: &str = "NCCL_TOPO_FILE";
const KIND: (Check, &str) = (Check::Gpu, "gpudirect-unused");

/// NCCL's kinds of path, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    /// Nearer than any NIC can be.
    Loc,
    /// One switch apart, or several.
    Pix,
    Pxb,
    /// Through one CPU, or from one to another.
    Phb,
    Sys,
}

impl Distance {
    fn between(gpu: &Position, nic: &Position) -> Self {
        match gpu.switches.last() {
            Some(nearest) if nic.switches.last() == Some(nearest) => Self::Pix,
            _ if gpu.switches.iter().any(|switch| nic.switches.contains(switch)) => Self::Pxb,
            _ if gpu.numa_node == nic.numa_node => Self::Phb,
            _ => Self::Sys,
        }
    }

    /// The furthest that this value of the variable allows. NCCL ignores one that it does not know.
    fn allowed_by(level: &str) -> Self {
        match level {
            "LOC" | "NVL" | "NVB" | "C2C" => Self::Loc,
            "PIX" => Self::Pix,
            "PHB" => Self::Phb,
            "SYS" => Self::Sys,
            _ if level.starts_with(|first: char| first.is_ascii_digit()) => {
                let by_number = [Self::Loc, Self::Pix, Self::Pxb, Self::Phb, Self::Sys];
                by_number[integer(level).clamp(0, 4) as usize]
            }
            _ => Self::Pxb,
        }
    }
}

/// It needs the report's tree.
pub fn gpudirect(case: &Case<'_>, layout: Option<&Layout>, report: &mut Report) {
    let (Some(severity), Some(layout), true) = (lacking_gpudirect(case), layout, report.gpudirect)
    else {
        return;
    };
    let environment = &case.environment;
    if environment.users(READ).is_some_and(|value| integer(&value) == 0) {
        let what = format!("with {}, NCCL sends through host memory", environment.describe(READ));
        report.add(severity, KIND, what, format!("unset {READ}"));
    }

    let file = environment.users(TOPO_FILE);
    let text = file.as_ref().filter(|file| fs::metadata(file).is_ok_and(|it| it.is_file()));
    let text = text.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
    let (document, has_ours) =
        (Document::parse(&text).ok(), file.is_none() && layout.topology_xml.is_some());
    let position = |address: &str| {
        let given = document.as_ref().and_then(|document| position_in(document, address));
        given.or_else(|| case.host.position(address, has_ours))
    };
    let leaders =
        layout.devices.iter().filter_map(|it| it.pci_path.as_ref()?.file_name()?.to_str());
    let nics = Vec::from_iter(leaders.filter_map(position));
    let nearest = |gpu: &str| {
        let gpu = position(gpu);
        let distances = nics.iter().filter_map(|nic| Some(Distance::between(gpu.as_ref()?, nic)));
        distances.min().unwrap_or(Distance::Sys)
    };
    let allowed = Distance::allowed_by(&environment.users(LEVEL).unwrap_or_default());
    let visible = report.gpus.iter().filter(|gpu| gpu.ordinal.is_some());
    let far = Vec::from_iter(
        visible.map(|gpu| (nearest(&gpu.pci), &gpu.pci)).filter(|it| it.0 > allowed),
    );
    let Some(&(furthest, _)) = far.iter().max() else { return };

    let (cause, fix) = match furthest {
        _ if furthest <= Distance::Pxb => {
            (format!("{} rules it out", environment.describe(LEVEL)), format!("unset {LEVEL}"))
        }
        _ if file.is_some() => (
            format!("{} puts no device on the same PCIe switch", environment.describe(TOPO_FILE)),
            format!("unset {TOPO_FILE}"),
        ),
        _ => (
            "no EFA device that this process has is on the same PCIe switch".to_owned(),
            format!(
                "give the container the EFA devices that are beside its GPUs, or accept the longer way with {LEVEL}=SYS"
            ),
        ),
    };
    let what = format!(
        "NCCL would not use GPUDirect for the GPU at {}: {cause}",
        list(far.iter().map(|it| it.1))
    );
    report.add(severity, KIND, what, fix);
}

fn position_in(document: &Document<'_>, address: &str) -> Option<Position> {
    let is_it = |node: &roxmltree::Node<'_, '_>| node.attribute("busid") == Some(address);
    let above = Vec::from_iter(document.descendants().find(is_it)?.ancestors().skip(1));
    let numa_node =
        above.iter().find_map(|node| node.attribute("numaid")?.parse().ok()).unwrap_or(-1);
    let switches = above.iter().rev().filter_map(|node| node.attribute("busid")).map(str::to_owned);
    Some(Position { numa_node, switches: switches.collect() })
}
