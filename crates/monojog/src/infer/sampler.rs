//! Choosing a token from logits.

use std::collections::HashSet;

use monojog_ops::random_bits;

use crate::{Error, GenerateOptions};

/// Tokens this many nats below the likeliest are left out: a million of them add up to a probability of 1e-7.
const NEGLIGIBLE: f32 = -30.0;

/// Checked sampling settings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
}

impl Sampling {
    /// Draws from the model's own distribution.
    pub const NEUTRAL: Self = Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0 };

    /// These settings, overridden by those that `options` gives.
    pub fn with(self, options: &GenerateOptions) -> Result<Self, Error> {
        let pick = |name: &str, given: Option<f32>, default: f32, [low, high]: [f32; 2], rule: &str| {
            let value = given.unwrap_or(default);
            Error::unless((low..=high).contains(&value), || format!("{name} is {value}, but must be {rule}"))
                .map(|()| value)
        };
        Ok(Self {
            temperature: pick("temperature", options.temperature, self.temperature, [0.0, f32::MAX], "0 or more")?,
            top_k: options.top_k.unwrap_or(self.top_k),
            top_p: pick("top_p", options.top_p, self.top_p, [0.0, 1.0], "from 0 to 1")?,
            min_p: pick("min_p", options.min_p, self.min_p, [0.0, 1.0], "from 0 to 1")?,
            repetition_penalty: pick(
                "repetition_penalty",
                options.repetition_penalty,
                self.repetition_penalty,
                [1e-6, 1e6],
                "from 0.000001 to 1000000",
            )?,
        })
    }
}

/// One request's sampler. A draw depends only on the seed and the position.
pub struct Sampler {
    settings: Sampling,
    seed: u64,
    /// Ids from here on are never chosen.
    choices: usize,
    /// The distinct tokens among the first `counted` of the history.
    seen: HashSet<u32>,
    counted: usize,
}

impl Sampler {
    pub fn new(settings: Sampling, seed: u64, choices: usize) -> Self {
        Self { settings, seed, choices, seen: HashSet::new(), counted: 0 }
    }

    /// The token after `history`, which only ever grows from one call to the next.
    pub fn sample(&mut self, logits: &mut [f32], history: &[u32]) -> Result<u32, Error> {
        self.penalise(logits, history);
        let logits = &logits[..self.choices.min(logits.len())];
        let largest = largest(logits).ok_or(Error::NotFinite)?;
        if self.settings.temperature == 0.0 {
            return Ok(logits.iter().position(|&logit| logit == largest).unwrap_or_default() as u32);
        }
        let candidates = self.candidates(logits, largest);
        let mut left = uniform(self.seed, history.len()) * total(&candidates);
        let chosen = candidates.iter().find(|(weight, _)| {
            left -= f64::from(*weight);
            left < 0.0
        });
        Ok(chosen.unwrap_or(&candidates[0]).1)
    }

    fn penalise(&mut self, logits: &mut [f32], history: &[u32]) {
        let penalty = self.settings.repetition_penalty;
        if penalty != 1.0 {
            self.seen.extend(&history[self.counted..]);
            self.counted = history.len();
            for &token in &self.seen {
                let logit = &mut logits[token as usize];
                *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
            }
        }
    }

    /// The tokens that pass the filters, with weights in which the likeliest, which always passes, has 1.
    fn candidates(&self, logits: &[f32], largest: f32) -> Vec<(f32, u32)> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let mut floor = largest + NEGLIGIBLE * temperature;
        if (1..logits.len()).contains(&top_k) {
            floor = floor.max(kth_largest(logits, top_k));
        }
        let passing = logits.iter().zip(0..).filter(|(logit, _)| **logit >= floor);
        let mut candidates: Vec<_> = passing.map(|(logit, id)| (((logit - largest) / temperature).exp(), id)).collect();

        if top_p < 1.0 {
            let (total, top_p) = (total(&candidates), f64::from(top_p));
            // Tokens lighter than this weigh less than 1 - top_p together, so they need no sorting.
            let light = ((1.0 - top_p) * total / candidates.len() as f64) as f32;
            candidates.retain(|(weight, _)| *weight >= light.min(1.0));
            candidates.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
            let mut sum = 0.0;
            let last = candidates.iter().position(|(weight, _)| {
                sum += f64::from(*weight);
                sum >= top_p * total
            });
            candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        candidates.retain(|(weight, _)| *weight >= min_p);
        candidates
    }
}

fn total(candidates: &[(f32, u32)]) -> f64 {
    candidates.iter().map(|(weight, _)| f64::from(*weight)).sum()
}

