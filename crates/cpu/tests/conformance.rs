//! The shared suite, on every instruction set that this processor has.

use monojog_cpu::{Level, Settings, compile};
use monojog_ops::FloatFormat::{self, Bf16, F16, F32};
use monojog_ops::conformance::{PAGES, Trial, cases};
use monojog_ops::{Formats, Quant};

fn conform(weights: FloatFormat, activations: FloatFormat, cache: FloatFormat) {
    check(Formats { weights, activations, cache, quant: None });
}

fn check(formats: Formats) {
    println!("{formats:?} on {:?}", Level::available());
    for case in cases() {
        let trial = Trial::new(&case, formats);
        for level in Level::available() {
            let backend = |threads, start_early| {
                let settings = Settings { level, threads, formats, pages: PAGES, start_early };
                compile(&case.plan, trial.weights.clone(), settings).unwrap()
            };
            let expected = trial.check_accuracy(&mut *backend(1, false));
            trial.check_same_bits(&mut *backend(1, true), &expected);
            trial.check_same_bits(&mut *backend(3, false), &expected);
        }
    }
}

#[test]
fn f32_weights() {
    conform(F32, F32, F32);
}

#[test]
fn f16_weights() {
    conform(F16, F32, F16);
}

#[test]
fn bf16_weights_widened() {
    conform(Bf16, F32, Bf16);
}

#[test]
fn bf16_weights_with_f32_cache() {
    conform(Bf16, F32, F32);
}

/// Levels without the BF16 instruction run its stand-in.
#[test]
fn bf16_products() {
    conform(Bf16, Bf16, Bf16);
}

#[test]
fn int8() {
    check(Formats { weights: F32, activations: F32, cache: F32, quant: Some(Quant::Int8) });
}
