//! `weft`: measures and checks the plugin, which it loads through the same tables as NCCL.

mod accept;
mod bench;
mod check;
mod child;
mod cluster;
mod cuda;
mod doctor;
mod exporter;
mod launch;
mod library;
mod locate;
mod nccl_check;
mod output;
mod ranks;
mod selection;
mod severity;
mod share;
mod size;
mod status;
mod text;
mod tune;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::output::print;

/// Selects, checks and measures the Weft NCCL network plugin.
#[derive(Parser)]
#[command(name = "weft", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Find the plugin as NCCL would, and list every problem of this host with its fix
    Doctor(doctor::Options),
    /// Under srun, mpirun or torchrun: test every host and NIC of a cluster, and name the bad ones
    Check(check::Options),
    /// Test Weft on a cluster with EFA by running NCCL over all its hosts, and give a verdict
    Accept(Box<accept::Options>),
    /// Print the variables that make NCCL use Weft, for `eval "$(weft env)"`
    Env(launch::Options),
    /// Run a command with the variables that make NCCL use Weft
    Run(launch::RunOptions),
    /// Move checked data through the plugin, and time it beside other plugins and a bare socket
    Bench(Box<bench::Options>),
    /// Run a checked all-reduce with real NCCL on a GPU, over loopback through the plugin
    NcclCheck(nccl_check::Options),
    /// Show what a job moves and waits for, and why it is stuck, without stopping it
    Status(status::Options),
    /// Serve Prometheus metrics for every job and EFA NIC of this host
    Exporter(exporter::Options),
    /// Time NCCL's algorithms on every GPU of a job, and write the rules that beat its own choices
    Tune(Box<tune::Options>),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: Shell,
    },
    #[command(hide = true, name = doctor::PROBE_COMMAND)]
    DoctorProbe(doctor::ProbeArguments),
    #[command(hide = true, name = accept::RANK_COMMAND)]
    AcceptRank(accept::RankArguments),
    #[command(hide = true, name = check::WORKER_COMMAND)]
    CheckWorker(ranks::Arguments),
    #[command(hide = true, name = bench::RANK_COMMAND)]
    BenchRank(ranks::Arguments),
    #[command(hide = true, name = bench::gin::RANK_COMMAND)]
    BenchGinRank(ranks::Arguments),
    #[command(hide = true, name = nccl_check::RANK_COMMAND)]
    NcclCheckRank(ranks::Arguments),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Doctor(options) => return exit(doctor::run(&options)),
        Command::Check(options) => return exit(check::run(&options)),
        Command::Accept(options) => return accept::run(&options),
        Command::Env(options) => launch::print(&options),
        Command::Run(options) => return exit(launch::run(&options)),
        Command::Completions { shell } => print(&completions(shell)),
        Command::DoctorProbe(arguments) => doctor::serve(&arguments),
        Command::Bench(options) => bench::run(&options),
        Command::NcclCheck(options) => nccl_check::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Exporter(options) => exporter::run(&options),
        Command::AcceptRank(arguments) => accept::run_rank(&arguments),
        Command::CheckWorker(arguments) => ranks::serve_alone(&arguments, check::run_worker),
        Command::Tune(options) => tune::run(&options),
        Command::BenchRank(arguments) => ranks::serve(&arguments, bench::run_rank),
        Command::BenchGinRank(arguments) => ranks::serve(&arguments, bench::gin::run_rank),
        Command::NcclCheckRank(arguments) => ranks::serve(&arguments, nccl_check::run_rank),
    };
    exit(result.map(|()| ExitCode::SUCCESS))
}

fn exit(result: Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        eprintln!("weft: {error:#}");
        ExitCode::FAILURE
    })
}

fn completions(shell: Shell) -> Vec<u8> {
    // The generator would offer the hidden commands too.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut weft = clap::Command::new("weft").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut weft, "weft", &mut script);
    script
}
