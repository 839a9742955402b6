//! Sums over ports: by rail, by peer, and by what is awaited.

use std::collections::{BTreeMap, BTreeSet};

use weft_status::{Lane, LaneState, Party, Peer, Port, Stall, Traffic};

/// A lane is slow if the median speed of the other lanes is this many times its own.
const SLOW_FACTOR: u64 = 3;
/// How many bytes a lane must have sent for its speed to count.
const TELLING_BYTES: u64 = 4 << 20;

pub fn party_of(peer: &Peer) -> Party {
    Party { host: peer.host.clone(), pid: peer.pid, rank: peer.rank }
}

/// A device's name, and a rail's number on it.
pub type RailKey<'a> = (&'a str, usize);

#[derive(Default)]
pub struct RailSum<'a> {
    pub nic: &'a str,
    pub traffic: Traffic,
    /// For each peer, the worst state of the rail's lanes to that peer.
    peers: BTreeMap<Party, LaneState>,
    speeds: Vec<u64>,
}

impl RailSum<'_> {
    pub fn state(&self) -> LaneState {
        self.peers.values().copied().max().unwrap_or_default()
    }

    pub fn peers_in(&self, state: LaneState) -> BTreeSet<&Party> {
        self.peers.iter().filter(|(_, it)| **it == state).map(|(peer, _)| peer).collect()
    }

    pub fn peer_count(&self) -> usize {
        self.peers.len()
    }

    /// The median speed of the rail's lanes, in bytes a second.
    pub fn speed(&self) -> Option<u64> {
        median(self.speeds.clone())
    }
}

/// Marks the lanes that are far slower than the others. The plugin waits for more proof before it
/// avoids a lane, since a mistake would slow the job, but a report can say so sooner.
pub fn mark_slow_lanes(peer: &mut Peer) {
    let speed = |lane: &Lane| {
        let is_known = lane.state == LaneState::Up && lane.traffic.sent_bytes >= TELLING_BYTES;
        lane.bytes_per_second.filter(|_| is_known)
    };
    let speeds: Vec<_> = peer.lanes.iter().map(speed).collect();
    for (index, lane) in peer.lanes.iter_mut().enumerate() {
        let others = speeds.iter().enumerate().filter(|(other, _)| *other != index);
        let usual = median(others.filter_map(|(_, speed)| *speed).collect());
        if speeds[index].zip(usual).is_some_and(|(speed, usual)| speed < usual / SLOW_FACTOR) {
            lane.state = LaneState::Slow;
        }
    }
}

pub fn median(mut values: Vec<u64>) -> Option<u64> {
    values.sort_unstable();
    values.get(values.len().saturating_sub(1) / 2).copied()
}

pub fn rails(ports: &[Port]) -> BTreeMap<RailKey<'_>, RailSum<'_>> {
    let mut sums = BTreeMap::<_, RailSum>::new();
    for port in ports {
        for (index, rail) in port.rails.iter().enumerate() {
            let sum = sums.entry((&*port.device, index)).or_default();
            sum.nic = &rail.nic;
            sum.traffic += rail.traffic;
            for peer in &port.peers {
                for lane in peer.lanes.iter().filter(|lane| usize::from(lane.rail) == index) {
                    let worst = sum.peers.entry(party_of(peer)).or_default();
                    *worst = lane.state.max(*worst);
                    sum.speeds.extend(lane.bytes_per_second);
                }
            }
        }
    }
    sums
}

pub fn peers(ports: &[Port]) -> BTreeMap<Party, Traffic> {
    let mut sums = BTreeMap::<_, Traffic>::new();
    for peer in ports.iter().flat_map(|port| &port.peers) {
        *sums.entry(party_of(peer)).or_default() += peer.traffic;
    }
    sums
}

#[derive(Clone, Copy, Default)]
pub struct StallSum {
    pub requests: u64,
    pub bytes: u64,
    /// The age of the oldest request.
    pub age_ms: u64,
}

impl StallSum {
    pub fn of(stall: &Stall) -> Self {
        Self { requests: 1, bytes: stall.bytes, age_ms: stall.age_ms }
    }

    pub fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.age_ms = self.age_ms.max(other.age_ms);
    }
}

/// Sums the stalls for each peer and each value of `key`.
pub fn stalls<K: Ord>(ports: &[Port], key: fn(&Stall) -> K) -> BTreeMap<(Party, K), StallSum> {
    let mut sums = BTreeMap::<_, StallSum>::new();
    for port in ports {
        for stall in &port.stalls {
            let key = (party_of(&port.peers[stall.peer]), key(stall));
            sums.entry(key).or_default().add(StallSum::of(stall));
        }
    }
    sums
}
