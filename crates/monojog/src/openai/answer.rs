//! The replies to a request as they are generated, and their JSON: whole, or in chunks.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::{Endpoint, Request};
use crate::{Error, FinishReason, Logprobs, Model, OwnedPrompt, Piece, Reply, Stream};

/// Clients look for a model's reasoning under one or the other.
const REASONING_KEYS: [&str; 2] = ["reasoning_content", "reasoning"];

/// The tokens of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Each prompt counts once.
    pub prompt_tokens: usize,
    /// Those of them that came from the cache.
    pub cached_tokens: usize,
    /// Of all replies.
    pub completion_tokens: usize,
}

impl Usage {
    /// That of a request which only reads.
    pub fn of_input(prompt_tokens: usize) -> Self {
        Self { prompt_tokens, ..Self::default() }
    }
}

struct Choice {
    stream: Stream,
    /// The prompt's text and its first token, if it is echoed.
    echo: Option<(String, u32)>,
    /// The characters of the tokens whose log-probabilities have been sent in chunks.
    offset: isize,
}

/// A request that is being answered. Dropping it cancels what is left.
pub struct Answer {
    request: Request,
    choices: Vec<Choice>,
    /// What every response and chunk starts with.
    head: Value,
}

impl Request {
    /// Hands the prompts to `model`, which is known by `name`. Whatever it would refuse is refused now.
    pub fn start(mut self, model: &Model, name: &str) -> Result<Answer, Error> {
        let mut choices = Vec::new();
        for prompt in std::mem::take(&mut self.prompts) {
            let streams = model.streams(prompt.borrow(), &self.options, self.n)?;
            let echo = match prompt {
                _ if !self.echo => None,
                OwnedPrompt::Text(text) => model.encode(&text)?.first().map(|&first| (text, first)),
                OwnedPrompt::Tokens(ids) => Some((model.decode(&ids)?, ids[0])),
                OwnedPrompt::Chat(_) => None,
            };
            choices.extend(streams.into_iter().map(|stream| Choice { stream, echo: echo.clone(), offset: 0 }));
        }
        let (prefix, object) = match (self.endpoint, self.stream) {
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Endpoint::Completions, _) => ("cmpl", "text_completion"),
        };
        let created = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs());
        let head = json!({ "id": format!("{prefix}-{:032x}", fastrand::u128(..)), "object": object, "created": created, "model": name });
        Ok(Answer { request: self, choices, head })
    }
}

impl Answer {
    /// Whether every reply has ended.
    pub fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.stream.is_finished())
    }

    /// The replies so far.
    pub fn replies(&self) -> impl Iterator<Item = &Reply> {
        self.choices.iter().map(|choice| choice.stream.so_far())
    }

    /// The tokens so far.
    pub fn usage(&self) -> Usage {
        let firsts = || self.replies().step_by(self.request.n);
        Usage {
            prompt_tokens: firsts().map(|reply| reply.prompt_tokens).sum(),
            cached_tokens: firsts().map(|reply| reply.cached_tokens).sum(),
            completion_tokens: self.replies().filter(|_| !self.request.is_silent).map(|reply| reply.tokens.len()).sum(),
        }
    }

    /// Takes in what [steps](Model::step) have computed. For a streamed request it gives the new chunks, and after the last
    /// of them the usage if that was asked for.
    pub fn collect(&mut self, model: &Model) -> Result<Vec<Value>, Error> {
        let (mut chunks, was_finished) = (Vec::new(), self.is_finished());
        for index in 0..self.choices.len() {
            while let Some(piece) = self.choices[index].stream.ready()? {
                if self.request.stream {
                    let parts = self.choices[index].chunks(&self.request, &piece, model);
                    chunks.extend(parts.into_iter().map(|part| self.wrap([(index, part)], false)));
                }
            }
        }
        if self.request.stream && self.request.include_usage && self.is_finished() && !was_finished {
            chunks.push(self.wrap([], true));
        }
        Ok(chunks)
    }

    /// The response to a request that is finished and not streamed.
    pub fn response(&self, model: &Model) -> Value {
        self.wrap(self.choices.iter().map(|choice| choice.whole(&self.request, model)).enumerate(), true)
    }

    fn wrap(&self, choices: impl IntoIterator<Item = (usize, Value)>, with_usage: bool) -> Value {
        let numbered = choices.into_iter().map(|(index, mut choice)| {
            choice["index"] = index.into();
            choice
        });
        let mut body = self.head.clone();
        body["choices"] = numbered.collect();
        if with_usage {
            let Usage { prompt_tokens, cached_tokens, completion_tokens } = self.usage();
            body["usage"] = json!({
                "prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": { "cached_tokens": cached_tokens },
            });
        }
        let warnings: Vec<_> = self.choices.iter().flat_map(|choice| choice.stream.so_far().warnings.clone()).collect();
        if !warnings.is_empty() {
            body["warnings"] = warnings.into();
        }
        body
    }
}

