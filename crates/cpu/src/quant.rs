//! Quantising activations to int8, as the left operand of a product with coded weights.
//!
//! Four bytes make a word, and each block of a row is followed by its groups' scales and sums.

use std::mem::MaybeUninit;

use monojog_ops::coding::{ROTATED_ZERO, RUN};
use monojog_ops::quant::{BLOCK, GROUP, LARGEST, SCALE_RANGE, SHORT_GROUP};
use monojog_ops::{FloatFormat, WeightFormat};

use crate::pack::line_depth;
use crate::rotation::{GROUP_VECTORS, Group, SHORT_VECTORS, padded_lines, rotate};
use crate::rows::{BLOCK_WORDS, Rows};
use crate::simd::{LANES, Line, Simd};
use crate::tile::{Bytes, Grouping};

/// A largest magnitude below this is taken to be this, so that its reciprocal is finite.
pub const SMALLEST: f32 = 1e-30;

const BLOCK_GROUPS: usize = BLOCK / GROUP;
const _: () = assert!(BLOCK == 4 * BLOCK_WORDS && BLOCK_GROUPS == LANES / 2);

/// The numbers that are quantised together for grouped weights, and those in a block.
const STRETCH: usize = LANES * LANES;
const GROUPED_BLOCK: usize = 2 * STRETCH;
/// Where such a block has the scale of each 32 numbers, the sum of each 32, and the sum of each 16.
const SCALES: usize = GROUPED_BLOCK / 4;
const SUMS_OF_32: usize = SCALES + 2 * LANES;
const SUMS_OF_16: usize = SUMS_OF_32 + 2 * LANES;

/// The form in which a product takes its left operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Float(FloatFormat),
    /// Rotated, with a scale for each group of the rotation.
    Rotated,
    /// In order, with a scale for each 32.
    Grouped,
}

impl Input {
    /// For `weights`, where products with bf16 are in `activations`.
    pub fn of(weights: WeightFormat, activations: FloatFormat) -> Self {
        match weights {
            WeightFormat::Float(FloatFormat::Bf16) => Self::Float(activations),
            WeightFormat::Float(_) => Self::Float(FloatFormat::F32),
            WeightFormat::Coded(coding) if coding.is_rotated() => Self::Rotated,
            WeightFormat::Coded(_) => Self::Grouped,
        }
    }

    /// The numbers in a block.
    #[inline(always)]
    pub fn block_width(self) -> usize {
        match self {
            Self::Float(format) => BLOCK_WORDS * line_depth(format),
            Self::Rotated => BLOCK,
            Self::Grouped => GROUPED_BLOCK,
        }
    }

    /// The format and the width of a buffer for rows of `width` numbers.
    pub fn buffer(self, width: usize) -> (FloatFormat, usize) {
        match self {
            Self::Float(format) => (format, width),
            Self::Rotated => (FloatFormat::F32, padded_lines(width) * LANES / 4),
            Self::Grouped => (FloatFormat::F32, width.div_ceil(GROUPED_BLOCK) * BLOCK_WORDS),
        }
    }
}

impl Bytes {
    /// The scales and sums of the quantised row at `block`.
    #[inline(always)]
    pub fn of(block: *const u8, grouping: Grouping) -> Self {
        let (scales, sums) = match grouping {
            Grouping::Rotated => (BLOCK_WORDS, BLOCK_WORDS + BLOCK_GROUPS),
            Grouping::Of32 => (SCALES, SUMS_OF_32),
            Grouping::Of16 => (SCALES, SUMS_OF_16),
        };
        let block = block.cast::<f32>();
        Self { scales: block.wrapping_add(scales), sums: block.wrapping_add(sums), terms: std::ptr::null() }
    }
}

/// The largest magnitude in each lane.
#[inline(always)]
pub fn magnitudes<S: Simd>(simd: S, vectors: impl IntoIterator<Item = S::Vector>) -> S::Vector {
    let mut largest = simd.splat(SMALLEST);
    for vector in vectors {
        largest = simd.max(simd.and(vector, !0 >> 1), largest);
    }
    largest
}

