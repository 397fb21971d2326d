//! Labels for tokens, cut from the text itself so that they can be read.

use std::ops::Range;
use std::str::FromStr;

use serde::Serialize;
use unicode_segmentation::UnicodeSegmentation;

/// How finely tokens are shown. A token is never split, so a unit may hold more than one grapheme or word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grouping {
    /// Each token, labelled with the whole graphemes that it touches.
    Token,
    /// Tokens that share a grapheme go together: a letter with its vowel sign, or a conjunct.
    Grapheme,
    /// Tokens that share a word go together, with the spaces before it.
    Word,
}

impl Grouping {
    /// Finest first.
    pub const ALL: [Self; 3] = [Self::Token, Self::Grapheme, Self::Word];

    /// `token`, `grapheme` or `word`.
    pub fn name(self) -> &'static str {
        ["token", "grapheme", "word"][self as usize]
    }
}

impl FromStr for Grouping {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|grouping| grouping.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("the grouping is {name:?}, but must be token, grapheme or word"))
    }
}

/// Consecutive tokens that are shown as one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    /// Their positions.
    pub tokens: Range<usize>,
    /// Their text, in whole graphemes.
    pub text: String,
}

/// `text` if it has at most `most` characters, and otherwise as many whole graphemes as fit before an ellipsis.
pub fn shorten(text: &str, most: usize) -> String {
    let Some((limit, _)) = text.char_indices().nth(most) else { return text.into() };
    let end = text.grapheme_indices(true).map(|(start, _)| start).take_while(|&start| start < limit).last();
    format!("{}…", &text[..end.unwrap_or(0)])
}

/// A text, and where in it each token lies.
#[derive(Clone, Debug, Default)]
pub struct Passage {
    text: String,
    /// Whole characters, in order and with no gaps. Tokens that share a character overlap.
    spans: Vec<Range<usize>>,
    /// By token: whether it is a control token, which stands alone.
    is_control: Vec<bool>,
}

impl Passage {
    /// Token ids as their own labels, for a model that has no tokenizer.
    pub fn of_ids(ids: &[u32]) -> Self {
        let mut passage = Self::default();
        for label in ids.iter().map(|id| format!(" {id}")) {
            passage.push(&label, [(0..label.len(), true)].into_iter());
        }
        passage
    }

    /// The whole text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Adds `text` and its tokens. Whatever lies between two tokens goes to the later one.
    pub(crate) fn push(&mut self, text: &str, tokens: impl Iterator<Item = (Range<usize>, bool)>) {
        let (base, count, mut last) = (self.text.len(), self.spans.len(), 0..0);
        for (span, is_control) in tokens {
            let start = text.floor_char_boundary(span.start).clamp(last.start, last.end);
            last = start..text.ceil_char_boundary(span.end).max(last.end);
            self.spans.push(base + last.start..base + last.end);
            self.is_control.push(is_control);
        }
        self.text += text;
        if let Some(span) = self.spans[count..].last_mut() {
            span.end = self.text.len();
        }
    }

    /// The tokens that have any of these bytes of the text.
    pub fn tokens_in(&self, bytes: Range<usize>) -> Range<usize> {
        let first = self.spans.partition_point(|span| span.end <= bytes.start);
        first..if bytes.is_empty() {
            first
        } else {
            self.spans.partition_point(|span| span.start < bytes.end).max(first)
        }
    }

    /// Every token, in units. But for [`Grouping::Token`], their texts join up to the whole text.
    pub fn units(&self, grouping: Grouping) -> Vec<Unit> {
        let graphemes = self.boundaries(|text| text.grapheme_indices(true).map(|(start, _)| start).collect());
        if grouping == Grouping::Token {
            let unit = |(token, span): (usize, &Range<usize>)| {
                let start = graphemes[graphemes.partition_point(|&start| start <= span.start) - 1];
                let end = graphemes[graphemes.partition_point(|&end| end < span.end)];
                Unit { tokens: token..token + 1, text: self.text[start..end].into() }
            };
            return self.spans.iter().enumerate().map(unit).collect();
        }

        let words = self.boundaries(|text| text.split_word_bound_indices().map(|(start, _)| start).collect());
        let (mut units, mut first) = (Vec::new(), 0);
        for next in 1..=self.spans.len() {
            let (text, end) = (&self.text[self.spans[first].start..self.spans[next - 1].end], self.spans[next - 1].end);
            let ends_unit = self.spans.get(next).is_none_or(|following| {
                let ends_word = || {
                    words.binary_search(&end).is_ok()
                        && (self.is_control[next] || !text.trim_matches([' ', '\t']).is_empty())
                };
                following.start == end
                    && graphemes.binary_search(&end).is_ok()
                    && (grouping == Grouping::Grapheme || ends_word())
            });
            if ends_unit {
                units.push(Unit { tokens: first..next, text: text.into() });
                first = next;
            }
        }
        units
    }

    /// The starts that `find` gives in the text between control tokens, the ends of those tokens, and the text's end.
    fn boundaries(&self, find: impl Fn(&str) -> Vec<usize>) -> Vec<usize> {
        let controls = self
            .spans
            .iter()
            .zip(&self.is_control)
            .filter(|(_, is_control)| **is_control)
            .map(|(span, _)| span.clone());
        let (mut boundaries, mut start) = (Vec::new(), 0);
        for control in controls.chain(std::iter::once(self.text.len()..self.text.len())) {
            boundaries
                .extend(find(&self.text[start..control.start.max(start)]).into_iter().map(|offset| start + offset));
            boundaries.push(control.start.max(start));
            start = control.end;
        }
        boundaries
    }
}
