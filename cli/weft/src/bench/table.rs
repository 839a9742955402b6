//! Text in columns.

use std::fmt;

use comfy_table::{CellAlignment, ColumnConstraint, presets};

/// A heading and rows, with names set to the left and numbers to the right. A column in which
/// no row has text is left out.
pub struct Table {
    heading: Vec<String>,
    rows: Vec<Vec<String>>,
    /// The columns that hold names.
    names: Vec<usize>,
}

impl Table {
    /// The first `labels` columns hold names.
    pub fn new(labels: usize, heading: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let heading = heading.into_iter().map(Into::into).collect();
        Self { heading, rows: Vec::new(), names: (0..labels).collect() }
    }

    /// Says that these further columns hold names.
    pub fn with_names_in(mut self, columns: &[usize]) -> Self {
        self.names.extend(columns);
        self
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING).set_header(&self.heading).add_rows(&self.rows);
        for (index, column) in table.column_iter_mut().enumerate() {
            let has_text = |row: &Vec<String>| row.get(index).is_some_and(|cell| !cell.is_empty());
            column.set_padding((0, 3));
            if !self.rows.iter().any(has_text) {
                column.set_constraint(ColumnConstraint::Hidden);
            } else if !self.names.contains(&index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        writeln!(f, "{}", table.trim_fmt())
    }
}

/// `value` to about three figures, with no exponent.
pub fn number(value: f64) -> String {
    let limits = if value == 0.0 { &[][..] } else { &[100.0, 10.0, 0.1, 0.01] };
    let decimals = limits.iter().filter(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aligns_columns_and_leaves_out_an_empty_one() {
        let mut table = Table::new(1, ["", "µs", "unused", "p99"]);
        table.row(["weft".into(), number(1234.4), String::new(), number(12.34)]);
        table.row(["socket".into(), number(1.234)]);
        assert_eq!(
            table.to_string(),
            "           µs    p99\nweft     1234   12.3\nsocket   1.23\n"
        );
    }
}
