//! Ranks, seen from the process that started them.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Report;

/// The variables that keep libfabric's socket providers, and NCCL itself, on loopback.
const INTERFACE_VARIABLES: [&str; 5] =
    ["FI_TCP_IFACE", "FI_NET_IFACE", "FI_UDP_IFACE", "FI_SOCKETS_IFACE", "NCCL_SOCKET_IFNAME"];
/// How long a rank has to say what it saw, after the other has failed.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// A process that is stuck in a driver does not end when it is killed, and is left behind.
const TIME_TO_DIE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);
/// How much of a rank's output a failure shows.
const SHOWN_LINES: usize = 30;

/// A reason from elsewhere to stop waiting for ranks.
pub type Alarm = Arc<OnceLock<String>>;

/// The place of a rank that is to run on this host.
pub struct Seat {
    pub index: usize,
    /// To the other rank.
    pub socket: TcpStream,
}

impl Seat {
    /// Both, joined over loopback.
    pub fn pair() -> Result<Vec<Self>> {
        let connect = || -> io::Result<_> {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let connected = TcpStream::connect(listener.local_addr()?)?;
            Ok([listener.accept()?.0, connected])
        };
        let sockets = connect().context("cannot connect over loopback")?;
        Ok((0..).zip(sockets).map(|(index, socket)| Self { index, socket }).collect())
    }
}

/// What a rank that succeeded leaves behind.
pub struct Finished<T> {
    pub index: usize,
    pub value: T,
    /// What it and its libraries printed.
    pub output: Vec<String>,
}

/// The ranks of one job that run on this host. Dropping it ends them.
pub struct Crew {
    ranks: Vec<Watched>,
    events: Receiver<(usize, Event)>,
    patience: Duration,
    alarm: Alarm,
}

enum Event {
    Report(String),
    Output(String),
    /// The rank's reports, or its output, have ended.
    Closed,
}

impl Crew {
    /// Runs `job` in a copy of this program for each seat, under its hidden `subcommand`. A wait
    /// for them fails when one does, or when none reports progress for `patience`.
    pub fn start(
        subcommand: &str,
        job: &impl Serialize,
        seats: Vec<Seat>,
        patience: Duration,
        configure: impl Fn(usize, &mut Command),
    ) -> Result<Self> {
        let mut commands = Vec::new();
        for Seat { index, socket } in seats {
            let mut command = Self::command(subcommand, index, job)?;
            if socket.peer_addr()?.ip().to_canonical().is_loopback() {
                command.envs(INTERFACE_VARIABLES.map(|name| (name, "lo")));
            }
            configure(index, command.stdin(OwnedFd::from(socket)));
            commands.push((index, command));
        }
        Self::spawn(commands, patience)
    }

    /// Like [`Self::start`], for one process that has no other rank on this host to talk to.
    pub fn alone(
        subcommand: &str,
        index: usize,
        job: &impl Serialize,
        patience: Duration,
        configure: impl FnOnce(&mut Command),
    ) -> Result<Self> {
        let mut command = Self::command(subcommand, index, job)?;
        configure(command.stdin(Stdio::null()));
        Self::spawn(vec![(index, command)], patience)
    }

