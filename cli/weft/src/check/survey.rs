//! What a host reports about itself: the doctor's diagnosis, its NICs, and the facts that should be
//! the same on all hosts.

use std::collections::BTreeMap;
use std::io::{BufReader, Seek};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::child::wait_for;
use crate::selection::{Environment, Release};
use crate::severity::Severity;
use crate::text::clipped;

/// The doctor has this many times `--timeout`. It gives up on each of its probes by itself, so this
/// only ends a doctor that is stuck.
const TIMEOUTS_FOR_THE_DOCTOR: u32 = 8;
const MAX_NICS: usize = 256;
const MAX_FACTS: usize = 500;
const MAX_PROBLEMS: usize = 50;

const VARIABLE_PREFIXES: [&str; 4] = ["WEFT_", "OFI_NCCL_", "NCCL_", "FI_"];
/// Variables with these prefixes are not compared, since they name a host's own files or only
/// choose what is logged. Where one names libfabric, that library's version is compared instead.
const LOCAL_VARIABLES: [&str; 13] = [
    "FI_LOG_",
    "FI_PROVIDER_PATH",
    "NCCL_CONF_FILE",
    "NCCL_DEBUG",
    "NCCL_GRAPH_DUMP_FILE",
    "NCCL_HOSTID",
    "NCCL_TOPO_DUMP_FILE",
    "WEFT_CUDA_DRIVER",
    "WEFT_CUDA_TRACE",
    "WEFT_GDRCOPY",
    "WEFT_LIBFABRIC",
    "WEFT_PUBLISHED",
    "WEFT_SYSFS_ROOT",
];

#[derive(clap::Args)]
#[group(id = "survey")]
pub struct Options {
    /// Fail each host that lacks one of these features: efa, gpudirect, gin or gda
    #[arg(long, value_name = "FEATURE", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = ["efa", "gpudirect", "gin", "gda"], hide_possible_values = true)]
    require: Vec<String>,
    /// The plugin for the doctor to examine [default: the one installed with this program]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,
    /// Use host memory even where the NICs reach GPU memory
    #[arg(long)]
    host_memory: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Survey {
    pub nics: Vec<Nic>,
    /// The facts that must be the same on all hosts of a job, by name. An unset variable is left
    /// out.
    pub essentials: BTreeMap<String, String>,
    /// The facts that may differ between hosts, though that is worth a warning.
    pub details: BTreeMap<String, String>,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub speed_mbps: u32,
    /// The GPU whose memory the NIC is to carry. With `None`, it carries host memory.
    pub gpu: Option<u32>,
}

/// A problem that the doctor has found.
#[derive(Clone, Serialize, Deserialize)]
pub struct Problem {
    pub id: String,
    pub check: String,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
}

/// The parts of `weft doctor --json` that matter here.
#[derive(Deserialize)]
struct Diagnosis {
    version: String,
    instance_type: Option<String>,
    nccl_version: Option<String>,
    libfabric_version: Option<String>,
    provider: Option<String>,
    fabric: Option<String>,
    gpudirect: bool,
    gpus: Vec<Gpu>,
    devices: Vec<Device>,
    problems: Vec<Problem>,
}

#[derive(Deserialize)]
struct Gpu {
    pci: String,
    ordinal: Option<u32>,
}

#[derive(Deserialize)]
struct Device {
    gpus: Vec<String>,
    rails: Vec<Rail>,
}

#[derive(Deserialize)]
struct Rail {
    nic: String,
    speed_mbps: u32,
}

impl Survey {
    pub fn take(options: &Options, timeout: Duration) -> Result<Self> {
        let diagnosis = consult_doctor(options, timeout)?;
        let nics = diagnosis.nics(diagnosis.gpudirect && !options.host_memory);
        let environment = Environment::read(Release::NEWEST);
        let sysfs = environment.settings().settings.sysfs_root;
        let read = |path: &str| Some(fs::read_to_string(sysfs.join(path)).ok()?.trim().to_owned());
        let firmware = |nic: &Nic| read(&format!("class/infiniband/{}/fw_ver", nic.name));
        let is_efa = diagnosis.provider.as_deref() == Some("efa");
        let gpus = diagnosis.gpus.iter().filter(|gpu| gpu.ordinal.is_some()).count();

        let mut survey = Self {
            essentials: named([
                ("the version of Weft", Some(diagnosis.version)),
                ("the version of libfabric", diagnosis.libfabric_version),
                ("the instance type", diagnosis.instance_type),
                (Self::PROVIDER, diagnosis.provider),
                // Other providers name their fabric after the subnet.
                ("the fabric", diagnosis.fabric.filter(|_| is_efa)),
                ("GPUDirect", Some(if diagnosis.gpudirect { "on" } else { "off" }.into())),
                ("the number of GPUs", Some(gpus.to_string())),
            ]),
            details: named([
                // A job may bring another NCCL than the one that the doctor finds.
                ("the version of NCCL", diagnosis.nccl_version),
                ("the kernel", Some(rustix::system::uname().release().to_string_lossy().into())),
                ("the EFA driver", read("module/efa/version")),
                ("the NVIDIA driver", read("module/nvidia/version")),
                ("the firmware of the NICs", nics.first().and_then(firmware)),
            ]),
            nics,
            problems: diagnosis.problems,
        };
        for name in environment.iter().filter_map(|(name, _)| name.to_str()) {
            let starts_with = |prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it));
            if starts_with(&VARIABLE_PREFIXES)
                && !starts_with(&LOCAL_VARIABLES)
                && let Some(value) = environment.users(name)
            {
                let names_an_interface = name.ends_with("_IFACE") || name.ends_with("_IFNAME");
                let facts =
                    if names_an_interface { &mut survey.details } else { &mut survey.essentials };
                facts.insert(name.into(), value);
            }
        }
        Ok(survey)
    }

    const PROVIDER: &str = "the provider";

    pub fn has_efa(&self) -> bool {
        self.essentials.get(Self::PROVIDER).is_some_and(|provider| provider == "efa")
    }

    /// Limits the size of a survey that another host has sent.
    pub fn bounded(mut self) -> Self {
        self.nics.truncate(MAX_NICS);
        self.nics.iter_mut().for_each(|nic| nic.name = clipped(&nic.name));
        self.problems.truncate(MAX_PROBLEMS);
        for Problem { id, message, fix, .. } in &mut self.problems {
            (*id, *message, *fix) = (clipped(id), clipped(message), clipped(fix));
        }
        for facts in [&mut self.essentials, &mut self.details] {
            let kept = facts.iter().take(MAX_FACTS);
            *facts = kept.map(|(name, value)| (clipped(name), clipped(value))).collect();
        }
        self
    }
}

