//! An inspection as tables, for a terminal.

use monojog_text::Grouping;

use super::grouped::Units;
use super::{Array, Inspection, View, heaviest};
use crate::Error;
use crate::report::{Block, Cell, shown};

/// Up to this many heads each get a table. More are averaged.
pub const MOST_TABLES: usize = 4;
/// With more units than this, a row lists its heaviest keys in place of all.
const MOST_COLUMNS: usize = 14;
const LISTED_KEYS: usize = 4;
const LISTED_TOTALS: usize = 10;

impl Inspection {
    /// The attention of each head, or of their mean if they are many; then the summaries.
    pub fn report(&self, view: View) -> Result<Vec<Block>, Error> {
        let (selection, units) = (&self.selection, view.units(&self.selection));
        let heads: Vec<[usize; 2]> = selection.all_heads().collect();
        let aside = if view.skip_first { ", with the first token set aside" } else { "" };
        let (mut blocks, caption) = (Vec::new(), format!("The mean of {} heads{aside}", heads.len()));
        match &self.attention {
            Some(attention) if heads.len() <= MOST_TABLES => {
                blocks.extend(heads.iter().map(|&head| units.table(selection.title(head) + aside, attention, &[head])));
            }
            Some(attention) => blocks.push(units.table(caption, attention, &heads)),
            None => blocks.extend(self.mean.as_ref().map(|mean| units.table(caption, mean, &[[0, 0]]))),
        }

        let first = usize::from(view.skip_first);
        let spans: Vec<_> =
            units.units[..units.columns].iter().map(|unit| unit.tokens.start.max(first)..unit.tokens.end).collect();
        let mut totals = vec![0.0; spans.len()];
        for head in self.totals(&spans)?.numbers().chunks(spans.len().max(1)) {
            totals.iter_mut().zip(head).for_each(|(total, weight)| *total += weight);
        }
        let all = totals.iter().sum::<f32>().max(f32::MIN_POSITIVE);
        let top = heaviest(&totals, LISTED_TOTALS)
            .into_iter()
            .map(|(unit, total)| (&units.units[unit].text, vec![Cell::Weight((total / all).into())]));
        let kind = view.grouping.unwrap_or(Grouping::Word).name();
        blocks.push(Block::table(
            format!("The {kind}s that get the most weight, over all these heads and rows{aside}"),
            &[""; 0],
            top,
        ));

        let columns: Vec<String> = selection.heads.iter().map(|head| format!("h{head}")).collect();
        let entropies =
            |layer: usize| self.entropy.at(&[layer]).iter().map(|&entropy| Cell::Number(entropy.into())).collect();
        let rows =
            selection.layers.iter().enumerate().map(|(index, layer)| (format!("layer {layer}"), entropies(index)));
        blocks.push(Block::table(
            "Entropy by head, in nats over all tokens, the first included: 0 is all weight on one token",
            &columns,
            rows,
        ));
        Ok(blocks)
    }

    /// The first chosen head, by word.
    pub(crate) fn first_table(&self, caption: String) -> Result<Block, Error> {
        Ok(View::default().units(&self.selection).table(caption, self.weights()?, &[[0, 0]]))
    }
}

impl Units {
    fn table(&self, caption: String, attention: &Array<f32>, heads: &[[usize; 2]]) -> Block {
        let is_whole = self.columns <= MOST_COLUMNS;
        let rows = self.rows.iter().enumerate().map(|(row, &(unit, _))| {
            let weights = self.weights(attention, heads, row);
            let cells = if is_whole {
                (0..self.columns)
                    .map(|key| weights.get(key).map_or(Cell::Masked, |&weight| Cell::Weight(weight.into())))
                    .collect()
            } else {
                let listed = heaviest(&weights, LISTED_KEYS)
                    .into_iter()
                    .map(|(key, weight)| format!("{weight:.2} {}", shown(&self.units[key].text)));
                vec![Cell::Words(listed.collect::<Vec<_>>().join("   "))]
            };
            (&self.units[unit].text, cells)
        });
        let columns: Vec<&String> =
            self.units[..self.columns].iter().filter(|_| is_whole).map(|unit| &unit.text).collect();
        Block::table(
            caption + if is_whole { ": each row's weight on each column" } else { ": each row's heaviest keys" },
            &columns,
            rows,
        )
    }
}
