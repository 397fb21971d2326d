//! What the scheduler asks of a device.

use std::io;

/// The tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// A page of the KV cache: the keys and values of [`PAGE_TOKENS`] tokens, in every layer.
pub type PageId = usize;

/// Consecutive new tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// Their ids; at least one.
    pub tokens: &'a [u32],
    /// The position of the first. The cache already holds the positions before it.
    pub start: usize,
    /// The sequence's pages, in order, as far as its last new token. Those that the new tokens fall in belong to
    /// this chunk alone.
    pub pages: &'a [PageId],
    /// How many tokens, counted from the end, want their output row.
    pub outputs: usize,
}

impl Chunk<'_> {
    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }
}

/// A compiled plan on a device, with its weights, its buffers and its KV cache.
///
/// A token's output depends on the tokens of its sequence up to itself and on nothing else, to the bit: not on the
/// other chunks, the chunking, the pages or the number of threads.
pub trait Backend: Send {
    /// Runs the plan on all `chunks` at once, caches their keys and values, and writes the wanted rows to `output`,
    /// in order. It fails only for want of memory.
    fn step(&mut self, chunks: &[Chunk<'_>], output: &mut [f32]) -> io::Result<()>;

    /// Completes any loading that was put off in order to start sooner.
    fn finish_loading(&mut self);

    /// Overwrites one page with another.
    fn copy_page(&mut self, from: PageId, to: PageId);
}
