//! Seeded weights for any plan.

use std::io;
use std::ops::Range;

use crate::{FloatFormat, MatrixView, Op, Plan, WeightId, WeightSource};

/// Weights that keep activations near unit size. Every third matrix is stored transposed.
pub struct RandomWeights<'a> {
    plan: &'a Plan,
    format: FloatFormat,
    bytes: Vec<Vec<u8>>,
}

impl<'a> RandomWeights<'a> {
    /// The same weights for the same plan and format.
    pub fn new(plan: &'a Plan, format: FloatFormat) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut spreads = vec![2.0; plan.weights().len()];
        for node in plan.nodes() {
            if let Op::Linear { input, weight, .. } = node.op {
                spreads[weight.0] = (3.0 / plan.nodes()[input.0].width as f32).sqrt();
            }
        }
        let mut bytes = vec![Vec::new(); spreads.len()];
        for ((weight, spread), bytes) in plan.weights().iter().zip(spreads).zip(&mut bytes) {
            for _ in 0..weight.rows() * weight.columns() {
                format.encode((2.0 * random.f32() - 1.0) * spread, bytes);
            }
        }
        Self { plan, format, bytes }
    }
}

impl WeightSource for RandomWeights<'_> {
    fn with_rows(&self, id: WeightId, rows: Range<usize>, read: &mut dyn FnMut(MatrixView<'_>)) -> io::Result<()> {
        let weight = &self.plan.weights()[id.0];
        let strides = if id.0 % 3 == 1 { [1, weight.rows()] } else { [weight.columns(), 1] };
        let bytes = &self.bytes[id.0][rows.start * strides[0] * self.format.size()..];
        read(MatrixView { bytes, format: self.format, shape: [rows.len(), weight.columns()], strides });
        Ok(())
    }
}
