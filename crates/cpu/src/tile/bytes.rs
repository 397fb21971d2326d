//! Products of bytes, which add up in integers over each group of inputs.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use monojog_ops::Coding;
use monojog_ops::coding::{ByCoding, Layout, RUN, RUN_WORDS};
use monojog_ops::quant::GROUP;

use super::{Product, TILE_PANELS, Tile, for_each_width, interleaves};
use crate::pack::Panels;
use crate::rows::{BLOCK_WORDS, ROW_LINES};
use crate::simd::{ByteDot, LANES, Line, Simd};

use crate::widen::{ByteForm, bytes_of_run, widen_terms};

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
    #[cfg_attr(optimised, inline(always))]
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

/// The right operand is in a coding, is the bytes of one, or has been widened to their [`ByteForm`].
const CODES: u8 = 0;
const BYTES: u8 = 1;
const WIDENED: u8 = 2;

/// The lines from one row of a left operand in [halves](ByteForm::Halves) to the next: its even bytes, and then its odd ones.
const HALVES_LINES: usize = 2 * ROW_LINES - 1;

/// Runs `multiply` on `product`, with its left operand widened if the weights have a `form` that needs that.
#[cfg_attr(optimised, inline(always))]
unsafe fn with_left<S: Simd>(simd: S, form: ByteForm, product: &mut Product, multiply: impl FnOnce(&mut Product)) {
    let (mut room, left) = (MaybeUninit::<[Line; 6 * HALVES_LINES]>::uninit(), product.left);
    if let (ByteDot::Small, ByteForm::Halves) = (S::BYTE_DOT, form) {
        let halves = room.as_mut_ptr().cast::<Line>();
        for row in 0..product.rows {
            for line in 0..product.lines.div_ceil(LANES) {
                // SAFETY: a block of a row is whole lines, and there is room for six.
                unsafe {
                    let (bytes, to) = (
                        simd.load(left.cast::<Line>().add(row * ROW_LINES + line)),
                        halves.add(row * HALVES_LINES + line),
                    );
                    simd.store(to, simd.widen_bytes(bytes, false));
                    simd.store(to.add(BLOCK_WORDS / LANES), simd.widen_bytes(bytes, true));
                }
            }
        }
        product.left = halves.cast();
    }
    multiply(product);
    product.left = left;
}

#[cfg_attr(optimised, inline(always))]
unsafe fn multiply_with<S: Simd>(
    simd: S,
    (kernels, layout): (&[[Kernel<S>; 3]; 6], Layout),
    product: &mut Product,
    bytes: &Bytes,
) {
    // SAFETY: as for `multiply`.
    unsafe {
        with_left(simd, ByteForm::of::<S>(layout), product, |product| {
            for_each_width::<S, _>(kernels, product, |kernel, product, panel| kernel(simd, product, bytes, panel))
        })
    }
}

/// As [`multiply`](super::multiply), where the left operand's words are signed bytes and the right's are those of a rotated row, and the
/// lines are whole groups from the start of a block.
#[cfg_attr(optimised, inline(always))]
pub unsafe fn multiply_bytes<S: Simd>(simd: S, product: &mut Product, bytes: &Bytes) {
    const ROTATED: usize = Coding::Rotated8 as usize;
    // SAFETY: as for `multiply`.
    unsafe {
        multiply_with(
            simd,
            (const { &super::by_shape!(kernel, S, ROTATED, BYTES) }, Coding::Rotated8.layout()),
            product,
            bytes,
        )
    }
}

/// The same for weights in any `layout` that have been widened.
#[cfg_attr(optimised, inline(always))]
pub unsafe fn multiply_widened<S: Simd>(simd: S, product: &mut Product, layout: Layout, bytes: &Bytes) {
    /// The codings of one grouping and one form are then all alike, and where every form is unsigned, all are like `WIDEST`.
    const fn like<S: Simd, const LIKE: usize, const WIDEST: usize>() -> [[Kernel<S>; 3]; 6] {
        if let ByteDot::Mixed = S::BYTE_DOT {
            super::by_shape!(kernel, S, WIDEST, BYTES)
        } else {
            super::by_shape!(kernel, S, LIKE, WIDENED)
        }
    }
    macro_rules! like {
        ($like:ident, $widest:ident) => {
            const { &like::<S, { Coding::$like as usize }, { Coding::$widest as usize }>() }
        };
    }
    let kernels = match (Grouping::of(layout), ByteForm::of::<S>(layout)) {
        (Grouping::Rotated, _) => like!(Rotated8, Rotated8),
        (Grouping::Of32, ByteForm::Nibbles) => like!(Q4_0, Q8_0),
        (Grouping::Of32, ByteForm::Unsigned) => like!(Q5_0, Q8_0),
        (Grouping::Of32, _) => like!(Q8_0, Q8_0),
        (Grouping::Of16, _) => like!(Q6_K, Q6_K),
    };
    // SAFETY: as for `multiply`.
    unsafe { multiply_with(simd, (kernels, layout), product, bytes) }
}

