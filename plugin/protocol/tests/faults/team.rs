//! A GIN group: its ranks meet, make two windows, put, get and signal, and leave together.
//!
//! Each operation has bytes of its own in both windows, and they are overwritten as soon as the
//! application may: so a transfer that reads or writes them any later is caught.

use std::collections::VecDeque;

use rand::Rng;
use rand::rngs::SmallRng;
use weft_protocol::gin::{Group, Options, Place, Signal};
use weft_protocol::{Buffer, Failure};

use crate::gpu::{Delivery, Gpu};
use crate::network::Network;
use crate::nic::SimNic;
use crate::scenario::*;
use crate::world::{Turn, Workload, check_wait};

/// The windows' numbers.
const DATA: u32 = 1;
const SIGNALS: u32 = 2;

#[derive(Clone, Copy)]
struct Operation {
    peer: usize,
    get: bool,
    /// Offsets in the data windows.
    from: u64,
    to: u64,
    bytes: &'static [u8],
    signal: Option<u64>,
}

struct Rank {
    group: Group,
    gpu: Gpu,
    windows: [Buffer; 2],
    /// How many windows it has begun to make.
    added: usize,
    ready: bool,
    unstarted: VecDeque<Operation>,
    started: Vec<(usize, Operation)>,
    depth: usize,
    /// The bytes of the operations that have started, which it gives and takes.
    bytes: [u64; 2],
}

pub struct Team {
    ranks: Vec<Rank>,
    operations: usize,
    started: usize,
}

/// Each rank's operations, and the first contents of its data window.
fn script(rng: &mut SmallRng, style: Style, ranks: usize) -> Vec<(VecDeque<Operation>, Vec<u8>)> {
    let mut scripts = vec![(VecDeque::new(), vec![0]); ranks];
    let (count, sizes): (_, &[usize]) = match style {
        Style::Plain | Style::Wide | Style::Fan => {
            (50, &[0, 100, 100, 1500, 1500, 1500, 20_000, 70_000])
        }
        Style::Long => (500, &[0, 100, 700]),
        Style::Heavy => (80, &[200_000]),
    };
    let (gets, signals) = (pick(rng, &[0.0, 0.2]), pick(rng, &[0.2, 0.9]));
    for _ in 0..rng.random_range(count / 4..=count) {
        let us = if rng.random() { 0 } else { rng.random_range(0..ranks) };
        let peer = if rng.random() { ranks - 1 } else { rng.random_range(0..ranks) };
        let (get, largest) = (rng.random_bool(gets), pick(rng, sizes));
        let len = rng.random_range(0..=largest);
        let bytes = payload(rng, len);
        let (giver, taker) = if get { (peer, us) } else { (us, peer) };
        let from = scripts[giver].1.len() as u64;
        scripts[giver].1.extend_from_slice(bytes);
        let to = scripts[taker].1.len() as u64;
        scripts[taker].1.append(&mut vec![0; len]);
        let signal = (!get && rng.random_bool(signals)).then(|| rng.random());
        scripts[us].0.push_back(Operation { peer, get, from, to, bytes, signal });
    }
    // The last put to each peer has a signal, so that all are checked.
    for (operations, _) in &mut scripts {
        for peer in 0..ranks {
            if let Some(last) = operations.iter_mut().rfind(|one| one.peer == peer && !one.get) {
                last.signal.get_or_insert(1);
            }
        }
    }
    scripts
}

impl Team {
    pub fn new(nics: &mut [SimNic]) -> Self {
        let rng = &mut nics[0].net().fork_rng();
        let Scenario { style, flushes, keepalive, .. } = nics[0].net().scenario;
        let handles: Vec<_> = nics.iter_mut().map(SimNic::handle).collect();
        let (direct, reads, pulls) =
            (!keepalive && rng.random_bool(0.7), rng.random(), rng.random_bool(0.7));
        let options = Options { direct, flushes, reads, pulls };
        let scripts = script(rng, style, nics.len());
        let rank = |(nic, (unstarted, data)): (&mut SimNic, _)| {
            let mut config = nic.config();
            config.striping.stripe_bytes = pick(rng, &[128, 512]);
            config.striping.rounds_up = rng.random();
            let windows =
                [data, vec![0; 8 * handles.len()]].map(|it| nic.lend(0, it, rng.random_bool(0.3)));
            let (rank, now) = (nic.rank, nic.now());
            Rank {
                group: Group::new(nic, config, options, (&handles, rank), now).unwrap(),
                gpu: Gpu::new(nic),
                windows,
                added: 0,
                ready: false,
                unstarted,
                started: Vec::new(),
                depth: pick(rng, &[1, 8, 200]),
                bytes: [0; 2],
            }
        };
        let ranks: Vec<_> = nics.iter_mut().zip(scripts).map(rank).collect();
        let operations = ranks.iter().map(|rank| rank.unstarted.len()).sum();
        Self { ranks, operations, started: 0 }
    }

    fn bytes_at(&self, rank: usize, offset: u64, bytes: &[u8]) -> Buffer {
        self.ranks[rank].windows[0].slice(offset, bytes.len() as u64)
    }

    /// Returns whether anything changed.
    fn advance(&mut self, nic: &mut SimNic) -> Result<bool, Failure> {
        let rank = &mut self.ranks[nic.rank];
        if rank.group.is_gathering()? {
            return Ok(false);
        }
        if let Some(&own) = rank.windows.get(rank.added) {
            rank.added += 1;
            assert_eq!(rank.group.add_window(nic, Some(own))?, [DATA, SIGNALS][rank.added - 1]);
            return Ok(true);
        }
        rank.ready = true;
        let (finished, started) = (self.finish(nic)?, self.start(nic)?);
        Ok(finished || started)
    }

