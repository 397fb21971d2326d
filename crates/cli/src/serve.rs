//! `monojog serve`.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use monojog::{DEFAULT_MODEL, Info, LoadOptions};
use monojog_server::{ServeOptions, Served, Server};

use crate::generation::SamplingArguments;
use crate::model::{self, LoadArguments};
use crate::terminal;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// A model or an adapter's folder, and the name that requests know it by; may be repeated
    #[arg(short, long, value_name = "[NAME=]MODEL", default_value = DEFAULT_MODEL)]
    model: Vec<String>,
    /// Any other address needs --api-key or --no-api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// What requests must give as their bearer token. The variable keeps it out of the list of processes
    #[arg(long, env = "MONOJOG_API_KEY", hide_env_values = true, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// Let anyone in who can reach the address
    #[arg(long)]
    no_api_key: bool,
    /// Let web pages of this origin call the server; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Answer to this name too, where there is no key; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The most replies that may be running or waiting
    #[arg(long, value_name = "N", default_value_t = ServeOptions::default().queue)]
    queue: usize,
    /// The memory for the KV caches of all models, such as 4GB [default: 80% of what is free]
    #[arg(long, value_name = "SIZE")]
    cache_memory: Option<ByteSize>,
    /// Also keep prefixes in this folder, so that they outlast a restart
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the folder may hold [default: 10GB]
    #[arg(long, value_name = "SIZE", requires = "cache_dir")]
    cache_dir_size: Option<ByteSize>,
    #[command(flatten)]
    sampling: SamplingArguments,
    #[command(flatten)]
    load: LoadArguments,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let (count, usual) = (arguments.model.len(), arguments.load.options());
    ensure!(
        count == 1 || usual.adapter.is_none(),
        "--adapter goes with one model; give each adapter's folder as a model, with -m NAME=DIR"
    );
    let server = Server::bind(ServeOptions {
        host: arguments.host.clone(),
        port: arguments.port,
        api_key: arguments.api_key.clone(),
        no_api_key: arguments.no_api_key,
        allowed_origins: arguments.allow_origin.clone(),
        allowed_hosts: arguments.allow_host.clone(),
        queue: arguments.queue,
        defaults: arguments.sampling.options(),
    })?;
    let options = LoadOptions {
        cache_memory: arguments.cache_memory.map(|size| usize::try_from(size.as_u64()).unwrap_or(usize::MAX) / count),
        served_models: Some(count),
        cache_dir: arguments.cache_dir.clone(),
        cache_dir_size: arguments.cache_dir_size.map_or(usual.cache_dir_size, |size| size.as_u64()),
        ..usual
    };
    let named = |given| -> (Option<&str>, &str) {
        let split = str::split_once(given, '=').filter(|(name, _)| !name.is_empty() && !Path::new(given).exists());
        split.map_or((None, given), |(name, model)| (Some(name), model))
    };
    let given: Vec<_> = arguments.model.iter().map(|given| named(given)).collect();
    let later = given[1..]
        .iter()
        .map(|(_, model)| Ok(Info::read(model, &options)?.weight_bytes))
        .collect::<Result<Vec<_>>>()?;
    let load = |(index, &(name, model)): (usize, &(Option<&str>, &str))| {
        let options = LoadOptions { other_weights: later[index..].iter().sum(), ..options.clone() };
        Ok(Served { name: name.map(String::from), model: model::load(model, &options)? })
    };
    let models = given.iter().enumerate().map(load).collect::<Result<_>>()?;
    let interrupted = terminal::catch_interrupts(true)?;
    terminal::note(&format!("Listening on http://{}, with the API under /v1 and a chat page at /", server.address()?));
    Ok(server.run(models, terminal::note, || interrupted.load(Relaxed))?)
}
