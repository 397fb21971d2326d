//! Attention on an example, one step at a time.

use monojog_cpu::attention::Options;
use monojog_ops::Heads;
use monojog_ops::reference::{Matrix, softmax};
use serde::Serialize;

use super::Example;
use super::matrix::{attend, head_of, largest_difference, normal, products_of_rows, root_mean_square, rows, scores};
use crate::Error;
use crate::markup::page;
use crate::report::{Block, Cell, check_cells, to_html};

const MOST_HEADS: usize = 64;
const MOST_SCORES: usize = 1 << 18;

/// The spread of scores is measured on this many random queries, each against this many random keys.
const MEASURED_QUERIES: usize = 600;
const MEASURED_KEYS: usize = 16;

/// Every number of one pass of attention. It serialises with these names.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    #[serde(skip)]
    example: Example,
    #[serde(skip)]
    is_scaled: bool,
    /// A label for each row.
    pub tokens: Vec<String>,
    /// Whether later tokens are masked.
    pub causal: bool,
    /// The queries, with the heads side by side.
    pub q: Matrix,
    /// The keys.
    pub k: Matrix,
    /// The values.
    pub v: Matrix,
    /// `[head][query][key]`: query · key / √d, before the mask.
    pub scores: Vec<Matrix>,
    /// `[head][query][key]`: after the mask and the softmax.
    pub weights: Vec<Matrix>,
    /// The mixed values, with the heads side by side.
    pub output: Matrix,
    /// The largest difference between `output`, which is plain f64, and the fused f32 kernel's.
    pub kernel_difference: f64,
}

impl Example {
    /// Works through attention with `heads` heads, and with later tokens masked if `causal`.
    pub fn explain(&self, heads: usize, causal: bool) -> Result<Explanation, Error> {
        let [query_width, _, value_width] = self.projected.each_ref().map(|matrix| matrix[0].len());
        Error::unless(
            (1..=MOST_HEADS).contains(&heads) && query_width % heads == 0 && value_width % heads == 0,
            || {
                format!(
                    "the heads must be from 1 to {MOST_HEADS} and divide the {query_width} columns of Q and the {value_width} of V, but are {heads}"
                )
            },
        )?;
        let (tokens, scores) = (self.tokens.len(), heads * self.tokens.len().pow(2));
        if scores > MOST_SCORES {
            return Err(Error::TooLarge(format!(
                "{heads} heads of {tokens} tokens have {scores} scores, and an explanation takes {MOST_SCORES}; use fewer of either"
            )));
        }
        self.work(heads, causal, true)
    }

    fn work(&self, heads: usize, causal: bool, is_scaled: bool) -> Result<Explanation, Error> {
        let [q, k, v] = self.projected.clone();
        let size = q[0].len() / heads;
        let scale = if is_scaled { (size as f64).sqrt().recip() } else { 1.0 };
        let options = Options { causal, scale: Some(scale), ..Default::default() };
        let (output, weights) = attend([&q, &k, &v], heads, options.clone(), |number| number)?;
        let (fused, _) = attend([&q, &k, &v], heads, options, |number| number as f32)?;
        let (scores, kernel_difference) =
            (scores(&q, &k, Heads { query: heads, kv: heads, size }, scale), largest_difference(&output, &fused));
        Ok(Explanation {
            example: self.clone(),
            is_scaled,
            tokens: self.tokens.clone(),
            causal,
            q,
            k,
            v,
            scores,
            weights,
            output,
            kernel_difference,
        })
    }
}

impl Explanation {
    /// Each step, in words and numbers.
    pub fn report(&self) -> Vec<Block> {
        [self.projections(), self.attention(), why_scale()].concat()
    }

    /// The report as a page on which the reader can switch the mask and the scaling off.
    pub fn html(&self) -> Result<String, Error> {
        let (before, after, mut variants) = (self.projections(), why_scale(), Vec::new());
        for (class, causal, is_scaled) in [
            ("masked-scaled", true, true),
            ("masked-unscaled", true, false),
            ("unmasked-scaled", false, true),
            ("unmasked-unscaled", false, false),
        ] {
            variants.push((class, self.example.work(self.weights.len(), causal, is_scaled)?.attention()));
        }
        check_cells(variants.iter().flat_map(|(_, blocks)| blocks).chain(&before))?;
        let variants: String = variants
            .iter()
            .map(|(class, blocks)| format!("<div class=\"variant {class}\">{}</div>\n", to_html(blocks)))
            .collect();
        let body = format!(
            "<h1>Attention, step by step</h1>\n<p>softmax(Q·Kᵀ / √d + mask) · V. Switch a part off, and steps 2 to 6 follow.</p>\n\
             <div class=\"controls\"><label><input id=\"mask\" type=\"checkbox\"{}> Causal mask</label>\
             <label><input id=\"scale\" type=\"checkbox\" checked> Divide the scores by √d</label></div>\n{}{variants}{}",
            if self.causal { " checked" } else { "" },
            to_html(&before),
            to_html(&after),
        );
        Ok(page("Attention, step by step", include_str!("../report.css"), &body))
    }

