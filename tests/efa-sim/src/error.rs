//! What happens when a caller breaks one of the simulator's rules. The errors and statuses that
//! both rigs share are re-exported.

use std::fmt::Display;

pub use efa_model::error::*;

use crate::config::config;

/// A rule, by its number in `docs/contributing/simulator.md`.
#[derive(Clone, Copy)]
pub struct Rule(pub u8);

impl Rule {
    /// Says that the rule was broken.
    pub fn note(self, what: impl Display) {
        say(format_args!("rule {}: {what}", self.0));
    }

    /// Says why a call is refused, and gives its error.
    pub fn refuse(self, errno: Errno, what: impl Display) -> Errno {
        self.note(what);
        errno
    }

    /// Aborts the process, for a mistake that would crash or corrupt data on EFA.
    pub fn abort(self, what: impl Display) -> ! {
        self.note(what);
        std::process::abort()
    }

    /// Like [`Self::abort`], but only prints a note if `EFA_SIM_TOLERATE` lists the rule.
    pub fn flag(self, what: impl Display) {
        if config().tolerated.contains(&self.0.into()) { self.note(what) } else { self.abort(what) }
    }
}
