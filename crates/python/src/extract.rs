//! Reading an argument, with errors that name it.

use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes};

pub const WHOLE: &str = "an integer from 0 up";
pub const NUMBER: &str = "a number";

/// `value` as a `T`, or an exception that names the argument and says what it `must_be`.
pub fn extract<'py, T: FromPyObjectOwned<'py>>(value: &Bound<'py, PyAny>, name: &str, must_be: &str) -> PyResult<T> {
    value.extract::<T>().map_err(|error| {
        let cause: PyErr = error.into();
        let message = format!("{name} must be {must_be} ({})", cause.value(value.py()));
        if cause.is_instance_of::<PyTypeError>(value.py()) {
            PyTypeError::new_err(message)
        } else {
            PyValueError::new_err(message)
        }
    })
}

/// An optional count.
pub fn whole(value: Option<&Bound<'_, PyAny>>, name: &str) -> PyResult<Option<usize>> {
    value.map(|value| extract(value, name, WHOLE)).transpose()
}

/// A list, or a NumPy array or a tensor with one axis.
pub fn integers<'py, T: FromPyObjectOwned<'py>>(values: &Bound<'py, PyAny>, name: &str) -> PyResult<Vec<T>> {
    if values.is_instance_of::<PyBytes>() {
        return Err(PyTypeError::new_err(format!("{name} cannot be bytes")));
    }
    let list = if values.hasattr("tolist")? { values.call_method0("tolist")? } else { values.clone() };
    if list.get_item(0).is_ok_and(|first| first.is_instance_of::<PyBool>()) {
        return Err(PyTypeError::new_err(format!("{name} must be integers, not bools")));
    }
    extract(&list, name, "one flat sequence of integers")
}
