//! Activations in memory.
//!
//! A buffer is `[block][row][word]`: each row is cut into blocks of [`BLOCK_WORDS`] words. A tile of a matrix product
//! then finds its rows at fixed offsets, and the tiles of one block form one stream.

use monojog_ops::FloatFormat;

use crate::memory::Shared;
use crate::simd::{LANES, Line, Simd};

/// The 32-bit words in a block. Products add up inside a block first, which fixes their order and keeps them accurate.
pub const BLOCK_WORDS: usize = 256;
const BLOCK_BYTES: usize = 4 * BLOCK_WORDS;

/// The lines from one row of a block to the next. The spare line keeps rows out of each other's cache sets.
pub const ROW_LINES: usize = BLOCK_WORDS / LANES + 1;

/// The blocks in a row of `width` numbers.
pub fn blocks(format: FloatFormat, width: usize) -> usize {
    (width * format.size()).div_ceil(BLOCK_BYTES)
}

/// The first column and the length of each vector in a row of `width` numbers.
#[inline(always)]
pub fn vectors(width: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..width.div_ceil(LANES)).map(move |vector| (vector * LANES, LANES.min(width - vector * LANES)))
}

/// A view of a buffer. Its user sees to it that the rows exist, and that no two threads write the same numbers.
#[derive(Clone, Copy)]
pub struct Rows {
    start: Shared<u8>,
    pub format: FloatFormat,
    pub width: usize,
    row_bytes: usize,
    block_bytes: usize,
    /// Products read numbers in pairs, so a row of odd width ends with a zero where there is room for one.
    padded: bool,
}

impl Rows {
    /// The lines that [`blocked`](Self::blocked) covers.
    pub fn lines(format: FloatFormat, rows: usize, width: usize) -> usize {
        blocks(format, width) * rows * ROW_LINES
    }

    pub fn blocked(start: *mut Line, format: FloatFormat, rows: usize, width: usize) -> Self {
        let row_bytes = ROW_LINES * size_of::<Line>();
        let (start, padded) = (Shared::new(start.cast()), width % 2 == 1);
        Self { start, format, width, row_bytes, block_bytes: rows * row_bytes, padded }
    }

    /// Ordinary rows of f32, one after another. A product cannot read them.
    pub fn plain(start: *mut f32, width: usize) -> Self {
        let (start, format) = (Shared::new(start.cast()), FloatFormat::F32);
        Self { start, format, width, row_bytes: 4 * width, block_bytes: BLOCK_BYTES, padded: false }
    }

    /// The first word of `row` in `block`.
    #[inline(always)]
    pub fn block(&self, block: usize, row: usize) -> *mut u8 {
        self.start.at(block * self.block_bytes + row * self.row_bytes)
    }

    #[inline(always)]
    pub fn address(&self, row: usize, column: usize) -> *mut u8 {
        let byte = column * self.format.size();
        self.block(byte / BLOCK_BYTES, row).wrapping_add(byte % BLOCK_BYTES)
    }

    #[inline(always)]
    fn is_whole_vector(&self, column: usize, count: usize) -> bool {
        count == LANES && (column * self.format.size()) % BLOCK_BYTES + LANES * self.format.size() <= BLOCK_BYTES
    }

    /// `count` numbers from `column` on, and zeros in the other lanes.
    ///
    /// # Safety
    /// The numbers must lie in the buffer, and no other thread may be writing them.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(&self, simd: S, row: usize, column: usize, count: usize) -> S::Vector {
        // SAFETY: both arms read the `count` numbers alone.
        unsafe {
            if self.is_whole_vector(column, count) {
                simd.load_as(self.format, self.address(row, column))
            } else {
                simd.read(&self.gather(row, column, count))
            }
        }
    }

    /// Writes the first `count` lanes from `column` on.
    ///
    /// # Safety
    /// The numbers must lie in the buffer, and no other thread may be using them.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, simd: S, row: usize, column: usize, count: usize, numbers: S::Vector) {
        let encoded = simd.encode(self.format, numbers);
        // SAFETY: each arm writes the `count` numbers alone, and the padding belongs to the row's last number.
        unsafe {
            if !self.is_whole_vector(column, count) {
                self.scatter(row, column, count, simd.line(encoded));
            } else if self.format == FloatFormat::F32 {
                simd.store(self.address(row, column), encoded);
            } else {
                let line = simd.line(encoded);
                self.address(row, column).copy_from_nonoverlapping((&raw const line).cast(), 2 * LANES);
            }
            if self.padded && column + count == self.width {
                self.address(row, self.width).write_bytes(0, self.format.size());
            }
        }
    }

    #[cold]
    unsafe fn gather(&self, row: usize, column: usize, count: usize) -> Line {
        let mut line = Line::default();
        for (lane, number) in line.0[..count].iter_mut().enumerate() {
            // SAFETY: as for `load`.
            let bytes = unsafe { std::slice::from_raw_parts(self.address(row, column + lane), self.format.size()) };
            *number = self.format.decode(bytes);
        }
        line
    }

    #[cold]
    unsafe fn scatter(&self, row: usize, column: usize, count: usize, encoded: Line) {
        let (size, encoded) = (self.format.size(), (&raw const encoded).cast::<u8>());
        for lane in 0..count {
            // SAFETY: as for `store`.
            unsafe { self.address(row, column + lane).copy_from_nonoverlapping(encoded.add(lane * size), size) };
        }
    }
}
