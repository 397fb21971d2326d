//! Python's arguments as the engine's, and the engine's errors as Python's.

use monojog::{Error, GenerateOptions, Message, Prompt};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::{PyMemoryError, PyOSError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMapping, PyString};

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        Error::System(error) => error.into(),
        Error::Files(_) => PyOSError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// `value` as a `T`, or an exception that names the argument and says what it `must_be`.
pub fn extract<'py, T: FromPyObjectOwned<'py>>(value: &Bound<'py, PyAny>, name: &str, must_be: &str) -> PyResult<T> {
    value.extract::<T>().map_err(|error| {
        let cause: PyErr = error.into();
        let message = format!("{name} must be {must_be} ({})", cause.value(value.py()));
        if cause.is_instance_of::<PyTypeError>(value.py()) {
            PyTypeError::new_err(message)
        } else {
            PyValueError::new_err(message)
        }
    })
}

/// A list, or a NumPy array or a tensor with one axis.
pub fn token_ids(ids: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    if ids.is_instance_of::<PyBytes>() {
        return Err(PyTypeError::new_err("token ids cannot be bytes; decode them to a str first"));
    }
    let list = if ids.hasattr("tolist")? { ids.call_method0("tolist")? } else { ids.clone() };
    extract(&list, "token ids", "one flat sequence of integers from 0 up")
}

pub fn messages(messages: &Bound<'_, PyAny>) -> PyResult<Vec<Message>> {
    const SHAPE: &str = r#"a list of {"role": str, "content": str}"#;
    let message = |fields: Bound<'_, PyMapping>| {
        if fields.len()? != 2 || !fields.contains("role")? || !fields.contains("content")? {
            return Err(PyValueError::new_err(format!(
                "messages must be {SHAPE}, but one has the keys {}",
                fields.keys()?
            )));
        }
        let text = |key: &str| extract(&fields.get_item(key)?, &format!("a message's {key}"), "a str");
        Ok(Message { role: text("role")?, content: text("content")? })
    };
    extract::<Vec<Bound<'_, PyMapping>>>(messages, "messages", SHAPE)?.into_iter().map(message).collect()
}

/// A prompt that no longer needs the GIL.
pub enum OwnedPrompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Vec<Message>),
}

impl OwnedPrompt {
    /// Text, token ids, or a conversation.
    pub fn new(prompt: &Bound<'_, PyAny>) -> PyResult<Self> {
        if prompt.is_instance_of::<PyString>() {
            prompt.extract().map(Self::Text)
        } else if prompt.get_item(0).is_ok_and(|first| first.cast::<PyMapping>().is_ok()) {
            messages(prompt).map(Self::Chat)
        } else {
            token_ids(prompt).map(Self::Tokens)
        }
    }

    pub fn borrow(&self) -> Prompt<'_> {
        match self {
            Self::Text(text) => Prompt::Text(text),
            Self::Tokens(ids) => Prompt::Tokens(ids),
            Self::Chat(messages) => Prompt::Chat(messages),
        }
    }
}

pub fn generate_options(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<GenerateOptions> {
    const WHOLE: &str = "an integer from 0 up";
    const NUMBER: &str = "a number";
    let mut options = GenerateOptions::default();
    for (name, value) in keywords.into_iter().flatten() {
        match name.extract()? {
            name @ "max_tokens" => options.max_tokens = extract(&value, name, WHOLE)?,
            name @ "temperature" => options.temperature = extract(&value, name, NUMBER)?,
            name @ "top_k" => options.top_k = extract(&value, name, WHOLE)?,
            name @ "top_p" => options.top_p = extract(&value, name, NUMBER)?,
            name @ "min_p" => options.min_p = extract(&value, name, NUMBER)?,
            name @ "repetition_penalty" => options.repetition_penalty = extract(&value, name, NUMBER)?,
            name @ "seed" => options.seed = extract(&value, name, WHOLE)?,
            name @ "ignore_eos" => options.ignore_eos = extract(&value, name, "a bool")?,
            "stop" if value.is_instance_of::<PyString>() => options.stop = vec![value.extract()?],
            name @ "stop" => {
                options.stop = extract::<Option<_>>(&value, name, "a str or a list of them")?.unwrap_or_default()
            }
            name => return Err(PyTypeError::new_err(format!("unexpected keyword argument '{name}'"))),
        }
    }
    Ok(options)
}
