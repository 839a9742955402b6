//! Runs a job in two child processes, and watches them.
//!
//! The command's own process never loads the plugin. So whether a rank fails, crashes or blocks
//! for ever inside a library, someone is left to say so and to end the other.
//!
//! A rank's stdin is a socket to the other rank. Its stdout is a socket to the watcher, which
//! carries [`Report`]s one way and orders the other, one per line.

mod crew;
mod socket;

use std::io::{self, BufRead, BufReader, Write};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use crew::{Alarm, Crew, Finished, Seat, wait_for};
pub use socket::{Socket, spin};

/// The command line of a rank.
#[derive(clap::Args)]
pub struct Arguments {
    index: usize,
    /// The job, in JSON.
    job: String,
}

#[derive(Serialize, Deserialize)]
enum Report<T> {
    Progress,
    Answer(T),
    Done(T),
    Failed(String),
}

/// Runs `job` in two copies of this program, under their hidden `subcommand`. It fails when
/// either does, or when neither reports progress for `patience`.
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

/// A rank, seen from inside. It can do all that its [`Watcher`] can.
pub struct Rank {
    /// 0 or 1.
    pub index: usize,
    /// To the other rank.
    pub peer: Socket,
    watcher: Watcher,
}

impl Deref for Rank {
    type Target = Watcher;

    fn deref(&self) -> &Watcher {
        &self.watcher
    }
}

impl DerefMut for Rank {
    fn deref_mut(&mut self) -> &mut Watcher {
        &mut self.watcher
    }
}

/// The process that watches this one.
pub struct Watcher(BufReader<UnixStream>);

impl Watcher {
    fn attach() -> Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let mut watcher = Self(BufReader::new(io::stdout().as_fd().try_clone_to_owned()?.into()));
        // Libraries print to stdout as they please.
        rustix::stdio::dup2_stdout(io::stderr())?;
        // This fails if the watcher died before the signal was asked for.
        watcher.progress()?;
        Ok(watcher)
    }

    /// Tells the watching process that the job is moving.
    pub fn progress(&mut self) -> Result<()> {
        self.report(&Report::<()>::Progress)
    }

    /// Sleeps until [`Crew::ask`] gives an order. There is none once the crew is to finish.
    pub fn next_order<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok((!line.is_empty()).then(|| serde_json::from_str(&line)).transpose()?)
    }

    /// Sleeps for at most `time`, and says whether [`Self::next_order`] would return at once.
    pub fn has_order(&self, time: Duration) -> Result<bool> {
        let (mut socket, time) = ([PollFd::new(self.0.get_ref(), PollFlags::IN)], time.try_into()?);
        Ok(!self.0.buffer().is_empty() || retry_on_intr(|| poll(&mut socket, Some(&time)))? > 0)
    }

    /// Gives [`Crew::answer`] what it waits for.
    pub fn answer(&mut self, value: &impl Serialize) -> Result<()> {
        self.report(&Report::Answer(value))
    }

    fn report(&mut self, report: &Report<impl Serialize>) -> Result<()> {
        let line = serde_json::to_string(report)? + "\n";
        Ok(self.0.get_mut().write_all(line.as_bytes())?)
    }

    fn conclude(&mut self, result: Result<impl Serialize>) -> Result<()> {
        self.report(&match result {
            Ok(value) => Report::Done(value),
            Err(error) => Report::Failed(format!("{error:#}")),
        })
    }
}

/// The `main` of a rank.
pub fn serve<J: DeserializeOwned, T: Serialize>(
    arguments: &Arguments,
    run: fn(&mut Rank, &J) -> Result<T>,
) -> Result<()> {
    let peer = Socket::new(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    // The sockets must end only with the process: a library's exit handlers can still hang.
    let mut rank =
        ManuallyDrop::new(Rank { index: arguments.index, peer, watcher: Watcher::attach()? });
    let result = run(&mut rank, &serde_json::from_str(&arguments.job)?);
    rank.conclude(result)
}

/// The `main` of a process that [`Crew::alone`] started.
pub fn serve_alone<J: DeserializeOwned, T: Serialize>(
    arguments: &Arguments,
    run: fn(&mut Watcher, &J) -> Result<T>,
) -> Result<()> {
    let mut watcher = ManuallyDrop::new(Watcher::attach()?);
    let result = run(&mut watcher, &serde_json::from_str(&arguments.job)?);
    watcher.conclude(result)
}
