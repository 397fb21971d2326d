//! Number formats.

use std::fmt;

use half::{bf16, f16};

use crate::Coding;

/// How one floating-point number is stored, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatFormat {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    Bf16,
}

impl FloatFormat {
    /// Bytes per number.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// The number at the start of `bytes`.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        }
    }

    /// Appends the nearest number of this format to `bytes`.
    pub fn encode(self, number: f32, bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend(number.to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f32(number).to_le_bytes()),
            Self::Bf16 => bytes.extend(bf16::from_f32(number).to_le_bytes()),
        }
    }

    /// The bytes of the nearest to each of `numbers`.
    pub fn encode_all(self, numbers: &[f32]) -> Vec<u8> {
        match self {
            Self::F32 => numbers.iter().flat_map(|number| number.to_le_bytes()).collect(),
            Self::F16 => numbers.iter().flat_map(|&number| f16::from_f32(number).to_le_bytes()).collect(),
            Self::Bf16 => numbers.iter().flat_map(|&number| bf16::from_f32(number).to_le_bytes()).collect(),
        }
    }

    /// The nearest number of this format, by way of f32: `half` drops the low bits of an f64, which turns near-ties into ties.
    pub fn round(self, number: f64) -> f64 {
        let number = number as f32;
        match self {
            Self::F32 => number.into(),
            Self::F16 => f16::from_f32(number).to_f64(),
            Self::Bf16 => bf16::from_f32(number).to_f64(),
        }
    }
}

impl fmt::Display for FloatFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

/// How a weight is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    /// As numbers.
    Float(FloatFormat),
    /// As rows of words. Only a matrix can be, and products with it take int8 activations.
    Coded(Coding),
}

impl WeightFormat {
    /// The format and the count of the elements in a row of `width` weights. Words pass as f32.
    pub const fn row(self, width: usize) -> (FloatFormat, usize) {
        match self {
            Self::Float(format) => (format, width),
            Self::Coded(coding) => (FloatFormat::F32, coding.layout().row_words(width)),
        }
    }

    /// Its coding, if it has one.
    #[inline(always)]
    pub const fn coding(self) -> Option<Coding> {
        if let Self::Coded(coding) = self { Some(coding) } else { None }
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(format) => format.fmt(formatter),
            Self::Coded(coding) => coding.fmt(formatter),
        }
    }
}

/// How keys and values are cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheFormat {
    /// As numbers.
    Float(FloatFormat),
    /// In eight bits, with a scale for each head of each token. Queries are rounded to eight bits too, and the
    /// weights of attention to sixteen.
    Int8,
}

impl fmt::Display for CacheFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(format) => format.fmt(formatter),
            Self::Int8 => formatter.pad("int8"),
        }
    }
}

/// The formats that a back end computes in. Sums, softmax, norms and the residual stream are always f32.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formats {
    /// Of each weight in memory. That of a vector is ignored.
    pub weights: Vec<WeightFormat>,
    /// Of the left operand of attention's products, and of those with bf16 weights: `F32`, or `Bf16` when the cache is
    /// bf16 or int8.
    pub activations: FloatFormat,
    /// Of the cached keys and values.
    pub cache: CacheFormat,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_bit_past_a_tie_rounds_up() {
        for (format, step) in [(FloatFormat::F16, 0.5f64.powi(10)), (FloatFormat::Bf16, 0.5f64.powi(7))] {
            let tie = 1.0 + step / 2.0;
            assert_eq!(format.round(tie), 1.0);
            assert_eq!(format.round(tie + f64::from(f32::EPSILON)), 1.0 + step);
        }
    }
}
