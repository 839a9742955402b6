//! Sends and receives, as NCCL makes them. On each connection the k-th message with some tag must end
//! up in the k-th buffer with that tag, whole, and nothing else in that buffer may change.

use std::collections::VecDeque;

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use weft_protocol::Failure::{Misuse, Oversized, Violation};
use weft_protocol::net::*;
use weft_protocol::wire::Handle;
use weft_protocol::{Buffer, Failure, Striping};
use weft_status::{Port, Traffic};

use crate::network::Network;
use crate::nic::SimNic;
use crate::scenario::*;
use crate::world::{Turn, Workload, check_wait};

/// How often the background thread ticks.
const TICK: Micros = 50 * MILLISECOND;

#[derive(Clone, Copy)]
struct Message {
    tag: i32,
    bytes: &'static [u8],
    source: Buffer,
    target: Buffer,
}

enum Awaited {
    Send(Message),
    Receive(Vec<Message>),
    /// With the buffer that it reads.
    Flush(Vec<Message>, Buffer),
}

impl Awaited {
    fn buffers(&self) -> Vec<Buffer> {
        match self {
            Self::Send(message) => vec![message.source],
            Self::Receive(group) => group.iter().map(|message| message.target).collect(),
            Self::Flush(_, buffer) => vec![*buffer],
        }
    }
}

enum Phase {
    Connecting(Handle),
    Accepting(ListenerId),
    Open(CommId),
    Closed,
}

/// One end of a connection.
struct End {
    stream: usize,
    owner: u64,
    peer: usize,
    phase: Phase,
    unstarted: VecDeque<Awaited>,
    started: VecDeque<(RequestId, Awaited)>,
    depth: usize,
    /// It makes no call before then, so it may get the index of a comm that has been forgotten.
    begins_at: Micros,
    /// The chance that it makes its calls in a turn.
    zeal: f64,
    /// It closes, with requests in flight, when only this many are left to start.
    quits_at: Option<usize>,
}

struct Rank {
    endpoint: Endpoint,
    ends: Vec<End>,
    next_tick: Micros,
    /// The buffers of closed comms that are still in use, their communicators, and how long they are
    /// waited for.
    orphans: Vec<(Buffer, u64, Micros)>,
    /// The sources of evicted communicators that the NIC may still read.
    pinned: Vec<Buffer>,
    has_closed_any: bool,
    /// What it has carried once all of its script has gone well.
    script: Traffic,
}

pub struct Streams {
    ranks: Vec<Rank>,
    /// By stream: whether one end has quit.
    abandoned: Vec<bool>,
    operations: usize,
    started: usize,
}

impl Streams {
    pub fn new(nics: &mut [SimNic]) -> Self {
        let rng = &mut nics[0].net().fork_rng();
        let ranks = nics.iter_mut().map(|nic| Rank::new(nic, rng)).collect();
        let mut streams = Self { ranks, abandoned: Vec::new(), operations: 0, started: 0 };
        let (style, ranks) = (nics[0].net().scenario.style, nics.len());
        let (count, messages, largest) = match style {
            Style::Plain if rng.random_bool(0.2) => (rng.random_range(6..20), 8, 2000),
            Style::Plain => (rng.random_range(1..=ranks + 1), 20, 2000),
            Style::Fan => (2 * ranks, 30, 2000),
            Style::Wide => (ranks, 6, 2000),
            Style::Long => (rng.random_range(1..=2), 300, 700),
            Style::Heavy => (1, 120, 200_000),
        };
        let funnel = style != Style::Fan && rng.random_bool(0.3);
        for _ in 0..count {
            let from = if style == Style::Fan { 0 } else { rng.random_range(0..ranks) };
            let to = if funnel { 0 } else { (from + rng.random_range(1..ranks)) % ranks };
            let messages = rng.random_range(messages / 4..=messages);
            let owner = rng.random_range(COMMUNICATORS);
            let groups = groups(nics, rng, ([from, to], owner), messages, largest);
            streams.add(nics, rng, ([from, to], owner), groups);
        }
        // Receivers post in the order of the streams, and senders go last to first or at random.
        let is_shuffled = rng.random();
        for Rank { ends, .. } in &mut streams.ranks {
            ends.sort_by_cached_key(|end| match end.phase {
                Phase::Connecting(_) if is_shuffled => rng.random(),
                Phase::Connecting(_) => -(end.stream as i32),
                _ => end.stream as i32,
            });
        }
        streams
    }

