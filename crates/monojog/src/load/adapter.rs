//! LoRA adapters as PEFT stores them.

use std::collections::{BTreeSet, HashMap};

use monojog_checkpoint::{Repository, Tensors};
use monojog_models::{Config, Family, Naming};
use monojog_ops::{NewAdapter, Plan, Weight, WeightId};
use regex::Regex;
use serde_json::Value;

use crate::Error;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const BASE_KEY: &str = "base_model_name_or_path";

/// The options that are read, or that change nothing once an adapter is trained. Any other must be off.
const KNOWN_OPTIONS: [&str; 23] = [
    "alpha_pattern",
    "auto_mapping",
    BASE_KEY,
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "task_type",
];
const RSLORA: &str = "use_rslora";

/// A linear layer as transformers has it. Several matrices of a plan can be parts of one.
pub struct Module {
    pub name: String,
    /// All of its outputs, and those of the part.
    pub outputs: usize,
    pub part: Vec<usize>,
    /// Whether it is stored as `[inputs, outputs]`.
    pub is_transposed: bool,
}

impl Module {
    pub fn of(family: &dyn Family, matrix: &Weight) -> Self {
        let binding = family.binding(matrix);
        let is_transposed = binding.strides[1] != 1;
        let first = binding.offset / binding.strides[0];
        Self {
            name: family.module(binding.tensor.strip_suffix(".weight").unwrap_or(&binding.tensor)),
            outputs: binding.shape[usize::from(is_transposed)],
            part: (0..matrix.rows()).map(|output| first + binding.stored_output(output)).collect(),
            is_transposed,
        }
    }

    /// The names of the two halves of an adapter on the module called `name`.
    pub fn tensors(name: &str) -> [String; 2] {
        ["A", "B"].map(|half| format!("base_model.model.{name}.lora_{half}.weight"))
    }
}

/// An adapter whose options have been checked.
pub struct StoredAdapter {
    pub repository: Repository,
    pub config: Config,
    /// Each pattern of modules with its alpha, and last the one that all match.
    alphas: Vec<(Regex, f64)>,
}

impl StoredAdapter {
    /// Whether `repository` holds an adapter and no model.
    pub fn is_all_of(repository: &Repository) -> bool {
        !Tensors::are_local(repository)
            && matches!(repository.fetch(ADAPTER_CONFIG), Ok(Some(_)))
            && !Tensors::exist(repository)
    }

    pub fn open(repository: Repository) -> Result<Self, Error> {
        let config = Config::new(ADAPTER_CONFIG, repository.json(ADAPTER_CONFIG)?);
        let is_on = |value: &Value| !matches!(value.to_string().as_str(), "null" | "false" | "[]" | "{}");
        let is_supported = |key: &str, value: &Value| match (key, value.as_str()) {
            ("peft_type", kind) => kind == Some("LORA"),
            ("bias", Some(biases)) => biases == "none",
            // The others change the base's own weights.
            ("init_lora_weights", Some(start)) => ["gaussian", "eva", "orthogonal"].contains(&start),
            _ => KNOWN_OPTIONS.contains(&key) || key == RSLORA || !is_on(value),
        };
        if let Some((key, value)) = config.fields().iter().find(|(key, value)| !is_supported(key, value)) {
            let problem = format!(
                "is {:.80}, which is not supported; merge the adapter with PEFT's merge_and_unload",
                value.to_string()
            );
            return Err(config.problem(&format!("{key:.80}"), problem).into());
        }
        let mut alphas = Vec::new();
        if let Some(patterns) = config.nested("alpha_pattern")? {
            for pattern in patterns.fields().keys() {
                let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"))
                    .map_err(|_| patterns.problem(pattern, "is not a pattern that can be read"))?;
                alphas.push((regex, patterns.required(pattern, Config::number)?));
            }
        }
        alphas.push((Regex::new("").expect("the pattern is valid"), config.number("lora_alpha")?.unwrap_or(8.0)));
        Ok(Self { repository, config, alphas })
    }

