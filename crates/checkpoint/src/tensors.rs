//! Weights in safetensors files, whole or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use monojog_ops::{FloatFormat, WeightFormat};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

use crate::repository::{is_plain_path, read_json};
use crate::saved::Contents;
use crate::tensor::{Storage, cut_off, map, unless_pointer};
use crate::{Error, Repository, Tensor};

/// The name of a model's weights, when they are in one file.
pub const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

/// Every tensor of a model, by name.
#[derive(Default)]
pub struct Tensors(pub(crate) BTreeMap<String, Tensor>);

impl Tensors {
    /// Whether the model has any, here or on the Hub.
    pub fn exist(repository: &Repository) -> bool {
        Self::are_local(repository) || [WHOLE, INDEX].into_iter().any(|file| repository.has(file))
    }

    /// Whether [`open`](Self::open) needs no download.
    pub fn are_local(repository: &Repository) -> bool {
        let has_shards = |index: PathBuf| {
            read_json(&index).map_or(true, |ShardIndex { weight_map }| {
                weight_map.values().all(|shard| repository.local(shard).is_some())
            })
        };
        repository.local(WHOLE).is_some() || repository.local(INDEX).is_some_and(has_shards)
    }

    /// Reads and checks the headers, after downloading the files if need be.
    pub fn open(repository: &Repository) -> Result<Self, Error> {
        let mut tensors = Self::default();
        let only_shards = repository.local(INDEX).is_some() && repository.local(WHOLE).is_none();
        if !only_shards && let Some(path) = repository.fetch(WHOLE)? {
            tensors.add_file(&path, |_| true)?;
        } else if let Some(path) = repository.fetch(INDEX)? {
            tensors.add_shards(repository, &path)?;
        } else if PICKLES.iter().any(|file| repository.has(file)) {
            return Err(Error::OnlyPickles(repository.name().into()));
        } else {
            return Err(Error::MissingFile {
                model: repository.name().into(),
                file: format!(
                    "{WHOLE} or {INDEX}. If it has GGUF files, add the type of one to its name, such as :Q4_K_M"
                ),
            });
        }
        Ok(tensors)
    }

    /// Those of one file.
    pub fn in_file(path: &Path) -> Result<Self, Error> {
        let mut tensors = Self::default();
        tensors.add_file(path, |_| true).map(|()| tensors)
    }

    /// Shows every tensor's name and bytes to `see`, and lets go of their memory.
    pub fn scan(&self, mut see: impl FnMut(&[u8])) {
        for (name, tensor) in &self.0 {
            [name.as_bytes(), tensor.bytes()].into_iter().for_each(&mut see);
            tensor.release(0..tensor.bytes().len());
        }
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// Each tensor's name and shape.
    pub fn shapes(&self) -> BTreeMap<&str, &[usize]> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor.shape.as_slice())).collect()
    }

    fn add_shards(&mut self, repository: &Repository, index_path: &Path) -> Result<(), Error> {
        let ShardIndex { weight_map } = read_json(index_path)?;
        let shards: BTreeSet<&String> = weight_map.values().collect();
        if let Some(shard) = shards.iter().find(|shard| !is_plain_path(shard) || !shard.ends_with(".safetensors")) {
            let cause = format!("it names {shard:?}, which is not a safetensors file inside the model's folder");
            return Err(Error::damaged(index_path, cause));
        }
        for shard in shards {
            // Where two shards hold a tensor, the index says which one counts.
            self.add_file(&repository.require(shard)?, |name| weight_map.get(name).is_none_or(|home| home == shard))?;
        }
        match weight_map.iter().find(|(name, _)| !self.0.contains_key(*name)) {
            Some((name, shard)) => Err(Error::damaged(index_path, format!("{shard} does not hold {name:?}"))),
            None => Ok(()),
        }
    }

    fn add_file(&mut self, path: &Path, wanted: impl Fn(&str) -> bool) -> Result<(), Error> {
        let file = map(path)?;
        let (header, metadata) = SafeTensors::read_metadata(&file).map_err(|error| {
            let cause = match error {
                SafeTensorError::MetadataIncompleteBuffer
                | SafeTensorError::InvalidHeaderLength
                | SafeTensorError::HeaderTooSmall => cut_off(file.len()),
                other => format!("its safetensors header is corrupt ({other})"),
            };
            Error::damaged(path, unless_pointer(&file, cause))
        })?;
        let (data, contents) = (size_of::<u64>() + header, Contents::read(path, metadata.metadata().as_ref())?);
        for (name, info) in metadata.tensors().into_iter().filter(|(name, _)| wanted(name)) {
            let float = |format| (Storage::Rows(WeightFormat::Float(format)), info.shape.clone());
            let (storage, shape) = match (info.dtype, contents.matrix(&name), info.shape.as_slice()) {
                (Dtype::F32, ..) => float(FloatFormat::F32),
                (Dtype::F16, ..) => float(FloatFormat::F16),
                (Dtype::BF16, ..) => float(FloatFormat::Bf16),
                (Dtype::U32, Some((storage, width)), &[rows, _]) => (storage, vec![rows, width]),
                (other, ..) => (Storage::Unknown(other.to_string()), info.shape.clone()),
            };
            let tensor = Tensor::new(shape, storage, &file, data + info.data_offsets.0..data + info.data_offsets.1);
            let tensor = tensor
                .ok_or_else(|| Error::damaged(path, format!("{name:?} is not as large as its coding implies")))?;
            self.0.insert(name, tensor);
        }
        Ok(())
    }
}
