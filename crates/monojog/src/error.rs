//! Everything that can go wrong.

use monojog_ops::Coding;

/// Why a model could not be loaded, or a request not answered. The message names the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files could not be found, fetched or read.
    #[error(transparent)]
    Files(#[from] monojog_checkpoint::Error),
    /// The files do not describe a model that can run.
    #[error(transparent)]
    Architecture(#[from] monojog_models::Error),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Text(#[from] monojog_text::Error),
    /// `MONOJOG_ISA` names no instruction set.
    #[error(transparent)]
    Level(#[from] monojog_cpu::LevelError),
    /// Attention refused its arguments.
    #[error(transparent)]
    Attention(#[from] monojog_cpu::attention::Error),
    /// The system refused memory, threads or a read.
    #[error(transparent)]
    System(#[from] std::io::Error),
    /// A tensor is stored in a type that cannot be computed with.
    #[error(
        "{name} is stored as {stored}; weights must be F32, F16 or BF16, or in GGUF also {}",
        Coding::ALL.iter().filter(|coding| !coding.is_rotated()).map(|coding| coding.name()).collect::<Vec<_>>().join(", ")
    )]
    TensorType {
        /// The tensor.
        name: String,
        /// Its type.
        stored: String,
    },
    /// The model does not fit in the memory that is free.
    #[error(
        "the model needs at least {} MB of memory, but {} MB are available; quantise it, choose a smaller one, or free some",
        needed / 1_000_000, available / 1_000_000
    )]
    OutOfMemory {
        /// In bytes.
        needed: usize,
        /// In bytes.
        available: usize,
    },
    /// Text was given to a model that has no tokenizer.
    #[error(
        "the model has no tokenizer.json, so it takes token ids only. transformers writes one from older files: \
         AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
    )]
    NoTokenizer,
    /// A conversation was given to a model that has no chat template.
    #[error("the model has no chat template, so it can only continue raw text")]
    NoChatTemplate,
    /// The prompt does not fit.
    #[error("the prompt has {tokens} tokens, but the context holds {context}, the reply included; shorten the prompt")]
    PromptTooLong {
        /// The prompt's length.
        tokens: usize,
        /// The most tokens in a sequence.
        context: usize,
    },
    /// An option or a prompt is out of range.
    #[error("{0}")]
    Invalid(String),
    /// A selection is more than memory, a page or a picture can hold.
    #[error("{0}")]
    TooLarge(String),
    /// The caller asked for the work to stop.
    #[error("interrupted")]
    Interrupted,
    /// The model's output is not a number.
    #[error("the model produced logits that are not finite, so its weights are probably corrupt")]
    NotFinite,
}

impl Error {
    /// Fails with `message` unless `holds`.
    pub(crate) fn unless(holds: bool, message: impl FnOnce() -> String) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::Invalid(message())) }
    }
}
