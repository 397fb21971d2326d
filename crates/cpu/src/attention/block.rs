//! Attention of one tile of queries over one block of keys, and the merging of blocks.
//!
//! Each block gets a softmax of its own, and the results are merged from the first block on. The order is the same
//! whether one thread or several work through the blocks.

use std::f32::consts::LOG2_E;

use monojog_ops::{FloatFormat, PAGE_TOKENS};

use crate::cache::HeadLayout;
use crate::pack::line_depth;
use crate::prefetch::Lookahead;
use crate::rows::{BLOCK_WORDS, ROW_LINES, Rows};
use crate::simd::math::{EXP2_FOR_BF16, EXP2_FOR_F32, exp2};
use crate::simd::{LANES, Line, Simd};
use crate::tile::{Product, multiply, rounds};

/// The keys in a block, counted from the start of the sequence. A row of their scores is one block of words.
pub const BLOCK_KEYS: usize = BLOCK_WORDS;
pub const BLOCK_PAGES: usize = BLOCK_KEYS / PAGE_TOKENS;

/// A tile's attention over some keys, not yet divided by its total weight.
pub struct Partial<'a> {
    /// By row: the largest score, before scaling.
    largest: &'a mut Line,
    /// By row: the sum of the weights, where the largest score weighs 1.
    total: &'a mut Line,
    /// `[row][panel]`: the values, mixed by those weights.
    mixed: &'a mut [Line],
    panels: usize,
}

impl<'a> Partial<'a> {
    pub fn lines<S: Simd>(layout: &HeadLayout) -> usize {
        2 + S::TILE_ROWS * layout.value_panels()
    }

    #[inline(always)]
    pub fn new(lines: &'a mut [Line], layout: &HeadLayout) -> Self {
        let [largest, total, mixed @ ..] = lines else { unreachable!("a partial starts with two lines") };
        Self { largest, total, mixed, panels: layout.value_panels() }
    }

    /// Takes in the attention over later keys.
    #[inline(always)]
    pub fn merge<S: Simd>(&mut self, simd: S, later: &Partial<'_>, rows: usize, scale: f32) {
        let (own_largest, later_largest) = (simd.read(self.largest), simd.read(later.largest));
        let (largest, factor) = (simd.max(own_largest, later_largest), simd.splat(scale * LOG2_E));
        let own_share = exp2(simd, EXP2_FOR_F32, simd.mul(simd.sub(own_largest, largest), factor));
        let later_share = exp2(simd, EXP2_FOR_F32, simd.mul(simd.sub(later_largest, largest), factor));
        let total = simd.mul_add(simd.read(later.total), later_share, simd.mul(simd.read(self.total), own_share));
        (*self.largest, *self.total) = (simd.line(largest), simd.line(total));

        let (own_shares, later_shares) = (simd.line(own_share), simd.line(later_share));
        for row in 0..rows {
            let (own_share, later_share) = (simd.splat(own_shares.0[row]), simd.splat(later_shares.0[row]));
            let panels = row * self.panels..(row + 1) * self.panels;
            for (own, later) in self.mixed[panels.clone()].iter_mut().zip(&later.mixed[panels]) {
                *own = simd.line(simd.mul_add(simd.read(later), later_share, simd.mul(simd.read(own), own_share)));
            }
        }
    }

    /// 16 numbers of a row's result.
    #[inline(always)]
    pub fn result<S: Simd>(&self, simd: S, row: usize, panel: usize) -> S::Vector {
        simd.mul(simd.read(&self.mixed[row * self.panels + panel]), simd.splat(self.total.0[row].recip()))
    }
}

/// One KV head's keys and values in one block.
pub struct KeyBlock<'a> {
    pub layout: &'a HeadLayout,
    /// The head's place in each of the block's pages.
    pub pages: &'a [*mut Line],
    /// The same for the next block, when this is the first read of this one, which should then prefetch.
    pub cold: Option<&'a [*mut Line]>,
}

/// The scratch lines that [`attend`] needs.
pub fn score_lines<S: Simd>() -> usize {
    S::TILE_ROWS * ROW_LINES
}

