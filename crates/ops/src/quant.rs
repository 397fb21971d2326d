//! Quantised linear layers.
//!
//! Weights and activations are both rotated, a group of inputs at a time, which leaves their product unchanged and
//! spreads any outlier over its whole group. One scale then serves a whole row of weights, and one a group of
//! activations, so that long runs of products can add up in integers.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::random_bits;

/// Rows are padded with zeros to a multiple of this many numbers.
pub const RUN: usize = 64;
/// The numbers that are rotated together. A row's last group may be one run.
pub const GROUP: usize = 2 * RUN;
/// The largest magnitude of a quantised number.
pub const LARGEST: f32 = 127.0;

/// How a model's matrices are quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    /// Eight bits for each weight and each activation.
    Int8,
}

impl FromStr for Quant {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        name.eq_ignore_ascii_case("int8")
            .then_some(Self::Int8)
            .ok_or_else(|| format!("quant is {name:?}, but must be int8"))
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad("int8")
    }
}

/// The groups of a row of `width` numbers, once it is padded.
#[inline]
pub fn groups(width: usize) -> impl Iterator<Item = Range<usize>> {
    let padded = width.next_multiple_of(RUN);
    (0..padded.div_ceil(GROUP)).map(move |group| group * GROUP..padded.min((group + 1) * GROUP))
}

/// What each number of a group is multiplied by before the Hadamard transform, so that a constant row spreads too.
pub fn signs() -> [f32; GROUP] {
    std::array::from_fn(|index| if random_bits(0, index as u64) & 1 == 0 { 1.0 } else { -1.0 })
}

/// `row` as quantisation leaves it, in plain f64: with one scale for the whole row, as a weight's, or one for each
/// group, as an activation's.
pub fn round_trip(row: &[f64], scale_by_group: bool) -> Vec<f64> {
    let signs = signs().map(f64::from);
    let hadamard = |group: &[f64]| -> Vec<f64> {
        let term = |i: usize, j: usize| if (i & j).count_ones().is_multiple_of(2) { group[j] } else { -group[j] };
        (0..group.len())
            .map(|i| (0..group.len()).map(|j| term(i, j)).sum::<f64>() / (group.len() as f64).sqrt())
            .collect()
    };
    let signed = |group: Range<usize>| {
        group.map(|index| row.get(index).map_or(0.0, |x| x * signs[index % GROUP])).collect::<Vec<_>>()
    };
    let mut rotated: Vec<f64> = groups(row.len()).flat_map(|group| hadamard(&signed(group))).collect();
    for numbers in rotated.chunks_mut(if scale_by_group { GROUP } else { usize::MAX }) {
        let step = numbers.iter().fold(f64::MIN_POSITIVE, |largest, x| x.abs().max(largest)) / f64::from(LARGEST);
        numbers.iter_mut().for_each(|number| *number = (*number / step).round_ties_even() * step);
    }
    rotated
        .chunks(GROUP)
        .flat_map(hadamard)
        .zip(signs.iter().cycle())
        .map(|(x, sign)| x * sign)
        .take(row.len())
        .collect()
}
