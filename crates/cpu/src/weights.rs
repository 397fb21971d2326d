//! A model's weights in memory, packed once for the tile kernel.
//!
//! A matrix is `[strip][block][…]`: a *strip* is [`STRIP`] outputs, and a *block* the inputs that one block of
//! activations covers. Within a block the panels of one tile are interleaved. So a product reads the whole matrix
//! as one stream. An embedding table that a tied output layer shares is packed the same way, and any other keeps its rows.
//!
//! Until a matrix has been packed, products can read it from its source and pack each block as they come to it. That gives
//! the same bits, and lets a model answer before any of its memory has been filled.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use monojog_ops::quant::GROUP;
use monojog_ops::{Coding, FloatFormat, Formats, MatrixView, Op, Plan, Weight, WeightFormat, WeightId, WeightSource};

use crate::memory::{Region, Shared};
use crate::pack::{Panels, line_depth, load_run, pack_panel};
use crate::pool::Pool;
use crate::quant::Input;
use crate::recode::Recoder;
use crate::rows::vectors;
use crate::simd::{LANES, Line, Simd};
use crate::tile::{TILE_PANELS, interleaves};

/// The outputs in a strip.
pub const STRIP: usize = TILE_PANELS * LANES;

/// How much of a matrix one thread packs at a time, and so how much of the file it holds.
const PIECE_BYTES: usize = 4 << 20;

/// The memory that the weights of `plan` take.
pub fn weight_bytes(plan: &Plan, formats: &Formats) -> usize {
    plan.weights().iter().zip(&formats.weights).map(|(weight, &format)| lines(weight, format) * size_of::<Line>()).sum()
}

fn lines(weight: &Weight, format: WeightFormat) -> usize {
    if weight.is_matrix() {
        let (element, columns) = format.row(weight.columns());
        weight.rows().div_ceil(STRIP) * TILE_PANELS * columns.div_ceil(line_depth(element))
    } else {
        weight.columns().next_multiple_of(STRIP) / LANES
    }
}

/// A view of a packed matrix. A coded one is packed as a matrix of f32, whose inputs are its rows' words.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    start: Shared<Line>,
    /// Where to read it while it has not been packed, or if it never is.
    pub unpacked: Option<MatrixView<'a>>,
    pub format: FloatFormat,
    pub coding: Option<Coding>,
    pub outputs: usize,
    pub inputs: usize,
    block_inputs: usize,
    pub blocks: usize,
    /// The weights in a row, with a coded one's padding, and those in a block.
    pub width: usize,
    pub block_width: usize,
}

impl Matrix<'_> {
    fn new(start: *mut Line, weight: &Weight, stored: WeightFormat, activations: FloatFormat) -> Self {
        let ((format, inputs), block_width) =
            (stored.row(weight.columns()), Input::of(stored, activations).block_width());
        let layout = stored.coding().map(Coding::layout);
        let width = weight.columns().next_multiple_of(layout.map_or(1, |layout| layout.span()));
        Self {
            start: Shared::new(start),
            unpacked: None,
            format,
            coding: stored.coding(),
            outputs: weight.rows(),
            inputs,
            block_inputs: layout.map_or(block_width, |layout| layout.words(block_width)),
            blocks: width.div_ceil(block_width),
            width,
            block_width,
        }
    }

    pub fn strips(&self) -> usize {
        self.outputs.div_ceil(STRIP)
    }

    /// The last block has a rotated row's scale too.
    #[inline(always)]
    pub fn inputs_of(&self, block: usize) -> Range<usize> {
        block * self.block_inputs..if block + 1 < self.blocks { (block + 1) * self.block_inputs } else { self.inputs }
    }

    /// The panels of one block of one strip, and the lines in each.
    #[inline(always)]
    pub fn block<S: Simd>(&self, strip: usize, block: usize) -> (Panels, usize) {
        let (depth, inputs) = (line_depth(self.format), self.inputs_of(block));
        let start = self.start.at(TILE_PANELS * (strip * self.inputs.div_ceil(depth) + inputs.start / depth));
        let lines = inputs.len().div_ceil(depth);
        (block_panels::<S>(start, self.format, lines), lines)
    }

    /// Writes `source` as a table's rows from `first` on, which no other thread may be using.
    unsafe fn copy_rows<S: Simd>(&self, simd: S, source: &MatrixView<'_>, first: usize) {
        let size = self.format.size();
        simd.enter(
            #[inline(always)]
            || {
                for row in 0..source.shape()[0] {
                    let to = self.start.at(0).cast::<u8>().wrapping_add((first + row) * self.inputs * size);
                    for (column, count) in vectors(self.inputs) {
                        let line = simd.line(simd.encode(self.format, load_run(simd, source, row, column)));
                        // SAFETY: the rows take no more room than their strips would.
                        unsafe {
                            to.add(column * size).copy_from_nonoverlapping((&raw const line).cast(), count * size)
                        };
                    }
                }
            },
        );
    }

    /// Packs one block of one strip of `source` into `to`.
    ///
    /// # Safety
    /// `to` must have the block's layout, and no other thread may be using it.
    pub unsafe fn pack_block<S: Simd>(&self, simd: S, source: &MatrixView<'_>, [strip, block]: [usize; 2], to: Panels) {
        let (inputs, size) = (self.inputs_of(block), source.format().size());
        // A strip of rows is read in a scattered order, so the next one is prefetched in the order of memory.
        let next_strip = source.address(0, 0).wrapping_add(((strip + 1) * self.inputs + inputs.start) * STRIP * size);
        let panel_bytes = if source.strides() == [self.inputs as isize, 1] { LANES * inputs.len() * size } else { 0 };
        simd.enter(
            #[inline(always)]
            || {
                for panel in 0..TILE_PANELS {
                    let first = [strip * STRIP + panel * LANES, inputs.start];
                    let ahead = (next_strip.wrapping_add(panel * panel_bytes), panel_bytes);
                    // SAFETY: the block has lines for its inputs.
                    unsafe { pack_panel(simd, source, first, inputs.len(), to.from(panel, 0), ahead) };
                }
            },
        );
    }
}

