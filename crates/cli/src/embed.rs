//! `monojog embed` and `monojog rerank`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use monojog::{Array, DEFAULT_EMBEDDER, DEFAULT_RERANKER, EmbedOptions, Error, Prompt, RerankOptions};
use serde::Serialize;

use crate::model::ModelArguments;
use crate::{input, terminal};

#[derive(Args)]
#[command(mut_arg("model", |model| model.default_value(DEFAULT_EMBEDDER)))]
pub struct EmbedArguments {
    /// A text on each line; - is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Write the vectors for NumPy, in place of a JSON list on each line
    #[arg(short, long, value_name = "FILE.npy", conflicts_with = "json")]
    output: Option<PathBuf>,
    /// Put one of the model's own prompts, such as query, before each text
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// Put this before each text
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name")]
    prompt: Option<String>,
    /// Cut texts that are too long, in place of refusing them
    #[arg(long)]
    truncate: bool,
    /// Keep only the first N numbers of each vector
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,
    /// Give each vector a length of 1, even if the model does not
    #[arg(long)]
    normalize: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

#[derive(Args)]
#[command(mut_arg("model", |model| model.default_value(DEFAULT_RERANKER)))]
pub struct RerankArguments {
    /// What the documents are to answer
    query: String,
    /// A document on each line; - is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Show only the N best
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Cut pairs that are too long, in place of refusing them
    #[arg(long)]
    truncate: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

const MOST_LINES: usize = 10_000_000;

/// The lines of a file that are not blank.
struct Lines<'a> {
    file: &'a Path,
    numbers: Vec<usize>,
    texts: Vec<&'a str>,
}

impl<'a> Lines<'a> {
    fn new(file: &'a Path, text: &'a str) -> Result<Self> {
        let (numbers, texts): (Vec<_>, Vec<_>) =
            (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).take(MOST_LINES + 1).unzip();
        ensure!(texts.len() <= MOST_LINES, "{} is over the limit of {MOST_LINES} lines", file.display());
        ensure!(!texts.is_empty(), "{} has no text", file.display());
        if numbers[numbers.len() - 1] > numbers.len() {
            terminal::note("Blank lines are left out; --json gives the line of each result.");
        }
        Ok(Self { file, numbers, texts })
    }

    /// Shows a bar while `work` runs, and the line that an error is about.
    fn run<T>(
        &self,
        work: impl FnOnce(&mut dyn FnMut(usize, usize) -> ControlFlow<()>) -> Result<T, Error>,
    ) -> Result<T> {
        let outcome = terminal::with_progress(|progress| {
            work(&mut |done, total| {
                progress(done, total);
                ControlFlow::Continue(())
            })
        });
        outcome.map_err(|error| match error {
            Error::InInput { index, cause } => {
                let flag = if matches!(*cause, Error::InputTooLong { .. }) { " with --truncate" } else { "" };
                anyhow!("{}, line {}: {cause}{flag}", self.file.display(), self.numbers[index])
            }
            other => other.into(),
        })
    }

    fn print_json(&self, result: impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct WithLines<'a, T> {
            #[serde(flatten)]
            result: T,
            lines: &'a [usize],
        }
        terminal::print_json(&WithLines { result, lines: &self.numbers })
    }
}

pub fn embed(arguments: &EmbedArguments) -> Result<()> {
    let &EmbedArguments { truncate, dimensions, normalize, ref output, .. } = arguments;
    ensure!(output.as_deref().is_none_or(Array::is_npy), "the output is a NumPy array, so its name must end with .npy");
    output.iter().try_for_each(|path| terminal::check_folder(path))?;
    let text = input::file(&arguments.file)?;
    let (lines, model) = (Lines::new(&arguments.file, &text)?, arguments.model.load(false)?);
    let options = EmbedOptions {
        prompt_name: arguments.prompt_name.clone(),
        prompt: arguments.prompt.clone(),
        truncate,
        dimensions,
        normalize,
    };
    let texts: Vec<_> = lines.texts.iter().copied().map(Prompt::Text).collect();
    let found = lines.run(|progress| model.embed_with_progress(&texts, &options, progress))?;
    terminal::warn(&found.warnings);
    match output {
        Some(path) => {
            Ok(found.embeddings.save_npy(path).map(|()| terminal::note(&format!("Wrote {}", path.display())))?)
        }
        None if arguments.json => lines.print_json(&found),
        None => (0..texts.len()).try_for_each(|index| terminal::print_json(&found.embeddings.at(&[index]))),
    }
}

pub fn rerank(arguments: &RerankArguments) -> Result<()> {
    let text = input::file(&arguments.file)?;
    let (lines, model) = (Lines::new(&arguments.file, &text)?, arguments.model.load(false)?);
    let options = RerankOptions { truncate: arguments.truncate };
    let mut found =
        lines.run(|progress| model.rerank_with_progress(&arguments.query, &lines.texts, &options, progress))?;
    terminal::warn(&found.warnings);
    found.order.truncate(arguments.top.unwrap_or(usize::MAX));
    if arguments.json {
        return lines.print_json(&found);
    }
    terminal::print(
        &found
            .order
            .iter()
            .map(|&index| format!("{:.4}\t{}\n", found.scores[index], lines.texts[index]))
            .collect::<String>(),
    )
}
