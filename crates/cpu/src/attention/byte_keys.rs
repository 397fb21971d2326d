//! Scores against the keys of the 8-bit cache.

use std::ops::Range;

use monojog_ops::{FloatFormat, PAGE_TOKENS};

use super::products::{Operand, cut};
use crate::cache::{ANCHORS, PAGE_PANELS};
use crate::prefetch::Lookahead;
use crate::rows::{BLOCK_WORDS, ROW_LINES, Rows};
use crate::simd::{LANES, Line, Simd};
use crate::tile::{Bytes, Grouping, Product, multiply_bytes};

/// scores[row][key] = left[row] · right[key], where `left` is rotated and quantised, and `overlaps` has each of its
/// queries' products with the block's anchors.
///
/// # Safety
/// The rows must exist, and `right` must hold `keys`.
#[inline(always)]
pub unsafe fn multiply_byte_keys<S: Simd>(
    simd: S,
    (left, rows): (&Rows, Range<usize>),
    (right, overlaps): (&Operand, *const [f32; ANCHORS]),
    keys: Range<usize>,
    scores: &mut [Line],
) {
    let scores = scores[..rows.len() * ROW_LINES].as_mut_ptr();
    for keys in cut(keys, PAGE_TOKENS) {
        let (page, first, panels) = (keys.start / PAGE_TOKENS, keys.start / LANES, keys.len().div_ceil(LANES));
        let (mut far, words) = (right.lookahead(page, left.width), right.pages[page].from(first % PAGE_PANELS, 0));
        // SAFETY: the caller vouches for the operands, and a row of scores has room for a block.
        unsafe {
            for (block, word) in (0..left.width).step_by(BLOCK_WORDS).enumerate() {
                let mut product = Product {
                    left: left.block(block, rows.start),
                    left_format: FloatFormat::F32,
                    rows: rows.len(),
                    right: words.from(0, word),
                    panels,
                    lines: BLOCK_WORDS.min(left.width - word),
                    sums: scores.add(first),
                    sums_stride: ROW_LINES,
                    accumulate: block > 0,
                    far,
                    near: Lookahead::NONE,
                };
                let bytes = Bytes::of(product.left, Grouping::Rotated);
                multiply_bytes(simd, &mut product, Grouping::Rotated, &bytes);
                far = product.far;
            }
            for panel in 0..panels {
                let (scales, mut lengths) = (simd.load(words.at(panel, left.width)), [simd.zero(); ANCHORS]);
                for (anchor, length) in lengths.iter_mut().enumerate() {
                    *length = simd.load(words.at(panel, left.width + 1 + anchor));
                }
                for (index, row) in rows.clone().enumerate() {
                    let line = scores.add(index * ROW_LINES + first + panel);
                    let mut score = simd.mul(simd.load(line), scales);
                    for (length, overlap) in lengths.into_iter().zip(*overlaps.add(row)) {
                        score = simd.mul_add(length, simd.splat(overlap), score);
                    }
                    simd.store(line, score);
                }
            }
        }
    }
}
