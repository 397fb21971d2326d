//! A checkpoint's tensors as the weights of a plan, with any that are in memory.

use std::ops::Range;
use std::sync::Arc;

use monojog_checkpoint::{Tensor, Tensors};
use monojog_models::{Binding, Family, Naming, Order, Output, bind, output_names};
use monojog_ops::{FloatFormat, MatrixView, Plan, Weight, WeightFormat, WeightId, WeightSource};

use crate::Error;

/// Where a weight is.
enum Origin {
    Stored(Binding),
    InMemory(Vec<f32>),
}

pub struct StoredWeights {
    pub plan: Plan,
    /// Whether the config ties the output layer to the embeddings although the checkpoint stores a different one.
    pub untied: bool,
    /// By weight.
    pub formats: Vec<WeightFormat>,
    origins: Vec<Origin>,
    tensors: Arc<Tensors>,
}

impl StoredWeights {
    /// A model that lacks its output layer can only embed, and is refused unless it `may_only_embed`.
    pub fn new(
        family: &dyn Family,
        naming: Naming,
        tensors: Arc<Tensors>,
        may_only_embed: impl FnOnce(&Plan) -> bool,
    ) -> Result<Self, Error> {
        let bound_with = |output| {
            let plan = family.plan(output);
            (bind_all(family, &plan, naming, &tensors), plan)
        };
        let (bindings, plan) = match bound_with(family.shape().output()) {
            (Err(missing @ monojog_models::Error::MissingTensor(_)), plan) if may_only_embed(&plan) => {
                let (bindings, plan) = bound_with(Output::None);
                (bindings.map_err(|_| missing)?, plan)
            }
            (bindings, plan) => (bindings?, plan),
        };
        let output = output_names(family, naming).iter().find_map(|name| tensors.get(name));
        let untied = plan.output_matrix() == Some(WeightId(0))
            && output.zip(bindings[0].as_ref()).is_some_and(|(output, table)| !output.equals(bound(&tensors, table)));
        let (bindings, plan) = if untied { bound_with(Output::Own) } else { (Ok(bindings), plan) };

        let mut weights =
            Self { plan, untied, formats: Vec::new(), origins: Vec::new(), tensors: Arc::clone(&tensors) };
        for (id, binding) in bindings?.into_iter().enumerate() {
            let Some(binding) = binding else {
                weights.push(vec![0.0; weights.plan.weights()[id].shape.iter().product()]);
                continue;
            };
            let wrong = |stored: &str| Error::TensorType { name: binding.tensor.clone(), stored: stored.into() };
            let (weight, shift) = (&weights.plan.weights()[id], binding.shift);
            weights.formats.push(match bound(&tensors, &binding).format().map_err(wrong)? {
                WeightFormat::Coded(coding) if !weight.is_matrix() || binding.strides != [weight.columns(), 1] => {
                    return Err(wrong(coding.name()));
                }
                format => format,
            });
            weights.origins.push(Origin::Stored(binding));
            if shift != 0.0 {
                let numbers =
                    weights.rows(WeightId(id), 0..1, &mut Vec::new()).numbers().map(|number| number + shift).collect();
                (weights.formats[id], weights.origins[id]) =
                    (WeightFormat::Float(FloatFormat::F32), Origin::InMemory(numbers));
            }
        }
        Ok(weights)
    }

    /// Weights that no file holds.
    pub fn in_memory(plan: Plan, numbers: Vec<Vec<f32>>) -> Self {
        Self { plan: plan.clone(), untied: false, formats: Vec::new(), origins: Vec::new(), tensors: Arc::default() }
            .extended(plan, numbers)
    }

    /// For a `plan` that has further weights, with these `numbers`.
    pub fn extended(mut self, plan: Plan, numbers: Vec<Vec<f32>>) -> Self {
        numbers.into_iter().for_each(|numbers| self.push(numbers));
        Self { plan, ..self }
    }

    fn push(&mut self, numbers: Vec<f32>) {
        self.formats.push(WeightFormat::Float(FloatFormat::F32));
        self.origins.push(Origin::InMemory(numbers));
    }

    /// Of everything that the weights are made of.
    pub fn hash(&self) -> u128 {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        self.tensors.scan(|bytes| hash.update(bytes));
        for origin in &self.origins {
            if let Origin::InMemory(numbers) = origin {
                hash.update(bytemuck::cast_slice(numbers));
            }
        }
        hash.digest128()
    }

    /// Maps in the weights that will be read where they lie.
    pub fn read_ahead(&self) {
        let in_place = (0..self.origins.len()).map(WeightId).filter(|&id| self.in_place(id).is_some());
        let mut tensors: Vec<_> = in_place.filter_map(|id| self.stored(id)).collect();
        tensors.sort_unstable_by_key(|stored| &stored.binding.tensor);
        tensors.dedup_by_key(|stored| &stored.binding.tensor);
        tensors.iter().for_each(|stored| stored.tensor.read_ahead());
    }

