//! What opening a model needs, whether to run it or to convert it.

use std::ffi::CString;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use monojog::{Error, LoadOptions};
use pyo3::exceptions::{PyUserWarning, PyValueError};
use pyo3::prelude::*;

use super::arguments::exception;
use crate::extract::whole;
use crate::signals::Signals;

fn name(path: &Path) -> PyResult<&str> {
    path.to_str().ok_or_else(|| PyValueError::new_err(format!("the name {path:?} is not valid Unicode")))
}

pub fn options(
    adapter: Option<PathBuf>,
    dtype: &str,
    quant: Option<&str>,
    threads: Option<&Bound<'_, PyAny>>,
) -> PyResult<LoadOptions> {
    let quant = quant.map(str::parse).transpose().map_err(PyValueError::new_err)?;
    let (adapter, dtype) =
        (adapter.as_deref().map(name).transpose()?.map(String::from), dtype.parse().map_err(exception)?);
    Ok(LoadOptions { adapter, dtype, quant, threads: whole(threads, "threads")?, ..Default::default() })
}

/// Does `work` on `model` without the GIL. Downloads show their progress, and Ctrl-C stops them.
pub fn open<T: Send>(
    py: Python<'_>,
    model: &Path,
    mut options: LoadOptions,
    work: impl FnOnce(&str, &LoadOptions, &Signals) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let name = name(model)?;
    let signals = Arc::new(Signals::default());
    let (watcher, progress) = (Arc::clone(&signals), monojog_cli::download_progress());
    options.hub.on_download =
        Some(Arc::new(move |download| if watcher.interrupted() { ControlFlow::Break(()) } else { progress(download) }));
    let outcome = py.detach(|| work(name, &options, &signals));
    signals.raise()?;
    outcome.map_err(exception)
}

pub fn warn(py: Python<'_>, warnings: &[String]) -> PyResult<()> {
    let warn = |warning: &String| PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(warning.as_str())?, 1);
    warnings.iter().try_for_each(warn)
}

/// Saves `model` to the new folder `out`, with any adapter merged, and quantised as `quant` says or as its GGUF file is.
#[pyfunction]
#[pyo3(signature = (model, out, *, adapter = None, dtype = "auto", quant = None, threads = None))]
pub fn convert(
    py: Python<'_>,
    model: PathBuf,
    out: PathBuf,
    adapter: Option<PathBuf>,
    dtype: &str,
    quant: Option<&str>,
    threads: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    warn(
        py,
        &open(py, &model, options(adapter, dtype, quant, threads)?, |name, options, signals| {
            monojog::convert(name, &out, options, |_, _| signals.proceed())
        })?
        .warnings,
    )
}
