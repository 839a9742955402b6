//! Decides whether a fault lies with a NIC, a host, a path or the whole network.

use std::collections::{BTreeMap, BTreeSet};

use weft_topology::list;

use super::finding::{Finding, rate};
use crate::check::evidence::{End, Evidence, Grade, Standing, Typical};
use crate::check::order::Outcome;
use crate::check::rounds::Member;
use crate::check::survey::Survey;
use crate::share::Share;
use crate::text::counted;

const REPLACE: &str = "reboot the host, and replace it if that does not help";
const SECURITY_GROUP: &str = "put the EFA interfaces of all hosts in one Availability Zone, and in a security group that allows all traffic to and from itself; a rule for 0.0.0.0/0 is not enough";
const FIREWALL: &str = "let the hosts reach each other on every TCP port, and name an interface that they share in FI_TCP_IFACE";
const ASK_THE_OPERATOR: &str =
    "leave one of them out, and give both names to whoever runs the network";

pub fn all(members: &[Member], evidence: &Evidence, min_line_share: Share) -> Vec<Finding> {
    let has_efa = members.iter().flat_map(|member| &member.survey).any(Survey::has_efa);
    let filter_fix = if has_efa { SECURITY_GROUP } else { FIREWALL };
    let judge = Judge { members, evidence, filter_fix };
    let hosts = (0..members.len()).filter(|&host| !evidence.hosts[host].is_empty());

    let mut grades = evidence.trials.iter().map(|trial| evidence.grade(trial)).peekable();
    if grades.peek().is_some() && grades.all(|grade| grade == Grade::Failed) {
        let cause = judge.cause(evidence.trials.iter().map(|trial| trial.link.ends[0]));
        let message = format!("no NIC reaches any other host{cause}");
        let finding = Finding::error("security-group", hosts.collect(), message, filter_fix);
        return vec![finding.excluding(Vec::new())];
    }
    let mut findings: Vec<_> = hosts.flat_map(|host| judge.host(host)).collect();
    let (splits, island_of) = judge.splits();
    findings.extend(splits);
    let excluded = findings.iter().flat_map(|finding| finding.exclude.clone()).collect();
    findings.extend(judge.paths(&island_of, excluded));
    findings.extend(judge.below_line_rate(min_line_share));
    findings
}

struct Judge<'a> {
    members: &'a [Member],
    evidence: &'a Evidence,
    /// The advice for traffic that a security group or a firewall blocks.
    filter_fix: &'static str,
}

