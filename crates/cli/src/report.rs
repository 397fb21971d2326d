//! Reports on a terminal: wrapped prose, and tables whose weights are coloured.

use std::env;
use std::io::{self, IsTerminal};

use anyhow::Result;
use monojog::report::{Block, Cell, Table};

use crate::terminal;

const PROSE_WIDTH: usize = 100;
/// The widest label that heads a column or starts a row.
const WIDEST_LABEL: usize = 16;

pub fn print(blocks: &[Block]) -> Result<()> {
    let coloured = io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut parts = Vec::new();
    for block in blocks {
        match block {
            Block::Heading(text) if coloured => parts.push(format!("\x1b[1m{text}\x1b[0m\n")),
            Block::Heading(text) => parts.push(format!("# {text}\n")),
            Block::Text(text) => parts.push(textwrap::fill(text, PROSE_WIDTH) + "\n"),
            Block::Table(table) => parts.push(draw(table, coloured)),
            _ => {}
        }
    }
    terminal::print_styled(&parts.join("\n"))
}

/// Terminals disagree on how wide Bengali and other scripts are. So a label that is not plain goes at the end of its
/// row, where it can push nothing out of line, and its column is headed by its number.
fn draw(table: &Table, coloured: bool) -> String {
    let is_plain = |label: &String| label.is_ascii() && label.len() <= WIDEST_LABEL;
    let has_plain_rows = table.rows.iter().all(|(label, _)| is_plain(label));
    let has_plain_columns = table.columns.iter().all(is_plain);
    let columns: Vec<String> = if has_plain_columns {
        table.columns.clone()
    } else {
        (0..table.columns.len()).map(|index| index.to_string()).collect()
    };
    let numbers = table.rows.iter().flat_map(|(_, cells)| cells).filter(|cell| !matches!(cell, Cell::Words(_)));
    let narrowest = numbers.map(|cell| cell.text().chars().count()).max().unwrap_or(0);
    let width = |column: usize| columns.get(column).map_or(0, String::len).max(narrowest);
    let margin = table.rows.iter().map(|(label, _)| label.len()).max().filter(|_| has_plain_rows).unwrap_or(0);

    let mut text = format!("{}\n", table.caption);
    if !has_plain_columns {
        let legend: Vec<String> =
            table.columns.iter().enumerate().map(|(index, label)| format!("{index} {label}")).collect();
        text += &format!("  Columns: {}\n", legend.join(", "));
    }
    if !columns.is_empty() {
        let header: String =
            columns.iter().enumerate().map(|(column, label)| format!(" {label:>0$} ", width(column))).collect();
        text += &format!("  {:margin$}{}\n", "", header.trim_end());
    }
    for (label, cells) in &table.rows {
        let (mut line, mut words) =
            (format!("  {:>margin$}", if has_plain_rows { label.as_str() } else { "" }), String::new());
        for (column, cell) in cells.iter().enumerate() {
            let padded = format!(" {:>1$} ", cell.text(), width(column));
            match cell {
                Cell::Words(own) => words = format!("  {own}"),
                Cell::Weight(weight) if coloured => line += &shade(&padded, *weight),
                _ => line += &padded,
            }
        }
        let label = if has_plain_rows { String::new() } else { format!(" {label}") };
        text += &format!("{}\n", format!("{line}{label}{words}").trim_end());
    }
    text
}

/// Black on a ramp from white to orange, in the 256 colours that every terminal has.
fn shade(text: &str, weight: f64) -> String {
    const RAMP: [u8; 8] = [231, 230, 229, 223, 222, 215, 214, 208];
    let colour = RAMP[((weight.sqrt() * RAMP.len() as f64) as usize).min(RAMP.len() - 1)];
    format!("\x1b[38;5;16;48;5;{colour}m{text}\x1b[0m")
}
