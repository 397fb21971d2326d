//! The ways in which tiles of rows can multiply a block of weights. All give the same bits.

use monojog_ops::{Coding, FloatFormat};

use crate::pack::{Panels, line_depth};
use crate::simd::{ByteDot, Line, Simd};
use crate::tile::{
    Bytes, CODED_ROWS, Grouping, Product, interleaves, multiply, multiply_bytes, multiply_codes, multiply_widened,
    tile_panels,
};
use crate::weights::Matrix;
use crate::widen::{widen_codes, widen_floats};

/// From this many tiles on, widening a block of 16-bit weights once beats doing so in every tile.
const TILES_TO_WIDEN: usize = 4;
/// The same for coded weights, in rows.
const ROWS_TO_WIDEN: usize = 25;

#[derive(Clone, Copy)]
pub enum Method {
    Floats(FloatFormat),
    /// 16-bit numbers, widened once for all tiles.
    WidenedFloats,
    /// Weights that are stored as bytes.
    Bytes,
    /// Codes that each tile widens in its registers.
    Codes(Coding),
    /// Codes that are widened once for all tiles.
    WidenedCodes(Coding),
}

impl Method {
    /// For so many `rows` in the format `input`.
    #[inline(always)]
    pub fn choose<S: Simd>(matrix: &Matrix<'_>, input: FloatFormat, rows: usize) -> Self {
        match matrix.coding {
            // Where panels lie one after another, a panel at a time reads them as one stream.
            Some(Coding::Rotated8) if rows <= CODED_ROWS && !interleaves::<S>() => Self::Codes(Coding::Rotated8),
            Some(Coding::Rotated8) if rows < ROWS_TO_WIDEN || matches!(S::BYTE_DOT, ByteDot::Mixed) => Self::Bytes,
            Some(coding) if rows < ROWS_TO_WIDEN => Self::Codes(coding),
            Some(coding) => Self::WidenedCodes(coding),
            None if matrix.format != input && rows.div_ceil(S::TILE_ROWS) >= TILES_TO_WIDEN => Self::WidenedFloats,
            None => Self::Floats(matrix.format),
        }
    }

    /// The most rows in a tile.
    #[inline(always)]
    pub fn tallest<S: Simd>(self) -> usize {
        if let Self::Codes(_) = self { CODED_ROWS.min(S::TILE_ROWS) } else { S::TILE_ROWS }
    }

    /// The most panels in a tile of so many `rows`.
    #[inline(always)]
    pub fn widest<S: Simd>(self, rows: usize) -> usize {
        tile_panels::<S>(if let Self::Codes(_) = self { S::TILE_ROWS } else { rows })
    }

    /// The lines of a product over `width` inputs.
    #[inline(always)]
    pub fn lines(self, width: usize) -> usize {
        match self {
            Self::Floats(format) => width.div_ceil(line_depth(format)),
            Self::WidenedFloats => width,
            Self::Bytes | Self::Codes(_) | Self::WidenedCodes(_) => width / 4,
        }
    }

    /// The right operand for a block of `width` inputs, and its groups' terms if they are widened.
    ///
    /// # Safety
    /// The block must be readable.
    #[inline(always)]
    pub unsafe fn operand<S: Simd>(
        self,
        simd: S,
        packed: Panels,
        width: usize,
        spare: &mut [Line],
    ) -> (Panels, *const Line) {
        // SAFETY: as for this function.
        unsafe {
            match self {
                Self::WidenedCodes(coding) => widen_codes(simd, coding, packed, width, spare),
                Self::WidenedFloats => (widen_floats(simd, packed, width.div_ceil(2), spare), std::ptr::null()),
                Self::Floats(_) | Self::Bytes | Self::Codes(_) => (packed, std::ptr::null()),
            }
        }
    }

    /// # Safety
    /// As for [`multiply`], with the right operand and the `terms` from [`operand`](Self::operand).
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(self, simd: S, product: &mut Product, terms: *const Line) {
        let coding = match self {
            // SAFETY: as for this function.
            Self::Floats(_) | Self::WidenedFloats => return unsafe { multiply(simd, product) },
            Self::Bytes => Coding::Rotated8,
            Self::Codes(coding) | Self::WidenedCodes(coding) => coding,
        };
        let grouping = Grouping::of(coding.layout());
        let bytes = Bytes { terms, ..Bytes::of(product.left, grouping) };
        // SAFETY: as for this function.
        unsafe {
            match self {
                Self::Codes(_) => multiply_codes(simd, product, coding, &bytes),
                Self::WidenedCodes(_) => multiply_widened(simd, product, coding.layout(), &bytes),
                _ => multiply_bytes(simd, product, &bytes),
            }
        }
    }
}
