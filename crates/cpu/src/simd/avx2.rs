//! AVX2 with FMA and F16C, with or without AVX-VNNI. A vector is two registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{ByteDot, LANES, ONES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

type Halves = [__m256; 2];

/// Applies an operation on registers to both halves of its vectors.
macro_rules! both {
    ($operation:expr, $($vector:expr),+) => { [$operation($($vector[0]),+), $operation($($vector[1]),+)] };
}

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }

    intrinsics! {
        // Words whose low halves are the numbers rounded to bf16, ties to even.
        fn round_bf16(self, a: __m256) -> __m256i {
            let quiet = _mm256_blendv_ps(a, _mm256_set1_ps(f32::NAN), _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a));
            let bits = _mm256_castps_si256(quiet);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            _mm256_srli_epi32::<16>(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd))
        }

        fn pack_bf16(self, a: Halves) -> __m256 {
            let interleaved = _mm256_packus_epi32(self.round_bf16(a[0]), self.round_bf16(a[1]));
            _mm256_castsi256_ps(_mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved))
        }

        fn pack_f16(self, a: Halves) -> __m256 {
            transmute::<[__m128i; 2], __m256>(both!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, a))
        }

        fn transpose_quarter(self, square: &[Halves], half: usize) -> [__m256; 8] {
            let mut rows = [_mm256_setzero_ps(); 8];
            for (row, vector) in rows.iter_mut().zip(square) {
                *row = vector[half];
            }
            for first in [0, 4] {
                let (a, b, c, d) = (rows[first], rows[first + 1], rows[first + 2], rows[first + 3]);
                let (low_ac, low_bd) = (_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d));
                let (high_ac, high_bd) = (_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d));
                rows[first] = _mm256_unpacklo_ps(low_ac, low_bd);
                rows[first + 1] = _mm256_unpackhi_ps(low_ac, low_bd);
                rows[first + 2] = _mm256_unpacklo_ps(high_ac, high_bd);
                rows[first + 3] = _mm256_unpackhi_ps(high_ac, high_bd);
            }
            for row in 0..4 {
                let (a, b) = (rows[row], rows[row + 4]);
                rows[row] = _mm256_permute2f128_ps::<0x20>(a, b);
                rows[row + 4] = _mm256_permute2f128_ps::<0x31>(a, b);
            }
            rows
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn with_avx2<T>(body: impl FnOnce() -> T) -> T {
    body()
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
#[inline(never)]
fn with_avx2_vnni<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// Hides a sum from the compiler, which would otherwise regroup the additions of integers, and run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: it is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Vector = Halves;

    const TILE_ROWS: usize = 6;
    const ACCUMULATORS: usize = 6;
    const BYTE_DOT: ByteDot = if VNNI { ByteDot::Mixed } else { ByteDot::Small };

    intrinsics! {
        fn splat(self, number: f32) -> Halves { [_mm256_set1_ps(number); 2] }
        fn add(self, a: Halves, b: Halves) -> Halves { both!(_mm256_add_ps, a, b) }
        fn sub(self, a: Halves, b: Halves) -> Halves { both!(_mm256_sub_ps, a, b) }
        fn mul(self, a: Halves, b: Halves) -> Halves { both!(_mm256_mul_ps, a, b) }
        fn div(self, a: Halves, b: Halves) -> Halves { both!(_mm256_div_ps, a, b) }
        fn mul_add(self, a: Halves, b: Halves, c: Halves) -> Halves { both!(_mm256_fmadd_ps, a, b, c) }
        fn max(self, a: Halves, b: Halves) -> Halves { both!(_mm256_max_ps, a, b) }
        fn min(self, a: Halves, b: Halves) -> Halves { both!(_mm256_min_ps, a, b) }

        fn round(self, a: Halves) -> Halves {
            both!(_mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>, a)
        }

        fn fraction(self, a: Halves) -> Halves {
            let a = self.max(self.splat(-127.0), a);
            self.sub(a, both!(_mm256_floor_ps, a))
        }

        fn scale(self, a: Halves, n: Halves) -> Halves {
            let whole = both!(_mm256_floor_ps, self.max(self.splat(-127.0), n));
            // Adding 2²³ moves the biased exponent into the low bits.
            let biased = self.add(self.min(whole, self.splat(128.0)), self.splat(127.0 + (1 << 23) as f32));
            self.mul(a, both!(_mm256_castsi256_ps, both!(_mm256_slli_epi32::<23>, both!(_mm256_castps_si256, biased))))
        }

        fn select(self, mask: u16, set: Halves, clear: Halves) -> Halves {
            let masks = [_mm256_set1_epi32(mask.into()), _mm256_set1_epi32((mask >> 8).into())];
            let signs = both!(_mm256_sllv_epi32, masks, [_mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24); 2]);
            both!(_mm256_blendv_ps, clear, set, both!(_mm256_castsi256_ps, signs))
        }

        fn equal(self, a: Halves, b: Halves) -> u16 {
            let [low, high] = both!(_mm256_movemask_ps, both!(_mm256_cmp_ps::<_CMP_EQ_OQ>, a, b));
            (high << 8 | low) as u16
        }

        fn deinterleave(self, a: Halves, b: Halves) -> [Halves; 2] {
            let even = both!(_mm256_castps_pd, both!(_mm256_shuffle_ps::<0b10_00_10_00>, [a[0], b[0]], [a[1], b[1]]));
            let odd = both!(_mm256_castps_pd, both!(_mm256_shuffle_ps::<0b11_01_11_01>, [a[0], b[0]], [a[1], b[1]]));
            let even = both!(_mm256_castpd_ps, both!(_mm256_permute4x64_pd::<0b11_01_10_00>, even));
            [even, both!(_mm256_castpd_ps, both!(_mm256_permute4x64_pd::<0b11_01_10_00>, odd))]
        }

        fn sum_lanes(self, a: Halves) -> f32 {
            let eight = _mm256_add_ps(a[0], a[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn max_lanes(self, a: Halves) -> f32 {
            let eight = _mm256_max_ps(a[0], a[1]);
            let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn widen_bf16(self, numbers: [u16; LANES]) -> Halves {
            let words = both!(_mm256_cvtepu16_epi32, transmute::<[u16; LANES], [__m128i; 2]>(numbers));
            self.even_bf16(both!(_mm256_castsi256_ps, words))
        }

        fn widen_f16(self, numbers: [u16; LANES]) -> Halves {
            both!(_mm256_cvtph_ps, transmute::<[u16; LANES], [__m128i; 2]>(numbers))
        }

        fn pair_bf16(self, even: Halves, odd: Halves) -> Halves {
            let high = both!(_mm256_slli_epi32::<16>, [self.round_bf16(odd[0]), self.round_bf16(odd[1])]);
            let pairs = both!(_mm256_or_si256, [self.round_bf16(even[0]), self.round_bf16(even[1])], high);
            both!(_mm256_castsi256_ps, pairs)
        }

        fn interleave_halves(self, even: Halves, odd: Halves) -> [Halves; 2] {
            let (even, odd) = (both!(_mm256_castps_si256, even), both!(_mm256_castps_si256, odd));
            let low = both!(_mm256_castsi256_ps, both!(_mm256_unpacklo_epi16, even, odd));
            let high = both!(_mm256_castsi256_ps, both!(_mm256_unpackhi_epi16, even, odd));
            let (first, second) = (both!(_mm256_permute2f128_ps::<0x20>, low, high), both!(_mm256_permute2f128_ps::<0x31>, low, high));
            [[first[0], second[0]], [first[1], second[1]]]
        }

        fn pack_bytes(self, vectors: [Halves; 4]) -> Halves {
            let mut words = [_mm256_setzero_si256(); 2];
            for vector in vectors.into_iter().rev() {
                let bytes = both!(_mm256_and_si256, both!(_mm256_cvtps_epi32, vector), [_mm256_set1_epi32(0xff); 2]);
                words = both!(_mm256_or_si256, both!(_mm256_slli_epi32::<8>, words), bytes);
            }
            both!(_mm256_castsi256_ps, words)
        }

        fn dot_bytes(self, weights: Halves, word: f32, sum: Halves) -> Halves {
            if VNNI {
                let (a, b) = (both!(_mm256_castps_si256, weights), both!(_mm256_castps_si256, self.splat(word)));
                both!(_mm256_castsi256_ps, both!(_mm256_dpbusd_avx_epi32, both!(_mm256_castps_si256, sum), a, b))
            } else {
                let pairs = both!(_mm256_maddubs_epi16, both!(_mm256_castps_si256, weights), both!(_mm256_castps_si256, self.splat(word)));
                self.dot_halves(both!(_mm256_castsi256_ps, pairs), self.splat(ONES), sum)
            }
        }

        fn dot_nibbles(self, weights: Halves, word: f32, sum: Halves) -> Halves {
            if VNNI {
                return self.dot_bytes(weights, word, sum);
            }
            let pairs = both!(_mm256_maddubs_epi16, both!(_mm256_castps_si256, weights), both!(_mm256_castps_si256, self.splat(word)));
            both!(_mm256_castsi256_ps, both!(opaque, both!(_mm256_add_epi16, both!(_mm256_castps_si256, sum), pairs)))
        }

        fn odd_bytes(self, bytes: Halves) -> Halves {
            both!(_mm256_castsi256_ps, both!(_mm256_srli_epi16::<8>, both!(_mm256_castps_si256, bytes)))
        }

        fn widen_bytes(self, bytes: Halves, odd: bool) -> Halves {
            let high = both!(_mm256_castps_si256, if odd { bytes } else { self.shift_left(bytes, 8) });
            both!(_mm256_castsi256_ps, both!(_mm256_srai_epi16::<8>, high))
        }

        fn dot_halves(self, a: Halves, b: Halves, sum: Halves) -> Halves {
            let (a, b, sum) = (both!(_mm256_castps_si256, a), both!(_mm256_castps_si256, b), both!(_mm256_castps_si256, sum));
            let sum = if VNNI { both!(_mm256_dpwssd_avx_epi32, sum, a, b) } else { both!(opaque, both!(_mm256_add_epi32, both!(_mm256_madd_epi16, a, b), sum)) };
            both!(_mm256_castsi256_ps, sum)
        }

        fn to_integers(self, numbers: Halves) -> Halves { both!(_mm256_castsi256_ps, both!(_mm256_cvtps_epi32, numbers)) }
        fn integers_to_f32(self, words: Halves) -> Halves { both!(_mm256_cvtepi32_ps, both!(_mm256_castps_si256, words)) }

        fn shift_right(self, words: Halves, bits: usize) -> Halves {
            both!(_mm256_castsi256_ps, both!(_mm256_srlv_epi32, both!(_mm256_castps_si256, words), [_mm256_set1_epi32(bits as i32); 2]))
        }

        fn shift_left(self, words: Halves, bits: usize) -> Halves {
            both!(_mm256_castsi256_ps, both!(_mm256_sllv_epi32, both!(_mm256_castps_si256, words), [_mm256_set1_epi32(bits as i32); 2]))
        }

        fn and(self, words: Halves, mask: u32) -> Halves { both!(_mm256_and_ps, words, self.splat(f32::from_bits(mask))) }
        fn or(self, a: Halves, b: Halves) -> Halves { both!(_mm256_or_ps, a, b) }

        fn look_up(self, table: &[u8; 32], bits: usize, codes: Halves) -> Halves {
            let [low, high] = both!(_mm256_broadcastsi128_si256, transmute::<[u8; 32], [__m128i; 2]>(*table));
            let codes = both!(_mm256_castps_si256, codes);
            let mut found = both!(_mm256_shuffle_epi8, [low; 2], codes);
            if bits > 4 {
                found = both!(_mm256_blendv_epi8, found, both!(_mm256_shuffle_epi8, [high; 2], codes), both!(_mm256_slli_epi32::<3>, codes));
            }
            both!(_mm256_castsi256_ps, found)
        }

        fn even_f16(self, pairs: Halves) -> Halves {
            let [low, high] = both!(_mm256_castps_si256, self.and(pairs, 0xffff));
            let numbers = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high));
            both!(_mm256_cvtph_ps, transmute::<__m256i, [__m128i; 2]>(numbers))
        }
    }

    #[cfg_attr(optimised, inline(always))]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { with_avx2_vnni(body) } else { with_avx2(body) } }
    }

    #[cfg_attr(optimised, inline(always))]
    fn total_nibbles(self, sum: Halves) -> Halves {
        if VNNI { sum } else { self.dot_halves(sum, self.splat(ONES), self.zero()) }
    }

    #[cfg_attr(optimised, inline(always))]
    fn transpose(self, square: &mut [Halves; LANES]) {
        let before = *square;
        for (half, rows) in square.chunks_exact_mut(8).enumerate() {
            let top = self.transpose_quarter(&before[..8], half);
            let bottom = self.transpose_quarter(&before[8..], half);
            for (index, row) in rows.iter_mut().enumerate() {
                *row = [top[index], bottom[index]];
            }
        }
    }

    #[cfg_attr(optimised, inline(always))]
    fn narrow_bf16(self, first: Halves, second: Halves) -> Halves {
        [self.pack_bf16(first), self.pack_bf16(second)]
    }

    #[cfg_attr(optimised, inline(always))]
    fn narrow_f16(self, first: Halves, second: Halves) -> Halves {
        [self.pack_f16(first), self.pack_f16(second)]
    }
}
