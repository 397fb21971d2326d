//! `monojog batch`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use monojog::BatchOptions;

use crate::generation::GenerationArguments;
use crate::model::ModelArguments;
use crate::terminal;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// JSON Lines (OpenAI's batch format too), CSV, or a prompt on each line
    file: PathBuf,
    /// A line of JSON for each row. The same command carries on where a killed one left off
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Continue each prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Instructions that go before each prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Print the counts as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    generation: GenerationArguments,
    #[command(flatten)]
    model: ModelArguments,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let options = BatchOptions {
        generate: arguments.generation.options()?,
        raw: arguments.raw,
        system: arguments.system.clone(),
    };
    let model = arguments.model.load(false)?;
    let done = terminal::with_progress(|progress| {
        model.batch(&arguments.file, &arguments.output, &options, |so_far| {
            progress(so_far.done - so_far.resumed, so_far.rows - so_far.resumed);
            ControlFlow::Continue(())
        })
    })?;
    let earlier =
        if done.resumed > 0 { format!(", {} of them from an earlier run", done.resumed) } else { String::new() };
    terminal::note(&format!("Wrote {} results to {}{earlier}", done.done, arguments.output.display()));
    if done.failed > 0 {
        terminal::note(&format!("warning: {} of the rows failed; each of their results has an \"error\"", done.failed));
    }
    if done.warned > 0 {
        terminal::note(&format!(
            "warning: the model did not see all of {} of the prompts; see their results' \"warnings\"",
            done.warned
        ));
    }
    if arguments.json { terminal::print_json(&done) } else { Ok(()) }
}
