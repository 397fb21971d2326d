//! GGUF files, whole or in parts.

pub(crate) mod blocks;
pub(crate) mod names;

use std::fs::File;
use std::io::{Cursor, ErrorKind};
use std::path::{Path, PathBuf};

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::prelude::{GGUFFileReader, MetadataValue};
use memmap2::MmapOptions;
use monojog_ops::{FloatFormat, WeightFormat};
use serde_json::{Map, Value};

use crate::tensor::{Storage, map, unless_pointer};
use crate::{Error, Tensor, Tensors};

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
        // SAFETY: as in `map`. Writes go to a private copy of their page.
        let private = File::open(path).and_then(|file| unsafe { MmapOptions::new().no_reserve_swap().map_copy(&file) });
        let mut header = private.map_err(Error::io(path))?;
        // The reader takes only version 3, which differs from 2 in allowing big-endian files.
        if header.starts_with(b"GGUF\x02\0\0\0") {
            header[4] = 3;
        }
        let reader = GGUFFileReader::new(Cursor::new(&header[..]))
            .map_err(|error| Error::damaged(path, unless_pointer(&file, explain(error, file.len()))))?;
        for (key, value) in &reader.metadata().data {
            self.metadata.entry(key).or_insert_with(|| to_json(value));
        }
        for info in reader.tensor_infos() {
            let (name, kind) = (info.name(), info.tensor_type().name());
            let start = reader.tensor_data_offset().saturating_add(info.data_offset());
            let end = start.saturating_add(info.expected_data_size());
            if end > file.len() as u64 {
                return Err(Error::damaged(path, explain(GGUFError::UnexpectedEof, file.len())));
            }
            let storage = match kind {
                "F32" => Storage::Rows(WeightFormat::Float(FloatFormat::F32)),
                "F16" => Storage::Rows(WeightFormat::Float(FloatFormat::F16)),
                "BF16" => Storage::Rows(WeightFormat::Float(FloatFormat::Bf16)),
                _ => kind.parse().map_or_else(|()| Storage::Unknown(kind.into()), Storage::Blocks),
            };
            let shape = info.shape().dims().iter().rev().map(|&length| length as usize).collect();
            let tensor = Tensor::new(shape, storage, &file, start as usize..end as usize);
            let tensor =
                tensor.ok_or_else(|| Error::damaged(path, format!("{name:?} has a shape that {kind} cannot hold")))?;
            if self.tensors.0.insert(name.into(), tensor).is_some() {
                return Err(Error::damaged(path, format!("{name:?} is in another part too")));
            }
        }
        Ok(())
    }
}

fn explain(error: GGUFError, length: usize) -> String {
    match error {
        GGUFError::InvalidMagic { .. } => "it does not start as a GGUF file does".into(),
        GGUFError::UnsupportedVersion(version) if version.swap_bytes() == 3 => "it is big-endian".into(),
        GGUFError::UnsupportedVersion(version) => format!("its GGUF version is {version}, but must be 2 or 3"),
        GGUFError::Io(error) if error.kind() == ErrorKind::UnexpectedEof => explain(GGUFError::UnexpectedEof, length),
        GGUFError::UnexpectedEof => crate::tensor::cut_off(length),
        other => format!("its GGUF header is corrupt, or the file was cut off ({:.200})", other.to_string()),
    }
}

fn to_json(value: &MetadataValue) -> Value {
    match value {
        MetadataValue::U8(number) => (*number).into(),
        MetadataValue::I8(number) => (*number).into(),
        MetadataValue::U16(number) => (*number).into(),
        MetadataValue::I16(number) => (*number).into(),
        MetadataValue::U32(number) => (*number).into(),
        MetadataValue::I32(number) => (*number).into(),
        MetadataValue::U64(number) => (*number).into(),
        MetadataValue::I64(number) => (*number).into(),
        MetadataValue::F32(number) => (*number).into(),
        MetadataValue::F64(number) => (*number).into(),
        MetadataValue::Bool(flag) => (*flag).into(),
        MetadataValue::String(text) => text.as_str().into(),
        MetadataValue::Array(array) => array.values.iter().map(to_json).collect(),
    }
}
