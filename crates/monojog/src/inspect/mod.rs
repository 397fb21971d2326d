//! What a model attended to.
//!
//! The model runs as it always does, and only the chosen rows of attention are recomputed beside it.

mod array;
mod grouped;
mod npz;
mod page;
mod recorder;
mod selection;
mod svg;
mod tables;

use std::ops::Range;
use std::sync::Arc;

pub use array::Array;
pub use grouped::{Grouped, View};
pub(crate) use recorder::Recorder;
use recorder::heaviest;
pub use selection::{InspectOptions, Part, Selection};

use crate::{Error, Grouping, Model, Prompt};

/// What was seen. Layers, heads and queries are in the order of its [`Selection`], and keys are its first
/// [`keys`](Selection::keys) tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// What was looked at.
    pub selection: Selection,
    /// `[layer, head, query, key]`, unless only summaries were asked for. Masked keys have 0.
    pub attention: Option<Array<f32>>,
    /// `[1, 1, query, key]`, in its place for a report of many heads.
    mean: Option<Array<f32>>,
    /// `[layer, query, width]`: the residual stream after each layer, if asked for.
    pub hidden_states: Option<Array<f32>>,
    /// `[layer, head, query, rank]`: the keys with the most weight, or -1 where a query sees no more.
    pub top_keys: Array<i32>,
    /// Their weights.
    pub top_weights: Array<f32>,
    /// `[layer, head]`: the entropy of a query's weights in nats, averaged over the queries. It is 0 for one key.
    pub entropy: Array<f32>,
    /// `[layer, head, key]`: the weight on each key, averaged over the queries.
    pub received: Array<f32>,
}

impl Model {
    /// Looks inside the model as it reads `prompt`.
    ///
    /// ```no_run
    /// use monojog::{InspectOptions, LoadOptions, Model, View};
    ///
    /// let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", &LoadOptions::default())?;
    /// let options = InspectOptions { layers: Some(vec![3]), heads: Some(vec![0, 1]), ..Default::default() };
    /// let seen = model.inspect("The cat eats fish because it is hungry", &options)?;
    /// assert_eq!(seen.attention.as_ref().unwrap().shape(), [1, 2, 8, 8]);
    /// std::fs::write("attention.html", seen.html(View::default())?)?;
    /// # Ok::<(), monojog::Error>(())
    /// ```
    pub fn inspect<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &InspectOptions) -> Result<Inspection, Error> {
        self.inspect_selection(self.select(prompt, options)?, || false)
    }

    /// The second half of [`inspect`](Self::inspect), for a selection that this model made. `interrupted` is asked
    /// between steps whether to give up.
    pub fn inspect_selection(
        &self,
        selection: Selection,
        interrupted: impl FnMut() -> bool,
    ) -> Result<Inspection, Error> {
        Error::unless(selection.model == self.info.model, || "the selection was made by another model".into())?;
        let outputs: Vec<_> = self
            .plan
            .block_outputs()
            .iter()
            .filter(|output| self.plan.nodes()[output.0].stage == selection.input.stage)
            .collect();
        let states = selection.layers.iter().filter(|_| selection.hidden_states).map(|&layer| *outputs[layer]);
        let recorder = Arc::new(Recorder::new(&self.plan, &selection, states.collect()));
        self.observe(selection.input.clone(), recorder.clone(), interrupted)?;
        let (mut inspection, states) = recorder.finish(selection)?;
        let shape = vec![states.len(), inspection.selection.rows.len(), self.info.width];
        inspection.hidden_states = inspection.selection.hidden_states.then(|| Array::new(shape, states.concat()));
        Ok(inspection)
    }
}

impl Inspection {
    /// `[layer, head, span]`: the weight on each span of tokens, averaged over the queries.
    pub fn totals(&self, spans: &[Range<usize>]) -> Result<Array<f32>, Error> {
        let tokens = self.selection.keys;
        let fits = |span: &Range<usize>| span.start <= span.end && span.end <= tokens;
        Error::unless(spans.iter().all(fits), || format!("a span lies outside the {tokens} tokens"))?;
        let heads = self.received.numbers().chunks(tokens);
        let totals =
            heads.flat_map(|received| spans.iter().map(|span| received[span.clone()].iter().sum::<f32>())).collect();
        Ok(Array::new([self.entropy.shape(), &[spans.len()]].concat(), totals))
    }

    /// The text of each word, grapheme or token, and their [`totals`](Self::totals).
    pub fn totals_by(&self, grouping: Grouping) -> (Vec<String>, Array<f32>) {
        let (spans, labels): (Vec<_>, _) =
            self.selection.key_units(grouping).map(|unit| (unit.tokens, unit.text)).unzip();
        (labels, self.totals(&spans).expect("units lie within the tokens"))
    }

    fn weights(&self) -> Result<&Array<f32>, Error> {
        self.attention
            .as_ref()
            .ok_or_else(|| Error::Invalid("this needs the attention itself, but only summaries were kept".into()))
    }
}
