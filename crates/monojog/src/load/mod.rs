//! From a name to a running model. Each stage is checked before the next, costlier one: config, memory, weights.

pub(crate) mod adapter;
mod budget;
mod defaults;
mod device;
pub(crate) mod files;
mod formats;
mod hardware;
mod info;
mod machine;
mod options;
mod stored;

use std::sync::Arc;
use std::thread;

use budget::Needs;
pub(crate) use defaults::Defaults;
pub use device::{Device, GpuInfo, gpus};
use files::Files;
pub(crate) use formats::weight_formats;
pub use formats::{Dtype, KvCache};
pub(crate) use hardware::Hardware;
pub use info::{Info, Kind};
pub(crate) use machine::available_memory;
pub use machine::cores;
use monojog_cpu::Settings;
use monojog_models::{Config, Family};
use monojog_ops::{FloatFormat, Formats, PAGE_TOKENS, Page, Plan, Stage, WeightFormat};
use monojog_text::Tokenizer;
pub use options::LoadOptions;

pub(crate) use stored::{StoredWeights, scales_of};

use crate::embed::Pipeline;
use crate::infer::{DiskCache, Engine, Pages, Scheduler};
use crate::{Error, Model};

/// Unless a cache size is given, pages kept only for reuse take this share of the weights' memory, or this many bytes.
const REUSE_SHARE: usize = 20;
const REUSE_BYTES: usize = 32 << 20;
const SERVED_REUSE_BYTES: usize = 1 << 30;

/// With fewer, no count of bytes overflows.
const MOST_WEIGHTS: f64 = 1e15;

/// A model whose config has been read.
pub(crate) struct Opened<'a> {
    name: &'a str,
    options: &'a LoadOptions,
    pub hardware: Hardware,
    pub files: Files,
    pub config: Config,
    pub family: Box<dyn Family>,
}

impl<'a> Opened<'a> {
    pub fn new(name: &'a str, options: &'a LoadOptions) -> Result<Self, Error> {
        Error::unless(options.step_tokens > 0, || "step_tokens must be at least 1".into())?;
        let hardware = Hardware::new(options)?;
        let files = Files::open(name, options.adapter.as_deref(), &options.hub)?;
        let config = files.config()?;
        let family = monojog_models::family(&config, options.architecture)?;
        Ok(Self { name, options, hardware, files, config, family })
    }

    pub fn stored_weights(&self) -> Result<StoredWeights, Error> {
        let is_bare = self.config.class().is_some_and(|class| !class.contains("For") && !class.contains("LMHead"));
        let may_only_embed = |plan: &Plan| {
            is_bare || Kind::of(plan) == Kind::Encoder || matches!(self.files.text(files::MODULES), Ok(Some(_)))
        };
        let base =
            StoredWeights::new(&*self.family, self.files.naming(&self.config), self.files.tensors()?, may_only_embed)?;
        let Some(adapter) = &self.files.adapter else { return Ok(base) };
        let (plan, numbers) = adapter.attach(&*self.family, &base.plan)?;
        Ok(base.extended(plan, numbers))
    }

    /// How the model with `plan` embeds.
    pub fn pipeline(&self, plan: &Plan) -> Result<Pipeline, Error> {
        let is_decoder = Kind::of(plan) == Kind::Decoder;
        let pipeline = Pipeline::read(&self.files, &self.config, self.family.shape(), is_decoder)?;
        match self.files.unchecked(files::MODULES).filter(|_| !is_decoder || plan.output_matrix().is_none()) {
            Some(cause) => Err(Error::Invalid(format!(
                "it is not known how the model pools: {cause}; use it once online, or name its folder"
            ))),
            None => Ok(pipeline),
        }
    }

    fn needs(&self, plan: &Plan, formats: &Formats) -> Needs {
        Needs::new(
            plan,
            self.hardware.pages(plan, formats.cache).0,
            self.family.shape().context,
            self.options.step_tokens,
        )
    }

    /// The plan and the formats that the config claims, for use before the weights are downloaded.
    fn claimed(&self, otherwise: FloatFormat) -> Result<(Plan, Vec<WeightFormat>), Error> {
        let format = match self.config.text("dtype")?.or(self.config.text("torch_dtype")?) {
            Some("bfloat16") => FloatFormat::Bf16,
            Some("float16") => FloatFormat::F16,
            Some("float32") => FloatFormat::F32,
            _ => otherwise,
        };
        let plan = self.family.plan(self.family.shape().output());
        let count: f64 = plan.weights().iter().map(|weight| weight.rows() as f64 * weight.columns() as f64).sum();
        Error::unless(count <= MOST_WEIGHTS, || {
            format!("the config describes {count:.1e} weights, over the limit of {MOST_WEIGHTS:e}")
        })?;
        let saved = self.config.nested("quantization_config")?;
        let quant = saved.as_ref().and_then(|saved| saved.get("quant")?.as_str()?.parse().ok());
        let formats =
            weight_formats(&plan, &vec![WeightFormat::Float(format); plan.weights().len()], Dtype::Auto, quant);
        Ok((plan, formats))
    }

