//! Python's arguments as the engine's, and the engine's errors as Python's.

use monojog::{Error, GenerateOptions, Message, OwnedPrompt, Tool};
use serde_json::Value;

use pyo3::exceptions::{PyMemoryError, PyOSError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString};

use crate::extract::{NUMBER, WHOLE, extract, integers};

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::OutOfMemory { .. } | Error::TrainingTooLarge { .. } => PyMemoryError::new_err(message),
        Error::System(error) => error.into(),
        Error::Diverged { .. } => pyo3::exceptions::PyFloatingPointError::new_err(message),
        Error::Paused(_) => pyo3::exceptions::PyKeyboardInterrupt::new_err(message),
        Error::Files(_) | Error::Base { .. } => PyOSError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

pub fn token_ids(ids: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    integers(ids, "token ids")
}

/// Whatever `json.dumps` can write. Other mappings, and the objects of pydantic and of OpenAI's client, count as dicts.
fn to_json(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    let text: String = value.py().import("monojog._json")?.call_method1("dumps", (value,))?.extract()?;
    serde_json::from_str(&text).map_err(|error| PyValueError::new_err(error.to_string()))
}

fn list_of<T>(values: &Bound<'_, PyAny>, name: &str, read: fn(&Value) -> Result<T, String>) -> PyResult<Vec<T>> {
    let Value::Array(values) = to_json(values)? else {
        return Err(PyTypeError::new_err(format!("{name} must be a list of dicts")));
    };
    values.iter().map(read).collect::<Result<_, _>>().map_err(PyValueError::new_err)
}

pub fn messages(messages: &Bound<'_, PyAny>) -> PyResult<Vec<Message>> {
    list_of(messages, "messages", Message::from_json)
}

/// Text, token ids, or a conversation, in a form that no longer needs the GIL.
pub fn owned_prompt(prompt: &Bound<'_, PyAny>) -> PyResult<OwnedPrompt> {
    if prompt.is_instance_of::<PyString>() {
        prompt.extract().map(OwnedPrompt::Text)
    } else if prompt.get_item(0).is_ok_and(|first| first.cast::<PyMapping>().is_ok()) {
        messages(prompt).map(OwnedPrompt::Chat)
    } else {
        token_ids(prompt).map(OwnedPrompt::Tokens)
    }
}

pub fn generate_options(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<GenerateOptions> {
    let mut options = GenerateOptions::default();
    for (name, value) in keywords.into_iter().flatten() {
        match name.extract()? {
            name @ "max_tokens" => options.max_tokens = extract(&value, name, WHOLE)?,
            name @ "temperature" => options.temperature = extract(&value, name, NUMBER)?,
            name @ "top_k" => options.top_k = extract(&value, name, WHOLE)?,
            name @ "top_p" => options.top_p = extract(&value, name, NUMBER)?,
            name @ "min_p" => options.min_p = extract(&value, name, NUMBER)?,
            name @ "repetition_penalty" => options.repetition_penalty = extract(&value, name, NUMBER)?,
            name @ "presence_penalty" => options.presence_penalty = extract(&value, name, NUMBER)?,
            name @ "frequency_penalty" => options.frequency_penalty = extract(&value, name, NUMBER)?,
            name @ "logprobs" => options.logprobs = extract(&value, name, WHOLE)?,
            name @ "prompt_logprobs" => options.prompt_logprobs = extract(&value, name, "a bool")?,
            name @ "num_beams" => options.num_beams = extract(&value, name, WHOLE)?,
            name @ "thinking" => options.thinking = extract(&value, name, "a bool")?,
            name @ "truncate" => options.truncate = extract(&value, name, "a bool")?,
            name @ "single_call" => options.single_call = extract(&value, name, "a bool")?,
            "logit_bias" | "schema" | "tools" | "tool_choice" if value.is_none() => {}
            name @ "logit_bias" => {
                options.logit_bias =
                    extract::<std::collections::BTreeMap<u32, f32>>(&value, name, "a dict of token ids and numbers")?
                        .into_iter()
                        .collect()
            }
            "schema" => options.schema = Some(to_json(&value)?),
            name @ "tools" => options.tools = list_of(&value, name, Tool::from_json)?,
            name @ "tool_choice" => {
                options.tool_choice =
                    extract::<String>(&value, name, "auto, none, required or a tool's name")?.as_str().into()
            }
            name @ "seed" => options.seed = extract(&value, name, WHOLE)?,
            name @ "ignore_eos" => options.ignore_eos = extract(&value, name, "a bool")?,
            name @ "no_speculation" => options.no_speculation = extract(&value, name, "a bool")?,
            "stop" if value.is_instance_of::<PyString>() => options.stop = Some(vec![value.extract()?]),
            name @ "stop" => options.stop = extract::<Option<_>>(&value, name, "a str or a list of them")?,
            name => return Err(PyTypeError::new_err(format!("unexpected keyword argument '{name}'"))),
        }
    }
    Ok(options)
}
