//! The choices made when a model is loaded.

use std::str::FromStr;

use monojog_checkpoint::HubSettings;
use monojog_cpu::{Level, MAX_THREADS};
use monojog_ops::{FloatFormat, Formats, Quant};

use super::machine;
use crate::Error;

/// The number format of the arithmetic and the KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dtype {
    /// Keeps the stored weights exactly, and caches in their format. bf16 weights are multiplied in bf16 where the
    /// processor has it; everything else is multiplied in f32.
    #[default]
    Auto,
    /// Keeps the stored weights exactly, and multiplies and caches in f32.
    F32,
    /// Rounds the weights to bf16, then as `Auto`.
    Bf16,
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "f32" => Ok(Self::F32),
            "bf16" => Ok(Self::Bf16),
            _ => Err(Error::Invalid(format!("dtype is {name:?}, but must be auto, f32 or bf16"))),
        }
    }
}

impl Dtype {
    pub(crate) fn formats(self, stored: FloatFormat, quant: Option<Quant>, level: Level) -> Formats {
        let weights = if self == Self::Bf16 { FloatFormat::Bf16 } else { stored };
        let cache = if self == Self::F32 { FloatFormat::F32 } else { weights };
        let in_bf16 = cache == FloatFormat::Bf16 && level.has_bf16();
        Formats { weights, activations: if in_bf16 { FloatFormat::Bf16 } else { FloatFormat::F32 }, cache, quant }
    }
}

/// How to load a model. Only `dtype` and `quant` can change its output.
#[derive(Clone)]
pub struct LoadOptions {
    /// The number format of the arithmetic and the KV cache.
    pub dtype: Dtype,
    /// Quantises the weights while loading, and each linear layer's input. `dtype` then governs attention and the cache.
    pub quant: Option<Quant>,
    /// By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// The most tokens computed in one step; a longer prompt goes in chunks. The default is 512.
    pub step_tokens: usize,
    /// The bytes that the KV cache may take, all of which may then hold prefixes for reuse. By default running
    /// requests may take 80% of the memory that the weights leave, and only a little more is kept for reuse.
    pub cache_memory: Option<usize>,
    /// Returns before the weights have been copied into memory, and reads them from their files until about 16 tokens
    /// into the first reply. That reply starts sooner; the files must not be overwritten until then.
    pub start_early: bool,
    /// Where the Hub and its cache are. The default follows the `HF_*` environment variables.
    pub hub: HubSettings,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            dtype: Dtype::Auto,
            quant: None,
            threads: None,
            step_tokens: 512,
            cache_memory: None,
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
