//! The one scheduler. Every request is a sequence, and each step is a flat run of tokens from any number of them.
//!
//! Older requests come first, for tokens and for pages. When pages run out, the newest sequence gives up its own and
//! is computed again later, to the same bits.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};

use monojog_ops::{Backend, Chunk, Observer, PAGE_TOKENS, PageId};

use super::{Generation, Pages, Piece};
use crate::Error;

/// The most sequences that run at once. Others wait their turn.
pub const MOST_SEQUENCES: usize = 256;

/// The most rows of logits that one sequence gets from one step.
const MOST_SCORED_ROWS: usize = 192;

/// Tokens are drafted only while a step has fewer rows than this; beyond it, each row takes its full time.
const CHEAP_ROWS: usize = 18;

pub enum Task {
    Generate(Box<Generation>),
    /// Reports the logits of every position from `from` on.
    Score {
        from: usize,
    },
    /// Shows an observer its positions, and computes no logits.
    Observe(Arc<dyn Observer>),
}

pub enum Event {
    /// This many tokens of the prompt came from the cache.
    Started {
        cached_tokens: usize,
    },
    Piece(Piece),
    Logits(Vec<f32>),
    /// The observer has seen everything.
    Observed,
}

struct Sequence {
    tokens: Vec<u32>,
    /// How many of them are in the cache.
    computed: usize,
    /// During a step, how many of the last tokens are only a draft.
    drafted: usize,
    /// Empty while it waits.
    pages: Vec<PageId>,
    started: bool,
    finished: bool,
    task: Task,
    events: Sender<Result<Event, Error>>,
    /// Dead once nobody wants the result.
    interest: Weak<()>,
}

impl Sequence {
    /// The first position whose logits are wanted.
    fn first_output(&self) -> usize {
        match self.task {
            Task::Generate(_) => self.tokens.len() - 1 - self.drafted,
            Task::Score { from } => from,
            Task::Observe(_) => self.tokens.len(),
        }
    }

    /// The first position that must be computed, even if the cache has it.
    fn first_fresh(&self) -> usize {
        match &self.task {
            Task::Observe(observer) => observer.positions()[0],
            _ => self.first_output(),
        }
    }

    fn is_decoding(&self) -> bool {
        !self.pages.is_empty() && self.computed + 1 == self.tokens.len()
    }

    fn chunk(&self, count: usize) -> Chunk<'_> {
        let (start, end) = (self.computed, self.computed + count);
        let observer = if let Task::Observe(observer) = &self.task { Some(&**observer) } else { None };
        Chunk {
            tokens: &self.tokens[start..end],
            start,
            pages: &self.pages,
            outputs: end.saturating_sub(self.first_output()),
            observer,
        }
    }

    fn send(&mut self, event: Result<Event, Error>) {
        self.finished |= event.is_err();
        self.finished |= self.events.send(event).is_err();
    }

    /// Acts on a step that it took part in.
    fn advance(&mut self, logits: &mut [f32]) {
        let draft = self.tokens.split_off(self.tokens.len() - std::mem::take(&mut self.drafted));
        self.computed -= draft.len();
        let mut accepted = 0;
        for row in logits.chunks_mut((logits.len() / (draft.len() + 1)).max(1)) {
            self.take(row);
            // The next row stands only if it was computed from the token that has just been chosen.
            if self.finished || draft.get(accepted) != self.tokens.last() {
                break;
            }
            (self.computed, accepted) = (self.computed + 1, accepted + 1);
        }
        match &mut self.task {
            Task::Generate(generation) if !draft.is_empty() => generation.learn(accepted),
            Task::Observe(_) if self.computed == self.tokens.len() => {
                self.finished = true;
                self.send(Ok(Event::Observed));
            }
            _ => {}
        }
    }

    fn take(&mut self, logits: &mut [f32]) {
        let event = match &mut self.task {
            Task::Observe(_) => unreachable!("an observer asks for no logits"),
            Task::Score { from } => {
                *from = self.computed;
                self.finished = self.computed == self.tokens.len();
                Ok(Event::Logits(logits.to_vec()))
            }
            Task::Generate(generation) => generation.next(logits, &self.tokens).map(|piece| {
                self.tokens.push(piece.token);
                self.finished = piece.finish_reason.is_some();
                Event::Piece(piece)
            }),
        };
        self.send(event);
    }
}

pub struct Scheduler {
    backend: Box<dyn Backend>,
    pages: Pages,
    /// Oldest first.
    active: Vec<Sequence>,
    queued: VecDeque<Sequence>,
    vocabulary: usize,
    step_tokens: usize,
    logits: Vec<f32>,
}

impl Scheduler {
    pub fn new(backend: Box<dyn Backend>, pages: Pages, vocabulary: usize, step_tokens: usize) -> Self {
        Self {
            backend,
            pages,
            active: Vec::new(),
            queued: VecDeque::new(),
            vocabulary,
            step_tokens,
            logits: Vec::new(),
        }
    }

    /// Queues a request whose tokens are valid and, with its reply, fit the cache. Dropping the result cancels it.
    pub fn submit(&mut self, tokens: Vec<u32>, task: Task, events: Sender<Result<Event, Error>>) -> Arc<()> {
        let held = Arc::new(());
        let interest = Arc::downgrade(&held);
        let pages = Vec::new();
        self.queued.push_back(Sequence {
            tokens,
            computed: 0,
            drafted: 0,
            pages,
            started: false,
            finished: false,
            task,
            events,
            interest,
        });
        held
    }

