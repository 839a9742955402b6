//! `weft nccl-check`: a real all-reduce, and the proof that Weft carried it.

pub mod nccl;
mod rank;

use std::env;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use self::rank::{Job, SIZES};
use crate::{cuda, locate, ranks};
pub use rank::{input, run as run_rank};

pub const RANK_COMMAND: &str = "nccl-check-rank";

/// The variables that keep NCCL to this host, and make it log its connections.
pub const ENVIRONMENT: [(&str, &str); 5] = [
    ("NCCL_MNNVL_ENABLE", "0"),
    // The RAS service would take a fixed port, which a job on this host may be using.
    ("NCCL_RAS_ENABLE", "0"),
    ("NCCL_DEBUG", "INFO"),
    ("NCCL_DEBUG_SUBSYS", "INIT,NET"),
    // This overrides any nccl.conf, and makes the log unbuffered.
    ("NCCL_DEBUG_FILE", "/dev/stderr"),
];

#[derive(clap::Args)]
pub struct Options {
    /// The NCCL library [default: a preloaded one, that of python3's PyTorch, or the one on the
    /// loader's path]
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// Weft's library [default: the one that came with this program]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,
    /// If there is no GPU or no NCCL, say so and exit with 0
    #[arg(long)]
    if_available: bool,
    /// Give up after this many seconds without progress
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Show NCCL's log
    #[arg(long, short)]
    verbose: bool,
}

pub fn run(options: &Options) -> Result<()> {
    // A library that the user has named must exist, even with --if-available.
    let given = options.nccl.as_deref().map(nccl::named).transpose()?;
    let found = cuda::count_gpus().and_then(|gpus| Ok((gpus, given.map_or_else(nccl::find, Ok)?)));
    let (gpus, (nccl, version)) = match found {
        Err(reason) if options.if_available => {
            println!("Skipped the NCCL all-reduce: {reason:#}");
            return Ok(());
        }
        found => found?,
    };
    let job = Job { nccl, gpus };
    let outputs = launch(options, &job)?;
    for (index, output) in outputs.iter().enumerate() {
        for line in output.iter().filter(|l| options.verbose || l.contains("NCCL WARN")) {
            eprintln!("[{index}] {line}");
        }
        check_log(output).with_context(|| format!("rank {index}"))?;
    }

    let place = if gpus > 1 { "two GPUs" } else { "one GPU" };
    println!("NCCL {version} ({}), two ranks on {place}", job.nccl.display());
    let lines = outputs[0].iter().filter(|line| line.contains(": provider "));
    for line in lines.filter_map(|line| line.find("NET/Weft ").map(|start| &line[start..])) {
        println!("{line}");
    }
    let (first, last) = (SIZES[0], SIZES[SIZES.len() - 1]);
    println!("All-reduce from {first} to {last}: 0 wrong values, every channel via NET/Weft");
    Ok(())
}

/// Runs the ranks and returns their logs.
fn launch(options: &Options, job: &Job) -> Result<[Vec<String>; 2]> {
    // NCCL before 2.21 takes no path, only a suffix for the loader to find.
    let folder = tempfile::tempdir()?;
    let plugin = locate::plugin(options.plugin.as_deref())?;
    symlink(plugin, folder.path().join(locate::INSTALLED_NAME))?;
    let mut search_path = folder.path().as_os_str().to_owned();
    if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
        search_path.push(":");
        search_path.push(inherited);
    }
    let patience = Duration::from_secs(options.timeout.into());
    let ranks = ranks::launch::<()>(RANK_COMMAND, job, patience, |index, command| {
        // Each rank claims to be on its own host. NCCL then lets them share a GPU, and joins them
        // only by the network.
        command
            .env("NCCL_HOSTID", format!("weft-check-{index}"))
            .env("LD_LIBRARY_PATH", &search_path)
            .env("NCCL_NET_PLUGIN", "weft")
            // Without this, NCCL falls back to its own sockets in silence.
            .env("NCCL_NET", "Weft")
            .env_remove("NCCL_COMM_ID")
            .envs(ENVIRONMENT);
    })?;
    Ok(ranks.map(|rank| rank.output))
}

fn check_log(log: &[String]) -> Result<()> {
    let network = network_in(log)?;
    ensure!(network == "Weft", "the connections did not use Weft but NET/{network}");
    Ok(())
}

/// Gives the name of the network that carries every connection, or fails if there is no such
/// network. NCCL logs the transport of each connection of each channel.
pub fn network_in(log: &[String]) -> Result<&str> {
    let is_connection = |line: &&String| {
        line.contains(" Channel ") && line.contains(" -> ") && line.contains(" via ")
    };
    let connections: Vec<_> = log.iter().filter(is_connection).collect();
    for direction in ["[send]", "[receive]"] {
        let is_shown = connections.iter().any(|line| line.contains(direction));
        ensure!(is_shown, "NCCL's log shows no {direction} connection over a network");
    }
    let mut network = None;
    for line in connections {
        let name = line.split_once(" via NET/").and_then(|(_, rest)| rest.split('/').next());
        let name = name.with_context(|| format!("a connection used no network: {line}"))?;
        let first = *network.get_or_insert(name);
        ensure!(name == first, "a connection did not use NET/{first}: {line}");
    }
    network.context("NCCL's log shows no connection")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEND: &str = "Channel 00/0 : 0[0] -> 1[0] [send] via NET/Weft/0";
    const RECEIVE: &str = "Channel 00/0 : 1[0] -> 0[0] [receive] via NET/Weft/0/GDRDMA";

    fn check(lines: &[&str]) -> Result<()> {
        let lines = lines.iter().map(|l| format!("host:1:2 [0] NCCL INFO {l}"));
        check_log(&lines.collect::<Vec<_>>())
    }

    #[test]
    fn a_log_passes_when_both_directions_use_weft() {
        check(&["Channel 00/02 : 0 1", SEND, RECEIVE]).unwrap();
    }

    #[test]
    fn a_log_fails_when_weft_was_only_loaded_or_carried_only_a_part() {
        let socket = "Channel 01/0 : 0[0] -> 1[0] [send] via NET/Socket/0";
        let direct = "Channel 01/0 : 0[0] -> 1[1] via P2P/CUMEM";
        assert!(check(&["Using network Weft"]).is_err());
        assert!(check(&[SEND]).is_err());
        assert!(check(&[socket, &RECEIVE.replace("Weft", "Socket")]).is_err());
        assert!(check(&[SEND, RECEIVE, socket]).is_err());
        assert!(check(&[SEND, RECEIVE, direct]).is_err());
    }
}
