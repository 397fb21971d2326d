//! The limits that the template engine's fuel does not give: on nesting, which would overflow the stack, and on time.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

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

/// Runs `work` on a large stack, and stops waiting for it at the deadline.
pub fn in_time<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Option<Result<T, Error>> {
    let (sender, receiver) = mpsc::channel();
    match thread::Builder::new().stack_size(STACK_BYTES).spawn(move || sender.send(work())) {
        Ok(_) => receiver.recv_timeout(DEADLINE).ok(),
        Err(error) => Some(Err(invalid(format!("cannot start a thread: {error}")))),
    }
}
