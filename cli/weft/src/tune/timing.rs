//! Timing choices against NCCL's own, within a budget, and judging what comes out.

use std::fmt;

use anyhow::Result;
use weft_tuner::{Collective, Pair, Rule, Shape};

use super::data::Extent;
use crate::bench::statistics::{Ratio, Rounds, medians, percentile};
use crate::size::Size;

/// The number of rounds. In each round every entry runs one burst, so that the machine's drift
/// cancels out.
const ROUNDS: usize = 5;
/// The number of rounds that decide whether a file is slower. An entry that is no slower than
/// NCCL's choice loses three quarters of them less than once in a thousand times.
const ROUNDS_FOR_A_LOSS: usize = 41;
/// The time for which a burst should last. A longer burst gains little precision.
const BURST_SECONDS: f64 = 0.01;
const MAX_REPEATS: usize = 100;
/// The least gain that is worth a rule.
pub const MARGIN: f64 = 1.05;
/// A candidate that takes this many times as long as NCCL's choice gets no second round.
const HOPELESS: f64 = 1.5;

/// A collective of one size, on one of the job's groups of ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// An index into [`Bench::shapes`].
    pub group: usize,
    pub collective: Collective,
    /// The size in bytes, as NCCL tells it to a tuner.
    pub bytes: usize,
}

/// How NCCL runs a point by itself.
#[derive(Clone, Debug)]
pub struct Survey {
    pub usable: Vec<Pair>,
    /// NCCL's own choice, or `None` if that is an algorithm that is newer than this program.
    pub nccls: Option<Pair>,
    /// Whether a tuner may set the chunk size.
    pub has_chunks: bool,
    pub seconds: f64,
}

/// What runs collectives. Every rank makes the same calls, and gets the same results.
pub trait Bench {
    fn shapes(&self) -> &[Shape];

    /// The seconds since the start, as of the last call.
    fn elapsed(&self) -> f64;

    fn survey(&mut self, point: Point) -> Result<Survey>;

    /// Runs `point` once under each entry's rules, which also connects what they need. Wrong data is an error.
    fn check(&mut self, point: Point, entries: &[Vec<Rule>], extent: Extent) -> Result<()>;

    /// Runs a burst under each entry's rules, and gives the seconds of one collective on the slowest rank.
    fn round(&mut self, point: Point, entries: &[&[Rule]], repeats: usize) -> Result<Vec<f64>>;
}

/// The times of one entry, compared with those under no rules.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// NCCL's own time, divided by the entry's.
    pub gain: Ratio,
    /// The median and the quartiles of NCCL's seconds.
    pub without: [f64; 3],
    pub with: [f64; 3],
}

/// The time left for a stage.
#[derive(Clone, Copy)]
pub struct Allowance {
    /// When the stage must end, in seconds since the start.
    pub deadline: f64,
    /// The number of comparisons that share the remaining time.
    pub shares: usize,
}

/// What a comparison is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The comparison is to find a winner. Only samples of the data are checked, and a hopeless
    /// entry is dropped.
    Search,
    /// The comparison is to confirm a winner. All of the data is checked.
    Proof,
    /// The comparison is to decide whether an entry that seemed slower is so.
    Loss,
}

impl Point {
    /// The least size from `bytes` up that so many `ranks` can share in aligned parts.
    pub fn round_up(bytes: usize, ranks: usize) -> usize {
        bytes.next_multiple_of(16 * ranks)
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.collective, Size(self.bytes))
    }
}

impl Comparison {
    fn new(without: &Rounds, with: &Rounds) -> Self {
        let summary =
            |rounds| [50, 25, 75].map(|percent| percentile(&mut medians(rounds), percent));
        Self { gain: Ratio::new(without, with), without: summary(without), with: summary(with) }
    }

    /// Whether the gain is beyond the margin, and beyond twice the spread on the side that faces no
    /// gain. A round in which NCCL's own choice was held up casts no doubt on it.
    pub fn is_win(&self) -> bool {
        self.gain.median >= MARGIN && self.gain.p25.powi(2) > self.gain.median
    }

    /// Whether the entry is slower by the margin, which may be by chance.
    pub fn seems_slower(&self) -> bool {
        self.gain.median <= 1.0 / MARGIN
    }

    /// Whether the entry is slower by the margin, and by more than the spread.
    pub fn is_loss(&self) -> bool {
        self.seems_slower() && self.gain.p75 < 1.0
    }
}

/// Times each entry against no rules, where NCCL's own choice takes `seconds`. `None` if that does
/// not fit in the allowance.
pub fn compare(
    bench: &mut impl Bench,
    point: Point,
    seconds: f64,
    entries: &[Vec<Rule>],
    allowance: Allowance,
    purpose: Purpose,
) -> Result<Option<Vec<Comparison>>> {
    let left = allowance.deadline - bench.elapsed();
    let rounds = if purpose == Purpose::Loss { ROUNDS_FOR_A_LOSS } else { ROUNDS };
    let bursts = ((entries.len() + 1) * (rounds + 1)) as f64;
    if left < bursts * seconds {
        return Ok(None);
    }
    let burst = BURST_SECONDS.min(left / allowance.shares.max(1) as f64 / bursts);
    let repeats = ((burst / seconds) as usize).clamp(1, MAX_REPEATS);
    bench.check(
        point,
        entries,
        if purpose == Purpose::Proof { Extent::Whole } else { Extent::Samples },
    )?;

    let all: Vec<&[Rule]> =
        [&[][..]].into_iter().chain(entries.iter().map(Vec::as_slice)).collect();
    let mut times = vec![Rounds::new(); all.len()];
    let mut running: Vec<_> = (0..all.len()).collect();
    for round in 0..rounds {
        let rules: Vec<_> = running.iter().map(|&entry| all[entry]).collect();
        for (&entry, seconds) in running.iter().zip(bench.round(point, &rules, repeats)?) {
            times[entry].push(vec![seconds]);
        }
        if round == 0 && purpose == Purpose::Search {
            running.retain(|&entry| times[entry][0][0] <= HOPELESS * times[0][0][0]);
        }
        if running.len() == 1 {
            break;
        }
        // What runs first or last may be favoured, so all take turns at that.
        running.rotate_left(1);
    }
    Ok(Some(times[1..].iter().map(|with| Comparison::new(&times[0], with)).collect()))
}
