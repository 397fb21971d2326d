//! One stored array, mapped from its file.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use monojog_ops::{Coding, WeightFormat};

use crate::Error;
use crate::gguf::blocks::{block_size, rearrange};

/// How much of two tensors is compared at a time.
const COMPARED_BYTES: usize = 4 << 20;

/// What Linux maps around a page fault.
const FAULT_BYTES: usize = 64 << 10;

/// How a tensor's bytes stand for its numbers.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Storage {
    /// As a back end reads them.
    Rows(WeightFormat),
    /// In GGUF's blocks.
    Blocks(Coding),
    /// In a type of this name.
    Unknown(String),
}

/// One stored array.
pub struct Tensor {
    /// Its axes, outermost first.
    pub shape: Vec<usize>,
    storage: Storage,
    file: Arc<Mmap>,
    bytes: Range<usize>,
}

impl Tensor {
    /// `None` unless `bytes` are as many as the shape implies. A coded tensor must be a matrix.
    pub(crate) fn new(shape: Vec<usize>, storage: Storage, file: &Arc<Mmap>, bytes: Range<usize>) -> Option<Self> {
        let tensor = Self { shape, storage, file: Arc::clone(file), bytes };
        let fits = match (&tensor.storage, tensor.shape.as_slice()) {
            (Storage::Unknown(_) | Storage::Rows(WeightFormat::Float(_)), _) => true,
            (&Storage::Blocks(coding), &[_, width]) if !width.is_multiple_of(block_size(coding).1) => false,
            (_, &[rows, width]) => {
                width <= u32::MAX as usize && rows.checked_mul(tensor.row_bytes()) == Some(tensor.bytes.len())
            }
            _ => false,
        };
        fits.then_some(tensor)
    }

    /// Its format, or the name of its type if that is none of ours.
    pub fn format(&self) -> Result<WeightFormat, &str> {
        match &self.storage {
            Storage::Rows(format) => Ok(*format),
            Storage::Blocks(coding) => Ok(WeightFormat::Coded(*coding)),
            Storage::Unknown(name) => Err(name),
        }
    }

    /// Whether its [`bytes`](Self::bytes) are rows in its format.
    pub fn is_in_place(&self) -> bool {
        matches!(self.storage, Storage::Rows(_))
    }

    /// As they are in the file.
    pub fn bytes(&self) -> &[u8] {
        &self.file[self.bytes.clone()]
    }

    /// The bytes that its last axis takes in the file.
    pub fn row_bytes(&self) -> usize {
        let width = self.shape.last().copied().unwrap_or(1);
        match self.storage {
            Storage::Rows(format) => format.row(width).0.size() * format.row(width).1,
            Storage::Blocks(coding) => width / block_size(coding).1 * block_size(coding).0,
            Storage::Unknown(_) => 0,
        }
    }

    /// Fills `words` with one row in its format, and leaves any byte after it as it is.
    pub fn read_row(&self, row: usize, words: &mut [u32]) {
        let bytes = &self.bytes()[row * self.row_bytes()..][..self.row_bytes()];
        match self.storage {
            Storage::Blocks(coding) => rearrange(coding, bytes, words),
            _ => bytemuck::cast_slice_mut(words)[..bytes.len()].copy_from_slice(bytes),
        }
    }

    /// Gives the memory behind some of its bytes back to the system. They can still be read, from the file.
    pub fn release(&self, bytes: Range<usize>) {
        let (start, length) = (self.bytes.start + bytes.start, self.bytes()[bytes].len());
        // SAFETY: the map is read-only and backed by the file, so its contents do not change.
        #[cfg(unix)]
        let _ = unsafe { self.file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, length) };
    }

    /// Maps it in now. Systems map a run of pages at each fault, so few bytes need touching.
    pub fn read_ahead(&self) {
        std::hint::black_box(self.bytes().iter().step_by(FAULT_BYTES).fold(0, |all, byte| all ^ byte));
    }

    /// Whether the two are the same in type, shape and every bit.
    pub fn equals(&self, other: &Self) -> bool {
        let same_piece = |start: usize| {
            let bytes = start..self.bytes.len().min(start + COMPARED_BYTES);
            let same = self.bytes()[bytes.clone()] == other.bytes()[bytes.clone()];
            [self, other].iter().for_each(|tensor| tensor.release(bytes.clone()));
            same
        };
        (&self.storage, &self.shape) == (&other.storage, &other.shape)
            && (0..self.bytes.len()).step_by(COMPARED_BYTES).all(same_piece)
    }
}

pub(crate) fn map(path: &Path) -> Result<Arc<Mmap>, Error> {
    // SAFETY: any bytes are valid numbers, and headers are parsed into copies. As with every reader that maps files,
    // another program must not cut the file short while the model loads.
    File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map(Arc::new).map_err(Error::io(path))
}

pub(crate) fn cut_off(length: usize) -> String {
    format!("its {length} bytes are not as many as its header says, so it was probably cut off")
}

/// Why a file of weights cannot be read: `cause`, unless it is no such file at all.
pub(crate) fn unless_pointer(file: &[u8], cause: String) -> String {
    match file.starts_with(b"version https://git-lfs") {
        true => "it is a Git LFS pointer, not the weights (`git lfs pull` fetches them)".into(),
        false => cause,
    }
}
