//! The options of a call, from the tuple that `python/monojog/_attention.py` calls `Options`.

use monojog_cpu::attention::{Alignment, Dropout, Options, Packed, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::extract::{NUMBER, WHOLE, extract, integers};

pub struct OwnedOptions {
    plain: Options<'static>,
    key_lengths: Option<Vec<usize>>,
    packed: Option<(Vec<usize>, Option<Vec<usize>>)>,
}

impl OwnedOptions {
    pub fn new(options: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let [
            dropout_p,
            is_causal,
            scale,
            enable_gqa,
            causal_offset,
            window,
            softcap,
            seed,
            key_lengths,
            sequence_lengths,
            key_sequence_lengths,
        ] = &options.iter().collect::<Vec<_>>()[..]
        else {
            return Err(PyValueError::new_err("there are 11 options"));
        };
        let alignment = match causal_offset.cast::<PyString>() {
            Ok(text) if text == "end" => Alignment::End,
            _ => Alignment::Offset(extract(causal_offset, "causal_offset", "an integer or \"end\"")?),
        };
        let plain = Options {
            causal: extract(is_causal, "is_causal", "a bool")?,
            window: extract(window, "window", WHOLE)?,
            alignment,
            scale: extract(scale, "scale", NUMBER)?,
            softcap: extract(softcap, "softcap", NUMBER)?,
            dropout: Some(Dropout {
                probability: extract(dropout_p, "dropout_p", NUMBER)?,
                seed: extract(seed, "seed", WHOLE)?,
            }),
            grouped_queries: extract(enable_gqa, "enable_gqa", "a bool")?,
            ..Default::default()
        };
        let lengths =
            |values: &Bound<'_, PyAny>, name: &str| (!values.is_none()).then(|| integers(values, name)).transpose();
        let packed = match (
            lengths(sequence_lengths, "sequence_lengths")?,
            lengths(key_sequence_lengths, "key_sequence_lengths")?,
        ) {
            (None, Some(_)) => return Err(PyValueError::new_err("key_sequence_lengths needs sequence_lengths")),
            (queries, keys) => queries.map(|queries| (queries, keys)),
        };
        Ok(Self { plain, key_lengths: lengths(key_lengths, "key_lengths")?, packed })
    }

    pub fn with_mask<'a>(&'a self, mask: Option<Tensor<'a>>) -> Options<'a> {
        let packed =
            self.packed.as_ref().map(|(queries, keys)| Packed { queries, keys: keys.as_ref().unwrap_or(queries) });
        Options { mask, key_lengths: self.key_lengths.as_deref(), packed, ..self.plain.clone() }
    }
}
