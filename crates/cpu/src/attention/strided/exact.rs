//! The f64 reference on all threads, for f64 inputs and for calls with an empty axis.

use std::sync::Mutex;

use monojog_ops::attention::reference::Head;
use monojog_ops::attention::{Attention, Error, LogSumExp, TensorMut};

use super::Work;
use crate::attention::row::{Heads, Row};
use crate::memory::Shared;

/// The rows in one item of work, which copies its head's keys and values.
const ITEM_ROWS: usize = 128;

pub fn forward(
    attention: &Attention<'_>,
    work: Work<'_>,
    output: &mut TensorMut<'_>,
    log_sum_exp: Option<&mut [LogSumExp]>,
) -> Result<(), Error> {
    let (queries, log_sum_exp) = (attention.sizes().queries, log_sum_exp.map(|rows| Shared::new(rows.as_mut_ptr())));
    for_each_row(attention, work, output, |head, index, query, to| {
        let (numbers, sum) = head.output(query);
        // SAFETY: the arrays were checked, and each row has one writer.
        unsafe {
            numbers.into_iter().enumerate().for_each(|(column, number)| to.set(column, number));
            log_sum_exp.iter().for_each(|rows| *rows.at(index * queries + query) = sum);
        }
    })
}

pub fn weights(
    attention: &Attention<'_>,
    work: Work<'_>,
    chosen: &[usize],
    weights: &mut TensorMut<'_>,
) -> Result<(), Error> {
    weights.fill(|_| 0.0);
    for_each_row(attention, work, weights, |head, _, row, to| {
        // SAFETY: the array was checked, and each row has one writer.
        head.weights(chosen[row]).for_each(|(key, weight)| unsafe { to.set(key, weight) });
    })
}

/// Calls `body` with each head, its index, each row's index in `output`, and that row.
fn for_each_row(
    attention: &Attention<'_>,
    work: Work<'_>,
    output: &mut TensorMut<'_>,
    body: impl Fn(&Head<'_>, usize, usize, Row) + Sync,
) -> Result<(), Error> {
    let (storage, layout) = (Shared::new(output.bytes_mut().as_mut_ptr()), output.layout());
    let (rows, outcome) = (layout.length_from_end(2), Mutex::new(Ok(())));
    let parts = rows.div_ceil(ITEM_ROWS);
    work.pool.run(attention.sizes().heads * parts, &|item, _| {
        let (index, first) = (item / parts, item % parts * ITEM_ROWS);
        if work.watch.is_stopped() {
            return;
        }
        match Head::new(attention, index) {
            Ok(head) => {
                let to = Heads::new(storage, layout, attention.batch(), index);
                let own = (first..rows.min(first + ITEM_ROWS)).take_while(|_| !work.watch.is_stopped());
                own.for_each(|row| body(&head, index, row, to.row([row, 0])));
            }
            Err(error) => *outcome.lock().expect("no holder panics") = Err(error),
        }
    });
    outcome.into_inner().expect("no holder panics")
}
