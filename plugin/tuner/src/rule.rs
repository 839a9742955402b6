//! A rule: the choice to make for the collectives that it matches.

use std::fmt;
use std::ops::RangeInclusive;

use weft_settings::show_bytes;

use crate::names::{Collective, Pair};

/// The size of a communicator, as NCCL counts it. An NVLink domain of several hosts is one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Shape {
    pub nodes: usize,
    pub ranks: usize,
}

/// What NCCL asks a tuner about.
#[derive(Clone, Copy, Debug)]
pub struct Question {
    /// The collective, or `None` for one that only a newer NCCL knows.
    pub collective: Option<Collective>,
    /// The larger of one rank's input and its output.
    pub bytes: usize,
    /// How many collectives of its group share a channel.
    pub pipelined: usize,
    /// Whether its buffers are registered. NCCL requires that of all ranks or none.
    pub is_registered: bool,
}

/// How to run a collective. A field that is `None` is left to NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Choice {
    #[allow(missing_docs)]
    pub pair: Pair,
    /// The most channels to use. NCCL caps the number at the channels that the communicator has.
    pub channels: Option<usize>,
    /// The chunk size in bytes. NCCL caps it at what its buffers hold.
    pub chunk: Option<usize>,
}

/// A choice, and the questions that it answers. A field that is `None` matches every value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Rule {
    pub collective: Collective,
    pub nodes: Option<usize>,
    pub ranks: Option<usize>,
    pub bytes: RangeInclusive<usize>,
    pub pipelined: Option<usize>,
    pub is_registered: Option<bool>,
    pub choice: Choice,
}

impl Choice {
    /// NCCL has no more channels than this.
    pub(crate) const CHANNELS: RangeInclusive<usize> = 1..=64;
    /// The chunk sizes that a rule may give. NCCL rounds a chunk down to a multiple of up to 1,920
    /// bytes and then divides by the result, so a tiny chunk would divide by zero.
    pub(crate) const CHUNKS: RangeInclusive<usize> = 4 << 10..=1 << 30;
}

impl From<Pair> for Choice {
    fn from(pair: Pair) -> Self {
        Self { pair, channels: None, chunk: None }
    }
}

impl Rule {
    /// The rule for these sizes on communicators of exactly that `shape`.
    pub fn new(
        collective: Collective,
        shape: Shape,
        bytes: RangeInclusive<usize>,
        choice: Choice,
    ) -> Self {
        let (nodes, ranks) = (Some(shape.nodes), Some(shape.ranks));
        Self { collective, nodes, ranks, bytes, pipelined: None, is_registered: None, choice }
    }

    /// Whether the rule applies to communicators of that `shape`.
    pub fn fits(&self, shape: Shape) -> bool {
        self.nodes.is_none_or(|it| it == shape.nodes)
            && self.ranks.is_none_or(|it| it == shape.ranks)
    }

    /// Whether the rule matches `question` on a communicator of that `shape`.
    pub fn answers(&self, shape: Shape, question: &Question) -> bool {
        question.collective == Some(self.collective)
            && self.bytes.contains(&question.bytes)
            && self.fits(shape)
            && self.pipelined.is_none_or(|it| it == question.pipelined)
            && self.is_registered.is_none_or(|it| it == question.is_registered)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        let Self { nodes, ranks } = *self;
        write!(f, "{ranks} rank{} on {nodes} node{}", plural(ranks), plural(nodes))
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.pair)?;
        self.channels.iter().try_for_each(|channels| write!(f, " channels={channels}"))?;
        self.chunk.iter().try_for_each(|&chunk| write!(f, " chunk={}", show_bytes(chunk)))
    }
}

/// As a line of a tuner file.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [nodes, ranks] =
            [self.nodes, self.ranks].map(|it| it.map_or("any".to_owned(), |it| it.to_string()));
        let [from, to] = [self.bytes.start(), self.bytes.end()].map(|&bytes| match bytes {
            usize::MAX => "any".to_owned(),
            bytes => show_bytes(bytes),
        });
        write!(
            f,
            "{:<13} {nodes:>5} {ranks:>5} {from:>8} {to:>8}  {}",
            self.collective, self.choice
        )?;
        self.pipelined.iter().try_for_each(|count| write!(f, " pipelined={count}"))?;
        self.is_registered.iter().try_for_each(|&it| write!(f, " registered={}", u8::from(it)))
    }
}
