//! One contestant, a plugin or NCCL's own sockets, seen from the command's process.

use std::collections::BTreeMap;
use std::env;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::job::{Burst, Job};
use crate::bench::lineup::{Entrant, SOCKET};
use crate::bench::statistics::Rounds;
use crate::child::{self, Child};
use crate::nccl_check;

/// These are set for every contestant, beside [`nccl_check::ENVIRONMENT`].
const ENVIRONMENT: [(&str, &str); 2] = [
    ("NCCL_IB_DISABLE", "1"),
    // Each rank replaces this value with its own.
    ("NCCL_HOSTID", "weft-bench"),
];
/// These are set unless the user has set them.
const DEFAULTS: [(&str, &str); 2] = [
    // Connecting on first use takes CUDA calls that would wait for the other rank's first kernel.
    ("NCCL_RUNTIME_CONNECT", "0"),
    // Streams that share a hardware queue would wait for each other.
    ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
];
/// The user's values of these are dropped, since they would choose the network or tune NCCL's
/// sockets.
pub const NOT_INHERITED: [&str; 4] =
    ["NCCL_NET", "NCCL_COMM_ID", "NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"];

/// The threads and sockets over which NCCL's own transport spreads a connection.
#[derive(Clone, Copy)]
pub struct SocketThreads {
    threads: u8,
    sockets_each: u8,
}

#[derive(Serialize, Deserialize)]
pub struct Contestant {
    pub name: String,
    /// The variables that are set for its process alone. They include the plugin's path.
    pub env: BTreeMap<String, String>,
    /// The network that carried every connection, according to NCCL's log.
    pub network: Option<String>,
    /// What the plugin logged about its provider.
    pub provider: Option<String>,
    /// Why it was dropped, with the end of its log.
    pub failure: Option<String>,
    #[serde(skip)]
    pub is_socket: bool,
    /// Its times, for each size.
    #[serde(skip)]
    pub times: Vec<Rounds>,
    #[serde(skip)]
    pub log: Vec<String>,
    #[serde(skip)]
    child: Option<Child>,
}

impl Contestant {
    pub fn plugin(Entrant { name, path, mut env }: Entrant) -> Self {
        env.insert("NCCL_NET_PLUGIN".into(), path.display().to_string());
        Self::new(name, env, false)
    }

    /// NCCL's own transport, with its defaults or with these threads.
    pub fn socket(spread: Option<SocketThreads>) -> Self {
        let mut env = vec![("NCCL_NET", "Socket".into()), ("NCCL_NET_PLUGIN", "none".into())];
        let mut name = SOCKET.to_owned();
        if let Some(SocketThreads { threads, sockets_each }) = spread {
            env.push(("NCCL_SOCKET_NTHREADS", threads.to_string()));
            env.push(("NCCL_NSOCKS_PERTHREAD", sockets_each.to_string()));
            name += &format!("-{threads}x{sockets_each}");
        }
        Self::new(name, env.into_iter().map(|(name, value)| (name.into(), value)).collect(), true)
    }

    fn new(name: String, env: BTreeMap<String, String>, is_socket: bool) -> Self {
        let (network, provider, failure, child) = (None, None, None, None);
        let (times, log) = (Vec::new(), Vec::new());
        Self { name, env, network, provider, failure, is_socket, times, log, child }
    }

    pub fn start(&mut self, job: &Job) -> Result<()> {
        let mut command = child::command(["bench", "nccl", "--child"])?;
        for name in NOT_INHERITED {
            command.env_remove(name);
        }
        command.envs(DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
        command.envs(nccl_check::ENVIRONMENT).envs(child::LOOPBACK);
        command.envs(ENVIRONMENT).envs(&self.env);
        self.times = vec![Rounds::new(); job.bursts.len()];
        self.child.insert(Child::spawn(command)?).tell(job)
    }

    /// Waits until its ranks have connected.
    pub fn await_start(&mut self, patience: Duration) {
        self.attempt("starting", |child| child.hear::<Vec<f64>>(patience));
    }

    /// Runs a burst, and returns the microseconds of each collective. A dropped contestant returns
    /// `None`.
    pub fn run(&mut self, burst: &Burst, patience: Duration) -> Option<Vec<f64>> {
        self.attempt(&format!("at {}", burst.size), |child| child.ask(burst, patience))
    }

    /// Drops the contestant unless its log so far proves that the right network carries its
    /// connections.
    pub fn check_network(&mut self) {
        let is_socket = self.is_socket;
        self.network = self.attempt("checking NCCL's log", |child| {
            let log = child.log();
            let network = nccl_check::network_in(&log)?;
            let is_right = if is_socket { network == "Socket" } else { !is_nccls_own(network) };
            ensure!(is_right, "NET/{network} carried it instead");
            Ok(network.to_owned())
        });
        let log = self.child.as_ref().map(Child::log).unwrap_or_default();
        let mut notes = log.iter().filter_map(|line| line.find("NET/").map(|start| &line[start..]));
        self.provider = notes.find(|note| note.contains(" provider ")).map(String::from);
    }

    /// Ends its process, and keeps its log.
    pub fn stop(&mut self) {
        if let Some(child) = self.child.take() {
            self.log = child.log();
        }
    }

    /// Runs `step`, and drops this contestant if it fails. The process is then ended, or its
    /// kernels would keep spinning.
    fn attempt<T>(&mut self, when: &str, step: impl FnOnce(&mut Child) -> Result<T>) -> Option<T> {
        let child = self.child.as_mut()?;
        match step(child) {
            Ok(value) => return Some(value),
            Err(error) => {
                let failure = self.failure.insert(format!("{when}: {}", child.explain(&error)));
                eprintln!("weft: dropped {} {failure}", self.name);
            }
        }
        self.stop();
        None
    }
}

fn is_nccls_own(network: &str) -> bool {
    ["Socket", "IB"].contains(&network)
}

impl FromStr for SocketThreads {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (threads, sockets_each) = text.split_once('x').unwrap_or((text, "1"));
        match (threads.parse(), sockets_each.parse()) {
            (Ok(threads @ 1..=16), Ok(sockets_each @ 1..)) if sockets_each <= 64 / threads => {
                Ok(Self { threads, sockets_each })
            }
            _ => Err("write it like 4 or 4x2; NCCL takes up to 16 threads and 64 sockets"),
        }
    }
}
