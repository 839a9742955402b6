//! Snapshots in files, which every later release must open.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Snapshot;

/// The version of a file. Fields may be added without a new one.
///
/// The version is written first, so that a reader refuses a newer file before it meets anything
/// that it cannot parse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Format(u32);

impl Format {
    /// What this release writes.
    pub const CURRENT: Self = Self(1);
}

/// The version of a file that states none. Release 0.1.0 wrote such files, whose fields are a
/// subset of version 1.
impl Default for Format {
    fn default() -> Self {
        Self(1)
    }
}

impl<'de> Deserialize<'de> for Format {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            format if format <= Self::CURRENT.0 => Ok(Self(format)),
            format => Err(D::Error::custom(format_args!(
                "only a later release of weft can read format {format}, which is given"
            ))),
        }
    }
}

/// The JSON document that a process saves. Its fields are a subset of what `weft status --json`
/// prints.
#[derive(Serialize)]
pub struct Saved<'a> {
    format: Format,
    processes: [&'a Snapshot; 1],
}

impl<'a> From<&'a Snapshot> for Saved<'a> {
    fn from(snapshot: &'a Snapshot) -> Self {
        Self { format: Format::CURRENT, processes: [snapshot] }
    }
}
