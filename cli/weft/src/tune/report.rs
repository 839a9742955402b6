//! What the search found, as a table with bars, as a picture, and as a tuner file.

use std::fmt::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use weft_tuner::{Rule, TunerFile};

use super::findings::{Findings, Row};
use crate::bench::plot::{Bar, Group, Panel, Plot};
use crate::bench::table::{Table, number};
use crate::size::Size;

/// The characters in the bar of the greatest gain.
const BAR_WIDTH: f64 = 24.0;

pub struct Report<'a> {
    pub findings: &'a Findings,
    /// The version of NCCL.
    pub nccl: &'a str,
    /// Whether to show the candidates too.
    pub is_verbose: bool,
}

impl Report<'_> {
    /// The text of a file that has the conditions of `here`.
    pub fn file(&self, here: TunerFile) -> String {
        let mut text = format!(
            "# From weft tune {} under NCCL {}. A job takes it by WEFT_TUNER_FILE, and passes it over\n\
             # where a condition below differs. Sizes include both ends, and the first match wins.\n{here}",
            env!("CARGO_PKG_VERSION"),
            self.nccl,
        );
        for rule in &self.findings.rules {
            let gains = || self.rows_of(rule).map(|row| row.comparison.gain.median);
            let (least, most) = (gains().fold(f64::MAX, f64::min), gains().fold(0.0, f64::max));
            let _ = writeln!(text, "{:<72}  # {least:.2}x to {most:.2}x", rule.to_string());
        }
        text
    }

    fn rows_of(&self, rule: &Rule) -> impl Iterator<Item = &Row> {
        self.findings.rows.iter().filter(|row| {
            (row.point.collective, row.choice) == (rule.collective, rule.choice)
                && rule.fits(row.shape)
                && rule.bytes.contains(&row.point.bytes)
        })
    }

    /// What to say once the file is at `path`.
    pub fn advice(&self, path: &Path) -> String {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        match self.findings.rules.len() {
            0 => format!(
                "Nothing was clearly faster than NCCL's own choice, so {} has no rules.\n",
                path.display()
            ),
            count => format!(
                "Wrote {count} rule{}. Give every rank WEFT_TUNER_FILE={}\n",
                if count == 1 { "" } else { "s" },
                path.display()
            ),
        }
    }

    /// Fails unless the file at `path` was timed wherever it applies, and was nowhere slower.
    pub fn verdict_on(&self, path: &Path) -> Result<String> {
        let (Findings { rows, left_out, .. }, path) = (self.findings, path.display());
        let losses = rows.iter().filter(|row| row.comparison.is_loss());
        let losses: Vec<_> = losses.map(|row| format!("{} on {}", row.point, row.shape)).collect();
        ensure!(losses.is_empty(), "{path} is slower than no file for {}", losses.join(", "));
        ensure!(left_out.is_empty(), "{path} was not timed at every size; raise --budget");
        Ok(match rows.len() {
            0 => format!("{path} changes none of these collectives at these sizes.\n"),
            count => format!(
                "{path} is slower than no file at none of the {count} sizes that it changes.\n"
            ),
        })
    }

    pub fn plot(&self) -> Plot {
        let group = |row: &Row| {
            let bar = |(series, seconds): (usize, [f64; 3])| {
                let [value, spread @ ..] = seconds.map(|it| it * 1e6);
                Bar { series, value, spread }
            };
            let bars =
                [row.comparison.without, row.comparison.with].into_iter().enumerate().map(bar);
            Group { label: Size(row.point.bytes).to_string(), bars: bars.collect() }
        };
        let panel = |(title, rows): (String, &[Row])| Panel {
            title: format!("{title}, µs"),
            groups: rows.iter().map(group).collect(),
        };
        Plot {
            title: format!("NCCL {} with and without the tuner file", self.nccl),
            notes: vec!["The sizes that the file changes. A bar is the median on the slowest rank, and a whisker spans the quartiles.".into()],
            series: vec!["NCCL's choice".into(), "With the file".into()],
            panels: series(&self.findings.rows).map(panel).collect(),
        }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Findings { shapes, rows, candidates, left_out, unproved, .. } = self.findings;
        let names: Vec<_> = shapes.iter().map(ToString::to_string).collect();
        writeln!(f, "NCCL {} on {}\n", self.nccl, names.join(", and on "))?;
        if self.is_verbose {
            tables(f, candidates, "candidate")?;
        }
        tables(f, rows, "the file's")?;
        if *unproved > 0 {
            writeln!(f, "Rules that were dropped, since they did not win again: {unproved}.")?;
        }
        if let Some(least) = left_out.iter().min_by_key(|point| point.bytes) {
            let count = left_out.len();
            writeln!(f, "The budget left out {count} measurements, from the {least} up.")?;
        }
        Ok(())
    }
}

/// The rows of each collective on each shape, with a title.
fn series(rows: &[Row]) -> impl Iterator<Item = (String, &[Row])> {
    let is_alike =
        |a: &Row, b: &Row| (a.point.collective, a.shape) == (b.point.collective, b.shape);
    let title = |row: &Row| format!("{} on {}", row.point.collective, row.shape);
    rows.chunk_by(is_alike).map(move |rows| (title(&rows[0]), rows))
}

/// A table for each series, whose bars have one scale.
fn tables(f: &mut fmt::Formatter<'_>, rows: &[Row], whose: &str) -> fmt::Result {
    let widest = rows.iter().map(|row| row.comparison.gain.median - 1.0).fold(0.5, f64::max);
    let heading = ["size", "NCCL's choice", whose, "", "µs without", "µs with", "gain", "spread"];
    for (title, rows) in series(rows) {
        let mut table = Table::new(4, heading);
        for Row { point, nccls, choice, comparison, .. } in rows {
            let length = ((comparison.gain.median - 1.0) / widest * BAR_WIDTH).round();
            let bar =
                if comparison.is_loss() { "slower".into() } else { "█".repeat(length as usize) };
            let nccls = nccls.map_or("unknown".to_owned(), |pair| pair.to_string());
            let times = [comparison.without, comparison.with].map(|it| number(it[0] * 1e6));
            let labels = [Size(point.bytes).to_string(), nccls, choice.to_string(), bar];
            table.row(labels.into_iter().chain(times).chain(comparison.gain.cells()));
        }
        writeln!(f, "{title}\n{table}")?;
    }
    Ok(())
}
