//! Processes that wait for each other.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;
use weft_status::CommunicatorId;

use super::finding::{Finding, Kind, MOST_RANKS};
use super::graph::{Edge, Graph};
use super::view::View;
use crate::status::text::{NAMED, names, ranks_of, seconds, verb, within};

type Place = Option<CommunicatorId>;
/// Processes, by the communicator that they are in.
type Members = BTreeMap<Place, BTreeSet<usize>>;
/// The processes that are awaited in one communicator, and wait in another.
type Crossings = BTreeMap<(Place, Place), BTreeSet<usize>>;

pub fn of(view: &View, graph: &Graph) -> Vec<Finding> {
    let component_of = graph.component_of();
    let (mut waiters, mut bystanders) = (Members::new(), Members::new());
    let edges = graph.waits.edge_references().filter(|it| !matches!(it.weight(), Edge::Elsewhere));
    for node in edges.map(|edge| graph.waits[edge.source()]) {
        waiters.entry(node.communicator).or_default().insert(node.party);
    }
    for (place, process) in view.survey.processes.iter().enumerate() {
        for id in process.communicators.iter().filter_map(|it| it.id).map(Some) {
            if waiters.get(&id).is_some_and(|waiters| !waiters.contains(&place)) {
                bystanders.entry(id).or_default().insert(place);
            }
        }
    }

    let cycles = graph.components.iter().filter(|component| component.len() > 1);
    let findings = cycles.filter_map(|component| {
        let (mut crossings, mut age_ms, mut has_exit) = (Crossings::new(), u64::MAX, false);
        for edge in component.iter().flat_map(|&node| graph.waits.edges(node)) {
            let (from, to) = (graph.waits[edge.source()], graph.waits[edge.target()]);
            match *edge.weight() {
                _ if component_of[edge.target().index()] != component_of[edge.source().index()] => {
                    has_exit = true
                }
                Edge::Elsewhere => {
                    _ = crossings
                        .entry((from.communicator, to.communicator))
                        .or_default()
                        .insert(to.party)
                }
                Edge::Requests(sum) => age_ms = age_ms.min(sum.age_ms),
                Edge::Meeting(age) => age_ms = age_ms.min(age),
                Edge::Failure => {}
            }
        }
        match crossings.is_empty() {
            // The ranks of a ring wait for each other whenever one of them is held up from outside.
            true => (!has_exit).then(|| in_one(graph, component, age_ms, &bystanders)),
            false => Some(across(graph, crossings, age_ms, &waiters).effect_if(has_exit)),
        }
    });
    findings.collect()
}

/// Describes a cycle through several communicators, whose collectives the ranks have called in
/// different orders.
fn across(graph: &Graph, crossings: Crossings, age_ms: u64, waiters: &Members) -> Finding {
    let mut crossings = Vec::from_iter(crossings);
    // The ranks in the communicator with the fewest waiters have most likely made the wrong call.
    crossings.sort_by_key(|((_, to), parties)| (waiters[to].len(), parties.len()));
    let parties = |places: &BTreeSet<usize>| graph.parties_at(places.iter().copied());
    let steps = crossings.iter().take(NAMED).map(|((from, to), awaited)| {
        let (waiters, awaited) =
            (waiters.get(from).map(parties).unwrap_or_default(), parties(awaited));
        let wait = |subjects: &[_]| verb(subjects.len(), "waits", "wait");
        let (from, to) = (within(*from), to.map_or(" elsewhere".to_owned(), |_| within(*to)));
        let (who, whom) = (ranks_of(&waiters), names(&awaited));
        format!("{who} {}{from} for {whom}, which {}{to}", wait(&waiters), wait(&awaited))
    });
    let more = if crossings.len() > NAMED { "; and so on" } else { "" };
    let text = format!(
        "a cycle of waits has lasted {}: {}{more}. The ranks have called different groups, or the \
         same groups in different orders",
        seconds(age_ms),
        Vec::from_iter(steps).join("; "),
    );
    let ((awaited_in, _), suspects) = &crossings[0];
    Finding::new(Kind::Cycle, text).about(&parties(suspects)).within(*awaited_in)
}

/// Describes a cycle within one communicator, whose ranks wait only for each other as far as the
/// network shows.
fn in_one(graph: &Graph, component: &[NodeIndex], age_ms: u64, bystanders: &Members) -> Finding {
    let communicator = graph.waits[component[0]].communicator;
    let places = BTreeSet::from_iter(component.iter().map(|&node| graph.waits[node].party));
    let members = graph.parties_at(places);
    let text = format!(
        "a cycle of waits has lasted {}: {} wait for each other{}",
        seconds(age_ms),
        names(&members),
        within(communicator),
    );
    let cause = match bystanders.get(&communicator) {
        None => "Their calls probably differ in kind, size or order".to_owned(),
        Some(places) => {
            let others = graph.parties_at(places.iter().copied().take(MOST_RANKS));
            format!(
                "Either their calls differ, or they are held up within a host by {}, which {} there \
                 for nothing on the network",
                names(&others),
                verb(others.len(), "waits", "wait"),
            )
        }
    };
    Finding::new(Kind::Cycle, format!("{text}. {cause}")).about(&members).within(communicator)
}
