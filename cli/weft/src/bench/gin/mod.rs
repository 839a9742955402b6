//! `weft bench gin`: put-with-signal beside send and receive, and the rate of signals.
//!
//! One pair of processes measures all that uses host windows. The plugin reads its settings once in
//! a process, so signals into a GPU window take two more pairs, one with batching and one without.

mod job;
mod link;
mod rank;
pub(super) mod report;

use anyhow::Result;
use clap::value_parser;
use weft_host::gin::Version;

use super::common::{Common, print};
use super::plan::{Measure, Test};
use crate::size::Size;
use crate::{cuda, locate, ranks};
use job::{Job, UNBATCHED};
use rank::Outcome;
pub use rank::run as run_rank;
use report::{GpuSignals, Report};

pub const RANK_COMMAND: &str = "bench-gin-rank";

const STREAM: Test =
    Test { measure: Measure::Stream, size: Size(1 << 20), messages: 16, window: 8, connections: 1 };

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The table to drive: 11 or 13 (Gin), 14 or 15 (Rma)
    #[arg(long, value_name = "N", default_value = "15")]
    table: Version,
    /// Sizes of put for the round trip
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "8,8K")]
    sizes: Vec<Size>,
    /// Signals in each round
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    signals: u32,
    /// The number of NCCL's GIN contexts. In each turn its proxy posts one operation for each
    /// context
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u8).range(1..))]
    contexts: u8,
    /// Leave out GPU windows
    #[arg(long)]
    no_gpu: bool,
    #[command(flatten)]
    common: Common,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let common = &options.common;
    let round_trips = options.sizes.iter().map(|&size| Test::new(Measure::Latency, size, 1));
    let job = Job {
        plugin: locate::plugin(common.plugin.as_deref())?,
        table: options.table as u8,
        device: common.device,
        rounds: common.rounds,
        tests: round_trips.chain([STREAM]).collect(),
        signals: options.signals as usize,
        contexts: options.contexts,
        gpus: None,
    };
    let host = launch(common, &job, &[])?;
    let gpu = match (!options.no_gpu).then(cuda::count_gpus) {
        None => GpuSignals::Skipped("--no-gpu".into()),
        Some(Err(reason)) => GpuSignals::Skipped(format!("{reason:#}")),
        Some(Ok(gpus)) => {
            let job = Job { tests: Vec::new(), gpus: Some(gpus), ..job.clone() };
            let batched = launch(common, &job, &[])?;
            let unbatched = launch(common, &job, &[UNBATCHED])?;
            GpuSignals::new(batched, &unbatched, cuda::is_stand_in())
        }
    };
    print(&Report::new(options.table, job, host, gpu), common.json)
}

/// Runs `job` in two ranks with these `settings`, shows their log, and returns rank 0's outcome.
fn launch(common: &Common, job: &Job, settings: &[(&str, &str)]) -> Result<Outcome> {
    let [timer, other] = ranks::launch(RANK_COMMAND, job, common.patience(), |_, command| {
        command.envs(common.rails.map(|rails| ("WEFT_RAILS", rails.to_string())));
        command.envs(settings.iter().copied());
    })?;
    common.log_of(&timer).chain(common.log_of(&other)).for_each(|line| eprintln!("{line}"));
    Ok(timer.value)
}
