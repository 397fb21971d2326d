//! Exponentials, activations and dropout on vectors.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use monojog_ops::{Activation, RowDropout};

use super::{LANES, Simd};

/// Minimax fits of 2ˣ from 0 to 1 with a constant term of exactly 1, highest power first.
#[allow(clippy::approx_constant, reason = "the fitted coefficient is near ln 2, not equal to it")]
pub const EXP2_FOR_F32: [f32; 6] = [0.001_867_129_8, 0.009_017_031, 0.055_799_913, 0.240_164_44, 0.693_151_3, 1.0];
/// Its relative error of 1e-4 is a twentieth of the rounding to bf16 that follows.
pub const EXP2_FOR_BF16: [f32; 4] = [0.077_066_414, 0.227_645_68, 0.695_116_64, 1.0];

#[cfg_attr(optimised, inline(always))]
fn polynomial<S: Simd, const TERMS: usize>(simd: S, coefficients: [f32; TERMS], x: S::Vector) -> S::Vector {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add(sum, x, simd.splat(coefficient));
    }
    sum
}

/// 2ˣ for x below 256: exactly 1 at 0, exactly 0 at -∞, and NaN at NaN.
#[cfg_attr(optimised, inline(always))]
pub fn exp2<S: Simd, const TERMS: usize>(simd: S, fit: [f32; TERMS], x: S::Vector) -> S::Vector {
    simd.scale(polynomial(simd, fit, simd.fraction(x)), x)
}

/// (e²ˣ - 1) / (e²ˣ + 1), with the numerator formed so that it keeps its precision near 0.
#[cfg_attr(optimised, inline(always))]
pub fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const EXP2_LESS_ONE: [f32; 7] =
        [0.000_153_533_62, 0.001_339_887_5, 0.009_618_437, 0.055_503_324, 0.240_226_48, LN_2, 0.0];
    let exponent = simd.min(simd.splat(60.0), simd.max(simd.splat(-60.0), simd.mul(x, simd.splat(2.0 * LOG2_E))));
    let (whole, one) = (simd.round(exponent), simd.splat(1.0));
    let power = simd.scale(one, whole);
    let less_one =
        simd.mul_add(polynomial(simd, EXP2_LESS_ONE, simd.sub(exponent, whole)), power, simd.sub(power, one));
    simd.div(less_one, simd.add(less_one, simd.splat(2.0)))
}

/// x / (1 + 2^exponent).
#[cfg_attr(optimised, inline(always))]
fn gate<S: Simd>(simd: S, x: S::Vector, exponent: S::Vector) -> S::Vector {
    let power = exp2(simd, EXP2_FOR_F32, simd.min(simd.splat(200.0), exponent));
    simd.div(x, simd.add(simd.splat(1.0), power))
}

/// |x|, Φ(-|x|) and e^(-x²/2). The tail is from Abramowitz and Stegun's 7.1.26, which is within 1e-7.
#[cfg_attr(optimised, inline(always))]
fn normal_tail<S: Simd>(simd: S, x: S::Vector) -> [S::Vector; 3] {
    const HALF_ERFC: [f32; 6] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_36, 0.127_414_8, 0.0];
    let one = simd.splat(1.0);
    let magnitude = simd.max(x, simd.sub(simd.zero(), x));
    let t = simd.div(one, simd.mul_add(magnitude, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let bell = exp2(simd, EXP2_FOR_F32, simd.mul(simd.mul(x, x), simd.splat(-0.5 * LOG2_E)));
    [magnitude, simd.mul(polynomial(simd, HALF_ERFC, t), bell), bell]
}

/// relu(x) - |x|·Φ(-|x|).
#[cfg_attr(optimised, inline(always))]
fn gelu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let [magnitude, tail, _] = normal_tail(simd, x);
    simd.sub(simd.max(simd.zero(), x), simd.mul(magnitude, tail))
}

/// GELU's approximation is x·sigmoid(TANH_SLOPE·(x + TANH_CUBE·x³)), since ½(1 + tanh y) is sigmoid(2y).
const TANH_SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const TANH_CUBE: f32 = 0.044_715;

