//! `monojog.Model`.

mod arguments;
mod inspection;
mod loading;
mod reply;
mod vectors;

use std::path::PathBuf;
use std::process;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use arguments::exception;
use arguments::{generate_options, messages, owned_prompt, token_ids};
pub use inspection::Inspection;
pub use loading::convert;
use monojog::{
    BatchOptions, DEFAULT_MODEL, EmbedOptions, EvalOptions, GenerateOptions, InspectOptions, OwnedPrompt, RerankOptions,
};
use numpy::{IntoPyArray, PyArray1, PyArray2, PyArrayDyn, PyArrayMethods};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
pub use reply::{Reply, Stream};

use crate::extract::{extract, integers, whole};
use crate::signals::Signals;

/// A language model, from a Hugging Face id, a folder or a GGUF file. Threads can share one; their requests run
/// together.
#[pyclass(module = "monojog", frozen)]
pub struct Model {
    engine: monojog::Model,
    /// The last process in which it was known to be usable.
    process: AtomicU32,
}

impl Model {
    /// A fork copies only the calling thread, so a step that another thread was running would never end.
    fn engine(&self) -> PyResult<&monojog::Model> {
        if self.process.load(Relaxed) != process::id() {
            if self.engine.is_busy() {
                let message = "another thread was using the model when this process was forked; load it again here";
                return Err(PyRuntimeError::new_err(message));
            }
            self.process.store(process::id(), Relaxed);
        }
        Ok(&self.engine)
    }

    fn start(this: &Bound<'_, Self>, prompt: &OwnedPrompt, options: &GenerateOptions) -> PyResult<Stream> {
        let engine = this.get().engine()?;
        let stream = this.py().detach(|| engine.stream(prompt.borrow(), options)).map_err(exception)?;
        loading::warn(this.py(), &stream.so_far().warnings)?;
        Ok(Stream::new(this.clone().unbind(), stream))
    }