impl Judge<'_> {
    fn names(&self, ends: impl IntoIterator<Item = End>) -> Vec<String> {
        ends.into_iter().map(|end| self.evidence.record(end).nic.name.clone()).collect()
    }

    /// Gives the latest error of the first of `ends` that has had one, in brackets.
    fn cause(&self, ends: impl IntoIterator<Item = End>) -> String {
        let cause = ends.into_iter().find_map(|end| {
            let mut trials = self.evidence.trials_of(end).rev();
            self.evidence.record(end).refusal.as_ref().or_else(|| {
                trials.find_map(|trial| match &trial.outcome {
                    Outcome::Failed(cause) => Some(cause),
                    _ => None,
                })
            })
        });
        cause.map_or(String::new(), |cause| format!(" ({cause})"))
    }

    fn host(&self, host: usize) -> Vec<Finding> {
        let evidence = self.evidence;
        let (mut convicted, mut undecided, mut untested) =
            (BTreeMap::new(), Vec::new(), Vec::new());
        for end in evidence.ends_of(host) {
            let is_excused =
                |other| matches!(evidence.record(other).standing, Standing::Convicted(_));
            let streak =
                evidence.bad_streak(end).filter(|trial| !is_excused(trial.link.other(end)));
            match (evidence.record(end).standing, streak.map(|it| evidence.grade(it)).max()) {
                (Standing::Cleared, _) => {}
                (Standing::Convicted(grade), _) => {
                    convicted.entry(grade).or_insert(Vec::new()).push(end)
                }
                (Standing::Suspect, Some(grade)) => undecided.push((end, grade)),
                (Standing::Suspect, None) => untested.push(end),
            }
        }

        let mut findings: Vec<_> =
            convicted.iter().map(|(&grade, it)| self.convicted(it, grade)).collect();
        if let Some(worst) = undecided.iter().map(|(_, grade)| *grade).max() {
            let nics = self.names(undecided.iter().map(|(end, _)| *end));
            let (names, what) = (list(nics.iter()), past_tense(worst));
            let message = format!(
                "links of {names} {what}, and no good partner was free to tell which end is at fault"
            );
            let finding = Finding::error(
                "undecided",
                vec![host],
                message,
                "check it again among hosts that have passed",
            )
            .about(nics);
            findings.push(if worst == Grade::Slow { finding.into_warning() } else { finding });
        }
        if !untested.is_empty() {
            let nics = self.names(untested);
            let message = format!(
                "{} had no partner on another host, and carried nothing",
                list(nics.iter())
            );
            let fix =
                "start one process on each of two hosts or more, with srun, mpirun or torchrun";
            findings.push(
                Finding::error("untested", vec![host], message, fix).about(nics).into_warning(),
            );
        }
        findings
    }

    /// Makes the finding for the NICs of one host that were convicted of the same fault.
    fn convicted(&self, ends: &[End], grade: Grade) -> Finding {
        let (evidence, host) = (self.evidence, ends[0].host);
        let nics = self.names(ends.iter().copied());
        let is_all = ends.len() == evidence.hosts[host].len();
        let (is_host, names) = (is_all && ends.len() > 1, list(nics.iter()));
        let mut problems = self.members[host].survey.iter().flat_map(|survey| &survey.problems);
        let works_by_itself = problems.all(|problem| problem.id != "loopback-failed")
            && ends.iter().all(|&end| evidence.record(end).refusal.is_none());
        let cause = self.cause(ends.iter().copied());

        let (id, message, fix) = match grade {
            Grade::Failed if is_all && works_by_itself => {
                let message =
                    format!("its NICs work by themselves, but reach no other host{cause}");
                ("host-cut-off", message, self.filter_fix)
            }
            Grade::Failed if is_host => {
                ("host-down", format!("none of its NICs works{cause}"), REPLACE)
            }
            Grade::Failed => {
                ("nic-down", format!("nothing passes through {names}{cause}"), REPLACE)
            }
            Grade::Corrupt if is_host => (
                "host-corrupts",
                "data arrives changed through all its NICs".into(),
                "replace the host",
            ),
            Grade::Corrupt => (
                "nic-corrupts",
                format!("data arrives changed through {names}"),
                "replace the host",
            ),
            Grade::Slow | Grade::Good => {
                let rates = ends.iter().filter_map(|&end| evidence.best_mbps(end));
                let (best, typical) = rates.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
                let (id, through) =
                    if is_host { ("host-slow", "any of its NICs") } else { ("nic-slow", &*names) };
                let (share, best, typical) = (Share(best / typical), rate(best), rate(typical));
                let message = format!(
                    "at most {best} passes through {through}, which is {share} of the typical {typical}"
                );
                (
                    id,
                    message,
                    "see whether another job is using it; if not, reboot or replace the host",
                )
            }
        };
        Finding::error(id, vec![host], message, fix).about(nics)
    }

    /// Gives a finding for each group of hosts that cannot reach the largest group, and for each
    /// host in such a group the number of that group.
    fn splits(&self) -> (Vec<Finding>, BTreeMap<usize, usize>) {
        let (islands, meetings) = (self.evidence.islands(), self.evidence.meetings());
        let (mut findings, mut island_of) = (Vec::new(), BTreeMap::new());
        for (index, island) in islands.iter().enumerate().skip(1) {
            let is_on = |hosts: &[usize], host| hosts.binary_search(&host).is_ok();
            if meetings.iter().any(|it| is_on(island, it[0]) && is_on(&islands[0], it[1])) {
                let (these, others) = (island.len(), islands[0].len());
                let message = format!(
                    "these {these} hosts reach each other, but not a group of {others} that do too"
                );
                findings.push(Finding::error("split", island.clone(), message, self.filter_fix));
                island_of.extend(island.iter().map(|&host| (host, index)));
            }
        }
        (findings, island_of)
    }

    fn paths(
        &self,
        island_of: &BTreeMap<usize, usize>,
        mut excluded: BTreeSet<usize>,
    ) -> Vec<Finding> {
        let evidence = self.evidence;
        let mut findings = Vec::new();
        for (hosts, mut path) in evidence.paths() {
            if island_of.get(&hosts[0]) != island_of.get(&hosts[1]) {
                continue;
            }
            // The rounds have run out, so a link that failed once counts as bad. A slow link would
            // need more proof.
            for ends in path.in_doubt {
                let trials =
                    evidence.trials_of(ends[0]).filter(|it| it.link.other(ends[0]) == ends[1]);
                let worst = trials.map(|trial| evidence.grade(trial)).max();
                path.bad
                    .extend(worst.filter(|&worst| worst > Grade::Slow).map(|worst| (ends, worst)));
            }
            let finding = |id, links: &[[End; 2]], what: &str, fix| {
                let nics = self.names(links.iter().map(|ends| ends[0]));
                let (count, names) = (counted(links.len(), "link"), list(nics.iter()));
                let ranks = format!("ranks {} and {}", hosts[0], hosts[1]);
                let message = format!("{count} between {ranks} ({names}) {what}");
                Finding::error(id, hosts.into(), message, fix).about(nics)
            };
            if let Some(worst) = path.bad.iter().map(|(_, grade)| *grade).max() {
                let links: Vec<_> =
                    path.bad.iter().filter(|it| it.1 == worst).map(|it| it.0).collect();
                let what = format!(
                    "{}, though those NICs are good with other partners",
                    past_tense(worst)
                );
                // Leaving out one host avoids a bad path. But if data was changed, either host may
                // do that now and then, so both are left out.
                let one = hosts.into_iter().find(|it| excluded.contains(it)).unwrap_or(hosts[1]);
                let (id, exclude, fix) = match worst {
                    Grade::Corrupt => (
                        "path-corrupts",
                        hosts.into(),
                        "leave both out, and check them again among others",
                    ),
                    Grade::Failed => ("path-down", vec![one], ASK_THE_OPERATOR),
                    Grade::Slow | Grade::Good => ("path-slow", vec![one], ASK_THE_OPERATOR),
                };
                excluded.extend(&exclude);
                findings.push(finding(id, &links, &what, fix).excluding(exclude));
            }
            if !path.recovered.is_empty() {
                let (what, fix) = ("failed, and then worked", "check these hosts again");
                findings.push(finding("path-flaky", &path.recovered, what, fix).into_warning());
            }
        }
        findings
    }

    /// Holds the typical rate against the line rate, since comparing NICs with each other cannot
    /// show that all are slow.
    fn below_line_rate(&self, least: Share) -> Option<Finding> {
        let Typical { mbps, line_rate_mbps } = self.evidence.typical()?;
        let share = Share(mbps / f64::from(line_rate_mbps));
        let message = format!("the typical NIC reaches {share} of its line rate, under {least}");
        let fix = "see whether GPUDirect is on, and whether the hosts are in one placement group";
        let finding =
            Finding::error("cluster-slow", (0..self.members.len()).collect(), message, fix);
        (share < least).then(|| finding.excluding(Vec::new()))
    }
}

fn past_tense(grade: Grade) -> &'static str {
    match grade {
        Grade::Corrupt => "changed data",
        Grade::Failed => "carried nothing",
        Grade::Slow | Grade::Good => "stayed slow",
    }
}
