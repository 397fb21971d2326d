//! Borrowed arrays with any number of axes and any strides.

use std::fmt;

use half::{bf16, f16};
use smallvec::{SmallVec, smallvec};

use super::Error;
use crate::FloatFormat;

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// A format that the fast kernels take.
    Float(FloatFormat),
    /// Double precision, which goes through the reference.
    F64,
    /// One byte, for masks. Anything but 0 is true.
    Bool,
}

impl Dtype {
    /// Single precision.
    pub const F32: Self = Self::Float(FloatFormat::F32);

    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Float(format) => format.size(),
            Self::F64 => 8,
            Self::Bool => 1,
        }
    }

    /// The element at the start of `bytes`. A bool reads as what it adds to a score: 0 if true, -∞ if false.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> f64 {
        match self {
            Self::Float(format) => format.decode(bytes).into(),
            Self::F64 => bytemuck::pod_read_unaligned(&bytes[..8]),
            Self::Bool if bytes[0] != 0 => 0.0,
            Self::Bool => f64::NEG_INFINITY,
        }
    }

    /// Writes the nearest element at the start of `bytes`.
    #[inline]
    pub fn encode(self, number: f64, bytes: &mut [u8]) {
        let bytes = &mut bytes[..self.size()];
        match self {
            Self::Float(FloatFormat::F32) => bytes.copy_from_slice(&(number as f32).to_le_bytes()),
            Self::Float(FloatFormat::F16) => bytes.copy_from_slice(&f16::from_f32(number as f32).to_le_bytes()),
            Self::Float(FloatFormat::Bf16) => bytes.copy_from_slice(&bf16::from_f32(number as f32).to_le_bytes()),
            Self::F64 => bytes.copy_from_slice(&number.to_le_bytes()),
            Self::Bool => bytes[0] = u8::from(number != f64::NEG_INFINITY),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(format) => format.fmt(formatter),
            Self::F64 => formatter.pad("f64"),
            Self::Bool => formatter.pad("bool"),
        }
    }
}

/// A Rust type that an array can hold.
pub trait Element: bytemuck::NoUninit {
    /// Its [`Dtype`].
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($type:ty => $dtype:expr),*) => { $(impl Element for $type { const DTYPE: Dtype = $dtype; })* };
}
elements!(f32 => Dtype::F32, f64 => Dtype::F64, bool => Dtype::Bool);
elements!(f16 => Dtype::Float(FloatFormat::F16), bf16 => Dtype::Float(FloatFormat::Bf16));

/// One number for each axis. Small calls would notice an allocation.
pub(super) type Axes<T> = SmallVec<[T; 5]>;

/// Where each element of an array is, counted in elements from the lowest address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    dtype: Dtype,
    shape: Axes<usize>,
    /// 0 on an axis of length 1, so that such an axis broadcasts.
    strides: Axes<isize>,
    origin: usize,
    span: usize,
}

impl Layout {
    /// Strides are in elements, and may be zero or negative.
    pub fn new(dtype: Dtype, shape: &[usize], strides: &[isize]) -> Result<Self, Error> {
        let unfit = || Error::Shape(format!("the strides {strides:?} do not describe an array of shape {shape:?}"));
        let count = shape.iter().try_fold(dtype.size(), |count, &length| count.checked_mul(length.max(1)));
        if shape.len() != strides.len() || count.is_none_or(|bytes| bytes > isize::MAX as usize) {
            return Err(unfit());
        }
        let is_empty = shape.contains(&0);
        let strides: Axes<isize> = shape
            .iter()
            .zip(strides)
            .map(|(&length, &stride)| if length > 1 && !is_empty { stride } else { 0 })
            .collect();
        let (mut origin, mut span) = (0, usize::from(!is_empty));
        for (&length, &stride) in shape.iter().zip(&strides) {
            let reach = length.saturating_sub(1).checked_mul(stride.unsigned_abs()).ok_or_else(unfit)?;
            span = span.checked_add(reach).filter(|span| *span <= isize::MAX as usize / 8).ok_or_else(unfit)?;
            origin += if stride < 0 { reach } else { 0 };
        }
        Ok(Self { dtype, shape: shape.into(), strides, origin, span })
    }

