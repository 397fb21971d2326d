//! What a checkpoint's sentence-transformers files say: its length, its prompts, and the steps after the model.

use std::borrow::Cow;

use monojog_checkpoint::Tensors;
use monojog_models::gguf::POOLING_KEY;
use monojog_models::{Config, Shape};
use monojog_text::Limit;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::pooling::Mode;
use crate::Error;
use crate::load::files::{Files, MODULES};

const SETTINGS: &str = "sentence_bert_config.json";
const GENERAL: &str = "config_sentence_transformers.json";

/// The settings for the tokenizer and the template that are followed.
const LENGTHS: [&str; 2] = ["processing_kwargs.text.max_length", "tokenizer_args.model_max_length"];
const TO_BE_ANSWERED: &str = "processing_kwargs.chat_template.add_generation_prompt";

const MOST_MODULES: usize = 32;

/// In the order of their vectors: each with its name, and its flag in older files.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "pooling_mode_cls_token"),
    (Mode::Largest, "max", "pooling_mode_max_tokens"),
    (Mode::Mean, "mean", "pooling_mode_mean_tokens"),
    (Mode::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Mode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Mode::Last, "lasttoken", "pooling_mode_lasttoken"),
];

type Function = fn(f32) -> f32;

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

enum Step {
    /// `[output][input]`.
    Dense {
        matrix: Vec<f32>,
        bias: Vec<f32>,
        activation: Function,
    },
    Normalise,
    Shorten(usize),
}

pub struct Pipeline {
    pub limit: Limit,
    /// Whether texts go through the chat template, and if so whether as turns that are to be answered.
    pub turns: Option<bool>,
    lowercases: bool,
    prompts: Map<String, Value>,
    usual_prompt: Option<String>,
    pub modes: Vec<Mode>,
    pub pools_prompt: bool,
    steps: Vec<Step>,
    /// Of a vector after them.
    pub width: usize,
    /// What turns a classifier's logit into its score.
    pub score: Function,
    /// Those that it was read from.
    pub files: Vec<String>,
}

/// By its class in PyTorch.
fn function(config: &Config, key: &str) -> Result<Option<Function>, Error> {
    Ok(Some(match config.text(key)?.map(|class| class.rsplit('.').next()) {
        None => return Ok(None),
        Some(Some("Identity")) => |x| x,
        Some(Some("Tanh")) => f32::tanh,
        Some(Some("ReLU")) => |x| x.max(0.0),
        Some(Some("Sigmoid")) => sigmoid,
        Some(_) => return Err(config.problem(key, "must be Identity, Tanh, ReLU or Sigmoid").into()),
    }))
}

