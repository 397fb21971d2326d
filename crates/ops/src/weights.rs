//! How stored weights reach a back end.

use std::io;
use std::ops::Range;

use crate::{FloatFormat, WeightId};

/// A borrowed matrix of numbers in any format, with any strides.
#[derive(Clone, Copy, Debug)]
pub struct MatrixView<'a> {
    /// The storage, from the first number on. It need not be aligned.
    pub bytes: &'a [u8],
    /// The format of each number.
    pub format: FloatFormat,
    /// Rows and columns.
    pub shape: [usize; 2],
    /// The numbers from one row to the next, and from one column to the next.
    pub strides: [usize; 2],
}

impl<'a> MatrixView<'a> {
    /// The storage from the number at `row` and `column` on.
    #[inline]
    pub fn bytes_from(&self, row: usize, column: usize) -> &'a [u8] {
        &self.bytes[(row * self.strides[0] + column * self.strides[1]) * self.format.size()..]
    }

    /// One number.
    #[inline]
    pub fn get(&self, row: usize, column: usize) -> f32 {
        self.format.decode(self.bytes_from(row, column))
    }

    /// All the numbers, row by row.
    pub fn numbers(&self) -> impl Iterator<Item = f32> {
        (0..self.shape[0]).flat_map(move |row| (0..self.shape[1]).map(move |column| self.get(row, column)))
    }
}

/// Where the weights of a plan come from. A back end borrows a few rows at a time, so that loading never holds the
/// model twice.
pub trait WeightSource: Sync {
    /// Lends `rows` of a weight to `read`.
    fn with_rows(&self, weight: WeightId, rows: Range<usize>, read: &mut dyn FnMut(MatrixView<'_>)) -> io::Result<()>;
}
