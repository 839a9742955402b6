//! The command line of `weft tune`.

use std::path::PathBuf;

use clap::value_parser;
use weft_tuner::{Collective, Named};

use crate::cluster;
use crate::size::Size;

#[derive(clap::Args)]
pub struct Options {
    /// The file to which rank 0 writes the rules
    #[arg(long, short, value_name = "FILE", default_value = "weft.tuner")]
    pub output: PathBuf,
    /// Replace the output file if it exists
    #[arg(long)]
    pub force: bool,
    /// Write nothing, but compare the rules in this file on rank 0's host with NCCL's own choices,
    /// and fail if they are slower at any size
    #[arg(long, value_name = "FILE", conflicts_with_all = ["output", "force"])]
    pub verify: Option<PathBuf>,
    /// Finish within about this many seconds. The largest sizes are left out if they do not fit
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub budget: u32,
    /// The smallest size to time. Each further size is twice the one before
    #[arg(long, value_name = "SIZE", default_value = "4K")]
    pub min_size: Size,
    /// The largest size to time. Each rank needs twice that much GPU memory
    #[arg(long, value_name = "SIZE", default_value = "1G")]
    pub max_size: Size,
    /// The collectives to tune
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = collective)]
    #[arg(default_value = "allreduce,allgather,reducescatter")]
    pub collectives: Vec<Collective>,
    /// Also draw the times in this SVG file
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// Show the times of every candidate, and not only of the rules
    #[arg(long, short)]
    pub verbose: bool,
    /// The job's NCCL library [default: a preloaded one, that of python3's PyTorch, or the one on
    /// the loader's path]
    #[arg(long, value_name = "LIB")]
    pub nccl: Option<PathBuf>,
    /// Weft's library [default: the one that came with this program]
    #[arg(long, value_name = "PATH")]
    pub plugin: Option<PathBuf>,
    /// Give up after this many seconds without progress
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,
    #[command(flatten)]
    pub cluster: cluster::Options,
}

fn collective(text: &str) -> Result<Collective, String> {
    match Collective::from_name(text.trim())? {
        Collective::Broadcast | Collective::Reduce => Err("NCCL has only rings for it".into()),
        collective => Ok(collective),
    }
}
