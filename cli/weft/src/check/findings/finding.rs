//! One thing that is wrong.

use serde::Serialize;

use crate::bench::table::number;
use crate::cluster::Loss;
use crate::severity::Severity;

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The kind of finding, for programs. `docs/reference/check.md` lists them.
    pub id: String,
    pub severity: Severity,
    /// The ranks of the hosts that the finding is about.
    pub ranks: Vec<usize>,
    pub nics: Vec<String>,
    pub message: String,
    pub fix: String,
    /// The ranks of the hosts that a job must leave out to avoid the fault.
    #[serde(skip)]
    pub exclude: Vec<usize>,
}

impl Finding {
    /// Makes an error that a job avoids by leaving these hosts out.
    pub fn error(id: &str, ranks: Vec<usize>, message: impl Into<String>, fix: &str) -> Self {
        let (id, message, fix, exclude) = (id.into(), message.into(), fix.into(), ranks.clone());
        Self { id, severity: Severity::Error, ranks, nics: Vec::new(), message, fix, exclude }
    }

    pub(super) fn into_warning(self) -> Self {
        Self { severity: Severity::Warning, ..self.excluding(Vec::new()) }
    }

    pub(super) fn excluding(self, exclude: Vec<usize>) -> Self {
        Self { exclude, ..self }
    }

    pub(super) fn about(self, nics: Vec<String>) -> Self {
        Self { nics, ..self }
    }

    pub fn lost(rank: usize, loss: &Loss) -> Self {
        let (id, fix) = match loss {
            Loss::NeverArrived => (
                "host-absent",
                "see whether the launcher started it, and whether it reaches the rendezvous; raise --timeout if it is only late",
            ),
            Loss::Garbled => ("host-lost", "install the same release of Weft on all hosts"),
            _ => ("host-lost", "see its output, and what `dmesg` says there"),
        };
        Self::error(id, vec![rank], format!("it {loss}"), fix)
    }
}

/// Writes a rate, such as `97.2 Gb/s`.
pub fn rate(mbps: f64) -> String {
    format!("{} Gb/s", number(mbps / 1e3))
}
