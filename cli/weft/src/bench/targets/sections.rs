//! What each section runs, and on which rig.

use std::path::PathBuf;
use std::process::Command;
use std::{fs, mem};

use anyhow::Result;
use clap::ValueEnum;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::de::DeserializeOwned;

use super::line::{Line, Sheet};
use super::runner::{Outcome, Rig, Runner, succeeds};
use super::{counts, times};
use crate::bench::lineup::Entrant;
use crate::bench::{instructions, nccl, report};

const PROFILES: [&str; 2] = ["p5", "p5en"];
const ON_DEVICE: &str = "on the real provider over the emulated device";
const NO_CLAIM: &str = "No figure of the simulator's is a claim about EFA hardware.";
const STAND_IN: &str = "The CUDA driver is a stand-in, so these times say nothing about a GPU.";

/// The sections run, and are printed, in this order.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Section {
    /// Instructions on the real efa provider, with libfabric's share and its floor
    Device,
    /// Doorbells and one-way trips on the real efa provider
    Trips,
    /// Latency, streaming and set-up on two cores, and on all cores if there are more
    Tcp,
    /// GIN's puts beside send and receive, on tcp
    Gin,
    /// Real NCCL's all-reduce. It needs a GPU
    Nccl,
    /// The memory, descriptors and threads of PyTorch with 37 groups. It needs a GPU
    Footprint,
    /// The plugin's own instructions on the simulator
    Instructions,
    /// Latency and NIC operations on the simulator
    Simulator,
    /// The plugin against itself, with 10,000 connections
    Scale,
}

/// What the sections are run with.
pub struct Setup {
    pub runner: Runner,
    /// The plugin under test, and then its peers.
    pub entrants: Vec<Entrant>,
    /// The first peer on `tcp;ofi_rxm`, for the nccl section.
    pub rxm: Option<Entrant>,
    pub rounds: Option<u16>,
    pub nccl: Option<PathBuf>,
    pub libfabric: Option<PathBuf>,
}

/// What the sections have given so far.
#[derive(Default)]
pub struct Results {
    pub sheets: Vec<Sheet>,
    /// What was left out for want of something, with the reason.
    pub skipped: Vec<String>,
    /// The contestants that cannot run here, with the reason. They are no failure.
    pub unable: Vec<String>,
    /// The names of the benchmarks that failed.
    pub failed: Vec<String>,
}

impl Results {
    /// Starts the table to which [`Self::add`] adds.
    fn begin(&mut self, title: impl Into<String>) {
        self.sheets.push(Sheet { title: title.into(), lines: Vec::new(), notes: [].into() });
    }

    fn add(&mut self, lines: Vec<Line>, notes: impl IntoIterator<Item = String>) {
        let sheet = self.sheets.last_mut().expect("a section begins with its title");
        sheet.lines.extend(lines);
        sheet.notes.extend(notes);
    }
}

/// A section that is being run.
struct Run<'a> {
    setup: &'a Setup,
    results: &'a mut Results,
}

impl Section {
    pub fn run(self, setup: &Setup, results: &mut Results) -> Result<()> {
        if let Some(missing) = self.missing() {
            let name = self.to_possible_value().expect("no section is hidden");
            results.skipped.push(format!("{}: there is no {missing}", name.get_name()));
            return Ok(());
        }
        let mut run = Run { setup, results };
        match self {
            Self::Device => run.device(),
            Self::Trips => run.trips(),
            Self::Tcp => run.tcp(),
            Self::Gin => run.gin(),
            Self::Nccl => run.nccl(),
            Self::Footprint => run.footprint(),
            Self::Instructions => run.instructions(),
            Self::Simulator => run.simulator(),
            Self::Scale => run.scale(),
        }
    }

    /// What the section needs and this machine lacks.
    fn missing(self) -> Option<&'static str> {
        match self {
            Self::Device | Self::Instructions if !succeeds("valgrind", &["--version"]) => {
                Some("valgrind")
            }
            Self::Nccl | Self::Footprint if !succeeds("nvidia-smi", &["--list-gpus"]) => {
                Some("GPU")
            }
            Self::Footprint if !succeeds("python3", &["-c", "import torch"]) => {
                Some("PyTorch for python3")
            }
            _ => None,
        }
    }
}

impl Setup {
    /// Like [`Runner::command`], with the user's number of rounds or else the section's own.
    fn command(&self, rig: Rig, words: &str, rounds: u16, entrants: &[Entrant]) -> Command {
        let mut command = self.runner.command(rig, words, entrants);
        command.arg(format!("--rounds={}", self.rounds.unwrap_or(rounds)));
        command
    }

