//! The plain `weft bench`: plugins beside each other and beside a bare socket.
//!
//! Each contestant has a pair of processes of its own, since plugins load libfabric, set variables
//! and start threads. A run is a number of rounds. In each round, every contestant makes one short
//! burst of every [`Test`] while the others sleep. Ratios are taken within a round, so that the
//! machine's drift cancels.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use serde_json::json;
use weft_host::Version;

use super::common::{Common, print, progress_bar};
use super::hosts::{Hosts, Meeting};
use super::lineup::{Entrant, Lineup, SOCKET};
use super::plan::{Measure, Place, Plan, Test};
use super::rank::{self, Cost, Identity, Job, Times, Turn};
use super::report::{Kind, Metric, Profile, Report, Row, Series};
use super::simulator;
use crate::ranks::Crew;

/// The report names a contestant that uses more than this share of a core between its turns.
const RESTLESS_SHARE: f64 = 0.1;
/// A shorter sleep is not counted. No other contestant ran during it, and its CPU time is mostly
/// the cost of waking.
const LEAST_REST_US: f64 = 5000.0;

#[derive(clap::Args)]
#[group(id = "race")]
pub struct Options {
    #[command(flatten)]
    common: Common,
    /// Also draw the figures in this file
    #[arg(long, value_name = "PATH")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    lineup: Lineup,
    /// The version of the plugins' table to drive, 6 to 12
    #[arg(long, value_name = "N", default_value = "11")]
    table: Version,
    #[command(flatten, next_help_heading = "What to measure")]
    plan: Plan,
    #[command(flatten, next_help_heading = "Between two hosts")]
    meeting: Meeting,
}

struct Race<'a> {
    options: &'a Options,
    hosts: &'a Hosts,
    /// The plugins, and then the bare socket if the buffers are in host memory.
    runners: Vec<Runner>,
    /// How many of the runners are plugins.
    plugins: usize,
    counts_operations: bool,
    bar: ProgressBar,
    /// How many bursts there have been.
    serial: u64,
    /// The lines of log that have been shown. Many processes print the same line, which is shown
    /// once.
    shown: HashSet<String>,
}

struct Runner {
    profile: Profile,
    rest_us: f64,
    rest_cpu_us: f64,
}

/// One contestant's processes.
struct Team {
    runner: usize,
    crew: Crew,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { common, plan, .. } = options;
    ensure!(!plan.flush || plan.buffers == Place::Gpu, "--flush needs --buffers gpu");
    let entrants = options.lineup.entrants(common)?;
    let mut terms = serde_json::to_value(plan)?;
    terms["table"] = json!(options.table as u8);
    terms["rounds"] = json!(common.rounds);
    terms["peer"] = entrants[1..].iter().map(|entrant| &*entrant.name).collect();
    let hosts = Hosts::meet(&options.meeting, terms, common.patience())?;
    let report = hosts.part(measure(options, entrants, &hosts))?;
    if hosts.is_listening() {
        eprintln!("Every byte arrived intact. The connecting side has the figures.");
        return Ok(());
    }
    print(&report, common.json)?;
    options.svg.as_ref().map_or(Ok(()), |path| report.plot().save(path))
}

/// On the listening host, the report has no rows.
fn measure(options: &Options, entrants: Vec<Entrant>, hosts: &Hosts) -> Result<Report> {
    let (plan, plugins) = (&options.plan, entrants.len());
    let mut runners: Vec<_> =
        entrants.into_iter().map(|it| Runner::new(it.name, Some(it.path), it.env)).collect();
    if plan.buffers == Place::Host {
        runners.push(Runner::new(SOCKET.into(), None, BTreeMap::new()));
    }
    // The simulator counts for a whole network, so two commands could not tell their operations
    // apart.
    let counting = simulator::profile().filter(|_| hosts.count() == 1);
    let counting = counting.map(|_| simulator::nic_operations());
    let mut race = Race {
        options,
        hosts,
        runners,
        plugins,
        counts_operations: matches!(counting, Some(Ok(_))),
        bar: progress_bar(0),
        serial: 0,
        shown: HashSet::new(),
    };
    let heats = plan.heats();
    let turns = heats.iter().flatten().map(|test| race.field(test)).sum::<usize>();
    let setups = plan.setup_rounds() * plugins * plan.checkpoints().len();
    race.bar.set_length((turns * (usize::from(options.common.rounds) + 1) + setups) as u64);

    let mut results = Vec::new();
    for heat in &heats {
        results.extend(race.run_heat(heat)?);
    }
    results.extend(race.time_setup()?);
    let mut notes: Vec<_> = race.runners.iter().filter_map(Runner::complaint).collect();
    if let Some(Err(reason)) = counting {
        notes.push(format!("NIC operations were not counted: {reason:#}"));
    }
    Ok(Report {
        table: options.table as u8,
        buffers: plan.buffers,
        hosts: hosts.count(),
        simulator: simulator::profile(),
        notes,
        contestants: race.runners.into_iter().map(|runner| runner.profile).collect(),
        results,
    })
}

