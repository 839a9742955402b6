//! `weft bench instructions`: what each plugin executes, and libfabric for it, counted by callgrind.
//!
//! Each plugin has a process for each pattern, in which one thread drives every end. The NICs of an
//! EFA rig move only when that thread says so, so that what each call finds repeats.

mod callgrind;
mod count;
mod drive;
mod job;
mod proxy;
mod report;
mod single;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;

use super::child::{self, Child};
use super::lineup::{Entrant, Lineup};
use super::pipes::{Place, Setup};
use super::{Common, simulator};
use crate::size::Size;
use count::Count;
use job::{Job, Pattern, Tally};
use report::{Figure, Report};

/// The default turns of a trip. A turn of the all-to-all has 16 times the calls of the ring's.
const RING_TRIP_TURNS: u8 = 8;
const ALL_TO_ALL_TRIP_TURNS: u8 = 2;

#[derive(clap::Args)]
#[command(mut_arg("timeout", |arg| arg.default_value("300")))]
#[command(mut_arg("rounds", |arg| arg.default_value("4").help("Rounds of 32 or 64 messages to count")))]
pub struct Options {
    /// The orders of calls to count [default: single, and on the emulated device ring]
    #[arg(long, value_delimiter = ',', num_args = 1..)]
    patterns: Vec<Pattern>,
    /// Sizes of message
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "8,128K,1M")]
    sizes: Vec<Size>,
    /// Where the buffers are
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "host,gpu")]
    buffers: Vec<Place>,
    /// Receives that are posted ahead of a single message
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=32))]
    window: u8,
    /// The peers of the all-to-all
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u8).range(1..=96))]
    fan_out: u8,
    /// The turns of NCCL's loop that a one-way trip takes [default: 8, and 2 in the all-to-all]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    trip_turns: Option<u8>,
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

pub fn run(options: &Options) -> Result<()> {
    if options.child {
        return child::serve(drive::run);
    }
    let profile = simulator::profile().context(
        "counts repeat only on an EFA rig: run this under `scripts/on-sim` or `scripts/on-device`",
    )?;
    let (patterns, entrants) = (options.patterns()?, options.lineup.entrants(&options.common)?);
    if let Some(folder) = &options.keep {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let mut report = Report::new(profile, options.window.into(), entrants.clone());
    for pattern in patterns {
        let mut columns = Vec::new();
        for entrant in &entrants {
            let job = options.job(pattern, entrant);
            columns.push(options.count(&job, entrant).with_context(|| entrant.name.clone())?);
        }
        report.add(&options.job(pattern, &entrants[0]), columns);
    }
    options.common.print(&report)
}

impl Options {
    fn patterns(&self) -> Result<Vec<Pattern>> {
        let is_device = simulator::is_device();
        if self.patterns.is_empty() {
            return Ok([Pattern::Single]
                .into_iter()
                .chain(is_device.then_some(Pattern::Ring))
                .collect());
        }
        for &pattern in &self.patterns {
            ensure!(
                is_device || pattern == Pattern::Single,
                "the pattern {pattern} needs the emulated device: run this under `scripts/on-device`"
            );
        }
        Ok(self.patterns.clone())
    }

    fn job(&self, pattern: Pattern, entrant: &Entrant) -> Job {
        let usual_turns =
            if pattern == Pattern::AllToAll { ALL_TO_ALL_TRIP_TURNS } else { RING_TRIP_TURNS };
        Job {
            setup: Setup {
                plugin: entrant.path.clone(),
                device: self.common.device,
                places: self.buffers.clone(),
                sizes: self.sizes.clone(),
            },
            pattern,
            rounds: self.common.rounds.into(),
            window: self.window.into(),
            peers: self.fan_out.into(),
            trip_turns: self.trip_turns.unwrap_or(usual_turns),
        }
    }

    /// The figures of one plugin, by case.
    fn count(&self, job: &Job, entrant: &Entrant) -> Result<Vec<Figure>> {
        let folder = tempfile::tempdir()?;
        let out = folder.path().join("callgrind");
        let mut command = callgrind::command(&env::current_exe()?, &out);
        command.args(["bench", "instructions", "--child"]);
        command.env("EFA_SIM_FAST", "1").envs(&entrant.env);
        let mut child = Child::spawn(command).context("cannot start valgrind; is it installed?")?;
        let figures = self.follow(&mut child, job, &entrant.name, &out);
        let figures = figures.map_err(|error| anyhow!(child.explain(&error)))?;
        self.common.show_log(&entrant.name, &child);
        Ok(figures)
    }

    fn follow(&self, child: &mut Child, job: &Job, name: &str, out: &Path) -> Result<Vec<Figure>> {
        let (cases, plugin, patience) = (job.cases(), &job.setup.plugin, self.common.patience());
        child.ask::<()>(job, patience)?;
        // Each case runs once to warm up before any is counted.
        cases.iter().try_for_each(|case| child.ask(case, patience))?;
        let mut figures = Vec::new();
        for (index, case) in cases.iter().enumerate() {
            let tally: Tally = child.ask(case, patience)?;
            let path = out.with_extension((index + 1).to_string());
            let dump = fs::read(&path).context("callgrind wrote no counts")?;
            let count = Count::read(&String::from_utf8_lossy(&dump), plugin, tally.events);
            ensure!(count.own > 0.0, "callgrind saw nothing run in {}", plugin.display());
            if let Some(folder) = &self.keep {
                let kept = folder.join(format!("{name}-{}.callgrind", case.file_name()));
                fs::write(&kept, dump)
                    .with_context(|| format!("cannot write {}", kept.display()))?;
            }
            figures.push(Figure::new(name, count, &tally));
        }
        Ok(figures)
    }
}
