//! A model's weights in memory, packed once for the tile kernel.
//!
//! A matrix is `[strip][block][…]`: a *strip* is [`STRIP`] outputs, and a *block* the inputs that one block of
//! activations covers. Within a block the panels of one tile are interleaved. So a product reads the whole matrix
//! as one stream. Embedding tables are packed the same way, which lets a tied output layer share them.
//!
//! Until a matrix has been packed, products read it from its source and pack each block as they come to it. That gives
//! the same bits, and lets a model answer before any of its memory has been filled.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use monojog_ops::{FloatFormat, Formats, MatrixView, Plan, Weight, WeightId, WeightSource};

use crate::memory::{Region, Scratch, Shared};
use crate::pack::{Panels, line_depth, pack_panel};
use crate::pool::Pool;
use crate::quant::{quantise_weights, words};
use crate::rows::BLOCK_WORDS;
use crate::simd::{LANES, Line, Simd};
use crate::tile::{TILE_PANELS, tile_panels};

/// The outputs in a strip.
pub const STRIP: usize = TILE_PANELS * LANES;

/// How much of a matrix one thread packs at a time, and so how much of the file it holds.
const PIECE_BYTES: usize = 4 << 20;

/// The memory that the weights of `plan` take.
pub fn weight_bytes(plan: &Plan, formats: Formats) -> usize {
    plan.weights().iter().map(|weight| lines(weight, formats) * size_of::<Line>()).sum()
}

/// A quantised matrix is followed by a line of scales for each panel.
fn lines(weight: &Weight, formats: Formats) -> usize {
    if weight.is_matrix() {
        let panel = formats
            .quant
            .map_or(weight.columns().div_ceil(line_depth(formats.weights)), |_| words(weight.columns()) + 1);
        weight.rows().div_ceil(STRIP) * TILE_PANELS * panel
    } else {
        weight.columns().next_multiple_of(STRIP) / LANES
    }
}

/// A view of a packed matrix. A quantised one is a matrix of f32 words, each of which holds four inputs.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    start: Shared<Line>,
    /// Where to read it while it has not been packed.
    pub unpacked: Option<MatrixView<'a>>,
    /// For a quantised one, each output's scale.
    pub scales: Option<Shared<Line>>,
    pub format: FloatFormat,
    pub outputs: usize,
    pub inputs: usize,
    pub block_inputs: usize,
}

impl Matrix<'_> {
    pub fn strips(&self) -> usize {
        self.outputs.div_ceil(STRIP)
    }

    pub fn blocks(&self) -> usize {
        self.inputs.div_ceil(self.block_inputs)
    }

    #[inline(always)]
    pub fn inputs_of(&self, block: usize) -> Range<usize> {
        block * self.block_inputs..self.inputs.min((block + 1) * self.block_inputs)
    }

    /// The panels of one block of one strip, and the lines in each.
    #[inline(always)]
    pub fn block<S: Simd>(&self, strip: usize, block: usize) -> (Panels, usize) {
        let (depth, inputs) = (line_depth(self.format), self.inputs_of(block));
        let start = self.start.at(TILE_PANELS * (strip * self.inputs.div_ceil(depth) + inputs.start / depth));
        let lines = inputs.len().div_ceil(depth);
        (block_panels::<S>(start, self.format, lines), lines)
    }

    /// Packs one strip of `source` into its place.
    ///
    /// # Safety
    /// No other thread may be using the strip.
    unsafe fn pack_strip<S: Simd>(&self, simd: S, source: &MatrixView<'_>, strip: usize, scratch: &mut Scratch) {
        let (source, source_strip) = match self.scales {
            None => (*source, strip),
            Some(scales) => {
                let row_lines = self.inputs / LANES;
                let [rotated, quantised] = scratch.split([4 * row_lines, STRIP * row_lines]);
                simd.enter(
                    #[inline(always)]
                    || {
                        for (row, lines) in (strip * STRIP..).zip(quantised.chunks_exact_mut(row_lines)) {
                            // SAFETY: each row of the strip has a scale.
                            unsafe {
                                *scales.at(0).cast::<f32>().add(row) =
                                    quantise_weights(simd, source, row, rotated, lines)
                            };
                        }
                    },
                );
                // SAFETY: lines are plain bytes.
                let bytes = unsafe { std::slice::from_raw_parts(quantised.as_ptr().cast(), size_of_val(quantised)) };
                (MatrixView::new(bytes, FloatFormat::F32, 0, [STRIP, self.inputs], [self.inputs as isize, 1]), 0)
            }
        };
        for block in 0..self.blocks() {
            // SAFETY: as for this function.
            unsafe { self.pack_block(simd, &source, [source_strip, block], self.block::<S>(strip, block).0) };
        }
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
    if tile_panels::<S>(S::TILE_ROWS) == TILE_PANELS {
        Panels::interleaved(start, format, TILE_PANELS)
    } else {
        Panels { start: Shared::new(start), format, panel_stride: lines, line_stride: 1 }
    }
}

