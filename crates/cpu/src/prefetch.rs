//! Asking for memory before it is needed.

use crate::simd::Line;

/// Which cache a prefetch fills.
#[derive(Clone, Copy)]
pub enum CacheLevel {
    First,
    Second,
}

/// Asks for the line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8, level: CacheLevel) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match level {
            CacheLevel::First => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            CacheLevel::Second => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (address, level);
}

/// Memory to bring nearer at an even pace, while other work goes on.
#[derive(Clone, Copy)]
pub struct Lookahead {
    pub next: *const u8,
    /// The prefetches in each round, and the bytes between them.
    count: usize,
    step: usize,
}

impl Lookahead {
    pub const NONE: Self = Self { next: std::ptr::null(), count: 0, step: 0 };

    /// Covers `bytes` from `start` in the course of `rounds` rounds.
    #[inline(always)]
    pub fn spread<T>(start: *const T, bytes: usize, rounds: usize) -> Self {
        let count = bytes.div_ceil(rounds.max(1) * size_of::<Line>());
        Self { next: start.cast(), count, step: bytes.div_ceil((rounds * count).max(1)) }
    }

    #[inline(always)]
    pub fn round(&mut self, level: CacheLevel) {
        for _ in 0..self.count {
            prefetch(self.next, level);
            self.next = self.next.wrapping_add(self.step);
        }
    }
}
