//! One timed run of messages between the two ranks. Rank 0 does the timing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use weft_host::Pattern;

use super::contestant::{Buffers, Contestant};
use super::plan::Test;
use crate::ranks::Rank;

/// One test by one contestant. Every message has its own memory and contents, so that all of them
/// can be prepared before the clock starts and checked after it stops.
pub struct Burst<'a> {
    pub test: &'a Test,
    pub buffers: &'a Buffers,
    /// The number of this burst in the run. It seeds the messages' contents.
    pub serial: u64,
}

impl Burst<'_> {
    /// Moves and checks the messages. Rank 0 returns its times in microseconds: one for each
    /// message of a ping-pong, or one for a whole stream.
    pub fn run(&self, rank: &Rank, contestant: &mut dyn Contestant) -> Result<Vec<f64>> {
        let (me, other) = (rank.index, 1 - rank.index);
        let is_two_way = self.test.is_ping_pong();
        let (sends, receives) = (is_two_way || me == 1, is_two_way || me == 0);
        let mut steps = || -> Result<_> {
            self.prepare(me, sends, receives);
            let samples = match me {
                0 => self.lead(rank, contestant)?,
                _ => self.follow(rank, contestant).map(|()| Vec::new())?,
            };
            // Neither rank may use the memory bus for checking while the other is still timed.
            rank.peer.barrier()?;
            if receives {
                self.check(other)?;
            }
            Ok(samples)
        };
        steps()
            .with_context(|| format!("moving {} through the {}", self.test.size, contestant.name()))
    }

    /// Fills what rank `me` sends, and blanks what it receives into.
    pub fn prepare(&self, me: usize, sends: bool, receives: bool) {
        let Buffers { outgoing, incoming } = self.buffers;
        for index in 0..self.test.messages {
            if sends {
                self.pattern(me, index).fill(&**outgoing, self.test.slot(index));
            }
            if receives {
                Pattern::Blank.fill(&**incoming, self.test.slot(index));
            }
        }
    }

    fn lead(&self, rank: &Rank, contestant: &mut dyn Contestant) -> Result<Vec<f64>> {
        let test = self.test;
        let mut samples = Vec::with_capacity(test.messages);
        // The clock starts before the other rank is told to go, so that all work is timed.
        rank.peer.receive(&mut [0])?;
        let mut start = Instant::now();
        rank.peer.send(&[0])?;
        if !test.is_ping_pong() {
            contestant.receive_all(test)?;
            return Ok(vec![micros(start.elapsed()) / test.messages as f64]);
        }
        start = Instant::now();
        for index in 0..test.messages {
            contestant.exchange(test, Some(index), Some(index))?;
            let end = Instant::now();
            samples.push(micros(end - start) / 2.0);
            start = end;
        }
        Ok(samples)
    }

    fn follow(&self, rank: &Rank, contestant: &mut dyn Contestant) -> Result<()> {
        let test = self.test;
        rank.peer.barrier()?;
        if !test.is_ping_pong() {
            return contestant.send_all(test);
        }
        // Each step answers the last ping and waits for the next.
        (0..=test.messages).try_for_each(|step| {
            let next = (step < test.messages).then_some(step);
            contestant.exchange(test, step.checked_sub(1), next)
        })
    }

    pub fn check(&self, sender: usize) -> Result<()> {
        let incoming = &*self.buffers.incoming;
        (0..self.test.messages).try_for_each(|index| {
            let checked = (self.pattern(sender, index)).check(incoming, self.test.slot(index));
            checked.with_context(|| format!("message {index} arrived wrong"))
        })
    }

    fn pattern(&self, sender: usize, index: usize) -> Pattern {
        Pattern::Seeded(self.serial << 32 | (index * 2 + sender) as u64)
    }
}

pub fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}
