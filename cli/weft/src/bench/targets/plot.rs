//! Draws each ratio that has a target as a bar, in SVG.

use std::fmt::{self, Write};

use super::line::{Line, Sheet};
use crate::bench::plot::{COLOURS, GREY, document, text};

const WIDTH: f64 = 920.0;
const MARGIN: f64 = 20.0;
const ROW_HEIGHT: f64 = 17.0;
/// Where the bars start.
const LEFT: f64 = 330.0;
/// The length of a bar whose ratio is 1.
const UNIT: f64 = 130.0;
/// The bar of a greater ratio is cut at this one.
const LONGEST: f64 = 2.5;
const BLUE: &str = COLOURS[0];
const VERMILION: &str = COLOURS[5];

pub fn draw(sheets: &[Sheet]) -> Result<String, fmt::Error> {
    let (mut body, mut y) = (String::new(), MARGIN + 12.0);
    let title = "Weft's ratios and their targets";
    text(&mut body, MARGIN, y, r#"font-size="17" font-weight="bold""#, title)?;
    y += ROW_HEIGHT + 3.0;
    let legend = format!(
        "Shorter is better. The black mark is the target, and bars are cut at {LONGEST}x. \
         No figure is from EFA hardware."
    );
    text(&mut body, MARGIN, y, GREY, &legend)?;
    for Sheet { title, lines, .. } in sheets {
        let bars = lines.iter().filter_map(|it| Some((it, it.against.as_ref()?, it.target?)));
        for (index, (line, other, target)) in bars.enumerate() {
            if index == 0 {
                y += 2.0 * ROW_HEIGHT;
                text(&mut body, MARGIN, y, r#"font-weight="bold""#, title)?;
                y += 4.0;
            }
            y += ROW_HEIGHT;
            bar(&mut body, y, line, &other.name, target)?;
        }
    }
    let mut svg = String::new();
    document(&mut svg, WIDTH, y + MARGIN, &body).map(|()| svg)
}

fn bar(svg: &mut String, y: f64, line: &Line, other: &str, target: f64) -> fmt::Result {
    let ratio = line.judged();
    let (length, mark) = (ratio.min(LONGEST) * UNIT, LEFT + target * UNIT);
    let (top, fill) = (y - 11.0, if line.is_met() == Some(true) { BLUE } else { VERMILION });
    text(svg, LEFT - 8.0, y, r#"text-anchor="end""#, &line.label)?;
    writeln!(svg, r#"<rect x="{LEFT}" y="{top}" width="{length:.1}" height="13" fill="{fill}"/>"#)?;
    let path = format!("M{mark:.1} {}v{ROW_HEIGHT}", top - 2.0);
    writeln!(svg, r#"<path d="{path}" stroke="black" stroke-width="2"/>"#)?;
    let figure = format!("{ratio:.2}x {other}, {}", line.verdict().to_lowercase());
    text(svg, mark.max(LEFT + length) + 6.0, y, "", &figure)
}
