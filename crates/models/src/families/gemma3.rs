//! Gemma 3: Gemma 2 with norms on heads in place of the caps, and five layers with a window and their own rotary positions
//! for each without.

use monojog_ops::Mask;
use serde_json::{Value, json};

use super::gemma2;
use crate::decoder::{Decoder, Defaults};
use crate::{Config, Error, Family, gguf, rope};

const DEFAULTS: Defaults = Defaults {
    vocabulary: 262_208,
    context: 131_072,
    rope: rope::Defaults { theta: 1e6, ..rope::USUAL },
    ..gemma2::DEFAULTS
};

pub fn read(config: &Config) -> Result<Box<dyn Family>, Error> {
    Ok(Box::new(decoder(config)?))
}

/// The text half of a model that also sees pictures.
pub fn read_multimodal(config: &Config) -> Result<Box<dyn Family>, Error> {
    let mut decoder = decoder(&text_half(config)?)?;
    decoder.storage.is_multimodal = true;
    Ok(Box::new(decoder))
}

/// The config of the language model alone.
pub fn text_half(config: &Config) -> Result<Config, Error> {
    if config.text("model_type")? != Some("gemma3") {
        return Ok(config.clone());
    }
    let shared = ["eos_token_id", "tie_word_embeddings"].map(|key| Some((key, config.get(key)?.clone())));
    let kind = [("model_type", json!("gemma3_text")), ("architectures", json!(["Gemma3ForCausalLM"]))];
    Ok(config.required("text_config", Config::nested)?.with(shared.into_iter().flatten().chain(kind)))
}

/// Its scores are never capped, in transformers either.
fn decoder(config: &Config) -> Result<Decoder, Error> {
    let by_kind = config.nested("rope_parameters")?;
    let of_kind = |kind| by_kind.as_ref().and_then(|all| all.get(kind)).cloned().unwrap_or_default();
    let period = config.layers("sliding_window_pattern")?.unwrap_or(6);
    // Where a config has both, the old key changes what the new one gives the layers without a window.
    let full = [of_kind("full_attention"), config.get("rope_scaling").cloned().unwrap_or_default()];
    let full: Value =
        full.iter().filter_map(Value::as_object).flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
    let mut decoder =
        gemma2::decoder(&config.with([("rope_parameters", full), ("rope_scaling", Value::Null)]), &DEFAULTS, period)?;
    let theta = config.positive("rope_local_base_freq")?.unwrap_or(1e4);
    let local = config.with([
        ("rope_parameters", of_kind("sliding_attention")),
        ("rope_scaling", Value::Null),
        ("rope_theta", json!(theta)),
    ]);
    let local = rope::read(&local, decoder.shape, rope::USUAL)?;
    // Under that flag, a window's size counts both of its sides.
    let sides = if config.flag("use_bidirectional_attention")? == Some(true) { 2 } else { 1 };
    for layer in &mut decoder.layers {
        if let Mask::Window(size) = layer.mask {
            (layer.rope, layer.mask) = (Some(local.clone()), Mask::Window(size / sides));
        }
    }
    Ok(Decoder { norms_heads: true, logit_cap: config.positive("final_logit_softcapping")?, ..decoder })
}

pub fn from_gguf(header: &gguf::Header<'_>) -> Result<Value, Error> {
    let mut config = gemma2::shared_from_gguf(header, 62)?;
    config["rope_parameters"] = json!({ "full_attention": config["rope_parameters"] });
    config["rope_local_base_freq"] = json!(header.optional("rope.freq_base_swa", Config::positive)?);
    config["final_logit_softcapping"] = json!(header.optional("final_logit_softcapping", Config::positive)?);
    if config["sliding_window"].is_null() {
        config["sliding_window_pattern"] = 1.into();
    }
    Ok(config)
}
