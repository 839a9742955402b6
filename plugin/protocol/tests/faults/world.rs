//! One seed's run: the ranks take turns, faults strike, and each closes as the runtime does.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use weft_protocol::net::Endpoint;

use crate::Counters;
use crate::network::{Host, Network};
use crate::nic::SimNic;
use crate::scenario::*;
use crate::streams::Streams;
use crate::team::Team;

/// How long a closing rank waits for its peers.
const LINGER: Micros = 500 * MILLISECOND;
/// The longest pause between two turns of a rank.
const LONGEST_NAP: Micros = 250 * MILLISECOND;
/// A killed peer is noticed within this time, and nothing keeps living ones from their work for longer.
const LONGEST_WAIT: Micros = 10 * SECOND;
/// How long a rank on a calm network may take to let go of its peers.
const TIDYING: Micros = 15 * SECOND;

/// How a rank's turn ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Idle,
    Advanced,
    Finished,
    Aborted,
}

/// The application and the protocol state of all ranks.
pub trait Workload {
    /// Makes some of the calls that are due, or if it is `thorough`, all of them.
    fn turn(&mut self, nic: &mut SimNic, thorough: bool) -> Turn;
    /// Whether every handshake is over.
    fn has_met(&self, network: &Network) -> bool;
    /// The share of all operations that have started.
    fn share(&self) -> f64;
    /// Starts to close the rank.
    fn end(&mut self, nic: &mut SimNic, abort: bool);
    /// Drives a closing rank. Returns whether its rails may close.
    fn linger(&mut self, nic: &mut SimNic, abort: bool) -> bool;
    /// Aborts one communicator of the rank, if it has several.
    fn evict(&mut self, _: &mut SimNic, _: u64) {}
    /// Whether a closing rank has given back all that it gives back before its rails close.
    fn has_let_go(&self, _: &SimNic) -> bool {
        true
    }
}

/// Fails if `rank` has waited for longer than the docs allow, for `peer` or with `None` for anyone.
/// The time counts from when those ranks last got on with their work, or were stopped.
pub fn check_wait(network: &Network, rank: usize, peer: Option<usize>, has_met: bool) {
    let hosts = (0..).zip(&network.hosts);
    let hosts = hosts.filter(|&(it, _)| peer.is_none_or(|peer| it == rank || it == peer));
    let (since, grace, doomed) = hosts.fold((0, 0, false), |(since, grace, doomed), (_, it)| {
        (it.active_at.max(since), it.grace.max(grace), it.doomed || doomed)
    });
    let limit =
        if doomed && !has_met { CONNECT_TIMEOUT + 2 * SECOND } else { LONGEST_WAIT + grace };
    assert!(network.now < since + limit, "rank {rank} hangs, in a wait for {peer:?}");
}

struct Process {
    nic: SimNic,
    nap: Micros,
    /// When its rails close at the latest, and whether it aborts.
    closing: Option<(Micros, bool)>,
    /// The process that has taken its address.
    newcomer: Option<Endpoint>,
}

struct World<W> {
    /// Only a way to the network.
    view: SimNic,
    processes: Vec<Process>,
    workload: W,
    /// When a rank of an idle GIN group was killed, which no stop of another rank may hide.
    killed_at: Option<Micros>,
}

pub fn simulate(seed: u64, traced: bool) -> Counters {
    let mut rng = SmallRng::seed_from_u64(seed);
    let network = Network::new(Scenario::new(&mut rng), rng, traced);
    trace!(network, "{:?}", network.scenario);
    let (gin, mut nics) = (network.scenario.gin, SimNic::all(network));
    match gin {
        true => World::new(Team::new(&mut nics), nics).run(),
        false => World::new(Streams::new(&mut nics), nics).run(),
    }
}

impl<W: Workload> World<W> {
    fn new(workload: W, nics: Vec<SimNic>) -> Self {
        let view = nics[0].clone();
        nics.iter().for_each(|nic| nic.net().wake(nic.rank, 1));
        let process = |nic| Process { nic, nap: 1, closing: None, newcomer: None };
        Self { view, processes: nics.into_iter().map(process).collect(), workload, killed_at: None }
    }

    fn run(mut self) -> Counters {
        let view = self.view.clone();
        let mut strikes: Vec<_> =
            view.net().scenario.strikes.iter().map(|&it| (it, None)).collect();
        while view.net().hosts.iter().any(|host| !host.gone)
            && let Some(rank) = { view.net().next_turn(Micros::MAX) }
        {
            let (now, share) =
                (view.net().now, if strikes.is_empty() { 0.0 } else { self.workload.share() });
            strikes.retain_mut(|(strike, due)| {
                share < strike.share
                    || now < *due.get_or_insert(now + strike.after)
                    || !self.strike(*strike)
            });
            if strikes.iter().any(|(strike, due)| strike.after > 0 && due.is_some()) {
                view.net().hosts[rank].hold_up(now);
            }
            let Host { gone, stopped_until, .. } = view.net().hosts[rank];
            if let Process { nic, newcomer: Some(endpoint), .. } = &mut self.processes[rank] {
                endpoint.tick(nic, nic.now());
                view.net().wake(rank, LONGEST_NAP);
            } else if !gone {
                let nap = if now < stopped_until { stopped_until - now } else { self.turn(rank) };
                view.net().wake(rank, nap);
            }
        }
        std::mem::take(&mut view.net().counters)
    }

