//! The versions of the net table.

use std::fmt;
use std::str::FromStr;

/// The version of a net table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Version {
    V6 = 6,
    V7,
    V8,
    V9,
    V10,
    V11,
    V12,
}

impl Version {
    /// Every version, oldest first.
    pub const ALL: [Self; 7] = {
        use Version::*;
        [V6, V7, V8, V9, V10, V11, V12]
    };

    /// The name under which a plugin exports this table.
    pub fn symbol(self) -> String {
        format!("ncclNetPlugin_{self}")
    }

    /// Whether each communicator has its own `init` and `finalize`.
    pub fn has_contexts(self) -> bool {
        self >= Self::V11
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", *self as u8)
    }
}

impl FromStr for Version {
    type Err = &'static str;

    /// Reads `11` or `v11`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.strip_prefix('v').unwrap_or(text).parse();
        let mut all = Self::ALL.into_iter();
        all.find(|version| number == Ok(*version as u8)).ok_or("the tables are 6 to 12")
    }
}
