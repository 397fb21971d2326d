//! How stored weights reach a back end.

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

/// Where the weights of a plan come from.
pub trait WeightSource: Send + Sync {
    /// A weight as it is stored, in its plan's shape. A vector is one row.
    fn view(&self, weight: WeightId) -> MatrixView<'_>;

    /// Says that `rows` of a weight have been copied, so that their memory can go and the model is never held twice.
    fn release(&self, _weight: WeightId, _rows: Range<usize>) {}
}
