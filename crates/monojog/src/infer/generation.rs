//! One reply in progress: from logits to its next piece, and when to stop.

use monojog_cpu::Softmax;
use monojog_ops::random_bits;
use monojog_text::{CallPiece, CallReader, Grammar, Reasoning, StopStrings, TextStream};

use super::{Drafter, FinishReason, Logprobs, Piece, Rules, Sampler, ToolCallPiece};
use crate::Error;

pub struct Generation {
    pub sampler: Sampler,
    /// Absent when the model has no tokenizer.
    pub text: Option<TextStream>,
    pub stops: StopStrings,
    pub end_tokens: Vec<u32>,
    pub rules: Rules,
    pub most_tokens: usize,
    pub generated: usize,
    pub reasoning: Option<Reasoning>,
    pub drafter: Option<Drafter>,
    pub grammar: Option<Grammar>,
    pub calls: Option<CallReader>,
    /// How many of the likeliest tokens to report at each place, if log-probabilities are wanted.
    pub top_logprobs: Option<usize>,
    /// The next position of the prompt whose logits are to be scored, while there is one.
    pub unscored: Option<usize>,
}

impl Generation {
    /// Up to `most` tokens that may follow `history`, all of which the reply has room for.
    pub fn draft(&mut self, history: &[u32], most: usize) -> Vec<u32> {
        self.drafter
            .as_mut()
            .map_or_else(Vec::new, |drafter| drafter.draft(history, most.min(self.most_tokens - self.generated - 1)))
    }

    /// Hears how many tokens of its last draft were right.
    pub fn learn(&mut self, accepted: usize) {
        self.drafter.iter_mut().for_each(|drafter| drafter.learn(accepted));
    }

    /// How likely `token` is under the model's own `logits`.
    pub fn score(&self, logits: &[f32], token: u32, softmax: &mut Softmax) -> Result<Logprobs, Error> {
        self.sampler.logprobs(logits, token, self.top_logprobs.unwrap_or(0), softmax)
    }

    /// The piece that follows `history`, given the logits of its last token.
    pub fn next(&mut self, logits: &mut [f32], history: &[u32], softmax: &mut Softmax) -> Result<Piece, Error> {
        let own = self.top_logprobs.map(|_| logits.to_vec());
        let token = self.choose(logits, history, softmax)?;
        let logprobs = own.map(|logits| self.score(&logits, token, softmax)).transpose()?;
        self.emit(token, logprobs, history.len())
    }

    /// Turns the `logits` after a beam's `history` into what each token would add to its score.
    pub fn beam_scores<'a>(
        &self,
        logits: &'a mut [f32],
        history: &[u32],
        generated: usize,
        softmax: &mut Softmax,
    ) -> Result<&'a [f32], Error> {
        let mut normalise = |logits: &mut [f32]| {
            let shift = self.sampler.log_sum_exp(logits, softmax)? as f32;
            logits.iter_mut().for_each(|logit| *logit -= shift);
            Ok::<_, Error>(())
        };
        normalise(logits)?;
        self.rules.favour(logits, history);
        let mut sampler = self.sampler.clone();
        sampler.read(&history[..history.len() - generated]);
        sampler.adjust(logits, history);
        self.rules.apply(logits, history, generated, generated + 1 == self.most_tokens, &self.end_tokens);
        // A beam that is left no token is dropped.
        if self.rules.renormalises && logits.iter().any(|&score| score > f32::NEG_INFINITY) {
            normalise(logits)?;
        }
        Ok(self.sampler.choices(logits))
    }

    /// The piece of the next `token`, which is at `position` of its sequence.
    pub fn emit(&mut self, token: u32, logprobs: Option<Logprobs>, position: usize) -> Result<Piece, Error> {
        self.generated += 1;
        let (ended, is_full) = (self.end_tokens.contains(&token), self.generated == self.most_tokens);
        let is_answer = !ended && !self.reasoning.as_ref().is_some_and(|reasoning| reasoning.takes(token));
        let is_whole =
            self.grammar.as_mut().filter(|_| is_answer).map(|grammar| grammar.push(token)).transpose()? == Some(true);
        let decoded =
            self.text.as_mut().filter(|_| !ended).map(|text| text.push(token)).transpose()?.unwrap_or_default();
        let [reasoning, answer] = match &mut self.reasoning {
            Some(reasoning) => reasoning.push(token, &decoded),
            None => [String::new(), decoded],
        };
        let is_last = ended || is_whole || is_full;
        let (words, calls) = match &mut self.calls {
            Some(reader) => reader.push(&answer, is_last),
            None => (answer, Vec::new()),
        };
        let (mut text, stopped) = self.stops.push(&words);
        if is_last || stopped {
            text += &self.stops.flush();
        }
        let was_forced = is_full && self.rules.last.contains(&token);
        let finish_reason = match (ended && !was_forced) || is_whole {
            _ if stopped => Some(FinishReason::Stop),
            true if self.calls.as_ref().is_some_and(CallReader::has_whole_calls) => Some(FinishReason::ToolCalls),
            true => Some(FinishReason::Stop),
            false => is_full.then_some(FinishReason::Length),
        };
        let id =
            |index: usize| format!("call_{:016x}", random_bits(!self.sampler.seed(), (position << 16 | index) as u64));
        let with_id = |CallPiece { index, name, arguments }| ToolCallPiece {
            index,
            id_and_name: name.map(|name| (id(index), name)),
            arguments,
        };
        let tool_calls = calls.into_iter().filter(|_| !stopped).map(with_id).collect();
        Ok(Piece { token, text, reasoning, tool_calls, logprobs, finish_reason })
    }

    fn choose(&mut self, logits: &mut [f32], history: &[u32], softmax: &mut Softmax) -> Result<u32, Error> {
        self.rules.favour(logits, history);
        self.sampler.adjust(logits, history);
        self.rules.apply(logits, history, self.generated, self.generated + 1 == self.most_tokens, &self.end_tokens);
        match (&mut self.grammar, &self.reasoning) {
            (None, _) => {}
            // The grammar is the answer's, which is still to come.
            (Some(_), Some(reasoning)) if reasoning.is_open() => {
                self.end_tokens.iter().for_each(|&end| {
                    logits.get_mut(end as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY)
                });
            }
            (Some(grammar), reasoning) => {
                // The likeliest of all is the likeliest of those allowed, if it is one.
                let likeliest =
                    self.sampler.is_greedy().then(|| self.sampler.draw(logits, history.len(), softmax)).transpose()?;
                if let Some(token) =
                    likeliest.filter(|token| !self.end_tokens.contains(token) && grammar.allows(*token))
                {
                    return Ok(token);
                }
                let opener = reasoning
                    .as_ref()
                    .and_then(Reasoning::opener)
                    .and_then(|id| Some((id as usize, *logits.get(id as usize)?)));
                grammar.mask(logits, &self.end_tokens)?;
                opener.into_iter().for_each(|(id, logit)| logits[id] = logit);
            }
        }
        self.sampler.draw(logits, history.len(), softmax)
    }
}
