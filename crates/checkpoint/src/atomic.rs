//! Writing a file so that it is either whole or as it was.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::Error;

/// Has `write` fill a private file beside `path`, and then renames it. A pipe or a device is written directly.
pub fn write_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered).and_then(|()| buffered.flush())
    };
    let replace = || {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return fill(&File::create(path)?);
        }
        // A link keeps pointing at the file, and the file keeps its permissions.
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = target.parent().unwrap_or(&target);
        fs::metadata(folder)?;
        let private = tempfile::Builder::new().make_in(folder, |private| File::create_new(private))?;
        existing.iter().try_for_each(|metadata| private.as_file().set_permissions(metadata.permissions()))?;
        fill(private.as_file())?;
        private.as_file().sync_all()?;
        Ok(private.persist(&target).map(drop)?)
    };
    replace().map_err(Error::io(path))
}
