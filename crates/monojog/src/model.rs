//! A loaded model, and the requests that it takes.

use std::ops::Range;
use std::sync::Arc;

use monojog_cpu::Level;
use monojog_ops::{Observer, Plan, Stage};
use monojog_text::{ChatTemplate, Limit, Message, Tokenizer};

use crate::embed::Pipeline;
use crate::infer::{Engine, Event, Input, Task, Ticket};
use crate::load::Defaults;
use crate::{Error, GenerateOptions, Info, Kind, Prompt, Reply, Stream};

/// A prompt's text may have this many bytes for each token of context, or this many in all. More could never fit,
/// and is refused before the slow work of encoding it.
const BYTES_PER_TOKEN: usize = 64;
const BYTES_ALWAYS_ENCODED: usize = 1 << 20;
/// What a template adds to a message counts as this many.
const BYTES_PER_TURN: usize = 16;

/// A language model, ready to run. See the [crate's example](crate).
pub struct Model {
    pub(crate) info: Info,
    pub(crate) plan: Plan,
    pub(crate) defaults: Defaults,
    pub(crate) tokenizer: Option<Arc<Tokenizer>>,
    /// Says why there is none.
    pub(crate) no_tokenizer: Box<dyn Fn() -> Error + Send + Sync>,
    /// A broken template fails only the requests that need it.
    pub(crate) template: Option<Result<ChatTemplate, monojog_text::Error>>,
    /// So does a broken way to embed.
    pub(crate) pipeline: Result<Pipeline, String>,
    /// The scores that it gives a text, if it is a classifier.
    pub(crate) labels: Option<usize>,
    pub(crate) engine: Arc<Engine>,
    pub(crate) level: Level,
}

impl Model {
    /// Its shape, and how it runs here.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// Whether it can [`chat`](Self::chat).
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Whether some thread is running a step at this moment.
    pub fn is_busy(&self) -> bool {
        self.engine.scheduler.is_locked()
    }

