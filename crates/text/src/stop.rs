//! Ending a reply at a given text, which may span tokens.

use std::mem;
use std::sync::Arc;

/// Passes text on, less whatever may yet turn out to be the start of a stop string.
#[derive(Clone)]
pub struct StopStrings {
    stops: Arc<[String]>,
    held: String,
}

impl StopStrings {
    /// Watches for `stops`, none of which may be empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops: stops.into(), held: String::new() }
    }

    /// Whether there is nothing to watch for.
    pub fn is_empty(&self) -> bool {
        self.stops.is_empty()
    }

    /// The text that is now safe to show, and whether a stop string has ended the reply.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        self.held.push_str(text);
        if let Some(end) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(end);
            return (self.flush(), true);
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let suspect = starts.find(|&start| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..])));
        (self.held.drain(..suspect.unwrap_or(self.held.len())).collect(), false)
    }

    /// The text held back, for when the reply ends some other way.
    pub fn flush(&mut self) -> String {
        mem::take(&mut self.held)
    }
}
