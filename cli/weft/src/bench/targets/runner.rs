//! Runs one benchmark on one test rig, and keeps its report.
//!
//! A rig is set up by scripts that wrap a command, so each benchmark is another run of this program.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::bench::lineup::Entrant;
use crate::child;

/// Where a benchmark runs.
#[derive(Clone, Copy)]
pub enum Rig<'a> {
    /// libfabric's tcp provider, on loopback.
    Tcp,
    /// The tcp provider on only these cores, which are listed as `taskset` takes them.
    TcpOn(&'a str),
    /// The simulator, as the machine of this name.
    Simulator(&'a str),
    /// libfabric's real efa provider over the emulated device, as the machine of this name.
    Device(&'a str),
    /// The host as it is, with no script around the benchmark.
    Bare,
}

pub struct Runner {
    /// The folder that holds `on-sim`, `on-device` and `with-peer`.
    scripts: PathBuf,
    pub out: PathBuf,
    program: PathBuf,
}

/// How a benchmark ended. One that fails may still give a report.
pub struct Outcome<T> {
    pub report: Option<T>,
    pub has_failed: bool,
}

impl Runner {
    pub fn new(scripts: &Path, out: &Path) -> Result<Self> {
        ensure!(
            scripts.join("with-peer").is_file(),
            "there are no test rigs in {}: name the scripts of a checkout with --scripts",
            scripts.display()
        );
        fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
        let (scripts, out) = (path::absolute(scripts)?, path::absolute(out)?);
        Ok(Self { scripts, out, program: env::current_exe()? })
    }

    /// The command that runs `weft bench` with these `words` on `rig`. The first of `entrants` is
    /// the plugin under test.
    pub fn command(&self, rig: Rig, words: &str, entrants: &[Entrant]) -> Command {
        let mut command = self.on(rig, self.program.as_ref());
        command.arg("bench").args(words.split_whitespace()).arg("--json");
        command.arg("--plugin").arg(&entrants[0].path);
        for Entrant { name, path, .. } in &entrants[1..] {
            let mut peer = OsString::from(format!("--peer={name}="));
            peer.push(path);
            command.arg(peer);
        }
        for Entrant { name, env, .. } in entrants {
            command.args(env.iter().map(|(key, value)| format!("--env={name}:{key}={value}")));
        }
        command
    }

    fn on(&self, rig: Rig, program: &OsStr) -> Command {
        let scripts = ["on-sim", "on-device", "with-peer"].map(|name| self.scripts.join(name));
        let [on_sim, on_device, with_peer] = scripts.each_ref().map(|path| path.as_os_str());
        let line: &[&OsStr] = match rig {
            Rig::Bare => &[program],
            Rig::Tcp => &[with_peer, program],
            Rig::TcpOn(cores) => {
                &["taskset".as_ref(), "-c".as_ref(), cores.as_ref(), with_peer, program]
            }
            Rig::Simulator(profile) => &[on_sim, profile.as_ref(), with_peer, program],
            Rig::Device(profile) => &[on_device, profile.as_ref(), with_peer, program],
        };
        let mut command = Command::new(line[0]);
        // A real driver's start and copies would outweigh all that most benchmarks time.
        command.args(&line[1..]).envs(child::LOOPBACK).env("EFA_SIM_REAL_GPU", "0");
        command
    }

    /// The libfabric that the scripts choose, unless it is the system's.
    pub fn libfabric(&self) -> io::Result<Option<PathBuf>> {
        let mut command = self.on(Rig::Tcp, "printenv".as_ref());
        let output = command.arg("WEFT_LIBFABRIC").stderr(Stdio::inherit()).output()?;
        Ok(String::from_utf8_lossy(&output.stdout).lines().next().map(PathBuf::from))
    }

    /// Runs `command`, and leaves the report that it prints in `NAME.json`.
    pub fn run<T: DeserializeOwned>(
        &self,
        name: &str,
        command: &mut Command,
    ) -> Result<Outcome<T>> {
        let (path, start) = (self.out.join(format!("{name}.json")), Instant::now());
        let file =
            File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("==> {name}");
        let status = command.stdout(file).status();
        let status =
            status.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        eprintln!("==> {name} took {} s", start.elapsed().as_secs());
        let json = fs::read(&path)?;
        if json.is_empty() {
            fs::remove_file(&path)?;
            return Ok(Outcome { report: None, has_failed: true });
        }
        // A report that cannot be read fails this benchmark, and lets the others run.
        let report = serde_json::from_slice(&json)
            .inspect_err(|error| eprintln!("weft: cannot read {}: {error}", path.display()));
        Ok(Outcome { has_failed: !status.success() || report.is_err(), report: report.ok() })
    }
}

/// Whether this command can be run, and succeeds.
pub fn succeeds(program: &str, arguments: &[&str]) -> bool {
    Command::new(program).args(arguments).output().is_ok_and(|output| output.status.success())
}
