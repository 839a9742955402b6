//! A figure beside its target, and a table of such lines.

use std::collections::BTreeSet;
use std::fmt;

use crate::bench::statistics::Ratio;
use crate::bench::table::{Table, number};

/// The lines of one section.
pub struct Sheet {
    pub title: String,
    pub lines: Vec<Line>,
    /// What the reader must know to trust the figures.
    pub notes: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Count,
    Operations,
    Micros,
    Kib,
}

#[derive(Clone)]
pub struct Line {
    pub label: String,
    /// The figure of the plugin under test.
    pub ours: f64,
    pub unit: Unit,
    pub against: Option<Comparison>,
    /// The most that the ratio may be, or the figure itself if it is compared with nothing.
    pub target: Option<f64>,
}

/// What a figure is compared with.
#[derive(Clone)]
pub struct Comparison {
    pub name: String,
    pub theirs: f64,
    /// Ours over theirs.
    ratio: f64,
    /// The middle half of the rounds' ratios, in words. A count has none.
    spread: String,
}

impl Line {
    pub fn new(label: impl Into<String>, ours: f64, unit: Unit) -> Self {
        Self { label: label.into(), ours, unit, against: None, target: None }
    }

    /// Sets the first of the named `figures` against the least of the others.
    pub fn against_least<'a>(
        label: String,
        unit: Unit,
        figures: impl IntoIterator<Item = (&'a String, f64)>,
    ) -> Self {
        let mut figures = figures.into_iter();
        let line = Self::new(label, figures.next().map_or(f64::NAN, |(_, ours)| ours), unit);
        match figures.min_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((name, theirs)) => line.against(name, theirs),
            None => line,
        }
    }

    /// Compares it with a figure that was taken once.
    pub fn against(self, name: &str, theirs: f64) -> Self {
        let (name, ratio) = (name.into(), self.ours / theirs);
        Self { against: Some(Comparison { name, theirs, ratio, spread: String::new() }), ..self }
    }

    /// Compares it with a figure that was timed in the same rounds.
    pub fn against_rounds(self, name: &str, theirs: f64, ratio: Ratio) -> Self {
        let (name, [_, spread]) = (name.into(), ratio.cells());
        Self { against: Some(Comparison { name, theirs, ratio: ratio.median, spread }), ..self }
    }

    /// Sets a target for the ratio. A line that is compared with nothing gets none.
    pub fn at_most(self, ratio: impl Into<Option<f64>>) -> Self {
        Self { target: ratio.into().filter(|_| self.against.is_some()), ..self }
    }

    /// What a target applies to: the ratio, or else the figure itself.
    pub fn judged(&self) -> f64 {
        self.against.as_ref().map_or(self.ours, |against| against.ratio)
    }

    /// Whether its target is met, at the two decimals that are printed.
    pub fn is_met(&self) -> Option<bool> {
        let printed: f64 = format!("{:.2}", self.judged()).parse().unwrap_or(f64::NAN);
        self.target.map(|target| printed <= target)
    }

    pub fn verdict(&self) -> &'static str {
        self.is_met().map_or("", |is_met| if is_met { "met" } else { "MISSED" })
    }

    fn cells(&self) -> Vec<String> {
        let comparison = self.against.as_ref().map(|Comparison { name, theirs, ratio, spread }| {
            [name.clone(), self.unit.show(*theirs), format!("{ratio:.2}x"), spread.clone()]
        });
        let suffix = if self.against.is_some() { "x" } else { self.unit.suffix() };
        let target = self.target.map(|target| format!("{target}{suffix}")).unwrap_or_default();
        let ours = [self.label.clone(), self.unit.show(self.ours)];
        [&ours[..], &comparison.unwrap_or_default(), &[target, self.verdict().into()]].concat()
    }
}

impl Unit {
    fn suffix(self) -> &'static str {
        match self {
            Self::Count => "",
            Self::Operations => " ops",
            Self::Micros => " µs",
            Self::Kib => " KiB",
        }
    }

    fn show(self, value: f64) -> String {
        match self {
            Self::Micros if value >= 10_000.0 => number(value / 1000.0) + " ms",
            Self::Kib if value >= 10_000.0 => number(value / 1024.0) + " MiB",
            _ => number(value) + self.suffix(),
        }
    }
}

impl fmt::Display for Sheet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = ["", "Weft", "against", "", "ratio", "spread", "at most", ""];
        let mut table = Table::new(1, heading).with_names_in(&[2, 7]);
        self.lines.iter().for_each(|line| table.row(line.cells()));
        write!(f, "{}\n{table}", self.title)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}
