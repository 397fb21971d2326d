//! The `tokenizers` crate panics on some malformed files, and a model's files are untrusted.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::Error;

thread_local!(static IS_CONTAINED: Cell<bool> = const { Cell::new(false) });

/// Runs `call`, and turns a panic into an error without printing it. Other panics reach the program's own hook.
pub fn contain<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let outer = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CONTAINED.get() {
                outer(info);
            }
        }));
    });
    let was_contained = IS_CONTAINED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_CONTAINED.set(was_contained);
    outcome.unwrap_or_else(|payload| {
        let cause = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(Error::TokenizerFile(cause.unwrap_or("its parts do not fit together").into()))
    })
}
