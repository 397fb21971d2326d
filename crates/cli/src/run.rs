//! `monojog run`.

use std::io::{self, IsTerminal};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use monojog::{FinishReason, GenerateOptions, Kind, Message, Model, Prompt, Reply};

use crate::generation::GenerationArguments;
use crate::model::ModelArguments;
use crate::{chat, fill, input, terminal};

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

pub fn main(arguments: &Arguments) -> Result<()> {
    let interactive = arguments.prompt.is_none() && io::stdin().is_terminal();
    ensure!(!(interactive && arguments.json), "--json needs a prompt or piped input");
    let parts = [arguments.prompt.clone(), input::piped()?];
    let text = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n");
    ensure!(interactive || !text.is_empty(), "the prompt is empty; give one as an argument, or pipe it in");

    let options = arguments.generation.options()?;
    // A chat loads in full, since its user is still typing.
    let model = arguments.model.load(!interactive)?;
    let raw = arguments.raw || !model.has_chat_template();
    ensure!(!raw || arguments.system.is_none(), "--system needs a chat template, and the model has none");
    if raw && !arguments.raw && model.info().kind == Kind::Decoder {
        terminal::note("The model has no chat template, so it continues the text, as with --raw.");
    }
    let mut messages: Vec<Message> = arguments.system.iter().map(Message::system).collect();
    ensure!(
        !interactive || options.tools.is_empty(),
        "--tools needs a prompt or piped input, since a chat cannot run them"
    );
    if interactive {
        return chat::main(&model, &options, messages, raw);
    }
    if model.can_fill() {
        return fill::print(&model, &text, &options, arguments.json);
    }
    messages.push(Message::user(&text));
    let prompt = if raw { Prompt::Text(&text) } else { Prompt::Chat(&messages) };
    if arguments.json {
        return terminal::print_json(&model.generate(prompt, &options)?);
    }
    print_reply(&model, prompt, &options, || false).map(drop)
}

/// Streams a reply to standard output, and its reasoning to standard error, until it ends or is `interrupted`, and returns as much as there was.
pub fn print_reply(
    model: &Model,
    prompt: Prompt<'_>,
    options: &GenerateOptions,
    interrupted: impl Fn() -> bool,
) -> Result<Reply> {
    let (start, mut first_token, mut is_reasoning) = (Instant::now(), None, false);
    let mut stream = model.stream(prompt, options)?;
    terminal::warn(&stream.so_far().warnings);
    while !stream.is_finished() && !interrupted() {
        if let Some(piece) = stream.advance()? {
            first_token.get_or_insert_with(Instant::now);
            terminal::aside(&piece.reasoning);
            is_reasoning |= !piece.reasoning.is_empty();
            if is_reasoning && !(piece.text.is_empty() && piece.tool_calls.is_empty()) {
                is_reasoning = false;
                terminal::aside("\n\n");
            }
            terminal::print(&piece.text)?;
            for call in piece.tool_calls {
                call.id_and_name.iter().try_for_each(|(_, name)| {
                    terminal::print(&format!(
                        "{}{name} ",
                        if call.index > 0 || !stream.so_far().text.is_empty() { "\n" } else { "" }
                    ))
                })?;
                terminal::print(&call.arguments)?;
            }
        }
    }
    terminal::print("\n")?;

    let (reply, context) = (stream.so_far(), model.info().context);
    if reply.finish_reason == FinishReason::Length && reply.prompt_tokens + reply.tokens.len() == context {
        terminal::note(&format!("The reply stopped because the context of {context} tokens is full."));
    } else if reply.finish_reason == FinishReason::Length && options.max_tokens.is_none() {
        terminal::note(&format!(
            "The reply stopped at the model's usual {} tokens; --max-tokens allows more.",
            reply.tokens.len()
        ));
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
