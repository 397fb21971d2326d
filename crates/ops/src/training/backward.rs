//! From the kernels of a forward pass to those of its backward pass.

use crate::{FloatFormat, WeightId};

use super::program::{BufferId, Function, Instruction, Kernel, Program};

/// What is known so far of the gradient by one buffer.
#[derive(Clone, Default)]
struct Gradient {
    sum: Option<BufferId>,
    /// Products that are still to be added. Those of sibling layers then become one.
    terms: Vec<(BufferId, WeightId)>,
}

struct Derivation<'a> {
    program: Program,
    forward: &'a Program,
    is_trained: &'a [bool],
    /// These three are by buffer of the forward pass: whether a trained weight leads to it, its gradient, and the buffer
    /// that holds its numbers now.
    is_varied: Vec<bool>,
    gradients: Vec<Gradient>,
    current: Vec<BufferId>,
}

/// `forward` followed by its backward pass. To `recompute` is to keep only the inputs of each block, and run it again.
pub fn differentiate(forward: &Program, is_trained: &[bool], recompute: bool) -> Program {
    let (instructions, buffers) = (&forward.instructions, forward.buffers.len());
    let mut is_varied = vec![false; buffers];
    for Instruction { kernel, inputs, outputs } in instructions {
        let weights: Vec<WeightId> = match kernel {
            Kernel::Embed { table, .. } => vec![*table],
            Kernel::Norm(norm) => norm.bias.into_iter().chain([norm.gain]).collect(),
            Kernel::Product { matrices, bias, .. } => matrices.iter().chain(bias).copied().collect(),
            // The loss is last, and is always differentiated.
            Kernel::Sinusoid | Kernel::Map(_) | Kernel::Rotate { .. } | Kernel::Attend(_) | Kernel::Loss { .. } => {
                vec![]
            }
            Kernel::EmbedBack { .. }
            | Kernel::NormBack(_)
            | Kernel::MatrixGradient(_)
            | Kernel::BiasGradient(_)
            | Kernel::AttendBack(_) => unreachable!("the pass is a forward one"),
        };
        let varies = weights.iter().any(|weight| is_trained[weight.0]) || inputs.iter().any(|&input| is_varied[input]);
        outputs.iter().for_each(|&output| is_varied[output] = varies);
    }
    let (gradients, current) = (vec![Gradient::default(); buffers], (0..buffers).collect());
    let mut derivation = Derivation { program: forward.clone(), forward, is_trained, is_varied, gradients, current };

    let loss = derivation.program.instructions.pop().expect("the pass ends with the loss");
    let form = (FloatFormat::F32, forward.buffers[loss.inputs[0]].width);
    let by_input = derivation.program.push(loss.kernel, &loss.inputs, &[form])[0];
    derivation.add(loss.inputs[0], by_input);

    // The last block has only just run.
    let ends = &forward.block_ends[..if recompute { forward.block_ends.len().saturating_sub(1) } else { 0 }];
    let bounds = [&[0], ends, &[instructions.len() - 1]].concat();
    for (index, bounds) in bounds.windows(2).enumerate().rev() {
        let block = &instructions[bounds[0]..bounds[1]];
        if index < ends.len() {
            block.iter().for_each(|instruction| derivation.repeat(instruction));
        }
        block.iter().rev().for_each(|instruction| derivation.reverse(instruction));
    }
    derivation.program
}

