//! Many short inputs: tokenised on every thread, checked before any is run, and run a few steps' worth at a time.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use monojog_ops::{Index, Op, Stage};
use monojog_text::{Input, Limit};

use super::Pipeline;
use crate::infer::{self, Event, MOST_SEQUENCES, Task, Ticket};
use crate::model::check_ids;
use crate::parallel::map_in_order;
use crate::{Error, Kind, Model, Prompt};

/// Fewer texts than this are tokenised sooner than a thread starts.
const TEXTS_PER_THREAD: usize = 16;
/// No more are submitted while this many tokens for each thread are, so that other requests get their turn.
const SUBMITTED_TOKENS: usize = 1024;

pub struct Read {
    pub inputs: Vec<Input>,
    pub tokens: usize,
    pub warnings: Vec<String>,
}

impl Model {
    /// Each of `texts` after `prompt`, or else as the second of a pair with `query` after `prompt`.
    pub(super) fn read_inputs(
        &self,
        pipeline: &Pipeline,
        (prompt, query): (&str, Option<&str>),
        texts: &[Prompt<'_>],
        truncate: bool,
    ) -> Result<Read, Error> {
        // Only a decoder needs the cache, which may hold less than its context.
        let limit =
            pipeline.limit.tokens.min(if self.info.kind == Kind::Decoder { self.info.context } else { usize::MAX });
        let cut = truncate.then_some(Limit { tokens: limit, ..pipeline.limit });
        let check_bytes = |bytes| if truncate { Ok(()) } else { self.check_bytes(bytes) };
        Error::unless(query.is_none() || pipeline.turns.is_none(), || {
            "a pair cannot go through a chat template".into()
        })?;
        let encode_query = |query| {
            let query = pipeline.prepare(prompt, query);
            check_bytes(query.len())?;
            Ok::<_, Error>((query.len(), self.tokenizer()?.encode_first(&query, cut)?))
        };
        let query = query.map(encode_query).transpose()?;
        let read = |index: usize| {
            let input = match (texts[index], &query) {
                (Prompt::Text(text), Some((query_bytes, query))) => {
                    let text = pipeline.prepare("", text);
                    check_bytes(query_bytes + text.len())?;
                    self.tokenizer()?.encode_pair(query, &text)?
                }
                (Prompt::Text(text), None) => {
                    let whole = pipeline.prepare(prompt, text);
                    check_bytes(whole.len())?;
                    match pipeline.turns {
                        None => self.tokenizer()?.encode_input(&whole, cut)?,
                        Some(to_be_answered) => {
                            self.tokenizer()?.encode_turn((self.template()?, to_be_answered), [prompt, text], cut)?
                        }
                    }
                }
                (Prompt::Tokens(ids), None) if prompt.is_empty() => {
                    let kept = if truncate { ids.len().min(limit) } else { ids.len() };
                    Input { ids: ids[..kept].into(), second_segment: 0, is_truncated: kept < ids.len() }
                }
                _ => {
                    return Err(Error::Invalid(
                        "each input must be a text, or token ids with no prompt before them".into(),
                    ));
                }
            };
            Error::unless(!input.ids.is_empty(), || "it is empty".into())?;
            if input.ids.len() > limit {
                return Err(Error::InputTooLong { tokens: input.ids.len(), limit });
            }
            check_ids(&input.ids, self.info.vocabulary).map(|()| input)
        };
        let indexed = |index| read(index).map_err(|cause| Error::InInput { index, cause: cause.into() });
        let inputs = map_in_order(texts.len(), [self.info.threads, TEXTS_PER_THREAD], indexed)?;
        let inputs = inputs.into_iter().collect::<Result<Vec<_>, _>>()?;
        let tokens = inputs.iter().map(|input| input.ids.len()).sum();
        Ok(Read { warnings: self.losses(texts, &inputs, limit), tokens, inputs })
    }

    /// What the model will not see of `texts`.
    pub(crate) fn losses(&self, texts: &[Prompt<'_>], inputs: &[Input], limit: usize) -> Vec<String> {
        let is_indic = |text: &&Prompt<'_>| matches!(text, Prompt::Text(text) if text.chars().any(|character| ('\u{900}'..'\u{e00}').contains(&character)));
        let (tokenizer, indic) = (self.tokenizer().ok(), texts.iter().filter(is_indic).count());
        let unknown = tokenizer.and_then(|tokenizer| tokenizer.unknown());
        let counts = [
            (inputs.iter().filter(|input| input.is_truncated).count(), format!("were cut to {limit} tokens")),
            (
                inputs.iter().filter(|input| unknown.is_some_and(|id| input.ids.contains(&id))).count(),
                "have words that the tokenizer cannot spell, which the model sees as one unknown token".into(),
            ),
            (
                if indic > 0 && tokenizer.is_some_and(|tokenizer| tokenizer.drops_vowel_signs()) { indic } else { 0 },
                "are in a script whose vowel signs this tokenizer drops as accents; choose a multilingual model".into(),
            ),
        ];
        counts
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} of {} texts {what}", texts.len()))
            .collect()
    }

    /// Runs the task that `start` makes for each input's length, and gives its last event to `finish`, in order.
    pub(super) fn run_inputs<T>(
        &self,
        stage: Stage,
        inputs: Vec<Input>,
        start: impl Fn(usize) -> (Task, T),
        mut finish: impl FnMut(T, Event),
        mut on_progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let is_second = |op: &Op| matches!(op, Op::Embed { table, index: Index::Segment } if self.plan.weights()[table.0].rows() > 1);
        let has_segments = self.plan.nodes().iter().any(|node| is_second(&node.op));
        let (total, mut inputs, mut running, mut submitted, mut done) =
            (inputs.len(), inputs.into_iter(), VecDeque::new(), 0, 0);
        loop {
            while submitted < SUBMITTED_TOKENS * self.info.threads
                && running.len() < MOST_SEQUENCES
                && let Some(Input { ids, second_segment, .. }) = inputs.next()
            {
                let (tokens, second_segment) = (ids.len(), if has_segments { second_segment } else { 0 });
                let ((task, own), input) =
                    (start(tokens), infer::Input { stage, tokens: ids, second_segment, source: Vec::new() });
                running.push_back((Ticket::submit(&self.engine, input, task), own, tokens));
                submitted += tokens;
            }
            let Some((ticket, ..)) = running.front() else { return Ok(()) };
            if let Some(event @ (Event::Observed | Event::Logits(_))) = ticket.advance()? {
                let (_, own, tokens) = running.pop_front().expect("it is the front");
                finish(own, event);
                (submitted, done) = (submitted - tokens, done + 1);
            }
            if on_progress(done, total).is_break() {
                return Err(Error::Interrupted);
            }
        }
    }
}
