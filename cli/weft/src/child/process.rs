//! The parent's side: one child, and what it has reported.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{RecvFlags, recv};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::log::Log;
use super::report::Report;

/// A process that is stuck in a driver does not end when it is killed. It is left behind after this.
const TIME_TO_DIE: Duration = Duration::from_secs(10);
/// How often a process that should end soon is looked at.
pub(super) const EXIT_POLL: Duration = Duration::from_millis(5);
/// How much of its log a failure shows.
const SHOWN_LINES: usize = 30;

/// A command that runs this program again, with these arguments and no input.
pub fn command<'a>(arguments: impl IntoIterator<Item = &'a str>) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(arguments).stdin(Stdio::null());
    Ok(command)
}

/// A running child. Dropping it ends the process.
pub struct Child {
    process: process::Child,
    socket: UnixStream,
    /// What has been read from the socket and not yet parsed.
    unparsed: Vec<u8>,
    pub(super) is_socket_closed: bool,
    log: Arc<Log>,
    progress: Value,
    answer: Option<Value>,
    result: Option<Value>,
    has_ended: bool,
}

/// Something that has happened to a child.
pub(super) enum Event {
    /// It has reported progress, an answer or its result.
    Progress,
    Failed(String),
    Ended(ExitStatus),
}

impl Child {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let ((socket, stdout), (log, stderr)) = (UnixStream::pair()?, Log::start()?);
        // Debian's libfabric links a library that would catch a crash, and leave a file about it.
        command.env("IPATH_NO_BACKTRACE", "1");
        Ok(Self {
            process: command.stdout(OwnedFd::from(stdout)).stderr(stderr).spawn()?,
            socket,
            unparsed: Vec::new(),
            is_socket_closed: false,
            log,
            progress: Value::Null,
            answer: None,
            result: None,
            has_ended: false,
        })
    }

    /// Sends a request, and does not wait for the answer.
    pub fn tell(&mut self, request: &impl Serialize) -> Result<()> {
        // If the child has died, the next wait says how.
        let _ = self.socket.write_all((serde_json::to_string(request)? + "\n").as_bytes());
        Ok(())
    }

    /// Says that no request will follow.
    pub fn dismiss(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    pub fn has_answer(&self) -> bool {
        self.answer.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(super) fn has_result(&self) -> bool {
        self.result.is_some()
    }

    pub fn take_answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_value(self.answer.take().context("the process gave no answer")?)?)
    }

    pub fn take_result<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_value(self.result.take().context("the process gave no result")?)?)
    }

    /// The state that came with its latest report of progress, if that had one.
    pub fn take_progress<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        Ok(serde_json::from_value(self.progress.take())?)
    }

    /// What it has printed. That includes all that it printed before its latest report.
    pub fn log(&self) -> Vec<String> {
        self.log.lines()
    }

    /// The end of its log, to show with a failure.
    pub fn log_tail(&self) -> Vec<String> {
        let mut lines = self.log();
        lines.split_off(lines.len().saturating_sub(SHOWN_LINES))
    }

    /// `error`, followed by the end of the log.
    pub fn explain(&self, error: &anyhow::Error) -> String {
        self.log_tail().iter().fold(format!("{error:#}"), |text, line| text + "\n  " + line)
    }

    /// What to sleep on for its next report, while it can still send one.
    pub(super) fn poll_fd(&self) -> Option<PollFd<'_>> {
        (!self.is_socket_closed).then(|| PollFd::new(&self.socket, PollFlags::IN))
    }

    /// The next event, if there is one. It never blocks.
    pub(super) fn next_event(&mut self) -> io::Result<Option<Event>> {
        if self.has_ended {
            return Ok(None);
        }
        // The status is taken first, so that every report of a child that has ended is read below.
        let status = self.process.try_wait()?;
        self.receive()?;
        let Some(report) = self.next_report() else {
            self.has_ended = status.is_some();
            return Ok(status.map(Event::Ended));
        };
        match report {
            Report::Progress(state) => self.progress = state,
            Report::Answer(value) => self.answer = Some(value),
            Report::Done(value) => self.result = Some(value),
            Report::Failed(reason) => return Ok(Some(Event::Failed(reason))),
        }
        Ok(Some(Event::Progress))
    }

    /// Moves what has arrived on the socket to `unparsed`.
    fn receive(&mut self) -> io::Result<()> {
        // With nothing waiting, a read of one byte tells an open socket from a closed one.
        let mut bytes = vec![0; ioctl_fionread(&self.socket)?.max(1) as usize];
        match recv(&self.socket, &mut bytes[..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => {}
            Ok((0, _)) | Err(_) => self.is_socket_closed = true,
            Ok((count, _)) => self.unparsed.extend(&bytes[..count]),
        }
        Ok(())
    }

    fn next_report(&mut self) -> Option<Report<Value>> {
        loop {
            let end = self.unparsed.iter().position(|&byte| byte == b'\n')?;
            let line: Vec<_> = self.unparsed.drain(..=end).collect();
            match serde_json::from_slice(&line) {
                Ok(report) => return Some(report),
                Err(_) if end == 0 => {}
                // A preloaded library can print before the child takes stdout for itself.
                Err(_) => self.log.add(&line),
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = wait_for(&mut self.process, TIME_TO_DIE);
    }
}

/// Waits for any process to end, for at most `patience`.
pub fn wait_for(
    process: &mut process::Child,
    patience: Duration,
) -> io::Result<Option<ExitStatus>> {
    let since = Instant::now();
    loop {
        let status = process.try_wait()?;
        if status.is_some() || since.elapsed() >= patience {
            return Ok(status);
        }
        thread::sleep(EXIT_POLL);
    }
}
