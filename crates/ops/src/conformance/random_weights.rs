//! Seeded weights for any plan.

use crate::{FloatFormat, MatrixView, Op, Plan, WeightId, WeightSource};

/// Weights that keep activations near unit size. Every third matrix is stored transposed.
pub struct RandomWeights {
    plan: Plan,
    format: FloatFormat,
    bytes: Vec<Vec<u8>>,
}

impl RandomWeights {
    /// The same weights for the same plan and format.
    pub fn new(plan: &Plan, format: FloatFormat) -> Self {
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
        Self { plan: plan.clone(), format, bytes }
    }
}

impl WeightSource for RandomWeights {
    fn view(&self, id: WeightId) -> MatrixView<'_> {
        let shape @ [rows, columns] = [self.plan.weights()[id.0].rows(), self.plan.weights()[id.0].columns()];
        let strides = if id.0 % 3 == 2 { [1, rows as isize] } else { [columns as isize, 1] };
        MatrixView::new(&self.bytes[id.0], self.format, 0, shape, strides)
    }
}