/// Attends from the rows of `queries` that start at `first_row`. Row `i` sees the block's first `visible[i]` keys.
///
/// # Safety
/// The queries must exist, and the pages must hold every visible key.
#[inline(always)]
pub unsafe fn attend<S: Simd>(
    simd: S,
    (queries, first_row): (&Rows, usize),
    visible: &[usize],
    block: &KeyBlock<'_>,
    scale: f32,
    scores: &mut [Line],
    partial: &mut Partial<'_>,
) {
    let (layout, rows, depth) = (block.layout, visible.len(), line_depth(block.layout.format));
    let keys = visible.iter().copied().max().unwrap_or(0);
    let pages = &block.pages[..keys.div_ceil(PAGE_TOKENS)];
    let keys_in = |page: usize| PAGE_TOKENS.min(keys - page * PAGE_TOKENS);
    let scores = &mut scores[..rows * ROW_LINES];
    let block_inputs = BLOCK_WORDS * line_depth(queries.format);

    for (page, &head) in pages.iter().enumerate() {
        let mut far = match block.cold {
            Some(_) => {
                let bytes = keys_in(page).div_ceil(depth) * layout.value_panels() * size_of::<Line>();
                Lookahead::spread(layout.values(head).at(0, 0), bytes, rounds(layout.size.div_ceil(depth)))
            }
            None => Lookahead::NONE,
        };
        for (index, input) in (0..layout.size).step_by(block_inputs).enumerate() {
            let mut product = Product {
                left: queries.block(index, first_row),
                left_format: queries.format,
                rows,
                right: layout.keys(head).from(0, input / depth),
                panels: keys_in(page).div_ceil(LANES),
                lines: block_inputs.min(layout.size - input).div_ceil(depth),
                sums: scores[page * PAGE_TOKENS / LANES..].as_mut_ptr(),
                sums_stride: ROW_LINES,
                accumulate: index > 0,
                far,
                near: Lookahead::NONE,
            };
            // SAFETY: the caller vouches for the queries and keys, and a row of scores has room for a block.
            unsafe { multiply(simd, &mut product) };
            far = product.far;
        }
    }

    let pairs = keys.div_ceil(2 * LANES);
    for (row, scores) in scores.chunks_exact_mut(ROW_LINES).enumerate() {
        partial.largest.0[row] = hide_and_find_largest(simd, &mut scores[..2 * pairs], visible[row]);
    }
    for (row, scores) in scores.chunks_exact_mut(ROW_LINES).enumerate() {
        partial.total.0[row] = weigh(simd, &mut scores[..2 * pairs], partial.largest.0[row], scale, queries.format);
    }

    for (page, &head) in pages.iter().enumerate() {
        let lines = keys_in(page).div_ceil(depth);
        let far = match block.cold.and_then(|next| next.get(page)) {
            Some(&next) => Lookahead::spread(next, layout.key_lines() * size_of::<Line>(), rounds(lines)),
            None => Lookahead::NONE,
        };
        let mut product = Product {
            left: scores.as_ptr().cast::<u8>().wrapping_add(page * PAGE_TOKENS * queries.format.size()),
            left_format: queries.format,
            rows,
            right: layout.values(head),
            panels: partial.panels,
            lines,
            sums: partial.mixed[..rows * partial.panels].as_mut_ptr(),
            sums_stride: partial.panels,
            accumulate: page > 0,
            far,
            near: Lookahead::NONE,
        };
        // SAFETY: every key up to the next whole pair has a weight, and the caller vouches for the values.
        unsafe { multiply(simd, &mut product) };
    }
}

/// Sets the scores after the first `visible` to -∞, and returns the largest.
#[inline(always)]
fn hide_and_find_largest<S: Simd>(simd: S, scores: &mut [Line], visible: usize) -> f32 {
    let hidden = simd.splat(f32::NEG_INFINITY);
    for (index, line) in scores.iter_mut().enumerate().skip(visible / LANES) {
        *line = simd.line(simd.keep_first(visible.saturating_sub(index * LANES), simd.read(line), hidden));
    }
    // Starting from a finite number keeps ∞ - ∞ out of a row that sees nothing here.
    let (mut even, mut odd) = (simd.splat(f32::MIN), simd.splat(f32::MIN));
    for pair in scores.chunks_exact(2) {
        (even, odd) = (simd.max(simd.read(&pair[0]), even), simd.max(simd.read(&pair[1]), odd));
    }
    simd.max_lanes(simd.max(even, odd))
}

/// Turns a row of scores into weights in `format`, in place, and returns their sum as rounded.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut [Line], largest: f32, scale: f32, format: FloatFormat) -> f32 {
    let (largest, factor, mut total) = (simd.splat(largest), simd.splat(scale * LOG2_E), simd.zero());
    if format == FloatFormat::F32 {
        for line in scores {
            let weights = exp2(simd, EXP2_FOR_F32, simd.mul(simd.sub(simd.read(line), largest), factor));
            (*line, total) = (simd.line(weights), simd.add(total, weights));
        }
    } else {
        let ones = simd.pair_bf16(simd.splat(1.0), simd.splat(1.0));
        for pair in 0..scores.len() / 2 {
            let first = exp2(simd, EXP2_FOR_BF16, simd.mul(simd.sub(simd.read(&scores[2 * pair]), largest), factor));
            let second =
                exp2(simd, EXP2_FOR_BF16, simd.mul(simd.sub(simd.read(&scores[2 * pair + 1]), largest), factor));
            let weights = simd.narrow_bf16(first, second);
            (scores[pair], total) = (simd.line(weights), simd.dot_bf16(weights, ones, total));
        }
    }
    simd.sum_lanes(total)
}
