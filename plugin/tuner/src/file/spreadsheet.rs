//! The CSV of NVIDIA's example tuner, as it is typed and as spreadsheets save it.

use weft_settings::parse_bytes;

use super::fields::Fields;
use super::{BadLine, Line, text};
use crate::names::{Algorithm, Collective, Named, Protocol, letters, quoted};
use crate::rule::Rule;

/// The columns in their usual order, each with the names that a heading may give it.
const COLUMNS: [&[&str]; 11] = [
    &["collective_type", "collective", "colltype"],
    &["min_bytes"],
    &["max_bytes"],
    &["algorithm", "algo"],
    &["protocol", "proto"],
    &["channels", "nChannels"],
    &["nNodes", "nodes"],
    &["nRanks", "ranks"],
    &["numPipeOps", "pipeOps", "pipelined"],
    &["regBuff", "registered"],
    &["chunk", "chunk_size"],
];
/// How many of the columns are required.
const REQUIRED: usize = 8;
/// How many of the columns NVIDIA's tuner has. Only these may be given without a heading.
const USUAL: usize = 10;
const SEPARATORS: [u8; 4] = *b",;\t|";
/// A spreadsheet rounds numbers from this size up to a few digits. That is accepted, since no
/// collective is so large.
const ROUNDED_SIZES: f64 = 1e11;

/// A row that names the columns.
struct Heading<'a> {
    cells: &'a [String],
    /// For each of [`COLUMNS`], its place in a row.
    places: [Option<usize>; COLUMNS.len()],
}

pub(super) fn parse(lines: &[Line<'_>]) -> Result<Vec<Rule>, BadLine> {
    let rows: Vec<_> = lines.iter().map(|&(number, line)| (number, cells(line))).collect();
    // Rows above the first heading are a title and are skipped, unless they look like a rule.
    let first_heading = rows.iter().position(|(_, cells)| heading(cells).is_some());
    let (mut columns, mut rules) = (None, Vec::new());
    for (index, (number, cells)) in rows.iter().enumerate() {
        let Some(first) = cells.iter().find(|cell| !cell.is_empty()) else { continue };
        let is_title = Some(index) < first_heading && !looks_like_a_rule(first, cells);
        if before_comment(first).is_empty() || first.starts_with("sep=") || is_title {
            continue;
        }
        let bad = |problem| BadLine { number: *number, problem };
        match heading(cells) {
            Some(found) => columns = Some(found.map_err(bad)?),
            None => rules.push(rule(cells, columns.as_ref()).map_err(bad)?),
        }
    }
    if rules.is_empty() {
        let problem =
            format!("the file has no rule, nor the line `{} {}`", text::SIGNATURE, text::VERSION);
        return Err(BadLine { number: 1, problem });
    }
    Ok(rules)
}

/// Splits a line into cells, using the separator that gives the most cells.
fn cells(line: &str) -> Vec<String> {
    let split = |separator| {
        let mut builder = csv::ReaderBuilder::new();
        builder.has_headers(false).delimiter(separator).buffer_capacity(line.len());
        let record = builder.from_reader(line.as_bytes()).into_records().next();
        let record = record.and_then(Result::ok).unwrap_or_default();
        record.iter().map(|cell| cell.trim().trim_matches(['"', '\'']).trim().to_owned()).collect()
    };
    let present = SEPARATORS.into_iter().filter(|separator| line.as_bytes().contains(separator));
    present.map(split).max_by_key(Vec::len).unwrap_or_else(|| split(b','))
}

/// Whether a row starts with a collective, or consists mostly of the words that rules have.
fn looks_like_a_rule(first: &str, cells: &[String]) -> bool {
    let words: Vec<_> = cells.iter().flat_map(|cell| cell.split_whitespace()).collect();
    let is_of_a_rule = |word: &&&str| {
        is_number(word)
            || Collective::from_name(word).is_ok()
            || Algorithm::from_name(word).is_ok()
            || Protocol::from_name(word).is_ok()
    };
    let known = words.iter().filter(is_of_a_rule).count();
    Collective::from_name(first).is_ok() || known >= 3 && 2 * known > words.len()
}

fn is_number(cell: &str) -> bool {
    plain(cell).is_ok_and(|number| parse_bytes(&number).is_some())
}

/// Reads a row as a heading. Returns `None` if no cell has a name of the first of [`COLUMNS`].
fn heading(cells: &[String]) -> Option<Result<Heading<'_>, String>> {
    if cells.first().is_some_and(|first| first.starts_with('#')) {
        return None;
    }
    let names: Vec<_> = cells.iter().map(|cell| letters(before_comment(cell))).collect();
    let found = COLUMNS.map(|known| {
        let is_known = |&at: &usize| known.iter().any(|it| letters(it) == names[at]);
        (0..names.len()).filter(is_known).collect::<Vec<_>>()
    });
    found[0].first()?;
    if let Some(missing) = found[..REQUIRED].iter().position(Vec::is_empty) {
        return Some(Err(format!("the heading has no column {}", COLUMNS[missing][0])));
    }
    Some(match found.iter().position(|places| places.len() > 1) {
        Some(repeated) => Err(format!("the heading has two columns for {}", COLUMNS[repeated][0])),
        None => Ok(Heading { cells, places: found.map(|places| places.first().copied()) }),
    })
}

