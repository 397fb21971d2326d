//! The whole corpus as tokens, in a temporary file.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use monojog_text::{ChatTemplate, Message, Tokenizer};
use xxhash_rust::xxh3::Xxh3;

use super::files::DataFiles;
use super::record::Record;
use crate::Error;
use crate::parallel::map_in_order;
use crate::rows::Place;
use crate::train::options::needs_base;

/// Set in a stored token that is not to be predicted.
pub const NO_TARGET: u32 = 1 << 31;

/// How much text each thread tokenises at a time.
const THREAD_BYTES: usize = 256 << 10;
/// A new tokenizer learns from about this much of the data, taken evenly from all of it.
const SAMPLE_BYTES: u64 = 32 << 20;

/// Turns records into tokens for one model.
pub struct Encoder {
    pub tokenizer: Tokenizer,
    pub template: Option<Result<ChatTemplate, monojog_text::Error>>,
    /// What goes before a text, and the token that ends one.
    pub opening: Vec<u32>,
    pub end: Option<u32>,
    pub vocabulary: usize,
    /// Whether the tokenizer puts a space before each text, as it then would before each segment.
    pub adds_space: bool,
    /// The size of the data.
    pub all_bytes: usize,
}

impl Encoder {
    fn encode(&self, record: &Record) -> Result<Vec<u32>, Error> {
        let (bare, opening) =
            (|text: &str| self.tokenizer.encode_part(text, self.all_bytes), self.opening.iter().copied());
        let (ids, is_target) = match record {
            Record::Text { text, is_first: true, is_last: true } if text.trim().is_empty() => return Ok(Vec::new()),
            Record::Text { text, is_first, is_last } => {
                let text = text.strip_prefix(' ').filter(|_| !is_first && self.adds_space).unwrap_or(text);
                let ids: Vec<u32> =
                    opening.filter(|_| *is_first).chain(bare(text)?).chain(self.end.filter(|_| *is_last)).collect();
                let is_target = vec![true; ids.len()];
                (ids, is_target)
            }
            Record::Pair { prompt, completion, .. } if prompt.trim().is_empty() || completion.trim().is_empty() => {
                return Ok(Vec::new());
            }
            Record::Pair { system, prompt, completion } if self.template.is_none() => {
                let system = system.as_ref().map_or(String::new(), |system| format!("{system}\n\n"));
                let prompt: Vec<u32> = opening.chain(bare(&(system + prompt))?).collect();
                let ids: Vec<u32> = prompt.iter().copied().chain(bare(completion)?).chain(self.end).collect();
                let is_target = (0..ids.len()).map(|index| index >= prompt.len()).collect();
                (ids, is_target)
            }
            Record::Pair { system, prompt, completion } => {
                let turns =
                    system.iter().map(Message::system).chain([Message::user(prompt), Message::assistant(completion)]);
                self.encode_replies(&turns.collect::<Vec<_>>(), 0)?
            }
            Record::Conversation { messages, first } => {
                let is_reply = |message: &Message| message.role == "assistant" && !message.content.trim().is_empty();
                if messages[*first..].iter().any(is_reply) {
                    self.encode_replies(messages, *first)?
                } else {
                    Default::default()
                }
            }
        };
        crate::model::check_ids(&ids, self.vocabulary)?;
        Ok(ids.iter().zip(is_target).map(|(id, is_target)| if is_target { *id } else { id | NO_TARGET }).collect())
    }

    /// As far as the end of the last reply. Where the template ends that with words, an end token follows them.
    fn encode_replies(&self, messages: &[Message], first: usize) -> Result<(Vec<u32>, Vec<bool>), Error> {
        let template = self.template.as_ref().ok_or(Error::NoChatTemplate)?.as_ref().map_err(Clone::clone)?;
        let (mut ids, mut is_target) = self.tokenizer.encode_replies(template, messages, first)?;
        ids.truncate(is_target.iter().rposition(|&is_target| is_target).map_or(0, |last| last + 1));
        is_target.truncate(ids.len());
        ids.extend(self.end.filter(|_| ids.last().is_some_and(|&last| !self.tokenizer.is_control(last))));
        is_target.resize(ids.len(), true);
        Ok((ids, is_target))
    }
}

/// A text or a conversation.
#[derive(Clone, Copy)]
pub struct Document {
    /// Its first token in the file, and how many it has: at least two.
    pub start: u64,
    pub length: u64,
    /// The first token after the very first that is to be predicted. A text has none, since it can be cut anywhere.
    pub first_target: Option<std::num::NonZeroU32>,
}

