//! Linear layers, with the activation, gate or residual that follows them.
//!
//! An item of work is one strip of outputs for a run of rows, or one panel for few rows when threads outnumber strips.
//! It goes through the strip block by block, each block staying in the second-level cache while the rows stream past it
//! and the next block is prefetched.

mod method;

use std::ops::Range;

use method::Method;
use monojog_ops::Coding;
use monojog_ops::step::Finish;

use crate::memory::Scratch;
use crate::pack::Panels;
use crate::pool::Pool;
use crate::prefetch::{CacheLevel, Lookahead, prefetch};
use crate::rows::{BLOCK_WORDS, ROW_LINES, Rows};
use crate::rowwise::{add_runs, multiply_runs, read_run};
use crate::simd::math::activate;
use crate::simd::{LANES, Line, Simd};
use crate::tile::{Product, TILE_PANELS, rounds, tiles_of};
use crate::weights::{Matrix, STRIP, block_panels};

/// The most rows in an item: their sums share the second-level cache with two blocks of weights.
const MOST_ROWS: usize = 264;
/// Below this many rows, loading a strip costs too much of an item to split it further.
const FEWEST_ROWS: usize = 48;
/// Items for each thread, so that the last one to finish keeps the others waiting only briefly.
const ITEMS_PER_THREAD: usize = 24;
/// Fewer tiles than this keep their rows in the nearest caches unaided.
const TILES_IN_FIRST_CACHE: usize = 3;
/// How far ahead of a lone tile its weights are prefetched, in lines.
const STREAM_LEAD: usize = 96;

/// The most lines in a block, with a rotated row's scales.
const BLOCK_LINES: usize = (BLOCK_WORDS + 1) * TILE_PANELS;

/// input · matrixᵀ + bias, and the product of an adapter's rows and matrix.
#[derive(Clone, Copy)]
pub struct Affine<'a> {
    pub matrix: Matrix<'a>,
    pub bias: Option<&'a [Line]>,
    pub adapter: Option<(Rows, Matrix<'a>)>,
}

pub struct Projection<'a> {
    pub input: Rows,
    /// At least one, of the input and of the output.
    pub rows: Range<usize>,
    pub layer: Affine<'a>,
    pub finish: Finish<Affine<'a>, Rows>,
    pub output: Rows,
}

impl Projection<'_> {
    /// The layer that is multiplied first.
    fn leading(&self) -> &Affine<'_> {
        if let Finish::Gate(_, gate) = &self.finish { gate } else { &self.layer }
    }
}

