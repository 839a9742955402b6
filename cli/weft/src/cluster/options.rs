//! The options of every command that runs under a launcher.

use std::path::PathBuf;

/// How the ranks find each other.
#[derive(Clone, Default, clap::Args)]
#[group(id = "cluster")]
pub struct Options {
    /// Meet the other ranks in this shared folder, and not at MASTER_ADDR
    #[arg(long, value_name = "DIR")]
    pub rendezvous: Option<PathBuf>,
    /// Meet at this port [default: MASTER_PORT or 29500, or under torchrun the port above that]
    #[arg(long, value_name = "PORT", conflicts_with = "rendezvous")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub rendezvous_port: Option<u16>,
    /// The name of this host in reports [default: Slurm's name for it, or else its host name]
    #[arg(long, value_name = "NAME")]
    pub host_name: Option<String>,
}
