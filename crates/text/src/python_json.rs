//! The `tojson` filter, which must write what Python's `json.dumps` writes: that is what the models were trained on.

use std::io::{self, Write};

use minijinja::value::{Kwargs, Serde};
use minijinja::{Error, Value};
use serde::Serialize;
use serde_json::ser::Formatter;

use crate::template::invalid;

/// The limits on one value's JSON. The template's own limit charges for a result only after it is made.
const LONGEST: usize = 16 << 20;
const DEEPEST: usize = 128;
const WIDEST_INDENT: usize = 64;

pub fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    if indent > Some(WIDEST_INDENT) {
        return Err(invalid(format!("tojson indents by at most {WIDEST_INDENT}")));
    }
    let separators = options.get::<Option<Serde<(String, String)>>>("separators")?.map(|pair| pair.0);
    let (comma, colon) = separators.unwrap_or_else(|| (if indent.is_some() { "," } else { ", " }.into(), ": ".into()));
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;

    let style = Style { comma, colon, indent, ensure_ascii, depth: 0, has_items: false };
    let text = style.write(value)?;
    if !sort_keys {
        return Ok(text);
    }
    let mut sorted: serde_json::Value = serde_json::from_str(&text).map_err(invalid)?;
    sorted.sort_all_objects();
    style.write(&sorted)
}

struct Limited(Vec<u8>);

impl Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LONGEST {
            return Err(io::Error::other(format!("tojson writes at most {LONGEST} bytes")));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
struct Style {
    comma: String,
    colon: String,
    indent: Option<usize>,
    ensure_ascii: bool,
    depth: usize,
    has_items: bool,
}

impl Style {
    fn write(&self, value: &impl Serialize) -> Result<String, Error> {
        let mut serializer = serde_json::Serializer::with_formatter(Limited(Vec::new()), self.clone());
        value.serialize(&mut serializer).map_err(invalid)?;
        String::from_utf8(serializer.into_inner().0).map_err(invalid)
    }

    fn new_line<W: Write + ?Sized>(&self, out: &mut W) -> io::Result<()> {
        self.indent.map_or(Ok(()), |indent| write!(out, "\n{:1$}", "", indent * self.depth))
    }

    fn open<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.has_items) = (self.depth + 1, false);
        if self.depth > DEEPEST {
            return Err(io::Error::other(format!("tojson nests at most {DEEPEST} deep")));
        }
        out.write_all(bracket)
    }

    fn item<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.has_items = true;
        out.write_all(if first { b"" } else { self.comma.as_bytes() })?;
        self.new_line(out)
    }

    fn close<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.has_items, true) {
            self.new_line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for Style {
    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.colon.as_bytes())
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    /// Python switches to an exponent where Rust's `Debug` does, but gives it a sign and two digits.
    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
        let text = format!("{number:?}");
        match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
            Some((digits, exponent)) => write!(out, "{digits}e{exponent:+03}"),
            None => out.write_all(text.as_bytes()),
        }
    }

    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        if !self.ensure_ascii {
            return out.write_all(fragment.as_bytes());
        }
        fragment.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}
