//! Thousands of connections, for timing set-up and for standing idle.

use anyhow::Result;
use weft_host::Context;

use super::burst::Burst;
use super::contestant::{Buffers, Contestant};
use super::link::PluginLink;
use super::plan::{Measure, SMALLEST, Test};
use crate::ranks::Rank;

/// How many pairs are made at once.
const BATCH: usize = 64;

/// Pairs of connections, one each way. Each has carried a checked message, so a plugin that
/// connects or allocates lazily has done so. They all register the same host buffers, as NCCL's
/// connections for send and receive do.
pub struct Crowd {
    batches: Vec<PluginLink>,
    buffers: Buffers,
    pairs: usize,
}

impl Crowd {
    pub fn new() -> Result<Self> {
        Ok(Self { batches: Vec::new(), buffers: Buffers::new(&[greetings(BATCH)])?, pairs: 0 })
    }

    /// Adds that many pairs. The other rank must make the same call.
    pub fn add(
        &mut self,
        pairs: usize,
        rank: &mut Rank,
        context: &Context,
        device: i32,
    ) -> Result<()> {
        let (goal, buffers) = (self.pairs + pairs, &self.buffers);
        while self.pairs < goal {
            let test = greetings(BATCH.min(goal - self.pairs));
            let contexts = vec![context; test.connections];
            let mut link = PluginLink::connect_each(&contexts, device, &rank.peer, buffers)?;
            let burst = Burst { test: &test, buffers, serial: self.pairs as u64 };
            burst.prepare(rank.index, true, true);
            for sender in [0, 1] {
                if sender == rank.index { link.send_all(&test) } else { link.receive_all(&test) }?;
            }
            burst.check(1 - rank.index)?;
            self.batches.push(link);
            self.pairs += test.connections;
            rank.parent.progress()?;
        }
        rank.peer.barrier()
    }

    pub fn close(self) -> Result<()> {
        self.batches.into_iter().try_for_each(PluginLink::close)
    }
}

/// A test that sends one message on each of the `connections`.
fn greetings(connections: usize) -> Test {
    Test { measure: Measure::Setup, size: SMALLEST, messages: connections, window: 1, connections }
}
