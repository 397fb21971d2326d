//! From a name to a running model. Each stage is checked before the next, costlier one: config, memory, weights.

mod defaults;
mod info;
mod machine;
mod options;
mod stored;

use std::sync::Arc;
use std::thread;

pub(crate) use defaults::Defaults;
pub use info::Info;
pub(crate) use machine::available_memory;
pub use machine::cores;
use monojog_checkpoint::{Repository, Tensors};
use monojog_cpu::{Level, Settings, page_bytes, weight_bytes};
use monojog_models::{Config, Family};
use monojog_ops::{FloatFormat, PAGE_TOKENS, Plan};
use monojog_text::{ChatTemplate, Tokenizer};
pub use options::{Dtype, LoadOptions};
use parking_lot::FairMutex;
use serde_json::Map;
use stored::StoredWeights;

use crate::infer::{MOST_SEQUENCES, Pages, Scheduler};
use crate::{Error, Model};

/// Unless a cache size is given, pages kept only for reuse take this share of the weights' memory, or this many bytes.
const REUSE_SHARE: usize = 20;
const REUSE_BYTES: usize = 32 << 20;

/// A model whose config has been read.
struct Opened<'a> {
    options: &'a LoadOptions,
    level: Level,
    threads: usize,
    available_memory: usize,
    repository: Repository,
    config: Config,
    family: Box<dyn Family>,
}

impl<'a> Opened<'a> {
    fn new(name: &str, options: &'a LoadOptions) -> Result<Self, Error> {
        Error::unless(options.step_tokens > 0, || "step_tokens must be at least 1".into())?;
        let (level, threads) = (Level::detect()?, options.checked_threads()?);
        let repository = Repository::open(name, &options.hub)?;
        let config = Config::new("config.json", repository.json("config.json")?);
        let family = monojog_models::family(&config)?;
        Ok(Self { options, level, threads, available_memory: machine::available_memory(), repository, config, family })
    }

    fn stored_weights(&self) -> Result<StoredWeights, Error> {
        StoredWeights::new(&*self.family, Tensors::open(&self.repository)?)
    }

    /// The plan and the format that the config claims, for use before the weights are downloaded.
    fn claimed(&self) -> Result<(Plan, Option<FloatFormat>), Error> {
        let format = match self.config.text("dtype")?.or(self.config.text("torch_dtype")?) {
            Some("bfloat16") => Some(FloatFormat::Bf16),
            Some("float16") => Some(FloatFormat::F16),
            Some("float32") => Some(FloatFormat::F32),
            _ => None,
        };
        Ok((self.family.plan(self.family.shape().tied), format))
    }

    /// How `plan` would run. It has no pages if the weights leave no room.
    fn settings(&self, plan: &Plan, stored: FloatFormat) -> Settings {
        let formats = self.options.dtype.formats(stored, self.options.quant, self.level);
        let spare = self.available_memory.saturating_sub(weight_bytes(plan, formats));
        let budget = self.options.cache_memory.map_or(spare / 5 * 4, |wanted| wanted.min(spare));
        let useful = MOST_SEQUENCES * self.family.shape().context.div_ceil(PAGE_TOKENS);
        let pages = useful.min(budget / page_bytes(plan, formats.cache));
        Settings { level: self.level, threads: self.threads, formats, pages, start_early: self.options.start_early }
    }

    fn settings_that_fit(&self, plan: &Plan, stored: FloatFormat) -> Result<Settings, Error> {
        let settings = self.settings(plan, stored);
        let page = page_bytes(plan, settings.formats.cache);
        Error::unless(self.options.cache_memory.is_none_or(|bytes| bytes >= page), || {
            format!("cache_memory must be at least one page of {page} bytes")
        })?;
        if settings.pages == 0 {
            let needed = weight_bytes(plan, settings.formats) + page;
            return Err(Error::OutOfMemory { needed, available: self.available_memory });
        }
        Ok(settings)
    }

    fn info(&self, plan: &Plan, settings: Settings, mut warnings: Vec<String>) -> Result<Info, Error> {
        let (shape, formats) = (self.family.shape(), settings.formats);
        let context = shape.context.min(settings.pages * PAGE_TOKENS);
        if context == 0 {
            warnings.push(format!(
                "the model does not fit in the {} MB of memory available",
                self.available_memory / 1_000_000
            ));
        } else if context < shape.context && self.options.cache_memory.is_none() {
            warnings
                .push(format!("the free memory holds {context} tokens of the model's context of {}", shape.context));
        }
        Ok(Info {
            model: self.repository.name().into(),
            architecture: self.config.required("model_type", Config::text)?.into(),
            parameters: plan.parameters(),
            layers: shape.layers,
            width: shape.width,
            feed_forward_width: shape.inner_width,
            heads: shape.heads.query,
            kv_heads: shape.heads.kv,
            head_size: shape.heads.size,
            vocabulary: shape.vocabulary,
            context,
            weight_bytes: weight_bytes(plan, formats),
            kv_cache_bytes_per_token: page_bytes(plan, formats.cache) / PAGE_TOKENS,
            weight_format: formats.quant.map_or(formats.weights.to_string(), |quant| quant.to_string()),
            activation_format: formats.quant.map_or(formats.activations.to_string(), |quant| quant.to_string()),
            kv_cache_format: formats.cache.to_string(),
            instruction_set: self.level.name().into(),
            threads: self.threads,
            warnings,
        })
    }

