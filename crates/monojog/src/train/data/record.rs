//! What a row of data means, whichever names its fields have.

use monojog_text::Message;
use serde_json::{Map, Value};

use super::files::Sink;
use crate::Error;
use crate::rows::prompt::{PROMPT, TEXT, take, take_system, text, with_material};
use crate::rows::{Header, Place, is_named};

const MESSAGES: [&str; 3] = ["messages", "conversations", "conversation"];

const COMPLETION: [&str; 4] = ["completion", "response", "output", "answer"];
/// How to say what a row needs.
const WANTED: &str = r#""text", "messages", or "prompt" and "completion""#;

pub const HEADER: Header = Header { fits: is_header, wanted: WANTED };

pub enum Record {
    /// A text, or a segment of one.
    Text {
        text: String,
        is_first: bool,
        is_last: bool,
    },
    /// Replies are learned from the message `first` on.
    Conversation {
        messages: Vec<Message>,
        first: usize,
    },
    Pair {
        system: Option<String>,
        prompt: String,
        completion: String,
    },
}

/// Whether fields of these `names` make an example.
fn is_header(names: &[&str]) -> bool {
    let has = |known: &[&str]| names.iter().any(|name| known.iter().any(|known| is_named(name, known)));
    has(&TEXT) || has(&MESSAGES) || (has(&PROMPT) && has(&COMPLETION))
}

fn is_list_of_messages(value: &Value) -> bool {
    value.get(0).is_some_and(|first| first.get("role").is_some())
}

/// A table's cell holds the list as JSON.
fn messages((name, value): (String, Value)) -> Result<Vec<Message>, String> {
    let shape = || format!(r#"{name:?} must be a list of {{"role": ..., "content": ...}}"#);
    let value = value.as_str().map(serde_json::from_str).transpose().map_err(|_| shape())?.unwrap_or(value);
    let message = |mut fields: Map<String, Value>| {
        if take(&mut fields, &["tool_calls", "function_call"]).is_some_and(|(_, calls)| calls != Value::Array(vec![])) {
            return Err("tool calls cannot be trained on; write each as the text of its reply".into());
        }
        if let Some((name, _)) =
            take(&mut fields, &["reasoning_content", "reasoning", "thinking"]).filter(|(_, text)| *text != "")
        {
            return Err(format!(
                "a message's {name:?} cannot be trained on; write it into the reply, between the model's tags"
            ));
        }
        if let Some((name, _)) = take(&mut fields, &["weight"]).filter(|(_, weight)| weight.as_f64() != Some(1.0)) {
            return Err(format!("a message's {name:?} is not supported; every reply counts alike"));
        }
        let (role, content) = (take(&mut fields, &["role", "from"]), take(&mut fields, &["content", "value"]));
        let role = match text(role.ok_or_else(shape)?)?.trim().to_lowercase().as_str() {
            "user" | "human" => "user",
            "assistant" | "gpt" | "model" | "bot" => "assistant",
            "system" | "developer" => "system",
            "tool" => "tool",
            other => return Err(format!("the role {other:.40} is none of system, user, assistant and tool")),
        };
        Ok(Message::new(role, text(content.ok_or_else(shape)?)?))
    };
    serde_json::from_value::<Vec<Map<String, Value>>>(value).map_err(|_| shape())?.into_iter().map(message).collect()
}

/// Gives the example of a row to `sink`, a long text in segments. An instruction may have several `instances`.
pub fn send_row<'files>(
    place: Place<'files>,
    mut fields: Map<String, Value>,
    sink: &mut Sink<'_, 'files>,
) -> Result<(), Error> {
    let listed = take(&mut fields, &["instances"])
        .map(|(_, instances)| serde_json::from_value(instances).ok().filter(|all: &Vec<_>| !all.is_empty()));
    let instances: Vec<Map<String, Value>> = listed
        .unwrap_or_else(|| Some(vec![Map::new()]))
        .ok_or_else(|| place.error(r#""instances" must be a list of objects"#))?;
    for instance in instances {
        match Record::from_fields(fields.clone().into_iter().chain(instance).collect())
            .map_err(|problem| place.error(problem))?
        {
            Record::Text { text, .. } => {
                super::text::read_from(text.as_bytes(), place, &mut |_, segment| sink(place, segment))?
            }
            other => sink(place, other)?,
        }
    }
    Ok(())
}

impl Record {
    /// The error says what is wrong with the row.
    fn from_fields(mut fields: Map<String, Value>) -> Result<Self, String> {
        let names = fields.keys().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ");
        let system = take_system(&mut fields)?;
        if take(&mut fields, &["history"]).is_some_and(|(_, history)| history != "" && history != Value::Array(vec![]))
        {
            return Err(r#""history" is not supported; write the whole conversation as "messages""#.into());
        }
        let (turns, first) =
            match (take(&mut fields, &MESSAGES), take(&mut fields, &PROMPT), take(&mut fields, &COMPLETION)) {
                (Some(turns), ..) => (messages(turns)?, 0),
                (_, Some(prompt), Some(completion)) if is_list_of_messages(&prompt.1) => {
                    let prompt = messages(prompt)?;
                    ([&prompt[..], &messages(completion)?].concat(), prompt.len())
                }
                (_, Some(prompt), Some(completion)) => {
                    return Ok(Self::Pair {
                        system,
                        prompt: with_material(prompt, &mut fields)?,
                        completion: text(completion)?,
                    });
                }
                _ => {
                    let missing = || {
                        format!(
                            "a row needs {WANTED}, with values, but this one has {:.200}",
                            if names.is_empty() { "nothing" } else { &names }
                        )
                    };
                    return Ok(Self::Text {
                        text: text(take(&mut fields, &TEXT).ok_or_else(missing)?)?,
                        is_first: true,
                        is_last: true,
                    });
                }
            };
        let system = system.filter(|_| turns.first().is_none_or(|first| first.role != "system"));
        let first = first + usize::from(system.is_some());
        Ok(Self::Conversation { messages: system.map(Message::system).into_iter().chain(turns).collect(), first })
    }

    /// All the text that it holds.
    pub fn texts(&self) -> Vec<&String> {
        match self {
            Self::Text { text, .. } => vec![text],
            Self::Conversation { messages, .. } => messages.iter().map(|message| &message.content).collect(),
            Self::Pair { system, prompt, completion } => system.iter().chain([prompt, completion]).collect(),
        }
    }
}