/// The layout of a block with `lines` lines in each panel.
#[inline(always)]
pub fn block_panels<S: Simd>(start: *mut Line, format: FloatFormat, lines: usize) -> Panels {
    if interleaves::<S>() {
        Panels::interleaved(start, format, TILE_PANELS)
    } else {
        Panels { start: Shared::new(start), format, panel_stride: lines, line_stride: 1 }
    }
}

struct Place {
    first_line: usize,
    /// Its `unpacked` is not set.
    matrix: Matrix<'static>,
    /// The weights in a row, and the bytes that they are stored in.
    width: usize,
    stored_bytes: usize,
    /// Its input scales, and their reciprocals in whole groups.
    scales: Option<(Vec<f32>, Vec<Line>)>,
    is_packed: bool,
    /// Whether its rows are only looked up, and so stay whole.
    is_table: bool,
}

/// Every weight of a plan. Gains and biases are f32, padded with zeros to whole strips.
pub struct Weights {
    region: Region,
    places: Vec<Place>,
    /// Kept until every matrix is packed.
    source: Option<Arc<dyn WeightSource>>,
}

impl Weights {
    /// Copies the vectors, and sets memory aside for the matrices.
    pub fn new(
        plan: &Plan,
        source: Arc<dyn WeightSource>,
        formats: &Formats,
        mut input_scales: Vec<Option<Vec<f32>>>,
    ) -> io::Result<Self> {
        let region = Region::new(weight_bytes(plan, formats) / size_of::<Line>())?;
        let (mut places, mut front, mut back) = (Vec::new(), 0, region.lines());
        for (id, (weight, &format)) in plan.weights().iter().zip(&formats.weights).enumerate() {
            let (id, width, mut buffer) = (WeightId(id), weight.columns(), Vec::new());
            let (element, columns) = source.format(id).row(width);
            let is_right = source.in_place(id).is_none_or(|view| view.shape() == [weight.rows(), columns]);
            assert!(is_right, "{} has the wrong shape", weight.name);
            let first_line = if weight.is_matrix() {
                front += lines(weight, format);
                front - lines(weight, format)
            } else {
                // The vectors go together at the end, so that writing them touches none of the matrices' pages.
                back -= lines(weight, format);
                for (index, number) in source.rows(id, 0..1, &mut buffer).numbers().take(width).enumerate() {
                    // SAFETY: the vector's lines hold its numbers.
                    unsafe { region.at(back).cast::<f32>().add(index).write(number) };
                }
                back
            };
            let matrix = Matrix::new(region.at(first_line), weight, format, formats.activations);
            let stored_bytes = columns * element.size();
            let scales = input_scales[id.0].take().map(|scales| {
                let mut factors = vec![Line::default(); width.next_multiple_of(GROUP) / LANES];
                bytemuck::cast_slice_mut(&mut factors)
                    .iter_mut()
                    .zip(&scales)
                    .for_each(|(factor, scale): (&mut f32, _)| *factor = scale.recip());
                (scales, factors)
            });
            places.push(Place {
                first_line,
                matrix,
                width,
                stored_bytes,
                scales,
                is_packed: !weight.is_matrix(),
                is_table: false,
            });
        }
        let ops = || plan.nodes().iter().map(|node| &node.op);
        ops().for_each(|op| {
            if let Op::Embed { table, .. } = op {
                places[table.0].is_table = true
            }
        });
        ops().for_each(|op| {
            if let Op::Linear { weight, .. } = op {
                places[weight.0].is_table = false
            }
        });
        Ok(Self { region, places, source: Some(source) })
    }

