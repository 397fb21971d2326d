//! A GGUF file's description of its model, as the config that transformers would have.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::{Binding, Config, Error, GGUF_FAMILIES, rope};

/// The tensors of what each rotary frequency is divided by: in Llama 3, and in a short and a long sequence of Phi-3.
pub const ROPE_FACTORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];
/// A key of our own, for how an embedding model pools: 1 is the mean, 2 the first token and 3 the last.
pub const POOLING_KEY: &str = "gguf_pooling_type";
const OUTPUT: &str = "output.weight";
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

/// Keys that would change the answer, each with the value beside 0 that does not.
const UNSUPPORTED: [(&str, f64); 8] = [
    ("attention.scale", 0.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("embedding_scale", 1.0),
    ("residual_scale", 1.0),
    ("logit_scale", 1.0),
    ("expert_weights_scale", 1.0),
    ("expert_gating_func", 1.0),
];

type Read<T> = fn(&Config, &str) -> Result<Option<T>, Error>;

/// What a file says before its weights.
pub struct Header<'a> {
    /// Its keys and values.
    pub metadata: &'a Config,
    /// Its tensors' shapes.
    pub shapes: BTreeMap<&'a str, &'a [usize]>,
    /// The numbers in each of [`ROPE_FACTORS`] that it has.
    pub rope_factors: [Option<Vec<f32>>; 3],
}

impl Header<'_> {
    /// The model's `config.json`, with the generation settings that the file has.
    pub fn config(&self) -> Result<Map<String, Value>, Error> {
        let architecture = self.architecture()?;
        let known = GGUF_FAMILIES.iter().find(|(name, ..)| *name == architecture);
        let (_, model_type, read) =
            known.ok_or_else(|| Error::UnknownGgufArchitecture(format!("{architecture:.80}")))?;
        if self.optional("attention.causal", Config::flag)? == Some(false) {
            return Err(self.metadata.problem(&self.key("attention.causal")?, "is false, which is not supported"));
        }
        for (key, neutral) in UNSUPPORTED {
            if self.optional(key, Config::number)?.is_some_and(|value| value != 0.0 && value != neutral) {
                return Err(self.metadata.problem(&self.key(key)?, "is not supported"));
            }
        }
        let table = self.shapes.get(TABLE).ok_or_else(|| Error::MissingTensor(TABLE.into()))?;
        let sampling = |key: &str| self.metadata.number(&format!("general.sampling.{key}"));
        let common = json!({
            "model_type": model_type,
            POOLING_KEY: self.optional("pooling_type", Config::number)?,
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
        let objects =
            [common, read(self)?].into_iter().filter_map(|fields| serde_json::from_value::<Map<_, _>>(fields).ok());
        Ok(objects.flatten().filter(|(_, value)| !value.is_null()).collect())
    }

    fn architecture(&self) -> Result<&str, Error> {
        self.metadata.required("general.architecture", Config::text)
    }

    pub(crate) fn key(&self, key: &str) -> Result<String, Error> {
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

    /// The width over the heads.
    pub(crate) fn derived_head_size(&self) -> Result<usize, Error> {
        Ok(self.required("embedding_length", Config::size)? / self.required("attention.head_count", Config::heads)?)
    }

    pub(crate) fn head_size(&self) -> Result<usize, Error> {
        self.optional("attention.key_length", Config::heads)?.map_or_else(|| self.derived_head_size(), Ok)
    }

    /// The config's `rope_parameters`.
    pub(crate) fn rope(&self) -> Result<Value, Error> {
        let (size, [factors, short, long]) = (self.head_size()?, &self.rope_factors);
        // A share is rounded down, so it is given a little over.
        let turned = self.optional("rope.dimension_count", Config::heads)?.filter(|&turned| turned != size);
        let mut rope = json!({
            "rope_theta": self.optional("rope.freq_base", Config::positive)?,
            "factor": self.optional("rope.scale_linear", Config::positive)?,
            "partial_rotary_factor": turned.map_or(1.0, |turned| (turned as f64 + 0.25) / size as f64),
            rope::FREQUENCY_FACTORS: factors,
        });
        if long.is_some() {
            (rope["rope_type"], rope["short_factor"], rope["long_factor"]) =
                ("longrope".into(), json!(short), json!(long));
        }
        let prefix = self.key("rope.scaling.")?;
        for (key, value) in self.metadata.fields() {
            let Some(name) = key.strip_prefix(&prefix) else { continue };
            match SCALING_KEYS.iter().find(|(known, _)| *known == name) {
                Some((_, own)) => rope[own] = value.clone(),
                None if name == "attn_factor" && long.is_some() => rope["attention_factor"] = value.clone(),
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
            Some("longrope") if long.is_none() => return Err(Error::MissingTensor(ROPE_FACTORS[2].into())),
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

/// Under llama.cpp's name, of which the parts that are a family's own are in `names`.
pub(crate) fn renamed(binding: Binding, names: &[(&str, &str)]) -> Binding {
    binding.renamed(&[(crate::OUTPUT_WEIGHT, OUTPUT)]).renamed(names)
}
