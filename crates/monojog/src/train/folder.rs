//! A run's folder: what the run is, its checkpoints, and its log.
//!
//! ```text
//! training.json                    the settings, and once it is finished its summary
//! checkpoints/step-00000120/       state.json, and the weights with both moments
//! checkpoints/best-00000100/       the weights with the lowest held-out loss
//! ```
//!
//! Each checkpoint is filled under a private name and then renamed, and only then are older ones removed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use monojog_checkpoint::{NewFolder, Tensors, is_leftover, save_tensors, write_file};
use monojog_ops::{FloatFormat, Learner, Part, Weight, WeightFormat, WeightId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Step, Summary, log};
use crate::Error;
use crate::save::write_json;

/// Of `training.json` and the checkpoints beside it.
const FORMAT_VERSION: u64 = 1;
pub const RUN_FILE: &str = "training.json";
const CHECKPOINTS: &str = "checkpoints";
const STATE: &str = "state.json";
const TENSORS: &str = "state.safetensors";
const KEPT: usize = 2;

/// Each array of a checkpoint, and what its names start with.
const PARTS: [(Part, &str); 3] =
    [(Part::Weight, ""), (Part::FirstMoment, "first_moment."), (Part::SecondMoment, "second_moment.")];

#[derive(Serialize, Deserialize)]
struct RunFile {
    format_version: u64,
    settings: Map<String, Value>,
    summary: Option<Summary>,
}

/// How far a run has come. With the weights and the moments, it is all that the rest depends on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    /// The sequences that have been learned from, counted through all epochs.
    pub position: u64,
    /// Every step so far, from step 0.
    pub log: Vec<Step>,
}

impl State {
    pub fn last(&self) -> Step {
        self.log.last().copied().unwrap_or_default()
    }

    /// The step, after the start, with the lowest held-out loss.
    pub fn best(&self) -> Option<&Step> {
        let measured = self.log.iter().skip(1).filter_map(|step| Some((step, step.val_loss?)));
        measured.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(step, _)| step)
    }
}

/// The trained weights of a plan.
#[derive(Clone, Copy)]
pub struct Trained<'a> {
    pub weights: &'a [Weight],
    pub first: usize,
}

impl Trained<'_> {
    fn tensors(self, parts: usize) -> (Vec<Weight>, Vec<(Part, WeightId)>) {
        let of_part = |(part, prefix): (Part, &'static str)| {
            let named = move |(id, weight): (usize, &Weight)| {
                (Weight { name: format!("{prefix}{}", weight.name), ..weight.clone() }, (part, WeightId(id)))
            };
            self.weights.iter().enumerate().skip(self.first).map(named)
        };
        PARTS.into_iter().take(parts).flat_map(of_part).unzip()
    }
}

pub struct RunFolder {
    path: PathBuf,
    /// Held by the process that writes, so that no second one does.
    lock: Option<File>,
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let damaged =
        |error: serde_json::Error| monojog_checkpoint::Error::Damaged { path: path.into(), cause: error.to_string() };
    let fields: Value = serde_json::from_slice(&fs::read(path).map_err(Error::at(path))?).map_err(damaged)?;
    match fields["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
        Some(version) => Err(monojog_checkpoint::Error::NewerFormat { path: path.into(), version }.into()),
        None => Ok(serde_json::from_value(fields).map_err(damaged)?),
    }
}

