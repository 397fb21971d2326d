//! Causal attention over the paged KV cache, for a step of a model.
//!
//! The query heads that share a KV head are rows of the same tiles, so they share each read of it.

use monojog_ops::{FloatFormat, Heads, PAGE_TOKENS};

use super::forward::forward;
use super::paged_group::PagedGroup;
use super::products::{BLOCK_KEYS, cut};
use super::scores::Kernel;
use super::weights::write_weights;
use crate::batch::Sequence;
use crate::cache::{Cache, HeadLayout};
use crate::memory::Scratch;
use crate::pool::Pool;
use crate::rotation::padded_lines;
use crate::rows::Rows;
use crate::simd::Simd;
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

    /// Each part is one head's tokens in one block, since a block's anchors come from its first key.
    unsafe fn append<S: Simd>(&self, simd: S, pool: &mut Pool) {
        let mut parts = Vec::new();
        for sequence @ Sequence { chunk, .. } in self.sequences {
            for positions in cut(chunk.start..chunk.end(), BLOCK_KEYS) {
                parts.extend((0..self.heads.kv).map(|kv_head| (sequence, positions.clone(), kv_head)));
            }
        }
        let tokens: usize = self.sequences.iter().map(|sequence| sequence.rows.len()).sum();
        let item_parts = if tokens * self.heads.kv < PARALLEL_APPENDS { parts.len() } else { 1 };
        let layout = self.cache.layout(self.layer);
        pool.run(parts.len() / item_parts, &|item, scratch| {
            let [numbers] = scratch.split([padded_lines(self.heads.size)]);
            simd.enter(
                #[inline(always)]
                || {
                    for (sequence, positions, kv_head) in &parts[item * item_parts..][..item_parts] {
                        let head = |position: usize| {
                            self.cache.head(sequence.chunk.pages[position / PAGE_TOKENS], self.layer, *kv_head)
                        };
                        let first_head = head(positions.start / BLOCK_KEYS * BLOCK_KEYS);
                        for position in positions.clone() {
                            let new = ([&self.key, &self.value], [sequence.row(position), kv_head * self.heads.size]);
                            // SAFETY: a page that new tokens fall in belongs to one chunk, and each of its heads to one
                            // item. Anchors are written only with a block's first token.
                            unsafe {
                                match layout {
                                    HeadLayout::Float(layout) => {
                                        layout.append(simd, new, head(position), position % PAGE_TOKENS)
                                    }
                                    HeadLayout::Int8(layout) => layout.append(
                                        simd,
                                        new,
                                        [first_head, head(position)],
                                        position % BLOCK_KEYS,
                                        numbers,
                                    ),
                                }
                            };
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