    /// Row-major, with no gaps.
    pub fn contiguous(dtype: Dtype, shape: &[usize]) -> Result<Self, Error> {
        let mut strides: Axes<isize> = smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].try_into().unwrap_or(isize::MAX));
        }
        Self::new(dtype, shape, &strides)
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements from one index of each axis to the next; 0 on an axis of length 1.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The place of the element whose indices are all 0.
    pub fn origin(&self) -> usize {
        self.origin
    }

    /// The elements from the lowest to the highest, both included.
    pub fn span(&self) -> usize {
        self.span
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it is row-major, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        Self::contiguous(self.dtype, &self.shape).is_ok_and(|contiguous| contiguous == *self)
    }

    /// The length of an axis counted from the end, where the last is 1. A missing axis has length 1.
    #[inline]
    pub fn length_from_end(&self, axis: usize) -> usize {
        self.shape.len().checked_sub(axis).map_or(1, |axis| self.shape[axis])
    }

    /// The stride of an axis counted from the end. A missing axis has stride 0.
    #[inline]
    pub fn stride_from_end(&self, axis: usize) -> isize {
        self.strides.len().checked_sub(axis).map_or(0, |axis| self.strides[axis])
    }

    /// The place of the first element of the matrix that serves `head`, a row-major index into `batch`. An axis that
    /// is shorter than the batch's is shared by consecutive indices, which covers broadcasting and grouped queries.
    #[inline]
    pub fn head_origin(&self, batch: &[usize], mut head: usize) -> isize {
        let mut place = self.origin as isize;
        for (axis, &length) in (3..).zip(batch.iter().rev()) {
            let (index, own) = (if head < length { head } else { head % length }, self.length_from_end(axis));
            place += if own == length { index } else { index / (length / own) } as isize * self.stride_from_end(axis);
            head = if head < length { 0 } else { head / length };
        }
        place
    }

    /// The place of each element of one row of that matrix, by column.
    pub fn row(&self, batch: &[usize], head: usize, row: usize) -> impl Fn(usize) -> usize + use<> {
        let (first, stride) =
            (self.head_origin(batch, head) + row as isize * self.stride_from_end(2), self.stride_from_end(1));
        move |column| (first + column as isize * stride) as usize
    }

    fn check_storage(&self, bytes: usize) -> Result<(), Error> {
        let (Self { shape, strides, span, .. }, held) = (self, bytes / self.dtype.size());
        let short =
            || format!("shape {shape:?} with strides {strides:?} needs {span} elements, but the slice has {held}");
        if *span <= held { Ok(()) } else { Err(Error::Shape(short())) }
    }

    fn check_no_overlap(&self) -> Result<(), Error> {
        let axes = self.strides.iter().zip(&self.shape).filter(|(_, length)| **length > 1 && self.span > 0);
        let mut axes: Axes<(usize, usize)> = axes.map(|(stride, &length)| (stride.unsigned_abs(), length)).collect();
        axes.sort_unstable();
        let nested =
            axes.iter().try_fold(1, |span, &(stride, length)| (stride >= span).then(|| span + stride * (length - 1)));
        let overlap = || format!("an output of shape {:?} with strides {:?} overlaps itself", self.shape, self.strides);
        nested.map(drop).ok_or_else(|| Error::Shape(overlap()))
    }
}

/// A borrowed input.
#[derive(Clone, Debug)]
pub struct Tensor<'a> {
    bytes: &'a [u8],
    layout: Layout,
}

/// The row-major layout of exactly `count` elements.
fn filled_layout(dtype: Dtype, count: usize, shape: &[usize]) -> Result<Layout, Error> {
    let layout = Layout::contiguous(dtype, shape)?;
    let unequal = || format!("shape {shape:?} has {} elements, but the slice has {count}", layout.count());
    if layout.count() == count { Ok(layout) } else { Err(Error::Shape(unequal())) }
}

impl<'a> Tensor<'a> {
    /// `data` in row-major order.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self, Error> {
        Self::from_bytes(bytemuck::cast_slice(data), filled_layout(T::DTYPE, data.len(), shape)?)
    }

    /// A view with `strides` in elements, which may be zero or negative. `data` starts at its lowest element.
    pub fn strided<T: Element>(data: &'a [T], shape: &[usize], strides: &[isize]) -> Result<Self, Error> {
        Self::from_bytes(bytemuck::cast_slice(data), Layout::new(T::DTYPE, shape, strides)?)
    }

    /// The same from raw bytes, which need not be aligned.
    pub fn from_bytes(bytes: &'a [u8], layout: Layout) -> Result<Self, Error> {
        layout.check_storage(bytes.len()).map(|()| Self { bytes, layout })
    }

    /// Its type, shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Its storage.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The element at a place in its storage.
    #[inline]
    pub fn get(&self, place: usize) -> f64 {
        self.layout.dtype.decode(&self.bytes[place * self.layout.dtype.size()..])
    }
}

/// A borrowed output. No two of its elements share a place.
#[derive(Debug)]
pub struct TensorMut<'a> {
    bytes: &'a mut [u8],
    layout: Layout,
}

impl<'a> TensorMut<'a> {
    /// `data` in row-major order.
    pub fn new<T: Element + bytemuck::Pod>(data: &'a mut [T], shape: &[usize]) -> Result<Self, Error> {
        let layout = filled_layout(T::DTYPE, data.len(), shape)?;
        Self::from_bytes(bytemuck::cast_slice_mut(data), layout)
    }

    /// A view with `strides` in elements. `data` starts at its lowest element.
    pub fn strided<T: Element + bytemuck::Pod>(
        data: &'a mut [T],
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self, Error> {
        Self::from_bytes(bytemuck::cast_slice_mut(data), Layout::new(T::DTYPE, shape, strides)?)
    }

    /// The same from raw bytes, which need not be aligned.
    pub fn from_bytes(bytes: &'a mut [u8], layout: Layout) -> Result<Self, Error> {
        layout.check_storage(bytes.len()).and_then(|()| layout.check_no_overlap()).map(|()| Self { bytes, layout })
    }

    /// Its type, shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Its storage.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }

    /// Sets every element, given the number for each row-major index.
    pub fn fill(&mut self, number: impl Fn(usize) -> f64) {
        let Self { bytes, layout } = self;
        let [rows, columns] = [layout.length_from_end(2), layout.length_from_end(1)];
        let batch = &layout.shape[..layout.shape.len().saturating_sub(2)];
        for row in 0..layout.count() / columns.max(1) {
            let place = layout.row(batch, row / rows, row % rows);
            for column in 0..columns {
                layout.dtype.encode(number(row * columns + column), &mut bytes[place(column) * layout.dtype.size()..]);
            }
        }
    }
}
