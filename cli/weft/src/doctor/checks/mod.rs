//! From what the probes found to the lines and problems of a report.

mod crashes;
mod fabric;
mod gda;
mod gpudirect;
mod gpus;
mod nccl;
mod network;
mod plugin;
mod variables;

pub(super) use self::crashes::probe_fabric;
pub(super) use self::fabric::{fabric, memlock};
pub(super) use self::gda::gda;
pub(super) use self::gpudirect::gpudirect;
pub(super) use self::gpus::{gin, gpus};
pub(super) use self::nccl::{Found as FoundNccl, find as find_nccl, nccl};
pub(super) use self::network::{loopback, network};
pub(super) use self::plugin::plugin;
pub(super) use self::variables::variables;

/// Parts of the plugin's warnings, for problems that say the same with a closer look at the cause.
const NO_GPUDIRECT: &str = "GPUDirect is off for";
const CANNOT_OPEN: &str = "cannot open";

/// Gathers the names that share a text, in the order of first appearance.
fn grouped<K: PartialEq, N>(items: impl IntoIterator<Item = (K, N)>) -> Vec<(K, Vec<N>)> {
    let mut groups: Vec<(K, Vec<N>)> = Vec::new();
    for (key, name) in items {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, names)) => names.push(name),
            None => groups.push((key, vec![name])),
        }
    }
    groups
}
