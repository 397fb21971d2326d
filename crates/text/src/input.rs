//! One text or a pair, as an input that is read whole.

use tokenizers::TruncationDirection::{self, Left, Right};
use tokenizers::utils::truncation::{TruncationParams, truncate_encodings};
use tokenizers::{Encoding, ModelWrapper, PostProcessor};

use crate::contain::contain;
use crate::{ChatTemplate, Error, Message, Tokenizer};

/// With whatever the tokenizer puts around and between its texts.
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// Its tokens.
    pub ids: Vec<u32>,
    /// How many of the last are of the second kind of segment.
    pub second_segment: usize,
    /// Whether any were cut off.
    pub is_truncated: bool,
}

/// How to cut an input that is too long.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// The most that it may have.
    pub tokens: usize,
    /// Whether it loses its start, and not its end.
    pub cuts_start: bool,
}

/// The encoding of as much of `text` as decides what `limit` keeps: twice its tokens, and more than `beside`.
fn enough_of<T, E>(
    text: &str,
    limit: Option<Limit>,
    beside: usize,
    encode: impl Fn(&str) -> Result<(usize, T), E>,
) -> Result<T, E> {
    const BYTES_PER_TOKEN: usize = 8;
    const MARGIN: usize = 256;
    let wanted = limit.map_or(usize::MAX, |limit| limit.tokens.saturating_mul(2).saturating_add(beside + MARGIN));
    let mut bytes = wanted.saturating_mul(BYTES_PER_TOKEN);
    loop {
        // The cut falls before a space, so every word is whole.
        let part = match limit {
            _ if bytes >= text.len() => text,
            Some(Limit { cuts_start: true, .. }) => {
                let start = text.floor_char_boundary(text.len() - bytes);
                &text[text[..start].rfind(' ').unwrap_or(0)..]
            }
            _ => {
                let end = text.floor_char_boundary(bytes);
                &text[..text[end..].find(' ').map_or(end, |space| end + space)]
            }
        };
        let (tokens, encoding) = encode(part)?;
        if tokens >= wanted || part.len() == text.len() {
            return Ok(encoding);
        }
        bytes = part.len().saturating_mul(4);
    }
}

/// A text that is encoded once, to stand before many others.
pub struct FirstOfPair {
    /// With a limit, no more than two tokens past it.
    encoding: Encoding,
    whole_length: usize,
    limit: Option<Limit>,
}

impl Limit {
    fn direction(self) -> TruncationDirection {
        if self.cuts_start { Left } else { Right }
    }

    /// Leaves `encoding` with no more than `spare` tokens past this.
    fn trim(self, encoding: &mut Encoding, spare: usize) {
        encoding.truncate(self.tokens.saturating_add(spare), 0, self.direction());
        encoding.take_overflowing();
    }
}

fn encoding<T>(work: impl FnOnce() -> Result<T, tokenizers::Error>) -> Result<T, Error> {
    contain(|| work().map_err(|error| Error::Encode(error.to_string())))
}

impl Tokenizer {
    /// One text, less any tokens past `limit`.
    pub fn encode_input(&self, text: &str, limit: Option<Limit>) -> Result<Input, Error> {
        encoding(|| self.finish_input(self.encode_enough(text, limit, 0)?, None, limit))
    }

    /// For [`encode_pair`](Self::encode_pair), with the pairs' `limit`.
    pub fn encode_first(&self, text: &str, limit: Option<Limit>) -> Result<FirstOfPair, Error> {
        encoding(|| {
            let mut encoding = self.inner.encode_fast(text, false)?;
            let whole_length = encoding.len();
            limit.inspect(|limit| limit.trim(&mut encoding, 2));
            Ok(FirstOfPair { encoding, whole_length, limit })
        })
    }

    /// Tokens past the limit are taken from the longer text.
    pub fn encode_pair(&self, first: &FirstOfPair, second: &str) -> Result<Input, Error> {
        encoding(|| {
            let mut second = self.encode_enough(second, first.limit, first.whole_length)?;
            // Past the limit, all that counts is which is longer.
            if let Some(limit) = first.limit.filter(|_| second.len() < first.whole_length) {
                limit.trim(&mut second, 1);
            }
            self.finish_input(first.encoding.clone(), Some(second), first.limit)
        })
    }

    fn encode_enough(&self, text: &str, limit: Option<Limit>, beside: usize) -> Result<Encoding, tokenizers::Error> {
        enough_of(text, limit, beside, |part| self.inner.encode_fast(part, false).map(|part| (part.len(), part)))
    }

    fn finish_input(
        &self,
        first: Encoding,
        second: Option<Encoding>,
        limit: Option<Limit>,
    ) -> Result<Input, tokenizers::Error> {
        let added = self.inner.get_post_processor().map_or(0, |adds| adds.added_tokens(second.is_some()));
        let max_length = limit.map_or(usize::MAX, |limit| limit.tokens).saturating_sub(added).max(1);
        let is_truncated = first.len() + second.as_ref().map_or(0, Encoding::len) > max_length;
        let direction = limit.map_or(Right, Limit::direction);
        let (mut first, mut second) =
            truncate_encodings(first, second, &TruncationParams { max_length, direction, ..Default::default() })?;
        second.iter_mut().chain([&mut first]).for_each(|encoding| _ = encoding.take_overflowing());
        let whole = self.inner.post_process(first, second, true)?;
        let second_segment = whole.get_type_ids().iter().rev().take_while(|&&kind| kind == 1).count();
        Ok(Input { ids: whole.get_ids().to_vec(), second_segment, is_truncated })
    }

    /// `text` as the user's turn, after any `instruction` as the system's. What the template puts after it is never cut.
    pub fn encode_turn(
        &self,
        (template, to_be_answered): (&ChatTemplate, bool),
        [instruction, text]: [&str; 2],
        limit: Option<Limit>,
    ) -> Result<Input, Error> {
        let encode = |text: &str| {
            let turns = [Message::system(instruction), Message::user(text)].map(|turn| turn.for_template());
            self.encode_bare(&template.render(&turns[usize::from(instruction.is_empty())..], &[], to_be_answered)?)
        };
        let mut ids = enough_of(text, limit, 0, |part| encode(part).map(|ids| (ids.len(), ids)))?;
        let Some(Limit { tokens, cuts_start }) = limit.filter(|limit| ids.len() > limit.tokens) else {
            return Ok(Input { ids, ..Input::default() });
        };
        let (one, other) = (encode("a")?, encode("b")?);
        let suffix = one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count();
        let (first, excess) = (if cuts_start { 0 } else { tokens.saturating_sub(suffix) }, ids.len() - tokens);
        ids.drain(first..first + excess);
        Ok(Input { ids, second_segment: 0, is_truncated: true })
    }

    /// The token that stands for whatever it cannot spell, if it has one.
    pub fn unknown(&self) -> Option<u32> {
        match self.inner.get_model() {
            ModelWrapper::WordPiece(model) => self.token_id(&model.unk_token),
            _ => self.token_id("<unk>"),
        }
    }

    /// Whether it takes vowel signs for accents, and drops them.
    pub fn drops_vowel_signs(&self) -> bool {
        let [marked, plain] = ["কুল", "কল"].map(|word| self.encode_bare(word).unwrap_or_default());
        marked == plain && !marked.iter().any(|&id| Some(id) == self.unknown())
    }
}
