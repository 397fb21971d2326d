//! A checked call, as the kernels see it.
//!
//! A *problem* is the heads that share their keys and values. Its rows are numbered by token and then by head, and a
//! query's place is its token and its head within the problem.

use std::ops::Range;

use monojog_ops::attention::{Attention, Dtype, Error, Layout, Sizes, Tensor};
use monojog_ops::{FloatFormat, MatrixView};

use crate::attention::mask::ScannedMask;
use crate::attention::row::Heads;
use crate::attention::scores::{Kernel, Query};
use crate::memory::Shared;
use crate::pool::Pool;
use crate::simd::Simd;

pub struct Call<'a, S> {
    pub simd: S,
    pub attention: &'a Attention<'a>,
    pub sizes: Sizes,
    pub kernel: Kernel,
    mask: Option<ScannedMask<'a>>,
}

impl<'a, S: Simd> Call<'a, S> {
    /// No size may be zero. `format` is that of both operands of every product.
    pub fn new(simd: S, pool: &mut Pool, attention: &'a Attention<'a>, format: FloatFormat) -> Result<Self, Error> {
        let sizes @ Sizes { keys, key_size, value_size, .. } = attention.sizes();
        let (scale, softcap) = (attention.scale() as f32, attention.softcap().map(|cap| cap as f32));
        let kernel = Kernel { key_size, value_size, activations: format, scale, softcap, dropout: attention.dropout() };
        let mask = attention.mask().map(|mask| ScannedMask::new(simd, pool, mask, keys)).transpose()?;
        Ok(Self { simd, attention, sizes, kernel, mask })
    }

    pub fn problems(&self) -> usize {
        self.sizes.heads / self.sizes.group
    }

    /// A problem's part of an array with a row for each query or key.
    pub fn heads(&self, storage: Shared<u8>, layout: &Layout, problem: usize) -> Heads {
        Heads::new(storage, layout, self.attention.batch(), problem * self.sizes.group)
    }

    pub fn input_heads(&self, tensor: &Tensor<'_>, problem: usize) -> Heads {
        self.heads(Shared::new(tensor.bytes().as_ptr().cast_mut()), tensor.layout(), problem)
    }

    /// A problem's keys and values, a row for each token.
    pub fn keys_and_values(&self, problem: usize) -> [MatrixView<'a>; 2] {
        let [_, key, value] = self.attention.inputs();
        [key, value].map(|tensor| {
            let layout = tensor.layout();
            let Dtype::Float(format) = layout.dtype() else { unreachable!("other types go through the reference") };
            let origin = layout.head_origin(self.attention.batch(), problem * self.sizes.group) as usize;
            let (shape, strides) =
                ([2, 1].map(|axis| layout.length_from_end(axis)), [2, 1].map(|axis| layout.stride_from_end(axis)));
            MatrixView::new(tensor.bytes(), format, origin, shape, strides)
        })
    }

    /// The index of a query among all rows of the output.
    #[inline(always)]
    pub fn output_row(&self, problem: usize, [token, member]: [usize; 2]) -> usize {
        (problem * self.sizes.group + member) * self.sizes.queries + token
    }

    /// Some `rows` of a problem, among all its tokens or among those `chosen`.
    pub fn queries(&self, problem: usize, rows: Range<usize>, chosen: Option<&[usize]>) -> Vec<Query<'_>> {
        let (group, first_head) = (self.sizes.group, problem * self.sizes.group);
        let mask = self.mask.as_ref().map(|mask| mask.rows(self.attention.batch(), first_head));
        let (mut index, mut member) = (rows.start / group, rows.start % group);
        let query = |_| {
            let place @ [token, _] = [chosen.map_or(index, |chosen| chosen[index]), member];
            let keys = self.attention.visible_keys(first_head + member, token);
            let dropout =
                self.kernel.dropout.map(|dropout| dropout.row(self.output_row(problem, place))).unwrap_or_default();
            (index, member) = if member + 1 < group { (index, member + 1) } else { (index + 1, 0) };
            Query { place, keys, mask: mask.as_ref().map(|row| row(place)), dropout }
        };
        rows.map(query).collect()
    }
}