pub struct Corpus {
    file: File,
    pub documents: Vec<Document>,
    /// How many records had nothing to predict, and where the first was.
    pub empty: (usize, Option<String>),
    /// Of every token and length.
    pub hash: u64,
}

impl DataFiles {
    /// The text for a new tokenizer to learn from, if it `is_wanted`. Conversations are refused.
    pub fn sample(
        &self,
        is_wanted: bool,
        on_progress: &mut dyn FnMut(u64) -> Result<(), Error>,
    ) -> Result<Vec<String>, Error> {
        let (mut sample, mut seen, mut taken) = (Vec::new(), 0, 0);
        self.read(&mut |place, record| {
            if let Record::Conversation { .. } = record {
                return Err(place.error(needs_base("conversations need")));
            }
            let bytes: u64 = record.texts().iter().map(|text| text.len() as u64).sum();
            if is_wanted && u128::from(taken) * u128::from(self.bytes) <= u128::from(seen) * u128::from(SAMPLE_BYTES) {
                sample.extend(record.texts().into_iter().cloned());
                taken += bytes;
            }
            seen += bytes;
            on_progress(0)
        })?;
        Ok(sample)
    }
}

impl Corpus {
    /// The file goes in `folder`, and has no name. `on_progress` is told the bytes of text so far.
    pub fn new(
        files: &DataFiles,
        encoder: &Encoder,
        threads: usize,
        folder: &Path,
        on_progress: &mut dyn FnMut(u64) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let unwritable = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot keep the tokens in {}: {error}", folder.display()))
        };
        let mut file = BufWriter::with_capacity(1 << 20, tempfile::tempfile_in(folder).map_err(unwritable)?);
        let (mut documents, mut empty, mut hash) = (Vec::new(), (0, None), Xxh3::new());
        let (mut start, mut written, mut done) = (0, 0, 0);
        let mut store = |records: &[(Place<'_>, Record)]| {
            for ((place, record), tokens) in records
                .iter()
                .zip(map_in_order(records.len(), [threads, 1], |index| encoder.encode(&records[index].1))?)
            {
                let tokens = tokens.map_err(|error| place.error(error))?;
                file.write_all(bytemuck::cast_slice(&tokens)).map_err(unwritable)?;
                hash.update(bytemuck::cast_slice(&tokens));
                (written, done) = (
                    written + tokens.len() as u64,
                    done + record.texts().iter().map(|text| text.len() as u64).sum::<u64>(),
                );
                let first_target = match record {
                    Record::Text { is_last: false, .. } => continue,
                    Record::Text { .. } => None,
                    _ => (1..)
                        .zip(tokens.iter().skip(1))
                        .find(|(_, token)| *token & NO_TARGET == 0)
                        .and_then(|(index, _)| std::num::NonZeroU32::new(index)),
                };
                if written - start > 1 {
                    documents.push(Document { start, length: written - start, first_target });
                    hash.update(&written.to_le_bytes());
                } else {
                    empty = (empty.0 + 1, empty.1.take().or_else(|| Some(place.to_string())));
                }
                start = written;
            }
            on_progress(done)
        };
        let (mut waiting, mut bytes) = (Vec::new(), 0);
        files.read(&mut |place, record| {
            bytes += record.texts().iter().map(|text| text.len() + 64).sum::<usize>() + 64;
            waiting.push((place, record));
            if bytes >= THREAD_BYTES * threads {
                bytes = 0;
                store(&std::mem::take(&mut waiting))?;
            }
            Ok(())
        })?;
        store(&waiting)?;
        Error::unless(!documents.is_empty(), || {
            "the data has nothing to learn from: every text, prompt or reply is empty".into()
        })?;
        let file = file.into_inner().map_err(|error| unwritable(error.into_error()))?;
        Ok(Self { file, documents, empty, hash: hash.digest() })
    }

    pub fn tokens(&self, range: Range<u64>) -> io::Result<Vec<u32>> {
        let (mut tokens, mut file) = (vec![0_u32; (range.end - range.start) as usize], &self.file);
        file.seek(SeekFrom::Start(range.start * size_of::<u32>() as u64))?;
        file.read_exact(bytemuck::cast_slice_mut(&mut tokens)).map(|()| tokens)
    }
}
