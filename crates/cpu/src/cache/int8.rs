//! A KV head's part of a page, in eight bits.
//!
//! Keys are rotated and quantised like rows of weights. Before that, each gives up what it shares with the *anchors* of
//! its block of keys: the direction of the block's first key, and that direction after a quarter turn of each rotary pair.
//! That part is kept in f32. So a huge constant in some channels costs little precision, even while its position turns it.
//!
//! Values have a scale for each token, and are laid out for [`multiply_halves`](crate::tile::multiply_halves).

use std::slice;

use monojog_ops::quant::LARGEST;
use monojog_ops::{FloatFormat, PAGE_TOKENS};

use super::Head;
use crate::pack::Panels;

use crate::quant::Input;
use crate::quant::SMALLEST;
use crate::recode::{largest_magnitude, unsigned_bytes};
use crate::rotation::{SHORT_VECTORS, rotate_row};
use crate::rows::{Rows, vectors};
use crate::simd::{LANES, Line, Simd};

/// A block's anchors, which its first page holds.
pub const ANCHORS: usize = 2;

/// The lines that hold a number for each token of a page.
pub const PAGE_PANELS: usize = PAGE_TOKENS / LANES;

/// The keys are followed by their terms, the values' scales and the anchors.
#[derive(Clone, Copy)]
pub struct ByteLayout {
    pub size: usize,
}

impl ByteLayout {
    /// The lines in each panel of keys.
    #[inline(always)]
    pub fn key_words(&self) -> usize {
        Input::Rotated.buffer(self.size).1
    }

    #[inline(always)]
    pub fn value_panels(&self) -> usize {
        self.size.div_ceil(LANES)
    }

    /// With their terms and the values' scales.
    #[inline(always)]
    pub fn key_lines(&self) -> usize {
        (self.key_words() + 2 + ANCHORS) * PAGE_PANELS
    }

    #[inline(always)]
    pub fn value_lines(&self, tokens: usize) -> usize {
        tokens.next_multiple_of(32) / 4 * self.value_panels()
    }

    /// After its words, each panel has the keys' terms: their scales, then their lengths along each anchor.
    #[inline(always)]
    pub fn keys(&self, head: Head) -> Panels {
        Panels::interleaved(head.keys, FloatFormat::F32, PAGE_PANELS)
    }

    #[inline(always)]
    pub fn value_scales(&self, head: Head) -> *mut Line {
        head.keys.wrapping_add(self.key_lines() - PAGE_PANELS)
    }

    #[inline(always)]
    pub fn values(&self, head: Head) -> Panels {
        Panels::interleaved(head.values, FloatFormat::F32, self.value_panels())
    }

    #[inline(always)]
    pub fn anchor(&self, head: Head, index: usize) -> *mut Line {
        head.keys.wrapping_add(self.key_lines() + index * self.value_panels())
    }

    /// Writes the key and value of the token at `place` in its block, from `column` of `row` on, into `head`. The block
    /// starts at `first_head`, and `numbers` is a padded row of scratch.
    ///
    /// # Safety
    /// The numbers must exist, and no other thread may be using either head.
    #[inline(always)]
    pub unsafe fn append<S: Simd>(
        &self,
        simd: S,
        ([key, value], [row, column]): ([&Rows; 2], [usize; 2]),
        [first_head, head]: [Head; 2],
        place: usize,
        numbers: &mut [Line],
    ) {
        let (slot, keys, panels) = (place % PAGE_TOKENS, self.keys(head), self.value_panels());
        let term = |index: usize| keys.number(slot, self.key_words() + index).cast::<f32>();
        // SAFETY: the caller vouches for the numbers, and the slot's places lie within the head.
        unsafe {
            self.load(simd, key, [row, column], numbers);
            if place == 0 {
                set_anchors(
                    simd,
                    numbers,
                    self.size,
                    slice::from_raw_parts_mut(self.anchor(head, 0), ANCHORS * panels),
                );
            }
            for index in 0..ANCHORS {
                let anchor = slice::from_raw_parts(self.anchor(first_head, index), panels);
                let length = dot(simd, numbers, anchor);
                *term(1 + index) = length;
                for (line, along) in numbers.iter_mut().zip(anchor) {
                    *line = simd.line(simd.mul_add(simd.read(along), simd.splat(-length), simd.read(line)));
                }
            }
            rotate_row::<S, false>(simd, numbers);
            let largest = largest_magnitude(simd, numbers);
            *term(0) = largest / LARGEST;
            for (line, numbers) in numbers.as_chunks::<SHORT_VECTORS>().0.iter().enumerate() {
                for (lane, word) in unsigned_bytes(simd, numbers, LARGEST / largest).0.into_iter().enumerate() {
                    keys.number(slot, line * LANES + lane).cast::<f32>().write(word);
                }
            }

            self.load(simd, value, [row, column], numbers);
            let (largest, shift) = (largest_magnitude(simd, numbers), 8 * (slot % 32 / 8));
            *self.value_scales(head).cast::<f32>().add(slot) = largest / LARGEST;
            for (panel, numbers) in numbers[..panels].iter().enumerate() {
                let (line, zero) = (self.values(head).at(panel, slot / 32 * 8 + slot % 8), simd.zero());
                let bytes = simd.pack_bytes([
                    simd.round(simd.mul(simd.read(numbers), simd.splat(LARGEST / largest))),
                    zero,
                    zero,
                    zero,
                ]);
                simd.store(line, simd.or(simd.and(simd.load(line), !(0xff << shift)), simd.shift_left(bytes, shift)));
            }
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, from: &Rows, [row, column]: [usize; 2], to: &mut [Line]) {
        to[self.value_panels()..].fill(Line::default());
        for ((offset, count), line) in vectors(self.size).zip(to) {
            // SAFETY: as for `append`.
            *line = simd.line(unsafe { from.load(simd, row, column + offset, count) });
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, left: &[Line], right: &[Line]) -> f32 {
    let mut sum = simd.zero();
    for (left, right) in left.iter().zip(right) {
        sum = simd.mul_add(simd.read(left), simd.read(right), sum);
    }
    simd.sum_lanes(sum)
}

/// The anchors of a block whose first `key` has `size` numbers. They are zeros if it has no direction.
#[inline(always)]
fn set_anchors<S: Simd>(simd: S, key: &[Line], size: usize, anchors: &mut [Line]) {
    let (square, key): (_, &[f32]) = (dot(simd, key, key), bytemuck::cast_slice(key));
    let factor = if square > SMALLEST { square.sqrt().recip() } else { 0.0 };
    let anchors: &mut [f32] = bytemuck::cast_slice_mut(anchors);
    let (along, turned) = anchors.split_at_mut(anchors.len() / ANCHORS);
    along.iter_mut().zip(key).for_each(|(unit, number)| *unit = number * factor);
    turned.fill(0.0);
    for pair in 0..size / 2 {
        (turned[pair], turned[pair + size / 2]) = (-along[pair + size / 2], along[pair]);
    }
}
