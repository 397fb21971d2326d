//! The one matrix-product kernel: a few rows times a few panels, with the sums in registers.
//!
//! Each output is one chain of multiply-adds in the order of its inputs, whatever the shape of the tile.

use std::ops::Range;

use monojog_ops::FloatFormat;
use monojog_ops::quant::GROUP;

use crate::pack::{Panels, line_depth, unpack};
use crate::prefetch::{CacheLevel, Lookahead};

use crate::rows::ROW_LINES;
use crate::simd::{LANES, Line, Simd};

/// The most panels in a tile.
pub const TILE_PANELS: usize = 4;

/// The lines of [`Bytes::terms`] for each group.
pub const GROUP_TERM_LINES: usize = 2 * TILE_PANELS;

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

/// The runs of inputs over which products of bytes add up in integers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    /// The groups of the rotation. The weights' bytes are centred on 128, and their one scale is left to the caller.
    Rotated,
    /// Groups with terms of their own. Activations have a scale for each 32.
    Of32,
    Of16,
}

/// What turns the sums of a product of bytes into numbers. Each pointer is for the first group.
#[derive(Clone, Copy)]
pub struct Bytes {
    /// The first row's scales. Those of other rows are as far apart as the rows.
    pub scales: *const f32,
    /// Its groups' sums: as f32, or if it is rotated as i32 and times -128.
    pub sums: *const f32,
    /// `[group][term][panel]`: the weights' scale, and the weight that a byte of 0 stands for.
    pub terms: *const Line,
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
    unsafe { run(simd, kernels, product, None) }
}

/// As [`multiply`], where the left operand's words are signed bytes and the right's unsigned, and the lines are whole
/// groups.
#[inline(always)]
pub unsafe fn multiply_bytes<S: Simd>(simd: S, product: &mut Product, grouping: Grouping, bytes: &Bytes) {
    let kernels = match grouping {
        Grouping::Rotated => const { &kernels::<S, ROTATED>() },
        Grouping::Of32 => const { &kernels::<S, GROUPS_OF_32>() },
        Grouping::Of16 => const { &kernels::<S, GROUPS_OF_16>() },
    };
    // SAFETY: as for `multiply`.
    unsafe { run(simd, kernels, product, Some(bytes)) }
}

#[inline(always)]
unsafe fn run<S: Simd>(simd: S, kernels: &[[Kernel<S>; 3]; 6], product: &mut Product, bytes: Option<&Bytes>) {
    let widest = tile_panels::<S>(product.rows);
    let mut panel = 0;
    while panel < product.panels {
        let doublings = widest.min(product.panels - panel).ilog2();
        // SAFETY: the kernel's rows and panels lie within the product's.
        unsafe { kernels[product.rows - 1][doublings as usize](simd, product, bytes, panel) };
        panel += 1 << doublings;
    }
}

const F32: u8 = 0;
const WIDENED_F16: u8 = 1;
const WIDENED_BF16: u8 = 2;
const BF16_PAIRS: u8 = 3;
const ROTATED: u8 = 4;
const GROUPS_OF_32: u8 = 5;
const GROUPS_OF_16: u8 = 6;

type Kernel<S> = unsafe fn(S, &mut Product, Option<&Bytes>, usize);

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

unsafe fn kernel<S: Simd, const KIND: u8, const ROWS: usize, const PANELS: usize>(
    simd: S,
    product: &mut Product,
    bytes: Option<&Bytes>,
    first_panel: usize,
) {
    if const { ROWS > S::TILE_ROWS || PANELS > tile_panels::<S>(ROWS) } {
        unreachable!("the tile does not fit in registers");
    } else {
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller of `multiply` vouches for every line and word.
            || unsafe {
                let mut tile = Tile::<S, KIND, ROWS, PANELS> {
                    simd,
                    left: product.left.cast(),
                    right: product.right.from(first_panel, 0),
                    totals: product.sums.add(first_panel),
                    stride: product.sums_stride,
                    far: product.far,
                    near: product.near,
                };
                if const { KIND < ROTATED } {
                    tile.multiply_floats(product.lines, product.accumulate);
                } else {
                    let bytes = bytes.expect("bytes have scales");
                    let bytes = Bytes { terms: bytes.terms.wrapping_add(first_panel), ..*bytes };
                    tile.multiply_bytes(product.lines, product.accumulate, bytes);
                }
                (product.far.next, product.near.next) = (tile.far.next, tile.near.next);
            },
        )
    }
}

/// A product under way. Its methods are unsafe as [`multiply`] is.
struct Tile<S, const KIND: u8, const ROWS: usize, const PANELS: usize> {
    simd: S,
    left: *const f32,
    right: Panels,
    totals: *mut Line,
    stride: usize,
    far: Lookahead,
    near: Lookahead,
}

