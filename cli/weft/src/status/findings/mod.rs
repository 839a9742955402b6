//! What an operator should look at first.

mod cycles;
mod faults;
mod finding;
mod gaps;
mod graph;
mod meetings;
mod roots;
mod view;

pub use self::finding::Finding;
use self::graph::Graph;
use self::view::View;
use super::survey::{Scope, Survey};

/// Gives every finding. Causes come before their effects, and otherwise the gravest comes first.
pub fn of(survey: &Survey, scope: Scope) -> Vec<Finding> {
    let view = View::of(survey, scope);
    let meetings = meetings::of(&view);
    let graph = Graph::of(&view, &meetings);

    let mut findings: Vec<_> = survey.processes.iter().flat_map(faults::of).collect();
    findings.extend(cycles::of(&view, &graph));
    findings.extend(meetings.iter().map(|meeting| meeting.finding(&view)));
    findings.extend(roots::of(&view, &graph));
    findings.extend(roots::of_nics(&view));
    findings.extend(gaps::of(&view));
    findings.sort_by_key(|finding| (finding.is_effect, finding.kind));
    findings
}

/// Says how many ranks are not in the survey, if any is known to be missing.
pub fn unseen_ranks(survey: &Survey) -> Option<String> {
    gaps::unseen_ranks(&View::of(survey, Scope::Host))
}
