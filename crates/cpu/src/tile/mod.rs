//! The matrix product of one tile: a few rows times a few panels, with the sums in registers.
//!
//! Each output adds up in the order of its inputs, whatever the shape of the tile.

mod bytes;
mod floats;
mod halves;

use std::ops::Range;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

pub use bytes::{Bytes, CODED_ROWS, GROUP_TERM_LINES, Grouping, multiply_bytes, multiply_codes, multiply_widened};
pub use floats::{multiply, multiply_strided};
pub use halves::multiply_halves;
use monojog_ops::FloatFormat;

use crate::pack::Panels;
use crate::prefetch::{CacheLevel, Lookahead};
use crate::rows::ROW_LINES;
use crate::simd::{LANES, Line, Simd};

/// The most panels in a tile.
pub const TILE_PANELS: usize = 4;

/// The lines that the kernel multiplies between two rounds of prefetches.
const STRIDE: usize = 8;

/// The panels of a tile of `rows` rows.
pub const fn tile_panels<S: Simd>(rows: usize) -> usize {
    match S::ACCUMULATORS / rows {
        TILE_PANELS.. if S::WIDEST_TILE >= TILE_PANELS => TILE_PANELS,
        3.. => 2,
        _ => 1,
    }
}

/// Whether a level's tiles are as wide as a strip, so that it stores the panels of one line side by side.
pub const fn interleaves<S: Simd>() -> bool {
    const { assert!(S::TILE_ROWS <= 6, "there are kernels for up to six rows") };
    tile_panels::<S>(S::TILE_ROWS) == TILE_PANELS
}

/// `rows` cut into the fewest tiles, of nearly equal height.
#[cfg_attr(optimised, inline(always))]
pub fn row_tiles<S: Simd>(rows: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
    tiles_of(rows, S::TILE_ROWS)
}

/// The same, with at most `tallest` rows in each.
#[cfg_attr(optimised, inline(always))]
pub fn tiles_of(rows: Range<usize>, tallest: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let tiles = rows.len().div_ceil(tallest);
    let (height, taller) = (rows.len() / tiles.max(1), rows.len() % tiles.max(1));
    let start = move |tile: usize| rows.start + tile * height + tile.min(taller);
    (0..tiles).map(move |tile| start(tile)..start(tile + 1))
}

/// The rounds of prefetches in tiles that multiply `lines` lines in all.
#[cfg_attr(optimised, inline(always))]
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

/// `$kernel` with its last two parameters filled in: by rows, then by 1, 2 or 4 panels.
macro_rules! by_shape {
    ($kernel:ident, $($first:tt),*) => {
        $crate::tile::by_shape!(@rows $kernel, ($($first),*), 1 2 3 4 5 6)
    };
    (@rows $kernel:ident, $first:tt, $($rows:literal)*) => {
        [$($crate::tile::by_shape!(@panels $kernel, $first, $rows)),*]
    };
    (@panels $kernel:ident, ($($first:tt),*), $rows:literal) => {
        [$kernel::<$($first),*, $rows, 1>, $kernel::<$($first),*, $rows, 2>, $kernel::<$($first),*, $rows, 4>]
    };
}
use by_shape;

/// Has `call` run the widest `kernels` that cover the panels of `product`, each from its first panel.
#[cfg_attr(optimised, inline(always))]
fn for_each_width<S: Simd, Kernel: Copy>(
    kernels: &[[Kernel; 3]; 6],
    product: &mut Product,
    call: impl Fn(Kernel, &mut Product, usize),
) {
    let (widest, mut panel) = (tile_panels::<S>(product.rows), 0);
    while panel < product.panels {
        let doublings = widest.min(product.panels - panel).ilog2();
        call(kernels[product.rows - 1][doublings as usize], product, panel);
        panel += 1 << doublings;
    }
}

/// A product under way. Its methods are unsafe as [`multiply`] is.
struct Tile<S, const ROWS: usize, const PANELS: usize> {
    simd: S,
    left: *const f32,
    /// In words.
    left_stride: usize,
    right: Panels,
    totals: *mut Line,
    stride: usize,
    far: Lookahead,
    near: Lookahead,
}

#[allow(clippy::needless_range_loop, reason = "the indices also address memory")]
impl<S: Simd, const ROWS: usize, const PANELS: usize> Tile<S, ROWS, PANELS> {
    /// Runs `body`, which must be `#[inline(always)]`, on the tile of `product` from `first_panel` on.
    #[cfg_attr(optimised, inline(always))]
    fn run(simd: S, product: &mut Product, first_panel: usize, body: impl FnOnce(&mut Self, &Product)) {
        if const { ROWS > S::TILE_ROWS || PANELS > tile_panels::<S>(ROWS) } {
            unreachable!("the tile does not fit in registers");
        } else {
            simd.enter(
                #[cfg_attr(optimised, inline(always))]
                || {
                    let Product { left, right, sums, sums_stride: stride, far, near, .. } = *product;
                    let (right, totals) = (right.from(first_panel, 0), sums.wrapping_add(first_panel));
                    let left_stride = ROW_LINES * LANES;
                    let mut tile = Self { simd, left: left.cast(), left_stride, right, totals, stride, far, near };
                    body(&mut tile, product);
                    (product.far.next, product.near.next) = (tile.far.next, tile.near.next);
                },
            )
        }
    }

    /// Where the sums fill the registers, stops the compiler from keeping what it has loaded, or loading ahead.
    #[cfg_attr(optimised, inline(always))]
    fn keep_registers() {
        if const { S::ACCUMULATORS <= S::TILE_ROWS && ROWS * PANELS + 2 > S::ACCUMULATORS } {
            compiler_fence(SeqCst);
        }
    }

    #[cfg_attr(optimised, inline(always))]
    fn prefetch(&mut self) {
        self.far.round(CacheLevel::Second);
        self.near.round(CacheLevel::First);
    }

    /// Adds the products of `weights` with one word of each row.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_word(
        &self,
        sums: &mut [[S::Vector; PANELS]; ROWS],
        weights: [S::Vector; PANELS],
        word: usize,
        multiply_add: impl Fn(S::Vector, f32, S::Vector) -> S::Vector,
    ) {
        for row in 0..ROWS {
            // SAFETY: see the type.
            let input = unsafe { *self.left.add(row * self.left_stride + word) };
            for panel in 0..PANELS {
                sums[row][panel] = multiply_add(weights[panel], input, sums[row][panel]);
            }
        }
    }

    #[cfg_attr(optimised, inline(always))]
    fn advance(&mut self, words: usize, lines: usize) {
        (self.left, self.right) = (self.left.wrapping_add(words), self.right.from(0, lines));
    }

    #[cfg_attr(optimised, inline(always))]
    fn total(&self, row: usize, panel: usize) -> *mut Line {
        self.totals.wrapping_add(row * self.stride + panel)
    }

    /// Stores `sums` as the totals, or adds them.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn write(&self, sums: [[S::Vector; PANELS]; ROWS], accumulate: bool) {
        let simd = self.simd;
        for row in 0..ROWS {
            for panel in 0..PANELS {
                let (total, sum) = (self.total(row, panel), sums[row][panel]);
                // SAFETY: see the type.
                unsafe { simd.store(total, if accumulate { simd.add(simd.load(total), sum) } else { sum }) };
            }
        }
    }
}
