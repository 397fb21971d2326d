//! Running a program on the rows of some chunks.

use std::{io, ptr};

use monojog_ops::step::{Batch, Finish, Kernel, Layer, Projection};
use monojog_ops::{Chunk, Formats, Stage, Value, WeightId};

use crate::attention::bias::Biases;
use crate::attention::paged::PagedAttention;

use crate::cache::Cache;
use crate::experts::{self, Mixture};
use crate::layout::Layout;
use crate::linear::{self, Affine};
use crate::memory::{Region, Scratch};
use crate::pool::Pool;
use crate::quant::{Input, quantise_row};
use crate::rows::{ROW_LINES, Rows};
use crate::rowwise::{self, Norm, Pointwise, Turns, for_each_row};
use crate::simd::Simd;
use crate::weights::Weights;

/// What all of a step's threads share.
pub struct Compiled<S> {
    pub simd: S,
    /// By stage.
    pub layouts: [Layout; 2],
    pub weights: Weights,
    pub cache: Cache,
    pub formats: Formats,
}

/// Some threads, and the memory that they work in.
pub struct Workspace {
    pub pool: Pool,
    buffers: Region,
    partials: Scratch,
}

impl Workspace {
    pub fn new(threads: usize) -> io::Result<Self> {
        Ok(Self { pool: Pool::new(threads)?, buffers: Region::new(0)?, partials: Scratch::default() })
    }
}

impl<S: Simd> Compiled<S> {
    /// The numbers in a row of output.
    pub fn output_width(&self) -> usize {
        self.layouts[0].program.widths[self.layouts[0].program.output.0]
    }

    /// # Safety
    /// Nothing else may use the pages that `chunks` write, or write those that they read.
    pub unsafe fn run(
        &self,
        workspace: &mut Workspace,
        stage: Stage,
        chunks: &[Chunk<'_>],
        output: &mut [f32],
    ) -> io::Result<()> {
        let (batch, layout @ Layout { program, .. }) = (Batch::new(chunks), &self.layouts[stage as usize]);
        assert_eq!(output.len(), batch.outputs * self.output_width());
        let lines = layout.row_blocks * batch.positions.len() * ROW_LINES;
        if workspace.buffers.lines() < lines {
            workspace.buffers = Region::new(lines.next_power_of_two())?;
        }
        let mut step = Step {
            simd: self.simd,
            pool: &mut workspace.pool,
            partials: &mut workspace.partials,
            places: Places {
                layout,
                weights: &self.weights,
                buffers: &workspace.buffers,
                output: output.as_mut_ptr(),
                rows: batch.positions.len(),
            },
            cache: &self.cache,
            formats: &self.formats,
            turns: program
                .ropes
                .iter()
                .map(|rope| Turns::new(rope, &batch.positions, batch.are_long.iter().copied()))
                .collect(),
            biases: Vec::new(),
            batch: &batch,
        };
        // After the last of these comes the first of the next step.
        let mut later_jobs = program.instructions.iter().filter_map(|next| next.kernel.projections()).cycle().skip(1);
        for (kernel, rows, is_observed) in batch.schedule(program) {
            if let Some(next) = kernel.projections().and_then(|_| later_jobs.next()) {
                step.expect(next);
            }
            // SAFETY: the builder checked the widths, the buffers were sized above, and `Program` places no output
            // over a value that is still needed.
            unsafe {
                step.run(kernel, rows);
                if is_observed {
                    step.show(kernel);
                }
            }
        }
        Ok(())
    }
}

/// Where values and weights are during one step.
struct Places<'a> {
    layout: &'a Layout,
    weights: &'a Weights,
    buffers: &'a Region,
    output: *mut f32,
    rows: usize,
}

