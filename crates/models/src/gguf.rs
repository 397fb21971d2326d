//! A GGUF file's description of its model, as the config that transformers would have.

use std::collections::BTreeMap;

use monojog_ops::Weight;
use serde_json::{Map, Value, json};

use crate::{Binding, Config, Error, readers, rope};

/// The tensor of what each rotary frequency is divided by, which is how Llama 3's scaling arrives.
pub const ROPE_FACTORS: &str = "rope_freqs.weight";
pub(crate) const OUTPUT: &str = "output.weight";
const TABLE: &str = "token_embd.weight";

/// The keys under `rope.scaling`, and their names in a config.
const SCALING_KEYS: [(&str, &str); 7] = [
    ("type", "rope_type"),
    ("factor", "factor"),
    ("original_context_length", "original_max_position_embeddings"),
    ("yarn_beta_fast", "beta_fast"),
    ("yarn_beta_slow", "beta_slow"),
    ("yarn_attn_factor", "attention_factor"),
    ("yarn_truncate", "truncate"),
];

/// Control tokens that end a reply in any chat template that uses them.
const TURN_ENDS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"];

type Read<T> = fn(&Config, &str) -> Result<Option<T>, Error>;

/// What a file says before its weights.
pub struct Header<'a> {
    /// Its keys and values.
    pub metadata: &'a Config,
    /// Its tensors' shapes.
    pub shapes: BTreeMap<&'a str, &'a [usize]>,
    /// The numbers in [`ROPE_FACTORS`], if it has them.
    pub rope_factors: Option<Vec<f32>>,
}

impl Header<'_> {
    /// The model's `config.json`, with the generation settings that the file has.
    pub fn config(&self) -> Result<Map<String, Value>, Error> {
        let readers = readers(self.architecture()?)?;
        if self.optional("expert_count", Config::number)?.is_some_and(|count| count > 0.0) {
            return Err(self
                .metadata
                .problem(&self.key("expert_count")?, "is above 0, and mixtures of experts are not supported"));
        }
        if self.optional("attention.causal", Config::flag)? == Some(false) {
            return Err(self.metadata.problem(&self.key("attention.causal")?, "is false, which is not supported"));
        }
        let table = self.shapes.get(TABLE).ok_or_else(|| Error::MissingTensor(TABLE.into()))?;
        let sampling = |key: &str| self.metadata.number(&format!("general.sampling.{key}"));
        let common = json!({
            "model_type": readers.model_type,
            "num_hidden_layers": self.required("block_count", Config::layers)?,
            "hidden_size": self.required("embedding_length", Config::size)?,
            "num_attention_heads": self.required("attention.head_count", Config::heads)?,
            "max_position_embeddings": self.required("context_length", Config::size)?,
            "vocab_size": table.first(),
            "tie_word_embeddings": !self.has(OUTPUT),
            "eos_token_id": self.end_tokens()?,
            "do_sample": sampling("temp")?.or(sampling("top_k")?).or(sampling("top_p")?).or(sampling("min_p")?).is_some(),
            "temperature": sampling("temp")?,
            "top_k": sampling("top_k")?,
            "top_p": sampling("top_p")?,
            "min_p": sampling("min_p")?,
            "repetition_penalty": sampling("penalty_repeat")?,
        });
        let objects = [common, (readers.gguf)(self)?]
            .into_iter()
            .filter_map(|fields| serde_json::from_value::<Map<_, _>>(fields).ok());
        Ok(objects.flatten().filter(|(_, value)| !value.is_null()).collect())
    }

    fn architecture(&self) -> Result<&str, Error> {
        self.metadata.required("general.architecture", Config::text)
    }

    fn key(&self, key: &str) -> Result<String, Error> {
        Ok(format!("{}.{key}", self.architecture()?))
    }

    /// One of the architecture's keys.
    pub(crate) fn optional<T>(&self, key: &str, read: Read<T>) -> Result<Option<T>, Error> {
        read(self.metadata, &self.key(key)?)
    }

    pub(crate) fn required<T>(&self, key: &str, read: Read<T>) -> Result<T, Error> {
        self.metadata.required(&self.key(key)?, read)
    }

    pub(crate) fn has(&self, tensor: &str) -> bool {
        self.shapes.contains_key(tensor)
    }

    pub(crate) fn head_size(&self) -> Result<usize, Error> {
        let derived =
            self.required("embedding_length", Config::size)? / self.required("attention.head_count", Config::heads)?;
        Ok(self.optional("attention.key_length", Config::heads)?.unwrap_or(derived))
    }

    /// The config's `rope_parameters`.
    pub(crate) fn rope(&self) -> Result<Value, Error> {
        let rotated = self.optional("rope.dimension_count", Config::heads)?;
        if rotated.is_some() && rotated != Some(self.head_size()?) {
            return Err(self.metadata.problem(&self.key("rope.dimension_count")?, "must be the size of a head"));
        }
        let mut rope = json!({
            "rope_theta": self.optional("rope.freq_base", Config::positive)?,
            "factor": self.optional("rope.scale_linear", Config::positive)?,
            rope::FREQUENCY_FACTORS: self.rope_factors,
        });
        let prefix = self.key("rope.scaling.")?;
        for (key, value) in self.metadata.fields() {
            let Some(name) = key.strip_prefix(&prefix) else { continue };
            match SCALING_KEYS.iter().find(|(known, _)| *known == name) {
                Some((_, own)) => rope[own] = value.clone(),
                None if name == "finetuned" || value.as_f64() == Some(1.0) => {}
                None => return Err(self.metadata.problem(key, "is not supported")),
            }
        }
        // A factor alone scales linearly, and one of 0 not at all.
        let has_factor = rope["factor"].as_f64().is_some_and(|factor| factor != 0.0);
        match rope["rope_type"].as_str() {
            None if has_factor => rope["rope_type"] = "linear".into(),
            Some("linear") if has_factor => {}
            None | Some("none" | "linear") => rope["rope_type"] = "default".into(),
            Some(_) => {}
        }
        Ok(rope)
    }

    fn end_tokens(&self) -> Result<Vec<u32>, Error> {
        let mut ids = Vec::new();
        for kind in ["eos", "eot", "eom"] {
            ids.extend(self.metadata.token_ids(&format!("tokenizer.ggml.{kind}_token_id"))?);
        }
        let template = self.metadata.text("tokenizer.chat_template")?.unwrap_or_default();
        let tokens =
            self.metadata.get("tokenizer.ggml.tokens").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let used = TURN_ENDS.into_iter().filter(|end| template.contains(end));
        ids.extend(used.filter_map(|end| tokens.iter().position(|token| token == end)).map(|id| id as u32));
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }
}

/// `weight` as it is, with each part of its name that is in `names` replaced.
pub(crate) fn binding(weight: &Weight, names: &[(&str, &str)]) -> Binding {
    let renamed = names
        .iter()
        .fold(weight.name.replace(crate::OUTPUT_WEIGHT, OUTPUT), |name, (own, stored)| name.replace(own, stored));
    Binding { tensor: renamed, ..Binding::as_is(weight) }
}
