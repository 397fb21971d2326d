//! Timing a model through the calls that users make.

use std::time::Instant;

use monojog_cpu::{Level, measure_ceilings};
use monojog_ops::{FloatFormat, Heads, Traffic};

use crate::infer::MOST_SEQUENCES;
use crate::load::Hardware;
use crate::{Ceilings, Device, Dtype, Error, GenerateOptions, LoadOptions, Model, Stream};

const MOST_TIMED_TOKENS: usize = 1 << 18;

/// What to time.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The tokens in each stream's prompt.
    pub prompt: usize,
    /// The tokens that each stream decodes after its first.
    pub generate: usize,
    /// The requests that run at once.
    pub streams: usize,
}

/// Rates by the wall clock, over all streams.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// Prompt tokens per second, until every stream has its first token.
    pub prefill_tokens_per_s: f64,
    /// Generated tokens per second from then on; 0 if there were none.
    pub decode_tokens_per_s: f64,
    /// What each of those steps asked of a GPU.
    pub decode_traffic: Option<Traffic>,
}

/// Causal attention alone, on a GPU.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct AttentionSpeed {
    /// The GPU and its interface.
    pub device: String,
    /// The query heads, each with its own keys and values.
    pub heads: usize,
    /// The numbers in one.
    pub head_size: usize,
    /// In the one sequence.
    pub tokens: usize,
    /// That of the inputs.
    pub format: String,
    /// Of both products, on the half of the scores that is seen.
    pub ops_per_s: f64,
}

impl Model {
    /// Times one run of greedy generation on fresh random prompts, which share no prefix with earlier ones.
    /// Speculation is off.
    pub fn bench(&self, Workload { prompt, generate, streams }: Workload) -> Result<Speed, Error> {
        Error::unless((1..=MOST_SEQUENCES).contains(&streams), || {
            format!("streams must be from 1 to {MOST_SEQUENCES}")
        })?;
        let context = self.info.context;
        Error::unless(prompt.saturating_add(generate) < context, || {
            format!(
                "a prompt of {prompt} tokens, its first token and {generate} more do not fit the context of {context}"
            )
        })?;
        let options = GenerateOptions {
            temperature: Some(0.0),
            ignore_eos: true,
            stop: Some(Vec::new()),
            no_speculation: true,
            num_beams: Some(1),
            max_tokens: Some(usize::MAX),
            ..Default::default()
        };
        let random_prompt = |_| (0..prompt).map(|_| fastrand::u32(..self.info.vocabulary as u32)).collect();
        let prompts: Vec<Vec<u32>> = (0..streams).map(random_prompt).collect();

        self.engine.scheduler.lock().prepare_for_timing();
        let start = Instant::now();
        let mut streams: Vec<Stream> =
            prompts.iter().map(|ids| self.stream(ids, &options)).collect::<Result<_, _>>()?;
        let count = streams.len();
        // Requests are served in order, so the last is the last to start decoding.
        streams[count - 1].next().transpose()?;
        let prefill = start.elapsed();

        let generated = |streams: &mut [Stream]| streams.iter_mut().map(Stream::skip_ready).sum::<Result<usize, _>>();
        generated(&mut streams)?;
        let traffic = || self.engine.scheduler.lock().traffic();
        let (before, start) = (traffic(), Instant::now());
        let last = streams[count - 1].by_ref().take(generate).try_fold(0, |tokens, piece| piece.map(|_| tokens + 1))?;
        let decode = start.elapsed();
        Ok(Speed {
            decode_traffic: traffic().zip(before).map(|(after, before)| after.per_step(before, last)),
            prefill_tokens_per_s: (count * prompt) as f64 / prefill.as_secs_f64(),
            decode_tokens_per_s: (last + generated(&mut streams)?) as f64 / decode.as_secs_f64().max(f64::MIN_POSITIVE),
        })
    }
}

impl LoadOptions {
    /// Measures the memory bandwidth and multiply-add rates that a model loaded with these options is bound by.
    pub fn measure_ceilings(&self) -> Result<Ceilings, Error> {
        Error::unless(self.device == Device::Cpu, || "ceilings are measured only for the device cpu".into())?;
        Ok(measure_ceilings(Level::detect()?, self.checked_threads()?)?)
    }

    /// Times a GPU's attention over so many `tokens`, with 16 heads of 128, in bf16 unless `dtype` is f32.
    pub fn measure_attention(&self, tokens: usize) -> Result<AttentionSpeed, Error> {
        let (hardware, heads) = (Hardware::new(self)?, Heads { query: 16, kv: 16, size: 128 });
        let gpu =
            hardware.gpu.ok_or_else(|| Error::Invalid("attention alone is timed only on the device gpu".into()))?;
        Error::unless((1..=MOST_TIMED_TOKENS).contains(&tokens), || {
            format!("attention is timed on 1 to {MOST_TIMED_TOKENS} tokens")
        })?;
        let format = if self.dtype == Dtype::F32 { FloatFormat::F32 } else { FloatFormat::Bf16 };
        let ops_per_s = 2.0 * (heads.query * heads.size) as f64 * (tokens as f64).powi(2)
            / gpu.time_attention(heads, tokens, format)?;
        Ok(AttentionSpeed {
            device: hardware.name,
            heads: heads.query,
            head_size: heads.size,
            tokens,
            format: format.to_string(),
            ops_per_s,
        })
    }
}
