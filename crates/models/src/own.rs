//! Architectures that a program brings itself.

use monojog_ops::{Heads, Op, Plan};

use crate::{Config, Error, Family, Output, Shape};

/// The `model_type` of such a model, and the key of its architecture's name.
pub(crate) const OWN_TYPE: &str = "monojog_own";
pub(crate) const OWN_NAME: &str = "architecture";

/// A program's own architecture, which trains, saves, runs and can be inspected like any other.
#[derive(Clone, Copy, Debug)]
pub struct Architecture {
    /// Saved with the model, which then loads only with an architecture of that name.
    pub name: &'static str,
    /// Writes its plan: a [block](monojog_ops::Builder::block) for each layer, each with one attention of the shape's
    /// heads, and last of all a linear layer that gives the logits.
    pub plan: fn(&Shape) -> Plan,
}

struct Own {
    shape: Shape,
    plan: Plan,
}

pub(crate) fn read(config: &Config, known: Option<Architecture>) -> Result<Box<dyn Family>, Error> {
    let name = config.required(OWN_NAME, Config::text)?;
    let architecture =
        known.filter(|known| known.name == name).ok_or_else(|| Error::OwnArchitecture(format!("{name:.80}")))?;
    let heads = |key| config.required(key, Config::heads);
    let size = |key| config.required(key, Config::size);
    let shape = Shape {
        layers: config.required("num_hidden_layers", Config::layers)?,
        width: size("hidden_size")?,
        inner_width: size("intermediate_size")?,
        heads: Heads {
            query: heads("num_attention_heads")?,
            kv: heads("num_key_value_heads")?,
            size: heads("head_dim")?,
        },
        vocabulary: size("vocab_size")?,
        context: size("max_position_embeddings")?,
        tied: config.required("tie_word_embeddings", Config::flag)?,
    };
    if !shape.heads.query.is_multiple_of(shape.heads.kv) || shape.heads.query * shape.heads.size != shape.width {
        return Err(config.problem("num_attention_heads", "does not fit the KV heads and the width"));
    }
    let plan = (architecture.plan)(&shape);
    let mut names: Vec<&String> = plan.weights().iter().map(|weight| &weight.name).collect();
    names.sort_unstable();
    let reads_past_its_table = |op: &Op| matches!(*op, Op::Embed { table, index } if plan.weights()[table.0].rows() < if index == monojog_ops::Index::Token { shape.vocabulary } else { shape.context });
    let rules = [
        (plan.is_trainable(), "be a decoder alone, with no experts and no bias by distance"),
        (plan.block_outputs().len() == shape.layers, "have a block for each layer"),
        (
            plan.attentions().map(|attend| attend.heads).eq(vec![shape.heads; shape.layers]),
            "have one attention of the shape's heads for each layer",
        ),
        (
            plan.block_outputs().iter().all(|state| plan.nodes()[state.0].width == shape.width),
            "keep the shape's width between blocks",
        ),
        (
            !plan.nodes().iter().any(|node| reads_past_its_table(&node.op)),
            "have a row for every token and position in its tables",
        ),
        (
            plan.output_matrix().is_some() && plan.output_width() == shape.vocabulary,
            "end with a linear layer as wide as the vocabulary",
        ),
        (names.is_sorted_by(|a, b| a < b), "give each layer a name of its own"),
    ];
    match rules.into_iter().find(|(holds, _)| !holds) {
        Some((_, rule)) => Err(config.problem(OWN_NAME, format!("is {name:?}, whose plan must {rule}"))),
        None => Ok(Box::new(Own { shape, plan })),
    }
}

impl Family for Own {
    fn shape(&self) -> Shape {
        // Its plan alone says whether anything is tied.
        Shape { tied: false, ..self.shape }
    }

    fn plan(&self, _: Output) -> Plan {
        self.plan.clone()
    }
}
