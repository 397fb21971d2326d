//! Holding a reply to a JSON schema, or to the calls of some tools, token by token.

use std::fmt::Write;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::contain::contain;
use crate::tools::is_in_name;
use crate::{CallSyntax, Error, Tokenizer, Tool};

/// The limits on a schema as JSON, and on the tools of one request.
const DEEPEST_SCHEMA: usize = 64;
const LONGEST_SCHEMAS: usize = 1 << 20;
const MOST_TOOLS: usize = 256;

/// What a reply may be.
#[derive(Clone, Copy)]
pub struct Form<'a> {
    /// The schema of a reply that is no call. Without one, that is any text.
    pub schema: Option<&'a Value>,
    /// The tools that may be called, and how.
    pub calls: Option<(&'a [&'a Tool], &'a CallSyntax)>,
    /// Whether it must be a call.
    pub must_call: bool,
    /// Whether it may make several.
    pub many_calls: bool,
}

/// A tokenizer's tokens, arranged for grammars.
pub(crate) struct Grammars {
    factory: ParserFactory,
    /// With its source. The rows of a batch, and most requests to a server, ask for the same one.
    last: Mutex<Option<(String, Grammar)>>,
}

impl Grammars {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        // A token with no bytes is never allowed. The parser's end token is one past ours: a reply has several, and
        // `Grammar::mask` allows them itself.
        let bytes = |id: u32| {
            let is_text =
                |bytes: &Vec<u8>| !tokenizer.is_hidden(id) && bytes.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER);
            Ok(Some(tokenizer.token_bytes(id, false)?).filter(is_text).unwrap_or_default())
        };
        let count = tokenizer.vocabulary() as u32;
        let words = (0..=count).map(bytes).collect::<Result<Vec<_>, Error>>()?;
        contain(|| {
            let tokens: TokEnv =
                Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(count + 1, count), &words)));
            let mut factory = ParserFactory::new_simple(&tokens).map_err(refused)?;
            factory.quiet().limits_mut().verbose_errors = false;
            Ok(Self { factory, last: Mutex::default() })
        })
    }

    /// A refusal names the tool that is its cause, if one alone is.
    pub fn compile(&self, form: Form<'_>) -> Result<Grammar, Error> {
        self.compile_whole(form).map_err(|refusal| {
            let Some((tools, syntax)) = form.calls.filter(|(tools, _)| tools.len() <= MOST_TOOLS) else {
                return refusal;
            };
            let alone = |tool: &&Tool| match self.compile_whole(Form {
                schema: None,
                calls: Some((&[tool], syntax)),
                ..form
            }) {
                Err(Error::Schema(cause)) => Some(Error::Schema(format!("in the tool {:.80}, {cause}", tool.name))),
                _ => None,
            };
            tools.iter().find_map(alone).unwrap_or(refusal)
        })
    }

    fn compile_whole(&self, form: Form<'_>) -> Result<Grammar, Error> {
        let source = lark(form)?;
        Error::unless_schema(source.len() <= LONGEST_SCHEMAS, || {
            format!("the schemas are over the limit of {LONGEST_SCHEMAS} bytes")
        })?;
        let last = || self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, grammar)) = last().as_ref().filter(|(known, _)| *known == source) {
            return Ok(grammar.fork());
        }
        let parser =
            contain(|| self.factory.create_parser(TopLevelGrammar::from_lark(source.clone())).map_err(refused))?;
        let mut matcher = Matcher::new(Ok(parser));
        if let Some(warning) = matcher.grammar_warnings().into_iter().next() {
            return Err(refused(warning));
        }
        matcher.compute_mask().map_err(refused)?;
        let grammar = Grammar(matcher);
        *last() = Some((source, grammar.fork()));
        Ok(grammar)
    }
}

/// The first line of the library's message, without its place in a grammar that the user never wrote.
fn refused(cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(line, |(_, rest)| rest);
    Error::Schema(match line.trim_start_matches("failed to compile JSON schema: ") {
        line if line.ends_with("regex parse error:") => {
            format!(
                "a pattern cannot be used: {:.400}",
                cause.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or_default()
            )
        }
        line if line.contains("coerce_one_of") => "the choices of a oneOf may overlap; use anyOf".into(),
        line if line.contains("NoExtension") => "no JSON fits it".into(),
        line => format!("{line:.400}"),
    })
}

impl Error {
    fn unless_schema(holds: bool, cause: impl FnOnce() -> String) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::Schema(cause())) }
    }
}

fn is_within(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth > 0 && items.iter().all(|item| is_within(item, depth - 1)),
        Value::Object(fields) => depth > 0 && fields.values().all(|field| is_within(field, depth - 1)),
        _ => true,
    }
}

/// The library holds numbers as f64, and lets 0 past an exclusive bound of 0. This tightens the bounds that it would miss.
fn tighten_numbers(schema: &mut Value) -> Result<(), Error> {
    const EXACT: f64 = ((1_u64 << 53) - 1) as f64;
    const NEAR_ZERO: f64 = 1e-9;
    fn is_exact(value: &Value) -> bool {
        value.as_array().map_or_else(
            || value.as_f64().is_none_or(|number| number.abs() <= EXACT),
            |items| items.iter().all(is_exact),
        )
    }
    let is_integer = schema["type"] == "integer";
    match schema {
        Value::Array(items) => items.iter_mut().try_for_each(tighten_numbers),
        Value::Object(fields) => fields.iter_mut().try_for_each(|(key, field)| {
            let inward = match key.as_str() {
                "minimum" | "exclusiveMinimum" => 1.0,
                "maximum" | "exclusiveMaximum" => -1.0,
                "const" | "enum" if !field.is_object() => 0.0,
                _ => return tighten_numbers(field),
            };
            match field.as_f64() {
                Some(0.0) if key.starts_with("exclusive") && !is_integer => *field = (inward * NEAR_ZERO).into(),
                Some(bound) if bound * inward < -EXACT => *field = (-inward * EXACT).into(),
                None if inward != 0.0 => tighten_numbers(field)?,
                _ => Error::unless_schema(is_exact(field), || format!("its {key} has a number past 2^53"))?,
            }
            Ok(())
        }),
        _ => Ok(()),
    }
}

