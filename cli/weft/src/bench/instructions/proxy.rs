//! The calls of NCCL's proxy thread, in its order, as release 2.30 makes them for the Simple protocol.
//!
//! The proxy goes round a list of operations. Each sends or receives on one connection or, for
//! point-to-point, on up to 8. The GPU here takes no time: it fills or empties a step at once.

use std::collections::VecDeque;

use anyhow::Result;
use weft_host::Request;

use super::callgrind;
use super::job::{Job, Tally};
use super::scene::{Length, Scene};
use crate::bench::pipes::{Load, Pipe};
use crate::bench::simulator::{Stepper, settle};

pub const CHANNELS: usize = 4;
/// The pipeline steps that a connection has in flight, unless it shares them with the other
/// connections of its operation.
pub const STEPS: usize = 8;
/// The connections of one point-to-point operation, and the steps that they share.
const BATCH_PEERS: usize = 8;
const SHARED_STEPS: usize = 16;

/// Ranks that each run NCCL's loop, a turn at a time.
pub struct Collective {
    /// The ranks whose calls are counted.
    counted: Vec<Operation>,
    uncounted: Vec<Operation>,
    pipes: &'static [Pipe],
    /// How many steps each connection moves in a round, and how many to warm up.
    round_steps: usize,
    warm_up_steps: usize,
    nics: Stepper,
    trip_turns: u8,
}

/// One entry of the proxy's list.
struct Operation {
    is_send: bool,
    depth: usize,
    ends: Vec<End>,
}

/// One end of a connection. Its counters are numbers of messages, each at most the one before it.
struct End {
    pipe: &'static Pipe,
    last: usize,
    /// Offered to the GPU for filling, or to the plugin for receiving.
    posted: usize,
    /// Given to `isend`, or reported by `test` as received.
    moved: usize,
    /// Flushed, and passed to the GPU. Only a receiver has this stage.
    flushed: usize,
    done: usize,
    requests: VecDeque<Request>,
    flushes: VecDeque<Option<Request>>,
}

impl Collective {
    /// Two ranks, each with a receive and then a send for every channel.
    pub fn ring(job: &Job) -> Result<Self> {
        let nics = Stepper::find()?;
        let pipes = job.setup.connect(&[[0, 1], [1, 0]].repeat(CHANNELS), STEPS)?;
        let of_rank =
            |rank| pipes.chunks(2).flat_map(move |channel| Operation::both(rank, channel, STEPS));
        Ok(Self {
            counted: of_rank(0).chain(of_rank(1)).collect(),
            uncounted: Vec::new(),
            pipes,
            round_steps: STEPS,
            warm_up_steps: 3 * STEPS,
            nics,
            trip_turns: job.trip_turns,
        })
    }

    /// One rank of an all-to-all, and of each peer the part that deals with it. Only that rank is
    /// counted. It sends as many messages as it receives, so it pays for both ends of each.
    pub fn all_to_all(job: &Job) -> Result<Self> {
        let nics = Stepper::find()?;
        let depth = STEPS.min(SHARED_STEPS / BATCH_PEERS.min(job.peers));
        let pairs: Vec<_> = (1..=job.peers).flat_map(|peer| [[0, peer], [peer, 0]]).collect();
        let pipes = job.setup.connect(&pairs, depth)?;
        let batches = pipes.chunks(2 * BATCH_PEERS);
        let peers = (1..).zip(pipes.chunks(2));
        Ok(Self {
            counted: batches.flat_map(|batch| Operation::both(0, batch, depth)).collect(),
            uncounted: peers.flat_map(|(rank, pair)| Operation::both(rank, pair, depth)).collect(),
            pipes,
            round_steps: 1,
            warm_up_steps: 4,
            nics,
            trip_turns: job.trip_turns,
        })
    }

    fn operations(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.counted.iter_mut().chain(&mut self.uncounted)
    }
}

impl Scene for Collective {
    fn run(&mut self, load: Load, length: Length) -> Result<Tally> {
        let steps = match length {
            Length::Messages(messages) => messages,
            Length::WarmUp => self.warm_up_steps,
            Length::LeadIn => self.round_steps,
            Length::Rounds(rounds) => rounds * self.round_steps,
        };
        self.operations().flat_map(|it| &mut it.ends).for_each(|end| end.start(steps));
        for pipe in self.pipes {
            pipe.take(steps);
        }
        let senders = self.counted.iter().filter(|it| it.is_send).map(|it| it.ends.len());
        let mut tally = Tally { events: steps * senders.sum::<usize>(), ..Tally::default() };
        settle();
        while self.operations().any(|it| it.ends.iter().any(|end| end.done < end.last)) {
            self.nics.step(self.trip_turns);
            self.counted.iter_mut().try_for_each(|it| it.progress(load, &mut tally))?;
            callgrind::Request::Toggle.send();
            let ignored = &mut Tally::default();
            self.uncounted.iter_mut().try_for_each(|it| it.progress(load, ignored))?;
            callgrind::Request::Toggle.send();
        }
        Ok(tally)
    }
}

