//! Which rank this process is, by the variables of its launcher.

use std::env;

use anyhow::{Context, Result, ensure};
use weft_status::{Launcher, Variables};

use super::nodelist::{self, MAX_NAME_BYTES};
use super::options::Options;

const MAX_RANKS: usize = 1 << 20;
/// PyTorch's default, which a cluster that trains is likely to allow.
const DEFAULT_PORT: u16 = 29500;

/// Where this process stands in its job.
#[derive(Clone, Debug)]
pub struct Place {
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The rank's number among those of its host, or 0 if the launcher does not say.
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
        let variables = Variables(get);
        let get = |name: &str| variables.text(name);
        let number = |name| variables.number(name).map(|it| it.map(|number| number as usize));
        let launcher = variables.launchers().find(|launcher| get(launcher.size).is_some());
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
        let fits = (1..=MAX_NAME_BYTES).contains(&place.host.len());
        ensure!(fits, "a host's name must have 1 to {MAX_NAME_BYTES} bytes");
        let Some(launcher) = launcher else {
            return Ok(place);
        };

        let (rank, size) =
            (number(launcher.rank)?.unwrap_or(0), number(launcher.size)?.unwrap_or(1));
        ensure!(size <= MAX_RANKS, "{}={size} is above {MAX_RANKS}", launcher.size);
        ensure!(rank < size, "{}={rank} is not below {}={size}", launcher.rank, launcher.size);
        (place.rank, place.size) = (rank, size);
        place.job =
            launcher.launch.iter().filter_map(|name| get(name)).collect::<Vec<_>>().join(".");

        // A wrapper may have copied only an outer launcher's rank and size into RANK and
        // WORLD_SIZE. So every launcher that gives the same rank and size is asked for the rest.
        let agrees = |it: &Launcher| {
            get(it.rank) == get(launcher.rank) && get(it.size) == get(launcher.size)
        };
        let agreeing = || variables.launchers().filter(agrees);
        let local_rank = agreeing().find_map(|it| number(it.local_rank).transpose());
        place.local_rank = local_rank.transpose()?.unwrap_or(0);
        // torchrun numbers the hosts in its own order, so Slurm's list does not apply under it.
        if agrees(&Launcher::SRUN)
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
        // torchrun's own store listens on MASTER_PORT.
        Ok((host, self.port_beside_master(self.is_under_torchrun.into())?))
    }

    /// The port that lies `distance` above `MASTER_PORT`, or below it if there is no room above.
    pub fn port_beside_master(&self, distance: u16) -> Result<u16> {
        let port = self.master_port.as_ref().map_or(Ok(DEFAULT_PORT), |text| {
            let port = text.parse().ok().filter(|&port| port != 0);
            port.with_context(|| format!("MASTER_PORT={text:?} is not a port"))
        })?;
        Ok(port.checked_add(distance).unwrap_or_else(|| port - distance))
    }
}
