//! Scales for the inputs of a gated feed-forward's last layer, from the weights alone.
//!
//! The rotation spreads a weight's error over every input of its group, and a few inputs of this layer are far larger than
//! the rest. Their size shows in the rows that make them. Dividing each by a scale, and multiplying its weights by the
//! same, moves the error to where it costs less. The best scale is the root of the input's size over its weights'.

use std::sync::OnceLock;

use monojog_ops::{Coding, GatedInput, Plan, WeightFormat, WeightId, WeightSource};

use crate::pack::load_run;
use crate::pool::Pool;
use crate::recode::Recoder;
use crate::simd::{LANES, Line, Simd};
use crate::weights::STRIP;

/// No scale is further than this factor from their median, so that a dead input cannot take over its group.
const RANGE: f32 = 16.0;

/// The [input scales](WeightSource::input_scales) of each weight, once it is in its format.
pub fn input_scales<S: Simd>(
    simd: S,
    pool: &mut Pool,
    (plan, source): (&Plan, &dyn WeightSource),
    formats: &[WeightFormat],
) -> Vec<Option<Vec<f32>>> {
    let (inputs, is_rotated) =
        (plan.gated_inputs(), |format: WeightFormat| format.coding().is_some_and(Coding::is_rotated));
    let scales: Vec<OnceLock<Vec<f32>>> = formats.iter().map(|_| OnceLock::new()).collect();
    pool.run(inputs.len(), &|item, _| {
        let id = inputs[item].reader;
        let found = match is_rotated(source.format(id)) {
            true => source.input_scales(id),
            false => is_rotated(formats[id.0]).then(|| balance(simd, plan, source, inputs[item])),
        };
        found.into_iter().for_each(|found| _ = scales[id.0].set(found));
    });
    scales.into_iter().map(OnceLock::into_inner).collect()
}

fn balance<S: Simd>(simd: S, plan: &Plan, source: &dyn WeightSource, input: GatedInput) -> Vec<f32> {
    let gain: Option<Vec<f32>> = input.gain.map(|gain| source.rows(gain, 0..1, &mut Vec::new()).numbers().collect());
    let [gate, up] =
        input.makers.map(|id| sums_of_squares(simd, plan, source, id, gain.as_deref())).map(|[rows, _]| rows);
    let [_, down] = sums_of_squares(simd, plan, source, input.reader, None);
    let scale = |((gate, up), down): ((f32, f32), f32)| (gate.sqrt() * up.sqrt() / down.sqrt()).sqrt();
    let scales: Vec<f32> = gate.into_iter().zip(up).zip(down).map(scale).collect();
    let median = *scales.clone().select_nth_unstable_by(scales.len() / 2, |a, b| a.abs().total_cmp(&b.abs())).1;
    scales
        .into_iter()
        .map(|scale| scale / median)
        .map(|scale| if scale.is_nan() { 1.0 } else { scale.clamp(1.0 / RANGE, RANGE) })
        .collect()
}

/// Of each row and of each column of a matrix, whose columns are first multiplied by `gain`. Every level adds alike.
fn sums_of_squares<S: Simd>(
    simd: S,
    plan: &Plan,
    source: &dyn WeightSource,
    id: WeightId,
    gain: Option<&[f32]>,
) -> [Vec<f32>; 2] {
    let (height, width) = (plan.weights()[id.0].rows(), plan.weights()[id.0].columns());
    let (mut recoder, mut rows) = (Recoder::default(), Vec::new());
    let (mut columns, mut gains) =
        (vec![Line::default(); width.div_ceil(LANES)], vec![Line([1.0; LANES]); width.div_ceil(LANES)]);
    gain.iter().for_each(|gain| bytemuck::cast_slice_mut(&mut gains)[..width].copy_from_slice(gain));
    for first in (0..height).step_by(STRIP) {
        let strip = recoder.rows(simd, (source, id), (first..height.min(first + STRIP), width), None);
        simd.enter(
            #[inline(always)]
            || {
                for row in 0..strip.shape()[0] {
                    let mut sum = simd.zero();
                    for (index, (column, gain)) in columns.iter_mut().zip(&gains).enumerate() {
                        let numbers = simd.mul(load_run(simd, &strip, row, index * LANES), simd.read(gain));
                        let squares = simd.mul(numbers, numbers);
                        (sum, *column) = (simd.add(sum, squares), simd.line(simd.add(simd.read(column), squares)));
                    }
                    rows.push(simd.line(sum).0.iter().sum());
                }
            },
        );
    }
    source.release(id, 0..height);
    [rows, bytemuck::cast_slice(&columns)[..width].to_vec()]
}
