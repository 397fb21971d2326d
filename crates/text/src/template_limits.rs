//! The limits that the template engine's fuel does not give: on nesting, which would overflow the stack, and on time.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{io, process, thread};

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use crate::template::invalid;

/// The name of the filter [`check_nesting`].
pub const CHECK: &str = "monojog_check_nesting";

const MOST_TAG_TOKENS: usize = 2000;
const DEEPEST_VALUE: usize = 64;
const DEADLINE: Duration = Duration::from_secs(5);
/// Room for the deepest expression and the longest chain of `elif` that the other limits allow.
const STACK_BYTES: usize = 128 << 20;

/// `source` with the value of each `set` put through [`CHECK`]. Only assignments can nest a value without bound.
pub fn guard_assignments(source: &str, syntax: SyntaxConfig) -> Result<String, Error> {
    let (mut guarded, mut copied) = (String::new(), 0);
    let mut insert = |at: u32, text: &str| {
        guarded.extend([&source[copied..at as usize], text]);
        copied = at as usize;
    };
    let (mut count, mut last_end, mut target, mut assigns_field) = (0, 0, None, None);
    for token in tokenize(source, false, syntax) {
        let (token, span) = token?;
        match token {
            Token::BlockStart | Token::VariableStart => count = 0,
            Token::Ident("set") if count == 1 => target = Some(false),
            Token::Dot => target = target.map(|_| true),
            Token::Assign if target.is_some() => {
                assigns_field = target.take();
                insert(span.end_offset, " (");
            }
            Token::Pipe | Token::BlockEnd | Token::VariableEnd if assigns_field.is_none() => target = None,
            Token::BlockEnd => insert(last_end, &format!(")|{CHECK}({})", assigns_field.take() == Some(true))),
            _ => {}
        }
        (count, last_end) = (count + 1, span.end_offset);
        if count > MOST_TAG_TOKENS {
            return Err(invalid(format!("a tag is over the limit of {MOST_TAG_TOKENS} tokens")));
        }
    }
    Ok(guarded + &source[copied..])
}

/// Passes `value` on, at the price of its size. A namespace may not go into a field, where it could hold itself.
pub fn check_nesting(state: &mut State, value: Value, is_field: bool) -> Result<Value, Error> {
    let mut waiting = vec![(value.clone(), 0)];
    while let Some((value, depth)) = waiting.pop() {
        if depth > DEEPEST_VALUE
            || (is_field && value.as_object().is_some_and(|object| object.type_name().ends_with("Namespace")))
        {
            return Err(invalid(format!(
                "a value is over the limit of {DEEPEST_VALUE} levels, or puts a namespace in a namespace"
            )));
        }
        if matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) {
            for item in value.try_iter().into_iter().flatten() {
                state.consume_fuel(1)?;
                if value.kind() == ValueKind::Map {
                    waiting.push((value.get_item(&item)?, depth + 1));
                }
                waiting.push((item, depth + 1));
            }
        }
    }
    Ok(value)
}

/// Runs a template's work on threads with large stacks, and stops waiting for it at the deadline.
#[derive(Default)]
pub struct Runner {
    /// Each with the process that it is a thread of, since a fork copies none.
    idle: Mutex<Vec<(u32, Sender<Job>)>>,
    /// Alive while work that ran out of time goes on. Its thread cannot be stopped, so no more is started meanwhile.
    overdue: Mutex<Weak<()>>,
}

type Job = Box<dyn FnOnce() + Send>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Runner {
    /// None if the time ran out.
    pub fn in_time<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Option<Result<T, Error>> {
        if lock(&self.overdue).strong_count() > 0 {
            return None;
        }
        let idle = lock(&self.idle).pop().filter(|(process, _)| *process == process::id());
        let worker = match idle.map_or_else(start_worker, |(_, worker)| Ok(worker)) {
            Ok(worker) => worker,
            Err(error) => return Some(Err(invalid(format!("cannot start a thread: {error}")))),
        };
        let ((sender, receiver), running) = (mpsc::channel(), Arc::new(()));
        let watch = Arc::downgrade(&running);
        worker.send(Box::new(move || drop((sender.send(work()), running)))).ok()?;
        let outcome = receiver.recv_timeout(DEADLINE).inspect_err(|_| *lock(&self.overdue) = watch).ok()?;
        lock(&self.idle).push((process::id(), worker));
        Some(outcome)
    }
}

fn start_worker() -> io::Result<Sender<Job>> {
    let (worker, jobs) = mpsc::channel::<Job>();
    thread::Builder::new().stack_size(STACK_BYTES).spawn(|| jobs.into_iter().for_each(|job| job())).map(|_| worker)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_work_holds_up_more_only_until_it_ends() {
        let (runner, (release, stall)) = (Runner::default(), mpsc::channel::<()>());
        assert!(runner.in_time(move || Ok(stall.recv())).is_none());
        assert!(runner.in_time(|| Ok(())).is_none());
        drop(release);
        assert!((0..1000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            runner.in_time(|| Ok(())).is_some()
        }));
    }
}