    fn chat_template(&self) -> Result<Option<Result<ChatTemplate, monojog_text::Error>>, Error> {
        let mut config: Map<_, _> = self.repository.optional_json("special_tokens_map.json")?.unwrap_or_default();
        let newer: Map<_, _> = self.repository.optional_json("tokenizer_config.json")?.unwrap_or_default();
        config.extend(newer.into_iter().filter(|(_, value)| !value.is_null()));
        Ok(ChatTemplate::find(self.repository.optional_text("chat_template.jinja")?.as_deref(), &config))
    }
}

impl Info {
    /// Describes a model without loading it. Weights that are not on this machine are not downloaded: the config is
    /// trusted for their format.
    pub fn read(name: &str, options: &LoadOptions) -> Result<Self, Error> {
        let opened = Opened::new(name, options)?;
        let (plan, format) = if Tensors::are_local(&opened.repository) {
            let weights = opened.stored_weights()?;
            (weights.plan.clone(), Some(weights.format()))
        } else {
            opened.claimed()?
        };
        opened.info(&plan, opened.settings(&plan, format.unwrap_or(FloatFormat::F32)), Vec::new())
    }
}

impl Model {
    /// Loads a folder, or a Hugging Face id (`owner/name` or `owner/name@revision`), downloading what the cache lacks.
    pub fn load(name: &str, options: &LoadOptions) -> Result<Self, Error> {
        let opened = Opened::new(name, options)?;
        if !Tensors::are_local(&opened.repository) {
            let (plan, format) = opened.claimed()?;
            // With no claim, only a model that would not fit even in 16 bits is refused.
            opened.settings_that_fit(&plan, format.unwrap_or(FloatFormat::Bf16))?;
        }
        let mut warnings = Vec::new();
        let generation = opened.repository.optional_json("generation_config.json")?;
        let generation = generation.map(|fields| Config::new("generation_config.json", fields));
        let defaults = Defaults::read(&opened.config, generation.as_ref(), &mut warnings)?;
        let template = opened.chat_template()?;
        let tokenizer_json = opened.repository.optional_text("tokenizer.json")?;

        let weights = Arc::new(opened.stored_weights()?);
        if weights.untied {
            warnings
                .push("config.json ties the output layer to the embeddings, but the two differ; both are used".into());
        }
        let unchecked = opened.repository.unchecked();
        let unchecked = |file: &str| unchecked.iter().find(|(name, _)| name == file).map(|(_, cause)| cause.clone());
        let missing = [("generation_config.json", true), ("chat_template.jinja", template.is_none())];
        for (file, cause) in
            missing.iter().filter(|(_, matters)| *matters).filter_map(|(file, _)| Some((file, unchecked(file)?)))
        {
            warnings.push(format!("running without any {file} that the model may have: {cause}"));
        }
        let settings = opened.settings_that_fit(&weights.plan, weights.format())?;
        let info = opened.info(&weights.plan, settings, warnings)?;

        let parser =
            thread::Builder::new().spawn(move || tokenizer_json.map(|json| Tokenizer::from_json(&json)).transpose())?;
        if options.start_early && options.quant.is_none() {
            weights.read_ahead();
        }
        let backend = monojog_cpu::compile(&weights.plan, weights.clone(), settings)?;
        let tokenizer = parser.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))?;

        let reuse_bytes = options.cache_memory.unwrap_or(REUSE_BYTES.max(info.weight_bytes / REUSE_SHARE));
        let pages = Pages::new(settings.pages, reuse_bytes / page_bytes(&weights.plan, settings.formats.cache));
        let scheduler = Arc::new(FairMutex::new(Scheduler::new(backend, pages, info.vocabulary, options.step_tokens)));
        Ok(Self {
            info,
            plan: weights.plan.clone(),
            defaults,
            tokenizer: tokenizer.map(Arc::new),
            unfetched_tokenizer: unchecked("tokenizer.json"),
            template,
            scheduler,
        })
    }
}
