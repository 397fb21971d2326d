//! The KV cache, stored as the right operands of attention's two products. A page is `[layer][KV head]`.

mod float;
mod int8;

use std::io;
use std::ops::Range;

pub use float::FloatLayout;
pub use int8::{ANCHORS, ByteLayout, PAGE_PANELS};
use monojog_ops::{CacheFormat, PageId, Plan};

use crate::memory::Region;
use crate::pack::line_depth;
use crate::simd::Line;

/// The memory that one page of the KV cache of `plan` takes in `format`.
pub fn page_bytes(plan: &Plan, format: CacheFormat) -> usize {
    plan.attention_heads().map(|heads| heads.kv * HeadLayout::new(format, heads.size).lines()).sum::<usize>()
        * size_of::<Line>()
}

/// One KV head's part of a page.
#[derive(Clone, Copy)]
pub enum HeadLayout {
    Float(FloatLayout),
    Int8(ByteLayout),
}

impl HeadLayout {
    fn new(format: CacheFormat, size: usize) -> Self {
        match format {
            CacheFormat::Float(format) => Self::Float(FloatLayout { format, size }),
            CacheFormat::Int8 => Self::Int8(ByteLayout { size }),
        }
    }

    /// The lines that are read for the scores.
    #[inline(always)]
    pub fn key_lines(&self) -> Range<usize> {
        match self {
            Self::Float(layout) => 0..layout.key_lines(),
            Self::Int8(layout) => 0..layout.key_lines() + PAGE_PANELS,
        }
    }

    /// The lines that are read next, for the values of the first `tokens`.
    #[inline(always)]
    pub fn value_lines(&self, tokens: usize) -> Range<usize> {
        let start = self.key_lines().end;
        match self {
            Self::Float(layout) => start..start + tokens.div_ceil(line_depth(layout.format)) * layout.value_panels(),
            Self::Int8(layout) => start..layout.key_lines() + layout.value_lines(tokens),
        }
    }

    fn lines(&self) -> usize {
        match self {
            Self::Float(layout) => layout.lines(),
            Self::Int8(layout) => layout.lines(),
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
    pub fn new(plan: &Plan, format: CacheFormat, pages: usize) -> io::Result<Self> {
        let (mut layers, mut page_lines) = (Vec::new(), 0);
        for heads in plan.attention_heads() {
            let layout = HeadLayout::new(format, heads.size);
            layers.push((page_lines, layout));
            page_lines += heads.kv * layout.lines();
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
