//! What a model's publisher forbids or forces in a reply, as transformers applies it.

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
}

impl Rules {
    /// Changes the scores of the token after `history`, the last `generated` of which are the reply.
    pub fn apply(&self, scores: &mut [f32], history: &[u32], generated: usize, is_last: bool, end_tokens: &[u32]) {
        let set = |scores: &mut [f32], token: u32, score: f32| {
            scores.get_mut(token as usize).into_iter().for_each(|old| *old = score)
        };
        if (1..=history.len()).contains(&self.no_repeat_ngram_size) {
            let recent = &history[history.len() + 1 - self.no_repeat_ngram_size..];
            let repeats = history.windows(self.no_repeat_ngram_size).filter(|run| run.starts_with(recent));
            repeats.for_each(|run| set(scores, run[recent.len()], f32::NEG_INFINITY));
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
        let is_first = generated == usize::from(history.len() - generated == 1 && !self.first.is_empty());
        self.never
            .iter()
            .chain(self.not_first.iter().filter(|_| is_first))
            .for_each(|&token| set(scores, token, f32::NEG_INFINITY));
    }
}
