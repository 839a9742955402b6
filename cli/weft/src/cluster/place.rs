//! Which rank this process is, by the variables of its launcher.

use std::env;

use anyhow::{Context, Result, ensure};

use super::{Options, nodelist};

const MAX_RANKS: usize = 1 << 20;
const MAX_HOST_NAME_BYTES: usize = 255;
/// PyTorch's default, which a cluster that trains is likely to allow.
const DEFAULT_PORT: u16 = 29500;

/// The names of one launcher's variables.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// How many ranks are on this host.
    local_size: &'static str,
    /// Together they tell this launch from others.
    job: &'static [&'static str],
}

const SRUN: Launcher = Launcher {
    rank: "SLURM_PROCID",
    // A batch script has a rank and SLURM_NTASKS too, though it is alone.
    size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_size: "SLURM_STEP_TASKS_PER_NODE",
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

/// The innermost comes first: `srun` may start `torchrun`, or the daemons of `mpirun`.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job: &[],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job: &[],
    },
    SRUN,
];

/// Where this process stands in its job.
#[derive(Clone, Debug)]
pub struct Place {
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Among the ranks of this host. It is 0 if the launcher does not say.
    pub local_rank: usize,
    /// The name by which the scheduler knows this host.
    pub host: String,
    /// Whether a launcher started this process. If none did, it is rank 0 of 1.
    pub is_launched: bool,
    pub(super) job: String,
    /// The hosts of an `srun`, in order.
    nodes: Vec<String>,
    leader: Option<String>,
    master_port: Option<String>,
    is_under_torchrun: bool,
}

impl Place {
    pub fn find(options: &Options) -> Result<Self> {
        Self::read(options, |name| env::var(name).ok())
    }

    pub(super) fn read(options: &Options, get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let get = |name: &str| Some(get(name)?.trim().to_owned()).filter(|text| !text.is_empty());
        let number = |name: &str| {
            let parse = |text: String| {
                text.parse::<usize>().with_context(|| format!("{name}={text:?} is not a number"))
            };
            get(name).map(parse).transpose()
        };
        let is_complete = |it: &&Launcher| get(it.rank).is_some() && get(it.size).is_some();
        let launcher = LAUNCHERS.iter().find(is_complete);
        ensure!(launcher.is_some() || get("RANK").is_none(), "RANK is set, but WORLD_SIZE is not");

        let host = options.host_name.clone().or_else(|| get("SLURMD_NODENAME"));
        let own_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut place = Self {
            rank: 0,
            size: 1,
            local_rank: 0,
            host: host.unwrap_or_else(own_name),
            is_launched: launcher.is_some(),
            job: String::new(),
            nodes: Vec::new(),
            leader: get("MASTER_ADDR").map(|host| host.trim_matches(['[', ']']).to_owned()),
            master_port: get("MASTER_PORT"),
            is_under_torchrun: get("TORCHELASTIC_RUN_ID").is_some(),
        };
        let fits = (1..=MAX_HOST_NAME_BYTES).contains(&place.host.len());
        ensure!(fits, "a host's name must have 1 to {MAX_HOST_NAME_BYTES} bytes");
        let Some(launcher) = launcher else {
            return Ok(place);
        };

        let (rank, size) =
            (number(launcher.rank)?.unwrap_or(0), number(launcher.size)?.unwrap_or(1));
        ensure!(size <= MAX_RANKS, "{}={size} is above {MAX_RANKS}", launcher.size);
        ensure!(rank < size, "{}={rank} is not below {}={size}", launcher.rank, launcher.size);
        (place.rank, place.size) = (rank, size);
        place.job = launcher.job.iter().filter_map(|name| get(name)).collect::<Vec<_>>().join(".");

        // A wrapper may have copied an outer launcher's rank into RANK, and nothing else.
        let agrees = |it: &&Launcher| {
            get(it.rank) == get(launcher.rank) && get(it.size) == get(launcher.size)
        };
        let agreeing = || LAUNCHERS.iter().filter(agrees);
        let local_rank = agreeing().find_map(|it| number(it.local_rank).transpose());
        place.local_rank = local_rank.transpose()?.unwrap_or(0);
        // torchrun numbers the hosts in an order of its own.
        if agrees(&&SRUN)
            && !place.is_under_torchrun
            && let Some(list) = get("SLURM_STEP_NODELIST")
        {
            place.nodes = nodelist::expand(&list).context("cannot read SLURM_STEP_NODELIST")?;
        }
        if agreeing().any(|it| get(it.local_size) == get(it.size)) {
            place.leader = Some("127.0.0.1".into());
        }
        Ok(place)
    }

    /// The host of `rank`, if the launcher tells.
    pub(super) fn host_of(&self, rank: usize) -> Option<String> {
        self.nodes.get(rank).filter(|_| rank == 0 || self.nodes.len() == self.size).cloned()
    }

    /// Where rank 0 listens.
    pub(super) fn leader_address(&self, port: Option<u16>) -> Result<(&str, u16)> {
        let host = self.leader.as_ref().or(self.nodes.first()).context(
            "the ranks have nowhere to meet: give each MASTER_ADDR, which names the host of rank 0 \
             (mpirun -x MASTER_ADDR=...), or a shared folder in --rendezvous",
        )?;
        if let Some(port) = port {
            return Ok((host, port));
        }
        let port = self.master_port.as_ref().map_or(Ok(DEFAULT_PORT), |text| {
            let port = text.parse().ok().filter(|&port| port != 0);
            port.with_context(|| format!("MASTER_PORT={text:?} is not a port"))
        })?;
        // torchrun's own store listens on MASTER_PORT.
        let beside = port.checked_add(1).unwrap_or(port - 1);
        Ok((host, if self.is_under_torchrun { beside } else { port }))
    }
}
