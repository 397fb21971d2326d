//! The forward pass, for any source of queries and keys.
//!
//! Each block of keys gets a softmax of its own, and the results are merged from the first block on. The order is the
//! same whether one thread or several work through the blocks, and whichever rows share a tile.

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};

use super::partial::Partial;
use super::products::{BLOCK_KEYS, Keys, Operand, multiply_keys};
use super::scores::{Kernel, Query, Sight, blocks, hull, whole_blocks};
use super::tile::{Tile, attend_tile};
use crate::memory::{Scratch, Shared};
use crate::pool::Pool;
use crate::quant::Input;
use crate::rows::{ROW_LINES, Rows};

use crate::simd::{Line, Simd};
use crate::tile::row_tiles;
use crate::watch::Watch;

/// With fewer groups than this for each thread, threads share a group by taking its blocks of keys.
const GROUPS_PER_THREAD: usize = 4;
/// The items that each thread then gets.
const ITEMS_PER_THREAD: usize = 16;
/// The most lines of partial results that such sharing may keep.
const MOST_PARTIAL_LINES: usize = 1 << 18;

/// Queries that go through the same keys and values together. Its unsafe methods need the arrays behind it to be
/// borrowed still, and its rows of the output to be its own.
pub trait Group: Sync {
    fn queries(&self) -> Vec<Query<'_>>;

    /// No query sees more keys than this.
    fn most_keys(&self) -> usize;

    /// The scratch lines that `block` needs.
    fn packing_lines(&self) -> usize;

    /// The form in which `load` writes queries.
    fn query_form(&self, kernel: &Kernel) -> Input {
        Input::Float(kernel.activations)
    }