    /// The token ids of `text` as a raw prompt.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.tokenizer()?.encode(text)?)
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        let tokenizer = self.tokenizer()?;
        check_ids(ids, self.info.vocabulary.max(tokenizer.vocabulary()))?;
        Ok(tokenizer.decode(ids)?)
    }

    /// The bytes that a token stands for, which need not be whole characters.
    pub fn token_bytes(&self, id: u32) -> Result<Vec<u8>, Error> {
        Ok(self.tokenizer()?.token_bytes(id, false)?)
    }

    /// The token ids that the model sees for `prompt`.
    pub fn prompt_ids(&self, prompt: Prompt<'_>) -> Result<Vec<u32>, Error> {
        self.prompt_ids_with(prompt, &GenerateOptions::default())
    }

    /// The same with the tools, the thinking and the truncation of `options`.
    pub fn prompt_ids_with(&self, prompt: Prompt<'_>, options: &GenerateOptions) -> Result<Vec<u32>, Error> {
        Ok(self.read_prompt(prompt, options)?.ids)
    }

    pub(crate) fn read_prompt(
        &self,
        prompt: Prompt<'_>,
        options: &GenerateOptions,
    ) -> Result<monojog_text::Input, Error> {
        let (tools, tokens) = (&options.tools, self.info.context);
        if !matches!(prompt, Prompt::Chat(_)) || !self.has_chat_template() {
            Error::unless(tools.is_empty(), || "tools need a conversation and a chat template".into())?;
            // A model with no template has no reasoning to switch off.
            Error::unless(options.thinking.is_none_or(|is_on| !is_on && !self.has_chat_template()), || {
                "thinking is a switch of the chat template, so it needs one and a conversation".into()
            })?;
        }
        let whole = |ids| monojog_text::Input { ids, ..Default::default() };
        match prompt {
            Prompt::Tokens(ids) if options.truncate && ids.len() > tokens => {
                Ok(monojog_text::Input { is_truncated: true, ..whole(ids[..tokens].into()) })
            }
            Prompt::Tokens(ids) => Ok(whole(ids.into())),
            Prompt::Text(text) if options.truncate => {
                let cuts_start = self.pipeline.as_ref().is_ok_and(|pipeline| pipeline.limit.cuts_start);
                Ok(self.tokenizer()?.encode_input(text, Some(Limit { tokens, cuts_start }))?)
            }
            Prompt::Text(text) => self.check_bytes(text.len()).and_then(|()| self.encode(text)).map(whole),
            Prompt::Chat([]) => Err(Error::Invalid("the conversation has no messages".into())),
            // Such a model takes an instruction as plain text.
            Prompt::Chat(messages) if self.info.kind == Kind::EncoderDecoder && !self.has_chat_template() => {
                let contents: Vec<&str> = messages.iter().map(|message| &*message.content).collect();
                self.read_prompt(Prompt::Text(&contents.join("\n\n")), options)
            }
            Prompt::Chat(_) if options.truncate => {
                Err(Error::Invalid("only a raw prompt can be truncated, and not one in a chat template".into()))
            }
            Prompt::Chat(messages) => {
                let turns = messages.iter().map(|message| message.bytes() + BYTES_PER_TURN);
                self.check_bytes(turns.chain(tools.iter().map(|tool| tool.to_json().to_string().len())).sum())?;
                Ok(whole(self.tokenizer()?.encode_chat(self.template()?, messages, tools, options.thinking)?))
            }
        }
    }

    pub(crate) fn check_bytes(&self, bytes: usize) -> Result<(), Error> {
        let context = self.info.context;
        Error::unless(bytes <= BYTES_ALWAYS_ENCODED.max(BYTES_PER_TOKEN * context), || {
            format!("the prompt has {bytes} bytes, far more than the context of {context} tokens holds; shorten it")
        })
    }

    /// The logits after each of `ids`, as `[ids.len()][vocabulary]`. A masked language model's are those of the tokens
    /// themselves, and an encoder-decoder's are one row: that of its reply's first token.
    pub fn logits(&self, ids: &[u32]) -> Result<Vec<f32>, Error> {
        self.logits_of(ids, &[], None, || false)
    }

    /// The last `count` rows of [`logits`](Self::logits). Earlier tokens are cheaper, and can come from the cache.
    /// `interrupted` is asked between steps whether to give up.
    pub fn last_logits(&self, ids: &[u32], count: usize, interrupted: impl FnMut() -> bool) -> Result<Vec<f32>, Error> {
        self.logits_of(ids, &[], Some(count), interrupted)
    }

    /// All rows, or the `last` so many, where a `reply` follows the prompt `ids`. An encoder-decoder has one more row than its
    /// reply has tokens.
    pub fn logits_of(
        &self,
        ids: &[u32],
        reply: &[u32],
        last: Option<usize>,
        interrupted: impl FnMut() -> bool,
    ) -> Result<Vec<f32>, Error> {
        Error::unless(self.plan.output_matrix().is_some() && self.labels.is_none(), || {
            format!("{} has no output layer for tokens, so it gives no logits; {}", self.info.model, self.uses())
        })?;
        let input = self.input(ids, reply)?;
        let (tokens, count) = (input.tokens.len(), last.unwrap_or(input.tokens.len()));
        Error::unless((1..=tokens).contains(&count), || {
            format!("{count} rows of logits were asked of {tokens} tokens")
        })?;
        self.score(input, tokens - count..tokens, interrupted)
    }

    /// The output at some `positions` of a checked `input`.
    pub(crate) fn score(
        &self,
        input: Input,
        positions: Range<usize>,
        mut interrupted: impl FnMut() -> bool,
    ) -> Result<Vec<f32>, Error> {
        let (mut logits, numbers) = (Vec::new(), positions.len() * self.plan.output_width());
        logits
            .try_reserve_exact(numbers)
            .map_err(|_| Error::Invalid(format!("{} rows of logits do not fit in memory", positions.len())))?;
        let ticket = Ticket::submit(&self.engine, input, Task::Score(positions));
        while logits.len() < numbers {
            if interrupted() {
                return Err(Error::Interrupted);
            }
            if let Some(Event::Logits(rows)) = ticket.advance()? {
                logits.extend(rows);
            }
        }
        Ok(logits)
    }

    /// The checked input of the plan's last stage, where a `reply` follows the prompt `ids`.
    pub(crate) fn input(&self, ids: &[u32], reply: &[u32]) -> Result<Input, Error> {
        if self.info.kind == Kind::EncoderDecoder {
            return self.attending(ids.into(), reply);
        }
        let tokens = [ids, reply].concat();
        self.check_prompt(&tokens, 0).map(|()| Input { stage: self.plan.last_stage(), tokens, ..Input::default() })
    }

    /// The checked input of a decoder that has said `reply` to its encoder's `source`.
    pub(crate) fn attending(&self, source: Vec<u32>, reply: &[u32]) -> Result<Input, Error> {
        let missing = || Error::Invalid("the model's config has no decoder_start_token_id".into());
        let tokens = [&[self.defaults.start_token.ok_or_else(missing)?], reply].concat();
        self.check_prompt(&source, 0)?;
        self.check_prompt(&tokens, 0).map(|()| Input { stage: Stage::Decoder, tokens, second_segment: 0, source })
    }

    /// The whole reply to `prompt`. Text and token ids are continued as they are, with no chat template.
    pub fn generate<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &GenerateOptions) -> Result<Reply, Error> {
        self.stream(prompt, options)?.finish()
    }

    /// The assistant's next turn.
    pub fn chat(&self, messages: &[Message], options: &GenerateOptions) -> Result<Reply, Error> {
        self.generate(Prompt::Chat(messages), options)
    }

    /// The replies to all `prompts`, in order, computed together.
    pub fn generate_batch(&self, prompts: &[Prompt<'_>], options: &GenerateOptions) -> Result<Vec<Reply>, Error> {
        let streams: Result<Vec<_>, _> = prompts.iter().map(|&prompt| self.stream(prompt, options)).collect();
        streams?.into_iter().map(Stream::finish).collect()
    }

    /// Runs one step for all requests, or waits for the one that another thread is running and then does.
    pub fn step(&self) {
        self.engine.scheduler.lock().step();
    }

    /// Runs a checked `input` as far as the observer needs.
    pub(crate) fn observe(
        &self,
        mut input: Input,
        observer: Arc<dyn Observer>,
        mut interrupted: impl FnMut() -> bool,
    ) -> Result<(), Error> {
        let Some(&last) = observer.positions().last() else { return Ok(()) };
        if input.stage == Stage::Decoder && self.plan.longest_short().is_none() {
            input.tokens.truncate(last + 1);
        }
        let ticket = Ticket::submit(&self.engine, input, Task::Observe(observer));
        while !matches!(ticket.advance()?, Some(Event::Observed)) {
            if interrupted() {
                return Err(Error::Interrupted);
            }
        }
        Ok(())
    }

    /// Checks that `ids` are a prompt with `room` for more tokens after it.
    pub(crate) fn check_prompt(&self, ids: &[u32], room: usize) -> Result<(), Error> {
        Error::unless(!ids.is_empty(), || "the prompt is empty".into())?;
        if ids.len() + room > self.info.context {
            let (tokens, context) = (ids.len(), self.info.context);
            return Err(if self.info.kind == Kind::Decoder {
                Error::PromptTooLong { tokens, context }
            } else {
                Error::InputTooLong { tokens, limit: context }
            });
        }
        check_ids(ids, self.info.vocabulary)
    }

    /// Checks that the model is of a kind that the `job` is for.
    pub(crate) fn check_kind(&self, job: &str, kinds: &[Kind]) -> Result<(), Error> {
        let (name, kind) = (&self.info.architecture, self.info.kind);
        Error::unless(kinds.contains(&kind) && self.plan.output_matrix().is_some(), || {
            let lack = if kinds.contains(&kind) { " with no output layer" } else { "" };
            format!(
                "{job} is not for this {name} model, which is {} {kind}{lack}; {}",
                if kind == Kind::Decoder { "a" } else { "an" },
                self.uses()
            )
        })
    }

    fn uses(&self) -> &'static str {
        match self.info.kind {
            Kind::EncoderDecoder => "it generates replies",
            _ if self.can_fill() => "it fills blanks, and embeds",
            _ if self.labels == Some(1) => "it reranks",
            _ => "it embeds",
        }
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer, Error> {
        self.tokenizer.as_deref().ok_or_else(&self.no_tokenizer)
    }

    pub(crate) fn template(&self) -> Result<&ChatTemplate, Error> {
        self.template.as_ref().ok_or(Error::NoChatTemplate)?.as_ref().map_err(|error| error.clone().into())
    }
}

pub(crate) fn check_ids(ids: &[u32], vocabulary: usize) -> Result<(), Error> {
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(Error::Invalid(format!("token id {id} is outside the model's vocabulary of {vocabulary}"))),
        None => Ok(()),
    }
}
