//! GGUF's quantised blocks, rearranged into the words of their [`Coding`]. No value changes.

use monojog_ops::Coding;
use monojog_ops::coding::{ByCoding, Groups, Layout, RUN, RUN_WORDS};

/// The bytes in a block, and the weights that it holds.
pub const fn block_size(coding: Coding) -> (usize, usize) {
    match coding {
        Coding::Q4_0 | Coding::IQ4_NL => (18, 32),
        Coding::Q4_1 => (20, 32),
        Coding::Q5_0 => (22, 32),
        Coding::Q5_1 => (24, 32),
        Coding::Q8_0 => (34, 32),
        Coding::IQ4_XS => (136, 256),
        Coding::Q2_K => (84, 256),
        Coding::Q3_K => (110, 256),
        Coding::Q4_K => (144, 256),
        Coding::Q5_K => (176, 256),
        Coding::Q6_K => (210, 256),
        Coding::Rotated4 | Coding::Rotated5 | Coding::Rotated6 | Coding::Rotated8 => (0, 0),
    }
}

/// Fills `words` from one row's `blocks`.
pub fn rearrange(coding: Coding, blocks: &[u8], words: &mut [u32]) {
    coding.dispatch(Rearrange { blocks, words });
}

struct Rearrange<'a> {
    blocks: &'a [u8],
    words: &'a mut [u32],
}

impl ByCoding for Rearrange<'_> {
    type Output = ();

    fn run<const CODING: usize>(self) {
        let (coding, layout) = const { (Coding::ALL[CODING], Coding::ALL[CODING].layout()) };
        let (Some(groups), (bytes, weights)) = (layout.groups, block_size(coding)) else {
            unreachable!("GGUF has no rotated type");
        };
        let mut blocks = self.blocks.chunks_exact(bytes);
        for words in self.words.chunks_exact_mut(layout.words(1)) {
            let (header, runs) = words.split_at_mut(groups.header_words());
            let mut span = Span { layout, groups, header: [0; RUN_WORDS], runs };
            for index in 0..groups.span() / weights {
                match blocks.next() {
                    Some(block) if weights == RUN => span.read_run(coding, index, block),
                    Some(block) => span.read_whole(coding, block),
                    None => span.put_run(index, [0; RUN_WORDS]),
                }
            }
            header.copy_from_slice(&span.header[..groups.header_words()]);
        }
    }
}

/// A span being written.
struct Span<'a> {
    layout: Layout,
    groups: Groups,
    header: [u32; RUN_WORDS],
    runs: &'a mut [u32],
}

/// A byte for each weight of a run.
type Codes = [u32; RUN_WORDS];

const LOW_BITS: u32 = 0x0101_0101;

#[inline(always)]
fn each_word(word: impl Fn(usize) -> u32) -> Codes {
    [word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7)]
}

#[inline(always)]
fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

/// For each of 32 bytes, `count` of its bits from `first` on.
#[inline(always)]
fn bits(bytes: &[u8], first: usize, count: usize) -> Codes {
    let (bytes, mask) = (&bytes[..RUN], LOW_BITS * ((1 << count) - 1));
    each_word(|index| word(bytes, index) >> first & mask)
}

/// The low halves of 16 bytes, then their high halves.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> Codes {
    each_word(|index| word(bytes, index % 4) >> (index / 4 * 4) & 0x0f0f_0f0f)
}

#[inline(always)]
fn join(low: Codes, high: Codes, low_bits: usize) -> Codes {
    each_word(|index| low[index] | high[index] << low_bits)
}

/// The 32 bits of four bytes, one to a byte. The product has a copy of four bits at every seventh.
#[inline(always)]
fn spread_bits(bytes: &[u8]) -> Codes {
    each_word(|index| ((word(bytes, 0) >> (4 * index) & 15) * 0x0020_4081) & LOW_BITS)
}

