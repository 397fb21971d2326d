//! One stored array, mapped from its file.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use monojog_ops::{Coding, FloatFormat, WeightFormat};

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

impl Storage {
    /// The bytes that a tensor of `shape` takes, if there can be one: a coded one is rows of whole blocks. A type
    /// that is not known takes none.
    pub(crate) fn bytes(&self, shape: &[usize]) -> Option<usize> {
        let (&width, outer) = shape.split_last().unwrap_or((&1, &[]));
        let row = match *self {
            Self::Unknown(_) => 0,
            Self::Rows(WeightFormat::Float(format)) => width.checked_mul(format.size())?,
            _ if shape.len() < 2 || width > u32::MAX as usize => return None,
            Self::Rows(format) => format.row(width).1 * size_of::<u32>(),
            Self::Blocks(coding) => {
                let (bytes, weights) = block_size(coding);
                width.is_multiple_of(weights).then_some(width / weights * bytes)?
            }
        };
        outer.iter().try_fold(row, |bytes, &length| bytes.checked_mul(length))
    }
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
    /// `None` unless `bytes` are as many as the shape implies.
    pub(crate) fn new(shape: Vec<usize>, storage: Storage, file: &Arc<Mmap>, bytes: Range<usize>) -> Option<Self> {
        let fits = matches!(storage, Storage::Unknown(_)) || storage.bytes(&shape) == Some(bytes.len());
        fits.then(|| Self { shape, storage, file: Arc::clone(file), bytes })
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

    /// All its numbers, if they are floats.
    pub fn numbers(&self) -> Option<Vec<f32>> {
        match self.format().ok()? {
            WeightFormat::Float(FloatFormat::F32) => {
                Some(self.bytes().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
            }
            WeightFormat::Float(format) => {
                Some(self.bytes().chunks_exact(format.size()).map(|bytes| format.decode(bytes)).collect())
            }
            WeightFormat::Coded(_) => None,
        }
    }

    /// The bytes that a row of a matrix, or of a stack of them, takes in the file.
    pub fn row_bytes(&self) -> usize {
        self.bytes.len() / self.shape[..self.shape.len() - 1].iter().product::<usize>()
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
        // SAFETY: the map is read-only and backed by the file.
        unsafe { monojog_system::release(&self.file, start..start + length) };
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
