//! What the ranks put in, and what must come out.
//!
//! The elements are `f32`, as a job's might be, and small whole numbers, so that a sum is exact in
//! any order. Each checked run reads its input from a new place, so an old result is a wrong one.

use std::ops::Range;

use anyhow::Result;
use weft_tuner::Collective;

use crate::cuda::{DeviceArray, Gpu};

/// With more ranks, a sum could pass 2^24, above which an `f32` is not exact.
pub const MAX_RANKS: usize = 1 << 16;
pub const ELEMENT_BYTES: usize = size_of::<f32>();
/// The period of the input. It is prime, so that data that is misplaced by whole chunks is noticed.
const PERIOD: usize = 1021;
/// Every input starts at a multiple of this many elements, which is NCCL's fastest case.
const ALIGNMENT: usize = 128;
/// So many elements are copied and compared at a time.
const WINDOW: usize = 16 << 10;
/// A quick check looks at this many windows, from the first to the last.
const SAMPLES: usize = 16;

/// How much of a result to compare.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Samples,
    Whole,
}

/// The ranks of a communicator, by their numbers in the job, and this one's place among them.
pub struct Members {
    pub ranks: Vec<usize>,
    pub own: usize,
}

/// One collective on the buffers.
#[derive(Clone, Copy)]
pub struct Call {
    pub collective: Collective,
    pub from: u64,
    pub to: u64,
    /// The count of elements, as NCCL's function for this collective takes it.
    pub count: usize,
    shift: usize,
}

pub struct Buffers<'a> {
    gpu: &'a Gpu,
    input: DeviceArray,
    output: DeviceArray,
    calls: usize,
}

fn by_place(index: usize) -> usize {
    index % PERIOD * 389 % PERIOD % 127
}

fn by_rank(rank: usize) -> usize {
    rank % 127 + 1
}

impl<'a> Buffers<'a> {
    pub fn new(gpu: &'a Gpu, rank: usize, bytes: usize) -> Result<Self> {
        let elements = bytes.div_ceil(ELEMENT_BYTES);
        let room = elements + PERIOD * ALIGNMENT;
        let (input, output) = (gpu.allocate(room)?, gpu.allocate(elements)?);
        let period: Vec<_> =
            (0..PERIOD).map(|at| ((by_place(at) + by_rank(rank)) as f32).to_bits()).collect();
        let tile = period.repeat(256);
        for start in (0..room).step_by(tile.len()) {
            gpu.upload(&input.skip(start), &tile[..tile.len().min(room - start)])?;
        }
        Ok(Self { gpu, input, output, calls: 0 })
    }

    /// A collective of `bytes` among so many `ranks`, whose result differs from those before.
    pub fn call(&mut self, collective: Collective, bytes: usize, ranks: usize) -> Call {
        self.calls += 1;
        let (shift, elements) = (self.calls % PERIOD * ALIGNMENT, bytes / ELEMENT_BYTES);
        let count = if collective == Collective::AllReduce { elements } else { elements / ranks };
        let (from, to) = (self.input.skip(shift).first(elements), self.output.first(elements));
        Call { collective, from, to, count, shift }
    }

    /// Counts the wrong values that `call` has left.
    pub fn count_wrong(&self, call: &Call, members: &Members, extent: Extent) -> Result<usize> {
        let (Call { collective, count, shift, .. }, ranks) = (*call, members.ranks.len());
        let all: usize = members.ranks.iter().copied().map(by_rank).sum();
        let expected = |at: usize| match collective {
            Collective::AllGather => {
                by_place(shift + at % count) + by_rank(members.ranks[at / count])
            }
            Collective::ReduceScatter => ranks * by_place(shift + members.own * count + at) + all,
            _ => ranks * by_place(shift + at) + all,
        };
        let elements = if collective == Collective::AllGather { count * ranks } else { count };
        let (mut found, mut wrong) = (Vec::new(), 0);
        for window in windows(elements, extent) {
            found.resize(window.len(), 0);
            self.gpu.download(&self.output.skip(window.start), &mut found)?;
            wrong += window
                .zip(&found)
                .filter(|&(at, &bits)| f32::from_bits(bits) != expected(at) as f32)
                .count();
        }
        Ok(wrong)
    }
}

fn windows(elements: usize, extent: Extent) -> Vec<Range<usize>> {
    if extent == Extent::Samples && elements > SAMPLES * WINDOW {
        let start = |sample| (elements - WINDOW) * sample / (SAMPLES - 1);
        return (0..SAMPLES).map(start).map(|start| start..start + WINDOW).collect();
    }
    let step = 64 * WINDOW;
    (0..elements).step_by(step).map(|start| start..elements.min(start + step)).collect()
}
