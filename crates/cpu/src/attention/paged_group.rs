//! Reading the paged cache for the queries on one KV head.

use std::ops::Range;

use monojog_ops::{PAGE_TOKENS, RowDropout};

use super::forward::Group;
use super::paged::PagedAttention;
use super::products::{BLOCK_KEYS, BLOCK_PAGES, Keys, Operand};
use super::scores::{Kernel, Query};
use crate::batch::Sequence;
use crate::cache::{ANCHORS, ByteLayout, FloatLayout, HeadLayout};
use crate::pack::{Panels, line_depth};
use crate::quant::{Input, quantise_rotated};
use crate::rotation::GROUP_VECTORS;
use crate::rows::{BLOCK_WORDS, Rows, vectors};
use crate::simd::{LANES, Line, Simd};

/// The head in each page of a block, and the tokens that it holds.
type BlockHeads = [(*mut Line, usize); BLOCK_PAGES];

/// To the kernel, a query's place is its row and its first column.
#[derive(Clone, Copy)]
pub struct PagedGroup<'a> {
    pub attention: &'a PagedAttention<'a>,
    pub sequence: &'a Sequence<'a>,
    pub kv_head: usize,
    /// Each query's position, and its head among those that share the KV head.
    pub places: &'a [[usize; 2]],
}

impl PagedGroup<'_> {
    #[inline(always)]
    fn layout(&self) -> HeadLayout {
        self.attention.cache.layout(self.attention.layer)
    }

    #[inline(always)]
    fn place(&self, &[position, member]: &[usize; 2]) -> [usize; 2] {
        let heads = self.attention.heads;
        [self.sequence.row(position), (self.kv_head * heads.group() + member) * heads.size]
    }

    fn heads(&self, block: usize) -> BlockHeads {
        let (PagedAttention { cache, layer, .. }, chunk) = (self.attention, &self.sequence.chunk);
        std::array::from_fn(|index| {
            let tokens = chunk.end().saturating_sub(block * BLOCK_KEYS + index * PAGE_TOKENS).min(PAGE_TOKENS);
            let id = (tokens > 0).then(|| chunk.pages[block * BLOCK_PAGES + index]);
            (id.map_or(std::ptr::null_mut(), |id| cache.head(id, *layer, self.kv_head)), tokens)
        })
    }

    /// The scratch lines of one page of widened values.
    fn widened_lines(&self, layout: ByteLayout) -> usize {
        PAGE_TOKENS / line_depth(self.attention.activations) * layout.value_panels()
    }

    /// Keys are prefetched while their values are widened, and the next block's values during both products.
    #[inline(always)]
    unsafe fn byte_block<S: Simd>(
        &self,
        simd: S,
        layout: ByteLayout,
        [own, next]: [BlockHeads; 2],
        keys: Range<usize>,
        scratch: &mut [Line],
    ) -> (Keys<'_>, Operand) {
        let (widened, overlaps) = scratch.split_at_mut(BLOCK_PAGES * self.widened_lines(layout));
        let (widened, overlaps): (_, &mut [[f32; ANCHORS]]) =
            (widened.as_mut_ptr(), bytemuck::cast_slice_mut(overlaps));
        let pages: [Panels; BLOCK_PAGES] = std::array::from_fn(|page| {
            let start = widened.wrapping_add(page * self.widened_lines(layout));
            Panels::interleaved(start, self.attention.activations, layout.value_panels())
        });
        // SAFETY: the pages hold their tokens, the first has the anchors, and each head lies within its row.
        unsafe {
            for (&(head, tokens), &to) in own.iter().zip(&pages).take(keys.end.div_ceil(PAGE_TOKENS)) {
                layout.widen_values(simd, head, tokens, to);
            }
            for (place, overlaps) in self.places.iter().zip(&mut *overlaps) {
                let ([row, column], mut sums) = (self.place(place), [simd.zero(); ANCHORS]);
                for (offset, count) in vectors(layout.size) {
                    let query = self.attention.query.load(simd, row, column + offset, count);
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum = simd.mul_add(query, simd.load(layout.anchor(own[0].0, index).add(offset / LANES)), *sum);
                    }
                }
                for (overlap, sum) in overlaps.iter_mut().zip(sums) {
                    *overlap = simd.sum_lanes(sum);
                }
            }
        }
        let half_of_next = |half: usize| {
            next.map(|(head, tokens)| {
                let bytes = tokens.min(1) * layout.value_lines(tokens) * size_of::<Line>() / 2;
                (layout.value_scales(head).cast_const().cast::<u8>().wrapping_add(half * bytes), bytes)
            })
        };
        let operand =
            Operand { pages: own.map(|(head, _)| layout.keys(head)), run: PAGE_TOKENS, ahead: half_of_next(0) };
        (
            Keys::Bytes { operand, overlaps: overlaps.as_ptr() },
            Operand { pages, run: PAGE_TOKENS, ahead: half_of_next(1) },
        )
    }
}

