//! The suite that every back end must pass: accuracy against the f64 reference, and the same bits however the
//! tokens are fed. Each check panics with the name of the case that failed.

mod cases;
mod gradients;
mod onlooker;
mod random_weights;

use std::ops::Range;
use std::sync::Arc;

pub use cases::{Case, cases, training_cases};
pub use gradients::{GradientTrial, check_dropout};
use onlooker::Onlooker;
pub use random_weights::RandomWeights;

use crate::reference::{self, InInt8, Input};
use crate::{BLOCK_TOKENS, Backend, CacheFormat, Chunk, FloatFormat, Formats, PAGE_TOKENS, Page, Source, Stage};

/// The pages that a back end under test must have in each pool.
pub const PAGES: usize = 48;

/// The length of an encoder's input, where there is a decoder too.
const SOURCE_TOKENS: usize = 270;
const SECOND_SEGMENT: usize = 7;

/// The error allowed in any format, in units of f32's last place, relative to the output's root mean square.
const LAST_PLACES: f64 = 4.0;

/// Over an 8-bit cache, attention's weights come from an exponential that is good to 10⁻⁴, and are rounded to 15 bits.
const BYTE_ATTENTION_WEIGHTS: f64 = 1e-4 + 0.5 / 32767.0;

/// The share of the usual allowance that a quantised layer keeps when its operands are the reference's.
const FLIPPED_SHARE: f64 = 0.02;

const WORKS: &str = "the device works, and has the memory";

/// How a back end computes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    /// Coded weights multiply int8 activations, and each sum has one order.
    Cpu,
    /// They multiply activations like any others, and a sum's order depends on the step.
    Gpu,
}

/// The root mean square of `actual - exact` over that of `exact`. It is NaN if either holds one.
pub fn relative_error(actual: impl IntoIterator<Item = f64>, exact: &[f64]) -> f64 {
    let actual: Vec<f64> = actual.into_iter().collect();
    assert_eq!(actual.len(), exact.len(), "the lengths differ");
    let error: f64 = actual.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum();
    (error / exact.iter().map(|x| x * x).sum::<f64>().max(f64::MIN_POSITIVE)).sqrt()
}

/// A case with its weights and the answers that a back end is held to.
pub struct Trial<'a> {
    /// The plan under test.
    pub case: &'a Case,
    /// Its weights.
    pub weights: Arc<RandomWeights>,
    /// Those of the last stage, and of an encoder before it.
    tokens: Vec<u32>,
    source: Vec<u32>,
    exact: Vec<f64>,
    allowed_error: f64,
    arithmetic: Arithmetic,
}

impl<'a> Trial<'a> {
    /// Works out the exact answer, and allows twice the error of storing every tensor in the narrowest format that
    /// the back end keeps activations in.
    pub fn new(case: &'a Case, formats: &Formats, arithmetic: Arithmetic) -> Self {
        let weights = Arc::new(RandomWeights::new(&case.plan, &formats.weights));
        let mut random = fastrand::Rng::with_seed(7);
        let [tokens, source] = [case.tokens, SOURCE_TOKENS]
            .map(|count| (0..count).map(|_| random.u32(..cases::VOCABULARY as u32)).collect::<Vec<_>>());
        let input = Input {
            source: if case.plan.has(Stage::Decoder) { &source } else { &tokens },
            second_segment: SECOND_SEGMENT,
            tokens: &tokens,
        };
        let run =
            |in_int8, round: &dyn Fn(f64) -> f64| reference::run(&case.plan, &*weights, input, in_int8, round).concat();
        let attends = case.plan.attentions().any(|attend| !attend.mask.is_bidirectional());
        let narrowest: FloatFormat = match formats.cache {
            CacheFormat::Float(format) if attends => format,
            _ => formats.activations,
        };
        let in_int8 =
            InInt8 { activations: arithmetic == Arithmetic::Cpu, attention: formats.cache == CacheFormat::Int8 };
        let (mut exact, plain) = (run(InInt8::default(), &|x| x), run(in_int8, &|x| narrowest.round(x)));
        let mut allowed_error = 2.0 * relative_error(plain, &exact);
        if in_int8.activations && formats.weights.iter().any(|format| format.coding().is_some()) && case.depth == 1.0 {
            // One layer is compared on the same quantised operands. All that may differ is the rare number that lies so near
            // halfway between two steps that f32 and f64 round it differently.
            (exact, allowed_error) = (run(in_int8, &|x| x), allowed_error * FLIPPED_SHARE);
        }
        if attends && in_int8.attention {
            allowed_error = allowed_error.max(BYTE_ATTENTION_WEIGHTS);
        }
        let allowed_error = allowed_error.max(LAST_PLACES * f64::from(f32::EPSILON) * case.depth.sqrt());
        Self { case, weights, tokens, source, exact, allowed_error, arithmetic }
    }

