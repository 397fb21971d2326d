//! Causal attention over the paged cache, without ever storing the score matrix.
//!
//! The query heads that share a KV head are rows of the same tiles, so they share each read of it.

mod block;

use std::ops::Range;
use std::slice;

use block::{BLOCK_KEYS, BLOCK_PAGES, KeyBlock, Partial, attend, score_lines};
use monojog_ops::{Chunk, FloatFormat, Heads, PAGE_TOKENS};

use crate::cache::{Cache, HeadLayout};
use crate::memory::{Scratch, Shared};
use crate::pool::Pool;
use crate::rows::{Rows, vectors};
use crate::simd::{LANES, Line, Simd};
use crate::tile::row_tiles;

/// The most queries that go through the keys together.
const GROUP_QUERIES: usize = 96;
/// With fewer groups than this for each thread, threads share a group by taking its blocks of keys.
const GROUPS_PER_THREAD: usize = 4;
/// Fewer cache writes than this are done sooner than another thread can be told.
const PARALLEL_APPENDS: usize = 64;

/// A chunk, and the row of the step that each of its tokens has.
pub struct Sequence<'a> {
    pub chunk: Chunk<'a>,
    pub rows: Vec<usize>,
}

/// One attention operation in one step.
pub struct Attention<'a> {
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

/// Consecutive queries on one KV head, numbered by token in the chunk and then by query head.
struct Group<'a> {
    sequence: &'a Sequence<'a>,
    kv_head: usize,
    queries: Range<usize>,
}

