//! The Rust side of `benchmarks/features.py`. It reads one call as JSON on each line, and answers with the seconds that it took.

use std::collections::HashMap;
use std::error::Error;
use std::hint::black_box;
use std::io;
use std::ops::ControlFlow::Continue;
use std::path::PathBuf;
use std::time::Instant;

use monojog::{
    BatchOptions, EmbedOptions, EvalOptions, GenerateOptions, InspectOptions, LoadOptions, Message, Model, Prompt,
};
use serde::Deserialize;

/// Each call reads only the fields that it needs.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Call {
    name: String,
    model: String,
    text: String,
    texts: Vec<String>,
    ids: Vec<u32>,
    /// Roles and contents.
    turns: Vec<[String; 2]>,
    file: PathBuf,
    out: PathBuf,
    quant: Option<String>,
    start_early: bool,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

fn seconds<T>(work: impl FnOnce() -> Result<T, monojog::Error>) -> Result<f64, Box<dyn Error>> {
    let start = Instant::now();
    black_box(work()?);
    Ok(start.elapsed().as_secs_f64())
}

fn time(call: &Call, loaded: &mut HashMap<String, Model>) -> Result<f64, Box<dyn Error>> {
    let &Call { start_early, max_tokens, temperature, top_p, repetition_penalty, .. } = call;
    let quant = call.quant.as_deref().map(str::parse).transpose()?;
    let load = LoadOptions { quant, start_early, ..Default::default() };
    let generate = GenerateOptions {
        max_tokens,
        temperature,
        top_p,
        repetition_penalty,
        ignore_eos: true,
        no_speculation: call.name == "generate",
        ..Default::default()
    };
    match call.name.as_str() {
        "load" => return seconds(|| Model::load(&call.model, &load)?.generate(call.text.as_str(), &generate)),
        "convert" => return seconds(|| monojog::convert(&call.model, &call.out, &load, |_, _| Continue(()))),
        _ if loaded.contains_key(&call.model) => {}
        _ => _ = loaded.insert(call.model.clone(), Model::load(&call.model, &load)?),
    }
    let model = &loaded[&call.model];
    let messages: Vec<_> = call.turns.iter().map(|[role, content]| Message::new(role, content)).collect();
    let texts: Vec<_> = call.texts.iter().map(|text| Prompt::Text(text)).collect();
    match call.name.as_str() {
        "encode" => seconds(|| model.encode(&call.text)),
        "decode" => seconds(|| model.decode(&call.ids)),
        "template" => seconds(|| model.prompt_ids(Prompt::Chat(&messages))),
        "generate" => seconds(|| model.generate(call.text.as_str(), &generate)),
        "logits" => seconds(|| model.logits(&call.ids)),
        "inspect" => seconds(|| model.inspect(Prompt::Tokens(&call.ids), &InspectOptions::default())),
        "eval" => seconds(|| model.eval(&call.text, EvalOptions::default(), |_, _| Continue(()))),
        "embed" => seconds(|| model.embed(&texts, &EmbedOptions { truncate: true, ..Default::default() })),
        "batch" => {
            let options = BatchOptions { generate, raw: true, system: None };
            seconds(|| model.batch(&call.file, &call.out, &options, |_| Continue(())))
        }
        other => Err(format!("there is no call named {other:?}").into()),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut loaded = HashMap::new();
    for line in io::stdin().lines() {
        println!("{}", time(&serde_json::from_str(&line?)?, &mut loaded)?);
    }
    Ok(())
}
