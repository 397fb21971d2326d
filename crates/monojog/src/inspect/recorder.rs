//! The observer that keeps a selection's weights and values, and sums them up as they come.

use monojog_ops::{Observer, Plan, Value};
use parking_lot::Mutex;

use super::{Array, Inspection, Selection};
use crate::Error;

/// Totals are whole multiples of 2⁻³⁶, so that the order in which threads add them changes nothing.
const TOTAL_UNIT: f64 = (1_u64 << 36) as f64;

/// Flat, with `[layer, head]` outermost.
#[derive(Default)]
struct Kept {
    attention: Vec<f32>,
    top_keys: Vec<i32>,
    top_weights: Vec<f32>,
    /// By query; NaN until it has been seen. One that was preempted is seen again.
    entropies: Vec<f32>,
    totals: Vec<u64>,
    /// `[query, key]`, over all heads.
    sums: Vec<u64>,
    /// `[value][query × width]`.
    values: Vec<Vec<f32>>,
    saw_nan: bool,
}

pub struct Recorder {
    /// The chosen attention operations.
    layers: Vec<usize>,
    heads: Vec<usize>,
    values: Vec<Value>,
    /// Ascending, and for each its index among the chosen rows.
    positions: Vec<usize>,
    rows: Vec<usize>,
    keys: usize,
    top_k: usize,
    kept: Mutex<Kept>,
}

impl Recorder {
    pub fn new(plan: &Plan, selection: &Selection, values: Vec<Value>) -> Self {
        let Selection { operations: layers, heads, rows, keys, first_query, top_k, attention, mean, .. } = selection;
        let (all_heads, keys) = (layers.len() * heads.len(), *keys);
        let queries = all_heads * rows.len();
        let kept = Kept {
            attention: vec![0.0; if *attention { queries * keys } else { 0 }],
            top_keys: vec![-1; queries * top_k],
            top_weights: vec![0.0; queries * top_k],
            entropies: vec![f32::NAN; queries],
            totals: vec![0; all_heads * keys],
            sums: vec![0; if *mean { rows.len() * keys } else { 0 }],
            values: values.iter().map(|value| vec![0.0; rows.len() * plan.nodes()[value.0].width]).collect(),
            saw_nan: false,
        };
        let mut order: Vec<(usize, usize)> = rows.iter().map(|row| row - first_query).zip(0..).collect();
        order.sort_unstable();
        let (positions, rows) = order.into_iter().unzip();
        Self {
            layers: layers.clone(),
            heads: heads.clone(),
            values,
            positions,
            rows,
            keys,
            top_k: *top_k,
            kept: kept.into(),
        }
    }

    /// What was seen, and the rows of each value.
    pub fn finish(&self, selection: Selection) -> Result<(Inspection, Vec<Vec<f32>>), Error> {
        let kept = std::mem::take(&mut *self.kept.lock());
        if kept.saw_nan {
            return Err(Error::NotFinite);
        }
        let queries = self.rows.len();
        let shape = |rest: &[usize]| [&[self.layers.len(), self.heads.len()], rest].concat();
        let mean = |entropies: &[f32]| (entropies.iter().copied().map(f64::from).sum::<f64>() / queries as f64) as f32;
        let means = |totals: &[u64], count: usize| {
            totals.iter().map(|&total| (total as f64 / TOTAL_UNIT / count as f64) as f32).collect()
        };
        let inspection = Inspection {
            attention: selection.attention.then(|| Array::new(shape(&[queries, self.keys]), kept.attention)),
            mean: selection.mean.then(|| {
                Array::new(vec![1, 1, queries, self.keys], means(&kept.sums, self.layers.len() * self.heads.len()))
            }),
            hidden_states: None,
            top_keys: Array::new(shape(&[queries, self.top_k]), kept.top_keys),
            top_weights: Array::new(shape(&[queries, self.top_k]), kept.top_weights),
            entropy: Array::new(shape(&[]), kept.entropies.chunks(queries).map(mean).collect()),
            received: Array::new(shape(&[self.keys]), means(&kept.totals, queries)),
            selection,
        };
        Ok((inspection, kept.values))
    }

    fn row(&self, position: usize) -> usize {
        self.rows[self.positions.partition_point(|&earlier| earlier < position)]
    }
}

impl Observer for Recorder {
    fn positions(&self) -> &[usize] {
        &self.positions
    }

    fn heads(&self, layer: usize) -> &[usize] {
        if self.layers.contains(&layer) { &self.heads } else { &[] }
    }

    fn values(&self) -> &[Value] {
        &self.values
    }

    fn see_weights(&self, layer: usize, head: usize, position: usize, weights: &[f32]) {
        let head = index_of(&self.layers, layer) * self.heads.len() + index_of(&self.heads, head);
        let row = self.row(position);
        let query = head * self.rows.len() + row;
        let (entropy, top) = (entropy(weights), heaviest(weights, self.top_k));

        let kept = &mut *self.kept.lock();
        kept.saw_nan |= entropy.is_nan();
        if !std::mem::replace(&mut kept.entropies[query], entropy).is_nan() {
            return;
        }
        if let Some(row) = kept.attention.get_mut(query * self.keys..query * self.keys + weights.len()) {
            row.copy_from_slice(weights);
        }
        for (place, (key, weight)) in (query * self.top_k..).zip(top) {
            (kept.top_keys[place], kept.top_weights[place]) = (key as i32, weight);
        }
        add(&mut kept.totals[head * self.keys..], weights);
        add(kept.sums.get_mut(row * self.keys..).unwrap_or_default(), weights);
    }

    fn see_value(&self, value: Value, position: usize, row: &[f32]) {
        self.kept.lock().values[index_of(&self.values, value)][self.row(position) * row.len()..][..row.len()]
            .copy_from_slice(row);
    }
}

fn add(totals: &mut [u64], weights: &[f32]) {
    // Adding 2⁵² leaves the nearest whole number in the low bits, without a slow conversion.
    const WHOLE: f64 = (1_u64 << 52) as f64;
    for (total, &weight) in totals.iter_mut().zip(weights) {
        *total = total.wrapping_add((f64::from(weight) * TOTAL_UNIT + WHOLE).to_bits().wrapping_sub(WHOLE.to_bits()));
    }
}

fn index_of<T: PartialEq>(chosen: &[T], one: T) -> usize {
    chosen.iter().position(|other| *other == one).expect("only what was asked for is shown")
}

/// In nats.
fn entropy(weights: &[f32]) -> f32 {
    let term = |&weight: &f32| f64::from(weight * weight.max(f32::MIN_POSITIVE).ln());
    (0.0 - weights.iter().map(term).sum::<f64>()) as f32
}

/// The `count` largest weights with their places, largest first, and the earlier of two equal ones first.
pub fn heaviest(weights: &[f32], count: usize) -> Vec<(usize, f32)> {
    let mut top: Vec<(usize, f32)> = Vec::with_capacity(count + 1);
    for (place, &weight) in weights.iter().enumerate() {
        if top.len() < count || top.last().is_some_and(|last| weight > last.1) {
            top.insert(top.partition_point(|other| other.1 >= weight), (place, weight));
            top.truncate(count);
        }
    }
    top
}
