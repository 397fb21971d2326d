//! How a model's publisher wants it to generate.

use monojog_models::Config;
use serde_json::Value;

use crate::infer::Sampling;
use crate::{Error, GenerateOptions};

/// Settings of transformers that change a reply and that are not applied, each with its neutral value.
const UNAPPLIED: [(&str, f64); 10] = [
    ("stop_strings", 0.0),
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("bad_words_ids", 0.0),
    ("suppress_tokens", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("sequence_bias", 0.0),
];

pub struct Defaults {
    /// The settings for a request that samples.
    pub sampling: Sampling,
    /// Whether a request that says nothing samples.
    pub samples: bool,
    pub end_tokens: Vec<u32>,
    pub max_tokens: Option<usize>,
}

impl Defaults {
    /// `generation` is `generation_config.json`. Older models keep the same keys in `config`.
    pub fn read(config: &Config, generation: Option<&Config>, warnings: &mut Vec<String>) -> Result<Self, Error> {
        let generation = generation.unwrap_or(config);
        for (key, neutral) in UNAPPLIED {
            let is_neutral =
                |value: &Value| value.as_f64() == Some(neutral) || value.as_array().is_some_and(Vec::is_empty);
            if generation.get(key).is_some_and(|value| !is_neutral(value)) {
                warnings.push(format!("the model's generation settings ask for {key}, which is not applied"));
            }
        }
        let number = |key| Ok::<_, Error>(generation.number(key)?.map(|number| number as f32));
        let stated = GenerateOptions {
            temperature: number("temperature")?,
            top_k: generation.number("top_k")?.map(|count| count as usize),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty: number("repetition_penalty")?,
            ..Default::default()
        };
        let sampling = Sampling::NEUTRAL
            .with(&stated)
            .map_err(|error| Error::Invalid(format!("the model's generation settings are wrong: {error}")))?;
        Ok(Self {
            sampling,
            max_tokens: generation.size("max_new_tokens")?,
            samples: generation.flag("do_sample")?.unwrap_or(false),
            end_tokens: [config.token_ids("eos_token_id")?, generation.token_ids("eos_token_id")?].concat(),
        })
    }

    /// The settings for one request. Asking for any part of sampling turns it on.
    pub fn sampling_for(&self, options: &GenerateOptions) -> Result<Sampling, Error> {
        let asked = options.top_k.is_some() || options.top_p.is_some() || options.min_p.is_some();
        let temperature = if self.samples || asked { self.sampling.temperature } else { 0.0 };
        Sampling { temperature, ..self.sampling }.with(options)
    }
}
