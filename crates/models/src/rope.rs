//! Rotary positions in a config, in the old style (`rope_theta`, `rope_scaling`) or the new (`rope_parameters`).

use monojog_ops::{Rope, RopeScaling};

use crate::{Config, Error, Shape};

pub const ORIGINAL: &str = "original_max_position_embeddings";

/// What a family's config means by leaving a key out.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub theta: f32,
    /// How much of each head turns, in a family where that can be less than all.
    pub share: Option<f64>,
    /// Whether `yarn` is an old name for `longrope`.
    pub yarn_is_long: bool,
}

pub const USUAL: Defaults = Defaults { theta: 10_000.0, share: None, yarn_is_long: false };

/// A key of our own, for the factor that a GGUF file may divide each pair's frequency by.
pub const FREQUENCY_FACTORS: &str = "frequency_factors";

pub fn read(config: &Config, shape: Shape, defaults: Defaults) -> Result<Rope, Error> {
    const SHARE: &str = "partial_rotary_factor";
    let (head_size, context) = (shape.heads.size, shape.context);
    let nested = config.nested("rope_scaling")?.or(config.nested("rope_parameters")?);
    let rope = nested.as_ref().unwrap_or(config);
    let kind = if nested.is_some() { rope.text("rope_type")?.or(rope.text("type")?) } else { None };
    let share = rope.number(SHARE)?.or(config.number(SHARE)?).or(defaults.share).unwrap_or(1.0);
    let theta = rope.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(defaults.theta);
    if kind == Some("proportional") && head_size % 2 == 0 {
        // Its pairs are those of the whole head, and the slower ones stand still.
        let (factor, moving) = (rope.positive("factor")?.unwrap_or(1.0), (head_size as f64 * share / 2.0) as usize);
        let factors = Vec::from_iter((0..head_size / 2).map(|pair| if pair < moving { factor } else { f32::INFINITY }));
        return Ok(Rope::new(head_size, theta, RopeScaling::None).slowed(&factors));
    }
    let turned = (head_size as f64 * share) as usize;
    if defaults.share.is_none() && share != 1.0 {
        return Err(
            config.problem(SHARE, "makes rotary positions turn only part of a head, which this family never does")
        );
    }
    if turned % 2 == 1 || !(1..=head_size).contains(&turned) {
        let key = if share == 1.0 { "head_dim" } else { SHARE };
        return Err(config.problem(
            key,
            format!("makes {turned} of {head_size} numbers turn, but rotary positions need an even count"),
        ));
    }
    let original_context = config.size(ORIGINAL)?.or(rope.size(ORIGINAL)?).unwrap_or(context);
    let factors = |key: &str| rope.positives(key, turned / 2);
    let whole = match kind.unwrap_or("default") {
        kind if matches!(kind, "longrope" | "su") || (kind == "yarn" && defaults.yarn_is_long) => {
            let [short, long] = ["short_factor", "long_factor"].map(|key| rope.required(key, |_, key| factors(key)));
            let growth = rope.number("factor")?.unwrap_or(context as f64 / original_context as f64).max(1.0);
            let implied = (1.0 + growth.ln() / (original_context.max(2) as f64).ln()).sqrt();
            let amplitude = rope.positive("attention_factor")?.unwrap_or(implied as f32);
            Rope::new(turned, theta, RopeScaling::None).with_long([&short?, &long?], original_context, amplitude)
        }
        kind => Rope::new(turned, theta, scaling(rope, kind, [original_context, context])?),
    };
    Ok(factors(FREQUENCY_FACTORS)?.into_iter().fold(whole, |whole, factors| whole.slowed(&factors)).within(head_size))
}

fn scaling(rope: &Config, kind: &str, [original_context, context]: [usize; 2]) -> Result<RopeScaling, Error> {
    let required = |key| rope.required(key, Config::positive);
    let nonzero = |key| Ok::<_, Error>(rope.number(key)?.filter(|number| *number != 0.0));
    match kind {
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
        other => Err(rope.problem(
            "rope_type",
            format!("is {other:?}, but must be default, linear, dynamic, llama3, proportional, yarn or longrope"),
        )),
    }
}
