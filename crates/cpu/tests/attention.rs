//! The library call on every instruction set, against the f64 reference.

use monojog_cpu::Level;
use monojog_cpu::attention::{
    Alignment, Attention, Dropout, Dtype, Error, Gradients, Layout, LogSumExp, Options, Runtime, Tensor, TensorMut,
    Upstream,
};
use monojog_ops::FloatFormat::{self, Bf16, F16, F32};
use monojog_ops::conformance::relative_error;

/// An array that owns its numbers.
struct Array {
    bytes: Vec<u8>,
    layout: Layout,
}

impl Array {
    fn new(dtype: Dtype, shape: &[usize], number: impl Fn(usize) -> f64) -> Self {
        let layout = Layout::contiguous(dtype, shape).unwrap();
        let mut array = Self { bytes: vec![0; layout.count() * dtype.size()], layout };
        array.as_mut().fill(number);
        array
    }

    fn as_ref(&self) -> Tensor<'_> {
        Tensor::from_bytes(&self.bytes, self.layout.clone()).unwrap()
    }

    fn as_mut(&mut self) -> TensorMut<'_> {
        TensorMut::from_bytes(&mut self.bytes, self.layout.clone()).unwrap()
    }

    fn numbers(&self) -> Vec<f64> {
        self.bytes.chunks(self.layout.dtype().size()).map(|bytes| self.layout.dtype().decode(bytes)).collect()
    }
}

/// The output and the four gradients of a seeded call, whose inputs `format` holds exactly, computed in `dtype`.
fn results(runtime: &mut Runtime, seed: u64, format: FloatFormat, dtype: Dtype) -> [Vec<f64>; 5] {
    let mut random = fastrand::Rng::with_seed(seed);
    let [queries, keys] = [(); 2].map(|()| random.choice([2, 7, 33, 130, 450]).unwrap());
    let [size, value_size] = [(); 2].map(|()| random.choice([9, 32, 64, 70]).unwrap());
    let shapes =
        [[4, queries, size], [2, keys, size], [2, keys, value_size], [1, queries, keys], [4, queries, value_size]];
    let [query, key, value, bias, by_output] = shapes.map(|shape| {
        let seed = random.u64(..);
        Array::new(dtype, &shape, |index| format.round(3.0 * fastrand::Rng::with_seed(seed ^ index as u64).f64() - 1.5))
    });
    let visible =
        Array::new(Dtype::Bool, &[queries, keys], |index| if index % 7 == 3 { f64::NEG_INFINITY } else { 0.0 });
    let (has_bias, causal) = (random.bool(), random.bool());
    let options = Options {
        mask: if has_bias { Some(bias.as_ref()) } else { random.bool().then(|| visible.as_ref()) },
        causal,
        alignment: if causal { Alignment::End } else { Alignment::default() },
        window: random.bool().then_some(90),
        softcap: random.bool().then_some(3.0),
        dropout: random.bool().then_some(Dropout { probability: 0.2, seed }),
        grouped_queries: true,
        ..Default::default()
    };
    let attention = Attention::new(query.as_ref(), key.as_ref(), value.as_ref(), options).unwrap();

    let [mut by_query, mut by_key, mut by_value, mut by_bias, mut output] =
        shapes.map(|shape| Array::new(dtype, &shape, |_| 7.0));
    let mut log_sum_exp = vec![LogSumExp::default(); attention.rows()];
    runtime.forward(&attention, output.as_mut(), Some(&mut log_sum_exp)).unwrap();
    let upstream = Upstream {
        output: output.as_ref(),
        log_sum_exp: &log_sum_exp,
        output_gradient: by_output.as_ref(),
        log_sum_exp_gradient: None,
    };
    let (query, key, value) = (Some(by_query.as_mut()), Some(by_key.as_mut()), Some(by_value.as_mut()));
    runtime
        .backward(&attention, &upstream, Gradients { query, key, value, mask: has_bias.then(|| by_bias.as_mut()) })
        .unwrap();
    [output, by_query, by_key, by_value, by_bias].map(|array| array.numbers())
}

/// `last_place` is the spacing of the format's numbers just above 1.
fn check(format: FloatFormat, bf16_products: bool, last_place: f64, places: f64) {
    println!("{format} on {:?}", Level::available());
    for seed in 0..14 {
        let exact = results(&mut Runtime::new(1).unwrap(), seed, format, Dtype::F64);
        for level in Level::available() {
            let [alone, together] = [1, 3].map(|threads| {
                results(
                    &mut Runtime::new(threads).unwrap().with_level(level, bf16_products),
                    seed,
                    format,
                    Dtype::Float(format),
                )
            });
            assert!(alone == together, "seed {seed} on {level:?} depends on the threads");
            for (index, (actual, exact)) in alone.into_iter().zip(&exact).enumerate() {
                let error = relative_error(actual, exact);
                assert!(error <= places * last_place, "seed {seed} on {level:?}: result {index} is off by {error:e}");
            }
        }
    }
}

#[test]
fn f32_inputs() {
    check(F32, false, f32::EPSILON.into(), 4.0);
}

#[test]
fn f16_inputs() {
    check(F16, false, 2_f64.powi(-10), 1.0);
}

#[test]
fn bf16_inputs_widened() {
    check(Bf16, false, 2_f64.powi(-7), 1.0);
}

#[test]
fn bf16_products() {
    check(Bf16, true, 2_f64.powi(-7), 1.0);
}

#[test]
fn views_that_do_not_fit_their_slices_are_errors() {
    let mut data = [0.0_f32; 12];
    assert!(Tensor::new(&data, &[5, 3]).is_err());
    assert!(Tensor::strided(&data, &[4, 3], &[-3, 1]).is_ok());
    assert!(Tensor::strided(&data, &[4, 3], &[4, 1]).is_err());
    assert!(Tensor::strided(&data, &[4, 3], &[isize::MAX, isize::MIN]).is_err());
    assert!(Tensor::strided(&data, &[usize::MAX, 3], &[0, 1]).is_err());
    assert!(TensorMut::strided(&mut data, &[4, 3], &[2, 1]).is_err());

    let (input, mut output) = (Tensor::new(&data, &[4, 3]).unwrap(), [0.0_f32; 12]);
    let attention = Attention::new(input.clone(), input.clone(), input, Options::default()).unwrap();
    let refusal = Runtime::new(1).unwrap().forward(&attention, TensorMut::new(&mut output, &[3, 4]).unwrap(), None);
    assert_eq!(refusal, Err(Error::Shape("the output has shape [3, 4], but must have [4, 3]".into())));
}
