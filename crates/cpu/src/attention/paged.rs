//! Attention in a step of a model: over the paged KV cache, or in an encoder over the step's own rows.
//!
//! The query heads that share a KV head are rows of the same tiles, so they share each read of it.

use monojog_ops::step::Sequence;
use monojog_ops::{Attend, FloatFormat, Heads};

use super::bias::Biases;
use super::forward::forward;
use super::paged_group::PagedGroup;

use super::scores::Kernel;
use super::weights::write_weights;
use crate::cache::Cache;
use crate::memory::Scratch;
use crate::pool::Pool;

use crate::rows::Rows;
use crate::simd::Simd;
use crate::watch::Watch;

/// The most queries that go through the keys together.
const GROUP_QUERIES: usize = 96;
/// A decoder's groups are made as small as this, if that is what gives each thread a few.
const FEWEST_QUERIES: usize = 24;
const GROUPS_PER_THREAD: usize = 4;
/// The most in an encoder, where each group packs its keys.
const ENCODER_QUERIES: usize = 384;
/// The most observed queries, whose weights are all held at once.
const OBSERVED_QUERIES: usize = 24;

/// One attention operation in one step.
pub struct PagedAttention<'a> {
    pub sequences: &'a [Sequence<'a>],
    pub cache: &'a Cache,
    pub layer: usize,
    pub attend: Attend,
    pub biases: Option<&'a Biases>,
    /// The format of queries and weights as left operands.
    pub activations: FloatFormat,
    pub query: Rows,
    /// The keys and values of the step's own tokens. Cross-attention has none.
    pub new: Option<[Rows; 2]>,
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
        let groups: Vec<PagedGroup<'_>> = self.groups(&places, pool.threads()).collect();
        // SAFETY: groups have different output numbers, and the cache is only read once `append` has returned.
        unsafe {
            self.new
                .iter()
                .for_each(|new| self.cache.append(simd, pool, (self.layer, self.attend.heads), self.sequences, new));
            forward(simd, (pool, shared, &Watch::never()), &self.kernel(), groups.len(), |index| groups[index]);
            self.show_weights(simd, pool);
        }
    }

    fn kernel(&self) -> Kernel {
        let &Self { attend: Attend { heads: Heads { size, .. }, scale, softcap, .. }, activations, .. } = self;
        Kernel { key_size: size, value_size: size, activations, scale, softcap, dropout: None }
    }

    /// For each sequence, the position and the head within its group of each query, by position.
    fn places(&self) -> Vec<Vec<[usize; 2]>> {
        let members = |position: usize| (0..self.attend.heads.group()).map(move |member| [position, member]);
        let places = |sequence @ Sequence { chunk, .. }: &Sequence<'_>| {
            (chunk.start..chunk.end())
                .filter(|&position| sequence.row(position) < self.rows)
                .flat_map(members)
                .collect()
        };
        self.sequences.iter().map(places).collect()
    }

    fn groups<'g>(&'g self, places: &'g [Vec<[usize; 2]>], threads: usize) -> impl Iterator<Item = PagedGroup<'g>> {
        let most = if self.attend.mask.is_bidirectional() { ENCODER_QUERIES } else { GROUP_QUERIES };
        let even = places.iter().map(Vec::len).sum::<usize>() * self.attend.heads.kv / (GROUPS_PER_THREAD * threads);
        let size = if threads > 1 {
            (even / FEWEST_QUERIES * FEWEST_QUERIES).clamp(most / GROUP_QUERIES * FEWEST_QUERIES, most)
        } else {
            most
        };
        self.sequences.iter().zip(places).flat_map(move |(sequence, places)| {
            let on_head = move |kv_head| {
                places.chunks(size).map(move |places| PagedGroup { attention: self, sequence, kv_head, places })
            };
            (0..self.attend.heads.kv).flat_map(on_head)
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
                assert!(head < self.attend.heads.query, "there is no head {head}");
                let places: Vec<[usize; 2]> =
                    positions.iter().map(|&position| [position, head % self.attend.heads.group()]).collect();
                let group = PagedGroup {
                    attention: self,
                    sequence,
                    kv_head: head / self.attend.heads.group(),
                    places: &places,
                };
                let keys_of =
                    |position: usize| self.attend.mask.keys(position, sequence.chunk.seen(self.attend.mask).1).end;
                let keys = keys_of(positions[positions.len() - 1]);
                let mut weights = vec![0.0; positions.len() * keys];
                let start = weights.as_mut_ptr();
                // SAFETY: observed rows have queries, and `weights` has a row for each.
                unsafe {
                    write_weights(simd, (scratch, &Watch::never()), &self.kernel(), &group, keys, |index, _| {
                        start.add(index * keys)
                    })
                };
                for (&position, weights) in positions.iter().zip(weights.chunks_exact(keys)) {
                    observer.see_weights(self.layer, head, position, &weights[..keys_of(position)]);
                }
            });
        }
    }
}
