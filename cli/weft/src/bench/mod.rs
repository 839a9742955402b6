//! `weft bench`: plugins beside each other and a bare socket.
//!
//! Each contestant has a pair of processes of its own, since plugins load libfabric, set variables
//! and start threads. A run is a number of rounds. In each, every [`Test`] is one short burst per
//! contestant, while the others sleep. Ratios are taken within a round, so that the machine's drift
//! cancels.

mod burst;
mod child;
mod contestant;
mod crowd;
pub mod gin;
mod hosts;
mod instructions;
mod lineup;
mod link;
mod nccl;
mod pipes;
mod plan;
pub mod plot;
mod process;
mod race;
mod rank;
mod report;
mod simulator;
pub mod statistics;
pub mod table;
mod trips;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use weft_host::Version;

use crate::ranks::{self, Finished};
use hosts::{Hosts, Meeting};
use lineup::Lineup;
use plan::{Location, Measure, Plan, Test};
pub use rank::run as run_rank;

pub const RANK_COMMAND: &str = "bench-rank";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    other: Option<Other>,
    #[command(flatten)]
    common: Common,
    /// Also draw the figures in this file
    #[arg(long, value_name = "PATH")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    lineup: Lineup,
    /// The version of the plugins' table to drive, 6 to 12
    #[arg(long, value_name = "N", default_value = "11")]
    table: Version,
    #[command(flatten, next_help_heading = "What to measure")]
    plan: Plan,
    #[command(flatten, next_help_heading = "Between two hosts")]
    meeting: Meeting,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Time GIN's put-with-signal beside send and receive, and its rate of signals
    Gin(gin::Options),
    /// Count the instructions per message of each plugin and of libfabric beneath it
    Instructions(instructions::Options),
    /// Time real NCCL's all-reduce on a GPU, through each plugin and through NCCL's own sockets
    Nccl(nccl::Options),
    /// Count each plugin's doorbells and one-way trips per message, on the emulated device
    Trips(trips::Options),
}

/// The options of every benchmark.
#[derive(clap::Args)]
struct Common {
    /// Any NCCL net plugin [default: the Weft that came with this program]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,
    /// The plugin's device
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u16,
    /// Weft's rails per device; sets WEFT_RAILS
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=8))]
    rails: Option<u8>,
    /// Timed rounds; one more comes first, to warm up
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// Give up after this many seconds without progress
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Show the plugin's whole log, not only its warnings
    #[arg(long, short)]
    verbose: bool,
}

pub fn run(options: &Options) -> Result<()> {
    match &options.other {
        Some(Other::Gin(options)) => return gin::run(options),
        Some(Other::Instructions(options)) => return instructions::run(options),
        Some(Other::Nccl(options)) => return nccl::run(options),
        Some(Other::Trips(options)) => return trips::run(options),
        None => {}
    }
    let Options { common, plan, .. } = options;
    ensure!(!plan.flush || plan.buffers == Location::Gpu, "--flush needs --buffers gpu");
    let entrants = options.lineup.entrants(common)?;
    let mut terms = serde_json::to_value(plan)?;
    terms["table"] = json!(options.table as u8);
    terms["rounds"] = json!(common.rounds);
    terms["peer"] = entrants[1..].iter().map(|entrant| &*entrant.name).collect();
    let hosts = Hosts::meet(&options.meeting, terms, common.patience())?;
    let report = hosts.part(race::run(options, entrants, &hosts))?;
    if hosts.is_listening() {
        eprintln!("Every byte arrived intact. The connecting side has the figures.");
        return Ok(());
    }
    common.print(&report)?;
    options.svg.as_ref().map_or(Ok(()), |path| report.plot().save(path))
}

/// A bar of so many steps on stderr, which shows only on a terminal. It has no thread of its own.
fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {wide_msg}");
    let bar = ProgressBar::new(steps as u64).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.expect("the template is valid"))
}

impl Common {
    /// Runs `job` in two ranks with these `settings`, shows their log, and gives rank 0's result.
    fn launch<T: DeserializeOwned>(
        &self,
        subcommand: &str,
        job: &impl Serialize,
        settings: &[(&str, &str)],
    ) -> Result<T> {
        let [timer, other] = ranks::launch(subcommand, job, self.patience(), |_, command| {
            command.envs(self.rails.map(|rails| ("WEFT_RAILS", rails.to_string())));
            command.envs(settings.iter().copied());
        })?;
        self.log_of(&timer).chain(self.log_of(&other)).for_each(|line| eprintln!("{line}"));
        Ok(timer.value)
    }

    /// What the user is to see of a rank's output.
    fn log_of<T>(&self, rank: &Finished<T>) -> impl Iterator<Item = String> {
        let shown = rank.output.iter().filter(|line| self.verbose || !line.starts_with("INFO "));
        shown.map(|line| format!("[{}] {line}", rank.index))
    }

    /// Shows the same of a child's output.
    fn show_log(&self, name: &str, child: &child::Child) {
        for line in child.log.iter().filter(|line| self.verbose || !line.starts_with("INFO ")) {
            eprintln!("[{name}] {line}");
        }
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    fn print(&self, report: &(impl Serialize + Display)) -> Result<()> {
        let text = if self.json {
            serde_json::to_string_pretty(report)? + "\n"
        } else {
            report.to_string()
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}
