//! The verdict, as text and as JSON. JSON has names as they are, and text escapes them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use anstyle::Style;
use serde::Serialize;
use weft_topology::list;

use super::evidence::{End, Evidence, Grade, Standing, Typical};
use super::findings::{Finding, rate};
use super::order::Outcome;
use super::rounds::Member;
use crate::bench::table::number;
use crate::cluster::LeaderLost;
use crate::severity::Severity;
use crate::share::Share;
use crate::text::{counted, printable};

/// The most findings that the text lists. JSON has all of them.
const SHOWN_FINDINGS: usize = 40;

#[derive(Serialize)]
pub struct Report {
    /// Whether there is no error.
    pub ok: bool,
    /// Whether some hosts are not excluded, and a job avoids every error by using only those.
    rest_ok: bool,
    version: &'static str,
    /// The hosts to leave out of a job.
    exclude: Vec<String>,
    findings: Vec<Named>,
    rounds: usize,
    checked_bytes: u64,
    pub typical: Option<Typical>,
    pub hosts: Vec<Host>,
    /// The names of the heat map's columns.
    #[serde(skip)]
    pub columns: Vec<String>,
}

#[derive(Serialize)]
struct Named {
    #[serde(flatten)]
    finding: Finding,
    /// The names of the hosts that the finding is about, as far as they are known.
    hosts: Vec<String>,
}

#[derive(Serialize)]
pub struct Host {
    rank: usize,
    name: Option<String>,
    /// Whether a job can use this host.
    pub ok: bool,
    pub nics: Vec<Nic>,
    /// The host's name in the text and in the heat map.
    #[serde(skip)]
    pub label: String,
}

#[derive(Serialize)]
pub struct Nic {
    name: String,
    gpu: Option<u32>,
    pub status: Status,
    pub mbps: Option<f64>,
    /// The NIC's rate, as a share of the typical rate of its kind.
    pub share: Option<f64>,
    #[serde(skip)]
    pub column: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Slow,
    Down,
    Corrupts,
    Unknown,
}

impl Report {
    pub fn new(members: &[Member], evidence: &Evidence, findings: Vec<Finding>) -> Self {
        let names: Vec<_> = members.iter().map(|member| member.name.clone()).collect();
        let mut report = Self::of(names, findings);
        for host in &mut report.hosts {
            host.nics = evidence.ends_of(host.rank).map(|end| Nic::of(end, evidence)).collect();
        }
        let bytes = evidence.trials.iter().map(|trial| match trial.outcome {
            Outcome::Intact { bytes, .. } => bytes,
            _ => 0,
        });
        let checked_bytes = bytes.fold(0, u64::saturating_add);
        let (rounds, typical, columns) =
            (evidence.rounds, evidence.typical(), evidence.columns.clone());
        Self { rounds, checked_bytes, typical, columns, ..report }
    }

    /// The verdict on a cluster that could not be tested.
    pub fn without_leader(LeaderLost { host, loss }: LeaderLost, cause: &str, size: usize) -> Self {
        let mut names = vec![None; size];
        names[0] = host;
        let message = format!("no host could be tested: {cause}");
        Self {
            rest_ok: false,
            ..Self::of(names, vec![Finding { message, ..Finding::lost(0, &loss) }])
        }
    }

    fn of(names: Vec<Option<String>>, findings: Vec<Finding>) -> Self {
        let excluded: BTreeSet<_> = findings.iter().flat_map(|it| it.exclude.clone()).collect();
        let names_of = |ranks: &mut dyn Iterator<Item = &usize>| {
            let mut seen = BTreeSet::new();
            let known = ranks.filter_map(|&rank| names[rank].as_ref());
            known.filter(|name| seen.insert(*name)).cloned().collect()
        };
        let mut namesakes = BTreeMap::new();
        names.iter().for_each(|name| *namesakes.entry(name).or_insert(0) += 1);
        let host = |(rank, name): (usize, &Option<String>)| {
            let label = match name {
                Some(only) if namesakes[name] == 1 => printable(only),
                Some(shared) => format!("{} (rank {rank})", printable(shared)),
                None => format!("rank {rank}"),
            };
            Host {
                rank,
                name: name.clone(),
                ok: !excluded.contains(&rank),
                nics: Vec::new(),
                label,
            }
        };
        let is_avoidable = |it: &Finding| it.severity != Severity::Error || !it.exclude.is_empty();
        let named =
            |finding: Finding| Named { hosts: names_of(&mut finding.ranks.iter()), finding };
        Self {
            ok: findings.iter().all(|finding| finding.severity != Severity::Error),
            rest_ok: excluded.len() < names.len() && findings.iter().all(is_avoidable),
            version: env!("CARGO_PKG_VERSION"),
            exclude: names_of(&mut excluded.iter()),
            findings: findings.into_iter().map(named).collect(),
            rounds: 0,
            checked_bytes: 0,
            typical: None,
            hosts: names.iter().enumerate().map(host).collect(),
            columns: Vec::new(),
        }
    }