    fn svg(&self, name: &str) -> PathBuf {
        self.runner.out.join(format!("{name}.svg"))
    }

    fn has_cuda_in_libfabric(&self) -> bool {
        let library = self.libfabric.as_ref().and_then(|path| fs::read(path).ok());
        library.is_some_and(|it| String::from_utf8_lossy(&it).contains("cuPointerGetAttribute"))
    }
}

impl Run<'_> {
    fn device(&mut self) -> Result<()> {
        let (setup, (buffers, entrants)) = (self.setup, self.enter_on_device("device"));
        self.results.begin(format!("Instructions per message, plugin plus libfabric, {ON_DEVICE}"));
        let words = format!("instructions {buffers} --patterns=single,ring,all-to-all,gin,floor");
        for profile in PROFILES {
            let name = format!("device-{profile}");
            let mut command = setup.command(Rig::Device(profile), &words, 4, &entrants);
            command.arg("--svg").arg(setup.svg(&name));
            command.arg("--keep").arg(setup.runner.out.join(format!("profiles-{profile}")));
            if let Some(report) = self.measure::<instructions::report::Report>(&name, command)? {
                self.results.add(counts::device(&report), report.notes);
            }
        }
        Ok(())
    }

    fn trips(&mut self) -> Result<()> {
        let (buffers, entrants) = self.enter_on_device("trips");
        self.results.begin(format!("One-way trips and doorbells per message, {ON_DEVICE}"));
        let words = format!("trips {buffers}");
        for profile in PROFILES.into_iter().chain(["p4d"]) {
            let command = self.setup.command(Rig::Device(profile), &words, 64, &entrants);
            if let Some(report) = self.measure(&format!("trips-{profile}"), command)? {
                self.results.add(counts::trips(&report), []);
            }
        }
        Ok(())
    }

    /// The option for the buffers, and the contestants, that the real provider can take.
    fn enter_on_device(&mut self, section: &str) -> (&'static str, Vec<Entrant>) {
        let entrants = &self.setup.entrants;
        if self.setup.has_cuda_in_libfabric() {
            return ("--buffers=gpu", entrants.clone());
        }
        let what = if entrants.len() > 1 { "GPU buffers and the peers" } else { "GPU buffers" };
        let reason = "WEFT_LIBFABRIC names no libfabric with CUDA";
        self.results.unable.push(format!("{what}, in {section}: {reason}"));
        let mut weft = entrants[0].clone();
        weft.env.entry("WEFT_DISABLE_GDR_REQUIRED_CHECK".into()).or_insert("1".into());
        ("--buffers=host", vec![weft])
    }

    /// With more than two cores Weft gives its rails threads, so both cases are measured.
    fn tcp(&mut self) -> Result<()> {
        const TITLE: &str = "tcp on loopback, through the v11 table";
        let (setup, allowed) = (self.setup, sched_getaffinity(None)?);
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let two = cores.take(2).map(|core| core.to_string()).collect::<Vec<_>>().join(",");
        let on_two = ("tcp", Rig::TcpOn(&two), "on two cores: time per message, and set-up");
        let on_all = (allowed.count() > 2).then_some(("cores", Rig::Tcp, "on all cores"));
        for (name, rig, place) in [on_two].into_iter().chain(on_all) {
            self.results.begin(format!("{TITLE}, {place}"));
            let words = "--only=latency,ahead,stream,rate,peers,setup";
            let mut command = setup.command(rig, words, 11, &setup.entrants);
            command.arg("--svg").arg(setup.svg(name));
            self.race(name, command, times::tcp)?;
        }
        Ok(())
    }

    fn gin(&mut self) -> Result<()> {
        self.results.begin("GIN's put with a signal, on tcp");
        // This benchmark has only one contestant, and so takes no --env.
        let mut weft = self.setup.entrants[0].clone();
        let variables = mem::take(&mut weft.env);
        let mut command = self.setup.command(Rig::Tcp, "gin --no-gpu", 15, &[weft]);
        command.envs(variables);
        if let Some(report) = self.measure("gin", command)? {
            self.results.add(times::gin(&report), []);
        }
        Ok(())
    }

    fn nccl(&mut self) -> Result<()> {
        self.results.begin("Real NCCL's all-reduce on one GPU, over tcp");
        let setup = self.setup;
        let entrants: Vec<_> = setup.entrants.iter().chain(&setup.rxm).cloned().collect();
        let mut command = setup.command(Rig::Tcp, "nccl --socket-threads=1,4", 5, &entrants);
        command.args(setup.nccl.iter().flat_map(|path| ["--nccl".as_ref(), path.as_os_str()]));
        command.arg("--svg").arg(setup.svg("nccl")).env("EFA_SIM_REAL_GPU", "1");
        let Outcome { report, has_failed } = setup.runner.run("nccl", &mut command)?;
        match report.as_ref().filter(|_| setup.rxm.is_some()).and_then(excuse) {
            Some(excuse) => self.results.unable.push(excuse),
            None if has_failed => self.results.failed.push("nccl".into()),
            None => {}
        }
        if let Some(report) = report {
            self.results.add(times::nccl(&report), report.stand_in.then(|| STAND_IN.into()));
        }
        Ok(())
    }

    /// It does not run under `with-peer`, whose stand-in for the CUDA runtime would get PyTorch's calls.
    fn footprint(&mut self) -> Result<()> {
        self.results.begin("One rank of PyTorch, over tcp");
        let setup = self.setup;
        let mut command = setup.runner.command(Rig::Bare, "footprint", &setup.entrants[..1]);
        command.args(setup.nccl.iter().flat_map(|path| ["--nccl".as_ref(), path.as_os_str()]));
        command.envs(setup.libfabric.iter().map(|path| ("WEFT_LIBFABRIC", path)));
        if let Some(report) = self.measure("footprint", command)? {
            self.results.add(counts::footprint(&report), []);
        }
        Ok(())
    }

    fn instructions(&mut self) -> Result<()> {
        self.results.begin(format!("The plugin's own instructions per message. {NO_CLAIM}"));
        for profile in PROFILES {
            let (name, rig) = (format!("instructions-{profile}"), Rig::Simulator(profile));
            let command = self.setup.command(rig, "instructions", 4, &self.setup.entrants);
            if let Some(report) = self.measure::<instructions::report::Report>(&name, command)? {
                self.results.add(counts::instructions(&report), report.notes);
            }
        }
        Ok(())
    }

    fn simulator(&mut self) -> Result<()> {
        const WIRE: [(&str, &str); 2] = [("EFA_SIM_FAST", "1"), ("EFA_SIM_WIRE_US", "10")];
        self.results
            .begin(format!("Latency and NIC operations per message, 10 µs wire. {NO_CLAIM}"));
        let setup = self.setup;
        for profile in PROFILES {
            let rig = Rig::Simulator(profile);
            for buffers in ["host", "gpu"] {
                let name = format!("simulator-{profile}-{buffers}");
                let words = format!("--only=latency --buffers={buffers}");
                let mut command = setup.command(rig, &words, 9, &setup.entrants);
                command.arg("--svg").arg(setup.svg(&name)).envs(WIRE);
                self.race(&name, command, times::simulator)?;
            }
            // Only this run's counts are used, since the simulator takes the time of a copy to move
            // a large message. So one round is enough.
            let words = "--only=stream --buffers=gpu --sizes=8,128K,1M --rounds=1";
            let mut command = setup.runner.command(rig, words, &setup.entrants);
            command.envs(WIRE);
            self.race(&format!("simulator-{profile}-stream"), command, times::simulator)?;
        }
        Ok(())
    }

    /// These targets set the plugin against itself, so the peers stay out.
    fn scale(&mut self) -> Result<()> {
        self.results.begin("Scale, on tcp: Weft against itself");
        let (setup, words) = (self.setup, "--only=idle,setup --connections=1000,10000");
        let mut command = setup.command(Rig::Tcp, words, 31, &setup.entrants[..1]);
        command.arg("--svg").arg(setup.svg("scale"));
        self.race("scale", command, times::scale)
    }

    /// Runs a plain `weft bench`, and adds the lines that `judge` makes of its report.
    fn race(
        &mut self,
        name: &str,
        command: Command,
        judge: fn(&report::Report) -> Vec<Line>,
    ) -> Result<()> {
        if let Some(report) = self.measure(name, command)? {
            self.results.add(judge(&report), report.notes);
        }
        Ok(())
    }

    /// Runs one benchmark, and records it if it fails.
    fn measure<T: DeserializeOwned>(
        &mut self,
        name: &str,
        mut command: Command,
    ) -> Result<Option<T>> {
        let Outcome { report, has_failed } = self.setup.runner.run(name, &mut command)?;
        self.results.failed.extend(has_failed.then(|| name.into()));
        Ok(report)
    }
}

/// Says why the first peer was dropped, if all the other contestants finished. That is no failure,
/// because aws-ofi-nccl often hangs or gives wrong sums at 16 MiB on plain tcp.
fn excuse(report: &nccl::report::Report) -> Option<String> {
    let peer = &report.contestants[1];
    let reason = peer.failure.as_ref()?.lines().next()?;
    (report.dropped().count() == 1)
        .then(|| format!("{} on plain tcp, in nccl, though it ran as rxm: {reason}", peer.name))
}
