//! From a prompt and its options to replies in progress.

use monojog_ops::random_bits;
use monojog_text::{CallReader, Form, Reasoning, StopStrings, TextStream, Tool};

use super::beams::Search;
use super::{Beams, Drafter, Generation, Input, Rules, Sampler, Sampling, Task, Ticket, ToolChoice};
use crate::{Error, GenerateOptions, Kind, Model, Prompt, Stream};

impl Model {
    /// The reply to `prompt`, a token at a time. The request is checked now, and runs as the stream is read.
    pub fn stream<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &GenerateOptions) -> Result<Stream, Error> {
        Ok(self.streams(prompt, options, 1)?.remove(0))
    }

    /// So many replies to one prompt, which is computed once. The first is the one that [`stream`](Self::stream) gives.
    pub fn streams<'a>(
        &self,
        prompt: impl Into<Prompt<'a>>,
        options: &GenerateOptions,
        count: usize,
    ) -> Result<Vec<Stream>, Error> {
        let (prompt, sampling) = (prompt.into(), self.defaults.sampling_for(options)?);
        let is_chat = matches!(prompt, Prompt::Chat(_)) && self.has_chat_template();
        options.check()?;
        self.check_kind("generate", &[Kind::Decoder, Kind::EncoderDecoder])?;
        if options.stop.as_ref().is_some_and(|stop| !stop.is_empty()) {
            self.tokenizer()?;
        }
        crate::model::check_ids(
            &options.logit_bias.iter().map(|&(id, _)| id).collect::<Vec<_>>(),
            self.info.vocabulary,
        )?;
        let (input, warnings) = self.input_to_answer(prompt, options)?;
        let (ids, prompt_tokens) =
            (&input.tokens, if input.source.is_empty() { input.tokens.len() } else { input.source.len() });

        let callable: Vec<&Tool> = options.tools.iter().filter(|tool| options.tool_choice.allows(tool)).collect();
        let syntax = (!callable.is_empty())
            .then(|| Ok::<_, Error>(self.tokenizer()?.call_syntax(self.template()?)))
            .transpose()?;
        let form = Form {
            schema: options.schema.as_ref(),
            calls: syntax.map(|syntax| (&callable[..], syntax)),
            must_call: matches!(options.tool_choice, ToolChoice::Required | ToolChoice::Named(_)),
            many_calls: !options.single_call && !matches!(options.tool_choice, ToolChoice::Named(_)),
        };
        let grammar = (form.schema.is_some() || form.calls.is_some())
            .then(|| Ok::<_, Error>(self.tokenizer()?.grammar(form)?))
            .transpose()?;

        let beams = self.beams_for(options, &sampling, grammar.is_some())?;
        let end_of_turn = || self.tokenizer.as_ref()?.token_id(self.template().ok()?.end_token()?);
        let mut end_tokens = self.defaults.end_tokens.clone();
        end_tokens.extend(end_of_turn().filter(|_| is_chat));
        end_tokens.retain(|_| !options.ignore_eos);
        let stop = if options.schema.is_some() { &[] } else { options.stop.as_deref().unwrap_or(&self.defaults.stop) };
        // The text leaves special tokens out, so a stop string that spells one is an end token.
        if let Some(tokenizer) = &self.tokenizer {
            end_tokens
                .extend(stop.iter().filter_map(|stop| tokenizer.token_id(stop)).filter(|&id| tokenizer.is_special(id)));
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();
        // Some models have more output rows than their tokenizer has tokens.
        let choices = self.tokenizer.as_ref().map_or(usize::MAX, |tokenizer| tokenizer.vocabulary());
        let seed = options.seed.unwrap_or_else(|| fastrand::u64(..));

        // The rules could leave a grammar no token, or force an end that is to be ignored.
        let rules = if grammar.is_some() { Rules::default() } else { self.defaults.rules.clone() };
        let rules = if options.ignore_eos { Rules { last: Vec::new(), ..rules } } else { rules };
        let rules = rules.reading(if input.source.is_empty() { ids } else { &input.source });
        let before = if is_chat || !input.source.is_empty() { &[][..] } else { ids };

        let start = |index: usize| {
            let seed = if index == 0 { seed } else { random_bits(seed, u64::MAX - index as u64) };
            let generation = Generation {
                sampler: Sampler::new(self.level, sampling, seed, choices, options.logit_bias.clone()),
                text: self.tokenizer.clone().map(|tokenizer| TextStream::new(tokenizer, before)).transpose()?,
                stops: StopStrings::new(stop.into()),
                end_tokens: end_tokens.clone(),
                rules: rules.clone(),
                generated: 0,
                reasoning: self
                    .tokenizer
                    .as_ref()
                    .zip(self.template().ok())
                    .filter(|_| is_chat)
                    .and_then(|(tokenizer, template)| Reasoning::new(tokenizer, template, ids)),
                most_tokens: options
                    .max_tokens
                    .or(self.defaults.max_tokens)
                    .unwrap_or(usize::MAX)
                    .min(self.info.context - ids.len()),
                drafter: (!options.no_speculation).then(Drafter::default),
                grammar: grammar.as_ref().map(|grammar| grammar.fork()),
                calls: syntax.map(|syntax| CallReader::new(syntax.clone(), !form.must_call && form.schema.is_none())),
                top_logprobs: options.logprobs,
                unscored: (options.prompt_logprobs && ids.len() > 1).then_some(0),
            };
            let task = match beams {
                Some(beams) => Task::Search(Box::new(Search::new(generation, beams))),
                None => Task::Generate(Box::new(generation)),
            };
            Ok(Stream::new(Ticket::submit(&self.engine, input.clone(), task), prompt_tokens, warnings.clone()))
        };
        (0..count).map(start).collect()
    }

    /// With warnings of what an encoder will not see of it.
    fn input_to_answer(&self, prompt: Prompt<'_>, options: &GenerateOptions) -> Result<(Input, Vec<String>), Error> {
        let has_encoder = self.info.kind == Kind::EncoderDecoder;
        Error::unless(has_encoder || !options.truncate, || {
            "only an encoder's input can be truncated; shorten the prompt".into()
        })?;
        Error::unless(!has_encoder || !options.prompt_logprobs, || {
            "an encoder gives no log-probabilities for its input".into()
        })?;
        let read = self.read_prompt(prompt, options)?;
        if has_encoder {
            Ok((self.attending(read.ids.clone(), &[])?, self.losses(&[prompt], &[read], self.info.context)))
        } else {
            self.check_prompt(&read.ids, 1).map(|()| (Input { tokens: read.ids, ..Input::default() }, Vec::new()))
        }
    }

    /// The model's own beams give way to a request that samples or has a grammar. Those that it asks for itself cannot.
    fn beams_for(
        &self,
        options: &GenerateOptions,
        sampling: &Sampling,
        has_grammar: bool,
    ) -> Result<Option<Beams>, Error> {
        let beams = Beams { count: options.num_beams.unwrap_or(self.defaults.beams.count), ..self.defaults.beams };
        let can_search = sampling.temperature == 0.0 && !has_grammar && !options.prompt_logprobs;
        Error::unless(can_search || options.num_beams.is_none_or(|count| count == 1), || {
            "beams cannot go with sampling, a schema, tools or the prompt's log-probabilities".into()
        })?;
        Ok(Some(beams).filter(|beams| can_search && beams.count > 1))
    }
}
