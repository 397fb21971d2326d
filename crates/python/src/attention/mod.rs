//! Both passes of attention, for NumPy and PyTorch alike.
//!
//! The caller supplies `allocate(like, shape, dtype)`, which returns a new array of its own kind: in `like`'s type,
//! unless `dtype` names another.

mod array;
mod dlpack;
mod options;
mod runtime;

use array::Array;
use monojog_cpu::attention::{Attention, Dtype, Error, Gradients, LogSumExp, Upstream};
use options::OwnedOptions;
use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use runtime::Team;

use crate::extract::integers;

type Object<'py> = Bound<'py, PyAny>;
type Inputs<'py> = (Object<'py>, Object<'py>, Object<'py>, Option<Object<'py>>);

fn exception(error: Error) -> PyErr {
    match error {
        Error::Type(message) => PyTypeError::new_err(message),
        Error::Resources(message) => PyMemoryError::new_err(message),
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        other => PyValueError::new_err(other.to_string()),
    }
}

struct Call<'py> {
    arrays: [Array<'py>; 3],
    mask: Option<Array<'py>>,
    options: OwnedOptions,
    allocate: Object<'py>,
}

impl<'py> Call<'py> {
    fn new(
        (query, key, value, mask): Inputs<'py>,
        options: &Bound<'py, PyTuple>,
        allocate: Object<'py>,
    ) -> PyResult<Self> {
        let arrays = [Array::new(&query, "query")?, Array::new(&key, "key")?, Array::new(&value, "value")?];
        let mask = mask.map(|mask| Array::new(&mask, "attn_mask")).transpose()?;
        Ok(Self { arrays, mask, options: OwnedOptions::new(options)?, allocate })
    }

    fn attention(&self) -> PyResult<Attention<'_>> {
        let [query, key, value] = self.arrays.each_ref().map(Array::tensor);
        Attention::new(query, key, value, self.options.with_mask(self.mask.as_ref().map(Array::tensor)))
            .map_err(exception)
    }

    fn allocate(&self, like: &Array<'py>, shape: &[usize], dtype: Option<&str>) -> PyResult<Array<'py>> {
        Array::new(&self.allocate.call1((&like.owner, PyTuple::new(self.allocate.py(), shape)?, dtype))?, "the output")
    }
}

/// The narrowest type that sums of `dtype` are given in.
fn sum_dtype(dtype: Dtype) -> Option<&'static str> {
    Some(if dtype == Dtype::F64 { "float64" } else { "float32" })
}

/// The output, and if asked each row's log-sum-exp as float64 `[..., 2]`: its largest score and its total weight.
#[pyfunction]
pub fn forward<'py>(
    inputs: Inputs<'py>,
    options: &Bound<'py, PyTuple>,
    keep_sums: bool,
    allocate: Object<'py>,
    team: Team<'py>,
) -> PyResult<(Object<'py>, Option<Object<'py>>)> {
    let call = Call::new(inputs, options, allocate)?;
    let (attention, query) = (call.attention()?, &call.arrays[0]);
    let mut output = call.allocate(query, &attention.output_shape(), None)?;
    let sums_shape = || [attention.batch(), &[attention.sizes().queries, 2]].concat();
    let sums = keep_sums.then(|| call.allocate(query, &sums_shape(), Some("float64"))).transpose()?;
    // SAFETY: both arrays are new.
    let (tensor, rows) =
        unsafe { (output.tensor_mut()?, sums.as_ref().map(Array::doubles).transpose()?.map(|sums| &mut *sums)) };
    runtime::run(options.py(), &team, |runtime| {
        runtime.forward(&attention, tensor, rows.map(bytemuck::cast_slice_mut))
    })?;
    Ok((output.owner, sums.map(|sums| sums.owner)))
}

/// The weights of the queries `rows`, where a negative one counts from the end.
#[pyfunction]
pub fn weights<'py>(
    inputs: Inputs<'py>,
    options: &Bound<'py, PyTuple>,
    rows: Object<'py>,
    allocate: Object<'py>,
    team: Team<'py>,
) -> PyResult<Object<'py>> {
    let call = Call::new(inputs, options, allocate)?;
    let attention = call.attention()?;
    let queries = attention.sizes().queries;
    let place = |row: isize| {
        let place = usize::try_from(row).ok().or(queries.checked_add_signed(row)).filter(|place| *place < queries);
        place.ok_or_else(|| PyValueError::new_err(format!("return_weights asks for row {row} of {queries} queries")))
    };
    let rows = integers(&rows, "return_weights")?.into_iter().map(place).collect::<PyResult<Vec<usize>>>()?;
    let mut weights =
        call.allocate(&call.arrays[0], &attention.weights_shape(rows.len()), sum_dtype(attention.dtype()))?;
    // SAFETY: the array is new.
    let tensor = unsafe { weights.tensor_mut()? };
    runtime::run(options.py(), &team, |runtime| runtime.weights(&attention, &rows, tensor))?;
    Ok(weights.owner)
}

/// The gradients that are `wanted`, by query, key, value and mask. `upstream` is what `forward` gave, the output's
/// gradient, and perhaps the log-sum-exp's.
#[pyfunction]
pub fn backward<'py>(
    inputs: Inputs<'py>,
    options: &Bound<'py, PyTuple>,
    upstream: Inputs<'py>,
    wanted: [bool; 4],
    allocate: Object<'py>,
    team: Team<'py>,
) -> PyResult<Vec<Option<Object<'py>>>> {
    let call = Call::new(inputs, options, allocate)?;
    let attention = call.attention()?;
    let (output, sums) = (Array::new(&upstream.0, "the output")?, Array::new(&upstream.1, "the log-sum-exp")?);
    let by_output = Array::new(&upstream.2, "the output's gradient")?;
    let by_sums = upstream.3.map(|gradient| Array::new(&gradient, "the log-sum-exp's gradient")).transpose()?;
    // SAFETY: both arrays live to the end of this call.
    let (sums, by_sums) =
        unsafe { (&*sums.doubles()?, by_sums.as_ref().map(Array::doubles).transpose()?.map(|all| &*all)) };
    let log_sum_exp: &[LogSumExp] =
        bytemuck::try_cast_slice(sums).map_err(|_| PyValueError::new_err("a log-sum-exp has two parts"))?;
    let upstream = Upstream {
        output: output.tensor(),
        log_sum_exp,
        output_gradient: by_output.tensor(),
        log_sum_exp_gradient: by_sums,
    };

    let mut arrays = [None, None, None, None];
    for (index, input) in call.arrays.iter().chain(&call.mask).enumerate().filter(|(index, _)| wanted[*index]) {
        let dtype = sum_dtype(attention.dtype()).filter(|_| index == 3);
        arrays[index] = Some(call.allocate(input, input.tensor().layout().shape(), dtype)?);
    }
    // SAFETY: the arrays are new.
    let [query, key, value, mask] =
        arrays.each_mut().map(|array| array.as_mut().map(|array| unsafe { array.tensor_mut() }).transpose());
    let gradients = Gradients { query: query?, key: key?, value: value?, mask: mask? };
    runtime::run(options.py(), &team, |runtime| runtime.backward(&attention, &upstream, gradients))?;
    Ok(arrays.into_iter().map(|array| Some(array?.owner)).collect())
}
