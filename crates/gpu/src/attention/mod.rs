//! Fused, tiled attention over pages. An encoder's or a training pass's keys are staged as if they were pages.

mod backward;
mod forward;
mod observed;
mod scene;
mod stage;
mod tile;
mod timing;

use std::io;

use cubecl::Runtime;
pub use forward::Splits;
use monojog_ops::{FloatFormat, PAGE_TOKENS};
pub use observed::Wanted;
pub use scene::{Own, Setting, Span, Tiles};
pub use stage::{Job, Staged, stage, staged_width};
pub use timing::time;

use crate::device::Device;
use crate::rows::{Rows, Scratch};

impl Scratch {
    /// Room for the heads of `rows`.
    pub fn staged<R: Runtime>(&mut self, device: &Device<R>, rows: &Rows, size: usize) -> io::Result<Staged> {
        Ok(Staged {
            buffer: self.rows(device, rows.count, staged_width(rows.width, size))?.buffer,
            format: FloatFormat::F32,
        })
    }
}

impl Span {
    /// Its `keys` are in the slots from `first` on.
    pub fn unpaged(rows: Vec<usize>, first: usize, keys: usize) -> Self {
        Self { rows, pages: (first..first + keys).step_by(PAGE_TOKENS).collect(), keys }
    }
}
