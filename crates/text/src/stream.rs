//! Text from tokens as they arrive, in whole characters.

use std::sync::Arc;

use crate::{Error, Tokenizer};

/// The most bytes of a character that can precede its last.
const HELD_BYTES: usize = 3;

/// Decodes a reply token by token. It holds back only the bytes of an unfinished character, and leaves out special
/// tokens.
#[derive(Clone)]
pub struct TextStream {
    tokenizer: Arc<Tokenizer>,
    held: Vec<u8>,
    first: bool,
}

impl TextStream {
    /// A stream that carries on from `before`, which may end inside a character. A fresh text has none before it.
    pub fn new(tokenizer: Arc<Tokenizer>, before: &[u32]) -> Result<Self, Error> {
        let mut stream = Self { tokenizer, held: Vec::new(), first: true };
        for &id in &before[before.len().saturating_sub(HELD_BYTES)..] {
            stream.push(id)?;
        }
        Ok(stream)
    }

    /// The characters that `id` completes. Bytes that can never be part of one become U+FFFD.
    pub fn push(&mut self, id: u32) -> Result<String, Error> {
        if self.tokenizer.is_hidden(id) {
            return Ok(String::new());
        }
        self.held.extend(self.tokenizer.token_bytes(id, std::mem::take(&mut self.first))?);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.held.len() - if unfinished { tail.len() } else { 0 };
        Ok(String::from_utf8_lossy(self.held.drain(..whole).as_slice()).into_owned())
    }
}
