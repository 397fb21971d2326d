//! One reply in progress: from logits to its next piece, and when to stop.

use monojog_text::{StopStrings, TextStream};

use super::{Drafter, FinishReason, GenerateOptions, Piece, Sampler};
use crate::Error;

pub struct Generation {
    sampler: Sampler,
    /// Absent when the model has no tokenizer.
    text: Option<TextStream>,
    stops: StopStrings,
    end_tokens: Vec<u32>,
    tokens_left: usize,
    drafter: Option<Drafter>,
}

impl Generation {
    pub fn new(
        sampler: Sampler,
        text: Option<TextStream>,
        options: &GenerateOptions,
        end_tokens: Vec<u32>,
        most_tokens: usize,
    ) -> Self {
        let (stops, drafter) =
            (StopStrings::new(options.stop.clone()), (!options.no_speculation).then(Drafter::default));
        Self { sampler, text, stops, end_tokens, tokens_left: most_tokens, drafter }
    }

    /// Up to `most` tokens that may follow `history`, all of which the reply has room for.
    pub fn draft(&mut self, history: &[u32], most: usize) -> Vec<u32> {
        self.drafter.as_mut().map_or_else(Vec::new, |drafter| drafter.draft(history, most.min(self.tokens_left - 1)))
    }

    /// Hears how many tokens of its last draft were right.
    pub fn learn(&mut self, accepted: usize) {
        self.drafter.iter_mut().for_each(|drafter| drafter.learn(accepted));
    }

    /// The piece that follows `history`, given the logits of its last token.
    pub fn next(&mut self, logits: &mut [f32], history: &[u32]) -> Result<Piece, Error> {
        let token = self.sampler.sample(logits, history)?;
        self.tokens_left -= 1;
        let ended = self.end_tokens.contains(&token);
        let decoded = self.text.as_mut().filter(|_| !ended).map(|text| text.push(token)).transpose()?;
        let (mut text, stopped) = self.stops.push(&decoded.unwrap_or_default());
        let finish_reason = match ended || stopped {
            true => Some(FinishReason::Stop),
            false => (self.tokens_left == 0).then_some(FinishReason::Length),
        };
        if finish_reason.is_some() {
            text += &self.stops.flush();
        }
        Ok(Piece { token, text, finish_reason })
    }
}
