//! One reply in progress: from logits to its next piece, and when to stop.

use monojog_text::{StopStrings, TextStream};

use super::{FinishReason, Piece, Sampler};
use crate::Error;

pub struct Generation {
    sampler: Sampler,
    /// Absent when the model has no tokenizer.
    text: Option<TextStream>,
    stops: StopStrings,
    end_tokens: Vec<u32>,
    tokens_left: usize,
}

impl Generation {
    pub fn new(
        sampler: Sampler,
        text: Option<TextStream>,
        stops: Vec<String>,
        end_tokens: Vec<u32>,
        most_tokens: usize,
    ) -> Self {
        Self { sampler, text, stops: StopStrings::new(stops), end_tokens, tokens_left: most_tokens }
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
