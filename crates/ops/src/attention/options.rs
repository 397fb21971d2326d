//! What a caller can ask of attention.

use super::{Tensor, TensorMut};
use crate::Dropout;

/// Everything but query, key and value. A key is visible only if every option that is given lets it be.
#[derive(Clone, Debug, Default)]
pub struct Options<'a> {
    /// Broadcast to `[..., queries, keys]`. In a bool mask, true means attend. Any other is added to the scores.
    pub mask: Option<Tensor<'a>>,
    /// Hides the keys after each query's position.
    pub causal: bool,
    /// Hides the keys this many places or more from each query's position.
    pub window: Option<usize>,
    /// The queries' positions, for `causal` and `window`.
    pub alignment: Alignment,
    /// For each index of the first axis, how many keys are real. The rest are padding, and are never read.
    pub key_lengths: Option<&'a [usize]>,
    /// Sequences laid end to end, which attend only within themselves.
    pub packed: Option<Packed<'a>>,
    /// The factor on query · key. The default is 1/√(head size).
    pub scale: Option<f64>,
    /// Replaces each scaled score `s` by `softcap · tanh(s / softcap)`, before the mask is added.
    pub softcap: Option<f64>,
    /// Drops weights after the softmax.
    pub dropout: Option<Dropout>,
    /// Lets key and value have fewer heads than the query, each shared by consecutive query heads.
    pub grouped_queries: bool,
}

/// Where the queries of a sequence stand among its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alignment {
    /// Query `i` is at key `i + offset`. The default, 0, is PyTorch's.
    Offset(isize),
    /// The last query is at the last key, as when decoding with a cache.
    End,
}

impl Default for Alignment {
    fn default() -> Self {
        Self::Offset(0)
    }
}

/// The lengths of packed sequences, the same in every head.
#[derive(Clone, Copy, Debug)]
pub struct Packed<'a> {
    /// The queries in each; they add up to all the queries.
    pub queries: &'a [usize],
    /// The keys in each; they add up to all the keys.
    pub keys: &'a [usize],
}

/// A row's log-sum-exp, in two parts so that a huge `largest` cannot swallow the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct LogSumExp {
    /// The largest score.
    pub largest: f64,
    /// The sum of exp(score - largest); 0 for a row that sees no key.
    pub total: f64,
}

impl LogSumExp {
    /// ln Σ exp(score); -∞ for a row that sees no key.
    pub fn value(self) -> f64 {
        self.largest + self.total.ln()
    }
}

/// What the backward pass starts from.
#[derive(Clone, Debug)]
pub struct Upstream<'a> {
    /// The forward pass's output.
    pub output: Tensor<'a>,
    /// The forward pass's log-sum-exp of each row.
    pub log_sum_exp: &'a [LogSumExp],
    /// The gradient of the loss by the output.
    pub output_gradient: Tensor<'a>,
    /// The gradient of the loss by each row's log-sum-exp, if the loss uses them.
    pub log_sum_exp_gradient: Option<&'a [f64]>,
}

/// Where the backward pass writes. Each has its input's shape, and is summed over whatever that input was shared
/// across. What is `None` is not computed.
#[derive(Debug, Default)]
pub struct Gradients<'a> {
    /// By the query.
    pub query: Option<TensorMut<'a>>,
    /// By the key.
    pub key: Option<TensorMut<'a>>,
    /// By the value.
    pub value: Option<TensorMut<'a>>,
    /// By an additive mask. It may have any float type; contiguous f32 is the fastest.
    pub mask: Option<TensorMut<'a>>,
}
