//! `weft bench instructions`: what each plugin itself executes, counted by callgrind.
//!
//! Each plugin has a process, in which one thread drives both ends. In an EFA rig's fast mode a
//! poll then finds all that was posted before it, so no waiting is counted and the counts repeat.

mod callgrind;
pub mod child;
mod drive;
mod report;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, fs};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use super::lineup::{Entrant, Lineup};
use super::{Common, simulator};
use crate::size::Size;
use callgrind::Count;
use child::Child;
use report::{Figure, Report};

/// Messages, or idle tests, in a round.
const ROUND_EVENTS: usize = 32;

#[derive(clap::Args)]
#[command(mut_arg("rounds", |arg| arg.default_value("4").help("Rounds of 32 messages to count")))]
pub struct Options {
    /// Sizes of message
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "8,128K,1M")]
    sizes: Vec<Size>,
    /// Where the buffers are
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "host,gpu")]
    buffers: Vec<Place>,
    /// Receives that are posted ahead
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=32))]
    window: u8,
    /// Keep callgrind's file for each plugin and case in this folder, for callgrind_annotate
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    #[command(flatten)]
    lineup: Lineup,
    #[command(flatten)]
    common: Common,
    /// Be the process that runs under callgrind
    #[arg(long, hide = true)]
    child: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Host,
    Gpu,
}

/// One row of the result.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Case {
    #[serde(rename = "buffers")]
    place: Place,
    /// `None` for an idle `test`.
    #[serde(rename = "bytes")]
    size: Option<Size>,
}

/// What a child is to do.
#[derive(Serialize, Deserialize)]
struct Job {
    plugin: PathBuf,
    device: u16,
    window: usize,
    /// Messages, or idle tests, in each case.
    events: usize,
    cases: Vec<Case>,
}

/// How often the plugin was called.
#[derive(Default, Serialize, Deserialize)]
struct Calls {
    isend: f64,
    irecv: f64,
    test: f64,
}

pub fn run(options: &Options) -> Result<()> {
    if options.child {
        return child::serve(drive::run);
    }
    let profile = simulator::profile().context(
        "counts repeat only on an EFA rig: run this under `scripts/on-sim` or `scripts/on-device`",
    )?;
    let entrants = options.lineup.entrants(&options.common)?;
    if let Some(folder) = &options.keep {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let mut columns = Vec::new();
    for entrant in &entrants {
        columns.push(options.count(entrant).with_context(|| entrant.name.clone())?);
    }
    let job = options.job(&entrants[0]);
    options.common.print(&Report::new(profile, &job, entrants, columns))
}

impl Options {
    fn job(&self, entrant: &Entrant) -> Job {
        let sized = |&place| self.sizes.iter().map(move |&size| Case { place, size: Some(size) });
        let idle = Case { place: Place::Host, size: None };
        Job {
            plugin: entrant.path.clone(),
            device: self.common.device,
            window: self.window.into(),
            events: usize::from(self.common.rounds) * ROUND_EVENTS,
            cases: self.buffers.iter().flat_map(sized).chain([idle]).collect(),
        }
    }

    /// The figures of one plugin, by case.
    fn count(&self, entrant: &Entrant) -> Result<Vec<Figure>> {
        let folder = tempfile::tempdir()?;
        let out = folder.path().join("callgrind");
        let mut command = callgrind::command(&env::current_exe()?, &out);
        command.args(["bench", "instructions", "--child"]);
        command.env("EFA_SIM_FAST", "1").envs(&entrant.env);
        let mut child = Child::spawn(command).context("cannot start valgrind; is it installed?")?;
        let figures = self.follow(&mut child, entrant, &out);
        let figures = figures.map_err(|error| anyhow!(child.explain(&error)))?;
        let is_shown = |line: &&String| self.common.verbose || !line.starts_with("INFO ");
        for line in child.log.iter().filter(is_shown) {
            eprintln!("[{}] {line}", entrant.name);
        }
        Ok(figures)
    }

    fn follow(&self, child: &mut Child, entrant: &Entrant, out: &Path) -> Result<Vec<Figure>> {
        let (job, patience) = (self.job(entrant), Duration::from_secs(self.common.timeout.into()));
        child.ask::<()>(&job, patience)?;
        // Each case runs once to warm up before any is counted.
        job.cases.iter().try_for_each(|case| child.ask(case, patience))?;
        let mut figures = Vec::new();
        for (index, case) in job.cases.iter().enumerate() {
            let calls = child.ask(case, patience)?;
            let path = out.with_extension((index + 1).to_string());
            let dump = fs::read(&path).context("callgrind wrote no counts")?;
            let count = Count::read(&String::from_utf8_lossy(&dump), &job.plugin, job.events);
            ensure!(count.own > 0.0, "callgrind saw nothing run in {}", job.plugin.display());
            if let Some(folder) = &self.keep {
                let kept = folder.join(format!("{}-{}.callgrind", entrant.name, case.file_name()));
                fs::write(&kept, dump)
                    .with_context(|| format!("cannot write {}", kept.display()))?;
            }
            figures.push(Figure { name: entrant.name.clone(), count, calls, ratio: None });
        }
        Ok(figures)
    }
}

impl Case {
    fn file_name(&self) -> String {
        match (self.size, self.place) {
            (None, _) => "idle".into(),
            (Some(size), Place::Host) => format!("host-{}", size.0),
            (Some(size), Place::Gpu) => format!("gpu-{}", size.0),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.size, self.place) {
            (None, _) => write!(f, "idle test"),
            (Some(size), Place::Host) => write!(f, "{size}, host"),
            (Some(size), Place::Gpu) => write!(f, "{size}, GPU"),
        }
    }
}

impl Calls {
    fn per(self, events: usize) -> Self {
        let [isend, irecv, test] = [self.isend, self.irecv, self.test].map(|n| n / events as f64);
        Self { isend, irecv, test }
    }
}
