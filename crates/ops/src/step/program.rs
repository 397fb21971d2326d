//! Compiling one stage of a plan: which operations fuse, and which rows each needs.

use std::collections::HashSet;

use crate::{
    Activation, Adapter, Attend, Experts, Heads, Index, Mask, NormKind, Op, Places, Plan, Rope, Stage, Value, WeightId,
};

/// What becomes of a layer's result `y` before it is stored.
#[derive(Clone, Copy)]
pub enum Finish<Layer, Operand> {
    Store,
    Scale(f32),
    Activate(Activation),
    /// activation(gate) · y, where the gate is another layer on the same input.
    Gate(Activation, Layer),
    /// operand + y.
    Onto(Operand),
}

/// A function of the numbers at the same place in its operands.
#[derive(Clone, Copy)]
pub enum Pointwise<Operand> {
    Copy,
    Scale(f32),
    Activate(Activation),
    Add(Operand),
    Multiply(Operand),
}

#[derive(Clone, Copy)]
pub struct Layer {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    /// With the value that holds its first half's result.
    pub adapter: Option<(Adapter, Value)>,
}

/// Whether two layers can read the same rows.
type Alike<'a> = dyn Fn(&Layer, &Layer) -> bool + 'a;

pub struct Projection {
    pub layer: Layer,
    pub finish: Finish<Layer, Value>,
    pub output: Value,
}

impl Projection {
    fn adapters(&self) -> impl Iterator<Item = (Adapter, Value)> + use<> {
        let gate = if let Finish::Gate(_, gate) = self.finish { gate.adapter } else { None };
        gate.into_iter().chain(self.layer.adapter)
    }
}

pub enum Kernel {
    Embed {
        table: WeightId,
        index: Index,
        output: Value,
    },
    Sinusoid {
        output: Value,
    },
    Norm {
        input: Value,
        kind: NormKind,
        size: usize,
        gain: WeightId,
        bias: Option<WeightId>,
        epsilon: f32,
        output: Value,
    },
    Map {
        input: Value,
        function: Pointwise<Value>,
        output: Value,
    },
    /// Into the form that the matrix `reader` and its siblings take.
    Convert {
        input: Value,
        reader: WeightId,
        output: Value,
    },
    /// `rope` is a place in [`Program::ropes`].
    Rotate {
        input: Value,
        rope: usize,
        output: Value,
    },
    Project {
        input: Value,
        projections: Vec<Projection>,
    },
    /// Cross-attention has no `new` keys and values.
    Attend {
        query: Value,
        new: Option<[Value; 2]>,
        layer: usize,
        attend: Attend,
        output: Value,
    },
    /// An encoder caches those for it.
    Store {
        new: [Value; 2],
        layer: usize,
        heads: Heads,
    },
    Experts {
        input: Value,
        scores: Value,
        experts: Experts,

        output: Value,
    },
}

impl Kernel {
    /// A projection's own comes last.
    pub fn inputs(&self) -> Vec<Value> {
        match self {
            Self::Embed { .. } | Self::Sinusoid { .. } => vec![],
            Self::Map { input, function: Pointwise::Add(other) | Pointwise::Multiply(other), .. } => {
                vec![*input, *other]
            }
            Self::Norm { input, .. }
            | Self::Map { input, .. }
            | Self::Convert { input, .. }
            | Self::Rotate { input, .. } => vec![*input],
            Self::Project { input, projections } => {
                let operands = projections.iter().flat_map(|projection| {
                    let low_ranks = projection.adapters().map(|(_, low_rank)| low_rank);
                    low_ranks.chain(if let Finish::Onto(operand) = projection.finish { Some(operand) } else { None })
                });
                operands.chain([*input]).collect()
            }
            Self::Attend { query, new, .. } => new.iter().flatten().chain([query]).copied().collect(),
            Self::Store { new, .. } => new.to_vec(),
            Self::Experts { input, scores, .. } => vec![*input, *scores],
        }
    }

    /// Its layers, if it is a job of those.
    pub fn projections(&self) -> Option<&[Projection]> {
        if let Self::Project { projections, .. } = self { Some(projections) } else { None }
    }

    pub fn outputs(&self) -> Vec<Value> {
        match self {
            Self::Project { projections, .. } => projections.iter().map(|projection| projection.output).collect(),
            Self::Embed { output, .. }
            | Self::Sinusoid { output }
            | Self::Norm { output, .. }
            | Self::Map { output, .. }
            | Self::Convert { output, .. }
            | Self::Rotate { output, .. }
            | Self::Experts { output, .. }
            | Self::Attend { output, .. } => vec![*output],
            Self::Store { .. } => vec![],
        }
    }
}