fn named<const N: usize>(facts: [(&str, Option<String>); N]) -> BTreeMap<String, String> {
    facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}

impl Diagnosis {
    fn nics(&self, uses_gpus: bool) -> Vec<Nic> {
        let mut nics: Vec<Nic> = Vec::new();
        for (index, device) in self.devices.iter().enumerate() {
            // The devices of one switch take its GPUs in turn.
            let beside = self.gpus.iter().filter(|gpu| uses_gpus && device.gpus.contains(&gpu.pci));
            let gpu = beside.filter_map(|gpu| gpu.ordinal).cycle().nth(index);
            for Rail { nic, speed_mbps } in &device.rails {
                if nics.iter().all(|known| known.name != *nic) {
                    nics.push(Nic { name: nic.clone(), speed_mbps: *speed_mbps, gpu });
                }
            }
        }
        nics
    }
}

/// Runs the doctor as `weft run` would run a job.
fn consult_doctor(options: &Options, timeout: Duration) -> Result<Diagnosis> {
    let weft = env::current_exe()?;
    let plugin = crate::locate::plugin(options.plugin.as_deref())?;
    let mut output = tempfile::tempfile().context("cannot make a temporary file")?;
    let mut command = Command::new(&weft);
    command.args(["run", "--plugin"]).arg(plugin).arg("--").arg(weft);
    command.args(["doctor", "--json", "--timeout", &timeout.as_secs().to_string()]);
    command.args(options.require.iter().flat_map(|feature| ["--require", feature]));
    let mut doctor = command.stdin(Stdio::null()).stdout(output.try_clone()?).spawn()?;

    let patience = TIMEOUTS_FOR_THE_DOCTOR * timeout;
    let status = wait_for(&mut doctor, patience)?;
    doctor.kill()?;
    let status = status.with_context(|| format!("the doctor hung for {} s", patience.as_secs()))?;
    output.rewind()?;
    serde_json::from_reader(BufReader::new(output))
        .with_context(|| format!("the doctor gave no diagnosis ({status})"))
}