impl<'a> Places<'a> {
    fn rows(&self, value: Value) -> Rows {
        let buffer = self.layout.buffers[value.0];
        if value == self.layout.program.output {
            return Rows::plain(self.output, buffer.width);
        }
        Rows::blocked(
            self.buffers.at(buffer.first_block * self.rows * ROW_LINES),
            buffer.format,
            self.rows,
            buffer.width,
        )
    }

    fn affine(&self, layer: Layer) -> Affine<'a> {
        Affine {
            matrix: self.weights.matrix(layer.weight),
            bias: layer.bias.map(|bias| self.weights.vector(bias)),
            adapter: layer.adapter.map(|(adapter, low_rank)| (self.rows(low_rank), self.weights.matrix(adapter.up))),
        }
    }

    fn projection(&self, projection: &Projection, input: Value, rows: usize) -> linear::Projection<'a> {
        let finish = match projection.finish {
            Finish::Store => Finish::Store,
            Finish::Scale(factor) => Finish::Scale(factor),
            Finish::Activate(activation) => Finish::Activate(activation),
            Finish::Gate(activation, gate) => Finish::Gate(activation, self.affine(gate)),
            Finish::Onto(operand) => Finish::Onto(self.rows(operand)),
        };
        linear::Projection {
            input: self.rows(input),
            rows: 0..rows,
            layer: self.affine(projection.layer),
            finish,
            output: self.rows(projection.output),
        }
    }

    fn pointwise(&self, function: Pointwise<Value>) -> Pointwise<Rows> {
        match function {
            Pointwise::Copy => Pointwise::Copy,
            Pointwise::Scale(factor) => Pointwise::Scale(factor),
            Pointwise::Activate(activation) => Pointwise::Activate(activation),
            Pointwise::Add(other) => Pointwise::Add(self.rows(other)),
            Pointwise::Multiply(other) => Pointwise::Multiply(self.rows(other)),
        }
    }
}

struct Step<'a, S> {
    simd: S,
    pool: &'a mut Pool,
    partials: &'a mut Scratch,
    places: Places<'a>,
    cache: &'a Cache,
    formats: &'a Formats,
    turns: Vec<Turns>,
    /// Each is made when its table is first needed.
    biases: Vec<(WeightId, Biases)>,
    batch: &'a Batch<'a>,
}

