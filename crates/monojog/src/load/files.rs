//! A model's config, tokenizer and template, whether each has a file or all are in a GGUF file.

use std::sync::Arc;

use monojog_checkpoint::{Gguf, HubSettings, Location, Repository, Tensors};
use monojog_models::gguf::{Header, ROPE_FACTORS};
use monojog_models::{Config, Naming, QUANT_METHOD};
use monojog_text::{ChatTemplate, TemplateSources, gguf};
use serde_json::{Map, Value};

use super::adapter::StoredAdapter;
use crate::{Error, Kind};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const TOOLS_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub const MODULES: &str = "modules.json";
const GGUF: &str = "the GGUF file";

/// Gives the text of `tokenizer.json`, on any thread.
pub type TokenizerJson = Box<dyn FnOnce() -> Result<Option<String>, monojog_text::Error> + Send>;

#[allow(clippy::large_enum_variant, reason = "there is one for each load")]
enum Base {
    Repository(Repository),
    Gguf { metadata: Arc<Config>, tensors: Arc<Tensors> },
}

pub struct Files {
    base: Base,
    /// The name that the base was found by.
    pub base_name: String,
    /// Its tokenizer and its template, if it has them, take the place of the base's.
    pub adapter: Option<StoredAdapter>,
}

impl Files {
    /// `name` may be an adapter, which then brings its base.
    pub fn open(name: &str, adapter: Option<&str>, hub: &HubSettings) -> Result<Self, Error> {
        let base = match Location::find(name, hub)? {
            Location::Repository(repository) if StoredAdapter::is_all_of(&repository) => {
                Error::unless(adapter.is_none(), || {
                    format!("{name} is itself an adapter, so it cannot take another; merge it first with convert")
                })?;
                let base = StoredAdapter::open(repository)?.base()?;
                return Self::open(&base, Some(name), hub).map_err(|cause| Error::Base {
                    adapter: name.into(),
                    base,
                    cause: cause.into(),
                });
            }
            Location::Repository(repository) => {
                let is_unfinished =
                    repository.local(crate::train::RUN_FILE).is_some() && repository.local(CONFIG).is_none();
                Error::unless(!is_unfinished, || {
                    format!(
                        "{name} holds a training run that has not finished, so it has no model yet; go on with --resume"
                    )
                })?;
                Base::Repository(repository)
            }
            Location::Gguf(parts) => {
                let Gguf { metadata, tensors } = Gguf::open(&parts)?;
                Base::Gguf { metadata: Arc::new(Config::new(GGUF, metadata)), tensors: Arc::new(tensors) }
            }
        };
        let open = |name: &str| match Location::find(name, hub)? {
            Location::Repository(repository) => StoredAdapter::open(repository),
            Location::Gguf(_) => Err(Error::Invalid(format!(
                "{name} is GGUF, but an adapter must be a folder that PEFT or Monojog saved"
            ))),
        };
        Ok(Self { base, base_name: name.into(), adapter: adapter.map(open).transpose()? })
    }

    pub fn config(&self) -> Result<Config, Error> {
        match &self.base {
            Base::Repository(repository) => Ok(Config::new(CONFIG, repository.json(CONFIG)?)),
            Base::Gguf { metadata, tensors } => {
                // Factors of another type or of an absurd length stand as none, which the config refuses.
                let rope_factors = ROPE_FACTORS.map(|name| {
                    tensors.get(name).map(|factors| {
                        (factors.bytes().len() < 1 << 20).then(|| factors.numbers()).flatten().unwrap_or_default()
                    })
                });
                Ok(Config::new(GGUF, Header { metadata, shapes: tensors.shapes(), rope_factors }.config()?))
            }
        }
    }

    pub fn naming(&self, config: &Config) -> Naming {
        match (&self.base, config.get("quantization_config")) {
            (Base::Gguf { .. }, _) => Naming::Gguf,
            (_, Some(quantisation)) if quantisation["quant_method"] == QUANT_METHOD => Naming::Plan,
            _ => Naming::Transformers,
        }
    }

    /// Whether [`tensors`](Self::tensors) needs no download.
    pub fn has_tensors(&self) -> bool {
        !matches!(&self.base, Base::Repository(repository) if !Tensors::are_local(repository))
    }

    pub fn tensors(&self) -> Result<Arc<Tensors>, Error> {
        match &self.base {
            Base::Repository(repository) => Ok(Arc::new(Tensors::open(repository)?)),
            Base::Gguf { tensors, .. } => Ok(Arc::clone(tensors)),
        }
    }

