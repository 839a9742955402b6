//! Probes: child processes that load a library, and tell what they find as they go.
//!
//! A probe reports its [`Progress`] before each step. So when it crashes or hangs, the last report
//! holds all that it had found, and what it was doing.

mod fabric;
mod gda;
mod gpus;
mod library;
mod loopback;
mod nccl;
mod network;

use std::env;
use std::ffi::{OsStr, OsString};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::fabric::Fabric;
pub use self::gda::Gda;
pub use self::gpus::{Gpu, Gpus};
pub use self::library::Library;
pub use self::loopback::Loopback;
pub use self::nccl::Version;
pub use self::network::{Network, Target};
use crate::child::{self, Child, Fault, Parent};
use crate::selection::Environment;

/// The hidden command that runs a probe.
pub const COMMAND: &str = "doctor-probe";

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

#[derive(Serialize, Deserialize)]
struct Progress<T> {
    found: T,
    /// Completes "it crashed while".
    step: String,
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
        let mut command = child::command([COMMAND, &serde_json::to_string(job)?])?;
        command.envs(self.environment.set_by_files());
        if matches!(job, Job::Loopback { .. }) {
            command.envs(child::LOOPBACK);
        }
        for name in &self.unset {
            command.env_remove(name);
        }
        if matches!(job, Job::Gda(_)) {
            command.env("WEFT_GDA", "on");
        }

        let mut child = Child::spawn(command)?;
        let fault = child.wait(Child::has_ended, self.patience)?;
        let Progress { found, step } = (child.take_progress()?)
            .unwrap_or_else(|| Progress { found: T::default(), step: "starting".into() });
        let how = match fault {
            None => return Ok(Outcome { found, death: None }),
            Some(Fault::Died(_, status)) => format!("ended the process ({status})"),
            Some(Fault::Stalled(time)) => format!("hung for {} s", time.as_secs()),
            Some(fault) => format!("failed ({fault})"),
        };
        let last_line = child.log().into_iter().rfind(|line| !line.starts_with("note: run with"));
        let words = last_line.map(|line| format!(", after printing {line:.300}"));
        let death = format!("{how} while {step}{}", words.unwrap_or_default());
        Ok(Outcome { found, death: Some(death) })
    }
}

/// A probe, seen from inside.
struct Probe<T> {
    found: T,
    parent: Parent,
}

impl<T: Default + Serialize> Probe<T> {
    fn serve(run: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut probe = Self { found: T::default(), parent: Parent::attach()? };
        let result = run(&mut probe).and_then(|()| probe.step("exiting"));
        probe.parent.conclude(result)
    }

    /// Announces what is about to be done.
    fn step(&mut self, step: impl Into<String>) -> Result<()> {
        self.parent.progress_with(&Progress { found: &self.found, step: step.into() })
    }
}

/// The `main` of a probe.
pub fn serve(arguments: &Arguments) -> Result<()> {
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
