//! The shared suite, on every instruction set that this processor has.

use std::sync::Arc;

use monojog_cpu::{Exporter, Level, Settings, compile};
use monojog_ops::FloatFormat::{self, Bf16, F16, F32};
use monojog_ops::WeightFormat::{self, Coded, Float};
use monojog_ops::conformance::{Arithmetic, Case, PAGES, RandomWeights, Trial, cases, relative_error};
use monojog_ops::quant::rotate_back;
use monojog_ops::reference::{self, InInt8, Input, stored_matrix};
use monojog_ops::{Bias, Builder, CacheFormat, Chunk, Coding, Export, Formats, Page, Stage, WeightId, WeightSource};

/// The weights take `formats` in turn.
fn check(cases: Vec<Case>, formats: &[WeightFormat], activations: FloatFormat, cache: CacheFormat) {
    println!("{formats:?}, {activations}, {cache} on {:?}", Level::available());
    assert!(!cases.is_empty());
    for case in cases {
        let formats = case.formats(formats, activations, cache);
        let trial = Trial::new(&case, &formats, Arithmetic::Cpu);
        for level in Level::available() {
            let backend = |threads, start_early| {
                let settings = Settings { level, threads, formats: formats.clone(), pages: [PAGES; 2], start_early };
                compile(&case.plan, trial.weights.clone(), &settings).unwrap()
            };
            let expected = trial.check_accuracy(&mut *backend(1, false));
            trial.check_same_bits(&mut *backend(1, true), &expected);
            trial.check_same_bits(&mut *backend(3, false), &expected);
        }
    }
}

fn conform(weights: FloatFormat, activations: FloatFormat, cache: FloatFormat) {
    check(cases(), &[Float(weights)], activations, CacheFormat::Float(cache));
}

