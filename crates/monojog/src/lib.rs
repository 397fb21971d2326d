//! Runs and [trains](train()) transformer models on a CPU or a GPU: fast, with the reference's answers, and with the same bits every time.
//!
//! A [`Model`] comes from a Hugging Face id, a folder or a GGUF file. It can be shared between threads, and whatever
//! they ask of it at the same time is computed together.
//!
//! ```no_run
//! use monojog::{GenerateOptions, LoadOptions, Message, Model, Prompt};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-360M-Instruct", &LoadOptions::default())?;
//!
//! // A chat reply, through the model's template.
//! let reply = model.chat(&[Message::user("Why is the sky blue?")], &GenerateOptions::default())?;
//! println!("{}", reply.text);
//!
//! // A seeded continuation of raw text, streamed.
//! let options = GenerateOptions { max_tokens: Some(64), temperature: Some(0.8), seed: Some(1), ..Default::default() };
//! for piece in model.stream("Once upon a time", &options)? {
//!     print!("{}", piece?.text);
//! }
//!
//! // Several prompts at once, each with the reply that it would get alone.
//! let replies = model.generate_batch(&[Prompt::Text("One,"), Prompt::Text("এক,")], &options)?;
//! assert_eq!(replies.len(), 2);
//!
//! // The logits of every position.
//! let ids = model.encode("আমি ভাত খাই")?;
//! assert_eq!(model.logits(&ids)?.len(), ids.len() * model.info().vocabulary);
//! # Ok::<(), monojog::Error>(())
//! ```

#![forbid(unsafe_code)]

mod batch;
mod bench;
mod convert;
mod embed;
mod error;
mod eval;
mod explain;
mod fill;
mod infer;
mod inspect;
mod load;
mod markup;
mod model;
pub mod openai;
mod parallel;
pub mod report;
mod rows;
mod save;
pub mod train;

pub use batch::{BatchOptions, BatchProgress};
pub use bench::{AttentionSpeed, Speed, Workload};
pub use convert::convert;
pub use embed::{DEFAULT_EMBEDDER, DEFAULT_RERANKER, EmbedOptions, Embeddings, Ranking, RerankOptions};
pub use error::Error;
pub use eval::{EvalOptions, Evaluation};
pub use explain::{Example, Explanation, NextToken, Walkthrough};
pub use fill::Filled;
pub use infer::{
    FinishReason, GenerateOptions, Logprobs, OwnedPrompt, Piece, Prompt, Reply, Stream, ToolCallPiece, ToolChoice,
};
pub use inspect::{Array, Grouped, InspectOptions, Inspection, Part, Selection, View};
pub use load::{Device, Dtype, GpuInfo, Info, Kind, KvCache, LoadOptions, cores, gpus};
pub use model::Model;
pub use monojog_checkpoint::{Download, HubSettings, OnDownload, write_file};
pub use monojog_cpu::Ceilings;
pub use monojog_ops::{Quant, Traffic};
pub use monojog_text::{Grouping, Message, Passage, Tool, ToolCall, Unit};
pub use train::{TrainOptions, train};

/// What a program needs to write its own [`Architecture`](architecture::Architecture).
pub mod architecture {
    pub use monojog_models::{Architecture, Shape};
    pub use monojog_ops::{Activation, Attend, Bias, Builder, Heads, Mask, Plan, Rope, RopeScaling, Value, WeightId};
}

/// The model that the command line runs unless told otherwise.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