/// A page's values are prefetched during its keys' product, and the next block's keys during its values'.
fn float_block<'a>(layout: FloatLayout, [own, next]: [BlockHeads; 2]) -> (Keys<'a>, Operand) {
    let value_bytes =
        |tokens: usize| tokens.div_ceil(line_depth(layout.format)) * layout.value_panels() * size_of::<Line>();
    let key_bytes = |tokens: usize| tokens.min(1) * layout.key_lines() * size_of::<Line>();
    let keys = Operand {
        pages: own.map(|(head, _)| layout.keys(head)),
        run: PAGE_TOKENS,
        ahead: own.map(|(head, tokens)| (layout.values(head).at(0, 0).cast_const().cast(), value_bytes(tokens))),
    };
    let ahead = next.map(|(head, tokens)| (head.cast_const().cast(), key_bytes(tokens)));
    (
        Keys::Packed { operand: keys, chain: BLOCK_WORDS },
        Operand { pages: own.map(|(head, _)| layout.values(head)), run: PAGE_TOKENS, ahead },
    )
}

impl Group for PagedGroup<'_> {
    fn queries(&self) -> Vec<Query<'_>> {
        let query = |place| Query {
            place: self.place(place),
            keys: 0..place[0] + 1,
            mask: None,
            dropout: RowDropout::default(),
        };
        self.places.iter().map(query).collect()
    }

    fn most_keys(&self) -> usize {
        self.sequence.chunk.end()
    }

    fn packing_lines(&self) -> usize {
        match self.layout() {
            HeadLayout::Float(_) => 0,
            HeadLayout::Int8(layout) => {
                BLOCK_PAGES * self.widened_lines(layout) + (self.places.len() * ANCHORS).div_ceil(LANES)
            }
        }
    }

    fn query_form(&self, kernel: &Kernel) -> Input {
        match self.layout() {
            HeadLayout::Float(_) => Input::Float(kernel.activations),
            HeadLayout::Int8(_) => Input::Rotated,
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, &Query { place: [row, column], .. }: &Query<'_>, to: &Rows, index: usize) {
        let (queries, size) = (self.attention.query, self.attention.heads.size);
        // SAFETY: the head lies within its row, and `to` is a buffer for its form.
        unsafe {
            if let HeadLayout::Float(_) = self.layout() {
                for (offset, count) in vectors(size) {
                    to.store(simd, index, offset, count, queries.load(simd, row, column + offset, count));
                }
                return;
            }
            quantise_rotated(
                simd,
                size,
                #[inline(always)]
                |first, length| {
                    let mut group = [simd.zero(); GROUP_VECTORS];
                    for ((offset, count), vector) in vectors(length).zip(&mut group) {
                        *vector = queries.load(simd, row, column + first + offset, count);
                    }
                    group
                },
                to,
                index,
            );
        }
    }

    unsafe fn block<S: Simd>(
        &self,
        simd: S,
        block: usize,
        keys: Range<usize>,
        scratch: &mut [Line],
    ) -> (Keys<'_>, Operand) {
        let heads = [self.heads(block), self.heads(block + 1)];
        match self.layout() {
            HeadLayout::Float(layout) => float_block(layout, heads),
            HeadLayout::Int8(layout) => simd.enter(
                #[inline(always)]
                // SAFETY: as for this function.
                || unsafe { self.byte_block(simd, layout, heads, keys, scratch) },
            ),
        }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(
        &self,
        simd: S,
        &Query { place: [row, column], .. }: &Query<'_>,
        mixed: &[Line],
        factor: f32,
        _: [f32; 2],
    ) {
        let (output, factor) = (self.attention.output, simd.splat(factor));
        for ((offset, count), line) in vectors(self.attention.heads.size).zip(mixed) {
            // SAFETY: this head of this row belongs to this group. Adding zero gives -0 and 0 the same bits.
            unsafe {
                output.store(simd, row, column + offset, count, simd.mul_add(simd.read(line), factor, simd.zero()))
            };
        }
    }
}
