//! Draws a grid of hosts by NICs, with each cell shaded by that NIC's speed. A fault has a letter
//! too, so that it shows without colour.

use std::fmt::{self, Display, Write};

use anstyle::{AnsiColor, Style};

use super::findings::rate;
use super::report::{Host, Nic, Report, Status};
use crate::bench::plot::text;
use crate::text::printable;

const LEGEND: &str = "S slow, X down, C corrupts, - missing, ? not known";
const MAX_LABEL_CHARS: usize = 40;

/// The least share of the typical rate for each shade, with its block and its colour.
const SHADES: [(f64, char, &str); 4] =
    [(0.9, '█', "#08519c"), (0.8, '▓', "#3182bd"), (0.7, '▒', "#6baed6"), (0.0, '░', "#bdd7e7")];

const CELL: f64 = 18.0;
const CHAR_WIDTH: f64 = 7.3;
const MARGIN: f64 = 16.0;

struct Cell {
    symbol: char,
    colour: &'static str,
    is_letter: bool,
}

impl Cell {
    fn of(nic: Option<&Nic>) -> Self {
        let (symbol, colour) = match nic.map(|nic| (nic.status, nic.share.unwrap_or(0.0))) {
            Some((Status::Ok, share)) => {
                let (_, symbol, colour) =
                    SHADES.into_iter().find(|it| share >= it.0).unwrap_or(SHADES[3]);
                return Self { symbol, colour, is_letter: false };
            }
            Some((Status::Slow, _)) => ('S', "#fdae6b"),
            Some((Status::Down, _)) => ('X', "#fb6a4a"),
            Some((Status::Corrupts, _)) => ('C', "#f768a1"),
            Some((Status::Unknown, _)) => ('?', "#d9d9d9"),
            None => ('-', "#f0f0f0"),
        };
        Self { symbol, colour, is_letter: true }
    }
}

/// The number of columns, which allows for a host that has more NICs than most.
fn width(report: &Report) -> usize {
    let used = report.hosts.iter().flat_map(|host| &host.nics).map(|nic| nic.column + 1);
    used.fold(report.columns.len(), usize::max)
}

fn row(host: &Host, width: usize) -> impl Iterator<Item = Cell> {
    (0..width).map(|column| Cell::of(host.nics.iter().find(|nic| nic.column == column)))
}

fn widest<'a>(names: impl Iterator<Item = &'a String>) -> usize {
    names.map(|name| name.chars().count()).max().unwrap_or(0).min(MAX_LABEL_CHARS)
}

fn title(report: &Report) -> String {
    let typical = report.typical.map_or(String::new(), |it| format!(" of {}", rate(it.mbps)));
    format!("Each NIC's best rate, as a share of the typical one{typical}")
}

fn shade_name(least: f64) -> String {
    if least > 0.0 { format!("from {:.0}%", 100.0 * least) } else { "less".into() }
}

pub struct Terminal<'a>(pub &'a Report);

impl Display for Terminal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (report, width) = (self.0, width(self.0));
        let labels = widest(report.hosts.iter().map(|host| &host.label));
        let numbers: String = (0..width).step_by(4).map(|column| format!("{column:<8}")).collect();
        writeln!(f, "{}\n{:labels$}  {}", title(report), "", numbers.trim_end())?;
        for host in &report.hosts {
            write!(f, "{:labels$.labels$} ", host.label)?;
            for Cell { symbol, is_letter, .. } in row(host, width) {
                let style =
                    if is_letter { AnsiColor::Red.on_default().bold() } else { Style::new() };
                write!(f, " {style}{symbol}{style:#}")?;
            }
            writeln!(f)?;
        }
        let shades = SHADES.map(|(least, symbol, _)| format!("{symbol} {}", shade_name(least)));
        writeln!(f, "{}; {LEGEND}", shades.join(", "))
    }
}

pub fn svg(report: &Report) -> Result<String, fmt::Error> {
    let names: Vec<_> = report.columns.iter().map(printable).collect();
    let labels = widest(report.hosts.iter().map(|host| &host.label));
    let left = 1.5 * MARGIN + labels as f64 * CHAR_WIDTH;
    let top = 5.5 * MARGIN + widest(names.iter()) as f64 * CHAR_WIDTH;
    let (title, columns) = (title(report), width(report));
    let width =
        (left + columns as f64 * CELL).max(MARGIN + title.len() as f64 * CHAR_WIDTH) + MARGIN;
    let height = top + report.hosts.len() as f64 * CELL + MARGIN;

    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height:.0}" font-family="monospace" font-size="12">
<rect width="100%" height="100%" fill="white"/>
"#
    );
    text(&mut svg, MARGIN, 1.5 * MARGIN, r#"font-weight="bold""#, &title)?;
    for (index, (least, _, colour)) in SHADES.into_iter().enumerate() {
        let x = MARGIN + index as f64 * 6.0 * CELL;
        square(&mut svg, x, 2.0 * MARGIN, colour)?;
        text(&mut svg, x + 1.2 * CELL, 2.8 * MARGIN, "", &shade_name(least))?;
    }
    text(&mut svg, MARGIN, 4.2 * MARGIN, "", LEGEND)?;
    for (column, name) in names.iter().enumerate() {
        let (x, y) = (left + (column as f64 + 0.7) * CELL, top - 4.0);
        let upright = format!(r#"transform="rotate(-90 {x:.1} {y:.1})""#);
        text(&mut svg, x, y, &upright, &format!("{name:.MAX_LABEL_CHARS$}"))?;
    }
    for (index, host) in report.hosts.iter().enumerate() {
        let y = top + index as f64 * CELL;
        let style = if host.ok { "" } else { r##"font-weight="bold" fill="#a50f15""## };
        text(&mut svg, MARGIN, y + 0.7 * CELL, style, &format!("{:.labels$}", host.label))?;
        for (column, cell) in row(host, columns).enumerate() {
            let x = left + column as f64 * CELL;
            square(&mut svg, x, y, cell.colour)?;
            if cell.is_letter {
                text(&mut svg, x + 0.27 * CELL, y + 0.7 * CELL, "", &cell.symbol.to_string())?;
            }
        }
    }
    Ok(svg + "</svg>\n")
}

fn square(svg: &mut String, x: f64, y: f64, fill: &str) -> fmt::Result {
    let side = CELL - 1.0;
    writeln!(svg, r#"<rect x="{x:.1}" y="{y:.1}" width="{side}" height="{side}" fill="{fill}"/>"#)
}
