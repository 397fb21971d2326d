//! One request as the scheduler holds it: its tokens, what it wants of them, and who waits.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};

use monojog_cpu::Softmax;
use monojog_ops::{Chunk, Observer, PAGE_TOKENS, Source, Stage};

use xxhash_rust::xxh3::xxh3_128;

use super::beams::Search;
use super::disk::Saved;
use super::pages::{Root, Table};
use super::{Generation, Logprobs, Pages, Piece};
use crate::Error;

/// What a request is run on.
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// The stage that gives its result, and that stage's tokens.
    pub stage: Stage,
    pub tokens: Vec<u32>,
    /// How many of the last are of the second text of a pair.
    pub second_segment: usize,
    /// What the encoder reads first, if a decoder attends to that.
    pub source: Vec<u32>,
}

/// An encoder's input, for a decoder to attend to.
#[derive(Default)]
pub struct Attended {
    /// Filled up to whole pages, so that sequences share them all.
    pub padded: Arc<[u32]>,
    pub tokens: usize,
    pub table: Table,
    pub is_encoded: bool,
}

pub enum Task {
    Generate(Box<Generation>),
    /// The first beam of a search, and one of those after it.
    Search(Box<Search>),
    Follow,
    /// Reports the logits of these positions. In a decoder they are the last.
    Score(std::ops::Range<usize>),
    /// Shows an observer its positions, and computes no logits.
    Observe(Arc<dyn Observer>),
}

pub enum Event {
    /// This many tokens of the prompt came from the cache.
    Started {
        cached_tokens: usize,
    },
    Piece(Piece),
    /// Those of the prompt's next tokens.
    Scored(Vec<Logprobs>),
    Logits(Vec<f32>),
    /// The observer has seen everything.
    Observed,
}

pub struct Sequence {
    pub stage: Stage,
    pub tokens: Vec<u32>,
    second_segment: usize,
    pub source: Attended,
    /// How many of the tokens are in the cache.
    pub computed: usize,
    /// During a step, how many of the last tokens are only a draft.
    pub drafted: usize,
    /// Empty while it waits.
    pub table: Table,
    pub is_long: bool,
    /// A beam's logits, while it waits for the others'.
    pub parked: Option<Vec<f32>>,
    pub started: bool,
    pub has_asked_disk: bool,
    pub saved: Saved,
    finished: bool,
    pub task: Task,
    events: Sender<Result<Event, Error>>,
    /// Dead once nobody wants the result.
    pub interest: Weak<()>,
}

impl Sequence {
    /// A request whose tokens are valid and, with its reply, fit the cache. It is cancelled once its `interest` is gone.
    pub fn new(input: Input, task: Task, events: Sender<Result<Event, Error>>, interest: Weak<()>) -> Self {
        let Input { stage, tokens, second_segment, source: mut padded } = input;
        let mut source = Attended { tokens: padded.len(), ..Attended::default() };
        if source.tokens > 0 {
            source.table.root = xxh3_128(bytemuck::cast_slice(&padded));
            padded.resize(source.tokens.next_multiple_of(PAGE_TOKENS), u32::MAX);
            source.padded = padded.into();
        }
        let (computed, drafted, table, is_long, parked, started, has_asked_disk, saved, finished) = Default::default();
        Self {
            stage,
            tokens,
            second_segment,
            source,
            computed,
            drafted,
            table,
            is_long,
            parked,
            started,
            has_asked_disk,
            saved,
            finished,
            task,
            events,
            interest,
        }
    }

    /// A beam that goes on with `token`. The first to do so takes this one's pages.
    pub fn fork(&mut self, token: u32, interest: Weak<()>) -> Self {
        let input = Input { tokens: [&self.tokens[..], &[token]].concat(), ..Input::default() };
        let take = |table: &mut Table| Table { root: table.root, pages: std::mem::take(&mut table.pages) };
        Self {
            source: Attended {
                padded: Arc::clone(&self.source.padded),
                table: take(&mut self.source.table),
                ..self.source
            },
            table: take(&mut self.table),
            computed: std::mem::take(&mut self.computed),
            is_long: self.is_long,
            started: true,
            has_asked_disk: true,
            ..Self::new(input, Task::Follow, self.events.clone(), interest)
        }
    }

    /// That of its own pages, which differs from its source's.
    pub fn root(&self) -> Root {
        self.source.table.root.wrapping_add(1 + Root::from(self.is_long))
    }

    /// How many sequences it counts as. The first beam counts for all of its search.
    pub fn places(&self) -> usize {
        match &self.task {
            Task::Search(search) => search.beams.count,
            Task::Follow => 0,
            _ => 1,
        }
    }

