//! Saving a model in the form that it runs in.

use std::cell::RefCell;
use std::path::Path;

use monojog_checkpoint::{FORMAT_VERSION, NewFolder, WEIGHTS_FILE, save_weights, write_file};
use monojog_cpu::Exporter;
use monojog_models::QUANT_METHOD;
use monojog_ops::{FloatFormat, WeightFormat, WeightId};
use monojog_text::{ChatTemplate, Tokenizer};
use serde_json::{Value, json};

use crate::load::{Defaults, Opened, files, scales_of, weight_formats};
use crate::{Dtype, Error, Info, KvCache, LoadOptions};

/// Saves the model `name` to the new folder `output`, quantised as `options.quant` says or as its GGUF file is. It then
/// starts without that work, and gives the same bits. `on_progress` is told the weights done and the total.
///
/// The result describes the saved model.
pub fn convert(
    name: &str,
    output: &Path,
    options: &LoadOptions,
    on_progress: impl FnMut(usize, usize),
) -> Result<Info, Error> {
    Error::unless(options.dtype == Dtype::Auto && options.kv_cache == KvCache::Auto, || {
        "dtype and the KV cache's format are not saved; choose them when the model is run".into()
    })?;
    let (folder, opened) = (NewFolder::start(output)?, Opened::new(name, options)?);
    let nothing_to_do =
        || format!("{name} is not quantised, so there is nothing to save; choose int8 or int4 as its quant");
    Error::unless(options.quant.is_some() || opened.files.has_tensors(), nothing_to_do)?;
    let stored = opened.stored_weights()?;
    let (plan, formats) = (&stored.plan, weight_formats(&stored.plan, &stored.formats, Dtype::Auto, options.quant));
    Error::unless(formats.iter().any(|format| format.coding().is_some()), nothing_to_do)?;

    // Whatever would keep the result from loading is refused now.
    let (generation, mut warnings) = (opened.files.generation_config()?, Vec::new());
    Defaults::read(&opened.config, generation.as_ref(), &mut warnings)?;
    let tokenizer = opened.files.tokenizer()?()?;
    tokenizer.as_deref().map(Tokenizer::from_json).transpose()?;
    opened.files.unchecked(files::TOKENIZER).map_or(Ok(()), Err)?;
    let (template, tokenizer_config) = (opened.files.text(files::TEMPLATE)?, opened.files.tokenizer_config()?);
    warnings.extend(opened.files.warnings(ChatTemplate::find(template.as_deref(), &tokenizer_config).is_some()));

    let info = opened.info(plan, &opened.settings(plan, &formats), warnings)?;
    let mut config = opened.config.fields().clone();
    let saved = json!({ "quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION, "quant": info.weight_format });
    config.insert("quantization_config".into(), saved);
    if stored.untied {
        config.insert("tie_word_embeddings".into(), false.into());
    }
    let pretty = |fields| format!("{:#}\n", Value::Object(fields));
    for (file, text) in [
        (files::CONFIG, Some(pretty(config))),
        (files::GENERATION_CONFIG, generation.map(|config| pretty(config.fields().clone()))),
        (files::TOKENIZER, tokenizer),
        (files::TOKENIZER_CONFIG, (!tokenizer_config.is_empty()).then(|| pretty(tokenizer_config))),
        (files::TEMPLATE, template),
    ] {
        text.iter().try_for_each(|text| write_file(&folder.file(file), |file| file.write_all(text.as_bytes())))?;
    }

    let exporter = Exporter::new(opened.level, opened.threads, plan, &stored, &formats)?;
    let (mut weights, mut saved_formats, mut scales) =
        (plan.weights().to_vec(), formats.clone(), Vec::<Vec<u8>>::new());
    for (matrix, numbers) in plan.weights().iter().zip(&exporter.input_scales) {
        let Some(numbers) = numbers else { continue };
        weights.push(scales_of(matrix));
        saved_formats.push(WeightFormat::Float(FloatFormat::F32));
        scales.push(numbers.iter().flat_map(|number| number.to_le_bytes()).collect());
    }
    let work = RefCell::new((exporter, 0, on_progress));
    save_weights(&folder.file(WEIGHTS_FILE), &weights, &saved_formats, &|id| {
        let Some(weight) = plan.weights().get(id) else { return scales[id - formats.len()].clone() };
        let (exporter, done, on_progress) = &mut *work.borrow_mut();
        *done += weight.rows() * weight.columns();
        on_progress(*done, plan.parameters());
        exporter.export(WeightId(id))
    })?;
    folder.finish(files::CONFIG)?;
    Ok(Info { model: output.display().to_string(), ..info })
}