    fn stored(&self, id: WeightId) -> Option<Stored<'_>> {
        let (Origin::Stored(binding), weight) = (&self.origins[id.0], &self.plan.weights()[id.0]) else { return None };
        let ((format, columns), first_row) =
            (self.formats[id.0].row(weight.columns()), binding.offset / weight.columns());
        Some(Stored {
            binding,
            tensor: bound(&self.tensors, binding),
            format,
            shape: [weight.rows(), columns],
            first_row,
        })
    }
}

/// A weight in its file.
struct Stored<'a> {
    binding: &'a Binding,
    tensor: &'a Tensor,
    /// The element format and the shape of its rows.
    format: FloatFormat,
    shape: [usize; 2],
    /// The rows of the tensor that come before it.
    first_row: usize,
}

/// The vector that holds the input scales of a saved matrix.
pub fn scales_of(matrix: &Weight) -> Weight {
    Weight { name: format!("{}.input_scales", matrix.name), shape: vec![matrix.columns()] }
}

fn stored_scales<'a>(tensors: &'a Tensors, matrix: &Weight) -> Option<&'a Tensor> {
    let Weight { name, shape } = scales_of(matrix);
    let is_rotated = tensors.get(&matrix.name)?.format().ok()?.coding()?.is_rotated();
    tensors.get(&name).filter(|scales| {
        is_rotated && scales.shape == shape && scales.format() == Ok(WeightFormat::Float(FloatFormat::F32))
    })
}

/// As [`bind`], where the input scales that will be read count as used.
fn bind_all(
    family: &dyn Family,
    plan: &Plan,
    naming: Naming,
    tensors: &Tensors,
) -> Result<Vec<Option<Binding>>, monojog_models::Error> {
    let mut shapes = tensors.shapes();
    for matrix in plan.gated_inputs().iter().map(|input| &plan.weights()[input.reader.0]) {
        if stored_scales(tensors, matrix).is_some() {
            shapes.remove(&*scales_of(matrix).name);
        }
    }
    bind(family, plan, naming, &shapes)
}

fn bound<'a>(tensors: &'a Tensors, binding: &Binding) -> &'a Tensor {
    tensors.get(&binding.tensor).expect("`bind` names only stored tensors")
}

impl WeightSource for StoredWeights {
    fn format(&self, id: WeightId) -> WeightFormat {
        self.formats[id.0]
    }

    fn in_place(&self, id: WeightId) -> Option<MatrixView<'_>> {
        if let Origin::InMemory(numbers) = &self.origins[id.0] {
            let numbers = bytemuck::cast_slice(numbers);
            return Some(MatrixView::dense(numbers, FloatFormat::F32, self.plan.weights()[id.0].columns()));
        }
        let Stored { binding, tensor, format, shape, first_row } = self.stored(id)?;
        let (origin, strides) = match self.formats[id.0] {
            WeightFormat::Float(_) => (binding.offset, binding.strides),
            WeightFormat::Coded(_) => (first_row * shape[1], [shape[1], 1]),
        };
        (tensor.is_in_place() && binding.order == Order::Plain)
            .then(|| MatrixView::new(tensor.bytes(), format, origin, shape, strides.map(|stride| stride as isize)))
    }

    fn rows<'a>(&'a self, id: WeightId, rows: Range<usize>, buffer: &'a mut Vec<u32>) -> MatrixView<'a> {
        if let Some(view) = self.in_place(id) {
            return view.rows(rows);
        }
        let Stored { binding, tensor, format, shape: [_, columns], first_row } =
            self.stored(id).expect("what is in memory is in place");
        let (size, count) = (format.size(), rows.len());
        let row_words = (columns * size).div_ceil(4);
        buffer.resize(count * row_words, 0);
        if self.plan.weights()[id.0].is_matrix() {
            for (row, words) in rows.zip(buffer.chunks_exact_mut(row_words)) {
                tensor.read_row(first_row + binding.stored_output(row), words);
            }
        } else {
            for (output, bytes) in bytemuck::cast_slice_mut(buffer).chunks_exact_mut(size).take(columns).enumerate() {
                bytes.copy_from_slice(
                    &tensor.bytes()[(binding.offset + binding.stored_output(output)) * size..][..size],
                );
            }
        }
        MatrixView::new(bytemuck::cast_slice(buffer), format, 0, [count, columns], [(4 * row_words / size) as isize, 1])
    }

    fn input_scales(&self, id: WeightId) -> Option<Vec<f32>> {
        stored_scales(&self.tensors, &self.plan.weights()[id.0])?.numbers()
    }

    fn release(&self, id: WeightId, rows: Range<usize>) {
        let Some(Stored { binding, tensor, format, shape: [_, columns], first_row }) = self.stored(id) else { return };
        let rows = match binding.order {
            Order::Interleaved { .. } => binding.stored_output(rows.start)..binding.stored_output(rows.end - 1) + 1,
            Order::Plain | Order::Paired { .. } => rows,
        };
        if self.formats[id.0].coding().is_some() {
            return tensor
                .release((first_row + rows.start) * tensor.row_bytes()..(first_row + rows.end) * tensor.row_bytes());
        }
        let [row_stride, column_stride] = binding.strides;
        let first = binding.offset + rows.start * row_stride;
        let last = binding.offset + (rows.end - 1) * row_stride + (columns - 1) * column_stride;
        tensor.release(first * format.size()..(last + 1) * format.size());
    }
}
