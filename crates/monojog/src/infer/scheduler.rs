//! The one scheduler. Every request is a sequence, and each step is a flat run of tokens from any number of them.
//!
//! Older requests come first, for tokens and for pages. When pages run out, the newest sequence gives up its own and
//! is computed again later, to the same bits.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::Receiver;

use monojog_cpu::Softmax;
use monojog_ops::{Backend, Chunk, PAGE_TOKENS, Plan, Stage};

use super::sequence::Sequence;
use super::{DiskCache, Event, Pages, Task, beams};

/// The most sequences that run at once. Others wait their turn.
pub const MOST_SEQUENCES: usize = 256;

/// The most rows of logits that one sequence gets from one step.
const MOST_SCORED_ROWS: usize = 192;

/// Tokens are drafted only while a step has fewer rows than this; beyond it, each row takes its full time.
const CHEAP_ROWS: usize = 18;

/// While replies are being decoded, prompts get this share of a step's tokens, which keeps the gaps in those replies short.
const BUSY_SHARE: usize = 4;

/// A prompt waits for an older one that is about to compute at least this many of its tokens.
const WORTH_SHARING: usize = 16;

pub struct Scheduler {
    backend: Box<dyn Backend>,
    pages: Pages,
    /// Oldest first.
    active: Vec<Sequence>,
    queued: VecDeque<Sequence>,
    /// Cancelled requests are swept out of the queue when it has grown to twice this.
    swept: usize,
    /// Requests arrive here, so that none waits for a step to end.
    inbox: Receiver<Sequence>,
    disk: Option<DiskCache>,
    softmax: Softmax,
    /// The width of the plan's output.
    width: usize,
    longest_short: usize,
    step_tokens: usize,
    /// An encoder's step takes so many times `step_tokens`.
    hands: usize,
    logits: Vec<f32>,
}

impl Scheduler {
    pub fn new(
        backend: Box<dyn Backend>,
        (pages, disk): (Pages, Option<DiskCache>),
        inbox: Receiver<Sequence>,
        plan: &Plan,
        [step_tokens, hands]: [usize; 2],
    ) -> Self {
        let (active, queued, swept, softmax, logits) = Default::default();
        let (width, longest_short) = (plan.output_width(), plan.longest_short().unwrap_or(usize::MAX));
        Self {
            backend,
            pages,
            active,
            queued,
            swept,
            inbox,
            disk,
            softmax,
            width,
            longest_short,
            step_tokens,
            hands,
            logits,
        }
    }

    /// Makes sure that the next requests neither reuse anything from finished ones nor pay for loading.
    pub fn prepare_for_timing(&mut self) {
        self.backend.finish_loading();
        self.retire();
        self.pages.forget_idle();
    }

    pub fn traffic(&self) -> Option<monojog_ops::Traffic> {
        self.backend.traffic()
    }

    /// Runs one step. The oldest request always gets further.
    pub fn step(&mut self) {
        self.retire();
        let whole = self.plan_encoder();
        self.run(Stage::Encoder, whole);
        let mut counts = self.plan_decoder();
        if counts.iter().all(|&count| count == 0) {
            // Beams that wait for one which lacks pages give it theirs.
            self.active
                .iter_mut()
                .filter(|sequence| sequence.parked.is_some())
                .for_each(|beam| beam.release(&mut self.pages));
            counts = self.plan_decoder();
        }
        self.encode_sources(&mut counts);
        self.add_drafts(&mut counts);
        self.run(Stage::Decoder, counts);
        beams::advance(&mut self.active, &mut self.pages, &mut self.softmax);
        self.retire();
    }

    /// Computes so many more tokens of each active sequence.
    fn run(&mut self, stage: Stage, counts: Vec<usize>) {
        let planned = self.active.iter().zip(&counts).filter(|(_, count)| **count > 0);
        let chunks: Vec<Chunk<'_>> = planned.map(|(sequence, &count)| sequence.chunk(count)).collect();
        if chunks.is_empty() {
            return;
        }
        self.logits.resize(chunks.iter().map(|chunk| chunk.outputs).sum::<usize>() * self.width, 0.0);
        let outcome = self.backend.step(stage, &chunks, &mut self.logits);

        let mut logits = self.logits.as_mut_slice();
        for (sequence, count) in self.active.iter_mut().zip(counts).filter(|(_, count)| *count > 0) {
            if let Err(error) = &outcome {
                sequence.send(Err(io::Error::new(error.kind(), error.to_string()).into()));
                continue;
            }
            let rows = logits.split_off_mut(..sequence.chunk(count).outputs * self.width).expect("sized above");
            let known = sequence.computed;
            sequence.computed += count;
            sequence.advance(rows, self.width, &mut self.softmax);
            if stage == Stage::Decoder {
                self.pages.record(&mut sequence.table, &sequence.tokens[..sequence.computed], known);
            }
        }
    }

