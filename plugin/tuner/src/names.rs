//! NCCL's collectives, algorithms and protocols, by its numbers and by their names.

use std::fmt;

/// A set that NCCL numbers from 0.
pub trait Named: Copy + 'static {
    /// In NCCL's order.
    const ALL: &'static [Self];
    /// What one member is called.
    const KIND: &'static str;

    /// As a tuner file spells it.
    fn name(self) -> &'static str;

    /// `None` for a number that only a newer NCCL knows.
    fn from_number(number: impl TryInto<usize>) -> Option<Self> {
        Self::ALL.get(number.try_into().ok()?).copied()
    }

    /// Reads a name in any case, with or without marks between its words.
    fn from_name(text: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().find(|it| letters(it.name()) == letters(text));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|it| it.name()).collect();
            format!("{} is no {}: expected one of {}", quoted(text), Self::KIND, names.join(", "))
        })
    }
}

/// The letters and digits of a name, in lower case.
pub(crate) fn letters(text: &str) -> String {
    text.to_lowercase().replace(['_', '-', ' '], "")
}

/// Quotes, escapes and shortens a word from the user, so that it fits in one line of a log.
pub(crate) fn quoted(text: &str) -> String {
    format!("\"{:.40}\"", text.escape_debug().to_string())
}

macro_rules! named {
    ($(#[$doc:meta])* $type:ident, $kind:literal { $($member:ident $name:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[allow(missing_docs)]
        pub enum $type {
            $($member),+
        }

        impl Named for $type {
            const ALL: &'static [Self] = &[$(Self::$member),+];
            const KIND: &'static str = $kind;

            fn name(self) -> &'static str {
                match self {
                    $(Self::$member => $name),+
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

named! {
    /// The collectives about which NCCL asks a tuner.
    Collective, "collective" {
        Broadcast "broadcast", Reduce "reduce", AllGather "allgather",
        ReduceScatter "reducescatter", AllReduce "allreduce",
    }
}

named! {
    /// The pattern in which ranks pass data on.
    Algorithm, "algorithm" {
        Tree "tree", Ring "ring", CollNetDirect "collnet_direct", CollNetChain "collnet_chain",
        Nvls "nvls", NvlsTree "nvls_tree", Pat "pat",
    }
}

named! {
    /// How a rank learns that data has arrived.
    Protocol, "protocol" { Ll "ll", Ll128 "ll128", Simple "simple" }
}

/// An algorithm and a protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Pair {
    pub algorithm: Algorithm,
    pub protocol: Protocol,
}

impl Pair {
    /// The pair that every collective has, and that is safe on every network.
    pub const RING_SIMPLE: Self = Self { algorithm: Algorithm::Ring, protocol: Protocol::Simple };

    /// Each pair, in the order of NCCL's cost table.
    pub fn all() -> impl Iterator<Item = Self> {
        let row =
            |&algorithm| Protocol::ALL.iter().map(move |&protocol| Self { algorithm, protocol });
        Algorithm::ALL.iter().flat_map(row)
    }

    /// The pair with NCCL's numbers `algorithm` and `protocol`.
    pub fn from_numbers(
        algorithm: impl TryInto<usize>,
        protocol: impl TryInto<usize>,
    ) -> Option<Self> {
        let algorithm = Algorithm::from_number(algorithm)?;
        Some(Self { algorithm, protocol: Protocol::from_number(protocol)? })
    }

    /// This pair's bit in a set of pairs. The bits are in the order of [`Pair::all`].
    pub fn bit(self) -> u32 {
        1 << (self.algorithm as usize * Protocol::ALL.len() + self.protocol as usize)
    }

    /// The members of a set of [bits](Pair::bit).
    pub fn members(set: u32) -> impl Iterator<Item = Self> {
        Self::all().filter(move |pair| set & pair.bit() != 0)
    }

    /// Whether a rule may change the chunk size for this pair.
    ///
    /// With registered buffers on a Simple ring, NCCL's proxy derives the smallest slice from the
    /// chunk size, while NCCL's kernel derives it from the size of the connection's buffer. The two
    /// agree only for the chunk size that NCCL chose.
    pub fn takes_a_chunk(self) -> bool {
        self != Self::RING_SIMPLE
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.algorithm, self.protocol)
    }
}
