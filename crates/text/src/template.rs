//! A model's chat template, rendered as transformers renders it.

use std::sync::{Arc, OnceLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, State};
use regex::Regex;

use serde_json::{Map, Value, json};

use crate::template_limits::{CHECK, Runner, check_nesting, guard_assignments};
use crate::{CallSyntax, Error, python_json};

const USUAL: &str = "chat template";
const FOR_TOOLS: &str = "chat template for tools";

const THINKING: &str = "enable_thinking";

/// The most bytes in a template. Published ones stay under 20,000.
const LONGEST_SOURCE: usize = 256 << 10;

/// A template may write each message twice, with this many bytes around it and this many besides.
const TURN_BYTES: usize = 256;
const MOST_ADDED: usize = 1 << 20;

/// The work that one rendering may do. A unit is one instruction, or about 64 bytes of data made.
const FUEL: u64 = 5_000_000;

/// The date of a conversation that is not to be answered, so that the same data always gives the same tokens.
const TRAINING_DAY: jiff::civil::Date = jiff::civil::date(2025, 1, 1);

/// The text of a template, and of any that takes its place when there are tools.
#[derive(Clone, Debug)]
pub struct TemplateSources {
    /// `default`, where they have names.
    pub usual: String,
    /// `tool_use`.
    pub for_tools: Option<String>,
}

impl TemplateSources {
    /// Those in a tokenizer's config.
    fn inline(config: &Map<String, Value>) -> Option<Self> {
        let given = config.get("chat_template")?;
        let named = |name: &str| given.as_array()?.iter().find(|one| one["name"] == name)?["template"].as_str();
        let usual = given.as_str().or_else(|| named("default"))?.into();
        Some(Self { usual, for_tools: named("tool_use").map(String::from) })
    }
}

/// A compiled template. It can reach no file, and its work is limited.
pub struct ChatTemplate {
    environment: Arc<Environment<'static>>,
    runner: Runner,
    /// `bos_token` and the like.
    special_tokens: Map<String, Value>,
    /// Those around reasoning, and whether [`THINKING`] switches it.
    pub(crate) reasoning_tags: Option<[&'static str; 2]>,
    has_switch: bool,
    /// Found when it is first needed.
    pub(crate) call_syntax: OnceLock<CallSyntax>,
}

impl ChatTemplate {
    /// The template from `files` of its own, or else the one in the tokenizer's `config`.
    pub fn find(files: Option<TemplateSources>, config: &Map<String, Value>) -> Option<Result<Self, Error>> {
        let extra = config.get("extra_special_tokens").and_then(Value::as_object);
        let tokens = config.iter().filter(|(key, _)| key.ends_with("_token")).chain(extra.into_iter().flatten());
        let tokens = tokens
            .filter_map(|(key, token)| Some((key.clone(), token.get("content").unwrap_or(token).as_str()?.into())));
        files.or_else(|| TemplateSources::inline(config)).map(|sources| Self::new(sources, tokens.collect()))
    }

    fn new(sources: TemplateSources, special_tokens: Map<String, Value>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(explain)?;
        environment.set_syntax(syntax.clone());
        environment.add_filter(CHECK, check_nesting);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", |state: &State, format: &str| {
            let is_live = state.lookup("add_generation_prompt").is_some_and(|flag| flag.is_true());
            let time = if is_live { Ok(jiff::Zoned::now()) } else { TRAINING_DAY.to_zoned(jiff::tz::TimeZone::UTC) };
            time.and_then(|time| jiff::fmt::strtime::format(format, &time)).map_err(invalid)
        });

        let named = [(USUAL, Some(sources.usual)), (FOR_TOOLS, sources.for_tools)];
        let sources = named
            .into_iter()
            .filter_map(|(name, source)| Some(prepare(&source?, &syntax).map(|source| (name, source))))
            .collect::<Result<Vec<_>, _>>()?;
        let mentions = |word: &str| sources.iter().any(|(_, source)| source.contains(word));
        let reasoning_tags = crate::reasoning::TAGS.into_iter().find(|tags| tags.iter().any(|tag| mentions(tag)));
        let has_switch = mentions(THINKING);
        let runner = Runner::default();
        let compiled = runner.in_time(move || {
            sources.into_iter().try_for_each(|(name, source)| environment.add_template_owned(name, source))?;
            Ok(Arc::new(environment))
        });
        Ok(Self {
            environment: compiled.ok_or_else(out_of_time)?.map_err(explain)?,
            runner,
            call_syntax: OnceLock::new(),
            reasoning_tags,
            has_switch,
            special_tokens,
        })
    }

    /// The conversation as text, followed by the start of the assistant's turn if it is `to_be_answered`.
    pub(crate) fn render(&self, messages: &[Value], tools: &[Value], to_be_answered: bool) -> Result<String, Error> {
        self.render_thinking(messages, tools, to_be_answered, None)
    }

    /// The same, for a reply that is or is not to start with reasoning.
    pub(crate) fn render_thinking(
        &self,
        messages: &[Value],
        tools: &[Value],
        to_be_answered: bool,
        thinking: Option<bool>,
    ) -> Result<String, Error> {
        if thinking == Some(false) && self.reasoning_tags.is_some() && !self.has_switch {
            return Err(Error::Template("it has no way to switch reasoning off".into()));
        }
        let mut variables = json!({ "messages": messages, "add_generation_prompt": to_be_answered, "tools": (!tools.is_empty()).then_some(tools), "documents": null });
        for (name, token) in &self.special_tokens {
            variables[name] = token.clone();
        }
        thinking.into_iter().for_each(|is_on| variables[THINKING] = is_on.into());
        let environment = Arc::clone(&self.environment);
        let name = if !tools.is_empty() && environment.get_template(FOR_TOOLS).is_ok() { FOR_TOOLS } else { USUAL };
        let render = move || environment.get_template(name)?.render(Serde(variables));
        let text = self.runner.in_time(render).ok_or_else(out_of_time)?.map_err(explain)?;
        let limit = messages.iter().chain(tools).map(|part| 2 * part.to_string().len() + TURN_BYTES).sum::<usize>()
            + MOST_ADDED;
        if text.len() > limit {
            return Err(Error::Template(format!(
                "it wrote {} bytes, and the limit for these messages is {limit}",
                text.len()
            )));
        }
        Ok(text)
    }

    /// As it is compiled.
    pub fn source(&self) -> String {
        let source = |name| Some(self.environment.get_template(name).ok()?.source().to_owned());
        [USUAL, FOR_TOOLS].into_iter().filter_map(source).collect()
    }

    /// The token that ends a turn, by the tokenizer's config.
    pub fn end_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token")?.as_str()
    }
}

/// `source` as the engine is to read it.
fn prepare(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    if source.len() > LONGEST_SOURCE {
        return Err(Error::Template(format!("it is longer than the limit of {LONGEST_SOURCE} bytes")));
    }
    // Jinja reads every line ending as a line feed. A `generation` block only marks text for training.
    let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid");
    let source = source.replace("\r\n", "\n");
    guard_assignments(&generation.replace_all(&source, "${1}with${2}"), syntax.clone()).map_err(explain)
}

pub(crate) fn invalid(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn out_of_time() -> Error {
    Error::Template("it went past its limit of time".into())
}

fn explain(error: minijinja::Error) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let spent = causes
        .filter_map(|cause| cause.downcast_ref::<minijinja::Error>())
        .any(|cause| cause.kind() == ErrorKind::OutOfFuel);
    Error::Template(if spent { format!("it went past its limit of {FUEL} steps of work") } else { error.to_string() })
}