    fn command(subcommand: &str, index: usize, job: &impl Serialize) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args([subcommand, &index.to_string(), &serde_json::to_string(job)?]);
        Ok(command)
    }

    fn spawn(commands: Vec<(usize, Command)>, patience: Duration) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut ranks = Vec::new();
        for (index, command) in commands {
            let rank = Watched::spawn(command, index, ranks.len(), &sender);
            ranks.push(rank.context("cannot start a rank")?);
        }
        Ok(Self { ranks, events, patience, alarm: Alarm::default() })
    }

    /// Makes its waits fail once `alarm` is set.
    pub fn heeding(self, alarm: Alarm) -> Self {
        Self { alarm, ..self }
    }

    /// Gives each rank `order`, and returns the first one's answer.
    pub fn ask<T: DeserializeOwned>(&mut self, order: &impl Serialize) -> Result<T> {
        let line = serde_json::to_string(order)? + "\n";
        for rank in &mut self.ranks {
            // The wait tells what became of a rank that is gone.
            let _ = rank.orders.write_all(line.as_bytes());
        }
        self.answer()
    }

    /// Waits for an answer from each rank, and returns the first one's.
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.wait(|rank| rank.answer.is_some())?;
        let answers = self.ranks.iter_mut().filter_map(|rank| rank.answer.take());
        Ok(serde_json::from_value(answers.collect::<Vec<_>>().swap_remove(0))?)
    }

    /// Says that no order will follow, and waits for the processes to end.
    pub fn finish<T: DeserializeOwned>(mut self) -> Result<Vec<Finished<T>>> {
        for rank in &self.ranks {
            let _ = rank.orders.shutdown(Shutdown::Write);
        }
        self.wait(|rank| rank.open_streams == 0)?;
        self.ranks.iter_mut().map(Watched::finish).collect()
    }

    fn wait(&mut self, is_ready: fn(&Watched) -> bool) -> Result<()> {
        let failures = self.watch(is_ready);
        if failures.is_empty() {
            return Ok(());
        }
        let outputs = self.ranks.iter().flat_map(|rank| {
            let tail = &rank.output[rank.output.len().saturating_sub(SHOWN_LINES)..];
            tail.iter().map(|line| format!("  [{}] {line}", rank.index))
        });
        bail!("{}", failures.into_iter().chain(outputs).collect::<Vec<_>>().join("\n"))
    }

    /// Follows the ranks until all are ready or given up on. Returns the failures, earliest first.
    fn watch(&mut self, is_ready: fn(&Watched) -> bool) -> Vec<String> {
        let mut failures = Vec::new();
        let mut deadline = Instant::now() + self.patience;
        while !(failures.is_empty() && self.ranks.iter().all(is_ready)) {
            let left = deadline.saturating_duration_since(Instant::now());
            let (place, event) = match self.events.recv_timeout(left.min(LAST_WORDS)) {
                Ok(event) if !left.is_zero() => event,
                Err(RecvTimeoutError::Timeout) if !left.is_zero() && self.alarm.get().is_none() => {
                    continue;
                }
                _ if !failures.is_empty() => break,
                _ => {
                    let seconds = self.patience.as_secs();
                    let stall = format!("no progress for {seconds} s (see --timeout)");
                    return vec![self.alarm.get().cloned().unwrap_or(stall)];
                }
            };
            if matches!(event, Event::Report(_)) && failures.is_empty() {
                deadline = Instant::now() + self.patience;
            }
            let rank = &mut self.ranks[place];
            if let Err(error) = rank.handle(event) {
                failures.push(format!("rank {}: {error:#}", rank.index));
                deadline = deadline.min(Instant::now() + LAST_WORDS);
            }
        }
        failures
    }
}

/// One rank. Dropping it ends the process.
struct Watched {
    index: usize,
    child: Child,
    orders: UnixStream,
    open_streams: usize,
    answer: Option<Value>,
    value: Option<Value>,
    has_failed: bool,
    output: Vec<String>,
}

impl Watched {
    /// Its events come with its `place` in the crew.
    fn spawn(
        mut command: Command,
        index: usize,
        place: usize,
        events: &Sender<(usize, Event)>,
    ) -> Result<Self> {
        let follow = |reader: Box<dyn Read + Send>, event: fn(String) -> Event| {
            let events = events.clone();
            thread::spawn(move || {
                let lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
                let lines = lines.map(|line| event(String::from_utf8_lossy(&line).into_owned()));
                (lines.chain([Event::Closed])).try_for_each(|event| events.send((place, event)))
            });
        };
        let ((orders, stdout), (output, stderr)) = (UnixStream::pair()?, io::pipe()?);
        follow(Box::new(orders.try_clone()?), Event::Report);
        follow(Box::new(output), Event::Output);
        Ok(Self {
            index,
            child: command.stdout(OwnedFd::from(stdout)).stderr(stderr).spawn()?,
            orders,
            open_streams: 2,
            answer: None,
            value: None,
            has_failed: false,
            output: Vec::new(),
        })
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Output(line) => self.output.push(line),
            Event::Report(line) => match serde_json::from_str(&line) {
                Ok(Report::Progress) => {}
                Ok(Report::Answer(value)) => self.answer = Some(value),
                Ok(Report::Done(value)) => self.value = Some(value),
                Ok(Report::Failed(reason)) => {
                    self.has_failed = true;
                    bail!(reason);
                }
                // A preloaded library can print before the rank takes stdout for itself.
                Err(_) => self.output.push(line),
            },
            Event::Closed => {
                self.open_streams -= 1;
                if self.open_streams == 0 && !self.has_failed {
                    let status = self.child.wait()?;
                    if !status.success() || self.value.is_none() {
                        bail!("the process died ({status})");
                    }
                }
            }
        }
        Ok(())
    }

    fn finish<T: DeserializeOwned>(&mut self) -> Result<Finished<T>> {
        let value = serde_json::from_value(self.value.take().context("a rank gave no result")?)?;
        Ok(Finished { index: self.index, value, output: mem::take(&mut self.output) })
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = wait_for(&mut self.child, TIME_TO_DIE);
    }
}

/// Waits for `child` to end, for at most `patience`.
pub fn wait_for(child: &mut Child, patience: Duration) -> io::Result<Option<ExitStatus>> {
    let since = Instant::now();
    loop {
        let status = child.try_wait()?;
        if status.is_some() || since.elapsed() >= patience {
            return Ok(status);
        }
        thread::sleep(POLL);
    }
}