    fn add(
        &mut self,
        nics: &mut [SimNic],
        rng: &mut SmallRng,
        ([from, to], owner): ([usize; 2], u64),
        groups: Vec<Vec<Message>>,
    ) {
        // The sender takes a group's tags in an order of its own, and each tag's messages in theirs.
        let mut sends = VecDeque::new();
        for mut group in groups.iter().cloned() {
            let mut tags: Vec<_> = group.iter().map(|message| message.tag).collect();
            tags.shuffle(rng);
            sends.extend(tags.into_iter().map(|tag| {
                let place = group.iter().position(|message| message.tag == tag).unwrap();
                Awaited::Send(group.remove(place))
            }));
        }
        for message in groups.iter().flatten() {
            let bytes = message.bytes.len() as u64;
            self.ranks[from].script +=
                Traffic { sent_messages: 1, sent_bytes: bytes, ..Traffic::default() };
            self.ranks[to].script +=
                Traffic { received_messages: 1, received_bytes: bytes, ..Traffic::default() };
        }
        let begins_at = if rng.random_bool(0.04) { up_to(rng, 12 * SECOND) } else { 0 };
        let receives = groups.into_iter().map(Awaited::Receive).collect();
        let (listener, handle) =
            self.ranks[to].endpoint.listen(&mut nics[to], Communicator(owner)).unwrap();
        for (rank, peer, phase, unstarted) in [
            (from, to, Phase::Connecting(handle), sends),
            (to, from, Phase::Accepting(listener), receives),
        ] {
            self.operations += unstarted.len();
            nics[rank].net().hosts[rank].hold_up(begins_at);
            self.ranks[rank].ends.push(End {
                stream: self.abandoned.len(),
                owner,
                peer,
                phase,
                started: VecDeque::new(),
                begins_at,
                depth: pick(rng, &[1, 2, 8, 32]),
                zeal: pick(rng, &[0.2, 1.0, 1.0]),
                quits_at: rng.random_bool(0.02).then(|| rng.random_range(0..unstarted.len())),
                unstarted,
            });
        }
        self.abandoned.push(false);
    }
}

/// The receives of one connection.
fn groups(
    nics: &mut [SimNic],
    rng: &mut SmallRng,
    ([from, to], owner): ([usize; 2], u64),
    messages: usize,
    largest: usize,
) -> Vec<Vec<Message>> {
    let (tags, widest) = (rng.random_range(1..=4), nics[0].net().scenario.widest);
    let (gpu_share, small_share) = (pick(rng, &[0.0, 0.5, 1.0]), pick(rng, &[0.0, 0.3, 0.8]));
    // Like NCCL's staging buffer: one region for many messages, so that grants can omit keys.
    let staging = nics[to].register(owner);
    let mut message = |rng: &mut SmallRng| {
        let small = rng.random_bool(small_share);
        let len = if small { up_to(rng, 300) as usize - 1 } else { rng.random_range(1..=largest) };
        let (bytes, capacity) = (payload(rng, len), len + pick(rng, &[0, 40]));
        let on_host = !rng.random_bool(gpu_share / 2.0) || len == 0;
        let source = nics[from].lend(owner, bytes.to_vec(), on_host);
        let region = if rng.random() { staging } else { nics[to].register(owner) };
        let target = nics[to].memory().lend(region, vec![0; capacity], !rng.random_bool(gpu_share));
        Message { tag: rng.random_range(0..tags), bytes, source, target }
    };
    let (mut groups, mut left) = (Vec::new(), messages);
    while left > 0 {
        let width = rng.random_range(1..=widest.min(left));
        groups.push((0..width).map(|_| message(rng)).collect());
        left -= width;
    }
    groups
}

