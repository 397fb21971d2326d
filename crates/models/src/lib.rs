//! Model families. Each is one file that reads its config, writes its plan, and says how its weights are stored.

#![forbid(unsafe_code)]

mod binding;
mod config;
mod gpt2;
mod llama;
mod rope;

pub use binding::{Binding, bind};
pub use config::Config;
use monojog_ops::{Bias, Builder, Heads, Plan, Value, Weight, WeightId};

/// The output layer's weight, where it is not the embedding table.
pub const OUTPUT_WEIGHT: &str = "lm_head.weight";

type Reader = fn(&Config) -> Result<Box<dyn Family>, Error>;

/// By `model_type`.
const FAMILIES: [(&str, Reader); 2] = [("gpt2", gpt2::read), ("llama", llama::read)];

/// Why a config or a set of tensors is not a model that can run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum Error {
    #[error("the architecture {0:?} is not supported; these are: {known}", known = FAMILIES.map(|(name, _)| name).join(", "))]
    UnknownArchitecture(String),
    #[error("{file}: {key} {problem}")]
    Config { file: &'static str, key: String, problem: String },
    #[error("the weights lack {0}, which config.json implies")]
    MissingTensor(String),
    #[error("the weights hold {0:?}, which is no part of the model that config.json describes")]
    UnusedTensor(String),
    #[error("{name} has the shape {stored:?}, but config.json implies {expected:?}")]
    WrongShape { name: String, stored: Vec<usize>, expected: Vec<usize> },
}

/// The sizes that every language model has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The blocks in the stack.
    pub layers: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The width inside a feed-forward layer.
    pub inner_width: usize,
    /// The attention heads.
    pub heads: Heads,
    /// The rows of the embedding table.
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// Whether the output layer is the embedding table.
    pub tied: bool,
}

/// A model of some family, with its config read and checked.
pub trait Family {
    /// Its sizes.
    fn shape(&self) -> Shape;

    /// Its plan. `tied` overrides the config, which stored weights can contradict.
    fn plan(&self, tied: bool) -> Plan;

    /// The start of every name but the output layer's. Some checkpoints leave it out.
    fn prefix(&self) -> &'static str;

    /// Where `weight` is in a safetensors file.
    fn binding(&self, weight: &Weight) -> Binding {
        Binding::as_is(weight)
    }

    /// Whether checkpoints may hold this tensor although nothing reads it.
    fn is_spare(&self, tensor: &str) -> bool;
}

/// The model that a `config.json` describes.
pub fn family(config: &Config) -> Result<Box<dyn Family>, Error> {
    let model_type = config.required("model_type", Config::text)?;
    let known = FAMILIES.iter().find(|(name, _)| *name == model_type);
    let (_, read) = known.ok_or_else(|| Error::UnknownArchitecture(model_type.into()))?;
    if config.get("quantization_config").is_some() {
        return Err(config.problem("quantization_config", "is not supported; use the model's unquantised weights"));
    }
    read(config)
}

/// Ends a plan with the output layer.
fn finish_with_logits(mut net: Builder, x: Value, table: WeightId, vocabulary: usize, tied: bool) -> Plan {
    let logits = if tied { net.tied_linear(table, x) } else { net.linear("lm_head", x, vocabulary, Bias::Without) };
    net.finish(logits)
}
