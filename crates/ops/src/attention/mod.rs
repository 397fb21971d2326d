//! Attention as a library call: softmax(query · keyᵀ · scale + mask) · value on borrowed arrays.
//!
//! Arguments, broadcasting and results are those of PyTorch's `scaled_dot_product_attention`. [`Attention::new`]
//! checks a call, a back end runs it, and [`reference`] says in f64 what the result must be.

mod options;
pub mod reference;
mod tensor;
mod visibility;

use std::ops::Range;

pub use half::{bf16, f16};
pub use options::{Alignment, Gradients, LogSumExp, Options, Packed, Upstream};
use tensor::Axes;
pub use tensor::{Dtype, Element, Layout, Tensor, TensorMut};
use visibility::Visibility;

use crate::Dropout;

/// Why a call was refused or did not finish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Shapes that do not fit together, or an option out of range.
    #[error("{0}")]
    Shape(String),
    /// Element types that do not fit together.
    #[error("{0}")]
    Type(String),
    /// The system refused memory or threads.
    #[error("{0}")]
    Resources(String),
    /// The caller asked for the work to stop. The outputs hold no result.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    fn unless(holds: bool, message: impl FnOnce() -> String) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::Shape(message())) }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Resources(error.to_string())
    }
}

/// `count` zeros, or an error if there is no memory for them.
pub fn zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>, Error> {
    let mut zeros = Vec::new();
    zeros.try_reserve_exact(count).map_err(|_| Error::Resources(format!("no memory for {count} numbers")))?;
    zeros.resize(count, T::default());
    Ok(zeros)
}

/// The most numbers in a head, which bounds the kernels' working memory.
pub const LARGEST_HEAD: usize = 1 << 16;

/// The sizes of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// The query heads, over all batch axes.
    pub heads: usize,
    /// How many consecutive heads share both their keys and their values.
    pub group: usize,
    /// The queries in a head.
    pub queries: usize,
    /// The keys in a head.
    pub keys: usize,
    /// The numbers in a query or a key.
    pub key_size: usize,
    /// The numbers in a value.
    pub value_size: usize,
}

/// A checked call.
#[derive(Clone, Debug)]
pub struct Attention<'a> {
    inputs: [Tensor<'a>; 3],
    options: Options<'a>,
    batch: Axes<usize>,
    sizes: Sizes,
    visibility: Visibility<'a>,
}

impl<'a> Attention<'a> {
    /// `query` is `[..., queries, size]`, `key` is `[..., keys, size]` and `value` is `[..., keys, value size]`, all of
    /// one float type. The leading axes broadcast, and the last of them is the heads.
    pub fn new(query: Tensor<'a>, key: Tensor<'a>, value: Tensor<'a>, mut options: Options<'a>) -> Result<Self, Error> {
        let layouts @ [q, k, v] = [&query, &key, &value].map(Tensor::layout);
        if q.dtype() == Dtype::Bool || k.dtype() != q.dtype() || v.dtype() != q.dtype() {
            let [q, k, v] = layouts.map(Layout::dtype);
            return Err(Error::Type(format!(
                "query, key and value must have one float type, but have {q}, {k} and {v}"
            )));
        }
        let shapes = || format!("query has shape {:?}, key {:?} and value {:?}", q.shape(), k.shape(), v.shape());
        let fail = |problem: &str| Error::Shape(format!("{problem}: {}", shapes()));
        let check = |holds: bool, problem: &str| if holds { Ok(()) } else { Err(fail(problem)) };
        check(layouts.iter().all(|layout| layout.shape().len() >= 2), "each input needs at least two axes")?;
        check(q.length_from_end(1) == k.length_from_end(1), "query and key must have the same head size")?;
        check(k.length_from_end(2) == v.length_from_end(2), "key and value must have the same length")?;
        check(q.length_from_end(1).max(v.length_from_end(1)) <= LARGEST_HEAD, "a head can have at most 65536 numbers")?;
        check(
            q.length_from_end(2).max(k.length_from_end(2)) <= u32::MAX as usize,
            "a sequence must be shorter than 2³²",
        )?;

        let batch = broadcast(layouts, options.grouped_queries).map_err(fail)?;
        let heads = batch.iter().try_fold(1_usize, |heads, &length| heads.checked_mul(length));
        let sharing =
            |layout: &Layout| batch.last().map_or(1, |heads| (heads / layout.length_from_end(3).max(1)).max(1));
        let sizes = Sizes {
            heads: heads
                .filter(|heads| heads.checked_mul(q.length_from_end(2)).is_some())
                .ok_or_else(|| fail("there are too many rows"))?,
            group: greatest_common_divisor(sharing(k), sharing(v)),
            queries: q.length_from_end(2),
            keys: k.length_from_end(2),
            key_size: q.length_from_end(1),
            value_size: v.length_from_end(1),
        };
        if let Some(mask) = options.mask.as_ref().map(|mask| mask.layout().shape()) {
            let scores = [&batch[..], &[sizes.queries, sizes.keys]].concat();
            let fits = mask.iter().rev().zip(scores.iter().rev()).all(|(&own, &full)| own == full || own == 1);
            Error::unless(fits && mask.len() <= scores.len(), || {
                format!(
                    "attn_mask has shape {mask:?}, which does not broadcast to the scores' {scores:?}; {}",
                    shapes()
                )
            })?;
        }
        check_numbers(&options)?;
        options.dropout.take_if(|dropout| dropout.probability == 0.0);
        let visibility = Visibility::new(&options, &batch, sizes)?;
        Ok(Self { inputs: [query, key, value], options, batch, sizes, visibility })
    }

