//! One file for each `model_type`.

mod bart;
mod bert;
mod distilbert;
mod gemma;
mod gemma2;
mod gemma3;
mod gpt2;
mod gpt_neox;
mod llama;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod roberta;
mod smollm3;
mod t5;

pub use gemma3::text_half;
use serde_json::Value;

use crate::gguf::Header;
use crate::{Config, Error, Family, decoder};

type Reader = fn(&Config) -> Result<Box<dyn Family>, Error>;

/// Gives the keys of a config that are its family's own.
type GgufReader = fn(&Header<'_>) -> Result<Value, Error>;

/// By `model_type`.
pub const FAMILIES: &[(&str, Reader)] = &[
    ("bart", bart::read),
    ("bert", bert::read),
    ("distilbert", distilbert::read),
    ("gemma", gemma::read),
    ("gemma2", gemma2::read),
    ("gemma3", gemma3::read_multimodal),
    ("gemma3_text", gemma3::read),
    ("gpt2", gpt2::read),
    ("gpt_neox", gpt_neox::read),
    ("llama", llama::read),
    ("mistral", mistral::read),
    ("mixtral", mixtral::read),
    ("phi3", phi3::read),
    ("qwen2", qwen2::read),
    ("qwen3", qwen3::read),
    ("qwen3_moe", qwen3_moe::read),
    ("roberta", roberta::read),
    ("smollm3", smollm3::read),
    ("t5", t5::read),
    ("xlm-roberta", roberta::read),
];

/// By llama.cpp's name, with the `model_type` that it stands for.
pub const GGUF_FAMILIES: &[(&str, &str, GgufReader)] = &[
    ("gemma", "gemma", decoder::from_gguf),
    ("gemma2", "gemma2", gemma2::from_gguf),
    ("gemma3", "gemma3_text", gemma3::from_gguf),
    ("gpt2", "gpt2", gpt2::from_gguf),
    ("gptneox", "gpt_neox", gpt_neox::from_gguf),
    ("llama", "llama", llama::from_gguf),
    ("phi3", "phi3", phi3::from_gguf),
    ("qwen2", "qwen2", decoder::from_gguf),
    ("qwen3", "qwen3", decoder::from_gguf),
    ("qwen3moe", "qwen3_moe", qwen3_moe::from_gguf),
    ("smollm3", "smollm3", decoder::from_gguf),
];