    /// The model that it was trained on.
    pub fn base(&self) -> Result<String, Error> {
        let unnamed =
            || self.config.problem(BASE_KEY, "is missing; name the base as the model, and this folder as its adapter");
        let name = self.config.text(BASE_KEY)?.filter(|name| !name.is_empty()).ok_or_else(unnamed)?;
        Ok(self.config.text("revision")?.map_or_else(|| name.into(), |revision| format!("{name}@{revision}")))
    }

    /// `base` with the adapters, and the numbers of their weights.
    pub fn attach(&self, family: &dyn Family, base: &Plan) -> Result<(Plan, Vec<Vec<f32>>), Error> {
        if self.repository.local(ADAPTER_WEIGHTS).is_none() && self.repository.has("adapter_model.bin") {
            return Err(self
                .unfit("it has only pickled (.bin) weights, which are never opened; save it again with PEFT".into()));
        }
        let tensors = Tensors::in_file(&self.repository.require(ADAPTER_WEIGHTS)?)?;
        let (is_stabilised, mut found) = (self.config.flag(RSLORA)? == Some(true), HashMap::new());
        let plan = base.with_adapters(|id| {
            // An output layer that is the embedding table has no module of its own.
            let module = Module::of(family, &base.weights()[id.0]);
            let names = Naming::Transformers.names(family, &family.binding(&base.weights()[id.0]).tensor);
            let name = names
                .iter()
                .filter_map(|name| name.strip_suffix(".weight"))
                .find(|name| tensors.get(&Module::tensors(name)[0]).is_some())?
                .to_owned();
            let rank = tensors.get(&Module::tensors(&name)[0])?.shape.first().copied().filter(|&rank| rank > 0)?;
            let alpha = self.alphas.iter().find(|(pattern, _)| pattern.is_match(&name))?.1;
            let scale = alpha / if is_stabilised { (rank as f64).sqrt() } else { rank as f64 };
            found.insert(id.0, Module { name: name.clone(), ..module });
            Some(NewAdapter { module: name, rank, scale: scale as f32 })
        });

        let (first, mut used) = (base.weights().len(), BTreeSet::new());
        let mut numbers = vec![Vec::new(); plan.weights().len() - first];
        for (WeightId(matrix), adapter) in plan.adapters() {
            let (module, down) = (&found[&matrix], &plan.weights()[adapter.down.0]);
            let ([down_name, up_name], rank) = (Module::tensors(&module.name), down.rows());
            numbers[adapter.down.0 - first] = self.rows(&tensors, &down_name, [rank, down.columns()], 0..rank)?;
            numbers[adapter.up.0 - first] =
                self.rows(&tensors, &up_name, [module.outputs, rank], module.part.iter().copied())?;
            used.extend([down_name, up_name]);
        }
        match tensors.shapes().into_keys().find(|name| !used.contains(*name) && !family.is_spare(name)) {
            Some(name) => {
                Err(self.unfit(format!("it holds {name:?}, which belongs to none of the model's linear layers")))
            }
            None if used.is_empty() => Err(self.unfit("it holds no weights".into())),
            None => Ok((plan, numbers)),
        }
    }

    fn rows(
        &self,
        tensors: &Tensors,
        name: &str,
        shape: [usize; 2],
        rows: impl Iterator<Item = usize>,
    ) -> Result<Vec<f32>, Error> {
        let tensor = tensors.get(name).ok_or_else(|| self.unfit(format!("it lacks {name}")))?;
        if tensor.shape != shape {
            return Err(self.unfit(format!("{name} has the shape {:?}, but this model needs {shape:?}", tensor.shape)));
        }
        let numbers = tensor.numbers().ok_or_else(|| self.unfit(format!("{name} is not F32, F16 or BF16")))?;
        Ok(rows.flat_map(|row| &numbers[row * shape[1]..][..shape[1]]).copied().collect())
    }

    fn unfit(&self, cause: String) -> Error {
        Error::Invalid(format!("the adapter {} cannot be used: {cause}", self.repository.name()))
    }
}