    /// One of the files beside the config, of which a GGUF model has none.
    pub fn text(&self, file: &str) -> Result<Option<String>, Error> {
        if let Some(text) = self.adapters_text(file)? {
            return Ok(Some(text));
        }
        if let Base::Repository(repository) = &self.base { Ok(repository.optional_text(file)?) } else { Ok(None) }
    }

    /// One of the base's, parsed.
    pub fn json<T: serde::de::DeserializeOwned>(&self, file: &str) -> Result<Option<T>, Error> {
        if let Base::Repository(repository) = &self.base { Ok(repository.optional_json(file)?) } else { Ok(None) }
    }

    pub fn repository(&self) -> Result<&Repository, Error> {
        if let Base::Repository(repository) = &self.base {
            Ok(repository)
        } else {
            Err(Error::Invalid(format!("{GGUF} has no other files")))
        }
    }

    fn adapters_text(&self, file: &str) -> Result<Option<String>, Error> {
        Ok(self.adapter.as_ref().map(|adapter| adapter.repository.optional_text(file)).transpose()?.flatten())
    }

    /// A template in the adapter's config comes before any of the base's.
    pub fn template(&self) -> Result<Option<TemplateSources>, Error> {
        let is_inline = self.adapters_tokenizer_config()?.contains_key("chat_template");
        let read = if is_inline || self.adapters_text(TEMPLATE)?.is_some() { Self::adapters_text } else { Self::text };
        let Some(usual) = read(self, TEMPLATE)? else { return Ok(None) };
        Ok(Some(TemplateSources { usual, for_tools: read(self, TOOLS_TEMPLATE)? }))
    }

    fn adapters_tokenizer_config(&self) -> Result<Map<String, Value>, Error> {
        self.adapter.as_ref().map_or(Ok(Map::new()), |adapter| tokenizer_config(&adapter.repository))
    }

    pub fn generation_config(&self) -> Result<Option<Config>, Error> {
        Ok(self.json(GENERATION_CONFIG)?.map(|fields| Config::new(GENERATION_CONFIG, fields)))
    }

    pub fn tokenizer_config(&self) -> Result<Map<String, Value>, Error> {
        let mut config = match &self.base {
            Base::Repository(repository) => tokenizer_config(repository)?,
            Base::Gguf { metadata, .. } => gguf::tokenizer_config(metadata.fields()),
        };
        config.extend(self.adapters_tokenizer_config()?);
        Ok(config)
    }

    pub fn chat_template(&self) -> Result<Option<Result<ChatTemplate, monojog_text::Error>>, Error> {
        let config = self.tokenizer_config()?;
        Ok(ChatTemplate::find(self.template()?, &config))
    }

    pub fn tokenizer(&self) -> Result<TokenizerJson, Error> {
        let json = self.text(TOKENIZER)?;
        if let (None, Base::Gguf { metadata, .. }) = (&json, &self.base) {
            let metadata = Arc::clone(metadata);
            return Ok(Box::new(move || gguf::tokenizer_json(metadata.fields())));
        }
        Ok(Box::new(|| Ok(json)))
    }

    /// Why `file` was taken to be absent, if that was only because the Hub could not be asked.
    pub fn unchecked(&self, file: &str) -> Option<monojog_checkpoint::Error> {
        let Base::Repository(repository) = &self.base else { return None };
        repository.unchecked().into_iter().find(|(name, _)| name == file).map(|(_, cause)| cause)
    }

    /// A warning for each such file that matters.
    pub fn warnings(&self, kind: Kind, has_template: bool) -> impl Iterator<Item = String> {
        let files = [
            (kind != Kind::Encoder).then_some(GENERATION_CONFIG),
            (kind == Kind::Decoder && !has_template).then_some(TEMPLATE),
        ]
        .into_iter()
        .flatten();
        files.filter_map(|file| {
            Some(format!("running without any {file} that the model may have: {}", self.unchecked(file)?))
        })
    }
}

/// With the special tokens that older models keep apart, which come first unless the config lists its added tokens.
fn tokenizer_config(repository: &Repository) -> Result<Map<String, Value>, Error> {
    let older: Map<_, _> = repository.optional_json("special_tokens_map.json")?.unwrap_or_default();
    let newer: Map<_, _> = repository.optional_json(TOKENIZER_CONFIG)?.unwrap_or_default();
    let in_order = if newer.contains_key("added_tokens_decoder") { [older, newer] } else { [newer, older] };
    Ok(in_order.into_iter().flatten().filter(|(_, value)| !value.is_null()).collect())
}
