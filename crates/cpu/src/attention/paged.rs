//! Causal attention over the paged KV cache, for a step of a model.
//!
//! The query heads that share a KV head are rows of the same tiles, so they share each read of it.

use std::ops::Range;

use monojog_ops::{Chunk, FloatFormat, Heads, PAGE_TOKENS, RowDropout};

use super::forward::{Group, forward};
use super::products::{BLOCK_KEYS, BLOCK_PAGES, Keys, Operand};
use super::scores::{Kernel, Query};
use crate::cache::Cache;
use crate::memory::Scratch;
use crate::pack::line_depth;
use crate::pool::Pool;
use crate::rows::{Rows, vectors};
use crate::simd::{Line, Simd};
use crate::watch::Watch;

/// The most queries that go through the keys together.
const GROUP_QUERIES: usize = 96;
/// Fewer cache writes than this are done sooner than another thread can be told.
const PARALLEL_APPENDS: usize = 64;

/// A chunk, and the row of the step that each of its tokens has.
pub struct Sequence<'a> {
    pub chunk: Chunk<'a>,
    pub rows: Vec<usize>,
}

/// One attention operation in one step.
pub struct PagedAttention<'a> {
    pub sequences: &'a [Sequence<'a>],
    pub cache: &'a Cache,
    pub layer: usize,
    pub heads: Heads,
    pub scale: f32,
    /// The format of queries and weights as left operands.
    pub activations: FloatFormat,
    pub query: Rows,
    pub key: Rows,
    pub value: Rows,
    pub output: Rows,
    /// Whether only the tokens that want an output have queries.
    pub outputs_only: bool,
}

impl PagedAttention<'_> {
    /// Caches the new keys and values, then attends.
    ///
    /// # Safety
    /// The buffers must have the sequences' rows and the heads' widths, and the output must overlap no other.
    pub unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, shared: &mut Scratch) {
        let groups = self.groups();
        // SAFETY: groups have different output numbers, and the cache is only read once `append` has returned.
        unsafe {
            self.append(simd, pool);
            forward(simd, (pool, shared, &Watch::never()), &self.kernel(), groups.len(), |index| groups[index].clone());
        }
    }

    fn kernel(&self) -> Kernel {
        let &Self { heads: Heads { size, .. }, activations, scale, .. } = self;
        Kernel { key_size: size, value_size: size, activations, scale, softcap: None, dropout: None }
    }

    unsafe fn append<S: Simd>(&self, simd: S, pool: &mut Pool) {
        let mut pages = Vec::new();
        for sequence @ Sequence { chunk, .. } in self.sequences {
            pages.extend((chunk.start / PAGE_TOKENS..chunk.end().div_ceil(PAGE_TOKENS)).map(|page| (sequence, page)));
        }
        let tokens: usize = self.sequences.iter().map(|sequence| sequence.rows.len()).sum();
        let item_pages = if tokens * self.heads.kv < PARALLEL_APPENDS { pages.len() } else { 1 };
        let layout = self.cache.layout(self.layer);
        pool.run(pages.len() / item_pages, &|item, _| {
            simd.enter(
                #[inline(always)]
                || {
                    for &(Sequence { chunk, rows }, page) in &pages[item * item_pages..][..item_pages] {
                        let positions = chunk.start.max(page * PAGE_TOKENS)..chunk.end().min((page + 1) * PAGE_TOKENS);
                        for kv_head in 0..self.heads.kv {
                            let head = self.cache.head(chunk.pages[page], self.layer, kv_head);
                            for position in positions.clone() {
                                let place = [rows[position - chunk.start], kv_head * self.heads.size];
                                // SAFETY: a page that new tokens fall in belongs to one chunk, and so to one item.
                                unsafe {
                                    layout.append(simd, [&self.key, &self.value], place, head, position % PAGE_TOKENS)
                                };
                            }
                        }
                    }
                },
            );
        });
    }

    fn groups(&self) -> Vec<PagedGroup<'_>> {
        let mut groups = Vec::new();
        for sequence in self.sequences {
            let tokens = sequence.rows.len();
            let first = if self.outputs_only { tokens - sequence.chunk.outputs } else { 0 };
            let (first, end) = (first * self.heads.group(), tokens * self.heads.group());
            for kv_head in 0..self.heads.kv {
                for start in (first..end).step_by(GROUP_QUERIES) {
                    groups.push(PagedGroup {
                        attention: self,
                        sequence,
                        kv_head,
                        queries: start..end.min(start + GROUP_QUERIES),
                    });
                }
            }
        }
        groups
    }
}

/// Consecutive queries on one KV head, numbered by token in the chunk and then by query head. A query's place is its
/// row and its first column.
#[derive(Clone)]
struct PagedGroup<'a> {
    attention: &'a PagedAttention<'a>,
    sequence: &'a Sequence<'a>,
    kv_head: usize,
    queries: Range<usize>,
}

impl Group for PagedGroup<'_> {
    fn queries(&self) -> Vec<Query<'_>> {
        let (heads, Sequence { chunk, rows }) = (self.attention.heads, self.sequence);
        let query = |query: usize| {
            let (token, head) = (query / heads.group(), self.kv_head * heads.group() + query % heads.group());
            let keys = 0..chunk.start + token + 1;
            Query { place: [rows[token], head * heads.size], keys, mask: None, dropout: RowDropout::default() }
        };
        self.queries.clone().map(query).collect()
    }

    fn most_keys(&self) -> usize {
        self.sequence.chunk.end()
    }

    fn packing_lines(&self) -> usize {
        0
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, &Query { place: [row, column], .. }: &Query<'_>, to: &Rows, index: usize) {
        for (offset, count) in vectors(to.width) {
            // SAFETY: the head lies within its row.
            unsafe {
                to.store(simd, index, offset, count, self.attention.query.load(simd, row, column + offset, count))
            };
        }
    }

    /// A page's values are prefetched during its keys' product, and the next block's keys during its values'.
    unsafe fn block<S: Simd>(&self, _: S, block: usize, _: Range<usize>, _: &mut [Line]) -> (Keys<'_>, Operand) {
        let (PagedAttention { cache, layer, .. }, chunk) = (self.attention, &self.sequence.chunk);
        let layout = cache.layout(*layer);
        let page = |index: usize| {
            let tokens = chunk.end().saturating_sub(block * BLOCK_KEYS + index * PAGE_TOKENS).min(PAGE_TOKENS);
            let id = (tokens > 0).then(|| chunk.pages[block * BLOCK_PAGES + index]);
            (id.map_or(std::ptr::null_mut(), |id| cache.head(id, *layer, self.kv_head)), tokens)
        };
        let (own, next): ([_; BLOCK_PAGES], [_; BLOCK_PAGES]) =
            (std::array::from_fn(page), std::array::from_fn(|index| page(index + BLOCK_PAGES)));
        let value_bytes =
            |tokens: usize| tokens.div_ceil(line_depth(layout.format)) * layout.value_panels() * size_of::<Line>();
        let key_bytes = |tokens: usize| tokens.min(1) * layout.key_lines() * size_of::<Line>();
        let keys = Operand {
            pages: own.map(|(head, _)| layout.keys(head)),
            run: PAGE_TOKENS,
            ahead: own.map(|(head, tokens)| (layout.values(head).at(0, 0).cast_const().cast(), value_bytes(tokens))),
        };
        let ahead = next.map(|(head, tokens)| (head.cast_const().cast(), key_bytes(tokens)));
        (Keys::Packed(keys), Operand { pages: own.map(|(head, _)| layout.values(head)), run: PAGE_TOKENS, ahead })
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
