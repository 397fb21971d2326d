//! Timing attention alone.

use std::io;
use std::time::Instant;

use cubecl::Runtime;
use monojog_ops::{FloatFormat, Heads, PAGE_TOKENS, Weight, WeightFormat, random_bits};

use super::{Own, Setting, Span, Splits, Staged, Tiles, staged_width};
use crate::device::Device;
use crate::matrix::Matrix;
use crate::rows::{Rows, Scratch, Table};

/// See [`Gpu::time_attention`](crate::Gpu::time_attention). It is the mean of three calls after a first.
pub fn time<R: Runtime>(device: &Device<R>, heads: Heads, tokens: usize, format: FloatFormat) -> io::Result<f64> {
    const CALLS: u32 = 3;
    let random = |seed: u64, count: usize| {
        let weight = Weight { name: String::new(), shape: vec![tokens, staged_width(count * heads.size, heads.size)] };
        let numbers: Vec<f32> =
            (0..tokens * weight.columns()).map(|index| random_bits(seed, index as u64) as i16 as f32 / 2e4).collect();
        let matrix =
            Matrix::upload(device, &weight, WeightFormat::Float(format), std::iter::once(format.encode_all(&numbers)))?;
        Ok::<_, io::Error>(Staged { buffer: matrix.first().buffer.clone(), format })
    };
    // It is the largest array, so the others are whole if it fits.
    let output = Scratch::default().rows(
        device,
        tokens.next_multiple_of(PAGE_TOKENS),
        staged_width(heads.query * heads.size, heads.size),
    )?;
    let output = Rows { width: heads.query * heads.size, ..output }.part(0..tokens);
    let (inputs, mut table, mut room) =
        ([random(0, heads.query)?, random(1, heads.kv)?, random(2, heads.kv)?], Table::default(), Splits::default());
    let (positions, tiles) = (
        table.push(0..tokens),
        Tiles::new(&mut table, heads.into(), &[Span::unpaged((0..tokens).collect(), 0, tokens)], Own::Queries),
    );
    let setting = Setting { attend: heads.into(), table: &table.upload(device)?, positions, bias: None, dropout: None };
    let mut time = |calls: u32| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| setting.attend(device, &mut room, tiles, &inputs, &output))?;
        device.finish().map(|()| (start.elapsed() / calls).as_secs_f64())
    };
    time(1).and_then(|_| time(CALLS))
}
