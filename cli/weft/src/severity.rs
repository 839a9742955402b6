//! How serious a problem is that `weft doctor` or `weft check` has found.

use std::fmt;

use anstyle::AnsiColor;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A job would fail, get wrong data or do without Weft, or a requirement is not met.
    Error,
    /// A job would run, but more slowly or at some risk.
    Warning,
}

/// Writes the coloured word that starts a problem's line in a report.
impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, colour) = match self {
            Self::Error => ("error", AnsiColor::Red),
            Self::Warning => ("warning", AnsiColor::Yellow),
        };
        let style = colour.on_default().bold();
        write!(f, "{style}{word:<7}{style:#}")
    }
}
