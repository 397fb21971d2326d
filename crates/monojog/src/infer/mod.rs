//! Inference: requests, the scheduler that runs them, and their replies.

mod beams;
mod disk;
mod drafter;
mod entropy;
mod generation;
mod pages;
mod pool;
mod request;
mod rules;
mod sampler;
mod scheduler;
mod sequence;
mod start;
mod stream;

pub(crate) use beams::{Beams, Ending, MOST_BEAMS};
pub(crate) use disk::DiskCache;
use drafter::Drafter;
pub(crate) use entropy::EntropyFilters;
use generation::Generation;
pub(crate) use pages::{Pages, Window};
pub use request::{
    FinishReason, GenerateOptions, Logprobs, OwnedPrompt, Piece, Prompt, Reply, ToolCallPiece, ToolChoice,
};
pub(crate) use rules::Rules;
pub(crate) use sampler::{Sampler, Sampling, likeliest};
pub(crate) use scheduler::{MOST_SEQUENCES, Scheduler};
pub(crate) use sequence::{Event, Input, Task};
pub use stream::Stream;
pub(crate) use stream::{Engine, Ticket};