impl Heading<'_> {
    /// The name of the column at that place, if it has one that is none of [`COLUMNS`].
    fn foreign_name(&self, at: usize) -> Option<&str> {
        let name = self.cells.get(at).filter(|name| !name.is_empty())?;
        (!self.places.contains(&Some(at))).then_some(name)
    }

    /// Fails if a cell that would be ignored may be meant as a part of its rule. Cells before the
    /// first known column, such as the numbers of the rows, are not.
    fn check_ignored(&self, cells: &[&str]) -> Result<(), String> {
        let first = self.places.iter().flatten().min().copied().unwrap_or_default();
        let missing = (REQUIRED..USUAL).filter(|&column| self.places[column].is_none());
        let missing: Vec<_> = missing.map(|column| COLUMNS[column][0]).collect();
        for (at, cell) in cells.iter().enumerate().skip(first) {
            match self.foreign_name(at) {
                _ if cell.is_empty() || self.places.contains(&Some(at)) => {}
                None => {
                    return Err(format!(
                        "column {} has no heading, but holds {}",
                        at + 1,
                        quoted(cell)
                    ));
                }
                Some(name) if !missing.is_empty() && is_number(cell) => {
                    return Err(format!(
                        "the column {} has a number, and the heading has no {}; correct that \
                         name, or add what the heading lacks",
                        quoted(name),
                        missing.join(" and no ")
                    ));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}

/// The part of a cell before a comment. A spreadsheet's error, such as `#N/A`, is no comment.
fn before_comment(cell: &str) -> &str {
    let is_error = ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!"].contains(&cell);
    cell.split_once('#').filter(|_| !is_error).map_or(cell, |(before, _)| before.trim())
}

fn rule(cells: &[String], heading: Option<&Heading<'_>>) -> Result<Rule, String> {
    // A comment takes the rest of the row, unless it is in a column of notes.
    let ends_the_row = |&at: &usize| {
        before_comment(&cells[at]) != cells[at]
            && heading.is_none_or(|it| it.foreign_name(at).is_none())
    };
    let last = (0..cells.len()).find(ends_the_row).unwrap_or(cells.len() - 1);
    let cells: Vec<_> = cells[..=last].iter().map(|cell| before_comment(cell)).collect();
    let filled = cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
    if let Some(heading) = heading {
        heading.check_ignored(&cells)?;
    } else if !(REQUIRED..=USUAL).contains(&filled) {
        return Err(format!(
            "a rule has 8 to 10 fields ({}), and this has {filled}; a file in Weft's own format \
             needs the line `{} {}`",
            COLUMNS.map(|names| names[0])[..USUAL].join(", "),
            text::SIGNATURE,
            text::VERSION,
        ));
    }
    let mut values = Vec::new();
    for (column, names) in COLUMNS.iter().enumerate() {
        let cell =
            heading.map_or(Some(column), |it| it.places[column]).and_then(|at| cells.get(at));
        let cell = cell.copied().unwrap_or_default();
        if cell.is_empty() && column < REQUIRED {
            return Err(format!("{} is empty; -1 stands for any", names[0]));
        }
        values.push(
            plain(cell)
                .map_err(|problem| format!("{} is {}, {problem}", names[0], quoted(cell)))?,
        );
    }
    let [
        collective,
        from,
        to,
        algorithm,
        protocol,
        channels,
        nodes,
        ranks,
        pipelined,
        registered,
        chunk,
    ] = std::array::from_fn(|column| values[column].as_str());
    Fields {
        collective,
        nodes,
        ranks,
        from,
        to,
        algorithm,
        protocol,
        channels,
        chunk,
        pipelined,
        registered,
    }
    .rule()
}

/// Strips from a whole number what a spreadsheet's formats add, such as thousands separators. Any
/// other cell is returned unchanged.
fn plain(cell: &str) -> Result<String, &'static str> {
    let cell = cell.replace('\u{2212}', "-");
    let (sign, number) = cell.split_at(usize::from(cell.starts_with('-')));
    if !number.starts_with(|c: char| c.is_ascii_digit()) {
        return Ok(cell);
    }
    if let Some((mantissa, _)) = number.split_once(['e', 'E'])
        && let Ok(value) = number.replace(',', ".").parse::<f64>()
    {
        let whole = (value as u64).to_string();
        let has_all_digits = mantissa.bytes().filter(u8::is_ascii_digit).count() >= whole.len();
        return match value >= ROUNDED_SIZES || has_all_digits && value.fract() == 0.0 {
            true => Ok(format!("{sign}{whole}")),
            false => Err("which may have lost digits; write it in full"),
        };
    }
    let is_zeros = |digits: &str| digits.bytes().all(|digit| digit == b'0');
    let whole = match number.rsplit_once(['.', ',']) {
        Some((whole, "000")) if whole.len() <= 3 => {
            return Err("which could have decimals or thousands; write it with no mark");
        }
        Some((whole, decimals)) if decimals.len() != 3 && is_zeros(decimals) => whole,
        _ => number,
    };
    let groups: Vec<_> =
        whole.split([',', '.', '\'', '\u{2019}', ' ', '\u{a0}', '\u{202f}']).collect();
    let is_grouped = groups[0].len() <= 3
        && groups[1..].iter().all(|group| group.len() == 3)
        && groups.concat().bytes().all(|digit| digit.is_ascii_digit());
    Ok(format!("{sign}{}", if is_grouped { groups.concat() } else { whole.to_owned() }))
}
