//! The CPUs, in the words of NCCL's topology file.
//!
//! NCCL fills in a `cpu` element only if its own GPU or a PCI NIC is below that element. It puts
//! any other network device under the first `cpu` element, and fails if that element was not filled
//! in. So Weft's file gives every attribute that it can.

use std::path::Path;

use crate::sysfs;

/// The longest attribute value that NCCL can hold.
const MAX_VALUE_LEN: usize = 253;

/// The attributes of a NUMA node's `cpu` element.
pub(crate) fn attributes(sysfs_root: &Path, numa_node: i32) -> String {
    let system = sysfs_root.join("devices/system");
    let is_mask = |mask: &String| {
        mask.len() <= MAX_VALUE_LEN && mask.chars().all(|c| c == ',' || c.is_ascii_hexdigit())
    };
    let mask = sysfs::text(&system, &format!("node/node{numa_node}/cpumap")).filter(is_mask);
    let attributes = [
        Some(format!(r#"numaid="{numa_node}""#)),
        mask.map(|mask| format!(r#"affinity="{mask}""#)),
        sysfs::text(&system, "cpu/modalias").as_deref().and_then(model),
    ];
    attributes.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// The attributes for the CPU's architecture and model, from a modalias such as
/// `cpu:type:aarch64:...` or `cpu:type:x86,ven0000fam0006mod008F:...`.
fn model(modalias: &str) -> Option<String> {
    let kind = modalias.strip_prefix("cpu:type:")?.split(':').next()?;
    if kind == "aarch64" {
        return Some(r#"arch="arm64""#.to_owned());
    }
    let (vendor, rest) = kind.strip_prefix("x86,ven")?.split_once("fam")?;
    let (family, model) = rest.split_once("mod")?;
    let vendor = match vendor {
        "0000" => "GenuineIntel",
        "0002" => "AuthenticAMD",
        _ => return None,
    };
    let family = u16::from_str_radix(family, 16).ok()?;
    let model = u16::from_str_radix(model, 16).ok()?;
    Some(format!(r#"arch="x86_64" vendor="{vendor}" familyid="{family}" modelid="{model}""#))
}
