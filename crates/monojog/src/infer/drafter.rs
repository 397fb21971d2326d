//! Guessing a reply's next tokens from the text so far.
//!
//! When the last few tokens have appeared before, what followed them then is the draft. The model checks a whole draft
//! in one step, which costs little more than one token does, and keeps only the tokens that it would have chosen anyway.

use std::collections::HashMap;

/// The tokens that must match before an earlier place is considered.
const KEY: usize = 3;
/// How many earlier places are compared, latest first, and over how many tokens.
const MOST_PLACES: usize = 16;
const LONGEST_MATCH: usize = 24;
/// How many more tokens than [`KEY`] must match after a run of wrong drafts.
const MOST_CAUTION: usize = 8;

#[derive(Default)]
pub struct Drafter {
    /// The latest position that follows each key.
    latest: HashMap<[u32; KEY], usize>,
    /// By position: the one before it that follows the same key.
    earlier: Vec<Option<usize>>,
    caution: usize,
}

impl Drafter {
    /// Up to `most` tokens that may follow `tokens`, which only ever grows. A longer match earns a longer draft.
    pub fn draft(&mut self, tokens: &[u32], most: usize) -> Vec<u32> {
        for position in self.earlier.len()..tokens.len() {
            self.earlier.push(tokens[..position].last_chunk().and_then(|&key| self.latest.insert(key, position)));
        }
        let latest = tokens.last_chunk::<KEY>().and_then(|key| self.latest.get(key).copied());
        let matching = |place: usize| {
            tokens[..place]
                .iter()
                .rev()
                .zip(tokens.iter().rev())
                .take(LONGEST_MATCH)
                .take_while(|(a, b)| a == b)
                .count()
        };
        let places = std::iter::successors(latest, |&place| self.earlier[place]).take(MOST_PLACES);
        let Some((length, place)) = places.map(|place| (matching(place), place)).max() else { return Vec::new() };
        let count = if length >= KEY + self.caution { most.min(length - 1) } else { 0 };
        // A draft that reaches the end of the text goes round again, as a repeating passage does.
        tokens[place..].iter().cycle().take(count).copied().collect()
    }

    /// Hears how many tokens of its last draft were right.
    pub fn learn(&mut self, accepted: usize) {
        self.caution =
            if accepted == 0 { MOST_CAUTION.min(self.caution + 1) } else { self.caution.saturating_sub(accepted) };
    }
}

#[cfg(test)]
mod tests {
    use super::Drafter;

    #[test]
    fn the_longest_match_is_followed_and_wrong_drafts_raise_the_bar() {
        let (mut drafter, tokens) = (Drafter::default(), [9, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 0, 9, 1, 2, 3]);
        assert_eq!(drafter.draft(&tokens[..11], 9), [0; 0]);
        assert_eq!(drafter.draft(&tokens[..12], 9), [4, 5]);
        assert_eq!(drafter.draft(&tokens, 9), [4, 5, 6]);
        assert_eq!(drafter.draft(&tokens, 1), [4]);
        (0..2).for_each(|_| drafter.learn(0));
        assert_eq!(drafter.draft(&tokens, 9), [0; 0]);
    }
}
