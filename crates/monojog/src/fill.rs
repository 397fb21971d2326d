//! Filling the blanks in a text, with a masked language model.

use monojog_ops::Stage;
use serde::Serialize;

use crate::infer::Input;
use crate::{Error, FinishReason, Model, NextToken, Prompt};

/// Either spelling stands for the model's own.
const MASKS: [&str; 2] = ["[MASK]", "<mask>"];

/// A text with its blanks filled.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Filled {
    /// With the likeliest token in each blank.
    pub text: String,
    /// Those tokens.
    pub tokens: Vec<u32>,
    /// The length of the text.
    pub prompt_tokens: usize,
    /// Always `Stop`, as a reply has it.
    pub finish_reason: FinishReason,
    /// The likeliest tokens for each blank.
    pub blanks: Vec<Vec<NextToken>>,
    /// What was lost of the text on its way to tokens.
    pub warnings: Vec<String>,
}

impl Model {
    /// Whether it is a masked language model.
    pub fn can_fill(&self) -> bool {
        self.plan.last_stage() == Stage::Encoder && self.plan.output_matrix().is_some() && self.labels.is_none()
    }

    /// The `top` likeliest tokens for each `[MASK]` or `<mask>` in `text`. Each blank is one token, and is filled while the
    /// others are still blank.
    pub fn fill(&self, text: &str, top: usize) -> Result<Filled, Error> {
        Error::unless(self.can_fill(), || {
            "filling blanks needs a masked language model, such as google-bert/bert-base-multilingual-cased".into()
        })?;
        Error::unless(top > 0, || "at least one token must be asked for".into())?;
        let tokenizer = self.tokenizer()?;
        let own = MASKS.into_iter().find_map(|mask| Some((mask, tokenizer.token_id(mask)?)));
        let (mask, mask_id) =
            own.ok_or_else(|| Error::Invalid(format!("the tokenizer has neither {}", MASKS.join(" nor "))))?;
        let text = MASKS.iter().fold(text.to_owned(), |text, other| text.replace(other, mask));
        self.check_bytes(text.len())?;
        let input = tokenizer.encode_input(&text, None)?;
        self.check_prompt(&input.ids, 0)?;
        let places: Vec<usize> = (0..input.ids.len()).filter(|&place| input.ids[place] == mask_id).collect();
        let (Some(&first), Some(&last)) = (places.first(), places.last()) else {
            return Err(Error::Invalid(format!(
                "this model fills blanks, and the text has none; write {mask} in place of a word"
            )));
        };

        let logits = self.score(
            Input { stage: Stage::Encoder, tokens: input.ids.clone(), ..Input::default() },
            first..last + 1,
            || false,
        )?;
        let likeliest = |place: &usize| {
            self.likeliest(&logits[(place - first) * self.info.vocabulary..][..self.info.vocabulary], top)
        };
        let blanks = places.iter().map(likeliest).collect::<Result<Vec<_>, _>>()?;
        let words = blanks.iter().map(|choices| choices[0].text.trim()).chain([""]);
        Ok(Filled {
            text: text.split(mask).zip(words).flat_map(<[&str; 2]>::from).collect(),
            tokens: blanks.iter().map(|choices| choices[0].id).collect(),
            prompt_tokens: input.ids.len(),
            finish_reason: FinishReason::Stop,
            warnings: self.losses(&[Prompt::Text(&text)], &[input], self.info.context),
            blanks,
        })
    }
}
