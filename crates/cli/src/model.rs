//! The flags that choose a model.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use clap::Args;
use monojog::{DEFAULT_MODEL, Device, Dtype, Info, KvCache, LoadOptions, Model, Quant};

use crate::terminal;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArguments {
    /// A Hugging Face id (owner/name[@revision]), a folder (an adapter's brings its base), a GGUF file, or owner/name:QUANT for a GGUF on the Hub
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: String,
    #[command(flatten)]
    load: LoadArguments,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct LoadArguments {
    /// A LoRA adapter that `monojog train` or PEFT saved
    #[arg(long, value_name = "DIR")]
    adapter: Option<String>,
    /// What computes: cpu, gpu, or gpu:N for one that `monojog info` lists
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Arithmetic and KV cache: auto (keeps the stored weights exactly), f32 or bf16
    #[arg(long, default_value = "auto")]
    dtype: Dtype,
    /// Quantise the weights while loading: int8 or int4
    #[arg(long)]
    quant: Option<Quant>,
    /// The KV cache: auto (as --dtype says) or int8
    #[arg(long, default_value = "auto", value_name = "FORMAT")]
    kv_cache: KvCache,
    /// Threads [default: the physical cores that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl LoadArguments {
    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions {
            adapter: self.adapter.clone(),
            device: self.device,
            dtype: self.dtype,
            quant: self.quant,
            kv_cache: self.kv_cache,
            threads: self.threads,
            ..Default::default()
        };
        options.hub.on_download = Some(terminal::download_progress());
        options
    }
}

impl ModelArguments {
    /// Whether any of them differs from its default.
    pub fn is_given(&self) -> bool {
        let LoadArguments { device, dtype, kv_cache, threads, .. } = &self.load;
        self.names_weights()
            || *device != Device::Cpu
            || *dtype != Dtype::Auto
            || *kv_cache != KvCache::Auto
            || threads.is_some()
    }

    /// Whether any of them says which weights to run.
    pub fn names_weights(&self) -> bool {
        self.model != DEFAULT_MODEL || self.load.adapter.is_some() || self.load.quant.is_some()
    }

    pub fn options(&self) -> LoadOptions {
        self.load.options()
    }

    /// The model is left for the system to free, since freeing a large vocabulary takes a third as long as loading it.
    pub fn load(&self, start_early: bool) -> Result<ManuallyDrop<Model>> {
        load(&self.model, &LoadOptions { start_early, ..self.options() }).map(ManuallyDrop::new)
    }

    /// Another model, as exactly as it is stored.
    pub fn load_reference(&self, name: &str) -> Result<Model> {
        let model = load(
            name,
            &LoadOptions { adapter: None, dtype: Dtype::F32, quant: None, kv_cache: KvCache::Auto, ..self.options() },
        )?;
        if model.info().weight_format.parse::<Quant>().is_ok() {
            terminal::note(&format!(
                "warning: the reference is itself {}; to see what that costs, name its source",
                model.info().weight_format
            ));
        }
        Ok(model)
    }

    pub fn convert(&self, output: &Path) -> Result<Info> {
        // Stopping in good order removes what has been written.
        let (interrupted, mut options) = (terminal::catch_interrupts(true)?, self.options());
        let proceed =
            move || if interrupted.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        let (show, downloads_proceed) = (terminal::download_progress(), proceed.clone());
        options.hub.on_download = Some(Arc::new(move |download| {
            show(download)?;
            downloads_proceed()
        }));
        let converted = terminal::with_progress(|progress| {
            monojog::convert(&self.model, output, &options, |done, total| {
                progress(done, total);
                proceed()
            })
        });
        Ok(converted.inspect(warn)?)
    }

    pub fn describe(&self) -> Result<Info> {
        Ok(Info::read(&self.model, &self.options()).inspect(warn)?)
    }
}

pub fn load(name: &str, options: &LoadOptions) -> Result<Model> {
    Ok(Model::load(name, options).inspect(|model| warn(model.info()))?)
}

fn warn(info: &Info) {
    terminal::warn(&info.warnings);
}
