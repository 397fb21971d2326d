//! `monojog eval`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use monojog::EvalOptions;

use crate::model::ModelArguments;
use crate::{input, terminal};

#[derive(Args)]
pub struct Arguments {
    /// The text to predict; - is standard input
    file: PathBuf,
    /// Also compare with this model, run in f32 and without --quant or --kv-cache
    #[arg(long, value_name = "MODEL")]
    against: Option<String>,
    /// Read the text in windows of N tokens [default: 1024]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let (text, model) = (input::file(&arguments.file)?, arguments.model.load(false)?);
    let reference = arguments.against.as_deref().map(|name| arguments.model.load_reference(name)).transpose()?;
    let options = EvalOptions { context: arguments.context, against: reference.as_ref() };
    let found = terminal::with_progress(|progress| {
        model.eval(&text, options, |done, total| {
            progress(done, total);
            ControlFlow::Continue(())
        })
    })?;
    if arguments.json {
        return terminal::print_json(&found);
    }
    let mut table = vec![
        ("Tokens", format!("{}, in windows of {}", found.tokens, found.context)),
        ("Perplexity", format!("{:.3}", found.perplexity)),
        ("Bits per byte", format!("{:.4}", found.bits_per_byte)),
    ];
    table.extend(found.kl.map(|kl| ("KL divergence", format!("{kl:.6} nats per token"))));
    table.extend(found.top1.map(|share| ("Same top token", format!("{:.2}%", 100.0 * share))));
    terminal::print_table(&table)
}