fn cases_named(words: &[&str]) -> Vec<Case> {
    cases().into_iter().filter(|case| words.iter().any(|word| case.name.contains(word))).collect()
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
fn every_coding() {
    for &coding in Coding::ALL {
        check(cases_named(&["embedding", "Without bias", "gated"]), &[Coded(coding)], F32, CacheFormat::Float(F32));
    }
}

#[test]
fn formats_mixed_in_one_model() {
    let formats = [Coded(Coding::Q6_K), Float(Bf16), Coded(Coding::Rotated4), Coded(Coding::Q4_K), Float(F16)];
    check(cases_named(&["feed-forward", "blocks"]), &formats, Bf16, CacheFormat::Float(Bf16));
}

#[test]
fn int8_cache() {
    for activations in [F32, Bf16] {
        check(cases_named(&["attention", "blocks"]), &[Float(activations)], activations, CacheFormat::Int8);
    }
}

/// Items get finer with the threads, down to one panel of outputs.
#[test]
fn many_threads_give_the_same_bits() {
    for (format, activations) in [(Float(Bf16), Bf16), (Coded(Coding::Rotated4), F32), (Coded(Coding::Q4_K), F32)] {
        for case in cases_named(&["gated feed-forward", "with adapters"]) {
            let formats = case.formats(&[format], activations, CacheFormat::Float(activations));
            let trial = Trial::new(&case, &formats, Arithmetic::Cpu);
            for level in Level::available() {
                let [mut one, mut many] = [1, 16].map(|threads| {
                    let settings =
                        Settings { level, threads, formats: formats.clone(), pages: [PAGES; 2], start_early: false };
                    compile(&case.plan, trial.weights.clone(), &settings).unwrap()
                });
                trial.check_same_bits(&mut *many, &trial.check_accuracy(&mut *one));
            }
        }
    }
}

/// The largest codes meet activations that are all ±127, so any sum in 16 bits that can overflow does.
#[test]
fn extreme_values() {
    const WIDTH: usize = 1280;
    let mut net = Builder::default();
    let (x, _) = net.embed("table", 2, WIDTH);
    let y = net.linear("layer", x, 20, Bias::Without);
    let plan = net.finish(y);
    for (&coding, code) in Coding::ALL.iter().flat_map(|coding| [(coding, 0xff), (coding, 0)]) {
        let (weights, layout) = (vec![Float(F32), Coded(coding)], coding.layout());
        let random = RandomWeights::new(&plan, &weights);
        let mut matrix = random.in_place(WeightId(1)).unwrap().to_bytes();
        for span in
            matrix.chunks_mut(4 * layout.row_words(WIDTH)).flat_map(|row| row.chunks_exact_mut(4 * layout.words(1)))
        {
            span[4 * layout.header_words()..].fill(code);
        }
        let row = if coding.is_rotated() { rotate_back(&[1.0; WIDTH]) } else { vec![1.0; WIDTH] };
        let table: Vec<f32> = [1.0, -1.0].iter().flat_map(|sign| row.iter().map(move |x| (sign * x) as f32)).collect();
        let source = Arc::new(random.with(WeightId(0), F32.encode_all(&table)).with(WeightId(1), matrix));
        let formats = Formats { weights, activations: F32, cache: CacheFormat::Float(F32) };
        for tokens in [1, 4, 31].map(|count| Vec::from_iter((0..count).map(|token| token % 2))) {
            let exact = reference::run(
                &plan,
                &*source,
                Input { tokens: &tokens, ..Input::default() },
                InInt8::default(),
                |x| x,
            )
            .concat();
            for level in Level::available() {
                let (settings, mut output) = (
                    Settings { level, threads: 1, formats: formats.clone(), pages: [1; 2], start_early: false },
                    vec![0.0; exact.len()],
                );
                let chunk = Chunk {
                    tokens: &tokens,
                    pages: &[Page { full: 0, window: None }],
                    outputs: tokens.len(),
                    ..Chunk::default()
                };
                compile(&plan, source.clone(), &settings).unwrap().step(Stage::Decoder, &[chunk], &mut output).unwrap();
                let error = relative_error(output.into_iter().map(f64::from), &exact);
                assert!(error < 1e-5, "{coding} with codes of {code} has an error of {error} on {level:?}");
            }
        }
    }
}

/// Rows of even numbers are normal once rotated, so each error is near the least that its bits allow (Max, 1960).
#[test]
fn quantising_loses_little_and_gives_the_same_bytes_on_every_level() {
    let mut net = Builder::default();
    let (x, _) = net.embed("table", 70, 960);
    let plan = net.finish(x);
    let (id, weight, source) = (WeightId(0), &plan.weights()[0], RandomWeights::new(&plan, &[Float(Bf16)]));
    let exact = stored_matrix(&source, id, weight).concat();
    for (coding, least_error) in
        [(Coding::Rotated4, 0.0975), (Coding::Rotated5, 0.0501), (Coding::Rotated6, 0.0323), (Coding::Rotated8, 0.0080)]
    {
        let export = |level| Exporter::new(level, 2, &plan, &source, &[Coded(coding)]).unwrap().bytes(id);
        let exported: Vec<Vec<u8>> = Level::available().into_iter().map(export).collect();
        assert!(exported.iter().all(|bytes| *bytes == exported[0]), "{coding} depends on the level");
        let quantised = RandomWeights::new(&plan, &[Coded(coding)]).with(id, exported[0].clone());
        let error = relative_error(stored_matrix(&quantised, id, weight).concat(), &exact);
        assert!(error < 1.03 * least_error, "{coding} has an error of {error}");
    }
}

/// The sum of 32 such activations is past f16's range, and one among small ones sets their scale.
#[test]
fn large_activations() {
    const WIDTH: usize = 256;
    let mut net = Builder::default();
    let (x, _) = net.embed("table", 2, WIDTH);
    let y = net.linear("layer", x, 64, Bias::Without);
    let plan = net.finish(y);
    let table = Vec::from_iter((0..2 * WIDTH).map(|at| if at <= WIDTH { 3000.0_f32 } else { 1.0 }));
    for &coding in Coding::ALL {
        let weights = vec![Float(F32), Coded(coding)];
        let source = Arc::new(RandomWeights::new(&plan, &weights).with(WeightId(0), F32.encode_all(&table)));
        let formats = Formats { weights, activations: F32, cache: CacheFormat::Float(F32) };
        for tokens in [vec![0], vec![1], vec![0; 31], vec![1; 31]] {
            let input = Input { tokens: &tokens, ..Input::default() };
            let exact = reference::run(&plan, &*source, input, InInt8::default(), |x| x).concat();
            for level in Level::available() {
                let settings =
                    Settings { level, threads: 1, formats: formats.clone(), pages: [1; 2], start_early: false };
                let (pages, mut output) = ([Page { full: 0, window: None }], vec![0.0; exact.len()]);
                let chunk = Chunk { tokens: &tokens, pages: &pages, outputs: tokens.len(), ..Chunk::default() };
                compile(&plan, source.clone(), &settings).unwrap().step(Stage::Decoder, &[chunk], &mut output).unwrap();
                let error = relative_error(output.into_iter().map(f64::from), &exact);
                assert!(error < 0.03, "{coding} has an error of {error} on {level:?}");
            }
        }
    }
}