    /// Copies a query into row `index` of a left operand.
    unsafe fn load<S: Simd>(&self, simd: S, query: &Query<'_>, to: &Rows, index: usize);

    /// The keys and the values of a block, of which `keys` will be read.
    unsafe fn block<S: Simd>(
        &self,
        simd: S,
        block: usize,
        keys: Range<usize>,
        scratch: &mut [Line],
    ) -> (Keys<'_>, Operand);

    /// Stores `factor` times `mixed` as a query's output. `sum` is its largest score and its total weight.
    unsafe fn store<S: Simd>(&self, simd: S, query: &Query<'_>, mixed: &[Line], factor: f32, sum: [f32; 2]);
}

/// Runs `group(0)` to `group(count - 1)`. `shared` is working memory for threads that share a group.
///
/// # Safety
/// See [`Group`].
pub unsafe fn forward<S: Simd, G: Group>(
    simd: S,
    (pool, shared, watch): (&mut Pool, &mut Scratch, &Watch<'_>),
    kernel: &Kernel,
    count: usize,
    group: impl Fn(usize) -> G + Sync,
) {
    if pool.threads() > 1
        && count < GROUPS_PER_THREAD * pool.threads()
        && (0..count).any(|index| group(index).most_keys() > BLOCK_KEYS)
    {
        let groups: Vec<G> = (0..count).map(&group).collect();
        let passes: Vec<Pass<'_, S, G>> = groups.iter().map(|group| Pass::new(simd, kernel, group)).collect();
        let lines: usize = passes.iter().map(|pass| pass.blocks.len() * pass.result_lines()).sum();
        let is_worth_sharing = |pass: &Pass<'_, S, G>| pass.blocks.len() > 1 && pass.queries.len() < BLOCK_KEYS / 2;
        if lines <= MOST_PARTIAL_LINES && passes.iter().any(is_worth_sharing) {
            // SAFETY: as for this function.
            return unsafe { share_blocks(pool, shared, watch, &passes) };
        }
    }
    pool.run(count, &|item, scratch| {
        if !watch.is_stopped() {
            let group = group(item);
            let pass = Pass::new(simd, kernel, &group);
            // SAFETY: as for this function.
            unsafe { pass.write(pass.attend(pass.blocks.clone(), scratch, watch, None)) };
        }
    });
}

unsafe fn share_blocks<S: Simd, G: Group>(
    pool: &mut Pool,
    shared: &mut Scratch,
    watch: &Watch<'_>,
    passes: &[Pass<'_, S, G>],
) {
    // Each group's partials are `[block][tile]`, with one block even if it sees none.
    let (mut items, mut places, mut total) = (Vec::new(), Vec::new(), 0);
    let item_blocks =
        passes.iter().map(|pass| pass.blocks.len()).sum::<usize>().div_ceil(ITEMS_PER_THREAD * pool.threads());
    for (index, pass) in passes.iter().enumerate() {
        let first_item = items.len();
        let (start, end) = (total, pass.blocks.end.max(1));
        for first in (pass.blocks.start..end).step_by(item_blocks) {
            let blocks = first..end.min(first + item_blocks);
            let lines = total..total + blocks.len() * pass.result_lines();
            total = lines.end;
            items.push((index, blocks, lines));
        }
        places.push((start..total, AtomicUsize::new(items.len() - first_item)));
    }
    let [partials] = shared.split([total]);
    let partials = Shared::new(partials.as_mut_ptr());
    // SAFETY: items have different parts of `partials`, and the last of a group to finish has all of that group's.
    pool.run(items.len(), &|item, scratch| unsafe {
        let (index, blocks, lines) = &items[item];
        let (pass, (all_lines, unfinished)) = (&passes[*index], &places[*index]);
        let part = |lines: &Range<usize>| slice::from_raw_parts_mut(partials.at(lines.start), lines.len());
        pass.attend(blocks.clone(), scratch, watch, Some(part(lines)));
        if unfinished.fetch_sub(1, AcqRel) == 1 {
            let (result, later) = part(all_lines).split_at_mut(pass.result_lines());
            pass.merge(result, later);
            pass.write(result);
        }
    });
}

/// One group's way through its keys.
pub struct Pass<'a, S, G> {
    simd: S,
    kernel: &'a Kernel,
    group: &'a G,
    pub queries: Vec<Query<'a>>,
    pub blocks: Range<usize>,
}

impl<'a, S: Simd, G: Group> Pass<'a, S, G> {
    pub fn new(simd: S, kernel: &'a Kernel, group: &'a G) -> Self {
        let queries = group.queries();
        Self { simd, kernel, group, blocks: blocks(hull(queries.iter().map(|query| &query.keys))), queries }
    }

    /// The scratch lines that `for_each_tile` needs.
    pub fn working_lines(&self) -> [usize; 3] {
        let (format, width) = self.group.query_form(self.kernel).buffer(self.kernel.key_size);
        let queries = Rows::lines(format, self.queries.len(), width);
        [queries, self.group.packing_lines(), S::TILE_ROWS * ROW_LINES]
    }

    /// Calls `visit`, which must be `#[inline(always)]`, with each tile and its products, block by block.
    ///
    /// # Safety
    /// See [`Group`].
    #[inline(always)]
    pub unsafe fn for_each_tile(
        &self,
        blocks: Range<usize>,
        [left, packed, scores]: [&mut [Line]; 3],
        watch: &Watch<'_>,
        mut visit: impl FnMut(&Tile<'_>, &mut [Line]),
    ) {
        let (simd, count) = (self.simd, self.queries.len());
        let (format, width) = self.group.query_form(self.kernel).buffer(self.kernel.key_size);
        let left = Rows::blocked(left.as_mut_ptr(), format, count, width);
        let (mut sights, whole) = (Vec::with_capacity(count), whole_blocks(&self.queries));
        // SAFETY: the group vouches for its queries, and its operands hold every key that a tile sees.
        unsafe {
            for (index, query) in self.queries.iter().enumerate() {
                self.group.load(simd, query, &left, index);
            }
            for block in blocks.take_while(|_| !watch.is_stopped()) {
                let is_whole = whole.contains(&block);
                if sights.is_empty() || !is_whole || block == whole.start {
                    sights.clear();
                    sights.extend(self.queries.iter().map(|query| query.sight(block)));
                }
                let seen_by = |sights: &[Sight]| {
                    if is_whole { Some(0..BLOCK_KEYS) } else { hull(sights.iter().map(|sight| &sight.keys)) }
                };
                let Some(seen) = seen_by(&sights) else { continue };
                let (mut right, mut values) = self.group.block(simd, block, seen, packed);
                for (index, rows) in row_tiles::<S>(0..count).enumerate() {
                    let (queries, sights) = (&self.queries[rows.clone()], &sights[rows.clone()]);
                    let Some(keys) = seen_by(sights) else { continue };
                    multiply_keys(simd, &left, rows.clone(), &right, keys.clone(), scores);
                    visit(
                        &Tile { index, first_row: rows.start, block, queries, sights, keys, is_whole, values: &values },
                        scores,
                    );
                    values.ahead = Operand::NOTHING_AHEAD;
                    if let Keys::Packed { operand, .. } | Keys::Bytes { operand, .. } = &mut right {
                        operand.ahead = Operand::NOTHING_AHEAD;
                    }
                }
            }
        }
    }

    fn result_lines(&self) -> usize {
        self.queries.len().div_ceil(S::TILE_ROWS) * Partial::lines::<S>(self.kernel)
    }

    /// Attends over `blocks`, and returns a partial for each tile. Given room to keep them `apart`, it has one for each
    /// block of each tile.
    unsafe fn attend<'s>(
        &self,
        blocks: Range<usize>,
        scratch: &'s mut Scratch,
        watch: &Watch<'_>,
        apart: Option<&'s mut [Line]>,
    ) -> &'s mut [Line] {
        let (simd, kernel, lines) = (self.simd, self.kernel, Partial::lines::<S>(self.kernel));
        let [left, packed, scores] = self.working_lines();
        let [left, packed, scores, later, result] = scratch.split([left, packed, scores, lines, self.result_lines()]);
        let (first_block, block_lines) = (blocks.start, apart.as_ref().map_or(0, |_| self.result_lines()));
        let result = apart.unwrap_or(result);
        result.chunks_exact_mut(lines).for_each(|partial| Partial::new(partial, kernel).set_empty(true));
        simd.enter(
            #[inline(always)]
            // SAFETY: as for `forward`.
            || unsafe {
                self.for_each_tile(
                    blocks,
                    [left, packed, scores],
                    watch,
                    #[inline(always)]
                    |tile, scores| {
                        let mut own = Partial::new(
                            &mut result[(tile.block - first_block) * block_lines + tile.index * lines..][..lines],
                            kernel,
                        );
                        let (mut later, is_first) = (Partial::new(later, kernel), own.is_empty());
                        let partial = if is_first { &mut own } else { &mut later };
                        if tile.is_whole && kernel.only_scales() && kernel.dropout.is_none() {
                            attend_tile::<S, true>(simd, kernel, tile, scores, partial);
                        } else {
                            attend_tile::<S, false>(simd, kernel, tile, scores, partial);
                        }
                        if !is_first {
                            own.merge(simd, &later, tile.queries.len());
                        }
                    },
                );
            },
        );
        result
    }

    /// Merges the partials of `later` blocks into those of the first.
    fn merge(&self, result: &mut [Line], later: &mut [Line]) {
        let lines = Partial::lines::<S>(self.kernel);
        self.simd.enter(
            #[inline(always)]
            || {
                for later in later.chunks_exact_mut(result.len()) {
                    let partials = result.chunks_exact_mut(lines).zip(later.chunks_exact_mut(lines));
                    for (rows, (own, later)) in row_tiles::<S>(0..self.queries.len()).zip(partials) {
                        let (mut own, later) = (Partial::new(own, self.kernel), Partial::new(later, self.kernel));
                        if !later.is_empty() {
                            own.make_explicit();
                            own.merge(self.simd, &later, rows.len());
                        }
                    }
                }
            },
        );
    }

    unsafe fn write(&self, result: &mut [Line]) {
        let (simd, gain) = (self.simd, self.kernel.dropout.map_or(1.0, |dropout| dropout.gain() as f32));
        simd.enter(
            #[inline(always)]
            || {
                let partials = result.chunks_exact_mut(Partial::lines::<S>(self.kernel));
                for (rows, partial) in row_tiles::<S>(0..self.queries.len()).zip(partials) {
                    let mut partial = Partial::new(partial, self.kernel);
                    partial.make_explicit();
                    for (row, query) in self.queries[rows].iter().enumerate() {
                        let (largest, total) = (partial.largest.0[row], partial.total.0[row]);
                        let factor = if total == 0.0 { 0.0 } else { gain / total };
                        // SAFETY: as for `forward`.
                        unsafe {
                            self.group.store(
                                simd,
                                query,
                                &partial.mixed[row * partial.panels..],
                                factor,
                                [largest, total],
                            )
                        };
                    }
                }
            },
        );
    }
}
