//! What this machine can do at best, for judging a measured speed.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use crate::level::{Level, with_simd};
use crate::memory::Region;
use crate::pool::Pool;
use crate::simd::{ByteDot, LANES, Simd};

/// Far larger than any processor's caches.
const READ_LINES: usize = (1 << 30) / (4 * LANES);
const ROUNDS: usize = 4_000_000;
const RUNS: usize = 7;

/// The best rates of several runs, on all the given threads.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Bytes read from memory per second.
    pub read: f64,
    /// Operations on f32 per second; a multiply-add is two.
    pub f32: f64,
    /// The same on bf16, where the level has it.
    pub bf16: Option<f64>,
    /// The same on int8.
    pub int8: f64,
}

/// Measures for a few seconds, in 1 GiB of memory.
pub fn measure_ceilings(level: Level, threads: usize) -> io::Result<Ceilings> {
    let pool = &mut Pool::new(threads)?;
    with_simd!(level, simd => Ok(Ceilings {
        read: read_rate(simd, pool)?,
        f32: multiply_rate::<_, 1>(simd, pool),
        int8: multiply_rate::<_, 4>(simd, pool),
        bf16: level.has_bf16().then(|| multiply_rate::<_, 2>(simd, pool)),
    }))
}

/// The highest rate at which all threads do `amount` each by calling `work`.
fn best_rate(pool: &mut Pool, amount: usize, work: impl Fn(usize) + Sync) -> f64 {
    let threads = pool.threads();
    let rates = (0..RUNS).map(|_| {
        let start = Instant::now();
        pool.run(threads, &|thread, _| work(thread));
        (threads * amount) as f64 / start.elapsed().as_secs_f64()
    });
    rates.fold(0.0, f64::max)
}

/// With `DEPTH` numbers in each word.
fn multiply_rate<S: Simd, const DEPTH: usize>(simd: S, pool: &mut Pool) -> f64 {
    let operations = ROUNDS * S::ACCUMULATORS * LANES * 2 * DEPTH;
    best_rate(pool, operations, |_| {
        simd.enter(
            #[inline(always)]
            || {
                let number = black_box(f32::from_bits(0x3c00_3c00));
                let factor = simd.splat(number);
                let mut sums = [simd.zero(); 24];
                for sum in &mut sums[..S::ACCUMULATORS] {
                    *sum = simd.splat(black_box(1.0));
                }
                for _ in 0..ROUNDS {
                    for sum in &mut sums[..S::ACCUMULATORS] {
                        *sum = match DEPTH {
                            // Products of constants would be lifted out of the loop.
                            4 if matches!(S::BYTE_DOT, ByteDot::Small) => {
                                let first = simd.dot_halves(*sum, factor, factor);
                                simd.dot_halves(first, factor, factor)
                            }
                            4 if matches!(S::BYTE_DOT, ByteDot::Mixed) => simd.dot_bytes(factor, number, *sum),
                            4 => simd.dot_bytes(*sum, number, *sum),
                            2 => simd.dot_bf16(factor, factor, *sum),
                            _ => simd.mul_add(*sum, factor, factor),
                        };
                    }
                }
                for &sum in &sums[..S::ACCUMULATORS] {
                    black_box(simd.sum_lanes(sum));
                }
            },
        );
    })
}

/// Some processors read fastest in one stream a thread, and others in several.
fn read_rate<S: Simd>(simd: S, pool: &mut Pool) -> io::Result<f64> {
    let (region, share) = (Region::new(READ_LINES)?, READ_LINES / pool.threads());
    // SAFETY: each thread fills its own share.
    pool.run(pool.threads(), &|thread, _| unsafe { region.at(thread * share).write_bytes(0x3f, share) });
    let rates = [1, 2, 4, 8].map(|streams| {
        // An odd length keeps the streams out of each other's cache sets.
        let length = (share / streams - 64) | 5;
        best_rate(pool, streams * length * 4 * LANES, |thread| {
            let start = region.at(thread * share);
            simd.enter(
                #[inline(always)]
                || {
                    let mut largest = simd.zero();
                    for line in 0..length {
                        for stream in 0..streams {
                            // SAFETY: the streams lie within this thread's share.
                            largest = simd.max(largest, unsafe { simd.load(start.add(stream * length + line)) });
                        }
                    }
                    black_box(simd.max_lanes(largest));
                },
            );
        })
    });
    Ok(rates.into_iter().fold(0.0, f64::max))
}
