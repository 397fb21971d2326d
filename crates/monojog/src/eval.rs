//! How well a model predicts a text, and how far it is from another.

use std::f64::consts::LN_2;
use std::ops::ControlFlow;

use monojog_cpu::{Level, Softmax};
use serde::Serialize;

use crate::{Error, Model};

/// The rows of logits held at once.
const ROWS: usize = 192;
const DEFAULT_CONTEXT: usize = 1024;

/// How to evaluate.
#[derive(Clone, Copy, Default)]
pub struct EvalOptions<'a> {
    /// The text is read in windows of this many tokens, each from scratch. The default is 1,024, or the model's context.
    pub context: Option<usize>,
    /// The reference for `kl` and `top1`. It must have the same tokenizer.
    pub against: Option<&'a Model>,
}

/// Means over every token of a text but the first, which nothing precedes unless the tokenizer adds a start token.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The tokens that were predicted.
    pub tokens: usize,
    /// The window.
    pub context: usize,
    /// e to the mean loss. It is comparable only between models with the same tokenizer.
    pub perplexity: f64,
    /// The loss in bits, over the UTF-8 bytes of those tokens.
    pub bits_per_byte: f64,
    /// The KL divergence of the model from the reference, in nats per token.
    pub kl: Option<f64>,
    /// How often the two have the same likeliest token.
    pub top1: Option<f64>,
}

struct Sums {
    level: Level,
    softmax: Softmax,
    loss: f64,
    kl: f64,
    agreements: usize,
}

impl Model {
    /// Scores `text`. `on_progress` is told the tokens done and the total, and can stop it.
    pub fn eval(
        &self,
        text: &str,
        options: EvalOptions<'_>,
        mut on_progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<Evaluation, Error> {
        [Some(self), options.against]
            .into_iter()
            .flatten()
            .try_for_each(|model| model.check_kind("eval", &[crate::Kind::Decoder]))?;
        let (ids, tokenizer, vocabulary) = (self.encode(text)?, self.tokenizer()?, self.info.vocabulary);
        // Each window starts with whatever the tokenizer puts before a text.
        let opening = tokenizer.opening()?.len();
        let (opening, first) = (&ids[..opening], opening.max(1));
        Error::unless(ids.len() > first, || "the text is too short to have a token to predict".into())?;
        let longest = options.against.map_or(usize::MAX, |other| other.info.context).min(self.info.context);
        let context = options.context.unwrap_or(DEFAULT_CONTEXT.min(longest));
        Error::unless(context > opening.len() && context <= longest, || {
            format!("the context is {context}, but must be from {} to {longest}", opening.len() + 1)
        })?;
        if let Some(other) = options.against {
            Error::unless(other.info.vocabulary == vocabulary && other.encode(text)? == ids, || {
                format!(
                    "{} and {} have different tokenizers, so their predictions cannot be compared",
                    self.info.model, other.info.model
                )
            })?;
        }

        let (mut sums, mut done) =
            (Sums { level: self.level, softmax: Softmax::default(), loss: 0.0, kl: 0.0, agreements: 0 }, first);
        while done < ids.len() {
            // A window reads the last token that the one before predicted.
            let lead = if done == first { &[][..] } else { opening };
            let start = if done == first { 0 } else { done - 1 };
            let end = (ids.len() - 1).min(start + context - lead.len());
            let window = [lead, &ids[start..end]].concat();
            for targets in ids[done..=end].chunks(ROWS) {
                done += targets.len();
                let read = &window[..lead.len() + done - 1 - start];
                let logits = self.last_logits(read, targets.len(), || false)?;
                let reference =
                    options.against.map(|other| other.last_logits(read, targets.len(), || false)).transpose()?;
                for (row, &target) in targets.iter().enumerate() {
                    let columns = row * vocabulary..(row + 1) * vocabulary;
                    sums.add(&logits[columns.clone()], reference.as_ref().map(|all| &all[columns]), target)?;
                }
                if on_progress(done - first, ids.len() - first).is_break() {
                    return Err(Error::Interrupted);
                }
            }
        }
        if !(sums.loss + sums.kl).is_finite() {
            return Err(Error::NotFinite);
        }
        let unscored = if opening.is_empty() { tokenizer.token_bytes(ids[0], true)?.len() } else { 0 };
        let (tokens, bytes) = (ids.len() - first, text.len().saturating_sub(unscored).max(1));
        let mean = |sum: f64| options.against.map(|_| sum / tokens as f64);
        let (perplexity, bits_per_byte) = ((sums.loss / tokens as f64).exp(), sums.loss / LN_2 / bytes as f64);
        Ok(Evaluation {
            tokens,
            context,
            perplexity,
            bits_per_byte,
            kl: mean(sums.kl),
            top1: mean(sums.agreements as f64),
        })
    }
}

impl Sums {
    fn add(&mut self, logits: &[f32], reference: Option<&[f32]>, target: u32) -> Result<(), Error> {
        let wrong =
            || Error::Invalid(format!("token id {target} is outside the model's vocabulary of {}", logits.len()));
        let (largest, log_total) = self.weigh(logits)?;
        self.loss += log_total - f64::from(*logits.get(target as usize).ok_or_else(wrong)?);
        if let Some(reference) = reference {
            let (reference_largest, reference_log_total) = self.weigh(reference)?;
            let gaps = reference.iter().zip(logits).map(|(theirs, ours)| f64::from(theirs - ours));
            let gap: f64 = self.softmax.weights().iter().zip(gaps).map(|(&weight, gap)| f64::from(weight) * gap).sum();
            self.kl += gap / self.softmax.total() - reference_log_total + log_total;
            let top = |logits: &[f32], largest| logits.iter().position(|&logit| logit == largest);
            self.agreements += usize::from(top(logits, largest) == top(reference, reference_largest));
        }
        Ok(())
    }

    /// The largest logit and the log-sum-exp. Their weights stay in `softmax`.
    fn weigh(&mut self, logits: &[f32]) -> Result<(f32, f64), Error> {
        let largest = Softmax::largest(self.level, logits).ok_or(Error::NotFinite)?;
        self.softmax.fill(self.level, logits, largest, 1.0);
        Ok((largest, f64::from(largest) + self.softmax.total().ln()))
    }
}
