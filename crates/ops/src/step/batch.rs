//! A step's tokens as rows.
//!
//! Those that want an output come first, then those that are only observed. So whatever feeds no key or value can run
//! on a prefix of the rows.

use crate::{Chunk, Index, Observer, PAGE_TOKENS, Stage};

use super::{Instruction, Kernel, Program};

/// Panics unless `chunks` can be one step.
pub fn check(stage: Stage, chunks: &[Chunk<'_>]) {
    let mut written = Vec::new();
    for chunk in chunks {
        let fits = !chunk.tokens.is_empty() && chunk.outputs + chunk.after_outputs <= chunk.tokens.len();
        assert!(fits, "a chunk has tokens for its outputs");
        assert!(stage == Stage::Decoder || chunk.start == 0, "an encoder's input is never split");
        if stage == Stage::Decoder || !chunk.pages.is_empty() {
            for page in &chunk.pages[chunk.start / PAGE_TOKENS..chunk.end().div_ceil(PAGE_TOKENS)] {
                written.extend([(0, page.full)].into_iter().chain(page.window.map(|place| (1, place))));
            }
        }
    }
    written.sort_unstable();
    assert!(written.is_sorted_by(|a, b| a < b), "two chunks write to one page");
}

/// A chunk, and the row of the step that each of its tokens has.
pub struct Sequence<'a> {
    pub chunk: Chunk<'a>,
    pub rows: Vec<usize>,
}

impl Sequence<'_> {
    pub fn row(&self, position: usize) -> usize {
        self.rows[position - self.chunk.start]
    }
}

pub struct Batch<'a> {
    pub sequences: Vec<Sequence<'a>>,
    /// By row.
    pub positions: Vec<usize>,

    pub are_long: Vec<bool>,
    pub outputs: usize,
    pub only_observed: usize,
}

impl<'a> Batch<'a> {
    pub fn new(chunks: &[Chunk<'a>]) -> Self {
        let sequences = chunks.iter().map(|&chunk| Sequence { chunk, rows: vec![0; chunk.tokens.len()] }).collect();
        let (positions, are_long) = Default::default();
        let mut batch = Self { sequences, positions, are_long, outputs: 0, only_observed: 0 };
        let wants_output = |chunk: &Chunk<'_>, position: usize| chunk.output_positions().contains(&position);
        let is_observed = |chunk: &Chunk<'_>, position: usize| chunk.observed().binary_search(&position).is_ok();
        batch.outputs = batch.add_rows(wants_output);
        batch.only_observed =
            batch.add_rows(|chunk, position| !wants_output(chunk, position) && is_observed(chunk, position));
        batch.add_rows(|chunk, position| !wants_output(chunk, position) && !is_observed(chunk, position));
        batch
    }

    /// For each row, the entry of a table that `index` picks.
    pub fn entries(&self, index: Index) -> Vec<usize> {
        let mut entries = vec![0; self.positions.len()];
        for Sequence { chunk, rows } in &self.sequences {
            rows.iter()
                .zip(index.rows(chunk.tokens, chunk.start, chunk.second_segment))
                .for_each(|(&row, entry)| entries[row] = entry);
        }
        entries
    }

    /// The sequences that have an observed row, each with its observer.
    pub fn observers(&self) -> impl Iterator<Item = (&Sequence<'a>, &'a dyn Observer)> {
        let observed = self.sequences.iter().filter(|sequence| !sequence.chunk.observed().is_empty());
        observed.filter_map(|sequence| Some((sequence, sequence.chunk.observer?)))
    }

    /// Each kernel of `program`, with how many of the first rows it runs on and whether it comes before the end of what is observed.
    /// Observed rows go through the end of the plan only as far as anyone looks, and never into the output.
    pub fn schedule<'p>(&self, program: &'p Program) -> impl Iterator<Item = (&'p Kernel, usize, bool)> {
        let last_observed = program.instructions.iter().rposition(|instruction| self.observes(&instruction.kernel));
        program.instructions.iter().enumerate().map(move |(index, Instruction { kernel, outputs_only })| {
            let is_observed = Some(index) <= last_observed;
            let rows = match outputs_only {
                true if is_observed && !kernel.outputs().contains(&program.output) => self.outputs + self.only_observed,
                true => self.outputs,
                false => self.positions.len(),
            };
            (kernel, rows, is_observed)
        })
    }

    /// Whether anyone wants to see what `kernel` does.
    fn observes(&self, kernel: &Kernel) -> bool {
        self.observers().any(|(_, observer)| {
            matches!(*kernel, Kernel::Attend { layer, .. } if !observer.heads(layer).is_empty())
                || kernel.outputs().iter().any(|value| observer.values().contains(value))
        })
    }

    /// Gives the next rows to the tokens that `belongs` picks, and counts them.
    fn add_rows(&mut self, belongs: impl Fn(&Chunk<'_>, usize) -> bool) -> usize {
        let before = self.positions.len();
        for Sequence { chunk, rows } in &mut self.sequences {
            for (position, row) in (chunk.start..).zip(rows) {
                if belongs(chunk, position) {
                    *row = self.positions.len();

                    self.positions.push(position);

                    self.are_long.push(chunk.is_long);
                }
            }
        }
        self.positions.len() - before
    }
}
