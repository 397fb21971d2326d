//! A KV head's part of a page, as numbers.
//!
//! The keys are four panels of 16 tokens, with the head's numbers as inputs. The values are panels of 16 numbers, with
//! the tokens as inputs.

use monojog_ops::{FloatFormat, PAGE_TOKENS};

use super::Head;
use crate::pack::{Panels, line_depth, pack_line, unpack};
use crate::rows::{Rows, vectors};
use crate::simd::{LANES, Line, Simd};

#[derive(Clone, Copy)]
pub struct FloatLayout {
    pub format: FloatFormat,
    pub size: usize,
}

impl FloatLayout {
    #[inline(always)]
    pub fn key_lines(&self) -> usize {
        self.size.div_ceil(line_depth(self.format)) * (PAGE_TOKENS / LANES)
    }

    #[inline(always)]
    pub fn value_panels(&self) -> usize {
        self.size.div_ceil(LANES)
    }

    #[inline(always)]
    pub fn keys(&self, start: *mut Line) -> Panels {
        Panels::interleaved(start, self.format, PAGE_TOKENS / LANES)
    }

    #[inline(always)]
    pub fn values(&self, start: *mut Line) -> Panels {
        Panels::interleaved(start, self.format, self.value_panels())
    }

    /// Writes one token's key and value, from `column` of `row` on, into `slot` of `head`.
    ///
    /// # Safety
    /// The numbers must exist, and no other thread may be using `head`.
    #[inline(always)]
    pub unsafe fn append<S: Simd>(
        &self,
        simd: S,
        ([key, value], [row, column]): ([&Rows; 2], [usize; 2]),
        head: Head,
        slot: usize,
    ) {
        let (format, depth) = (self.format, line_depth(self.format));
        let (keys, values) = (self.keys(head.keys), self.values(head.values));
        for (offset, count) in vectors(self.size) {
            // SAFETY: the caller vouches for the numbers, and the slot's places lie within the head.
            unsafe {
                let numbers = self.saturate(simd, key.load(simd, row, column + offset, count));
                let words = simd.line(simd.encode(format, numbers));
                for (index, word) in words.0[..count.div_ceil(depth)].iter().enumerate() {
                    let input = offset + index * depth;
                    if format == FloatFormat::F16 {
                        keys.number(slot, input).cast::<u16>().write(word.to_bits() as u16);
                        keys.number(slot, input + 1).cast::<u16>().write((word.to_bits() >> 16) as u16);
                    } else {
                        keys.number(slot, input).cast::<f32>().write(*word);
                    }
                }

                // A line's first token clears the place of its second, so nothing stale is ever multiplied.
                let numbers = self.saturate(simd, value.load(simd, row, column + offset, count));
                let line = values.at(offset / LANES, slot / depth);
                let packed = match slot % depth {
                    0 => pack_line(simd, format, numbers, simd.zero()),
                    _ => pack_line(simd, format, unpack(simd, format, line, false), numbers),
                };
                simd.store(line, packed);
            }
        }
    }

    /// Holds numbers within f16's range, where they would otherwise become infinite.
    #[inline(always)]
    fn saturate<S: Simd>(&self, simd: S, numbers: S::Vector) -> S::Vector {
        let largest = half::f16::MAX.to_f32_const();
        match self.format {
            FloatFormat::F16 => simd.min(simd.splat(largest), simd.max(simd.splat(-largest), numbers)),
            FloatFormat::F32 | FloatFormat::Bf16 => numbers,
        }
    }
}
