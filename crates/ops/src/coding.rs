//! How a row of quantised weights is held in 32-bit words.
//!
//! Every coding stands for one unsigned byte for each weight, which is what integer products multiply. The bytes of a
//! *run* of 32 would fill eight words. Narrower codes fill as many words as they have bits: see [`Plane`].
//!
//! - A *rotated* row is its runs, then one f32 scale: weight = scale × (byte − 128). The weights have been through the
//!   [rotation](crate::quant), and byte `p` of each 64 holds number `p % 4 × 16 + p / 4`.
//! - A *grouped* row is a series of spans, each a header and then its runs. The header gives each group of 16 or 32 a
//!   scale, and perhaps a minimum. These hold GGUF's block types without changing a value.

use std::fmt;
use std::str::FromStr;

use half::f16;

/// The weights in a run.
pub const RUN: usize = 32;
/// The words that the bytes of a run fill.
pub const RUN_WORDS: usize = RUN / 4;
/// The byte that stands for zero in a rotated row.
pub const ROTATED_ZERO: u8 = 128;

/// The levels that lose least on normally distributed numbers (Lloyd and Max), with the outermost at ±127.
const NORMAL_4: [u8; 32] = levels(&[-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127]);
const NORMAL_5: [u8; 32] = levels(&[
    -127, -105, -90, -79, -70, -62, -54, -47, -41, -35, -29, -24, -18, -13, -8, -3, 3, 8, 13, 18, 24, 29, 35, 41, 47,
    54, 62, 70, 79, 90, 105, 127,
]);
/// The levels of GGUF's IQ4 types.
const IQ4: [u8; 32] = levels(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);

const fn levels(signed: &[i8]) -> [u8; 32] {
    let (mut bytes, mut code) = ([0; 32], 0);
    while code < signed.len() {
        bytes[code] = ROTATED_ZERO.wrapping_add_signed(signed[code]);
        code += 1;
    }
    bytes
}

/// The byte that a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The code itself.
    Plain,
    /// The code in the byte's high bits, with the bit below them set.
    Spread,
    /// Its entry in this table.
    Table(&'static [u8; 32]),
}

/// The scales of a grouped row.
///
/// A span's header is a string of bits, from the low end of its first word. Without factors it is an f16 for each *term*
/// of each group. With them it is an f16 for each term, then a factor on it for each term of each group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Groups {
    /// The weights in a group.
    pub size: usize,
    /// The bits in a factor, or 0.
    pub factor_bits: usize,
    /// With one, weight = scale × (byte − zero), and factors are stored plus half their range. Without, there is a
    /// second term, and weight = scale × byte + minimum.
    pub zero: Option<u8>,
}

impl Groups {
    /// The weights in a span.
    pub const fn span(self) -> usize {
        if self.factor_bits == 0 { 64 } else { 256 }
    }

    /// The numbers that each group has: a scale, and perhaps a minimum.
    pub const fn terms(self) -> usize {
        if self.zero.is_some() { 1 } else { 2 }
    }

    /// The first bit of the f16 of one term of one group.
    pub const fn half_bit(self, group: usize, term: usize) -> usize {
        16 * if self.factor_bits == 0 { group * self.terms() + term } else { term }
    }

    /// The first bit of its factor.
    pub const fn factor_bit(self, group: usize, term: usize) -> usize {
        16 * self.terms() + (group * self.terms() + term) * self.factor_bits
    }

    /// The stored factor that stands for 0.
    pub const fn factor_zero(self) -> u32 {
        if self.zero.is_some() { (1 << self.factor_bits) / 2 } else { 0 }
    }

    /// The words in a header.
    pub const fn header_words(self) -> usize {
        let groups = self.span() / self.size;
        if self.factor_bits == 0 { self.half_bit(groups, 0) } else { self.factor_bit(groups, 0) }.div_ceil(32)
    }

    #[inline(always)]
    fn term(self, header: &[u32], group: usize, term: usize) -> f32 {
        let field = |bit: usize, bits: usize| {
            let pair = u64::from(header[bit / 32]) | u64::from(header[(bit + bits - 1) / 32]) << 32;
            (pair >> (bit % 32)) as u32 & ((1 << bits) - 1)
        };
        let half = f16::from_bits(field(self.half_bit(group, term), 16) as u16).to_f32_const();
        match self.factor_bits {
            0 => half,
            bits => half * (field(self.factor_bit(group, term), bits) as f32 - self.factor_zero() as f32),
        }
    }
}

