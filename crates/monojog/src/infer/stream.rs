//! Waiting for a request.
//!
//! There is no background thread: whoever waits runs the scheduler's next step, for everyone.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use parking_lot::FairMutex;

use super::{Event, FinishReason, Piece, Reply, Scheduler, Task};
use crate::Error;

/// A claim on the events of one request. Dropping it cancels the request.
pub struct Ticket {
    scheduler: Arc<FairMutex<Scheduler>>,
    events: Receiver<Result<Event, Error>>,
    _interest: Arc<()>,
}

impl Ticket {
    pub fn submit(scheduler: &Arc<FairMutex<Scheduler>>, tokens: Vec<u32>, task: Task) -> Self {
        let (sender, events) = mpsc::channel();
        let _interest = scheduler.lock().submit(tokens, task, sender);
        Self { scheduler: Arc::clone(scheduler), events, _interest }
    }

    fn ready(&self) -> Option<Result<Event, Error>> {
        self.events.try_recv().ok()
    }

    /// The next event, after running at most one step. The request must not have ended.
    pub fn advance(&self) -> Result<Option<Event>, Error> {
        let event = self.ready().or_else(|| {
            let mut scheduler = self.scheduler.lock();
            // Another thread's step may have brought the event while this one waited.
            self.ready().or_else(|| {
                scheduler.step();
                self.ready()
            })
        });
        event.transpose()
    }
}

/// A reply as it is generated: an iterator of [`Piece`]s, whose texts join up to the [`Reply`]'s. Dropping it cancels
/// the request.
pub struct Stream {
    ticket: Ticket,
    reply: Reply,
    state: State,
}

#[derive(PartialEq, Eq)]
enum State {
    Running,
    Finished,
    Failed,
}

impl Stream {
    pub(crate) fn new(ticket: Ticket, prompt_tokens: usize) -> Self {
        let finish_reason = FinishReason::Length;
        let reply = Reply { text: String::new(), tokens: Vec::new(), prompt_tokens, cached_tokens: 0, finish_reason };
        Self { ticket, reply, state: State::Running }
    }

    /// Whether the last piece, or an error, has been returned.
    pub fn is_finished(&self) -> bool {
        self.state != State::Running
    }

    /// The reply as far as it has been read. Its `finish_reason` is `Length` until it ends.
    pub fn so_far(&self) -> &Reply {
        &self.reply
    }

    /// The next piece, if one step of the model is enough to get it. Unlike `next`, this returns between the chunks
    /// of a long prompt, so that the caller can check for an interruption.
    pub fn advance(&mut self) -> Result<Option<Piece>, Error> {
        if self.is_finished() {
            return Ok(None);
        }
        self.ticket.advance().transpose().map_or(Ok(None), |event| self.take(event))
    }

    /// Runs to the end, and returns the whole reply, with the pieces already read.
    pub fn finish(mut self) -> Result<Reply, Error> {
        Error::unless(self.state != State::Failed, || "the reply had already failed".into())?;
        self.by_ref().try_for_each(|piece| piece.map(drop))?;
        Ok(self.reply)
    }

    /// Passes over the pieces that have already been computed, and counts them.
    pub(crate) fn skip_ready(&mut self) -> Result<usize, Error> {
        let before = self.reply.tokens.len();
        while let Some(event) = self.ticket.ready() {
            self.take(event)?;
        }
        Ok(self.reply.tokens.len() - before)
    }

    fn take(&mut self, event: Result<Event, Error>) -> Result<Option<Piece>, Error> {
        match event.inspect_err(|_| self.state = State::Failed)? {
            Event::Started { cached_tokens } => self.reply.cached_tokens = cached_tokens,
            Event::Logits(_) | Event::Observed => unreachable!("a generation reports only pieces"),
            Event::Piece(piece) => {
                self.reply.text += &piece.text;
                self.reply.tokens.push(piece.token);
                if let Some(reason) = piece.finish_reason {
                    (self.reply.finish_reason, self.state) = (reason, State::Finished);
                }
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }
}

impl Iterator for Stream {
    type Item = Result<Piece, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.is_finished() {
            if let Some(piece) = self.advance().transpose() {
                return Some(piece);
            }
        }
        None
    }
}
