//! A request for completions, checked.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::fields::{Fields, wrong};
use crate::{Error, GenerateOptions, OwnedPrompt, Tool, ToolChoice};

/// The most replies to one request: `n` for each prompt.
const MOST_CHOICES: usize = 128;
/// `max_tokens` for a completion that does not say.
const COMPLETION_TOKENS: usize = 16;

/// Which kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// `/v1/chat/completions`.
    Chat,
    /// `/v1/completions`.
    Completions,
}

impl Endpoint {
    /// Its path.
    pub const fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
        }
    }
}

/// A request whose fields are all understood.
pub struct Request {
    pub(super) endpoint: Endpoint,
    pub(super) prompts: Vec<OwnedPrompt>,
    pub(super) options: GenerateOptions,
    pub(super) n: usize,
    pub(super) echo: bool,
    /// Whether `max_tokens` is 0, which only scores the prompt.
    pub(super) is_silent: bool,
    pub(super) include_usage: bool,
    /// Whether the answer comes in chunks.
    pub stream: bool,
}

impl Request {
    /// What `body` leaves out is as in `defaults`. Its `model` is for the caller to look at.
    pub fn new(endpoint: Endpoint, body: Map<String, Value>, defaults: &GenerateOptions) -> Result<Self, Error> {
        let (mut fields, mut options) = (Fields(body), defaults.clone());
        take_sampling(&mut fields, &mut options)?;
        let (n, mut echo) = (fields.count("n")?.unwrap_or(1), false);
        let prompts = match endpoint {
            Endpoint::Chat => {
                options.max_tokens = fields.count("max_completion_tokens")?.or(options.max_tokens);
                options.logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs")?) {
                    (Some(true), top) => Some(top.unwrap_or(0)),
                    (_, Some(1..)) => return Err(wrong("top_logprobs", "it needs logprobs to be true")),
                    _ => None,
                };
                take_tools(&mut fields, &mut options)?;
                take_thinking(&mut fields, &mut options)?;
                vec![fields.conversation()?.ok_or_else(|| wrong("messages", "it is missing"))?]
            }
            Endpoint::Completions => {
                (options.logprobs, echo) = (fields.count("logprobs")?, fields.flag("echo")?.unwrap_or(false));
                options.max_tokens.get_or_insert(COMPLETION_TOKENS);
                options.thinking = None;
                options.prompt_logprobs = echo && options.logprobs.is_some();
                if fields.count("best_of")?.is_some_and(|count| count != n) {
                    return Err(wrong("best_of", "it is supported only where it equals n"));
                }
                fields.prompts("prompt")?.ok_or_else(|| wrong("prompt", "it is missing"))?
            }
        };
        if !(1..=MOST_CHOICES).contains(&n.saturating_mul(prompts.len())) {
            return Err(wrong("n", format!("n times the number of prompts must be from 1 to {MOST_CHOICES}")));
        }
        let is_silent = echo && options.max_tokens == Some(0);
        options.max_tokens = options.max_tokens.map(|count| count + usize::from(is_silent));
        let stream = fields.flag("stream")?.unwrap_or(false);
        let mut stream_options = Fields(fields.take("stream_options", "an object")?.unwrap_or_default());
        let include_usage = stream_options.flag("include_usage")?.unwrap_or(false);
        fields.finish()?;
        options.check()?;
        Ok(Self { endpoint, prompts, options, n, echo, is_silent, include_usage, stream })
    }

    /// How many replies it asks for.
    pub fn choices(&self) -> usize {
        self.n * self.prompts.len()
    }

    /// Whether a field of this name says how to sample, in either kind of request.
    pub(crate) fn is_sampling_field(name: &str) -> bool {
        let mut fields = Fields(Map::from_iter([(name.into(), Value::Null)]));
        take_sampling(&mut fields, &mut GenerateOptions::default()).is_ok() && fields.0.is_empty()
    }
}

fn take_sampling(fields: &mut Fields, options: &mut GenerateOptions) -> Result<(), Error> {
    for (field, option) in [
        ("temperature", &mut options.temperature),
        ("top_p", &mut options.top_p),
        ("min_p", &mut options.min_p),
        ("presence_penalty", &mut options.presence_penalty),
        ("frequency_penalty", &mut options.frequency_penalty),
        ("repetition_penalty", &mut options.repetition_penalty),
    ] {
        *option = fields.take(field, "a number")?.or(*option);
    }
    // Other servers take -1 for no limit.
    for (field, option, unlimited) in
        [("max_tokens", &mut options.max_tokens, usize::MAX), ("top_k", &mut options.top_k, 0)]
    {
        let read = |count: i64| {
            if count == -1 {
                Ok(unlimited)
            } else {
                usize::try_from(count).map_err(|_| wrong(field, "it cannot be negative"))
            }
        };
        *option = fields.take(field, "a whole number")?.map(read).transpose()?.or(*option);
    }
    options.seed =
        fields.take::<i128>("seed", "a whole number of up to 64 bits")?.map(|seed| seed as u64).or(options.seed);
    options.ignore_eos = fields.flag("ignore_eos")?.unwrap_or(options.ignore_eos);
    options.truncate = fields.flag("truncate")?.unwrap_or(options.truncate);
    options.num_beams = fields.count("num_beams")?.or(options.num_beams);
    match fields.take_any("stop") {
        Some(Value::String(stop)) => options.stop = Some(vec![stop]),
        Some(stops) => {
            options.stop =
                serde_json::from_value(stops).map_err(|_| wrong("stop", "it must be a string or a list of them"))?
        }
        None => {}
    }
    if let Some(bias) = fields.take::<BTreeMap<u32, f32>>("logit_bias", "an object of token ids and numbers")? {
        options.logit_bias = bias.into_iter().collect();
    }
    if let Some(format) = fields.take_any("response_format") {
        let missing = || wrong("response_format", "json_schema must have a schema");
        options.schema = match format["type"].as_str() {
            Some("text") => None,
            Some("json_object") => Some(format.get("schema").cloned().unwrap_or_else(|| json!({ "type": "object" }))),
            Some("json_schema") => Some(format["json_schema"].get("schema").ok_or_else(missing)?.clone()),
            _ => return Err(wrong("response_format", "its type must be text, json_object or json_schema")),
        };
    }
    Ok(())
}

/// A model reasons or does not; it has no levels of effort.
fn take_thinking(fields: &mut Fields, options: &mut GenerateOptions) -> Result<(), Error> {
    let mut keywords = Fields(fields.take("chat_template_kwargs", "an object")?.unwrap_or_default());
    options.thinking = match fields.take::<String>("reasoning_effort", "a string")?.as_deref() {
        None => keywords.flag("enable_thinking")?.or(options.thinking),
        Some("none") => Some(false),
        Some(_) => return Err(wrong("reasoning_effort", "it must be none, or be left out")),
    };
    keywords.finish()
}

fn take_tools(fields: &mut Fields, options: &mut GenerateOptions) -> Result<(), Error> {
    if let Some(tools) = fields.list("tools", Tool::from_json)? {
        options.tools = tools;
    }
    options.single_call = fields.flag("parallel_tool_calls")?.map_or(options.single_call, |many| !many);
    if let Some(choice) = fields.take_any("tool_choice") {
        options.tool_choice = match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some(word @ ("auto" | "none" | "required")), _) => word.into(),
            (_, Some(name)) => ToolChoice::Named(name.into()),
            _ => return Err(wrong("tool_choice", "it must be auto, none, required, or a function with a name")),
        };
    }
    Ok(())
}
