//! `weft status`: what jobs have moved and what they wait for, on one host or on all.

mod documents;
mod files;
mod findings;
mod hosts;
mod idle;
pub mod local;
pub mod metrics;
mod prometheus;
pub mod summary;
mod survey;
mod table;
pub mod tags;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::Serialize;
use weft_status::{Error, Format};

use self::findings::Finding;
use self::survey::{Scope, Survey, Unread};
use self::table::{History, Tables};
use crate::cluster;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
#[command(
    mut_group("cluster", |group| group.requires("all_hosts")),
    mut_arg("rendezvous_port", |port| port.help("Meet at this port [default: 2 above MASTER_PORT, or 29502]")),
)]
pub struct Options {
    /// The ids of processes, or files and folders of saved status, with - for stdin [default: every
    /// process on this host that uses Weft]
    #[arg(value_name = "PID|PATH", value_parser = OsStringValueParser::new().try_map(Subject::parse))]
    subjects: Vec<Subject>,
    /// Show the status again at this interval, with the rates of traffic
    #[arg(
        long,
        value_name = "SECONDS",
        value_parser = interval,
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "1"
    )]
    watch: Option<Duration>,
    /// Print everything as JSON. With --watch, each update is one line
    #[arg(long)]
    json: bool,
    /// Print metrics in Prometheus' text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    /// Merge the status of all hosts. Start this once on each host, with srun, mpirun or torchrun
    #[arg(long, conflicts_with_all = ["subjects", "watch"])]
    all_hosts: bool,
    /// How long to wait for the other hosts
    #[arg(long, value_name = "SECONDS", value_parser = interval, default_value = "30")]
    #[arg(requires = "all_hosts")]
    timeout: Duration,
    #[command(flatten)]
    cluster: cluster::Options,
}

#[derive(Clone)]
enum Subject {
    Process(u32),
    Path(PathBuf),
}

impl Subject {
    fn parse(word: OsString) -> Result<Self, &'static str> {
        match word.to_str().filter(|word| word.bytes().all(|byte| byte.is_ascii_digit())) {
            Some(digits) => {
                let pid = digits.parse().ok().filter(|&pid| pid != 0);
                pid.map(Self::Process).ok_or("it is no process id; write a path as ./NAME")
            }
            None => Ok(Self::Path(word.into())),
        }
    }

    fn pid(&self) -> Option<u32> {
        match self {
            Self::Process(pid) => Some(*pid),
            Self::Path(_) => None,
        }
    }

    fn path(&self) -> Option<&Path> {
        match self {
            Self::Process(_) => None,
            Self::Path(path) => Some(path),
        }
    }
}

pub fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("an interval is 0.1 to 86400 seconds")
}

#[derive(Serialize)]
struct Json<'a> {
    format: Format,
    findings: &'a [Finding],
    #[serde(flatten)]
    survey: &'a Survey,
}

pub fn run(options: &Options) -> Result<()> {
    let subjects = || options.subjects.iter();
    let pids = BTreeSet::from_iter(subjects().filter_map(Subject::pid));
    let paths = Vec::from_iter(subjects().filter_map(Subject::path));
    let whole_job = if options.all_hosts {
        hosts::gather(&options.cluster, options.timeout, this_host)?
    } else if paths.is_empty() {
        return follow(options, &pids);
    } else {
        ensure!(
            pids.is_empty(),
            "a process id must stand alone or among other ids; write a path that is a number as ./NUMBER"
        );
        ensure!(options.watch.is_none(), "--watch cannot follow files");
        Some(files::read(&paths)?)
    };
    let Some(survey) = whole_job else { return Ok(()) };
    crate::output::print(render(options, &survey, Scope::Job, &mut History::default())?.as_bytes())
}

fn this_host() -> Result<Survey> {
    let (answers, unread) = local::all(local::PROCFS.as_ref())?;
    let mut survey = Survey::of(answers.into_iter().map(|(snapshot, _)| snapshot).collect());
    survey.unread = unread;
    idle::add_to(&mut survey);
    Ok(survey)
}

/// Reads the processes `pids`. One that cannot be read is a finding, and is an error only if none
/// can be. Gives `None` once all have ended.
fn these_processes(pids: &BTreeSet<u32>, is_first: bool) -> Result<Option<Survey>> {
    let (mut survey, mut ended) = (Survey::default(), 0);
    for (pid, answer) in local::some(pids) {
        match answer {
            Ok(process) => survey.processes.push(process),
            Err(Error::Gone) if !is_first => ended += 1,
            // A job may be between two communicators.
            Err(Error::Absent) if !is_first => {}
            Err(error) => {
                let mut text = format!("process {pid} {error}");
                if Path::new(&pid.to_string()).exists() {
                    text += &format!("; for the file or folder of that name, write ./{pid}");
                }
                survey.unread.push(Unread { host: Some(local::host_name()), pid: Some(pid), text });
            }
        }
    }
    if survey.unread.len() == pids.len() {
        bail!("{}", Vec::from_iter(survey.unread.into_iter().map(|it| it.text)).join("; "));
    }
    Ok((ended < pids.len()).then_some(survey))
}

/// Shows the processes `pids`, or else this whole host, once or again and again.
fn follow(options: &Options, pids: &BTreeSet<u32>) -> Result<()> {
    let (mut history, mut is_first) = (History::default(), true);
    loop {
        let start = Instant::now();
        let survey = match pids.is_empty() {
            true => Some(this_host()?),
            false => these_processes(pids, is_first)?,
        };
        let Some(survey) = survey else { return Ok(()) };
        let text = render(options, &survey, Scope::Host, &mut history)?;
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            written => written?,
        }
        let Some(interval) = options.watch else { return Ok(()) };
        is_first = false;
        thread::sleep(interval.saturating_sub(start.elapsed()));
    }
}

fn render(
    options: &Options,
    survey: &Survey,
    scope: Scope,
    history: &mut History,
) -> Result<String> {
    if options.prometheus {
        return prometheus::of(survey).encode();
    }
    let findings = &findings::of(survey, scope);
    if options.json {
        let json = Json { format: Format::CURRENT, findings, survey };
        return Ok(match options.watch {
            Some(_) => serde_json::to_string(&json)? + "\n",
            None => serde_json::to_string_pretty(&json)? + "\n",
        });
    }
    if options.watch.is_some() {
        history.add(&survey.processes);
    }
    let tables = Tables { survey, scope, findings, history };
    Ok(match (options.watch, io::stdout().is_terminal()) {
        (None, _) => tables.to_string(),
        (Some(_), true) => format!("{CLEAR_SCREEN}{tables}"),
        (Some(_), false) => format!("{tables}\n"),
    })
}