pub struct Instruction {
    pub kernel: Kernel,
    /// Whether no key or value depends on it, so that it runs only on the rows whose result is wanted.
    pub outputs_only: bool,
}

pub struct Program {
    pub instructions: Vec<Instruction>,
    /// By value. Those past the plan's own are converted copies, and the results of adapters' first halves.
    pub widths: Vec<usize>,
    /// The plan's, which only its last stage makes.
    pub output: Value,
    /// The distinct rotations.
    pub ropes: Vec<Rope>,
}

impl Program {
    /// Layers on one input are joined if their matrices take it in the same `form`.
    pub fn new<Form: PartialEq>(plan: &Plan, stage: Stage, form: impl Fn(WeightId) -> Form) -> Self {
        let (widths, output) = (plan.nodes().iter().map(|node| node.width).collect(), Value(plan.nodes().len() - 1));
        let mut program = Self { instructions: vec![], widths, output, ropes: vec![] };
        // Each of these may scale its input in its own way.
        let gated: HashSet<usize> = plan.gated_inputs().iter().map(|input| input.reader.0).collect();
        let alike = |a: &Layer, b: &Layer| {
            form(a.weight) == form(b.weight) && !gated.contains(&a.weight.0) && !gated.contains(&b.weight.0)
        };
        program.fuse(plan, stage, &alike);
        program.join_siblings(&alike);
        program.add_low_ranks();
        program
    }

    /// Walks back from the output, so that an operation can absorb the linear layers that only it uses.
    fn fuse(&mut self, plan: &Plan, stage: Stage, alike: &Alike<'_>) {
        let nodes = plan.nodes();
        let (has_one_reader, mut all_rows) = (plan.has_one_reader(), vec![false; nodes.len()]);
        for (index, node) in nodes.iter().enumerate().rev() {
            for input in node.op.inputs() {
                all_rows[input.0] |= all_rows[index];
            }
            if let Op::Attention { key, value, .. } = node.op {
                (all_rows[key.0], all_rows[value.0]) = (true, true);
            }
        }
        let sole = |value: Value| has_one_reader(value).then(|| &nodes[value.0].op);
        let low_ranks: Vec<(Adapter, Value)> = plan
            .adapters()
            .map(|(_, adapter)| (adapter, self.new_value(plan.weights()[adapter.down.0].rows())))
            .collect();
        let linear = |op: &Op| {
            let Op::Linear { input, weight, bias, adapter } = *op else { return None };
            Some((
                input,
                Layer { weight, bias, adapter: low_ranks.iter().copied().find(|(known, _)| Some(*known) == adapter) },
            ))
        };

        let (mut needed, mut layer) = (vec![false; nodes.len()], plan.attentions().count());
        needed[self.output.0] = true;
        for (index, node) in nodes.iter().enumerate().rev() {
            layer -= usize::from(matches!(node.op, Op::Attention { .. }));
            if let Op::Attention { key, value, attend: Attend { mask: Mask::Cross, heads, .. }, .. } = node.op
                && stage == Stage::Encoder
            {
                (needed[key.0], needed[value.0]) = (true, true);
                self.instructions.push(Instruction {
                    kernel: Kernel::Store { new: [key, value], layer, heads },
                    outputs_only: false,
                });
            }
            if needed[index] && node.stage == stage {
                let output = Value(index);
                let alone = || linear(&node.op).map(|(input, layer)| (input, layer, Finish::Store));
                let kernel = match fused_layer(&node.op, &sole, &linear, alike).or_else(alone) {
                    Some((input, layer, finish)) => {
                        Kernel::Project { input, projections: vec![Projection { layer, finish, output }] }
                    }
                    None => self.plain_kernel(plan, layer, output),
                };
                kernel.inputs().iter().filter(|input| input.0 < index).for_each(|input| needed[input.0] = true);
                self.instructions.push(Instruction { kernel, outputs_only: !all_rows[index] });
            }
        }
        self.instructions.reverse();
    }

    /// A value that the plan does not have.
    fn new_value(&mut self, width: usize) -> Value {
        self.widths.push(width);
        Value(self.widths.len() - 1)
    }

