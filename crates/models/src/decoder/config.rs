//! The keys that these decoders have in common.

use monojog_ops::{Activation, Bias, Heads, Mask};
use serde_json::{Value, json};

use super::{Decoder, Layer, Mixture, Storage};
use crate::positions::Positions;
use crate::{Config, Error, Position, Shape, gguf, rope};

/// Over all layers.
const MOST_EXPERTS: usize = 1 << 16;

const SLIDING: &str = "sliding_attention";
const FULL: &str = "full_attention";

/// What a family's config means by leaving a key out.
pub struct Defaults {
    pub layers: usize,
    pub width: usize,
    pub inner_width: usize,
    pub heads: usize,
    /// Without one, and where the key is null, as many as the query heads.
    pub kv_heads: Option<usize>,
    /// Without one, the width over the heads.
    pub head_size: Option<usize>,
    pub vocabulary: usize,
    pub context: usize,
    pub tied: bool,
    pub norm_epsilon: f32,
    pub rope: rope::Defaults,
}

fn heads(config: &Config, defaults: &Defaults, width: usize) -> Result<Heads, Error> {
    const KV: &str = "num_key_value_heads";
    let query = config.heads("num_attention_heads")?.unwrap_or(defaults.heads);
    let kv = config.heads(KV)?.or(config.unless_null(KV, defaults.kv_heads).flatten()).unwrap_or(query);
    let size = config.heads("head_dim")?.or(defaults.head_size).unwrap_or(width / query);
    if size == 0 {
        return Err(config.problem("num_attention_heads", "is more than hidden_size"));
    }
    if query % kv != 0 {
        return Err(config.problem(KV, format!("is {kv}, which does not divide the {query} query heads")));
    }
    Ok(Heads { query, kv, size })
}

impl Decoder {
    /// A Llama with no biases.
    pub fn read(config: &Config, defaults: &Defaults) -> Result<Self, Error> {
        let width = config.size("hidden_size")?.unwrap_or(defaults.width);
        let shape = Shape {
            layers: config.layers("num_hidden_layers")?.unwrap_or(defaults.layers),
            width,
            inner_width: config.size("intermediate_size")?.unwrap_or(defaults.inner_width),
            heads: heads(config, defaults, width)?,
            vocabulary: config.size("vocab_size")?.unwrap_or(defaults.vocabulary),
            context: config.size("max_position_embeddings")?.unwrap_or(defaults.context),
            tied: config.flag("tie_word_embeddings")?.unwrap_or(defaults.tied),
        };
        let positions = Positions::read(config, shape, Position::Rope, defaults.rope)?;
        Ok(Self {
            shape,
            layers: vec![Layer { rope: positions.rope().cloned(), mask: Mask::Causal, mixture: None }; shape.layers],
            positions,
            norm_epsilon: config.positive("rms_norm_eps")?.unwrap_or(defaults.norm_epsilon),
            activation: config.activation("hidden_act")?.unwrap_or(Activation::Silu),
            input_bias: Bias::Without,
            output_bias: Bias::Without,
            feed_forward_bias: Bias::Without,
            norms_heads: false,
            norms_changes: false,
            embedding_scale: 1.0,
            score_scale: shape.heads.scale(),
            score_cap: None,
            logit_cap: None,
            is_bidirectional: config.flag("use_bidirectional_attention")? == Some(true)
                || config.flag("is_causal")? == Some(false),
            storage: Storage::default(),
        })
    }

    /// On all four of attention's layers, if `attention_bias` says so.
    pub fn with_attention_biases(self, config: &Config) -> Result<Self, Error> {
        let bias = config.flag("attention_bias")?.unwrap_or(false).into();
        Ok(Self { input_bias: bias, output_bias: bias, ..self })
    }

    /// With a `window` in the layers that `layer_types` names, or else in those that `slides` does.
    pub fn with_window(
        mut self,
        config: &Config,
        window: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Self, Error> {
        let listed = config.list("layer_types", &format!("{FULL} or {SLIDING}"), |kind| {
            Some(kind == SLIDING).filter(|&slides| slides || kind == FULL)
        })?;
        match &listed {
            Some(listed) if listed.len() != self.layers.len() => {
                return Err(config.problem("layer_types", "must have one for each layer"));
            }
            Some(listed) if window.is_none() && listed.contains(&true) => {
                return Err(config.problem("sliding_window", "is missing"));
            }
            _ => {}
        }
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let slides = listed.as_ref().map_or_else(|| slides(index), |listed| listed[index]);
            layer.mask = window.filter(|_| slides).map_or(Mask::Causal, Mask::Window);
        }
        Ok(self)
    }

    /// With a mixture in the layers that `is_sparse` names. The config may change the counts of the `usual` one.
    pub fn with_experts(
        mut self,
        config: &Config,
        usual: Mixture,
        is_sparse: impl Fn(usize) -> bool,
    ) -> Result<Self, Error> {
        let counts = 1..=MOST_EXPERTS / self.layers.len();
        let count = config
            .whole("num_local_experts", counts.clone())?
            .or(config.whole("num_experts", counts)?)
            .unwrap_or(usual.count);
        let chosen = config.whole("num_experts_per_tok", 1..=count)?.unwrap_or(usual.chosen.min(count));
        for (index, layer) in self.layers.iter_mut().enumerate() {
            layer.mixture = is_sparse(index).then_some(Mixture { count, chosen, ..usual });
        }
        Ok(self)
    }
}

pub fn from_gguf(header: &gguf::Header<'_>) -> Result<Value, Error> {
    let count = |key| {
        Ok::<_, Error>(
            header.optional(key, |config, key| config.whole(key, 0..=u32::MAX as usize))?.filter(|&count| count > 0),
        )
    };
    let layers = header.required("block_count", Config::layers)?;
    // Either whether each layer slides, or the period of those that do not.
    let pattern = |config: &Config, key: &str| match config.get(key).and_then(Value::as_u64) {
        Some(period) => Ok(Some((1..=layers as u64).map(|layer| !layer.is_multiple_of(period)).collect())),
        None => config.list(key, "true or false", Value::as_bool),
    };
    let sliding: Option<Vec<bool>> = pattern(header.metadata, &header.key("attention.sliding_window_pattern")?)?;
    Ok(json!({
        "intermediate_size": header.required("feed_forward_length", Config::size)?,
        "num_key_value_heads": header.optional("attention.head_count_kv", Config::heads)?.or(header.optional("attention.head_count", Config::heads)?),
        "head_dim": header.head_size()?,
        "rms_norm_eps": header.required("attention.layer_norm_rms_epsilon", Config::positive)?,
        "rope_parameters": header.rope()?,
        "attention_bias": header.has("blk.0.attn_output.bias") || header.has("blk.0.attn_q.bias"),
        "mlp_bias": header.has("blk.0.ffn_up.bias"),
        "sliding_window": count("attention.sliding_window")?,
        "layer_types": sliding.map(|layers| layers.into_iter().map(|slides| if slides { SLIDING } else { FULL }).collect::<Vec<_>>()),
        "num_experts": count("expert_count")?,
        "num_experts_per_tok": count("expert_used_count")?,
    }))
}
