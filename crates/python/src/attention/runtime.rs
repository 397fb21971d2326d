//! Each Python thread's runtime, kept from one call to the next.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use monojog_cpu::OpenMpParallel;
use monojog_cpu::attention::{Error, Runtime};
use pyo3::prelude::*;

use super::exception;
use crate::extract::whole;
use crate::signals::Signals;

/// The number of threads, if given, and the address of `GOMP_parallel`, or 0 for threads of our own.
pub type Team<'py> = (Option<Bound<'py, PyAny>>, usize);

struct Kept {
    team: (usize, usize),
    runtime: Runtime,
    signals: Arc<Signals>,
}

thread_local!(static KEPT: Cell<Option<Box<Kept>>> = const { Cell::new(None) });

/// Runs `work` without the GIL, until it is done or a signal handler raises.
pub fn run(
    py: Python<'_>,
    (threads, openmp): &Team<'_>,
    work: impl FnOnce(&mut Runtime) -> Result<(), Error> + Send,
) -> PyResult<()> {
    static CORES: OnceLock<usize> = OnceLock::new();
    let team = (whole(threads.as_ref(), "threads")?.unwrap_or_else(|| *CORES.get_or_init(monojog::cores)), *openmp);
    let mut kept = match KEPT.take().filter(|kept| kept.team == team) {
        Some(kept) => kept,
        None => Box::new(start(team).map_err(exception)?),
    };
    let outcome = py.detach(|| work(&mut kept.runtime));
    let raised = kept.signals.raise();
    KEPT.set(Some(kept));
    raised.and(outcome.map_err(exception))
}

fn start(team @ (threads, openmp): (usize, usize)) -> Result<Kept, Error> {
    let runtime = match openmp {
        0 => Runtime::new(threads),
        // SAFETY: the package looked this address up in PyTorch's library, which is never unloaded.
        address => unsafe { Runtime::on_openmp(threads, std::mem::transmute::<usize, OpenMpParallel>(address)) },
    };
    let signals = Arc::new(Signals::default());
    let watcher = Arc::clone(&signals);
    Ok(Kept { team, runtime: runtime?.with_interrupt(move || watcher.interrupted()), signals })
}