impl Race<'_> {
    /// How many of the runners take part in `test`.
    fn field(&self, test: &Test) -> usize {
        if test.measure == Measure::Idle { self.plugins } else { self.runners.len() }
    }

    fn run_heat(&mut self, tests: &[Test]) -> Result<Vec<Row>> {
        let field = self.field(&tests[0]);
        // Tests that need the same connections share their processes.
        let (mut teams, mut turns) = (Vec::new(), Vec::new());
        for group in tests.chunk_by(|a, b| a.connections == b.connections) {
            turns.extend(
                group.iter().map(|test| (test, teams.len(), vec![Series::default(); field])),
            );
            for runner in 0..field {
                teams.push(self.start(runner, group)?);
            }
        }
        for team in &mut teams {
            let identity = team.crew.answer().with_context(|| self.blame(team.runner))?;
            self.runners[team.runner].profile.identity = identity;
        }
        for round in 0..=usize::from(self.options.common.rounds) {
            for (test, first, series) in &mut turns {
                for runner in order(field, round) {
                    let burst = self.burst(&mut teams[*first + runner], test)?;
                    if round > 0 {
                        series[runner].extend(burst);
                    }
                }
            }
        }
        self.dismiss(teams)?;
        let rows = turns.into_iter().map(|(test, _, series)| (Kind::of(test), series));
        Ok(self.rows(rows.collect()))
    }

    fn burst(&mut self, team: &mut Team, test: &Test) -> Result<Series> {
        let name = self.name(team.runner);
        self.bar.set_message(format!("{}: {name}", Kind::of(test)));
        let counts = self.counts_operations && team.runner < self.plugins;
        let operations = || counts.then(simulator::nic_operations).transpose();
        self.serial += 1;
        let before = operations()?;
        let times: Times = team
            .crew
            .ask(&Turn { test: *test, serial: self.serial })
            .with_context(|| self.blame(team.runner))?;
        let messages = test.messages * if test.is_ping_pong() { 2 } else { 1 };
        let each = before.zip(operations()?).map(|(from, to)| (to - from) as f64 / messages as f64);

        if times.rest_us >= LEAST_REST_US {
            let runner = &mut self.runners[team.runner];
            runner.rest_us += times.rest_us;
            runner.rest_cpu_us += times.rest_cpu_us;
        }
        self.bar.inc(1);
        Ok(Series { rounds: vec![times.samples_us], nic_operations: Vec::from_iter(each) })
    }

    /// Each round has new processes, since an allocator keeps the memory that it is given back.
    fn time_setup(&mut self) -> Result<Vec<Row>> {
        let plan = &self.options.plan;
        if plan.setup_rounds() == 0 {
            return Ok(Vec::new());
        }
        let checkpoints = plan.checkpoints();
        let empty = vec![Series::default(); self.plugins];
        let mut times = vec![empty; 1 + checkpoints.len()];
        let mut memories = times.clone();
        for round in 0..plan.setup_rounds() {
            for runner in order(self.plugins, round) {
                let costs =
                    self.set_up(runner, &checkpoints).with_context(|| self.blame(runner))?;
                for (row, cost) in costs.into_iter().enumerate() {
                    times[row][runner].rounds.push(vec![cost.time_us]);
                    memories[row][runner].rounds.push(vec![cost.memory_kib]);
                }
            }
        }
        let start = |metric, series| self.rows(vec![(Kind::setup(metric, 1), series)]);
        let mut rows = start(Metric::StartTime, times.remove(0));
        rows.extend(start(Metric::StartMemory, memories.remove(0)));
        for (metric, series) in [(Metric::SetupTime, times), (Metric::SetupMemory, memories)] {
            let kinds = checkpoints.iter().map(|&pairs| Kind::setup(metric, pairs));
            rows.extend(self.rows(kinds.zip(series).collect()));
        }
        Ok(rows)
    }

    /// Returns the cost of starting, and then for each checkpoint the cost per pair up to it.
    fn set_up(&mut self, runner: usize, checkpoints: &[usize]) -> Result<Vec<Cost>> {
        let mut team = self.start(runner, &[])?;
        let (identity, start): (Identity, Cost) = team.crew.answer()?;
        self.runners[runner].profile.identity = identity;
        let mut costs = vec![start];
        let (mut made, mut time_us, mut memory_kib) = (0, 0.0, 0.0);
        for &pairs in checkpoints {
            let kind = Kind::setup(Metric::SetupTime, pairs);
            self.bar.set_message(format!("{kind}: {}", self.name(runner)));
            let cost: Cost = team.crew.ask(&(pairs - made))?;
            (made, time_us, memory_kib) =
                (pairs, time_us + cost.time_us, memory_kib + cost.memory_kib);
            // A few pairs may fit in pages that are resident already, and a ratio must not divide
            // by zero.
            let [time_us, memory_kib] =
                [time_us, memory_kib.max(1.0)].map(|sum| sum / pairs as f64);
            costs.push(Cost { time_us, memory_kib });
            self.bar.inc(1);
        }
        self.dismiss(vec![team])?;
        Ok(costs)
    }

    fn start(&self, runner: usize, tests: &[Test]) -> Result<Team> {
        let Options { common, plan, table, .. } = self.options;
        let profile = &self.runners[runner].profile;
        self.bar.set_message(format!("starting {}", profile.name));
        let job = Job {
            plugin: profile.path.clone(),
            table: *table as u8,
            device: common.device,
            buffers: plan.buffers,
            flush: plan.flush,
            verbose: common.verbose,
            tests: tests.to_vec(),
        };
        let (seats, patience) = (self.hosts.seats()?, common.patience());
        let crew = Crew::start(rank::COMMAND, &job, seats, patience, |_, command| {
            command.envs(&profile.env);
        })?;
        Ok(Team { runner, crew: crew.heeding(self.hosts.alarm()) })
    }

    fn dismiss(&mut self, teams: Vec<Team>) -> Result<()> {
        for Team { runner, crew } in teams {
            let name = self.name(runner);
            let ranks =
                crew.finish::<()>().with_context(|| format!("closing contestant {name}"))?;
            for line in ranks.iter().flat_map(|rank| self.options.common.log_of(rank)) {
                let line = format!("{name} {line}");
                if self.shown.insert(line.clone()) || self.options.common.verbose {
                    self.bar.suspend(|| eprintln!("{line}"));
                }
            }
        }
        Ok(())
    }

    fn rows(&self, measured: Vec<(Kind, Vec<Series>)>) -> Vec<Row> {
        if self.hosts.is_listening() {
            return Vec::new();
        }
        let names: Vec<_> = (0..self.runners.len()).map(|runner| self.name(runner)).collect();
        let first = &measured[0].1;
        let rows = measured.iter().enumerate().map(|(index, (kind, series))| {
            Row::new(*kind, &names, series, (index > 0 && kind.grows()).then_some(first.as_slice()))
        });
        rows.collect()
    }

    fn blame(&self, runner: usize) -> String {
        format!("contestant {}", self.name(runner))
    }

    fn name(&self, runner: usize) -> String {
        self.runners[runner].profile.name.clone()
    }
}

/// The order of the contestants in a round. Each goes first in turn, and the direction alternates,
/// so that no contestant always follows the same other.
fn order(field: usize, round: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..field).collect();
    order.rotate_left(round / 2 % field);
    if round % 2 == 1 {
        order.reverse();
    }
    order
}

impl Runner {
    fn new(name: String, path: Option<PathBuf>, env: BTreeMap<String, String>) -> Self {
        let profile = Profile { name, path, env, identity: Identity::default() };
        Self { profile, rest_us: 0.0, rest_cpu_us: 0.0 }
    }

    fn complaint(&self) -> Option<String> {
        let (name, share) = (&self.profile.name, self.rest_cpu_us / self.rest_us);
        (share > RESTLESS_SHARE).then(|| {
            let percent = 100.0 * share;
            format!("{name} took {percent:.0}% of a core between its turns, which may have slowed the others.")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn six_rounds_of_three_have_every_order() {
        let orders: HashSet<_> = (0..6).map(|round| order(3, round)).collect();
        assert_eq!(orders.len(), 6);
    }
}