impl Operation {
    /// The operation in which `rank` receives on `pipes`, and the one in which it sends.
    fn both(rank: usize, pipes: &'static [Pipe], depth: usize) -> [Self; 2] {
        [false, true].map(|is_send| {
            let ours = pipes.iter().filter(|pipe| pipe.ranks[usize::from(!is_send)] == rank);
            Self { is_send, depth, ends: ours.map(End::new).collect() }
        })
    }

    fn progress(&mut self, load: Load, tally: &mut Tally) -> Result<()> {
        if self.is_send {
            return self.ends.iter_mut().try_for_each(|end| end.send(self.depth, load, tally));
        }
        // Each stage goes over all connections, and the first stage that makes progress ends the
        // turn.
        let depth = self.depth;
        let _ = self.any(|end| end.post_receive(depth, load, tally))?
            || self.any(|end| end.test_receive(load, tally))?
            || self.any(|end| end.test_flush(load, tally))?
            || self.any(|end| Ok(end.free_slots()))?;
        Ok(())
    }

    fn any(&mut self, mut stage: impl FnMut(&mut End) -> Result<bool>) -> Result<bool> {
        self.ends.iter_mut().try_fold(false, |has_moved, end| Ok(stage(end)? || has_moved))
    }
}

impl End {
    fn new(pipe: &'static Pipe) -> Self {
        let (requests, flushes) = Default::default();
        Self { pipe, last: 0, posted: 0, moved: 0, flushed: 0, done: 0, requests, flushes }
    }

    fn start(&mut self, steps: usize) {
        let first = self.pipe.take(0).start;
        [self.posted, self.moved, self.flushed, self.done] = [first; 4];
        self.last = first + steps;
    }

    fn has_room(&self, depth: usize) -> bool {
        self.posted < self.last.min(self.done + depth)
    }

    /// One turn of a sender. Offering a step to the GPU uses up the turn, and so does a send that
    /// the plugin accepts. A send that is refused is followed by a test of the oldest request.
    fn send(&mut self, depth: usize, load: Load, tally: &mut Tally) -> Result<()> {
        if self.has_room(depth) {
            self.posted += 1;
            return Ok(());
        }
        if self.moved < self.posted {
            let request = self.pipe.isend(load, self.moved)?;
            if tally.count(|calls| &mut calls.isend, request.is_some()) {
                self.requests.extend(request);
                self.moved += 1;
                return Ok(());
            }
        }
        let Some(oldest) = self.requests.front_mut() else { return Ok(()) };
        if tally.count(|calls| &mut calls.test, load.is_done(self.pipe.sender.test(oldest)?)?) {
            self.requests.pop_front();
            self.done += 1;
        }
        Ok(())
    }

    fn post_receive(&mut self, depth: usize, load: Load, tally: &mut Tally) -> Result<bool> {
        if !self.has_room(depth) {
            return Ok(false);
        }
        let request = self.pipe.irecv(load, self.posted)?;
        let is_posted = tally.count(|calls| &mut calls.irecv, request.is_some());
        self.requests.extend(request);
        self.posted += usize::from(is_posted);
        Ok(is_posted)
    }

    fn test_receive(&mut self, load: Load, tally: &mut Tally) -> Result<bool> {
        let Some(oldest) = self.requests.front_mut() else { return Ok(false) };
        let is_done = load.is_done(self.pipe.receiver.test(oldest)?)?;
        if tally.count(|calls| &mut calls.test, is_done) {
            self.requests.pop_front();
            self.flushes.push_back(self.pipe.iflush(load, self.moved)?);
            self.moved += 1;
        }
        Ok(is_done)
    }

    /// A step passes this stage in a turn of its own, even if it has no flush.
    fn test_flush(&mut self, load: Load, tally: &mut Tally) -> Result<bool> {
        let Some(oldest) = self.flushes.front_mut() else { return Ok(false) };
        if let Some(flush) = oldest
            && !tally.count(|calls| &mut calls.test, self.pipe.receiver.test(flush)?.is_some())
        {
            return Ok(false);
        }
        self.flushes.pop_front();
        self.pipe.check(load, self.flushed)?;
        self.flushed += 1;
        Ok(true)
    }

    fn free_slots(&mut self) -> bool {
        std::mem::replace(&mut self.done, self.flushed) < self.flushed
    }
}
