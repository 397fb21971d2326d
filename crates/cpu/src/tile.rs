//! The one matrix-product kernel: a few rows times a few panels, with the sums in registers.
//!
//! Each output is one chain of multiply-adds in the order of its inputs, whatever the shape of the tile.

use std::ops::Range;

use monojog_ops::FloatFormat;

use crate::pack::{Panels, line_depth, unpack};
use crate::prefetch::{CacheLevel, Lookahead};
use crate::quant::{BLOCK_GROUPS, GROUP_WORDS};
use crate::rows::{BLOCK_WORDS, ROW_LINES};
use crate::simd::{LANES, Line, Simd};

/// The most panels in a tile.
pub const TILE_PANELS: usize = 4;

/// The lines that the kernel multiplies between two rounds of prefetches.
const STRIDE: usize = 8;

/// The panels of a tile of `rows` rows.
pub const fn tile_panels<S: Simd>(rows: usize) -> usize {
    match S::ACCUMULATORS / rows {
        TILE_PANELS.. => TILE_PANELS,
        3.. => 2,
        _ => 1,
    }
}

/// `rows` cut into the fewest tiles, of nearly equal height.
#[inline(always)]
pub fn row_tiles<S: Simd>(rows: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
    let tiles = rows.len().div_ceil(S::TILE_ROWS);
    let (height, taller) = (rows.len() / tiles.max(1), rows.len() % tiles.max(1));
    let start = move |tile: usize| rows.start + tile * height + tile.min(taller);
    (0..tiles).map(move |tile| start(tile)..start(tile + 1))
}

/// The rounds of prefetches in tiles that multiply `lines` lines in all.
#[inline(always)]
pub fn rounds(lines: usize) -> usize {
    lines / STRIDE
}

/// `sums[row][panel] = left[row] · right[panel]`, or `+=`.
pub struct Product {
    /// The first word of the first row, in the layout of [`Rows`](crate::rows::Rows).
    pub left: *const u8,
    /// `F32`, or `Bf16` when the right operand is too.
    pub left_format: FloatFormat,
    /// At most `Simd::TILE_ROWS`.
    pub rows: usize,
    pub right: Panels,
    pub panels: usize,
    /// The lines of each panel to multiply. Their inputs must lie in one block of `left`.
    pub lines: usize,
    pub sums: *mut Line,
    /// The lines from one row of `sums` to the next.
    pub sums_stride: usize,
    pub accumulate: bool,
    /// Goes to the second-level cache.
    pub far: Lookahead,
    /// Goes to the first-level cache.
    pub near: Lookahead,
}

/// Carries out `product`, and advances its lookaheads.
///
/// # Safety
/// The operands must be readable and the sums writable, over the extents that `product` gives.
#[inline(always)]
pub unsafe fn multiply<S: Simd>(simd: S, product: &mut Product) {
    let kernels = match (product.left_format, product.right.format) {
        (FloatFormat::Bf16, _) => const { &kernels::<S, BF16_PAIRS>() },
        (_, FloatFormat::F32) => const { &kernels::<S, F32>() },
        (_, FloatFormat::F16) => const { &kernels::<S, WIDENED_F16>() },
        (_, FloatFormat::Bf16) => const { &kernels::<S, WIDENED_BF16>() },
    };
    // SAFETY: as for this function.
    unsafe { run(simd, kernels, product) }
}

/// As [`multiply`], where the words of both operands are quantised, and the lines start a block.
#[inline(always)]
pub unsafe fn multiply_int8<S: Simd>(simd: S, product: &mut Product) {
    // SAFETY: as for `multiply`.
    unsafe { run(simd, const { &kernels::<S, INT8>() }, product) }
}

#[inline(always)]
unsafe fn run<S: Simd>(simd: S, kernels: &[[Kernel<S>; 3]; 6], product: &mut Product) {
    let widest = tile_panels::<S>(product.rows);
    let mut panel = 0;
    while panel < product.panels {
        let doublings = widest.min(product.panels - panel).ilog2();
        // SAFETY: the kernel's rows and panels lie within the product's.
        unsafe { kernels[product.rows - 1][doublings as usize](simd, product, panel) };
        panel += 1 << doublings;
    }
}

const F32: u8 = 0;
const WIDENED_F16: u8 = 1;
const WIDENED_BF16: u8 = 2;
const BF16_PAIRS: u8 = 3;
const INT8: u8 = 4;

type Kernel<S> = unsafe fn(S, &mut Product, usize);

