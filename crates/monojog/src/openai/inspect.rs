//! A request to see what a model attends to, in the manner of the others.

use serde_json::{Map, Value, json};

use super::fields::{Fields, wrong};
use crate::{Error, InspectOptions, Model, OwnedPrompt, View};

/// The most weights that one request may have recomputed, that a page may be drawn from, and numbers that it may get back.
const MOST_WEIGHTS: usize = 1 << 30;
const MOST_PAGE_WEIGHTS: usize = 1 << 26;
const MOST_NUMBERS: usize = 1 << 21;

/// A request whose fields are all understood.
pub struct InspectRequest {
    prompt: OwnedPrompt,
    options: InspectOptions,
    wants_page: bool,
}

/// What it gets.
pub enum Inspected {
    /// The tokens and the summaries.
    Summaries(Value),
    /// The viewer.
    Page(String),
}

impl InspectRequest {
    /// Its `model` is for the caller to look at.
    pub fn new(body: Map<String, Value>) -> Result<Self, Error> {
        let mut fields = Fields(body);
        let prompt = match (fields.conversation()?, fields.prompts("prompt")?) {
            (Some(conversation), None) => conversation,
            (None, Some(mut prompts)) if prompts.len() == 1 => prompts.remove(0),
            _ => return Err(wrong("prompt", "give one prompt, or else messages")),
        };
        let wants_page = match fields.take::<String>("format", "json or html")?.as_deref() {
            None | Some("json") => false,
            Some("html") => true,
            Some(_) => return Err(wrong("format", "it must be json or html")),
        };
        let options = InspectOptions {
            for_report: false,
            part: fields
                .take::<String>("part", "a string")?
                .map(|part| part.parse().map_err(|error| wrong("part", error)))
                .transpose()?,
            layers: fields.take("layers", "a list of indices")?,
            heads: fields.take("heads", "a list of indices")?,
            rows: fields.take("rows", "a list of positions")?,
            reply: fields.take("reply", "a list of token ids")?.unwrap_or_default(),
            attention: wants_page,
            hidden_states: false,
            top_k: fields.count("top_k")?.unwrap_or(InspectOptions::default().top_k),
        };
        fields.finish().map(|()| Self { prompt, options, wants_page })
    }

    /// `interrupted` is asked between steps whether to give up.
    pub fn run(&self, model: &Model, interrupted: impl FnMut() -> bool) -> Result<Inspected, Error> {
        let selection = model.select(self.prompt.borrow(), &self.options)?;
        let (heads, rows, keys) =
            (selection.layers().len() * selection.heads().len(), selection.rows().len(), selection.keys());
        let (weights, numbers) =
            (heads.saturating_mul(rows * keys), heads.saturating_mul(keys + 2 * rows * selection.top_k));
        let most_weights = if self.wants_page { MOST_PAGE_WEIGHTS } else { MOST_WEIGHTS };
        if weights > most_weights || numbers > MOST_NUMBERS {
            return Err(Error::TooLarge(format!(
                "{heads} heads × {rows} rows × {keys} keys are {weights} weights, with {numbers} numbers of summaries; the limits are \
                 {most_weights} and {MOST_NUMBERS}, so choose fewer layers, heads or rows"
            )));
        }
        if self.wants_page {
            selection.check_html(View::default())?;
            return model.inspect_selection(selection, interrupted)?.html(View::default()).map(Inspected::Page);
        }
        let seen = model.inspect_selection(selection, interrupted)?;
        Ok(Inspected::Summaries(json!({
            "object": "inspection", "tokens": seen.selection.tokens(), "ids": seen.selection.ids(),
            "layers": seen.selection.layers(), "heads": seen.selection.heads(), "rows": seen.selection.rows(),
            "entropy": seen.entropy, "received": seen.received, "top_keys": seen.top_keys, "top_weights": seen.top_weights,
        })))
    }
}
