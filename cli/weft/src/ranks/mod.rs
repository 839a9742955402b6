//! Runs a job in a pair of [child processes](crate::child) that talk to each other.
//!
//! A rank's stdin is a socket to the other rank, which may be on another host.

mod crew;
mod socket;

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::child::{self, Parent};
pub use crew::{Crew, Finished, Seat};
pub use socket::{Socket, spin};

/// The command line of a rank.
#[derive(clap::Args)]
pub struct Arguments {
    index: usize,
    /// The job, in JSON.
    job: String,
}

/// Runs `job` in two copies of this program, under their hidden `subcommand`. It fails when
/// either rank fails, or when neither reports progress for `patience`.
pub fn launch<T: DeserializeOwned>(
    subcommand: &str,
    job: &impl Serialize,
    patience: Duration,
    configure: impl Fn(usize, &mut Command),
) -> Result<[Finished<T>; 2]> {
    let crew = Crew::start(subcommand, job, Seat::pair()?, patience, configure)?;
    let mut ranks = crew.finish()?;
    Ok([ranks.remove(0), ranks.remove(0)])
}

/// A rank, seen from inside its process.
pub struct Rank {
    /// 0 or 1.
    pub index: usize,
    /// The connection to the other rank.
    pub peer: Socket,
    pub parent: Parent,
}

/// The `main` of a rank.
pub fn serve<J: DeserializeOwned, T: Serialize>(
    arguments: &Arguments,
    run: fn(&mut Rank, &J) -> Result<T>,
) -> Result<()> {
    let peer = Socket::new(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    // The other rank must not see the socket close, and fail, before this one has said why.
    let mut rank =
        ManuallyDrop::new(Rank { index: arguments.index, peer, parent: Parent::attach()? });
    let result = run(&mut rank, &serde_json::from_str(&arguments.job)?);
    rank.parent.conclude(result)
}

/// The `main` of a process that [`Crew::alone`] started.
pub fn serve_alone<J: DeserializeOwned, T: Serialize>(
    arguments: &Arguments,
    run: fn(&mut Parent, &J) -> Result<T>,
) -> Result<()> {
    child::serve(|parent| run(parent, &serde_json::from_str(&arguments.job)?))
}
