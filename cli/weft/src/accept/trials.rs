//! What a training job does and nccl-tests cannot: many communicators, an abort, and a soak.
//!
//! This is the program of one rank. Each all-reduce has new values, and every element is checked.
//! Rank 0 prints the same last line as nccl-tests, so that one reader can judge both.

use std::ffi::c_int;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::cluster::{self, Cluster, Place};
use crate::cuda::{self, DeviceArray, Gpu};
use crate::nccl_check::nccl::{self, Communicator, Nccl, UniqueId};
use crate::size::Size;
use crate::text::printable;

/// The hidden command that runs a rank.
pub const COMMAND: &str = "accept-rank";
/// The last words of the error of a rank whose sum is wrong.
pub const WRONG_VALUES: &str = "wrong values";

/// Sizes that exercise each of NCCL's protocols, and one size that does not divide evenly.
/// `--max-bytes` caps them.
const SIZES: [usize; 5] = [8, 16 << 10, 400_004, 4 << 20, 64 << 20];
const SOAK_COMMUNICATORS: u32 = 4;
/// How long the all-reduce that cannot finish is left to run before it is aborted.
const TIME_TO_STALL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long)]
    max_bytes: usize,
    #[arg(long)]
    libnccl: Option<PathBuf>,
    #[command(subcommand)]
    trial: Trial,
}

#[derive(Clone, Copy, clap::Subcommand)]
pub enum Trial {
    Communicators { count: u32 },
    Abort,
    Soak { seconds: u32 },
}

impl Trial {
    pub fn name(self) -> &'static str {
        match self {
            Self::Communicators { .. } => "communicators",
            Self::Abort => "abort",
            Self::Soak { .. } => "soak",
        }
    }

    pub fn arguments(self) -> String {
        match self {
            Self::Communicators { count: number } | Self::Soak { seconds: number } => {
                format!("{} {number}", self.name())
            }
            Self::Abort => self.name().into(),
        }
    }

    /// Says what the trial has shown, once it has passed.
    pub fn achievement(self) -> String {
        match self {
            Self::Communicators { count } => format!("right values on {count} at once"),
            Self::Abort => "right values beside the aborted communicator, and on a new one".into(),
            Self::Soak { seconds } => format!("right values for {seconds} s"),
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let meeting = cluster::Options::default();
    let place = Place::find(&meeting)?;
    let name = format!("rank {} on {}", place.rank, printable(&place.host));
    let (path, _) = match &arguments.libnccl {
        Some(path) => nccl::named(path)?,
        None => nccl::find().map_err(|_| anyhow!("{name} finds no NCCL; give --libnccl"))?,
    };
    let run = || {
        let is_rehearsal = std::env::var_os("NCCL_TESTS_DEVICE").is_some();
        let gpu = if is_rehearsal { 0 } else { place.local_rank % cuda::count_gpus()? };
        let (gpu, nccl) = (Gpu::open(gpu)?, Nccl::load(&path)?);
        let sizes = SIZES.map(|size| size.min(arguments.max_bytes).div_ceil(size_of::<u32>()));
        let array = gpu.allocate(sizes[SIZES.len() - 1])?;
        let cluster = Cluster::meet(place, &meeting, "accept", PATIENCE)?;
        let mut rank = Rank { cluster, gpu: &gpu, nccl: &nccl, array, counts: sizes, sums: 0 };
        match arguments.trial {
            Trial::Communicators { count } => rank.exercise(count, Duration::ZERO)?,
            Trial::Abort => rank.survive_abort()?,
            Trial::Soak { seconds } => {
                rank.exercise(SOAK_COMMUNICATORS, Duration::from_secs(seconds.into()))?;
            }
        }
        rank.agree(())?;
        if rank.cluster.is_leader() {
            println!("# {} all-reduces were checked\n# Out of bounds values : 0 OK", rank.sums);
        }
        anyhow::Ok(())
    };
    run().context(name)
}

struct Rank<'a> {
    cluster: Cluster,
    gpu: &'a Gpu,
    nccl: &'a Nccl,
    array: DeviceArray,
    /// The number of elements for each of `SIZES`.
    counts: [usize; SIZES.len()],
    /// How many all-reduces there have been.
    sums: u32,
}

