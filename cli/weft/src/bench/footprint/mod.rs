//! `weft bench footprint`: what one PyTorch rank with many process groups holds, on Weft and on
//! NCCL's own sockets. Two ranks share the first GPU, and pose as separate hosts on loopback.

pub mod report;

use std::fs;
use std::path::{self, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::common::print;
use super::lineup::{Entrant, Lineup, SOCKET, Setting};
use super::nccl::NOT_INHERITED;
use crate::ranks::Crew;
use crate::{child, nccl_check};
use report::{Report, Usage};

const RANK_PROGRAM: &str = include_str!("footprint_rank.py");
const ENVIRONMENT: [(&str, &str); 4] = [
    ("WORLD_SIZE", "2"),
    ("GLOO_SOCKET_IFNAME", "lo"),
    ("FI_PROVIDER", "tcp"),
    ("NCCL_IB_DISABLE", "1"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Weft's library [default: the one that came with this program]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,
    /// NCCL's library [default: PyTorch's own]
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// The number of process groups, the default group included
    #[arg(long, value_name = "N", default_value_t = 37, value_parser = value_parser!(u16).range(2..))]
    groups: u16,
    /// Set a variable for the ranks that use Weft. It may be given many times
    #[arg(long, value_name = "VARIABLE=VALUE")]
    env: Vec<Setting>,
    /// Give up on a network after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 240, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let lineup = Lineup::without_peers(options.env.clone());
    let Entrant { name, path, env } =
        lineup.entrants_with(options.plugin.as_deref(), None)?.remove(0);
    let weft = options.measure("Weft", |rank| _ = rank.env("NCCL_NET_PLUGIN", &path).envs(&env));
    let weft = weft.context("PyTorch on Weft")?;
    let socket = options.measure("Socket", |rank| _ = rank.env("NCCL_NET_PLUGIN", "none"));
    let socket = socket.context("PyTorch on NCCL's sockets")?;
    print(&Report::new(options.groups, [(&name, weft), (SOCKET, socket)])?, options.json)
}

impl Options {
    /// Runs both ranks on the `network` of that name, and returns what rank 0 held at each stage.
    fn measure(&self, network: &str, configure: impl Fn(&mut Command)) -> Result<[Usage; 2]> {
        let folder = tempfile::tempdir()?;
        let [program, store] = ["footprint_rank.py", "store"].map(|name| folder.path().join(name));
        fs::write(&program, RANK_PROGRAM)?;
        // PyTorch finds its own NCCL by an RPATH, which only a preloaded library overrides.
        let preload = self.nccl.as_deref().map(path::absolute).transpose()?;
        let commands = (0..2).map(|index: usize| {
            let mut rank = Command::new("python3");
            rank.arg(&program).arg(self.groups.to_string()).arg(&store).stdin(Stdio::null());
            for name in NOT_INHERITED {
                rank.env_remove(name);
            }
            rank.envs(nccl_check::ENVIRONMENT).envs(child::LOOPBACK).envs(ENVIRONMENT);
            rank.envs(preload.iter().map(|nccl| ("LD_PRELOAD", nccl))).env("NCCL_NET", network);
            rank.env("RANK", index.to_string()).env("NCCL_HOSTID", format!("weft-host-{index}"));
            configure(&mut rank);
            (index, rank)
        });
        let crew = Crew::spawn(commands, Duration::from_secs(self.timeout.into()));
        let first = crew.context("cannot run python3")?.finish()?.remove(0);
        let carrier = nccl_check::network_in(&first.output)?;
        ensure!(carrier == network, "NCCL's log says that NET/{carrier} carried the channels");
        Ok(first.value)
    }
}