impl<S: Simd> Step<'_, S> {
    /// Lets waiting threads fetch the weights that they will start `projections` with.
    fn expect(&self, projections: &[Projection]) {
        let matrix = |layer: Layer| self.places.weights.matrix(layer.weight);
        let strips = |projection: &Projection| matrix(projection.layer).strips();
        let starts = |mut strip: usize| {
            for projection @ &Projection { layer, finish, .. } in projections {
                if strip < strips(projection) {
                    let start = |layer| matrix(layer).block::<S>(strip, 0).0.at(0, 0).cast_const();
                    return [start(layer), if let Finish::Gate(_, gate) = finish { start(gate) } else { ptr::null() }];
                }
                strip -= strips(projection);
            }
            [ptr::null(); 2]
        };
        self.pool.expect(projections.iter().map(strips).sum(), starts);
    }

    /// Shows observers the values that `kernel` has just made.
    unsafe fn show(&self, kernel: &Kernel) {
        let outputs = kernel.outputs();
        for (sequence, observer) in self.batch.observers() {
            for &value in outputs.iter().filter(|value| observer.values().contains(value)) {
                assert_ne!(value, self.places.layout.program.output, "the output is not observable");
                for &position in sequence.chunk.observed() {
                    // SAFETY: observed rows have been computed.
                    let row = unsafe { self.places.rows(value).to_vec(self.simd, sequence.row(position)) };
                    observer.see_value(value, position, &row);
                }
            }
        }
    }

    /// Runs `kernel` on the step's first `rows` rows.
    unsafe fn run(&mut self, kernel: &Kernel, rows: usize) {
        let (simd, batch, places) = (self.simd, self.batch, &self.places);
        if rows == 0 && !matches!(kernel, Kernel::Attend { .. }) {
            return;
        }
        macro_rules! each_row {
            ($output:ident, $row:ident => $body:expr) => {{
                let $output = places.rows($output);
                for_each_row(
                    simd,
                    self.pool,
                    rows,
                    $output.width,
                    #[inline(always)]
                    |$row| $body,
                )
            }};
        }
        // SAFETY: as `Compiled::run` says.
        unsafe {
            match *kernel {
                Kernel::Embed { table, index, output } => {
                    let (table, entries) = (places.weights.matrix(table), batch.entries(index));
                    each_row!(output, row => rowwise::embed(simd, &table, entries[row], &output, row));
                }
                Kernel::Sinusoid { output } => {
                    each_row!(output, row => rowwise::encode_position(simd, batch.positions[row], &output, row));
                }
                Kernel::Norm { input, kind, size, gain, bias, epsilon, output } => {
                    let (gain, bias) = (places.weights.vector(gain), bias.map(|bias| places.weights.vector(bias)));
                    let (norm, input) = (Norm { kind, size, gain, bias, epsilon }, places.rows(input));
                    each_row!(output, row => rowwise::normalise(simd, &norm, &input, &output, row));
                }
                Kernel::Map { input, function, output } => {
                    let (function, input) = (places.pointwise(function), places.rows(input));
                    each_row!(output, row => rowwise::map(simd, &function, &input, &output, row));
                }
                Kernel::Convert { input, reader, output } => {
                    let (input, factors) = (places.rows(input), places.weights.input_factors(reader));
                    match Input::of(self.formats.weights[reader.0], self.formats.activations) {
                        Input::Float(_) => {
                            each_row!(output, row => rowwise::map(simd, &Pointwise::Copy, &input, &output, row))
                        }
                        form => each_row!(output, row => quantise_row(simd, form, factors, &input, &output, row)),
                    }
                }
                Kernel::Rotate { input, rope, output } => {
                    let (turns, input) = (&self.turns[rope], places.rows(input));
                    each_row!(output, row => rowwise::rotate(simd, turns, &input, &output, row));
                }
                Kernel::Project { input, ref projections } => {
                    let projections: Vec<_> =
                        projections.iter().map(|one| places.projection(one, input, rows)).collect();
                    linear::project(simd, self.pool, &projections);
                }
                Kernel::Experts { input, scores, ref experts, output } => {
                    let forms = experts::forms(experts, self.formats).expect("the experts were checked");
                    let [input, scores, output] = [input, scores, output].map(|value| places.rows(value));
                    Mixture { experts, forms, weights: places.weights, input, scores, output, rows }.run(
                        simd,
                        self.pool,
                        self.partials,
                    );
                }
                Kernel::Store { new, layer, heads } => {
                    self.cache.append(
                        simd,
                        self.pool,
                        (layer, heads),
                        &batch.sequences,
                        &new.map(|value| places.rows(value)),
                    );
                }
                Kernel::Attend { query, new, layer, attend, output } => {
                    let biases = attend.bias.map(|bias| {
                        self.biases.iter().position(|(table, _)| *table == bias.table).unwrap_or_else(|| {
                            let (table, reach) = (
                                bytemuck::cast_slice(places.weights.vector(bias.table)),
                                batch.positions.iter().max().map_or(0, |last| last + 1),
                            );
                            self.biases.push((bias.table, Biases::new(bias, table, attend.heads.query, reach)));
                            self.biases.len() - 1
                        })
                    });
                    let attention = PagedAttention {
                        sequences: &batch.sequences,
                        cache: self.cache,
                        layer,
                        attend,
                        biases: biases.map(|index| &self.biases[index].1),
                        activations: self.formats.activations,
                        query: places.rows(query),
                        new: new.map(|new| new.map(|value| places.rows(value))),
                        output: places.rows(output),
                        rows,
                    };
                    attention.run(simd, self.pool, self.partials);
                }
            }
        }
    }
}
