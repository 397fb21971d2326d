//! Number formats.

use std::fmt;

use half::{bf16, f16};

use crate::Quant;

/// How one floating-point number is stored, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// The nearest number of this format.
    pub fn round(self, number: f64) -> f64 {
        match self {
            Self::F32 => f64::from(number as f32),
            Self::F16 => f16::from_f64(number).to_f64(),
            Self::Bf16 => bf16::from_f64(number).to_f64(),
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

/// The formats that a back end computes in. Sums, softmax, norms and the residual stream are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Formats {
    /// Of the matrices in memory.
    pub weights: FloatFormat,
    /// Of the left operand of each matrix product: `F32`, or `Bf16` when weights and cache are `Bf16` too.
    pub activations: FloatFormat,
    /// Of the cached keys and values.
    pub cache: FloatFormat,
    /// Overrides `weights`, and `activations` in linear layers.
    pub quant: Option<Quant>,
}