    /// How `plan` would run. It has no pages if the weights leave no room.
    pub fn settings(&self, plan: &Plan, stored: &[WeightFormat]) -> Settings {
        let formats = self.options.formats(plan, stored, &self.hardware);
        let spare = self.hardware.memory.saturating_sub(self.hardware.weight_bytes(plan, &formats));
        let budget = self.options.cache_memory.map_or(
            spare.saturating_sub(self.options.other_weights) / 5 * 4 / self.options.served_models.unwrap_or(1).max(1),
            |wanted| wanted.min(spare),
        );
        let pages =
            self.needs(plan, &formats).pages(budget).map(|pages| pages.min(self.hardware.pages(plan, formats.cache).1));
        let &Hardware { level, threads, .. } = &self.hardware;
        Settings { level, threads, formats, pages, start_early: self.options.start_early }
    }

    fn settings_that_fit(&self, plan: &Plan, stored: &[WeightFormat]) -> Result<Settings, Error> {
        let settings = self.settings(plan, stored);
        let least = self.needs(plan, &settings.formats).least_bytes();
        Error::unless(self.options.cache_memory.is_none_or(|bytes| bytes >= least), || {
            format!("cache_memory must be at least {least} bytes, which one page of a request takes")
        })?;
        let needed = self.hardware.weight_bytes(plan, &settings.formats) + least;
        if needed > self.hardware.memory || self.needs(plan, &settings.formats).context(settings.pages) == 0 {
            return Err(Error::OutOfMemory {
                memory: self.hardware.memory_name(),
                needed,
                available: self.hardware.memory,
            });
        }
        Ok(settings)
    }

    pub fn info(&self, plan: &Plan, settings: &Settings, mut warnings: Vec<String>) -> Result<Info, Error> {
        let (shape, formats) = (self.family.shape(), &settings.formats);
        let [weight_format, activation_format] = formats::describe(plan, formats, &self.hardware);
        warnings.extend(self.hardware.warnings.iter().cloned());
        let needs = self.needs(plan, formats);
        let context = needs.context(settings.pages);
        if context == 0 || self.hardware.weight_bytes(plan, formats) > self.hardware.memory {
            warnings.push(format!(
                "the model does not fit in the {} MB of {} available",
                self.hardware.memory / 1_000_000,
                self.hardware.memory_name()
            ));
        } else if context < shape.context {
            let memory = if settings.pages[0] == self.hardware.pages(plan, formats.cache).1 {
                "the largest buffer of the GPU"
            } else if self.options.cache_memory.is_some() {
                "the cache memory that was asked for"
            } else {
                "the free memory"
            };
            warnings.push(format!("{memory} holds {context} tokens of the model's context of {}", shape.context));
        }
        let experts = plan.mixtures().next().map(|(_, experts)| experts);
        Ok(Info {
            model: self.name.into(),
            adapter: self.files.adapter.as_ref().map(|adapter| adapter.repository.name().into()),
            architecture: self.config.required("model_type", Config::text)?.into(),
            parameters: plan.parameters(),
            kind: Kind::of(plan),
            layers: plan
                .block_outputs()
                .iter()
                .filter(|output| plan.nodes()[output.0].stage == plan.last_stage())
                .count(),
            window: plan.window(),
            experts: experts.map(|experts| [experts.matrices.len(), experts.chosen]),
            width: shape.width,
            feed_forward_width: experts
                .map_or(shape.inner_width, |experts| plan.weights()[experts.matrices[0][0].0].rows()),
            heads: shape.heads.query,
            kv_heads: shape.heads.kv,
            head_size: shape.heads.size,
            vocabulary: shape.vocabulary,
            context,
            weight_bytes: self.hardware.weight_bytes(plan, formats),
            kv_cache_bytes_per_token: needs.page_bytes() / PAGE_TOKENS,
            weight_format,
            activation_format,
            kv_cache_format: formats.cache.to_string(),
            device: self.hardware.name.clone(),
            instruction_set: self.hardware.level.name().into(),
            threads: self.hardware.threads,
            warnings,
        })
    }
}

