//! The choices made when a model is loaded.

use std::path::PathBuf;

use monojog_checkpoint::HubSettings;
use monojog_cpu::MAX_THREADS;
use monojog_models::Architecture;
use monojog_ops::Quant;

use super::machine;
use crate::{Device, Dtype, Error, KvCache};

/// How to load a model. Only `adapter`, `device`, `dtype`, `quant` and `kv_cache` can change its output.
#[derive(Clone)]
pub struct LoadOptions {
    /// A LoRA adapter, in a folder or on the Hub, that PEFT or [`train`](crate::train()) saved.
    pub adapter: Option<String>,
    /// The program's own architecture, for a model that was trained with one.
    pub architecture: Option<Architecture>,
    /// What computes.
    pub device: Device,
    /// The number format of the arithmetic and the KV cache.
    pub dtype: Dtype,
    /// Quantises the weights while loading, and each linear layer's input. `dtype` then governs attention and the cache.
    pub quant: Option<Quant>,
    /// The number format of the KV cache.
    pub kv_cache: KvCache,
    /// By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// The most tokens computed in one step; a longer prompt goes in chunks. The default is 512. An encoder takes whole inputs,
    /// until it has so many for each thread.
    pub step_tokens: usize,
    /// The bytes that the KV cache may take, all of which may then hold prefixes for reuse. By default running
    /// requests may take 80% of the memory that the weights leave, and only a little more is kept for reuse.
    pub cache_memory: Option<usize>,
    /// Without `cache_memory`, how many models the cache's default is divided among; and then it keeps up to 1 GiB for reuse,
    /// as a server should.
    pub served_models: Option<usize>,
    /// The bytes that the weights of those still to be loaded will take.
    pub other_weights: usize,
    /// A folder in which prefixes are also kept, so that they outlast the process.
    pub cache_dir: Option<PathBuf>,
    /// The bytes that it may hold. The default is 10 GB.
    pub cache_dir_size: u64,
    /// Returns before the weights have been copied into memory, and reads them from their files until 16 steps after
    /// the first answer, which comes sooner. The files must not be overwritten until then. A step decodes one token or
    /// one guessed run of them, or reads up to `step_tokens`.
    pub start_early: bool,
    /// Where the Hub and its cache are. The default follows the `HF_*` environment variables.
    pub hub: HubSettings,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            adapter: None,
            architecture: None,
            device: Device::Cpu,
            dtype: Dtype::Auto,
            quant: None,
            kv_cache: KvCache::Auto,
            threads: None,
            step_tokens: 512,
            cache_memory: None,
            served_models: None,
            other_weights: 0,
            cache_dir: None,
            cache_dir_size: 10_000_000_000,
            start_early: false,
            hub: HubSettings::default(),
        }
    }
}

impl LoadOptions {
    pub(crate) fn checked_threads(&self) -> Result<usize, Error> {
        let threads = self.threads.unwrap_or_else(machine::cores);
        Error::unless((1..=MAX_THREADS).contains(&threads), || {
            format!("threads is {threads}, but must be from 1 to {MAX_THREADS}")
        })?;
        Ok(threads)
    }
}