    /// Gives the time until the next.
    fn turn(&mut self, rank: usize) -> Micros {
        let Process { nic, nap, closing, .. } = &mut self.processes[rank];
        let now = nic.net().now;
        let Host { events, stopped_until, .. } = nic.net().hosts[rank];
        let mut turn = Turn::Idle;
        match *closing {
            None => {
                let is_late =
                    self.killed_at.is_some_and(|at| now > at.max(stopped_until) + LONGEST_WAIT);
                assert!(!is_late, "rank {rank} has not noticed that another was killed");
                turn = self.workload.turn(nic, *nap > MILLISECOND);
            }
            Some((deadline, abort)) => {
                let is_calm = is_calm(&nic.net());
                let drained =
                    self.workload.linger(nic, abort) && (!is_calm || self.workload.has_let_go(nic));
                let mut network = nic.net();
                if drained || now >= deadline + if is_calm { TIDYING } else { 0 } {
                    assert!(drained || !is_calm, "rank {rank} never lets go of its peers");
                    trace!(network, "rank {rank} closes its rails; drained: {drained}");
                    // To a peer that has yet to hear its last words, it is as good as killed.
                    network.hosts[rank].doomed |= !drained && network.scenario.delays_last_words();
                    (network.hosts[rank].gone, turn) = (true, Turn::Advanced);
                }
            }
        }
        let quiet = turn == Turn::Idle && events == nic.net().hosts[rank].events;
        *nap = if quiet { (*nap * 8).min(LONGEST_NAP) } else { nic.net().reaction() };
        if turn != Turn::Idle {
            nic.net().hosts[rank].hold_up(now);
        }
        if matches!(turn, Turn::Finished | Turn::Aborted) {
            self.close(rank, turn == Turn::Aborted);
        }
        self.processes[rank].nap
    }

    fn close(&mut self, rank: usize, abort: bool) {
        let Process { nic, closing, .. } = &mut self.processes[rank];
        if closing.is_none() {
            trace!(nic.net(), "rank {rank} closes; abort: {abort}");
            nic.net().hosts[rank].doomed |= abort;
            *closing = Some((nic.net().now + LINGER, abort));
            self.workload.end(nic, abort);
        }
    }

    /// Returns false if it must wait.
    fn strike(&mut self, Strike { share, rank, fault, .. }: Strike) -> bool {
        let mut network = self.view.net();
        let (now, rails, has_met) =
            (network.now, network.scenario.rails[rank], self.workload.has_met(&network));
        if matches!(fault, Fault::RailDown { .. }) && share >= 0.0 && !has_met {
            return false;
        }
        trace!(network, "rank {rank}: {fault:?}");
        let host = &mut network.hosts[rank];
        if host.gone {
            // The victim has failed by itself, perhaps before its new watcher had heard from it.
            if share == ALL_DONE && matches!(fault, Fault::Kill) {
                network.hosts.iter_mut().for_each(|host| host.gone = true);
            }
            return true;
        }
        host.hold_up(now);
        if matches!(fault, Fault::Break { .. } | Fault::Cut | Fault::Firewall) {
            host.grace = host.grace.max(PEER_TIMEOUT + 5 * SECOND - LONGEST_WAIT);
        }
        let name = match fault {
            Fault::RailDown { rail, lasts } => {
                host.rails[rail].outages.push(now..now + lasts);
                if rail == 0 && now <= 1 {
                    "first rails failed before first contact"
                } else {
                    "rails failed"
                }
            }
            Fault::RailsInTurn { lasts, gap } => {
                for (turn, start) in (now..).step_by((lasts + gap) as usize).take(12).enumerate() {
                    host.rails[turn % rails].outages.push(start..start + lasts);
                }
                "ranks whose rails failed in turn"
            }
            Fault::RailSlow { rail, lasts } => {
                host.rails[rail].slow_until = now + lasts;
                "rails slowed"
            }
            Fault::Break { lasts } => {
                host.lossy_until = host.lossy_until.max(now + lasts);
                host.hold_up(now + lasts);
                "connections broken"
            }
            Fault::Drop { lasts } => {
                // The count is asked for after 10 s, and again if the sender was still sending.
                (host.drops_until, host.grace) = (now + lasts, PEER_TIMEOUT + 15 * SECOND);
                host.hold_up(now + lasts);
                "providers that dropped data"
            }
            Fault::Cut => {
                host.rails.iter_mut().for_each(|rail| rail.outages.push(now..Micros::MAX));
                host.doomed = true;
                "ranks cut off"
            }
            Fault::Stop { lasts } => {
                host.stopped_until = host.stopped_until.max(now + lasts);
                host.hold_up(now + lasts);
                "ranks stopped"
            }
            Fault::Kill | Fault::Restart => {
                host.is_replaced = matches!(fault, Fault::Restart);
                (host.gone, host.doomed) = (true, true);
                self.killed_at = (share == ALL_DONE).then_some(now);
                if host.is_replaced { "ranks restarted" } else { "ranks killed" }
            }
            Fault::Firewall => {
                (host.refuses_writes, host.doomed) = (true, true);
                "ranks that took no data connection"
            }
            Fault::Abort => "ranks aborted",
            Fault::Evict(_) => "communicators aborted",
            Fault::Leave => "ranks that left before another was killed",
        };
        network.count(name);
        drop(network);
        let Process { nic, newcomer, closing, .. } = &mut self.processes[rank];
        match fault {
            Fault::Abort | Fault::Leave => self.close(rank, matches!(fault, Fault::Abort)),
            Fault::Evict(owner) if closing.is_none() => self.workload.evict(nic, owner),
            Fault::Restart => {
                nic.identity += 1000;
                *newcomer = Some(nic.endpoint(nic.config(), 0, Default::default()));
            }
            _ => {}
        }
        true
    }
}

fn is_calm(network: &Network) -> bool {
    network.scenario.is_calm() && network.hosts.iter().all(|host| !host.doomed)
}
