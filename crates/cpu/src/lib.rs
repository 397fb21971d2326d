//! Transformer operations on a CPU.
//!
//! Each kernel is written once over the primitives in `simd`, and a [`Level`] picks the instruction set at run time.
//! Threads split outputs, never sums, and every sum has one order, so results do not depend on the thread count or
//! on what else is in the step.

pub mod attention;
mod backend;
mod balance;

mod cache;
mod ceilings;
mod errand;
mod experts;
mod export;
mod hands;
mod layout;
mod level;
mod linear;
mod memory;
mod merged;
mod pack;
mod pool;
mod prefetch;

mod quant;
mod recode;
mod rotation;
mod rows;
mod rowwise;
mod simd;
mod softmax;
mod step;
mod tile;
mod train;
mod transpose;
mod watch;
mod weights;
mod widen;

pub use backend::{Settings, compile};
pub use cache::page_bytes;
pub use ceilings::{Ceilings, measure_ceilings};
pub use export::Exporter;
pub use level::{Level, LevelError};
pub use merged::Merged;
pub use pool::{MAX_THREADS, OpenMpParallel};
pub use softmax::Softmax;
pub use train::{compile_learner, training_bytes};
pub use weights::weight_bytes;
