//! Everything that a step uploads, in one table: token ids, positions, and where each sequence's pages are.

use monojog_ops::step::{Batch, Kernel, Program, Sequence};
use monojog_ops::{Attend, Mask, Observer, PAGE_TOKENS, Page};

use crate::attention::{Own, Span, Tiles, Wanted};
use crate::cache::{place_in, pool_of};
use crate::positions::Placing;
use crate::rows::{NOWHERE, Table};

/// What one kernel needs from the table.
#[derive(Default)]
pub struct Needs<'a> {
    /// Each row's entry of an embedding table, or its slot among keys.
    pub list: usize,
    pub tiles: Option<Tiles>,
    pub observed: Vec<(&'a dyn Observer, Wanted<'a>)>,
}

fn first_slot(page: Page, pool: usize) -> usize {
    place_in(page, pool).map_or(NOWHERE, |place| place * PAGE_TOKENS)
}

/// Each sequence, with the tokens of those before it.
fn sequences<'a, 'b>(batch: &'b Batch<'a>) -> impl Iterator<Item = (&'b Sequence<'a>, usize)> {
    batch.sequences.iter().scan(0, |end, sequence| Some((sequence, std::mem::replace(end, *end + sequence.rows.len()))))
}

/// Each row's in a `pool`. Without one, the sequences lie end to end.
fn slots(batch: &Batch<'_>, pool: Option<usize>) -> Vec<usize> {
    let mut slots = vec![NOWHERE; batch.positions.len()];
    for (Sequence { chunk, rows }, before) in sequences(batch) {
        for (position, &row) in (chunk.start..).zip(rows) {
            let paged = |pool| {
                Some(place_in(*chunk.pages.get(position / PAGE_TOKENS)?, pool)? * PAGE_TOKENS + position % PAGE_TOKENS)
            };
            slots[row] = pool.map_or(Some(before + position), paged).unwrap_or(NOWHERE);
        }
    }
    slots
}

fn span(mask: Mask, (sequence, before): (&Sequence<'_>, usize), rows: Vec<usize>) -> Span {
    let chunk = &sequence.chunk;
    let Some(pool) = pool_of(mask) else { return Span::unpaged(rows, before, chunk.end()) };
    let (pages, keys) = chunk.seen(mask);
    Span { rows, pages: pages[..keys.div_ceil(PAGE_TOKENS)].iter().map(|&page| first_slot(page, pool)).collect(), keys }
}

/// The table, and the needs of each kernel of `program`.
pub fn lists<'a>(batch: &Batch<'a>, program: &Program) -> (Table, Placing, Vec<Needs<'a>>) {
    let mut table = Table::default();
    let placing = Placing::new(&mut table, &batch.positions, batch.are_long.iter().copied());
    let (mut slot_lists, mut known_tiles, mut all) = ([None; 3], Vec::<(Attend, usize, Tiles)>::new(), Vec::new());
    let mut slot_list = |table: &mut Table, pool: Option<usize>| {
        *slot_lists[pool.unwrap_or(2)].get_or_insert_with(|| table.push(slots(batch, pool)))
    };
    for (kernel, rows, is_observed) in batch.schedule(program) {
        let mut needs = Needs::default();
        match *kernel {
            Kernel::Embed { index, .. } => needs.list = table.push(batch.entries(index)),
            Kernel::Store { .. } => needs.list = slot_list(&mut table, pool_of(Mask::Cross)),
            Kernel::Attend { attend, layer, .. } => {
                needs.list = slot_list(&mut table, pool_of(attend.mask));
                needs.tiles = known_tiles
                    .iter()
                    .find(|known| (known.0, known.1) == (attend, rows))
                    .map(|known| known.2)
                    .or_else(|| {
                        let own = |placed: (&Sequence<'_>, usize)| {
                            span(attend.mask, placed, placed.0.rows.iter().copied().filter(|&row| row < rows).collect())
                        };
                        let tiles = Tiles::new(
                            &mut table,
                            attend,
                            &sequences(batch).map(own).collect::<Vec<_>>(),
                            Own::Queries,
                        );
                        known_tiles.push((attend, rows, tiles));
                        Some(tiles)
                    });
                for placed @ (sequence, _) in sequences(batch).filter(|_| is_observed) {
                    let positions = sequence.chunk.observed();
                    let Some(observer) = sequence
                        .chunk
                        .observer
                        .filter(|observer| !positions.is_empty() && !observer.heads(layer).is_empty())
                    else {
                        continue;
                    };
                    let span =
                        span(attend.mask, placed, positions.iter().map(|&position| sequence.row(position)).collect());
                    let (keys, heads) =
                        (span.keys, (observer.heads(layer), table.push(observer.heads(layer).iter().copied())));
                    needs.observed.push((
                        observer,
                        Wanted { tiles: Tiles::new(&mut table, attend, &[span], Own::Queries), keys, positions, heads },
                    ));
                }
            }
            _ => {}
        }
        all.push(needs);
    }
    (table, placing, all)
}
