//! What the scheduler asks of a device.

use std::io;

use crate::{Mask, Stage, Value};

/// The tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// A sliding window lets go of its tokens in blocks of this many, counted from the start of the sequence.
pub const BLOCK_TOKENS: usize = 4 * PAGE_TOKENS;

/// A page of the KV cache: the keys and values of [`PAGE_TOKENS`] tokens. Its two parts are places in separate pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    /// For the layers that see every token.
    pub full: usize,
    /// For those with a sliding window, as long as one reaches its block.
    pub window: Option<usize>,
}

/// What an encoder has made of its input, for the decoder to attend to.
#[derive(Clone, Copy, Default)]
pub struct Source<'a> {
    /// The pages that the encoder's step wrote.
    pub pages: &'a [Page],
    /// The length of the input.
    pub tokens: usize,
}

/// Is shown what happens at some positions of a sequence. Being observed changes no result. Any thread may make the
/// calls. Weights come in any order, and a value's rows in the order of their positions.
pub trait Observer: Send + Sync {
    /// The positions that it wants to see, ascending.
    fn positions(&self) -> &[usize];

    /// The query heads that it wants to see of attention operation `layer`.
    fn heads(&self, layer: usize) -> &[usize];

    /// The values that it wants to see. Each must be [observable](crate::Plan::is_observable).
    fn values(&self) -> &[Value];

    /// One query's weights on the keys from the first to the last that it sees.
    fn see_weights(&self, layer: usize, head: usize, position: usize, weights: &[f32]);

    /// One position's row of a value.
    fn see_value(&self, value: Value, position: usize, row: &[f32]);
}

/// Consecutive new tokens of one sequence. For an encoder, they are its whole input.
#[derive(Clone, Copy, Default)]
pub struct Chunk<'a> {
    /// Their ids; at least one.
    pub tokens: &'a [u32],
    /// The position of the first. The cache already holds the positions before it.
    pub start: usize,
    /// The sequence's pages, in order, as far as its last new token. Those that the new tokens fall in belong to
    /// this chunk alone. An encoder writes to them the keys and values that its decoder attends to, if there are any.
    pub pages: &'a [Page],
    /// How many tokens, counted from the end, want their output row.
    pub outputs: usize,
    /// That count starts so many tokens before the end.
    pub after_outputs: usize,
    /// How many of the last tokens are of the second text of a pair.
    pub second_segment: usize,
    /// Whether the whole sequence is [long](crate::Rope::with_long).
    pub is_long: bool,
    /// What cross-attention sees.
    pub source: Source<'a>,
    /// Who looks on, if anyone.
    pub observer: Option<&'a dyn Observer>,
}

impl<'a> Chunk<'a> {
    /// The pages that its queries attend to under `mask`, and the tokens in them.
    #[inline]
    pub fn seen(&self, mask: Mask) -> (&'a [Page], usize) {
        if mask == Mask::Cross { (self.source.pages, self.source.tokens) } else { (self.pages, self.end()) }
    }

    /// The positions among its tokens that are observed.
    pub fn observed(&self) -> &'a [usize] {
        let all = self.observer.map_or(&[][..], Observer::positions);
        &all[all.partition_point(|&position| position < self.start)
            ..all.partition_point(|&position| position < self.end())]
    }
    /// The positions that want their output row.
    pub fn output_positions(&self) -> std::ops::Range<usize> {
        self.end() - self.after_outputs - self.outputs..self.end() - self.after_outputs
    }

    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }
}

/// Counts of what a back end has asked of a device.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[allow(missing_docs, reason = "the names say what is counted")]
pub struct Traffic {
    pub launches: usize,
    pub uploads: usize,
    pub uploaded_bytes: usize,
    pub readbacks: usize,
    pub read_back_bytes: usize,
    /// Of matrices and of the KV cache, by kernels.
    pub read_bytes: usize,
}

impl Traffic {
    /// The mean of so many `steps` that followed `before`.
    pub fn per_step(self, before: Self, steps: usize) -> Self {
        macro_rules! means {
            ($($count:ident)*) => { Self { $($count: (self.$count - before.$count) / steps.max(1)),* } };
        }
        means!(launches uploads uploaded_bytes readbacks read_back_bytes read_bytes)
    }
}

/// A compiled plan on a device, with its weights, its buffers and its KV cache.
///
/// A token's output depends on the tokens that it can see and on nothing else, to the bit: not on the
/// other chunks, the chunking, the pages or the number of threads. On a GPU, only an identical call need give the same bits.
pub trait Backend: Send {
    /// Runs one `stage` of the plan on all `chunks` at once, caches their keys and values, and writes the wanted rows to
    /// `output`, in order. Only the last stage has any. It fails only for want of memory, or if its device does.
    fn step(&mut self, stage: Stage, chunks: &[Chunk<'_>], output: &mut [f32]) -> io::Result<()>;

    /// Completes any loading that was put off in order to start sooner.
    fn finish_loading(&mut self) {}

    /// Overwrites one page with another.
    fn copy_page(&mut self, from: Page, to: Page) -> io::Result<()>;

    /// The bytes of a page. They mean the same only to a back end that gives the same bits.
    fn read_page(&self, page: Page) -> io::Result<Vec<u8>>;

    /// Overwrites a page with what [`read_page`](Self::read_page) gave.
    fn write_page(&mut self, page: Page, bytes: &[u8]) -> io::Result<()>;

    /// What it has asked of its device so far, if that is not the processor itself.
    fn traffic(&self) -> Option<Traffic> {
        None
    }
}
