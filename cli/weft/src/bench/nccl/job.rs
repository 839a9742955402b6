//! What the command asks of a contestant's process.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::size::Size;

/// A burst moves about this many bytes, or one collective if that is larger.
const BURST_BYTES: usize = 64 << 20;
const MAX_BURST_COLLECTIVES: usize = 25;

/// What a contestant's process is to prepare for.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// A copy of NCCL's library for each rank.
    pub nccl: [PathBuf; 2],
    pub bursts: Vec<Burst>,
}

/// One contestant's turn at one size.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Burst {
    #[serde(rename = "bytes")]
    pub size: Size,
    pub collectives: usize,
}

impl Burst {
    pub fn new(size: Size) -> Result<Self> {
        ensure!(size.0.is_multiple_of(4), "{size} is not a whole number of 4-byte elements");
        Ok(Self { size, collectives: (BURST_BYTES / size.0).clamp(1, MAX_BURST_COLLECTIVES) })
    }
}