/// The same for up to [`CODED_ROWS`] rows, where the right operand is a block of a strip in `coding`. The lines are those
/// that its bytes would fill, and unless there is only one, every panel is multiplied.
#[cfg_attr(optimised, inline(always))]
pub unsafe fn multiply_codes<S: Simd>(simd: S, product: &mut Product, coding: Coding, bytes: &Bytes) {
    struct Choose<S>([usize; 2], PhantomData<S>);
    impl<S: Simd> ByCoding for Choose<S> {
        type Output = Kernel<S>;

        #[cfg_attr(optimised, inline(always))]
        fn run<const CODING: usize>(self) -> Kernel<S> {
            macro_rules! by_rows {
                ($panels:tt) => {
                    [
                        kernel::<S, CODING, CODES, 1, $panels> as Kernel<S>,
                        kernel::<S, CODING, CODES, 2, $panels>,
                        kernel::<S, CODING, CODES, 3, $panels>,
                        kernel::<S, CODING, CODES, 4, $panels>,
                    ]
                };
            }
            let [rows, panels] = self.0;
            let kernels: [Kernel<S>; CODED_ROWS] = if const { interleaves::<S>() } {
                if panels > 1 { by_rows!(TILE_PANELS) } else { by_rows!(1) }
            } else {
                by_rows!(1)
            };
            kernels[rows - 1]
        }
    }
    let kernel = coding.dispatch(Choose([product.rows, product.panels], PhantomData));
    let step = if product.right.line_stride > 1 { TILE_PANELS } else { 1 };
    // SAFETY: as for `multiply`.
    unsafe {
        with_left(simd, ByteForm::of::<S>(coding.layout()), product, |product| {
            (0..product.panels).step_by(step).for_each(|panel| kernel(simd, product, bytes, panel))
        })
    }
}

