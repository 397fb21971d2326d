//! Which keys each query can see, apart from a dense mask. It is always one run.

use std::ops::Range;

use super::{Alignment, Axes, Error, Options, Sizes};

/// More than any distance between a query and a key.
const FAR: i64 = 1 << 40;

#[derive(Clone, Debug)]
pub struct Visibility<'a> {
    causal: bool,
    /// The window, or more than any distance.
    reach: i64,
    /// `None` for [`Alignment::End`].
    offset: Option<i64>,
    key_lengths: Option<&'a [usize]>,
    /// The first query and the first key of each sequence, and then the ends.
    starts: Axes<[usize; 2]>,
    /// The heads that each key length covers.
    heads_per_length: usize,
}

impl<'a> Visibility<'a> {
    pub fn new(
        options: &Options<'a>,
        batch: &[usize],
        Sizes { heads, queries, keys, .. }: Sizes,
    ) -> Result<Self, Error> {
        let &Options { causal, window, alignment, key_lengths, packed, .. } = options;
        Error::unless(window != Some(0), || {
            "window must be at least 1, since it counts the query's own position".into()
        })?;
        Error::unless(causal || window.is_some() || alignment == Alignment::default(), || {
            "a causal offset has no effect unless the attention is causal or has a window".into()
        })?;

        let first_axis = batch.first().copied().unwrap_or(1);
        if let Some(lengths) = key_lengths {
            Error::unless(packed.is_none(), || "key_lengths and packed sequences cannot be combined".into())?;
            Error::unless(lengths.len() == first_axis, || {
                format!("key_lengths has shape [{}], but the batch {batch:?} needs [{first_axis}]", lengths.len())
            })?;
            let longest = lengths.iter().copied().max().unwrap_or(0);
            Error::unless(longest <= keys, || format!("key_lengths holds {longest}, but there are {keys} keys"))?;
        }

        let (all_queries, all_keys) = ([queries], [keys]);
        let (query_lengths, key_lengths_packed) =
            packed.map_or((&all_queries[..], &all_keys[..]), |packed| (packed.queries, packed.keys));
        Error::unless(query_lengths.len() == key_lengths_packed.len(), || {
            format!(
                "the queries are packed as {} sequences, but the keys as {}",
                query_lengths.len(),
                key_lengths_packed.len()
            )
        })?;
        let (mut starts, mut end) = (Axes::from_slice(&[[0; 2]]), [0_usize; 2]);
        for (&queries, &keys) in query_lengths.iter().zip(key_lengths_packed) {
            end = [end[0].saturating_add(queries), end[1].saturating_add(keys)];
            starts.push(end);
        }
        Error::unless(end == [queries, keys], || {
            format!(
                "the sequence lengths add up to {} queries and {} keys, but there are {queries} and {keys}",
                end[0], end[1]
            )
        })?;
        let offset = match alignment {
            Alignment::Offset(offset) => Some(offset as i64),
            Alignment::End => None,
        };
        Error::unless(offset.is_none_or(|offset| offset.unsigned_abs() <= u32::MAX.into()), || {
            "a causal offset must be within ±2³²".into()
        })?;
        let reach = window.map_or(FAR, |window| i64::try_from(window).unwrap_or(FAR).min(FAR));
        Ok(Self { causal, reach, offset, key_lengths, starts, heads_per_length: heads / first_axis.max(1) })
    }

    #[inline]
    pub fn keys(&self, head: usize, query: usize) -> Range<usize> {
        let next = if self.starts.len() == 2 { 1 } else { self.starts.partition_point(|start| start[0] <= query) };
        let ([first_query, first_key], [query_end, key_end]) = (self.starts[next - 1], self.starts[next]);
        let keys = self.key_lengths.map_or(key_end - first_key, |lengths| lengths[head / self.heads_per_length]) as i64;
        let position =
            self.offset.map_or(keys - (query_end - query) as i64, |offset| (query - first_query) as i64 + offset);
        let (start, end) = (position + 1 - self.reach, position + if self.causal { 1 } else { self.reach });
        first_key + start.clamp(0, keys) as usize..first_key + end.clamp(0, keys) as usize
    }
}