/// The `settings` that change what is read or given, by their dotted paths. Those that are not followed are refused.
fn flattened(settings: &Config) -> Result<Map<String, Value>, Error> {
    let keys = ["processing_kwargs", "tokenizer_args", "query_length", "document_length", "query_expansion"];
    let mut waiting: Vec<_> = keys.into_iter().filter_map(|key| Some((key.to_owned(), settings.get(key)?))).collect();
    let mut found = Map::new();
    while let Some((path, value)) = waiting.pop() {
        match value.as_object() {
            Some(fields) => waiting.extend(fields.iter().map(|(key, value)| (format!("{path}.{key}"), value))),
            None if LENGTHS.contains(&&*path) || path == TO_BE_ANSWERED => _ = found.insert(path, value.clone()),
            None => return Err(settings.problem(&path, "is not supported").into()),
        }
    }
    match settings.get("modality_config").and_then(|ways| ways["text"]["method_output_name"].as_str()) {
        None | Some("last_hidden_state" | "logits") => Ok(found),
        Some(_) => Err(settings.problem("method_output_name", "must be last_hidden_state or logits").into()),
    }
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

impl Pipeline {
    /// Without such files, a model takes the mean of its tokens, or a causal one its last.
    pub fn read(
        files: &Files,
        config: &Config,
        Shape { width, context, .. }: Shape,
        is_causal: bool,
    ) -> Result<Self, Error> {
        let modules: Vec<Module> = files.json(MODULES)?.unwrap_or_default();
        Error::unless(modules.len() <= MOST_MODULES, || format!("{MODULES} has over {MOST_MODULES} modules"))?;
        let (mut found, mut configs) = (Vec::from_iter((!modules.is_empty()).then(|| MODULES.to_owned())), Vec::new());
        for file in [SETTINGS, GENERAL] {
            let fields = if modules.is_empty() { None } else { files.json(file)? };
            found.extend(fields.is_some().then(|| file.into()));
            configs.push(Config::new(file, fields.unwrap_or_default()));
        }
        let (settings, general, own) = (&configs[0], &configs[1], config.nested("sentence_transformers")?);
        let (tokenizer, overrides) = (files.tokenizer_config()?, Config::new(SETTINGS, flattened(settings)?));
        let stated = tokenizer.get("model_max_length").and_then(Value::as_f64).filter(|&most| most >= 1.0);
        let length = overrides.size(LENGTHS[0])?.or(overrides.size(LENGTHS[1])?).or(settings.size("max_seq_length")?);
        let limit = Limit {
            tokens: length.or(stated.map(|most| most as usize)).unwrap_or(context).min(context),
            cuts_start: tokenizer.get("truncation_side").is_some_and(|side| side == "left"),
        };
        let is_turn = settings.get("modality_config").is_some_and(|ways| ways.get("message").is_some());
        let scores = [
            (Some(general), "activation_fn"),
            (own.as_ref(), "activation_fn"),
            (Some(config), "sbert_ce_default_activation_function"),
        ];
        let score = scores.into_iter().find_map(|(config, key)| function(config?, key).transpose()).transpose()?;
        let mode = match config.whole(POOLING_KEY, 0..=3)? {
            Some(2) => Mode::First,
            Some(1) => Mode::Mean,
            _ if is_causal => Mode::Last,
            _ => Mode::Mean,
        };
        let mut pipeline = Self {
            limit,
            turns: is_turn.then_some(overrides.flag(TO_BE_ANSWERED)? == Some(true)),
            lowercases: settings.flag("do_lower_case")? == Some(true),
            prompts: general.nested("prompts")?.map(|prompts| prompts.fields().clone()).unwrap_or_default(),
            usual_prompt: general.text("default_prompt_name")?.map(String::from),
            modes: vec![mode],
            pools_prompt: true,
            steps: Vec::new(),
            width,
            score: score.unwrap_or(sigmoid),
            files: found,
        };
        for (index, Module { path, class }) in modules.iter().enumerate() {
            match (index, class.strip_prefix("sentence_transformers.").and_then(|class| class.rsplit('.').next())) {
                (0, Some("Transformer")) if path.is_empty() => {}
                (1, Some("Pooling")) => pipeline.add_pooling(files, path)?,
                (2.., Some("Dense")) => pipeline.add_dense(files, path)?,
                (2.., Some("Normalize")) => pipeline.steps.push(Step::Normalise),
                _ => {
                    return Err(Error::Invalid(format!(
                        "{MODULES} has {class:.100} in place {index}; the modules must be Transformer, Pooling, and then Dense or Normalize"
                    )));
                }
            }
        }
        if let Some(width) = general.size("truncate_dim")?.filter(|&width| width < pipeline.width) {
            pipeline.steps.push(Step::Shorten(width));
            pipeline.width = width;
        }
        Ok(pipeline)
    }

    fn module_config(&mut self, files: &Files, folder: &str, name: &'static str) -> Result<Config, Error> {
        self.files.push(format!("{folder}/config.json"));
        Ok(Config::new(name, files.repository()?.json(&self.files[self.files.len() - 1])?))
    }

    fn add_pooling(&mut self, files: &Files, folder: &str) -> Result<(), Error> {
        const KEY: &str = "pooling_mode";
        let config = self.module_config(files, folder, "the pooling's config.json")?;
        let named = |name: &Value| MODES.iter().find(|(_, known, _)| name == known).map(|(mode, ..)| *mode);
        self.modes = match config.get(KEY).and_then(named) {
            Some(mode) => vec![mode],
            None => config.list(KEY, &MODES.map(|(_, name, _)| name).join(", "), named)?.unwrap_or_else(|| {
                MODES
                    .iter()
                    .filter(|(.., flag)| config.get(flag) == Some(&true.into()))
                    .map(|(mode, ..)| *mode)
                    .collect()
            }),
        };
        if !(1..=MODES.len()).contains(&self.modes.len()) {
            return Err(config.problem(KEY, "must name from one to six modes").into());
        }
        (self.pools_prompt, self.width) =
            (config.flag("include_prompt")?.unwrap_or(true), self.width * self.modes.len());
        Ok(())
    }

    fn add_dense(&mut self, files: &Files, folder: &str) -> Result<(), Error> {
        let config = self.module_config(files, folder, "the dense layer's config.json")?;
        if config.flag("use_residual")? == Some(true) {
            return Err(config.problem("use_residual", "is not supported").into());
        }
        let (file, outputs) = (format!("{folder}/model.safetensors"), config.required("out_features", Config::size)?);
        let tensors = Tensors::in_file(&files.repository()?.require(&file)?)?;
        let numbers = |name: &str, shape: &[usize]| {
            let found = tensors.get(name).filter(|tensor| tensor.shape == shape).and_then(|tensor| tensor.numbers());
            found.ok_or_else(|| Error::Invalid(format!("{file} must have {name}, of the shape {shape:?}")))
        };
        let matrix = numbers("linear.weight", &[outputs, self.width])?;
        let bias =
            if config.flag("bias")? == Some(false) { vec![0.0; outputs] } else { numbers("linear.bias", &[outputs])? };
        self.steps.push(Step::Dense {
            matrix,
            bias,
            activation: function(&config, "activation_function")?.unwrap_or(f32::tanh),
        });
        self.files.push(file);
        self.width = outputs;
        Ok(())
    }

    /// What goes before each text.
    pub fn prompt<'a>(&'a self, name: Option<&str>, own: Option<&'a str>) -> Result<&'a str, Error> {
        Error::unless(name.is_none() || own.is_none(), || "give a prompt or a prompt's name, not both".into())?;
        let Some(name) = name.or(self.usual_prompt.as_deref()).filter(|_| own.is_none()) else {
            return Ok(own.unwrap_or_default());
        };
        self.prompts.get(name).and_then(Value::as_str).ok_or_else(|| {
            let known: Vec<&String> = self.prompts.keys().collect();
            Error::Invalid(format!("the model has no prompt called {name:.80}; it has {known:?}"))
        })
    }

    /// What the tokenizer is given.
    pub fn prepare<'a>(&self, prompt: &str, text: &'a str) -> Cow<'a, str> {
        let joined: Cow<'_, str> = if prompt.is_empty() { text.into() } else { [prompt, text].concat().into() };
        if self.lowercases { joined.to_lowercase().into() } else { joined }
    }

    /// From the pooled vector to the first `width` numbers of the embedding.
    pub fn finish(&self, mut vector: Vec<f32>, width: usize, normalises: bool) -> Vec<f32> {
        for step in &self.steps {
            match step {
                Step::Normalise => normalise(&mut vector),
                Step::Shorten(width) => vector.truncate(*width),
                Step::Dense { matrix, bias, activation } => {
                    vector = matrix
                        .chunks(vector.len())
                        .zip(bias)
                        .map(|(row, bias)| activation(dot(row, &vector) + bias))
                        .collect();
                }
            }
        }
        let ends_normalised = matches!(self.steps.last(), Some(Step::Normalise));
        if if ends_normalised { width < vector.len() } else { normalises } {
            normalise(&mut vector[..width]);
        }
        vector.truncate(width);
        vector
    }
}

/// As sums side by side, which the compiler does with vectors.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<16>(), right.as_chunks::<16>());
    let sums = left
        .iter()
        .zip(right)
        .fold([0.0; 16], |sums, (a, b)| std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]));
    left_rest.iter().zip(right_rest).map(|(a, b)| a * b).chain(sums).sum()
}

fn normalise(vector: &mut [f32]) {
    let length = dot(vector, vector).sqrt().max(1e-12);
    vector.iter_mut().for_each(|number| *number /= length);
}
