//! The flags that choose a model.

use anyhow::Result;
use clap::Args;
use monojog::{DEFAULT_MODEL, Dtype, Info, LoadOptions, Model};

use crate::terminal;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArguments {
    /// A Hugging Face id (owner/name[@revision]) or a folder
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: String,
    /// Arithmetic and KV cache: auto (keeps the stored weights exactly), f32 or bf16
    #[arg(long, default_value = "auto")]
    dtype: Dtype,
    /// Threads [default: the physical cores that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl ModelArguments {
    /// Whether any of them differs from its default.
    pub fn is_given(&self) -> bool {
        self.model != DEFAULT_MODEL || self.dtype != Dtype::Auto || self.threads.is_some()
    }

    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions { dtype: self.dtype, threads: self.threads, ..Default::default() };
        options.hub.on_download = Some(terminal::download_progress());
        options
    }

    pub fn load(&self, start_early: bool) -> Result<Model> {
        let options = LoadOptions { start_early, ..self.options() };
        Ok(Model::load(&self.model, &options).inspect(|model| warn(model.info()))?)
    }

    pub fn describe(&self) -> Result<Info> {
        Ok(Info::read(&self.model, &self.options()).inspect(warn)?)
    }
}

fn warn(info: &Info) {
    info.warnings.iter().for_each(|warning| terminal::note(&format!("warning: {warning}")));
}