/// The largest logit, unless it is infinite or any is NaN. Independent lanes let the compiler use vectors.
fn largest(logits: &[f32]) -> Option<f32> {
    let (groups, rest) = logits.as_chunks::<16>();
    let mut lanes = [f32::NEG_INFINITY; 16];
    for group in groups {
        lanes = std::array::from_fn(|lane| if group[lane] > lanes[lane] { group[lane] } else { lanes[lane] });
    }
    let largest = lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max);
    let any_nan = logits.iter().fold(false, |found, logit| found | logit.is_nan());
    (largest.is_finite() && !any_nan).then_some(largest)
}

/// Keeps a pool of contenders, cut back to the best `k` whenever it doubles, so most logits cost one comparison.
fn kth_largest(logits: &[f32], k: usize) -> f32 {
    let cut = |pool: &mut Vec<f32>| {
        let kth = *pool.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        pool.truncate(k);
        kth
    };
    let (mut pool, mut bar) = (Vec::new(), f32::NEG_INFINITY);
    for &logit in logits {
        if logit >= bar {
            pool.push(logit);
            if pool.len() == 2 * k {
                bar = cut(&mut pool);
            }
        }
    }
    cut(&mut pool)
}

/// A number in [0, 1).
fn uniform(seed: u64, position: usize) -> f64 {
    (random_bits(seed, position as u64) >> 11) as f64 / (1_u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    /// How often each token is drawn, over many positions.
    fn shares(settings: Sampling, choices: usize) -> [f32; 5] {
        let (mut sampler, history, mut counts) = (Sampler::new(settings, 3, choices), vec![0; 20_000], [0; 5]);
        for position in 0..history.len() {
            counts[sampler.sample(&mut PROBABILITIES.map(f32::ln), &history[..position]).unwrap() as usize] += 1;
        }
        counts.map(|count| count as f32 / history.len() as f32)
    }

    fn assert_draws(settings: Sampling, weights: [f32; 5]) {
        let total: f32 = weights.iter().sum();
        for (share, weight) in shares(settings, 5).into_iter().zip(weights) {
            assert!((share - weight / total).abs() < 0.012 && (weight > 0.0 || share == 0.0), "{settings:?}: {share}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let neutral = Sampling::NEUTRAL;
        assert_draws(neutral, PROBABILITIES);
        assert_draws(Sampling { temperature: 0.5, ..neutral }, PROBABILITIES.map(|p| p * p));
        assert_draws(Sampling { top_k: 2, ..neutral }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_draws(Sampling { top_p: 0.75, ..neutral }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_draws(Sampling { min_p: 0.2, ..neutral }, [0.1, 0.4, 0.0, 0.3, 0.15]);
        // After top-k, the best two already hold 82%.
        assert_draws(Sampling { top_k: 3, top_p: 0.75, ..neutral }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    }

    #[test]
    fn extreme_settings_tend_to_the_likeliest_token() {
        let (neutral, likeliest) = (Sampling::NEUTRAL, [0.0, 1.0, 0.0, 0.0, 0.0]);
        for tiny in [0.0, 1e-4, 1e-40] {
            assert_draws(Sampling { temperature: tiny, ..neutral }, likeliest);
            assert_draws(Sampling { top_p: tiny, ..neutral }, likeliest);
        }
        assert_draws(Sampling { min_p: 1.0, ..neutral }, likeliest);
        assert_draws(Sampling { temperature: f32::MAX, ..neutral }, [1.0; 5]);
    }

    #[test]
    fn spare_ids_are_never_chosen() {
        assert_eq!(shares(Sampling::NEUTRAL, 1), [1.0, 0.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn the_penalty_lowers_each_distinct_token_once() {
        let mut logits = [-2.0, 2.0, 0.5];
        Sampler::new(Sampling { repetition_penalty: 2.0, ..Sampling::NEUTRAL }, 0, 3).penalise(&mut logits, &[0, 0, 1]);
        assert_eq!(logits, [-4.0, 1.0, 0.5]);
    }

    #[test]
    fn a_nan_anywhere_is_an_error() {
        for place in [0, 17, 39] {
            let mut logits = [1.0; 40];
            logits[place] = f32::NAN;
            assert!(matches!(Sampler::new(Sampling::NEUTRAL, 0, 40).sample(&mut logits, &[]), Err(Error::NotFinite)));
        }
    }

    #[test]
    fn the_kth_largest_is_that_of_a_sort() {
        let mut random = fastrand::Rng::with_seed(5);
        let logits: Vec<f32> = (0..500).map(|_| f32::from(random.i8(..))).collect();
        let mut sorted = logits.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        for k in [1, 2, 50, 250, 499] {
            assert_eq!(kth_largest(&logits, k), sorted[k - 1]);
        }
    }
}
