//! NEON, with or without `sdot`, and then the int8 matrix and bf16 instructions. A vector is four registers.
//!
//! Stable Rust has no intrinsics for those, so each is one line of assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{ByteDot, LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool, const MATRIX: bool>(());

type Quarters = [float32x4_t; 4];

/// Applies an operation on registers to each quarter of its vectors, as whichever type it takes.
macro_rules! each {
    ($operation:expr, $($vector:expr),+) => {
        [
            cast($operation($(cast($vector[0])),+)),
            cast($operation($(cast($vector[1])),+)),
            cast($operation($(cast($vector[2])),+)),
            cast($operation($(cast($vector[3])),+)),
        ]
    };
}

/// One instruction of an `extension`, which changes its first operand. It is not marked pure, so that the compiler
/// keeps the order of a kernel, in which the sums fit in registers.
macro_rules! instruction {
    ($extension:literal, $text:literal, $changed:expr, $($operand:expr),+) => {{
        let mut result: float32x4_t = $changed;
        asm!(concat!(".arch_extension ", $extension), $text, inout(vreg) result, $(in(vreg) $operand),+, options(nomem, nostack, preserves_flags));
        result
    }};
}

/// The same bits as another type of register.
#[cfg_attr(optimised, inline(always))]
fn cast<From: Copy, To: Copy>(register: From) -> To {
    const { assert!(size_of::<From>() == size_of::<To>()) };
    // SAFETY: it is used only between vectors of one size, of which any bits are one.
    unsafe { std::mem::transmute_copy(&register) }
}

/// The bit of each lane in a mask.
const BITS: [[u32; 4]; 4] = [[1, 2, 4, 8], [16, 32, 64, 128], [256, 512, 1024, 2048], [4096, 8192, 16384, 32768]];

impl<const DOT: bool, const MATRIX: bool> Neon<DOT, MATRIX> {
    pub fn detect() -> Option<Self> {
        let present = (!(DOT || MATRIX) || is_aarch64_feature_detected!("dotprod"))
            && (!MATRIX || (is_aarch64_feature_detected!("i8mm") && is_aarch64_feature_detected!("bf16")));
        present.then_some(Self(()))
    }

    intrinsics! {
        // A register whose high halves are the numbers rounded to bf16, ties to even.
        fn round_bf16(self, a: float32x4_t) -> uint16x8_t {
            let odd = vandq_u32(vshrq_n_u32::<16>(cast(a)), vdupq_n_u32(1));
            cast(vbslq_u32(vceqq_f32(a, a), vaddq_u32(vaddq_u32(cast(a), vdupq_n_u32(0x7fff)), odd), vdupq_n_u32(0x7fc0_0000)))
        }

        fn pack_bf16(self, low: float32x4_t, high: float32x4_t) -> float32x4_t {
            if MATRIX {
                instruction!("bf16", "bfcvtn2 {0:v}.8h, {1:v}.4s", instruction!("bf16", "bfcvtn {0:v}.4h, {1:v}.4s", low, low), high)
            } else {
                cast(vuzp2q_u16(self.round_bf16(low), self.round_bf16(high)))
            }
        }

        fn pack_f16(self, low: float32x4_t, high: float32x4_t) -> float32x4_t { cast(vcvt_high_f16_f32(vcvt_f16_f32(low), high)) }

        fn dot_quarter(self, weights: float32x4_t, word: f32, sum: float32x4_t) -> float32x4_t {
            if MATRIX {
                instruction!("i8mm", "usdot {0:v}.4s, {1:v}.16b, {2:v}.4b[0]", sum, weights, word)
            } else if DOT {
                instruction!("dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[0]", sum, weights, word)
            } else {
                // No activation is -128, so two products fit in 16 bits.
                let mut sum = sum;
                asm!(
                    "smull {low:v}.8h, {weights:v}.8b, {inputs:v}.8b",
                    "smull2 {high:v}.8h, {weights:v}.16b, {inputs:v}.16b",
                    "addp {low:v}.8h, {low:v}.8h, {high:v}.8h",
                    "sadalp {sum:v}.4s, {low:v}.8h",
                    sum = inout(vreg) sum, weights = in(vreg) weights, inputs = in(vreg) vdupq_n_f32(word), low = out(vreg) _, high = out(vreg) _,
                    options(nomem, nostack, preserves_flags),
                );
                sum
            }
        }

        fn multiply_halves(self, a: int16x8_t, b: int16x8_t) -> int32x4_t {
            vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
        }

        fn larger(self, a: float32x4_t, b: float32x4_t) -> float32x4_t { vbslq_f32(vcgtq_f32(a, b), a, b) }

        // No exponent is below -127, at which a power is 0.
        fn floor(self, a: Quarters) -> Quarters { each!(|a| vrndmq_f32(vmaxq_f32(a, vdupq_n_f32(-127.0))), a) }
    }
}

impl<const DOT: bool, const MATRIX: bool> Simd for Neon<DOT, MATRIX> {
    type Vector = Quarters;