unsafe fn kernel<S: Simd, const CODING: usize, const RIGHT: u8, const ROWS: usize, const PANELS: usize>(
    simd: S,
    product: &mut Product,
    bytes: &Bytes,
    first_panel: usize,
) {
    Tile::<S, ROWS, PANELS>::run(
        simd,
        product,
        first_panel,
        #[cfg_attr(optimised, inline(always))]
        // SAFETY: the caller of `multiply_bytes` vouches for every line and word.
        |tile, product| unsafe {
            let layout = const { Coding::ALL[CODING].layout() };
            let form = const { ByteForm::of::<S>(Coding::ALL[CODING].layout()) };
            let codes = Codes {
                layout: if RIGHT == CODES { layout } else { Coding::Rotated8.layout() },
                form,
                is_widened: RIGHT == WIDENED,
            };
            if let ByteForm::Halves = form {
                tile.left_stride = HALVES_LINES * LANES;
            }
            let runs = product.lines / RUN_WORDS;
            if const { interleaves::<S>() } {
                // Such a level interleaves every operand of bytes, and the compiler gains by knowing it.
                (tile.right.panel_stride, tile.right.line_stride) = (1, TILE_PANELS);
            } else if RIGHT != BYTES {
                tile.right.line_stride = 1;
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
                Some(_) if RIGHT != CODES => tile.multiply_grouped(codes, Grouping::of(layout), runs, &mut bytes),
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

/// How a kernel reads its right operand.
#[derive(Clone, Copy)]
struct Codes {
    layout: Layout,
    form: ByteForm,
    is_widened: bool,
}

impl Codes {
    /// The lines in a run.
    #[cfg_attr(optimised, inline(always))]
    fn lines(self) -> usize {
        if self.is_widened { RUN_WORDS * self.form.parts() } else { self.layout.bits }
    }

    /// Word `index` of the `run` at the start of a panel, or if it is widened, one `part` of that.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn bytes<S: Simd>(self, simd: S, run: Panels, index: usize, part: usize) -> S::Vector {
        // SAFETY: the caller vouches for the run.
        unsafe {
            if self.is_widened {
                simd.load(run.at(0, index * self.form.parts() + part))
            } else {
                bytes_of_run(simd, self.layout, run, index)
            }
        }
    }

    /// What is multiplied of those `bytes`.
    #[cfg_attr(optimised, inline(always))]
    fn part<S: Simd>(self, simd: S, bytes: S::Vector, part: usize) -> S::Vector {
        if self.is_widened { bytes } else { self.form.part(simd, bytes, part) }
    }
}

/// A row's entry among [`Bytes::scales`] or [`Bytes::sums`], in every lane.
#[cfg_attr(optimised, inline(always))]
unsafe fn of_row<S: Simd>(simd: S, first: *const f32, row: usize) -> S::Vector {
    // SAFETY: the caller vouches for the row.
    simd.splat(unsafe { *first.add(row * ROW_LINES * LANES) })
}

#[allow(clippy::needless_range_loop, reason = "the indices also address memory")]
impl<S: Simd, const ROWS: usize, const PANELS: usize> Tile<S, ROWS, PANELS> {
    const HAS_SQUARES: bool = S::HAS_BYTE_SQUARES && ROWS > 1;

    /// Adds the products of `count` words of bytes of the current run, from `first` on. Where the level has
    /// [squares](Simd::dot_byte_squares), the sums are interleaved.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_bytes(&mut self, codes: Codes, sums: &mut [[S::Vector; PANELS]; ROWS], first: usize, count: usize) {
        macro_rules! unrolled {
            ($($index:literal)*) => {$(
                if (first..first + count).contains(&$index) {
                    // SAFETY: see the type.
                    unsafe {
                        if !Self::HAS_SQUARES {
                            self.add_parts(codes, sums, $index);
                        } else if $index % 2 == 0 {
                            self.add_square(codes, sums, $index);
                        }
                    }
                }
            )*};
        }
        unrolled!(0 1 2 3 4 5 6 7);
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_parts(&self, codes: Codes, sums: &mut [[S::Vector; PANELS]; ROWS], index: usize) {
        let (simd, mut weights) = (self.simd, [self.simd.zero(); PANELS]);
        let mut bytes = weights;
        for part in 0..codes.form.parts() {
            // SAFETY: see the type.
            unsafe {
                for panel in 0..PANELS {
                    let run = self.right.from(panel, 0);
                    // To load eight bits again frees their registers, but fewer are unpacked only once.
                    if part == 0 || codes.layout.bits == 8 {
                        bytes[panel] = codes.bytes(simd, run, index, part);
                    }
                    weights[panel] = codes.part(simd, bytes[panel], part);
                }
                self.add_word(
                    sums,
                    weights,
                    part * BLOCK_WORDS + index,
                    #[cfg_attr(optimised, inline(always))]
                    |weights, word, sum| match codes.form {
                        ByteForm::Unsigned | ByteForm::Centred => simd.dot_bytes(weights, word, sum),
                        ByteForm::Nibbles => simd.dot_nibbles(weights, word, sum),
                        ByteForm::Halves => simd.dot_halves(weights, simd.splat(word), sum),
                    },
                );
            }
            // Otherwise later words are loaded early, and spill.
            compiler_fence(SeqCst);
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_square(&self, codes: Codes, sums: &mut [[S::Vector; PANELS]; ROWS], index: usize) {
        let simd = self.simd;
        // SAFETY: see the type.
        unsafe {
            let mut words = [[0.0; 2]; ROWS];
            for row in 0..ROWS {
                words[row] = *self.left.add(row * self.left_stride + index).cast();
            }
            for panel in 0..PANELS {
                // Half of the weights at a time leaves registers for all the sums.
                for half in 0..2 + ROWS % 2 {
                    let run = self.right.from(panel, 0);
                    let weights @ [first, second] =
                        [codes.bytes(simd, run, index, 0), codes.bytes(simd, run, index + 1, 0)];
                    if half == 2 {
                        let (last, [one, two]) = (&mut sums[ROWS - 1][panel], words[ROWS - 1]);
                        *last = simd.dot_bytes(second, two, simd.dot_bytes(first, one, *last));
                    } else {
                        for pair in 0..ROWS / 2 {
                            let sum = &mut sums[2 * pair + half][panel];
                            *sum = simd.dot_byte_squares(weights, half, [words[2 * pair], words[2 * pair + 1]], *sum);
                        }
                    }
                    compiler_fence(SeqCst);
                }
            }
        }
    }

    /// [`of_row`], for the lanes that this row has among sums that may be interleaved.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn of_lanes(&self, first: *const f32, row: usize) -> S::Vector {
        let (simd, pair) = (self.simd, row / 2 * 2);
        // SAFETY: see the type.
        unsafe {
            if Self::HAS_SQUARES && pair + 1 < ROWS {
                simd.select(0x5555, of_row(simd, first, pair), of_row(simd, first, pair + 1))
            } else {
                of_row(simd, first, row)
            }
        }
    }

    /// Gives each row its own sums, in i32.
    #[cfg_attr(optimised, inline(always))]
    fn settle(&self, codes: Codes, sums: &mut [[S::Vector; PANELS]; ROWS]) {
        for panel in 0..PANELS {
            for row in 0..ROWS {
                if let ByteForm::Nibbles = codes.form {
                    sums[row][panel] = self.simd.total_nibbles(sums[row][panel]);
                }
                if Self::HAS_SQUARES && row % 2 == 1 {
                    [sums[row - 1][panel], sums[row][panel]] =
                        self.simd.deinterleave(sums[row - 1][panel], sums[row][panel]);
                }
            }
        }
    }

    /// The sums stay in registers throughout: between two groups they change to the units of the later one.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn multiply_rotated(
        &mut self,
        codes: Codes,
        runs: usize,
        Bytes { scales, sums, .. }: Bytes,
    ) -> [[S::Vector; PANELS]; ROWS] {
        let (simd, mut products) = (self.simd, [[self.simd.zero(); PANELS]; ROWS]);
        let last = (runs - 1) / (GROUP / RUN);
        // SAFETY: see the type.
        unsafe {
            if !matches!(codes.form, ByteForm::Centred) {
                for row in 0..ROWS {
                    products[row] = [self.of_lanes(sums, row); PANELS];
                }
            }
            for group in 0.. {
                for _ in group * GROUP / RUN..runs.min((group + 1) * GROUP / RUN) {
                    self.prefetch();
                    self.add_bytes(codes, &mut products, 0, RUN_WORDS);
                    self.advance(RUN_WORDS, codes.lines());
                }
                if group == last {
                    break;
                }
                for row in 0..ROWS {
                    let ratio = self.of_lanes(scales.add(group), row);
                    for product in &mut products[row] {
                        *product = simd.to_integers(simd.mul(simd.integers_to_f32(*product), ratio));
                    }
                }
            }
            self.settle(codes, &mut products);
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
    #[cfg_attr(optimised, inline(always))]
    unsafe fn multiply_grouped(&mut self, codes: Codes, grouping: Grouping, runs: usize, bytes: &mut Bytes) {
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
            self.advance(RUN_WORDS, codes.lines());
            bytes.scales = bytes.scales.wrapping_add(1);
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn multiply_group(&mut self, codes: Codes, first: usize, count: usize, bytes: &mut Bytes) {
        let (simd, mut products, Bytes { scales, sums, terms }) =
            (self.simd, [[self.simd.zero(); PANELS]; ROWS], *bytes);
        // SAFETY: see the type.
        unsafe {
            self.add_bytes(codes, &mut products, first, count);
            self.settle(codes, &mut products);
            for row in 0..ROWS {
                let (scale, sum) = (of_row(simd, scales, row), of_row(simd, sums, row));
                for panel in 0..PANELS {
                    let product = simd.mul(simd.integers_to_f32(products[row][panel]), simd.load(terms.add(panel)));
                    // Centred bytes have no such term, but a NaN must still get through.
                    let least = if let ByteForm::Centred = codes.form {
                        simd.zero()
                    } else {
                        simd.load(terms.add(TILE_PANELS + panel))
                    };
                    let (product, total) = (simd.mul_add(least, sum, product), self.total(row, panel));
                    simd.store(total, simd.mul_add(product, scale, simd.load(total)));
                }
                Self::keep_registers();
            }
        }
        (bytes.sums, bytes.terms) = (sums.wrapping_add(1), terms.wrapping_add(GROUP_TERM_LINES));
    }
}
