//! Why a model's files could not be had.

use std::io;
use std::path::{Path, PathBuf};

/// Why a model's files could not be found, fetched or read.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum Error {
    #[error("{0:?} is neither a folder, a GGUF file nor a Hugging Face id (owner/name[@revision][:QUANT])")]
    UnknownName(String),
    #[error("{0} is a file, but not GGUF; name the folder that holds the model's config.json and safetensors weights")]
    NotAFolder(PathBuf),
    #[error("{model} has no {file}")]
    MissingFile { model: String, file: String },
    #[error(
        "{0} is not a folder here, and the Hub has no such model with a config.json. Check the spelling; for a \
         private model, set HF_TOKEN or run `hf auth login`; for a GGUF file, add its type, as in {0}:Q4_K_M"
    )]
    NoSuchModel(String),
    #[error("{model} has {}", choice(wanted, files))]
    WhichGguf { model: String, wanted: String, files: Vec<String> },
    #[error("{0} does not exist")]
    NoSuchFile(PathBuf),
    #[error("{0} exists already; name a new or empty folder")]
    Occupied(PathBuf),
    #[error("{path} has version {version} of Monojog's format, which needs a newer Monojog than this")]
    NewerFormat { path: PathBuf, version: u64 },
    #[error("{model} has no revision {revision:?} on the Hub")]
    NoSuchRevision { model: String, revision: String },
    #[error(
        "the Hub refused access to {0}. If it is gated, accept its terms at https://huggingface.co/{0}; then set \
         HF_TOKEN to a token of that account, or run `hf auth login`"
    )]
    Gated(String),
    #[error("{file} of {model} is not in the cache, and {reason}")]
    Offline { model: String, file: String, reason: &'static str },
    #[error("cannot download {file} of {model}: {cause}. Check the network and run the command again")]
    Network { model: String, file: String, cause: String },
    #[error(
        "{0} has only pickled (.bin) weights, which can run code and are never opened. If you trust them, convert \
         them: python -c \"from transformers import AutoModelForCausalLM as M, AutoTokenizer as T; import sys; \
         [c.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2]) for c in (M, T)]\" MODEL NEW_FOLDER"
    )]
    OnlyPickles(String),
    #[error("the download of {0} was stopped")]
    Stopped(String),
    #[error("{path} is damaged: {cause}{}", repair(path))]
    Damaged { path: PathBuf, cause: String },
    #[error("{path} is larger than the limit of {limit} MiB for such a file")]
    TooLarge { path: PathBuf, limit: u64 },
    #[error("{path}: {cause}")]
    Io { path: PathBuf, cause: String },
}

fn choice(wanted: &str, files: &[String]) -> String {
    let which = if wanted.is_empty() { String::new() } else { format!(" for {wanted:?}") };
    match files {
        [] => "no GGUF file".into(),
        _ => format!("no single GGUF file{which}; name one of these: {:.2000}", files.join(", ")),
    }
}

/// A file in the Hub's cache is a link, and deleting only that would bring the same blob back.
fn repair(path: &Path) -> String {
    match path.canonicalize().ok().filter(|blob| blob.parent().is_some_and(|folder| folder.ends_with("blobs"))) {
        Some(blob) => format!(". Delete {} to download it again", blob.display()),
        None => String::new(),
    }
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io { path: path.into(), cause: error.to_string() }
    }

    pub(crate) fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.into(), cause: cause.to_string() }
    }
}
