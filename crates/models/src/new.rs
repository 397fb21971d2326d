//! The config of a new model.

use std::str::FromStr;

use serde_json::{Map, Value, json};

use crate::own::{OWN_NAME, OWN_TYPE};
use crate::{Architecture, Config, Error, Position, Shape, positions, rope};

/// In the config of a model that transformers has no class for: the version of our description of it.
pub(crate) const VERSION_KEY: &str = "monojog_format_version";
const VERSION: usize = 1;
/// Starts the `model_type` of such a model, so that nothing else takes it for one that it knows.
pub(crate) const TYPE_PREFIX: &str = "monojog_";

/// What a new model is built from.
#[derive(Clone, Copy, Debug)]
pub enum Blocks {
    /// LayerNorm, a GELU feed-forward and biases. Its usual positions are learned.
    Gpt2,
    /// RMSNorm and a gated feed-forward. Its usual positions are rotary.
    Llama,
    /// A program's own.
    Own(Architecture),
}

impl FromStr for Blocks {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "gpt2" => Ok(Self::Gpt2),
            "llama" => Ok(Self::Llama),
            _ => Err(format!("is {name:?}, but must be gpt2 or llama")),
        }
    }
}

impl Blocks {
    /// The width inside a feed-forward layer that gives it about 8·width² weights.
    pub fn inner_width(self, width: usize) -> usize {
        if let Self::Llama = self { (width * 8 / 3).next_multiple_of(64) } else { 4 * width }
    }

    /// The `config.json` of a model of `shape`, with its usual positions unless others are given.
    pub fn config(self, shape: Shape, position: Option<Position>) -> Map<String, Value> {
        let Shape { layers, width, inner_width, heads, vocabulary, context, tied } = shape;
        let sizes = json!({
            "hidden_size": width, "intermediate_size": inner_width, "num_hidden_layers": layers,
            "num_attention_heads": heads.query, "num_key_value_heads": heads.kv, "head_dim": heads.size,
            "max_position_embeddings": context,
        });
        let (model_type, class, usual, mut config) = match self {
            Self::Gpt2 => {
                let config = json!({
                    "n_embd": width, "n_inner": inner_width, "n_layer": layers, "n_head": heads.query, "n_positions": context,
                    "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
                });
                ("gpt2", "GPT2LMHeadModel", Position::Learned, config)
            }
            Self::Llama | Self::Own(_) => ("llama", "LlamaForCausalLM", Position::Rope, sizes),
        };
        (config["vocab_size"], config["tie_word_embeddings"]) = (vocabulary.into(), tied.into());
        let kind = match (self, position.filter(|&position| position != usual)) {
            (Self::Own(Architecture { name, .. }), _) => {
                json!({ "model_type": OWN_TYPE, OWN_NAME: name, VERSION_KEY: VERSION })
            }
            (_, None) => json!({ "model_type": model_type, "architectures": [class] }),
            (_, Some(other)) => {
                json!({ "model_type": format!("{TYPE_PREFIX}{model_type}"), positions::KEY: other.to_string(), VERSION_KEY: VERSION })
            }
        };
        [kind, config]
            .iter()
            .filter_map(Value::as_object)
            .flatten()
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }
}

/// Why transformers would not run the model of `config` as we do, if it would not.
pub fn unknown_to_transformers(config: &Config) -> Option<&'static str> {
    if config.get(VERSION_KEY).is_some() {
        return Some(if config.get(positions::KEY).is_some() {
            "these blocks with these positions"
        } else {
            "this architecture"
        });
    }
    let factors = config.get("rope_parameters").and_then(|rope| rope.get(rope::FREQUENCY_FACTORS));
    factors.filter(|factors| !factors.is_null()).map(|_| "rotary frequencies that come from a GGUF file")
}

pub(crate) fn check_version(config: &Config) -> Result<(), Error> {
    match config.whole(VERSION_KEY, 1..=usize::MAX)? {
        Some(version) if version > VERSION => {
            Err(config.problem(VERSION_KEY, format!("is {version}, which needs a newer Monojog than this")))
        }
        _ => Ok(()),
    }
}
