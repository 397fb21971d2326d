//! A tile's attention over some of its keys, and the merging of two such.

use std::f32::consts::LOG2_E;

use super::scores::Kernel;
use crate::simd::math::{EXP2_FOR_F32, exp2};
use crate::simd::{LANES, Line, Simd};

/// The result so far, not yet divided by its total weight.
pub struct Partial<'a> {
    /// Its first word is nonzero once the rest holds anything.
    state: &'a mut Line,
    /// By row: the largest score.
    pub largest: &'a mut Line,
    /// By row: the sum of the weights, where the largest score weighs 1.
    pub total: &'a mut Line,
    /// `[row][panel]`: the values, mixed by those weights.
    pub mixed: &'a mut [Line],
    pub panels: usize,
}

impl<'a> Partial<'a> {
    pub fn lines<S: Simd>(kernel: &Kernel) -> usize {
        3 + S::TILE_ROWS * kernel.value_size.div_ceil(LANES)
    }

    #[inline(always)]
    pub fn new(lines: &'a mut [Line], kernel: &Kernel) -> Self {
        let [state, largest, total, mixed @ ..] = lines else { unreachable!("a partial starts with three lines") };
        Self { state, largest, total, mixed, panels: kernel.value_size.div_ceil(LANES) }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.state.0[0] == 0.0
    }

    #[inline(always)]
    pub fn set_empty(&mut self, is_empty: bool) {
        self.state.0[0] = f32::from(!is_empty);
    }

    /// Gives an empty partial the numbers of rows that have seen no key.
    #[inline(always)]
    pub fn make_explicit(&mut self) {
        if self.is_empty() {
            (*self.largest, *self.total) = (Line([f32::MIN; LANES]), Line::default());
            self.mixed.fill(Line::default());
            self.set_empty(false);
        }
    }

    /// Takes in the attention over later keys. A row that saw none on one side keeps the other's bits.
    #[inline(always)]
    pub fn merge<S: Simd>(&mut self, simd: S, later: &Partial<'_>, rows: usize) {
        let (own_largest, later_largest) = (simd.read(self.largest), simd.read(later.largest));
        let (largest, factor) = (simd.max(own_largest, later_largest), simd.splat(LOG2_E));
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
}
