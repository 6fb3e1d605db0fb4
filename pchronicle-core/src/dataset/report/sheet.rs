//! A table of figures, from which every form of a report is written.

use std::sync::LazyLock;

use askama::Template;
use regex::Regex;

use super::cell::Cell;
use super::page::counted;
use crate::dataset::markdown::{escape, visible};
use crate::json::{Fields, Json};

/// The version of the rows in CSV and JSONL.
const VERSION: u32 = 1;

#[derive(Clone)]
struct Column {
    /// Its name for programs. Without one, only people see it.
    key: &'static str,
    /// Its name for people. Without one, only programs see it.
    heading: String,
    cells: Vec<Cell>,
    has_bars: bool,
    /// For each row, whether only a part of what it sums is known. It may be empty.
    partial: Vec<bool>,
}

impl Column {
    fn is_numeric(&self) -> bool {
        self.cells.iter().all(|cell| cell.is_missing() || cell.number().is_some()) && self.key != "name"
    }
}

/// It displays as an HTML table.
#[derive(Clone, Template)]
#[template(path = "sheet.html")]
pub(super) struct Sheet {
    section: &'static str,
    columns: Vec<Column>,
    rows: usize,
    /// How many further rows were cut off.
    omitted: u64,
}

/// A sheet that is being made, column by column, from one `T` for each row.
pub(super) struct Draft<'a, T>(Vec<&'a T>, Sheet);

impl<'a, T> Draft<'a, T> {
    pub(super) fn new(section: &'static str, rows: impl IntoIterator<Item = &'a T>) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let sheet = Sheet { section, columns: Vec::new(), rows: rows.len(), omitted: 0 };
        Self(rows, sheet)
    }

    pub(super) fn column<C: Into<Cell>>(mut self, key: &'static str, heading: &str, cell: impl Fn(&'a T) -> C) -> Self {
        let cells = self.0.iter().map(|row| cell(row).into()).collect();
        self.1.columns.push(Column {
            key,
            heading: visible(heading).into(),
            cells,
            has_bars: false,
            partial: Vec::new(),
        });
        self
    }

    /// Marks the cells of the last column whose figure is known for a part only.
    pub(super) fn partly(mut self, is_partial: impl Fn(&T) -> bool) -> Self {
        if let Some(column) = self.1.columns.last_mut() {
            column.partial = self.0.iter().map(|row| is_partial(row)).collect();
        }
        self
    }

    pub(super) fn done(self) -> Sheet {
        self.1
    }
}

/// A cell with what its column knows.
struct Placed<'a> {
    column: &'a Column,
    cell: &'a Cell,
    is_numeric: bool,
    is_partial: bool,
    /// The length of its bar, in percent.
    bar: Option<f64>,
}

impl Sheet {
    pub(super) fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// Keeps the first rows, and says that there are more.
    pub(super) fn first(mut self, rows: usize) -> Self {
        self.omitted += self.rows.saturating_sub(rows) as u64;
        self.rows = self.rows.min(rows);
        self.columns.iter_mut().for_each(|column| column.cells.truncate(rows));
        self
    }

    pub(super) fn only(mut self, keys: &[&str]) -> Self {
        self.columns.retain(|column| keys.contains(&column.key));
        self
    }

    pub(super) fn bars(mut self, key: &str) -> Self {
        self.columns.iter_mut().for_each(|column| column.has_bars |= column.key == key);
        self
    }

    fn shown(&self) -> Vec<&Column> {
        self.columns.iter().filter(|column| !column.heading.is_empty()).collect()
    }

