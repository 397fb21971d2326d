//! Rows of a caller's arrays, of any type and stride.

use monojog_ops::FloatFormat;
use monojog_ops::attention::{Dtype, Layout};

use crate::memory::Shared;
use crate::rows::{Rows, runs};
use crate::simd::{LANES, Line, Simd};

/// The heads of an array that share their keys and values, from the first of them on.
#[derive(Clone, Copy)]
pub struct Heads {
    first: Shared<u8>,
    dtype: Dtype,
    /// In bytes: between heads, between tokens and between numbers.
    strides: [isize; 3],
}

impl Heads {
    pub fn new(storage: Shared<u8>, layout: &Layout, batch: &[usize], head: usize) -> Self {
        let (dtype, size) = (layout.dtype(), layout.dtype().size());
        let first = Shared::new(storage.at(layout.head_origin(batch, head) as usize * size));
        Self { first, dtype, strides: [3, 2, 1].map(|axis| layout.stride_from_end(axis) * size as isize) }
    }

    #[inline(always)]
    pub fn row(&self, [token, member]: [usize; 2]) -> Row {
        let offset = member as isize * self.strides[0] + token as isize * self.strides[1];
        Row { first: Shared::new(self.first.at(0).wrapping_offset(offset)), dtype: self.dtype, stride: self.strides[2] }
    }
}

/// One row. Its methods are unsafe because the columns must exist, and no other thread may be writing them.
#[derive(Clone, Copy)]
pub struct Row {
    first: Shared<u8>,
    pub dtype: Dtype,
    /// In bytes.
    pub stride: isize,
}

impl Row {
    #[inline(always)]
    pub fn address(&self, column: usize) -> *mut u8 {
        self.first.at(0).wrapping_offset(column as isize * self.stride)
    }

    #[inline(always)]
    fn is_dense(&self, count: usize) -> bool {
        count == LANES && self.stride == self.dtype.size() as isize
    }

    /// `count` numbers from `column` on, and zeros in the other lanes. Bools read as 0 and -∞.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(&self, simd: S, column: usize, count: usize) -> S::Vector {
        let address = self.address(column);
        // SAFETY: each arm reads the `count` numbers alone.
        unsafe {
            match self.dtype {
                _ if !self.is_dense(count) => simd.read(&self.gather(column, count)),
                Dtype::Float(format) => simd.load_as(format, address),
                Dtype::Bool => {
                    simd.select(simd.nonzero_bytes(*address.cast()), simd.zero(), simd.splat(f32::NEG_INFINITY))
                }
                Dtype::F64 => {
                    let mut line = Line::default();
                    for (narrow, wide) in line.0.iter_mut().zip(address.cast::<[f64; LANES]>().read_unaligned()) {
                        *narrow = to_f32(wide);
                    }
                    simd.read(&line)
                }
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, simd: S, column: usize, count: usize, numbers: S::Vector) {
        // SAFETY: each arm writes the `count` numbers alone.
        unsafe {
            match self.dtype {
                Dtype::F32 if self.is_dense(count) => simd.store(self.address(column), numbers),
                Dtype::Float(format) if self.is_dense(count) => {
                    let line = simd.line(simd.encode(format, numbers));
                    self.address(column).copy_from_nonoverlapping((&raw const line).cast(), 2 * LANES);
                }
                Dtype::Float(format) => self.scatter(column, count, simd.line(simd.encode(format, numbers))),
                _ => unreachable!("the kernels write only their own formats"),
            }
        }
    }

    /// Copies its first numbers into row `index` of a left operand.
    #[inline(always)]
    pub unsafe fn copy_to<S: Simd>(&self, simd: S, to: &Rows, index: usize) {
        let is_alike = self.dtype == Dtype::Float(to.format) && self.is_dense(LANES);
        for (column, count) in runs::<2>(to.width) {
            // SAFETY: each arm copies the `count` numbers alone.
            unsafe {
                if is_alike && count == 2 * LANES && to.format == FloatFormat::Bf16 {
                    simd.store(to.address(index, column), simd.load(self.address(column)));
                } else {
                    let second =
                        if count > LANES { self.load(simd, column + LANES, count - LANES) } else { simd.zero() };
                    to.store_run(simd, index, column, count, [self.load(simd, column, count.min(LANES)), second]);
                }
            }
        }
    }

    /// Writes `factor` times the first `width` numbers of `lines`.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, simd: S, lines: &[Line], width: usize, factor: f32) {
        for ((column, count), line) in runs::<1>(width).zip(lines) {
            // SAFETY: the caller vouches for the columns.
            unsafe { self.store(simd, column, count, simd.mul_add(simd.read(line), simd.splat(factor), simd.zero())) };
        }
    }

    /// Adds to `count` sums from `column` on, in a contiguous row of f32 or f64.
    #[inline(always)]
    pub unsafe fn add<S: Simd>(&self, simd: S, column: usize, count: usize, numbers: &Line) {
        // SAFETY: the caller vouches for the columns.
        unsafe {
            if self.dtype == Dtype::F32 {
                return self.store(simd, column, count, simd.add(self.load(simd, column, count), simd.read(numbers)));
            }
            for (lane, &number) in numbers.0[..count].iter().enumerate() {
                let sum = self.address(column).cast::<f64>().add(lane);
                sum.write_unaligned(sum.read_unaligned() + f64::from(number));
            }
        }
    }

    pub unsafe fn set(&self, column: usize, number: f64) {
        // SAFETY: the caller vouches for the column.
        self.dtype.encode(number, unsafe { std::slice::from_raw_parts_mut(self.address(column), self.dtype.size()) });
    }

    #[inline(never)]
    unsafe fn gather(&self, column: usize, count: usize) -> Line {
        let mut line = Line::default();
        for (lane, number) in line.0[..count].iter_mut().enumerate() {
            // SAFETY: as for `load`.
            *number = to_f32(
                self.dtype
                    .decode(unsafe { std::slice::from_raw_parts(self.address(column + lane), self.dtype.size()) }),
            );
        }
        line
    }

    #[inline(never)]
    unsafe fn scatter(&self, column: usize, count: usize, encoded: Line) {
        let (size, encoded) = (self.dtype.size(), (&raw const encoded).cast::<u8>());
        for lane in 0..count {
            // SAFETY: as for `store`.
            unsafe { self.address(column + lane).copy_from_nonoverlapping(encoded.add(lane * size), size) };
        }
    }
}

/// A finite number stays finite, so that a very negative one in a mask does not come to mean "hidden".
#[inline(always)]
fn to_f32(number: f64) -> f32 {
    if number.is_finite() { number.clamp(f32::MIN.into(), f32::MAX.into()) as f32 } else { number as f32 }
}
