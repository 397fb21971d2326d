//! Attention and its gradients in plain f64, a row at a time. It also serves calls whose inputs are f64.

use super::{Attention, Dtype, Error, Gradients, Layout, LogSumExp, Tensor, TensorMut, Upstream, zeros};
use crate::reference::{dot, softmax};

/// One head of a call, with its keys and values copied out.
pub struct Head<'a> {
    attention: &'a Attention<'a>,
    head: usize,
    keys: Vec<f64>,
    values: Vec<f64>,
}

/// What one query makes of one key that it sees.
struct Link {
    key: usize,
    /// The derivative of the score by query · key.
    slope: f64,
    weight: f64,
    /// What dropout multiplies the weight by.
    kept: f64,
}

impl<'a> Head<'a> {
    /// `head` is a row-major index into the batch axes.
    pub fn new(attention: &'a Attention<'a>, head: usize) -> Result<Self, Error> {
        let copy = |tensor: &Tensor<'_>| {
            let (rows, size) = (attention.sizes().keys, tensor.layout().length_from_end(1));
            let mut numbers = zeros(rows * size)?;
            for (row, numbers) in numbers.chunks_mut(size.max(1)).enumerate() {
                let place = tensor.layout().row(attention.batch(), head, row);
                numbers.iter_mut().enumerate().for_each(|(column, number)| *number = tensor.get(place(column)));
            }
            Ok::<_, Error>(numbers)
        };
        let [_, key, value] = attention.inputs();
        Ok(Self { attention, head, keys: copy(key)?, values: copy(value)? })
    }

    /// A query's weight on each key that it sees, before dropout.
    pub fn weights(&self, query: usize) -> impl Iterator<Item = (usize, f64)> {
        self.links(query).0.into_iter().map(|link| (link.key, link.weight))
    }

    /// A query's row of the output.
    pub fn output(&self, query: usize) -> (Vec<f64>, LogSumExp) {
        let (links, log_sum_exp) = self.links(query);
        let mut output = vec![0.0; self.attention.sizes().value_size];
        links.iter().for_each(|link| add_scaled(&mut output, link.weight * link.kept, self.value(link.key)));
        (output, log_sum_exp)
    }

    fn links(&self, query: usize) -> (Vec<Link>, LogSumExp) {
        let (attention, numbers) = (self.attention, self.row(&self.attention.inputs()[0], query));
        let mask = attention.mask().map(|mask| (mask, mask.layout().row(attention.batch(), self.head, query)));
        let dropout = attention
            .dropout()
            .map(|dropout| (dropout.row(self.head * attention.sizes().queries + query), dropout.gain()));
        let (scale, mut links, mut scores) = (attention.scale(), Vec::new(), Vec::new());
        for key in attention.visible_keys(self.head, query) {
            let added = mask.as_ref().map_or(0.0, |(mask, place)| mask.get(place(key)));
            if added == f64::NEG_INFINITY {
                continue;
            }
            let scaled = dot(&numbers, self.key(key)) * scale;
            let (score, slope) = match attention.softcap().map(|cap| (cap, (scaled / cap).tanh())) {
                Some((cap, tanh)) => (cap * tanh, scale * (1.0 - tanh * tanh)),
                None => (scaled, scale),
            };
            let kept = dropout.map_or(1.0, |(row, gain)| if row.keeps(key as u32) { gain } else { 0.0 });
            scores.push(score + added);
            links.push(Link { key, slope, weight: 0.0, kept });
        }
        let log_sum_exp = softmax(&mut scores);
        links.iter_mut().zip(scores).for_each(|(link, weight)| link.weight = weight);
        (links, log_sum_exp)
    }

    fn key(&self, key: usize) -> &[f64] {
        let size = self.attention.sizes().key_size;
        &self.keys[key * size..][..size]
    }

    fn value(&self, key: usize) -> &[f64] {
        let size = self.attention.sizes().value_size;
        &self.values[key * size..][..size]
    }

    fn row(&self, tensor: &Tensor<'_>, row: usize) -> Vec<f64> {
        let place = tensor.layout().row(self.attention.batch(), self.head, row);
        (0..tensor.layout().length_from_end(1)).map(|column| tensor.get(place(column))).collect()
    }
}