    fn start(&mut self, nic: &mut SimNic) -> Result<bool, Failure> {
        let (us, before, burst) = (nic.rank, self.started, nic.net().rng.random_range(1..=8));
        while let rank = &mut self.ranks[us]
            && rank.started.len() < rank.depth
            && self.started < before + burst
            && let Some(operation) = rank.unstarted.pop_front()
        {
            let Operation { peer, get, from, to, bytes, signal } = operation;
            let [source, target] = [from, to].map(|offset| Place { window: DATA, offset });
            let (at, len) = (Place { window: SIGNALS, offset: 8 * us as u64 }, bytes.len() as u64);
            let request = match signal.map(|value| Signal { at, value }) {
                _ if get => rank.group.get(peer, source, target, len)?,
                signal => rank.group.put(peer, source, target, len, signal)?,
            };
            rank.started.push((request, operation));
            if nic.net().rng.random() {
                rank.group.transmit(nic, &mut rank.gpu, peer);
            }
            if !get {
                let delivery = Delivery { target: self.bytes_at(peer, to, bytes), bytes };
                self.ranks[peer].gpu.promises[us].push_back((delivery, signal));
            }
            let ends = if get { [peer, us] } else { [us, peer] };
            (0..2).for_each(|end| self.ranks[ends[end]].bytes[end] += len);
            self.started += 1;
        }
        Ok(self.started > before)
    }

    fn finish(&mut self, nic: &mut SimNic) -> Result<bool, Failure> {
        let (us, mut any) = (nic.rank, false);
        for place in (0..self.ranks[us].started.len()).rev() {
            let rank = &mut self.ranks[us];
            let (request, Operation { peer, get, from, to, bytes, .. }) = rank.started[place];
            if !rank.group.test(request)? {
                continue;
            }
            assert!(rank.group.test(request).is_err(), "a request was done twice");
            rank.started.swap_remove(place);
            any = true;
            let (mut network, giver) = (nic.net(), if get { peer } else { us });
            if get {
                let delivery = Delivery { target: self.bytes_at(us, to, bytes), bytes };
                delivery.consume(&mut network, us, "a get is done with the wrong bytes");
            }
            network.hosts[giver].memory.reuse(self.bytes_at(giver, from, bytes));
        }
        Ok(any)
    }

    fn is_over(&self) -> bool {
        self.started == self.operations
            && self.ranks.iter().all(|rank| {
                let kept = rank.gpu.promises.iter().all(VecDeque::is_empty);
                rank.ready && rank.started.is_empty() && kept
            })
    }
}

impl Workload for Team {
    fn turn(&mut self, nic: &mut SimNic, thorough: bool) -> Turn {
        check_wait(&nic.net(), nic.rank, None, self.ranks.iter().all(|rank| rank.added > 0));
        let Rank { group, gpu, .. } = &mut self.ranks[nic.rank];
        let jobs = if thorough { 1000 } else { nic.net().rng.random_range(0..6) };
        let worked = (0..jobs).take_while(|_| gpu.work()).count() > 0;
        group.tick(nic, gpu, nic.now());
        match self.advance(nic) {
            Err(failure) => {
                let (mut network, rank) = (nic.net(), nic.rank);
                trace!(network, "rank {rank}: {failure}");
                // Until its `Close` has been seen, a rank that has left looks like a killed one.
                let Network { hosts, .. } = &*network;
                let vanished = hosts[rank].unseen.iter().any(|&peer| hosts[peer].gone);
                let excused = vanished || hosts.iter().any(|host| host.doomed);
                assert!(excused, "rank {rank} has an error, but all are well: {failure}");
                assert_eq!(self.ranks[rank].group.check(), Err(failure), "an error did not stay");
                network.count("errors with a cause");
                Turn::Aborted
            }
            Ok(_) if self.is_over() && !nic.net().scenario.has_epilogue() => Turn::Finished,
            Ok(advanced) if advanced || worked => Turn::Advanced,
            Ok(_) => Turn::Idle,
        }
    }

    fn has_met(&self, _: &Network) -> bool {
        self.ranks.iter().all(|rank| rank.added > 0)
    }

    fn share(&self) -> f64 {
        if self.is_over() { ALL_DONE } else { self.started as f64 / self.operations as f64 }
    }

    fn end(&mut self, nic: &mut SimNic, abort: bool) {
        let Rank { group, bytes, .. } = &mut self.ranks[nic.rank];
        let counted = nic.collect(|nic, start| group.report(nic, nic.now(), start)).traffic;
        let read: u64 = nic.net().hosts[nic.rank].bytes_read.values().sum();
        let read = if group.is_direct() { read } else { 0 };
        let is_right = [counted.sent_bytes + read, counted.received_bytes] == *bytes;
        assert!(abort || is_right, "the counts are wrong: {counted:?}, not {bytes:?}");
        assert!(group.dropped() == 0 || !nic.net().scenario.is_calm(), "something was dropped");
        if abort { group.abort() } else { group.leave() }
    }

    fn linger(&mut self, nic: &mut SimNic, abort: bool) -> bool {
        let Rank { group, gpu, windows, .. } = &mut self.ranks[nic.rank];
        group.tick(nic, gpu, nic.now());
        if !abort && group.try_remove_window(DATA) {
            nic.memory().take_back(windows[0]);
        }
        if abort { group.is_silent() } else { group.is_drained() }
    }
}
