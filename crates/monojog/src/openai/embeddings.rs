//! Requests for vectors, as OpenAI has them, and for reranking, as Cohere and Jina do.

use std::ops::ControlFlow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::fields::{Fields, wrong};
use crate::{EmbedOptions, Error, Model, OwnedPrompt, RerankOptions};

/// The most texts in one request.
const MOST_TEXTS: usize = 2048;

fn check_count(field: &str, count: usize) -> Result<(), Error> {
    (1..=MOST_TEXTS)
        .contains(&count)
        .then_some(())
        .ok_or_else(|| wrong(field, format!("it must have from 1 to {MOST_TEXTS} texts")))
}

fn unless(mut interrupted: impl FnMut() -> bool) -> impl FnMut(usize, usize) -> ControlFlow<()> {
    move |_, _| if interrupted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

fn response(name: &str, (key, items): (&str, Vec<Value>), tokens: usize, warnings: Vec<String>) -> Value {
    let mut body = json!({ "object": "list", key: items, "model": name, "usage": { "prompt_tokens": tokens, "total_tokens": tokens } });
    if !warnings.is_empty() {
        body["warnings"] = warnings.into();
    }
    body
}

/// The response to a request to `/v1/embeddings`, from `model`, which is known by `name`. `interrupted` is asked between
/// steps whether to give up.
pub fn embeddings(
    model: &Model,
    name: &str,
    body: Map<String, Value>,
    interrupted: impl FnMut() -> bool,
) -> Result<Value, Error> {
    let mut fields = Fields(body);
    let inputs = fields.prompts("input")?.ok_or_else(|| wrong("input", "it is missing"))?;
    check_count("input", inputs.len())?;
    let is_base64 = match fields.take::<String>("encoding_format", "float or base64")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(wrong("encoding_format", "it must be float or base64")),
    };
    let options = EmbedOptions {
        prompt_name: fields.take("prompt_name", "a string")?,
        prompt: fields.take("prompt", "a string")?,
        truncate: fields.flag("truncate")?.unwrap_or(false),
        dimensions: fields.count("dimensions")?,
        normalize: fields.flag("normalize")?.unwrap_or(false),
    };
    fields.finish()?;
    let found = model.embed_with_progress(
        &inputs.iter().map(OwnedPrompt::borrow).collect::<Vec<_>>(),
        &options,
        unless(interrupted),
    )?;
    let item = |index: usize| {
        let vector = found.embeddings.at(&[index]);
        let bytes = || vector.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<u8>>();
        let embedding = if is_base64 { BASE64_STANDARD.encode(bytes()).into() } else { json!(vector) };
        json!({ "object": "embedding", "index": index, "embedding": embedding })
    };
    Ok(response(name, ("data", (0..inputs.len()).map(item).collect()), found.tokens, found.warnings))
}

/// The same for `/v1/rerank`.
pub fn rerank(
    model: &Model,
    name: &str,
    body: Map<String, Value>,
    interrupted: impl FnMut() -> bool,
) -> Result<Value, Error> {
    let mut fields = Fields(body);
    let query: String = fields.take("query", "a string")?.ok_or_else(|| wrong("query", "it is missing"))?;
    let text = |document: &Value| {
        document
            .get("text")
            .unwrap_or(document)
            .as_str()
            .map(String::from)
            .ok_or_else(|| "each must be a string, or have a text".into())
    };
    let documents = fields.list("documents", text)?.ok_or_else(|| wrong("documents", "it is missing"))?;
    check_count("documents", documents.len())?;
    let (top, echoes) =
        (fields.count("top_n")?.unwrap_or(usize::MAX), fields.flag("return_documents")?.unwrap_or(false));
    let options = RerankOptions { truncate: fields.flag("truncate")?.unwrap_or(false) };
    fields.finish()?;
    let found = model.rerank_with_progress(
        &query,
        &documents.iter().map(String::as_str).collect::<Vec<_>>(),
        &options,
        unless(interrupted),
    )?;
    let item = |&index: &usize| {
        let mut item = json!({ "index": index, "relevance_score": found.scores[index] });
        if echoes {
            item["document"] = json!({ "text": documents[index] });
        }
        item
    };
    Ok(response(name, ("results", found.order.iter().take(top).map(item).collect()), found.tokens, found.warnings))
}
