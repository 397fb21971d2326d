//! One row of a batch: as a request, and then as its line of the results.

use serde_json::{Map, Value, json};

use super::BatchOptions;
use crate::openai::{self, Answer, Endpoint, Request};
use crate::rows::prompt::{PROMPT, TEXT, take, take_system, with_material};
use crate::rows::{Header, Place, Row, is_named};
use crate::{Error, Model};

/// Beside those of sampling.
const REQUEST_FIELDS: [&str; 5] = ["messages", "tools", "tool_choice", "parallel_tool_calls", "max_completion_tokens"];
/// What a request may have, but a plain result has no place for.
const ONLY_IN_REQUESTS: [&str; 4] = ["n", "logprobs", "top_logprobs", "echo"];

pub const HEADER: Header = Header {
    fits: |names| {
        names.iter().any(|name| PROMPT.iter().chain(&TEXT).chain(&["messages"]).any(|known| is_named(name, known)))
    },
    wanted: r#""prompt" or "messages""#,
};

const ID_PREFIX: &str = "batch_req_";

/// A line of the results, and what it counts for.
pub struct Outcome {
    pub line: Value,
    pub completion_tokens: usize,
}

/// Whether a line of the results reports an error.
pub fn is_failure(line: &Value) -> bool {
    !line["error"].is_null() || line["response"]["status_code"].as_u64().is_some_and(|status| status != 200)
}

/// The line of the input that a line of the results is for.
pub fn line_of(result: &Value) -> Option<u64> {
    result["line"].as_u64().or_else(|| result["id"].as_str()?.strip_prefix(ID_PREFIX)?.parse().ok())
}

enum State {
    Running(Box<Answer>),
    Done(Outcome),
}

pub struct Job {
    /// What its line starts with.
    head: Value,
    /// Whether the row is in OpenAI's batch format.
    is_request: bool,
    state: State,
}

impl Job {
    /// The cells of a table are all text, so those of options hold JSON.
    pub fn start(model: &Model, options: &BatchOptions, place: Place<'_>, row: Row, is_table: bool) -> Self {
        let is_request =
            row.as_ref().is_ok_and(|fields| fields.contains_key("custom_id") && fields.contains_key("body"));
        let mut head = json!({ "line": place.line });
        let request = row.and_then(|mut fields| match is_request {
            true => {
                head = json!({ "id": format!("{ID_PREFIX}{}", place.line), "custom_id": fields["custom_id"] });
                openai_request(&mut fields, options)
            }
            false => {
                head["input"] = fields.clone().into();
                plain_request(model, fields, options, is_table)
            }
        });
        let mut job =
            Self { head, is_request, state: State::Done(Outcome { line: Value::Null, completion_tokens: 0 }) };
        match request.and_then(|request| request.start(model, &model.info().model)) {
            Ok(answer) => job.state = State::Running(Box::new(answer)),
            Err(error) => job.fail(&error),
        }
        job
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running(_))
    }

    /// Takes in what the last step computed.
    pub fn collect(&mut self, model: &Model) {
        let State::Running(answer) = &mut self.state else { return };
        if let Err(error) = answer.collect(model) {
            return self.fail(&error);
        }
        let (Some(reply), true) = (answer.replies().next(), answer.is_finished()) else { return };
        let completion_tokens = answer.usage().completion_tokens;
        let mut rest = match self.is_request {
            true => {
                json!({ "response": { "status_code": 200, "request_id": self.head["id"], "body": answer.response(model) }, "error": null })
            }
            false => {
                json!({ "text": reply.text, "finish_reason": reply.finish_reason, "prompt_tokens": reply.prompt_tokens, "completion_tokens": completion_tokens })
            }
        };
        if !self.is_request && !reply.reasoning.is_empty() {
            rest["reasoning"] = json!(reply.reasoning);
        }
        if !self.is_request && !reply.tool_calls.is_empty() {
            rest["tool_calls"] = json!(reply.tool_calls);
        }
        if !reply.warnings.is_empty() {
            rest["warnings"] = json!(reply.warnings);
        }
        self.end(rest, completion_tokens);
    }

    fn fail(&mut self, error: &Error) {
        let (status, body) = openai::describe(error);
        let rest = match self.is_request {
            true => {
                json!({ "response": { "status_code": status, "request_id": self.head["id"], "body": body }, "error": body["error"] })
            }
            false => json!({ "error": body["error"] }),
        };
        self.end(rest, 0);
    }

    fn end(&mut self, rest: Value, completion_tokens: usize) {
        let parts =
            [self.head.take(), rest].into_iter().filter_map(|part| serde_json::from_value::<Map<_, _>>(part).ok());
        self.state = State::Done(Outcome { line: parts.flatten().collect(), completion_tokens });
    }

    /// It must not be running.
    pub fn finish(self) -> Outcome {
        let State::Done(outcome) = self.state else { unreachable!("the row is still running") };
        outcome
    }
}

