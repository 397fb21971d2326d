//! The matrices to work through, checked.

use std::collections::BTreeMap;

use monojog_ops::reference::Matrix;
use serde_json::{Map, Value};

use super::matrix::product;
use crate::Error;

/// The most rows or columns in a matrix.
const LONGEST_SIDE: usize = 512;
/// The largest magnitude, which keeps every product within the range of the fused kernel's f32.
const LARGEST_NUMBER: f64 = 1e6;

const FORMS: &str = "give x, wq, wk and wv, or give q, k and v; tokens is optional";

/// A few tokens with their queries, keys and values.
#[derive(Clone, Debug)]
pub struct Example {
    pub(super) tokens: Vec<String>,
    /// X, Wq, Wk and Wv, unless Q, K and V were given directly.
    pub(super) origin: Option<[Matrix; 4]>,
    pub(super) projected: [Matrix; 3],
}

impl Default for Example {
    /// "the order was late": four tokens of eight numbers, drawn from NumPy's `default_rng(0)`.
    fn default() -> Self {
        Self::from_json(include_str!("the-order-was-late.json")).expect("the built-in example is valid")
    }
}

impl Example {
    /// Reads an object with `x`, `wq`, `wk` and `wv`, or with `q`, `k` and `v`, and perhaps `tokens`. Each matrix is a
    /// list of rows. Keys may be in any letter case.
    pub fn from_json(json: &str) -> Result<Self, Error> {
        let object: Map<String, Value> =
            serde_json::from_str(json).map_err(|error| Error::Invalid(format!("it is not a JSON object: {error}")))?;
        let mut fields = BTreeMap::new();
        for (key, value) in object.into_iter().filter(|(_, value)| !value.is_null()) {
            let name = key.trim().to_lowercase().replace('_', "");
            Error::unless(fields.insert(name.clone(), value).is_none(), || format!("it gives {name} twice"))?;
        }
        let labels = fields.remove("tokens");
        let is_direct = ["q", "k", "v"].iter().any(|name| fields.contains_key(*name)) && !fields.contains_key("x");
        let mut take = |name: &str| {
            read_matrix(
                name,
                &fields.remove(name).ok_or_else(|| Error::Invalid(format!("{name} is missing; {FORMS}")))?,
            )
        };
        let (names, origin, projected) = if is_direct {
            (["q", "k", "v"], None, [take("q")?, take("k")?, take("v")?])
        } else {
            let origin = [take("x")?, take("wq")?, take("wk")?, take("wv")?];
            let (names, [x, weights @ ..]) = (["wq", "wk", "wv"], &origin);
            for (name, matrix) in names.iter().zip(weights) {
                fit(
                    matrix.len() == x[0].len(),
                    ("x", x),
                    (name, matrix),
                    "the second needs a row for each column of the first",
                )?;
            }
            (names, Some(origin.clone()), weights.each_ref().map(|matrix| product(x, matrix)))
        };
        Error::unless(fields.is_empty(), || {
            format!("it has {:?}, which would not be used; {FORMS}", fields.keys().collect::<Vec<_>>())
        })?;

        let given = origin.as_ref().map_or(projected.each_ref(), |[_, query, key, value]| [query, key, value]);
        let [query, key, value] = [0, 1, 2].map(|index| (names[index], given[index]));
        fit(query.1[0].len() == key.1[0].len(), query, key, "they need the same number of columns")?;
        for other in [key, value] {
            fit(query.1.len() == other.1.len(), query, other, "they need a row for each token")?;
        }
        Ok(Self { tokens: read_tokens(labels, projected[0].len())?, origin, projected })
    }
}

fn fit(fits: bool, (first, left): (&str, &Matrix), (second, right): (&str, &Matrix), rule: &str) -> Result<(), Error> {
    Error::unless(fits, || {
        format!(
            "{first} is {} × {} and {second} is {} × {}, but {rule}",
            left.len(),
            left[0].len(),
            right.len(),
            right[0].len()
        )
    })
}

fn read_matrix(name: &str, value: &Value) -> Result<Matrix, Error> {
    let list = |value: &'_ Value, what: String| {
        let items = value.as_array().filter(|items| (1..=LONGEST_SIDE).contains(&items.len())).cloned();
        items.ok_or_else(|| Error::Invalid(format!("{what} must be a list of 1 to {LONGEST_SIDE} items")))
    };
    let mut matrix = Matrix::new();
    for (row, items) in (1..).zip(list(value, name.into())?) {
        let number = |(column, item): (usize, Value)| {
            let wrong = || {
                format!(
                    "row {row}, column {column} of {name} is {:.40}, but must be a number within ±{LARGEST_NUMBER}",
                    item.to_string()
                )
            };
            item.as_f64().filter(|number| number.abs() <= LARGEST_NUMBER).ok_or_else(|| Error::Invalid(wrong()))
        };
        matrix.push((1..).zip(list(&items, format!("row {row} of {name}"))?).map(number).collect::<Result<_, _>>()?);
        let (first, own) = (matrix[0].len(), matrix[row - 1].len());
        Error::unless(own == first, || {
            format!("{name} is ragged: row 1 has {first} numbers, but row {row} has {own}")
        })?;
    }
    Ok(matrix)
}

fn read_tokens(labels: Option<Value>, count: usize) -> Result<Vec<String>, Error> {
    let tokens: Vec<String> = match labels {
        None => (1..=count).map(|place| format!("t{place}")).collect(),
        Some(labels) => {
            serde_json::from_value(labels).map_err(|_| Error::Invalid("tokens must be a list of strings".into()))?
        }
    };
    Error::unless(tokens.len() == count, || {
        format!("tokens has {} labels, but the matrices have {count} rows", tokens.len())
    })?;
    Ok(tokens)
}
