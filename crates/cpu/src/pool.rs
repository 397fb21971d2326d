//! The threads.
//!
//! A job is a run of numbered items. Each thread starts on its own contiguous share, so that it reads weights as one
//! stream and can prefetch its next item, and then takes items from the far end of the others' shares. A job ends
//! when its items are done, not when every thread has arrived, so a thread that the system has set aside holds
//! nobody up.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_uint, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{hint, io, mem, process};

use crate::errand::{Errand, Expected};
use crate::memory::Scratch;
use crate::simd::Line;

/// The most threads that a back end runs.
pub const MAX_THREADS: usize = 1024;

/// How long an idle worker stays awake: longer than the gap between two steps of a generation.
const AWAKE: Duration = Duration::from_millis(1);

/// `GOMP_parallel`, which every OpenMP runtime on Linux has: it calls a function with an argument on so many threads.
pub type OpenMpParallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

type Job<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

/// A thread's unclaimed items: the first in the low half, and the end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    items: AtomicU64,
    asleep: AtomicBool,
    expected: Expected,
}

impl Share {
    fn claim(&self, own: bool) -> Option<usize> {
        let halves = |items: u64| (items as u32, (items >> 32) as u32);
        let claimed = self.items.fetch_update(AcqRel, Relaxed, |items| {
            let (first, end) = halves(items);
            (first < end).then(|| if own { items + 1 } else { items - (1 << 32) })
        });
        claimed.ok().map(halves).map(|(first, end)| if own { first } else { end - 1 } as usize)
    }

    /// Spins for a few microseconds, then offers the core to any thread that has real work.
    fn spin_until(&self, errand: &mut Errand, ready: impl Fn() -> bool) -> bool {
        for _ in 0..256 {
            if ready() {
                return true;
            }
            if !errand.advance(&self.expected) {
                hint::spin_loop();
            }
        }
        thread::yield_now();
        false
    }
}

struct Board {
    shares: Vec<Share>,
    job: UnsafeCell<Option<&'static Job<'static>>>,
    unfinished: AtomicUsize,
    /// Counts the jobs posted, or under OpenMP the threads that have joined this one.
    round: AtomicUsize,
    closed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `job` is written only while no item is unfinished, and read only by a thread that holds an unfinished one.
unsafe impl Sync for Board {}

impl Board {
    fn work(&self, me: usize, scratch: &mut Scratch) {
        for owner in (me..self.shares.len()).chain(0..me) {
            let mut done = 0;
            while let Some(item) = self.shares[owner].claim(owner == me) {
                // SAFETY: the claimed item keeps `Pool::run` waiting, and so keeps its job alive and in place.
                let job = unsafe { *self.job.get() }.expect("items belong to a job");
                if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| job(item, scratch))) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                }
                done += 1;
            }
            // With many threads, looking at every share takes as long as a small job, so that must not delay its end.
            let left =
                if done > 0 { self.unfinished.fetch_sub(done, Release) - done } else { self.unfinished.load(Relaxed) };
            if left == 0 {
                break;
            }
        }
    }

    /// What each of OpenMP's threads runs.
    unsafe extern "C" fn join(board: *mut c_void) {
        thread_local!(static SCRATCH: Cell<Scratch> = Cell::default());
        // SAFETY: `Pool::run` passes its own board.
        let (board, mut scratch) = (unsafe { &*board.cast::<Self>() }, SCRATCH.take());
        board.work(board.round.fetch_add(1, Relaxed) % board.shares.len(), &mut scratch);
        SCRATCH.set(scratch);
    }

    fn serve(&self, me: usize) {
        let (mut scratch, mut errand, mut seen) = (Scratch::default(), Errand::default(), 0);
        while !self.closed.load(Acquire) {
            let idle_since = Instant::now();
            while !self.shares[me].spin_until(&mut errand, || self.round.load(Acquire) != seen) {
                if idle_since.elapsed() > AWAKE {
                    self.shares[me].asleep.store(true, SeqCst);
                    if self.round.load(SeqCst) == seen {
                        thread::park();
                    }
                    self.shares[me].asleep.store(false, Relaxed);
                }
            }
            seen = self.round.load(Acquire);
            self.work(me, &mut scratch);
        }
    }
}

/// The calling thread and its workers.
pub struct Pool {
    board: Arc<Board>,
    workers: Vec<Thread>,
    scratch: Scratch,
    errand: Errand,
    /// The process that the workers are in.
    process: u32,
    /// Takes the place of the workers.
    openmp: Option<OpenMpParallel>,
}

