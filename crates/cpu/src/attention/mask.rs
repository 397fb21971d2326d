//! A dense mask, scanned once into what each of its rows shows of each block of keys.
//!
//! After that, hidden blocks are skipped, and a run of keys that the mask leaves unchanged costs nothing. So a causal or
//! padding mask that comes as an array is as fast as its description.

use monojog_ops::FloatFormat;
use monojog_ops::attention::{Dtype, Error, Layout, Tensor, zeros};

use super::products::BLOCK_KEYS;
use super::row::{Heads, Row};
use crate::memory::Shared;
use crate::pool::Pool;
use crate::simd::Simd;

/// The mask elements in one item of the scan.
const ITEM_ELEMENTS: usize = 128 << 10;

/// One row of a mask in one block.
#[derive(Clone, Copy, Default)]
pub struct Span {
    /// Every key outside `start..end` is hidden.
    pub start: u16,
    pub end: u16,
    /// Whether the mask changes or hides any score inside.
    pub is_active: bool,
}

/// One query's row of the mask.
#[derive(Clone, Copy)]
pub struct MaskRow<'a> {
    pub numbers: Row,
    pub spans: &'a [Span],
}

pub struct ScannedMask<'a> {
    mask: &'a Tensor<'a>,
    /// The layout of `spans`: the mask's distinct rows, by block.
    table: Layout,
    spans: Vec<Span>,
}

impl<'a> ScannedMask<'a> {
    pub fn new<S: Simd>(simd: S, pool: &mut Pool, mask: &'a Tensor<'a>, keys: usize) -> Result<Self, Error> {
        let (layout, blocks) = (mask.layout(), keys.div_ceil(BLOCK_KEYS));
        let distinct = |axis: usize| if layout.stride_from_end(axis) == 0 { 1 } else { layout.length_from_end(axis) };
        let (batch, rows): (Vec<usize>, _) = ((3..=layout.shape().len()).rev().map(distinct).collect(), distinct(2));
        let table = Layout::contiguous(Dtype::Bool, &[&batch[..], &[rows, blocks]].concat())?;
        let unrepeated =
            Layout::new(layout.dtype(), &[&batch[..], &[rows, keys]].concat(), &strides(layout, batch.len() + 2))?;

        let mut spans: Vec<Span> = zeros(table.count())?;
        let (all_rows, item_rows) = (table.count() / blocks, ITEM_ELEMENTS.div_ceil(keys));
        let (storage, table_start) = (Shared::new(mask.bytes().as_ptr().cast_mut()), Shared::new(spans.as_mut_ptr()));
        pool.run(all_rows.div_ceil(item_rows), &|item, _| {
            simd.enter(
                #[inline(always)]
                || {
                    for index in item * item_rows..all_rows.min((item + 1) * item_rows) {
                        let row = Heads::new(storage, &unrepeated, &batch, index / rows).row([index % rows, 0]);
                        for (block, first) in (0..keys).step_by(BLOCK_KEYS).enumerate() {
                            // SAFETY: the keys are within the row, and each span belongs to one item.
                            unsafe {
                                *table_start.at(index * blocks + block) =
                                    scan(&row, first, BLOCK_KEYS.min(keys - first))
                            };
                        }
                    }
                },
            );
        });
        Ok(Self { mask, table, spans })
    }

    /// The mask's rows by token and member, for the group of heads that starts at `head`.
    pub fn rows<'s>(&'s self, batch: &[usize], head: usize) -> impl Fn([usize; 2]) -> MaskRow<'s> {
        let heads = Heads::new(Shared::new(self.mask.bytes().as_ptr().cast_mut()), self.mask.layout(), batch, head);
        let first = self.table.head_origin(batch, head) as usize;
        let [by_member, by_token] = [3, 2].map(|axis| self.table.stride_from_end(axis) as usize);
        move |place @ [token, member]| MaskRow {
            numbers: heads.row(place),
            spans: &self.spans[first + member * by_member + token * by_token..],
        }
    }
}

fn strides(layout: &Layout, axes: usize) -> Vec<isize> {
    (1..=axes).rev().map(|axis| layout.stride_from_end(axis)).collect()
}

#[inline(always)]
unsafe fn scan(row: &Row, first: usize, count: usize) -> Span {
    // SAFETY: each arm reads elements of the row's own size.
    unsafe {
        match row.dtype {
            Dtype::Bool => scan_as(row, first, count, |byte: u8| (byte == 0, byte != 0)),
            Dtype::Float(FloatFormat::F16) => scan_as(row, first, count, |bits: u16| (bits == 0xfc00, bits << 1 == 0)),
            Dtype::Float(FloatFormat::Bf16) => scan_as(row, first, count, |bits: u16| (bits == 0xff80, bits << 1 == 0)),
            Dtype::F32 => scan_as(row, first, count, |x: f32| (x == f32::NEG_INFINITY, x == 0.0)),
            Dtype::F64 => scan_as(row, first, count, |x: f64| (x == f64::NEG_INFINITY, x == 0.0)),
        }
    }
}

/// `classify` says whether an element hides its key, and whether it leaves the score as it is.
#[inline(always)]
unsafe fn scan_as<T: Copy>(row: &Row, first: usize, count: usize, classify: impl Fn(T) -> (bool, bool)) -> Span {
    let start = row.address(first);
    // SAFETY: every index is below `count`.
    unsafe {
        if row.stride == size_of::<T>() as isize {
            find_span(count, |index| classify(start.cast::<T>().add(index).read_unaligned()))
        } else {
            find_span(count, |index| classify(start.offset(index as isize * row.stride).cast::<T>().read_unaligned()))
        }
    }
}

#[inline(always)]
fn find_span(count: usize, element: impl Fn(usize) -> (bool, bool)) -> Span {
    // A bias or a random pattern shows itself at once.
    if !element(0).0 && !element(count - 1).0 && (0..count.min(4)).any(|index| !element(index).1) {
        return Span { start: 0, end: count as u16, is_active: true };
    }
    // With no early exit, this loop is vectorised.
    let (mut hidden, mut unchanged) = (0_u16, 0_u16);
    for index in 0..count {
        let (hides, leaves) = element(index);
        (hidden, unchanged) = (hidden + u16::from(hides), unchanged + u16::from(leaves));
    }
    if usize::from(hidden) == count {
        return Span::default();
    }
    let start = (0..count).position(|index| !element(index).0).unwrap_or(0) as u16;
    let end = (0..count).rposition(|index| !element(index).0).map_or(0, |last| last + 1) as u16;
    Span { start, end, is_active: unchanged != end - start }
}
