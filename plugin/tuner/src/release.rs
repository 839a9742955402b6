//! Releases of NCCL 2.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// A release of NCCL 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    /// The 28 of 2.28.9.
    pub minor: u8,
    patch: u8,
}

impl Release {
    /// The oldest release that Weft supports.
    pub const OLDEST: Self = Self::new(18, 0);
    /// A value that sorts after every real release.
    pub const LAST: Self = Self::series(u8::MAX);

    /// The release 2.`minor`.`patch`.
    pub const fn new(minor: u8, patch: u8) -> Self {
        Self { minor, patch }
    }

    /// The last release of 2.`minor`, whichever that is.
    pub const fn series(minor: u8) -> Self {
        Self::new(minor, u8::MAX)
    }

    /// The release for which `ncclGetVersion` gives `code`.
    pub fn from_code(code: i32) -> Option<Self> {
        let (major, minor, patch) = (code / 10000, code / 100 % 100, code % 100);
        (major == 2).then(|| Self::new(minor as u8, patch as u8))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.patch {
            u8::MAX => write!(f, "2.{}", self.minor),
            patch => write!(f, "2.{}.{patch}", self.minor),
        }
    }
}

impl FromStr for Release {
    type Err = String;

    /// Reads `2.28`, `2.28.9` or `v2.28.9-1`.
    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let mut numbers =
                text.trim_start_matches('v').strip_prefix("2.")?.split(['.', '-', '+']);
            let minor = numbers.next()?.parse().ok()?;
            let patch = numbers.next().and_then(|patch| patch.parse().ok());
            Some(patch.map_or(Self::series(minor), |patch| Self::new(minor, patch)))
        };
        let release = read().filter(|&release| release >= Self::OLDEST);
        release.ok_or_else(|| {
            format!("expected a version from 2.{} on, such as 2.28.9", Self::OLDEST.minor)
        })
    }
}

/// What a process knows of the NCCL that it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Nccl {
    /// `ncclGetVersion` has given the release.
    Known(Release),
    /// NCCL is linked into a library that hides its symbols, so the only clue is which net table it
    /// chose.
    Hidden {
        /// The version of that table.
        net_table: u8,
    },
    /// Nothing is known.
    #[default]
    Unknown,
}

impl Nccl {
    /// The release, if it is known.
    pub fn release(self) -> Option<Release> {
        match self {
            Self::Known(release) => Some(release),
            _ => None,
        }
    }

    /// Whether this NCCL may be one of `releases`. The answer is false if nothing is known of it.
    pub fn may_be(self, releases: &RangeInclusive<Release>) -> bool {
        match self {
            Self::Known(release) => releases.contains(&release),
            Self::Hidden { net_table } => {
                (releases.start().net_table()..=releases.end().net_table()).contains(&net_table)
            }
            Self::Unknown => false,
        }
    }
}

impl fmt::Display for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(release) => write!(f, "NCCL {release}"),
            _ => write!(f, "this NCCL, which hides its version, possibly"),
        }
    }
}
