//! Tuner files: Weft's own text, and the CSV of NVIDIA's example tuner.

mod conditions;
mod fields;
mod spreadsheet;
mod text;

use std::fmt;

pub use self::conditions::{Condition, Conditions};
use crate::names::Collective;
use crate::release::{Nccl, Release};
use crate::rule::Rule;

/// The rules of a file, and the conditions under which they hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TunerFile {
    /// The conditions under which the rules were measured. A CSV has none.
    pub conditions: Conditions,
    /// In the order of the file.
    pub rules: Vec<Rule>,
}

/// Why a file cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {number}: {problem}")]
pub struct BadLine {
    /// The line's number, counting from 1.
    pub number: usize,
    #[allow(missing_docs)]
    pub problem: String,
}

/// A line that is not blank, and its number.
type Line<'a> = (usize, &'a str);

impl TunerFile {
    /// Reads a file of either kind.
    pub fn parse(bytes: &[u8]) -> Result<Self, BadLine> {
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
        let lines = (1..).zip(text.split(['\n', '\r']));
        let lines: Vec<Line> = lines.filter(|(_, line)| !line.trim().is_empty()).collect();
        match lines.iter().any(|(_, line)| text::is_signature(line)) {
            true => text::parse(&lines),
            false => spreadsheet::parse(&lines).map(|rules| Self { rules, ..Self::default() }),
        }
    }

    /// Removes from the rules what is unsafe under `nccl`, and says what that was, if anything.
    ///
    /// From 2.29.2, NCCL asks about a group of broadcasts as if it were an all-gather. If a rule
    /// names more channels than the communicator has, NCCL then takes that many, and crashes.
    pub fn make_safe_for(&mut self, nccl: Nccl) -> Option<&'static str> {
        if nccl.release().is_some_and(|release| release < Release::new(29, 2)) {
            return None;
        }
        let gathers = self.rules.iter_mut().filter(|rule| rule.collective == Collective::AllGather);
        (gathers.filter_map(|rule| rule.choice.channels.take()).count() > 0)
            .then_some("the channels of allgather rules are left to NCCL, which can crash on them")
    }
}

/// Writes the file in Weft's own format.
impl fmt::Display for TunerFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} {}\n{}\n{}",
            text::SIGNATURE,
            text::VERSION,
            self.conditions,
            text::HEADING
        )?;
        self.rules.iter().try_for_each(|rule| writeln!(f, "{rule}"))
    }
}
