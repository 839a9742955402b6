//! `weft bench`: benchmarks that set plugins beside each other.
//!
//! With no subcommand it runs the [`race`], which times messages through the net table.

mod burst;
mod common;
mod contestant;
mod crowd;
mod footprint;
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
mod targets;
mod trips;

use anyhow::Result;

pub use rank::{COMMAND as RANK_COMMAND, run as run_rank};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    other: Option<Other>,
    #[command(flatten)]
    race: race::Options,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Measure the memory, descriptors and threads of a PyTorch rank with many process groups
    Footprint(footprint::Options),
    /// Time GIN's put-with-signal beside send and receive, and its rate of signals
    Gin(gin::Options),
    /// Count the instructions per message of each plugin and of libfabric beneath it
    Instructions(instructions::Options),
    /// Time real NCCL's all-reduce on a GPU, through each plugin and through NCCL's own sockets
    Nccl(nccl::Options),
    /// Run the benchmarks on each test rig of a checkout, and set each figure against its target
    Targets(targets::Options),
    /// Count each plugin's doorbells and one-way trips per message, on the emulated device
    Trips(trips::Options),
}

pub fn run(options: &Options) -> Result<()> {
    match &options.other {
        Some(Other::Footprint(options)) => footprint::run(options),
        Some(Other::Gin(options)) => gin::run(options),
        Some(Other::Instructions(options)) => instructions::run(options),
        Some(Other::Nccl(options)) => nccl::run(options),
        Some(Other::Targets(options)) => targets::run(options),
        Some(Other::Trips(options)) => trips::run(options),
        None => race::run(&options.race),
    }
}