/// Some of the bits of each code of a run. It fills `bits` words, and word `j` of the run's bytes is in its word
/// `j % bits`, shifted up by `j / bits × bits`.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    /// How many bits, which may be none.
    pub bits: usize,
    /// The lowest of them, which is also the plane's first word in the run.
    pub first: usize,
}

impl Plane {
    /// The word of the run that holds this plane's part of word `index` of the bytes, and the shift there.
    #[inline(always)]
    pub const fn place(self, index: usize) -> (usize, usize) {
        (self.first + index % self.bits, index / self.bits * self.bits)
    }

    #[inline(always)]
    fn pack(self, codes: &[u32; RUN_WORDS], run: &mut [u32]) {
        for (word, packed) in run[self.first..][..self.bits].iter_mut().enumerate() {
            let mut all = 0;
            for part in 0..RUN_WORDS / self.bits {
                all |= (codes[part * self.bits + word] >> self.first & self.mask()) << (part * self.bits);
            }
            *packed = all;
        }
    }

    /// The low `bits` of each byte.
    #[inline(always)]
    pub const fn mask(self) -> u32 {
        0x0101_0101 * ((1 << self.bits) - 1)
    }
}

/// What a coding consists of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The bits in a code.
    pub bits: usize,
    /// What each code stands for.
    pub levels: Levels,
    /// `None` for a rotated row.
    pub groups: Option<Groups>,
}

impl Layout {
    /// The low bits of the codes, and the rest.
    #[inline(always)]
    pub const fn planes(self) -> [Plane; 2] {
        let low = 1 << self.bits.ilog2();
        [Plane { bits: low, first: 0 }, Plane { bits: self.bits - low, first: low }]
    }

    /// Rows are padded to a multiple of this many weights.
    pub const fn span(self) -> usize {
        match self.groups {
            Some(groups) => groups.span(),
            None => crate::quant::SHORT_GROUP,
        }
    }

    /// The words before a span's runs.
    pub const fn header_words(self) -> usize {
        match self.groups {
            Some(groups) => groups.header_words(),
            None => 0,
        }
    }

    /// The words in the spans that hold the first `weights` weights.
    pub const fn words(self, weights: usize) -> usize {
        weights.div_ceil(self.span()) * (self.header_words() + self.span() / RUN * self.bits)
    }

    /// The words in a row of `width` weights.
    pub const fn row_words(self, width: usize) -> usize {
        self.words(width) + self.groups.is_none() as usize
    }

    /// The byte that `code` stands for.
    #[inline(always)]
    pub const fn level(self, code: u8) -> u8 {
        match self.levels {
            Levels::Plain => code,
            Levels::Spread => (2 * code + 1) << (7 - self.bits),
            Levels::Table(table) => table[code as usize % 32],
        }
    }

    /// Writes the `bits` words of a run, whose `codes` are a byte each.
    #[inline(always)]
    pub fn pack_run(self, codes: [u32; RUN_WORDS], words: &mut [u32]) {
        let [low, high] = self.planes();
        low.pack(&codes, words);
        high.pack(&codes, words);
    }

    /// The codes of the run at the start of `words`, a byte each.
    #[inline(always)]
    pub fn run_codes(self, words: &[u32]) -> [u32; RUN_WORDS] {
        let mut codes = [0_u32; RUN_WORDS];
        for plane in self.planes().into_iter().filter(|plane| plane.bits > 0) {
            for (index, four) in codes.iter_mut().enumerate() {
                let (word, shift) = plane.place(index);
                *four |= (words[word] >> shift & plane.mask()) << plane.first;
            }
        }
        codes
    }

    #[inline(always)]
    fn decode(self, words: &[u32], numbers: &mut [f32]) {
        for (span, numbers) in words.chunks_exact(self.words(1)).zip(numbers.chunks_exact_mut(self.span())) {
            let (header, runs) = span.split_at(self.header_words());
            for (run, codes) in runs.chunks_exact(self.bits).enumerate() {
                let bytes = bytemuck::must_cast::<_, [u8; RUN]>(self.run_codes(codes).map(u32::to_le))
                    .map(|code| self.level(code));
                let Some(groups) = self.groups else {
                    let scale = f32::from_bits(words[words.len() - 1]);
                    for (place, byte) in (run * RUN..).zip(bytes) {
                        numbers[place % 4 * 16 + place / 4] = scale * (f32::from(byte) - f32::from(ROTATED_ZERO));
                    }
                    continue;
                };
                for (group, bytes) in (run * RUN / groups.size..).zip(bytes.chunks_exact(groups.size)) {
                    let (scale, zero) = (groups.term(header, group, 0), f32::from(groups.zero.unwrap_or(0)));
                    let minimum = if groups.zero.is_some() { 0.0 } else { groups.term(header, group, 1) };
                    for (number, &byte) in numbers[group * groups.size..].iter_mut().zip(bytes) {
                        *number = scale * (f32::from(byte) - zero) + minimum;
                    }
                }
            }
        }
    }
}

