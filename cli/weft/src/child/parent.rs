//! The child's side.

use std::io::{self, BufRead, BufReader, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::report::Report;

/// Runs `work` as the `main` of a child, and reports its result.
pub fn serve<T: Serialize>(work: impl FnOnce(&mut Parent) -> Result<T>) -> Result<()> {
    let mut parent = Parent::attach()?;
    let result = work(&mut parent);
    parent.conclude(result)
}

/// A child's connection to the process that started it. The socket closes only with the process,
/// since a library's exit handlers can still hang.
pub struct Parent(ManuallyDrop<BufReader<UnixStream>>);

impl Parent {
    /// Takes stdout for the reports, and has this process killed if the parent dies.
    pub fn attach() -> Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let parent = Self::new(io::stdout().as_fd().try_clone_to_owned()?.into());
        // What libraries print to stdout belongs in the log.
        rustix::stdio::dup2_stdout(io::stderr())?;
        // This fails if the parent died before the signal was asked for.
        parent.progress()?;
        Ok(parent)
    }

    fn new(socket: UnixStream) -> Self {
        Self(ManuallyDrop::new(BufReader::new(socket)))
    }

    /// Another handle, for a second thread to report with. Only one handle may read requests.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self::new(self.0.get_ref().try_clone()?))
    }

    /// Tells the parent that the work is moving.
    pub fn progress(&self) -> Result<()> {
        self.progress_with(&())
    }

    /// Like [`Self::progress`], and leaves `state` with the parent in case this process dies.
    pub fn progress_with(&self, state: &impl Serialize) -> Result<()> {
        self.report(&Report::Progress(state))
    }

    /// Sleeps until the next request comes. Returns `None` once the parent has said to finish.
    pub fn next_order<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok((!line.is_empty()).then(|| serde_json::from_str(&line)).transpose()?)
    }

    /// Like [`Self::next_order`], where the work cannot end without the request.
    pub fn order<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.next_order()?.context("there are no more requests")
    }

    /// Sleeps for at most `time`, and says whether [`Self::next_order`] would return at once.
    pub fn has_order(&self, time: Duration) -> Result<bool> {
        let (mut socket, time) = ([PollFd::new(self.0.get_ref(), PollFlags::IN)], time.try_into()?);
        Ok(!self.0.buffer().is_empty() || retry_on_intr(|| poll(&mut socket, Some(&time)))? > 0)
    }

    /// Replies to the last request.
    pub fn answer(&self, value: &impl Serialize) -> Result<()> {
        self.report(&Report::Answer(value))
    }

    /// Reports the result of the whole job.
    pub fn conclude(&self, result: Result<impl Serialize>) -> Result<()> {
        self.report(&match result {
            Ok(value) => Report::Done(value),
            Err(error) => Report::Failed(format!("{error:#}")),
        })
    }

    fn report(&self, report: &Report<impl Serialize>) -> Result<()> {
        // A preloaded library may have left a line unfinished.
        let line = format!("\n{}\n", serde_json::to_string(report)?);
        Ok(self.0.get_ref().write_all(line.as_bytes())?)
    }
}
