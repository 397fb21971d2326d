//! Writing safetensors files. In our own files of quantised weights, a coded matrix is `[rows, words]` of U32.
//!
//! The metadata has one key, so that a file's bytes are always the same. In those files it holds a [`Contents`] in JSON.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::path::Path;

use monojog_ops::{FloatFormat, Weight, WeightFormat};
use safetensors::{Dtype, View};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::tensor::Storage;

/// The version of the format that is written. Every earlier one can be read.
pub const FORMAT_VERSION: u32 = 1;
const KEY: &str = "monojog";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Contents {
    format_version: u32,
    /// The coding and the width of each coded matrix.
    matrices: BTreeMap<String, (String, usize)>,
}

impl Contents {
    /// Those of any other safetensors file are empty.
    pub fn read(path: &Path, metadata: Option<&HashMap<String, String>>) -> Result<Self, Error> {
        let Some(json) = metadata.and_then(|metadata| metadata.get(KEY)) else { return Ok(Self::default()) };
        let damaged = |error| Error::damaged(path, format!("its list of quantised matrices is corrupt ({error})"));
        let fields: serde_json::Value = serde_json::from_str(json).map_err(damaged)?;
        match fields["format_version"].as_u64() {
            Some(version) if version > FORMAT_VERSION.into() => Err(Error::NewerFormat { path: path.into(), version }),
            _ => serde_json::from_value(fields).map_err(damaged),
        }
    }

    /// How `name` is stored, and its width.
    pub fn matrix(&self, name: &str) -> Option<(Storage, usize)> {
        let (coding, width) = self.matrices.get(name)?;
        let storage = coding.parse().map_or_else(
            |()| Storage::Unknown(format!("{coding:.80}")),
            |coding| Storage::Rows(WeightFormat::Coded(coding)),
        );
        Some((storage, *width))
    }
}

struct Lazy<'a> {
    format: WeightFormat,
    shape: Vec<usize>,
    index: usize,
    bytes: &'a dyn Fn(usize) -> Vec<u8>,
}

impl View for Lazy<'_> {
    fn dtype(&self) -> Dtype {
        match self.format {
            WeightFormat::Float(FloatFormat::F32) => Dtype::F32,
            WeightFormat::Float(FloatFormat::F16) => Dtype::F16,
            WeightFormat::Float(FloatFormat::Bf16) => Dtype::BF16,
            WeightFormat::Coded(_) => Dtype::U32,
        }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        (self.bytes)(self.index).into()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}

/// Writes `weights` in `formats` to a new file. It asks for the `bytes` of each by its index, and holds one at a time.
/// After an error, the file is of no use.
pub fn save_weights(
    path: &Path,
    weights: &[Weight],
    formats: &[WeightFormat],
    bytes: &dyn Fn(usize) -> io::Result<Vec<u8>>,
) -> Result<(), Error> {
    let matrices = weights
        .iter()
        .zip(formats)
        .filter_map(|(weight, format)| Some((weight.name.clone(), (format.coding()?.to_string(), weight.columns()))));
    let contents = Contents { format_version: FORMAT_VERSION, matrices: matrices.collect() };
    write(path, weights, formats, bytes, (KEY, serde_json::json!(contents).to_string()))
}

/// The same, as PyTorch would write them, from the `numbers` of each.
pub fn save_tensors(
    path: &Path,
    tensors: &[Weight],
    format: &dyn Fn(&Weight) -> FloatFormat,
    numbers: &dyn Fn(usize) -> io::Result<Vec<f32>>,
) -> Result<(), Error> {
    let formats: Vec<_> = tensors.iter().map(|tensor| WeightFormat::Float(format(tensor))).collect();
    let bytes = |index: usize| Ok(format(&tensors[index]).encode_all(&numbers(index)?));
    write(path, tensors, &formats, &bytes, ("format", "pt".into()))
}

fn write(
    path: &Path,
    weights: &[Weight],
    formats: &[WeightFormat],
    bytes: &dyn Fn(usize) -> io::Result<Vec<u8>>,
    (key, value): (&str, String),
) -> Result<(), Error> {
    // The library cannot be told of a failure, so it is given nothing more to write.
    let failure = OnceCell::new();
    let bytes = &|index| match failure.get() {
        Some(_) => Vec::new(),
        None => bytes(index).map_err(|error| failure.set(error)).unwrap_or_default(),
    };
    let views = weights.iter().zip(formats).enumerate().map(|(index, (weight, &format))| {
        let shape = [&weight.shape[..weight.shape.len() - 1], &[format.row(weight.columns()).1]].concat();
        (&weight.name, Lazy { format, shape, index, bytes })
    });
    let metadata = HashMap::from([(key.into(), value)]);
    // The library's file is private, so it gets the permissions that any new file would have.
    let permissions = File::create_new(path).and_then(|file| file.metadata()).map_err(Error::io(path))?.permissions();
    let written = safetensors::serialize_to_file(views, Some(metadata), path);
    if let Some(cause) = failure.get().map(ToString::to_string).or(written.err().map(|error| error.to_string())) {
        return Err(Error::Io { path: path.into(), cause });
    }
    let file = File::options().write(true).open(path);
    file.and_then(|file| file.set_permissions(permissions).and_then(|()| file.sync_all())).map_err(Error::io(path))
}