struct Place {
    first_line: usize,
    shape: [usize; 2],
    is_packed: bool,
}

/// Every weight of a plan. Gains and biases are f32, padded with zeros to whole strips.
pub struct Weights {
    region: Region,
    places: Vec<Place>,
    formats: Formats,
    /// Kept until every matrix is packed.
    source: Option<Arc<dyn WeightSource>>,
}

impl Weights {
    /// Copies the vectors, and sets memory aside for the matrices.
    pub fn new(plan: &Plan, source: Arc<dyn WeightSource>, formats: Formats) -> io::Result<Self> {
        let region = Region::new(weight_bytes(plan, formats) / size_of::<Line>())?;
        let (mut places, mut front, mut back) = (Vec::new(), 0, region.lines());
        for (id, weight) in plan.weights().iter().enumerate() {
            let (view, shape) = (source.view(WeightId(id)), [weight.rows(), weight.columns()]);
            assert_eq!(view.shape(), shape, "{} has the wrong shape", weight.name);
            if weight.is_matrix() {
                places.push(Place { first_line: front, shape, is_packed: false });
                front += lines(weight, formats);
            } else {
                // The vectors go together at the end, so that writing them touches none of the matrices' pages.
                back -= lines(weight, formats);
                places.push(Place { first_line: back, shape, is_packed: true });
                for (index, number) in view.numbers().enumerate() {
                    // SAFETY: the vector's lines hold its numbers.
                    unsafe { region.at(back).cast::<f32>().add(index).write(number) };
                }
            }
        }
        Ok(Self { region, places, formats, source: Some(source) })
    }

    /// Packs whole matrices until about one `shares`th of the model is done, or none is left.
    pub fn pack_share<S: Simd>(&mut self, simd: S, pool: &mut Pool, shares: usize) {
        let Some(source) = self.source.clone() else { return };
        let (mut chosen, mut pieces, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (id, &Place { shape: [rows, columns], .. }) in
            self.places.iter().enumerate().filter(|(_, place)| !place.is_packed)
        {
            if shares > 1 && bytes > self.region.lines() * size_of::<Line>() / shares {
                break;
            }
            let row_bytes = columns * self.formats.weights.size();
            let piece_rows = (PIECE_BYTES / row_bytes + 1).next_multiple_of(STRIP);
            pieces
                .extend((0..rows).step_by(piece_rows).map(|first| (WeightId(id), first..rows.min(first + piece_rows))));
            chosen.push(id);
            bytes += rows * row_bytes;
        }
        pool.run(pieces.len(), &|piece, scratch| {
            let (id, rows) = pieces[piece].clone();
            let (matrix, view) = (self.matrix(id), source.view(id));
            for strip in rows.start / STRIP..rows.end.div_ceil(STRIP) {
                // SAFETY: pieces are whole strips, and do not overlap.
                unsafe { matrix.pack_strip(simd, &view, strip, scratch) };
            }
            source.release(id, rows);
        });
        chosen.into_iter().for_each(|id| self.places[id].is_packed = true);
        self.source.take_if(|_| self.places.iter().all(|place| place.is_packed));
    }

    pub fn matrix(&self, id: WeightId) -> Matrix<'_> {
        let Place { first_line, shape: [outputs, inputs], is_packed } = self.places[id.0];
        let Formats { weights, activations, quant, .. } = self.formats;
        let (format, activations, inputs) =
            quant.map_or((weights, activations, inputs), |_| (FloatFormat::F32, FloatFormat::F32, words(inputs)));
        Matrix {
            start: Shared::new(self.region.at(first_line)),
            unpacked: self.source.as_ref().filter(|_| !is_packed).map(|source| source.view(id)),
            scales: quant
                .map(|_| Shared::new(self.region.at(first_line + outputs.div_ceil(STRIP) * TILE_PANELS * inputs))),
            format,
            outputs,
            inputs,
            block_inputs: BLOCK_WORDS * line_depth(activations),
        }
    }

    pub fn vector(&self, id: WeightId) -> &[Line] {
        let Place { first_line, shape: [_, width], .. } = self.places[id.0];
        // SAFETY: these lines were set aside for it, and nothing writes them after `new`.
        unsafe { std::slice::from_raw_parts(self.region.at(first_line), width.next_multiple_of(STRIP) / LANES) }
    }
}
