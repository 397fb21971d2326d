//! Threads for work on text, which has no part in a step.

use std::{io, panic, thread};

/// `work` on each index below `count`, on up to so many `threads`, each of which takes at least `least`.
pub fn map_in_order<T: Send>(
    count: usize,
    [threads, least]: [usize; 2],
    work: impl Fn(usize) -> T + Sync,
) -> io::Result<Vec<T>> {
    let share = count.div_ceil(threads).max(least);
    let from = |first: usize| (first..count.min(first + share)).map(&work).collect::<Vec<_>>();
    thread::scope(|scope| {
        let spawn = |first| thread::Builder::new().spawn_scoped(scope, move || from(first));
        let others = (share..count).step_by(share).map(spawn).collect::<io::Result<Vec<_>>>()?;
        let mut results = from(0);
        for other in others {
            results.extend(other.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        }
        Ok(results)
    })
}
