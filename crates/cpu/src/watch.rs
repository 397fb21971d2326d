//! Giving up a long call when its caller asks.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(50);

/// Says whether to stop. It is only ever called on the thread that made the call.
pub type Interrupt<'a> = dyn Fn() -> bool + Send + Sync + 'a;

pub struct Watch<'a> {
    /// The question, the thread that may ask it, and when that last did.
    asker: Option<(&'a Interrupt<'a>, ThreadId, Mutex<Instant>)>,
    stopped: AtomicBool,
}

impl<'a> Watch<'a> {
    pub fn new(interrupt: Option<&'a Interrupt<'a>>) -> Self {
        let asker = interrupt.map(|interrupt| (interrupt, thread::current().id(), Mutex::new(Instant::now())));
        Self { asker, stopped: AtomicBool::new(false) }
    }

    pub fn never() -> Self {
        Self::new(None)
    }

    /// Any thread may call this between pieces of work.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        if let Some((interrupt, caller, asked)) = &self.asker
            && !self.was_stopped()
            && thread::current().id() == *caller
            && let Ok(mut asked) = asked.lock()
            && asked.elapsed() > INTERVAL
        {
            self.stopped.store(interrupt(), Relaxed);
            *asked = Instant::now();
        }
        self.was_stopped()
    }

    /// The answer so far, without asking again.
    #[inline]
    pub fn was_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }
}
