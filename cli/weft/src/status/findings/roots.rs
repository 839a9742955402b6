//! The processes at which chains of waits end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use petgraph::Incoming;
use petgraph::graph::NodeIndex;
use petgraph::visit::{Dfs, EdgeRef, Reversed};
use weft_status::CommunicatorId;

use super::finding::{Finding, Kind};
use super::graph::{Edge, Graph, awaits_nic};
use super::view::View;
use crate::status::summary::{self, StallSum};
use crate::status::text::{name, ranks_of, seconds, verb, within};
use crate::text::counted;

/// The whole chain of waiters is counted for this many roots, namely those with the most direct
/// waiters.
const FOLLOWED: usize = 64;

#[derive(Default)]
struct Root {
    nodes: Vec<NodeIndex>,
    waiters: BTreeSet<usize>,
    requests: StallSum,
    /// The processes whose connections to this root have failed.
    bereft: BTreeSet<usize>,
    /// The communicator of the oldest wait, or else of a failure.
    communicator: Option<CommunicatorId>,
    /// How many processes this root holds up, directly or through others.
    behind: usize,
}

/// Gives a finding for each root. The roots that hold up the most processes come first.
pub fn of(view: &View, graph: &Graph) -> Vec<Finding> {
    let mut roots = BTreeMap::<usize, Root>::new();
    for node in graph.waits.node_indices().filter(|&node| graph.is_root(node)) {
        let root = roots.entry(graph.waits[node].party).or_default();
        root.nodes.push(node);
        for edge in graph.waits.edges_directed(node, Incoming) {
            let from = graph.waits[edge.source()];
            match *edge.weight() {
                Edge::Requests(sum) => {
                    if sum.age_ms >= root.requests.age_ms {
                        root.communicator = from.communicator;
                    }
                    root.requests.add(sum);
                    root.waiters.insert(from.party);
                }
                Edge::Failure => {
                    root.communicator = root.communicator.or(from.communicator);
                    root.bereft.insert(from.party);
                }
                Edge::Meeting(_) | Edge::Elsewhere => {}
            }
        }
        root.behind = root.waiters.union(&root.bereft).count();
    }
    let mut roots = Vec::from_iter(roots.into_iter().filter(|(_, root)| root.behind > 0));
    let weight = |(_, root): &(usize, Root)| Reverse((root.behind, root.requests.age_ms));
    roots.sort_by_key(weight);
    roots.iter_mut().take(FOLLOWED).for_each(|(_, root)| root.behind = count_behind(graph, root));
    roots.sort_by_key(weight);
    roots.iter().map(|(place, root)| root.finding(view, graph, *place)).collect()
}

fn count_behind(graph: &Graph, root: &Root) -> usize {
    let (backwards, mut parties) = (Reversed(&graph.waits), BTreeSet::new());
    let mut search = Dfs::empty(backwards);
    search.stack.extend(&root.nodes);
    while let Some(node) = search.next(backwards) {
        parties.insert(graph.waits[node].party);
    }
    (parties.len() - 1).max(root.behind)
}

impl Root {
    fn finding(&self, view: &View, graph: &Graph, place: usize) -> Finding {
        let (party, place_of_wait) = (&graph.parties[place], within(self.communicator));
        let (kind, mut text) = if self.waiters.is_empty() {
            let bereft = ranks_of(&graph.parties_at(self.bereft.iter().copied()));
            (Kind::Lost, format!("{} was lost to {bereft}{place_of_wait}", name(party)))
        } else {
            let kept = kept(self.requests, self.waiters.len(), self.communicator);
            (Kind::Awaited, format!("{} {kept}", name(party)))
        };
        let more = self.behind - self.waiters.union(&self.bereft).count();
        if more > 0 {
            text += &format!(", and {more} more {} held up behind them", verb(more, "is", "are"));
        }
        let is_idle = || view.survey.idle.iter().any(|idle| idle.party() == *party);
        let state = match view.is_waiting.get(place) {
            Some(_) => view.state(place),
            None if party.pid.is_none() => "it has never answered".to_owned(),
            None if is_idle() => "it runs, and has closed its communicators".to_owned(),
            None => format!("it {}", view.unseen(1)),
        };
        let finding = Finding::new(kind, format!("{text}; {state}")).about(&[party]);
        finding.within(self.communicator)
    }
}

fn kept(sum: StallSum, waiters: usize, communicator: Option<CommunicatorId>) -> String {
    format!(
        "has kept {} of {} waiting for up to {}{}",
        counted(sum.requests, "request"),
        counted(waiters, "process"),
        seconds(sum.age_ms),
        within(communicator),
    )
}

/// Gives a finding for each peer towards which a NIC's transfers do not finish.
pub fn of_nics(view: &View) -> Vec<Finding> {
    let mut ways = BTreeMap::<_, (BTreeSet<usize>, StallSum, _)>::new();
    let processes = view.survey.processes.iter().enumerate();
    for (place, process) in processes.filter(|&(place, _)| view.is_waiting[place]) {
        for port in &process.ports {
            for stall in port.stalls.iter().filter(|stall| awaits_nic(stall)) {
                let way = ways.entry(summary::party_of(&port.peers[stall.peer]));
                let (waiters, sum, _) =
                    way.or_insert((BTreeSet::new(), StallSum::default(), stall.communicator));
                waiters.insert(place);
                sum.add(StallSum::of(stall));
            }
        }
    }
    let mut ways = Vec::from_iter(ways);
    ways.sort_by_key(|(_, (waiters, sum, _))| Reverse((waiters.len(), sum.age_ms)));
    let findings = ways.into_iter().map(|(peer, (waiters, sum, communicator))| {
        let text = format!("the way to {} {}", name(&peer), kept(sum, waiters.len(), communicator));
        Finding::new(Kind::Awaited, text).about(&[&peer]).within(communicator)
    });
    findings.collect()
}
