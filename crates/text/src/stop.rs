//! Ending a reply at a given text, which may span tokens.

use std::mem;

/// Passes text on, less whatever may yet turn out to be the start of a stop string.
pub struct StopStrings {
    stops: Vec<String>,
    held: String,
}

impl StopStrings {
    /// Watches for `stops`, none of which may be empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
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
