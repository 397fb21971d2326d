//! How a model's publisher wants it to generate.

use std::collections::BTreeMap;

use monojog_models::Config;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::infer::{Beams, Ending, EntropyFilters, MOST_BEAMS, Rules, Sampling};
use crate::{Error, GenerateOptions, Kind};

/// Settings of transformers that change a reply and that are not applied, each with its neutral value.
const UNAPPLIED: &[(&str, f64)] = &[
    ("num_beam_groups", 1.0),
    ("penalty_alpha", 0.0),
    ("guidance_scale", 1.0),
    ("dola_layers", 0.0),
    ("force_words_ids", 0.0),
    ("watermarking_config", 0.0),
];

/// The most tokens in the reply of an encoder-decoder that states no limit.
const REPLY_TOKENS: usize = 512;

#[derive(Debug)]
pub struct Defaults {
    /// The settings for a request that samples.
    pub sampling: Sampling,
    /// Whether a request that says nothing samples.
    pub samples: bool,
    pub end_tokens: Vec<u32>,
    /// The stop strings of a request that has none.
    pub stop: Vec<String>,
    pub max_tokens: Option<usize>,
    /// What the decoder of an encoder-decoder is given first.
    pub start_token: Option<u32>,
    pub beams: Beams,
    pub rules: Rules,
}

impl Defaults {
    /// `generation` is `generation_config.json`. Older models keep the same keys in `config`.
    pub fn read(
        config: &Config,
        generation: Option<&Config>,
        kind: Kind,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let generation = generation.unwrap_or(config);
        for &(key, neutral) in UNAPPLIED {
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
        let share = |key| Ok::<_, Error>(number(key)?.filter(|&share| share > 0.0 && share < 1.0));
        let positive = |key| match number(key)? {
            Some(..=0.0) => Err(Error::from(generation.problem(key, "must be more than 0"))),
            stated => Ok(stated),
        };
        let top_h = positive("top_h")?;
        if top_h > Some(1.0) {
            return Err(generation.problem("top_h", "must be 1 or less").into());
        }
        let by_entropy = EntropyFilters {
            top_h,
            typical_p: positive("typical_p")?.filter(|&mass| mass < 1.0),
            epsilon_cutoff: share("epsilon_cutoff")?,
            eta_cutoff: share("eta_cutoff")?,
        };
        let sampling = Sampling { by_entropy, ..Sampling::NEUTRAL }
            .with(&stated)
            .map_err(|error| Error::Invalid(format!("the model's generation settings are wrong: {error}")))?;
        let count = |key| Ok::<_, Error>(generation.whole(key, 0..=usize::MAX)?.unwrap_or(0));
        let beams = Beams {
            count: generation.whole("num_beams", 1..=MOST_BEAMS)?.unwrap_or(1),
            length_penalty: number("length_penalty")?.unwrap_or(1.0),
            ending: match generation.get("early_stopping") {
                Some(never) if never == "never" => Ending::Certain,
                _ if generation.flag("early_stopping")? == Some(true) => Ending::AtOnce,
                _ => Ending::Unlikely,
            },
        };
        let biases = parsed::<Vec<_>>(generation, "sequence_bias", "a list of token ids with biases")?;
        let rules = Rules {
            min_length: count("min_length")?,
            min_new_tokens: count("min_new_tokens")?,
            no_repeat_ngram_size: count("no_repeat_ngram_size")?,
            first: generation.token_ids("forced_bos_token_id")?,
            last: generation.token_ids("forced_eos_token_id")?,
            never: generation.token_ids("suppress_tokens")?,
            not_first: generation.token_ids("begin_suppress_tokens")?,
            bad_words: parsed(generation, "bad_words_ids", "a list of lists of token ids")?.unwrap_or_default(),
            biases: BTreeMap::from_iter(biases.unwrap_or_default()),
            hastening: parsed(generation, "exponential_decay_length_penalty", "a length and a factor")?,
            source: Default::default(),
            rewarded: Default::default(),
            source_reward: positive("encoder_repetition_penalty")?.filter(|&reward| reward != 1.0),
            source_ngram_size: count("encoder_no_repeat_ngram_size")?,
            renormalises: generation.flag("renormalize_logits")?.unwrap_or(false),
        };
        // That length has the start token in it. A decoder's would have the prompt, and is seldom meant.
        let most = generation.whole("max_length", 0..=usize::MAX)?.map_or(REPLY_TOKENS, |length| length.max(2) - 1);
        let starts = [generation, config].map(|config| config.token_ids("decoder_start_token_id"));
        let starts = starts.into_iter().chain([generation.token_ids("bos_token_id"), config.token_ids("pad_token_id")]);
        let defaults = Self {
            sampling,
            max_tokens: generation.size("max_new_tokens")?.or((kind == Kind::EncoderDecoder).then_some(most)),
            stop: match generation.get("stop_strings").and_then(Value::as_str) {
                Some(one) => vec![one.into()],
                None => generation
                    .list("stop_strings", "strings", |stop| stop.as_str().map(String::from))?
                    .unwrap_or_default(),
            },
            start_token: starts.flatten().flatten().next(),
            beams,
            rules,
            samples: generation.flag("do_sample")?.unwrap_or(false),
            end_tokens: [config.token_ids("eos_token_id")?, generation.token_ids("eos_token_id")?].concat(),
        };
        let stops = GenerateOptions { stop: Some(defaults.stop.clone()), ..Default::default() };
        stops.check().map_err(|cause| generation.problem("stop_strings", format!("is refused: {cause}")))?;
        Ok(defaults)
    }

    /// The settings for one request. Asking for any part of sampling turns it on.
    pub fn sampling_for(&self, options: &GenerateOptions) -> Result<Sampling, Error> {
        let asked = options.top_k.is_some() || options.top_p.is_some() || options.min_p.is_some();
        let temperature = if asked || (self.samples && options.num_beams.is_none_or(|count| count == 1)) {
            self.sampling.temperature
        } else {
            0.0
        };
        Sampling { temperature, ..self.sampling }.with(options)
    }
}

fn parsed<T: DeserializeOwned>(config: &Config, key: &str, what: &str) -> Result<Option<T>, Error> {
    let parse = |value| T::deserialize(value).map_err(|_| config.problem(key, format!("must be {what}")).into());
    config.get(key).map(parse).transpose()
}