impl<'a> Attention<'a> {
    /// Caches the new keys and values, then attends.
    ///
    /// # Safety
    /// The buffers must have the sequences' rows and the heads' widths, and the output must overlap no other.
    pub unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, partials: &mut Scratch) {
        // SAFETY: groups have different output numbers, and the cache is only read once `append` has returned.
        unsafe {
            self.append(simd, pool);
            let groups = self.groups();
            let few = pool.threads() > 1 && groups.len() < GROUPS_PER_THREAD * pool.threads();
            if few && groups.iter().any(|group| self.blocks(group) > 1) {
                return self.run_by_blocks(simd, pool, &groups, partials);
            }
            pool.run(groups.len(), &|item, scratch| {
                let group = &groups[item];
                self.attend_group(simd, group, 0..self.blocks(group), scratch, |result| {
                    self.write(simd, group, result)
                });
            });
        }
    }

    unsafe fn append<S: Simd>(&self, simd: S, pool: &mut Pool) {
        let mut pages = Vec::new();
        for sequence in self.sequences {
            let Chunk { start, .. } = sequence.chunk;
            pages
                .extend((start / PAGE_TOKENS..sequence.chunk.end().div_ceil(PAGE_TOKENS)).map(|page| (sequence, page)));
        }
        let tokens: usize = self.sequences.iter().map(|sequence| sequence.rows.len()).sum();
        let item_pages = if tokens * self.heads.kv < PARALLEL_APPENDS { pages.len() } else { 1 };
        let layout = self.layout();
        pool.run(pages.len() / item_pages, &|item, _| {
            simd.enter(
                #[inline(always)]
                || {
                    for &(Sequence { chunk, rows }, page) in &pages[item * item_pages..][..item_pages] {
                        for kv_head in 0..self.heads.kv {
                            let head = self.cache.head(chunk.pages[page], self.layer, kv_head);
                            for position in
                                chunk.start.max(page * PAGE_TOKENS)..chunk.end().min((page + 1) * PAGE_TOKENS)
                            {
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

    fn groups(&self) -> Vec<Group<'a>> {
        let mut groups = Vec::new();
        for sequence in self.sequences {
            let tokens = sequence.rows.len();
            let first = if self.outputs_only { tokens - sequence.chunk.outputs } else { 0 };
            let (first, end) = (first * self.heads.group(), tokens * self.heads.group());
            for kv_head in 0..self.heads.kv {
                for start in (first..end).step_by(GROUP_QUERIES) {
                    groups.push(Group { sequence, kv_head, queries: start..end.min(start + GROUP_QUERIES) });
                }
            }
        }
        groups
    }

    unsafe fn run_by_blocks<S: Simd>(&self, simd: S, pool: &mut Pool, groups: &[Group<'_>], partials: &mut Scratch) {
        // Each group's partials are `[block][tile]`.
        let (mut items, mut starts, mut total) = (Vec::new(), Vec::new(), 0);
        for group in groups {
            starts.push(total);
            for block in 0..self.blocks(group) {
                items.push((group, block, total));
                total += self.result_lines::<S>(group);
            }
        }
        let [partials] = partials.split([total]);
        let partials = Shared::new(partials.as_mut_ptr());
        // SAFETY: in each job, items have different parts of `partials` and of the output.
        unsafe {
            pool.run(items.len(), &|item, scratch| {
                let (group, block, start) = items[item];
                self.attend_group(simd, group, block..block + 1, scratch, |result| {
                    partials.at(start).copy_from_nonoverlapping(result.as_ptr(), result.len());
                });
            });
            pool.run(groups.len(), &|item, _| {
                let (group, lines) = (&groups[item], self.result_lines::<S>(&groups[item]));
                let own = slice::from_raw_parts_mut(partials.at(starts[item]), self.blocks(group) * lines);
                let (result, later) = own.split_at_mut(lines);
                self.merge_blocks(simd, group, result, later);
                self.write(simd, group, result);
            });
        }
    }

    /// Attends over `blocks`, and gives `done` a partial for each tile.
    unsafe fn attend_group<S: Simd>(
        &self,
        simd: S,
        group: &Group<'_>,
        blocks: Range<usize>,
        scratch: &mut Scratch,
        done: impl FnOnce(&mut [Line]),
    ) {
        let (layout, size, count) = (self.layout(), self.heads.size, group.queries.len());
        let partial_lines = Partial::lines::<S>(&layout);
        let query_lines = Rows::lines(self.activations, count, size);
        let [queries, scores, later, result] =
            scratch.split([query_lines, score_lines::<S>(), partial_lines, self.result_lines::<S>(group)]);
        let queries = Rows::blocked(queries.as_mut_ptr(), self.activations, count, size);
        simd.enter(
            #[inline(always)]
            // SAFETY: the group's queries exist, and its pages hold the keys that they see.
            || unsafe {
                for (index, query) in group.queries.clone().enumerate() {
                    let (row, column) = self.place(group, query);
                    for (offset, count) in vectors(size) {
                        queries.store(simd, index, offset, count, self.query.load(simd, row, column + offset, count));
                    }
                }
                for block in blocks.clone() {
                    let ((pages, count), (next, next_count)) = (self.pages(group, block), self.pages(group, block + 1));
                    let mut keys =
                        KeyBlock { layout: &layout, pages: &pages[..count], cold: Some(&next[..next_count]) };
                    for (rows, result) in self.tiles::<S>(group).zip(result.chunks_exact_mut(partial_lines)) {
                        let mut visible = [0; LANES];
                        for (visible, query) in visible.iter_mut().zip(rows.clone()) {
                            *visible = self.keys_seen(group, query).saturating_sub(block * BLOCK_KEYS).min(BLOCK_KEYS);
                        }
                        if visible[rows.len() - 1] == 0 {
                            continue;
                        }
                        let (mut result, mut later) = (Partial::new(result, &layout), Partial::new(later, &layout));
                        let target = if block == blocks.start { &mut result } else { &mut later };
                        let queries = (&queries, rows.start - group.queries.start);
                        attend(simd, queries, &visible[..rows.len()], &keys, self.scale, scores, target);
                        if block != blocks.start {
                            result.merge(simd, &later, rows.len(), self.scale);
                        }
                        keys.cold = None;
                    }
                }
            },
        );
        done(result);
    }

    /// Merges the partials of a group's `later` blocks into those of its first.
    fn merge_blocks<S: Simd>(&self, simd: S, group: &Group<'_>, result: &mut [Line], later: &mut [Line]) {
        let (layout, lines) = (self.layout(), Partial::lines::<S>(&self.layout()));
        simd.enter(
            #[inline(always)]
            || {
                for (block, later) in (1..).zip(later.chunks_exact_mut(result.len())) {
                    let partials = result.chunks_exact_mut(lines).zip(later.chunks_exact_mut(lines));
                    for (rows, (result, later)) in self.tiles::<S>(group).zip(partials) {
                        if self.keys_seen(group, rows.end - 1) > block * BLOCK_KEYS {
                            Partial::new(result, &layout).merge(
                                simd,
                                &Partial::new(later, &layout),
                                rows.len(),
                                self.scale,
                            );
                        }
                    }
                }
            },
        );
    }

    unsafe fn write<S: Simd>(&self, simd: S, group: &Group<'_>, result: &mut [Line]) {
        let layout = self.layout();
        simd.enter(
            #[inline(always)]
            || {
                for (rows, result) in self.tiles::<S>(group).zip(result.chunks_exact_mut(Partial::lines::<S>(&layout)))
                {
                    let result = Partial::new(result, &layout);
                    for (index, query) in rows.enumerate() {
                        let (row, column) = self.place(group, query);
                        for (offset, count) in vectors(self.heads.size) {
                            let numbers = result.result(simd, index, offset / LANES);
                            // SAFETY: this head of this row belongs to this group.
                            unsafe { self.output.store(simd, row, column + offset, count, numbers) };
                        }
                    }
                }
            },
        );
    }

    fn layout(&self) -> HeadLayout {
        self.cache.layout(self.layer)
    }

    fn tiles<S: Simd>(&self, group: &Group<'_>) -> impl ExactSizeIterator<Item = Range<usize>> + use<S> {
        row_tiles::<S>(group.queries.clone())
    }

    fn result_lines<S: Simd>(&self, group: &Group<'_>) -> usize {
        self.tiles::<S>(group).len() * Partial::lines::<S>(&self.layout())
    }

    /// The row and the first column of a query.
    #[inline(always)]
    fn place(&self, group: &Group<'_>, query: usize) -> (usize, usize) {
        let head = group.kv_head * self.heads.group() + query % self.heads.group();
        (group.sequence.rows[query / self.heads.group()], head * self.heads.size)
    }

    #[inline(always)]
    fn keys_seen(&self, group: &Group<'_>, query: usize) -> usize {
        group.sequence.chunk.start + query / self.heads.group() + 1
    }

    fn blocks(&self, group: &Group<'_>) -> usize {
        self.keys_seen(group, group.queries.end - 1).div_ceil(BLOCK_KEYS)
    }

    /// The group's KV head in each page of `block` that the group sees, and how many those are.
    fn pages(&self, group: &Group<'_>, block: usize) -> ([*mut Line; BLOCK_PAGES], usize) {
        let seen = &group.sequence.chunk.pages[..self.keys_seen(group, group.queries.end - 1).div_ceil(PAGE_TOKENS)];
        let pages = seen.chunks(BLOCK_PAGES).nth(block).unwrap_or_default();
        let mut heads = [std::ptr::null_mut(); BLOCK_PAGES];
        for (head, &page) in heads.iter_mut().zip(pages) {
            *head = self.cache.head(page, self.layer, group.kv_head);
        }
        (heads, pages.len())
    }
}