    fn write_finding(&self, f: &mut fmt::Formatter<'_>, finding: &Finding) -> fmt::Result {
        let hosts = match finding.ranks.len() {
            count if count > 2 && count == self.hosts.len() => format!("all {count} hosts"),
            _ => list(finding.ranks.iter().map(|&rank| &self.hosts[rank].label)),
        };
        let [id, message, fix] = [&finding.id, &finding.message, &finding.fix].map(printable);
        writeln!(f, "{}  {hosts}: {message} [{id}]\n    fix  {fix}\n", finding.severity)
    }

    fn write_totals(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Typical { mbps, line_rate_mbps }) = self.typical else { return Ok(()) };
        let nics = || self.hosts.iter().flat_map(|host| &host.nics).filter(|it| it.mbps.is_some());
        let (count, on_gpus) = (nics().count(), nics().filter(|nic| nic.gpu.is_some()).count());
        let (gigabytes, rounds) =
            (number(self.checked_bytes as f64 / 1e9), counted(self.rounds, "round"));
        writeln!(
            f,
            "{gigabytes} GB arrived intact in {rounds}, through {count} NICs, {on_gpus} of them from GPU memory."
        )?;
        let share = Share(mbps / f64::from(line_rate_mbps.max(1)));
        writeln!(f, "The typical NIC reaches {}, which is {share} of its line rate.", rate(mbps))
    }

    /// Writes an `--exclude` argument for `srun` or `sbatch`, ready to be pasted into a shell.
    fn write_exclusion(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Slurm would read a name with these characters as a list, a range or a file, however it is
        // quoted.
        let is_plain =
            |name: &&str| name.chars().all(|c| c.is_ascii_graphic() && !",[]/".contains(c));
        let names: Vec<_> = self.exclude.iter().map(String::as_str).filter(is_plain).collect();
        let is_unlisted =
            |it: &&Host| !it.ok && !it.name.as_deref().is_some_and(|it| is_plain(&it));
        let unlisted: Vec<_> = self.hosts.iter().filter(is_unlisted).map(|it| &it.label).collect();
        if !unlisted.is_empty() {
            writeln!(
                f,
                "Leave out {} too, for which there is no name to give Slurm.",
                list(unlisted.iter())
            )?;
        }
        if !names.is_empty() {
            let quoted: Result<Vec<_>, _> = names.into_iter().map(shlex::try_quote).collect();
            writeln!(f, "--exclude={}", quoted.map_err(|_| fmt::Error)?.join(","))?;
        }
        Ok(())
    }
}

impl Nic {
    fn of(end: End, evidence: &Evidence) -> Self {
        let (record, best) = (evidence.record(end), evidence.best_mbps(end));
        Self {
            name: record.nic.name.clone(),
            gpu: record.nic.gpu,
            status: match record.standing {
                Standing::Cleared | Standing::Convicted(Grade::Good) => Status::Ok,
                Standing::Suspect => Status::Unknown,
                Standing::Convicted(Grade::Slow) => Status::Slow,
                Standing::Convicted(Grade::Failed) => Status::Down,
                Standing::Convicted(Grade::Corrupt) => Status::Corrupts,
            },
            mbps: best.map(|(mbps, _)| mbps),
            share: best.map(|(mbps, typical)| mbps / typical),
            column: record.column,
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Named { finding, .. } in self.findings.iter().take(SHOWN_FINDINGS) {
            self.write_finding(f, finding)?;
        }
        if let Some(more @ 1..) = self.findings.len().checked_sub(SHOWN_FINDINGS) {
            writeln!(f, "There are {more} more, which --json lists.\n")?;
        }
        self.write_totals(f)?;
        let errors =
            self.findings.iter().filter(|it| it.finding.severity == Severity::Error).count();
        let (all, bad) =
            (counted(self.hosts.len(), "host"), self.hosts.iter().filter(|it| !it.ok).count());
        let verdict = match (errors, bad) {
            (0, _) if self.typical.is_none() => {
                "The doctor found no fault, but nothing was tested between hosts.".into()
            }
            (0, _) => format!("No fault in {all}."),
            (_, 0) => format!("{} in {all}, with no host to single out.", counted(errors, "fault")),
            _ if bad == self.hosts.len() => {
                format!("{} in {all}; no host is left.", counted(errors, "fault"))
            }
            _ => format!("{}; leave out {bad} of {all}.", counted(errors, "fault")),
        };
        let bold = Style::new().bold();
        writeln!(f, "{bold}{verdict}{bold:#}")?;
        self.write_exclusion(f)
    }
}
