//! The CSV of NVIDIA's example tuner, as it is typed and as spreadsheets save it.

use super::fields::Fields;
use super::{BadLine, Line, text};
use crate::names::{Collective, Named, letters, quoted};
use crate::rule::Rule;

/// The columns in their usual order, each with the names that a heading may give it.
const COLUMNS: [&[&str]; 10] = [
    &["collective_type", "collective", "colltype"],
    &["min_bytes"],
    &["max_bytes"],
    &["algorithm", "algo"],
    &["protocol", "proto"],
    &["channels", "nChannels"],
    &["nNodes", "nodes"],
    &["nRanks", "ranks"],
    &["numPipeOps", "pipeOps"],
    &["regBuff"],
];
/// How many of the columns are required. The last two may be left out.
const REQUIRED: usize = 8;
const SEPARATORS: [u8; 4] = *b",;\t|";
/// A spreadsheet rounds numbers from this size up to a few digits. That is accepted, since no
/// collective is so large.
const ROUNDED_SIZES: f64 = 1e11;

/// For each of [`COLUMNS`], its place in a row.
type Places = [Option<usize>; COLUMNS.len()];

pub(super) fn parse(lines: &[Line<'_>]) -> Result<Vec<Rule>, BadLine> {
    let rows: Vec<_> = lines.iter().map(|&(number, line)| (number, cells(line))).collect();
    // Rows above the first heading are a title and are skipped, unless they start with a
    // collective's name.
    let first_heading = rows.iter().position(|(_, cells)| heading(cells).is_some());
    let (mut places, mut rules) = (None, Vec::new());
    for (index, (number, cells)) in rows.iter().enumerate() {
        let Some(first) = cells.iter().find(|cell| !cell.is_empty()) else { continue };
        let is_title = Some(index) < first_heading && Collective::from_name(first).is_err();
        if first.starts_with('#') || first.starts_with("sep=") || is_title {
            continue;
        }
        let bad = |problem| BadLine { number: *number, problem };
        match heading(cells) {
            Some(found) => places = Some(found.map_err(bad)?),
            None => rules.push(rule(cells, places.as_ref()).map_err(bad)?),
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

/// Reads a row as a heading. Returns `None` if no cell has a name of the first of [`COLUMNS`].
fn heading(cells: &[String]) -> Option<Result<Places, String>> {
    if cells.first().is_some_and(|first| first.starts_with('#')) {
        return None;
    }
    let names: Vec<_> = cells.iter().map(|cell| letters(cell)).collect();
    let place =
        |known: &[&str]| names.iter().position(|name| known.iter().any(|it| letters(it) == *name));
    let places = COLUMNS.map(place);
    places[0]?;
    Some(match places[..REQUIRED].iter().position(Option::is_none) {
        Some(missing) => Err(format!("the heading has no column {}", COLUMNS[missing][0])),
        None => Ok(places),
    })
}

fn rule(cells: &[String], places: Option<&Places>) -> Result<Rule, String> {
    let last = cells.iter().position(|cell| cell.contains('#')).unwrap_or(cells.len() - 1);
    let cells: Vec<_> =
        cells[..=last].iter().filter_map(|cell| cell.split('#').next()).map(str::trim).collect();
    let filled = cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
    if places.is_none() && !(REQUIRED..=COLUMNS.len()).contains(&filled) {
        return Err(format!(
            "a rule has 8 to 10 fields ({}), and this has {filled}; a file in Weft's own format \
             needs the line `{} {}`",
            COLUMNS.map(|names| names[0]).join(", "),
            text::SIGNATURE,
            text::VERSION,
        ));
    }
    let mut values = Vec::new();
    for (column, names) in COLUMNS.iter().enumerate() {
        let cell =
            places.map_or(Some(column), |places| places[column]).and_then(|at| cells.get(at));
        let cell = cell.copied().unwrap_or_default();
        if cell.is_empty() && column < REQUIRED {
            return Err(format!("{} is empty; -1 stands for any", names[0]));
        }
        values.push(
            plain(cell)
                .map_err(|problem| format!("{} is {}, {problem}", names[0], quoted(cell)))?,
        );
    }
    let [collective, from, to, algorithm, protocol, channels, nodes, ranks, pipelined, registered] =
        std::array::from_fn(|column| values[column].as_str());
    let chunk = "";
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
