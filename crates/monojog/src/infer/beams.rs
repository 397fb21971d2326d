//! Beam search, as transformers does it.
//!
//! Each beam is a sequence: the first holds the search, and the others follow it in the scheduler's list. A beam waits with
//! its logits until all have theirs. A beam that forks hands its pages to one child, and the others find them in the cache.

use std::sync::Arc;

use monojog_cpu::Softmax;
use monojog_text::{Reasoning, StopStrings, TextStream};

use super::sampler::likeliest;
use super::sequence::Sequence;
use super::{Event, Generation, Pages, Task};
use crate::{Error, Logprobs};

pub const MOST_BEAMS: usize = 32;

/// When a search that has enough finished replies ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    AtOnce,
    /// When no beam would beat them at its present length.
    #[default]
    Unlikely,
    /// When none could at any length.
    Certain,
}

#[derive(Clone, Copy, Debug)]
pub struct Beams {
    pub count: usize,
    /// A finished reply's score is divided by its length to this power.
    pub length_penalty: f32,
    pub ending: Ending,
}

/// A reply, whole or in part.
#[derive(Clone, Default)]
struct Hypothesis {
    score: f32,
    tokens: Vec<(u32, Option<Logprobs>)>,
    /// There is one if there are stop strings.
    watch: Option<Watch>,
}

/// Follows the text of one beam.
#[derive(Clone)]
struct Watch {
    text: TextStream,
    reasoning: Option<Reasoning>,
    stops: StopStrings,
}

impl Watch {
    /// Whether `token` completes a stop string in the answer.
    fn is_stopped_by(&mut self, token: u32) -> Result<bool, Error> {
        let mut text = self.text.push(token)?;
        if let Some(reasoning) = &mut self.reasoning {
            [_, text] = reasoning.push(token, &text);
        }
        Ok(self.stops.push(&text).1)
    }
}

pub struct Search {
    generation: Generation,
    pub beams: Beams,
    /// By sequence.
    running: Vec<Hypothesis>,
    /// The best first.
    finished: Vec<Hypothesis>,
    /// The other beams last as long as this does.
    followers: Arc<()>,
}

impl Search {
    pub fn new(generation: Generation, beams: Beams) -> Self {
        let watch = generation.text.clone().filter(|_| !generation.stops.is_empty()).map(|text| Watch {
            text,
            reasoning: generation.reasoning.clone(),
            stops: generation.stops.clone(),
        });
        Self {
            generation,
            beams,
            running: vec![Hypothesis { watch, ..Hypothesis::default() }],
            finished: Vec::new(),
            followers: Arc::default(),
        }
    }

    /// Takes the next token of every beam, and gives the beam that each new one continues; none once the search is over.
    fn extend(&mut self, group: &mut [Sequence], softmax: &mut Softmax) -> Result<Vec<usize>, Error> {
        let (generation, Beams { count, length_penalty, ending }) = (&self.generation, self.beams);
        let (generated, kept) = (self.running[0].tokens.len(), count * (1 + generation.end_tokens.len().max(1)));
        let (mut candidates, mut own_logits) = (Vec::new(), Vec::new());
        for (beam, (sequence, hypothesis)) in group.iter_mut().zip(&self.running).enumerate() {
            let mut scores = sequence.parked.take().expect("every beam has its logits");
            own_logits.push(generation.top_logprobs.map(|_| scores.clone()));
            let choices = generation.beam_scores(&mut scores, &sequence.tokens, generated, softmax)?;
            candidates.extend(
                likeliest(choices, kept).into_iter().map(|(score, token)| (hypothesis.score + score, beam, token)),
            );
        }
        candidates.retain(|(score, ..)| score.is_finite());
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));

        let (length, mut running, mut parents) = (generated + 1, Vec::new(), Vec::new());
        let per_token = |score: f32, length: usize| score / (length as f32).powf(length_penalty);
        for (rank, &(score, beam, token)) in candidates.iter().take(kept).enumerate() {
            let mut watch = self.running[beam].watch.clone();
            let is_stopped = watch.as_mut().map_or(Ok(false), |watch| watch.is_stopped_by(token))?;
            let ends = is_stopped || generation.end_tokens.contains(&token) || length == generation.most_tokens;
            if if ends { rank >= count } else { running.len() == count } {
                continue;
            }
            let logprobs =
                own_logits[beam].as_ref().map(|logits| generation.score(logits, token, softmax)).transpose()?;
            let tokens = [&self.running[beam].tokens[..], &[(token, logprobs)]].concat();
            if ends {
                self.finished.push(Hypothesis { score: per_token(score, length), tokens, watch });
            } else {
                running.push(Hypothesis { score, tokens, watch });
                parents.push(beam);
            }
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(count);
        self.running = running;

        let best_length =
            if ending == Ending::Certain && length_penalty > 0.0 { generation.most_tokens } else { length };
        let may_improve = self.running.first().is_some_and(|best| {
            self.finished
                .get(count - 1)
                .is_none_or(|worst| ending != Ending::AtOnce && per_token(best.score, best_length) > worst.score)
        });
        Ok(if may_improve { parents } else { Vec::new() })
    }

    /// The pieces of the best reply.
    fn events(&mut self, prompt_tokens: usize) -> Vec<Result<Event, Error>> {
        let Some(best) = self.finished.drain(..).next() else { return vec![Err(Error::NotFinite)] };
        let mut events = Vec::new();
        for (position, (token, logprobs)) in (prompt_tokens..).zip(best.tokens) {
            let piece = self.generation.emit(token, logprobs, position);
            let is_last = piece.as_ref().map_or(true, |piece| piece.finish_reason.is_some());
            events.push(piece.map(Event::Piece));
            if is_last {
                break;
            }
        }
        events
    }
}

/// Moves on each search among `active` whose beams all have their logits.
pub fn advance(active: &mut Vec<Sequence>, pages: &mut Pages, softmax: &mut Softmax) {
    let mut first = 0;
    while first < active.len() {
        let mut end =
            first + 1 + active[first + 1..].iter().take_while(|other| matches!(other.task, Task::Follow)).count();
        if matches!(active[first].task, Task::Search(_)) && active[first..end].iter().all(|beam| beam.parked.is_some())
        {
            let next = advance_one(active.drain(first..end).collect(), pages, softmax);
            end = first + next.len();
            active.splice(first..first, next);
        }
        first = end;
    }
}

fn advance_one(mut group: Vec<Sequence>, pages: &mut Pages, softmax: &mut Softmax) -> Vec<Sequence> {
    let Task::Search(mut search) = std::mem::replace(&mut group[0].task, Task::Follow) else {
        unreachable!("the first beam has the search")
    };
    let prompt_tokens = group[0].tokens.len() - search.running[0].tokens.len();
    // A beam that is missing has reported its error.
    let parents =
        if group.len() == search.running.len() { search.extend(&mut group, softmax) } else { Err(Error::Interrupted) };
    let mut next = Vec::new();
    match parents {
        Err(error) => group[0].send(Err(error)),
        Ok(parents) if parents.is_empty() => {
            search.events(prompt_tokens).into_iter().for_each(|event| group[0].send(event))
        }
        Ok(parents) => {
            for (&parent, hypothesis) in parents.iter().zip(&search.running) {
                let interest =
                    if next.is_empty() { group[0].interest.clone() } else { Arc::downgrade(&search.followers) };
                next.push(group[parent].fork(hypothesis.tokens[hypothesis.tokens.len() - 1].0, interest));
            }
            next[0].task = Task::Search(search);
        }
    }
    group.iter_mut().for_each(|sequence| sequence.release(pages));
    next
}
