//! One vector for each text, and one score for each pair of texts.

mod inputs;
mod pipeline;
mod pooling;
mod rerank;

use std::ops::ControlFlow;
use std::sync::Arc;

pub(crate) use pipeline::Pipeline;
use pooling::Pooler;
pub use rerank::{Ranking, RerankOptions};
use serde::Serialize;

use crate::infer::Task;
use crate::load::available_memory;
use crate::{Array, Error, Model, Prompt};

/// The model that `monojog embed` runs unless told otherwise. It knows some fifty languages.
pub const DEFAULT_EMBEDDER: &str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2";
/// The same for `monojog rerank`. It knows English.
pub const DEFAULT_RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

/// How to embed. What is left out is as the model's sentence-transformers files say.
#[derive(Clone, Debug, Default)]
pub struct EmbedOptions {
    /// One of the model's own prompts, such as `query`, to go before each text.
    pub prompt_name: Option<String>,
    /// Any other text to go there.
    pub prompt: Option<String>,
    /// Cuts texts that are too long, in place of refusing them.
    pub truncate: bool,
    /// Keeps only the first so many numbers of each vector, before any last step gives it a length of 1.
    pub dimensions: Option<usize>,
    /// Gives each vector a length of 1, even if the model does not.
    pub normalize: bool,
}

/// The vectors of some texts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Embeddings {
    /// `[text, number]`.
    pub embeddings: Array<f32>,
    /// The tokens that were read.
    pub tokens: usize,
    /// What was lost of the texts on their way to tokens.
    pub warnings: Vec<String>,
}

/// About what a short text takes until it is run.
const BYTES_PER_INPUT: usize = 256;
/// Below this, the system is not asked what is free.
const BYTES_ALWAYS_FREE: usize = 16 << 20;

impl Model {
    /// A vector for each text, or list of token ids. Each is the one that it would get alone.
    pub fn embed(&self, texts: &[Prompt<'_>], options: &EmbedOptions) -> Result<Embeddings, Error> {
        self.embed_with_progress(texts, options, |_, _| ControlFlow::Continue(()))
    }

    /// The same. `on_progress` is told the texts done and the total, and can stop it.
    pub fn embed_with_progress(
        &self,
        texts: &[Prompt<'_>],
        options: &EmbedOptions,
        on_progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<Embeddings, Error> {
        let unfit = || Error::Invalid(format!("{} gives no vectors to embed with", self.info.architecture));
        let (features, pipeline) = (self.plan.features().ok_or_else(unfit)?, self.pipeline()?);
        let width = options.dimensions.unwrap_or(pipeline.width);
        Error::unless((1..=pipeline.width).contains(&width), || {
            format!("dimensions is {width}, but must be from 1 to {}", pipeline.width)
        })?;
        let needed = texts.len() * (size_of::<f32>() * width + BYTES_PER_INPUT);
        Error::unless(needed < BYTES_ALWAYS_FREE || needed <= available_memory(), || {
            let [needed, free] = [needed, available_memory()].map(|bytes| bytes / 1_000_000);
            format!("{} vectors need {needed} MB, and {free} MB are free; embed fewer at a time", texts.len())
        })?;
        let prompt = pipeline.prompt(options.prompt_name.as_deref(), options.prompt.as_deref())?;
        let skipped =
            if pipeline.pools_prompt || prompt.is_empty() { 0 } else { self.prompt_length(pipeline, prompt)? };
        let read = self.read_inputs(pipeline, (prompt, None), texts, options.truncate)?;

        let (stage, mut numbers) = (self.plan.nodes()[features.0].stage, Vec::with_capacity(texts.len() * width));
        let start = |tokens: usize| {
            let pooler =
                Arc::new(Pooler::new(&pipeline.modes, features, self.info.width, skipped.min(tokens - 1)..tokens));
            (Task::Observe(pooler.clone()), pooler)
        };
        let finish =
            |pooler: Arc<Pooler>, _| numbers.extend(pipeline.finish(pooler.finish(), width, options.normalize));
        self.run_inputs(stage, read.inputs, start, finish, on_progress)?;
        if !numbers.iter().all(|number| number.is_finite()) {
            return Err(Error::NotFinite);
        }
        Ok(Embeddings {
            embeddings: Array::new(vec![texts.len(), width], numbers),
            tokens: read.tokens,
            warnings: read.warnings,
        })
    }

    fn pipeline(&self) -> Result<&Pipeline, Error> {
        self.pipeline.as_ref().map_err(|cause| Error::Invalid(cause.clone()))
    }

    /// The tokens of `prompt`, with what the tokenizer puts before it.
    fn prompt_length(&self, pipeline: &Pipeline, prompt: &str) -> Result<usize, Error> {
        let tokenizer = self.tokenizer()?;
        let ids = tokenizer.encode(&pipeline.prepare("", prompt))?;
        Ok(ids.len() - usize::from(ids.last().is_some_and(|&id| tokenizer.is_special(id))))
    }
}
