//! Choosing a token from logits.

use std::collections::{HashMap, HashSet};

use monojog_cpu::{Level, Softmax};
use monojog_ops::random_bits;

use super::entropy::{EntropyFilters, TOP_H_TOKENS, top_h_count, total};
use crate::{Error, GenerateOptions, Logprobs};

/// Checked sampling settings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub by_entropy: EntropyFilters,
}

impl Sampling {
    /// Draws from the model's own distribution.
    pub const NEUTRAL: Self = Self {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        by_entropy: EntropyFilters::NONE,
    };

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
            presence_penalty: pick(
                "presence_penalty",
                options.presence_penalty,
                self.presence_penalty,
                [-2.0, 2.0],
                "from -2 to 2",
            )?,
            frequency_penalty: pick(
                "frequency_penalty",
                options.frequency_penalty,
                self.frequency_penalty,
                [-2.0, 2.0],
                "from -2 to 2",
            )?,
            by_entropy: self.by_entropy,
        })
    }
}

/// One request's sampler. A draw depends only on the seed and the position.
#[derive(Clone)]
pub struct Sampler {
    level: Level,
    settings: Sampling,
    seed: u64,
    /// Ids from here on are never chosen.
    choices: usize,
    bias: Vec<(u32, f32)>,
    /// The distinct tokens among the first `counted` of the history, and how often each of the reply's has come.
    seen: HashSet<u32>,
    replied: HashMap<u32, f32>,
    counted: usize,
}

impl Sampler {
    pub fn new(level: Level, settings: Sampling, seed: u64, choices: usize, bias: Vec<(u32, f32)>) -> Self {
        Self { level, settings, seed, choices, bias, seen: HashSet::new(), replied: HashMap::new(), counted: 0 }
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    pub fn is_greedy(&self) -> bool {
        self.settings.temperature == 0.0
    }

    /// Counts the tokens of `history`, which is at first the prompt, and only ever grows from one call to the next.
    pub fn read(&mut self, history: &[u32]) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let (is_reply, new) = (self.counted > 0, &history[std::mem::replace(&mut self.counted, history.len())..]);
        if repetition_penalty != 1.0 {
            self.seen.extend(new);
        }
        if is_reply && (presence_penalty, frequency_penalty) != (0.0, 0.0) {
            new.iter().for_each(|&token| *self.replied.entry(token).or_default() += 1.0);
        }
    }

