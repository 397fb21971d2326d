//! Finding and reading a model's files, in a folder or on the Hugging Face Hub.
//!
//! The files are untrusted. Only JSON, text and safetensors are read, and nothing in them runs.

mod atomic;
mod error;
mod hub;
mod repository;
mod tensors;

pub use atomic::write_file;
pub use error::Error;
pub use hub::HubSettings;
pub use repository::{Download, OnDownload, Repository};
pub use tensors::{Tensor, Tensors};
