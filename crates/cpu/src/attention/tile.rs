//! One tile of queries at one block of keys: from its scores to its mix of the values.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use monojog_ops::FloatFormat;

use super::bytes::{Gains, mix_byte_values};
use super::partial::Partial;
use super::products::{BLOCK_KEYS, Operand, mix_values, score_vectors};
use super::scores::{Kernel, Query, ScoreRow, Sight, largest};
use crate::rows::{ROW_LINES, Rows};
use crate::simd::math::{EXP2_FOR_BF16, EXP2_FOR_F32, exp2};
use crate::simd::{Line, Simd};

/// A tile of rows at a block that some of them see, with query · key in `scores`.
pub struct Tile<'a> {
    pub index: usize,
    pub first_row: usize,
    pub block: usize,
    pub queries: &'a [Query<'a>],
    pub sights: &'a [Sight],
    pub keys: Range<usize>,
    /// Whether each row sees the whole block, with no mask.
    pub is_whole: bool,
    pub values: &'a Operand,
}

impl Tile<'_> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> ScoreRow<'_> {
        ScoreRow { query: &self.queries[row], sight: &self.sights[row], block: self.block, keys: &self.keys }
    }
}

/// The softmax of a tile's scores within their block, and the mix of the block's values. A `PLAIN` tile is whole, and its
/// scores are only scaled; knowing that changes no result.
#[inline(always)]
pub unsafe fn attend_tile<S: Simd, const PLAIN: bool>(
    simd: S,
    kernel: &Kernel,
    tile: &Tile<'_>,
    scores: &mut [Line],
    partial: &mut Partial<'_>,
) {
    let (rows, keys) = (tile.queries.len(), if PLAIN { 0..BLOCK_KEYS } else { tile.keys.clone() });
    let vectors = score_vectors(&keys);
    let (mut factors, mut by_lane) = (simd.splat(kernel.scale), [Line::default(); 6]);
    for (row, scores) in scores.chunks_exact_mut(ROW_LINES).take(rows).enumerate() {
        if !PLAIN {
            // SAFETY: as for `forward`.
            factors =
                simd.select(1 << row, simd.splat(unsafe { tile.row(row).finish(simd, kernel, scores, None) }), factors);
        }
        by_lane[row] = simd.line(largest(simd, &scores[vectors.clone()]));
    }
    let (peaks, exponents) =
        (simd.line(simd.fold_rows::<true>(&by_lane)), simd.line(simd.mul(factors, simd.splat(LOG2_E))));
    let (score_rows, mixed) =
        (scores.chunks_exact_mut(ROW_LINES).take(rows).enumerate(), (&mut *partial.mixed, partial.panels));
    // SAFETY: the values hold every key that the tile sees, and each key up to the next whole pair gets a weight.
    unsafe {
        if let Some(scales) = &tile.values.scales {
            let (mut gains, mut units) = (Gains::new(simd, scales, tile.sights[0].keys.end), [0.0; 6]);
            for (row, scores) in score_rows {
                if !PLAIN && row > 0 && tile.sights[row].keys != tile.sights[row - 1].keys {
                    gains = Gains::new(simd, scales, tile.sights[row].keys.end);
                }
                (by_lane[row], units[row]) =
                    (simd.line(gains.weigh(simd, scores, &keys, peaks.0[row], exponents.0[row])), gains.unit);
            }
            mix_byte_values(simd, (scores, &units[..rows]), tile.values, keys, mixed);
        } else {
            for (row, scores) in score_rows {
                let (score_row, peak, factor) =
                    (ScoreRow { keys: &keys, ..tile.row(row) }, peaks.0[row], exponents.0[row]);
                by_lane[row] = simd.line(match !PLAIN && kernel.dropout.is_some() {
                    false => weigh::<S, false>(simd, kernel, &score_row, scores, peak, factor),
                    true => weigh::<S, true>(simd, kernel, &score_row, scores, peak, factor),
                });
            }
            let weights = Rows::blocked(scores.as_mut_ptr(), kernel.activations, rows, BLOCK_KEYS);
            mix_values(simd, (&weights, rows), tile.values, keys, mixed, false);
        }
    }

    let totals = simd.line(simd.fold_rows::<false>(&by_lane));
    let saw_nothing = simd.equal(simd.read(&totals), simd.zero());
    let largest = simd.select(saw_nothing, simd.splat(f32::MIN), simd.mul(simd.read(&peaks), factors));
    (*partial.largest, *partial.total) = (simd.line(largest), totals);
    partial.set_empty(false);
}

/// Turns a row of scores into weights 2^((score - peak)·factor), in place and as a left operand. Returns each lane's
/// sum of them as rounded, before dropout.
#[inline(always)]
fn weigh<S: Simd, const DROPOUT: bool>(
    simd: S,
    kernel: &Kernel,
    row: &ScoreRow<'_>,
    scores: &mut [Line],
    peak: f32,
    factor: f32,
) -> S::Vector {
    let (peak, factor, mut total) = (simd.splat(peak), simd.splat(factor), simd.zero());
    let vectors = score_vectors(row.keys);
    let scores = &mut scores[..vectors.end];
    if kernel.activations == FloatFormat::F32 {
        for (index, line) in scores.iter_mut().enumerate().skip(vectors.start) {
            let weights = exp2(simd, EXP2_FOR_F32, simd.mul(simd.sub(simd.read(line), peak), factor));
            total = simd.add(total, weights);
            *line = simd.line(if DROPOUT { row.drop_out(simd, index, weights) } else { weights });
        }
    } else {
        let ones = simd.splat(f32::from_bits(0x3f80_3f80));
        for pair in vectors.start / 2..scores.len() / 2 {
            let first = exp2(simd, EXP2_FOR_BF16, simd.mul(simd.sub(simd.read(&scores[2 * pair]), peak), factor));
            let second = exp2(simd, EXP2_FOR_BF16, simd.mul(simd.sub(simd.read(&scores[2 * pair + 1]), peak), factor));
            let mut weights = simd.narrow_bf16(first, second);
            total = simd.dot_bf16(weights, ones, total);
            if DROPOUT {
                weights =
                    simd.narrow_bf16(row.drop_out(simd, 2 * pair, first), row.drop_out(simd, 2 * pair + 1, second));
            }
            scores[pair] = simd.line(weights);
        }
    }
    total
}
