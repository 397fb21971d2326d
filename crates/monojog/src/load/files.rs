//! A model's config, tokenizer and template, whether each has a file or all are in a GGUF file.

use std::sync::Arc;

use monojog_checkpoint::{Gguf, HubSettings, Location, Repository, Tensors};
use monojog_models::gguf::{Header, ROPE_FACTORS};
use monojog_models::{Config, Naming, QUANT_METHOD};
use monojog_ops::WeightFormat;
use monojog_text::{ChatTemplate, gguf};
use serde_json::{Map, Value};

use crate::Error;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
const GGUF: &str = "the GGUF file";

/// Gives the text of `tokenizer.json`, on any thread.
pub type TokenizerJson = Box<dyn FnOnce() -> Result<Option<String>, monojog_text::Error> + Send>;

#[allow(clippy::large_enum_variant, reason = "there is one for each load")]
pub enum Files {
    Repository(Repository),
    Gguf { metadata: Arc<Config>, tensors: Arc<Tensors> },
}

impl Files {
    pub fn open(name: &str, hub: &HubSettings) -> Result<Self, Error> {
        Ok(match Location::find(name, hub)? {
            Location::Repository(repository) => Self::Repository(repository),
            Location::Gguf(parts) => {
                let Gguf { metadata, tensors } = Gguf::open(&parts)?;
                Self::Gguf { metadata: Arc::new(Config::new(GGUF, metadata)), tensors: Arc::new(tensors) }
            }
        })
    }

    pub fn config(&self) -> Result<Config, Error> {
        match self {
            Self::Repository(repository) => Ok(Config::new(CONFIG, repository.json(CONFIG)?)),
            Self::Gguf { metadata, tensors } => {
                // Factors of another type or of an absurd length stand as none, which the config refuses.
                let rope_factors = tensors.get(ROPE_FACTORS).map(|factors| match factors.format() {
                    Ok(WeightFormat::Float(format)) if factors.bytes().len() < 1 << 20 => {
                        factors.bytes().chunks_exact(format.size()).map(|bytes| format.decode(bytes)).collect()
                    }
                    _ => Vec::new(),
                });
                Ok(Config::new(GGUF, Header { metadata, shapes: tensors.shapes(), rope_factors }.config()?))
            }
        }
    }

    pub fn naming(&self, config: &Config) -> Naming {
        match (self, config.get("quantization_config")) {
            (Self::Gguf { .. }, _) => Naming::Gguf,
            (_, Some(quantisation)) if quantisation["quant_method"] == QUANT_METHOD => Naming::Plan,
            _ => Naming::Transformers,
        }
    }

    /// Whether [`tensors`](Self::tensors) needs no download.
    pub fn has_tensors(&self) -> bool {
        !matches!(self, Self::Repository(repository) if !Tensors::are_local(repository))
    }

    pub fn tensors(&self) -> Result<Arc<Tensors>, Error> {
        match self {
            Self::Repository(repository) => Ok(Arc::new(Tensors::open(repository)?)),
            Self::Gguf { tensors, .. } => Ok(Arc::clone(tensors)),
        }
    }

    /// One of the files beside the config, of which a GGUF model has none.
    pub fn text(&self, file: &str) -> Result<Option<String>, Error> {
        if let Self::Repository(repository) = self { Ok(repository.optional_text(file)?) } else { Ok(None) }
    }

    pub fn generation_config(&self) -> Result<Option<Config>, Error> {
        let Self::Repository(repository) = self else { return Ok(None) };
        Ok(repository.optional_json(GENERATION_CONFIG)?.map(|fields| Config::new(GENERATION_CONFIG, fields)))
    }

    /// With the special tokens that older models keep apart.
    pub fn tokenizer_config(&self) -> Result<Map<String, Value>, Error> {
        match self {
            Self::Repository(repository) => {
                let mut config: Map<_, _> = repository.optional_json("special_tokens_map.json")?.unwrap_or_default();
                let newer: Map<_, _> = repository.optional_json(TOKENIZER_CONFIG)?.unwrap_or_default();
                config.extend(newer.into_iter().filter(|(_, value)| !value.is_null()));
                Ok(config)
            }
            Self::Gguf { metadata, .. } => Ok(gguf::tokenizer_config(metadata.fields())),
        }
    }

    pub fn chat_template(&self) -> Result<Option<Result<ChatTemplate, monojog_text::Error>>, Error> {
        let config = self.tokenizer_config()?;
        Ok(ChatTemplate::find(self.text(TEMPLATE)?.as_deref(), &config))
    }

    pub fn tokenizer(&self) -> Result<TokenizerJson, Error> {
        if let Self::Gguf { metadata, .. } = self {
            let metadata = Arc::clone(metadata);
            return Ok(Box::new(move || gguf::tokenizer_json(metadata.fields())));
        }
        let json = self.text(TOKENIZER)?;
        Ok(Box::new(|| Ok(json)))
    }

    /// Why `file` was taken to be absent, if that was only because the Hub could not be asked.
    pub fn unchecked(&self, file: &str) -> Option<monojog_checkpoint::Error> {
        let Self::Repository(repository) = self else { return None };
        repository.unchecked().into_iter().find(|(name, _)| name == file).map(|(_, cause)| cause)
    }

    /// A warning for each such file that matters.
    pub fn warnings(&self, has_template: bool) -> impl Iterator<Item = String> {
        let files = [Some(GENERATION_CONFIG), (!has_template).then_some(TEMPLATE)].into_iter().flatten();
        files.filter_map(|file| {
            Some(format!("running without any {file} that the model may have: {}", self.unchecked(file)?))
        })
    }
}
