//! The flags that say how to generate.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use monojog::{GenerateOptions, Tool};
use serde_json::Value;

use crate::input;

#[derive(Args)]
#[command(next_help_heading = "Generation (the defaults are the model's own)")]
pub struct SamplingArguments {
    /// The most tokens in a reply [default: the model's own limit, if it has one]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Randomness; 0 always picks the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Sample from the tokens at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, makes tokens that have appeared less likely
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f32>,
    /// From -2 to 2: taken from the logit of each token that the reply already has
    #[arg(long, value_name = "P")]
    presence_penalty: Option<f32>,
    /// The same, for each time that it has the token
    #[arg(long, value_name = "P")]
    frequency_penalty: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Option<Vec<String>>,
    /// Search with N beams in place of sampling; 1 turns the model's own search off
    #[arg(long, value_name = "N")]
    num_beams: Option<usize>,
    /// Whether a model that can reason before it answers does so
    #[arg(long, value_name = "true|false")]
    thinking: Option<bool>,
    /// Cut a prompt that is too long for an encoder, in place of refusing it
    #[arg(long)]
    truncate: bool,
    /// Carry on past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Do not guess tokens that repeat earlier text; the reply is the same either way
    #[arg(long)]
    no_speculation: bool,
}

impl SamplingArguments {
    pub fn options(&self) -> GenerateOptions {
        macro_rules! copied {
            ($($field:ident)*) => { GenerateOptions { $($field: self.$field,)* stop: self.stop.clone(), ..Default::default() } };
        }
        copied!(max_tokens temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty seed
            num_beams thinking truncate ignore_eos no_speculation)
    }
}

#[derive(Args)]
#[command(next_help_heading = "The reply's form")]
pub struct GenerationArguments {
    /// Reply with JSON of the schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// Reply with any JSON object
    #[arg(long, conflicts_with = "schema")]
    json_mode: bool,
    /// The tools that a reply may call: a JSON list, as in OpenAI's API
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    /// auto, none, required, or a tool's name [default: auto]
    #[arg(long, value_name = "CHOICE", requires = "tools")]
    tool_choice: Option<String>,
    #[command(flatten)]
    sampling: SamplingArguments,
}

fn json(path: &Path) -> Result<Value> {
    serde_json::from_str(&input::file(path)?).with_context(|| format!("{} is not JSON", path.display()))
}

fn tools(path: &Path) -> Result<Vec<Tool>> {
    let listed = json(path)?;
    let tools = listed.as_array().map_or(std::slice::from_ref(&listed), Vec::as_slice).iter().map(Tool::from_json);
    tools.collect::<Result<_, _>>().map_err(|problem| anyhow!("{}: {problem}", path.display()))
}

impl GenerationArguments {
    /// They have been checked.
    pub fn options(&self) -> Result<GenerateOptions> {
        let options = GenerateOptions {
            schema: self
                .schema
                .as_deref()
                .map(json)
                .transpose()?
                .or_else(|| self.json_mode.then(|| serde_json::json!({ "type": "object" }))),
            tools: self.tools.as_deref().map(tools).transpose()?.unwrap_or_default(),
            tool_choice: self.tool_choice.as_deref().map(Into::into).unwrap_or_default(),
            ..self.sampling.options()
        };
        options.check()?;
        Ok(options)
    }
}