/// By rows, then by 1, 2 or 4 panels.
const fn kernels<S: Simd, const KIND: u8>() -> [[Kernel<S>; 3]; 6] {
    const fn widths<S: Simd, const KIND: u8, const ROWS: usize>() -> [Kernel<S>; 3] {
        [kernel::<S, KIND, ROWS, 1>, kernel::<S, KIND, ROWS, 2>, kernel::<S, KIND, ROWS, 4>]
    }
    [
        widths::<S, KIND, 1>(),
        widths::<S, KIND, 2>(),
        widths::<S, KIND, 3>(),
        widths::<S, KIND, 4>(),
        widths::<S, KIND, 5>(),
        widths::<S, KIND, 6>(),
    ]
}

#[allow(clippy::needless_range_loop, reason = "the indices also address memory")]
unsafe fn kernel<S: Simd, const KIND: u8, const ROWS: usize, const PANELS: usize>(
    simd: S,
    product: &mut Product,
    first_panel: usize,
) {
    if const { ROWS > S::TILE_ROWS || PANELS > tile_panels::<S>(ROWS) } {
        unreachable!("the tile does not fit in registers");
    } else {
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller of `multiply` vouches for every line and word.
            || unsafe {
                let (mut far, mut near) = (product.far, product.near);
                let (mut left, mut right) = (product.left.cast::<f32>(), product.right.from(first_panel, 0));
                let (first, stride, spare) =
                    (product.sums.add(first_panel), product.sums_stride, left.wrapping_add(BLOCK_WORDS));
                // Integers add up over one group, which has a scale of its own. Floats add up over all the lines.
                let (groups, all_lines) =
                    (if KIND == INT8 { product.lines.div_ceil(GROUP_WORDS) } else { 1 }, product.lines);
                for group in 0..groups {
                    let lines = if KIND == INT8 { GROUP_WORDS.min(all_lines - group * GROUP_WORDS) } else { all_lines };
                    let spare = |row: usize, word: usize| spare.wrapping_add(row * ROW_LINES * LANES + word + group);
                    let mut sums = [[simd.zero(); PANELS]; ROWS];
                    if KIND == INT8 {
                        for row in 0..ROWS {
                            sums[row] = [simd.splat(*spare(row, BLOCK_GROUPS)); PANELS];
                        }
                    }
                    for _ in 0..lines / STRIDE {
                        far.round(CacheLevel::Second);
                        near.round(CacheLevel::First);
                        for _ in 0..STRIDE {
                            add_line::<S, KIND, ROWS, PANELS>(simd, &mut sums, &mut left, &mut right);
                        }
                    }
                    for _ in 0..if KIND == INT8 { 0 } else { lines % STRIDE } {
                        add_line::<S, KIND, ROWS, PANELS>(simd, &mut sums, &mut left, &mut right);
                    }

                    let accumulate = product.accumulate || group > 0;
                    for row in 0..ROWS {
                        for panel in 0..PANELS {
                            let (total, sum) = (first.add(row * stride + panel), sums[row][panel]);
                            let sum = match (KIND, accumulate) {
                                (INT8, true) => simd.mul_add(
                                    simd.integers_to_f32(sum),
                                    simd.splat(*spare(row, 0)),
                                    simd.load(total),
                                ),
                                (INT8, false) => simd.mul(simd.integers_to_f32(sum), simd.splat(*spare(row, 0))),
                                (_, true) => simd.add(simd.load(total), sum),
                                (_, false) => sum,
                            };
                            simd.store(total, sum);
                        }
                    }
                }
                (product.far.next, product.near.next) = (far.next, near.next);
            },
        )
    }
}

/// Adds the products of one line of each panel, and moves both operands on.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also address memory")]
unsafe fn add_line<S: Simd, const KIND: u8, const ROWS: usize, const PANELS: usize>(
    simd: S,
    sums: &mut [[S::Vector; PANELS]; ROWS],
    left: &mut *const f32,
    right: &mut Panels,
) {
    // A line of pairs or of bytes is loaded as it is, like one of f32.
    let format = match KIND {
        WIDENED_F16 => FloatFormat::F16,
        WIDENED_BF16 => FloatFormat::Bf16,
        _ => FloatFormat::F32,
    };
    for word in 0..line_depth(format) {
        let mut weights = [simd.zero(); PANELS];
        for panel in 0..PANELS {
            // SAFETY: as for `multiply`.
            weights[panel] = unsafe { unpack(simd, format, right.at(panel, 0), word == 1) };
        }
        for row in 0..ROWS {
            // SAFETY: as for `multiply`.
            let input = simd.splat(unsafe { *left.add(row * ROW_LINES * LANES + word) });
            for panel in 0..PANELS {
                let sum = sums[row][panel];
                sums[row][panel] = match KIND {
                    INT8 => simd.dot_bytes(weights[panel], input, sum),
                    BF16_PAIRS => simd.dot_bf16(weights[panel], input, sum),
                    _ => simd.mul_add(weights[panel], input, sum),
                };
            }
        }
    }
    *left = left.wrapping_add(line_depth(format));
    *right = right.from(0, 1);
}
