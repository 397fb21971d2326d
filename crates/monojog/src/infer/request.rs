//! What a caller asks for, and what comes back.

use monojog_text::{Message, Tool, ToolCall};
use serde::Serialize;
use serde_json::Value;

use crate::Error;

const MOST_STOP_STRINGS: usize = 256;
const LONGEST_STOP_STRING: usize = 4096;
const MOST_LOGPROBS: usize = 20;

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

/// A [`Prompt`] that holds its own data.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the variants are those of `Prompt`")]
pub enum OwnedPrompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Vec<Message>),
}

impl OwnedPrompt {
    /// As requests take it.
    pub fn borrow(&self) -> Prompt<'_> {
        match self {
            Self::Text(text) => Prompt::Text(text),
            Self::Tokens(ids) => Prompt::Tokens(ids),
            Self::Chat(messages) => Prompt::Chat(messages),
        }
    }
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
/// The steps apply in this order: penalties, bias, schema, temperature, top-k, top-p, min-p. A model that does not ask
/// for sampling is greedy, until a temperature or one of the three filters is given.
#[derive(Clone, Debug, Default, PartialEq)]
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
    /// From -2 to 2: is taken from the logit of each token that the reply has so far.
    pub presence_penalty: Option<f32>,
    /// The same for each time that it has the token.
    pub frequency_penalty: Option<f32>,
    /// Token ids, each with what is added to its logit, from -100 to 100.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes sampling repeatable. By default each request draws its own.
    pub seed: Option<u64>,
    /// The reply ends before the first of these: at most 256, of at most 4,096 bytes each. They never cut a
    /// call, or JSON of a schema. The default is the model's.
    pub stop: Option<Vec<String>>,
    /// Searches with this many beams, from 1 to 32, in place of sampling. The reply then comes all at once.
    pub num_beams: Option<usize>,
    /// Whether a model that can reason before it answers does so.
    pub thinking: Option<bool>,
    /// Cuts a text that is too long for an encoder, in place of refusing it.
    pub truncate: bool,
    /// Carries on past end tokens.
    pub ignore_eos: bool,
    /// Stops the engine from guessing tokens that repeat earlier text and checking several at once. The reply is the same.
    pub no_speculation: bool,
    /// The reply is JSON of this schema, unless it is cut short. `{"type": "object"}` is any object.
    pub schema: Option<Value>,
    /// What a conversation's reply may call. The arguments of each call follow its tool's schema.
    pub tools: Vec<Tool>,
    /// Whether it does.
    pub tool_choice: ToolChoice,
    /// Allows at most one call.
    pub single_call: bool,
    /// Reports each token's log-probability, with those of this many of the likeliest, up to 20.
    pub logprobs: Option<usize>,
    /// Reports them for the prompt too, which then takes nothing from the cache.
    pub prompt_logprobs: bool,
}

/// Whether a reply calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// If the model wants to.
    #[default]
    Auto,
    /// Never. The model is still told of them.
    None,
    /// At least once.
    Required,
    /// This one, once.
    Named(String),
}

impl ToolChoice {
    pub(super) fn allows(&self, tool: &Tool) -> bool {
        !matches!(self, Self::None) && !matches!(self, Self::Named(name) if *name != tool.name)
    }
}

impl From<&str> for ToolChoice {
    /// `auto`, `none`, `required`, or a tool's name.
    fn from(choice: &str) -> Self {
        match choice {
            "auto" => Self::Auto,
            "none" => Self::None,
            "required" => Self::Required,
            name => Self::Named(name.into()),
        }
    }
}

impl GenerateOptions {
    /// Checks every option's range, as a request does, with no need of a model.
    pub fn check(&self) -> Result<(), Error> {
        super::Sampling::NEUTRAL.with(self)?;
        Error::unless(self.max_tokens != Some(0), || "max_tokens must be at least 1".into())?;
        let mut names: Vec<&String> = self.tools.iter().map(|tool| &tool.name).collect();
        names.sort_unstable();
        let may_call = self.tools.iter().any(|tool| self.tool_choice.allows(tool));
        let rules = [
            (
                self.num_beams.is_none_or(|count| (1..=super::MOST_BEAMS).contains(&count)),
                "num_beams must be from 1 to 32",
            ),
            (self.logit_bias.iter().all(|(_, bias)| bias.abs() <= 100.0), "logit_bias must be from -100 to 100"),
            (
                self.logprobs.is_none_or(|count| count <= MOST_LOGPROBS),
                "the log-probabilities of at most 20 tokens can be given at each place",
            ),
            (names.is_sorted_by(|a, b| a < b), "two tools have the same name"),
            (
                may_call || matches!(self.tool_choice, ToolChoice::Auto | ToolChoice::None),
                "tool_choice asks for a call, but tools has no such tool",
            ),
            (
                !self.ignore_eos || !(may_call || self.schema.is_some()),
                "a schema or a call has an end, so ignore_eos cannot go with it",
            ),
        ];
        rules.into_iter().try_for_each(|(holds, rule)| Error::unless(holds, || rule.into()))?;
        let fits = |stop: &String| (1..=LONGEST_STOP_STRING).contains(&stop.len());
        Error::unless(self.stop.iter().all(|stops| stops.len() <= MOST_STOP_STRINGS && stops.iter().all(fits)), || {
            format!("there can be at most {MOST_STOP_STRINGS} stop strings, each of 1 to {LONGEST_STOP_STRING} bytes")
        })
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// An end token, a stop string, or the end of a schema.
    Stop,
    /// `max_tokens`, or a full context.
    Length,
    /// Its last call is whole.
    ToolCalls,
}

/// How likely one token was, by the model's own logits: before any penalty, bias, schema or temperature.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// Its id.
    pub token: u32,
    /// In nats.
    pub logprob: f32,
    /// The likeliest tokens at its place, each with its log-probability, the likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// Part of a tool call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCallPiece {
    /// The call's place among those of the reply.
    pub index: usize,
    /// The call's id and its tool, in its first piece.
    pub id_and_name: Option<(String, String)>,
    /// More of the text of its arguments.
    pub arguments: String,
}

/// One token of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// Its id.
    pub token: u32,
    /// The text that is now certain: whole characters, and no part of a stop string. It may be empty.
    pub text: String,
    /// What it adds to the reasoning, which is no part of the text.
    pub reasoning: String,
    /// What it adds to the tool calls, which are no part of the text.
    pub tool_calls: Vec<ToolCallPiece>,
    /// If they were asked for.
    pub logprobs: Option<Logprobs>,
    /// Set on the last piece.
    pub finish_reason: Option<FinishReason>,
}

/// A whole reply.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Reply {
    /// Without special tokens, a stop string, or a last character that the reply ended inside of.
    pub text: String,
    /// What the model thought before it answered.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// The generated ids, a final end token included.
    pub tokens: Vec<u32>,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens came from the cache.
    pub cached_tokens: usize,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The calls that it makes. The last is not whole if the reply was cut short.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// For each of `tokens`, if they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Logprobs>,
    /// For each token of the prompt but the first, if they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_logprobs: Vec<Logprobs>,
    /// What was lost of an encoder's input on its way to tokens.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}
