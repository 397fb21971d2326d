//! What a model's publisher forbids or forces in a reply, as transformers applies it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::sampler::penalise;

/// The history that they look at is the decoder's own: the prompt or the start token, and the reply so far.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// No end token comes before the history, and the reply, are this long.
    pub min_length: usize,
    pub min_new_tokens: usize,
    /// No run of this many tokens comes twice; 0 allows any.
    pub no_repeat_ngram_size: usize,
    /// The token that follows a history of one.
    pub first: Vec<u32>,
    /// The tokens that a reply which has run out of room ends with.
    pub last: Vec<u32>,
    /// Tokens that are never chosen, and those that no reply starts with.
    pub never: Vec<u32>,
    pub not_first: Vec<u32>,
    /// Runs of tokens that are never completed.
    pub bad_words: Vec<Vec<u32>>,
    /// Runs of tokens, and what is added to the score of the token that would complete each.
    pub biases: BTreeMap<Vec<u32>, f32>,
    /// Once the reply is longer than so many tokens, each further one raises the end tokens by this factor.
    pub hastening: Option<(f32, f32)>,
    /// The prompt or an encoder's input, and its distinct tokens. Each is empty unless a rule needs it.
    pub source: Arc<[u32]>,
    pub rewarded: Arc<BTreeSet<u32>>,
    /// Its tokens are favoured by this factor.
    pub source_reward: Option<f32>,
    /// No run of this many of its tokens comes in the reply; 0 allows any.
    pub source_ngram_size: usize,
    /// Whether a beam's scores are made log-probabilities again afterwards.
    pub renormalises: bool,
}

impl Rules {
    /// These rules for a request whose prompt, or encoder's input, is `source`.
    pub fn reading(self, source: &[u32]) -> Self {
        let rewarded = self.source_reward.iter().flat_map(|_| source).copied().collect();
        Self {
            source: if self.source_ngram_size > 0 { source } else { &[] }.into(),
            rewarded: Arc::new(rewarded),
            ..self
        }
    }

    /// The changes that come before the penalties.
    pub fn favour(&self, scores: &mut [f32], history: &[u32]) {
        for (run, bias) in &self.biases {
            let last = run.split_last().filter(|(_, start)| history.ends_with(start)).map(|(&last, _)| last as usize);
            last.and_then(|last| scores.get_mut(last)).into_iter().for_each(|score| *score += bias);
        }
        if let Some(reward) = self.source_reward {
            for &token in self.rewarded.iter() {
                scores.get_mut(token as usize).into_iter().for_each(|score| penalise(score, reward.recip()));
            }
        }
    }

    /// Changes the scores of the token after `history`, the last `generated` of which are the reply.
    pub fn apply(&self, scores: &mut [f32], history: &[u32], generated: usize, is_last: bool, end_tokens: &[u32]) {
        let set = |scores: &mut [f32], token: u32, score: f32| {
            scores.get_mut(token as usize).into_iter().for_each(|old| *old = score)
        };
        for (size, earlier) in [(self.no_repeat_ngram_size, history), (self.source_ngram_size, &self.source)] {
            if (1..=history.len() + 1).contains(&size) {
                let recent = &history[history.len() + 1 - size..];
                let repeats = earlier.windows(size).filter(|run| run.starts_with(recent));
                repeats.for_each(|run| set(scores, run[recent.len()], f32::NEG_INFINITY));
            }
        }
        for (&last, start) in self.bad_words.iter().filter_map(|word| word.split_last()) {
            if history.ends_with(start) && !(start.is_empty() && end_tokens.contains(&last)) {
                set(scores, last, f32::NEG_INFINITY);
            }
        }
        if history.len() < self.min_length || generated < self.min_new_tokens {
            end_tokens.iter().for_each(|&token| set(scores, token, f32::NEG_INFINITY));
        }
        for (applies, forced) in [(history.len() == 1, &self.first), (is_last, &self.last)] {
            if applies && !forced.is_empty() {
                scores.fill(f32::NEG_INFINITY);
                forced.iter().for_each(|&token| set(scores, token, 0.0));
            }
        }
        if let Some((start, factor)) = self.hastening.filter(|&(start, _)| generated as f32 > start) {
            let gain = factor.powf(generated as f32 - start) - 1.0;
            for &token in end_tokens {
                let score = scores.get_mut(token as usize).filter(|score| score.is_normal());
                score.into_iter().for_each(|score| *score = (*score + score.abs() * gain).min(f32::MAX));
            }
        }
        let is_first = generated == usize::from(history.len() - generated == 1 && !self.first.is_empty());
        self.never
            .iter()
            .chain(self.not_first.iter().filter(|_| is_first))
            .for_each(|&token| set(scores, token, f32::NEG_INFINITY));
    }
}
