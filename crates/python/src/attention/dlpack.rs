//! Reading a tensor's description through DLPack. The structs follow `dlpack.h`, major version 1.

use std::ffi::{c_int, c_void};
use std::slice;

use monojog_cpu::attention::{Dtype, Layout};
use monojog_ops::FloatFormat;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};

use super::exception;

const CPU: i32 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct DlTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    axes: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const usize,
    strides: *const isize,
    byte_offset: u64,
}

const _: () = assert!(size_of::<usize>() == 8, "DLPack's lengths and strides have 64 bits");

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int;

#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    previous: *const c_void,
    managed_tensor_functions: [*const c_void; 3],
    describe: Option<Describe>,
}

/// `torch.Tensor`, and its direct way of describing itself, which takes a fortieth of the time of an export. Older
/// versions of PyTorch lack it.
static TORCH: PyOnceLock<(Py<PyAny>, Option<Describe>)> = PyOnceLock::new();

fn torch(py: Python<'_>) -> PyResult<&(Py<PyAny>, Option<Describe>)> {
    TORCH.get_or_try_init(py, || {
        let class = py.import("torch")?.getattr("Tensor")?;
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok().and_then(|api| api.cast_into::<PyCapsule>().ok());
        let api = capsule.and_then(|capsule| capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok());
        // SAFETY: a capsule of that name holds the table, which lives as long as the process.
        let describe = api.map(|api| unsafe { api.cast::<ExchangeApi>().as_ref() }).filter(|api| api.version[0] == 1);
        Ok((class.unbind(), describe.and_then(|api| api.describe)))
    })
}

/// The address of a PyTorch tensor's first element and its layout, or `None` if its type is none of ours.
pub fn describe(tensor: &Bound<'_, PyAny>) -> PyResult<Option<(*mut u8, Layout)>> {
    let py = tensor.py();
    let (class, direct) = torch(py)?;
    let unreadable = || PyValueError::new_err("its numbers are not in the CPU's memory");
    if !tensor.is_instance(class.bind(py))? {
        return Err(unreadable());
    }
    if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        return Err(PyValueError::new_err("it is a negated view; call resolve_neg() on it"));
    }
    let capsule;
    // SAFETY: the object is a tensor. Its description stays valid while it and the capsule live and the GIL is held.
    unsafe {
        let mut described: DlTensor = std::mem::zeroed();
        match direct {
            Some(describe) if describe(tensor.as_ptr(), &raw mut described) != 0 => return Err(PyErr::fetch(py)),
            Some(_) => {}
            None => {
                capsule = tensor.call_method0("detach")?.call_method0("__dlpack__")?.cast_into::<PyCapsule>()?;
                described = capsule.pointer_checked(Some(c"dltensor"))?.cast::<DlTensor>().read();
            }
        }
        let dtype = match (described.type_code, described.bits, described.lanes) {
            (2, 16, 1) => Dtype::Float(FloatFormat::F16),
            (2, 32, 1) => Dtype::F32,
            (2, 64, 1) => Dtype::F64,
            (4, 16, 1) => Dtype::Float(FloatFormat::Bf16),
            (6, 8, 1) => Dtype::Bool,
            _ => return Ok(None),
        };
        let layout = match described.axes as usize {
            0 => Layout::contiguous(dtype, &[]),
            axes if described.strides.is_null() => {
                Layout::contiguous(dtype, slice::from_raw_parts(described.shape, axes))
            }
            axes => Layout::new(
                dtype,
                slice::from_raw_parts(described.shape, axes),
                slice::from_raw_parts(described.strides, axes),
            ),
        };
        let layout = layout.map_err(exception)?;
        if described.device_type != CPU || (described.data.is_null() && layout.span() > 0) {
            return Err(unreadable());
        }
        Ok(Some((described.data.wrapping_add(described.byte_offset as usize), layout)))
    }
}
