//! A contestant's process: it sleeps until it is asked, and answers one request at a time.
//!
//! Requests and replies are lines of JSON. The replies share one pipe with all that the child and
//! its libraries print, so a reply comes after the log of the work that it reports.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Tells a reply from a line of the log.
const REPLY: &str = "weft-reply ";
/// How much of its log a failure shows.
const SHOWN_LINES: usize = 25;

/// Dropping it ends the process.
pub struct Child {
    process: process::Child,
    lines: Receiver<String>,
    /// What it had printed by its last reply or failure.
    pub log: Vec<String>,
}

impl Child {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self { process: command.spawn()?, lines, log: Vec::new() })
    }

    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        patience: Duration,
    ) -> Result<T> {
        self.tell(request)?;
        self.hear(patience)
    }

    /// Makes a request, and leaves its reply for [`hear`](Self::hear).
    pub fn tell(&mut self, request: &impl Serialize) -> Result<()> {
        let stdin = self.process.stdin.as_mut().context("the process has no input")?;
        // If it has died, `hear` says how.
        let _ = stdin.write_all((serde_json::to_string(request)? + "\n").as_bytes());
        Ok(())
    }

    /// Fails if the child does, or dies, or takes longer than `patience`.
    pub fn hear<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T> {
        let deadline = Instant::now() + patience;
        loop {
            let left = deadline.checked_duration_since(Instant::now());
            match left.map_or(Err(RecvTimeoutError::Timeout), |left| self.lines.recv_timeout(left))
            {
                Ok(line) => match line.strip_prefix(REPLY) {
                    Some(reply) => {
                        let reply: Result<T, String> = serde_json::from_str(reply)?;
                        return reply.map_err(|reason| anyhow!(reason));
                    }
                    None if line.is_empty() => {}
                    None => self.log.push(line),
                },
                Err(RecvTimeoutError::Timeout) => {
                    bail!("no progress for {} s (see --timeout)", patience.as_secs())
                }
                Err(RecvTimeoutError::Disconnected) => {
                    bail!("the process died ({})", self.process.wait()?)
                }
            }
        }
    }

    /// `error`, followed by the end of the log.
    pub fn explain(&self, error: &anyhow::Error) -> String {
        let tail = &self.log[self.log.len().saturating_sub(SHOWN_LINES)..];
        tail.iter().fold(format!("{error:#}"), |text, line| text + "\n  " + line)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Runs `work` as the child's `main`.
pub fn serve(work: fn() -> Result<()>) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    work().or_else(|error| fail(&error))
}

pub fn request<T: DeserializeOwned>() -> Result<T> {
    let line = io::stdin().lines().next().context("there are no more requests")?;
    Ok(serde_json::from_str(&line?)?)
}

/// Keep it under 4 KiB, which a pipe takes in one piece.
pub fn reply(value: impl Serialize) -> Result<()> {
    write(&Ok(value))
}

/// Gives `error` as the reply, from any thread.
pub fn fail(error: &anyhow::Error) -> Result<()> {
    write(&Err::<(), _>(format!("{error:#}")))
}

fn write(reply: &Result<impl Serialize, String>) -> Result<()> {
    // A library may have left a line unfinished.
    let line = format!("\n{REPLY}{}\n", serde_json::to_string(reply)?);
    Ok(io::stderr().write_all(line.as_bytes())?)
}
