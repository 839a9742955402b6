//! `weft bench instructions`: the instructions of each plugin and of libfabric beneath it, counted
//! by callgrind.
//!
//! Each plugin has a process for each pattern, in which one thread drives every end. The NICs of an
//! EFA rig move only when that thread says so. So each call finds the same state in every run.

mod bare;
mod callgrind;
mod count;
mod drive;
mod floor;
mod job;
mod proxy;
mod puts;
pub mod report;
mod scene;
mod single;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ValueEnum, value_parser};

use super::common::{Common, print};
use super::lineup::{Entrant, Lineup};
use super::pipes::Setup;
use super::plan::Place;
use super::simulator;
use crate::child::{self, Child};
use crate::size::Size;
use count::Count;
pub use floor::Errand;
pub use job::Pattern;
use job::{Job, Tally};
use report::{Figure, Report};

/// How many turns of NCCL's loop a trip takes by default. A turn of the all-to-all makes 16 times
/// as many calls as a turn of the ring.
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
    /// The number of peers in the all-to-all
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u8).range(1..=96))]
    fan_out: u8,
    /// The turns of NCCL's loop that a one-way trip takes [default: 8, and 2 in the all-to-all]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    trip_turns: Option<u8>,
    /// Keep callgrind's file for each plugin and case in this folder, for callgrind_annotate
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Also draw the figures in this file
    #[arg(long, value_name = "PATH")]
    svg: Option<PathBuf>,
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
        match pattern {
            Pattern::Floor => report.floor = Some(options.count_floor(&entrants[0])?),
            _ => options.race(pattern, &entrants, &mut report)?,
        }
    }
    print(&report, options.common.json)?;
    options.svg.as_ref().map_or(Ok(()), |path| report.plot().save(path))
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
        let has = |pattern| self.patterns.contains(pattern);
        let is_needed =
            |pattern| has(pattern) || (*pattern == Pattern::Single && has(&Pattern::Gin));
        Ok(Pattern::value_variants().iter().filter(|it| is_needed(it)).copied().collect())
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

    fn race(&self, pattern: Pattern, entrants: &[Entrant], report: &mut Report) -> Result<()> {
        let mut columns = Vec::new();
        for entrant in entrants {
            let (job, name) = (self.job(pattern, entrant), &entrant.name);
            let is_optional = pattern == Pattern::Gin && !columns.is_empty();
            let follow = |child: &mut Child, out: &Path| {
                match child.ask(&job, self.common.patience()) {
                    Ok(()) => return self.count(child, &job, name, out).map(Some),
                    // A peer may have no GIN, or one that needs what this machine lacks.
                    Err(error) if is_optional => {
                        let log = child.log();
                        let warning = log.iter().find_map(|it| it.strip_prefix("WARN "));
                        let reason = warning.map_or(format!("{error:#}"), String::from);
                        report.notes.push(format!("{name} cannot run GIN here: {reason}"));
                    }
                    Err(error) => return Err(error),
                }
                Ok(None)
            };
            columns.extend(self.under_callgrind(entrant, follow).with_context(|| name.clone())?);
        }
        report.add(&self.job(pattern, &entrants[0]), columns);
        Ok(())
    }

    /// Starts a child under callgrind with the variables of `entrant`. `follow` is given the child,
    /// and the path with which the names of its dumps start.
    fn under_callgrind<T>(
        &self,
        entrant: &Entrant,
        follow: impl FnOnce(&mut Child, &Path) -> Result<T>,
    ) -> Result<T> {
        let folder = tempfile::tempdir()?;
        let out = folder.path().join("callgrind");
        let mut command = callgrind::command(&env::current_exe()?, &out);
        command.args(["bench", "instructions", "--child"]);
        command.env("EFA_SIM_FAST", "1").envs(&entrant.env);
        let mut child = Child::spawn(command).context("cannot start valgrind; is it installed?")?;
        let found = follow(&mut child, &out).map_err(|error| anyhow!(child.explain(&error)))?;
        self.common.show_log(&entrant.name, &child);
        Ok(found)
    }

    /// The figures of one plugin, by case, from a child that has connected for `job`.
    fn count(&self, child: &mut Child, job: &Job, name: &str, out: &Path) -> Result<Vec<Figure>> {
        let (cases, plugin, patience) = (job.cases(), &job.setup.plugin, self.common.patience());
        // Each case runs once to warm up before any is counted.
        cases.iter().try_for_each(|case| child.ask(case, patience))?;
        let mut figures = Vec::new();
        for (index, case) in cases.iter().enumerate() {
            let tally: Tally = child.ask(case, patience)?;
            let dump = self.read_dump(out, index, &format!("{name}-{}", case.file_name()))?;
            let count = Count::read(&dump, plugin, tally.events);
            ensure!(count.own > 0.0, "callgrind saw nothing run in {}", plugin.display());
            figures.push(Figure::new(name, count, &tally));
        }
        Ok(figures)
    }

    fn count_floor(&self, entrant: &Entrant) -> Result<BTreeMap<Errand, f64>> {
        let (job, program) = (self.job(Pattern::Floor, entrant), env::current_exe()?);
        let follow = |child: &mut Child, out: &Path| {
            child.ask::<()>(&job, self.common.patience())?;
            let count = |(index, errand): (usize, Errand)| {
                let dump = self.read_dump(out, index, &format!("floor-{}", errand.name()))?;
                Ok((errand, Count::read(&dump, &program, floor::EVENTS).libfabric))
            };
            Errand::ALL.into_iter().enumerate().map(count).collect()
        };
        self.under_callgrind(entrant, follow).context("the floor")
    }

    /// Reads the dump with that `index`, and keeps a copy under `name` if the user has asked for
    /// that.
    fn read_dump(&self, out: &Path, index: usize, name: &str) -> Result<String> {
        let path = out.with_extension((index + 1).to_string());
        let dump = fs::read(path).context("callgrind wrote no counts")?;
        if let Some(folder) = &self.keep {
            let kept = folder.join(format!("{name}.callgrind"));
            fs::write(&kept, &dump).with_context(|| format!("cannot write {}", kept.display()))?;
        }
        Ok(String::from_utf8_lossy(&dump).into_owned())
    }
}
