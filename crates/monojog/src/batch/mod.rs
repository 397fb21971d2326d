//! Answering a file of prompts: many at a time, in order, and from where a killed run left off.

mod results;
mod row;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::path::Path;

use monojog_text::ChatTemplate;
use results::Results;
use row::Job;
use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::rows::{self, Place, Row};
use crate::{Error, GenerateOptions, Kind, Message, Model, Prompt};

/// The rows that are generated at once, and those that may wait, done, behind a slow one.
const RUNNING_ROWS: usize = 64;
const OPEN_ROWS: usize = 4096;

/// How to answer rows that do not say.
#[derive(Clone, Debug, Default)]
pub struct BatchOptions {
    /// A row's own fields override these.
    pub generate: GenerateOptions,
    /// Continues each prompt as it is, without the chat template.
    pub raw: bool,
    /// A system message before each prompt.
    pub system: Option<String>,
}

/// How far a batch has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BatchProgress {
    /// In the file.
    pub rows: usize,
    /// Those whose results are written.
    pub done: usize,
    /// Those of them that an earlier run wrote.
    pub resumed: usize,
    /// Those of them that are errors.
    pub failed: usize,
    /// Those of them whose prompts were cut, or could not be spelled.
    pub warned: usize,
    /// Generated in this run.
    pub completion_tokens: usize,
}

impl BatchProgress {
    /// Counts a line of the results.
    fn add(&mut self, result: &serde_json::Value) {
        self.done += 1;
        self.failed += usize::from(row::is_failure(result));
        self.warned += usize::from(!result["warnings"].is_null());
    }
}

/// Gives each row of any kind of file to `sink`. A line of plain text is a prompt.
fn read<'file>(input: &'file Path, sink: &mut dyn FnMut(Place<'file>, Row) -> Result<(), Error>) -> Result<(), Error> {
    let Some(plain) = rows::read(input, &row::HEADER, sink)? else { return Ok(()) };
    rows::for_each_line(plain, input, &mut |place, line| {
        sink(place, line.map(|line| [("prompt".into(), line.into())].into_iter().collect()))
    })
}

impl Model {
    /// Writes a line of JSON to `output` for each row of `input`, which is JSON Lines (OpenAI's batch format too), CSV or
    /// plain lines. A bad row gets its own error. If `output` is from a run with the same input, model and options, it is
    /// carried on. `on_progress` is told after each step, and can stop it.
    pub fn batch(
        &self,
        input: &Path,
        output: &Path,
        options: &BatchOptions,
        mut on_progress: impl FnMut(BatchProgress) -> ControlFlow<()>,
    ) -> Result<BatchProgress, Error> {
        options.generate.check()?;
        Error::unless(options.generate.logprobs.is_none() && !options.generate.prompt_logprobs, || {
            "log-probabilities are asked for in each row, in OpenAI's batch format".into()
        })?;
        self.check_kind("generate", &[Kind::Decoder, Kind::EncoderDecoder])?;
        Error::unless(options.system.is_none() || (!options.raw && self.has_chat_template()), || {
            "a system message needs a chat template".into()
        })?;
        Error::unless(input.is_file() || !input.exists(), || {
            format!("{} is not a file; a batch is read again when it is resumed", input.display())
        })?;
        let (mut rows, mut hash) = (0, Xxh3::new());
        read(input, &mut |place, row| {
            rows += 1;
            hash.update(serde_json::json!([place.line, row.ok()]).to_string().as_bytes());
            Ok(())
        })?;
        Error::unless(rows > 0, || format!("{} has no prompts", input.display()))?;
        // Options that every row would fail on are refused now.
        let greeting = [Message::user("Hello")];
        let probe =
            if self.has_chat_template() && !options.raw { Prompt::Chat(&greeting) } else { Prompt::Tokens(&[0]) };
        if let Err(refusal) = self.stream(probe, &options.generate)
            && !matches!(refusal, Error::PromptTooLong { .. })
        {
            return Err(refusal);
        }
        // The logits of two tokens stand for the weights and the number formats, and a text for the tokenizer.
        let logits = self.logits(&[0, self.info.vocabulary as u32 - 1])?;
        let (template, ids) = (self.template().ok().map(ChatTemplate::source), self.encode("Hello, বিশ্ব 123").ok());
        let model = xxh3_64(
            &[bytemuck::cast_slice(&logits), format!("{:?}", (template, ids, &self.defaults)).as_bytes()].concat(),
        );
        let mut results =
            Results::open(output, [hash.digest(), xxh3_64(format!("{options:?}").as_bytes()), model], rows)?;

        let (mut jobs, mut skipped) = (VecDeque::<Job>::new(), 0);
        let mut advance = |jobs: &mut VecDeque<Job>, results: &mut Results| {
            self.step();
            jobs.iter_mut().for_each(|job| job.collect(self));
            while let Some(job) = jobs.pop_front_if(|job| !job.is_running()) {
                results.append(job.finish())?;
            }
            results.flush()?;
            if on_progress(results.progress).is_break() { Err(Error::Interrupted) } else { Ok(()) }
        };
        let is_table = rows::kind(input) == Some(rows::Kind::Table);
        read(input, &mut |place, row| {
            if results.has(skipped, place.line)? {
                skipped += 1;
                return Ok(());
            }
            jobs.push_back(Job::start(self, options, place, row, is_table));
            while jobs.len() >= OPEN_ROWS || jobs.iter().filter(|job| job.is_running()).count() >= RUNNING_ROWS {
                advance(&mut jobs, &mut results)?;
            }
            Ok(())
        })?;
        while !jobs.is_empty() {
            advance(&mut jobs, &mut results)?;
        }
        results.finish()
    }
}
