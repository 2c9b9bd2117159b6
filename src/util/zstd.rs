//! Zstandard for inputs that are read back one at a time: a table's blocks, or a blob file's values.
//!
//! Each input is a frame of its own, so it has no earlier input to find matches in. A dictionary
//! restores most of those. It is trained on the first inputs of a table or a job, and used for the rest.

use std::cell::RefCell;

use zstd::zstd_safe::{self, CCtx, CDict, CParameter, DCtx, DDict};

use super::allocation::{allocate_items, allocate_zeroed, push_item, reserve_bytes};
use super::compression::{ZstdFrame, is_worth_storing};
use super::error::{Decoded, Error, Malformed, Result, require};

pub(crate) const IS_AVAILABLE: bool = true;

/// A dictionary takes this fraction of a file's uncompressed size, within these limits.
const FILE_BYTES_PER_DICTIONARY_BYTE: u64 = 256;
const MIN_DICTIONARY_BYTES: usize = 256;
const MAX_DICTIONARY_BYTES: usize = 256 << 10;
/// More samples hardly improve the dictionary, and are themselves compressed without it.
const SAMPLE_BYTES_PER_DICTIONARY_BYTE: usize = 10;
/// The trainer tests its result on a quarter of the samples, so it needs several.
const MIN_SAMPLE_COUNT: usize = 8;
/// The shortest block has 4 bytes, and expands to at most 128 KiB.
const MAX_RATIO: usize = 32 << 10;
/// The approximate size of a context, for error messages.
const CONTEXT_BYTES: usize = 160 << 10;

/// Compresses the inputs of one file.
pub(crate) struct ZstdCompressor {
    context: CCtx<'static>,
    level: i32,
    output: Vec<u8>,
    /// `None` after the training, or if the file is too small for a dictionary.
    samples: Option<Samples>,
    /// A frame, which is empty until a dictionary has been trained.
    encoded_dictionary: Vec<u8>,
}

#[derive(Default)]
struct Samples {
    bytes: Vec<u8>,
    lengths: Vec<usize>,
    dictionary_bytes: usize,
}

impl ZstdCompressor {
    /// `file_bytes` is the uncompressed size of a full file.
    pub fn new(level: i32, file_bytes: u64) -> Result<Self> {
        let mut context = CCtx::try_create().ok_or_else(create_memory_error)?;
        for parameter in [CParameter::CompressionLevel(level), CParameter::DictIdFlag(false)] {
            context.set_parameter(parameter).map_err(|_| create_memory_error())?;
        }
        let dictionary_bytes =
            (file_bytes / FILE_BYTES_PER_DICTIONARY_BYTE).min(MAX_DICTIONARY_BYTES as u64) as usize;
        let samples = (dictionary_bytes >= MIN_DICTIONARY_BYTES)
            .then(|| Samples { dictionary_bytes, ..Samples::default() });
        Ok(Self { context, level, output: Vec::new(), samples, encoded_dictionary: Vec::new() })
    }

    /// A frame for `input`, if that is worth storing.
    pub fn compress_frame(&mut self, input: &[u8]) -> Result<Option<ZstdFrame<'_>>> {
        debug_assert!(!self.samples.as_ref().is_some_and(Samples::is_complete));
        write_frame(&mut self.context, input, &mut self.output)?;
        if !is_worth_storing(self.output.len(), input.len()) {
            return Ok(None);
        }
        // Only inputs that shrink are sampled, so incompressible data costs no training.
        if let Some(samples) = &mut self.samples {
            samples.add_sample(input)?;
        }
        Ok(Some(ZstdFrame {
            bytes: &self.output,
            needs_dictionary: !self.encoded_dictionary.is_empty(),
        }))
    }

    /// The input of [`ZstdDictionary::decode`]. It is empty if no dictionary has been trained.
    pub fn get_encoded_dictionary(&self) -> &[u8] {
        &self.encoded_dictionary
    }

    /// Trains the dictionary, once there are enough samples. It is called before each frame.
    pub fn train_if_due(&mut self) -> Result<()> {
        let Some(samples) = self.samples.take_if(|samples| samples.is_complete()) else {
            return Ok(());
        };
        let mut dictionary = allocate_items(samples.dictionary_bytes)?;
        // The trainer rejects some samples. The file then has no dictionary.
        if zstd_safe::train_from_buffer(&mut dictionary, &samples.bytes, &samples.lengths).is_ok()
            && let Some(prepared) = CDict::try_create(&dictionary, self.level)
        {
            let mut encoded = Vec::new();
            write_frame(&mut self.context, &dictionary, &mut encoded)?;
            self.context.set_cdict(prepared).map_err(|_| create_memory_error())?;
            self.encoded_dictionary = encoded;
        }
        Ok(())
    }
}