fn add_scaled(sum: &mut [f64], factor: f64, numbers: &[f64]) {
    sum.iter_mut().zip(numbers).for_each(|(sum, number)| *sum += factor * number);
}

/// The running sum of one gradient, row-major in its input's shape.
struct Sum {
    layout: Layout,
    numbers: Vec<f64>,
}

impl Sum {
    fn new(gradient: &Option<TensorMut<'_>>) -> Result<Option<Self>, Error> {
        let Some(gradient) = gradient else { return Ok(None) };
        let layout = Layout::contiguous(Dtype::F64, gradient.layout().shape())?;
        Ok(Some(Self { numbers: zeros(layout.count())?, layout }))
    }

    /// The numbers of the matrix that serves `head`.
    fn head<'a>(sum: &'a mut Option<Self>, batch: &[usize], head: usize) -> Option<&'a mut [f64]> {
        sum.as_mut().map(|sum| &mut sum.numbers[sum.layout.head_origin(batch, head) as usize..])
    }
}

/// Computes the `gradients` that are asked for, from checked arguments. `interrupted` is asked before each row.
pub fn backward(
    attention: &Attention<'_>,
    upstream: &Upstream<'_>,
    gradients: Gradients<'_>,
    interrupted: impl Fn() -> bool,
) -> Result<(), Error> {
    let (batch, sizes) = (attention.batch(), attention.sizes());
    let gradients = [gradients.query, gradients.key, gradients.value, gradients.mask];
    let mut sums =
        [Sum::new(&gradients[0])?, Sum::new(&gradients[1])?, Sum::new(&gradients[2])?, Sum::new(&gradients[3])?];
    for index in (0..sizes.heads).filter(|_| sizes.queries > 0 && sizes.keys > 0) {
        let head = Head::new(attention, index)?;
        let [by_query, by_key, by_value, by_mask] = &mut sums;
        let [mut by_query, mut by_key, mut by_value] =
            [by_query, by_key, by_value].map(|sum| Sum::head(sum, batch, index));
        for query in 0..sizes.queries {
            if interrupted() {
                return Err(Error::Interrupted);
            }
            let (links, numbers) = (head.links(query).0, head.row(&attention.inputs()[0], query));
            let by_output = head.row(&upstream.output_gradient, query);
            let by_weights: Vec<f64> =
                links.iter().map(|link| link.kept * dot(&by_output, head.value(link.key))).collect();
            let mean: f64 = links.iter().zip(&by_weights).map(|(link, by_weight)| link.weight * by_weight).sum();
            let by_log_sum_exp = upstream.log_sum_exp_gradient.map_or(0.0, |all| all[index * sizes.queries + query]);
            let mut by_mask = by_mask.as_mut().map(|sum| (sum.layout.row(batch, index, query), &mut sum.numbers));

            for (link, by_weight) in links.iter().zip(by_weights) {
                let by_score = link.weight * (by_weight - mean + by_log_sum_exp);
                let add = |sum: &mut Option<&mut [f64]>, row: usize, factor: f64, numbers: &[f64]| {
                    sum.iter_mut().for_each(|sum| add_scaled(&mut sum[row * numbers.len()..], factor, numbers));
                };
                add(&mut by_query, query, by_score * link.slope, head.key(link.key));
                add(&mut by_key, link.key, by_score * link.slope, &numbers);
                add(&mut by_value, link.key, link.weight * link.kept, &by_output);
                by_mask.iter_mut().for_each(|(place, sum)| sum[place(link.key)] += by_score);
            }
        }
    }
    for (mut gradient, sum) in gradients.into_iter().flatten().zip(sums.into_iter().flatten()) {
        gradient.fill(|index| sum.numbers[index]);
    }
    Ok(())
}
