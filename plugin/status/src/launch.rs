//! Which rank of which job a process is, by the variables of its launcher.

use serde::{Deserialize, Serialize};

/// Where torchrun, Open MPI, MPICH and Slurm put a rank and the number of ranks. The innermost comes
/// first, since `srun` may start `torchrun`.
const RANKS: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];
/// What all ranks of a job agree on, however it was started.
const JOBS: [&str; 3] = ["SLURM_JOB_ID", "PMIX_NAMESPACE", "MASTER_PORT"];

/// A process's place in its job.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Launch {
    pub job: Option<String>,
    pub rank: Option<u32>,
    pub ranks: Option<u32>,
}

impl Launch {
    /// That of this process. Its program may have set the variables itself.
    pub fn own() -> Self {
        Self::read(|name| std::env::var(name).ok())
    }

    /// That of the process whose variables `get` gives.
    pub fn read(get: impl Fn(&str) -> Option<String>) -> Self {
        let number = |name| get(name)?.trim().parse().ok();
        let found = RANKS.iter().find_map(|(rank, ranks)| Some((number(rank)?, number(ranks))));
        let Some((rank, ranks)) = found else { return Self::default() };
        Self {
            job: JOBS.iter().find_map(|name| get(name).filter(|job| !job.is_empty())),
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
