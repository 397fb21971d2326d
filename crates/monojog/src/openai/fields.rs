//! Taking checked values out of a request's body, so that whatever is left was not understood.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Message, OwnedPrompt};

/// Fields that change no answer.
const WITHOUT_EFFECT: [&str; 11] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "cache_prompt",
    "keep_alive",
];

pub fn wrong(field: &str, problem: impl ToString) -> Error {
    Error::Field { field: format!("{field:.80}"), problem: format!("{:.400}", problem.to_string()) }
}

/// A field that is null counts as absent.
pub struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn take_any(&mut self, field: &str) -> Option<Value> {
        self.0.shift_remove(field).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, field: &str, must_be: &str) -> Result<Option<T>, Error> {
        let read = |value| serde_json::from_value(value).map_err(|_| wrong(field, format!("it must be {must_be}")));
        // Tables of numbers write a count as 4.0.
        let whole = |value: Value| {
            value
                .as_f64()
                .filter(|number| value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15)
                .map_or(value, |number| (number as i64).into())
        };
        self.take_any(field).map(whole).map(read).transpose()
    }

    pub fn flag(&mut self, field: &str) -> Result<Option<bool>, Error> {
        self.take(field, "true or false")
    }

    pub fn count(&mut self, field: &str) -> Result<Option<usize>, Error> {
        self.take(field, "a whole number from 0 up")
    }

    /// A list, each of whose items `read` takes.
    pub fn list<T>(&mut self, field: &str, read: fn(&Value) -> Result<T, String>) -> Result<Option<Vec<T>>, Error> {
        let items: Option<Vec<Value>> = self.take(field, "a list")?;
        items
            .map(|items| items.iter().map(read).collect::<Result<_, _>>().map_err(|problem| wrong(field, problem)))
            .transpose()
    }

    pub fn conversation(&mut self) -> Result<Option<OwnedPrompt>, Error> {
        const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
        let Some(messages) = self.list("messages", Message::from_json)? else { return Ok(None) };
        match messages.iter().find(|message| !ROLES.contains(&&*message.role)) {
            Some(other) => Err(wrong(
                "messages",
                format!("the role {:.40} is none of developer, {}", other.role, ROLES.join(", ")),
            )),
            None => Ok(Some(OwnedPrompt::Chat(messages))),
        }
    }

    /// Text or token ids, or a list of either.
    pub fn prompts(&mut self, field: &str) -> Result<Option<Vec<OwnedPrompt>>, Error> {
        let one = |prompt: Value| match prompt {
            Value::String(text) => Some(OwnedPrompt::Text(text)),
            ids => serde_json::from_value(ids).ok().map(OwnedPrompt::Tokens),
        };
        let prompts = self.take_any(field).map(|prompt| match prompt {
            Value::Array(prompts) if prompts.first().is_some_and(|first| !first.is_number()) => {
                prompts.into_iter().map(one).collect()
            }
            prompt => one(prompt).map(|prompt| vec![prompt]),
        });
        prompts
            .map(|prompts| prompts.ok_or_else(|| wrong(field, "it must be a text or token ids, or a list of those")))
            .transpose()
    }

    /// Refuses what has not been taken, unless it has no effect.
    pub fn finish(self) -> Result<(), Error> {
        let is_neutral = |field: &str, value: &Value| match field {
            "suffix" => *value == "",
            "modalities" => *value == serde_json::json!(["text"]),
            _ => WITHOUT_EFFECT.contains(&field),
        };
        let left = self.0.iter().find(|(field, value)| !value.is_null() && !is_neutral(field, value));
        left.map_or(Ok(()), |(field, _)| Err(wrong(field, "this field is not supported here")))
    }
}