    /// Packs the matrices that products cannot read from their source.
    pub fn pack_unreadable<S: Simd>(&mut self, simd: S, pool: &mut Pool) {
        let Some(source) = &self.source else { return };
        let is_unreadable = |&id: &usize| {
            source.in_place(WeightId(id)).is_none()
                || source.format(WeightId(id)).coding() != self.places[id].matrix.coding
        };
        let chosen = self.waiting().filter(is_unreadable).collect();
        self.pack(simd, pool, chosen);
    }

    /// Packs whole matrices until about one `shares`th of the model is done, or none is left.
    pub fn pack_share<S: Simd>(&mut self, simd: S, pool: &mut Pool, shares: usize) {
        let (mut lines, share) = (0, self.region.lines() / shares);
        let has_room = |&id: &usize| {
            let (Matrix { outputs, inputs, format, .. }, before) = (self.places[id].matrix, lines);
            lines += outputs * inputs * format.size() / size_of::<Line>();
            before <= share
        };
        let chosen = self.waiting().take_while(has_room).collect();
        self.pack(simd, pool, chosen);
    }

    fn waiting(&self) -> impl Iterator<Item = usize> {
        (0..if self.source.is_some() { self.places.len() } else { 0 }).filter(|&id| !self.places[id].is_packed)
    }

    fn pack<S: Simd>(&mut self, simd: S, pool: &mut Pool, chosen: Vec<usize>) {
        let Some(source) = self.source.clone() else { return };
        let mut pieces = Vec::new();
        for &id in &chosen {
            let Place { matrix: Matrix { outputs, .. }, stored_bytes, .. } = self.places[id];
            let rows = (PIECE_BYTES / stored_bytes + 1).next_multiple_of(STRIP);
            pieces.extend((0..outputs).step_by(rows).map(|first| (WeightId(id), first..outputs.min(first + rows))));
        }
        pool.run(pieces.len(), &|piece, _| {
            let ((id, rows), mut recoder) = (pieces[piece].clone(), Recoder::default());
            let Place { matrix, width, ref scales, is_table, .. } = self.places[id.0];
            let to = matrix.coding.map(|coding| (coding, scales.as_ref().map(|(scales, _)| scales.as_slice())));
            for first in rows.clone().step_by(STRIP) {
                let strip = recoder.rows(simd, (&*source, id), (first..rows.end.min(first + STRIP), width), to);
                // SAFETY: pieces are whole strips, and do not overlap.
                unsafe {
                    if is_table {
                        matrix.copy_rows(simd, &strip, first);
                        continue;
                    }
                    for block in 0..matrix.blocks {
                        matrix.pack_block(simd, &strip, [0, block], matrix.block::<S>(first / STRIP, block).0);
                    }
                }
            }
            source.release(id, rows);
        });
        chosen.into_iter().for_each(|id| self.places[id].is_packed = true);
        self.source.take_if(|_| self.places.iter().all(|place| place.is_packed));
    }

    pub fn matrix(&self, id: WeightId) -> Matrix<'_> {
        let Place { matrix, is_packed, is_table, .. } = self.places[id.0];
        let rows = || {
            let bytes = matrix.outputs * matrix.inputs * matrix.format.size();
            // SAFETY: the rows have been copied here, and nothing writes them again.
            MatrixView::dense(
                unsafe { std::slice::from_raw_parts(matrix.start.at(0).cast(), bytes) },
                matrix.format,
                matrix.inputs,
            )
        };
        let unpacked =
            if is_packed { is_table.then(rows) } else { self.source.as_ref().and_then(|source| source.in_place(id)) };
        Matrix { unpacked, ..matrix }
    }

    /// What the input of a matrix is multiplied by, if it has input scales.
    pub fn input_factors(&self, id: WeightId) -> Option<&[Line]> {
        self.places[id.0].scales.as_ref().map(|(_, factors)| factors.as_slice())
    }

    pub fn vector(&self, id: WeightId) -> &[Line] {
        let Place { first_line, width, .. } = self.places[id.0];
        // SAFETY: these lines were set aside for it, and nothing writes them after `new`.
        unsafe { std::slice::from_raw_parts(self.region.at(first_line), width.next_multiple_of(STRIP) / LANES) }
    }
}
