//! Model families. Each is one file that reads its config, writes its plan, and says how its weights are stored.

#![forbid(unsafe_code)]

mod binding;
mod config;
mod decoder;
mod encoder;
mod families;
pub mod gguf;
mod new;
mod own;
mod positions;
mod rope;

pub use binding::{Binding, Naming, Order, bind, output_names};
pub use config::Config;
pub use families::text_half;
use families::{FAMILIES, GGUF_FAMILIES};
use monojog_ops::{Attend, Bias, Builder, Heads, Plan, Value, Weight, WeightId};
pub use new::{Blocks, unknown_to_transformers};
pub use own::Architecture;
pub use positions::Position;

/// The output layer's weight, where it is not the embedding table.
const OUTPUT_WEIGHT: &str = "lm_head.weight";

/// The `quant_method` in the config of a model that has been saved quantised.
pub const QUANT_METHOD: &str = "monojog";

/// Why a config or a set of tensors is not a model that can run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum Error {
    #[error("the architecture {0:?} is not supported; these are: {known}", known = Vec::from_iter(FAMILIES.iter().map(|family| family.0)).join(", "))]
    UnknownArchitecture(String),
    #[error("the architecture {0:?} is not supported in a GGUF file; these are: {known}", known = Vec::from_iter(GGUF_FAMILIES.iter().map(|family| family.0)).join(", "))]
    UnknownGgufArchitecture(String),
    #[error(
        "the model has a program's own architecture, {0:?}; load it from that program, with `LoadOptions::architecture`"
    )]
    OwnArchitecture(String),
    #[error("{file}: {key} {problem}")]
    Config { file: &'static str, key: String, problem: String },
    #[error("the weights lack {0}, which the config implies")]
    MissingTensor(String),
    #[error("the weights hold {0:?}, which is no part of the model that the config describes")]
    UnusedTensor(String),
    #[error("{name} has the shape {stored:?}, but the config implies {expected:?}")]
    WrongShape { name: String, stored: Vec<usize>, expected: Vec<usize> },
}

/// The sizes that every language model has. With an encoder and a decoder, they are the decoder's.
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

/// A model's output layer, as its stored weights have it. They can contradict the config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// The embedding table.
    Tied,
    /// A matrix of its own.
    Own,
    /// There is none, and the model only embeds.
    None,
}

impl Output {
    fn logits(self, net: &mut Builder, x: Value, (table, vocabulary): (WeightId, usize), bias: Bias) -> Value {
        match self {
            Self::Tied => net.tied_linear_with("lm_head", table, x, bias),
            Self::Own => net.linear("lm_head", x, vocabulary, bias),
            Self::None => x,
        }
    }
}

impl Shape {
    /// The output layer that the config claims.
    pub fn output(self) -> Output {
        if self.tied { Output::Tied } else { Output::Own }
    }
}

/// A model of some family, with its config read and checked.
pub trait Family {
    /// Its sizes.
    fn shape(&self) -> Shape;

    /// How many scores it gives a text in place of logits, if it is a classifier.
    fn labels(&self) -> Option<usize> {
        None
    }

    /// Its plan, whose first weight is the embedding table.
    fn plan(&self, output: Output) -> Plan;

    /// The start of every name but the output layer's. Some checkpoints leave it out.
    fn prefix(&self) -> &'static str {
        ""
    }

    /// Where `weight` is in a safetensors file.
    fn binding(&self, weight: &Weight) -> Binding {
        Binding::as_is(weight)
    }

    /// Where else it may be in one.
    fn other_binding(&self, _weight: &Weight) -> Option<Binding> {
        None
    }

    /// What else such a file may call a tensor.
    fn other_names(&self, _tensor: &str) -> Vec<String> {
        Vec::new()
    }

    /// What PEFT calls the layer that such a file calls `layer`.
    fn module(&self, layer: &str) -> String {
        layer.into()
    }

    /// Where `weight` is in a GGUF file.
    fn gguf_binding(&self, weight: &Weight) -> Binding {
        Binding::as_is(weight)
    }

    /// Whether checkpoints may leave this weight out, which then is zeros.
    fn may_lack(&self, _weight: &Weight) -> bool {
        false
    }

    /// Whether checkpoints may hold this tensor although nothing reads it.
    fn is_spare(&self, _tensor: &str) -> bool {
        false
    }
}

/// The model that a `config.json` describes, which may have a program's `own` architecture.
pub fn family(config: &Config, own: Option<Architecture>) -> Result<Box<dyn Family>, Error> {
    let model_type = config.required("model_type", Config::text)?;
    let known =
        FAMILIES.iter().find(|(name, _)| *name == model_type.strip_prefix(new::TYPE_PREFIX).unwrap_or(model_type));
    if known.is_none() && model_type != own::OWN_TYPE {
        return Err(Error::UnknownArchitecture(format!("{model_type:.80}")));
    }
    new::check_version(config)?;
    if config.get("quantization_config").is_some_and(|quantisation| quantisation["quant_method"] != QUANT_METHOD) {
        return Err(config
            .problem("quantization_config", "is not supported; use the model's unquantised weights, or a GGUF file"));
    }
    let family = known.map_or_else(|| own::read(config, own), |(_, read)| read(config))?;
    match config.class().filter(|class| class.ends_with("ForSequenceClassification") && family.labels().is_none()) {
        Some(class) => {
            Err(config.problem("architectures", format!("is {class:.80}, but only an encoder can be a classifier")))
        }
        None => Ok(family),
    }
}

/// Attention from the rows of `x` to those that are `seen`, between its four linear layers.
fn attention_layer(
    net: &mut Builder,
    [query, key, value, output]: [&str; 4],
    [x, seen]: [Value; 2],
    attend: Attend,
    bias: Bias,
) -> Value {
    let inputs = [(query, x), (key, seen), (value, seen)]
        .map(|(name, input)| net.linear(name, input, attend.heads.query * attend.heads.size, bias));
    let mixed = net.attention(inputs, attend);
    net.linear(output, mixed, net.width(x), bias)
}
