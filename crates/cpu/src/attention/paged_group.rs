//! The queries of a step on one KV head, and their keys: in the paged cache, or packed from an encoder's rows.

use std::ops::Range;
use std::ptr::null_mut;

use monojog_ops::step::Sequence;
use monojog_ops::{FloatFormat, PAGE_TOKENS, RowDropout};

use super::forward::Group;
use super::packing::BlockRows;
use super::paged::PagedAttention;
use super::products::{BLOCK_KEYS, BLOCK_PAGES, Keys, Operand};
use super::scores::{Kernel, Query};
use crate::cache::{ANCHORS, ByteLayout, Head, HeadLayout};
use crate::memory::{Shared, split};
use crate::quant::{Input, quantise_rotated};
use crate::rotation::GROUP_VECTORS;
use crate::rows::{BLOCK_WORDS, Rows, vectors};
use crate::simd::{LANES, Line, Simd};

/// How many products ahead of its own a page is prefetched.
const LEAD_PAGES: usize = 1;

/// The head in each page of a block, and the tokens that it holds.
type BlockHeads = [(Head, usize); BLOCK_PAGES];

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
    fn layout(&self) -> Option<HeadLayout> {
        self.attention.cache.layout(self.attention.layer)
    }

    #[inline(always)]
    fn place(&self, &[position, member]: &[usize; 2]) -> [usize; 2] {
        let heads = self.attention.attend.heads;
        [self.sequence.row(position), (self.kv_head * heads.group() + member) * heads.size]
    }

    fn heads(&self, block: usize) -> BlockHeads {
        let (PagedAttention { cache, layer, .. }, (pages, all)) =
            (self.attention, self.sequence.chunk.seen(self.attention.attend.mask));
        std::array::from_fn(|index| {
            let tokens = all.saturating_sub(block * BLOCK_KEYS + index * PAGE_TOKENS).min(PAGE_TOKENS);
            let id = (tokens > 0).then(|| pages[block * BLOCK_PAGES + index]);
            (
                id.map_or(Head { keys: null_mut(), values: null_mut() }, |id| cache.head(id, *layer, self.kv_head)),
                tokens,
            )
        })
    }

    /// The scratch lines for one block of an encoder's keys or values: as rows, and packed.
    fn block_lines(&self) -> [usize; 2] {
        let size = self.attention.attend.heads.size;
        [BLOCK_KEYS * Rows::row_lines(FloatFormat::F32, size), BlockRows::lines(self.attention.activations, size)]
    }

    /// Packs the head's keys and values from the step's rows. They are gathered first, unless they lie evenly.
    unsafe fn pack_block<S: Simd>(
        &self,
        simd: S,
        block: usize,
        keys: Range<usize>,
        scratch: &mut [Line],
    ) -> (Keys<'_>, Operand) {
        let (size, [rows, packed]) = (self.attention.attend.heads.size, self.block_lines());
        let [key_rows, value_rows, for_keys, for_values] = split(scratch, [rows, rows, packed, packed]);
        let (new, rows) = (
            self.attention.new.expect("an encoder has its own keys"),
            &self.sequence.rows[block * BLOCK_KEYS..][..keys.end],
        );
        let columns = self.kv_head * size..(self.kv_head + 1) * size;
        let lie_evenly = columns.start / BLOCK_WORDS == (columns.end - 1) / BLOCK_WORDS
            && rows.iter().copied().eq(rows[0]..rows[0] + keys.end);
        // SAFETY: the head lies within its rows, and the scratch has a row for each key of a block.
        unsafe {
            let gathered = [(new[0], key_rows), (new[1], value_rows)].map(|(from, lines)| {
                if lie_evenly {
                    return from.part(rows[0], columns.clone());
                }
                let to = Rows::whole(lines.as_mut_ptr(), FloatFormat::F32, size);
                simd.enter(
                    #[inline(always)]
                    || {
                        for key in keys.clone() {
                            for (offset, count) in vectors(size) {
                                simd.store(
                                    to.address(key, offset),
                                    from.load(simd, rows[key], columns.start + offset, count),
                                );
                            }
                        }
                    },
                );
                to
            });
            let [key_rows, value_rows] =
                gathered.map(|rows| BlockRows::new(&rows.view(keys.end), 0, &keys, self.attention.activations));
            // How they are read rests on the input alone, and so does the order of each sum.
            let queries = self.sequence.rows.len();
            (key_rows.as_keys(simd, queries, for_keys), value_rows.as_values(simd, queries, for_values))
        }
    }

    /// Writes each query's products with the anchors in `first_head`.
    #[inline(always)]
    unsafe fn overlaps<S: Simd>(&self, simd: S, layout: ByteLayout, first_head: Head, to: &mut [[f32; ANCHORS]]) {
        for (place, overlaps) in self.places.iter().zip(to) {
            let ([row, column], mut sums) = (self.place(place), [simd.zero(); ANCHORS]);
            for (offset, count) in vectors(layout.size) {
                // SAFETY: the head lies within its row, and a block's first page has its anchors.
                unsafe {
                    let query = self.attention.query.load(simd, row, column + offset, count);
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum =
                            simd.mul_add(query, simd.load(layout.anchor(first_head, index).add(offset / LANES)), *sum);
                    }
                }
            }
            for (overlap, sum) in overlaps.iter_mut().zip(sums) {
                *overlap = simd.sum_lanes(sum);
            }
        }
    }
}