    fn plain_kernel(&mut self, plan: &Plan, layer: usize, output: Value) -> Kernel {
        match plan.nodes()[output.0].op {
            Op::Embed { table, index } => Kernel::Embed { table, index, output },
            Op::Sinusoid => Kernel::Sinusoid { output },
            Op::Norm { input, kind, gain, bias, epsilon } => {
                Kernel::Norm { input, kind, size: plan.weights()[gain.0].columns(), gain, bias, epsilon, output }
            }
            Op::Scale { input, factor } => Kernel::Map { input, function: Pointwise::Scale(factor), output },
            Op::Linear { .. } => unreachable!("it is a projection"),
            Op::Activate { input, activation } => {
                Kernel::Map { input, function: Pointwise::Activate(activation), output }
            }
            Op::Add(input, other) => Kernel::Map { input, function: Pointwise::Add(other), output },
            Op::Multiply(input, other) => Kernel::Map { input, function: Pointwise::Multiply(other), output },
            Op::Rotate { input, ref rope } => Kernel::Rotate { input, rope: rope.place_among(&mut self.ropes), output },
            Op::Attention { query, key, value, attend } => Kernel::Attend {
                query,
                new: (attend.mask != Mask::Cross).then_some([key, value]),
                layer,
                attend,
                output,
            },
            Op::Experts { input, scores, ref experts } => {
                Kernel::Experts { input, scores, experts: experts.clone(), output }
            }
        }
    }

    /// Makes one job of consecutive layers on the same input, such as query, key and value.
    fn join_siblings(&mut self, alike: &Alike<'_>) {
        self.instructions.dedup_by(|later, earlier| match (&mut later.kernel, &mut earlier.kernel) {
            (Kernel::Project { input, projections }, Kernel::Project { input: shared, projections: siblings })
                if input == shared
                    && alike(&projections[0].layer, &siblings[0].layer)
                    && later.outputs_only == earlier.outputs_only
                    && !matches!(projections[0].finish, Finish::Onto(_)) =>
            {
                siblings.append(projections);
                true
            }
            _ => false,
        });
    }

    /// Puts one job before each that has adapters, for their first halves.
    fn add_low_ranks(&mut self) {
        for instruction in std::mem::take(&mut self.instructions) {
            if let Kernel::Project { input, ref projections } = instruction.kernel {
                let first_half = |(Adapter { down, scale, .. }, output)| Projection {
                    layer: Layer { weight: down, bias: None, adapter: None },
                    finish: Finish::Scale(scale),
                    output,
                };
                let projections: Vec<_> = projections.iter().flat_map(Projection::adapters).map(first_half).collect();
                if !projections.is_empty() {
                    self.instructions
                        .push(Instruction { kernel: Kernel::Project { input, projections }, ..instruction });
                }
            }
            self.instructions.push(instruction);
        }
    }

    /// Gives a converted copy of its input to each job of layers that `needs` one for its first matrix.
    pub fn convert_inputs(&mut self, needs: impl Fn(Value, WeightId) -> bool) {
        for mut instruction in std::mem::take(&mut self.instructions) {
            if let Kernel::Project { input, projections } = &mut instruction.kernel
                && let reader = projections[0].layer.weight
                && needs(*input, reader)
            {
                let output = self.new_value(self.widths[input.0]);
                let kernel = Kernel::Convert { input: std::mem::replace(input, output), reader, output };
                self.instructions.push(Instruction { kernel, outputs_only: instruction.outputs_only });
            }
            self.instructions.push(instruction);
        }
    }

    /// For the values, each of some `kind`.
    pub fn places<Kind: PartialEq>(&self, kind: impl Fn(usize) -> Kind) -> Places<Kind> {
        let uses = |Instruction { kernel, .. }: &Instruction| {
            [kernel.inputs(), kernel.outputs()].map(|values| values.iter().map(|value| value.0).collect())
        };
        Places::new(self.widths.len(), &self.instructions.iter().map(uses).collect::<Vec<_>>(), kind)
    }
}

/// `op` as the finish of a linear layer, with that layer's input. `sole` gives the operation behind a value that has
/// one use.
fn fused_layer<'a>(
    op: &Op,
    sole: &impl Fn(Value) -> Option<&'a Op>,
    as_layer: &impl Fn(&Op) -> Option<(Value, Layer)>,
    alike: &Alike<'_>,
) -> Option<(Value, Layer, Finish<Layer, Value>)> {
    let linear = |value: Value| as_layer(sole(value)?);
    let onto =
        |change: Value, operand: Value| linear(change).map(|(input, layer)| (input, layer, Finish::Onto(operand)));
    let gated = |gate: Value, up: Value| {
        let Op::Activate { input: gate, activation } = *sole(gate)? else { return None };
        let ((input, gate), (up_input, up)) = (linear(gate)?, linear(up)?);
        (input == up_input && alike(&gate, &up)).then_some((input, up, Finish::Gate(activation, gate)))
    };
    match *op {
        Op::Activate { input, activation } => {
            linear(input).map(|(input, layer)| (input, layer, Finish::Activate(activation)))
        }
        Op::Add(left, right) => onto(right, left).or_else(|| onto(left, right)),
        Op::Multiply(left, right) => gated(left, right).or_else(|| gated(right, left)),
        _ => None,
    }
}