    // Without `sdot`, a product of bytes needs registers of its own.
    const TILE_ROWS: usize = if DOT { 6 } else { 4 };
    const ACCUMULATORS: usize = Self::TILE_ROWS;
    const WIDEST_TILE: usize = 2;
    const BYTE_DOT: ByteDot = if MATRIX { ByteDot::Mixed } else { ByteDot::Signed };
    const HAS_BYTE_SQUARES: bool = MATRIX;

    #[inline(never)]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    intrinsics! {
        fn splat(self, number: f32) -> Quarters { [vdupq_n_f32(number); 4] }
        fn add(self, a: Quarters, b: Quarters) -> Quarters { each!(vaddq_f32, a, b) }
        fn sub(self, a: Quarters, b: Quarters) -> Quarters { each!(vsubq_f32, a, b) }
        fn mul(self, a: Quarters, b: Quarters) -> Quarters { each!(vmulq_f32, a, b) }
        fn div(self, a: Quarters, b: Quarters) -> Quarters { each!(vdivq_f32, a, b) }
        fn mul_add(self, a: Quarters, b: Quarters, c: Quarters) -> Quarters { each!(vfmaq_f32, c, a, b) }
        fn max(self, a: Quarters, b: Quarters) -> Quarters { each!(|a, b| self.larger(a, b), a, b) }
        fn min(self, a: Quarters, b: Quarters) -> Quarters { each!(|a, b| vbslq_f32(vcltq_f32(a, b), a, b), a, b) }
        fn round(self, a: Quarters) -> Quarters { each!(vrndnq_f32, a) }
        fn fraction(self, a: Quarters) -> Quarters { self.sub(each!(vmaxq_f32, a, self.splat(-127.0)), self.floor(a)) }

        fn scale(self, a: Quarters, n: Quarters) -> Quarters {
            // Adding 2²³ moves the biased exponent into the low bits.
            let biased = self.add(each!(vminq_f32, self.floor(n), self.splat(128.0)), self.splat(127.0 + (1 << 23) as f32));
            self.mul(a, self.shift_left(biased, 23))
        }

        fn select(self, mask: u16, set: Quarters, clear: Quarters) -> Quarters {
            each!(|bits, set, clear| vbslq_f32(vtstq_u32(vdupq_n_u32(mask.into()), bits), set, clear), BITS, set, clear)
        }

