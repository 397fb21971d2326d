//! The KV cache, stored as the right operands of attention's two products.
//!
//! A page is `[layer][KV head]`, and each head is its keys, then its values. The keys are four panels of 16 tokens,
//! with the head's numbers as inputs. The values are panels of 16 numbers, with the tokens as inputs.

use std::io;

use monojog_ops::{FloatFormat, Heads, PAGE_TOKENS, PageId, Plan};

use crate::memory::Region;
use crate::pack::{Panels, line_depth, pack_line, unpack};
use crate::rows::{Rows, vectors};
use crate::simd::{LANES, Line, Simd};

/// The memory that one page of the KV cache of `plan` takes in `format`.
pub fn page_bytes(plan: &Plan, format: FloatFormat) -> usize {
    plan.attention_heads().map(|heads| layer_lines(heads, format)).sum::<usize>() * size_of::<Line>()
}

fn layer_lines(heads: Heads, format: FloatFormat) -> usize {
    heads.kv * HeadLayout { format, size: heads.size }.lines()
}

/// One KV head's part of a page.
#[derive(Clone, Copy)]
pub struct HeadLayout {
    pub format: FloatFormat,
    pub size: usize,
}

impl HeadLayout {
    #[inline(always)]
    pub fn key_lines(&self) -> usize {
        self.size.div_ceil(line_depth(self.format)) * (PAGE_TOKENS / LANES)
    }

    #[inline(always)]
    pub fn value_panels(&self) -> usize {
        self.size.div_ceil(LANES)
    }

    #[inline(always)]
    pub fn value_lines(&self) -> usize {
        PAGE_TOKENS / line_depth(self.format) * self.value_panels()
    }

    pub fn lines(&self) -> usize {
        self.key_lines() + self.value_lines()
    }

    #[inline(always)]
    pub fn keys(&self, head: *mut Line) -> Panels {
        Panels::interleaved(head, self.format, PAGE_TOKENS / LANES)
    }

    #[inline(always)]
    pub fn values(&self, head: *mut Line) -> Panels {
        Panels::interleaved(head.wrapping_add(self.key_lines()), self.format, self.value_panels())
    }

    /// Writes one token's key and value, from `column` of `row` on, into `slot` of `head`.
    ///
    /// # Safety
    /// The numbers must exist, and no other thread may be using `head`.
    #[inline(always)]
    pub unsafe fn append<S: Simd>(
        &self,
        simd: S,
        [key, value]: [&Rows; 2],
        [row, column]: [usize; 2],
        head: *mut Line,
        slot: usize,
    ) {
        let (format, depth) = (self.format, line_depth(self.format));
        let (keys, values) = (self.keys(head), self.values(head));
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

/// Address space for every page. A page takes memory from when it is first written.
pub struct Cache {
    region: Region,
    pages: usize,
    page_lines: usize,
    /// Each layer's first line in a page, and its heads' layout.
    layers: Vec<(usize, HeadLayout)>,
}

impl Cache {
    pub fn new(plan: &Plan, format: FloatFormat, pages: usize) -> io::Result<Self> {
        let (mut layers, mut page_lines) = (Vec::new(), 0);
        for heads in plan.attention_heads() {
            layers.push((page_lines, HeadLayout { format, size: heads.size }));
            page_lines += layer_lines(heads, format);
        }
        Ok(Self { region: Region::new(pages.saturating_mul(page_lines))?, pages, page_lines, layers })
    }

    pub fn layout(&self, layer: usize) -> HeadLayout {
        self.layers[layer].1
    }

    pub fn head(&self, page: PageId, layer: usize, head: usize) -> *mut Line {
        let (first, layout) = self.layers[layer];
        self.page(page).wrapping_add(first + head * layout.lines())
    }

    pub fn copy_page(&mut self, from: PageId, to: PageId) {
        // SAFETY: both are whole pages, and `&mut self` keeps other users out.
        unsafe { self.page(to).copy_from(self.page(from), self.page_lines) };
    }

    fn page(&self, page: PageId) -> *mut Line {
        assert!(page < self.pages, "page {page} is past the end of the cache");
        self.region.at(page * self.page_lines)
    }
}