    /// Checks one pass over the whole sequence against the reference, and returns it.
    pub fn check_accuracy(&self, backend: &mut dyn Backend) -> Vec<f32> {
        self.encode_source(backend);
        let output = self.feed(backend, &self.tokens, 0..self.tokens.len(), &self.pages(0));
        let error = relative_error(output.iter().map(|&x| x.into()), &self.exact);
        assert!(error <= self.allowed_error, "{}: error {error:e} is over {:e}", self.case.name, self.allowed_error);
        output
    }

    /// Checks that `expected` comes out again in chunks of many sizes, beside another sequence, from copied pages,
    /// with fewer rows wanted, while observed, and with later tokens changed. A GPU must give the same bits for the same call,
    /// and otherwise be as accurate as before.
    pub fn check_same_bits(&self, backend: &mut dyn Backend, expected: &[f32]) {
        let (tokens, width) = (&self.tokens, self.case.plan.output_width());
        let is_same = |output: &[f32], expected: &[f32]| {
            output.iter().map(|x| x.to_bits()).eq(expected.iter().map(|x| x.to_bits()))
        };
        assert!(is_same(&self.check_accuracy(backend), expected), "{}: the same call differs", self.case.name);
        let mut so_far = expected.to_vec();
        let mut check = |how: &str, output: &[f32], positions: Range<usize>| {
            let numbers = positions.start * width..positions.end * width;
            so_far[numbers.clone()].copy_from_slice(output);
            let agrees = match self.arithmetic {
                Arithmetic::Cpu => is_same(output, &expected[numbers]),
                Arithmetic::Gpu => relative_error(so_far.iter().map(|&x| x.into()), &self.exact) <= self.allowed_error,
            };
            assert!(agrees, "{}: positions {positions:?} differ {how}", self.case.name);
        };
        let (pages, mate_pages, copied_pages) = (self.pages(0), self.pages(1), self.pages(2));
        let mate_tokens: Vec<u32> = tokens.iter().rev().copied().collect();

        let onlooker = Onlooker::new(&self.case.plan, tokens.len());
        if !self.case.plan.has(Stage::Decoder) {
            let mate = Chunk { tokens: &mate_tokens[..mate_tokens.len() / 2], outputs: 1, ..Chunk::default() };
            let (outputs, after_outputs) = (3.min(tokens.len() / 2), 4.min(tokens.len() / 2));
            let own = Chunk { tokens, outputs, after_outputs, observer: Some(&onlooker), ..Chunk::default() };
            return check("beside another input", &self.step(backend, &[mate, own])[width..], own.output_positions());
        }
        let (mut start, mut sizes) = (0, [2, 3, 1, 1, 7, 13, 1, 32, 5, 70, 1, 4].into_iter().cycle());
        while start < tokens.len() {
            let end = tokens.len().min(start + sizes.next().unwrap_or(1));
            let outputs = if end % 3 == 0 { 1 } else { end - start };
            let mate = Chunk {
                tokens: &mate_tokens[start..end],
                start,
                pages: &mate_pages,
                outputs: end % 2,
                ..Chunk::default()
            };
            // Whatever no window reaches is gone.
            let (mut pages, reach) = (pages.clone(), self.case.plan.window().unwrap_or(usize::MAX));
            let gone = (start + 1).saturating_sub(reach) / BLOCK_TOKENS * BLOCK_TOKENS / PAGE_TOKENS;
            pages[..gone].iter_mut().for_each(|page| page.window = None);
            let observer = (end % 2 == 0).then_some(&onlooker as _);
            let own =
                Chunk { tokens: &tokens[start..end], start, pages: &pages, outputs, observer, ..Chunk::default() };
            let output = self.step(backend, &[mate, own]);
            check("in chunks beside another sequence", &output[mate.outputs * width..], end - outputs..end);
            start = end;
        }

        let last = tokens.len() - 1;
        for (index, (&from, &to)) in pages.iter().zip(&copied_pages).enumerate() {
            let copied = match index % 2 {
                0 => backend.read_page(from).and_then(|bytes| backend.write_page(to, &bytes)),
                _ => backend.copy_page(from, to),
            };
            copied.expect(WORKS);
        }
        check("alone on copied pages", &self.feed(backend, tokens, last..last + 1, &copied_pages), last..last + 1);

        let kept = tokens.len() / 2 + 1;
        let changed = [&tokens[..kept], &mate_tokens[kept..]].concat();
        check("when later tokens change", &self.feed(backend, &changed, 0..last + 1, &pages)[..kept * width], 0..kept);
    }

