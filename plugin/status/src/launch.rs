//! Which rank of which job a process is, according to the variables that its launcher has set.
//!
//! The plugin and the `weft` command both read those variables here.

use serde::{Deserialize, Serialize};

/// The variables on which all ranks of a job agree, however it was started. The first that is set
/// names the job.
const JOBS: [&str; 3] = ["SLURM_JOB_ID", "PMIX_NAMESPACE", "MASTER_PORT"];

/// The names of the variables that one launcher sets.
#[derive(Clone, Copy, Debug)]
pub struct Launcher {
    /// The rank of the process.
    pub rank: &'static str,
    /// The number of ranks.
    pub size: &'static str,
    /// The rank of the process among those of its host.
    pub local_rank: &'static str,
    /// The number of ranks on that host.
    pub local_size: &'static str,
    /// The variables that together tell this launch from the others of one job.
    pub launch: &'static [&'static str],
}

impl Launcher {
    /// Slurm's `srun`.
    pub const SRUN: Self = Self {
        rank: "SLURM_PROCID",
        // SLURM_NTASKS would not do, since a batch script has that and a rank, though it runs alone.
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        launch: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    };

    /// torchrun, Open MPI, MPICH and Slurm. The innermost launcher comes first, since `srun` may start
    /// `torchrun` or the daemons of `mpirun`.
    pub const ALL: [Self; 4] = [
        Self {
            rank: "RANK",
            size: "WORLD_SIZE",
            local_rank: "LOCAL_RANK",
            local_size: "LOCAL_WORLD_SIZE",
            launch: &[],
        },
        Self {
            rank: "OMPI_COMM_WORLD_RANK",
            size: "OMPI_COMM_WORLD_SIZE",
            local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
            local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
            launch: &["PMIX_NAMESPACE"],
        },
        Self {
            rank: "PMI_RANK",
            size: "PMI_SIZE",
            local_rank: "MPI_LOCALRANKID",
            local_size: "MPI_LOCALNRANKS",
            launch: &[],
        },
        Self::SRUN,
    ];
}

/// The variables of a process, as a function that looks one up by its name.
pub struct Variables<F>(pub F);

/// A variable that should hold a number, and holds something else.
#[derive(Debug, thiserror::Error)]
#[error("{name}={value:?} is not a number")]
pub struct NotANumber {
    name: &'static str,
    value: String,
}

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    /// The value of a variable, without the spaces around it. An empty variable counts as unset.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.0(name)?.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// The number in a variable, if that is set.
    pub fn number(&self, name: &'static str) -> Result<Option<u32>, NotANumber> {
        let parse = |value: String| value.parse().map_err(|_| NotANumber { name, value });
        self.text(name).map(parse).transpose()
    }

    /// The launchers that have given the process a rank, with the innermost first.
    pub fn launchers(&self) -> impl Iterator<Item = Launcher> {
        Launcher::ALL.into_iter().filter(|launcher| self.text(launcher.rank).is_some())
    }
}

/// The place of a process in its job, as far as its launcher tells.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Launch {
    pub job: Option<String>,
    pub rank: Option<u32>,
    pub ranks: Option<u32>,
}

impl Launch {
    /// Reads the place of this process. Its program may have set the variables itself.
    pub fn own() -> Self {
        Self::read(|name| std::env::var(name).ok())
    }

    /// Reads the place of the process whose variables `get` looks up. A bad value counts as unset,
    /// since a job must not fail over something that only labels its status.
    pub fn read(get: impl Fn(&str) -> Option<String>) -> Self {
        let variables = Variables(get);
        let number = |name| variables.number(name).ok().flatten();
        let found = variables.launchers().find_map(|it| Some((number(it.rank)?, number(it.size))));
        let Some((rank, ranks)) = found else { return Self::default() };
        Self {
            job: JOBS.iter().find_map(|name| variables.text(name)),
            rank: Some(rank),
            ranks: ranks.filter(|&ranks| rank < ranks),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> (Option<u32>, Option<u32>, Option<String>) {
        let Launch { job, rank, ranks } = Launch::read(|name| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        });
        (rank, ranks, job)
    }

    #[test]
    fn the_innermost_launcher_counts_and_what_is_no_number_does_not() {
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=77";
        let job = || Some("77".to_owned());
        assert_eq!(read(slurm), (Some(1), Some(2), job()));
        assert_eq!(read(&format!("{slurm} RANK=9 WORLD_SIZE=16")), (Some(9), Some(16), job()));
        assert_eq!(read(&format!("{slurm} RANK= WORLD_SIZE=16")), (Some(1), Some(2), job()));
        assert_eq!(read("RANK=9 WORLD_SIZE=2"), (Some(9), None, None));
        assert_eq!(read("MASTER_PORT=29500"), (None, None, None));
    }
}
