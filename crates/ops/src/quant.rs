//! The arithmetic of quantised linear layers, in plain f64.
//!
//! Our own formats rotate weights and activations alike, a group of inputs at a time. That leaves their product
//! unchanged and spreads any outlier over its whole group. One scale then serves a whole row of weights, and one a group
//! of activations, so that long runs of products can add up in integers.

use crate::coding::RUN;
use crate::{Coding, random_bits};

/// The numbers that are rotated together.
pub const GROUP: usize = 128;
/// Rows are padded with zeros to a multiple of this many numbers, so their last group may be this short.
pub const SHORT_GROUP: usize = GROUP / 2;
/// The rotated activations whose products add up in integers.
pub const BLOCK: usize = 8 * GROUP;
/// Within a block, no group's scale is smaller than another's by more than this, which keeps those sums within i32.
pub const SCALE_RANGE: f32 = 128.0;
/// The largest magnitude of a quantised activation.
pub const LARGEST: f32 = 127.0;

/// What each number of a group is multiplied by before the Hadamard transform, so that a constant row spreads too.
pub fn signs() -> [f32; GROUP] {
    std::array::from_fn(|index| if random_bits(0, index as u64) & 1 == 0 { 1.0 } else { -1.0 })
}

fn hadamard(row: &[f64]) -> Vec<f64> {
    let mut transformed = Vec::new();
    for group in row.chunks(GROUP) {
        let term = |i: usize, j: usize| if (i & j).count_ones().is_multiple_of(2) { group[j] } else { -group[j] };
        let sums = (0..group.len()).map(|i| (0..group.len()).map(|j| term(i, j)).sum::<f64>());
        transformed.extend(sums.map(|sum| sum / (group.len() as f64).sqrt()));
    }
    transformed
}

fn signed(row: &[f64]) -> Vec<f64> {
    row.iter().zip(signs().into_iter().cycle()).map(|(x, sign)| x * f64::from(sign)).collect()
}

/// The padded row that the rotation turns into `rotated`.
pub fn rotate_back(rotated: &[f64]) -> Vec<f64> {
    signed(&hadamard(rotated))
}

/// `row` rounded to int8, with a scale for each `group` numbers that is at least `least` of the row's largest.
pub fn round_to_int8(row: &[f64], group: usize, least: f64) -> Vec<f64> {
    let largest = |numbers: &[f64]| numbers.iter().fold(f64::MIN_POSITIVE, |largest, x| x.abs().max(largest));
    let (mut rounded, floor) = (row.to_vec(), least * largest(row));
    for numbers in rounded.chunks_mut(group) {
        let step = largest(numbers).max(floor) / f64::from(LARGEST);
        numbers.iter_mut().for_each(|number| *number = (*number / step).round_ties_even() * step);
    }
    rounded
}

/// A padded row of activations as it is multiplied by weights in `coding`.
pub fn round_activations(row: &[f64], coding: Coding) -> Vec<f64> {
    if !coding.is_rotated() {
        return round_to_int8(row, RUN, 0.0);
    }
    let round = |block| round_to_int8(block, GROUP, SCALE_RANGE.recip().into());
    rotate_back(&hadamard(&signed(row)).chunks(BLOCK).flat_map(round).collect::<Vec<_>>())
}