impl Rank {
    fn new(nic: &mut SimNic, rng: &mut SmallRng) -> Self {
        let mut config = nic.config();
        let can_have_threads = config.introduction.keepalive.is_some() && nic.rails() > 1;
        config.introduction.eager_bytes = pick(rng, &[0, 64, 256, 256]);
        config.striping = Striping {
            stripe_bytes: pick(rng, &[128, 512]),
            rounds_up: rng.random(),
            threaded_bytes: pick(rng, &[None, Some(256)]).filter(|_| can_have_threads),
            // Such a provider holds completions back in software, so no queue can be overrun.
            packet_bytes: if nic.net().scenario.max_landings >= 1000 {
                pick(rng, &[0, 128])
            } else {
                0
            },
        };
        let sends_in_place = config.is_offloaded && !nic.net().scenario.checksums;
        let options = Options {
            small_bytes: pick(rng, &[0, 16, u32::MAX]),
            copied_bytes: pick(rng, &[None, Some(0), Some(16)]).filter(|_| sends_in_place),
            is_eager_from_gpu: sends_in_place && rng.random(),
            is_eager_behind_writes: rng.random(),
            ..Options::default()
        };
        let endpoint = nic.endpoint(config, pick(rng, &[0, 3, 20, 20]), options);
        let (ends, next_tick, orphans, pinned, has_closed_any, script) = Default::default();
        Self { endpoint, ends, next_tick, orphans, pinned, has_closed_any, script }
    }
}

impl End {
    /// Returns whether anything changed.
    fn advance(
        &mut self,
        endpoint: &mut Endpoint,
        nic: &mut SimNic,
        is_doomed: bool,
    ) -> Result<bool, Box<Failure>> {
        let now = nic.now();
        let opened = match self.phase {
            Phase::Connecting(ref handle) => {
                endpoint.connect(nic, Communicator(self.owner), handle, now)?.map(CommId::Send)
            }
            Phase::Accepting(listener) => {
                let accepted = endpoint.accept(nic, listener, now)?;
                // A listener cannot know who will call it: it is NCCL that gives up on that rank.
                if accepted.is_none() && is_doomed {
                    return Err(Failure::Aborted.into());
                }
                accepted.inspect(|_| endpoint.close_listener(nic, listener)).map(CommId::Recv)
            }
            Phase::Open(id) => {
                let (started, finished) =
                    (self.start(endpoint, nic, id)?, self.finish(endpoint, nic, id)?);
                return Ok(started || finished);
            }
            Phase::Closed => None,
        };
        Ok(opened.map(|id| self.phase = Phase::Open(id)).is_some())
    }

    fn start(
        &mut self,
        endpoint: &mut Endpoint,
        nic: &mut SimNic,
        id: CommId,
    ) -> Result<bool, Box<Failure>> {
        let (before, burst) = (self.started.len(), nic.net().rng.random_range(1..=8));
        while self.started.len() < self.depth.min(before + burst)
            && let Some(next) = self.unstarted.front()
            && let Some(request) = match (next, id) {
                (Awaited::Send(it), CommId::Send(id)) => {
                    endpoint.send(nic, id, it.source, it.tag)?
                }
                (Awaited::Receive(group), CommId::Recv(id)) => {
                    let group: Vec<_> = group.iter().map(|one| (one.target, one.tag)).collect();
                    endpoint.receive(nic, id, &group)?
                }
                _ => unreachable!("a comm has one direction"),
            }
        {
            self.started.extend(self.unstarted.pop_front().map(|awaited| (request, awaited)));
        }
        Ok(self.started.len() > before)
    }

    fn finish(
        &mut self,
        endpoint: &mut Endpoint,
        nic: &mut SimNic,
        id: CommId,
    ) -> Result<bool, Box<Failure>> {
        let mut any = false;
        while let Some(&(request, _)) = self.started.front()
            && let Some(sizes) = test(endpoint, nic, id, request)?
            && let Some((_, awaited)) = self.started.pop_front()
        {
            assert!(test(endpoint, nic, id, request).is_err(), "a request was done twice");
            any = true;
            match awaited {
                Awaited::Send(Message { source, .. }) => {
                    assert_eq!(*sizes, [source.len() as u32]);
                    assert!(
                        !endpoint.is_using(None, source.region()),
                        "a finished send is still in use"
                    );
                    nic.memory().take_back(source);
                }
                Awaited::Receive(group) => {
                    check_received(nic, &group, &sizes);
                    self.flush(endpoint, nic, id, group)?;
                }
                Awaited::Flush(group, buffer) => {
                    nic.memory().take_back(buffer);
                    group.iter().for_each(|message| nic.memory().assert_flushed(message.target));
                }
            }
        }
        Ok(any)
    }

