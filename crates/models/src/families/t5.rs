//! T5 and Flan-T5: an encoder and a decoder with RMSNorm, no biases, unscaled scores, and a learned bias for each distance.

use monojog_ops::{Activation, Attend, Bias, Builder, Heads, Mask, Plan, Value, Weight};

use crate::{Binding, Config, Error, Family, Output, Shape, attention_layer};

/// Its positions have no limit of their own. An input is never split, so the time of one step sets this.
const CONTEXT: usize = 16384;

const BIAS_TABLE: &str = "relative_attention_bias";

struct T5 {
    /// The layers are the decoder's.
    shape: Shape,
    encoder_layers: usize,
    norm_epsilon: f32,
    activation: Activation,
    is_gated: bool,
    buckets: usize,
    max_distance: usize,
    scales_output: bool,
}

pub fn read(config: &Config) -> Result<Box<dyn Family>, Error> {
    let (encoder_layers, heads) = (config.layers("num_layers")?.unwrap_or(6), config.heads("num_heads")?.unwrap_or(8));
    let shape = Shape {
        layers: config.layers("num_decoder_layers")?.unwrap_or(encoder_layers),
        width: config.size("d_model")?.unwrap_or(512),
        inner_width: config.size("d_ff")?.unwrap_or(2048),
        heads: Heads { query: heads, kv: heads, size: config.heads("d_kv")?.unwrap_or(64) },
        vocabulary: config.size("vocab_size")?.unwrap_or(32128),
        context: CONTEXT,
        // Only the stored weights say whether it is. The config's flag says whether the output is scaled.
        tied: true,
    };
    let kind = config.text("feed_forward_proj")?.unwrap_or("relu");
    let name = if kind == "gated-gelu" { "gelu_new" } else { kind.trim_start_matches("gated-") };
    let buckets = config.whole("relative_attention_num_buckets", 4..=4096)?.unwrap_or(32);
    let max_distance = config.size("relative_attention_max_distance")?.unwrap_or(128);
    if max_distance <= buckets / 2 {
        return Err(config.problem("relative_attention_max_distance", "must be over half the buckets"));
    }
    Ok(Box::new(T5 {
        shape,
        encoder_layers,
        norm_epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-6),
        activation: match config.activation("dense_act_fn")? {
            Some(activation) => activation,
            None => {
                config.with([("feed_forward_proj", name.into())]).required("feed_forward_proj", Config::activation)?
            }
        },
        is_gated: config.flag("is_gated_act")?.unwrap_or(kind.starts_with("gated-")),
        buckets,
        max_distance,
        scales_output: config.flag("scale_decoder_outputs")?.or(config.flag("tie_word_embeddings")?).unwrap_or(true),
    }))
}

impl T5 {
    /// The encoder, or the decoder that attends to what is `encoded`.
    fn stack(&self, net: &mut Builder, mut x: Value, layers: usize, encoded: Option<Value>) -> Value {
        let plain = Attend { scale: 1.0, ..self.shape.heads.into() };
        let table = format!("block.0.layer.0.SelfAttention.{BIAS_TABLE}");
        let bias = Some(net.position_bias(&table, plain.heads.query, self.buckets, self.max_distance));
        let own = Attend { bias, mask: if encoded.is_some() { Mask::Causal } else { Mask::Full }, ..plain };
        for layer in 0..layers {
            x = net.block(&format!("block.{layer}.layer"), |net| {
                let mut x = self.part(net, 0, x, |net, normed| attend(net, "SelfAttention", [normed, normed], own));
                if let Some(encoded) = encoded {
                    x = self.part(net, 1, x, |net, normed| {
                        attend(net, "EncDecAttention", [normed, encoded], Attend { mask: Mask::Cross, ..plain })
                    });
                }
                self.part(net, 1 + usize::from(encoded.is_some()), x, |net, normed| self.feed_forward(net, normed))
            });
        }
        net.rms_norm("final_layer_norm", x, self.norm_epsilon)
    }

    /// x + change(norm(x)).
    fn part(
        &self,
        net: &mut Builder,
        index: usize,
        x: Value,
        change: impl FnOnce(&mut Builder, Value) -> Value,
    ) -> Value {
        net.scope(&index.to_string(), |net| {
            let normed = net.rms_norm("layer_norm", x, self.norm_epsilon);
            let change = change(net, normed);
            net.add(x, change)
        })
    }

    fn feed_forward(&self, net: &mut Builder, x: Value) -> Value {
        net.scope("DenseReluDense", |net| match self.is_gated {
            true => net.gated_feed_forward(
                ["wi_0", "wi_1", "wo"],
                x,
                self.shape.inner_width,
                self.activation,
                Bias::Without,
            ),
            false => net.feed_forward(["wi", "wo"], x, self.shape.inner_width, self.activation, Bias::Without),
        })
    }
}

fn attend(net: &mut Builder, name: &str, inputs: [Value; 2], attend: Attend) -> Value {
    net.scope(name, |net| attention_layer(net, ["q", "k", "v", "o"], inputs, attend, Bias::Without))
}

impl Family for T5 {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn plan(&self, output: Output) -> Plan {
        let mut net = Builder::default();
        let (encoded, table) = net.encoder(|net| {
            let (x, table) = net.embed("shared", self.shape.vocabulary, self.shape.width);
            (net.scope("encoder", |net| self.stack(net, x, self.encoder_layers, None)), table)
        });
        let encoded = net.features(encoded);
        if output == Output::None {
            return net.finish(encoded);
        }
        let x = net.embed_again(table);
        let x = net.scope("decoder", |net| self.stack(net, x, self.shape.layers, Some(encoded)));
        let x = net.scale(x, if self.scales_output { (self.shape.width as f32).sqrt().recip() } else { 1.0 });
        let logits = output.logits(&mut net, x, (table, self.shape.vocabulary), Bias::Without);
        net.finish(logits)
    }

    fn binding(&self, weight: &Weight) -> Binding {
        let shape = if weight.name.contains(BIAS_TABLE) {
            vec![self.buckets, self.shape.heads.query]
        } else {
            weight.shape.clone()
        };
        Binding { shape, ..Binding::as_is(weight) }
    }

    fn other_names(&self, tensor: &str) -> Vec<String> {
        ["encoder", "decoder"].map(|half| tensor.replace("shared", &format!("{half}.embed_tokens"))).into()
    }

    /// The first checkpoints have a table for cross-attention too, which was never read.
    fn is_spare(&self, tensor: &str) -> bool {
        tensor.ends_with("embed_tokens.weight") || tensor.contains(&format!("EncDecAttention.{BIAS_TABLE}"))
    }
}
