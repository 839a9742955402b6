//! Moves one message at a time over a wire on which every packet takes one step. Between two steps
//! both ends are called until they have nothing left to do, as if the CPUs took no time.

use anyhow::{Context, Result, ensure};
use weft_host::{Request, log};

use super::case::{Case, Costs, Figures};
use crate::bench::pipes::{Check, Load, Pipe, Setup};
use crate::bench::simulator::{Stepper, seed_random, settle};
use crate::child::Parent;

/// Enough for handshakes to have ended, and for credits to have been lent.
const WARM_UP_MESSAGES: usize = 8;
/// The number of steps by which an early receive leads its send. As many steps follow each message.
const LEAD_STEPS: usize = 4;
/// An end has nothing left to do after this many calls that ring no doorbell. A call may read only
/// a few completions, so one call is not enough.
const QUIET_CALLS: usize = 4;
const MOST_STEPS: usize = 1000;

/// The child's `main`. It answers each request for a case with the case's [`Figures`].
pub fn run(parent: &mut Parent) -> Result<()> {
    let (setup, messages): (Setup, usize) = parent.order()?;
    log::echo();
    seed_random();
    let nics = Stepper::find()?;
    let pipe = &setup.connect(&[[0, 1]], 1)?[0];
    settle();
    nics.step(1);
    nics.look();
    parent.answer(&())?;
    loop {
        let Case { place, size } = parent.order()?;
        let mean = |lead_steps| -> Result<Costs> {
            let run = |messages, check| -> Result<Costs> {
                let (load, mut sum) = (Load { place, size: size.0, check }, Costs::default());
                for number in pipe.take(messages) {
                    let [send, receive] = [End::Unposted, End::Unposted];
                    Message { pipe, nics, load, number, send, receive }
                        .run(lead_steps, &mut sum)?;
                }
                Ok(sum.per(messages))
            };
            run(WARM_UP_MESSAGES, Check::Edges)?;
            run(messages, Check::Whole)
        };
        let figures = mean(LEAD_STEPS).and_then(|ahead| Ok(Figures { ahead, together: mean(0)? }));
        parent.answer(&figures.with_context(|| format!("moving {size}, {place}"))?)?;
    }
}

enum End {
    Unposted,
    Posted(Request),
    Done,
}

struct Message {
    pipe: &'static Pipe,
    nics: Stepper,
    load: Load,
    number: usize,
    send: End,
    receive: End,
}

impl Message {
    /// Moves the message, and adds its costs to `sum`.
    fn run(mut self, lead_steps: usize, sum: &mut Costs) -> Result<()> {
        for _ in 0..lead_steps {
            self.exhaust(Self::call_receiver, sum)?;
            self.nics.step(1);
        }
        for step in 0.. {
            ensure!(step < MOST_STEPS, "a message has not ended after {MOST_STEPS} trips");
            self.exhaust(Self::call_receiver, sum)?;
            self.exhaust(Self::call_sender, sum)?;
            match (&self.send, &self.receive) {
                (End::Done, End::Done) => break,
                (_, End::Done) => {}
                _ => sum.trips += 1.0,
            }
            self.nics.step(1);
        }
        // What is still on the wire must not give the next message a head start or a delay.
        (0..LEAD_STEPS).for_each(|_| self.nics.step(1));
        self.pipe.check(self.load, self.number)
    }

    /// Repeats `call` until it has rung no doorbell [`QUIET_CALLS`] times in a row.
    fn exhaust(&mut self, call: fn(&mut Self) -> Result<bool>, sum: &mut Costs) -> Result<()> {
        let mut quiet = 0;
        while quiet < QUIET_CALLS && call(self)? {
            let rung = self.nics.look();
            let queues = rung.send_queues + rung.receive_queues;
            quiet = if queues == 0 { quiet + 1 } else { 0 };
            sum.doorbells += queues as f64;
            sum.receive_doorbells += rung.receive_queues as f64;
            sum.operations += rung.sends as f64;
            sum.receives += rung.receives as f64;
        }
        Ok(())
    }

    /// Makes the sender's next call, and returns whether there was one to make.
    fn call_sender(&mut self) -> Result<bool> {
        let Self { pipe, load, number, .. } = *self;
        self.send.call(|| pipe.isend(load, number), |it| load.is_done(pipe.sender.test(it)?))
    }

    fn call_receiver(&mut self) -> Result<bool> {
        let Self { pipe, load, number, .. } = *self;
        self.receive.call(|| pipe.irecv(load, number), |it| load.is_done(pipe.receiver.test(it)?))
    }
}

impl End {
    fn call(
        &mut self,
        post: impl FnOnce() -> Result<Option<Request>>,
        test: impl FnOnce(&mut Request) -> Result<bool>,
    ) -> Result<bool> {
        match self {
            Self::Unposted => *self = post()?.map_or(Self::Unposted, Self::Posted),
            Self::Posted(request) => {
                if test(request)? {
                    *self = Self::Done;
                }
            }
            Self::Done => return Ok(false),
        }
        Ok(true)
    }
}

impl Costs {
    fn per(mut self, messages: usize) -> Self {
        let Self { trips, doorbells, receive_doorbells, operations, receives } = &mut self;
        for figure in [trips, doorbells, receive_doorbells, operations, receives] {
            *figure /= messages as f64;
        }
        self
    }
}
