//! Parsing what a GGUF file says before its weights. Nothing is allocated for a size before its bytes have been seen.

use serde_json::{Map, Value};

/// The limits. The largest vocabularies take about 20 MiB and a million values.
const MOST_BYTES: usize = 256 << 20;
const MOST_VALUES: u64 = 8_000_000;
const MOST_ENTRIES: u64 = 100_000;
const DEEPEST_ARRAY: usize = 8;
const MOST_AXES: u64 = 4;

const DEFAULT_ALIGNMENT: u64 = 32;

pub enum Problem {
    /// The header needs more bytes than the file has.
    CutOff,
    Corrupt(String),
}

pub struct TensorEntry {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// The number of its type.
    pub kind: u32,
    /// From the start of the data.
    pub offset: usize,
}

pub struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorEntry>,
    /// Where the data start in the file.
    pub data: usize,
}

impl Header {
    pub fn parse(file: &[u8]) -> Result<Self, Problem> {
        if !file.starts_with(&b"GGUF"[..file.len().min(4)]) {
            return Err(Problem::Corrupt("it does not start as a GGUF file does".into()));
        }
        let mut reader = Reader { file, at: 4, values: MOST_VALUES };
        match u32::from_le_bytes(reader.bytes()?) {
            2 | 3 => {}
            version if version.swap_bytes() == 3 => return Err(Problem::Corrupt("it is big-endian".into())),
            version => return Err(Problem::Corrupt(format!("its GGUF version is {version}, but must be 2 or 3"))),
        }
        let [tensor_count, key_count] = [reader.count("tensors", MOST_ENTRIES)?, reader.count("keys", MOST_ENTRIES)?];
        let mut metadata = Map::new();
        for _ in 0..key_count {
            let (key, kind) = (reader.text()?, u32::from_le_bytes(reader.bytes()?));
            if metadata.contains_key(&key) {
                return Err(Problem::Corrupt(format!("it has the key {key:.80} twice")));
            }
            metadata.insert(key, reader.value(kind, 0)?);
        }
        let tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_, _>>()?;
        let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let alignment = alignment.filter(|bytes| (1..=1 << 30).contains(bytes));
        let alignment = alignment.ok_or_else(|| Problem::Corrupt("its general.alignment is not a size".into()))?;
        Ok(Self { metadata, tensors, data: reader.at.next_multiple_of(alignment as usize) })
    }
}

struct Reader<'a> {
    file: &'a [u8],
    at: usize,
    /// How many more values its arrays may hold.
    values: u64,
}

impl Reader<'_> {
    fn take(&mut self, count: usize) -> Result<&[u8], Problem> {
        let bytes = self.file.get(self.at..).and_then(|rest| rest.get(..count)).ok_or(Problem::CutOff)?;
        self.at += count;
        if self.at > MOST_BYTES {
            return Err(Problem::Corrupt(format!("its header is over the limit of {} MiB", MOST_BYTES >> 20)));
        }
        Ok(bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        Ok(self.take(N)?.try_into().expect("there are that many"))
    }

    fn size(&mut self) -> Result<usize, Problem> {
        Ok(u64::from_le_bytes(self.bytes()?).try_into().unwrap_or(usize::MAX))
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64, Problem> {
        within(u64::from_le_bytes(self.bytes()?), what, most)
    }

    fn text(&mut self) -> Result<String, Problem> {
        let length = self.size()?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value, Problem> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => u32::from_le_bytes(self.bytes()?).into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            9 if depth < DEEPEST_ARRAY => {
                let (kind, count) = (u32::from_le_bytes(self.bytes()?), self.count("more values", self.values)?);
                self.values -= count;
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<Result<Vec<_>, _>>()?.into()
            }
            9 => return Err(Problem::Corrupt(format!("its arrays are over the limit of {DEEPEST_ARRAY} levels"))),
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(Problem::Corrupt(format!("its header has a value of the unknown type {kind}"))),
        })
    }

    fn tensor(&mut self) -> Result<TensorEntry, Problem> {
        let (name, axes) = (self.text()?, within(u32::from_le_bytes(self.bytes()?).into(), "axes", MOST_AXES)?);
        let mut shape = (0..axes).map(|_| self.size()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(TensorEntry { name, shape, kind: u32::from_le_bytes(self.bytes()?), offset: self.size()? })
    }
}

fn within(count: u64, what: &str, most: u64) -> Result<u64, Problem> {
    if count > most {
        Err(Problem::Corrupt(format!("its header claims {count} {what}, and the limit is {most}")))
    } else {
        Ok(count)
    }
}