impl Span<'_> {
    #[inline(always)]
    fn put(&mut self, bit: usize, bits: usize, field: u32) {
        self.header[bit / 32] |= field << (bit % 32);
        if bit % 32 + bits > 32 {
            self.header[bit / 32 + 1] |= field >> (32 - bit % 32);
        }
    }

    /// The f16 of `term` is at the start of `bytes`.
    #[inline(always)]
    fn put_half(&mut self, group: usize, term: usize, bytes: &[u8]) {
        // Types with factors subtract their minimum, where a coding adds it.
        let sign = if term == 1 && self.groups.factor_bits > 0 { 0x8000 } else { 0 };
        self.put(self.groups.half_bit(group, term), 16, (u16::from_le_bytes([bytes[0], bytes[1]]) ^ sign).into());
    }

    #[inline(always)]
    fn put_factor(&mut self, group: usize, term: usize, factor: u8) {
        self.put(self.groups.factor_bit(group, term), self.groups.factor_bits, factor.into());
    }

    #[inline(always)]
    fn put_run(&mut self, run: usize, codes: Codes) {
        self.layout.pack_run(codes, &mut self.runs[run * self.layout.bits..]);
    }

    /// A block of 32 weights: its terms, any fifth bits, and its codes.
    #[inline(always)]
    fn read_run(&mut self, coding: Coding, run: usize, block: &[u8]) {
        for term in 0..self.groups.terms() {
            self.put_half(run, term, &block[2 * term..]);
        }
        let rest = &block[2 * self.groups.terms()..];
        let codes = match coding {
            Coding::Q8_0 => each_word(|index| word(rest, index) ^ 0x8080_8080),
            Coding::Q5_0 | Coding::Q5_1 => join(nibbles(&rest[4..]), spread_bits(rest), 4),
            _ => nibbles(rest),
        };
        self.put_run(run, codes);
    }

    /// A block of 256 weights.
    #[inline(always)]
    fn read_whole(&mut self, coding: Coding, block: &[u8]) {
        let halves = match coding {
            Coding::Q2_K | Coding::Q3_K | Coding::Q6_K => block.len() - 2 * self.groups.terms(),
            _ => 0,
        };
        for term in 0..self.groups.terms() {
            self.put_half(0, term, &block[halves + 2 * term..]);
        }
        for group in 0..self.groups.span() / self.groups.size {
            for term in 0..self.groups.terms() {
                self.put_factor(group, term, factor(coding, block, group, term));
            }
        }
        for run in 0..self.groups.span() / RUN {
            let two_bits = |start: usize| bits(&block[start + run / 4 * RUN..], run % 4 * 2, 2);
            let four_bits = |start: usize| bits(&block[start + run / 2 * RUN..], run % 2 * 4, 4);
            let codes = match coding {
                Coding::Q2_K => two_bits(16),
                Coding::Q3_K => join(two_bits(32), bits(block, run, 1), 2),
                Coding::Q4_K => four_bits(16),
                Coding::Q5_K => join(four_bits(48), bits(&block[16..], run, 1), 4),
                Coding::Q6_K => {
                    join(bits(&block[(run / 4 * 2 + run % 2) * RUN..], run / 2 % 2 * 4, 4), two_bits(128), 4)
                }
                _ => nibbles(&block[8 + run * RUN / 2..]),
            };
            self.put_run(run, codes);
        }
    }
}

/// The factor of one term of one group of a block of 256, as its coding stores it.
#[inline(always)]
fn factor(coding: Coding, block: &[u8], group: usize, term: usize) -> u8 {
    let field = |byte: usize, first: usize, count: usize| block[byte] >> first & ((1 << count) - 1);
    match coding {
        Coding::Q2_K => field(group, 4 * term, 4),
        Coding::Q3_K => field(96 + group % 8, group / 8 * 4, 4) | field(104 + group % 4, group / 4 * 2, 2) << 4,
        Coding::Q4_K | Coding::Q5_K if group < 4 => field(4 + 4 * term + group, 0, 6),
        Coding::Q4_K | Coding::Q5_K => field(8 + group, 4 * term, 4) | field(4 * term + group, 6, 2) << 4,
        Coding::Q6_K => block[192 + group] ^ 0x80,
        _ => field(4 + group / 2, group % 2 * 4, 4) | field(2 + group / 4, group % 4 * 2, 2) << 4,
    }
}