impl<'a> Rank<'a> {
    /// Waits until all ranks have come this far, and then gives each the `value` of rank 0.
    fn agree<T: serde::Serialize + serde::de::DeserializeOwned>(&mut self, value: T) -> Result<T> {
        for (rank, arrival) in self.cluster.gather(())?.into_iter().flatten().enumerate() {
            let host = printable(self.cluster.host(rank).unwrap_or("an unknown host"));
            arrival.map_err(|loss| anyhow!("rank {rank} on {host} {loss}"))?;
        }
        self.cluster.broadcast(Some(value))
    }

    fn unique_id(&mut self) -> Result<UniqueId> {
        let ours = self.cluster.is_leader().then(|| self.nccl.unique_id()).transpose()?;
        let id = self.agree(ours.map_or(Vec::new(), |id| id.0.into()))?;
        Ok(UniqueId(id.try_into().ok().context("rank 0 sent no unique id")?))
    }

    fn join(&mut self) -> Result<Communicator<'a>> {
        let (id, Place { rank, size, .. }) = (self.unique_id()?, &self.cluster.place);
        self.nccl.join(self.gpu, id, *rank, *size as c_int)
    }

    /// Runs one checked all-reduce of each size.
    fn sweep(&mut self, communicator: &Communicator<'_>) -> Result<()> {
        let Place { rank, size, .. } = self.cluster.place;
        // The factors are odd, so that a sum is wrong if it leaves out any rank's share.
        let factor = |rank: usize| (rank as u32).wrapping_mul(0x85EB_CA6C) | 1;
        let all_factors = (0..size).map(factor).fold(0, u32::wrapping_add);
        for count in self.counts {
            self.sums += 1;
            let salt = self.sums.wrapping_mul(0x9E37_79B1);
            let bases = (0..count as u32).map(|index| salt.wrapping_add(index << 1) | 1);
            let mut values: Vec<_> =
                bases.clone().map(|it| it.wrapping_mul(factor(rank))).collect();
            self.gpu.upload(&self.array, &values)?;
            communicator.all_reduce(&self.array, count)?;
            self.gpu.download(&self.array, &mut values)?;
            let wrong =
                bases.zip(values).filter(|(base, sum)| base.wrapping_mul(all_factors) != *sum);
            let (wrong, size) = (wrong.count(), Size(count * size_of::<u32>()));
            ensure!(wrong == 0, "all-reduce {} of {size} gave {wrong} {WRONG_VALUES}", self.sums);
        }
        Ok(())
    }

    /// Uses `count` communicators in turn for `time`. It makes at least two passes, so that each is
    /// used again after all have connected.
    fn exercise(&mut self, count: u32, time: Duration) -> Result<()> {
        let communicators = (0..count).map(|_| self.join()).collect::<Result<Vec<_>>>()?;
        let (start, mut passes) = (Instant::now(), 0);
        while self.agree(passes < 2 || start.elapsed() < time)? {
            communicators.iter().try_for_each(|communicator| self.sweep(communicator))?;
            passes += 1;
        }
        communicators.into_iter().try_for_each(Communicator::destroy)
    }

    fn survive_abort(&mut self) -> Result<()> {
        let bystander = self.join()?;
        self.sweep(&bystander)?;
        self.abort_in_mid_transfer()?;
        self.sweep(&bystander).context("beside the aborted communicator")?;
        let successor = self.join().context("after the abort")?;
        self.sweep(&successor).context("after the abort")?;
        self.agree(())?;
        [bystander, successor].into_iter().try_for_each(Communicator::destroy)
    }

    /// The last rank stays out of an all-reduce, as a dead one would, and then all abort it.
    fn abort_in_mid_transfer(&mut self) -> Result<()> {
        let (doomed, count) = (self.join()?, self.counts[SIZES.len() - 1]);
        // This first all-reduce makes the connections.
        doomed.all_reduce(&self.array, count)?;
        self.agree(())?;
        if self.cluster.place.rank + 1 < self.cluster.place.size {
            let data = self.array.first(count);
            // The call may fail because the last rank has aborted already, which is not a fault.
            // SAFETY: the array holds `count` elements, and is never freed.
            let _ = unsafe { doomed.start_all_reduce(data, data, count) };
        }
        thread::sleep(TIME_TO_STALL);
        doomed.abort()?;
        self.agree(())
    }
}