    /// Query, key and value.
    pub fn inputs(&self) -> &[Tensor<'a>; 3] {
        &self.inputs
    }

    /// The dense mask.
    pub fn mask(&self) -> Option<&Tensor<'a>> {
        self.options.mask.as_ref()
    }

    /// The type of the inputs, and so of the output.
    pub fn dtype(&self) -> Dtype {
        self.inputs[0].layout().dtype()
    }

    /// The leading axes, after broadcasting.
    pub fn batch(&self) -> &[usize] {
        &self.batch
    }

    /// Its sizes.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// The factor on query · key.
    pub fn scale(&self) -> f64 {
        self.options.scale.unwrap_or_else(|| (self.sizes.key_size.max(1) as f64).sqrt().recip())
    }

    /// The soft cap on the scores.
    pub fn softcap(&self) -> Option<f64> {
        self.options.softcap
    }

    /// The dropout, if it drops anything. Its rows are numbered as the output's.
    pub fn dropout(&self) -> Option<Dropout> {
        self.options.dropout
    }

    /// The keys that a query can see, before the dense mask.
    #[inline]
    pub fn visible_keys(&self, head: usize, query: usize) -> Range<usize> {
        self.visibility.keys(head, query)
    }

    /// `[..., queries, value size]`.
    pub fn output_shape(&self) -> Vec<usize> {
        [&self.batch[..], &[self.sizes.queries, self.sizes.value_size]].concat()
    }

    /// The rows of the output, each of which has a log-sum-exp.
    pub fn rows(&self) -> usize {
        self.sizes.heads * self.sizes.queries
    }

    /// `[..., rows, keys]`: the shape of the weights of `rows` chosen queries.
    pub fn weights_shape(&self, rows: usize) -> Vec<usize> {
        [&self.batch[..], &[rows, self.sizes.keys]].concat()
    }

    /// Checks the outputs of the forward pass.
    pub fn check_forward(&self, output: &Layout, log_sum_exps: Option<usize>) -> Result<(), Error> {
        check_array("the output", output, self.dtype(), &self.output_shape())?;
        self.check_per_row("log_sum_exp", log_sum_exps)
    }

    /// Checks a request for the weights of some queries: contiguous f32, or f64 for f64 inputs.
    pub fn check_weights(&self, rows: &[usize], weights: &Layout) -> Result<(), Error> {
        let (last, queries) = (rows.iter().max(), self.sizes.queries);
        Error::unless(last < Some(&queries), || {
            format!("the weights of row {} were asked of {queries} queries", last.unwrap_or(&0))
        })?;
        let dtype = if self.dtype() == Dtype::F64 { Dtype::F64 } else { Dtype::F32 };
        check_array("the array of weights", weights, dtype, &self.weights_shape(rows.len()))?;
        Error::unless(weights.is_contiguous(), || "the array of weights must be contiguous".into())
    }

    /// Checks the arguments of the backward pass.
    pub fn check_backward(&self, upstream: &Upstream<'_>, gradients: &Gradients<'_>) -> Result<(), Error> {
        self.check_forward(upstream.output.layout(), Some(upstream.log_sum_exp.len()))?;
        check_array("the output's gradient", upstream.output_gradient.layout(), self.dtype(), &self.output_shape())?;
        self.check_per_row("log_sum_exp_gradient", upstream.log_sum_exp_gradient.map(<[f64]>::len))?;
        let named = [
            ("query's gradient", &gradients.query),
            ("key's gradient", &gradients.key),
            ("value's gradient", &gradients.value),
        ];
        for ((name, gradient), input) in named.into_iter().zip(&self.inputs) {
            gradient
                .iter()
                .try_for_each(|gradient| check_array(name, gradient.layout(), self.dtype(), input.layout().shape()))?;
        }
        match (gradients.mask.as_ref().map(TensorMut::layout), self.mask().map(Tensor::layout)) {
            (None, _) => Ok(()),
            (Some(gradient), Some(mask)) if ![mask.dtype(), gradient.dtype()].contains(&Dtype::Bool) => {
                check_array("the mask's gradient", gradient, gradient.dtype(), mask.shape())
            }
            _ => Err(Error::Type("only an additive mask has a gradient, and it is a float array".into())),
        }
    }

    fn check_per_row(&self, name: &str, count: Option<usize>) -> Result<(), Error> {
        let (rows, count) = (self.rows(), count.unwrap_or(self.rows()));
        Error::unless(count == rows, || format!("{name} has {count} entries, but the output has {rows} rows"))
    }
}