impl Choice {
    fn whole(&self, request: &Request, model: &Model) -> Value {
        let reply = self.stream.so_far();
        if request.endpoint == Endpoint::Completions {
            return self.completion(
                request,
                model,
                (&reply.text, &reply.logprobs, Some(reply.finish_reason)),
                (true, &mut 0),
            );
        }
        let content = Some(&reply.text).filter(|text| !text.is_empty() || reply.tool_calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if !reply.reasoning.is_empty() {
            REASONING_KEYS.iter().for_each(|key| message[key] = json!(reply.reasoning));
        }
        if !reply.tool_calls.is_empty() {
            message["tool_calls"] = json!(reply.tool_calls);
        }
        json!({ "message": message, "logprobs": request.options.logprobs.map(|_| chat_logprobs(model, &reply.logprobs)), "finish_reason": reply.finish_reason })
    }

    /// A chat's first chunk has only the role, and its last only the reason.
    fn chunks(&mut self, request: &Request, piece: &Piece, model: &Model) -> Vec<Value> {
        let is_first = self.stream.so_far().tokens.len() == 1;
        let has_news = !piece.text.is_empty()
            || !piece.reasoning.is_empty()
            || !piece.tool_calls.is_empty()
            || piece.logprobs.is_some();
        if request.endpoint == Endpoint::Completions {
            let (part, mut offset) = ((&*piece.text, piece.logprobs.as_slice(), piece.finish_reason), self.offset);
            let chunk = (has_news || is_first || piece.finish_reason.is_some())
                .then(|| self.completion(request, model, part, (is_first, &mut offset)));
            self.offset = offset;
            return chunk.into_iter().collect();
        }
        let chunk = |delta: Value, logprobs: Option<Value>, reason: Option<FinishReason>| json!({ "delta": delta, "logprobs": logprobs, "finish_reason": reason });
        let news = has_news.then(|| {
            let calls = piece.tool_calls.iter().map(|call| match &call.id_and_name {
                Some((id, name)) => json!({ "index": call.index, "id": id, "type": "function", "function": { "name": name, "arguments": call.arguments } }),
                None => json!({ "index": call.index, "function": { "arguments": call.arguments } }),
            });
            let parts = [("content", json!(piece.text)), ("tool_calls", calls.collect())];
            let delta = parts.into_iter().chain(REASONING_KEYS.map(|key| (key, json!(piece.reasoning)))).filter(|(_, part)| *part != "" && *part != json!([])).collect();
            chunk(delta, piece.logprobs.as_ref().map(|_| chat_logprobs(model, piece.logprobs.as_slice())), None)
        });
        let first = is_first.then(|| chunk(json!({ "role": "assistant", "content": "" }), None, None));
        [first, news, piece.finish_reason.map(|reason| chunk(json!({}), None, Some(reason)))]
            .into_iter()
            .flatten()
            .collect()
    }

    /// A completion or part of one, after any echo if it `is_first`.
    fn completion(
        &self,
        request: &Request,
        model: &Model,
        part: (&str, &[Logprobs], Option<FinishReason>),
        (is_first, offset): (bool, &mut isize),
    ) -> Value {
        let (text, scored, reason) = if request.is_silent { ("", &[][..], Some(FinishReason::Length)) } else { part };
        let echo = self.echo.as_ref().filter(|_| is_first);
        let logprobs = request.options.logprobs.map(|_| {
            let prompt = echo.map_or(&[][..], |_| &self.stream.so_far().prompt_logprobs);
            if let Some((text, first)) = echo {
                // What the tokenizer put before the text, such as a start token, is not echoed.
                let spelled: isize = prompt
                    .iter()
                    .map(|scored| scored.token)
                    .chain([*first])
                    .map(|id| characters(&spell(model, id).0))
                    .sum();
                *offset = (characters(text.as_bytes()) - spelled).min(0);
            }
            let known = prompt.iter().chain(scored).map(|scored| (scored.token, Some(scored)));
            completion_logprobs(model, echo.map(|&(_, first)| (first, None)).into_iter().chain(known), offset)
        });
        json!({ "text": echo.map_or(String::new(), |(prompt, _)| prompt.clone()) + text, "logprobs": logprobs, "finish_reason": reason })
    }
}

fn characters(bytes: &[u8]) -> isize {
    bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count() as isize
}

/// A token's bytes, and its name: its text, or the bytes spelled out if they are not whole characters.
fn spell(model: &Model, id: u32) -> (Vec<u8>, String) {
    let Some(bytes) = model.token_bytes(id).ok().filter(|bytes| !bytes.is_empty()) else {
        return (Vec::new(), format!("token_id:{id}"));
    };
    let spelled = || bytes.iter().fold("bytes:".to_owned(), |name, byte| name + &format!("\\x{byte:02x}"));
    let name = str::from_utf8(&bytes).map_or_else(|_| spelled(), String::from);
    (bytes, name)
}

fn chat_logprobs(model: &Model, scored: &[Logprobs]) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| {
        let (bytes, name) = spell(model, id);
        json!({ "id": id, "token": name, "logprob": logprob, "bytes": bytes })
    };
    let with_top = |scored: &Logprobs| {
        let mut own = entry(&(scored.token, scored.logprob));
        own["top_logprobs"] = scored.top.iter().map(entry).collect();
        own
    };
    json!({ "content": scored.iter().map(with_top).collect::<Vec<_>>(), "refusal": null })
}

/// The first token of a prompt has no log-probability.
fn completion_logprobs<'a>(
    model: &Model,
    tokens: impl Iterator<Item = (u32, Option<&'a Logprobs>)>,
    offset: &mut isize,
) -> Value {
    let mut columns: [Vec<Value>; 6] = Default::default();
    for (id, scored) in tokens {
        let (bytes, name) = spell(model, id);
        let top = scored.map(|scored| {
            let all = scored.top.iter().copied().chain([(id, scored.logprob)]);
            all.map(|(id, logprob)| (spell(model, id).1, logprob)).collect::<Value>()
        });
        let row = [
            name.into(),
            json!(scored.map(|scored| scored.logprob)),
            json!(top),
            (*offset).max(0).into(),
            json!(bytes),
            id.into(),
        ];
        columns.iter_mut().zip(row).for_each(|(column, cell)| column.push(cell));
        *offset += characters(&bytes);
    }
    ["tokens", "token_logprobs", "top_logprobs", "text_offset", "bytes", "ids"].into_iter().zip(columns).collect()
}
