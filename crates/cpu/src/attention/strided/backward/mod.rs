//! The backward pass: who sums what, in which order, and where it goes.
//!
//! A problem is a grid of chunks of rows by blocks of keys. A query's gradient adds up over blocks in order, and a
//! key's over chunks in order. One thread can walk the grid block by block, or several can take each anti-diagonal
//! together, since no two of its cells share a row or a column. Both give the same bits.

mod operands;
mod problem;
mod softmax;

use std::collections::BTreeMap;
use std::ops::Range;
use std::slice;
use std::sync::OnceLock;

use monojog_ops::attention::{Dtype, Error, Gradients, Layout, TensorMut, Upstream, zeros};
use problem::{Problem, Wanted};

use super::Work;

use super::call::Call;
use crate::attention::products::BLOCK_KEYS;
use crate::attention::row::Heads;
use crate::memory::{Region, Scratch, Shared};
use crate::simd::{Line, Simd};
use crate::watch::Watch;

/// The chunks of rows in one cell of a shared grid, over which the packing of its block is spread.
const CELL_CHUNKS: usize = 4;
/// With this many independent runs of problems for each thread, no grid is shared.
const RUNS_PER_THREAD: usize = 6;
/// Problems are shared several at a time, as long as their sums take fewer lines than this.
const WAVE_LINES: usize = 1 << 19;

/// The most terms that a mask's gradient adds up one by one in f32.
const MOST_F32_TERMS: usize = 32;

/// Where one input's gradient goes.
struct Target<'a> {
    gradient: TensorMut<'a>,
    storage: Shared<u8>,
    /// If several problems share the input: each one's own f32 gradient, and the layout of them all.
    separate: Option<(Vec<f32>, Layout)>,
}

impl<'a> Target<'a> {
    /// Each problem has `members` matrices of this gradient.
    fn new<S: Simd>(
        call: &Call<'_, S>,
        gradient: Option<TensorMut<'a>>,
        members: usize,
    ) -> Result<Option<Self>, Error> {
        let Some(mut gradient) = gradient else { return Ok(None) };
        let shape =
            [call.problems(), members, gradient.layout().length_from_end(2), gradient.layout().length_from_end(1)];
        let layout = Layout::contiguous(Dtype::F32, &shape)?;
        if layout.count() == gradient.layout().count() {
            return Ok(Some(Self {
                storage: Shared::new(gradient.bytes_mut().as_mut_ptr()),
                gradient,
                separate: None,
            }));
        }
        let mut numbers: Vec<f32> = zeros(layout.count())?;
        Ok(Some(Self {
            storage: Shared::new(numbers.as_mut_ptr().cast()),
            gradient,
            separate: Some((numbers, layout)),
        }))
    }

    fn heads<S: Simd>(&self, call: &Call<'_, S>, problem: usize) -> Heads {
        match &self.separate {
            Some((_, layout)) => Heads::new(self.storage, layout, &layout.shape()[..2], problem * layout.shape()[1]),
            None => call.heads(self.storage, self.gradient.layout(), problem),
        }
    }

    /// Adds up the separate gradients, in order.
    fn finish<S: Simd>(mut self, call: &Call<'_, S>) -> Result<(), Error> {
        let Some((numbers, layout)) = &self.separate else { return Ok(()) };
        let own = Layout::contiguous(Dtype::F32, self.gradient.layout().shape())?;
        let (mut sums, members): (Vec<f32>, _) = (zeros(own.count())?, layout.shape()[1]);
        for (index, matrix) in numbers.chunks(layout.shape()[2] * layout.shape()[3]).enumerate() {
            let first = own.head_origin(call.attention.batch(), index / members * call.sizes.group + index % members);
            sums[first as usize..].iter_mut().zip(matrix).for_each(|(sum, number)| *sum += number);
        }
        self.gradient.fill(|index| sums[index].into());
        Ok(())
    }
}

