//! Turns the evidence into findings: what is wrong, what to do about it, and which hosts to leave
//! out.

mod differences;
mod finding;
mod network;

use std::collections::BTreeMap;

pub use self::finding::{Finding, rate};
use super::evidence::Evidence;
use super::rounds::{Dropout, Member};
use crate::severity::Severity;
use crate::share::Share;

/// Gives every finding, with the errors first.
pub fn all(members: &[Member], evidence: &Evidence, min_line_share: Share) -> Vec<Finding> {
    let mut findings = network::all(members, evidence, min_line_share);
    findings.extend(doctors(members, &findings));
    findings.extend(dropouts(members));
    findings.extend(differences::all(members, &evidence.columns));
    findings.extend(shared_hosts(members));

    let mut merged = BTreeMap::<_, Finding>::new();
    for finding in findings {
        let key = (finding.id.clone(), finding.severity, finding.message.clone());
        let extend = |known: &mut Finding| {
            known.ranks.extend(&finding.ranks);
            known.exclude.extend(&finding.exclude);
        };
        merged.entry(key).and_modify(extend).or_insert(finding);
    }
    let mut findings: Vec<_> = merged.into_values().collect();
    let present = members.iter().filter(|it| !matches!(it.dropout, Some(Dropout::Lost(_))));
    let present: Vec<_> = present.collect();
    for finding in &mut findings {
        finding.ranks.sort_unstable();
        finding.ranks.dedup();
        // A fault that all hosts have cannot be avoided by leaving some of them out.
        let is_present = |rank: &&usize| !matches!(members[**rank].dropout, Some(Dropout::Lost(_)));
        if present.len() > 1 && finding.exclude.iter().filter(is_present).count() >= present.len() {
            finding.exclude.clear();
        }
    }
    findings.sort_by_key(|finding| (finding.severity, finding.ranks.first().copied()));
    findings
}

fn doctors(members: &[Member], of_the_network: &[Finding]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (rank, member) in members.iter().enumerate() {
        let is_explained = of_the_network.iter().any(|it| it.exclude == [rank]);
        for problem in member.survey.iter().flat_map(|survey| &survey.problems) {
            if !(is_explained && problem.check == "loopback") {
                let finding =
                    Finding::error(&problem.id, vec![rank], &problem.message, &problem.fix);
                findings.push(if problem.severity == Severity::Error {
                    finding
                } else {
                    finding.into_warning()
                });
            }
        }
    }
    findings
}

fn dropouts(members: &[Member]) -> impl Iterator<Item = Finding> {
    members.iter().enumerate().filter_map(|(rank, member)| {
        Some(match member.dropout.as_ref()? {
            Dropout::Lost(loss) => Finding::lost(rank, loss),
            Dropout::Broken(reason) => {
                let reason = reason.strip_prefix(&format!("rank {rank}: ")).unwrap_or(reason);
                let message = format!("it could not be tested: {reason}");
                let fix = "run `weft run -- weft doctor` there, and see what `dmesg` says";
                Finding::error("host-broken", vec![rank], message, fix)
            }
        })
    })
}

fn shared_hosts(members: &[Member]) -> Option<Finding> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for (rank, member) in members.iter().enumerate() {
        by_name.entry(&member.name).or_default().push(rank);
    }
    by_name.retain(|name, ranks| name.is_some() && ranks.len() > 1);
    let ranks: Vec<_> = by_name.into_values().flatten().collect();
    let message = "several ranks have one host name, so they may have competed for its NICs";
    let fix = "start one process on each host, or tell them apart with --host-name";
    (!ranks.is_empty()).then(|| Finding::error("host-shared", ranks, message, fix).into_warning())
}
