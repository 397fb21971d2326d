//! A model's weights in memory, packed once for the tile kernel.
//!
//! A matrix is `[strip][block][…]`: a *strip* is [`STRIP`] outputs, and a *block* the inputs that one block of
//! activations covers. Within a block the panels of one tile are interleaved. So a product reads the whole matrix
//! as one stream. Embedding tables are packed the same way, which lets a tied output layer share them.

use std::io;
use std::ops::Range;
use std::sync::Mutex;

use monojog_ops::{FloatFormat, Formats, MatrixView, Plan, Weight, WeightId, WeightSource};

use crate::memory::{Region, Shared};
use crate::pack::{Panels, line_depth, pack_panel};
use crate::pool::Pool;
use crate::rows::BLOCK_WORDS;
use crate::simd::{LANES, Line, Simd};
use crate::tile::{TILE_PANELS, tile_panels};

/// The outputs in a strip.
pub const STRIP: usize = TILE_PANELS * LANES;

/// How much of a matrix one thread packs at a time, and so how much of the file it holds.
const PIECE_BYTES: usize = 4 << 20;

/// The memory that the weights of `plan` take in `format`.
pub fn weight_bytes(plan: &Plan, format: FloatFormat) -> usize {
    plan.weights().iter().map(|weight| lines(weight, format) * size_of::<Line>()).sum()
}

fn lines(weight: &Weight, format: FloatFormat) -> usize {
    if weight.is_matrix() {
        weight.rows().div_ceil(STRIP) * TILE_PANELS * weight.columns().div_ceil(line_depth(format))
    } else {
        weight.columns().div_ceil(LANES)
    }
}

/// A view of a packed matrix.
#[derive(Clone, Copy)]
pub struct Matrix {
    start: Shared<Line>,
    pub format: FloatFormat,
    pub outputs: usize,
    pub inputs: usize,
    pub block_inputs: usize,
}

impl Matrix {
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

    /// Packs `rows`, whose first is the first of `first_strip`.
    ///
    /// # Safety
    /// No other thread may be using those strips.
    #[inline(always)]
    unsafe fn pack<S: Simd>(&self, simd: S, first_strip: usize, rows: &MatrixView<'_>) {
        for panel in 0..rows.shape[0].div_ceil(LANES) {
            for block in 0..self.blocks() {
                let (panels, _) = self.block::<S>(first_strip + panel / TILE_PANELS, block);
                let (inputs, to) = (self.inputs_of(block), panels.from(panel % TILE_PANELS, 0));
                // SAFETY: the block has lines for its inputs.
                unsafe { pack_panel(simd, rows, [panel * LANES, inputs.start], inputs.len(), to) };
            }
        }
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

/// Every weight of a plan. Gains and biases are f32, padded with zeros to whole lines.
pub struct Weights {
    region: Region,
    /// Each weight's first line and shape.
    places: Vec<(usize, [usize; 2])>,
    formats: Formats,
}

impl Weights {
    pub fn load<S: Simd>(
        simd: S,
        pool: &mut Pool,
        plan: &Plan,
        source: &dyn WeightSource,
        formats: Formats,
    ) -> io::Result<Self> {
        let (mut places, mut pieces, mut total) = (Vec::new(), Vec::new(), 0);
        for (id, weight) in plan.weights().iter().enumerate() {
            places.push((total, [weight.rows(), weight.columns()]));
            total += lines(weight, formats.weights);
            let rows = (PIECE_BYTES / (weight.columns() * formats.weights.size()) + 1).next_multiple_of(STRIP);
            let firsts = (0..weight.rows()).step_by(rows);
            pieces.extend(firsts.map(|first| (WeightId(id), first..weight.rows().min(first + rows))));
        }
        let weights = Self { region: Region::new(total)?, places, formats };

        let outcome = Mutex::new(Ok(()));
        pool.run(pieces.len(), &|piece, _| {
            let (id, rows) = pieces[piece].clone();
            let read = source.with_rows(id, rows.clone(), &mut |view| {
                assert_eq!(view.shape, [rows.len(), plan.weights()[id.0].columns()]);
                if plan.weights()[id.0].is_matrix() {
                    simd.enter(
                        #[inline(always)]
                        // SAFETY: pieces are whole strips, and do not overlap.
                        || unsafe { weights.matrix(id).pack(simd, rows.start / STRIP, &view) },
                    );
                } else {
                    let numbers = weights.region.at(weights.places[id.0].0).cast::<f32>();
                    // SAFETY: the vector's lines hold its numbers, and it is one piece.
                    view.numbers().enumerate().for_each(|(index, number)| unsafe { numbers.add(index).write(number) });
                }
            });
            if read.is_err() {
                *outcome.lock().expect("no holder panics") = read;
            }
        });
        outcome.into_inner().expect("no holder panics").map(|()| weights)
    }

    pub fn matrix(&self, id: WeightId) -> Matrix {
        let (first, [outputs, inputs]) = self.places[id.0];
        let block_inputs = BLOCK_WORDS * line_depth(self.formats.activations);
        Matrix {
            start: Shared::new(self.region.at(first)),
            format: self.formats.weights,
            outputs,
            inputs,
            block_inputs,
        }
    }

    pub fn vector(&self, id: WeightId) -> &[Line] {
        let (first, [_, width]) = self.places[id.0];
        // SAFETY: these lines were set aside for it, and nothing writes them after `load`.
        unsafe { std::slice::from_raw_parts(self.region.at(first), width.div_ceil(LANES)) }
    }
}
