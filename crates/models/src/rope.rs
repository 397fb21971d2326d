//! Rotary positions in a config, in the old style (`rope_theta`, `rope_scaling`) or the new (`rope_parameters`).

use monojog_ops::{Rope, RopeScaling};

use crate::{Config, Error};

const DEFAULT_THETA: f32 = 10_000.0;

/// A key of our own, for the factor that a GGUF file may divide each pair's frequency by.
pub const FREQUENCY_FACTORS: &str = "frequency_factors";

pub fn read(config: &Config, head_size: usize, context: usize) -> Result<Rope, Error> {
    if head_size % 2 == 1 {
        return Err(config.problem("head_dim", format!("is {head_size}, but rotary positions need it even")));
    }
    let nested = config.nested("rope_scaling")?.or(config.nested("rope_parameters")?);
    let rope = nested.as_ref().unwrap_or(config);
    if rope
        .number("partial_rotary_factor")?
        .or(config.number("partial_rotary_factor")?)
        .is_some_and(|share| share != 1.0)
    {
        return Err(config.problem("partial_rotary_factor", "must be 1 for this family"));
    }
    let theta = rope.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(DEFAULT_THETA);
    let factors = rope.positives(FREQUENCY_FACTORS, head_size / 2)?;
    let scaling = nested.map(|rope| scaling(config, &rope, context)).transpose()?;
    let rope = Rope::new(head_size, theta, scaling.unwrap_or(RopeScaling::None));
    Ok(match factors {
        Some(factors) => rope.slowed(&factors),
        None => rope,
    })
}

fn scaling(config: &Config, rope: &Config, context: usize) -> Result<RopeScaling, Error> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let original_context = config.size(ORIGINAL)?.or(rope.size(ORIGINAL)?).unwrap_or(context);
    let required = |key| rope.required(key, Config::positive);
    let nonzero = |key| Ok::<_, Error>(rope.number(key)?.filter(|number| *number != 0.0));
    match rope.text("rope_type")?.or(rope.text("type")?).unwrap_or("default") {
        // Dynamic scaling starts only past `max_position_embeddings`, where the context ends.
        "default" | "dynamic" => Ok(RopeScaling::None),
        "linear" => Ok(RopeScaling::Linear { factor: required("factor")? }),
        "llama3" => {
            let (low_freq_factor, high_freq_factor) = (required("low_freq_factor")?, required("high_freq_factor")?);
            if high_freq_factor < low_freq_factor {
                return Err(rope.problem("high_freq_factor", "is below low_freq_factor"));
            }
            Ok(RopeScaling::Llama3 { factor: required("factor")?, low_freq_factor, high_freq_factor, original_context })
        }
        "yarn" => {
            let factor = rope.positive("factor")?.unwrap_or(context as f32 / original_context as f32);
            let growth = |weight: f64| 0.1 * weight * f64::from(factor).max(1.0).ln() + 1.0;
            let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
                (Some(mscale), Some(all)) => growth(mscale) / growth(all),
                _ => growth(1.0),
            };
            Ok(RopeScaling::Yarn {
                factor,
                beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
                beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
                truncate: rope.flag("truncate")?.unwrap_or(true),
                amplitude: rope.positive("attention_factor")?.unwrap_or(implied as f32),
                original_context,
            })
        }
        other => {
            Err(rope
                .problem("rope_type", format!("is {other:?}, but must be default, linear, dynamic, llama3 or yarn")))
        }
    }
}
