//! Plain arrays, which the compiler turns into whatever vectors the target always has.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{ByteDot, LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

type Lanes = [f32; LANES];

#[cfg_attr(optimised, inline(always))]
fn each(lane: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    for (index, number) in lanes.iter_mut().enumerate() {
        *number = lane(index);
    }
    lanes
}

#[cfg_attr(optimised, inline(always))]
fn fold_halves(mut lanes: Lanes, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

#[cfg_attr(optimised, inline(always))]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[cfg_attr(optimised, inline(always))]
fn bf16_bits(number: f32) -> u32 {
    let bits = number.to_bits();
    if number.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
}

/// The next integer down, or -200 if that is more.
#[cfg_attr(optimised, inline(always))]
fn floor(a: Lanes) -> Lanes {
    let a = Portable.max([-200.0; LANES], a);
    let nearest = Portable.round(a);
    each(|i| if nearest[i] > a[i] { nearest[i] - 1.0 } else { nearest[i] })
}

impl Simd for Portable {
    type Vector = Lanes;

    const TILE_ROWS: usize = 2;
    const ACCUMULATORS: usize = Self::TILE_ROWS;
    const BYTE_DOT: ByteDot = ByteDot::Small;

    #[inline(never)]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    #[cfg_attr(optimised, inline(always))]
    fn splat(self, number: f32) -> Lanes {
        [number; LANES]
    }

    #[cfg_attr(optimised, inline(always))]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| a[i] + b[i])
    }

    #[cfg_attr(optimised, inline(always))]
    fn sub(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| a[i] - b[i])
    }

    #[cfg_attr(optimised, inline(always))]
    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| a[i] * b[i])
    }

    #[cfg_attr(optimised, inline(always))]
    fn div(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| a[i] / b[i])
    }

    #[cfg_attr(optimised, inline(always))]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        each(|i| a[i] * b[i] + c[i])
    }

    #[cfg_attr(optimised, inline(always))]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| larger(a[i], b[i]))
    }

    #[cfg_attr(optimised, inline(always))]
    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    #[cfg_attr(optimised, inline(always))]
    fn round(self, a: Lanes) -> Lanes {
        const NO_FRACTION_BITS: f32 = 1.5 * (1 << 23) as f32;
        each(|i| a[i] + NO_FRACTION_BITS - NO_FRACTION_BITS)
    }

    #[cfg_attr(optimised, inline(always))]
    fn fraction(self, a: Lanes) -> Lanes {
        self.sub(self.max(self.splat(-200.0), a), floor(a))
    }

    #[cfg_attr(optimised, inline(always))]
    fn scale(self, a: Lanes, n: Lanes) -> Lanes {
        // Adding 2²³ moves the biased exponent into the low bits.
        let biased = self.min(self.max(self.add(floor(n), self.splat(127.0)), self.zero()), self.splat(255.0));
        each(|i| a[i] * f32::from_bits((biased[i] + (1 << 23) as f32).to_bits() << 23))
    }

    #[cfg_attr(optimised, inline(always))]
    fn select(self, mask: u16, set: Lanes, clear: Lanes) -> Lanes {
        each(|i| if mask & 1 << i != 0 { set[i] } else { clear[i] })
    }

    #[cfg_attr(optimised, inline(always))]
    fn equal(self, a: Lanes, b: Lanes) -> u16 {
        (0..LANES).fold(0, |mask, i| mask | u16::from(a[i] == b[i]) << i)
    }

    #[cfg_attr(optimised, inline(always))]
    fn interleave_halves(self, even: Lanes, odd: Lanes) -> [Lanes; 2] {
        let half = |words: &Lanes, index: usize| words[index / 2].to_bits() >> (index % 2 * 16) & 0xffff;
        [0, LANES].map(|first| each(|i| f32::from_bits(half(&even, first + i) | half(&odd, first + i) << 16)))
    }

    #[cfg_attr(optimised, inline(always))]
    fn deinterleave(self, a: Lanes, b: Lanes) -> [Lanes; 2] {
        let both = [a, b];
        [0, 1].map(|parity| each(|i| both.as_flattened()[2 * i + parity]))
    }

    #[cfg_attr(optimised, inline(always))]
    fn sum_lanes(self, a: Lanes) -> f32 {
        fold_halves(a, |a, b| a + b)
    }

    #[cfg_attr(optimised, inline(always))]
    fn max_lanes(self, a: Lanes) -> f32 {
        fold_halves(a, larger)
    }

    #[cfg_attr(optimised, inline(always))]
    fn transpose(self, square: &mut [Lanes; LANES]) {
        let before = *square;
        for (column, row) in square.iter_mut().enumerate() {
            *row = each(|i| before[i][column]);
        }
    }

    #[cfg_attr(optimised, inline(always))]
    fn widen_bf16(self, numbers: [u16; LANES]) -> Lanes {
        each(|i| f32::from_bits(u32::from(numbers[i]) << 16))
    }

    #[cfg_attr(optimised, inline(always))]
    fn widen_f16(self, numbers: [u16; LANES]) -> Lanes {
        let mut lanes = self.zero();
        numbers.map(f16::from_bits).convert_to_f32_slice(&mut lanes);
        lanes
    }

    #[cfg_attr(optimised, inline(always))]
    fn narrow_bf16(self, first: Lanes, second: Lanes) -> Lanes {
        let [even, odd] = self.deinterleave(first, second);
        self.pair_bf16(even, odd)
    }

    #[cfg_attr(optimised, inline(always))]
    fn narrow_f16(self, first: Lanes, second: Lanes) -> Lanes {
        let mut numbers = [f16::ZERO; 2 * LANES];
        numbers.convert_from_f32_slice([first, second].as_flattened());
        each(|i| f32::from_bits(u32::from(numbers[2 * i].to_bits()) | u32::from(numbers[2 * i + 1].to_bits()) << 16))
    }

    #[cfg_attr(optimised, inline(always))]
    fn pair_bf16(self, even: Lanes, odd: Lanes) -> Lanes {
        each(|i| f32::from_bits(bf16_bits(even[i]) | bf16_bits(odd[i]) << 16))
    }

    #[cfg_attr(optimised, inline(always))]
    fn pack_bytes(self, vectors: [Lanes; 4]) -> Lanes {
        each(|i| f32::from_le_bytes(vectors.map(|vector| vector[i] as i32 as u8)))
    }

    #[cfg_attr(optimised, inline(always))]
    fn dot_bytes(self, weights: Lanes, word: f32, sum: Lanes) -> Lanes {
        let even = self.dot_halves(self.and(weights, 0x00ff_00ff), self.widen_bytes(self.splat(word), false), sum);
        self.dot_halves(self.odd_bytes(weights), self.widen_bytes(self.splat(word), true), even)
    }

    #[cfg_attr(optimised, inline(always))]
    fn widen_bytes(self, bytes: Lanes, odd: bool) -> Lanes {
        let half = |i: usize, half: usize| u32::from(bytes[i].to_le_bytes()[2 * half + usize::from(odd)] as i8 as u16);
        each(|i| f32::from_bits(half(i, 0) | half(i, 1) << 16))
    }

    #[cfg_attr(optimised, inline(always))]
    fn dot_halves(self, a: Lanes, b: Lanes, sum: Lanes) -> Lanes {
        let product = |i: usize, shift: u32| {
            i32::from((a[i].to_bits() >> shift) as i16) * i32::from((b[i].to_bits() >> shift) as i16)
        };
        each(|i| {
            f32::from_bits(sum[i].to_bits().wrapping_add_signed(product(i, 0)).wrapping_add_signed(product(i, 16)))
        })
    }

    #[cfg_attr(optimised, inline(always))]
    fn to_integers(self, numbers: Lanes) -> Lanes {
        each(|i| f32::from_bits(numbers[i].round_ties_even() as i32 as u32))
    }

    #[cfg_attr(optimised, inline(always))]
    fn integers_to_f32(self, words: Lanes) -> Lanes {
        each(|i| words[i].to_bits() as i32 as f32)
    }

    #[cfg_attr(optimised, inline(always))]
    fn shift_right(self, words: Lanes, bits: usize) -> Lanes {
        each(|i| f32::from_bits(words[i].to_bits() >> bits))
    }

    #[cfg_attr(optimised, inline(always))]
    fn shift_left(self, words: Lanes, bits: usize) -> Lanes {
        each(|i| f32::from_bits(words[i].to_bits() << bits))
    }

    #[cfg_attr(optimised, inline(always))]
    fn and(self, words: Lanes, mask: u32) -> Lanes {
        each(|i| f32::from_bits(words[i].to_bits() & mask))
    }

    #[cfg_attr(optimised, inline(always))]
    fn or(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| f32::from_bits(a[i].to_bits() | b[i].to_bits()))
    }

    #[cfg_attr(optimised, inline(always))]
    fn look_up(self, table: &[u8; 32], _: usize, codes: Lanes) -> Lanes {
        each(|i| f32::from_le_bytes(codes[i].to_le_bytes().map(|code| table[usize::from(code) % 32])))
    }

    #[cfg_attr(optimised, inline(always))]
    fn even_f16(self, pairs: Lanes) -> Lanes {
        self.widen_f16(pairs.map(|pair| pair.to_bits() as u16))
    }
}
