//! A text of any length, in segments that can be tokenised apart.

use std::io::Read;
use std::path::Path;

use super::files::Sink;
use super::record::Record;
use crate::Error;
use crate::rows::Place;

const SEGMENT_BYTES: usize = 16 << 10;

/// Where a tokenizer would end a token anyway: before a lone space, or else between two lines.
fn last_break(bytes: &[u8]) -> usize {
    let is_lone = |three: &[u8], blank: u8| {
        three[1] == blank && !three[0].is_ascii_whitespace() && !three[2].is_ascii_whitespace()
    };
    let lone = |blank: u8| bytes.windows(3).rposition(|three| is_lone(three, blank)).map(|before| before + 1);
    // Failing those, the start of a character, but not of CRLF's second half.
    let any = || (1..bytes.len()).rfind(|&at| bytes[at] & 0xc0 != 0x80 && bytes[at - 1] != b'\r');
    lone(b' ').or_else(|| lone(b'\n')).or_else(any).unwrap_or(bytes.len())
}

/// The whole of `reader` is one text. CRLF becomes LF.
pub fn read<'files>(reader: impl Read, file: &'files Path, sink: &mut Sink<'_, 'files>) -> Result<(), Error> {
    read_from(reader, Place { file, line: 1 }, sink)
}

pub fn read_from<'files>(
    mut reader: impl Read,
    mut place: Place<'files>,
    sink: &mut Sink<'_, 'files>,
) -> Result<(), Error> {
    let (mut bytes, mut is_first) = (Vec::new(), true);
    let lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
    loop {
        let wanted = SEGMENT_BYTES - bytes.len();
        let is_last =
            reader.by_ref().take(wanted as u64).read_to_end(&mut bytes).map_err(|error| place.error(error))? < wanted;
        let segment = &bytes[..if is_last { bytes.len() } else { last_break(&bytes) }];
        let not_text = |at: usize| Place { line: place.line + lines(&segment[..at]), ..place }.not_text();
        let text = str::from_utf8(segment).map_err(|error| not_text(error.valid_up_to()))?;
        text.find('\0').map_or(Ok(()), |at| Err(not_text(at)))?;
        sink(place, Record::Text { text: text.replace("\r\n", "\n").replace('\r', "\n"), is_first, is_last })?;
        if is_last {
            return Ok(());
        }
        (place.line, is_first) = (place.line + lines(segment), false);
        bytes.drain(..segment.len());
    }
}
