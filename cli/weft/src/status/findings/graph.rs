//! Who waits for whom.
//!
//! A node is one process in one communicator. A process may be awaited in one communicator while it
//! waits only in others. The chain of waits then continues in those others.

use std::collections::{BTreeMap, HashMap};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use weft_status::{Awaited, CommunicatorId, Party, Peer, Stall};

use super::meetings::Meeting;
use super::view::{View, is_frozen};
use crate::status::summary::StallSum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Node {
    /// An index into the graph's `parties`.
    pub party: usize,
    pub communicator: Option<CommunicatorId>,
}

#[derive(Clone, Copy)]
pub enum Edge {
    /// Requests wait for the other end of their connections.
    Requests(StallSum),
    /// A call has failed on a connection to the other end.
    Failure,
    /// The process has waited this many milliseconds in a [`Meeting`], for a process that waits
    /// too.
    Meeting(u64),
    /// The same process waits in that other communicator.
    Elsewhere,
}

pub struct Graph {
    /// The processes of the view, followed by the peers that gave no snapshot.
    pub parties: Vec<Party>,
    pub waits: DiGraph<Node, Edge>,
    /// The strongly connected components of `waits`.
    pub components: Vec<Vec<NodeIndex>>,
}

/// Whether it is our own NIC that a stall waits for, and not the peer.
pub fn awaits_nic(stall: &Stall) -> bool {
    matches!(stall.awaits, Awaited::Nic | Awaited::Flush)
}

type Edges = BTreeMap<(Node, Node), Edge>;

/// Gives each process one number, whether it is known from its own snapshot or from a peer's.
pub struct Directory<'a> {
    places: HashMap<(&'a str, Option<u32>, Option<u32>), usize>,
    parties: Vec<Party>,
}

impl<'a> Directory<'a> {
    pub fn of(view: &'a View) -> Self {
        let mut places = HashMap::new();
        for (place, Party { host, pid, rank }) in view.parties.iter().enumerate() {
            // Containers may share a name and a process id. A peer of an old release has no rank.
            places.entry((&**host, *pid, None)).or_insert(place);
            places.insert((&**host, *pid, *rank), place);
        }
        Self { places, parties: view.parties.clone() }
    }

    pub fn knows(&self, peer: &Peer) -> bool {
        self.places.contains_key(&(&*peer.host, peer.pid, peer.rank))
    }

    fn place(&mut self, host: &'a str, pid: Option<u32>, rank: Option<u32>) -> usize {
        *self.places.entry((host, pid, rank)).or_insert_with(|| {
            self.parties.push(Party { host: host.to_owned(), pid, rank });
            self.parties.len() - 1
        })
    }
}

impl Graph {
    pub fn of(view: &View, meetings: &[Meeting]) -> Self {
        let mut directory = Directory::of(view);
        let mut edges = connections(view, &mut directory);
        for meeting in meetings {
            let node = |&party: &usize| Node { party, communicator: meeting.id };
            // The first waiter stands for all of them. Otherwise there would be an edge from every
            // waiter to every absent process.
            let (first, edge) = (node(&meeting.waiters[0]), Edge::Meeting(meeting.age_ms));
            let absent = meeting.absent.iter().filter(|&&place| view.is_waiting[place]);
            let onward = Vec::from_iter(absent.map(|it| (first, node(it))));
            let others = meeting.waiters[1..].iter().filter(|_| !onward.is_empty());
            for ends in others.map(|it| (node(it), first)).chain(onward.iter().copied()) {
                edges.entry(ends).or_insert(edge);
            }
        }
        let (mut waits, mut components) = link(&edges);
        // Both ends of a broken connection fail, and neither is the other's cause.
        let component = component_of(&components, waits.node_count());
        let circular = waits.edge_references().filter(|it| {
            let is_inside = component[it.source().index()] == component[it.target().index()];
            is_inside && matches!(it.weight(), Edge::Failure)
        });
        let circular = Vec::from_iter(circular.map(|it| (waits[it.source()], waits[it.target()])));
        if !circular.is_empty() {
            circular.iter().for_each(|ends| _ = edges.remove(ends));
            (waits, components) = link(&edges);
        }
        Self { parties: directory.parties, waits, components }
    }

    /// Gives for each node the index of its component.
    pub fn component_of(&self) -> Vec<usize> {
        component_of(&self.components, self.waits.node_count())
    }

    /// Whether that node waits for no other.
    pub fn is_root(&self, node: NodeIndex) -> bool {
        self.waits.neighbors(node).all(|next| next == node)
    }

    pub fn parties_at(&self, places: impl IntoIterator<Item = usize>) -> Vec<&Party> {
        places.into_iter().map(|place| &self.parties[place]).collect()
    }
}

/// Gives an edge for each wait and each failure that names a peer.
fn connections<'a>(view: &'a View, directory: &mut Directory<'a>) -> Edges {
    let mut edges = Edges::new();
    let processes = view.survey.processes.iter().enumerate();
    for (place, process) in processes.filter(|(_, process)| !is_frozen(process)) {
        let ends = |communicator, peer| {
            (Node { party: place, communicator }, Node { party: peer, communicator })
        };
        for port in &process.ports {
            for stall in port.stalls.iter().filter(|stall| !awaits_nic(stall)) {
                let peer = &port.peers[stall.peer];
                let ends =
                    ends(stall.communicator, directory.place(&peer.host, peer.pid, peer.rank));
                if let Edge::Requests(sum) =
                    edges.entry(ends).or_insert(Edge::Requests(StallSum::default()))
                {
                    sum.add(StallSum::of(stall));
                }
            }
        }
        for it in &process.communicators {
            if let Some(Party { host, pid, rank }) = &it.error_peer {
                edges
                    .entry(ends(it.id, directory.place(host, *pid, *rank)))
                    .or_insert(Edge::Failure);
            }
        }
    }
    edges
}

/// Makes the graph of these `edges`, and adds the edges that follow a process into other
/// communicators.
fn link(edges: &Edges) -> (DiGraph<Node, Edge>, Vec<Vec<NodeIndex>>) {
    let (mut graph, mut nodes) = (DiGraph::new(), BTreeMap::new());
    let mut waiting = BTreeMap::<usize, Vec<NodeIndex>>::new();
    for (&(from, to), &edge) in edges {
        let [a, b] =
            [from, to].map(|node| *nodes.entry(node).or_insert_with(|| graph.add_node(node)));
        graph.add_edge(a, b, edge);
        // The edges are in order, so those of one node come together.
        let theirs = waiting.entry(from.party).or_default();
        if a != b && theirs.last() != Some(&a) {
            theirs.push(a);
        }
    }
    for (node, &index) in &nodes {
        let theirs = waiting.get(&node.party).filter(|theirs| !theirs.contains(&index));
        for &next in theirs.into_iter().flatten() {
            graph.add_edge(index, next, Edge::Elsewhere);
        }
    }
    let components = kosaraju_scc(&graph);
    (graph, components)
}

fn component_of(components: &[Vec<NodeIndex>], nodes: usize) -> Vec<usize> {
    let mut places = vec![0; nodes];
    for (place, component) in components.iter().enumerate() {
        component.iter().for_each(|node| places[node.index()] = place);
    }
    places
}