    fn answer(
        this: &Bound<'_, Self>,
        prompt: &OwnedPrompt,
        stream: bool,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let (py, started) = (this.py(), Self::start(this, prompt, &generate_options(options)?)?);
        if stream { started.into_py_any(py) } else { started.finish(py)?.into_py_any(py) }
    }
}

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (model = DEFAULT_MODEL.into(), *, adapter = None, device = "cpu", dtype = "auto", quant = None, kv_cache = None, threads = None, step_tokens = None, cache_memory = None, cache_dir = None, cache_dir_size = None, start_early = false))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        model: PathBuf,
        adapter: Option<PathBuf>,
        device: &str,
        dtype: &str,
        quant: Option<&str>,
        kv_cache: Option<&str>,
        threads: Option<&Bound<'_, PyAny>>,
        step_tokens: Option<&Bound<'_, PyAny>>,
        cache_memory: Option<&Bound<'_, PyAny>>,
        cache_dir: Option<PathBuf>,
        cache_dir_size: Option<&Bound<'_, PyAny>>,
        start_early: bool,
    ) -> PyResult<Self> {
        let mut options = loading::options(adapter, dtype, quant, threads)?;
        options.device = device.parse().map_err(exception)?;
        options.kv_cache = kv_cache.map(str::parse).transpose().map_err(exception)?.unwrap_or_default();
        options.step_tokens = whole(step_tokens, "step_tokens")?.unwrap_or(options.step_tokens);
        options.cache_memory = whole(cache_memory, "cache_memory")?;
        (options.cache_dir, options.start_early) = (cache_dir, start_early);
        options.cache_dir_size =
            whole(cache_dir_size, "cache_dir_size")?.map_or(options.cache_dir_size, |size| size as u64);
        let engine = loading::open(py, &model, options, |name, options, _| monojog::Model::load(name, options))?;
        loading::warn(py, &engine.info().warnings)?;
        Ok(Self { engine, process: process::id().into() })
    }

    /// Its shape and how it runs here, as `monojog info --json` gives them.
    #[getter]
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_dict(py, &serde_json::json!(self.engine.info()))
    }

    /// The token ids of a raw prompt, or of a conversation put through the chat template with any `tools` and `thinking`.
    #[pyo3(signature = (text, **options))]
    fn encode(&self, text: &Bound<'_, PyAny>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Vec<u32>> {
        let (prompt, options) = (owned_prompt(text)?, generate_options(options)?);
        let ids = text.py().detach(|| match &prompt {
            OwnedPrompt::Text(text) if !options.truncate && options.tools.is_empty() && options.thinking.is_none() => {
                self.engine.encode(text)
            }
            other => self.engine.prompt_ids_with(other.borrow(), &options),
        });
        ids.map_err(exception)
    }

    /// The text of token ids, special tokens included.
    fn decode(&self, ids: &Bound<'_, PyAny>) -> PyResult<String> {
        self.engine.decode(&token_ids(ids)?).map_err(exception)
    }

    /// The logits after each token, as float32 [tokens, vocabulary]; or only the `last` so many rows. A `reply`
    /// follows the prompt; in an encoder-decoder it is all that the decoder reads, after its start token.
    #[pyo3(signature = (ids, *, reply = None, last = None))]
    fn logits<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        reply: Option<&Bound<'py, PyAny>>,
        last: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (py, prompt, engine, signals) = (ids.py(), owned_prompt(ids)?, self.engine()?, Signals::default());
        let (reply, last) = (reply_ids(reply)?, whole(last, "last")?);
        let logits = py
            .detach(|| engine.logits_of(&engine.prompt_ids(prompt.borrow())?, &reply, last, || signals.interrupted()));
        signals.raise()?;
        let (logits, vocabulary) = (logits.map_err(exception)?, engine.info().vocabulary);
        let rows = logits.len() / vocabulary;
        logits.into_pyarray(py).reshape([rows, vocabulary])
    }

    /// Continues text or token ids, with no chat template. Gives a Reply, or with stream=True an iterator of text.
    #[pyo3(signature = (prompt, *, stream = false, **options))]
    fn generate(
        this: &Bound<'_, Self>,
        prompt: &Bound<'_, PyAny>,
        stream: bool,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        Self::answer(this, &owned_prompt(prompt)?, stream, options)
    }

    /// The assistant's next turn. Gives a Reply, or with stream=True an iterator of text.
    #[pyo3(signature = (messages, *, stream = false, **options))]
    fn chat(
        this: &Bound<'_, Self>,
        messages: &Bound<'_, PyAny>,
        stream: bool,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        Self::answer(this, &OwnedPrompt::Chat(self::messages(messages)?), stream, options)
    }

    /// The replies to all prompts, in order and computed together. Each is what its prompt would get alone.
    #[pyo3(signature = (prompts, **options))]
    fn generate_batch(
        this: &Bound<'_, Self>,
        prompts: &Bound<'_, PyAny>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Vec<Reply>> {
        let options = generate_options(options)?;
        let prompts: Vec<Bound<'_, PyAny>> = extract(prompts, "prompts", "a list of prompts")?;
        let streams = prompts.iter().map(|prompt| Self::start(this, &owned_prompt(prompt)?, &options));
        streams.collect::<PyResult<Vec<_>>>()?.iter().map(|stream| stream.finish(this.py())).collect()
    }

    /// A vector for each text, as float32 [texts, width]. Each is the one that it would get alone.
    #[pyo3(signature = (texts, *, prompt_name = None, prompt = None, truncate = false, dimensions = None, normalize = false))]
    fn embed<'py>(
        &self,
        texts: &Bound<'py, PyAny>,
        prompt_name: Option<String>,
        prompt: Option<String>,
        truncate: bool,
        dimensions: Option<&Bound<'py, PyAny>>,
        normalize: bool,
    ) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
        let dimensions = whole(dimensions, "dimensions")?;
        vectors::embed(self.engine()?, texts, &EmbedOptions { prompt_name, prompt, truncate, dimensions, normalize })
    }

    /// How well each document answers `query`, as float32 [documents]; higher is better.
    #[pyo3(signature = (query, documents, *, truncate = false))]
    fn rerank<'py>(
        &self,
        query: &str,
        documents: &Bound<'py, PyAny>,
        truncate: bool,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        vectors::rerank(self.engine()?, query, documents, &RerankOptions { truncate })
    }

    /// The text with each [MASK] filled, and the `top_k` likeliest tokens for each, as `monojog run --json` gives them.
    #[pyo3(signature = (text, *, top_k = 5))]
    fn fill<'py>(&self, py: Python<'py>, text: &str, top_k: usize) -> PyResult<Bound<'py, PyAny>> {
        let engine = self.engine()?;
        let filled = py.detach(|| engine.fill(text, top_k)).map_err(exception)?;
        loading::warn(py, &filled.warnings)?;
        to_dict(py, &serde_json::json!(filled))
    }

    /// Answers a file of prompts as `monojog batch` does, and gives its counts.
    #[pyo3(signature = (file, out, *, raw = false, system = None, **options))]
    fn batch<'py>(
        &self,
        py: Python<'py>,
        file: PathBuf,
        out: PathBuf,
        raw: bool,
        system: Option<String>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (options, engine, signals) =
            (BatchOptions { generate: generate_options(options)?, raw, system }, self.engine()?, Signals::default());
        let done = py.detach(|| engine.batch(&file, &out, &options, |_| signals.proceed()));
        signals.raise()?;
        to_dict(py, &serde_json::json!(done.map_err(exception)?))
    }

    /// What the model attends to as it reads `prompt`, and then `reply` if one is given.
    #[pyo3(signature = (prompt, layers = None, heads = None, *, part = None, rows = None, reply = None, attention = true, hidden_states = false, top_k = None))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn inspect(
        &self,
        prompt: &Bound<'_, PyAny>,
        layers: Option<&Bound<'_, PyAny>>,
        heads: Option<&Bound<'_, PyAny>>,
        part: Option<&str>,
        rows: Option<&Bound<'_, PyAny>>,
        reply: Option<&Bound<'_, PyAny>>,
        attention: bool,
        hidden_states: bool,
        top_k: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Inspection> {
        let options = InspectOptions {
            part: part.map(str::parse).transpose().map_err(exception)?,
            layers: layers.map(|layers| integers(layers, "layers")).transpose()?,
            heads: heads.map(|heads| integers(heads, "heads")).transpose()?,
            rows: rows.map(|rows| integers(rows, "rows")).transpose()?,
            reply: reply_ids(reply)?,
            attention,
            for_report: false,
            hidden_states,
            top_k: whole(top_k, "top_k")?.unwrap_or(InspectOptions::default().top_k),
        };
        let (py, prompt, engine, signals) = (prompt.py(), owned_prompt(prompt)?, self.engine()?, Signals::default());
        let seen =
            py.detach(|| engine.inspect_selection(engine.select(prompt.borrow(), &options)?, || signals.interrupted()));
        signals.raise()?;
        seen.map(Inspection).map_err(exception)
    }

    /// How well it predicts `text`, and how far it is from the model `against`, as `monojog eval --json` gives them.
    #[pyo3(signature = (text, *, against = None, context = None))]
    fn eval<'py>(
        &self,
        py: Python<'py>,
        text: &str,
        against: Option<&Self>,
        context: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options =
            EvalOptions { context: whole(context, "context")?, against: against.map(Self::engine).transpose()? };
        let (engine, signals) = (self.engine()?, Signals::default());
        let found = py.detach(|| engine.eval(text, options, |_, _| signals.proceed()));
        signals.raise()?;
        to_dict(py, &serde_json::json!(found.map_err(exception)?))
    }

    fn __repr__(&self) -> String {
        format!("Model({:?})", self.engine.info().model)
    }
}

/// A Reply's tokens, or any others.
fn reply_ids(reply: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<u32>> {
    reply.map_or(Ok(Vec::new()), |reply| token_ids(&reply.getattr("tokens").unwrap_or_else(|_| reply.clone())))
}

pub fn to_dict<'py>(py: Python<'py>, json: &impl ToString) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (json.to_string(),))
}
