//! Asking for memory before it is needed.

use crate::simd::Line;

/// Which cache a prefetch fills.
#[derive(Clone, Copy)]
pub enum CacheLevel {
    First,
    Second,
    /// The first, taking the line from any other core so that it can be written.
    Owned,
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
            // The few processors that lack it take it for no operation.
            CacheLevel::Owned => {
                std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
            }
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        match level {
            CacheLevel::First => {
                std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
            }
            CacheLevel::Second => {
                std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
            }
            CacheLevel::Owned => {
                std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
            }
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = (address, level);
}

/// Memory to bring nearer at an even pace, while other work goes on.
#[derive(Clone, Copy)]
pub struct Lookahead {
    pub next: *const u8,
    /// The bytes that a round covers, and those between two of its prefetches.
    round: usize,
    step: usize,
}

impl Lookahead {
    pub const NONE: Self = Self { next: std::ptr::null(), round: 0, step: 0 };

    /// Covers `bytes` from `start` in the course of `rounds` rounds.
    #[inline(always)]
    pub fn spread<T>(start: *const T, bytes: usize, rounds: usize) -> Self {
        let count = bytes.div_ceil(rounds.max(1) * size_of::<Line>());
        let step = bytes.div_ceil((rounds * count).max(1));
        Self { next: start.cast(), round: count * step, step }
    }

    #[inline(always)]
    pub fn round(&mut self, level: CacheLevel) {
        // Without a known count, the compiler leaves this short loop rolled up.
        let end = self.next.wrapping_add(self.round);
        while self.next != end {
            prefetch(self.next, level);
            self.next = self.next.wrapping_add(self.step);
        }
    }
}
