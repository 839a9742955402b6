//! The table of platforms: what an instance type needs that cannot be probed.

/// What is known of an instance type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Platform {
    /// The name of its row, such as `p5`; `unknown` if it has none.
    pub name: &'static str,
    /// The network latency to report to NCCL. It steers NCCL's choice of algorithm, and is a
    /// tuning value, not a measurement.
    pub latency_us: f32,
    /// Whether GPUDirect RDMA works on a machine that is set up well.
    pub gpudirect: bool,
    /// Whether RDMA writes keep each aligned 128 bytes in order although the NIC refuses to promise
    /// it. Such a NIC may place a payload twice, which NCCL tolerates. Sends and emulated writes
    /// are not covered.
    pub writes_in_order: bool,
    /// Whether the GPU sees what a NIC has written as soon as the CPU sees the completion. That
    /// holds from Hopper on, unless the NIC and the CPU reach the GPU by different links. Where it
    /// does not hold, signals wait for a flush.
    pub writes_visible: bool,
    /// Whether NCCL's kernels can drive this platform's NICs directly, which EFA-GDA needs.
    pub gda: bool,
    /// Whether NVLink joins the hosts. Ranks of different hosts may then never connect over the
    /// network, and so never compare their settings.
    pub nvlink_spans_hosts: bool,
    /// NCCL variables to publish where the user set none, whichever provider serves.
    pub nccl_defaults: &'static [(&'static str, &'static str)],
    /// How many EFA devices it takes to reach the machine's line rate.
    pub full_nics: usize,
    /// The speed of a NIC, where old drivers report a wrong one.
    pub(crate) nic_mbps: Option<u32>,
    pub(crate) quirk: Option<Quirk>,
}

/// A way in which the PCI tree that a virtual machine sees is misleading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quirk {
    /// Each host bridge stands for a PCIe switch.
    HiddenSwitches,
    /// NUMA nodes are not given: half the GPUs are on node 0, the rest and the NIC on node 1.
    HiddenNumaNodes,
    /// A NIC with no GPU beside it is a second PCI function of a card whose first function is
    /// beside a GPU.
    SharedCards,
}

// Larger steps and chunks keep a link with EFA's latency full.
const BUFFSIZE: (&str, &str) = ("NCCL_BUFFSIZE", "8388608");
const P2P_CHUNK: (&str, &str) = ("NCCL_P2P_NET_CHUNKSIZE", "524288");
// From 4 nodes on, NCCL cuts NVLSTree chunks to 64 KiB. Both limits are raised, since an NVLSTree
// chunk cannot exceed the NVLS chunk.
const NVLS_CHUNK: (&str, &str) = ("NCCL_NVLS_CHUNKSIZE", "524288");
const NVLS_TREE_CHUNK: (&str, &str) = ("NCCL_NVLSTREE_MAX_CHUNKSIZE", "524288");
// NCCL before 2.19 flushes on Hopper, which does not need it.
const NO_FORCED_FLUSH: (&str, &str) = ("NCCL_NET_FORCE_FLUSH", "0");
// Where two GPUs and two devices share a switch, each GPU keeps to one device.
const ONE_DEVICE: (&str, &str) = ("NCCL_NETDEVS_POLICY", "max:1");

const UNKNOWN: Platform = Platform {
    name: "unknown",
    latency_us: 75.0,
    gpudirect: false,
    writes_in_order: false,
    writes_visible: false,
    nvlink_spans_hosts: false,
    gda: false,
    nccl_defaults: &[],
    full_nics: 1,
    nic_mbps: None,
    quirk: None,
};

/// The values that the rows from p5 on start from. A later `p` family that has no row gets exactly
/// these.
const LATER_P: Platform = Platform {
    latency_us: 35.0,
    gpudirect: true,
    gda: true,
    nccl_defaults: &[BUFFSIZE, P2P_CHUNK, NVLS_CHUNK, NVLS_TREE_CHUNK, NO_FORCED_FLUSH],
    ..UNKNOWN
};

const PAIRED_GPUS: Platform = Platform {
    writes_visible: true,
    nccl_defaults: &[BUFFSIZE, P2P_CHUNK, NVLS_CHUNK, NVLS_TREE_CHUNK, NO_FORCED_FLUSH, ONE_DEVICE],
    ..LATER_P
};

const G7E: Platform = Platform {
    name: "g7e",
    writes_visible: true,
    latency_us: 35.0,
    nccl_defaults: &[BUFFSIZE, P2P_CHUNK],
    ..UNKNOWN
};

/// Rows by instance type or by family. The first match wins.
const TABLE: &[(&[&str], Platform)] = &[
    (&["p3dn"], Platform { name: "p3dn", latency_us: 150.0, ..UNKNOWN }),
    (
        &["p4d", "p4de"],
        Platform {
            name: "p4d",
            gpudirect: true,
            nccl_defaults: &[BUFFSIZE, P2P_CHUNK],
            full_nics: 4,
            quirk: Some(Quirk::HiddenSwitches),
            ..UNKNOWN
        },
    ),
    (&["p5.4xlarge"], Platform { name: "p5.4xlarge", writes_visible: true, ..UNKNOWN }),
    (
        &["p5", "p5e"],
        Platform {
            name: "p5",
            gda: false,
            writes_visible: true,
            latency_us: 75.0,
            full_nics: 32,
            ..LATER_P
        },
    ),
    (
        &["p5en"],
        Platform {
            name: "p5en",
            writes_in_order: true,
            full_nics: 16,
            nic_mbps: Some(200_000),
            ..PAIRED_GPUS
        },
    ),
    (&["p6-b200"], Platform { name: "p6-b200", full_nics: 8, ..PAIRED_GPUS }),
    (&["p6-b300"], Platform { name: "p6-b300", writes_visible: true, full_nics: 16, ..LATER_P }),
    (
        &["p6e-gb200"],
        Platform {
            name: "p6e-gb200",
            nvlink_spans_hosts: true,
            gda: false,
            full_nics: 4,
            quirk: Some(Quirk::SharedCards),
            ..LATER_P
        },
    ),
    (&["g4dn"], Platform { name: "g4dn", ..UNKNOWN }),
    (&["g5.48xlarge"], Platform { name: "g5", quirk: Some(Quirk::HiddenNumaNodes), ..UNKNOWN }),
    (&["g5"], Platform { name: "g5", ..UNKNOWN }),
    (&["g6", "g6e", "gr6"], Platform { name: "g6", ..UNKNOWN }),
    (&["g7e.12xlarge", "g7e.24xlarge", "g7e.48xlarge"], Platform { gpudirect: true, ..G7E }),
    (&["g7e"], G7E),
];

impl Platform {
    /// The row for an instance type such as `p5.48xlarge`.
    pub fn of(instance_type: Option<&str>) -> Self {
        let instance_type = instance_type.unwrap_or_default();
        let Some((family, _size)) = instance_type.split_once('.') else { return UNKNOWN };
        let matches = |keys: &[&str]| keys.contains(&instance_type) || keys.contains(&family);
        match TABLE.iter().find(|(keys, _)| matches(keys)) {
            Some(&(_, platform)) => platform,
            None if p_generation(family).is_some_and(|generation| generation >= 5) => LATER_P,
            None => UNKNOWN,
        }
    }

    /// Whether the table has a row for the instance type.
    pub fn is_known(&self) -> bool {
        self.name != UNKNOWN.name
    }
}

/// The generation of a `p` family, such as the 6 of `p6e-gb300`.
fn p_generation(family: &str) -> Option<u32> {
    family.strip_prefix('p')?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
