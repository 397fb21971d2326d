//! Causal attention over the paged KV cache, for a step of a model.
//!
//! The query heads that share a KV head are rows of the same tiles, so they share each read of it.

use std::ops::Range;

use monojog_ops::{FloatFormat, Heads, PAGE_TOKENS, RowDropout};

use super::forward::{Group, forward};
use super::products::{BLOCK_KEYS, BLOCK_PAGES, Keys, Operand};
use super::scores::{Kernel, Query};
use super::weights::write_weights;
use crate::batch::Sequence;
use crate::cache::Cache;
use crate::memory::Scratch;
use crate::pack::line_depth;
use crate::pool::Pool;
use crate::rows::{BLOCK_WORDS, Rows, vectors};
use crate::simd::{Line, Simd};
use crate::watch::Watch;

/// The most queries that go through the keys together.
const GROUP_QUERIES: usize = 96;
/// The same for observed queries, whose weights are all held at once.
const OBSERVED_QUERIES: usize = 24;
/// Fewer cache writes than this are done sooner than another thread can be told.
const PARALLEL_APPENDS: usize = 64;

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
    /// The step's first so many rows have queries.
    pub rows: usize,
}

impl PagedAttention<'_> {
    /// Caches the new keys and values, then attends, then shows observers the weights that they want.
    ///
    /// # Safety
    /// The buffers must have the sequences' rows and the heads' widths, and the output must overlap no other.
    pub unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, shared: &mut Scratch) {
        let places = self.places();
        let groups: Vec<PagedGroup<'_>> = self.groups(&places).collect();
        // SAFETY: groups have different output numbers, and the cache is only read once `append` has returned.
        unsafe {
            self.append(simd, pool);
            forward(simd, (pool, shared, &Watch::never()), &self.kernel(), groups.len(), |index| groups[index]);
            self.show_weights(simd, pool);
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

    /// For each sequence, the position and the head within its group of each query, by position.
    fn places(&self) -> Vec<Vec<[usize; 2]>> {
        let members = |position: usize| (0..self.heads.group()).map(move |member| [position, member]);
        let places = |sequence @ Sequence { chunk, .. }: &Sequence<'_>| {
            (chunk.start..chunk.end())
                .filter(|&position| sequence.row(position) < self.rows)
                .flat_map(members)
                .collect()
        };
        self.sequences.iter().map(places).collect()
    }

    fn groups<'g>(&'g self, places: &'g [Vec<[usize; 2]>]) -> impl Iterator<Item = PagedGroup<'g>> {
        self.sequences.iter().zip(places).flat_map(move |(sequence, places)| {
            let on_head = move |kv_head| {
                places.chunks(GROUP_QUERIES).map(move |places| PagedGroup {
                    attention: self,
                    sequence,
                    kv_head,
                    places,
                })
            };
            (0..self.heads.kv).flat_map(on_head)
        })
    }

    /// Recomputes the observed rows of the observed heads, from their queries and the cached keys.
    unsafe fn show_weights<S: Simd>(&self, simd: S, pool: &mut Pool) {
        for sequence in self.sequences {
            let Some(observer) = sequence.chunk.observer else { continue };
            let rows = |&head: &usize| {
                sequence.chunk.observed().chunks(OBSERVED_QUERIES).map(move |positions| (head, positions))
            };
            let items: Vec<(usize, &[usize])> = observer.heads(self.layer).iter().flat_map(rows).collect();
            pool.run(items.len(), &|item, scratch| {
                let (head, positions) = items[item];
                assert!(head < self.heads.query, "there is no head {head}");
                let places: Vec<[usize; 2]> =
                    positions.iter().map(|&position| [position, head % self.heads.group()]).collect();
                let group =
                    PagedGroup { attention: self, sequence, kv_head: head / self.heads.group(), places: &places };
                let keys = positions[positions.len() - 1] + 1;
                let mut weights = vec![0.0; positions.len() * keys];
                let start = weights.as_mut_ptr();
                // SAFETY: observed rows have queries, and `weights` has a row for each.
                unsafe {
                    write_weights(simd, (scratch, &Watch::never()), &self.kernel(), &group, keys, |index, _| {
                        start.add(index * keys)
                    })
                };
                for (&position, weights) in positions.iter().zip(weights.chunks_exact(keys)) {
                    observer.see_weights(self.layer, head, position, &weights[..=position]);
                }
            });
        }
    }
}

/// Queries on one KV head. To the kernel, a query's place is its row and its first column.
#[derive(Clone, Copy)]
struct PagedGroup<'a> {
    attention: &'a PagedAttention<'a>,
    sequence: &'a Sequence<'a>,
    kv_head: usize,
    /// Each query's position, and its head among those that share the KV head.
    places: &'a [[usize; 2]],
}

impl Group for PagedGroup<'_> {
    fn queries(&self) -> Vec<Query<'_>> {
        let heads = self.attention.heads;
        let query = |&[position, member]: &[usize; 2]| {
            let place = [self.sequence.row(position), (self.kv_head * heads.group() + member) * heads.size];
            Query { place, keys: 0..position + 1, mask: None, dropout: RowDropout::default() }
        };
        self.places.iter().map(query).collect()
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
        (
            Keys::Packed { operand: keys, chain: BLOCK_WORDS },
            Operand { pages: own.map(|(head, _)| layout.values(head)), run: PAGE_TOKENS, ahead },
        )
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
