//! A model's tokenizer, exactly as its `tokenizer.json` has it.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;
use std::sync::OnceLock;

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::{Decoder, Model};

use crate::bulk::{BYTES_PER_ENTRY, Bulk};
use crate::contain::contain;
use crate::grammar::Grammars;
use crate::{Error, Form, Grammar, Passage};

/// The special tokens that Mistral writes its tool calls with.
const CALL_TOKENS: [&str; 2] = ["[TOOL_CALLS]", "[ARGS]"];

/// Turns text into token ids and back.
pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    /// One more than the largest id.
    vocabulary: usize,
    special: HashSet<u32>,
    call_tokens: [Option<u32>; 2],
    /// Finds control tokens in text, and says of each pattern whether it is a special token or only a tag.
    pub(crate) controls: (AhoCorasick, Vec<bool>),
    spelling: Spelling,
    /// Made when a reply first needs one.
    grammars: OnceLock<Result<Grammars, Error>>,
    /// Made for the first large job.
    bulk: OnceLock<Option<Bulk>>,
}

/// How tokens spell bytes that are not whole characters.
enum Spelling {
    /// Each character of every token stands for a byte.
    ByteLevel(HashMap<char, u8>),
    /// A token such as `<0xE0>` is one byte.
    ByteFallback,
    WholeCharacters,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`. Any truncation and padding saved in it are switched off.
    pub fn from_json(json: &str) -> Result<Self, Error> {
        contain(|| Self::parse(json))
    }

    fn parse(json: &str) -> Result<Self, Error> {
        let damaged = |error: tokenizers::Error| Error::TokenizerFile(error.to_string());
        let mut inner = tokenizers::Tokenizer::from_str(json).map_err(damaged)?;
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;

        let added = inner.get_added_tokens_decoder();
        let is_tag = |text: &str| text.len() > 2 && matches!(text.as_bytes(), [b'<', .., b'>'] | [b'[', .., b']']);
        let controls = added.values().filter(|token| token.special || is_tag(&token.content));
        let (patterns, are_special): (Vec<_>, Vec<_>) = controls.map(|token| (&token.content, token.special)).unzip();
        let controls = (AhoCorasick::new(patterns).map_err(|error| damaged(error.into()))?, are_special);

        let decoder = serde_json::to_value(inner.get_decoder()).map_err(|error| damaged(error.into()))?;
        let spelling = if uses(&decoder, "ByteLevel") {
            Spelling::ByteLevel(byte_level_alphabet())
        } else if uses(&decoder, "ByteFallback") {
            Spelling::ByteFallback
        } else {
            Spelling::WholeCharacters
        };

        // Ids are nearly always dense, which spares copying the whole vocabulary to find the largest.
        let (model, count) = (inner.get_model(), inner.get_model().get_vocab_size() as u32);
        let dense = (0..count).all(|id| model.id_to_token(id).is_some());
        let last = if dense { count.checked_sub(1) } else { model.get_vocab().into_values().max() };
        let vocabulary = added.keys().copied().chain(last).max().map_or(0, |last| last as usize + 1);
        let special = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        let call_tokens = CALL_TOKENS.map(|token| inner.token_to_id(token));
        let (grammars, bulk) = Default::default();
        Ok(Self { inner, vocabulary, special, call_tokens, controls, spelling, grammars, bulk })
    }

    /// One more than the largest id.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The id of a token, by its spelling in the vocabulary.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Whether a reply's text leaves `id` out: it is special, and no part of a tool call.
    pub fn is_hidden(&self, id: u32) -> bool {
        self.is_special(id) && !self.call_tokens.contains(&Some(id))
    }

    /// Whether `id` is a special token.
    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }

    /// The ids of a raw prompt, with whatever the tokenizer adds to one, such as a start token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_ids(text, true, text.len())
    }

    /// The ids of `text` alone, with nothing added.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_part(text, text.len())
    }

    /// The same, for one of many texts that have `all_bytes` together.
    pub fn encode_part(&self, text: &str, all_bytes: usize) -> Result<Vec<u32>, Error> {
        self.encode_ids(text, false, all_bytes)
    }

    /// What the tokenizer puts before a text.
    pub fn opening(&self) -> Result<Vec<u32>, Error> {
        let (empty, letter) = (self.encode("")?, self.encode("a")?);
        Ok(empty.into_iter().zip(letter).take_while(|(a, b)| a == b).map(|(id, _)| id).collect())
    }

    fn encode_ids(&self, text: &str, with_added: bool, all_bytes: usize) -> Result<Vec<u32>, Error> {
        let is_large = all_bytes >= BYTES_PER_ENTRY * self.vocabulary;
        let encode = || match is_large.then(|| self.bulk.get_or_init(|| Bulk::of(&self.inner))) {
            Some(Some(bulk)) => bulk.encode(text, with_added),
            _ => Ok(self.inner.encode_fast(text, with_added)?.get_ids().to_vec()),
        };
        contain(|| encode().map_err(|error| Error::Encode(error.to_string())))
    }

    /// As [`encode`](Self::encode), with each token's place in the caller's own text. What the tokenizer adds is spelled
    /// out.
    pub fn encode_passage(&self, text: &str) -> Result<(Vec<u32>, Passage), Error> {
        let encoding = contain(|| self.inner.encode(text, true).map_err(|error| Error::Encode(error.to_string())))?;
        let (ids, added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let own = added.iter().position(|&added| added == 0).unwrap_or(ids.len())
            ..added.iter().rposition(|&added| added == 0).map_or(ids.len(), |last| last + 1);
        let mut passage = Passage::default();
        self.spell_onto(&mut passage, &ids[..own.start])?;
        let spans = encoding.get_offsets()[own.clone()].iter().map(|&(start, end)| start..end);
        passage.push(text, spans.zip(ids[own.clone()].iter().map(|&id| self.is_special(id))));
        self.spell_onto(&mut passage, &ids[own.end..])?;
        Ok((ids.to_vec(), passage))
    }

    /// Adds the text of `ids` to the end of `passage`.
    pub fn spell_onto(&self, passage: &mut Passage, ids: &[u32]) -> Result<(), Error> {
        let (mut bytes, mut ends) = (Vec::new(), vec![0]);
        for &id in ids {
            bytes.extend(self.token_bytes(id, bytes.is_empty() && passage.text().is_empty())?);
            ends.push(bytes.len());
        }
        // Where each byte lands once those that are not UTF-8 have been replaced.
        let (mut text, mut places) = (String::new(), Vec::new());
        for chunk in bytes.utf8_chunks() {
            places.extend(text.len()..text.len() + chunk.valid().len());
            text += chunk.valid();
            places.extend((0..chunk.invalid().len()).map(|index| text.len() + index.min(1)));
            text.extend((!chunk.invalid().is_empty()).then_some(char::REPLACEMENT_CHARACTER));
        }
        places.push(text.len());
        let spans = ends.windows(2).map(|pair| places[pair[0]]..places[pair[1]]);
        passage.push(&text, spans.zip(ids.iter().map(|&id| self.is_special(id))));
        Ok(())
    }

    /// The grammar of a reply of some `form`. A schema that cannot be enforced is refused.
    pub fn grammar(&self, form: Form<'_>) -> Result<Grammar, Error> {
        self.grammars.get_or_init(|| Grammars::new(self)).as_ref().map_err(Clone::clone)?.compile(form)
    }

    /// The text of `ids`, special tokens included. Bytes that are not UTF-8 become U+FFFD, and their neighbours stay.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        let Some((&first, rest)) = ids.split_first() else { return Ok(String::new()) };
        contain(|| {
            let (mut bytes, mut spelled) = (self.spell(first, true), ahash::AHashMap::new());
            rest.iter()
                .for_each(|&id| bytes.extend_from_slice(spelled.entry(id).or_insert_with(|| self.spell(id, false))));
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        })
    }

    /// The bytes that a token adds to a text; none for an unknown id. Some tokenizers drop a space from the `first`.
    pub fn token_bytes(&self, id: u32, first: bool) -> Result<Vec<u8>, Error> {
        contain(|| Ok(self.spell(id, first)))
    }

    fn spell(&self, id: u32, first: bool) -> Vec<u8> {
        let Some(token) = self.inner.id_to_token(id) else { return Vec::new() };
        match &self.spelling {
            Spelling::ByteLevel(_) if self.inner.get_added_vocabulary().simple_id_to_token(id).is_some() => {
                token.into_bytes()
            }
            Spelling::ByteLevel(alphabet) => {
                let bytes: Option<Vec<u8>> = token.chars().map(|character| alphabet.get(&character).copied()).collect();
                bytes.unwrap_or_else(|| token.into_bytes())
            }
            Spelling::ByteFallback => fallback_byte(&token).map_or_else(|| self.piece(token, first), |byte| vec![byte]),
            Spelling::WholeCharacters => self.piece(token, first),
        }
    }

    /// What the tokenizer's own decoder makes of one token, alone or after a letter.
    fn piece(&self, token: String, first: bool) -> Vec<u8> {
        const LETTER: &str = "a";
        let tokens = if first { vec![token] } else { vec![LETTER.into(), token] };
        let text = match self.inner.get_decoder() {
            Some(decoder) => decoder.decode(tokens).unwrap_or_default(),
            None => tokens.join(" "),
        };
        text.strip_prefix(LETTER).filter(|_| !first).unwrap_or(&text).into()
    }
}

/// Whether a decoder, or one in its sequence, is of `kind`.
fn uses(decoder: &Value, kind: &str) -> bool {
    decoder["type"] == kind || decoder["decoders"].as_array().is_some_and(|all| all.iter().any(|one| uses(one, kind)))
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok().filter(|byte| !byte.is_ascii())
}

/// Printable Latin-1 bytes stand for themselves, and the others take the characters from U+0100 on, in order.
pub(crate) fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    printable.into_iter().map(|byte| (byte.into(), byte)).chain(('\u{100}'..).zip(others)).collect()
}
