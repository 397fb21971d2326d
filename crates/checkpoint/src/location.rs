//! From a model's name to its files.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::gguf::names;
use crate::hub::HubRepository;
use crate::{Error, HubSettings, Repository};

/// Where a model is.
#[allow(clippy::large_enum_variant, reason = "there is one for each load")]
pub enum Location {
    /// A config, a tokenizer and safetensors weights.
    Repository(Repository),
    /// The parts of a GGUF model, on this machine.
    Gguf(Vec<PathBuf>),
}

impl Location {
    /// Finds a folder, a GGUF file, or else `owner/name[@revision][:QUANT]` on the Hub. A GGUF there is downloaded.
    pub fn find(name: &str, settings: &HubSettings) -> Result<Self, Error> {
        let path = Path::new(name);
        if path.is_dir() {
            let (repository, models) = (Repository::in_folder(name, path), names::models(files_under(path, 1)));
            if repository.local("config.json").is_some() || models.is_empty() {
                return Ok(Self::Repository(repository));
            }
            return Self::parts(&repository, &only(name, "", models.clone(), models)?);
        }
        if path.exists() {
            let (file, mut magic) = (path.file_name().and_then(|file| file.to_str()).unwrap_or(name), [0; 4]);
            let mut has_magic =
                || File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"GGUF";
            if !path.is_file() || !(names::stem(file).is_some() || has_magic()) {
                return Err(Error::NotAFolder(path.into()));
            }
            return Ok(Self::Gguf(names::parts(file).iter().map(|part| path.with_file_name(part)).collect()));
        }
        let Some((id, wanted)) = name.split_once(':') else {
            if names::stem(name).is_some() {
                return Err(Error::NoSuchFile(path.into()));
            }
            return Ok(Self::Repository(Repository::on_hub(name, HubRepository::open(name, settings)?)));
        };
        let (wanted, id) = wanted
            .split_once('@')
            .map_or((wanted, id.into()), |(wanted, revision)| (wanted, format!("{id}@{revision}")));
        let (hub, file) = HubRepository::open_listed(&id, settings, |files| {
            let models = names::models(files);
            only(&id, wanted, names::matching(&models, wanted), models)
        })?;
        Self::parts(&Repository::on_hub(&id, hub), &file)
    }

    fn parts(repository: &Repository, file: &str) -> Result<Self, Error> {
        names::parts(file).iter().map(|part| repository.require(part)).collect::<Result<_, _>>().map(Self::Gguf)
    }
}

/// The one file that was `found` among `all`.
fn only(model: &str, wanted: &str, mut found: Vec<String>, all: Vec<String>) -> Result<String, Error> {
    match found.len() {
        1 => Ok(found.swap_remove(0)),
        count => Err(Error::WhichGguf {
            model: model.into(),
            wanted: wanted.into(),
            files: if count == 0 { all } else { found },
        }),
    }
}

/// The paths of the files in `folder`, as far as `depth` names down.
pub(crate) fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.path().is_file() {
            files.push(name);
        } else if depth > 1 {
            files.extend(files_under(&entry.path(), depth - 1).iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}
