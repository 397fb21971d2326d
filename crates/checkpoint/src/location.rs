//! From a model's name to its files.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::gguf::names;
use crate::hub::HubRepository;
use crate::{Error, HubSettings, Repository, Tensors};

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
            let repository = Repository::in_folder(name, path);
            let has_gguf = !Tensors::are_local(&repository) && !names::models(files_under(path, 1)).is_empty();
            return if has_gguf { Self::in_folder(name, "") } else { Ok(Self::Repository(repository)) };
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
        if Path::new(id).is_dir() {
            return Self::in_folder(id, wanted);
        }
        let (wanted, id) = wanted
            .split_once('@')
            .map_or((wanted, id.into()), |(wanted, revision)| (wanted, format!("{id}@{revision}")));
        let (hub, files) = HubRepository::open_listed(&id, settings)?;
        Self::parts(&Repository::on_hub(&id, hub), files, wanted)
    }

    fn in_folder(name: &str, wanted: &str) -> Result<Self, Error> {
        let files = files_under(Path::new(name), if wanted.is_empty() { 1 } else { 2 });
        Self::parts(&Repository::in_folder(name, Path::new(name)), files, wanted)
    }

    /// The one model among `files` that `wanted` picks; if that is empty, the only one.
    fn parts(repository: &Repository, files: Vec<String>, wanted: &str) -> Result<Self, Error> {
        let models = names::models(files);
        let found = if wanted.is_empty() { models.clone() } else { names::matching(&models, wanted) };
        let [file] = found.as_slice() else {
            let files = if found.is_empty() { models } else { found };
            return Err(Error::WhichGguf { model: repository.name().into(), wanted: wanted.into(), files });
        };
        names::parts(file).iter().map(|part| repository.require(part)).collect::<Result<_, _>>().map(Self::Gguf)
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
