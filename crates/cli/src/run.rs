//! `monojog run`.

use std::io::{self, IsTerminal};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use monojog::{FinishReason, GenerateOptions, Message, Model, Prompt, Reply};

use crate::model::ModelArguments;
use crate::{chat, input, terminal};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// What to reply to. Piped input follows it, after a blank line
    prompt: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Instructions that go before the conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Print one JSON object when the reply is whole
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    generation: GenerationArguments,
    #[command(flatten)]
    model: ModelArguments,
}

#[derive(Args)]
#[command(next_help_heading = "Generation (the defaults are the model's own)")]
struct GenerationArguments {
    /// The most tokens in a reply [default: until it ends, or fills the context]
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
    /// Makes sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Carry on past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Do not guess tokens that repeat earlier text; the reply is the same either way
    #[arg(long)]
    no_speculation: bool,
}

impl GenerationArguments {
    fn options(&self) -> GenerateOptions {
        let &Self {
            max_tokens,
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            seed,
            ref stop,
            ignore_eos,
            no_speculation,
        } = self;
        GenerateOptions {
            max_tokens,
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            seed,
            stop: stop.clone(),
            ignore_eos,
            no_speculation,
        }
    }
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let interactive = arguments.prompt.is_none() && io::stdin().is_terminal();
    ensure!(!(interactive && arguments.json), "--json needs a prompt or piped input");
    let parts = [arguments.prompt.clone(), input::piped()?];
    let text = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n");
    ensure!(interactive || !text.is_empty(), "the prompt is empty; give one as an argument, or pipe it in");

    let options = arguments.generation.options();
    options.check()?;
    // A chat loads in full, since its user is still typing.
    let model = arguments.model.load(!interactive)?;
    let raw = arguments.raw || !model.has_chat_template();
    ensure!(!raw || arguments.system.is_none(), "--system needs a chat template, and the model has none");
    if raw && !arguments.raw {
        terminal::note("The model has no chat template, so it continues the text, as with --raw.");
    }
    let mut messages: Vec<Message> = arguments.system.iter().map(Message::system).collect();
    if interactive {
        return chat::main(&model, &options, messages, raw);
    }
    messages.push(Message::user(&text));
    let prompt = if raw { Prompt::Text(&text) } else { Prompt::Chat(&messages) };
    if arguments.json {
        return terminal::print_json(&model.generate(prompt, &options)?);
    }
    print_reply(&model, prompt, &options, || false).map(drop)
}

/// Streams a reply to standard output until it ends or is `interrupted`, and returns as much as there was.
pub fn print_reply(
    model: &Model,
    prompt: Prompt<'_>,
    options: &GenerateOptions,
    interrupted: impl Fn() -> bool,
) -> Result<Reply> {
    let (start, mut first_token) = (Instant::now(), None);
    let mut stream = model.stream(prompt, options)?;
    while !stream.is_finished() && !interrupted() {
        if let Some(piece) = stream.advance()? {
            first_token.get_or_insert_with(Instant::now);
            terminal::print(&piece.text)?;
        }
    }
    terminal::print("\n")?;

    let (reply, context) = (stream.so_far(), model.info().context);
    if reply.finish_reason == FinishReason::Length && reply.prompt_tokens + reply.tokens.len() == context {
        terminal::note(&format!("The reply stopped because the context of {context} tokens is full."));
    }
    if let Some(first_token) = first_token.filter(|_| io::stderr().is_terminal()) {
        let (prefill, tokens) = ((first_token - start).as_secs_f64(), reply.tokens.len());
        let rate = (tokens - 1) as f64 / first_token.elapsed().as_secs_f64();
        terminal::note(&format!(
            "[{} prompt tokens in {prefill:.2} s; {tokens} tokens at {rate:.1} a second]",
            reply.prompt_tokens
        ));
    }
    Ok(reply.clone())
}
