//! CSV files, with any of the usual separators and with anything above their header.

use std::collections::HashSet;
use std::io::{self, BufRead, Read};
use std::path::Path;

use serde_json::Value;

use super::{Header, Place, ROW_LIMIT, Row, RowSink, open};
use crate::Error;

/// The header is looked for in this many lines.
const MOST_TITLE_LINES: u64 = 50;
const SEPARATORS: &[u8] = b",;\t|";

fn parser<R: Read>(separator: u8, quoting: bool, reader: R) -> csv::Reader<io::Take<R>> {
    // With CRLF as the terminator, it stops between the two, and so miscounts lines.
    let mut settings = csv::ReaderBuilder::new();
    settings
        .terminator(csv::Terminator::Any(b'\n'))
        .delimiter(separator)
        .quoting(quoting)
        .has_headers(false)
        .flexible(true);
    settings.from_reader(reader.take(u64::MAX))
}

fn cells_of(line: &str, separator: u8) -> Vec<String> {
    let row = parser(separator, true, line.as_bytes()).into_records().next().and_then(Result::ok).unwrap_or_default();
    row.iter().map(String::from).collect()
}

/// Reads up to the end of the header, and gives its line, its separator and its names.
fn find_header(reader: &mut impl BufRead, file: &Path, wanted: &Header) -> Result<(u64, u8, Vec<String>), Error> {
    let (mut above, mut hint): (Vec<String>, _) = (Vec::new(), String::new());
    for line in 1..=MOST_TITLE_LINES {
        let (place, mut bytes) = (Place { file, line }, Vec::new());
        reader.by_ref().take(1 << 20).read_until(b'\n', &mut bytes).map_err(|error| place.error(error))?;
        let text = str::from_utf8(&bytes).map_err(|_| place.not_text())?.trim_end_matches(['\r', '\n']);
        if text.contains('\r') {
            return Err(place.only_returns());
        }
        for &separator in SEPARATORS {
            let names = cells_of(text, separator);
            if !(wanted.fits)(&names.iter().map(String::as_str).collect::<Vec<_>>()) {
                continue;
            }
            // Under lines that are just as full, this one is data that happens to hold such a name. A title has one cell.
            let is_as_full = |earlier: &&String| {
                cells_of(earlier, separator).iter().filter(|cell| !cell.trim().is_empty()).count() == names.len()
            };
            if above.iter().rev().take_while(is_as_full).count() <= usize::from(names.len() == 1) {
                let mut seen = HashSet::new();
                let repeated = names.iter().find(|name| !name.trim().is_empty() && !seen.insert(*name));
                return match repeated {
                    Some(name) => Err(place.error(format!("two columns are called {name:?}"))),
                    None => Ok((line, separator, names)),
                };
            }
            hint = format!(". If line {line} is the header, put a blank line before it");
        }
        above.push(text.into());
    }
    let first = above.into_iter().find(|line| !line.trim().is_empty()).unwrap_or_default();
    Err(Place { file, line: 0 }
        .error(format!("no header names the columns {}; the file starts with \"{first:.200}\"{hint}", wanted.wanted)))
}

/// The line, from 1, of the first cell that starts with a quotation mark and does not end with one. The parser would take
/// it without a word, and run it on into the rows after it.
fn stray_quotation(reader: impl BufRead, separator: u8) -> io::Result<Option<u64>> {
    let (mut line, mut opened, mut is_closing, mut is_start) = (1, None, false, true);
    for byte in reader.bytes() {
        let byte = byte?;
        let ends_cell = [separator, b'\n', b'\r'].contains(&byte);
        match opened {
            None => opened = (is_start && byte == b'"').then_some(line),
            Some(_) if byte == b'"' => is_closing ^= true,
            Some(_) if is_closing && ends_cell => (opened, is_closing) = (None, false),
            Some(_) if is_closing => return Ok(opened),
            Some(_) => {}
        }
        (line, is_start) = (line + u64::from(byte == b'\n'), ends_cell);
    }
    Ok(opened.filter(|_| !is_closing))
}

pub fn read<'file>(file: &'file Path, wanted: &Header, sink: &mut RowSink<'_, 'file>) -> Result<(), Error> {
    let (whole, [mut first_pass, mut reader]) = (Place { file, line: 0 }, [open(file)?, open(file)?]);
    let (above, separator, names) =
        find_header(&mut first_pass, file, wanted).and_then(|_| find_header(&mut reader, file, wanted))?;
    // Between tabs, quotation marks are often just text.
    let stray = stray_quotation(first_pass, separator).map_err(|error| whole.error(error))?;
    if let Some(line) = stray.filter(|_| separator != b'\t') {
        let problem = "a quotation mark starts a cell but does not end it; put such a cell in quotation marks, and double its own";
        return Err(Place { file, line: above + line }.error(problem));
    }

    let (mut rows, mut row) = (parser(separator, stray.is_none(), reader.chain(&b"\n"[..])), csv::ByteRecord::new());
    loop {
        rows.get_mut().set_limit((ROW_LIMIT << 20) as u64);
        if !rows.read_byte_record(&mut row).map_err(|error| whole.error(error))? {
            return Ok(());
        }
        // The parser counts a row from the blank lines before it, so its line is worked out from its end.
        let own_lines = 1 + row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let place = Place { file, line: above + rows.position().line().saturating_sub(own_lines) };
        if rows.get_ref().limit() == 0 {
            return Err(place.too_long());
        }
        let Ok(mut cells) = row.iter().map(str::from_utf8).collect::<Result<Vec<_>, _>>() else {
            sink(place, Err(place.not_text()))?;
            continue;
        };
        if let Some(last) = cells.last_mut() {
            *last = last.strip_suffix('\r').unwrap_or(last);
        }
        // Files that were joined end to end repeat their header.
        if cells.iter().any(|cell| !cell.trim().is_empty()) && (cells != names || names.len() == 1) {
            sink(place, fields(place, cells, &names, separator))?;
        }
    }
}

fn fields(place: Place<'_>, mut cells: Vec<&str>, names: &[String], separator: u8) -> Row {
    let is_spaced = names.len() > 1 && names[1..].iter().all(|name| name.starts_with(' '));
    for cell in cells.iter_mut().skip(1).filter(|_| is_spaced) {
        *cell = cell.strip_prefix(' ').unwrap_or(cell);
        if cell.starts_with('"') {
            return Err(place
                .error("a space comes before a quotation mark, which makes that part of the text; remove the space"));
        }
    }
    if cells.len() < names.len() || cells[names.len()..].iter().any(|cell| !cell.trim().is_empty()) {
        return Err(place.error(format!(
            "the header has {} cells, but this row {}; put quotation marks around a cell that holds {:?}",
            names.len(),
            cells.len(),
            char::from(separator)
        )));
    }
    Ok(names.iter().cloned().zip(cells.into_iter().map(Value::from)).collect())
}