    fn flush(
        &mut self,
        endpoint: &mut Endpoint,
        nic: &mut SimNic,
        id: CommId,
        group: Vec<Message>,
    ) -> Result<(), Box<Failure>> {
        let is_needed = nic.net().scenario.flushes && group.iter().any(|it| !it.target.on_host());
        if is_needed && let CommId::Recv(id) = id {
            let buffer = nic.lend(self.owner, vec![0], false);
            match endpoint.flush(nic, id, buffer)? {
                Some(request) => self.started.push_back((request, Awaited::Flush(group, buffer))),
                None => group.iter().for_each(|one| nic.memory().assert_flushed(one.target)),
            }
        }
        Ok(())
    }

    fn is_sending(&self) -> bool {
        matches!(self.phase, Phase::Open(CommId::Send(_)))
    }

    /// Gives the buffers of the requests that were in flight.
    fn close(&mut self, endpoint: &mut Endpoint, nic: &mut SimNic) -> Vec<Buffer> {
        match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Connecting(handle) => endpoint.hang_up(nic, Communicator(self.owner), &handle),
            Phase::Accepting(listener) => endpoint.close_listener(nic, listener),
            Phase::Open(id) => endpoint.close(nic, id),
            Phase::Closed => {}
        }
        self.started.drain(..).flat_map(|(_, awaited)| awaited.buffers()).collect()
    }
}

/// The sizes of `request`, if it is done.
pub fn test(
    endpoint: &mut Endpoint,
    nic: &mut SimNic,
    id: CommId,
    request: RequestId,
) -> Polled<Vec<u32>> {
    let mut sizes = Vec::new();
    Ok(endpoint.test(nic, id, request, |it| sizes = it.into())?.then_some(sizes))
}

fn check_received(nic: &SimNic, group: &[Message], sizes: &[u32]) {
    assert_eq!(sizes.len(), group.len());
    for (&Message { bytes, target, .. }, &size) in group.iter().zip(sizes) {
        let found = nic.memory().take_back(target);
        let (message, rest) = found.split_at(bytes.len());
        assert!(message == bytes, "rank {}: {target:x?} is done with the wrong bytes", nic.rank);
        assert!(rest.iter().all(|&byte| byte == 0), "bytes behind a message were written");
        assert_eq!(size as usize, bytes.len(), "a receive is done with the wrong size");
        nic.net().count("messages checked");
    }
}

impl Workload for Streams {
    fn turn(&mut self, nic: &mut SimNic, thorough: bool) -> Turn {
        let (rank, now, mut turn) = (nic.rank, nic.net().now, Turn::Idle);
        let Rank { endpoint, ends, next_tick, orphans, pinned, has_closed_any, .. } =
            &mut self.ranks[rank];
        if now >= *next_tick || endpoint.is_watching() {
            *next_tick = now + TICK;
            endpoint.tick(nic, nic.now());
        }
        // Once a comm has been forgotten, a frame that its peer's `Close` has overtaken is dropped.
        let may_drop =
            *has_closed_any || !nic.net().scenario.is_calm() || self.abandoned.contains(&true);
        assert!(may_drop || endpoint.dropped() == 0, "rank {rank} has dropped something");
        let (is_serial, mut has_sender) = (nic.net().scenario.is_serial, false);
        for end in ends.iter_mut().filter(|end| end.begins_at <= now) {
            let is_open = matches!(end.phase, Phase::Open(_));
            check_wait(&nic.net(), rank, (!is_serial).then_some(end.peer), is_open);
            if is_serial && end.is_sending() && std::mem::replace(&mut has_sender, true) {
                nic.net().count("senders that waited for their turn");
                continue;
            }
            if !thorough && !nic.net().rng.random_bool(end.zeal) {
                continue;
            }
            let excused = nic.net().is_doomed([rank, end.peer]) || self.abandoned[end.stream];
            let before = end.unstarted.len();
            let outcome = end.advance(endpoint, nic, excused);
            self.started += before - end.unstarted.len();
            if let Err(failure) = &outcome {
                let (mut network, peer) = (nic.net(), end.peer);
                trace!(network, "rank {rank}, with rank {peer}: {failure}");
                assert!(excused, "rank {rank} has an error, but rank {peer} is well: {failure}");
                let is_false = matches!(**failure, Violation(_) | Misuse(_) | Oversized { .. });
                assert!(!is_false, "rank {rank} blames a well-behaved application: {failure}");
                network.count("errors with a cause");
            }
            let quits = end.quits_at.is_some_and(|left| end.unstarted.len() <= left);
            self.abandoned[end.stream] |= quits;
            if outcome.is_err() || quits || (end.unstarted.is_empty() && end.started.is_empty()) {
                trace!(nic.net(), "rank {rank} closes stream {}", end.stream);
                *has_closed_any = true;
                let deadline = now + pick(&mut nic.net().rng, &[0, SECOND]);
                orphans.extend(
                    end.close(endpoint, nic).into_iter().map(|one| (one, end.owner, deadline)),
                );
            }
            if outcome != Ok(false) {
                turn = Turn::Advanced;
            }
        }
        ends.retain(|end| !matches!(end.phase, Phase::Closed));
        let unused = orphans.extract_if(.., |it| !endpoint.is_using(None, it.0.region()));
        let unpinned = pinned.extract_if(.., |it| !endpoint.is_transferring(it.region()));
        unused.map(|it| it.0).chain(unpinned).for_each(|it| _ = nic.memory().take_back(it));
        if !pinned.is_empty() {
            check_wait(&nic.net(), rank, None, true);
        }
        match orphans.iter().find(|it| it.2 <= now) {
            None if ends.is_empty() && orphans.is_empty() && pinned.is_empty() => Turn::Finished,
            None => turn,
            Some(_) if !nic.net().scenario.can_evict() => Turn::Aborted,
            Some(&(_, owner, _)) => {
                self.evict(nic, owner);
                Turn::Advanced
            }
        }
    }

