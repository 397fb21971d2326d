//! A checkpoint's tensors as the weights of a plan.

use std::ops::Range;

use monojog_checkpoint::{Tensor, Tensors};
use monojog_models::{Binding, Family, OUTPUT_WEIGHT, bind};
use monojog_ops::{FloatFormat, MatrixView, Plan, WeightId, WeightSource};

use crate::Error;

pub struct StoredWeights {
    pub plan: Plan,
    /// Whether the config ties the output layer to the embeddings although the checkpoint stores a different one.
    pub untied: bool,
    tensors: Tensors,
    bindings: Vec<(Binding, FloatFormat)>,
}

impl StoredWeights {
    pub fn new(family: &dyn Family, tensors: Tensors) -> Result<Self, Error> {
        let mut plan = family.plan(family.shape().tied);
        let mut bindings = bind(family, &plan, &tensors.shapes())?;
        let untied = match (tensors.get(OUTPUT_WEIGHT), tensors.get(&bindings[0].tensor)) {
            (Some(output), Some(table)) => family.shape().tied && !output.equals(table),
            _ => false,
        };
        if untied {
            plan = family.plan(false);
            bindings = bind(family, &plan, &tensors.shapes())?;
        }
        let with_format = |binding: Binding| match bound(&tensors, &binding).format() {
            Ok(format) => Ok((binding, format)),
            Err(stored) => Err(Error::TensorType { name: binding.tensor, stored }),
        };
        let bindings = bindings.into_iter().map(with_format).collect::<Result<_, _>>()?;
        Ok(Self { plan, untied, tensors, bindings })
    }

    pub fn read_ahead(&self) {
        self.bindings.iter().for_each(|(binding, _)| bound(&self.tensors, binding).read_ahead());
    }

    /// The narrowest format that holds every matrix exactly.
    pub fn format(&self) -> FloatFormat {
        let matrices = self.plan.weights().iter().zip(&self.bindings).filter(|(weight, _)| weight.is_matrix());
        let formats = matrices.map(|(_, (_, format))| *format);
        formats.reduce(|a, b| if a == b { a } else { FloatFormat::F32 }).unwrap_or(FloatFormat::F32)
    }
}

fn bound<'a>(tensors: &'a Tensors, binding: &Binding) -> &'a Tensor {
    tensors.get(&binding.tensor).expect("`bind` names only stored tensors")
}

impl WeightSource for StoredWeights {
    fn view(&self, id: WeightId) -> MatrixView<'_> {
        let ((binding, format), weight) = (&self.bindings[id.0], &self.plan.weights()[id.0]);
        let (shape, strides) = ([weight.rows(), weight.columns()], binding.strides.map(|stride| stride as isize));
        MatrixView::new(bound(&self.tensors, binding).bytes(), *format, binding.offset, shape, strides)
    }

    fn release(&self, id: WeightId, rows: Range<usize>) {
        let ((binding, format), columns) = (&self.bindings[id.0], self.plan.weights()[id.0].columns());
        let [row_stride, column_stride] = binding.strides;
        let first = binding.offset + rows.start * row_stride;
        let last = binding.offset + (rows.end - 1) * row_stride + (columns - 1) * column_stride;
        bound(&self.tensors, binding).release(first * format.size()..(last + 1) * format.size());
    }
}