impl Derivation<'_> {
    fn repeat(&mut self, Instruction { kernel, inputs, outputs }: &Instruction) {
        let forms: Vec<_> = outputs.iter().map(|&output| self.program.form(output)).collect();
        let again = self.program.push(kernel.clone(), &self.numbers(inputs), &forms);
        outputs.iter().zip(again).for_each(|(&output, again)| self.current[output] = again);
    }

    /// The input of a layer. A norm's or an activation's result is computed again in place of being kept: their own inputs
    /// are kept anyway, and are about to be read.
    fn layer_input(&mut self, buffer: BufferId) -> BufferId {
        let is_cheap = |kernel: &Kernel| {
            matches!(kernel, Kernel::Norm(_) | Kernel::Map(Function::Activate(_) | Function::Gate(_)))
        };
        let maker = self.forward.instructions.iter().find(|maker| maker.outputs == [buffer]);
        if let Some(maker) = maker.filter(|maker| is_cheap(&maker.kernel) && self.current[buffer] == buffer) {
            self.repeat(maker);
        }
        self.current[buffer]
    }

    fn numbers(&self, buffers: &[BufferId]) -> Vec<BufferId> {
        buffers.iter().map(|&buffer| self.current[buffer]).collect()
    }

    fn add(&mut self, buffer: BufferId, part: BufferId) {
        let form = (FloatFormat::F32, self.program.buffers[buffer].width);
        let sum = self.gradients[buffer]
            .sum
            .map(|sum| self.program.push(Kernel::Map(Function::Add), &[sum, part], &[form])[0]);
        self.gradients[buffer].sum = sum.or(Some(part));
    }

    /// Runs `kernel`, whose outputs are parts of the gradients by `buffers`.
    fn add_results(&mut self, buffers: &[BufferId], kernel: Kernel, inputs: &[BufferId]) {
        let forms: Vec<_> = buffers.iter().map(|&buffer| self.program.form(buffer)).collect();
        let parts = self.program.push(kernel, inputs, &forms);
        buffers.iter().zip(parts).for_each(|(&buffer, part)| self.add(buffer, part));
    }

    /// The whole gradient by what `kernel` made, if the loss depends on it. That of a scaled product, which only products
    /// read, is by its sum before the scale.
    fn complete(&mut self, kernel: &Kernel, output: BufferId) -> Option<BufferId> {
        let Gradient { sum, terms } = std::mem::take(&mut self.gradients[output]);
        if terms.is_empty() {
            return sum;
        }
        let (format, width) = self.program.form(output);
        let (format, scale) = match *kernel {
            Kernel::Norm(_) => (FloatFormat::F32, 1.0),
            Kernel::Product { scale, .. } => (format, scale),
            _ => (format, 1.0),
        };
        let (mut inputs, matrices): (Vec<_>, _) = terms.into_iter().unzip();
        inputs.extend(sum);
        Some(
            self.program.push(Kernel::Product { matrices, back: true, scale, bias: None }, &inputs, &[(format, width)])
                [0],
        )
    }

    fn reverse(&mut self, Instruction { kernel, inputs, outputs }: &Instruction) {
        let Some(gradient) = self.is_varied[outputs[0]].then(|| self.complete(kernel, outputs[0])).flatten() else {
            return;
        };
        let numbers = self.numbers(inputs);
        let both = [&numbers[..], &[gradient]].concat();
        match *kernel {
            Kernel::Embed { table, index } => {
                _ = self.program.push(Kernel::EmbedBack { table, index }, &[gradient], &[])
            }
            Kernel::Norm(norm) => {
                let onto = self.gradients[inputs[0]].sum.take();
                self.add_results(inputs, Kernel::NormBack(norm), &[&both[..], onto.as_slice()].concat());
            }
            Kernel::Product { ref matrices, bias, .. } => {
                inputs[matrices.len()..].iter().for_each(|&onto| self.add(onto, gradient));
                if let Some(bias) = bias.filter(|bias| self.is_trained[bias.0]) {
                    self.program.push(Kernel::BiasGradient(bias), &[gradient], &[]);
                }
                let operand = self.program.operand(gradient);
                for (&matrix, &input) in matrices.iter().zip(inputs) {
                    if self.is_trained[matrix.0] {
                        let numbers = self.layer_input(input);
                        self.program.push(Kernel::MatrixGradient(matrix), &[numbers, operand], &[]);
                    }
                    self.gradients[input].terms.push((operand, matrix));
                }
            }
            Kernel::Map(Function::Copy | Function::Add) => inputs.iter().for_each(|&input| self.add(input, gradient)),
            Kernel::Map(Function::Multiply) => {
                for (&input, &other) in inputs.iter().zip(numbers.iter().rev()) {
                    self.add_results(&[input], kernel.clone(), &[other, gradient]);
                }
            }
            Kernel::Map(Function::Activate(activation)) => {
                self.add_results(inputs, Kernel::Map(Function::ActivateBack(activation)), &both)
            }
            Kernel::Map(Function::Gate(activation)) => {
                self.add_results(inputs, Kernel::Map(Function::GateBack(activation)), &both)
            }
            Kernel::Map(Function::Drop(_) | Function::Scale(_)) => {
                self.add_results(inputs, kernel.clone(), &[gradient])
            }
            Kernel::Rotate { rope, .. } => self.add_results(inputs, Kernel::Rotate { rope, back: true }, &[gradient]),
            Kernel::Attend(layer) => {
                let all = [numbers, self.numbers(outputs), vec![self.program.operand(gradient)]].concat();
                self.add_results(inputs, Kernel::AttendBack(layer), &all);
            }
            Kernel::Sinusoid
            | Kernel::Loss { .. }
            | Kernel::Map(Function::ActivateBack(_) | Function::GateBack(_))
            | Kernel::EmbedBack { .. }
            | Kernel::NormBack(_)
            | Kernel::MatrixGradient(_)
            | Kernel::BiasGradient(_)
            | Kernel::AttendBack(_) => unreachable!("no gradient flows back into it"),
        }
    }
}
