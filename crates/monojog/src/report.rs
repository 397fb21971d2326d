//! Prose and tables that a terminal or a page can show. Every label in them is safe to print.

use std::fmt::Write;

use crate::Error;
use crate::markup::{escape, isolate, label};

/// The most cells on a page of tables. A browser lays out about this many in two seconds.
const MOST_CELLS: usize = 150_000;

/// One part of a report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Block {
    /// Starts a section.
    Heading(String),
    /// A paragraph.
    Text(String),
    /// Numbers, with labels.
    Table(Table),
    /// A caption, and rows of numbers from -1 to 1 to be drawn as colours. Only a page shows it.
    Picture(String, Vec<Vec<f64>>),
}

/// One cell of a [`Table`].
#[derive(Clone, Debug)]
pub enum Cell {
    /// Any number.
    Number(f64),
    /// A number among others so small that it needs more decimals.
    Small(f64),
    /// A share from 0 to 1, which is shaded.
    Weight(f64),
    /// Hidden by the mask.
    Masked,
    /// Words, which go in the last column.
    Words(String),
}

impl Cell {
    /// What it reads as.
    pub fn text(&self) -> String {
        match *self {
            Self::Number(number) if number.abs() >= 1e6 => {
                format!("{number:.1e}")
            }
            Self::Number(number) | Self::Weight(number) => format!("{number:.2}"),
            Self::Small(number) => format!("{number:.4}"),
            Self::Masked => "·".into(),
            Self::Words(ref words) => words.clone(),
        }
    }
}

/// Rows of cells.
#[derive(Clone, Debug)]
pub struct Table {
    /// What it shows.
    pub caption: String,
    /// A label for each column, or none at all.
    pub columns: Vec<String>,
    /// Each row's label and its cells.
    pub rows: Vec<(String, Vec<Cell>)>,
}

impl Block {
    pub(crate) fn heading(text: impl Into<String>) -> Self {
        Self::Heading(text.into())
    }

    pub(crate) fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into())
    }

    /// The labels may be anyone's text.
    pub(crate) fn table(
        caption: impl Into<String>,
        columns: &[impl AsRef<str>],
        rows: impl IntoIterator<Item = (impl AsRef<str>, Vec<Cell>)>,
    ) -> Self {
        let columns = columns.iter().map(|text| shown(text.as_ref())).collect();
        let rows = rows.into_iter().map(|(text, cells)| (shown(text.as_ref()), cells)).collect();
        Self::Table(Table { caption: caption.into(), columns, rows })
    }

    /// A table of plain numbers whose columns need no labels.
    pub(crate) fn numbers<'a>(
        caption: impl Into<String>,
        labels: &[String],
        rows: impl IntoIterator<Item = &'a [f64]>,
    ) -> Self {
        let rows: Vec<&[f64]> = rows.into_iter().collect();
        let cell = if rows.concat().iter().all(|number| number.abs() < 0.3) { Cell::Small } else { Cell::Number };
        let cells = rows.iter().map(|row| row.iter().copied().map(cell).collect());
        Self::table(caption, &[""; 0], labels.iter().zip(cells))
    }
}

/// Anyone's text, fit to stand in a line.
pub(crate) fn shown(text: &str) -> String {
    isolate(&label(text))
}

pub(crate) fn check_cells<'a>(blocks: impl IntoIterator<Item = &'a Block>) -> Result<(), Error> {
    let tables =
        blocks.into_iter().filter_map(|block| if let Block::Table(table) = block { Some(table) } else { None });
    match tables.flat_map(|table| &table.rows).map(|(_, cells)| cells.len()).sum() {
        ..=MOST_CELLS => Ok(()),
        cells => Err(Error::TooLarge(format!(
            "the page would have {cells} cells, and the limit is {MOST_CELLS}; use fewer tokens or heads"
        ))),
    }
}

/// The blocks as part of a page that has `report.css`.
pub(crate) fn to_html(blocks: &[Block]) -> String {
    let figure = |caption: &str, content: String| {
        format!("<figure><figcaption>{}</figcaption>{content}</figure>\n", escape(caption))
    };
    let block = |block: &Block| match block {
        Block::Heading(text) => format!("<h2>{}</h2>\n", escape(text)),
        Block::Text(text) => format!("<p>{}</p>\n", escape(text)),
        Block::Table(table) => figure(&table.caption, table_html(table)),
        Block::Picture(caption, rows) => figure(caption, picture_html(caption, rows)),
    };
    blocks.iter().map(block).collect()
}

fn table_html(table: &Table) -> String {
    let mut html = String::from("<table>");
    if !table.columns.is_empty() {
        html += "<tr><th></th>";
        html.extend(table.columns.iter().map(|label| format!("<th scope=\"col\">{}</th>", escape(label))));
    }
    for (label, cells) in &table.rows {
        let _ = write!(html, "<tr><th scope=\"row\">{}</th>", escape(label));
        for cell in cells {
            let attribute = match cell {
                Cell::Number(_) | Cell::Small(_) => String::new(),
                Cell::Weight(share) => format!(" style=\"--share:{:.0}%\"", 85.0 * share),
                Cell::Masked => " class=\"masked\" title=\"masked\"".into(),
                Cell::Words(_) => " class=\"words\"".into(),
            };
            let _ = write!(html, "<td{attribute}>{}</td>", escape(&cell.text()));
        }
    }
    html + "</table>"
}

fn picture_html(caption: &str, rows: &[Vec<f64>]) -> String {
    let (width, height) = (rows.first().map_or(0, Vec::len), rows.len());
    let mut svg = format!("<svg role=\"img\" aria-label=\"{}\" viewBox=\"0 0 {width} {height}\">", escape(caption));
    for (y, row) in rows.iter().enumerate() {
        for (x, number) in row.iter().enumerate() {
            let (sign, strength) = (if *number < 0.0 { "negative" } else { "positive" }, number.abs().min(1.0));
            let _ = write!(
                svg,
                "<rect class=\"{sign}\" x=\"{x}\" y=\"{y}\" width=\"1\" height=\"1\" opacity=\"{strength:.2}\"/>"
            );
        }
    }
    svg + "</svg>"
}
