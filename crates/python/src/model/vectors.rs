//! Embedding and reranking.

use monojog::{EmbedOptions, Model, OwnedPrompt, RerankOptions};
use numpy::{IntoPyArray, PyArray1, PyArrayDyn, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::arguments::{exception, owned_prompt};
use super::loading::warn;
use crate::extract::extract;
use crate::signals::Signals;

/// One text by itself gets one vector, with no axis for the texts.
pub fn embed<'py>(
    model: &Model,
    texts: &Bound<'py, PyAny>,
    options: &EmbedOptions,
) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
    let (py, signals, is_one) = (texts.py(), Signals::default(), texts.is_instance_of::<PyString>());
    let owned: Vec<OwnedPrompt> = match is_one {
        true => vec![owned_prompt(texts)?],
        false => texts.try_iter()?.map(|text| owned_prompt(&text?)).collect::<PyResult<_>>()?,
    };
    let found = py.detach(|| {
        model.embed_with_progress(
            &owned.iter().map(OwnedPrompt::borrow).collect::<Vec<_>>(),
            options,
            signals.now_and_then(),
        )
    });
    signals.raise()?;
    let found = found.map_err(exception)?;
    warn(py, &found.warnings)?;
    PyArray1::from_slice(py, found.embeddings.numbers()).reshape(&found.embeddings.shape()[usize::from(is_one)..])
}

pub fn rerank<'py>(
    model: &Model,
    query: &str,
    documents: &Bound<'py, PyAny>,
    options: &RerankOptions,
) -> PyResult<Bound<'py, PyArray1<f32>>> {
    let (py, signals) = (documents.py(), Signals::default());
    let documents: Vec<String> = extract(documents, "documents", "a list of str")?;
    let found = py.detach(|| {
        model.rerank_with_progress(
            query,
            &documents.iter().map(String::as_str).collect::<Vec<_>>(),
            options,
            signals.now_and_then(),
        )
    });
    signals.raise()?;
    let found = found.map_err(exception)?;
    warn(py, &found.warnings).map(|()| found.scores.into_pyarray(py))
}
