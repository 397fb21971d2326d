//! Filters that only a model's own settings ask for. Each weighs tokens against their share or the entropy.

/// A token's weight, in proportion to its probability, and its id.
type Candidate = (f32, u32);

/// `top_h` looks at no more than this many of the likeliest tokens.
pub const TOP_H_TOKENS: usize = 100;

/// Those that are on, named as in transformers. Each is between 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EntropyFilters {
    pub top_h: Option<f32>,
    pub typical_p: Option<f32>,
    pub epsilon_cutoff: Option<f32>,
    pub eta_cutoff: Option<f32>,
}

impl EntropyFilters {
    pub const NONE: Self = Self { top_h: None, typical_p: None, epsilon_cutoff: None, eta_cutoff: None };

    /// Applies all but `top_h`, which comes before the other filters. At least one candidate stays.
    pub fn apply(&self, candidates: &mut Vec<Candidate>) {
        if let Some(mass) = self.typical_p {
            keep_typical(candidates, mass.into());
        }
        if let Some(epsilon) = self.epsilon_cutoff {
            keep_from_share(candidates, epsilon.into());
        }
        if let Some(eta) = self.eta_cutoff.map(f64::from) {
            let share = eta.min(eta.sqrt() * (-entropy(candidates)).exp());
            keep_from_share(candidates, share);
        }
    }
}

/// How many of `heaviest_first` hold no more than the share `top_h` of their entropy; at least one.
pub fn top_h_count(heaviest_first: &[Candidate], top_h: f32) -> usize {
    let mut left = f64::from(top_h) * entropy(heaviest_first);
    let fits = |&probability: &f64| {
        left -= entropy_of(probability);
        left >= 0.0
    };
    probabilities(heaviest_first).take_while(fits).count().max(1)
}

pub fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|(weight, _)| f64::from(*weight)).sum()
}

fn probabilities(candidates: &[Candidate]) -> impl Iterator<Item = f64> {
    let all = total(candidates);
    candidates.iter().map(move |(weight, _)| f64::from(*weight) / all)
}

fn entropy_of(probability: f64) -> f64 {
    if probability > 0.0 { -probability * probability.ln() } else { 0.0 }
}

fn entropy(candidates: &[Candidate]) -> f64 {
    probabilities(candidates).map(entropy_of).sum()
}

/// Keeps the tokens whose surprise is nearest the entropy, until their probabilities reach `mass`.
fn keep_typical(candidates: &mut Vec<Candidate>, mut mass: f64) {
    let entropy = entropy(candidates);
    let distances: Vec<_> =
        probabilities(candidates).map(|probability| ((probability.ln() + entropy).abs(), probability)).collect();
    let mut nearest_first = distances.clone();
    nearest_first.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let completes = |(_, probability): &(f64, f64)| {
        mass -= probability;
        mass <= 0.0
    };
    let farthest = nearest_first.into_iter().find(completes).map_or(f64::INFINITY, |(distance, _)| distance);
    let mut distances = distances.into_iter();
    candidates.retain(|_| distances.next().is_some_and(|(distance, _)| distance <= farthest));
}

/// Keeps the heaviest, and all that have `share` of the weight.
fn keep_from_share(candidates: &mut Vec<Candidate>, share: f64) {
    let heaviest = candidates.iter().fold(0.0, |most, (weight, _)| weight.max(most));
    let least = (share * total(candidates)).min(heaviest.into());
    candidates.retain(|(weight, _)| f64::from(*weight) >= least);
}
