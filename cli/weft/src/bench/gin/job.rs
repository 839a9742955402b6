//! What the command asks of a pair of ranks.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::bench::plan::Test;

/// The numbers of words over which signals are spread. A plugin can merge additions to one word,
/// but not additions to many, so both are measured.
pub const WORDS: [usize; 2] = [1, 64];
/// The setting that turns Weft's batching of signals off.
pub const UNBATCHED: (&str, &str) = ("WEFT_GIN_SIGNAL_BATCH", "1");

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub plugin: PathBuf,
    pub table: u8,
    pub device: u16,
    pub rounds: u16,
    /// The tests that run through both GIN and the net table, between host buffers.
    pub tests: Vec<Test>,
    pub signals: usize,
    pub contexts: u8,
    /// The number of GPUs, if the signals' window is to be in GPU memory.
    pub gpus: Option<usize>,
}