    fn placed(&self) -> Vec<Vec<Placed<'_>>> {
        let mut rows: Vec<_> = (0..self.rows).map(|_| Vec::new()).collect();
        for column in self.shown() {
            let (is_numeric, most) =
                (column.is_numeric(), column.cells.iter().filter_map(Cell::number).fold(0.0, f64::max));
            for (at, (row, cell)) in rows.iter_mut().zip(&column.cells).enumerate() {
                let bar = cell.number().filter(|_| column.has_bars && most > 0.0).map(|number| 100.0 * number / most);
                let is_partial = !cell.is_missing() && column.partial.get(at) == Some(&true);
                row.push(Placed { column, cell, is_numeric, is_partial, bar });
            }
        }
        rows
    }

    fn rest(&self) -> Option<String> {
        (self.omitted > 0)
            .then(|| format!("And {}, which the CSV and the JSONL have.", counted(self.omitted, "more row")))
    }

    /// The table under a heading, or `if_empty` in its place.
    pub(super) fn markdown(&self, heading: &str, if_empty: &str) -> String {
        if self.is_empty() {
            return format!("\n## {heading}\n\n{if_empty}\n");
        }
        let columns = self.shown();
        let line = |cell: &dyn Fn(&Column) -> String| {
            format!("| {} |\n", columns.iter().map(|column| cell(column)).collect::<Vec<_>>().join(" | "))
        };
        let mut text = format!("\n## {heading}\n\n") + &line(&|column| escape(&column.heading));
        text += &line(&|column| if column.is_numeric() { "--:" } else { "---" }.into());
        text.extend((0..self.rows).map(|row| line(&|column| in_markdown(&column.cells[row]))));
        text.extend(self.rest().map(|rest| format!("\n{rest}\n")));
        text
    }

    /// Each row's figures, by their keys.
    fn records(&self) -> impl Iterator<Item = Vec<(&'static str, Json)>> {
        (0..self.rows).map(|row| {
            let keyed = self.columns.iter().filter(|column| !column.key.is_empty());
            let head = [("version", Json::of(&VERSION)), ("section", Json::of(self.section))];
            head.into_iter().chain(keyed.map(|column| (column.key, column.cells[row].json()))).collect()
        })
    }
}

fn in_markdown(cell: &Cell) -> String {
    let Cell::Links(links) = cell else { return escape(&cell.to_string()) };
    let links = links.iter().map(|link| match link.address.as_ref().filter(|address| !address.starts_with('#')) {
        Some(address) => format!("[{}]({address})", escape(&link.text)),
        None => escape(&link.key),
    });
    links.collect::<Vec<_>>().join(", ")
}

pub(super) fn jsonl(sheets: &[Sheet]) -> String {
    let line = |record: Vec<(&str, Json)>| {
        let mut fields = Fields::new();
        record.into_iter().for_each(|(key, value)| fields.keep(key, value));
        format!("{}\n", fields.to_json())
    };
    sheets.iter().flat_map(Sheet::records).map(line).collect()
}

pub(super) fn csv(sheets: &[Sheet]) -> String {
    let mut keys = vec!["version", "section"];
    for column in sheets.iter().flat_map(|sheet| &sheet.columns) {
        keys.extend((!column.key.is_empty() && !keys.contains(&column.key)).then_some(column.key));
    }
    let rows = sheets.iter().flat_map(Sheet::records).map(|record| {
        let field = |key: &&str| record.iter().find(|(own, _)| own == key).map(|(_, value)| in_csv(value));
        keys.iter().map(|key| field(key).unwrap_or_default()).collect::<Vec<_>>()
    });
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in std::iter::once(keys.iter().map(|key| (*key).to_owned()).collect()).chain(rows) {
        writer.write_record(row).expect("the rows are equally long, and go to memory");
    }
    String::from_utf8_lossy(&writer.into_inner().expect("the rows go to memory")).into_owned()
}

fn in_csv(value: &Json) -> String {
    // In many countries a spreadsheet splits at semicolons or tabs, and so starts a cell in mid-field.
    static FORMULA: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^()([\s\u{feff}"]*[-=+@－＝＋＠])|([;\t\n])([ "]*[-=+@])"#).expect("the pattern is valid")
    });
    let tree = value.tree();
    match tree.root().as_str() {
        Some(text) => FORMULA.replace_all(&visible(text), "$3'$2$4").into_owned(),
        None if tree.root().is_null() => String::new(),
        None => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_never_a_formula_and_numbers_stay_numbers() {
        for (text, expected) in [
            ("=1+1", "'=1+1"),
            (" \t@SUM(A1)", "' \t@SUM(A1)"),
            ("-2", "'-2"),
            ("＝A1", "'＝A1"),
            ("a;=1\n+2", "a;'=1\n'+2"),
            ("\r=1", "\\r=1"),
            ("a=b - c", "a=b - c"),
        ] {
            assert_eq!(in_csv(&Json::of(text)), expected);
        }
        assert_eq!([in_csv(&Json::of(&-2.5)), in_csv(&Json::NULL)], ["-2.5", ""]);
    }
}
