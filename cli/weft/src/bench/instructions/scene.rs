//! What the patterns have in common.

use anyhow::Result;

use super::job::Tally;
use crate::bench::pipes::Load;

/// How much of a case is run.
#[derive(Clone, Copy)]
pub enum Length {
    /// Enough for pools to have grown, and for every rail to have been used.
    WarmUp,
    /// Enough to clear whatever state the previous case has left.
    LeadIn,
    Rounds(usize),
    /// This many messages on each connection.
    Messages(usize),
}

/// A pattern that is ready to run.
pub trait Scene {
    /// Moves messages. A size of 0 asks for idle tests instead.
    fn run(&mut self, load: Load, length: Length) -> Result<Tally>;
}
