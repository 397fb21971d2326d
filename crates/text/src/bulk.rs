//! A second encoder for the same tokenizer, which pays for its loading only on a large job.

use tokenizers_bulk::EncodeOptions;

use crate::contain::contain;

/// A job is large from this many bytes for each entry of the vocabulary.
pub const BYTES_PER_ENTRY: usize = 12;

pub struct Bulk(tokenizers_bulk::Tokenizer);

impl Bulk {
    /// None if `tokenizer` has a part that this library lacks, or BERT's parts, for which it has other tables of Unicode.
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Option<Self> {
        let front = serde_json::to_string(&(tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer())).ok()?;
        if front.contains(r#""type":"Bert"#) {
            return None;
        }
        let load = || tokenizers_bulk::from_str(&tokenizer.to_string(false)?);
        contain(|| Ok(load().ok())).ok().flatten().map(Self)
    }

    pub fn encode(&self, text: &str, with_added: bool) -> tokenizers::Result<Vec<u32>> {
        let mut options = EncodeOptions::default();
        options.add_special_tokens = with_added;
        let encodings = self.0.encode(text, &options).wait()?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }
}
