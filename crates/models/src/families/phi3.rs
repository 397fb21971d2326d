//! Phi-3 and Phi-4: Llama with its sibling layers stored together, and rotary positions that may change with the length.

use serde_json::Value;

use super::llama;
use crate::decoder::{self, Decoder, Defaults};
use crate::{Config, Error, Family, gguf, rope};

const DEFAULTS: Defaults = Defaults {
    width: 3072,
    inner_width: 8192,
    vocabulary: 32064,
    context: 4096,
    norm_epsilon: 1e-5,
    rope: rope::Defaults { share: Some(1.0), yarn_is_long: true, ..rope::USUAL },
    ..llama::DEFAULTS
};

pub fn read(config: &Config) -> Result<Box<dyn Family>, Error> {
    let config = &config.with([(rope::ORIGINAL, config.size(rope::ORIGINAL)?.unwrap_or(4096).into())]);
    let mut decoder =
        Decoder::read(config, &DEFAULTS)?.with_window(config, config.size("sliding_window")?, |_| true)?;
    decoder.storage.stacks_siblings = true;
    Ok(Box::new(decoder))
}

pub fn from_gguf(header: &gguf::Header<'_>) -> Result<Value, Error> {
    let mut config = decoder::from_gguf(header)?;
    config[rope::ORIGINAL] = config["rope_parameters"][rope::ORIGINAL].clone();
    Ok(config)
}
