//! What each of the two processes does.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::nccl::{Nccl, UniqueId};
use crate::cuda::Gpu;
use crate::ranks::Rank;
use crate::size::Size;

/// The sizes range from one element for each rank to many pipeline steps. One of them does not
/// divide evenly.
pub const SIZES: [Size; 5] = [Size(8), Size(8 << 10), Size(400_004), Size(4 << 20), Size(32 << 20)];

/// What the ranks are to do.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub nccl: PathBuf,
    pub gpus: usize,
}

pub fn run(rank: &mut Rank, job: &Job) -> Result<()> {
    let gpu = Gpu::open(rank.index % job.gpus)?;
    let nccl = Nccl::load(&job.nccl)?;
    let counts = SIZES.map(|size| size.0 / size_of::<u32>());
    let array = gpu.allocate(counts.into_iter().max().unwrap_or(1))?;
    let id = if rank.index == 0 {
        let id = nccl.unique_id()?;
        rank.peer.send(&id.0)?;
        id
    } else {
        UniqueId(rank.peer.receive_array()?)
    };
    rank.parent.progress()?;
    let communicator = nccl.join(&gpu, id, rank.index, 2)?;

    for (size, count) in SIZES.into_iter().zip(counts) {
        rank.parent.progress()?;
        let mut values: Vec<_> = (0..count).map(|i| input(rank.index, count, i)).collect();
        gpu.upload(&array, &values)?;
        communicator.all_reduce(&array, count)?;
        gpu.download(&array, &mut values)?;
        let sums = (0..count).map(|i| input(0, count, i).wrapping_add(input(1, count, i)));
        let wrong = sums.zip(values).filter(|(sum, value)| sum != value).count();
        ensure!(wrong == 0, "the all-reduce of {size} gave {wrong} wrong values of {count}");
    }
    rank.peer.barrier()?;
    communicator.destroy()
}

/// Gives one element of a rank's input. It depends on the rank, the size and the index, so that
/// stale or misplaced data gives a wrong sum. It is odd, so that a sum without some rank's share is
/// wrong too.
pub fn input(rank: usize, count: usize, index: usize) -> u32 {
    let factor = [0x9E37_79B1, 0x85EB_CA6C][rank];
    ((count + index) as u32).wrapping_mul(factor) | 1
}