impl Pool {
    fn without_workers(threads: usize, openmp: Option<OpenMpParallel>) -> Self {
        assert!((1..=MAX_THREADS).contains(&threads));
        let board = Arc::new(Board {
            shares: (0..threads).map(|_| Share::default()).collect(),
            job: UnsafeCell::new(None),
            unfinished: AtomicUsize::new(0),
            round: AtomicUsize::new(0),
            closed: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        Self {
            board,
            workers: Vec::new(),
            scratch: Scratch::default(),
            errand: Errand::default(),
            process: process::id(),
            openmp,
        }
    }

    /// # Safety
    /// `parallel` must be `GOMP_parallel`.
    pub unsafe fn on_openmp(threads: usize, parallel: OpenMpParallel) -> Self {
        Self::without_workers(threads, Some(parallel))
    }

    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool = Self::without_workers(threads, None);
        for me in 1..threads {
            let board = Arc::clone(&pool.board);
            let worker = thread::Builder::new().name(format!("monojog-{me}")).spawn(move || board.serve(me));
            let worker = worker
                .map_err(|error| io::Error::new(error.kind(), format!("cannot start {threads} threads: {error}")))?;
            pool.workers.push(worker.thread().clone());
        }
        Ok(pool)
    }

    /// Starts workers in a forked child, which inherits none, and in which OpenMP would wait for ever for its own.
    pub fn revive(&mut self) -> io::Result<()> {
        if self.process != process::id() {
            mem::forget(mem::replace(self, Self::new(self.threads())?));
        }
        Ok(())
    }

    pub fn threads(&self) -> usize {
        self.board.shares.len()
    }

    /// Tells of a later job of so many `items`, each of which first reads the streams at its `starts`. A thread that has to
    /// wait before then prefetches those of its first item. One that has none asks about the item past the last.
    pub fn expect(&self, items: usize, starts: impl Fn(usize) -> [*const Line; 2]) {
        for (owner, share) in self.board.shares.iter().enumerate() {
            share.expected.set(starts((items * owner).div_ceil(self.threads())));
        }
    }

    /// Calls `job` once for each of `0..items`, and returns when all calls have.
    pub fn run(&mut self, items: usize, job: &Job<'_>) {
        if items <= 1 || self.threads() == 1 {
            return (0..items).for_each(|item| job(item, &mut self.scratch));
        }
        let (board, threads) = (&*self.board, self.threads() as u64);
        let items = u64::from(u32::try_from(items).expect("a job has fewer than 2³² items"));
        // SAFETY: the last job has no unfinished item, and this call outlasts every use of this one.
        unsafe { *board.job.get() = Some(mem::transmute::<&Job<'_>, &'static Job<'static>>(job)) };
        board.unfinished.store(items as usize, Relaxed);
        for (owner, share) in (0..).zip(&board.shares) {
            let (first, end) = ((items * owner).div_ceil(threads), (items * (owner + 1)).div_ceil(threads));
            share.items.store(end << 32 | first, Release);
        }
        if let Some(parallel) = self.openmp {
            board.round.store(0, Relaxed);
            // SAFETY: `on_openmp` vouched for the function, which returns only when every call of `join` has.
            unsafe { parallel(Board::join, (&raw const *board).cast_mut().cast(), threads as c_uint, 0) };
        } else {
            self.announce();
            board.work(0, &mut self.scratch);
        }
        while !board.shares[0].spin_until(&mut self.errand, || board.unfinished.load(Acquire) == 0) {}
        if let Some(payload) = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            panic::resume_unwind(payload);
        }
    }

    fn announce(&self) {
        self.board.round.fetch_add(1, SeqCst);
        for (worker, share) in self.workers.iter().zip(&self.board.shares[1..]) {
            if share.asleep.load(SeqCst) {
                worker.unpark();
            }
        }
    }
}

impl Drop for Pool {
    /// The workers are not joined: they borrow nothing, and in a forked child they do not exist.
    fn drop(&mut self) {
        self.board.closed.store(true, Release);
        self.announce();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once_whether_workers_are_awake_or_asleep() {
        let mut pool = Pool::new(5).unwrap();
        for round in 0..3000 {
            let counts: Vec<AtomicUsize> = (0..round % 23).map(|_| AtomicUsize::new(0)).collect();
            pool.run(counts.len(), &|item, _| _ = counts[item].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            if round % 500 == 0 {
                thread::sleep(3 * AWAKE);
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::new(3).unwrap();
        assert!(panic::catch_unwind(AssertUnwindSafe(|| pool.run(9, &|item, _| assert_ne!(item, 8)))).is_err());
        let total = AtomicUsize::new(0);
        pool.run(9, &|item, _| _ = total.fetch_add(item, Relaxed));
        assert_eq!(total.into_inner(), 36);
    }
}
