//! Writing a model's folder as transformers has it.

use std::collections::BTreeMap;
use std::io;

use monojog_checkpoint::{NewFolder, WEIGHTS_FILE, save_tensors, write_file};
use monojog_models::{Binding, Config, Family, text_half};
use monojog_ops::{FloatFormat, Weight, WeightId};
use monojog_text::{ChatTemplate, TemplateSources, Tokenizer};
use serde_json::{Map, Value};

use crate::load::{Defaults, Opened, StoredWeights, files};
use crate::{Error, Kind};

/// What a model's folder holds beside its weights.
#[derive(Clone)]
pub struct Description {
    pub config: Map<String, Value>,
    pub generation: Option<Map<String, Value>>,
    pub tokenizer: Option<String>,
    pub tokenizer_config: Map<String, Value>,
    pub template: Option<TemplateSources>,
}

impl Description {
    /// That of an open model, with these `weights`, and its tokenizer. Whatever would keep a copy from
    /// loading is refused now.
    pub fn of(
        opened: &Opened<'_>,
        weights: &StoredWeights,
        warnings: &mut Vec<String>,
    ) -> Result<(Self, Option<Tokenizer>), Error> {
        let (generation, kind) = (opened.files.generation_config()?, Kind::of(&weights.plan));
        Defaults::read(&opened.config, generation.as_ref(), kind, warnings)?;
        let mut description = Self {
            config: opened.config.fields().clone(),
            generation: generation.as_ref().map(Config::fields).cloned(),
            tokenizer: opened.files.tokenizer()?()?,
            tokenizer_config: opened.files.tokenizer_config()?,
            template: opened.files.template()?,
        };
        let tokenizer = description.tokenizer.as_deref().map(Tokenizer::from_json).transpose()?;
        opened.files.unchecked(files::TOKENIZER).map_or(Ok(()), Err)?;
        warnings.extend(opened.files.warnings(kind, description.chat_template().is_some()));
        description.config.shift_remove("quantization_config");
        if weights.untied && kind != Kind::EncoderDecoder {
            description.config.insert("tie_word_embeddings".into(), false.into());
        }
        Ok((description, tokenizer))
    }

    pub fn chat_template(&self) -> Option<Result<ChatTemplate, monojog_text::Error>> {
        ChatTemplate::find(self.template.clone(), &self.tokenizer_config)
    }

    pub fn write(&self, folder: &NewFolder) -> Result<(), Error> {
        write_json(folder, files::CONFIG, &self.config)?;
        self.generation.iter().try_for_each(|fields| write_json(folder, files::GENERATION_CONFIG, fields))?;
        self.write_text_files(folder)
    }

    /// The tokenizer and the template alone.
    pub fn write_text_files(&self, folder: &NewFolder) -> Result<(), Error> {
        if !self.tokenizer_config.is_empty() {
            write_json(folder, files::TOKENIZER_CONFIG, &self.tokenizer_config)?;
        }
        let template = self.template.as_ref();
        let texts = [
            (files::TOKENIZER, self.tokenizer.as_ref()),
            (files::TEMPLATE, template.map(|template| &template.usual)),
            (files::TOOLS_TEMPLATE, template.and_then(|template| template.for_tools.as_ref())),
        ];
        for (file, text) in texts {
            text.iter().try_for_each(|text| folder.write(file, text.as_bytes()))?;
        }
        Ok(())
    }

    /// Also writes `weights`, as `family` stores them: matrices in `format`, and vectors in f32.
    pub fn write_with(
        mut self,
        folder: &NewFolder,
        (family, weights): (&dyn Family, &[Weight]),
        format: FloatFormat,
        numbers: &dyn Fn(WeightId) -> io::Result<Vec<f32>>,
    ) -> Result<(), Error> {
        let mut grouped: BTreeMap<String, Vec<(WeightId, Binding)>> = BTreeMap::new();
        for (id, binding) in weights.iter().map(|weight| family.binding(weight)).enumerate() {
            grouped.entry(binding.tensor.clone()).or_default().push((WeightId(id), binding));
        }
        let (tensors, parts): (Vec<_>, Vec<_>) =
            grouped.into_iter().map(|(name, parts)| (Weight { name, shape: parts[0].1.shape.clone() }, parts)).unzip();
        let format_of = |tensor: &Weight| if tensor.is_matrix() { format } else { FloatFormat::F32 };
        save_tensors(&folder.file(WEIGHTS_FILE), &tensors, &format_of, &|index| {
            let mut tensor = vec![0.0; tensors[index].shape.iter().product()];
            for (id, binding) in &parts[index] {
                binding.place(&weights[id.0], &numbers(*id)?, &mut tensor);
            }
            Ok(tensor)
        })?;
        let name = match format {
            FloatFormat::F32 => "float32",
            FloatFormat::F16 => "float16",
            FloatFormat::Bf16 => "bfloat16",
        };
        self.config = text_half(&Config::new(files::CONFIG, self.config))?.fields().clone();
        self.config.shift_remove("torch_dtype");
        self.config.insert("dtype".into(), name.into());
        self.write(folder)
    }
}

pub fn write_json(folder: &NewFolder, file: &str, value: &impl serde::Serialize) -> Result<(), Error> {
    Ok(write_file(&folder.file(file), |file| {
        serde_json::to_writer_pretty(&mut *file, value).map_err(Into::into).and_then(|()| writeln!(file))
    })?)
}