/// The keys and the values of a block. Each page's product prefetches what a later one reads.
#[inline(always)]
fn operands(layout: HeadLayout, [own, next]: [BlockHeads; 2]) -> [Operand; 2] {
    let parts = [(own, false), (own, true), (next, false)].map(|(heads, of_values)| {
        heads.map(|(head, tokens)| {
            let (start, lines) = if of_values {
                (head.values, layout.value_lines(tokens))
            } else {
                (head.keys, tokens.min(1) * layout.key_lines())
            };
            (start.cast_const().cast(), lines * size_of::<Line>())
        })
    });
    let ahead = |first: usize| std::array::from_fn(|page| parts.as_flattened()[first + page + LEAD_PAGES]);
    let (keys, values, scales) = match layout {
        HeadLayout::Float(layout) => {
            (own.map(|(head, _)| layout.keys(head.keys)), own.map(|(head, _)| layout.values(head.values)), None)
        }
        HeadLayout::Int8(layout) => (
            own.map(|(head, _)| layout.keys(head)),
            own.map(|(head, _)| layout.values(head)),
            Some(own.map(|(head, _)| Shared::new(layout.value_scales(head)))),
        ),
    };
    [
        Operand { pages: keys, run: PAGE_TOKENS, ahead: ahead(0), scales: None },
        Operand { pages: values, run: PAGE_TOKENS, ahead: ahead(BLOCK_PAGES), scales },
    ]
}

impl Group for PagedGroup<'_> {
    fn queries(&self) -> Vec<Query<'_>> {
        let (PagedAttention { attend, biases, .. }, all) = (self.attention, self.most_keys());
        let query = |place @ &[position, member]: &[usize; 2]| Query {
            place: self.place(place),
            keys: attend.mask.keys(position, all),
            mask: biases.map(|biases| biases.row(self.kv_head * attend.heads.group() + member, position)),
            dropout: RowDropout::default(),
        };
        self.places.iter().map(query).collect()
    }

    fn most_keys(&self) -> usize {
        self.sequence.chunk.seen(self.attention.attend.mask).1
    }

    fn packing_lines(&self) -> usize {
        if self.layout().is_some() {
            (self.places.len() * ANCHORS).div_ceil(LANES)
        } else {
            2 * self.block_lines().iter().sum::<usize>()
        }
    }

    fn query_form(&self, kernel: &Kernel) -> Input {
        match self.layout() {
            Some(HeadLayout::Int8(_)) => Input::Rotated,
            _ => Input::Float(kernel.activations),
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, &Query { place: [row, column], .. }: &Query<'_>, to: &Rows, index: usize) {
        let (queries, size) = (self.attention.query, self.attention.attend.heads.size);
        // SAFETY: the head lies within its row, and `to` is a buffer for its form.
        unsafe {
            if !matches!(self.layout(), Some(HeadLayout::Int8(_))) {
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
        // SAFETY: as for this function.
        let Some(layout) = self.layout() else { return unsafe { self.pack_block(simd, block, keys, scratch) } };
        let heads = [self.heads(block), self.heads(block + 1)];
        let [operand, values] = operands(layout, heads);
        let HeadLayout::Int8(layout) = layout else {
            return (Keys::Packed { operand, chain: BLOCK_WORDS }, values);
        };
        let overlaps = bytemuck::cast_slice_mut(scratch);
        simd.enter(
            #[inline(always)]
            // SAFETY: as for this function.
            || unsafe { self.overlaps(simd, layout, heads[0][0].0, overlaps) },
        );
        (Keys::Bytes { operand, overlaps: overlaps.as_ptr() }, values)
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
        for ((offset, count), line) in vectors(self.attention.attend.heads.size).zip(mixed) {
            // SAFETY: this head of this row belongs to this group. Adding zero gives -0 and 0 the same bits.
            unsafe {
                output.store(simd, row, column + offset, count, simd.mul_add(simd.read(line), factor, simd.zero()))
            };
        }
    }
}
