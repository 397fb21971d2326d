//! Saving a model in the form that it runs in: quantised, or with its adapter merged.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use monojog_checkpoint::{FORMAT_VERSION, NewFolder, WEIGHTS_FILE, save_weights};
use monojog_cpu::Merged;
use monojog_models::QUANT_METHOD;
use monojog_ops::{Export, FloatFormat, WeightFormat, WeightId, WeightSource};
use serde_json::json;

use crate::load::{Opened, files, scales_of, weight_formats};
use crate::save::Description;
use crate::{Device, Dtype, Error, Info, KvCache, LoadOptions};

/// Saves the model `name` to the new folder `output`, with any adapter merged, and quantised as `options.quant` says or as
/// its GGUF file is. It then starts without that work. `on_progress` is told the weights done and the total, and can stop it.
///
/// A merged model that is not quantised has its base's number format, unless `options.dtype` names one. The result
/// describes the saved model.
pub fn convert(
    name: &str,
    output: &Path,
    options: &LoadOptions,
    on_progress: impl FnMut(usize, usize) -> ControlFlow<()>,
) -> Result<Info, Error> {
    Error::unless(options.device == Device::Cpu, || {
        "the processor converts, and what it saves runs on any device".into()
    })?;
    let (folder, opened) = (NewFolder::start(output)?, Opened::new(name, options)?);
    let merges = opened.files.adapter.is_some();
    let stays_plain = merges && options.quant.is_none();
    Error::unless((stays_plain || options.dtype == Dtype::Auto) && options.kv_cache == KvCache::Auto, || {
        "dtype and the KV cache's format are not saved; choose them when the model is run".into()
    })?;
    let nothing_to_do = || {
        format!(
            "{name} is not quantised, so there is nothing to save; choose int8 or int4 as its quant, or give an adapter to merge"
        )
    };
    Error::unless(merges || options.quant.is_some() || opened.files.has_tensors(), nothing_to_do)?;
    let (stored, mut warnings) = (opened.stored_weights()?, Vec::new());
    let (mut description, _) = Description::of(&opened, &stored, &mut warnings)?;

    let (plan, merged) =
        (&stored.plan.without_adapters(), Merged { level: opened.hardware.level, plan: &stored.plan, source: &stored });
    let float = match (options.dtype, stored.formats[0]) {
        (Dtype::F32, _) => FloatFormat::F32,
        (Dtype::Auto, WeightFormat::Float(format)) => format,
        _ => FloatFormat::Bf16,
    };
    let plain = plan
        .weights()
        .iter()
        .map(|weight| WeightFormat::Float(if weight.is_matrix() { float } else { FloatFormat::F32 }));
    let (source, formats): (&dyn WeightSource, _) =
        if merges { (&merged, plain.collect()) } else { (&stored, stored.formats.clone()) };
    let formats = weight_formats(plan, &formats, Dtype::Auto, options.quant);
    Error::unless(merges || formats.iter().any(|format| format.coding().is_some()), nothing_to_do)?;
    let info = Info {
        model: output.display().to_string(),
        adapter: None,
        ..opened.info(plan, &opened.settings(plan, &formats), warnings)?
    };

    for file in opened.pipeline(plan)?.files {
        folder.copy(&opened.files.repository()?.require(&file)?, &file)?;
    }

    let (progress, is_stopped) = (RefCell::new((0, on_progress)), Cell::new(false));
    let count = |id: usize| {
        let (done, on_progress) = &mut *progress.borrow_mut();
        *done += plan.weights()[id].rows() * plan.weights()[id].columns();
        is_stopped.set(on_progress(*done, plan.parameters()).is_break());
        if is_stopped.get() { Err(io::Error::from(io::ErrorKind::Interrupted)) } else { Ok(()) }
    };
    let written = if stays_plain {
        description
            .write_with(&folder, (&*opened.family, plan.weights()), float, &|id| count(id.0).map(|()| merged.whole(id)))
    } else {
        let exporter = opened.hardware.exporter(plan, source, &formats)?;
        let (mut weights, mut saved_formats, mut scales) =
            (plan.weights().to_vec(), formats.clone(), Vec::<Vec<u8>>::new());
        for (id, matrix) in plan.weights().iter().enumerate() {
            let Some(numbers) = exporter.input_scales(WeightId(id)) else { continue };
            weights.push(scales_of(matrix));
            saved_formats.push(WeightFormat::Float(FloatFormat::F32));
            scales.push(numbers.iter().flat_map(|number| number.to_le_bytes()).collect());
        }
        let exporter = RefCell::new(exporter);
        let bytes = |id: usize| match id.checked_sub(formats.len()) {
            Some(index) => Ok(scales[index].clone()),
            None => count(id).map(|()| exporter.borrow_mut().bytes(WeightId(id))),
        };
        let saved =
            json!({ "quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION, "quant": info.weight_format });
        description.config.insert("quantization_config".into(), saved);
        description.write(&folder)?;
        save_weights(&folder.file(WEIGHTS_FILE), &weights, &saved_formats, &bytes).map_err(Error::from)
    };
    written.map_err(|error| if is_stopped.get() { Error::Interrupted } else { error })?;
    folder.finish(files::CONFIG)?;
    Ok(info)
}