    /// Runs the encoder for the planned sequences that attend to something new.
    fn encode_sources(&mut self, counts: &mut [usize]) {
        let is_due = |sequence: &Sequence, count: usize| count > 0 && !sequence.source.is_encoded;
        let due = self.active.iter().zip(&*counts).filter(|(sequence, count)| is_due(sequence, **count));
        let chunks: Vec<Chunk<'_>> = due.map(|(sequence, _)| sequence.source_chunk()).collect();
        let outcome = if chunks.is_empty() { return } else { self.backend.step(Stage::Encoder, &chunks, &mut []) };
        for (sequence, count) in
            self.active.iter_mut().zip(counts).filter(|(sequence, count)| is_due(sequence, **count))
        {
            if let Err(error) = &outcome {
                sequence.send(Err(io::Error::new(error.kind(), error.to_string()).into()));
                *count = 0;
                continue;
            }
            self.pages.record(&mut sequence.source.table, &sequence.source.padded, 0);
            sequence.source.is_encoded = true;
        }
    }

    /// Frees what finished and cancelled sequences hold, and lets queued ones take their places.
    fn retire(&mut self) {
        self.active.retain_mut(|sequence| {
            let is_live = sequence.is_live();
            if let Some(disk) = self.disk.as_ref().filter(|_| !matches!(sequence.task, Task::Search(_) | Task::Follow))
            {
                let held = (&sequence.tokens[..sequence.computed], &sequence.table);
                disk.save(&mut sequence.saved, held, (&self.pages, &*self.backend), !is_live);
            }
            if !is_live {
                sequence.release(&mut self.pages);
            }
            is_live
        });
        self.queued.extend(self.inbox.try_iter());
        if self.queued.len() > 2 * self.swept {
            self.queued.retain(Sequence::is_live);
            self.swept = self.queued.len();
        }
        let mut places: usize = self.active.iter().map(Sequence::places).sum();
        while places < MOST_SEQUENCES
            && let Some(next) = self.queued.pop_front()
        {
            if next.is_live() {
                places += next.places();
                self.active.push(next);
            }
        }
        self.swept = self.swept.min(self.queued.len());
    }

    /// The inputs that only an encoder reads next: whole, in order, and enough for each thread to have its own.
    fn plan_encoder(&mut self) -> Vec<usize> {
        let (mut counts, mut total) = (vec![0; self.active.len()], 0);
        for (sequence, count) in
            self.active.iter_mut().zip(&mut counts).filter(|(sequence, _)| sequence.stage == Stage::Encoder)
        {
            if total >= self.step_tokens.saturating_mul(self.hands) {
                break;
            }
            (*count, total) = (sequence.tokens.len(), total + sequence.tokens.len());
            sequence.is_long = *count > self.longest_short;
        }
        counts
    }

    /// How many tokens each active sequence computes next, with the pages for them in place.
    fn plan_decoder(&mut self) -> Vec<usize> {
        for sequence in self.active.iter_mut().filter(|sequence| sequence.stage == Stage::Decoder) {
            // Every position of a sequence that has become long is computed again.
            if !sequence.is_long && sequence.tokens.len() > self.longest_short {
                sequence.release(&mut self.pages);
                (sequence.is_long, sequence.saved) = (true, Default::default());
            }
            self.pages.slide(&mut sequence.table, sequence.computed);
        }
        // Decoding comes first, so that a long prompt does not stall running streams.
        let decoding = self.active.iter().filter(|sequence| sequence.is_decoding()).count();
        let mut prompt_budget = (self.step_tokens / if decoding > 0 { BUSY_SHARE } else { 1 }).max(1);
        let (mut counts, mut is_full) = (vec![0; self.active.len()], false);
        for (index, count) in counts.iter_mut().enumerate() {
            let sequence = &self.active[index];
            let is_decoding = sequence.is_decoding();
            if sequence.stage == Stage::Encoder || sequence.parked.is_some() || (!is_decoding && prompt_budget == 0) {
                continue;
            }
            if sequence.table.is_empty() {
                if is_full || self.waits_for_prefix(index) {
                    continue;
                }
                // Newer requests do not overtake one that does not fit yet.
                is_full = !self.start(index);
                if is_full {
                    continue;
                }
            }
            let sequence = &self.active[index];
            let end = sequence.tokens.len().min(sequence.first_output() + MOST_SCORED_ROWS);
            let wanted = if is_decoding { 1 } else { prompt_budget.min(end - sequence.computed) };
            let cost = if is_decoding { 0 } else { wanted }
                + if sequence.source.is_encoded { 0 } else { sequence.source.tokens };
            if !self.find_pages(index, wanted) {
                break;
            }
            (prompt_budget, *count) = (prompt_budget.saturating_sub(cost), wanted);
        }
        counts
    }

