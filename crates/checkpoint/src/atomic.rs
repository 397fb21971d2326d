//! Writing a file or a folder so that it is either whole or as it was.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::Error;

/// Starts the name of whatever is not whole yet.
pub(crate) const PRIVATE: &str = ".monojog-";

/// Whether `path` is something that a writer left unfinished when it was killed, or is still writing.
pub fn is_leftover(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PRIVATE.as_bytes()))
}

/// What the private names for `target` start with. Those in `folder` whose writers were killed are removed first.
fn sweep(folder: &Path, target: &Path) -> String {
    let below = PathBuf::from_iter(target.strip_prefix(folder).unwrap_or(target));
    let prefix = format!("{PRIVATE}{:08x}-", xxh3_64(below.as_os_str().as_encoded_bytes()) as u32);
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
            && let Ok(held) = File::open(entry.path())
            && held.try_lock().is_ok()
        {
            let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
    }
    prefix
}

/// Marks what was just made at `path` as in use, where the system can. False if another writer swept it away first.
fn claim(opened: Option<&File>, path: &Path) -> bool {
    let _ = opened.map(File::lock);
    path.exists()
}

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
        let private = tempfile::Builder::new().prefix(&sweep(folder, &target)).make_in(folder, |private| {
            let file = File::create_new(private)?;
            // That error has another name tried.
            if claim(Some(&file), private) { Ok(file) } else { Err(io::ErrorKind::AlreadyExists.into()) }
        })?;
        existing.iter().try_for_each(|metadata| private.as_file().set_permissions(metadata.permissions()))?;
        fill(private.as_file())?;
        private.as_file().sync_all()?;
        Ok(private.persist(&target).map(drop)?)
    };
    replace().map_err(Error::io(path))
}

/// A folder that is filled under a private name, and removed unless it is finished.
pub struct NewFolder {
    private: tempfile::TempDir,
    target: PathBuf,
    _lock: Option<File>,
}

impl NewFolder {
    /// `path` must not exist yet, or be an empty folder.
    pub fn start(path: &Path) -> Result<Self, Error> {
        let occupied = || Error::Occupied(path.into());
        let folder = if path.is_file() { Err(occupied()) } else { Self::adding_to(path) }?;
        let is_free = fs::read_dir(path).map_or(!path.exists(), |entries| entries.count() == 1);
        is_free.then_some(folder).ok_or_else(occupied)
    }

    /// The same for a folder that may have other files, or older ones of the same names.
    pub fn adding_to(path: &Path) -> Result<Self, Error> {
        let target = std::path::absolute(path).map_err(Error::io(path))?;
        let nearest = target.ancestors().find(|folder| folder.exists()).unwrap_or(&target);
        let prefix = sweep(nearest, &target);
        loop {
            let private = tempfile::Builder::new().prefix(&prefix).tempdir_in(nearest).map_err(Error::io(path))?;
            let lock = File::open(private.path()).ok();
            if claim(lock.as_ref(), private.path()) {
                return Ok(Self { _lock: lock, private, target });
            }
        }
    }

    /// Where to write one of its files.
    pub fn file(&self, name: &str) -> PathBuf {
        self.private.path().join(name)
    }

    /// Adds a file, whose `name` may be in a folder of its own.
    pub fn write(&self, name: &str, mut content: impl io::Read) -> Result<(), Error> {
        let to = self.file(name);
        to.parent().map_or(Ok(()), fs::create_dir_all).map_err(Error::io(&to))?;
        write_file(&to, |file| io::copy(&mut content, file).map(drop))
    }

    /// The same for a copy of the file `from`.
    pub fn copy(&self, from: &Path, name: &str) -> Result<(), Error> {
        self.write(name, File::open(from).map_err(Error::io(from))?)
    }

    /// Gives it its name. A folder that was there stays, since it may be in use or a mount, and gets the files: the one
    /// called `last` after all others.
    pub fn finish(mut self, last: &str) -> Result<(), Error> {
        let (private, target) = (self.private.path().to_owned(), &self.target);
        if !private.starts_with(target) {
            let parent = target.parent().unwrap_or(target);
            fs::create_dir_all(parent).and_then(|()| fs::rename(&private, target)).map_err(Error::io(target))?;
            self.private.disable_cleanup(true);
            // Not every system can open a folder, or needs to for its new name to last.
            let _ = File::open(parent).and_then(|parent| parent.sync_all());
            return Ok(());
        }
        move_entries(&private, target, last).map_err(Error::io(target))
    }
}

/// Moves what `from` holds into `to`, where a folder of the same name gets its files in turn.
fn move_entries(from: &Path, to: &Path, last: &str) -> io::Result<()> {
    let mut names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| name == last);
    names.iter().try_for_each(|name| match (from.join(name), to.join(name)) {
        (from, to) if from.is_dir() && to.is_dir() => move_entries(&from, &to, last),
        (from, to) => fs::rename(from, to),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writers_of_one_file_do_not_sweep_each_other_away() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("shared");
        let write = || (0..300).for_each(|_| write_file(&path, |file| file.write_all(b"whole")).unwrap());
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(write)));
        assert_eq!(fs::read(&path).unwrap(), b"whole");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn an_inner_folder_that_is_there_already_gets_the_new_files() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [("inner/a", "old"), ("inner/b", "kept"), ("inner/a", "new")] {
            let new = NewFolder::adding_to(folder.path()).unwrap();
            new.write(name, text.as_bytes()).unwrap();
            new.finish("").unwrap();
        }
        let texts = ["inner/a", "inner/b"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
        assert_eq!(texts, ["new", "kept"]);
    }

    #[test]
    #[cfg(unix)]
    fn a_leftover_is_swept_however_its_target_is_spelled() {
        let folder = tempfile::tempdir().unwrap();
        let mut killed = NewFolder::start(&folder.path().join("")).unwrap();
        killed.private.disable_cleanup(true);
        assert!(NewFolder::start(folder.path()).is_err());
        drop(killed);
        assert!(NewFolder::start(folder.path()).is_ok());
    }
}
