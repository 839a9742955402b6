//! `weft bench nccl`: real NCCL's all-reduce on one GPU, through plugins and NCCL's own sockets.
//!
//! Each contestant has a process, which sleeps between its turns. In a round they take turns at
//! each size, so that the machine's drift cancels in a ratio.

mod contestant;
mod job;
mod ranks;
pub mod report;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::common::{Common, print, progress_bar};
use super::lineup::Lineup;
use crate::nccl_check::nccl;
use crate::size::Size;
use crate::{child, cuda};
pub use contestant::NOT_INHERITED;
use contestant::{Contestant, SocketThreads};
use job::{Burst, Job};
use report::Report;

/// NCCL takes seconds to load its kernels, so starting may take this many times the timeout.
const START_TIMEOUTS: u32 = 4;

#[derive(clap::Args)]
#[command(mut_arg("rounds", |arg| arg.default_value("7")), mut_arg("device", |arg| arg.hide(true)))]
pub struct Options {
    /// NCCL's library [default: a preloaded one, that of python3's PyTorch, or the loader's]
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// Sizes of all-reduce, each a multiple of 4 bytes
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "8,64,512,4K,32K,256K,2M,16M,128M")]
    sizes: Vec<Size>,
    /// Also run NCCL's Socket transport with this many threads, and this many sockets for each
    /// thread
    #[arg(long, value_name = "THREADS[xSOCKETS]", value_delimiter = ',', default_value = "4")]
    socket_threads: Vec<SocketThreads>,
    /// Also plot the times in this file
    #[arg(long, value_name = "PATH")]
    svg: Option<PathBuf>,
    /// Keep NCCL's log for each contestant in this folder
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    #[command(flatten)]
    lineup: Lineup,
    #[command(flatten)]
    common: Common,
    /// Be a contestant's process
    #[arg(long, hide = true)]
    child: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if options.child {
        return child::serve(ranks::run);
    }
    let Options { common, keep, .. } = options;
    ensure!(common.device == 0, "--device does not apply here: NCCL chooses the devices");
    let bursts = options.sizes.iter().map(|&size| Burst::new(size)).collect::<Result<_>>()?;
    let plugins = options.lineup.entrants(common)?.into_iter().map(Contestant::plugin);
    let spreads = [None].into_iter().chain(options.socket_threads.iter().copied().map(Some));
    let mut contestants: Vec<_> = plugins.chain(spreads.map(Contestant::socket)).collect();
    if let Some(folder) = keep {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    cuda::count_gpus()?;
    let (library, version) = options.nccl.as_deref().map_or_else(nccl::find, nccl::named)?;
    let folder = tempfile::tempdir()?;
    let job = Job { nccl: copy_for_each_rank(&library, folder.path())?, bursts };

    options.race(&job, &mut contestants)?;
    let report = Report::new(version, common.rounds, &job.bursts, contestants);
    print(&report, common.json)?;
    if let Some(path) = &options.svg {
        report.plot().save(path)?;
    }
    report.contestants.iter().try_for_each(|contestant| options.leave_log(contestant))?;
    let dropped: Vec<_> = report.dropped().map(|contestant| &*contestant.name).collect();
    ensure!(dropped.is_empty(), "these were dropped: {}", dropped.join(", "));
    Ok(())
}

/// Makes real copies, since the loader would treat a link to a library as that same library.
fn copy_for_each_rank(library: &Path, folder: &Path) -> Result<[PathBuf; 2]> {
    let copies = [0, 1].map(|rank| folder.join(format!("libnccl-{rank}.so")));
    for copy in &copies {
        let copied = fs::copy(library, copy);
        copied
            .with_context(|| format!("cannot copy {} to {}", library.display(), copy.display()))?;
    }
    Ok(copies)
}

impl Options {
    fn race(&self, job: &Job, contestants: &mut [Contestant]) -> Result<()> {
        let patience = self.common.patience();
        contestants.iter_mut().try_for_each(|contestant| contestant.start(job))?;
        contestants.iter_mut().for_each(|it| it.await_start(START_TIMEOUTS * patience));
        let rounds = usize::from(self.common.rounds);
        let progress = progress_bar((rounds + 1) * job.bursts.len());
        for round in 0..=rounds {
            for (index, burst) in job.bursts.iter().enumerate() {
                for turn in 0..contestants.len() {
                    let contestant = &mut contestants[(round + turn) % contestants.len()];
                    let times = contestant.run(burst, patience);
                    contestant.times[index].extend(times.filter(|_| round > 0));
                }
                progress.inc(1);
            }
            contestants.iter_mut().for_each(Contestant::check_network);
        }
        progress.finish_and_clear();
        contestants.iter_mut().for_each(Contestant::stop);
        Ok(())
    }

    fn leave_log(&self, Contestant { name, log, .. }: &Contestant) -> Result<()> {
        for line in log.iter().filter(|line| self.common.verbose || line.contains("NCCL WARN")) {
            eprintln!("[{name}] {line}");
        }
        let Some(folder) = &self.keep else { return Ok(()) };
        let path = folder.join(format!("{name}.log"));
        let written = fs::write(&path, log.join("\n") + "\n");
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}