    /// [Reads](Self::read) `history`, and applies the penalties and the bias.
    pub fn adjust(&mut self, logits: &mut [f32], history: &[u32]) {
        self.read(history);
        let Sampling { repetition_penalty: penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        for &token in &self.seen {
            penalise(&mut logits[token as usize], penalty);
        }
        self.replied
            .iter()
            .for_each(|(&token, count)| logits[token as usize] -= presence_penalty + frequency_penalty * count);
        self.bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
    }

    /// The token at `position`.
    pub fn draw(&self, logits: &[f32], position: usize, softmax: &mut Softmax) -> Result<u32, Error> {
        let Sampling { temperature, mut top_k, top_p, min_p, by_entropy, .. } = self.settings;
        let logits = self.choices(logits);
        let largest = Softmax::largest(self.level, logits).ok_or(Error::NotFinite)?;
        let likeliest = || at_least(logits, largest).next().map_or(0, |(_, id)| id);
        if self.is_greedy() {
            return Ok(likeliest());
        }
        softmax.fill(self.level, logits, largest, temperature);
        let (weights, share) = (softmax.weights(), uniform(self.seed, position));
        if let Some(top_h) = by_entropy.top_h {
            let count = top_h_count(&self::likeliest(weights, TOP_H_TOKENS), top_h);
            top_k = if top_k == 0 { count } else { top_k.min(count) };
        }
        let has_top_k = (1..logits.len()).contains(&top_k);
        if !has_top_k && top_p == 1.0 && min_p == 0.0 && by_entropy == EntropyFilters::NONE {
            let mut left = share * softmax.total();
            let first = pass_over(&mut left, softmax.sums().iter().copied()).map(|block| block * Softmax::BLOCK);
            let chosen = first.and_then(|first| Some(first + pass_over(&mut left, weights[first..].iter().copied())?));
            return Ok(chosen.map_or_else(likeliest, |id| id as u32));
        }

        // The likeliest token has the weight 1, and passes each of the first filters.
        let (mut candidates, all): (Vec<_>, _) = if has_top_k {
            let candidates: Vec<_> =
                at_least(logits, kth_largest(logits, top_k)).map(|(_, id)| (weights[id as usize], id)).collect();
            let all = total(&candidates);
            (candidates, all)
        } else {
            // Tokens lighter than this weigh less than 1 - top_p together, so they are no candidates.
            let light = ((1.0 - f64::from(top_p)) * softmax.total() / weights.len() as f64) as f32;
            (at_least(weights, light.max(min_p).min(1.0)).collect(), softmax.total())
        };
        if top_p < 1.0 {
            let last = last_of_nucleus(&mut candidates.clone(), f64::from(top_p) * all);
            candidates.retain(|candidate| heaviest_first(candidate, &last).is_le());
        }
        candidates.retain(|(weight, _)| *weight >= min_p);
        by_entropy.apply(&mut candidates);
        let chosen = pass_over(&mut (share * total(&candidates)), candidates.iter().map(|(weight, _)| *weight));
        Ok(chosen.map_or_else(likeliest, |index| candidates[index].1))
    }

    /// Those of `token` and of the `top` likeliest.
    pub fn logprobs(&self, logits: &[f32], token: u32, top: usize, softmax: &mut Softmax) -> Result<Logprobs, Error> {
        let shift = self.log_sum_exp(logits, softmax)?;
        let logprob = |logit: f32| (f64::from(logit) - shift) as f32;
        Ok(Logprobs {
            token,
            logprob: logprob(logits[token as usize]),
            top: likeliest(logits, top).into_iter().map(|(logit, id)| (id, logprob(logit))).collect(),
        })
    }

    pub fn log_sum_exp(&self, logits: &[f32], softmax: &mut Softmax) -> Result<f64, Error> {
        let largest = Softmax::largest(self.level, logits).ok_or(Error::NotFinite)?;
        softmax.fill(self.level, logits, largest, 1.0);
        Ok(f64::from(largest) + softmax.total().ln())
    }

    /// The logits of the tokens that may be chosen.
    pub fn choices<'a>(&self, logits: &'a [f32]) -> &'a [f32] {
        &logits[..self.choices.min(logits.len())]
    }
}

/// Lowers `logit` by a factor, whatever its sign.
pub fn penalise(logit: &mut f32, penalty: f32) {
    *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
}

/// The `count` largest logits with their tokens, the largest first. None is -∞.
pub fn likeliest(logits: &[f32], count: usize) -> Vec<(f32, u32)> {
    let count = count.min(logits.len());
    let mut found: Vec<_> =
        if count > 0 { at_least(logits, kth_largest(logits, count).max(f32::MIN)).collect() } else { Vec::new() };
    found.sort_by(|a, b| b.0.total_cmp(&a.0));
    found.truncate(count);
    found
}