fn openai_request(fields: &mut Map<String, Value>, options: &BatchOptions) -> Result<Request, Error> {
    let Some(Value::Object(mut body)) = fields.remove("body") else {
        return Err(Error::Invalid("body must be an object".into()));
    };
    let url = fields.get("url").and_then(Value::as_str).unwrap_or(Endpoint::Chat.path());
    let endpoint = [Endpoint::Chat, Endpoint::Completions].into_iter().find(|endpoint| endpoint.path() == url);
    let endpoint = endpoint.ok_or_else(|| {
        Error::Invalid(format!("url is {url:.80}, but must be /v1/chat/completions or /v1/completions"))
    })?;
    finish_conversation(&mut body, None, options)?;
    let request = Request::new(endpoint, body, &options.generate)?;
    Error::unless(!request.stream, || "a batch cannot be streamed".into()).map(|()| request)
}

/// Fields that mean nothing to a request are the user's own, and only go back into the result.
fn plain_request(
    model: &Model,
    mut fields: Map<String, Value>,
    options: &BatchOptions,
    is_table: bool,
) -> Result<Request, Error> {
    let is_blank = |name: &str, text: &str| text.is_empty() || (name != "stop" && text.trim().is_empty());
    let named = fields.iter().map(|(name, value)| (name.trim().to_lowercase(), value.clone()));
    let given: Map<String, Value> = named
        .filter(|(name, value)| !value.is_null() && !value.as_str().is_some_and(|text| is_blank(name, text)))
        .collect();
    if let Some(name) = ONLY_IN_REQUESTS.iter().find(|name| !is_table && given.contains_key(**name)) {
        return Err(Error::Invalid(format!(
            "{name} needs a row in OpenAI's batch format, with custom_id, url and body"
        )));
    }
    let parsed = |(name, value): (&String, &Value)| {
        let cell = value.as_str().filter(|_| is_table).and_then(|cell| serde_json::from_str(cell).ok());
        (name.clone(), cell.filter(|cell: &Value| name != "stop" || cell.is_array()).unwrap_or_else(|| value.clone()))
    };
    let mut body: Map<String, Value> = given
        .iter()
        .filter(|(name, _)| REQUEST_FIELDS.contains(&name.as_str()) || Request::is_sampling_field(name))
        .map(parsed)
        .collect();
    let system = take_system(&mut fields).map_err(Error::Invalid)?;
    if !body.contains_key("messages") {
        let field = take(&mut fields, &PROMPT).or_else(|| take(&mut fields, &TEXT));
        let field = field.filter(|(name, _)| given.contains_key(&name.trim().to_lowercase()));
        let field = field.ok_or_else(|| Error::Invalid(format!("the row has no {}", HEADER.wanted)))?;
        let prompt = with_material(field, &mut fields).map_err(Error::Invalid)?;
        if options.raw || !model.has_chat_template() {
            body.insert("prompt".into(), prompt.into());
            finish_conversation(&mut body, system, options)?;
            let max_tokens = options.generate.max_tokens.or(model.defaults.max_tokens).or(Some(usize::MAX));
            return Request::new(
                Endpoint::Completions,
                body,
                &crate::GenerateOptions { max_tokens, ..options.generate.clone() },
            );
        }
        body.insert("messages".into(), json!([{ "role": "user", "content": prompt }]));
    }
    finish_conversation(&mut body, system, options)?;
    Request::new(Endpoint::Chat, body, &options.generate)
}

/// Puts the row's own `system` message, or else that of the options, before messages that have none.
fn finish_conversation(
    body: &mut Map<String, Value>,
    system: Option<String>,
    options: &BatchOptions,
) -> Result<(), Error> {
    let Some(messages) = body.get_mut("messages").and_then(Value::as_array_mut) else {
        return Error::unless(system.is_none() && options.system.is_none(), || {
            "a system message needs a chat template, and no raw prompt".into()
        });
    };
    Error::unless(!options.raw, || "messages go through the chat template, so they cannot be raw".into())?;
    if messages.first().is_some_and(|first| first["role"] == "system" || first["role"] == "developer") {
        return Error::unless(system.is_none(), || "the row has a system field, and its messages have one too".into());
    }
    messages.splice(
        ..0,
        system.or_else(|| options.system.clone()).map(|system| json!({ "role": "system", "content": system })),
    );
    Ok(())
}
