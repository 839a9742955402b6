//! The command line of `weft accept`.

use std::ffi::OsString;
use std::path::{self, PathBuf};
use std::{env, io};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::value_parser;

use crate::share::Share;
use crate::size;

// A repeated option overrides the earlier one, so that a wrapper can give defaults.
#[derive(clap::Args)]
#[command(args_override_self = true, infer_long_args = true)]
pub struct Options {
    /// A host file, or a list such as a,b or gpu-[1-4] [default: the nodes of this Slurm job]
    #[arg(long)]
    pub hosts: Option<String>,
    /// The folder of nccl-tests, built with MPI=1
    #[arg(long, value_name = "DIR", value_parser = absolute())]
    pub nccl_tests: Option<PathBuf>,
    /// The Weft library to test [default: the one installed with this program]
    #[arg(long, value_name = "PATH", value_parser = absolute())]
    pub plugin: Option<PathBuf>,
    /// Another plugin to compare with
    #[arg(long, value_name = "PATH", value_parser = absolute())]
    pub baseline: Option<PathBuf>,
    /// Run only these parts
    #[arg(long, value_name = "PARTS", value_delimiter = ',', action = clap::ArgAction::Set)]
    #[arg(default_value = "collectives,communicators,abort,soak")]
    pub only: Vec<Part>,
    /// Fail below this share of line rate, at the largest size
    #[arg(long, value_name = "SHARE", default_value = "0.75")]
    pub min_line_share: Share,
    /// Fail below this share of the baseline's speed, at any size
    #[arg(long, value_name = "SHARE", default_value = "0.95")]
    pub min_baseline_share: Share,
    /// The line rate of one host, in Gb/s [default: the rate that Weft logs]
    #[arg(long, value_name = "GBPS", value_parser = positive())]
    pub line_rate: Option<u32>,
    /// How many ranks run on each host, one for each GPU [default: the host list's slots, or else
    /// 8]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub ranks_per_host: Option<u32>,
    /// Open MPI's or Slurm's launcher [default: srun in a Slurm job, else mpirun]
    #[arg(long, value_name = "PATH")]
    pub launcher: Option<PathBuf>,
    /// Pass this argument to the launcher, as in --launcher-arg=-v. It can be repeated
    #[arg(long, value_name = "ARG")]
    pub launcher_arg: Vec<OsString>,
    /// Set this variable for the ranks, overriding any other value. It can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub env: Vec<(String, String)>,
    /// The smallest size to run. Each further size is twice the one before
    #[arg(long, value_name = "SIZE", default_value = "8", value_parser = bytes)]
    pub min_bytes: usize,
    /// The largest size to run
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = bytes)]
    pub max_bytes: usize,
    /// How many times each size is timed
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = positive())]
    pub iters: u32,
    /// How many times each size is run before it is timed
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = positive())]
    pub warmup_iters: u32,
    /// How many communicators each rank holds at once in the part `communicators`
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = positive())]
    pub communicators: u32,
    /// How long the soak lasts
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = positive())]
    pub soak: u32,
    /// The NCCL library for the parts that do not use nccl-tests [default: the one that a job would
    /// load]
    #[arg(long, value_name = "LIB", value_parser = absolute())]
    pub libnccl: Option<PathBuf>,
    /// Fail a run that takes longer than this. The soak gets this on top of --soak
    #[arg(long, value_name = "SECONDS", default_value_t = 900, value_parser = positive())]
    pub timeout: u32,
    /// Keep each run's command and output in this folder [default: a new temporary folder]
    #[arg(long, value_name = "DIR", value_parser = absolute())]
    pub logs: Option<PathBuf>,
    /// Rehearse on this machine: each localhost in --hosts becomes one rank on GPU 0
    #[arg(long)]
    pub one_gpu: bool,
    /// Print the commands, and run nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    /// Four collectives of nccl-tests, whole and split
    Collectives,
    /// Many communicators at once
    Communicators,
    /// An abort in mid-transfer, beside a communicator that has to go on
    Abort,
    /// Checked all-reduces of mixed sizes, for some time
    Soak,
}

fn positive() -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..)
}

/// Makes a path absolute, since other hosts have another current folder. It also expands `~`, which
/// a shell leaves alone in `--option=~/path`.
fn absolute() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|given| -> io::Result<_> {
        match (given.strip_prefix("~"), env::home_dir()) {
            (Ok(rest), Some(home)) => Ok(home.join(rest)),
            _ => path::absolute(given),
        }
    })
}

fn bytes(text: &str) -> Result<usize, &'static str> {
    size::bytes(text).ok_or("that is not a size such as 8, 64K or 1G")
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let pair = text.split_once('=').filter(|(name, _)| is_name(name));
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("that is not NAME=VALUE")
}
