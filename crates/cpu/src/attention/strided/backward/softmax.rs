//! A row's weights again, from its log-sum-exp, and the gradient back through its softmax.

use std::f32::consts::LOG2_E;
use std::mem::MaybeUninit;

use crate::attention::products::{BLOCK_KEYS, score_vectors};
use crate::attention::scores::ScoreRow;
use crate::simd::math::exp2;
use crate::simd::{LANES, Line, Simd};

/// What a row's weights and their gradients are recomputed from.
#[derive(Clone, Copy, Default)]
pub struct RowTerms {
    pub largest: f32,
    /// One over the total weight.
    pub unit: f32,
    /// D from the output, less the next term.
    pub mean: f32,
    /// The gradient by the row's log-sum-exp.
    pub by_log_sum_exp: f32,
    /// Whether one block holds all of the row's weight.
    pub is_local: bool,
}

/// P and dS from scores and dP, in place. With dropout, P comes out as the forward pass applied it.
#[inline(always)]
pub fn recompute<S: Simd, const TERMS: usize, const DROPOUT: bool>(
    simd: S,
    fit: [f32; TERMS],
    row: &ScoreRow<'_>,
    terms: RowTerms,
    [factor, gain]: [f32; 2],
    weights: &mut [Line],
    changes: &mut [Line],
) {
    let vectors = score_vectors(row.keys);
    let (weights, changes) = (&mut weights[vectors.clone()], &mut changes[vectors.clone()]);
    // The score is rounded before the subtraction, as the largest one was.
    let (factor, largest, unit) = (simd.splat(factor), simd.splat(terms.largest), simd.splat(terms.unit));
    macro_rules! share {
        ($score:expr) => {
            simd.mul(
                unit,
                exp2(simd, fit, simd.mul(simd.sub(simd.mul(simd.read($score), factor), largest), simd.splat(LOG2_E))),
            )
        };
    }
    if !terms.is_local && !DROPOUT {
        for (weight, change) in weights.iter_mut().zip(changes) {
            let share = share!(weight);
            (*weight, *change) =
                (simd.line(share), simd.line(simd.mul(share, simd.sub(simd.read(change), simd.splat(terms.mean)))));
        }
        return;
    }

    let (mut total, mut weighted, mut gains) = (simd.zero(), simd.zero(), [MaybeUninit::uninit(); BLOCK_KEYS / LANES]);
    for (index, (weight, change)) in weights.iter_mut().zip(&mut *changes).enumerate() {
        let share = share!(weight);
        if DROPOUT {
            let kept = *gains[index].write(row.drop_out(simd, vectors.start + index, simd.splat(gain)));
            *change = simd.line(simd.mul(simd.read(change), kept));
        }
        (*weight, total, weighted) =
            (simd.line(share), simd.add(total, share), simd.mul_add(share, simd.read(change), weighted));
    }
    let (total, weighted) = (simd.sum_lanes(total), simd.sum_lanes(weighted));
    let mean =
        simd.splat(if terms.is_local && total > 0.5 { weighted / total - terms.by_log_sum_exp } else { terms.mean });
    for ((weight, change), kept) in weights.iter_mut().zip(changes).zip(&gains) {
        *change = simd.line(simd.mul(simd.read(weight), simd.sub(simd.read(change), mean)));
        if DROPOUT {
            // SAFETY: the loop above wrote one for each weight.
            *weight = simd.line(simd.mul(simd.read(weight), unsafe { kept.assume_init() }));
        }
    }
}
