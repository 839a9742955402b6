//! Whether NCCL would really use GPUDirect, given that the plugin takes GPU memory.
//!
//! NCCL uses it between a GPU and a device that are no further apart than `NCCL_NET_GDR_LEVEL`
//! allows. It takes their distance from the topology file if that lists them, and otherwise from
//! sysfs.

use std::fs;

use roxmltree::Document;
use weft_topology::{Layout, Position, list};
use weft_tuner::protocols::integer;

use super::gpus::lacking_gpudirect;
use crate::doctor::case::Case;
use crate::doctor::probe::Gpus;
use crate::doctor::report::{Check, Report};

const LEVEL: &str = "NCCL_NET_GDR_LEVEL";
const READ: &str = "NCCL_NET_GDR_READ";
const C2C: &str = "NCCL_NET_GDR_C2C";
const TOPO_FILE: &str = "NCCL_TOPO_FILE";
const KIND: (Check, &str) = (Check::Gpu, "gpudirect-unused");
/// NCCL 2.26 can use GPUDirect over a C2C link, and from 2.27 it does so by default.
const FIRST_WITH_C2C: u8 = 26;

/// NCCL's kinds of path, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    /// Nearer than any NIC can be.
    Loc,
    /// Over the C2C link between a GPU and a Grace CPU.
    C2c,
    /// Through one PCIe switch.
    Pix,
    /// Through several PCIe switches.
    Pxb,
    /// Over a C2C link to the GPU's own CPU, and from there over PCIe.
    P2c,
    /// Through one CPU.
    Phb,
    /// From one CPU to another.
    Sys,
}

impl Distance {
    fn between(gpu: &Position, has_c2c_link: bool, nic: &Position) -> Self {
        match gpu.switches.last() {
            Some(nearest) if nic.switches.last() == Some(nearest) => Self::Pix,
            _ if gpu.switches.iter().any(|switch| nic.switches.contains(switch)) => Self::Pxb,
            _ if gpu.numa_node != nic.numa_node => Self::Sys,
            _ if has_c2c_link => Self::P2c,
            _ => Self::Phb,
        }
    }

    /// The furthest distance that a value of `NCCL_NET_GDR_LEVEL` allows, or `None` if NCCL 2.`minor`
    /// does not know that value and ignores it.
    fn named(level: &str, minor: u8) -> Option<Self> {
        Some(match level {
            "LOC" | "NVL" | "NVB" => Self::Loc,
            "C2C" if minor >= FIRST_WITH_C2C => Self::C2c,
            "PIX" => Self::Pix,
            "PXB" => Self::Pxb,
            "P2C" | "PXN" if minor > FIRST_WITH_C2C => Self::P2c,
            "PXN" => Self::Pxb,
            "PHB" => Self::Phb,
            "SYS" => Self::Sys,
            _ if level.starts_with(|first: char| first.is_ascii_digit()) => {
                let by_number = [Self::Loc, Self::Pix, Self::Pxb, Self::Phb, Self::Sys];
                by_number[integer(level).clamp(0, 4) as usize]
            }
            _ => return None,
        })
    }
}

/// How the job's NCCL decides whether a NIC is near enough to a GPU.
#[derive(Clone, Copy)]
struct Rule {
    /// The minor version of NCCL.
    minor: u8,
    /// The limit that the user has set.
    level: Option<Distance>,
    /// Whether `NCCL_NET_GDR_C2C` is on.
    uses_c2c: bool,
}

impl Rule {
    fn of(case: &Case<'_>) -> Self {
        let (environment, minor) = (&case.environment, case.release.minor);
        let level = environment.users(LEVEL).and_then(|level| Distance::named(&level, minor));
        let is_on = environment.users(C2C).map_or(minor > FIRST_WITH_C2C, |it| integer(&it) != 0);
        Self { minor, level, uses_c2c: is_on && minor >= FIRST_WITH_C2C }
    }

    fn allows(self, distance: Distance) -> bool {
        if !self.uses_c2c {
            distance <= self.level.unwrap_or(Distance::Pxb)
        } else if self.minor >= 29 {
            distance <= self.level.unwrap_or(Distance::P2c)
        } else {
            // These releases count the whole path as its C2C link, which is nearer than any switch.
            let distance = if distance == Distance::P2c { Distance::C2c } else { distance };
            distance <= self.level.unwrap_or(Distance::Pxb)
        }
    }
}

/// Reports each GPU for which NCCL would not use GPUDirect. The report must already list the GPUs.
pub fn gpudirect(case: &Case<'_>, layout: Option<&Layout>, gpus: &Gpus, report: &mut Report) {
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
        let has_c2c_link = gpus.gpus.iter().any(|it| it.pci == gpu && it.has_c2c_link);
        let gpu = position(gpu);
        let distances =
            nics.iter().filter_map(|nic| Some(Distance::between(gpu.as_ref()?, has_c2c_link, nic)));
        distances.min().unwrap_or(Distance::Sys)
    };
    let rule = Rule::of(case);
    let visible = report.gpus.iter().filter(|gpu| gpu.ordinal.is_some());
    let far = Vec::from_iter(
        visible.map(|gpu| (nearest(&gpu.pci), &gpu.pci)).filter(|it| !rule.allows(it.0)),
    );
    let Some(&(furthest, _)) = far.iter().max() else { return };

    let (cause, fix) = match furthest {
        _ if (Rule { level: None, ..rule }).allows(furthest) => {
            (format!("{} rules it out", environment.describe(LEVEL)), format!("unset {LEVEL}"))
        }
        Distance::P2c if rule.minor >= FIRST_WITH_C2C => (
            format!("its nearest device is behind its CPU, and {}", environment.describe(C2C)),
            format!("set {C2C}=1"),
        ),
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
