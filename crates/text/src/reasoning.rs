//! Telling a model's reasoning from its answer, by the tags around it.

use crate::{ChatTemplate, Tokenizer};

/// Each opens and closes reasoning in the models whose template mentions it.
pub(crate) const TAGS: [[&str; 2]; 2] = [["<think>", "</think>"], ["[THINK]", "[/THINK]"]];

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The first token says whether there is any.
    Start,
    Inside,
    Answer,
}

/// Reads one reply.
#[derive(Clone)]
pub struct Reasoning {
    open: u32,
    close: u32,
    state: State,
    /// Whether white space is still being dropped from the start of a part.
    is_trimming: bool,
    /// The white space that the reasoning ends with so far.
    held: String,
}

impl Reasoning {
    /// For the reply to the conversation `prompt`, if that can start with reasoning. The template may have opened it already.
    pub fn new(tokenizer: &Tokenizer, template: &ChatTemplate, prompt: &[u32]) -> Option<Self> {
        let [open, close] = template.reasoning_tags?.map(|tag| tokenizer.token_id(tag));
        let (open, close) = (open?, close?);
        let is_blank = |id: u32| tokenizer.token_bytes(id, false).is_ok_and(|bytes| bytes.trim_ascii().is_empty());
        let last = prompt.iter().copied().rfind(|&id| !is_blank(id));
        let state = if last == Some(open) { State::Inside } else { State::Start };
        (last != Some(close)).then(|| Self {
            open,
            close,
            state,
            is_trimming: state == State::Inside,
            held: String::new(),
        })
    }

    /// The token that would open it now.
    pub fn opener(&self) -> Option<u32> {
        (self.state == State::Start).then_some(self.open)
    }

    /// Whether `token` would be part of the reasoning, or one of its tags.
    pub fn takes(&self, token: u32) -> bool {
        self.is_open() || self.opener() == Some(token)
    }

    /// Whether the next token is such, whichever it is.
    pub fn is_open(&self) -> bool {
        self.state == State::Inside
    }

    /// The `text` of the next token, as reasoning and as answer.
    pub fn push(&mut self, token: u32, text: &str) -> [String; 2] {
        if self.opener() == Some(token) || (self.is_open() && token == self.close) {
            (self.state, self.is_trimming) = (if self.is_open() { State::Answer } else { State::Inside }, true);
            return Default::default();
        }
        let text = if self.is_trimming { text.trim_start() } else { text };
        self.is_trimming &= text.is_empty();
        if !self.is_open() {
            self.state = State::Answer;
            return [String::new(), text.into()];
        }
        self.held += text;
        [self.held.drain(..self.held.trim_end().len()).collect(), String::new()]
    }
}
