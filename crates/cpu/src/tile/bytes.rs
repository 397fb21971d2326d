//! Products of bytes, which add up in integers over each group of inputs.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use monojog_ops::Coding;
use monojog_ops::coding::{ByCoding, Layout, RUN, RUN_WORDS};
use monojog_ops::quant::GROUP;

use super::{Product, TILE_PANELS, Tile, for_each_width, tile_panels};
use crate::rows::ROW_LINES;
use crate::simd::{LANES, Line, Simd};

use crate::widen::{bytes_of_run, widen_terms};

/// The lines of [`Bytes::terms`] for each group.
pub const GROUP_TERM_LINES: usize = 2 * TILE_PANELS;

/// The most rows in a tile that multiplies coded weights as they are.
pub const CODED_ROWS: usize = 4;

/// The runs of inputs over which products add up in integers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    /// The groups of the rotation. The weights' bytes are centred on 128, and their one scale is left to the caller.
    Rotated,
    /// Groups with terms of their own. Activations have a scale for each 32.
    Of32,
    Of16,
}

impl Grouping {
    #[inline(always)]
    pub const fn of(layout: Layout) -> Self {
        match layout.groups {
            None => Self::Rotated,
            Some(groups) if groups.size == RUN => Self::Of32,
            Some(_) => Self::Of16,
        }
    }
}

/// What turns the sums of a product of bytes into numbers. Each pointer is for the first group.
#[derive(Clone, Copy)]
pub struct Bytes {
    /// The first row's scales. Those of other rows are as far apart as the rows. In a rotated block, each but the last
    /// is divided by the next.
    pub scales: *const f32,
    /// Its groups' sums. A rotated block has one i32: its sum in units of the first scale, times -128.
    pub sums: *const f32,
    /// `[group][term][panel]`: the weights' scale, and the weight that a byte of 0 stands for.
    pub terms: *const Line,
}

type Kernel<S> = unsafe fn(S, &mut Product, &Bytes, usize);

/// As [`multiply`](super::multiply), where the left operand's words are signed bytes and the right's unsigned, and the
/// lines are whole groups from the start of a block.
#[inline(always)]
pub unsafe fn multiply_bytes<S: Simd>(simd: S, product: &mut Product, grouping: Grouping, bytes: &Bytes) {
    /// Once they are widened, the codings of one grouping are all alike.
    const fn widened<S: Simd, const LIKE: usize>() -> [[Kernel<S>; 3]; 6] {
        super::by_shape!(kernel, S, LIKE, true)
    }
    let kernels = match grouping {
        Grouping::Rotated => const { &widened::<S, { Coding::Rotated8 as usize }>() },
        Grouping::Of32 => const { &widened::<S, { Coding::Q8_0 as usize }>() },
        Grouping::Of16 => const { &widened::<S, { Coding::Q6_K as usize }>() },
    };
    // SAFETY: as for `multiply`.
    for_each_width::<S, _>(kernels, product, |kernel, product, panel| unsafe { kernel(simd, product, bytes, panel) });
}

/// The same for up to [`CODED_ROWS`] rows, where the right operand is a block of a strip in `coding`. The lines are those
/// that its bytes would fill, and every panel is multiplied.
#[inline(always)]
pub unsafe fn multiply_codes<S: Simd>(simd: S, product: &mut Product, coding: Coding, bytes: &Bytes) {
    struct Choose<S>(usize, PhantomData<S>);
    impl<S: Simd> ByCoding for Choose<S> {
        type Output = Kernel<S>;

        #[inline(always)]
        fn run<const CODING: usize>(self) -> Kernel<S> {
            macro_rules! by_rows {
                ($($rows:literal)*) => {
                    [$(if const { tile_panels::<S>(S::TILE_ROWS) == TILE_PANELS } {
                        kernel::<S, CODING, false, $rows, TILE_PANELS> as Kernel<S>
                    } else {
                        kernel::<S, CODING, false, $rows, 1>
                    }),*]
                };
            }
            let kernels: [Kernel<S>; CODED_ROWS] = by_rows!(1 2 3 4);
            kernels[self.0 - 1]
        }
    }
    let kernel = coding.dispatch(Choose(product.rows, PhantomData));
    for panel in (0..product.panels).step_by(if product.right.line_stride > 1 { TILE_PANELS } else { 1 }) {
        // SAFETY: as for `multiply`.
        unsafe { kernel(simd, product, bytes, panel) };
    }
}

unsafe fn kernel<S: Simd, const CODING: usize, const WIDENED: bool, const ROWS: usize, const PANELS: usize>(
    simd: S,
    product: &mut Product,
    bytes: &Bytes,
    first_panel: usize,
) {
    Tile::<S, ROWS, PANELS>::run(
        simd,
        product,
        first_panel,
        #[inline(always)]
        // SAFETY: the caller of `multiply_bytes` vouches for every line and word.
        |tile, product| unsafe {
            let layout = const { Coding::ALL[CODING].layout() };
            let codes = if WIDENED { Coding::Rotated8.layout() } else { layout };
            let runs = product.lines / RUN_WORDS;
            if const { tile_panels::<S>(S::TILE_ROWS) == TILE_PANELS } {
                // Such a level interleaves every operand of bytes, and the compiler gains by knowing it.
                (tile.right.panel_stride, tile.right.line_stride) = (1, TILE_PANELS);
            }
            if layout.groups.is_some() && !product.accumulate {
                tile.write([[simd.zero(); PANELS]; ROWS], false);
            }
            let mut bytes = Bytes { terms: bytes.terms.wrapping_add(first_panel), ..*bytes };
            match layout.groups {
                None => {
                    let sums = tile.multiply_rotated(codes, runs, bytes);
                    tile.write(sums, product.accumulate);
                }
                Some(_) if WIDENED => tile.multiply_grouped(codes, Grouping::of(layout), runs, &mut bytes),
                Some(groups) => {
                    let mut terms = MaybeUninit::<[Line; LANES * GROUP_TERM_LINES]>::uninit();
                    for _ in 0..runs * RUN / groups.span() {
                        let terms = terms.as_mut_ptr().cast::<Line>();
                        for panel in 0..PANELS {
                            widen_terms(simd, groups, tile.right.from(panel, 0), terms.add(panel));
                        }
                        (tile.right, bytes.terms) = (tile.right.from(0, groups.header_words()), terms);
                        tile.multiply_grouped(codes, Grouping::of(layout), groups.span() / RUN, &mut bytes);
                    }
                }
            }
        },
    )
}

