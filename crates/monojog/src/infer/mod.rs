//! Inference: requests, the scheduler that runs them, and their replies.

mod drafter;
mod generation;
mod pages;
mod request;
mod sampler;
mod scheduler;
mod stream;

use drafter::Drafter;
pub(crate) use generation::Generation;
pub(crate) use pages::Pages;
pub use request::{FinishReason, GenerateOptions, Piece, Prompt, Reply};
pub(crate) use sampler::{Sampler, Sampling};
pub(crate) use scheduler::{Event, MOST_SEQUENCES, Scheduler, Task};
pub use stream::Stream;
pub(crate) use stream::Ticket;
