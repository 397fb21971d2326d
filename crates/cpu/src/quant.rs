//! Quantising activations to int8, as the left operand of a product with coded weights.
//!
//! Four bytes make a word, and each block of a row is followed by its groups' scales and sums.

use monojog_ops::coding::{ROTATED_ZERO, RUN};
use monojog_ops::quant::{GROUP, LARGEST, groups};
use monojog_ops::{FloatFormat, WeightFormat};

use crate::pack::line_depth;
use crate::rotation::{GROUP_VECTORS, Group, SHORT_VECTORS, padded_lines, rotate};
use crate::rows::{BLOCK_WORDS, Rows};
use crate::simd::{LANES, Simd};
use crate::tile::{Bytes, Grouping};

/// A largest magnitude below this is taken to be this, so that its reciprocal is finite.
pub const SMALLEST: f32 = 1e-30;

/// The groups in a block of rotated activations. Their scales fill half of its spare line, and their sums the rest.
const BLOCK_GROUPS: usize = 4 * BLOCK_WORDS / GROUP;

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
            Self::Rotated => 4 * BLOCK_WORDS,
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
    /// The scales and sums of the quantised row at `block`, from its number `first` on.
    #[inline(always)]
    pub fn of(block: *const u8, first: usize, grouping: Grouping) -> Self {
        let (scales, sums) = match grouping {
            Grouping::Rotated => (BLOCK_WORDS + first / GROUP, BLOCK_WORDS + BLOCK_GROUPS + first / GROUP),
            Grouping::Of32 => (SCALES + first / RUN, SUMS_OF_32 + first / RUN),
            Grouping::Of16 => (SCALES + first / RUN, SUMS_OF_16 + first / LANES),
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
    for (index, columns) in groups(width).enumerate() {
        let mut group = load(columns.start, GROUP.min(width - columns.start));
        rotate(simd, &mut group, columns.len());
        let largest = simd.max_lanes(magnitudes(simd, group));
        let (factor, mut sum) = (simd.splat(LARGEST / largest), simd.zero());
        for vector in &mut group {
            *vector = simd.round(simd.mul(*vector, factor));
            sum = simd.add(sum, *vector);
        }
        let (block, place) = (output.block(index / BLOCK_GROUPS, row).cast::<f32>(), index % BLOCK_GROUPS);
        // SAFETY: each group has its lines and its two spare words.
        unsafe {
            for (line, &vectors) in group.as_chunks::<SHORT_VECTORS>().0.iter().enumerate() {
                simd.store(block.add(place * GROUP / 4 + line * LANES), simd.pack_bytes(vectors));
            }
            // A NaN anywhere in the group is in the sum, and reaches the result through the scale.
            let sum = simd.sum_lanes(sum);
            *block.add(BLOCK_WORDS + place) = largest / LARGEST + 0.0 * sum;
            *block.add(BLOCK_WORDS + BLOCK_GROUPS + place).cast::<i32>() = (-f32::from(ROTATED_ZERO) * sum) as i32;
        }
    }
}

/// Lane `i` is the sum of the lanes of vector `i`, or the `LARGEST`.
#[inline(always)]
fn fold<S: Simd, const LARGEST: bool>(simd: S, vectors: &[S::Vector; LANES]) -> S::Vector {
    let mut quarters = [simd.zero(); 4];
    for (quarter, &four) in quarters.iter_mut().zip(vectors.as_chunks().0) {
        *quarter = simd.fold_fours::<LARGEST>(four);
    }
    simd.fold_fours::<LARGEST>(quarters)
}

#[inline(always)]
unsafe fn quantise_grouped<S: Simd>(simd: S, input: &Rows, output: &Rows, row: usize) {
    for first in (0..input.width).step_by(STRETCH) {
        let (mut vectors, mut largest) = ([simd.zero(); LANES], [simd.zero(); LANES]);
        for (column, four) in (first..input.width).step_by(4 * LANES).zip(vectors.as_chunks_mut().0) {
            // SAFETY: the columns are within the input.
            *four = unsafe { input.load_run::<S, 4>(simd, row, column, (input.width - column).min(4 * LANES)) };
        }
        for (group, &pair) in vectors.as_chunks::<2>().0.iter().enumerate() {
            (largest[group], largest[group + LANES / 2]) = (magnitudes(simd, pair), magnitudes(simd, pair));
        }
        let largest = fold::<S, true>(simd, &largest);
        let factors = simd.line(simd.div(simd.splat(LARGEST), largest));
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = simd.round(simd.mul(*vector, simd.splat(factors.0[index / 2])));
        }
        // A NaN reaches the result through the sum of its group.
        let sums = fold::<S, false>(simd, &vectors);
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

/// Quantises one row of `input` into the `form` that `output` is a buffer for.
///
/// # Safety
/// The row must exist in both buffers, and no other thread may be using that of the output.
#[inline(always)]
pub unsafe fn quantise_row<S: Simd>(simd: S, form: Input, input: &Rows, output: &Rows, row: usize) {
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
                if count != GROUP / 2 {
                    return input.load_run::<S, GROUP_VECTORS>(simd, row, column, count);
                }
                let ([a, b, c, d], zero) = (input.load_run::<S, SHORT_VECTORS>(simd, row, column, count), simd.zero());
                [a, b, c, d, zero, zero, zero, zero]
            },
            &output,
            row,
        );
    }
}
