//! Reading checked values from a config file.

use std::ops::RangeInclusive;

use monojog_ops::{Activation, Heads};
use serde_json::{Map, Value};

use crate::Error;

/// The limits on a config's sizes: far above any published model.
const MOST_LAYERS: usize = 1024;
const MOST_HEADS: usize = 4096;
const LARGEST_SIZE: usize = 1 << 24;

/// A JSON object from a model's files. A key that is null counts as absent, and errors name the file and the key.
#[derive(Clone, Debug)]
pub struct Config {
    file: &'static str,
    path: String,
    fields: Map<String, Value>,
}

impl Config {
    /// The top level of `file`.
    pub fn new(file: &'static str, fields: Map<String, Value>) -> Self {
        Self { file, path: String::new(), fields }
    }

    /// The value of `key`, of any type.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    /// `usual`, unless `key` is there and null. For a few keys that means "none", where leaving them out does not.
    pub fn unless_null<T>(&self, key: &str, usual: T) -> Option<T> {
        (!self.fields.get(key).is_some_and(Value::is_null)).then_some(usual)
    }

    /// With some keys set.
    pub fn with<'a>(&self, changes: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        let mut changed = self.clone();
        changed.fields.extend(changes.into_iter().map(|(key, value)| (key.into(), value)));
        changed
    }

    /// The class of transformers that saved the model.
    pub fn class(&self) -> Option<&str> {
        self.get("architectures")?[0].as_str()
    }

    /// Every key and value.
    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// An error about `key`.
    pub fn problem(&self, key: &str, problem: impl Into<String>) -> Error {
        Error::Config { file: self.file, key: format!("{}{key}", self.path), problem: problem.into() }
    }

    /// What `read` finds under `key`, which must be there.
    pub fn required<'a, T>(
        &'a self,
        key: &str,
        read: impl Fn(&'a Self, &str) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        read(self, key)?.ok_or_else(|| self.problem(key, "is missing"))
    }

    /// A string.
    pub fn text(&self, key: &str) -> Result<Option<&str>, Error> {
        self.read(key, "a string", Value::as_str)
    }

    /// True or false.
    pub fn flag(&self, key: &str) -> Result<Option<bool>, Error> {
        self.read(key, "true or false", Value::as_bool)
    }

    /// Any number.
    pub fn number(&self, key: &str) -> Result<Option<f64>, Error> {
        self.read(key, "a number", Value::as_f64)
    }

    /// A number above zero that f32 can hold.
    pub fn positive(&self, key: &str) -> Result<Option<f32>, Error> {
        self.read(key, "a number above 0", positive)
    }

    /// A whole number within `range`.
    pub fn whole(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, Error> {
        self.read(key, &format!("a whole number from {} to {}", range.start(), range.end()), |value| {
            Some(value.as_f64()?)
                .filter(|x| x.fract() == 0.0 && *x >= 0.0)
                .map(|x| x as usize)
                .filter(|n| range.contains(n))
        })
    }

    /// A width, a vocabulary or a context.
    pub fn size(&self, key: &str) -> Result<Option<usize>, Error> {
        self.whole(key, 1..=LARGEST_SIZE)
    }

    /// A number of layers.
    pub fn layers(&self, key: &str) -> Result<Option<usize>, Error> {
        self.whole(key, 1..=MOST_LAYERS)
    }

    /// A number of heads, or the size of one.
    pub fn heads(&self, key: &str) -> Result<Option<usize>, Error> {
        self.whole(key, 1..=MOST_HEADS)
    }

    /// The heads under `key`, by default `usual`, that share `width` among them and have their own keys and values.
    pub fn heads_across(&self, key: &str, usual: usize, width: usize) -> Result<Heads, Error> {
        match self.heads(key)?.unwrap_or(usual) {
            count if width.is_multiple_of(count) => Ok(Heads { query: count, kv: count, size: width / count }),
            count => Err(self.problem(key, format!("is {count}, which does not divide the width of {width}"))),
        }
    }

    /// A list, each of whose items is of `kind`.
    pub fn list<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        item: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, Error> {
        self.read(key, &format!("a list of {kind}"), |value| value.as_array()?.iter().map(&item).collect())
    }

    /// A list of whole numbers from 0 up.
    pub fn indices(&self, key: &str) -> Result<Option<Vec<usize>>, Error> {
        self.list(key, "whole numbers", |item| item.as_u64()?.try_into().ok())
    }

    /// A list of `count` numbers above zero.
    pub fn positives(&self, key: &str, count: usize) -> Result<Option<Vec<f32>>, Error> {
        self.read(key, &format!("a list of {count} numbers above 0"), |value| {
            value.as_array().filter(|list| list.len() == count)?.iter().map(positive).collect()
        })
    }

    /// One token id or a list of them. Negative ids stand for none.
    pub fn token_ids(&self, key: &str) -> Result<Vec<u32>, Error> {
        let ids = self.read(key, "a token id or a list of them", |value| {
            value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
                .iter()
                .map(Value::as_i64)
                .collect::<Option<Vec<_>>>()
        })?;
        Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
    }

    /// An activation, by its name in transformers.
    pub fn activation(&self, key: &str) -> Result<Option<Activation>, Error> {
        self.read(key, "gelu, gelu_new, gelu_pytorch_tanh, silu or relu", |value| match value.as_str()? {
            "gelu" | "gelu_python" => Some(Activation::Gelu),
            "gelu_new" | "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_fast" | "gelu_accurate" => {
                Some(Activation::GeluTanh)
            }
            "silu" | "swish" => Some(Activation::Silu),
            "relu" => Some(Activation::Relu),
            _ => None,
        })
    }

    /// An object that is not empty.
    pub fn nested(&self, key: &str) -> Result<Option<Self>, Error> {
        let fields = self.read(key, "an object", Value::as_object)?.filter(|fields| !fields.is_empty());
        Ok(fields.map(|fields| Self { file: self.file, path: format!("{}{key}.", self.path), fields: fields.clone() }))
    }

    fn read<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let checked = |value| {
            convert(value).ok_or_else(|| self.problem(key, format!("is {:.80}, but must be {kind}", value.to_string())))
        };
        self.get(key).map(checked).transpose()
    }
}

fn positive(value: &Value) -> Option<f32> {
    Some(value.as_f64()? as f32).filter(|x| x.is_finite() && *x > 0.0)
}