/// The exponent of its [`gate`].
#[cfg_attr(optimised, inline(always))]
fn tanh_exponent<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const SLOPE: f32 = -TANH_SLOPE * LOG2_E;
    simd.mul(x, polynomial(simd, [TANH_CUBE * SLOPE, SLOPE], simd.mul(x, x)))
}

#[cfg_attr(optimised, inline(always))]
pub fn activate<S: Simd, const N: usize>(simd: S, activation: Activation, mut run: [S::Vector; N]) -> [S::Vector; N] {
    // The choice is made once, outside the loop, so that the vectors' long chains of operations interleave.
    macro_rules! each {
        ($x:ident => $result:expr) => {
            for vector in &mut run {
                let $x = *vector;
                *vector = $result;
            }
        };
    }
    match activation {
        Activation::Gelu => each!(x => gelu(simd, x)),
        Activation::GeluTanh => each!(x => gate(simd, x, tanh_exponent(simd, x))),
        Activation::Silu => each!(x => gate(simd, x, simd.mul(x, simd.splat(-LOG2_E)))),
        Activation::Relu => each!(x => simd.max(simd.zero(), x)),
        Activation::Cap(cap) => each!(x => simd.mul(tanh(simd, simd.mul(x, simd.splat(cap.recip()))), simd.splat(cap))),
    }
    run
}

/// x·sigmoid(u) and its slope, from the exponent of its [`gate`] and the slope of u.
#[cfg_attr(optimised, inline(always))]
fn gate_with_slope<S: Simd>(simd: S, x: S::Vector, exponent: S::Vector, inner_slope: S::Vector) -> [S::Vector; 2] {
    let sigmoid = gate(simd, simd.splat(1.0), exponent);
    let y = simd.mul(x, sigmoid);
    [y, simd.mul_add(simd.mul(y, inner_slope), simd.sub(simd.splat(1.0), sigmoid), sigmoid)]
}

/// What [`activate`] gives, and its derivative.
#[cfg_attr(optimised, inline(always))]
pub fn activate_with_slope<S: Simd, const N: usize>(
    simd: S,
    activation: Activation,
    run: [S::Vector; N],
) -> [[S::Vector; N]; 2] {
    let (zero, one, mut results, mut slopes) = (simd.zero(), simd.splat(1.0), run, run);
    macro_rules! each {
        ($x:ident => $both:expr) => {
            for (index, $x) in run.into_iter().enumerate() {
                [results[index], slopes[index]] = $both;
            }
        };
    }
    match activation {
        Activation::Gelu => each!(x => {
            let [_, tail, bell] = normal_tail(simd, x);
            let below = simd.select(simd.equal(simd.max(zero, x), zero), tail, simd.sub(one, tail));
            [simd.mul(x, below), simd.mul_add(simd.mul(x, bell), simd.splat(0.25 * TANH_SLOPE), below)]
        }),
        Activation::GeluTanh => each!(x => {
            let inner_slope = polynomial(simd, [3.0 * TANH_CUBE * TANH_SLOPE, TANH_SLOPE], simd.mul(x, x));
            gate_with_slope(simd, x, tanh_exponent(simd, x), inner_slope)
        }),
        Activation::Silu => each!(x => gate_with_slope(simd, x, simd.mul(x, simd.splat(-LOG2_E)), one)),
        Activation::Cap(cap) => each!(x => {
            let unit = tanh(simd, simd.mul(x, simd.splat(cap.recip())));
            [simd.mul(unit, simd.splat(cap)), simd.sub(one, simd.mul(unit, unit))]
        }),
        Activation::Relu => {
            each!(x => [simd.max(zero, x), simd.select(simd.equal(simd.max(zero, x), zero), zero, one)])
        }
    }
    [results, slopes]
}

/// The `numbers` of a row from column `first` on, with zeros where dropout strikes.
#[cfg_attr(optimised, inline(always))]
pub fn drop_out<S: Simd>(simd: S, pattern: RowDropout, first: usize, numbers: S::Vector) -> S::Vector {
    let mut line = simd.line(numbers);
    for (number, lane) in line.0.iter_mut().zip(0..LANES as u32) {
        let keeps = pattern.keeps((first as u32).wrapping_add(lane));
        *number = f32::from_bits(number.to_bits() & u32::from(keeps).wrapping_neg());
    }
    simd.read(&line)
}
