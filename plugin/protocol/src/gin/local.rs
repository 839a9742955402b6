//! This rank's own state, which all of its members share.

use weft_buffer::Buffer;

use super::memory::BLOCKS;
use super::records::RankRecord;
use super::requests::Requests;
use super::windows::Windows;
use crate::wire::Seq;

/// The most operations in flight to one rank: half of what a write's cookie can count.
const MAX_DEPTH: usize = 128;
/// The depth of a direct group that is too large for its completion queues.
const DEPTH_WITHOUT_COOKIES: usize = 16;
/// The staging slots of all ranks together, which make 64 MiB, unless there are more ranks.
const MAX_SLOTS: usize = 8192;

/// What a rank can do.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether its NICs write natively, to GPU memory too.
    pub direct: bool,
    /// Whether the GPU sees a NIC's writes only after a read through that NIC.
    pub flushes: bool,
    /// Whether its NICs read other ranks' windows, where the group is direct.
    pub reads: bool,
    /// Whether its rails read and serve reads of host memory, where the group is not direct.
    pub pulls: bool,
}

/// How the group works. Every rank derives the same mode from the same records.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    /// How many operations may be in flight to one rank. It is 0 until all have been introduced.
    pub depth: usize,
    pub is_direct: bool,
    /// Whether the completion queues have room for writes from all ranks at once.
    pub takes_cookies: bool,
    /// Whether the target of a large put reads the data from its sender. Never set in a direct group.
    pub pulls: bool,
}

impl Mode {
    pub fn agree(records: &[RankRecord], fails_over: bool) -> Self {
        let is_direct = records.iter().all(|record| record.is_direct);
        let rails = records.iter().map(|record| record.introduction.rails.len());
        // After a failover, all stripes of a put may come by one rail.
        let fewest = if fails_over { 1 } else { rails.clone().min().unwrap_or(1) };
        let stripes_per_rail = rails.max().unwrap_or(1).div_ceil(fewest);
        let landings = records.iter().map(|record| record.max_landings as usize).min().unwrap_or(0);
        let (share, takes_cookies) = match landings / stripes_per_rail / records.len() {
            _ if !is_direct => ((MAX_SLOTS / records.len()).max(1), false),
            0 => (DEPTH_WITHOUT_COOKIES, false),
            share => (share, true),
        };
        let pulls = !is_direct && records.iter().all(|record| record.pulls);
        Self { depth: 1 << share.min(MAX_DEPTH).ilog2(), is_direct, takes_cookies, pulls }
    }

    /// Whether our part of a window, `own`, must be registered on the rails.
    pub fn registers(self, own: Buffer) -> bool {
        self.is_direct || (self.pulls && own.on_host())
    }

    /// The staging slot of operation `seq` of `rank`. No two operations in flight share a slot, and
    /// consecutive operations have adjacent slots until the rank's slots wrap.
    pub fn slot(self, rank: usize, seq: Seq) -> usize {
        rank * self.depth + seq.0 as usize % self.depth
    }

    /// How many adjacent slots there are from that of operation `seq` until the rank's slots wrap.
    pub fn slots_from(self, seq: Seq) -> usize {
        self.depth - self.slot(0, seq)
    }
}

#[derive(Debug)]
pub struct Local {
    pub rank: usize,
    pub options: Options,
    pub mode: Mode,
    pub windows: Windows,
    pub requests: Requests,
    pub free_blocks: Vec<u16>,
    /// How many staging blocks the puts to one rank may hold, so that the other ranks get some.
    pub block_share: usize,
    /// The GPU's last completed ticket, as of the last tick.
    pub completed: u64,
}

impl Local {
    pub fn new(rank: usize, options: Options) -> Self {
        let (mode, windows, requests, completed) = Default::default();
        let free_blocks = (0..BLOCKS).rev().collect();
        Self { rank, options, mode, windows, requests, free_blocks, block_share: 1, completed }
    }
}