    fn projections(&self) -> Vec<Block> {
        let heads = self.weights.len();
        let table = |name: &str, matrix: &Matrix| {
            Block::numbers(format!("{name} ({} × {})", matrix.len(), matrix[0].len()), &self.tokens, rows(matrix))
        };
        let mut blocks = vec![
            Block::heading("1. Queries, keys and values"),
            Block::text(
                "Each token has three rows of numbers: a query (what it looks for), a key (what it can be found by) and a value (what it hands over).",
            ),
        ];
        if let Some([x, weights @ ..]) = &self.example.origin {
            blocks.extend([Block::text("They come from the token's own row of X, times three learned matrices: Q = X·Wq, K = X·Wk and V = X·Wv."), table("X", x)]);
            let places: Vec<String> = (1..=x[0].len()).map(|place| place.to_string()).collect();
            blocks.extend(
                ["Wq", "Wk", "Wv"]
                    .into_iter()
                    .zip(weights)
                    .map(|(name, matrix)| Block::numbers(name, &places, rows(matrix))),
            );
        }
        let named = [("Q", &self.q), ("K", &self.k), ("V", &self.v)];
        blocks.extend(named.map(|(name, matrix)| table(name, matrix)));
        if heads > 1 {
            blocks.push(Block::text(format!("The split: the columns are dealt out, in order, to {heads} heads. Each attends by itself, so each can look for something else.")));
            for head in 0..heads {
                blocks.extend(
                    named.map(|(name, matrix)| table(&format!("{name}, head {head}"), &head_of(matrix, head, heads))),
                );
            }
        }
        blocks
    }

    fn attention(&self) -> Vec<Block> {
        let (heads, size) = (self.weights.len(), self.q[0].len() / self.weights.len());
        let caption = |name: &str, head: usize| if heads > 1 { format!("{name}, head {head}") } else { name.into() };
        let squares = |name: &str, matrices: &[Matrix], cell: &dyn Fn(f64, bool) -> Cell| {
            let square = |(head, matrix): (usize, &Matrix)| {
                let cells = |(query, row): (usize, &Vec<f64>)| {
                    (0..).zip(row).map(|(key, &number)| cell(number, self.causal && key > query)).collect()
                };
                Block::table(
                    caption(name, head),
                    &self.tokens,
                    self.tokens.iter().zip(matrix.iter().enumerate().map(cells)),
                )
            };
            matrices.iter().enumerate().map(square).collect::<Vec<Block>>()
        };
        let section = |heading: &str, text: &str, tables: Vec<Block>| {
            [vec![Block::heading(heading), Block::text(text)], tables].concat()
        };

        let products = scores(&self.q, &self.k, Heads { query: heads, kv: heads, size }, 1.0);
        let scaling = match self.is_scaled {
            true => format!("Each query has d = {size} numbers, so the scores are divided by √{size} = {:.2}. The last section shows why.", (size as f64).sqrt()),
            false => "The scaling is off, so the scores stay as they are. Larger gaps between them will make the weights sharper.".into(),
        };
        let masking = match self.causal {
            true => {
                "A model that predicts the next token must not see it. So each score of a later token (·) becomes -∞, and will get a weight of 0."
            }
            false => "There is no mask: every token sees every other, as in an encoder.",
        };
        let mut mixes: Vec<Block> = (0..heads)
            .map(|head| {
                Block::numbers(caption("Weights·V", head), &self.tokens, rows(&head_of(&self.output, head, heads)))
            })
            .collect();
        if heads > 1 {
            mixes.push(Block::text("The join: the heads' rows go side by side again. In a model, one more learned matrix then blends them."));
            mixes.push(Block::numbers("Output", &self.tokens, rows(&self.output)));
        }
        mixes.push(Block::text(format!(
            "These numbers were worked out in plain f64. Monojog's fused f32 kernel, which never stores the scores, differs from them by at most {:.1e}.",
            self.kernel_difference
        )));
        [
            section("2. Scores", "Each query meets each key in a dot product. A row is a query and a column a key; a large score is a good match.", squares("Q·Kᵀ", &products, &|score, _| Cell::Number(score))),
            section("3. Scaling", &scaling, squares("Scores", &self.scores, &|score, _| Cell::Number(score))),
            section("4. The mask", masking, squares("Masked scores", &self.scores, &|score, hidden| if hidden { Cell::Masked } else { Cell::Number(score) })),
            section(
                "5. Softmax",
                "Each score s becomes eˢ, divided by the sum of those in its row. So a row's weights are positive and add up to 1.",
                squares("Weights", &self.weights, &|weight, hidden| if hidden { Cell::Masked } else { Cell::Weight(weight) }),
            ),
            section("6. The mix of values", "A token's output is the average of the values, by its row of weights.", mixes),
        ]
        .concat()
    }
}

fn why_scale() -> Vec<Block> {
    let mut random = fastrand::Rng::with_seed(0);
    let measure = |size: usize| {
        let draw =
            |_| products_of_rows(&normal(&mut random, 1, size), &normal(&mut random, MEASURED_KEYS, size)).concat();
        let products: Matrix = (0..MEASURED_QUERIES).map(draw).collect();
        let cells = [1.0, (size as f64).sqrt()].map(|divisor| {
            let mut scores: Matrix =
                products.iter().map(|row| row.iter().map(|product| product / divisor).collect()).collect();
            let spread = root_mean_square(&scores.concat());
            let heaviest: f64 = scores.iter_mut().map(|row| softmax(row).total.recip()).sum();
            [Cell::Number(spread), Cell::Weight(heaviest / MEASURED_QUERIES as f64)]
        });
        (format!("d = {size}"), cells.concat())
    };
    vec![
        Block::heading("Why divide by √d"),
        Block::text(
            "A dot product of d random terms spreads as √d. Unscaled, a wide head's softmax would put nearly all its weight on one key \
             by chance, and would hardly respond to training. Scaled, the spread is about 1 at any d.",
        ),
        Block::table(
            format!("Measured on {MEASURED_QUERIES} random queries, each with {MEASURED_KEYS} random keys"),
            &["spread", "top weight", "scaled spread", "top weight"],
            [8, 64, 512].map(measure),
        ),
    ]
}
