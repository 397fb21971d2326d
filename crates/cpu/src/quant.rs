//! Rotating and quantising rows of weights and activations to int8.
//!
//! A run of 64 numbers becomes one line, in which word `i` holds numbers `i`, `i + 16`, `i + 32` and `i + 48`. From
//! there on a quantised row is laid out as a row of f32 a quarter as wide. Weights are stored plus 128, because the
//! instruction multiplies unsigned bytes by signed ones.
//!
//! The spare line of each block of activations holds its groups' scales, and then the sums that undo that 128.

use std::sync::LazyLock;

use monojog_ops::MatrixView;
use monojog_ops::quant::{GROUP, LARGEST, RUN, groups, signs};

use crate::pack::load_run;
use crate::rows::{BLOCK_WORDS, Rows};
use crate::simd::{LANES, Line, Simd};

/// The words in a group, and the groups in a block.
pub const GROUP_WORDS: usize = GROUP / 4;
pub const BLOCK_GROUPS: usize = BLOCK_WORDS / GROUP_WORDS;

const RUN_VECTORS: usize = RUN / LANES;
const GROUP_VECTORS: usize = GROUP / LANES;
const WEIGHT_OFFSET: f32 = 128.0;

static SIGNS: LazyLock<[f32; GROUP]> = LazyLock::new(signs);

type Group<S> = [<S as Simd>::Vector; GROUP_VECTORS];

/// The words that a row of `width` numbers takes.
pub fn words(width: usize) -> usize {
    width.next_multiple_of(RUN) / 4
}

#[inline(always)]
fn apply_signs<S: Simd>(simd: S, group: &mut Group<S>, length: usize) {
    let (signs, unit) = (SIGNS.as_ptr(), simd.splat((length as f32).sqrt().recip()));
    for (index, vector) in group.iter_mut().enumerate() {
        // SAFETY: there is a sign for each number of a group.
        *vector = simd.mul(*vector, simd.mul(unsafe { simd.load(signs.add(index * LANES)) }, unit));
    }
}

/// The Hadamard transform of the first `N` vectors, without its factor. Every stage has the same shape.
#[inline(always)]
fn butterflies<S: Simd, const N: usize>(simd: S, group: &mut Group<S>) {
    for _ in 0..(N * LANES).ilog2() {
        let before = *group;
        for pair in 0..N / 2 {
            let [even, odd] = simd.deinterleave(before[2 * pair], before[2 * pair + 1]);
            (group[pair], group[pair + N / 2]) = (simd.add(even, odd), simd.sub(even, odd));
        }
    }
}

#[inline(always)]
fn hadamard<S: Simd>(simd: S, group: &mut Group<S>, length: usize) {
    if length == GROUP {
        butterflies::<S, GROUP_VECTORS>(simd, group)
    } else {
        butterflies::<S, RUN_VECTORS>(simd, group)
    }
}

/// Rotates a group, whose vectors past `length` are zero, and returns the largest magnitude in each lane.
#[inline(always)]
fn rotate<S: Simd>(simd: S, group: &mut Group<S>, length: usize) -> S::Vector {
    apply_signs(simd, group, length);
    hadamard(simd, group, length);
    let (mut highest, mut lowest) = (group[0], group[0]);
    for &vector in &group[1..] {
        (highest, lowest) = (simd.max(vector, highest), simd.min(vector, lowest));
    }
    simd.max(highest, simd.sub(simd.zero(), lowest))
}

/// The step between quantised numbers, and its reciprocal.
#[inline(always)]
fn steps(largest: f32) -> (f32, f32) {
    (largest / LARGEST, if largest < 1e-30 { 0.0 } else { LARGEST / largest })
}