#[allow(clippy::needless_range_loop, reason = "the indices also address memory")]
impl<S: Simd, const KIND: u8, const ROWS: usize, const PANELS: usize> Tile<S, KIND, ROWS, PANELS> {
    #[inline(always)]
    fn prefetch(&mut self) {
        self.far.round(CacheLevel::Second);
        self.near.round(CacheLevel::First);
    }

    /// Adds the products of `strides` times [`STRIDE`] lines.
    #[inline(always)]
    unsafe fn add_strides(&mut self, sums: &mut [[S::Vector; PANELS]; ROWS], strides: usize) {
        for _ in 0..strides {
            self.prefetch();
            for _ in 0..STRIDE {
                // SAFETY: see the type.
                unsafe { self.add_line(sums) };
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_floats(&mut self, lines: usize, accumulate: bool) {
        let (simd, mut sums) = (self.simd, [[self.simd.zero(); PANELS]; ROWS]);
        // SAFETY: see the type.
        unsafe {
            self.add_strides(&mut sums, lines / STRIDE);
            for _ in 0..lines % STRIDE {
                self.add_line(&mut sums);
            }
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    let (total, sum) = (self.totals.add(row * self.stride + panel), sums[row][panel]);
                    simd.store(total, if accumulate { simd.add(simd.load(total), sum) } else { sum });
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_bytes(&mut self, lines: usize, accumulate: bool, Bytes { scales, sums, terms }: Bytes) {
        let simd = self.simd;
        let group_lines = match KIND {
            ROTATED => GROUP / 4,
            GROUPS_OF_32 => 8,
            _ => 4,
        };
        // SAFETY: see the type.
        unsafe {
            for row in 0..if accumulate { 0 } else { ROWS } {
                for panel in 0..PANELS {
                    simd.store(self.totals.add(row * self.stride + panel), simd.zero());
                }
            }
            for group in 0..lines.div_ceil(group_lines) {
                let of_row = |first: *const f32, row: usize, index: usize| *first.add(row * ROW_LINES * LANES + index);
                let mut products = [[simd.zero(); PANELS]; ROWS];
                if KIND == ROTATED {
                    for row in 0..ROWS {
                        products[row] = [simd.splat(of_row(sums, row, group)); PANELS];
                    }
                    self.add_strides(&mut products, group_lines.min(lines - group * group_lines) / STRIDE);
                } else {
                    if (group * group_lines).is_multiple_of(STRIDE) {
                        self.prefetch();
                    }
                    for _ in 0..group_lines {
                        self.add_line(&mut products);
                    }
                }
                for row in 0..ROWS {
                    let scale = simd.splat(of_row(scales, row, if KIND == GROUPS_OF_16 { group / 2 } else { group }));
                    for panel in 0..PANELS {
                        let mut product = simd.integers_to_f32(products[row][panel]);
                        if KIND != ROTATED {
                            let terms = terms.add(group * GROUP_TERM_LINES + panel);
                            let (lowest, sum) =
                                (simd.load(terms.add(TILE_PANELS)), simd.splat(of_row(sums, row, group)));
                            product = simd.mul_add(lowest, sum, simd.mul(product, simd.load(terms)));
                        }
                        let total = self.totals.add(row * self.stride + panel);
                        simd.store(total, simd.mul_add(product, scale, simd.load(total)));
                    }
                }
            }
        }
    }

    /// Adds the products of one line of each panel, and moves both operands on.
    #[inline(always)]
    unsafe fn add_line(&mut self, sums: &mut [[S::Vector; PANELS]; ROWS]) {
        let Self { simd, left, right, .. } = *self;
        // A line of pairs or of bytes is loaded as it is, like one of f32.
        let format = match KIND {
            WIDENED_F16 => FloatFormat::F16,
            WIDENED_BF16 => FloatFormat::Bf16,
            _ => FloatFormat::F32,
        };
        for word in 0..line_depth(format) {
            let mut weights = [simd.zero(); PANELS];
            for panel in 0..PANELS {
                // SAFETY: see the type.
                weights[panel] = unsafe { unpack(simd, format, right.at(panel, 0), word == 1) };
            }
            for row in 0..ROWS {
                // SAFETY: see the type.
                let input = simd.splat(unsafe { *left.add(row * ROW_LINES * LANES + word) });
                for panel in 0..PANELS {
                    let sum = sums[row][panel];
                    sums[row][panel] = match KIND {
                        ROTATED.. => simd.dot_bytes(weights[panel], input, sum),
                        BF16_PAIRS => simd.dot_bf16(weights[panel], input, sum),
                        _ => simd.mul_add(weights[panel], input, sum),
                    };
                }
            }
        }
        (self.left, self.right) = (left.wrapping_add(line_depth(format)), right.from(0, 1));
    }
}