const fn rotated(bits: usize, levels: Levels) -> Layout {
    Layout { bits, levels, groups: None }
}

const fn grouped(bits: usize, levels: Levels, size: usize, factor_bits: usize, zero: Option<u8>) -> Layout {
    Layout { bits, levels, groups: Some(Groups { size, factor_bits, zero }) }
}

/// Work that is compiled once for each coding, with its layout as a constant.
pub trait ByCoding {
    /// What it gives.
    type Output;

    /// Does it for `Coding::ALL[CODING]`.
    fn run<const CODING: usize>(self) -> Self::Output;
}

macro_rules! codings {
    ($($variant:ident $name:literal $layout:expr;)*) => {
        /// A way to hold a row of quantised weights. The grouped ones have the names of the GGUF types that they hold.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types, missing_docs, reason = "the names are GGUF's")]
        pub enum Coding { $($variant),* }

        impl Coding {
            /// Every coding, in the order of its discriminant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name, in messages and in saved models.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// What it consists of.
            #[inline(always)]
            pub const fn layout(self) -> Layout {
                match self { $(Self::$variant => $layout),* }
            }

            /// Does `work` for this coding.
            #[inline(always)]
            pub fn dispatch<Work: ByCoding>(self, work: Work) -> Work::Output {
                match self { $(Self::$variant => work.run::<{ Self::$variant as usize }>()),* }
            }
        }
    };
}

codings! {
    Rotated4 "rotated4" rotated(4, Levels::Table(&NORMAL_4));
    Rotated5 "rotated5" rotated(5, Levels::Table(&NORMAL_5));
    Rotated6 "rotated6" rotated(6, Levels::Spread);
    Rotated8 "rotated8" rotated(8, Levels::Plain);
    Q4_0 "Q4_0" grouped(4, Levels::Plain, 32, 0, Some(8));
    Q4_1 "Q4_1" grouped(4, Levels::Plain, 32, 0, None);
    Q5_0 "Q5_0" grouped(5, Levels::Plain, 32, 0, Some(16));
    Q5_1 "Q5_1" grouped(5, Levels::Plain, 32, 0, None);
    Q8_0 "Q8_0" grouped(8, Levels::Plain, 32, 0, Some(128));
    IQ4_NL "IQ4_NL" grouped(4, Levels::Table(&IQ4), 32, 0, Some(128));
    IQ4_XS "IQ4_XS" grouped(4, Levels::Table(&IQ4), 32, 6, Some(128));
    Q2_K "Q2_K" grouped(2, Levels::Plain, 16, 4, None);
    Q3_K "Q3_K" grouped(3, Levels::Plain, 16, 6, Some(4));
    Q4_K "Q4_K" grouped(4, Levels::Plain, 32, 6, None);
    Q5_K "Q5_K" grouped(5, Levels::Plain, 32, 6, None);
    Q6_K "Q6_K" grouped(6, Levels::Plain, 16, 8, Some(32));
}

impl Coding {
    /// Whether its rows are rotated, and have one scale.
    #[inline(always)]
    pub const fn is_rotated(self) -> bool {
        self.layout().groups.is_none()
    }

    /// The weights that a row's `words` hold, with their padding. Those of a rotated row stay rotated.
    pub fn decode(self, words: &[u32], numbers: &mut [f32]) {
        struct Decode<'a>(&'a [u32], &'a mut [f32]);
        impl ByCoding for Decode<'_> {
            type Output = ();

            fn run<const CODING: usize>(self) {
                const { Coding::ALL[CODING].layout() }.decode(self.0, self.1);
            }
        }
        self.dispatch(Decode(words, numbers));
    }
}

impl fmt::Display for Coding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Coding {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        Self::ALL.iter().copied().find(|coding| coding.name() == name).ok_or(())
    }
}