    /// Fills the step's cheap rows with guesses. A draft never takes a page from anyone.
    fn add_drafts(&mut self, counts: &mut [usize]) {
        let mut spare = CHEAP_ROWS.min(self.step_tokens).saturating_sub(counts.iter().sum());
        for (sequence, count) in
            self.active.iter_mut().zip(counts).filter(|(sequence, count)| **count == 1 && sequence.is_decoding())
        {
            let Task::Generate(generation) = &mut sequence.task else { continue };
            let most = if sequence.is_long { spare } else { spare.min(self.longest_short - sequence.tokens.len()) };
            let mut draft = if most > 0 { generation.draft(&sequence.tokens, most) } else { continue };
            if sequence.tokens.len() + draft.len() > sequence.table.room() && !self.pages.grow(&mut sequence.table) {
                draft.truncate(sequence.table.room() - sequence.tokens.len());
            }
            (sequence.drafted, *count, spare) = (draft.len(), 1 + draft.len(), spare - draft.len());
            sequence.tokens.extend(draft);
        }
    }

    /// Whether an older sequence is computing a start that this one shares, or is about to encode its source.
    fn waits_for_prefix(&self, index: usize) -> bool {
        let sequence = &self.active[index];
        let own = &sequence.tokens[..sequence.first_fresh()];
        self.active[..index].iter().filter(|older| !older.table.is_empty() && older.root() == sequence.root()).any(
            |older| {
                let reach = older.computed + WORTH_SHARING;
                !older.source.is_encoded || older.tokens.get(..reach).is_some_and(|theirs| own.starts_with(theirs))
            },
        )
    }

    /// Gives a waiting sequence its cached source and prefix, if the rest of its tokens will fit.
    fn start(&mut self, index: usize) -> bool {
        let (sequence, pages) = (&mut self.active[index], &mut self.pages);
        sequence.release(pages);
        let (root, source) = (sequence.root(), &mut sequence.source);
        source.is_encoded =
            pages.whole_pages_of(source.table.root, &source.padded) * PAGE_TOKENS == source.padded.len();
        if source.is_encoded {
            source.table = pages.reuse(source.table.root, &source.padded).table;
        }
        let (known, more) = if source.is_encoded { (source.tokens, 0) } else { (0, source.padded.len() / PAGE_TOKENS) };

        if let Some(disk) = self.disk.as_ref().filter(|_| !std::mem::replace(&mut sequence.has_asked_disk, true)) {
            disk.load(root, &sequence.tokens[..sequence.first_fresh()], pages, &mut *self.backend);
        }
        let prefix = pages.reuse(root, &sequence.tokens[..sequence.first_fresh()]);
        let copied =
            prefix.copy_from.zip(prefix.table.pages.last()).map(|(from, &to)| self.backend.copy_page(from, to));
        (sequence.table, sequence.computed) = (prefix.table, prefix.tokens);
        if let Some(Err(error)) = copied {
            sequence.send(Err(error.into()));
            sequence.release(pages);
            return false;
        }
        pages.slide(&mut sequence.table, sequence.computed);
        if index > 0 && !pages.has_room(&sequence.table, sequence.tokens.len(), more) {
            sequence.release(pages);
            return false;
        }
        if !std::mem::replace(&mut sequence.started, true) {
            sequence.send(Ok(Event::Started {
                cached_tokens: if sequence.source.tokens > 0 { known } else { prefix.tokens },
            }));
        }
        true
    }

    /// Makes room for one sequence's source and `count` more of its tokens, at the cost of newer sequences if need be.
    fn find_pages(&mut self, index: usize, count: usize) -> bool {
        let [sequence, newer @ ..] = &mut self.active[index..] else { unreachable!("the index is in range") };
        for (table, tokens) in
            [(&mut sequence.source.table, sequence.source.tokens), (&mut sequence.table, sequence.computed + count)]
        {
            while table.room() < tokens {
                if !self.pages.grow(table) {
                    let Some(newest) = newer.iter_mut().rfind(|other| other.holds_pages()) else { return false };
                    newest.release(&mut self.pages);
                }
            }
        }
        true
    }
}