/// Quantises one row of activations.
///
/// # Safety
/// The row must exist in both buffers, `output` must be [`words`] wide, and no other thread may be using its row.
#[inline(always)]
pub unsafe fn quantise_row<S: Simd>(simd: S, input: &Rows, output: &Rows, row: usize) {
    for (index, columns) in groups(input.width).enumerate() {
        // SAFETY: the columns read are within the input, and each group has its lines and its two spare words.
        unsafe {
            let mut group =
                input.load_run::<S, GROUP_VECTORS>(simd, row, columns.start, GROUP.min(input.width - columns.start));
            let (step, factor) = steps(simd.max_lanes(rotate(simd, &mut group, columns.len())));
            let mut sum = simd.zero();
            for vector in &mut group {
                *vector = simd.round(simd.mul(*vector, simd.splat(factor)));
                sum = simd.add(sum, *vector);
            }
            let (block, place) = (output.block(index / BLOCK_GROUPS, row).cast::<f32>(), index % BLOCK_GROUPS);
            for (run, &vectors) in group.as_chunks::<RUN_VECTORS>().0.iter().enumerate() {
                simd.store(block.add(place * GROUP_WORDS + run * LANES), simd.pack_bytes(vectors));
            }
            // A NaN anywhere in the group is in the sum, and reaches the result through the scale.
            let sum = simd.sum_lanes(sum);
            *block.add(BLOCK_WORDS + place) = step + 0.0 * sum;
            *block.add(BLOCK_WORDS + BLOCK_GROUPS + place).cast::<i32>() = (-WEIGHT_OFFSET * sum) as i32;
        }
    }
}

/// Quantises one row of weights into `lines`, and returns its scale. `rotated` has a line for each 16 numbers.
#[inline(always)]
pub fn quantise_weights<S: Simd>(
    simd: S,
    source: &MatrixView<'_>,
    row: usize,
    rotated: &mut [Line],
    lines: &mut [Line],
) -> f32 {
    let (mut largest, mut poison) = (simd.zero(), simd.zero());
    for columns in groups(source.shape()[1]) {
        let mut group = [simd.zero(); GROUP_VECTORS];
        for (index, vector) in group.iter_mut().enumerate() {
            *vector = load_run(simd, source, row, columns.start + index * LANES);
        }
        largest = simd.max(rotate(simd, &mut group, columns.len()), largest);
        poison = simd.mul_add(group[0], simd.zero(), poison);
        for (line, vector) in rotated[columns.start / LANES..columns.end / LANES].iter_mut().zip(group) {
            *line = simd.line(vector);
        }
    }
    let (step, factor) = steps(simd.max_lanes(largest));
    for (line, run) in lines.iter_mut().zip(rotated.as_chunks::<RUN_VECTORS>().0) {
        let mut vectors = [simd.zero(); RUN_VECTORS];
        for (vector, numbers) in vectors.iter_mut().zip(run) {
            *vector = simd.add(simd.round(simd.mul(simd.read(numbers), simd.splat(factor))), simd.splat(WEIGHT_OFFSET));
        }
        *line = simd.line(simd.pack_bytes(vectors));
    }
    step + simd.sum_lanes(poison)
}

/// Turns a row of weights, given by its words, back into numbers.
///
/// # Safety
/// The row must exist in `output`, and no other thread may be using it.
#[inline(always)]
pub unsafe fn restore_row<S: Simd>(simd: S, word: impl Fn(usize) -> u32, scale: f32, output: &Rows, row: usize) {
    for columns in groups(output.width) {
        let mut group = [simd.zero(); GROUP_VECTORS];
        for (run, vectors) in group[..columns.len() / LANES].chunks_exact_mut(RUN_VECTORS).enumerate() {
            let words: [u32; LANES] = std::array::from_fn(|lane| word(columns.start / 4 + run * LANES + lane));
            for (byte, vector) in vectors.iter_mut().enumerate() {
                *vector =
                    simd.read(&Line(words.map(|word| (f32::from(word.to_le_bytes()[byte]) - WEIGHT_OFFSET) * scale)));
            }
        }
        hadamard(simd, &mut group, columns.len());
        apply_signs(simd, &mut group, columns.len());
        // SAFETY: the columns written are within the output.
        unsafe { output.store_run(simd, row, columns.start, GROUP.min(output.width - columns.start), group) };
    }
}