/// A row's entry among [`Bytes::scales`] or [`Bytes::sums`], in every lane.
#[inline(always)]
unsafe fn of_row<S: Simd>(simd: S, first: *const f32, row: usize) -> S::Vector {
    // SAFETY: the caller vouches for the row.
    simd.splat(unsafe { *first.add(row * ROW_LINES * LANES) })
}

#[allow(clippy::needless_range_loop, reason = "the indices also address memory")]
impl<S: Simd, const ROWS: usize, const PANELS: usize> Tile<S, ROWS, PANELS> {
    /// Adds the products of `count` words of bytes of the current run, from `first` on.
    #[inline(always)]
    unsafe fn add_bytes(&mut self, codes: Layout, sums: &mut [[S::Vector; PANELS]; ROWS], first: usize, count: usize) {
        let simd = self.simd;
        macro_rules! unrolled {
            ($($index:literal)*) => {$(
                if (first..first + count).contains(&$index) {
                    let mut weights = [simd.zero(); PANELS];
                    for panel in 0..PANELS {
                        // SAFETY: see the type.
                        weights[panel] = unsafe { bytes_of_run(simd, codes, self.right.from(panel, 0), $index) };
                    }
                    // SAFETY: see the type.
                    unsafe { self.add_word(sums, weights, $index, #[inline(always)] |a, b, sum| simd.dot_bytes(a, b, sum)) };
// Otherwise later words are loaded early, and spill.
compiler_fence(SeqCst);
                }
            )*};
        }
        unrolled!(0 1 2 3 4 5 6 7);
    }

    /// The sums stay in registers throughout: between two groups they change to the units of the later one.
    #[inline(always)]
    unsafe fn multiply_rotated(
        &mut self,
        codes: Layout,
        runs: usize,
        Bytes { scales, sums, .. }: Bytes,
    ) -> [[S::Vector; PANELS]; ROWS] {
        let (simd, mut products) = (self.simd, [[self.simd.zero(); PANELS]; ROWS]);
        let last = (runs - 1) / (GROUP / RUN);
        // SAFETY: see the type.
        unsafe {
            for row in 0..ROWS {
                products[row] = [of_row(simd, sums, row); PANELS];
            }
            for group in 0.. {
                for _ in group * GROUP / RUN..runs.min((group + 1) * GROUP / RUN) {
                    self.prefetch();
                    self.add_bytes(codes, &mut products, 0, RUN_WORDS);
                    self.advance(RUN_WORDS, codes.bits);
                }
                if group == last {
                    break;
                }
                for row in 0..ROWS {
                    let ratio = of_row(simd, scales.add(group), row);
                    for product in &mut products[row] {
                        *product = simd.to_integers(simd.mul(simd.integers_to_f32(*product), ratio));
                    }
                }
            }
            for row in 0..ROWS {
                let scale = of_row(simd, scales.add(last), row);
                for product in &mut products[row] {
                    *product = simd.mul(simd.integers_to_f32(*product), scale);
                }
            }
        }
        products
    }

    /// It moves `bytes` on past the runs.
    #[inline(always)]
    unsafe fn multiply_grouped(&mut self, codes: Layout, grouping: Grouping, runs: usize, bytes: &mut Bytes) {
        for _ in 0..runs {
            self.prefetch();
            // SAFETY: see the type.
            unsafe {
                if grouping == Grouping::Of32 {
                    self.multiply_group(codes, 0, RUN_WORDS, bytes);
                } else {
                    self.multiply_group(codes, 0, RUN_WORDS / 2, bytes);
                    self.multiply_group(codes, RUN_WORDS / 2, RUN_WORDS / 2, bytes);
                }
            }
            self.advance(RUN_WORDS, codes.bits);
            bytes.scales = bytes.scales.wrapping_add(1);
        }
    }

    #[inline(always)]
    unsafe fn multiply_group(&mut self, codes: Layout, first: usize, count: usize, bytes: &mut Bytes) {
        let (simd, mut products, Bytes { scales, sums, terms }) =
            (self.simd, [[self.simd.zero(); PANELS]; ROWS], *bytes);
        // SAFETY: see the type.
        unsafe {
            self.add_bytes(codes, &mut products, first, count);
            for row in 0..ROWS {
                let (scale, sum) = (of_row(simd, scales, row), of_row(simd, sums, row));
                for panel in 0..PANELS {
                    let product = simd.mul(simd.integers_to_f32(products[row][panel]), simd.load(terms.add(panel)));
                    let (product, total) =
                        (simd.mul_add(simd.load(terms.add(TILE_PANELS + panel)), sum, product), self.total(row, panel));
                    simd.store(total, simd.mul_add(product, scale, simd.load(total)));
                }
            }
        }
        (bytes.sums, bytes.terms) = (sums.wrapping_add(1), terms.wrapping_add(GROUP_TERM_LINES));
    }
}
