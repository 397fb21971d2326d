//! Results with several axes.

use serde::{Serialize, Serializer};

/// Numbers in row-major order. It serialises as nested lists.
#[derive(Clone, Debug, PartialEq)]
pub struct Array<T> {
    shape: Vec<usize>,
    numbers: Vec<T>,
}

impl<T> Array<T> {
    pub(crate) fn new(shape: Vec<usize>, numbers: Vec<T>) -> Self {
        assert_eq!(numbers.len(), shape.iter().product::<usize>());
        Self { shape, numbers }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// All the numbers.
    pub fn numbers(&self) -> &[T] {
        &self.numbers
    }

    /// The numbers whose first indices are `indices`.
    pub fn at(&self, indices: &[usize]) -> &[T] {
        let first = indices.iter().zip(&self.shape).fold(0, |flat, (&index, &length)| {
            assert!(index < length, "index {index} is past an axis of {length}");
            flat * length + index
        });
        let count: usize = self.shape[indices.len()..].iter().product();
        &self.numbers[first * count..][..count]
    }
}

struct Nested<'a, T>(&'a [usize], &'a [T]);

impl<T: Serialize> Serialize for Nested<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self.0 {
            [] | [_] => self.1.serialize(serializer),
            [length, ref rest @ ..] => {
                let count: usize = rest.iter().product();
                serializer.collect_seq((0..length).map(|index| Nested(rest, &self.1[index * count..][..count])))
            }
        }
    }
}

impl<T: Serialize> Serialize for Array<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Nested(&self.shape, &self.numbers).serialize(serializer)
    }
}
