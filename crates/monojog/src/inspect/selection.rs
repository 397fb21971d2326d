//! What to look at, checked before any of it is computed.

use std::str::FromStr;

use monojog_ops::{Mask, Stage};
use monojog_text::{Grouping, Passage, Unit};

use super::tables::MOST_TABLES;
use crate::infer::Input;
use crate::load::available_memory;
use crate::{Error, Kind, Model, Prompt};

/// How to make any selection smaller.
pub(super) const NARROW: &str = "choose fewer layers, heads or rows";

/// One of the three kinds of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// From the prompt to itself, in an encoder.
    Encoder,
    /// From each token to those before it.
    Decoder,
    /// From the reply to the prompt, in an encoder-decoder.
    Cross,
}

impl Part {
    fn of(mask: Mask) -> Self {
        match mask {
            Mask::Full | Mask::Around(_) => Self::Encoder,
            Mask::Causal | Mask::Window(_) => Self::Decoder,
            Mask::Cross => Self::Cross,
        }
    }

    /// `encoder`, `decoder` or `cross`.
    pub fn name(self) -> &'static str {
        ["encoder", "decoder", "cross"][self as usize]
    }
}

impl FromStr for Part {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known =
            [Self::Encoder, Self::Decoder, Self::Cross].into_iter().find(|part| name.eq_ignore_ascii_case(part.name()));
        known.ok_or_else(|| Error::Invalid(format!("the part is {name:.80}, but must be encoder, decoder or cross")))
    }
}

/// What to look at. Indices count from 0, and results keep the order that they are given in.
#[derive(Clone, Debug)]
pub struct InspectOptions {
    /// Of an encoder-decoder. By default, cross-attention if there is a `reply`, and otherwise the encoder's.
    pub part: Option<Part>,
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
    /// Whether the weights are only for the [`report`](super::Inspection::report). Of many heads, only their mean is then kept.
    pub for_report: bool,
    /// Whether to keep the residual stream after each of the layers.
    pub hidden_states: bool,
    /// How many of each query's heaviest keys to keep. The default is 5.
    pub top_k: usize,
}

impl Default for InspectOptions {
    fn default() -> Self {
        Self {
            part: None,
            layers: None,
            heads: None,
            rows: None,
            reply: Vec::new(),
            attention: true,
            for_report: false,
            hidden_states: false,
            top_k: 5,
        }
    }
}

/// A checked request to inspect, whose size is known before it runs.
#[derive(Clone, Debug)]
pub struct Selection {
    pub(crate) model: String,
    pub(crate) part: Part,
    pub(crate) input: Input,
    pub(crate) ids: Vec<u32>,
    /// The keys are the first so many of the ids, and the queries start at one of them.
    pub(crate) keys: usize,
    pub(crate) first_query: usize,
    /// Each layer's place among the plan's attention operations.
    pub(crate) operations: Vec<usize>,
    pub(crate) passage: Passage,
    pub(crate) layers: Vec<usize>,
    pub(crate) heads: Vec<usize>,
    pub(crate) rows: Vec<usize>,
    pub(crate) attention: bool,
    pub(crate) mean: bool,
    pub(crate) hidden_states: bool,
    pub(crate) top_k: usize,
}

impl Selection {
    /// Which attention it is.
    pub fn part(&self) -> Part {
        self.part
    }

    /// Every token. For cross-attention they are the prompt's, which are the keys, and then the decoder's.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// How many of them are keys.
    pub fn keys(&self) -> usize {
        self.keys
    }

    /// The units that the keys make.
    pub fn key_units(&self, grouping: Grouping) -> impl Iterator<Item = Unit> {
        self.passage.units(grouping).into_iter().filter(|unit| unit.tokens.end <= self.keys)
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

    /// The places of the chosen queries among the [`ids`](Self::ids).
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
        let (layers, heads, rows, keys) = (self.layers.len(), self.heads.len(), self.rows.len(), self.keys);
        let per_row = if self.attention { keys } else { 0 } + 2 * self.top_k + 1;
        let states = if self.hidden_states { 2 * rows * width } else { 0 };
        let bytes =
            4.0 * layers as f64 * (heads as f64 * (rows as f64 * per_row as f64 + 3.0 * keys as f64) + states as f64)
                + if self.mean { 12.0 * rows as f64 * keys as f64 } else { 0.0 };
        let allowed = 0.8 * available_memory() as f64;
        if bytes <= allowed {
            return Ok(());
        }
        Err(Error::TooLarge(format!(
            "{layers} layers × {heads} heads × {rows} rows × {keys} keys need {:.1} GB, and {:.1} GB can be used; {NARROW}{}",
            bytes / 1e9,
            allowed / 1e9,
            if self.attention || self.mean { ", or keep only the summaries" } else { "" },
        )))
    }
}

impl Model {
    /// The first half of [`inspect`](Self::inspect): tokenizes and checks, without running the model.
    pub fn select<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &InspectOptions) -> Result<Selection, Error> {
        let prompt = prompt.into();
        let (ids, reply) = (self.prompt_ids(prompt)?, &options.reply);
        let part = options.part.unwrap_or(match self.info.kind {
            Kind::Decoder => Part::Decoder,
            Kind::EncoderDecoder if !reply.is_empty() => Part::Cross,
            Kind::Encoder | Kind::EncoderDecoder => Part::Encoder,
        });
        let operations: Vec<_> =
            self.plan.attentions().enumerate().filter(|(_, attend)| Part::of(attend.mask) == part).collect();
        Error::unless(!operations.is_empty(), || format!("this {} has no {} attention", self.info.kind, part.name()))?;
        Error::unless(part != Part::Encoder || reply.is_empty(), || {
            "an encoder does not read the reply; leave it out".into()
        })?;
        let mut input = self.input(&ids, reply)?;
        if part == Part::Encoder {
            input = Input { stage: Stage::Encoder, tokens: ids, ..Input::default() };
        }
        let first_query = if part == Part::Cross { input.source.len() } else { 0 };
        let (ids, queries) = ([&input.source[..first_query], &input.tokens].concat(), input.tokens.len());
        let (keys, shows_prompt) =
            (if part == Part::Cross { first_query } else { queries }, part == Part::Cross || input.source.is_empty());
        let passage = match self.tokenizer() {
            Ok(tokenizer) => {
                let (own, mut passage) = if let Prompt::Text(text) = prompt
                    && shows_prompt
                {
                    tokenizer.encode_passage(text)?
                } else {
                    Default::default()
                };
                tokenizer.spell_onto(&mut passage, &ids[own.len()..])?;
                passage
            }
            Err(_) => Passage::of_ids(&ids),
        };

        let place = |&row: &isize| {
            let place = usize::try_from(row).ok().or(queries.checked_add_signed(row));
            place.ok_or_else(|| Error::Invalid(format!("there is no row {row}; the text has {queries} tokens")))
        };
        let rows = options.rows.as_ref().map(|rows| rows.iter().map(place).collect()).transpose()?;
        let layers = choose("layer", options.layers.clone(), operations.len())?;
        let heads = choose("head", options.heads.clone(), operations[0].1.heads.query)?;
        let mean = options.attention && options.for_report && layers.len() * heads.len() > MOST_TABLES;
        let selection = Selection {
            model: self.info.model.clone(),
            operations: layers.iter().map(|&layer| operations[layer].0).collect(),
            layers,
            heads,
            rows: choose("row", rows, queries)?.into_iter().map(|row| first_query + row).collect(),
            part,
            input,
            keys,
            first_query,
            attention: options.attention && !mean,
            mean,
            hidden_states: options.hidden_states,
            top_k: options.top_k.min(keys),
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
