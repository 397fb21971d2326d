//! A model's chat template, rendered as transformers renders it.

use std::sync::{Arc, OnceLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, State};
use regex::Regex;

use serde_json::{Map, Value, json};

use crate::template_limits::{CHECK, Runner, check_nesting, guard_assignments};
use crate::{CallSyntax, Error, python_json};

const NAME: &str = "chat template";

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
    /// The template in `file`, the text of `chat_template.jinja`, or else the one in the tokenizer's `config`.
    pub fn find(file: Option<&str>, config: &Map<String, Value>) -> Option<Result<Self, Error>> {
        let inline = || match config.get("chat_template")? {
            Value::Array(named) => {
                let source = |name: &str| named.iter().find(|one| one["name"] == name)?["template"].as_str();
                Some(Self::joined(source("default")?, source("tool_use")))
            }
            one => one.as_str().map(String::from),
        };
        let extra = config.get("extra_special_tokens").and_then(Value::as_object);
        let tokens = config.iter().filter(|(key, _)| key.ends_with("_token")).chain(extra.into_iter().flatten());
        let tokens = tokens
            .filter_map(|(key, token)| Some((key.clone(), token.get("content").unwrap_or(token).as_str()?.into())));
        file.map(String::from).or_else(inline).map(|source| Self::new(&source, tokens.collect()))
    }

    /// One source, which renders as `usual` does unless there are tools and a template `for_tools`.
    pub fn joined(usual: &str, for_tools: Option<&str>) -> String {
        let Some(for_tools) = for_tools else { return usual.into() };
        // Jinja drops a template's last line ending.
        let [for_tools, usual] = [for_tools, usual]
            .map(|source| source.strip_suffix("\r\n").or(source.strip_suffix('\n')).unwrap_or(source));
        // A last brace would join the next tag.
        let [for_tools, usual] = [for_tools, usual]
            .map(|source| source.strip_suffix('{').map_or(source.into(), |start| format!("{start}{{{{ '{{' }}}}")));
        format!("{{% if tools %}}\n{for_tools}{{%+ else %}}\n{usual}{{%+ endif %}}")
    }

    fn new(source: &str, special_tokens: Map<String, Value>) -> Result<Self, Error> {
        if source.len() > LONGEST_SOURCE {
            return Err(Error::Template(format!("it is longer than the limit of {LONGEST_SOURCE} bytes")));
        }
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

        // Jinja reads every line ending as a line feed. A `generation` block only marks text for training.
        let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid");
        let source = generation.replace_all(&source.replace("\r\n", "\n"), "${1}with${2}").into_owned();
        let source = guard_assignments(&source, syntax).map_err(explain)?;
        let reasoning_tags =
            crate::reasoning::TAGS.into_iter().find(|tags| tags.iter().any(|tag| source.contains(tag)));
        let has_switch = source.contains(THINKING);
        let runner = Runner::default();
        let compiled =
            runner.in_time(move || environment.add_template_owned(NAME, source).map(|()| Arc::new(environment)));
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
        let render = move || environment.get_template(NAME)?.render(Serde(variables));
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
        self.environment.get_template(NAME).map(|template| template.source().into()).unwrap_or_default()
    }

    /// The token that ends a turn, by the tokenizer's config.
    pub fn end_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token")?.as_str()
    }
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