    fn evict(&mut self, nic: &mut SimNic, owner: u64) {
        let Rank { endpoint, ends, orphans, pinned, .. } = &mut self.ranks[nic.rank];
        let mut buffers: Vec<_> =
            orphans.extract_if(.., |it| it.1 == owner).map(|it| it.0).collect();
        for end in ends.extract_if(.., |end| end.owner == owner) {
            self.abandoned[end.stream] = true;
            if let Phase::Connecting(handle) = &end.phase {
                endpoint.hang_up(nic, Communicator(owner), handle);
            }
            buffers.extend(end.started.iter().flat_map(|(_, awaited)| awaited.buffers()));
        }
        endpoint.evict(nic, Communicator(owner));
        nic.memory().evicted |= 1 << owner;
        pinned.extend(buffers.extract_if(.., |it| endpoint.is_transferring(it.region())));
        buffers.into_iter().for_each(|it| _ = nic.memory().take_back(it));
        if !ends.is_empty() {
            nic.net().count("communicators evicted beside others");
        }
    }

    fn has_met(&self, network: &Network) -> bool {
        let living = self.ranks.iter().zip(&network.hosts).filter(|(_, host)| !host.gone);
        living.flat_map(|(rank, _)| &rank.ends).all(|end| matches!(end.phase, Phase::Open(_)))
    }

    fn share(&self) -> f64 {
        self.started as f64 / self.operations as f64
    }

    fn end(&mut self, nic: &mut SimNic, abort: bool) {
        let Rank { endpoint, script, .. } = &mut self.ranks[nic.rank];
        if abort {
            endpoint.abort(nic);
        } else if !self.abandoned.contains(&true) && nic.net().hosts.iter().all(|it| !it.doomed) {
            let Port { traffic, rails, .. } =
                nic.collect(|nic, start| endpoint.report(nic, nic.now(), start));
            assert_eq!(
                Traffic { retries: 0, errors: 0, ..traffic },
                *script,
                "the counts are wrong"
            );
            let by_rail: u64 =
                rails.iter().map(|it| it.traffic.sent_bytes + it.traffic.received_bytes).sum();
            assert_eq!(by_rail, script.sent_bytes + script.received_bytes);
        }
    }

    fn linger(&mut self, nic: &mut SimNic, abort: bool) -> bool {
        let endpoint = &mut self.ranks[nic.rank].endpoint;
        endpoint.tick(nic, nic.now());
        if abort { endpoint.is_silent() } else { endpoint.is_drained() }
    }

    fn has_let_go(&self, nic: &SimNic) -> bool {
        let (endpoint, host) = (&self.ranks[nic.rank].endpoint, &nic.net().hosts[nic.rank]);
        host.rails.iter().all(|rail| rail.routes.is_empty())
            && !(0..host.memory.owners.len() as u32).any(|it| endpoint.is_using(None, it))
    }
}
