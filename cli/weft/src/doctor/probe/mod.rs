//! Probes: child processes that load a library, and tell what they find as they go.
//!
//! A probe writes a [`Progress`] line before each step. So when it crashes or hangs, the last line
//! holds all that it had found, and what it was doing. It writes to files in memory, since a pipe
//! could be held open by whatever the library has started.

mod fabric;
mod gda;
mod gpus;
mod library;
mod loopback;
mod nccl;
mod network;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::Result;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::fabric::Fabric;
pub use self::gda::Gda;
pub use self::gpus::{Gpu, Gpus};
pub use self::library::Library;
pub use self::loopback::Loopback;
pub use self::nccl::Version;
pub use self::network::{Network, Target};
use crate::selection::Environment;

/// The hidden command that runs a probe.
pub const COMMAND: &str = "doctor-probe";
const POLL: Duration = Duration::from_millis(5);
/// A process that is stuck in a driver does not end when it is killed, and is left behind.
const TIME_TO_DIE: Duration = Duration::from_secs(1);
/// The variables that keep libfabric's socket providers on loopback.
const INTERFACES: [&str; 4] = ["FI_TCP_IFACE", "FI_NET_IFACE", "FI_UDP_IFACE", "FI_SOCKETS_IFACE"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The job, in JSON.
    job: String,
}

#[derive(Serialize, Deserialize)]
enum Job {
    Library { name: OsString, newest_table: u8 },
    Nccl(OsString),
    Fabric,
    Gpus,
    Network(Target),
    Gda(Target),
    Loopback { target: Target, gpus: Vec<Option<u32>>, patience: Duration },
}

#[derive(Default, Serialize, Deserialize)]
struct Progress<T> {
    found: T,
    /// Completes "it crashed while".
    step: String,
    is_done: bool,
}

/// What a probe found, until it ended.
pub struct Outcome<T> {
    pub found: T,
    /// Set if it did not end well: `crashed (SIGSEGV) while loading it`.
    pub death: Option<String>,
}

/// Starts probes and watches them.
pub struct Prober<'a> {
    pub environment: &'a Environment,
    /// Variables that are known to be fatal, and would hide what lies behind them.
    pub unset: Vec<String>,
    /// How long one step may take.
    pub patience: Duration,
}

impl Prober<'_> {
    /// Opens `name` as NCCL does.
    pub fn library(&self, name: &OsStr, newest_table: u8) -> Outcome<Library> {
        self.run(&Job::Library { name: name.into(), newest_table })
    }

    /// Asks an NCCL for its version.
    pub fn nccl(&self, library: &OsStr) -> Outcome<Version> {
        self.run(&Job::Nccl(library.into()))
    }

    pub fn fabric(&self) -> Outcome<Fabric> {
        self.run(&Job::Fabric)
    }

    pub fn gpus(&self) -> Outcome<Gpus> {
        self.run(&Job::Gpus)
    }

    pub fn network(&self, target: &Target) -> Outcome<Network> {
        self.run(&Job::Network(target.clone()))
    }

    pub fn gda(&self, target: &Target) -> Outcome<Gda> {
        self.run(&Job::Gda(target.clone()))
    }

    /// `gpus` has for each device the GPU whose memory it should carry too, if any.
    pub fn loopback(&self, target: &Target, gpus: Vec<Option<u32>>) -> Outcome<Loopback> {
        // A device that carries nothing is given up on before the probe is, so the rest get a turn.
        self.run(&Job::Loopback { target: target.clone(), gpus, patience: self.patience / 2 })
    }

    fn run<T: Default + DeserializeOwned>(&self, job: &Job) -> Outcome<T> {
        self.watch(job).unwrap_or_else(|error| Outcome {
            found: T::default(),
            death: Some(format!("could not be examined in a child process ({error:#})")),
        })
    }

    fn watch<T: Default + DeserializeOwned>(&self, job: &Job) -> Result<Outcome<T>> {
        let memory = || memfd_create("weft-doctor", MemfdFlags::CLOEXEC).map(File::from);
        let (progress, output) = (memory()?, memory()?);
        let mut command = Command::new(env::current_exe()?);
        command.args([COMMAND, &serde_json::to_string(job)?]);
        command.stdin(Stdio::null()).stdout(progress.try_clone()?).stderr(output.try_clone()?);
        // Debian's libfabric links a library that would catch a crash, and leave a file about it.
        command.envs(self.environment.set_by_files()).env("IPATH_NO_BACKTRACE", "1");
        if matches!(job, Job::Loopback { .. }) {
            command.envs(INTERFACES.map(|name| (name, "lo")));
        }
        for name in &self.unset {
            command.env_remove(name);
        }
        if matches!(job, Job::Gda(_)) {
            command.env("WEFT_GDA", "on");
        }

        let mut child = command.spawn()?;
        let status = wait(&mut child, &progress, self.patience)?;
        if status.is_none() {
            child.kill()?;
            wait(&mut child, &progress, TIME_TO_DIE)?;
        }
        // A preloaded library can print before the probe takes stdout for itself.
        let last = tail(&progress)?.lines().rev().find_map(|line| serde_json::from_str(line).ok());
        let Progress { found, step, is_done } =
            last.unwrap_or_else(|| Progress { step: "starting".into(), ..Progress::default() });
        let how = match status {
            Some(status) if status.success() && is_done => {
                return Ok(Outcome { found, death: None });
            }
            Some(status) => format!("ended the process ({status})"),
            None => format!("hung for {} s", self.patience.as_secs()),
        };
        let output = tail(&output)?;
        let is_unreported =
            |line: &&str| !line.trim().is_empty() && !line.starts_with("note: run with");
        let words =
            output.lines().rfind(is_unreported).map(|line| format!(", after printing {line:.300}"));
        Ok(Outcome {
            found,
            death: Some(format!("{how} while {step}{}", words.unwrap_or_default())),
        })
    }
}