/// The rule for JSON of `schema`. It is on one line, since a small model that may write any space may never stop.
fn json_rule(schema: &Value) -> Result<String, Error> {
    Error::unless_schema(is_within(schema, DEEPEST_SCHEMA), || {
        format!("it is nested deeper than the limit of {DEEPEST_SCHEMA}")
    })?;
    let mut schema = if *schema == true { json!({}) } else { schema.clone() };
    Error::unless_schema(schema.is_object(), || "it must be a JSON object".into())?;
    tighten_numbers(&mut schema)?;
    schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
    Ok(format!("%json {schema}"))
}

fn arguments_rule(tool: &Tool) -> Result<String, Error> {
    let is_name = (1..=64).contains(&tool.name.len()) && tool.name.bytes().all(|byte| is_in_name(byte.into()));
    Error::unless_schema(is_name, || {
        format!("the tool name {:.80} is not 1 to 64 letters, digits, dots, dashes and underscores", tool.name)
    })?;
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({ "properties": {} }));
    let is_object = schema.is_object() && (schema["type"].is_null() || schema["type"] == "object");
    Error::unless_schema(is_object, || format!("the parameters of {} must describe an object", tool.name))?;
    schema["type"] = "object".into();
    // A function takes the arguments that it lists.
    if schema.get("properties").is_some()
        && ["additionalProperties", "allOf", "anyOf", "oneOf", "$ref"].iter().all(|key| schema.get(key).is_none())
    {
        schema["additionalProperties"] = false.into();
    }
    json_rule(&schema)
}

fn lark(Form { schema, calls, must_call, many_calls }: Form<'_>) -> Result<String, Error> {
    let words = schema.map(json_rule).transpose()?;
    let Some((tools, syntax)) = calls else { return Ok(format!("start: {}", words.unwrap_or_default())) };
    Error::unless_schema(tools.len() <= MOST_TOOLS, || format!("there can be at most {MOST_TOOLS} tools"))?;
    let literal = |text: &str| if text.is_empty() { String::new() } else { Value::from(text).to_string() };
    let (open, after_trigger) =
        (literal(&syntax.open), literal(syntax.open.strip_prefix(syntax.trigger()).unwrap_or_default()));
    let mut source = match words {
        _ if must_call => format!("start: {open} calls\n"),
        Some(_) if !syntax.has_tag() => {
            return Err(Error::Schema(
                "this model's calls cannot be told from other JSON, so give tools or a schema".into(),
            ));
        }
        Some(words) => format!("start: {open} calls | words\nwords: {words}\n"),
        None if !syntax.has_tag() => "start: calls | WORDS?\nWORDS: /[^{](.|\\n)*/\n".into(),
        None => format!(
            "start: WORDS | head {after_trigger} calls\nhead[lazy]: WORDS {}\nWORDS: /(.|\\n)*/\n",
            literal(syntax.trigger())
        ),
    };
    let more = syntax
        .between
        .as_deref()
        .filter(|_| many_calls)
        .map_or(String::new(), |between| format!("({} call)*", literal(between)));
    let names: Vec<String> = (0..tools.len()).map(|index| format!("call_{index}")).collect();
    _ = writeln!(source, "calls: call {more} {}\ncall: {}", literal(&syntax.close), names.join(" | "));
    for (name, tool) in names.iter().zip(tools) {
        _ = writeln!(
            source,
            "{name}: {} {} {}",
            literal(&syntax.before_arguments(&tool.name)),
            arguments_rule(tool)?,
            literal(syntax.after_arguments())
        );
    }
    Ok(source)
}

/// How far one reply has come in its grammar.
pub struct Grammar(Matcher);

impl Grammar {
    /// A copy for another reply.
    pub fn fork(&self) -> Self {
        Self(self.0.deep_clone())
    }

    /// Whether `token`, which is no end token, may come next. That costs far less than a [`mask`](Self::mask).
    pub fn allows(&mut self, token: u32) -> bool {
        self.0.validate_tokens(&[token]).is_ok_and(|count| count == 1)
    }

    /// Sets the logit of each token that may not come next to -∞.
    pub fn mask(&mut self, logits: &mut [f32], end_tokens: &[u32]) -> Result<(), Error> {
        let (allowed, may_end) = (self.0.compute_mask().map_err(refused)?, self.0.is_accepting().map_err(refused)?);
        let ends: Vec<(usize, f32)> =
            end_tokens.iter().filter_map(|&id| Some((id as usize, *logits.get(id as usize)?))).collect();
        for (logits, bits) in logits.chunks_mut(32).zip(allowed.as_slice().iter().copied().chain(std::iter::repeat(0)))
        {
            match bits {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => logits
                    .iter_mut()
                    .zip(0..)
                    .filter(|(_, bit)| bits >> bit & 1 == 0)
                    .for_each(|(logit, _)| *logit = f32::NEG_INFINITY),
            }
        }
        ends.into_iter().for_each(|(id, logit)| logits[id] = if may_end { logit } else { f32::NEG_INFINITY });
        Ok(())
    }

    /// Takes the next token, and says whether nothing can follow it.
    pub fn push(&mut self, token: u32) -> Result<bool, Error> {
        self.0.consume_token(token).map_err(refused).map(|()| self.0.is_stopped())
    }
}
