//! What to look at, checked before any of it is computed.

use monojog_text::Passage;

use crate::load::available_memory;
use crate::{Error, Model, Prompt};

/// How to make any selection smaller.
pub(super) const NARROW: &str = "choose fewer layers, heads or rows";

/// What to look at. Indices count from 0, and results keep the order that they are given in.
#[derive(Clone, Debug)]
pub struct InspectOptions {
    /// By default, all.
    pub layers: Option<Vec<usize>>,
    /// Query heads, in each of those layers. By default, all.
    pub heads: Option<Vec<usize>>,
    /// The positions of the queries; a negative one counts from the end. By default, all.
    pub rows: Option<Vec<isize>>,
    /// Tokens that follow the prompt, such as a [`Reply`](crate::Reply)'s. They are seen exactly as they were generated.
    pub reply: Vec<u32>,
    /// Whether to keep the weights themselves, as by default. The summaries alone grow only in step with the text.
    pub attention: bool,
    /// Whether to keep the residual stream after each of the layers.
    pub hidden_states: bool,
    /// How many of each query's heaviest keys to keep. The default is 5.
    pub top_k: usize,
}

impl Default for InspectOptions {
    fn default() -> Self {
        Self {
            layers: None,
            heads: None,
            rows: None,
            reply: Vec::new(),
            attention: true,
            hidden_states: false,
            top_k: 5,
        }
    }
}

/// A checked request to inspect, whose size is known before it runs.
#[derive(Clone, Debug)]
pub struct Selection {
    pub(crate) model: String,
    pub(crate) ids: Vec<u32>,
    pub(crate) passage: Passage,
    pub(crate) layers: Vec<usize>,
    pub(crate) heads: Vec<usize>,
    pub(crate) rows: Vec<usize>,
    pub(crate) attention: bool,
    pub(crate) hidden_states: bool,
    pub(crate) top_k: usize,
}

impl Selection {
    /// Every token.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The text, from which labels are cut: the caller's own where there is one, and otherwise decoded.
    pub fn passage(&self) -> &Passage {
        &self.passage
    }

    /// A label for each token: the whole graphemes that it touches.
    pub fn tokens(&self) -> Vec<String> {
        self.passage.units(crate::Grouping::Token).into_iter().map(|unit| unit.text).collect()
    }

    /// The chosen layers.
    pub fn layers(&self) -> &[usize] {
        &self.layers
    }

    /// The chosen heads.
    pub fn heads(&self) -> &[usize] {
        &self.heads
    }

    /// The positions of the chosen queries.
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// The layer and the head, as indices into the results, of every chosen head.
    pub(super) fn all_heads(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let heads = self.heads.len();
        (0..self.layers.len() * heads).map(move |index| [index / heads, index % heads])
    }

    pub(super) fn title(&self, [layer, head]: [usize; 2]) -> String {
        format!("Layer {}, head {}", self.layers[layer], self.heads[head])
    }

    fn check_memory(&self, width: usize) -> Result<(), Error> {
        let (layers, heads, rows, keys) = (self.layers.len(), self.heads.len(), self.rows.len(), self.ids.len());
        let per_row = if self.attention { keys } else { 0 } + 2 * self.top_k + 1;
        let states = if self.hidden_states { 2 * rows * width } else { 0 };
        let bytes =
            4.0 * layers as f64 * (heads as f64 * (rows as f64 * per_row as f64 + 3.0 * keys as f64) + states as f64);
        let allowed = 0.8 * available_memory() as f64;
        if bytes <= allowed {
            return Ok(());
        }
        Err(Error::TooLarge(format!(
            "{layers} layers × {heads} heads × {rows} rows × {keys} keys need {:.1} GB, and {:.1} GB can be used; {NARROW}{}",
            bytes / 1e9,
            allowed / 1e9,
            if self.attention { ", or keep only the summaries" } else { "" },
        )))
    }
}

impl Model {
    /// The first half of [`inspect`](Self::inspect): tokenizes and checks, without running the model.
    pub fn select<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &InspectOptions) -> Result<Selection, Error> {
        let prompt = prompt.into();
        let ids = [self.prompt_ids(prompt)?, options.reply.clone()].concat();
        self.check_prompt(&ids, 0)?;
        let passage = match self.tokenizer() {
            Ok(tokenizer) => {
                let (own, mut passage) =
                    if let Prompt::Text(text) = prompt { tokenizer.encode_passage(text)? } else { Default::default() };
                tokenizer.spell_onto(&mut passage, &ids[own.len()..])?;
                passage
            }
            Err(_) => Passage::of_ids(&ids),
        };

        let place = |&row: &isize| {
            let place = usize::try_from(row).ok().or(ids.len().checked_add_signed(row));
            place.ok_or_else(|| Error::Invalid(format!("there is no row {row}; the text has {} tokens", ids.len())))
        };
        let rows = options.rows.as_ref().map(|rows| rows.iter().map(place).collect()).transpose()?;
        let selection = Selection {
            model: self.info.model.clone(),
            layers: choose("layer", options.layers.clone(), self.info.layers)?,
            heads: choose("head", options.heads.clone(), self.info.heads)?,
            rows: choose("row", rows, ids.len())?,
            attention: options.attention,
            hidden_states: options.hidden_states,
            top_k: options.top_k.min(ids.len()),
            ids,
            passage,
        };
        selection.check_memory(self.info.width).map(|()| selection)
    }
}

fn choose(kind: &str, chosen: Option<Vec<usize>>, count: usize) -> Result<Vec<usize>, Error> {
    let (chosen, mut is_taken) = (chosen.unwrap_or_else(|| (0..count).collect()), vec![false; count]);
    Error::unless(!chosen.is_empty(), || format!("no {kind} is chosen"))?;
    for &index in &chosen {
        Error::unless(index < count, || format!("there is no {kind} {index}; the {kind}s are 0 to {}", count - 1))?;
        Error::unless(!std::mem::replace(&mut is_taken[index], true), || format!("{kind} {index} is chosen twice"))?;
    }
    Ok(chosen)
}
