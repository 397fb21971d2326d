//! The model and the data that a run starts from.

use std::path::Path;

use monojog_cpu::Merged;
use monojog_models::{Config, Family, Naming, Shape, unknown_to_transformers};
use monojog_ops::training::TrainingSettings;
use monojog_ops::{FloatFormat, Learner, Plan, WeightFormat, WeightSource};
use monojog_text::Tokenizer;
use serde::Serialize;
use serde_json::{Map, Value};

use super::data::{Corpus, DataFiles, Encoder};
use super::{Event, NewTokenizer, Reporter, fresh, recipe, result};
use crate::load::{Hardware, Opened, StoredWeights, files, weight_formats};
use crate::save::Description;
use crate::{Dtype, Error, TrainOptions};

/// What is trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// A new model.
    Scratch,
    /// Every weight of a pretrained model.
    AllWeights,
    /// A LoRA adapter.
    Adapter,
}

pub struct Start {
    pub mode: Mode,
    pub family: Box<dyn Family>,
    pub description: Description,
    /// The adapter's, if one is trained.
    pub adapter_config: Option<Map<String, Value>>,
    /// The plan that is trained.
    pub plan: Plan,
    /// A new model's are made only once they are known to fit.
    weights: Option<StoredWeights>,
}

impl Start {
    /// Also the data as its tokens, which are kept in `folder`, and the context.
    pub fn new(
        options: &TrainOptions,
        data: &DataFiles,
        folder: &Path,
        reporter: &mut Reporter<'_>,
    ) -> Result<(Self, Corpus, usize), Error> {
        let threads = options.load.checked_threads()?;
        let read = |description: &Description, tokenizer: Tokenizer, vocabulary: usize, reporter: &mut Reporter<'_>| {
            let template = description.chat_template();
            let named = description
                .tokenizer_config
                .get("eos_token")
                .and_then(|token| token.get("content").unwrap_or(token).as_str());
            let listed =
                Config::new(files::CONFIG, description.config.clone()).token_ids("eos_token_id")?.first().copied();
            // Only a token that the config lists ends a raw reply.
            let end = listed.or_else(|| tokenizer.token_id(named?));
            let adds_space =
                tokenizer.encode_bare("a b")? == [tokenizer.encode_bare("a")?, tokenizer.encode_bare("b")?].concat();
            let encoder = Encoder {
                adds_space,
                all_bytes: data.bytes as usize,
                opening: tokenizer.opening()?,
                tokenizer,
                template,
                end,
                vocabulary,
            };
            Corpus::new(data, &encoder, threads, folder, &mut |done| {
                reporter.ask(Event::Reading { done: done.min(data.bytes), total: data.bytes })
            })
        };

        let Some(name) = &options.model else {
            let shape = fresh::shape(options)?;
            let sample = data.sample(options.tokenizer != Some(NewTokenizer::Bytes), &mut |done| {
                reporter.ask(Event::Reading { done, total: data.bytes })
            })?;
            let json = fresh::tokenizer(options, &sample)?;
            drop(sample);
            let tokenizer = Tokenizer::from_json(&json)?;
            let shape = Shape { vocabulary: tokenizer.vocabulary(), context: 1, ..shape };
            let corpus = read(&fresh::model(options, shape, String::new())?.0, tokenizer, shape.vocabulary, reporter)?;
            let context = recipe::context(options, &corpus, None)?;
            let (description, family) = fresh::model(options, Shape { context, ..shape }, json)?;
            let start = Self {
                mode: Mode::Scratch,
                plan: family.plan(shape.output()),
                family,
                description,
                adapter_config: None,
                weights: None,
            };
            start.say_who_can_open(None, reporter);
            return Ok((start, corpus, context));
        };

        let (opened, mut warnings) = (Opened::new(name, &options.load)?, Vec::new());
        let (shape, architecture) = (opened.family.shape(), opened.config.required("model_type", Config::text)?);
        let check = |plan: &Plan| {
            Error::unless(plan.is_trainable() && plan.output_matrix().is_some(), || {
                format!(
                    "this {architecture} model cannot be trained; training is for decoders that have an output layer and no experts"
                )
            })
        };
        check(&opened.family.plan(shape.output()))?;
        let mut weights = opened.stored_weights()?;
        check(&weights.plan)?;
        let (description, tokenizer) = Description::of(&opened, &weights, &mut warnings)?;
        warnings.iter().for_each(|warning| reporter.note(warning));
        let corpus = read(&description, tokenizer.ok_or(Error::NoTokenizer)?, shape.vocabulary, reporter)?;
        let context = recipe::context(options, &corpus, Some(shape.context))?;

