//! Results go to standard output, and everything else to standard error.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow::Continue;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use monojog::{Download, OnDownload};
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Smaller downloads are over before anyone could read about them.
const REPORTED_BYTES: u64 = 1_000_000;

/// `text` with control characters spelled out, so that a model or its files cannot drive the terminal.
pub fn harmless(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '\r' => {}
            '\n' | '\t' => shown.push(character),
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// Writes part of the result now.
pub fn print(text: &str) -> Result<()> {
    if io::stdout().is_terminal() { print_styled(&harmless(text)) } else { print_styled(text) }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    let written = serde_json::to_writer(&mut out, value).map_err(io::Error::from).and_then(|()| writeln!(out));
    written.and_then(|()| out.flush()).context("cannot write the output")
}

/// Writes text as it is. On a terminal, any escape codes in it must be our own.
pub fn print_styled(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).context("cannot write the output")
}

/// Refuses, before the work, a result that has no folder to go in.
pub fn check_folder(path: &Path) -> Result<()> {
    let missing = path.parent().filter(|folder| *folder != "" && !folder.is_dir());
    missing.map_or(Ok(()), |folder| {
        Err(anyhow!("cannot write {}: there is no folder {}", path.display(), folder.display()))
    })
}

/// Saves a page or a picture, and says so.
pub fn save(path: &Path, text: &str) -> Result<()> {
    monojog::write_file(path, |file| file.write_all(text.as_bytes()))?;
    note(&format!("Wrote {}", path.display()));
    Ok(())
}

/// Prints names and values in two columns.
pub fn print_table(rows: &[(&str, String)]) -> Result<()> {
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    print(&rows.iter().map(|(name, value)| format!("{name:width$}  {value}\n")).collect::<String>())
}

/// A line for the person, not for the pipe. Nothing can be done if it cannot be written.
pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(line));
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
}

/// As [`note`], for part of a line.
pub fn aside(text: &str) {
    let _ = write!(io::stderr(), "{}", harmless(text));
}

/// The exit status after Ctrl-C.
pub const INTERRUPTED: u8 = 130;

/// Has Ctrl-C set a flag. For work that is to be `saved`, a request to terminate does so too, and a second Ctrl-C ends the
/// process at once.
pub fn catch_interrupts(saved: bool) -> Result<Arc<AtomicBool>> {
    let (interrupted, pressed) = (Arc::default(), Arc::default());
    if saved {
        flag::register_conditional_shutdown(SIGINT, INTERRUPTED.into(), Arc::clone(&pressed))?;
        flag::register(SIGINT, pressed)?;
        flag::register(SIGTERM, Arc::clone(&interrupted))?;
    }
    flag::register(SIGINT, Arc::clone(&interrupted)).context("cannot catch Ctrl-C")?;
    Ok(interrupted)
}

/// Shows each large download: as a bar on a terminal, and otherwise as one line.
pub fn download_progress() -> OnDownload {
    let current: Mutex<Option<(String, ProgressBar)>> = Mutex::default();
    Arc::new(move |Download { file, done, total }| {
        if total < REPORTED_BYTES {
            return Continue(());
        }
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|(shown, _)| shown != file);
        let (_, bar) = current.get_or_insert_with(|| {
            note(&format!("Downloading {file} ({} MB)", total / 1_000_000));
            let style =
                ProgressStyle::with_template("{wide_bar} {decimal_bytes} at {decimal_bytes_per_sec}, {eta} left");
            (file.into(), ProgressBar::new(total).with_position(done).with_style(style.expect("the template is valid")))
        });
        bar.set_position(done);
        if done >= total {
            bar.finish_and_clear();
        }
        Continue(())
    })
}

/// Shows a bar while `work` reports how much of how much it has done.
pub fn with_progress<T>(work: impl FnOnce(&dyn Fn(usize, usize)) -> T) -> T {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {eta} left").expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style);
    let outcome = work(&|done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    outcome
}
