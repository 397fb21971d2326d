//! The file of results, which grows a whole line at a time, and the hidden file beside it that says what run it is from.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use monojog_checkpoint::write_file;
use serde::{Deserialize, Serialize};

use super::BatchProgress;
use super::row::{Outcome, line_of};
use crate::{Error, rows};

const FORMAT_VERSION: u32 = 1;
#[derive(Serialize, Deserialize)]
struct Run {
    format_version: u32,
    rows: u64,
    options: u64,
    model: u64,
}

pub struct Results {
    path: PathBuf,
    file: File,
    waiting: Vec<u8>,
    /// The input's line for each result that was there already.
    resumed: Vec<Option<u64>>,
    pub progress: BatchProgress,
}

impl Results {
    /// The hashes are of the rows, the options and the model.
    pub fn open(path: &Path, [of_rows, options, model]: [u64; 3], rows: usize) -> Result<Self, Error> {
        let (name, io) = (path.display(), Error::at(path));
        Error::unless(rows::kind(path) != Some(rows::Kind::Table), || {
            format!("the results are JSON Lines, so {name} would not be a table; end its name with .jsonl")
        })?;
        Error::unless(path.is_file() || !path.exists(), || format!("{name} is not a file"))?;
        // Windows cannot shorten a file that is open for appending.
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path).map_err(&io)?;
        Error::unless(!matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)), || {
            format!("another run is writing to {name}")
        })?;

        let run = Run { format_version: FORMAT_VERSION, rows: of_rows, options, model };
        let record = path.with_file_name(format!(".{}.monojog", path.file_name().unwrap_or_default().display()));
        if file.metadata().map_err(&io)?.len() == 0 {
            write_file(&record, |file| Ok(serde_json::to_writer(file, &run)?))?;
        }
        let earlier = fs::read(&record).ok().and_then(|bytes| serde_json::from_slice::<Run>(&bytes).ok());
        let earlier = earlier.ok_or_else(|| Error::Invalid(format!("{name} exists already; name a new file")))?;
        for (is_same, what) in [
            (earlier.format_version == FORMAT_VERSION, "a newer Monojog"),
            (earlier.rows == run.rows, "other rows"),
            (earlier.options == run.options, "other options"),
            (earlier.model == run.model, "another model, number format or processor"),
        ] {
            Error::unless(is_same, || {
                format!("{name} is from a run with {what}; name a new file, or remove it to start again")
            })?;
        }

        let (mut progress, mut whole, mut reader) =
            (BatchProgress { rows, ..Default::default() }, 0, BufReader::new(&file));
        let mut resumed = Vec::new();
        loop {
            let mut line = Vec::new();
            reader.read_until(b'\n', &mut line).map_err(&io)?;
            // What a kill cut short is written again.
            if !line.ends_with(b"\n") {
                break;
            }
            let damaged = || {
                Error::Invalid(format!(
                    "line {} of {name} is not one of its results; remove it and all after it",
                    progress.done + 1
                ))
            };
            let result = serde_json::from_slice(&line).ok().filter(|_| progress.done < rows).ok_or_else(damaged)?;
            resumed.push(line_of(&result));
            progress.add(&result);
            whole += line.len();
        }
        file.set_len(whole as u64).and_then(|()| file.seek(SeekFrom::End(0))).map_err(&io)?;
        Ok(Self {
            path: path.into(),
            file,
            waiting: Vec::new(),
            resumed,
            progress: BatchProgress { resumed: progress.done, ..progress },
        })
    }

    /// Whether an earlier run answered row number `row`, which is on `line`.
    pub fn has(&self, row: usize, line: u64) -> Result<bool, Error> {
        let found = self.resumed.get(row);
        Error::unless(found.is_none_or(|found| *found == Some(line)), || {
            format!(
                "line {} of {} is not the result of line {line}; remove it and all after it",
                row + 1,
                self.path.display()
            )
        })?;
        Ok(found.is_some())
    }

    pub fn append(&mut self, Outcome { line, completion_tokens }: Outcome) -> io::Result<()> {
        self.progress.add(&line);
        self.progress.completion_tokens += completion_tokens;
        writeln!(self.waiting, "{line}")
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.file.write_all(&std::mem::take(&mut self.waiting)).map_err(Error::at(&self.path))
    }

    pub fn finish(self) -> Result<BatchProgress, Error> {
        self.file.sync_all().map_err(Error::at(&self.path)).map(|()| self.progress)
    }
}