/// Computes all `projections` in one job.
///
/// # Safety
/// Every buffer must have the rows, and the width that its matrix implies. No output's rows may overlap another buffer's.
pub unsafe fn project<S: Simd>(simd: S, pool: &mut Pool, projections: &[Projection<'_>]) {
    let strips: usize = projections.iter().map(|projection| projection.layer.matrix.strips()).sum();
    let for_balance = if pool.threads() > 1 { (ITEMS_PER_THREAD * pool.threads()).div_ceil(strips) } else { 1 };
    let (is_fine, mut items) =
        (pool.threads() > strips && projections.iter().all(|projection| projection.rows.len() < 2 * FEWEST_ROWS), 0);
    // Each projection's first item, the items of one of its strips, and their rows.
    let cuts: Vec<[usize; 3]> = projections
        .iter()
        .map(|Projection { rows, layer, .. }| {
            let parts = for_balance.min(rows.len() / FEWEST_ROWS).max(rows.len().div_ceil(MOST_ROWS));
            let part_rows = rows.len().div_ceil(parts).next_multiple_of(S::TILE_ROWS);
            let (first, parts) = (items, if is_fine { TILE_PANELS } else { rows.len().div_ceil(part_rows) });
            items += parts * layer.matrix.strips();
            [first, parts, part_rows]
        })
        .collect();

    // Items go through every strip for one run of rows before the next, so those rows stay in one core's cache.
    let by_rows = !is_fine && cuts.iter().all(|&[_, parts, _]| parts * strips == items);
    let locate = |item: usize| {
        let item = if by_rows { item % strips * (items / strips) + item / strips } else { item };
        let index = cuts.partition_point(|&[first, ..]| first <= item) - 1;
        let (projection @ Projection { input, rows, .. }, [first, parts, part_rows]) =
            (&projections[index], cuts[index]);
        let (strip, part) = ((item - first) / parts, (item - first) % parts);
        let (first_row, panel) = if is_fine { (rows.start, Some(part)) } else { (rows.start + part * part_rows, None) };
        (projection, Item { input: *input, rows: first_row..rows.end.min(first_row + part_rows), strip, panel })
    };
    pool.run(items, &|item, scratch| {
        let next = (item + 1 < items)
            .then(|| locate(item + 1))
            .map(|(projection, item)| projection.leading().matrix.block::<S>(item.strip, 0));
        let (projection, item) = locate(item);
        if item.strip * STRIP + item.panel.unwrap_or(0) * LANES >= projection.output.width {
            return;
        }
        simd.enter(
            #[inline(always)]
            // SAFETY: items write different rows or columns.
            || unsafe { item.run(simd, projection, next, scratch) },
        );
    });
}

struct Item {
    input: Rows,
    rows: Range<usize>,
    strip: usize,
    /// The only one of the strip that it has.
    panel: Option<usize>,
}

impl Item {
    /// `next` is the first block that this thread is likely to need afterwards.
    #[inline(always)]
    unsafe fn run<S: Simd>(
        &self,
        simd: S,
        projection: &Projection<'_>,
        next: Option<(Panels, usize)>,
        scratch: &mut Scratch,
    ) {
        let sum_lines = (self.rows.len() + 1) * TILE_PANELS;
        let [sums, gate_sums, spare, added, gate_added] =
            scratch.split([sum_lines, sum_lines, 3 * BLOCK_LINES, sum_lines, sum_lines]);
        let Projection { layer, finish, output, .. } = projection;
        // Claiming the next item waits for this one's stores, and another core may hold their lines.
        let first_rows = self.rows.start..self.rows.end.min(self.rows.start + S::TILE_ROWS);
        self.prefetch(output, first_rows.clone(), CacheLevel::Owned);
        if let Finish::Onto(operand) = finish {
            self.prefetch(operand, first_rows, CacheLevel::Second);
        }
        // SAFETY: as for `project`.
        unsafe {
            if let Finish::Gate(_, gate) = finish {
                let next = Some(layer.matrix.block::<S>(self.strip, 0));
                self.multiply_apart(simd, (self.input, &gate.matrix), next, gate_sums, spare);
                gate.adapter
                    .iter()
                    .for_each(|(input, matrix)| self.multiply_apart(simd, (*input, matrix), None, gate_added, spare));
            }
            layer
                .adapter
                .iter()
                .for_each(|(input, matrix)| self.multiply_apart(simd, (*input, matrix), None, added, spare));
            self.multiply(
                simd,
                &layer.matrix,
                next,
                sums,
                spare,
                #[inline(always)]
                |rows, sums| {
                    let next_rows = rows.end..self.rows.end.min(rows.end + S::TILE_ROWS);
                    self.prefetch(output, next_rows.clone(), CacheLevel::Second);
                    if let Finish::Onto(operand) = finish {
                        self.prefetch(operand, next_rows, CacheLevel::Second);
                    }
                    self.finish(simd, projection, rows, [sums, added], [gate_sums, gate_added]);
                },
            );
        }
    }

    /// A product whose sums wait for those of the layer itself.
    unsafe fn multiply_apart<S: Simd>(
        &self,
        simd: S,
        (input, matrix): (Rows, &Matrix<'_>),
        next: Option<(Panels, usize)>,
        sums: &mut [Line],
        spare: &mut [Line],
    ) {
        let item = Self { input, rows: self.rows.clone(), ..*self };
        simd.enter(
            #[inline(always)]
            // SAFETY: as for `project`.
            || unsafe { item.multiply(simd, matrix, next, sums, spare, |_, _| ()) },
        );
    }

    #[inline(always)]
    fn prefetch(&self, buffer: &Rows, rows: Range<usize>, level: CacheLevel) {
        for row in rows {
            let strip = buffer.address(row, self.strip * STRIP);
            for byte in (0..STRIP * buffer.format.size()).step_by(size_of::<Line>()) {
                prefetch(strip.wrapping_add(byte), level);
            }
        }
    }

    /// Fills `sums`, which is `[row][panel]` and then a rotated matrix's scales, and calls `done` for each tile as soon as
    /// it is whole.
    #[inline(always)]
    unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        matrix: &Matrix<'_>,
        next: Option<(Panels, usize)>,
        sums: &mut [Line],
        spare: &mut [Line],
        done: impl Fn(Range<usize>, &[Line]),
    ) {
        let method = Method::choose::<S>(matrix, self.input.format, self.rows.len());
        let tallest = method.tallest::<S>();
        let (tiles, blocks) = (self.rows.len().div_ceil(tallest), matrix.blocks);
        let (first_panel, most) = self.panel.map_or((0, TILE_PANELS), |panel| (panel, 1));
        let panels = most.min((matrix.outputs - self.strip * STRIP).div_ceil(LANES));
        let passes = panels.div_ceil(method.widest::<S>(self.rows.len().div_ceil(tiles)));
        let (just_packed, widened) = spare.split_at_mut(BLOCK_LINES);
        for block in 0..blocks {
            let (mut packed, packed_lines) = matrix.block::<S>(self.strip, block);
            if let Some(source) = &matrix.unpacked {
                packed = block_panels::<S>(just_packed.as_mut_ptr(), matrix.format, packed_lines);
                // SAFETY: `just_packed` has room for any block.
                unsafe { matrix.pack_block(simd, source, [self.strip, block], packed) };
            }
            let width = matrix.block_width.min(matrix.width - block * matrix.block_width);

            // A lone tile is bound by memory, and follows its own stream closely. Several tiles have time to bring in the
            // whole of the next block, and each brings in the rows of the next.
            let rounds = rounds(passes * method.lines(width));
            let stream = |(panels, lines): (Panels, usize), rounds: usize| match matrix.unpacked {
                None if self.panel.is_none() => {
                    Lookahead::spread(panels.at(0, 0), lines * TILE_PANELS * size_of::<Line>(), rounds)
                }
                _ => Lookahead::NONE,
            };
            let following = if block + 1 < blocks { Some(matrix.block::<S>(self.strip, block + 1)) } else { next };
            let is_lone = tiles == 1 && packed.line_stride > 1;
            let mut far = following.filter(|_| !is_lone).map_or(Lookahead::NONE, |block| stream(block, tiles * rounds));

            // SAFETY: the block is packed, and `widened` has room for a block of f32, or of i16 and terms.
            let (right, terms) = unsafe { method.operand(simd, packed, width, widened) };
            for rows in tiles_of(self.rows.clone(), tallest) {
                let (next_block, next_row) =
                    if rows.end < self.rows.end { (block, rows.end) } else { ((block + 1) % blocks, self.rows.start) };
                let near = match tiles {
                    _ if is_lone => stream((packed.from(STREAM_LEAD, 0), packed_lines), rounds),
                    ..TILES_IN_FIRST_CACHE => Lookahead::NONE,
                    _ => Lookahead::spread(
                        self.input.block(next_block, next_row),
                        rows.len() * ROW_LINES * size_of::<Line>(),
                        rounds,
                    ),
                };
                let mut product = Product {
                    left: self.input.block(block, rows.start),
                    left_format: self.input.format,
                    rows: rows.len(),
                    right: right.from(first_panel, 0),
                    panels,
                    lines: method.lines(width),
                    sums: sums[(rows.start - self.rows.start) * TILE_PANELS + first_panel..].as_mut_ptr(),
                    sums_stride: TILE_PANELS,
                    accumulate: block > 0,
                    far,
                    near,
                };
                // SAFETY: the lines lie in one block of the input, and `sums` has a strip for each row.
                unsafe { method.multiply(simd, &mut product, terms.wrapping_add(first_panel)) };
                far = product.far;
                if block + 1 == blocks {
                    if rows.start == self.rows.start && matrix.coding.is_some_and(Coding::is_rotated) {
                        for (panel, scales) in sums[self.rows.len() * TILE_PANELS..].iter_mut().enumerate() {
                            // SAFETY: the last block ends with the scales.
                            *scales = unsafe { *packed.at(panel, packed_lines - 1) };
                        }
                    }
                    done(rows, sums);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<S: Simd>(
        &self,
        simd: S,
        projection: &Projection<'_>,
        rows: Range<usize>,
        sums: [&[Line]; 2],
        gate_sums: [&[Line]; 2],
    ) {
        let (layer, first) = (&projection.layer, self.strip * STRIP);
        let output = projection.output;
        let width = STRIP.min(output.width - first);
        for row in rows {
            let mut y = self.result(simd, layer, sums, row);
            match &projection.finish {
                Finish::Store => {}
                Finish::Scale(factor) => y = multiply_runs(simd, y, [simd.splat(*factor); TILE_PANELS]),
                Finish::Activate(activation) => y = activate(simd, *activation, y),
                Finish::Gate(activation, gate) => {
                    let gate = activate(simd, *activation, self.result(simd, gate, gate_sums, row));
                    y = multiply_runs(simd, gate, y);
                }
                // SAFETY: the operand is as large as the output.
                Finish::Onto(operand) => y = add_runs(simd, unsafe { operand.load_run(simd, row, first, width) }, y),
            }
            // SAFETY: these rows and columns are this item's.
            unsafe {
                match self.panel {
                    None => output.store_run(simd, row, first, width, y),
                    Some(panel) => {
                        let mut lines = [Line::default(); TILE_PANELS];
                        lines.iter_mut().zip(y).for_each(|(line, vector)| simd.store(line, vector));
                        output.store(
                            simd,
                            row,
                            first + panel * LANES,
                            LANES.min(width - panel * LANES),
                            simd.read(&lines[panel]),
                        )
                    }
                }
            };
        }
    }

    /// One row of a layer's result, from its sums and its adapter's.
    #[inline(always)]
    fn result<S: Simd>(
        &self,
        simd: S,
        layer: &Affine<'_>,
        [sums, added]: [&[Line]; 2],
        row: usize,
    ) -> [S::Vector; TILE_PANELS] {
        let mut result = read_run(simd, sums, (row - self.rows.start) * STRIP);
        if layer.matrix.coding.is_some_and(Coding::is_rotated) {
            result = multiply_runs(simd, result, read_run(simd, sums, self.rows.len() * STRIP));
        }
        if let Some(bias) = layer.bias {
            result = add_runs(simd, result, read_run(simd, bias, self.strip * STRIP));
        }
        if layer.adapter.is_some() {
            result = add_runs(simd, result, read_run(simd, added, (row - self.rows.start) * STRIP));
        }
        result
    }
}
