//! A model's files by name, wherever they are.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use serde::de::DeserializeOwned;

use crate::Error;
use crate::hub::HubRepository;

/// The most that a JSON or text file of a model may hold, in MiB. The largest tokenizers take about 35.
const TEXT_LIMIT: u64 = 256;

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// The file's name in the model.
    pub file: &'a str,
    /// The bytes so far.
    pub done: u64,
    /// The bytes in all.
    pub total: u64,
}

/// Told of each download as it goes. `Break` stops it, and keeps what has arrived for the next try.
pub type OnDownload = Arc<dyn Fn(Download<'_>) -> ControlFlow<()> + Send + Sync>;

/// A folder, or one revision of a model on the Hub.
pub struct Repository {
    name: String,
    folder: PathBuf,
    hub: Option<HubRepository>,
    /// The optional files that the Hub could not be asked about, and why.
    unchecked: Mutex<Vec<(String, Error)>>,
}

impl Repository {
    pub(crate) fn in_folder(name: &str, folder: &Path) -> Self {
        Self { name: name.into(), folder: folder.into(), hub: None, unchecked: Mutex::default() }
    }

    pub(crate) fn on_hub(name: &str, hub: HubRepository) -> Self {
        Self { name: name.into(), folder: hub.snapshot(), hub: Some(hub), unchecked: Mutex::default() }
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path of `file` if it is on this machine already.
    pub fn local(&self, file: &str) -> Option<PathBuf> {
        Some(self.folder.join(file)).filter(|path| is_plain_path(file) && path.is_file())
    }

    /// The path of `file`, downloaded if need be, or `None` if the model has no such file.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        match (self.local(file), &self.hub) {
            (None, Some(hub)) if is_plain_path(file) => hub.fetch(file),
            (path, _) => Ok(path),
        }
    }

    /// Whether the model has `file`, without downloading it.
    pub fn has(&self, file: &str) -> bool {
        self.local(file).is_some() || self.hub.as_ref().is_some_and(|hub| hub.has(file))
    }

    /// As [`fetch`](Self::fetch), for a file that the model cannot do without.
    pub fn require(&self, file: &str) -> Result<PathBuf, Error> {
        self.fetch(file)?.ok_or_else(|| Error::MissingFile { model: self.name.clone(), file: file.into() })
    }

    /// The text of a file that a model may lack. Where the Hub cannot be asked, the cache is taken to be all there is.
    pub fn optional_text(&self, file: &str) -> Result<Option<String>, Error> {
        self.optional(file)?.map(|path| read_text(&path)).transpose()
    }

    /// As [`optional_text`](Self::optional_text), parsed.
    pub fn optional_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>, Error> {
        self.optional(file)?.map(|path| read_json(&path)).transpose()
    }

    /// A JSON file that the model cannot do without.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T, Error> {
        read_json(&self.require(file)?)
    }

    /// The optional files that were taken to be absent only because the Hub could not be asked, each with the cause.
    pub fn unchecked(&self) -> Vec<(String, Error)> {
        self.unchecked.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn optional(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        match self.fetch(file) {
            Err(error) if self.hub.as_ref().is_some_and(HubRepository::is_cut_off) => {
                self.unchecked.lock().unwrap_or_else(PoisonError::into_inner).push((file.into(), error));
                Ok(None)
            }
            outcome => outcome,
        }
    }
}

/// Whether `path` stays inside the folder that it is joined to, on every system.
pub(crate) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '\0']))
}

fn read_text(path: &Path) -> Result<String, Error> {
    if fs::metadata(path).map_err(Error::io(path))?.len() > TEXT_LIMIT << 20 {
        return Err(Error::TooLarge { path: path.into(), limit: TEXT_LIMIT });
    }
    match encoding_rs::UTF_8.decode(&fs::read(path).map_err(Error::io(path))?) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::damaged(path, "it is not UTF-8 text")),
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Error::damaged(path, error))
}
