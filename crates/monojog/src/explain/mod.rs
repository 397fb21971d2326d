//! Attention for someone who is learning it: on small matrices, and through a real model.

mod example;
mod matrix;
mod positions;
mod steps;
mod walkthrough;

pub use example::Example;
pub use steps::Explanation;
pub use walkthrough::{NextToken, Walkthrough};
