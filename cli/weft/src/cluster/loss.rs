//! The ways in which a rank drops out of a job.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::text::printable;

/// Why a rank no longer takes part. Its text completes a sentence that starts with the rank's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    NeverArrived,
    /// Its process ended, or its connection broke.
    Died,
    /// It sent no sign of life for this many seconds.
    Silent(u64),
    /// It is alive, but did not answer within this many seconds.
    Late(u64),
    /// It sent something too large, or of the wrong form.
    Garbled,
}

impl Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NeverArrived => write!(f, "never arrived"),
            Self::Died => write!(f, "died, or its connection broke"),
            Self::Silent(seconds) => write!(f, "gave no sign of life for {seconds} s"),
            Self::Late(seconds) => write!(f, "did not answer within {seconds} s"),
            Self::Garbled => write!(f, "sent a message that this release of weft cannot read"),
        }
    }
}

/// The error that every call gives on the other ranks, once rank 0 is lost.
#[derive(Debug)]
pub struct LeaderLost {
    pub host: Option<String>,
    pub loss: Loss,
}

impl Display for LeaderLost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.as_ref().map(|host| format!(" on {}", printable(host)));
        write!(f, "rank 0{}, which leads, {}", host.unwrap_or_default(), self.loss)
    }
}

impl std::error::Error for LeaderLost {}