        fn equal(self, a: Quarters, b: Quarters) -> u16 {
            let [a, b, c, d]: [uint32x4_t; 4] = each!(|a, b, bits| vandq_u32(vceqq_f32(a, b), bits), a, b, BITS);
            vaddvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d))) as u16
        }

        fn deinterleave(self, a: Quarters, b: Quarters) -> [Quarters; 2] {
            let (firsts, seconds) = ([a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]);
            [each!(vuzp1q_f32, firsts, seconds), each!(vuzp2q_f32, firsts, seconds)]
        }

        fn sum_lanes(self, a: Quarters) -> f32 {
            let four = vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3]));
            vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }

        fn max_lanes(self, a: Quarters) -> f32 {
            let four = self.larger(self.larger(a[0], a[2]), self.larger(a[1], a[3]));
            let two = self.larger(four, vextq_f32::<2>(four, four));
            vgetq_lane_f32::<0>(self.larger(two, vextq_f32::<1>(two, two)))
        }

        fn transpose(self, square: &mut [Quarters; LANES]) {
            let before = *square;
            for (quarter, rows) in before.as_chunks::<4>().0.iter().enumerate() {
                let [a, b, c, d] = *rows;
                let [low_ac, low_bd, high_ac, high_bd]: [Quarters; 4] = [each!(vzip1q_f32, a, c), each!(vzip1q_f32, b, d), each!(vzip2q_f32, a, c), each!(vzip2q_f32, b, d)];
                let columns: [Quarters; 4] = [each!(vzip1q_f32, low_ac, low_bd), each!(vzip2q_f32, low_ac, low_bd), each!(vzip1q_f32, high_ac, high_bd), each!(vzip2q_f32, high_ac, high_bd)];
                for (column, row) in square.iter_mut().enumerate() {
                    row[quarter] = columns[column % 4][column / 4];
                }
            }
        }

        fn widen_bf16(self, numbers: [u16; LANES]) -> Quarters { each!(vshll_n_u16::<16>, transmute::<[u16; LANES], [uint16x4_t; 4]>(numbers)) }
        fn widen_f16(self, numbers: [u16; LANES]) -> Quarters { each!(vcvt_f32_f16, transmute::<[u16; LANES], [uint16x4_t; 4]>(numbers)) }
        fn even_f16(self, pairs: Quarters) -> Quarters { each!(|pairs| vcvt_f32_f16(cast(vmovn_u32(pairs))), pairs) }

        fn interleave_halves(self, even: Quarters, odd: Quarters) -> [Quarters; 2] {
            let [low, high]: [Quarters; 2] = [each!(vzip1q_u16, even, odd), each!(vzip2q_u16, even, odd)];
            [[low[0], high[0], low[1], high[1]], [low[2], high[2], low[3], high[3]]]
        }

        fn pack_bytes(self, vectors: [Quarters; 4]) -> Quarters {
            let [a, b, c, d] = vectors;
            let pair = |low, high| vsliq_n_s32::<8>(vcvtnq_s32_f32(low), vcvtnq_s32_f32(high));
            each!(|a, b, c, d| vsliq_n_s32::<16>(pair(a, b), pair(c, d)), a, b, c, d)
        }

        fn centre_bytes(self, bytes: Quarters) -> Quarters { each!(veorq_u8, bytes, [vdupq_n_u8(0x80); 4]) }

        fn widen_bytes(self, bytes: Quarters, odd: bool) -> Quarters {
            let high = if odd { bytes } else { self.shift_left(bytes, 8) };
            each!(vshrq_n_s16::<8>, high)
        }

        fn dot_halves(self, a: Quarters, b: Quarters, sum: Quarters) -> Quarters {
            each!(|a, b, sum| vaddq_s32(self.multiply_halves(a, b), sum), a, b, sum)
        }

        fn to_integers(self, numbers: Quarters) -> Quarters { each!(vcvtnq_s32_f32, numbers) }
        fn integers_to_f32(self, words: Quarters) -> Quarters { each!(vcvtq_f32_s32, words) }
        fn shift_right(self, words: Quarters, bits: usize) -> Quarters { each!(vshlq_u32, words, [vdupq_n_s32(-(bits as i32)); 4]) }
        fn shift_left(self, words: Quarters, bits: usize) -> Quarters { each!(vshlq_u32, words, [vdupq_n_s32(bits as i32); 4]) }
        fn and(self, words: Quarters, mask: u32) -> Quarters { each!(vandq_u32, words, [vdupq_n_u32(mask); 4]) }
        fn or(self, a: Quarters, b: Quarters) -> Quarters { each!(vorrq_u32, a, b) }

        fn look_up(self, table: &[u8; 32], bits: usize, codes: Quarters) -> Quarters {
            let table = transmute::<[u8; 32], uint8x16x2_t>(*table);
            if bits > 4 { each!(vqtbl2q_u8, [table; 4], codes) } else { each!(vqtbl1q_u8, [table.0; 4], codes) }
        }

        fn dot_byte_squares(self, weights: [Quarters; 2], half: usize, words: [[f32; 2]; 2], sum: Quarters) -> Quarters {
            let ([a, b], [c, d]) = (weights[0].as_chunks().0[half], weights[1].as_chunks().0[half]);
            let pairs = [vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d)];
            let inputs: float32x4_t = cast(words);
            each!(|pair: float32x4_t, sum| instruction!("i8mm", "usmmla {0:v}.4s, {1:v}.16b, {2:v}.16b", sum, pair, inputs), pairs, sum)
        }

        fn dot_bf16(self, a: Quarters, b: Quarters, sum: Quarters) -> Quarters {
            if !MATRIX {
                return super::dot_bf16_by_halves(self, a, b, sum);
            }
            each!(|a: float32x4_t, b: float32x4_t, sum| instruction!("bf16", "bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h", sum, a, b), a, b, sum)
        }
    }

    #[cfg_attr(optimised, inline(always))]
    fn narrow_bf16(self, [a, b, c, d]: Quarters, [e, f, g, h]: Quarters) -> Quarters {
        [self.pack_bf16(a, b), self.pack_bf16(c, d), self.pack_bf16(e, f), self.pack_bf16(g, h)]
    }

    #[cfg_attr(optimised, inline(always))]
    fn pair_bf16(self, even: Quarters, odd: Quarters) -> Quarters {
        let [a, b, c, d] = self.narrow_bf16(even, odd);
        self.interleave_halves([a, b, a, b], [c, d, c, d])[0]
    }

    #[cfg_attr(optimised, inline(always))]
    fn narrow_f16(self, [a, b, c, d]: Quarters, [e, f, g, h]: Quarters) -> Quarters {
        [self.pack_f16(a, b), self.pack_f16(c, d), self.pack_f16(e, f), self.pack_f16(g, h)]
    }

    #[cfg_attr(optimised, inline(always))]
    fn multiply_word<const PAIRS: bool>(self, weights: Quarters, word: f32, sum: Quarters) -> Quarters {
        if PAIRS && !MATRIX {
            let pair = word.to_bits();
            let odd = self.multiply_word::<false>(self.odd_bf16(weights), f32::from_bits(pair & 0xffff_0000), sum);
            return self.multiply_word::<false>(self.even_bf16(weights), f32::from_bits(pair << 16), odd);
        }
        // SAFETY: `self` proves that the processor has the instructions.
        let multiply = |weights: float32x4_t, sum| unsafe {
            if PAIRS {
                instruction!("bf16", "bfdot {0:v}.4s, {1:v}.8h, {2:v}.2h[0]", sum, weights, word)
            } else {
                instruction!("simd", "fmla {0:v}.4s, {1:v}.4s, {2:v}.s[0]", sum, weights, word)
            }
        };
        each!(multiply, weights, sum)
    }

    #[cfg_attr(optimised, inline(always))]
    fn dot_bytes(self, weights: Quarters, word: f32, sum: Quarters) -> Quarters {
        each!(|weights, sum| self.dot_quarter(weights, word, sum), weights, sum)
    }
}
