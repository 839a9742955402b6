//! What each rank tells all others in the group's all-gathers.

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::failure::{Failure, Result};
use crate::limits::MAX_RAILS;
use crate::wire::{Introduction, Place};

const MOST_SETTINGS: usize = 24;

/// What a rank gives to each all-gather after the first: a [`Part`], or bytes of the group's user.
pub type Record = [u8; size_of::<Part>()];

/// A rank's record in the first all-gather.
#[derive(Debug, Serialize, Deserialize)]
pub struct RankRecord {
    /// Whether its NICs can write to every kind of window.
    pub is_direct: bool,
    /// Whether it can read large puts from their senders, if the group is not direct.
    pub pulls: bool,
    /// How many remote writes one of its completion queues has room for.
    pub max_landings: u32,
    /// A hash of each line of the settings that the ranks must share, which its introduction leaves out.
    pub settings: ArrayVec<u32, MOST_SETTINGS>,
    pub introduction: Introduction,
}

impl RankRecord {
    /// A size that holds the record of any rank whose addresses are as long as those of `us`.
    pub fn bytes(us: &Introduction) -> usize {
        const NUMBERS: usize = 64 + 5 * MOST_SETTINGS;
        NUMBERS + Introduction::MAX_HOST_BYTES + 2 * MAX_RAILS * (us.rails[0].as_bytes().len() + 1)
    }

    pub fn hash_settings(settings: &str) -> ArrayVec<u32, MOST_SETTINGS> {
        settings.lines().take(MOST_SETTINGS).map(|line| crc32fast::hash(line.as_bytes())).collect()
    }

    /// Fails unless this record's settings are `ours`. The error can name only our values.
    pub fn check_settings(&self, ours: &str) -> Result {
        let hashes = Self::hash_settings(ours);
        if hashes == self.settings {
            return Ok(());
        }
        let shared = ours.lines().zip(hashes).filter(|(_, hash)| self.settings.contains(hash));
        let mut theirs: Vec<_> = shared.map(|(line, _)| line).collect();
        if theirs.len() < self.settings.len() {
            theirs.push("a value that its own log names");
        }
        Err(Failure::disagreement(ours, &theirs.join("\n")))
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a record can be written to memory")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes::<Self>(bytes).ok().filter(|record| record.introduction.is_sound())
    }
}

/// A rank's part of a window, in the all-gather of that window's number.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Part {
    /// 0 if the rank could not register its part.
    pub is_registered: u8,
    /// 0 for GPU memory.
    pub on_host: u8,
    pub len: U64,
    /// The RDMA address of the first byte. A group that is not direct gives only the low 3 bits.
    pub address: U64,
    pub keys: [U64; MAX_RAILS],
}

impl Part {
    /// The address and the keys by which a NIC names the place `at`.
    pub fn locate(&self, at: Place) -> (u64, [u64; MAX_RAILS]) {
        (self.address.get().wrapping_add(at.offset), self.keys.map(U64::get))
    }
}
