//! Weights in safetensors files, whole or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use monojog_ops::FloatFormat;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

use crate::repository::{is_plain_path, read_json};
use crate::{Error, Repository};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

/// How much of two tensors is compared at a time.
const COMPARED_BYTES: usize = 4 << 20;

/// What Linux maps around a page fault.
const FAULT_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

/// One stored array.
pub struct Tensor {
    /// Its axes, outermost first.
    pub shape: Vec<usize>,
    dtype: Dtype,
    file: Arc<Mmap>,
    bytes: Range<usize>,
}

impl Tensor {
    /// Its number format, or the name of its type if that is none of ours.
    pub fn format(&self) -> Result<FloatFormat, String> {
        match self.dtype {
            Dtype::F32 => Ok(FloatFormat::F32),
            Dtype::F16 => Ok(FloatFormat::F16),
            Dtype::BF16 => Ok(FloatFormat::Bf16),
            other => Err(other.to_string()),
        }
    }

    /// Its numbers, row by row, mapped from the file.
    pub fn bytes(&self) -> &[u8] {
        &self.file[self.bytes.clone()]
    }

    /// Gives the memory behind some of its bytes back to the system. They can still be read, from the file.
    pub fn release(&self, bytes: Range<usize>) {
        let (start, length) = (self.bytes.start + bytes.start, self.bytes()[bytes].len());
        // SAFETY: the map is read-only and backed by the file, so its contents do not change.
        #[cfg(unix)]
        let _ = unsafe { self.file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, length) };
    }

    /// Maps it in now. Systems map a run of pages at each fault, so few bytes need touching.
    pub fn read_ahead(&self) {
        std::hint::black_box(self.bytes().iter().step_by(FAULT_BYTES).fold(0, |all, byte| all ^ byte));
    }

    /// Whether the two are the same in type, shape and every bit.
    pub fn equals(&self, other: &Self) -> bool {
        let same_piece = |start: usize| {
            let bytes = start..self.bytes.len().min(start + COMPARED_BYTES);
            let same = self.bytes()[bytes.clone()] == other.bytes()[bytes.clone()];
            [self, other].iter().for_each(|tensor| tensor.release(bytes.clone()));
            same
        };
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (0..self.bytes.len()).step_by(COMPARED_BYTES).all(same_piece)
    }
}

/// Every tensor of a model, by name.
pub struct Tensors(BTreeMap<String, Tensor>);

impl Tensors {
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
        let mut tensors = Self(BTreeMap::new());
        let only_shards = repository.local(INDEX).is_some() && repository.local(WHOLE).is_none();
        if !only_shards && let Some(path) = repository.fetch(WHOLE)? {
            tensors.add_file(&path, |_| true)?;
        } else if let Some(path) = repository.fetch(INDEX)? {
            tensors.add_shards(repository, &path)?;
        } else if PICKLES.iter().any(|file| repository.has(file)) {
            return Err(Error::OnlyPickles(repository.name().into()));
        } else {
            return Err(Error::MissingFile { model: repository.name().into(), file: format!("{WHOLE} or {INDEX}") });
        }
        Ok(tensors)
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
        // SAFETY: any bytes are valid numbers, and the header is parsed into a copy. As with every reader that maps
        // files, another program must not cut the file short while the model loads.
        let file = Arc::new(File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(Error::io(path))?);
        let length = file.len();
        let (header, metadata) = SafeTensors::read_metadata(&file).map_err(|error| {
            let cause = match error {
                _ if file.starts_with(b"version https://git-lfs") => {
                    "it is a Git LFS pointer, not the weights (`git lfs pull` fetches them)".into()
                }
                SafeTensorError::MetadataIncompleteBuffer
                | SafeTensorError::InvalidHeaderLength
                | SafeTensorError::HeaderTooSmall => {
                    format!("its {length} bytes are not as many as its header says, so it was probably cut off")
                }
                other => format!("its safetensors header is corrupt ({other})"),
            };
            Error::damaged(path, cause)
        })?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors().into_iter().filter(|(name, _)| wanted(name)) {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            self.0
                .insert(name, Tensor { shape: info.shape.clone(), dtype: info.dtype, file: Arc::clone(&file), bytes });
        }
        Ok(())
    }
}
