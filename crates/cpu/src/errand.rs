//! What a thread fetches while it waits.
//!
//! One core can draw only so much from memory, so the time that it spends idle in a step of few rows is bandwidth lost.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::prefetch::{CacheLevel, prefetch};
use crate::simd::Line;

/// The lines of each stream that are asked for between two looks for real work.
const LINES_AT_ONCE: usize = 8;

/// Those of all streams together, which any second-level cache has room for.
const MOST_BYTES: usize = 192 << 10;

/// The starts of the one or two streams that a thread will read next. They are only prefetched, so any address will do.
#[derive(Default)]
pub struct Expected([AtomicUsize; 2]);

impl Expected {
    pub fn set(&self, starts: [*const Line; 2]) {
        self.0.iter().zip(starts).for_each(|(place, start)| place.store(start.addr(), Relaxed));
    }
}

/// How far a thread has come with them.
#[derive(Default)]
pub struct Errand {
    starts: [usize; 2],
    bytes: usize,
}

impl Errand {
    /// Asks for a few more lines, and says whether there were any.
    pub fn advance(&mut self, expected: &Expected) -> bool {
        let starts = expected.0.each_ref().map(|start| start.load(Relaxed));
        if starts != self.starts {
            *self = Self { starts, bytes: 0 };
        }
        let streams = starts.iter().filter(|&&start| start != 0);
        if starts[0] == 0 || self.bytes * streams.clone().count() >= MOST_BYTES {
            return false;
        }
        for start in streams {
            for line in 0..LINES_AT_ONCE {
                prefetch(
                    std::ptr::without_provenance(start + self.bytes + line * size_of::<Line>()),
                    CacheLevel::Second,
                );
            }
        }
        self.bytes += LINES_AT_ONCE * size_of::<Line>();
        true
    }
}
