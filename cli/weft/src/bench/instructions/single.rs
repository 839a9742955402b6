//! One message at a time: both ends of a connection in lock step, with a NIC that takes no time.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use weft_host::{Comm, Request};

use super::job::{Job, Tally};
use super::scene::{Length, Scene};
use crate::bench::pipes::{Check, Load, Pipe, Setup};
use crate::bench::plan::{Place, STEP_BYTES};
use crate::bench::simulator::settle;
use crate::ranks::spin;

/// Messages, or idle tests, in a round.
pub const ROUND_EVENTS: usize = 32;
pub const WARM_UP_EVENTS: usize = 64;

pub struct Single {
    pipe: &'static Pipe,
    window: usize,
    /// Whether the sender learns of a receive only once the receive is tested, which NCCL does at
    /// once. Only a plugin that needs this early test gets it, and has it counted.
    needs_early_test: bool,
    /// A receive for which nothing has been sent yet.
    unanswered: Pipeline,
}

/// The requests of one end.
#[derive(Default)]
struct Pipeline {
    requests: VecDeque<Request>,
    done: usize,
    /// How many had been posted at the last test.
    posted_at_test: usize,
}

impl Pipeline {
    fn posted(&self) -> usize {
        self.done + self.requests.len()
    }

    /// Tests the oldest request, as NCCL does, and returns whether it is done.
    fn test(&mut self, comm: &Comm, load: Load, tally: &mut Tally) -> Result<bool> {
        self.posted_at_test = self.posted();
        let Some(oldest) = self.requests.front_mut() else { return Ok(false) };
        settle();
        let is_done = load.is_done(comm.test(oldest)?)?;
        if tally.count(|calls| &mut calls.test, is_done) {
            self.requests.pop_front();
            self.done += 1;
        }
        Ok(is_done)
    }

    fn expect_nothing(&mut self, comm: &Comm, load: Load, tally: &mut Tally) -> Result<()> {
        ensure!(!self.test(comm, load, tally)?, "a receive was done though nothing was sent");
        Ok(())
    }
}

impl Scene for Single {
    fn run(&mut self, load: Load, length: Length) -> Result<Tally> {
        let events = match length {
            Length::Messages(messages) => messages,
            Length::LeadIn if load.size > 0 => self.window,
            Length::WarmUp | Length::LeadIn => WARM_UP_EVENTS,
            Length::Rounds(rounds) => rounds * ROUND_EVENTS,
        };
        if load.size > 0 {
            return self.stream(load, events);
        }
        let tally = self.idle(load, events)?;
        // After a lead-in the receive stays posted, for the tests that are counted.
        if let Length::WarmUp = length {
            self.stream(Load { size: 8, ..load }, 1)?;
        }
        Ok(tally)
    }
}

impl Single {
    pub fn connect(job: &Job) -> Result<Self> {
        // The idle test is of a host buffer.
        let mut places = vec![Place::Host];
        places.extend(job.setup.places.iter().filter(|&&place| place != Place::Host));
        let pipe = &Setup { places, ..job.setup.clone() }.connect(&[[0, 1]], job.window)?[0];
        let unanswered = Pipeline::default();
        let mut single = Self { pipe, window: job.window, needs_early_test: false, unanswered };
        // Sees whether a send is refused although its receive is posted, once all else has settled.
        let load = Load { place: Place::Host, size: STEP_BYTES, check: Check::Edges };
        (0..8).try_for_each(|_| single.stream(load, 1).map(drop))?;
        single.needs_early_test = single.stream(load, 1)?.calls.isend > 1.0;
        Ok(single)
    }

    /// Tests a receive for which nothing is sent.
    fn idle(&mut self, load: Load, events: usize) -> Result<Tally> {
        if self.unanswered.requests.is_empty() {
            let next = self.pipe.take(0).start;
            self.unanswered.requests.push_back(spin(|| self.pipe.irecv(load, next))?);
        }
        let mut tally = Tally { events, ..Tally::default() };
        for _ in 0..events {
            self.unanswered.expect_nothing(&self.pipe.receiver, load, &mut tally)?;
        }
        Ok(tally)
    }

    /// Each step posts a receive, posts a send, and tests each end once. With a window, a step
    /// works on different messages, as in NCCL's pipeline, where receives are posted well ahead.
    fn stream(&mut self, load: Load, events: usize) -> Result<Tally> {
        let (pipe, first) = (self.pipe, self.pipe.take(events).start);
        let (mut receives, mut sends) = (std::mem::take(&mut self.unanswered), Pipeline::default());
        let (mut tried, mut tally) = (0, Tally { events, ..Tally::default() });
        spin(|| {
            while receives.posted() < events && receives.requests.len() < self.window {
                settle();
                let request = pipe.irecv(load, first + receives.posted())?;
                if !tally.count(|calls| &mut calls.irecv, request.is_some()) {
                    break;
                }
                receives.requests.extend(request);
            }
            let index = sends.posted();
            let is_unheard = (receives.posted_at_test..receives.posted()).contains(&index);
            if self.needs_early_test && is_unheard && receives.done == index {
                receives.expect_nothing(&pipe.receiver, load, &mut tally)?;
            }
            if index < receives.posted() && sends.requests.len() < self.window {
                tried = index + 1;
                settle();
                let request = pipe.isend(load, first + index)?;
                tally.count(|calls| &mut calls.isend, request.is_some());
                sends.requests.extend(request);
            }
            // Until its send has been tried, a test of the receive would be idle.
            let index = receives.done;
            if index < tried && receives.test(&pipe.receiver, load, &mut tally)? {
                if let Some(mut flush) = pipe.iflush(load, first + index)? {
                    spin(|| {
                        settle();
                        Ok(pipe.receiver.test(&mut flush)?)
                    })?;
                }
                pipe.check(load, first + index)?;
            }
            sends.test(&pipe.sender, load, &mut tally)?;
            Ok((sends.done.min(receives.done) == events).then_some(()))
        })?;
        Ok(tally)
    }
}
