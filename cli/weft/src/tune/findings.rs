//! What a run has found.

use weft_tuner::{Choice, Pair, Rule, Shape};

use super::timing::{Comparison, Point};

/// A choice at one size, timed against NCCL's own.
pub struct Row {
    pub point: Point,
    pub shape: Shape,
    pub nccls: Option<Pair>,
    pub choice: Choice,
    pub comparison: Comparison,
}

#[derive(Default)]
pub struct Findings {
    pub shapes: Vec<Shape>,
    pub rules: Vec<Rule>,
    /// The sizes at which the file's rules have been timed against NCCL's own choices.
    pub rows: Vec<Row>,
    /// Each choice that the search has timed.
    pub candidates: Vec<Row>,
    /// The work for which the time budget had no room.
    pub left_out: Vec<Point>,
    /// How many spans lost their rule, since it did not win again.
    pub unproved: usize,
}