    pub fn holds_pages(&self) -> bool {
        !(self.table.is_empty() && self.source.table.is_empty())
    }

    /// Lets go of its pages. If it goes on, it finds them again or computes them again.
    pub fn release(&mut self, pages: &mut Pages) {
        pages.release(&mut self.table);
        pages.release(&mut self.source.table);
        self.computed = 0;
    }

    pub fn is_live(&self) -> bool {
        !self.finished && self.interest.strong_count() > 0
    }

    /// The first position whose logits are wanted.
    pub fn first_output(&self) -> usize {
        match &self.task {
            Task::Generate(generation) => generation.unscored.unwrap_or(self.tokens.len() - 1 - self.drafted),
            Task::Search(_) | Task::Follow => self.tokens.len() - 1,
            Task::Score(positions) => positions.start,
            Task::Observe(_) => self.tokens.len(),
        }
    }

    /// The first position that must be computed, even if the cache has it.
    pub fn first_fresh(&self) -> usize {
        match &self.task {
            Task::Observe(observer) => observer.positions()[0],
            _ => self.first_output(),
        }
    }

    pub fn is_decoding(&self) -> bool {
        !self.table.is_empty() && self.computed + 1 == self.tokens.len()
    }

    pub fn chunk(&self, count: usize) -> Chunk<'_> {
        let (start, end) = (self.computed, self.computed + count);
        let observer = if let Task::Observe(observer) = &self.task { Some(&**observer) } else { None };
        let after_outputs = if let Task::Score(positions) = &self.task { end.saturating_sub(positions.end) } else { 0 };
        Chunk {
            tokens: &self.tokens[start..end],
            start,
            pages: &self.table.pages,
            outputs: (end - after_outputs).saturating_sub(self.first_output()),
            after_outputs,
            second_segment: self.second_segment,
            is_long: self.is_long,
            source: Source { pages: &self.source.table.pages, tokens: self.source.tokens },
            observer,
        }
    }

    /// What has the encoder fill its source's pages.
    pub fn source_chunk(&self) -> Chunk<'_> {
        Chunk { tokens: &self.source.padded[..self.source.tokens], pages: &self.source.table.pages, ..Chunk::default() }
    }

    pub fn send(&mut self, event: Result<Event, Error>) {
        self.finished |= event.is_err();
        self.finished |= self.events.send(event).is_err();
    }

    /// Acts on a step that it took part in.
    pub fn advance(&mut self, logits: &mut [f32], vocabulary: usize, softmax: &mut Softmax) {
        let logits = self.score_prompt(logits, vocabulary, softmax);
        let draft = self.tokens.split_off(self.tokens.len() - std::mem::take(&mut self.drafted));
        self.computed -= draft.len();
        let mut accepted = 0;
        for row in logits.chunks_mut((logits.len() / (draft.len() + 1)).max(1)) {
            self.take(row, softmax);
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

    /// Reports the rows that follow tokens of the prompt, if they are wanted, and gives the rest.
    fn score_prompt<'a>(&mut self, logits: &'a mut [f32], vocabulary: usize, softmax: &mut Softmax) -> &'a mut [f32] {
        let Task::Generate(generation) = &mut self.task else { return logits };
        let Some(first) = generation.unscored.filter(|_| !logits.is_empty()) else { return logits };
        let end = self.computed.min(self.tokens.len() - 1);
        let (rows, rest) = logits.split_at_mut((end - first) * vocabulary);
        let scored = rows
            .chunks(vocabulary)
            .zip(&self.tokens[first + 1..])
            .map(|(row, &token)| generation.score(row, token, softmax));
        let event = scored.collect::<Result<_, _>>().map(Event::Scored);
        generation.unscored = Some(end).filter(|end| end + 1 < self.tokens.len());
        self.send(event);
        if self.finished { &mut [] } else { rest }
    }

    fn take(&mut self, logits: &mut [f32], softmax: &mut Softmax) {
        let event = match &mut self.task {
            Task::Observe(_) => unreachable!("an observer asks for no logits"),
            Task::Search(_) | Task::Follow => return self.parked = Some(logits.to_vec()),
            Task::Score(positions) => {
                positions.start = self.computed;
                self.finished = self.computed == self.tokens.len();
                Ok(Event::Logits(logits.to_vec()))
            }
            Task::Generate(generation) => generation.next(logits, &self.tokens, softmax).map(|piece| {
                self.tokens.push(piece.token);
                self.finished = piece.finish_reason.is_some();
                Event::Piece(piece)
            }),
        };
        self.send(event);
    }
}
