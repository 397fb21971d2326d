//! `monojog inspect`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::Args;
use monojog::{Array, GenerateOptions, Grouping, InspectOptions, Inspection, Message, Part, Prompt, View};
use serde::Serialize;

use crate::model::ModelArguments;
use crate::{input, report, terminal};

/// The most indices in one list.
const MOST_INDICES: usize = 1 << 24;

#[derive(Args)]
pub struct Arguments {
    /// The text to read [default: piped input]
    text: Option<String>,
    /// Read the text from a file
    #[arg(long, value_name = "FILE", conflicts_with = "text")]
    file: Option<PathBuf>,
    /// Put the text through the chat template, as a user's message
    #[arg(long)]
    chat: bool,
    /// First generate a greedy reply of up to N tokens, and look at that too
    #[arg(long, value_name = "N")]
    generate: Option<NonZeroUsize>,
    /// In an encoder-decoder: encoder, decoder or cross [default: cross with --generate, else encoder]
    #[arg(long)]
    part: Option<Part>,
    /// Layers, such as 0,5-7 [default: all]
    #[arg(long, value_name = "LIST")]
    layers: Option<Indices<usize>>,
    /// Heads in each of those layers [default: all]
    #[arg(long, value_name = "LIST")]
    heads: Option<Indices<usize>>,
    /// Positions of the query tokens; -1 is the last [default: all]
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    rows: Option<Indices<isize>>,
    /// Keep only the summaries, which stay small on long text
    #[arg(long, conflicts_with_all = ["html", "svg"])]
    summary: bool,
    /// Also keep the residual stream after each of the layers, for --save or --json
    #[arg(long)]
    hidden_states: bool,
    /// How many of each query's heaviest keys to keep, for --save or --json
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Label tables and pictures by token, grapheme or word [default: word]
    #[arg(long, value_name = "UNIT")]
    group: Option<Grouping>,
    /// In tables and pictures, set aside the first token, which often takes most of the weight
    #[arg(long)]
    skip_first: bool,
    /// Write a page to explore
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a picture
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write the arrays for NumPy, as .npz; or the attention alone, as .npy
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

/// Numbers and inclusive ranges, such as `0,5-7`.
#[derive(Clone)]
struct Indices<T>(Vec<T>);

impl<T: TryFrom<isize>> FromStr for Indices<T> {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut indices = Vec::new();
        for part in list.split(',').map(str::trim) {
            let wrong = || format!("{part:?} is not an index or a rising range; write a list such as 0,5-7");
            let dash = part.char_indices().skip(1).find(|(_, character)| *character == '-').map(|(at, _)| at);
            let ends =
                dash.map_or([part, part], |at| [&part[..at], &part[at + 1..]]).map(|end| end.trim().parse::<isize>());
            let [Ok(first), Ok(last)] = ends else { return Err(wrong()) };
            if first > last || (first < 0) != (last < 0) || last.abs_diff(first) >= MOST_INDICES - indices.len() {
                return Err(wrong());
            }
            for index in first..=last {
                indices.push(index.try_into().map_err(|_| wrong())?);
            }
        }
        Ok(Self(indices))
    }
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let &Arguments { summary, hidden_states, json, ref html, ref svg, ref save, .. } = arguments;
    let has_numbers = json || save.is_some();
    let has_tables = !has_numbers && html.is_none() && svg.is_none();
    ensure!(
        has_numbers || !(hidden_states || arguments.top_k.is_some()),
        "--hidden-states and --top-k need --save or --json"
    );
    let is_npy = save.as_deref().is_some_and(Array::is_npy);
    ensure!(
        !(is_npy && (summary || hidden_states || arguments.top_k.is_some())),
        "an .npy file holds only the attention; save to .npz"
    );
    let has_labels = has_tables || html.is_some() || svg.is_some();
    ensure!(
        has_labels || !(arguments.skip_first || arguments.group.is_some()),
        "--group and --skip-first apply to tables and pictures; --save and --json always go by token"
    );
    [html, svg, save].into_iter().flatten().try_for_each(|path| terminal::check_folder(path))?;
    let text = match (&arguments.text, &arguments.file) {
        (Some(text), _) => text.clone(),
        (None, Some(path)) => input::file(path)?,
        (None, None) => input::piped()?.unwrap_or_default(),
    };
    ensure!(!text.is_empty(), "the text is empty; give it as an argument, with --file, or through a pipe");

    let (model, messages) = (arguments.model.load(true)?, [Message::user(&text)]);
    let prompt = if arguments.chat { Prompt::Chat(&messages) } else { Prompt::Text(&text) };
    let mut options = InspectOptions {
        part: arguments.part,
        layers: arguments.layers.clone().map(|list| list.0),
        heads: arguments.heads.clone().map(|list| list.0),
        attention: !summary,
        for_report: has_tables,
        hidden_states,
        top_k: arguments.top_k.unwrap_or(InspectOptions::default().top_k),
        ..Default::default()
    };
    if let Some(count) = arguments.generate {
        // Whatever can be checked without the reply is checked before it is generated.
        model.select(prompt, &InspectOptions { rows: Some(vec![0]), reply: vec![0], ..options.clone() })?;
        let greedy = GenerateOptions { max_tokens: Some(count.get()), temperature: Some(0.0), ..Default::default() };
        options.reply = model.generate(prompt, &greedy)?.tokens;
    }
    options.rows = arguments.rows.clone().map(|list| list.0);
    let (selection, view) =
        (model.select(prompt, &options)?, View { grouping: arguments.group, skip_first: arguments.skip_first });
    html.iter().try_for_each(|_| selection.check_html(view))?;
    svg.iter().try_for_each(|_| selection.check_svg(view))?;

    let seen = model.inspect_selection(selection, || false)?;
    html.iter().try_for_each(|path| terminal::save(path, &seen.html(view)?))?;
    svg.iter().try_for_each(|path| terminal::save(path, &seen.svg(view)?))?;
    if let Some(path) = save {
        seen.save(path)?;
        terminal::note(&format!("Wrote {}", path.display()));
    }
    match (json, has_tables) {
        (true, _) => print_json(&seen),
        (_, true) => report::print(&seen.report(view)?),
        _ => Ok(()),
    }
}

fn print_json(seen: &Inspection) -> Result<()> {
    #[derive(Serialize)]
    struct Json<'a> {
        part: &'a str,
        tokens: Vec<String>,
        ids: &'a [u32],
        layers: &'a [usize],
        heads: &'a [usize],
        rows: &'a [usize],
        attention: &'a Option<Array<f32>>,
        hidden_states: &'a Option<Array<f32>>,
        top_keys: &'a Array<i32>,
        top_weights: &'a Array<f32>,
        entropy: &'a Array<f32>,
        received: &'a Array<f32>,
        words: Vec<String>,
        word_totals: Array<f32>,
    }
    let Inspection { selection, attention, hidden_states, top_keys, top_weights, entropy, received, .. } = seen;
    let (tokens, ids, layers, heads, rows) =
        (selection.tokens(), selection.ids(), selection.layers(), selection.heads(), selection.rows());
    let (words, word_totals) = seen.totals_by(Grouping::Word);
    terminal::print_json(&Json {
        part: selection.part().name(),
        tokens,
        ids,
        layers,
        heads,
        rows,
        attention,
        hidden_states,
        top_keys,
        top_weights,
        entropy,
        received,
        words,
        word_totals,
    })
}