/// The sums of a mask's gradient, in the mask's own shape. Those that many rows add to are f64.
struct MaskSums<'a> {
    gradient: TensorMut<'a>,
    storage: Shared<u8>,
    layout: Layout,
    /// Unless the gradient itself has that layout.
    separate: Option<Vec<u8>>,
}

impl<'a> MaskSums<'a> {
    fn new(mut gradient: TensorMut<'a>, all_rows: usize) -> Result<Self, Error> {
        let own_rows = gradient.layout().count() / gradient.layout().length_from_end(1);
        let dtype = if all_rows / own_rows > MOST_F32_TERMS { Dtype::F64 } else { Dtype::F32 };
        let layout = Layout::contiguous(dtype, gradient.layout().shape())?;
        if *gradient.layout() == layout {
            gradient.bytes_mut()[..dtype.size() * layout.count()].fill(0);
            return Ok(Self {
                storage: Shared::new(gradient.bytes_mut().as_mut_ptr()),
                gradient,
                layout,
                separate: None,
            });
        }
        let mut sums: Vec<u8> = zeros(dtype.size() * layout.count())?;
        Ok(Self { storage: Shared::new(sums.as_mut_ptr()), gradient, layout, separate: Some(sums) })
    }

    fn finish(mut self) {
        if let Some(sums) = &self.separate {
            let dtype = self.layout.dtype();
            self.gradient.fill(|index| dtype.decode(&sums[index * dtype.size()..]));
        }
    }
}

struct Backward<'a, S> {
    call: &'a Call<'a, S>,
    upstream: &'a Upstream<'a>,
    /// By query, key and value.
    targets: [Option<&'a Target<'a>>; 3],
    mask: Option<(Shared<u8>, &'a Layout)>,
    watch: &'a Watch<'a>,
}

impl<S: Simd> Call<'_, S> {
    pub(super) fn backward(
        &self,
        work: Work<'_>,
        upstream: &Upstream<'_>,
        gradients: Gradients<'_>,
    ) -> Result<(), Error> {
        let Gradients { query, key, value, mask } = gradients;
        let targets =
            [Target::new(self, query, self.sizes.group)?, Target::new(self, key, 1)?, Target::new(self, value, 1)?];
        let mask = mask.map(|gradient| MaskSums::new(gradient, self.attention.rows())).transpose()?;
        let backward = Backward {
            call: self,
            upstream,
            targets: targets.each_ref().map(Option::as_ref),
            mask: mask.as_ref().map(|mask| (mask.storage, &mask.layout)),
            watch: work.watch,
        };
        backward.run(work)?;
        mask.into_iter().for_each(MaskSums::finish);
        targets.into_iter().flatten().try_for_each(|target| target.finish(self))
    }
}

impl<'a, S: Simd> Backward<'a, S> {
    fn run(&self, work: Work<'_>) -> Result<(), Error> {
        let (runs, threads, lines) = (self.runs(), work.pool.threads(), Problem::sum_lines(self.call));
        let (chunks, blocks) = (Problem::chunks(self.call), self.call.sizes.keys.div_ceil(BLOCK_KEYS));
        let can_share = blocks > 1 && chunks > CELL_CHUNKS;
        let is_balanced = runs.len().is_multiple_of(threads) || runs.len() >= RUNS_PER_THREAD * threads;
        if lines > WAVE_LINES || (can_share && !is_balanced) {
            return self.run_in_waves(work, &runs, can_share);
        }
        work.pool.run(runs.len(), &|item, scratch| {
            let [sums, working] = scratch.split([lines, Problem::working_lines(self.call)]);
            for &index in runs[item].iter().take_while(|_| !self.watch.is_stopped()) {
                // SAFETY: one thread has this problem, its sums, and its part of the mask's gradient.
                unsafe {
                    let problem = self.start(index, sums);
                    (0..blocks).for_each(|block| problem.add_cell(0..chunks, block, working, self.watch));
                    (0..3).for_each(|input| self.write(&problem, input));
                }
            }
        });
        Ok(())
    }

