//! Finding and reading a model's files, in a folder or on the Hugging Face Hub.
//!
//! The files are untrusted. Only JSON, text and safetensors are read, and nothing in them runs.

mod error;
mod hub;
mod repository;
mod tensors;

pub use error::Error;
pub use hub::HubSettings;
pub use repository::{Download, OnDownload, Repository};
pub use tensors::{Tensor, Tensors};
