//! The decoder that Llama and its kin share: RMSNorm, rotary positions, grouped queries and a gated feed-forward. Each
//! family's file says where it differs.

mod config;
mod storage;

pub use config::{Defaults, from_gguf};
use monojog_ops::{Activation, Attend, Bias, Builder, Mask, Plan, Rope, Value, Weight};
use storage::Storage;

use crate::positions::Positions;
use crate::{Binding, Family, Output, Shape, gguf};

/// A mixture of experts in place of a feed-forward.
#[derive(Clone, Copy)]
pub struct Mixture {
    pub count: usize,
    pub chosen: usize,
    pub inner_width: usize,
    pub renormalise: bool,
}

/// What differs from one block to the next.
#[derive(Clone)]
pub struct Layer {
    pub rope: Option<Rope>,
    /// As in a decoder, even if the model is bidirectional.
    pub mask: Mask,
    pub mixture: Option<Mixture>,
}

pub struct Decoder {
    pub shape: Shape,
    pub positions: Positions,
    pub layers: Vec<Layer>,
    pub norm_epsilon: f32,
    pub activation: Activation,
    /// Of query, key and value; of the layer after attention; and of the feed-forward.
    pub input_bias: Bias,
    pub output_bias: Bias,
    pub feed_forward_bias: Bias,
    /// Whether each head of the queries and keys has a norm.
    pub norms_heads: bool,
    /// Whether what is added to the residual stream has one.
    pub norms_changes: bool,
    pub embedding_scale: f32,
    pub score_scale: f32,
    pub score_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    /// Whether it has been made an encoder, for embedding.
    pub is_bidirectional: bool,
    pub storage: Storage,
}

impl Decoder {
    fn attention(&self, net: &mut Builder, x: Value, layer: &Layer) -> Value {
        let Shape { width, heads, .. } = self.shape;
        let query = net.linear("q_proj", x, heads.query * heads.size, self.input_bias);
        let key = net.linear("k_proj", x, heads.kv * heads.size, self.input_bias);
        let value = net.linear("v_proj", x, heads.kv * heads.size, self.input_bias);
        let [query, key] = [("q_norm", query), ("k_norm", key)].map(|(norm, rows)| {
            let rows = if self.norms_heads { net.head_norm(norm, rows, heads.size, self.norm_epsilon) } else { rows };
            layer.rope.as_ref().map_or(rows, |rope| net.rotate(rows, rope))
        });
        let mask = match layer.mask {
            Mask::Window(size) if self.is_bidirectional => Mask::Around(size),
            _ if self.is_bidirectional => Mask::Full,
            Mask::Window(size) if size >= self.shape.context => Mask::Causal,
            mask => mask,
        };
        let mixed = net.attention(
            [query, key, value],
            Attend { heads, scale: self.score_scale, softcap: self.score_cap, bias: None, mask },
        );
        net.linear("o_proj", mixed, width, self.output_bias)
    }

    fn feed_forward(&self, net: &mut Builder, x: Value, layer: &Layer) -> Value {
        const LAYERS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
        let Some(Mixture { count, chosen, inner_width, renormalise }) = layer.mixture else {
            return net.gated_feed_forward(LAYERS, x, self.shape.inner_width, self.activation, self.feed_forward_bias);
        };
        let scores = net.linear("gate", x, count, Bias::Without);
        net.experts(("experts", LAYERS), [x, scores], inner_width, self.activation, (chosen, renormalise))
    }

    fn block(&self, net: &mut Builder, x: Value, layer: &Layer) -> Value {
        let norm = |net: &mut Builder, name: &str, x: Value| net.rms_norm(name, x, self.norm_epsilon);
        let add = |net: &mut Builder, x: Value, name: &str, change: Value| {
            let change = if self.norms_changes { norm(net, name, change) } else { change };
            net.add(x, change)
        };

        let normed = norm(net, "input_layernorm", x);
        let change = net.scope("self_attn", |net| self.attention(net, normed, layer));
        let x = add(net, x, "post_attention_layernorm", change);

        let normed =
            norm(net, if self.norms_changes { "pre_feedforward_layernorm" } else { "post_attention_layernorm" }, x);
        let change = net.scope("mlp", |net| self.feed_forward(net, normed, layer));
        add(net, x, "post_feedforward_layernorm", change)
    }

    fn stack(&self, net: &mut Builder, output: Output) -> Value {
        let (x, table) = net.embed("model.embed_tokens", self.shape.vocabulary, self.shape.width);
        let x = net.scale(x, self.embedding_scale);
        let mut x = self.positions.add_to(net, "model.embed_positions", x);
        for (index, layer) in self.layers.iter().enumerate() {
            x = net.block(&format!("model.layers.{index}"), |net| self.block(net, x, layer));
        }
        let x = net.rms_norm("model.norm", x, self.norm_epsilon);
        let x = net.features(x);
        let logits = output.logits(net, x, (table, self.shape.vocabulary), Bias::Without);
        self.logit_cap
            .filter(|_| output != Output::None)
            .map_or(logits, |cap| net.activate(logits, Activation::Cap(cap)))
    }
}

impl Family for Decoder {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn plan(&self, output: Output) -> Plan {
        let mut net = Builder::default();
        let last = if self.is_bidirectional {
            net.encoder(|net| self.stack(net, Output::None))
        } else {
            self.stack(&mut net, output)
        };
        net.finish(last)
    }

    fn prefix(&self) -> &'static str {
        "model."
    }

    fn binding(&self, weight: &Weight) -> Binding {
        self.transformers_binding(weight)
    }

    fn other_binding(&self, weight: &Weight) -> Option<Binding> {
        self.layers
            .iter()
            .find_map(|layer| layer.mixture)
            .map(|mixture| storage::with_experts_together(weight, mixture))
    }

    fn other_names(&self, tensor: &str) -> Vec<String> {
        if self.storage.is_multimodal {
            vec![format!("language_model.{tensor}"), self.module(tensor)]
        } else {
            Vec::new()
        }
    }

    fn module(&self, layer: &str) -> String {
        if self.storage.is_multimodal { layer.replacen("model.", "model.language_model.", 1) } else { layer.into() }
    }

    fn gguf_binding(&self, weight: &Weight) -> Binding {
        self.llama_cpp_binding(weight)
    }

    fn is_spare(&self, tensor: &str) -> bool {
        let sees = self.storage.is_multimodal
            && (tensor.contains("vision_tower.") || tensor.contains("multi_modal_projector."));
        sees || tensor.ends_with("rotary_emb.inv_freq") || gguf::ROPE_FACTORS.contains(&tensor)
    }
}
