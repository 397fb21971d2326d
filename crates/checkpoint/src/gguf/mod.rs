//! GGUF files, whole or in parts.

pub(crate) mod blocks;
mod header;
pub(crate) mod names;

use std::path::{Path, PathBuf};

use header::{Header, Problem, TensorEntry};
use monojog_ops::{FloatFormat, WeightFormat};
use serde_json::{Map, Value};

use crate::tensor::{Storage, cut_off, map, unless_pointer};
use crate::{Error, Tensor, Tensors};

/// The types of tensor, by their numbers.
const TYPES: [&str; 41] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64",
    "F64", "IQ1_M", "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4",
];

/// A model in GGUF.
pub struct Gguf {
    /// Its keys and values. A number that is not finite is null.
    pub metadata: Map<String, Value>,
    /// Its tensors, with their axes outermost first.
    pub tensors: Tensors,
}

impl Gguf {
    /// Reads and checks the headers of a model's `parts`, of which the first has the metadata.
    pub fn open(parts: &[PathBuf]) -> Result<Self, Error> {
        let mut gguf = Self { metadata: Map::new(), tensors: Tensors::default() };
        parts.iter().try_for_each(|path| gguf.add_part(path))?;
        match gguf.metadata.get("split.count").and_then(Value::as_u64) {
            Some(count) if count > parts.len() as u64 => Err(Error::damaged(
                &parts[0],
                format!("it is one of {count} parts, whose names must end with -00001-of-{count:05}.gguf and so on"),
            )),
            _ => Ok(gguf),
        }
    }

    fn add_part(&mut self, path: &Path) -> Result<(), Error> {
        let file = map(path)?;
        let damaged = |cause: String| Error::damaged(path, unless_pointer(&file, cause));
        let Header { metadata, tensors, data } = Header::parse(&file).map_err(|problem| match problem {
            Problem::CutOff => damaged(cut_off(file.len())),
            Problem::Corrupt(cause) => damaged(cause),
        })?;
        for (key, value) in metadata {
            self.metadata.entry(key).or_insert(value);
        }
        let mut unclaimed = file.len();
        for TensorEntry { name, shape, kind, offset } in tensors {
            let (storage, start) = (storage(kind), data.saturating_add(offset));
            let misshapen = || damaged(format!("{name:.80} has a shape that its type cannot hold"));
            let bytes = storage.bytes(&shape).ok_or_else(misshapen)?;
            // Tensors that overlap could make a small file claim any amount of memory.
            if bytes > unclaimed || start.saturating_add(bytes) > file.len() {
                return Err(damaged(cut_off(file.len())));
            }
            unclaimed -= bytes;
            let tensor = Tensor::new(shape, storage, &file, start..start + bytes).ok_or_else(misshapen)?;
            if self.tensors.0.insert(name.clone(), tensor).is_some() {
                return Err(damaged(format!("the model has {name:.80} twice")));
            }
        }
        Ok(())
    }
}

fn storage(kind: u32) -> Storage {
    match TYPES.get(kind as usize).copied().unwrap_or_default() {
        "F32" => Storage::Rows(WeightFormat::Float(FloatFormat::F32)),
        "F16" => Storage::Rows(WeightFormat::Float(FloatFormat::F16)),
        "BF16" => Storage::Rows(WeightFormat::Float(FloatFormat::Bf16)),
        "" => Storage::Unknown(format!("GGUF type {kind}")),
        name => name.parse().map_or_else(|()| Storage::Unknown(name.into()), Storage::Blocks),
    }
}