    /// The problems, in runs that must go one after another because they add to the same part of the mask's gradient.
    fn runs(&self) -> Vec<Vec<usize>> {
        let (problems, group) = (0..self.call.problems(), self.call.sizes.group);
        let Some((_, layout)) = self.mask else { return problems.map(|problem| vec![problem]).collect() };
        let mut runs: BTreeMap<isize, Vec<usize>> = BTreeMap::new();
        problems.for_each(|problem| {
            runs.entry(layout.head_origin(self.call.attention.batch(), problem * group)).or_default().push(problem)
        });
        runs.into_values().collect()
    }

    /// Takes a few problems at a time, with their sums in memory that is given back afterwards.
    fn run_in_waves(&self, work: Work<'_>, runs: &[Vec<usize>], can_share: bool) -> Result<(), Error> {
        let (lines, chunks) = (Problem::sum_lines(self.call), Problem::chunks(self.call));
        let wave_size = (WAVE_LINES / lines).clamp(1, runs.len().min(RUNS_PER_THREAD * work.pool.threads()));
        let sums = Region::new(lines.saturating_mul(wave_size))?;
        let cell_chunks = if can_share { CELL_CHUNKS } else { chunks };
        let (spans, blocks) = (chunks.div_ceil(cell_chunks), self.call.sizes.keys.div_ceil(BLOCK_KEYS));
        let span = |span: usize| span * cell_chunks..chunks.min((span + 1) * cell_chunks);

        for (runs, turn) in runs.chunks(wave_size).flat_map(|runs| (0..runs[0].len()).map(move |turn| (runs, turn))) {
            let started: Vec<OnceLock<Problem<'_, S>>> = runs.iter().map(|_| OnceLock::new()).collect();
            work.pool.run(runs.len(), &|item, _| {
                // SAFETY: each problem of the wave has its own sums.
                started[item].get_or_init(|| unsafe {
                    self.start(runs[item][turn], slice::from_raw_parts_mut(sums.at(item * lines), lines))
                });
            });
            let problems: Vec<&Problem<'_, S>> = started.iter().filter_map(OnceLock::get).collect();
            for diagonal in (0..spans + blocks - 1).take_while(|_| !self.watch.is_stopped()) {
                let spans = (diagonal + 1).saturating_sub(blocks)..spans.min(diagonal + 1);
                let cells = problems
                    .iter()
                    .flat_map(|&problem| spans.clone().map(move |index| (problem, span(index), diagonal - index)));
                let cells: Vec<(_, Range<usize>, _)> =
                    cells.filter(|(problem, chunks, block)| problem.sees(chunks.clone(), *block).is_some()).collect();
                work.pool.run(cells.len(), &|item, scratch: &mut Scratch| {
                    let ((problem, chunks, block), [working]) =
                        (&cells[item], scratch.split([Problem::working_lines(self.call)]));
                    // SAFETY: the cells of a diagonal share no row and no key.
                    unsafe { problem.add_cell(chunks.clone(), *block, working, self.watch) };
                });
            }
            // SAFETY: each gradient of each problem has one writer.
            work.pool.run(3 * problems.len(), &|item, _| unsafe { self.write(problems[item / 3], item % 3) });
            if self.watch.was_stopped() {
                break;
            }
        }
        Ok(())
    }

    unsafe fn start(&self, index: usize, sums: &mut [Line]) -> Problem<'a, S> {
        let [query, key, value] = self.targets.map(|target| target.is_some());
        let mask = self.mask.map(|(storage, layout)| self.call.heads(storage, layout, index));
        // SAFETY: the arrays were checked, and the caller keeps `sums` for as long as the problem.
        unsafe { Problem::start(self.call, self.upstream, index, Wanted { query, key, value, mask }, sums) }
    }

    unsafe fn write(&self, problem: &Problem<'_, S>, input: usize) {
        if let Some(target) = self.targets[input] {
            // SAFETY: no other problem has these rows of the target.
            unsafe { problem.write(input, &target.heads(self.call, problem.index)) };
        }
    }
}
