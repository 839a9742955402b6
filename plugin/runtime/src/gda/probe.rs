//! Whether to offer GPU-driven GIN. It is offered only if the user asks for it, and if a trial
//! shows that this host can do it.
//!
//! NCCL connects every backend that has devices, and a failure of one backend fails the others too.
//! So a trial on the first NIC decides. The versions and options of the drivers are read only to
//! explain a trial that has failed.

use std::fs;
use std::sync::Arc;

use rustix::thread::{CapabilitySet, capabilities};
use weft_fabric::gda::{GdaNic, QueuePairs, Sender, rdma_core_has_counters};
use weft_fabric::{Error as FabricError, NicInfo};
use weft_topology::Host;

use super::contexts::{self, Counters, MAPPING_REMEDY};
use super::heap::Heap;
use crate::environment::variables;
use crate::network::Network;
use crate::queue_pairs;

/// The fewest queue pairs that a NIC must have left: two for the group, one that counts nothing,
/// and two for a context.
const LEAST_QUEUE_PAIRS: usize = 5;
const LEAST_DRIVER: [u32; 2] = [3, 3];

/// What the trial has shown. A step that the trial did not reach is `None`.
#[derive(Default)]
struct Trial {
    counts: Option<Result<(), FabricError>>,
    maps: Option<Result<(), String>>,
    has_wide_entries: bool,
    /// Anything else that stopped the trial: the name of a prerequisite, and what is wrong with it.
    obstacle: Option<(&'static str, String)>,
}

/// Whether NCCL is offered devices for GPU-driven GIN. The first call runs the trial, in the
/// current CUDA context, and warns of each thing that the host lacks.
pub fn is_offered(network: &Network) -> bool {
    let is_wanted =
        network.settings.gda.unwrap_or_else(variables::selects_gda) && network.check().is_ok();
    is_wanted && *network.has_gda.get_or_init(|| probe(network))
}

fn probe(network: &Network) -> bool {
    let nic = &network.devices[0].rails[0];
    let mut trial = Trial::default();
    trial.obstacle = try_nic(network, nic, &mut trial).err();
    let lacks = lacks(network, nic, &trial);
    for (what, why) in &lacks {
        log::warn!("EFA-GDA is off, for want of {what}: {why}");
    }
    if lacks.is_empty() {
        let kernels = match trial.has_wide_entries {
            true => "NCCL 2.31 or 2.32",
            false => {
                "NCCL 2.31; those of 2.32 need wide work requests, from a libfabric after 2.6.0"
            }
        };
        log::info!("EFA-GDA is on, for kernels built against {kernels}");
    }
    lacks.is_empty()
}

/// Opens a queue pair that posts and counts, and maps it for the GPU.
fn try_nic(
    network: &Network,
    nic: &NicInfo,
    trial: &mut Trial,
) -> Result<(), (&'static str, String)> {
    let of_fabric = |error: FabricError| match error.is_exhaustion() {
        true => ("queue pairs", queue_pairs::explain_open_failure(nic, &error).to_string()),
        false => ("a NIC that can be opened", error.to_string()),
    };
    let nic = match GdaNic::open(nic) {
        Err(error) if error.is_unimplemented() => {
            trial.counts = Some(Err(error));
            return Ok(());
        }
        Err(_) if !nic.profile.is_offloaded => {
            return Err((
                "efa-direct",
                format!("the provider is {}, on fabric {}", nic.provider, nic.fabric),
            ));
        }
        opened => Arc::new(opened.map_err(of_fabric)?),
    };
    trial.has_wide_entries = nic.has_wide_entries();
    // `lacks` reports a missing DMA-BUF by itself, so it is no obstacle of the trial.
    let Some(gpu) = network.gpudirect().filter(|gpu| gpu.dmabuf) else { return Ok(()) };
    let context = gpu.driver.current_context().ok().flatten();
    let heap = Heap::new(context.ok_or(("a CUDA context", "none is current".to_owned()))?);
    let counters =
        Counters::new(&heap, &gpu.driver, 1).map_err(|error| ("GPU memory", error.to_string()))?;
    // Locals are dropped last to first, which is the order that the unsafe calls below need.
    let (mut queue_pairs, mut mappings);
    (queue_pairs, mappings) = (QueuePairs::new(&nic).map_err(of_fabric)?, Vec::new());
    let sender = Sender { finished: counters.place(0), is_wide: false, depth: Some(1) };
    // SAFETY: the counters outlive the queue pairs.
    let queue = match unsafe { queue_pairs.open(Some(sender), None) } {
        Err(error) if error.call == "cntr_open_ext" || error.is_unimplemented() => {
            trial.counts = Some(Err(error));
            return Ok(());
        }
        opened => opened.map_err(of_fabric)?.send_queue,
    };
    trial.counts = Some(Ok(()));
    // SAFETY: the queue pairs outlive the mappings.
    let mapped = queue.map(|queue| unsafe { contexts::map(&heap.context, queue, &mut mappings) });
    trial.maps = mapped.map(|mapped| mapped.map(drop).map_err(|error| error.to_string()));
    Ok(())
}

/// Every prerequisite that is missing, with what is wrong and what to do.
fn lacks(network: &Network, nic: &NicInfo, trial: &Trial) -> Vec<(&'static str, String)> {
    let (root, mut lacks) = (&network.settings.sysfs_root, Vec::new());
    let host = Host::scan(root);
    // NCCL 2.30.7 would drop its proxy for this table, and has no device code for it.
    if let Some(release) = network.nccl.release().filter(|release| !release.has_gda()) {
        lacks.push(("a newer NCCL", format!("it takes 2.31.2, and this is {release}")));
    }
    if !host.platform().gda {
        let instance = host.instance_type().unwrap_or("not an EC2 instance");
        lacks.push((
            "the instance type",
            format!("it takes p5en, p6-b200 or p6-b300, and this is {instance}"),
        ));
    }
    if network.gpudirect().is_none_or(|gpu| !gpu.dmabuf) {
        lacks.push((
            "GPUDirect by DMA-BUF",
            "the line that Weft logs as it starts says why that is off".into(),
        ));
    }
    lacks.extend(trial.obstacle.clone());
    if trial.counts != Some(Ok(())) {
        let version = fs::read_to_string(root.join("module/efa/version")).ok();
        lacks.extend(without_counters(
            version.as_deref(),
            trial.counts.clone().and_then(Result::err),
        ));
    }
    let parameters =
        || fs::read_to_string(root.join("../proc/driver/nvidia/params")).unwrap_or_default();
    let is_administrator =
        || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
    match &trial.maps {
        Some(mapped) => lacks.extend(mapped.clone().err().map(|why| ("NVIDIA's option", why))),
        None if parameters().contains("PeerMappingOverride=1") || is_administrator() => {}
        None => lacks.push((
            "NVIDIA's option",
            format!("for a GPU to map a NIC's queues, {MAPPING_REMEDY}"),
        )),
    }
    let (room, why) = queue_pairs::room(network, nic);
    if room < LEAST_QUEUE_PAIRS {
        lacks.push((
            "queue pairs",
            format!("the smallest use takes {LEAST_QUEUE_PAIRS}, but {why}"),
        ));
    }
    lacks
}

/// Explains why the NIC's counters are not known to work, given the version of EFA's kernel
/// `driver` and libfabric's `refusal` to open one.
fn without_counters(
    driver: Option<&str>,
    refusal: Option<FabricError>,
) -> Vec<(&'static str, String)> {
    const INSTALLER: &str = "the EFA installer has it from 1.50.0";
    let numbers = |version: &str| {
        version.split('.').take(2).map(|number| number.trim().parse().ok()).collect()
    };
    let mut lacks = Vec::new();
    if driver.and_then(numbers).is_none_or(|numbers: Vec<u32>| numbers[..] < LEAST_DRIVER[..]) {
        let found = driver
            .map_or("states no version".to_owned(), |version| format!("is {}", version.trim()));
        lacks.push((
            "EFA's kernel driver",
            format!("counters take 3.3.0, and this one {found}; {INSTALLER}"),
        ));
    }
    if rdma_core_has_counters() != Some(true) {
        lacks.push(("rdma-core", format!("counters take 65.0, or AWS's 64.0amzn0, and libfabric has loaded neither; {INSTALLER}")));
    }
    match refusal {
        Some(error) if error.is_unimplemented() => lacks.push((
            "libfabric",
            format!("{error}; it takes 2.6.0amzn1.0, or a release after 2.6.0 that is built against rdma-core 65; {INSTALLER}"),
        )),
        Some(error) if lacks.is_empty() => {
            lacks.push(("the NIC's counters", format!("{error}; FI_EFA_USE_HW_CNTR must not be 0")));
        }
        _ => {}
    }
    lacks
}