        let adapter_config = match &opened.files.adapter {
            _ if !options.lora => None,
            Some(adapter) => {
                Error::unless(options.rank.is_none() && options.alpha.is_none(), || {
                    "an adapter that is trained further keeps its rank and its alpha".into()
                })?;
                let is_on_output =
                    weights.plan.adapters().any(|(matrix, _)| Some(matrix) == weights.plan.output_matrix());
                Error::unless(!is_on_output, || {
                    "an adapter on the output layer cannot be trained further; merge it first with convert".into()
                })?;
                Some(adapter.config.fields().clone())
            }
            None => {
                let rank = options.rank.unwrap_or(fresh::USUAL_RANK);
                Error::unless(rank <= shape.width, || {
                    format!("--rank is {rank}, which is more than the model's width of {}", shape.width)
                })?;
                let alpha = options.alpha.unwrap_or(2.0 * rank as f64);
                let (plan, numbers) = fresh::adapter(&*opened.family, &weights.plan, (rank, alpha), options.seed);
                weights = weights.extended(plan, numbers);
                Some(result::adapter_config(&*opened.family, &weights.plan, rank, alpha))
            }
        };
        let adapter_config =
            adapter_config.map(|config| result::with_base(config, &opened.files.base_name)).transpose()?;
        let (mode, plan) = if options.lora {
            (Mode::Adapter, weights.plan.clone())
        } else {
            (Mode::AllWeights, weights.plan.without_adapters())
        };
        let naming = opened.files.naming(&opened.config);
        let start = Self { mode, family: opened.family, description, adapter_config, plan, weights: Some(weights) };
        start.say_who_can_open(Some(naming).filter(|_| options.lora), reporter);
        Ok((start, corpus, context))
    }

    /// An adapter's base has a `naming`.
    fn say_who_can_open(&self, naming: Option<Naming>, reporter: &mut Reporter<'_>) {
        if let Some(what) = unknown_to_transformers(&Config::new(files::CONFIG, self.description.config.clone())) {
            reporter.note(&format!("transformers has no model with {what}, so only Monojog will open the result"));
        } else if naming.is_some_and(|naming| naming != Naming::Transformers) {
            reporter.note("PEFT cannot open this quantised base; to use the adapter there, put it on the model that the base was made from");
        }
    }

    /// The first weight that is trained. All after it are too.
    pub fn first_trained(&self) -> usize {
        if self.mode == Mode::Adapter { self.plan.base_weights().len() } else { 0 }
    }

    /// The format that the result's matrices are saved in: bf16 only where the base has it and training saw no more.
    pub fn saved_format(&self, products: FloatFormat) -> FloatFormat {
        let is_narrow = |weights: &StoredWeights| {
            !matches!(weights.formats[0], WeightFormat::Float(FloatFormat::F32 | FloatFormat::F16))
        };
        if self.weights.as_ref().is_some_and(is_narrow) { products } else { FloatFormat::F32 }
    }

    /// How passes of so many `tokens` will run, and the memory that they take with the weights.
    pub fn settings(
        &self,
        options: &TrainOptions,
        hardware: &Hardware,
        tokens: usize,
    ) -> Result<(TrainingSettings, usize), Error> {
        let mut frozen = vec![None; self.plan.weights().len()];
        if let Some(weights) = &self.weights {
            let formats = weight_formats(&weights.plan, &weights.formats, Dtype::Auto, options.load.quant);
            frozen
                .iter_mut()
                .zip(formats)
                .take(self.first_trained())
                .for_each(|(frozen, format)| *frozen = Some(format));
        }
        let is_narrow =
            options.load.dtype == Dtype::Bf16 || (options.load.dtype == Dtype::Auto && hardware.has(FloatFormat::Bf16));
        let settings = TrainingSettings {
            products: if is_narrow { FloatFormat::Bf16 } else { FloatFormat::F32 },
            frozen,
            dropout: options.dropout.unwrap_or(0.0),
            recompute: options.recompute,
            tokens,
        };
        // Saving holds one weight up to three times over, in the machine's memory.
        let largest =
            self.plan.weights()[self.first_trained()..].iter().map(|weight| weight.rows() * weight.columns()).max();
        let (available, saving) =
            (hardware.free_memory(), 3 * size_of::<f32>() * largest.filter(|_| hardware.gpu.is_none()).unwrap_or(0));
        let [plain, thrifty] = [options.recompute, true].map(|recompute| {
            let settings = TrainingSettings { recompute, ..settings.clone() };
            let [weights, pass] = hardware.training_bytes(&self.plan, &settings);
            (settings, weights, weights.saturating_add(pass).saturating_add(saving))
        });
        match [plain, thrifty.clone()].into_iter().find(|&(_, _, needed)| needed <= available / 10 * 9) {
            Some((settings, _, needed)) => Ok((settings, needed)),
            None => {
                let advice = match self.mode {
                    _ if thrifty.1 < available / 10 * 7 => "lower --batch or --context, and raise --accumulate",
                    Mode::Scratch => "choose a smaller model",
                    Mode::AllWeights => "add --lora",
                    Mode::Adapter => "add --quant int4, or choose a smaller model",
                };
                Err(Error::TrainingTooLarge {
                    memory: hardware.memory_name(),
                    needed: thrifty.2 / 9 * 10,
                    available,
                    advice,
                })
            }
        }
    }

    /// Hands the weights to the device. An adapter that is not the one to be trained is merged. The hash is of any that are
    /// not new.
    pub fn compile(
        &mut self,
        hardware: &Hardware,
        settings: &TrainingSettings,
        seed: u64,
    ) -> Result<(Box<dyn Learner>, u64), Error> {
        let hash = self.weights.as_ref().map_or(0, |weights| weights.hash() as u64);
        let weights = self
            .weights
            .take()
            .unwrap_or_else(|| StoredWeights::in_memory(self.plan.clone(), fresh::weights(&self.plan, seed)));
        let merged = Merged { level: hardware.level, plan: &weights.plan, source: &weights };
        let source: &dyn WeightSource = if weights.plan == self.plan { &weights } else { &merged };
        Ok((hardware.compile_learner(&self.plan, source, settings)?, hash))
    }
}
