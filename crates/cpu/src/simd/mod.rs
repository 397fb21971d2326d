//! The vector primitives that an instruction set supplies.
//!
//! A vector has 16 lanes everywhere: one AVX-512 register, two of AVX2, four of NEON, or an array. So layouts and orders of
//! summation are written once.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use monojog_ops::FloatFormat;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The 32-bit words in a vector.
pub const LANES: usize = 16;

/// A word of two i16 ones.
#[cfg(target_arch = "x86_64")]
const ONES: f32 = f32::from_bits(0x1_0001);

/// One vector in memory, and one cache line.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LANES]);

/// Which weights an instruction set can multiply by signed bytes.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "no architecture has all three")]
pub enum ByteDot {
    /// Any unsigned bytes.
    Mixed,
    /// Signed ones, so others are [centred](Simd::centre_bytes) first.
    Signed,
    /// Those below 128, since it adds each two products in 16 bits. Others are widened to i16.
    Small,
}

/// An instruction set. Holding a value proves that the processor has it.
///
/// Vector code must be inlined into a call of [`enter`](Self::enter): mark every function and closure between the
/// two `#[inline(always)]`, or each primitive becomes a call.
pub trait Simd: Copy + Send + Sync + 'static {
    /// 16 words: f32 numbers, or pairs of 16-bit numbers.
    type Vector: Copy;

    /// The most rows in a tile of a matrix product.
    const TILE_ROWS: usize;
    /// The vectors of sums that fit in registers beside a tile's operands.
    const ACCUMULATORS: usize;
    /// The most panels in a tile, where each one's weights must be in registers.
    const WIDEST_TILE: usize = usize::MAX;
    /// What [`Simd::dot_bytes`] takes.
    const BYTE_DOT: ByteDot;
    /// Whether it has [`Simd::dot_byte_squares`].
    const HAS_BYTE_SQUARES: bool = false;

    /// Runs `body`, compiled for this instruction set.
    fn enter<T>(self, body: impl FnOnce() -> T) -> T;

    fn splat(self, number: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// a·b + c.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The larger, or `b` if either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The smaller, or `b` if either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The nearest integer, for numbers below 2²².
    fn round(self, a: Self::Vector) -> Self::Vector;
    /// What a number below 2²² has above the next integer down: finite at -∞, and NaN at NaN.
    fn fraction(self, a: Self::Vector) -> Self::Vector;
    /// a·2ⁿ for `a` near 1, with `n` rounded down. It may give 0 in place of a subnormal.
    fn scale(self, a: Self::Vector, n: Self::Vector) -> Self::Vector;
    /// Lane `i` of `set` where bit `i` of `mask` is set, else of `clear`.
    fn select(self, mask: u16, set: Self::Vector, clear: Self::Vector) -> Self::Vector;
    /// Bit `i` is set where lane `i` of the two is equal.
    fn equal(self, a: Self::Vector, b: Self::Vector) -> u16;
    /// The even lanes of `a` and then `b`, and their odd lanes.
    fn deinterleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    fn sum_lanes(self, a: Self::Vector) -> f32;
    fn max_lanes(self, a: Self::Vector) -> f32;
    fn transpose(self, square: &mut [Self::Vector; LANES]);

    /// 16 bf16 numbers as f32.
    fn widen_bf16(self, numbers: [u16; LANES]) -> Self::Vector;
    /// 16 f16 numbers as f32.
    fn widen_f16(self, numbers: [u16; LANES]) -> Self::Vector;
    /// 32 numbers rounded to bf16, in order.
    fn narrow_bf16(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;
    /// 32 numbers rounded to f16, in order.
    fn narrow_f16(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;
    /// Words that hold `even` rounded to bf16 in their low halves, and `odd` in their high halves.
    fn pair_bf16(self, even: Self::Vector, odd: Self::Vector) -> Self::Vector;
    /// The 32 halves of words in `even`, each followed by its partner in `odd`.
    fn interleave_halves(self, even: Self::Vector, odd: Self::Vector) -> [Self::Vector; 2];

    /// Words whose byte `i` is the low byte of the whole number in `vectors[i]`.
    fn pack_bytes(self, vectors: [Self::Vector; 4]) -> Self::Vector;
    /// The i32 `sum` plus the four products of each word of `weights` with the signed bytes of `word`, of which none is -128.
    fn dot_bytes(self, weights: Self::Vector, word: f32, sum: Self::Vector) -> Self::Vector;
    /// The even or the `odd` signed bytes, as i16.
    fn widen_bytes(self, bytes: Self::Vector, odd: bool) -> Self::Vector;
    /// The i32 `sum` plus the two products of each word's i16.
    fn dot_halves(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// Words that hold the nearest i32, for numbers within its range.
    fn to_integers(self, numbers: Self::Vector) -> Self::Vector;
    /// Words that hold i32, as f32.
    fn integers_to_f32(self, words: Self::Vector) -> Self::Vector;

    /// Each word, moved down by fewer than 32 `bits`.
    fn shift_right(self, words: Self::Vector, bits: usize) -> Self::Vector;
    /// Each word, moved up by fewer than 32 `bits`.
    fn shift_left(self, words: Self::Vector, bits: usize) -> Self::Vector;
    fn and(self, words: Self::Vector, mask: u32) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The entry of `table` for each byte of `codes`, which have 4 or 5 `bits`.
    fn look_up(self, table: &[u8; 32], bits: usize, codes: Self::Vector) -> Self::Vector;
    /// The f16 in the low half of each word, as f32.
    fn even_f16(self, pairs: Self::Vector) -> Self::Vector;

    /// `sum` plus `weights` times one `word`: a number, or if they are `PAIRS`, two of bf16.
    #[cfg_attr(optimised, inline(always))]
    fn multiply_word<const PAIRS: bool>(self, weights: Self::Vector, word: f32, sum: Self::Vector) -> Self::Vector {
        if PAIRS { self.dot_bf16(weights, self.splat(word), sum) } else { self.mul_add(weights, self.splat(word), sum) }
    }

    /// Unsigned bytes as signed ones that are 128 less.
    #[cfg_attr(optimised, inline(always))]
    fn centre_bytes(self, _bytes: Self::Vector) -> Self::Vector {
        unreachable!("only a level with signed products centres bytes")
    }

    /// The odd unsigned bytes, as i16.
    #[cfg_attr(optimised, inline(always))]
    fn odd_bytes(self, bytes: Self::Vector) -> Self::Vector {
        self.and(self.shift_right(bytes, 8), 0x00ff_00ff)
    }

    /// As [`dot_bytes`](Self::dot_bytes) for weights below 16, into a sum of at most eight calls that is of use only to
    /// [`total_nibbles`](Self::total_nibbles).
    #[cfg_attr(optimised, inline(always))]
    fn dot_nibbles(self, weights: Self::Vector, word: f32, sum: Self::Vector) -> Self::Vector {
        self.dot_bytes(weights, word, sum)
    }

    /// Such a sum, as i32.
    #[cfg_attr(optimised, inline(always))]
    fn total_nibbles(self, sum: Self::Vector) -> Self::Vector {
        sum
    }

    /// As [`dot_bytes`](Self::dot_bytes) for two words of two rows, and for the first or the second `half` of the outputs. The lanes of
    /// `sum` are the two rows' in turn.
    #[cfg_attr(optimised, inline(always))]
    fn dot_byte_squares(
        self,
        _weights: [Self::Vector; 2],
        _half: usize,
        _words: [[f32; 2]; 2],
        _sum: Self::Vector,
    ) -> Self::Vector {
        unreachable!("the level has no such instruction")
    }

    /// The bf16 in the low half of each word, as f32.
    #[cfg_attr(optimised, inline(always))]
    fn even_bf16(self, pairs: Self::Vector) -> Self::Vector {
        self.shift_left(pairs, 16)
    }

    /// The bf16 in the high half of each word, as f32.
    #[cfg_attr(optimised, inline(always))]
    fn odd_bf16(self, pairs: Self::Vector) -> Self::Vector {
        self.and(pairs, 0xffff_0000)
    }

    /// Bit `i` is set where byte `i` is not zero.
    #[cfg_attr(optimised, inline(always))]
    fn nonzero_bytes(self, bytes: [u8; LANES]) -> u16 {
        let mut line = Line::default();
        for (number, byte) in line.0.iter_mut().zip(bytes) {
            *number = byte.into();
        }
        !self.equal(self.read(&line), self.zero())
    }

    /// `sum` plus the two products of each pair of bf16 numbers.
    #[cfg_attr(optimised, inline(always))]
    fn dot_bf16(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        dot_bf16_by_halves(self, a, b, sum)
    }

    #[cfg_attr(optimised, inline(always))]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    /// # Safety
    /// 64 bytes must be readable at `from`, which need not be aligned.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn load<T>(self, from: *const T) -> Self::Vector {
        const { assert!(size_of::<Self::Vector>() == size_of::<Line>()) };
        // SAFETY: the caller vouches for the bytes, and any bytes are a vector.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }

    /// # Safety
    /// 64 bytes must be writable at `to`, which need not be aligned.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn store<T>(self, to: *mut T, vector: Self::Vector) {
        // SAFETY: the caller vouches for the bytes.
        unsafe { to.cast::<Self::Vector>().write_unaligned(vector) }
    }

    #[cfg_attr(optimised, inline(always))]
    fn read(self, line: &Line) -> Self::Vector {
        // SAFETY: a line is 64 bytes.
        unsafe { self.load(line) }
    }

    #[cfg_attr(optimised, inline(always))]
    fn line(self, vector: Self::Vector) -> Line {
        let mut line = Line::default();
        // SAFETY: a line is 64 bytes.
        unsafe { self.store(&raw mut line, vector) };
        line
    }

    /// 16 numbers of `format` as f32.
    ///
    /// # Safety
    /// They must be readable at `from`, which need not be aligned.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn load_as(self, format: FloatFormat, from: *const u8) -> Self::Vector {
        // SAFETY: each arm reads 16 numbers.
        unsafe {
            match format {
                FloatFormat::F32 => self.load(from),
                FloatFormat::F16 => self.widen_f16(from.cast::<[u16; LANES]>().read_unaligned()),
                FloatFormat::Bf16 => self.widen_bf16(from.cast::<[u16; LANES]>().read_unaligned()),
            }
        }
    }

    /// A vector whose first bytes are the 16 `numbers` in `format`.
    #[cfg_attr(optimised, inline(always))]
    fn encode(self, format: FloatFormat, numbers: Self::Vector) -> Self::Vector {
        match format {
            FloatFormat::F32 => numbers,
            FloatFormat::F16 => self.narrow_f16(numbers, numbers),
            FloatFormat::Bf16 => self.narrow_bf16(numbers, numbers),
        }
    }

    /// The sums of neighbouring lanes, or the `LARGEST` of each two: eight from `a`, then eight from `b`.
    #[cfg_attr(optimised, inline(always))]
    fn fold_neighbours<const LARGEST: bool>(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let [even, odd] = self.deinterleave(a, b);
        if LARGEST { self.max(even, odd) } else { self.add(even, odd) }
    }

    /// Folds every four lanes into one: four from each vector in turn.
    #[cfg_attr(optimised, inline(always))]
    fn fold_fours<const LARGEST: bool>(self, [a, b, c, d]: [Self::Vector; 4]) -> Self::Vector {
        self.fold_neighbours::<LARGEST>(self.fold_neighbours::<LARGEST>(a, b), self.fold_neighbours::<LARGEST>(c, d))
    }

    /// Lanes `i` and `i + 8` are the sum of the lanes of vector `i`, or the `LARGEST`. It costs less than a reduction for each.
    #[cfg_attr(optimised, inline(always))]
    fn fold_eight<const LARGEST: bool>(self, [a, b, c, d, e, f, g, h]: [Self::Vector; 8]) -> Self::Vector {
        let (first, second) = (self.fold_fours::<LARGEST>([a, b, c, d]), self.fold_fours::<LARGEST>([e, f, g, h]));
        self.fold_fours::<LARGEST>([first, second, first, second])
    }

    /// The same for six rows.
    #[cfg_attr(optimised, inline(always))]
    fn fold_rows<const LARGEST: bool>(self, [a, b, c, d, e, f]: &[Line; 6]) -> Self::Vector {
        let (e, f) = (self.read(e), self.read(f));
        self.fold_eight::<LARGEST>([self.read(a), self.read(b), self.read(c), self.read(d), e, f, e, f])
    }

    /// The first `count` lanes of `vector`, and `rest` in the others.
    #[cfg_attr(optimised, inline(always))]
    fn keep_first(self, count: usize, vector: Self::Vector, rest: Self::Vector) -> Self::Vector {
        self.select(((1_u32 << count.min(LANES)) - 1) as u16, vector, rest)
    }
}

/// The stand-in for the BF16 instruction, with which every level can test the layouts made for it.
#[cfg_attr(optimised, inline(always))]
fn dot_bf16_by_halves<S: Simd>(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
    simd.mul_add(simd.even_bf16(a), simd.even_bf16(b), simd.mul_add(simd.odd_bf16(a), simd.odd_bf16(b), sum))
}

/// Implements primitives whose bodies are intrinsics of the implementing instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($this:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? $body:block)*) => {$(
        #[cfg_attr(optimised, inline(always))]
        #[allow(unused_unsafe, reason = "some intrinsics are safe")]
        fn $name($this $(, $argument: $type)*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instructions, and none of them takes a pointer.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