impl Samples {
    fn get_target_bytes(&self) -> usize {
        self.dictionary_bytes * SAMPLE_BYTES_PER_DICTIONARY_BYTE
    }

    fn is_complete(&self) -> bool {
        self.bytes.len() >= self.get_target_bytes()
    }

    fn add_sample(&mut self, input: &[u8]) -> Result<()> {
        let sample = &input[..input.len().min(self.get_target_bytes() / MIN_SAMPLE_COUNT)];
        reserve_bytes(&mut self.bytes, sample.len())?;
        push_item(&mut self.lengths, sample.len())?;
        self.bytes.extend_from_slice(sample);
        Ok(())
    }
}

/// Replaces the contents of `output`.
fn write_frame(context: &mut CCtx<'_>, input: &[u8], output: &mut Vec<u8>) -> Result<()> {
    output.clear();
    reserve_bytes(output, zstd_safe::compress_bound(input.len()))?;
    // With an output of that size, only an allocation can fail.
    context.compress2(output, input).map(drop).map_err(|_| create_memory_error())
}

fn create_memory_error() -> Error {
    Error::out_of_memory(CONTEXT_BYTES, std::io::ErrorKind::OutOfMemory.into())
}

/// Whether zstd shrinks the short `sample` by an eighth.
pub(crate) fn is_compressible(sample: &[u8]) -> bool {
    let mut output = Vec::with_capacity(zstd_safe::compress_bound(sample.len()));
    zstd_safe::compress(&mut output, sample, 1).is_ok_and(|len| is_worth_storing(len, sample.len()))
}

/// A file's dictionary, prepared for decompression.
pub(crate) struct ZstdDictionary(DDict<'static>);

impl ZstdDictionary {
    pub fn decode(encoded: &[u8]) -> Decoded<Self> {
        let len = read_content_len(encoded)?;
        require(len <= MAX_DICTIONARY_BYTES, "a zstd dictionary is too long")?;
        let mut dictionary = allocate_zeroed(len).map_err(|_| Malformed::OutOfMemory(len))?;
        decompress_frame(encoded, &mut dictionary, None)?;
        if let Some(prepared) = DDict::try_create(&dictionary) {
            return Ok(Self(prepared));
        }
        // The library does not say why it failed. A dictionary of zeros is always valid.
        dictionary.fill(0);
        Err(match DDict::try_create(&dictionary) {
            Some(_) => Malformed::Corrupt("a zstd dictionary is invalid"),
            None => Malformed::OutOfMemory(len),
        })
    }
}

const INVALID_FRAME: &str = "a zstd frame does not decompress";

/// The uncompressed length that `frame` states.
pub(crate) fn read_content_len(frame: &[u8]) -> Decoded<usize> {
    let len = zstd_safe::get_frame_content_size(frame).ok().flatten();
    len.and_then(|len| usize::try_from(len).ok())
        .filter(|len| len / MAX_RATIO <= frame.len())
        .ok_or(Malformed::Corrupt(INVALID_FRAME))
}

/// Fails unless the contents of `frame` fill `output` exactly.
pub(crate) fn decompress_frame(
    frame: &[u8],
    output: &mut [u8],
    dictionary: Option<&ZstdDictionary>,
) -> Decoded<()> {
    thread_local! {
        static CONTEXT: RefCell<Option<DCtx<'static>>> = const { RefCell::new(None) };
    }
    // The thread-local is inaccessible only while the thread is running its destructors.
    let context = CONTEXT.try_with(RefCell::take).ok().flatten().or_else(DCtx::try_create);
    let mut context = context.ok_or(Malformed::OutOfMemory(CONTEXT_BYTES))?;
    let result = match dictionary {
        Some(dictionary) => context.decompress_using_ddict(output, frame, &dictionary.0),
        None => context.decompress(output, frame),
    };
    let _ = CONTEXT.try_with(|slot| slot.replace(Some(context)));
    require(result == Ok(output.len()), INVALID_FRAME)
}
