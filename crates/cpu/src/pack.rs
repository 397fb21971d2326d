//! The right operand of a matrix product, in the order that the tile kernel reads it.
//!
//! A *panel* is 16 outputs wide, and each of its lines holds their weights for one input (f32) or for two (16-bit
//! formats). A bf16 line keeps each output's pair in one word, as the BF16 instruction wants; an f16 line is the
//! first input's 16 numbers, then the second's.

use monojog_ops::{FloatFormat, MatrixView};

use crate::memory::Shared;
use crate::prefetch::{CacheLevel, Lookahead};
use crate::simd::{LANES, Line, Simd};

/// The inputs that one line covers.
#[inline(always)]
pub const fn line_depth(format: FloatFormat) -> usize {
    4 / format.size()
}

/// Panels side by side.
#[derive(Clone, Copy)]
pub struct Panels {
    pub start: Shared<Line>,
    pub format: FloatFormat,
    /// The lines from one panel to the next.
    pub panel_stride: usize,
    /// The lines from one line of a panel to its next.
    pub line_stride: usize,
}

impl Panels {
    /// `count` panels with their lines interleaved.
    pub fn interleaved(start: *mut Line, format: FloatFormat, count: usize) -> Self {
        Self { start: Shared::new(start), format, panel_stride: 1, line_stride: count }
    }

    #[inline(always)]
    pub fn at(&self, panel: usize, line: usize) -> *mut Line {
        self.start.at(panel * self.panel_stride + line * self.line_stride)
    }

    /// These panels from `panel` and `line` on.
    #[inline(always)]
    pub fn from(&self, panel: usize, line: usize) -> Self {
        Self { start: Shared::new(self.at(panel, line)), ..*self }
    }

    /// The address of one number.
    #[inline(always)]
    pub fn number(&self, output: usize, input: usize) -> *mut u8 {
        let (line, lane) = (self.at(output / LANES, input / line_depth(self.format)), output % LANES);
        line.cast::<u8>().wrapping_add(match self.format {
            FloatFormat::F32 => 4 * lane,
            FloatFormat::Bf16 => 4 * lane + 2 * (input % 2),
            FloatFormat::F16 => 2 * lane + 2 * LANES * (input % 2),
        })
    }
}

/// The weights of a line's first input, or of its `second`.
///
/// # Safety
/// `line` must be readable.
#[inline(always)]
pub unsafe fn unpack<S: Simd>(simd: S, format: FloatFormat, line: *const Line, second: bool) -> S::Vector {
    // SAFETY: every arm reads within the line.
    unsafe {
        match format {
            FloatFormat::F32 => simd.load(line),
            FloatFormat::Bf16 if second => simd.odd_bf16(simd.load(line)),
            FloatFormat::Bf16 => simd.even_bf16(simd.load(line)),
            FloatFormat::F16 => simd.load_as(format, line.cast::<u8>().add(usize::from(second) * 2 * LANES)),
        }
    }
}

/// The line that holds `first` and, in a 16-bit format, `second`.
#[inline(always)]
pub fn pack_line<S: Simd>(simd: S, format: FloatFormat, first: S::Vector, second: S::Vector) -> S::Vector {
    match format {
        FloatFormat::F32 => first,
        FloatFormat::Bf16 => simd.pair_bf16(first, second),
        FloatFormat::F16 => simd.narrow_f16(first, second),
    }
}

/// Packs `inputs` columns of `source` from `first_input` on, and 16 rows from `first_output` on, into the first panel
/// of `to`. Whatever lies outside `source` is zero. Meanwhile it prefetches the bytes `ahead`.
///
/// # Safety
/// The panel's lines for that many inputs must be writable.
#[inline(always)]
pub unsafe fn pack_panel<S: Simd>(
    simd: S,
    source: &MatrixView<'_>,
    [first_output, first_input]: [usize; 2],
    inputs: usize,
    to: Panels,
    (ahead, ahead_bytes): (*const u8, usize),
) {
    // Neighbouring bf16 numbers are already the pairs that a line holds, so they can move as words.
    let MatrixView { format, shape: [rows, columns], strides: [row_stride, column_stride], .. } = *source;
    let are_pairs = [format, to.format] == [FloatFormat::Bf16; 2] && column_stride == 1;
    let (source, first_input, inputs, format) =
        if are_pairs && (columns | row_stride | first_input | inputs).is_multiple_of(2) {
            let words = MatrixView {
                format: FloatFormat::F32,
                shape: [rows, columns / 2],
                strides: [row_stride / 2, 1],
                ..*source
            };
            (words, first_input / 2, inputs / 2, FloatFormat::F32)
        } else {
            (*source, first_input, inputs, to.format)
        };

    let depth = line_depth(format);
    let mut ahead = Lookahead::spread(ahead, ahead_bytes, inputs.div_ceil(LANES));
    for input in (0..inputs).step_by(LANES) {
        ahead.round(CacheLevel::Second);
        let square = load_columns(simd, &source, first_output, first_input + input);
        let to = to.from(0, input / depth);
        for line in 0..LANES.min(inputs - input).div_ceil(depth) {
            let packed = pack_line(simd, format, square[line * depth], square[line * depth + depth - 1]);
            // SAFETY: this line's first input is below `inputs`.
            unsafe { simd.store(to.at(0, line), packed) };
        }
    }
}

/// The 16 columns of the square at `row` and `column`.
#[inline(always)]
fn load_columns<S: Simd>(simd: S, source: &MatrixView<'_>, row: usize, column: usize) -> [S::Vector; LANES] {
    let mut square = [simd.zero(); LANES];
    let [rows, columns] = [source.shape[0].saturating_sub(row), source.shape[1].saturating_sub(column)];
    if source.strides[1] == 1 && rows >= LANES && columns >= LANES {
        let (size, row_bytes) = (source.format.size(), source.strides[0] * source.format.size());
        let first = source.bytes_from(row, column)[..(LANES - 1) * row_bytes + LANES * size].as_ptr();
        for (index, vector) in square.iter_mut().enumerate() {
            // SAFETY: the slice above holds the square.
            *vector = unsafe { simd.load_as(source.format, first.add(index * row_bytes)) };
        }
        simd.transpose(&mut square);
    } else if source.strides[0] == 1 && source.strides[1] != 1 {
        for (index, vector) in square.iter_mut().enumerate().take(if rows > 0 { columns } else { 0 }) {
            *vector = load_run(simd, source, source.bytes_from(row, column + index), 1, rows);
        }
    } else {
        for (index, vector) in square.iter_mut().enumerate().take(rows) {
            *vector = load_run(simd, source, source.bytes_from(row + index, column), source.strides[1], columns);
        }
        simd.transpose(&mut square);
    }
    square
}

/// Up to 16 numbers, `stride` apart, and zeros after the first `count`.
#[inline(always)]
fn load_run<S: Simd>(simd: S, source: &MatrixView<'_>, bytes: &[u8], stride: usize, count: usize) -> S::Vector {
    let (format, size) = (source.format, source.format.size());
    if stride == 1 && count >= LANES {
        // SAFETY: the slice holds 16 numbers.
        return unsafe { simd.load_as(format, bytes[..LANES * size].as_ptr()) };
    }
    let mut line = Line::default();
    for (lane, number) in line.0.iter_mut().enumerate().take(count) {
        *number = format.decode(&bytes[lane * stride * size..]);
    }
    simd.read(&line)
}
