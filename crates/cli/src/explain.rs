//! `monojog explain`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use monojog::Example;
use monojog::report::Block;
use serde::Serialize;

use crate::model::ModelArguments;
use crate::{input, report, terminal};

#[derive(Args)]
pub struct Arguments {
    /// A JSON file with x, wq, wk and wv, or with q, k and v, and perhaps tokens [default: a four-token example]
    file: Option<PathBuf>,
    /// Split the columns among this many heads
    #[arg(long, default_value_t = 1, value_name = "N")]
    heads: usize,
    /// Let every token see the later ones too
    #[arg(long)]
    no_causal: bool,
    /// Follow this text through a real model instead
    #[arg(long, conflicts_with_all = ["file", "heads", "no_causal"], allow_hyphen_values = true)]
    text: Option<String>,
    /// Write a page in place of the steps
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print one JSON object in place of the steps
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    if let Some(text) = &arguments.text {
        let walkthrough = arguments.model.load(true)?.explain(text)?;
        return show(arguments, &walkthrough, || walkthrough.html(), || walkthrough.report().to_vec());
    }
    ensure!(!arguments.model.is_given(), "a model is used only with --text");
    let example = match &arguments.file {
        Some(path) => Example::from_json(&input::file(path)?).with_context(|| path.display().to_string())?,
        None => Example::default(),
    };
    let explanation = example.explain(arguments.heads, !arguments.no_causal)?;
    show(arguments, &explanation, || explanation.html(), || explanation.report())
}

fn show(
    arguments: &Arguments,
    numbers: &impl Serialize,
    html: impl Fn() -> Result<String, monojog::Error>,
    blocks: impl Fn() -> Vec<Block>,
) -> Result<()> {
    if let Some(path) = &arguments.html {
        terminal::save(path, &html()?)?;
    }
    match (arguments.json, &arguments.html) {
        (true, _) => terminal::print_json(numbers),
        (false, None) => report::print(&blocks()),
        (false, Some(_)) => Ok(()),
    }
}