fn heaviest_first(a: &(f32, u32), b: &(f32, u32)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

/// The lightest of the fewest candidates that weigh `wanted` together. Halving finds it with no sorting.
fn last_of_nucleus(mut candidates: &mut [(f32, u32)], mut wanted: f64) -> (f32, u32) {
    while candidates.len() > 1 {
        candidates.select_nth_unstable_by(candidates.len() / 2, heaviest_first);
        let (heavier, lighter) = candidates.split_at_mut(candidates.len() / 2);
        let weight = total(heavier);
        (candidates, wanted) = if weight >= wanted { (heavier, wanted) } else { (lighter, wanted - weight) };
    }
    candidates[0]
}

/// The place of the weight that `left` runs out in. What is left of it stays.
fn pass_over(left: &mut f64, mut weights: impl Iterator<Item = f32>) -> Option<usize> {
    weights.position(|weight| {
        let is_within = *left < f64::from(weight);
        *left -= if is_within { 0.0 } else { f64::from(weight) };
        is_within
    })
}

/// The numbers that are looked over at once, which the compiler does with vectors.
const GLANCE: usize = 32;

fn reaches(numbers: &[f32], floor: f32) -> bool {
    numbers.iter().fold(false, |found, number| found | (*number >= floor))
}

/// The numbers that reach `floor`, with their places.
fn at_least(numbers: &[f32], floor: f32) -> impl Iterator<Item = (f32, u32)> {
    let runs = numbers.chunks(GLANCE).zip((0..).step_by(GLANCE)).filter(move |(run, _)| reaches(run, floor));
    runs.flat_map(move |(run, first)| run.iter().copied().zip(first..).filter(move |(number, _)| *number >= floor))
}

/// Keeps a pool of contenders, cut back to the best `k` whenever it doubles, so most logits cost one comparison.
fn kth_largest(logits: &[f32], k: usize) -> f32 {
    let cut = |pool: &mut Vec<f32>| {
        let kth = *pool.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        pool.truncate(k);
        kth
    };
    let (mut pool, mut bar) = (Vec::new(), f32::NEG_INFINITY);
    for run in logits.chunks(GLANCE) {
        for &logit in if reaches(run, bar) { run } else { &[] } {
            if logit >= bar {
                pool.push(logit);
                if pool.len() == 2 * k {
                    bar = cut(&mut pool);
                }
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

    const DRAWS: usize = 20_000;

    fn sampler(settings: Sampling, choices: usize) -> Sampler {
        Sampler::new(Level::detect().unwrap(), settings, 3, choices, Vec::new())
    }

    /// How often each token is drawn, over many positions.
    fn shares(settings: Sampling, choices: usize) -> [f32; 5] {
        let (sampler, mut softmax, mut counts) = (sampler(settings, choices), Softmax::default(), [0; 5]);
        for position in 0..DRAWS {
            counts[sampler.draw(&PROBABILITIES.map(f32::ln), position, &mut softmax).unwrap() as usize] += 1;
        }
        counts.map(|count| count as f32 / DRAWS as f32)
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
    fn temperature_comes_before_top_p_and_top_p_before_min_p() {
        let cool = Sampling { temperature: 0.5, ..Sampling::NEUTRAL };
        // Squared, the best two hold 88%, and the third weighs 0.14 of the best.
        assert_draws(Sampling { top_p: 0.8, ..cool }, [0.0, 0.16, 0.0, 0.09, 0.0]);
        assert_draws(Sampling { min_p: 0.2, ..cool }, [0.0, 0.16, 0.0, 0.09, 0.0]);
        // Of the three that pass min-p, the best two would already hold 82%.
        assert_draws(Sampling { top_p: 0.75, min_p: 0.3, ..Sampling::NEUTRAL }, [0.0, 0.4, 0.0, 0.3, 0.15]);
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
        sampler(Sampling { repetition_penalty: 2.0, ..Sampling::NEUTRAL }, 3).adjust(&mut logits, &[0, 0, 1]);
        assert_eq!(logits, [-4.0, 1.0, 0.5]);
    }

    #[test]
    fn presence_and_frequency_count_only_the_reply() {
        let settings = Sampling { presence_penalty: 0.5, frequency_penalty: 2.0, ..Sampling::NEUTRAL };
        let (mut sampler, mut logits) = (Sampler { bias: vec![(0, 7.0)], ..sampler(settings, 3) }, [0.0; 3]);
        sampler.adjust(&mut [0.0; 3], &[0, 1]);
        sampler.adjust(&mut logits, &[0, 1, 1, 2, 1]);
        assert_eq!(logits, [7.0, -4.5, -2.5]);
    }

    #[test]
    fn draws_reach_every_block_on_every_level() {
        let mut logits = [f32::NEG_INFINITY; 1000];
        (logits[3], logits[256], logits[999]) = (0.0, 0.0, 2_f32.ln());
        for level in Level::available() {
            let (sampler, mut softmax) = (Sampler { level, ..sampler(Sampling::NEUTRAL, 1000) }, Softmax::default());
            let drawn: Vec<u32> =
                (0..4000).map(|position| sampler.draw(&logits, position, &mut softmax).unwrap()).collect();
            let counts = [3, 256, 999].map(|id| drawn.iter().filter(|&&token| token == id).count());
            assert_eq!(counts.iter().sum::<usize>(), 4000);
            assert!(
                counts.iter().zip([1000, 1000, 2000]).all(|(count, expected)| count.abs_diff(expected) < 120),
                "{counts:?}"
            );
        }
    }

    #[test]
    fn a_nan_anywhere_is_an_error() {
        for place in [0, 17, 39] {
            let mut logits = [1.0; 40];
            logits[place] = f32::NAN;
            assert!(matches!(
                sampler(Sampling::NEUTRAL, 40).draw(&logits, 0, &mut Softmax::default()),
                Err(Error::NotFinite)
            ));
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
