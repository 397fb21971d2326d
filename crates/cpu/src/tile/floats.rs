//! Products of floating-point numbers. An output adds up its inputs in order.

use monojog_ops::FloatFormat;

use super::{Product, STRIDE, Tile, for_each_width, interleaves};
use crate::pack::{line_depth, unpack};
use crate::simd::Simd;
use crate::weights::block_panels;

const F32: u8 = 0;
const WIDENED_F16: u8 = 1;
const WIDENED_BF16: u8 = 2;
const BF16_PAIRS: u8 = 3;

type Kernel<S> = unsafe fn(S, &mut Product, usize);
type StridedKernel<S> = unsafe fn(S, &mut Product, usize, usize);

/// Carries out `product`, and advances its lookaheads.
///
/// # Safety
/// The operands must be readable and the sums writable, over the extents that `product` gives.
#[cfg_attr(optimised, inline(always))]
pub unsafe fn multiply<S: Simd>(simd: S, product: &mut Product) {
    const fn kernels<S: Simd, const KIND: u8>() -> [[Kernel<S>; 3]; 6] {
        super::by_shape!(kernel, S, KIND)
    }
    let kernels = match (product.left_format, product.right.format) {
        (FloatFormat::Bf16, _) => const { &kernels::<S, BF16_PAIRS>() },
        (_, FloatFormat::F32) => const { &kernels::<S, F32>() },
        (_, FloatFormat::F16) => const { &kernels::<S, WIDENED_F16>() },
        (_, FloatFormat::Bf16) => const { &kernels::<S, WIDENED_BF16>() },
    };
    // SAFETY: as for this function.
    for_each_width::<S, _>(kernels, product, |kernel, product, panel| unsafe { kernel(simd, product, panel) });
}

/// The same for left rows that are `stride` bytes apart and of any length, and a right operand of the same format that is
/// laid out by [`block_panels`].
///
/// # Safety
/// As for [`multiply`].
#[cfg_attr(optimised, inline(always))]
pub unsafe fn multiply_strided<S: Simd>(simd: S, product: &mut Product, stride: usize) {
    const fn kernels<S: Simd, const KIND: u8>() -> [[StridedKernel<S>; 3]; 6] {
        super::by_shape!(strided_kernel, S, KIND)
    }
    let kernels = match product.left_format {
        FloatFormat::Bf16 => const { &kernels::<S, BF16_PAIRS>() },
        _ => const { &kernels::<S, F32>() },
    };
    // SAFETY: as for this function.
    for_each_width::<S, _>(kernels, product, |kernel, product, panel| unsafe { kernel(simd, product, panel, stride) });
}

unsafe fn kernel<S: Simd, const KIND: u8, const ROWS: usize, const PANELS: usize>(
    simd: S,
    product: &mut Product,
    first_panel: usize,
) {
    Tile::<S, ROWS, PANELS>::run(
        simd,
        product,
        first_panel,
        #[cfg_attr(optimised, inline(always))]
        // SAFETY: the caller of `multiply` vouches for every line and word.
        |tile, product| unsafe { tile.add_lines::<KIND, 1>(product) },
    )
}

unsafe fn strided_kernel<S: Simd, const KIND: u8, const ROWS: usize, const PANELS: usize>(
    simd: S,
    product: &mut Product,
    first_panel: usize,
    stride: usize,
) {
    Tile::<S, ROWS, PANELS>::run(
        simd,
        product,
        first_panel,
        #[cfg_attr(optimised, inline(always))]
        |tile, product| {
            // Made afresh, the panels have strides that the compiler knows, which leaves registers for the rows'.
            tile.right = block_panels::<S>(tile.right.at(0, 0), tile.right.format, tile.right.panel_stride);
            tile.left_stride = stride / size_of::<f32>();
            // A lone panel has too few sums to keep the multipliers busy. Where every height takes whole strips, only the
            // width of the output makes one, so the order of a sum still does not depend on the rows.
            // SAFETY: the caller of `multiply_strided` vouches for every line and word.
            unsafe {
                if const { PANELS == 1 && interleaves::<S>() } {
                    tile.add_lines::<KIND, 2>(product)
                } else {
                    tile.add_lines::<KIND, 1>(product)
                }
            }
        },
    )
}

impl<S: Simd, const ROWS: usize, const PANELS: usize> Tile<S, ROWS, PANELS> {
    /// The lines go to so many `CHAINS` of sums in turn.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_lines<const KIND: u8, const CHAINS: usize>(&mut self, product: &Product) {
        let mut chains = [[[self.simd.zero(); PANELS]; ROWS]; CHAINS];
        // SAFETY: see the type.
        unsafe {
            for _ in 0..product.lines / STRIDE {
                self.prefetch();
                for _ in 0..STRIDE / CHAINS {
                    for sums in &mut chains {
                        self.add_line::<KIND>(sums);
                    }
                }
            }
            for _ in 0..product.lines % STRIDE {
                self.add_line::<KIND>(&mut chains[0]);
            }
            for (chain, sums) in chains.into_iter().enumerate() {
                self.write(sums, product.accumulate || chain > 0);
            }
        }
    }

    /// Adds the products of one line of each panel, and moves both operands on.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_line<const KIND: u8>(&mut self, sums: &mut [[S::Vector; PANELS]; ROWS]) {
        // A line of pairs is loaded as it is, like one of f32.
        let format = match KIND {
            WIDENED_F16 => FloatFormat::F16,
            WIDENED_BF16 => FloatFormat::Bf16,
            _ => FloatFormat::F32,
        };
        let simd = self.simd;
        for word in 0..line_depth(format) {
            let mut weights = [simd.zero(); PANELS];
            // SAFETY: see the type.
            unsafe {
                for (panel, weights) in weights.iter_mut().enumerate() {
                    *weights = unpack(simd, format, self.right.at(panel, 0), word == 1);
                }
                self.add_word(
                    sums,
                    weights,
                    word,
                    #[cfg_attr(optimised, inline(always))]
                    |a, b, sum| {
                        if KIND == BF16_PAIRS {
                            simd.multiply_word::<true>(a, b, sum)
                        } else {
                            simd.multiply_word::<false>(a, b, sum)
                        }
                    },
                );
            }
            if line_depth(format) > 1 {
                Self::keep_registers();
            }
        }
        self.advance(line_depth(format), 1);
    }
}
