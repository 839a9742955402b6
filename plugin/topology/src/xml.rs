//! NCCL's topology file.
//!
//! NCCL finds its own GPU and each net device in the file by bus id, fills in what is missing from
//! `/sys`, and drops the branches where it found neither. So GPUs that a process cannot see do no
//! harm, and a function that is given with its class and link needs nothing from `/sys`.
//!
//! NCCL's parser is strict: it takes no XML declaration, no tabs, exactly one space between
//! attributes, and no space before `/>`.

use std::collections::BTreeMap;

use crate::cpu;
use crate::host::Host;
use crate::pci::{Endpoint, Node, PciAddress};

/// The most elements that the file may use. NCCL holds 256, and itself adds its GPU with up to 18
/// NVLinks. It also adds two for each device, which `write` counts.
const MAX_ELEMENTS: usize = 256 - 32;

// NCCL tells what an element is by its class alone.
const SWITCH: u32 = 0x06_04_00;
const GPU: u32 = 0x03_02_00;
const NIC: u32 = 0x02_00_00;

/// The PCI functions directly below a CPU or a switch, in bus order, each with its class and its
/// own branch.
#[derive(Default)]
struct Branch<'a>(BTreeMap<PciAddress, (&'a Node, u32, Branch<'a>)>);

/// The file for a host with these devices, or `None` if NCCL could not hold it.
pub(crate) fn write(host: &Host, nics: &[Endpoint]) -> Option<String> {
    let mut cpus: BTreeMap<i32, Branch<'_>> = BTreeMap::new();
    for (endpoints, class) in [(nics, NIC), (&host.gpus, GPU)] {
        for endpoint in endpoints {
            let mut branch = cpus.entry(endpoint.numa_node).or_default();
            for switch in &endpoint.switches {
                branch = branch.insert(switch, SWITCH);
            }
            branch.insert(&endpoint.node, class);
        }
    }

    let mut lines = vec![r#"<system version="1">"#.to_owned()];
    for (node, branch) in &cpus {
        lines.push(format!("  <cpu {}>", cpu::attributes(&host.root, *node)));
        branch.write(2, &mut lines);
        lines.push("  </cpu>".to_owned());
    }
    lines.push("</system>\n".to_owned());
    let elements = lines.iter().filter(|line| !line.contains("</")).count();
    (elements + 2 * nics.len() <= MAX_ELEMENTS).then(|| lines.join("\n"))
}

impl<'a> Branch<'a> {
    fn insert(&mut self, node: &'a Node, class: u32) -> &mut Self {
        &mut self.0.entry(node.address).or_insert_with(|| (node, class, Self::default())).2
    }

    fn write(&self, depth: usize, lines: &mut Vec<String>) {
        let indent = "  ".repeat(depth);
        for (node, class, below) in self.0.values() {
            let attributes = attributes(node, *class);
            if below.0.is_empty() {
                lines.push(format!("{indent}<pci {attributes}/>"));
            } else {
                lines.push(format!("{indent}<pci {attributes}>"));
                below.write(depth + 1, lines);
                lines.push(format!("{indent}</pci>"));
            }
        }
    }
}

fn attributes(node: &Node, class: u32) -> String {
    let mut attributes = vec![
        format!(r#"busid="{}""#, node.address),
        format!(r#"class="{class:#08x}""#),
        format!(r#"vendor="{:#06x}""#, node.ids.vendor),
        format!(r#"device="{:#06x}""#, node.ids.device),
        format!(r#"subsystem_vendor="{:#06x}""#, node.ids.subsystem_vendor),
        format!(r#"subsystem_device="{:#06x}""#, node.ids.subsystem_device),
    ];
    // A link that sysfs does not give is left to NCCL, which can ask the GPU's driver.
    if let Some(link) = node.link {
        attributes.push(format!(r#"link_speed="{:.1} GT/s PCIe""#, link.rate));
        attributes.push(format!(r#"link_width="{}""#, link.lanes));
    }
    attributes.join(" ")
}