/// Waits until `child` ends, or has not added to `progress` for `patience`.
fn wait(child: &mut Child, progress: &File, patience: Duration) -> io::Result<Option<ExitStatus>> {
    let (mut seen, mut since) = (0, Instant::now());
    loop {
        let (status, len) = (child.try_wait()?, progress.metadata()?.len());
        if len != seen {
            (seen, since) = (len, Instant::now());
        }
        if status.is_some() || since.elapsed() > patience {
            return Ok(status);
        }
        thread::sleep(POLL);
    }
}

/// The last megabyte of `file`.
fn tail(file: &File) -> io::Result<String> {
    let len = file.metadata()?.len();
    let mut bytes = vec![0; len.min(1 << 20) as usize];
    let start = len - bytes.len() as u64;
    file.read_exact_at(&mut bytes, start)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A probe, seen from inside.
struct Probe<T> {
    found: T,
    progress: File,
}

impl<T: Default + Serialize> Probe<T> {
    fn serve(run: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let progress = io::stdout().as_fd().try_clone_to_owned()?.into();
        // Libraries print to stdout as they please.
        rustix::stdio::dup2_stdout(io::stderr())?;
        let mut probe = Self { found: T::default(), progress };
        run(&mut probe)?;
        probe.tell("exiting".into(), true)
    }

    /// Announces what is about to be done.
    fn step(&mut self, step: impl Into<String>) -> Result<()> {
        self.tell(step.into(), false)
    }

    fn tell(&mut self, step: String, is_done: bool) -> Result<()> {
        let line = serde_json::to_string(&Progress { found: &self.found, step, is_done })?;
        Ok(self.progress.write_all(format!("\n{line}\n").as_bytes())?)
    }
}

/// The `main` of a probe.
pub fn serve(arguments: &Arguments) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // A health check that runs every minute must not fill the disk.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let settings = weft_settings::Settings::read(env::vars_os()).settings;
    match serde_json::from_str(&arguments.job)? {
        Job::Library { name, newest_table } => {
            Probe::serve(|probe| library::run(probe, &name, newest_table))
        }
        Job::Nccl(library) => Probe::serve(|probe| nccl::run(probe, library.as_ref())),
        Job::Fabric => Probe::serve(|probe| fabric::run(probe, &settings)),
        Job::Gpus => Probe::serve(|probe| gpus::run(probe, &settings)),
        Job::Network(target) => Probe::serve(|probe| network::run(probe, &target, &settings)),
        Job::Gda(target) => Probe::serve(|probe| gda::run(probe, &target, &settings)),
        Job::Loopback { target, gpus, patience } => {
            Probe::serve(|probe| loopback::run(probe, &target, &gpus, patience, &settings))
        }
    }
}