    /// One of three page tables, interleaved and descending so that no page follows its neighbour in memory.
    fn pages(&self, table: usize) -> Vec<Page> {
        let page = |index: usize| Page { full: PAGES - 1 - table - 3 * index, window: Some(table + 3 * index) };
        (0..self.tokens.len().div_ceil(PAGE_TOKENS)).map(page).collect()
    }

    fn source_pages(&self) -> Vec<Page> {
        (0..SOURCE_TOKENS.div_ceil(PAGE_TOKENS)).map(|full| Page { full, window: None }).collect()
    }

    fn encode_source(&self, backend: &mut dyn Backend) {
        if self.case.plan.has(Stage::Encoder) && self.case.plan.has(Stage::Decoder) {
            let chunk = Chunk {
                tokens: &self.source,
                pages: &self.source_pages(),
                second_segment: SECOND_SEGMENT,
                ..Chunk::default()
            };
            backend.step(Stage::Encoder, &[chunk], &mut []).expect(WORKS);
        }
    }

    fn feed(&self, backend: &mut dyn Backend, tokens: &[u32], positions: Range<usize>, pages: &[Page]) -> Vec<f32> {
        let (start, outputs) = (positions.start, positions.len());
        self.step(backend, &[Chunk { tokens: &tokens[positions], start, pages, outputs, ..Chunk::default() }])
    }

    /// Runs the last stage, on `chunks` that get here what they all have in common.
    fn step(&self, backend: &mut dyn Backend, chunks: &[Chunk<'_>]) -> Vec<f32> {
        let (plan, pages) = (&self.case.plan, self.source_pages());
        let (source, is_long) = (
            Source { pages: &pages, tokens: SOURCE_TOKENS },
            plan.longest_short().is_some_and(|most| self.tokens.len() > most),
        );
        let chunks: Vec<_> =
            chunks.iter().map(|&chunk| Chunk { source, is_long, second_segment: SECOND_SEGMENT, ..chunk }).collect();
        let rows: usize = chunks.iter().map(|chunk| chunk.outputs).sum();
        let mut output = vec![f32::NAN; rows * plan.output_width()];
        backend.step(plan.last_stage(), &chunks, &mut output).expect(WORKS);
        output
    }
}

#[cfg(test)]
mod tests {
    use super::relative_error;

    #[test]
    fn a_nan_on_either_side_is_within_no_bound() {
        assert!(relative_error([f64::NAN, 1.0], &[1.0, 1.0]).is_nan());
        assert!(relative_error([1.0, 1.0], &[f64::NAN, 1.0]).is_nan());
        assert_eq!(relative_error([3.0, 5.0], &[3.0, 4.0]), 0.2);
    }
}
