//! Text into tokens and back: tokenizers, chat templates, tool calls, grammars, streaming and stop strings.

#![forbid(unsafe_code)]

mod bulk;
mod calls;
mod contain;
mod conversation;
pub mod gguf;
mod grammar;
mod input;
mod learn;
mod message;
mod passage;
mod python_json;
mod reasoning;
mod stop;
mod stream;
mod template;
mod template_limits;
mod tokenizer;
mod tools;

pub use calls::{CallPiece, CallReader};
pub use grammar::{Form, Grammar};
pub use input::{FirstOfPair, Input, Limit};
pub use learn::{BYTE_ENTRIES, END_OF_TEXT, learn_tokenizer};
pub use message::{Message, ToolCall};
pub use passage::{Grouping, Passage, Unit, shorten};
pub use reasoning::Reasoning;
pub use stop::StopStrings;
pub use stream::TextStream;
pub use template::{ChatTemplate, TemplateSources};
pub use tokenizer::Tokenizer;
pub use tools::{CallSyntax, Tool};

/// Why text could not be turned into tokens.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The tokenizer's file is not one.
    #[error("tokenizer.json is damaged: {0}")]
    TokenizerFile(String),
    /// A GGUF file's tokenizer cannot be rebuilt.
    #[error("the GGUF file's tokenizer cannot be used: {0}")]
    Gguf(String),
    /// The tokenizer failed on some text.
    #[error("the tokenizer cannot encode the text: {0}")]
    Encode(String),
    /// The chat template is malformed, or refused the conversation.
    #[error("the model's chat template failed: {0}")]
    Template(String),
    /// A JSON schema or a tool cannot be held to.
    #[error("the schema cannot be enforced: {0}")]
    Schema(String),
}
