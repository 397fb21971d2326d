//! Tokenizers for new models.

use std::str::FromStr;

use ahash::AHashMap;
use regex::RegexBuilder;
use serde_json::json;
use tokenizers::models::bpe::{BPE, BpeTrainer};

use crate::Error;
use crate::contain::contain;
use crate::tokenizer::byte_level_alphabet;

/// The one special token, which ends each text.
pub const END_OF_TEXT: &str = "<|endoftext|>";

/// The entries of a tokenizer of bytes, and so the fewest that any has.
pub const BYTE_ENTRIES: usize = 257;

/// No token spans two of these. Marks and the two joiners count as letters, so that vowel signs and conjuncts stay inside
/// their words. The bounds keep the work on one piece small.
const PIECES: &str =
    r" ?[\p{L}\p{M}\x{200C}\x{200D}]{1,64}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|[^\S ]{1,16}| {2,32}|\s";

/// The character that stands for each byte.
fn letters() -> [char; 256] {
    let mut letters = ['\0'; 256];
    byte_level_alphabet().into_iter().for_each(|(letter, byte)| letters[usize::from(byte)] = letter);
    letters
}

/// The library's own counting also tracks each piece's place in its text, which takes most of its time.
fn count_pieces(texts: &[String]) -> AHashMap<&str, u64> {
    let pieces =
        RegexBuilder::new(PIECES).size_limit(64 << 20).dfa_size_limit(64 << 20).build().expect("the pattern is valid");
    let mut counts = AHashMap::new();
    for piece in texts.iter().flat_map(|text| text.split(END_OF_TEXT)).flat_map(|text| pieces.find_iter(text)) {
        *counts.entry(piece.as_str()).or_default() += 1;
    }
    counts
}

fn untrained() -> serde_json::Value {
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let vocabulary: serde_json::Map<_, _> =
        letters().into_iter().zip(0..).map(|(letter, byte)| (letter.into(), json!(byte))).collect();
    json!({ "version": "1.0", "pre_tokenizer": byte_level, "decoder": byte_level, "model": { "type": "BPE", "vocab": vocabulary, "merges": [] } })
}

/// The `tokenizer.json` of a byte-level BPE with at most so many `entries`, learned from `texts`. With [`BYTE_ENTRIES`],
/// each byte is its own id. The same texts give the same tokenizer.
pub fn learn_tokenizer(texts: &[String], entries: usize) -> Result<String, Error> {
    let learn = || -> tokenizers::Result<_> {
        let mut tokenizer = tokenizers::Tokenizer::from_str(&untrained().to_string())?;
        if entries > BYTE_ENTRIES {
            let trainer = BpeTrainer::builder().vocab_size(entries - 1).min_frequency(2).show_progress(false);
            let trainer = trainer.initial_alphabet(letters().into_iter().collect()).build();
            let (letters, mut model) = (letters(), BPE::default());
            let spell = |piece: &str| piece.bytes().map(|byte| letters[usize::from(byte)]).collect();
            trainer.do_train(
                &count_pieces(texts).into_iter().map(|(piece, count)| (spell(piece), count)).collect(),
                &mut model,
            )?;
            tokenizer.with_model(model);
        }
        tokenizer.add_special_tokens([tokenizers::AddedToken::from(END_OF_TEXT, true)])?;
        Ok(serde_json::to_value(&tokenizer)?)
    };
    let mut description = contain(|| learn().map_err(|error| Error::Encode(error.to_string())))?;
    // This comes last to spare the library from compiling the pattern, which takes longer than a short text's merges.
    if entries > BYTE_ENTRIES {
        let split = json!({ "type": "Split", "pattern": { "Regex": PIECES }, "behavior": "Isolated", "invert": false });
        description["pre_tokenizer"] =
            json!({ "type": "Sequence", "pretokenizers": [split, description["pre_tokenizer"]] });
    }
    Ok(description.to_string())
}
