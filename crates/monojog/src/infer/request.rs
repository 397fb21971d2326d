//! What a caller asks for, and what comes back.

use monojog_text::Message;
use serde::Serialize;

use crate::Error;

const MOST_STOP_STRINGS: usize = 256;
const LONGEST_STOP_STRING: usize = 4096;

/// What to reply to.
#[derive(Clone, Copy, Debug)]
pub enum Prompt<'a> {
    /// Text to continue.
    Text(&'a str),
    /// Token ids to continue.
    Tokens(&'a [u32]),
    /// A conversation, put through the model's chat template.
    Chat(&'a [Message]),
}

macro_rules! prompt_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl<'a> From<&'a $source> for Prompt<'a> {
            fn from(source: &'a $source) -> Self {
                Self::$variant(source)
            }
        }
    )*};
}
prompt_from!(str => Text, String => Text, [u32] => Tokens, Vec<u32> => Tokens, [Message] => Chat, Vec<Message> => Chat);

/// How to generate. What is left out comes from the model's `generation_config.json`.
///
/// The steps apply in this order: repetition penalty, temperature, top-k, top-p, min-p. A model that does not ask for
/// sampling is greedy, until a temperature or one of the three filters is given.
#[derive(Clone, Debug, Default)]
pub struct GenerateOptions {
    /// The most tokens in the reply. Without a limit it runs to an end token or the end of the context.
    pub max_tokens: Option<usize>,
    /// Divides the logits. 0 always picks the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest likeliest tokens whose probabilities reach this sum.
    pub top_p: Option<f32>,
    /// Drops tokens less likely than this share of the likeliest.
    pub min_p: Option<f32>,
    /// Above 1, makes each token of the prompt and the reply so far less likely.
    pub repetition_penalty: Option<f32>,
    /// Makes sampling repeatable. By default each request draws its own.
    pub seed: Option<u64>,
    /// The reply ends before the first of these: at most 256, of at most 4,096 bytes each.
    pub stop: Vec<String>,
    /// Carries on past end tokens.
    pub ignore_eos: bool,
    /// Stops the engine from guessing tokens that repeat earlier text and checking several at once. The reply is the same.
    pub no_speculation: bool,
}

impl GenerateOptions {
    /// Checks every option's range, as a request does, with no need of a model.
    pub fn check(&self) -> Result<(), Error> {
        super::Sampling::NEUTRAL.with(self)?;
        Error::unless(self.max_tokens != Some(0), || "max_tokens must be at least 1".into())?;
        let fits = |stop: &String| (1..=LONGEST_STOP_STRING).contains(&stop.len());
        Error::unless(self.stop.len() <= MOST_STOP_STRINGS && self.stop.iter().all(fits), || {
            format!("there can be at most {MOST_STOP_STRINGS} stop strings, each of 1 to {LONGEST_STOP_STRING} bytes")
        })
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// An end token or a stop string.
    Stop,
    /// `max_tokens`, or a full context.
    Length,
}

/// One token of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Its id.
    pub token: u32,
    /// The text that is now certain: whole characters, and no part of a stop string. It may be empty.
    pub text: String,
    /// Set on the last piece.
    pub finish_reason: Option<FinishReason>,
}

/// A whole reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Reply {
    /// Without special tokens, a stop string, or a last character that the reply ended inside of.
    pub text: String,
    /// The generated ids, a final end token included.
    pub tokens: Vec<u32>,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens came from the cache.
    pub cached_tokens: usize,
    /// Why it ended.
    pub finish_reason: FinishReason,
}