impl Info {
    /// Describes a model without loading it. Safetensors weights that are not on this machine are not downloaded: the
    /// config is trusted for their format.
    pub fn read(name: &str, options: &LoadOptions) -> Result<Self, Error> {
        let opened = Opened::new(name, options)?;
        let (plan, formats) = if opened.files.has_tensors() {
            opened.stored_weights().map(|weights| (weights.plan, weights.formats))?
        } else {
            opened.claimed(FloatFormat::F32)?
        };
        opened.info(&plan, &opened.settings(&plan, &formats), Vec::new())
    }
}

impl Model {
    /// Loads a folder (an adapter's brings its base), a GGUF file, or a Hugging Face id (`owner/name[@revision][:QUANT]`, where `QUANT` picks a GGUF
    /// file), downloading what the cache lacks.
    pub fn load(name: &str, options: &LoadOptions) -> Result<Self, Error> {
        let opened = Opened::new(name, options)?;
        if !opened.files.has_tensors() {
            // With no claim, only a model that would not fit even in 16 bits is refused.
            let (plan, formats) = opened.claimed(FloatFormat::Bf16)?;
            opened.settings_that_fit(&plan, &formats)?;
        }
        let mut warnings = Vec::new();
        let generation = opened.files.generation_config()?;
        let (template, tokenizer_json) = (opened.files.chat_template()?, opened.files.tokenizer()?);

        let weights = Arc::new(opened.stored_weights()?);
        let (kind, pipeline) =
            (Kind::of(&weights.plan), opened.pipeline(&weights.plan).map_err(|error| error.to_string()));
        let defaults = Defaults::read(&opened.config, generation.as_ref(), kind, &mut warnings)?;
        // T5's config has no way to say so.
        if weights.untied && kind != Kind::EncoderDecoder {
            warnings
                .push("config.json ties the output layer to the embeddings, but the two differ; both are used".into());
        }
        warnings.extend(opened.files.warnings(kind, template.is_some()));
        let settings = opened.settings_that_fit(&weights.plan, &weights.formats)?;
        let info = opened.info(&weights.plan, &settings, warnings)?;

        let parser =
            thread::Builder::new().spawn(|| tokenizer_json()?.map(|json| Tokenizer::from_json(&json)).transpose())?;
        if options.start_early && settings.formats.weights == weights.formats {
            weights.read_ahead();
        }
        let mut backend = opened.hardware.compile(&weights.plan, weights.clone(), &settings)?;
        let (tokenizer, no_tokenizer): (_, Box<dyn Fn() -> Error + Send + Sync>) =
            match parser.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload)) {
                Err(unusable @ monojog_text::Error::Gguf(_)) => (None, Box::new(move || unusable.clone().into())),
                parsed => {
                    let unfetched = opened.files.unchecked(files::TOKENIZER);
                    (parsed?, Box::new(move || unfetched.clone().map_or(Error::NoTokenizer, Error::Files)))
                }
            };

        let needs = opened.needs(&weights.plan, &settings.formats);
        let (page, least) = (needs.page_bytes(), options.served_models.map_or(REUSE_BYTES, |_| SERVED_REUSE_BYTES));
        let idle_pages = options.cache_memory.unwrap_or(least.max(info.weight_bytes / REUSE_SHARE)) / page.max(1);
        let pages = Pages::new(settings.pages, idle_pages, needs.window);
        let open_disk = |folder: &std::path::PathBuf| {
            Error::unless(options.cache_dir_size > 2 * page as u64, || {
                format!("the cache folder's size must be over two pages of {page} bytes")
            })?;
            let identity = format!(
                "{:?}",
                (
                    env!("CARGO_PKG_VERSION"),
                    weights.hash(),
                    &weights.plan,
                    &settings.formats,
                    settings.level,
                    &info.device
                )
            );
            DiskCache::open(
                (folder, options.cache_dir_size),
                identity.as_bytes(),
                (&mut *backend, Page { full: 0, window: needs.window.map(|_| 0) }),
                [weights.plan.output_width(), page],
            )
        };
        let disk = options
            .cache_dir
            .as_ref()
            .filter(|_| !weights.plan.has(Stage::Encoder) && weights.plan.output_matrix().is_some())
            .map(open_disk)
            .transpose()?;
        let engine = Engine::new(|inbox| {
            Scheduler::new(backend, (pages, disk), inbox, &weights.plan, [options.step_tokens, opened.hardware.hands()])
        });
        Ok(Self {
            info,
            plan: weights.plan.clone(),
            defaults,
            tokenizer: tokenizer.map(Arc::new),
            no_tokenizer,
            template,
            pipeline,
            labels: opened.family.labels().filter(|_| weights.plan.output_matrix().is_some()),
            engine,
            level: settings.level,
        })
    }
}
