//! Ranks, seen from the process that started them.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::child::{self, Alarm, Child};

/// The place of a rank that is to run on this host.
pub struct Seat {
    pub index: usize,
    /// The connection to the other rank.
    pub socket: TcpStream,
}

impl Seat {
    /// The seats of two ranks on this host, connected over loopback.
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
    /// What the rank and its libraries printed.
    pub output: Vec<String>,
}

/// The ranks of one job that run on this host. Dropping it ends them.
pub struct Crew {
    children: Vec<Child>,
    /// The rank of each child.
    indices: Vec<usize>,
    patience: Duration,
    alarm: Alarm,
}

impl Crew {
    /// Runs `job` in a copy of this program for each seat, under its hidden `subcommand`.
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
                command.envs(child::LOOPBACK);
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
        configure(&mut command);
        Self::spawn([(index, command)], patience)
    }

    fn command(subcommand: &str, index: usize, job: &impl Serialize) -> Result<Command> {
        Ok(child::command([subcommand, &index.to_string(), &serde_json::to_string(job)?])?)
    }

    /// Starts each command as the rank with that index. A wait for the ranks fails when one of them
    /// fails, or when none reports anything for `patience`.
    pub fn spawn(
        commands: impl IntoIterator<Item = (usize, Command)>,
        patience: Duration,
    ) -> Result<Self> {
        let (indices, commands): (_, Vec<_>) = commands.into_iter().unzip();
        let children = commands.into_iter().map(Child::spawn).collect::<Result<_, _>>();
        let children = children.context("cannot start a rank")?;
        Ok(Self { children, indices, patience, alarm: Alarm::default() })
    }

    /// Makes every wait for the ranks fail once `alarm` is set.
    pub fn heeding(self, alarm: Alarm) -> Self {
        Self { alarm, ..self }
    }

    /// Sends `order` to each rank, and returns the first rank's answer.
    pub fn ask<T: DeserializeOwned>(&mut self, order: &impl Serialize) -> Result<T> {
        self.children.iter_mut().try_for_each(|child| child.tell(order))?;
        self.answer()
    }

    /// Waits for an answer from each rank, and returns the first rank's.
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.wait(Child::has_answer)?;
        for other in &mut self.children[1..] {
            other.take_answer::<IgnoredAny>()?;
        }
        self.children[0].take_answer()
    }

    /// Says that no order will follow, and waits for the processes to end.
    pub fn finish<T: DeserializeOwned>(mut self) -> Result<Vec<Finished<T>>> {
        self.children.iter().for_each(Child::dismiss);
        self.wait(Child::has_ended)?;
        let finish = |(child, index): (&mut Child, usize)| {
            Ok(Finished { index, value: child.take_result()?, output: child.log() })
        };
        self.children.iter_mut().zip(self.indices).map(finish).collect()
    }

    /// An error has every fault, and then the end of each rank's log.
    fn wait(&mut self, is_ready: fn(&Child) -> bool) -> Result<()> {
        let faults = child::watch(&mut self.children, is_ready, self.patience, &self.alarm)?;
        if faults.is_empty() {
            return Ok(());
        }
        let faults = faults.iter().map(|fault| match fault.child() {
            Some(child) => format!("rank {}: {fault}", self.indices[child]),
            None => fault.to_string(),
        });
        let logs = self.children.iter().zip(&self.indices).flat_map(|(child, index)| {
            child.log_tail().into_iter().map(move |line| format!("  [{index}] {line}"))
        });
        bail!("{}", faults.chain(logs).collect::<Vec<_>>().join("\n"))
    }
}
