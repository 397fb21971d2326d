//! The [rotation](monojog_ops::quant) that spreads outliers before numbers are quantised.

use std::sync::LazyLock;

use monojog_ops::quant::{GROUP, SHORT_GROUP, signs};

use crate::simd::{LANES, Line, Simd};

pub const GROUP_VECTORS: usize = GROUP / LANES;
pub const SHORT_VECTORS: usize = SHORT_GROUP / LANES;

/// A group's numbers. The second half of a short one is zero.
pub type Group<S> = [<S as Simd>::Vector; GROUP_VECTORS];

static SIGNS: LazyLock<[f32; GROUP]> = LazyLock::new(signs);

/// The lines of a row of `width` numbers, once it is padded.
pub fn padded_lines(width: usize) -> usize {
    width.next_multiple_of(SHORT_GROUP) / LANES
}

#[inline(always)]
fn apply_signs<S: Simd>(simd: S, group: &mut Group<S>, length: usize) {
    let unit = simd.splat(if length == GROUP { std::f32::consts::FRAC_1_SQRT_2 / 8.0 } else { 1.0 / 8.0 });
    for (vector, signs) in group.iter_mut().zip(SIGNS.as_chunks::<LANES>().0) {
        *vector = simd.mul(*vector, simd.mul(simd.read(&Line(*signs)), unit));
    }
}

/// The Hadamard transform of the first `N` vectors, without its factor: of each 32 numbers, and then across them.
#[inline(always)]
fn butterflies<S: Simd, const N: usize>(simd: S, group: &mut Group<S>) {
    for _ in 0..(2 * LANES).ilog2() {
        for pair in group[..N].as_chunks_mut::<2>().0 {
            let [even, odd] = simd.deinterleave(pair[0], pair[1]);
            *pair = [simd.add(even, odd), simd.sub(even, odd)];
        }
    }
    for stage in 1..N.ilog2() {
        let before = *group;
        for (index, vector) in group[..N].iter_mut().enumerate() {
            let other = before[index ^ 1 << stage];
            *vector = if index >> stage & 1 == 0 { simd.add(*vector, other) } else { simd.sub(other, *vector) };
        }
    }
}

#[inline(always)]
fn hadamard<S: Simd>(simd: S, group: &mut Group<S>, length: usize) {
    if length == GROUP {
        butterflies::<S, GROUP_VECTORS>(simd, group)
    } else {
        butterflies::<S, SHORT_VECTORS>(simd, group)
    }
}

#[inline(always)]
pub fn rotate<S: Simd>(simd: S, group: &mut Group<S>, length: usize) {
    apply_signs(simd, group, length);
    hadamard(simd, group, length);
}

/// Rotates a padded row in place, or turns it `BACK`.
#[inline(always)]
pub fn rotate_row<S: Simd, const BACK: bool>(simd: S, row: &mut [Line]) {
    for lines in row.chunks_mut(GROUP_VECTORS) {
        let (mut group, length) = ([simd.zero(); GROUP_VECTORS], lines.len() * LANES);
        for (index, vector) in group.iter_mut().enumerate() {
            if index < lines.len() {
                *vector = simd.read(&lines[index]);
            }
        }
        if BACK {
            hadamard(simd, &mut group, length);
            apply_signs(simd, &mut group, length);
        } else {
            rotate(simd, &mut group, length);
        }
        for (index, vector) in group.into_iter().enumerate() {
            if index < lines.len() {
                lines[index] = simd.line(vector);
            }
        }
    }
}