/// The leading axes of the result, or what is wrong with those of query, key and value.
fn broadcast(layouts: [&Layout; 3], grouped_queries: bool) -> Result<Axes<usize>, &'static str> {
    let rank = layouts.iter().map(|layout| layout.shape().len()).max().unwrap_or(0);
    let length_of = |axis: usize| {
        let lengths @ [query, key, value] = layouts.map(|layout| layout.length_from_end(axis));
        let full = lengths.into_iter().find(|&length| length != 1).unwrap_or(1);
        let divides = |heads: usize| heads == query || (heads > 0 && query % heads == 0);
        match (axis == 3, divides(key) && divides(value)) {
            (true, true) if grouped_queries => Ok(query),
            (true, false) if grouped_queries => Err("the key's and the value's heads must divide the query's"),
            _ if lengths.iter().all(|&length| length == full || length == 1) => Ok(full),
            (true, true) => Err("the numbers of heads differ, which needs enable_gqa"),
            _ => Err("the leading axes do not broadcast"),
        }
    };
    (3..=rank).rev().map(length_of).collect()
}

fn check_numbers(&Options { scale, softcap, dropout, .. }: &Options<'_>) -> Result<(), Error> {
    let (scale, softcap) = (scale.unwrap_or(1.0), softcap.unwrap_or(1.0));
    let probability = dropout.map_or(0.0, |dropout| dropout.probability);
    Error::unless((scale as f32).is_finite(), || format!("scale is {scale}, but must be finite"))?;
    Error::unless((softcap as f32).is_normal() && softcap > 0.0, || {
        format!("softcap is {softcap}, but must be finite and above 0")
    })?;
    Error::unless((0.0..=1.0).contains(&probability), || format!("dropout_p is {probability}, but must be from 0 to 1"))
}

fn check_array(name: &str, layout: &Layout, dtype: Dtype, shape: &[usize]) -> Result<(), Error> {
    if layout.dtype() != dtype {
        return Err(Error::Type(format!("{name} is {}, but must be {dtype}", layout.dtype())));
    }
    Error::unless(layout.shape() == shape, || format!("{name} has shape {:?}, but must have {shape:?}", layout.shape()))
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