    /// Makes sure that the next requests neither reuse anything from finished ones nor pay for loading.
    pub fn prepare_for_timing(&mut self) {
        self.backend.finish_loading();
        self.retire();
        self.pages.forget_idle();
    }

    /// Runs one step. The oldest request always gets further.
    pub fn step(&mut self) {
        self.retire();
        let mut counts = self.plan_step();
        self.add_drafts(&mut counts);
        let planned = self.active.iter().zip(&counts).filter(|(_, count)| **count > 0);
        let chunks: Vec<Chunk<'_>> = planned.map(|(sequence, &count)| sequence.chunk(count)).collect();
        self.logits.resize(chunks.iter().map(|chunk| chunk.outputs).sum::<usize>() * self.vocabulary, 0.0);
        let outcome = self.backend.step(&chunks, &mut self.logits);

        let mut logits = self.logits.as_mut_slice();
        for (sequence, count) in self.active.iter_mut().zip(counts).filter(|(_, count)| *count > 0) {
            if let Err(error) = &outcome {
                sequence.send(Err(io::Error::new(error.kind(), error.to_string()).into()));
                continue;
            }
            let rows = logits.split_off_mut(..sequence.chunk(count).outputs * self.vocabulary).expect("sized above");
            let known = sequence.computed;
            sequence.computed += count;
            sequence.advance(rows);
            self.pages.record(&mut sequence.pages, &sequence.tokens[..sequence.computed], known);
        }
        self.retire();
    }

    /// Frees what finished and cancelled sequences hold, and lets queued ones take their places.
    fn retire(&mut self) {
        self.active.retain_mut(|sequence| {
            let live = !sequence.finished && sequence.interest.strong_count() > 0;
            if !live {
                self.pages.release(&mut sequence.pages);
            }
            live
        });
        while self.active.len() < MOST_SEQUENCES
            && let Some(sequence) = self.queued.pop_front()
        {
            self.active.extend(Some(sequence).filter(|sequence| sequence.interest.strong_count() > 0));
        }
    }

    /// How many tokens each active sequence computes next, with the pages for them in place.
    fn plan_step(&mut self) -> Vec<usize> {
        // Decoding comes first, so that a long prompt does not stall running streams.
        let decoding = self.active.iter().filter(|sequence| sequence.is_decoding()).count();
        let mut prompt_budget = self.step_tokens.saturating_sub(decoding).max(1);
        let mut counts = vec![0; self.active.len()];
        for (index, count) in counts.iter_mut().enumerate() {
            let is_decoding = self.active[index].is_decoding();
            if !is_decoding && prompt_budget == 0 {
                continue;
            }
            if self.active[index].pages.is_empty() && !self.start(index) {
                break;
            }
            let sequence = &self.active[index];
            let end = sequence.tokens.len().min(sequence.first_output() + MOST_SCORED_ROWS);
            let wanted = if is_decoding { 1 } else { prompt_budget.min(end - sequence.computed) };
            if !self.find_pages(index, wanted) {
                break;
            }
            prompt_budget -= if is_decoding { 0 } else { wanted };
            *count = wanted;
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
            let mut draft = if spare > 0 { generation.draft(&sequence.tokens, spare) } else { break };
            if sequence.tokens.len() + draft.len() > sequence.pages.len() * PAGE_TOKENS
                && !self.pages.grow(&mut sequence.pages)
            {
                draft.truncate(sequence.pages.len() * PAGE_TOKENS - sequence.tokens.len());
            }
            (sequence.drafted, *count, spare) = (draft.len(), 1 + draft.len(), spare - draft.len());
            sequence.tokens.extend(draft);
        }
    }

    /// Gives a waiting sequence its cached prefix, if the rest of its tokens will fit.
    fn start(&mut self, index: usize) -> bool {
        let sequence = &mut self.active[index];
        let mut prefix = self.pages.reuse(&sequence.tokens[..sequence.first_fresh()]);
        if let (Some(from), Some(&to)) = (prefix.copy_from, prefix.pages.last()) {
            self.backend.copy_page(from, to);
        }
        if index > 0 && prefix.pages.len() + self.pages.available() < sequence.tokens.len().div_ceil(PAGE_TOKENS) {
            self.pages.release(&mut prefix.pages);
            return false;
        }
        (sequence.pages, sequence.computed) = (prefix.pages, prefix.tokens);
        if !std::mem::replace(&mut sequence.started, true) {
            sequence.send(Ok(Event::Started { cached_tokens: prefix.tokens }));
        }
        true
    }

    /// Makes room for `count` more tokens of one sequence, at the cost of newer ones if need be.
    fn find_pages(&mut self, index: usize, count: usize) -> bool {
        let [sequence, newer @ ..] = &mut self.active[index..] else { unreachable!("the index is in range") };
        while sequence.pages.len() * PAGE_TOKENS < sequence.computed + count {
            if !self.pages.grow(&mut sequence.pages) {
                let Some(newest) = newer.iter_mut().rfind(|other| !other.pages.is_empty()) else { return false };
                self.pages.release(&mut newest.pages);
                newest.computed = 0;
            }
        }
        true
    }
}