/// Rotates and quantises a row of `width` numbers, of which `load` gives so many from a column on.
///
/// # Safety
/// `output` must be a buffer for such rows that has `row`, and no other thread may be using that.
#[inline(always)]
pub unsafe fn quantise_rotated<S: Simd>(
    simd: S,
    width: usize,
    load: impl Fn(usize, usize) -> Group<S>,
    output: &Rows,
    row: usize,
) {
    for first in (0..width).step_by(BLOCK) {
        let groups = (width - first).min(BLOCK).div_ceil(GROUP);
        let (mut rotated, mut largest) =
            ([MaybeUninit::<Group<S>>::uninit(); BLOCK_GROUPS], [simd.zero(); BLOCK_GROUPS]);
        for (index, (rotated, largest)) in rotated.iter_mut().zip(&mut largest).take(groups).enumerate() {
            let count = GROUP.min(width - first - index * GROUP);
            let mut group = load(first + index * GROUP, count);
            rotate(simd, &mut group, count.next_multiple_of(SHORT_GROUP));
            *largest = magnitudes(simd, group);
            rotated.write(group);
        }
        let largest = simd.fold_eight::<true>(largest);
        let largest = simd.max(largest, simd.splat(simd.max_lanes(largest) / SCALE_RANGE));
        let (factors, steps) =
            (simd.line(simd.div(simd.splat(LARGEST), largest)), simd.line(simd.div(largest, simd.splat(LARGEST))));
        let (block, mut total) = (output.block(first / BLOCK, row).cast::<f32>(), simd.zero());
        // SAFETY: these groups were written above, and the block has room for each and for its spare line.
        unsafe {
            for (index, group) in rotated[..groups].iter().enumerate() {
                let (mut group, mut sum) = (group.assume_init(), simd.zero());
                for vector in &mut group {
                    *vector = simd.round(simd.mul(*vector, simd.splat(factors.0[index])));
                    sum = simd.add(sum, *vector);
                }
                total = simd.mul_add(sum, simd.splat(steps.0[index] / steps.0[0]), total);
                for (line, &vectors) in group.as_chunks::<SHORT_VECTORS>().0.iter().enumerate() {
                    simd.store(block.add(index * GROUP / 4 + line * LANES), simd.pack_bytes(vectors));
                }
            }
            let total = simd.sum_lanes(total);
            for index in 1..groups {
                *block.add(BLOCK_WORDS + index - 1) = steps.0[index - 1] * factors.0[index];
            }
            // A NaN anywhere in the block is in the total, and reaches the result through the last scale.
            *block.add(BLOCK_WORDS + groups - 1) = steps.0[groups - 1] + 0.0 * total;
            *block.add(BLOCK_WORDS + BLOCK_GROUPS).cast::<i32>() =
                (-f32::from(ROTATED_ZERO) * total).round_ties_even() as i32;
        }
    }
}

/// Lane `i` is the sum of vector `i`.
#[inline(always)]
fn sum_each<S: Simd>(simd: S, vectors: &[S::Vector; LANES]) -> S::Vector {
    let mut quarters = [simd.zero(); 4];
    for (quarter, &four) in quarters.iter_mut().zip(vectors.as_chunks().0) {
        *quarter = simd.fold_fours::<false>(four);
    }
    simd.fold_fours::<false>(quarters)
}

#[inline(always)]
unsafe fn quantise_grouped<S: Simd>(simd: S, input: &Rows, output: &Rows, row: usize) {
    for first in (0..input.width).step_by(STRETCH) {
        let (mut vectors, mut largest) = ([simd.zero(); LANES], [simd.zero(); LANES / 2]);
        for (column, four) in (first..input.width).step_by(4 * LANES).zip(vectors.as_chunks_mut().0) {
            // SAFETY: the columns are within the input.
            *four = unsafe { input.load_run::<S, 4>(simd, row, column, (input.width - column).min(4 * LANES)) };
        }
        for (group, &pair) in vectors.as_chunks::<2>().0.iter().enumerate() {
            largest[group] = magnitudes(simd, pair);
        }
        let largest = simd.fold_eight::<true>(largest);
        let factors = simd.line(simd.div(simd.splat(LARGEST), largest));
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = simd.round(simd.mul(*vector, simd.splat(factors.0[index / 2])));
        }
        // A NaN reaches the result through the sum of its group.
        let sums = sum_each(simd, &vectors);
        let (block, offset) = (output.block(first / GROUPED_BLOCK, row).cast::<f32>(), first % GROUPED_BLOCK);
        // SAFETY: the block has room for a whole vector at each of these places.
        unsafe {
            for (line, &[a, b, c, d]) in vectors.as_chunks().0.iter().enumerate() {
                let ([even_low, odd_low], [even_high, odd_high]) = (simd.deinterleave(a, b), simd.deinterleave(c, d));
                let [first, third] = simd.deinterleave(even_low, even_high);
                let [second, fourth] = simd.deinterleave(odd_low, odd_high);
                simd.store(block.add(offset / 4 + line * LANES), simd.pack_bytes([first, second, third, fourth]));
            }
            simd.store(block.add(SCALES + offset / RUN), simd.div(largest, simd.splat(LARGEST)));
            simd.store(block.add(SUMS_OF_32 + offset / RUN), simd.fold_neighbours::<false>(sums, sums));
            simd.store(block.add(SUMS_OF_16 + offset / LANES), sums);
        }
    }
}

/// Quantises one row of `input` into the `form` that `output` is a buffer for. Only a rotated one has `factors`.
///
/// # Safety
/// The row must exist in both buffers, and no other thread may be using that of the output.
#[inline(always)]
pub unsafe fn quantise_row<S: Simd>(
    simd: S,
    form: Input,
    factors: Option<&[Line]>,
    input: &Rows,
    output: &Rows,
    row: usize,
) {
    let (input, output) = (*input, *output);
    // SAFETY: as for this function.
    unsafe {
        if form == Input::Grouped {
            return quantise_grouped(simd, &input, &output, row);
        }
        quantise_rotated(
            simd,
            input.width,
            #[inline(always)]
            |column, count| {
                let mut group = if count == SHORT_GROUP {
                    let ([a, b, c, d], zero) =
                        (input.load_run::<S, SHORT_VECTORS>(simd, row, column, count), simd.zero());
                    [a, b, c, d, zero, zero, zero, zero]
                } else {
                    input.load_run::<S, GROUP_VECTORS>(simd, row, column, count)
                };
                if let Some(factors) = factors {
                    for (vector, factors) in group.iter_mut().zip(&factors[column / LANES..][..GROUP_VECTORS]) {
                        *vector = simd.mul(*vector, simd.read(factors));
                    }
                }
                group
            },
            &output,
            row,
        );
    }
}
