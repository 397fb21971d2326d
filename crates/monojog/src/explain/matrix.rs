//! The little arithmetic that an explanation shows.

use monojog_cpu::attention::{Attention, Element, Error, Options, Runtime, Tensor, TensorMut};
use monojog_ops::Heads;
use monojog_ops::reference::{Matrix, dot};

pub fn product(left: &Matrix, right: &Matrix) -> Matrix {
    let columns: Matrix = (0..right[0].len()).map(|column| right.iter().map(|row| row[column]).collect()).collect();
    products_of_rows(left, &columns)
}

/// left · rightᵀ.
pub fn products_of_rows(left: &Matrix, right: &Matrix) -> Matrix {
    left.iter().map(|row| right.iter().map(|other| dot(row, other)).collect()).collect()
}

/// One head's columns, of `heads` equal parts.
pub fn head_of(matrix: &Matrix, head: usize, heads: usize) -> Matrix {
    matrix.iter().map(|row| row[head * row.len() / heads..(head + 1) * row.len() / heads].to_vec()).collect()
}

/// query · keyᵀ · scale, as `[head][query][key]`.
pub fn scores(query: &Matrix, key: &Matrix, heads: Heads, scale: f64) -> Vec<Matrix> {
    let scaled =
        |products: Matrix| products.iter().map(|row| row.iter().map(|product| product * scale).collect()).collect();
    let of_head =
        |head| products_of_rows(&head_of(query, head, heads.query), &head_of(key, head / heads.group(), heads.kv));
    (0..heads.query).map(of_head).map(scaled).collect()
}

pub fn rows(matrix: &Matrix) -> impl Iterator<Item = &[f64]> {
    matrix.iter().map(Vec::as_slice)
}

pub fn from_flat(numbers: &[impl Copy + Into<f64>], width: usize) -> Matrix {
    numbers.chunks(width).map(|row| row.iter().map(|&number| number.into()).collect()).collect()
}

/// It is NaN if either holds one.
pub fn largest_difference(left: &Matrix, right: &Matrix) -> f64 {
    left.concat()
        .iter()
        .zip(right.concat())
        .map(|(a, b)| (a - b).abs())
        .fold(0.0, |a, b| if a > b || a.is_nan() { a } else { b })
}

pub fn root_mean_square(numbers: &[f64]) -> f64 {
    (dot(numbers, numbers) / numbers.len() as f64).sqrt()
}

/// Numbers from the standard normal distribution, by the Box-Muller transform.
pub fn normal(random: &mut fastrand::Rng, rows: usize, columns: usize) -> Matrix {
    let mut draw = || (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
    (0..rows).map(|_| (0..columns).map(|_| draw()).collect()).collect()
}

/// The output of attention with its heads side by side, and its weights as `[head][query][key]`, computed in `T`: f64
/// is the plain reference, and f32 the fused kernel.
pub fn attend<T: Element + bytemuck::Pod + Into<f64>>(
    inputs: [&Matrix; 3],
    heads: usize,
    options: Options<'static>,
    convert: fn(f64) -> T,
) -> Result<(Matrix, Vec<Matrix>), Error> {
    let split = |matrix: &Matrix| {
        let width = matrix[0].len();
        ([heads, matrix.len(), width / heads], [(width / heads) as isize, width as isize, 1])
    };
    let flat = inputs.map(|matrix| matrix.concat().into_iter().map(convert).collect::<Vec<T>>());
    let [query, key, value] =
        [0, 1, 2].map(|index| Tensor::strided(&flat[index], &split(inputs[index]).0, &split(inputs[index]).1));
    let (attention, mut runtime) = (Attention::new(query?, key?, value?, options)?, Runtime::new(1)?);

    let (queries, keys, width) = (inputs[0].len(), inputs[1].len(), inputs[2][0].len());
    let (mut output, mut weights) = (vec![convert(0.0); queries * width], vec![convert(0.0); heads * queries * keys]);
    runtime.forward(
        &attention,
        TensorMut::strided(&mut output, &attention.output_shape(), &split(inputs[2]).1)?,
        None,
    )?;
    let all: Vec<usize> = (0..queries).collect();
    runtime.weights(&attention, &all, TensorMut::new(&mut weights, &attention.weights_shape(queries))?)?;
    Ok((from_flat(&output, width), weights.chunks(queries * keys).map(|head| from_flat(head, keys)).collect()))
}
