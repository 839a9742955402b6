//! Figures as an SVG picture: groups of bars, in panels.

use std::fmt::{self, Write};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::table::number;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub const COLOURS: [&str; 7] =
    ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999"];
pub const GREY: &str = r##"fill="#555""##;
const MARGIN: f64 = 20.0;
const PANEL_WIDTH: f64 = 440.0;
const LABEL_WIDTH: f64 = 110.0;
const BAR_WIDTH: f64 = 240.0;
const BAR_HEIGHT: f64 = 15.0;
const GROUP_GAP: f64 = 9.0;
const LINE_HEIGHT: f64 = 20.0;
/// The greatest ratio between two groups that share a scale.
const SHARED_RANGE: f64 = 5.0;

pub struct Plot {
    pub title: String,
    /// Lines under the title: the rig, and how to read the bars.
    pub notes: Vec<String>,
    /// The contestants' names.
    pub series: Vec<String>,
    pub panels: Vec<Panel>,
}

/// Groups of bars under one title. They share a scale, unless they differ by more than
/// [`SHARED_RANGE`].
pub struct Panel {
    /// The title includes the unit.
    pub title: String,
    pub groups: Vec<Group>,
}

pub struct Group {
    pub label: String,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    /// An index into [`Plot::series`].
    pub series: usize,
    pub value: f64,
    /// The ends of its whisker.
    pub spread: [f64; 2],
}

impl Plot {
    pub fn save(&self, path: &Path) -> Result<()> {
        let written = fs::write(path, self.to_string());
        written.with_context(|| format!("cannot write the plot to {}", path.display()))
    }

    /// Draws the title, the notes and the key, and returns the y at which they end.
    fn head(&self, svg: &mut String) -> Result<f64, fmt::Error> {
        let (mut x, mut y) = (MARGIN, MARGIN + 12.0);
        text(svg, x, y, r#"font-size="17" font-weight="bold""#, &self.title)?;
        for note in &self.notes {
            y += LINE_HEIGHT;
            text(svg, x, y, GREY, note)?;
        }
        y += LINE_HEIGHT + 6.0;
        for (series, name) in self.series.iter().enumerate() {
            let width = 40.0 + 8.0 * name.chars().count() as f64;
            if x + width > 2.0 * PANEL_WIDTH {
                (x, y) = (MARGIN, y + LINE_HEIGHT);
            }
            rectangle(svg, x, y - 11.0, 13.0, series)?;
            text(svg, x + 18.0, y, "", name)?;
            x += width;
        }
        Ok(y + LINE_HEIGHT)
    }
}

impl Panel {
    /// Draws the panel, and returns the y at which it ends.
    fn draw(&self, svg: &mut String, x: f64, mut y: f64) -> Result<f64, fmt::Error> {
        text(svg, x, y + 16.0, r#"font-size="13" font-weight="bold""#, &self.title)?;
        let mut scales: Vec<_> = self.groups.iter().map(Group::reach).collect();
        let widest = scales.iter().copied().fold(0.0, f64::max);
        if scales.iter().all(|scale| scale * SHARED_RANGE >= widest) {
            scales.fill(widest);
        } else {
            y += BAR_HEIGHT;
            text(svg, x, y + 16.0, GREY, "Each group has its own scale.")?;
        }
        y += LINE_HEIGHT + 6.0;
        let left = x + LABEL_WIDTH;
        for (Group { label, bars }, scale) in self.groups.iter().zip(scales) {
            let middle = y + BAR_HEIGHT * bars.len() as f64 / 2.0;
            text(svg, left - 8.0, middle + 3.0, r#"text-anchor="end""#, label)?;
            let length = |value: f64| value.max(0.0) / scale * BAR_WIDTH;
            for bar in bars {
                rectangle(svg, left, y, length(bar.value), bar.series)?;
                let [from, to] = bar.spread.map(|end| left + length(end));
                let level = y + (BAR_HEIGHT - 2.0) / 2.0;
                writeln!(svg, r##"<path d="M{from:.1} {level}H{to:.1}" stroke="#222"/>"##)?;
                text(svg, left + length(bar.reach()) + 5.0, y + 11.0, "", &number(bar.value))?;
                y += BAR_HEIGHT;
            }
            y += GROUP_GAP;
        }
        Ok(y + GROUP_GAP)
    }
}

impl Group {
    fn reach(&self) -> f64 {
        self.bars.iter().map(Bar::reach).fold(f64::MIN_POSITIVE, f64::max)
    }
}

impl Bar {
    fn reach(&self) -> f64 {
        self.value.max(self.spread[1])
    }
}

impl fmt::Display for Plot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut body = String::new();
        let mut ends = [self.head(&mut body)?; 2];
        for panel in &self.panels {
            let column = usize::from(ends[1] < ends[0]);
            let x = MARGIN + PANEL_WIDTH * column as f64;
            ends[column] = panel.draw(&mut body, x, ends[column])?;
        }
        let (width, height) = (2.0 * (MARGIN + PANEL_WIDTH), ends[0].max(ends[1]));
        document(f, width, height, &body)
    }
}

/// Writes a whole picture: `body` on a white ground.
pub fn document(f: &mut impl Write, width: f64, height: f64, body: &str) -> fmt::Result {
    writeln!(
        f,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
    )?;
    writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
    writeln!(f, "{body}</svg>")
}

fn rectangle(svg: &mut String, x: f64, y: f64, width: f64, series: usize) -> fmt::Result {
    let (height, fill) = (BAR_HEIGHT - 2.0, COLOURS[series % COLOURS.len()]);
    writeln!(svg, r#"<rect x="{x}" y="{y}" width="{width:.1}" height="{height}" fill="{fill}"/>"#)
}

pub fn text(svg: &mut String, x: f64, y: f64, style: &str, words: &str) -> fmt::Result {
    let words = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    writeln!(svg, r#"<text x="{x:.1}" y="{y:.1}" {style}>{words}</text>"#)
}