impl RunFolder {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), lock: None }
    }

    /// Refuses a folder that holds anything but the run that is to be resumed.
    pub fn check(&self, resume: bool) -> Result<(), Error> {
        let (has_run, name) = (self.path.join(RUN_FILE).is_file(), self.path.display());
        let is_ours = |entry: &PathBuf| {
            is_leftover(entry)
                || (entry.ends_with(CHECKPOINTS) && entries(entry).iter().all(|file| file.ends_with(".lock")))
        };
        let is_free = !self.path.exists() || (self.path.is_dir() && entries(&self.path).iter().all(is_ours));
        Error::unless(is_free || (has_run && resume), || match has_run {
            true => format!("{name} holds a run already; add --resume to go on with it, or name a new or empty folder"),
            false => format!(
                "{name} exists already{}; name a new or empty folder",
                if resume { ", and holds no run to resume" } else { "" }
            ),
        })
    }

    /// Makes this process the folder's one writer, and clears away what a killed one left.
    pub fn claim(&mut self, resume: bool) -> Result<(), Error> {
        let checkpoints = self.path.join(CHECKPOINTS);
        let lock = fs::create_dir_all(&checkpoints)
            .and_then(|()| File::create(checkpoints.join(".lock")))
            .map_err(Error::at(&self.path))?;
        // Some file systems have no locks.
        let is_taken = matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
        Error::unless(!is_taken, || format!("another run is writing to {}", self.path.display()))?;
        self.lock = Some(lock);
        self.check(resume)?;
        [entries(&self.path), entries(&checkpoints)]
            .concat()
            .iter()
            .filter(|entry| is_leftover(entry))
            .try_for_each(|entry| remove(entry))
    }

    pub fn is_writer(&self) -> bool {
        self.lock.is_some()
    }

    /// Records a new run's `settings`, or checks that they are those of the run that is here. Gives that one's summary if it
    /// is finished.
    pub fn begin(&self, settings: &Map<String, Value>) -> Result<Option<Summary>, Error> {
        if !self.path.join(RUN_FILE).is_file() {
            return if self.is_writer() { self.record(settings, None) } else { Ok(()) }.map(|()| None);
        }
        let RunFile { settings: old, summary, .. } = read_json(&self.path.join(RUN_FILE))?;
        let Some((key, new)) = settings.iter().find(|(key, new)| old.get(*key) != Some(new)) else {
            return Ok(summary);
        };
        let shown = |value: Option<&Value>| {
            value
                .filter(|value| !value.is_null())
                .map_or("not given".into(), |value| format!("{:.80}", value.to_string()))
        };
        let change = match key.as_str() {
            "data" | "model" => format!("the {key} has changed since it began"),
            _ => format!("{key} was {}, and is now {}", shown(old.get(key)), shown(Some(new))),
        };
        Err(Error::Invalid(format!(
            "the run in {} cannot be resumed: {change}. Its {RUN_FILE} lists the settings",
            self.path.display()
        )))
    }

    pub fn record(&self, settings: &Map<String, Value>, summary: Option<Summary>) -> Result<(), Error> {
        let run = RunFile { format_version: FORMAT_VERSION, settings: settings.clone(), summary };
        Ok(write_file(&self.path.join(RUN_FILE), |file| writeln!(file, "{:#}", serde_json::json!(run)))?)
    }

    fn checkpoint(&self, kind: &str, step: u64) -> PathBuf {
        self.path.join(CHECKPOINTS).join(format!("{kind}-{step:08}"))
    }

    /// The steps that have a checkpoint of one kind, the latest first.
    fn steps(&self, kind: &str) -> Vec<u64> {
        let step = |entry: &PathBuf| entry.file_name()?.to_str()?.strip_prefix(kind)?.strip_prefix('-')?.parse().ok();
        let mut steps: Vec<u64> = entries(&self.path.join(CHECKPOINTS)).iter().filter_map(step).collect();
        steps.sort_unstable_by(|a, b| b.cmp(a));
        steps
    }

    pub fn last_checkpoint(&self) -> Option<u64> {
        self.steps("step").first().copied()
    }

    /// Loads the last checkpoint, if there is one.
    pub fn resume(&self, learner: &mut dyn Learner, trained: Trained<'_>) -> Result<Option<State>, Error> {
        let Some(step) = self.last_checkpoint() else { return Ok(None) };
        let folder = self.checkpoint("step", step);
        let state = load(&folder, learner, trained, PARTS.len()).and_then(|()| read_json(&folder.join(STATE)));
        state.map(Some).map_err(|error| {
            Error::Invalid(format!("{error}. Remove {} to resume from the checkpoint before it", folder.display()))
        })
    }

    pub fn save_checkpoint(&self, state: &State, learner: &dyn Learner, trained: Trained<'_>) -> Result<(), Error> {
        let folder = save(&self.checkpoint("step", state.last().step), learner, trained, PARTS.len())?;
        write_json(&folder, STATE, state)?;
        folder.finish(STATE)?;
        self.prune(state)
    }

    /// Saves the weights of the last step, which are the best so far.
    pub fn save_best(&self, state: &State, learner: &dyn Learner, trained: Trained<'_>) -> Result<(), Error> {
        save(&self.checkpoint("best", state.last().step), learner, trained, 1)?.finish(TENSORS)?;
        self.prune(state)
    }

    pub fn load_best(&self, step: u64, learner: &mut dyn Learner, trained: Trained<'_>) -> Result<(), Error> {
        load(&self.checkpoint("best", step), learner, trained, 1)
    }

    /// Removes the older checkpoints, and the best weights that neither the rest nor `state` would go back to.
    fn prune(&self, state: &State) -> Result<(), Error> {
        let steps = self.steps("step");
        steps.iter().skip(KEPT).try_for_each(|&step| remove(&self.checkpoint("step", step)))?;
        let best_by = |step: u64| {
            State {
                position: 0,
                log: state.log.iter().copied().take(step as usize + 1).filter(|step| step.val_loss.is_some()).collect(),
            }
            .best()
            .map(|best| best.step)
        };
        let needed: Vec<u64> = steps.into_iter().take(KEPT).chain([state.last().step]).filter_map(best_by).collect();
        self.steps("best")
            .into_iter()
            .filter(|step| !needed.contains(step))
            .try_for_each(|step| remove(&self.checkpoint("best", step)))
    }

    pub fn write_log(&self, state: &State) -> Result<(), Error> {
        write_file(&self.path.join("log.csv"), |file| log::write_table(&state.log, file))?;
        Ok(write_file(&self.path.join("loss.svg"), |file| file.write_all(log::plot(&state.log).as_bytes()))?)
    }
}

fn remove(path: &Path) -> Result<(), Error> {
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.map_err(Error::at(path))
}

/// Starts a folder with the first `parts` of each weight. One that a killed run got further with is replaced.
fn save(path: &Path, learner: &dyn Learner, trained: Trained<'_>, parts: usize) -> Result<NewFolder, Error> {
    let (folder, (tensors, places)) = (NewFolder::adding_to(path)?, trained.tensors(parts));
    save_tensors(&folder.file(TENSORS), &tensors, &|_| FloatFormat::F32, &|index| {
        learner.read(places[index].0, places[index].1)
    })?;
    Ok(folder)
}

fn load(folder: &Path, learner: &mut dyn Learner, trained: Trained<'_>, parts: usize) -> Result<(), Error> {
    let (path, (wanted, places)) = (folder.join(TENSORS), trained.tensors(parts));
    let tensors = Tensors::in_file(&path)?;
    for (Weight { name, shape }, (part, id)) in wanted.into_iter().zip(places) {
        let tensor = tensors
            .get(&name)
            .filter(|tensor| tensor.shape == shape && tensor.format() == Ok(WeightFormat::Float(FloatFormat::F32)));
        let tensor = tensor.ok_or_else(|| monojog_checkpoint::Error::Damaged {
            path: path.clone(),
            cause: format!("it lacks {name}"),
        })?;
        learner.write(part, id, &tensor.numbers().expect("it is f32"))?;
        tensor.release(0..tensor.bytes().len());
    }
    Ok(())
}
