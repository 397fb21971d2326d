//! Products of 16-bit integers with signed bytes, for a left operand that needs more than eight bits.
//!
//! Eight lines hold 32 inputs. Word `i` of the left operand has inputs `i` and `i + 16`, and the bytes of line `i` are
//! inputs `i`, `i + 8`, `i + 16` and `i + 24`.

use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use super::{Product, STRIDE, Tile, for_each_width};
use crate::simd::Simd;

type Kernel<S> = unsafe fn(S, &mut Product, usize);

/// As [`multiply`](super::multiply), for up to 512 inputs, in whole runs of 32.
#[cfg_attr(optimised, inline(always))]
pub unsafe fn multiply_halves<S: Simd>(simd: S, product: &mut Product) {
    let kernels: &[[Kernel<S>; 3]; 6] = const { &super::by_shape!(kernel, S) };
    // SAFETY: as for `multiply`.
    for_each_width::<S, _>(kernels, product, |kernel, product, panel| unsafe { kernel(simd, product, panel) });
}

unsafe fn kernel<S: Simd, const ROWS: usize, const PANELS: usize>(simd: S, product: &mut Product, first_panel: usize) {
    Tile::<S, ROWS, PANELS>::run(
        simd,
        product,
        first_panel,
        #[cfg_attr(optimised, inline(always))]
        // SAFETY: the caller of `multiply_halves` vouches for every line and word.
        |tile, product| unsafe {
            let mut sums = [[simd.zero(); PANELS]; ROWS];
            for _ in 0..product.lines / STRIDE {
                tile.prefetch();
                for _ in 0..STRIDE {
                    for parity in 0..2 {
                        let mut weights = [simd.zero(); PANELS];
                        for (panel, weights) in weights.iter_mut().enumerate() {
                            *weights = simd.widen_bytes(simd.load(tile.right.at(panel, 0)), parity == 1);
                        }
                        tile.add_word(
                            &mut sums,
                            weights,
                            parity * STRIDE,
                            #[cfg_attr(optimised, inline(always))]
                            |a, b, sum| simd.dot_halves(a, simd.splat(b), sum),
                        );
                        // Otherwise both halves are kept, and the sums spill.
                        compiler_fence(SeqCst);
                    }
                    tile.advance(1, 1);
                }
                tile.advance(STRIDE, 0);
            }
            for sum in sums.as_flattened_mut() {
                *sum = simd.integers_to_f32(*sum);
            }
            tile.write(sums, product.accumulate);
        },
    )
}
