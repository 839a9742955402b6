//! The seeded choices: how long things take, and in what pieces and order a payload travels.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::config::{Config, Replay};
use crate::nic::BLOCK;

/// The most bytes in one piece.
pub const MAX_PAYLOAD: usize = 256 << 10;

/// The part of a payload that lands in one go.
#[derive(Clone, Copy, Default)]
pub struct Piece {
    /// The piece's offset in the payload.
    pub offset: usize,
    /// The piece's length in bytes.
    pub len: usize,
    /// With this piece, every byte has been sent once.
    pub completes: bool,
    /// No piece follows, not even one that is sent again.
    pub last: bool,
    /// The time from this piece to the next.
    pub pause: Duration,
}

/// The pieces of a payload that have yet to be sent.
#[allow(missing_docs)]
pub enum Plan {
    InOrder {
        next: usize,
        len: usize,
        address: u64,
    },
    /// The pieces in reverse order: the next piece is the last element.
    Scrambled(Vec<Piece>),
}

impl Plan {
    /// A plan that sends `len` bytes to `address` in order, and never cuts a block in two.
    pub fn in_order(address: u64, len: usize) -> Self {
        Self::InOrder { next: 0, len, address }
    }

    /// A plan of one packet, which must be able to hold `len` bytes.
    pub fn whole(len: usize) -> Self {
        Self::in_order(0, len)
    }

    /// The next piece. There must be one.
    pub fn peek(&self) -> Piece {
        match *self {
            Self::InOrder { next: offset, len, address } => {
                let misalignment = (address as usize).wrapping_add(offset) % BLOCK;
                let end = len.min(offset + MAX_PAYLOAD - misalignment);
                let last = end == len;
                Piece { offset, len: end - offset, completes: last, last, pause: Duration::ZERO }
            }
            Self::Scrambled(ref pieces) => pieces[pieces.len() - 1],
        }
    }

    /// Goes on to the next piece.
    pub fn advance(&mut self) {
        let piece = self.peek();
        match self {
            Self::InOrder { next, .. } => *next += piece.len,
            Self::Scrambled(pieces) => _ = pieces.pop(),
        }
    }
}

/// The choices of one process.
pub struct Scrambler {
    rng: SmallRng,
    jitter: Duration,
    fast: bool,
    whole_blocks: bool,
}

impl Scrambler {
    /// `process` is a number that no other process of the network has.
    pub fn new(config: &Config, process: u32) -> Self {
        let rng = SmallRng::seed_from_u64(config.seed ^ u64::from(process) << 32);
        Self { rng, jitter: config.jitter, fast: config.fast, whole_blocks: config.whole_blocks }
    }

    /// A random number.
    pub fn bits(&mut self) -> u32 {
        self.rng.random()
    }

    /// True once in `count` times.
    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.random_ratio(1, count)
    }

    /// A random delay: usually up to the jitter, and once in 64 times up to twenty times the
    /// jitter.
    pub fn delay(&mut self) -> Duration {
        let jitter = self.jitter;
        if jitter.is_zero() {
            return jitter;
        }
        let limit = if self.one_in(64) { jitter * 20 } else { jitter };
        self.rng.random_range(Duration::from_nanos(1)..=limit)
    }

    /// Cuts `len` bytes for `address` at random, and shuffles the pieces. Also returns whether a
    /// piece is sent twice.
    pub fn plan(&mut self, address: u64, len: usize, replay: Replay) -> (Plan, bool) {
        if self.fast || len == 0 {
            return (Plan::in_order(address, len), false);
        }
        let mut pieces = self.cut(address, len);
        pieces.shuffle(&mut self.rng);
        let mut completing = pieces.len() - 1;
        let replays = replay != Replay::Never && self.one_in(4);
        if replays {
            pieces[completing].pause = self.delay() * 4;
            let again = pieces[self.rng.random_range(..pieces.len())];
            pieces.push(again);
            completing += usize::from(replay == Replay::Early);
        }
        pieces[completing].completes = true;
        pieces.reverse();
        pieces[0].last = true;
        (Plan::Scrambled(pieces), replays)
    }

    fn cut(&mut self, address: u64, len: usize) -> Vec<Piece> {
        let grain = if self.whole_blocks { BLOCK } else { 1 };
        let skew = address as usize % grain;
        let mut cuts: Vec<usize> = (0..len + skew).step_by(MAX_PAYLOAD).collect();
        for _ in 0..self.rng.random_range(0..=3) {
            cuts.push(self.rng.random_range(0..len + skew) / grain * grain);
        }
        cuts.iter_mut().for_each(|cut| *cut = cut.saturating_sub(skew));
        cuts.push(len);
        cuts.sort_unstable();
        cuts.dedup();
        let odds = cuts.len() as u32;
        let piece = |ends: &[usize]| {
            let pause = if self.one_in(odds) { self.delay() } else { Duration::ZERO };
            Piece { offset: ends[0], len: ends[1] - ends[0], pause, ..Piece::default() }
        };
        cuts.windows(2).map(piece).collect()
    }
}
