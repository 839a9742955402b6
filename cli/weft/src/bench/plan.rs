//! What is to be measured.

use std::fmt;
use std::ops::Range;

use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use crate::size::Size;

/// A burst moves at most about this many bytes, so that every message can have memory of its own.
const BURST_BYTES: usize = 64 << 20;
const MAX_BURST_MESSAGES: usize = 512;
/// NCCL receives into a whole pipeline step, however small the message.
pub const STEP_BYTES: usize = 512 << 10;
/// The rate is taken over several connections, as NCCL has one for each channel.
const RATE_CHANNELS: usize = 8;
const RATE_MESSAGES: usize = 4096;
const PEER_MESSAGE: Size = Size(32 << 10);
pub const SMALLEST: Size = Size(8);

/// The options that two hosts must agree on. Each field is named as its flag is.
#[derive(clap::Args, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Plan {
    /// Measure only these [default: all]
    #[arg(long, value_name = "MEASURES", value_delimiter = ',')]
    only: Vec<Measure>,
    /// Sizes of message [default: 8,8K for latency and 128K,4M for streaming]
    #[arg(long, value_delimiter = ',', num_args = 1..)]
    sizes: Vec<Size>,
    /// Messages in flight on each connection, or receives posted ahead
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u8).range(1..=32))]
    window: u8,
    /// The memory that holds the messages. `gpu` means the first visible GPU
    #[arg(long, value_name = "MEMORY", default_value = "host")]
    pub buffers: Place,
    /// Flush each receive into GPU memory, as NCCL does before Hopper and on Grace
    #[arg(long)]
    pub flush: bool,
    /// How many peers send to one rank, in the measure `peers`
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=256))]
    fan_in: u16,
    /// Numbers of connections, each way, at which set-up is timed
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', default_value = "2048", value_parser = value_parser!(u32).range(1..=1 << 20))]
    connections: Vec<u32>,
    /// Rounds of the measure `setup`, each in new processes
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    setup_rounds: u16,
    /// Numbers of idle connections, each way, beside which latency is timed
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', default_value = "10,10000", value_parser = value_parser!(u32).range(..=1 << 20))]
    idle: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    /// One-way latency: half a ping-pong, in which the next receive is posted just before each send
    Latency,
    /// One-way latency with a window of receives posted ahead, which is refilled just after each
    /// send
    Ahead,
    /// Time per message of a one-way stream
    Stream,
    /// Small messages a second, over 8 connections
    Rate,
    /// Time per message when many peers send to one
    Peers,
    /// Latency beside few and many idle connections
    Idle,
    /// Time and resident memory to start, and for each further pair of connections
    Setup,
}

/// The kind of memory that holds the messages.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Host,
    Gpu,
}

impl Place {
    /// Its name on the command line and in JSON.
    pub fn name(self) -> &'static str {
        if self == Self::Gpu { "gpu" } else { "host" }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Gpu { "GPU" } else { "host" })
    }
}

/// One kind of burst.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Test {
    pub measure: Measure,
    pub size: Size,
    /// Messages per burst, in each direction that is used.
    pub messages: usize,
    /// Messages in flight on each connection.
    pub window: usize,
    /// The number of connections that share the messages. For [`Measure::Idle`], it is the number
    /// that stand idle.
    pub connections: usize,
}

impl Plan {
    /// The tests, in groups that are called heats. Only the processes of one heat are alive at a
    /// time.
    pub fn heats(&self) -> Vec<Vec<Test>> {
        let by_size = |measure, window, defaults: [Size; 2]| {
            let sizes = if self.sizes.is_empty() { defaults.into() } else { self.sizes.clone() };
            sizes.into_iter().map(move |size| Test::new(measure, size, window))
        };
        let latency = by_size(Measure::Latency, 1, [SMALLEST, Size(8 << 10)]);
        let ahead = by_size(Measure::Ahead, self.window, [SMALLEST, Size(8 << 10)]);
        let stream = by_size(Measure::Stream, self.window, [Size(128 << 10), Size(4 << 20)]);
        let spread = |measure, size, connections: usize, least: usize| {
            let test = Test::new(measure, size, self.window);
            vec![Test { connections, messages: least.max(2 * connections * test.window), ..test }]
        };
        let idle = ascending(&self.idle).into_iter();
        let mut heats = vec![
            latency.chain(ahead).chain(stream).collect(),
            spread(Measure::Rate, SMALLEST, RATE_CHANNELS, RATE_MESSAGES),
            spread(Measure::Peers, PEER_MESSAGE, self.fan_in.into(), MAX_BURST_MESSAGES),
            idle.map(|n| Test { connections: n, ..Test::new(Measure::Idle, SMALLEST, 1) })
                .collect(),
        ];
        heats.iter_mut().for_each(|heat| heat.retain(|test| self.has(test.measure)));
        heats.retain(|heat| !heat.is_empty());
        heats
    }

    /// The numbers of connections at which set-up is timed.
    pub fn checkpoints(&self) -> Vec<usize> {
        ascending(&self.connections)
    }

    pub fn setup_rounds(&self) -> usize {
        if self.has(Measure::Setup) { self.setup_rounds.into() } else { 0 }
    }

    fn has(&self, measure: Measure) -> bool {
        self.only.is_empty() || self.only.contains(&measure)
    }
}

fn ascending(counts: &[u32]) -> Vec<usize> {
    let mut counts: Vec<_> = counts.iter().map(|&count| count as usize).collect();
    counts.sort_unstable();
    counts.dedup();
    counts
}

/// How far apart the messages of a burst lie. Receives that are posted together do not overlap.
fn stride(measure: Measure, size: Size) -> usize {
    size.0.next_multiple_of(if measure == Measure::Ahead { STEP_BYTES } else { 128 })
}

impl Test {
    pub fn new(measure: Measure, size: Size, window: u8) -> Self {
        let messages = (BURST_BYTES / stride(measure, size)).clamp(2, MAX_BURST_MESSAGES);
        Self { measure, size, messages, window: messages.min(window.into()), connections: 1 }
    }

    pub fn is_ping_pong(&self) -> bool {
        matches!(self.measure, Measure::Latency | Measure::Ahead | Measure::Idle)
    }

    /// Where message `index` of a burst lies, in the sender's buffer and in the receiver's.
    pub fn slot(&self, index: usize) -> Range<usize> {
        let start = index * stride(self.measure, self.size);
        start..start + self.size.0
    }

    /// The range that the receive of message `index` offers. If one receive is posted at a time,
    /// the range may cover later slots, which are still empty.
    pub fn capacity(&self, index: usize) -> Range<usize> {
        let slot = self.slot(index);
        let least = if self.is_ping_pong() { STEP_BYTES } else { 0 };
        slot.start..slot.end.max(slot.start + least)
    }
}
