//! The attention weights of chosen queries, which the forward pass never holds.

use std::f32::consts::LOG2_E;
use std::slice;

use super::forward::{Group, Pass};
use super::products::{BLOCK_KEYS, score_vectors};
use super::scores::{Kernel, Query};
use crate::memory::Scratch;
use crate::rows::{ROW_LINES, Rows, vectors};
use crate::simd::math::{EXP2_FOR_F32, exp2};
use crate::simd::{LANES, Simd};
use crate::watch::Watch;

/// Writes each query's weights on all `keys` keys, before dropout, where `destination` says for its index.
///
/// # Safety
/// As for [`Group`], and each destination must be `keys` numbers that no other thread uses.
pub unsafe fn write_weights<S: Simd>(
    simd: S,
    (scratch, watch): (&mut Scratch, &Watch<'_>),
    kernel: &Kernel,
    group: &impl Group,
    keys: usize,
    destination: impl Fn(usize, &Query<'_>) -> *mut f32,
) {
    let pass = Pass::new(simd, kernel, group);
    let rows: Vec<*mut f32> = pass.queries.iter().enumerate().map(|(index, query)| destination(index, query)).collect();
    simd.enter(
        #[inline(always)]
        // SAFETY: every column is below `keys`.
        || unsafe {
            rows.iter().for_each(|&row| slice::from_raw_parts_mut(row, keys).fill(f32::NEG_INFINITY));
            pass.for_each_tile(
                pass.blocks.clone(),
                scratch.split(pass.working_lines()),
                watch,
                #[inline(always)]
                |tile, scores| {
                    for (row, scores) in scores.chunks_exact_mut(ROW_LINES).take(tile.queries.len()).enumerate() {
                        let factor = simd.splat(tile.row(row).finish(simd, kernel, scores, None));
                        let to = Rows::plain(rows[tile.first_row + row], keys);
                        for index in score_vectors(&tile.keys) {
                            let column = tile.block * BLOCK_KEYS + index * LANES;
                            let count = keys.saturating_sub(column).min(LANES);
                            to.store(simd, 0, column, count, simd.mul(simd.read(&scores[index]), factor));
                        }
                    }
                },
            );
            for &row in &rows {
                softmax(simd, &Rows::plain(row, keys));
            }
        },
    );
}

/// In place, on the first row. One that is all -∞ becomes zeros.
#[inline(always)]
unsafe fn softmax<S: Simd>(simd: S, row: &Rows) {
    let (hidden, mut largest, mut total) = (simd.splat(f32::NEG_INFINITY), simd.splat(f32::MIN), 0.0);
    // SAFETY: the caller vouches for the row.
    unsafe {
        for (column, count) in vectors(row.width) {
            largest = simd.max(simd.keep_first(count, row.load(simd, 0, column, count), hidden), largest);
        }
        let (largest, mut sum) = (simd.splat(simd.max_lanes(largest)), simd.zero());
        for (column, count) in vectors(row.width) {
            let scores = simd.keep_first(count, row.load(simd, 0, column, count), hidden);
            let weights = exp2(simd, EXP2_FOR_F32, simd.mul(simd.sub(scores, largest), simd.splat(LOG2_E)));
            row.store(simd, 0, column, count, weights);
            sum = simd.add(sum, weights);
            if (column + LANES).is_multiple_of(BLOCK_KEYS) || column + count == row.width {
                (total, sum) = (total + f64::from(simd.sum_lanes(sum)), simd.zero());
            }
        }
        let factor = simd.splat(if total == 0.0 { 0.0 } else { total.recip() as f32 });
        for (column, count) in vectors(row.width) {
            row.store(simd, 0, column, count, simd.mul(row.load(simd, 0, column, count), factor));
        }
    }
}
