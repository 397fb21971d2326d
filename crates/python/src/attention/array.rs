//! Borrowing the memory of a NumPy array or a PyTorch tensor.

use std::slice;

use monojog_cpu::attention::{Dtype, Layout, Tensor, TensorMut};
use monojog_ops::FloatFormat;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};

use pyo3::prelude::*;

use super::{dlpack, exception};

/// An array's memory, which stays alive with `owner`. As with NumPy's and PyTorch's own functions, other threads must
/// leave the array alone during a call.
pub struct Array<'py> {
    pub owner: Bound<'py, PyAny>,
    lowest: *mut u8,
    layout: Layout,
}

impl<'py> Array<'py> {
    pub fn new(owner: &Bound<'py, PyAny>, name: &str) -> PyResult<Self> {
        let (first, layout) = match owner.cast::<PyUntypedArray>() {
            Ok(array) => describe_numpy(array, name)?,
            Err(_) => describe_torch(owner, name)?,
        };
        let lowest = if layout.span() == 0 {
            std::ptr::dangling_mut::<u64>().cast()
        } else {
            first.wrapping_sub(layout.origin() * layout.dtype().size())
        };
        Ok(Self { owner: owner.clone(), lowest, layout })
    }

    pub fn tensor(&self) -> Tensor<'_> {
        // SAFETY: the array's storage covers its layout.
        let bytes = unsafe { slice::from_raw_parts(self.lowest, self.bytes()) };
        Tensor::from_bytes(bytes, self.layout.clone()).expect("the bytes are the layout's span")
    }

    /// # Safety
    /// The array must be new, so that it is writable and shares no memory.
    pub unsafe fn tensor_mut(&mut self) -> PyResult<TensorMut<'_>> {
        // SAFETY: the array's storage covers its layout, and the caller vouches for the rest.
        let bytes = unsafe { slice::from_raw_parts_mut(self.lowest, self.bytes()) };
        TensorMut::from_bytes(bytes, self.layout.clone()).map_err(exception)
    }

    /// Its numbers, if it is contiguous and aligned f64.
    pub fn doubles(&self) -> PyResult<*mut [f64]> {
        let (start, layout) = (self.lowest.cast::<f64>(), &self.layout);
        let fits = layout.dtype() == Dtype::F64 && layout.is_contiguous() && start.is_aligned();
        fits.then(|| std::ptr::slice_from_raw_parts_mut(start, layout.count()))
            .ok_or_else(|| PyValueError::new_err("a log-sum-exp must be contiguous float64"))
    }

    fn bytes(&self) -> usize {
        self.layout.span() * self.layout.dtype().size()
    }
}

fn unsupported(name: &str, dtype: &Bound<'_, PyAny>) -> PyErr {
    PyTypeError::new_err(match name {
        "attn_mask" => format!(
            "attn_mask has dtype {dtype}, but must be bool (True means attend) or a float (added to the scores). \
             Integers could mean either: if 1 means attend, pass `mask != 0`; if it means hidden, pass `mask == 0`"
        ),
        _ => format!("{name} has dtype {dtype}, but must be float32, bfloat16, float16 or float64"),
    })
}

fn describe_numpy(array: &Bound<'_, PyUntypedArray>, name: &str) -> PyResult<(*mut u8, Layout)> {
    let descriptor = array.dtype();
    let dtype = match (descriptor.kind(), descriptor.itemsize()) {
        _ if descriptor.is_native_byteorder() == Some(false) => None,
        (b'f', 2) => Some(Dtype::Float(FloatFormat::F16)),
        (b'f', 4) => Some(Dtype::F32),
        (b'f', 8) => Some(Dtype::F64),
        (b'b', 1) => Some(Dtype::Bool),
        // The ml_dtypes package adds it.
        (_, 2) if descriptor.to_string() == "bfloat16" => Some(Dtype::Float(FloatFormat::Bf16)),
        _ => None,
    };
    let dtype = dtype.ok_or_else(|| unsupported(name, &descriptor))?;
    let size = dtype.size() as isize;
    if array.strides().iter().zip(array.shape()).any(|(stride, &length)| length > 1 && stride % size != 0) {
        return Err(PyValueError::new_err(format!("{name} has strides that are not whole elements; pass a copy")));
    }
    let strides: Vec<isize> = array.strides().iter().map(|stride| stride / size).collect();
    // SAFETY: this is a live NumPy array.
    let first = unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data };
    Ok((first.cast(), Layout::new(dtype, array.shape(), &strides).map_err(exception)?))
}

fn describe_torch(tensor: &Bound<'_, PyAny>, name: &str) -> PyResult<(*mut u8, Layout)> {
    match dlpack::describe(tensor) {
        Ok(Some(described)) => Ok(described),
        Ok(None) => Err(unsupported(name, &tensor.getattr("dtype")?)),
        Err(_) if !tensor.getattr("is_cpu")?.is_truthy()? => {
            Err(PyValueError::new_err(format!("{name} is on {}, but must be on the CPU", tensor.getattr("device")?)))
        }
        Err(cause) => {
            let cause = cause.value(tensor.py()).to_string();
            Err(PyValueError::new_err(format!(
                "{name} must be an ordinary dense tensor ({})",
                cause.lines().next().unwrap_or_default()
            )))
        }
    }
}
