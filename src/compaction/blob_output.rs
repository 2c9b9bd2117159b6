//! Decides where each large value of a new table is stored, and lists the table's references to
//! blob files.
//!
//! | Input | Output |
//! |---|---|
//! | A large value that a WAL holds, if that WAL has become a blob file | A pointer into that file |
//! | Any other large value | A pointer into a new blob file |
//! | A pointer into a file that is being collected | A pointer to a copy in a new blob file |
//! | The same, or any pointer in a manual compaction, if the value is below `min_blob_size` now | The value |
//! | A pointer in a manual compaction, if `Compression::Zstd` has been turned on or off | A pointer to a recompressed copy |
//! | Any other pointer | The same pointer |

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::OutputContext;
use crate::base::key::{Entry, EntryKind, SequenceNumber};
use crate::blob::{BlobCodec, BlobCompressor, BlobPointer, BlobWriter, is_incompressible_by_zstd};
use crate::fs::{EarlySync, FileName, FileNumber};
use crate::options::settings::Compression;
use crate::table::TableWriterOptions;
use crate::util::allocation::collect_items;
use crate::util::error::{ErrorKind, Result};
use crate::version::{BlobFile, BlobFileSet, BlobReference, BlobValue, TemporaryFile};

/// The blob files that a job's input refers to.
#[derive(Default)]
pub(crate) struct BlobInput {
    pub files: BlobFileSet,
    /// The files whose values are copied, so that they can be deleted.
    pub collected_files: BTreeSet<FileNumber>,
    /// Whether `min_blob_size` and `Compression::Zstd` apply to the values of all files. That can
    /// make a job far larger than its input tables.
    pub applies_blob_settings: bool,
    /// For a flush: the values that `files` already hold, by ascending sequence number.
    pub logged_values: Vec<(SequenceNumber, BlobPointer)>,
}

pub(super) struct BlobOutput<'a> {
    context: &'a OutputContext,
    input: &'a BlobInput,
    min_blob_size: usize,
    compressor: BlobCompressor,
    current: Option<OutputFile>,
    /// Those of the table being written, except the one to `current`.
    references: BTreeMap<FileNumber, BlobReference>,
    /// The bytes of values that have been copied.
    written_bytes: u64,
    /// These hold the value of the entry that was last returned.
    encoded_pointer: Vec<u8>,
    inlined_value: Option<BlobValue>,
}

/// What a compaction does with a pointer in its input.
#[derive(Clone, Copy)]
enum PointerAction {
    Keep,
    /// Copies the value's stored bytes to the new blob file.
    Copy,
    Recompress,
    /// Recompresses an uncompressed value if zstd shrinks it, and otherwise keeps the pointer.
    TryZstd,
    /// Stores the value in the table.
    Inline,
}

/// The fields that hold the file open precede the one that removes it.
struct OutputFile {
    writer: BlobWriter,
    early_sync: EarlySync,
    temporary_file: TemporaryFile,
}

impl<'a> BlobOutput<'a> {
    pub fn new(
        context: &'a OutputContext,
        input: &'a BlobInput,
        options: &TableWriterOptions,
    ) -> Self {
        Self {
            context,
            input,
            min_blob_size: options.min_blob_size,
            compressor: BlobCompressor::new(options.compression, options.table_bytes),
            current: None,
            references: BTreeMap::new(),
            written_bytes: 0,
            encoded_pointer: Vec::new(),
            inlined_value: None,
        }
    }

    /// The entry to store for `entry`, whose write had the sequence number `input_sequence`.
    #[inline(always)]
    pub fn convert_entry<'e>(
        &'e mut self,
        entry: Entry<'e>,
        input_sequence: SequenceNumber,
    ) -> Result<Entry<'e>> {
        match entry.kind {
            EntryKind::Put if entry.value.len() >= self.min_blob_size => {
                self.separate_value(entry, input_sequence)
            }
            EntryKind::BlobPointer => self.forward_pointer(entry),
            EntryKind::Put | EntryKind::Delete | EntryKind::DeleteRange => Ok(entry),
        }
    }

    /// Ends the table being written, and returns its references. Their files are all synced.
    pub fn finish_table(&mut self) -> Result<Vec<BlobReference>> {
        self.finish_file()?;
        collect_items(std::mem::take(&mut self.references).into_values())
    }

    #[inline(never)]
    fn separate_value<'e>(
        &'e mut self,
        entry: Entry<'e>,
        input_sequence: SequenceNumber,
    ) -> Result<Entry<'e>> {
        let BlobInput { files, logged_values, .. } = self.input;
        if let Ok(index) =
            logged_values.binary_search_by_key(&input_sequence, |&(sequence, _)| sequence)
            && let (_, pointer) = logged_values[index]
            && let Some(BlobReference { file, .. }) = files.get(pointer.file_number)
        {
            self.add_reference(file, pointer);
            return Ok(self.create_pointer_entry(entry, pointer));
        }
        let pointer = self.write_value(entry.value)?;
        Ok(self.create_pointer_entry(entry, pointer))
    }

    #[inline(never)]
    fn forward_pointer<'e>(&'e mut self, entry: Entry<'e>) -> Result<Entry<'e>> {
        let (pointer, file) = self.input.files.resolve_pointer(entry.value)?;
        let action = self.choose_action(&pointer);
        let value = match action {
            PointerAction::Keep => None,
            PointerAction::Copy => {
                file.issue_readahead(&pointer);
                tolerate_corruption(file, file.read_stored_value(&pointer))?
            }
            PointerAction::Inline | PointerAction::Recompress | PointerAction::TryZstd => {
                tolerate_corruption(file, file.read_uncached_value(&pointer))?
            }
        };
        let new_pointer = match (action, value) {
            (PointerAction::Inline, Some(value)) => {
                let value = self.inlined_value.insert(value).as_value_ref().bytes;
                return Ok(Entry { value, kind: EntryKind::Put, ..entry });
            }
            (PointerAction::Copy, Some(stored)) => {
                self.copy_value(stored.as_value_ref().bytes, pointer)?
            }
            (PointerAction::Recompress, Some(value)) => {
                self.write_value(value.as_value_ref().bytes)?
            }
            (PointerAction::TryZstd, Some(value))
                if !is_incompressible_by_zstd(value.as_value_ref().bytes) =>
            {
                self.write_value(value.as_value_ref().bytes)?
            }
            (PointerAction::Keep | PointerAction::TryZstd, _) | (_, None) => {
                self.add_reference(file, pointer);
                return Ok(entry);
            }
        };
        Ok(self.create_pointer_entry(entry, new_pointer))
    }

    fn choose_action(&self, pointer: &BlobPointer) -> PointerAction {
        let BlobInput { collected_files, applies_blob_settings, .. } = self.input;
        let is_collected = collected_files.contains(&pointer.file_number);
        let is_codec_outdated = *applies_blob_settings
            && pointer.codec.is_zstd() != (self.compressor.get_compression() == Compression::Zstd);
        if (is_collected || *applies_blob_settings)
            && (pointer.value_len as usize) < self.min_blob_size
        {
            PointerAction::Inline
        } else if is_codec_outdated && pointer.codec == BlobCodec::None && !is_collected {
            PointerAction::TryZstd
        } else if is_codec_outdated || (is_collected && pointer.codec.is_zstd()) {
            // A dictionary belongs to its file, and a value without one may gain from the new file's.
            PointerAction::Recompress
        } else if is_collected {
            PointerAction::Copy
        } else {
            PointerAction::Keep
        }
    }

    fn create_pointer_entry<'e>(&'e mut self, entry: Entry<'e>, pointer: BlobPointer) -> Entry<'e> {
        self.encoded_pointer.clear();
        pointer.encode(&mut self.encoded_pointer);
        Entry { value: &self.encoded_pointer, kind: EntryKind::BlobPointer, ..entry }
    }

    fn add_reference(&mut self, file: &Arc<BlobFile>, pointer: BlobPointer) {
        let create_reference = || BlobReference { file: file.clone(), live_bytes: 0 };
        self.references.entry(file.number).or_insert_with(create_reference).live_bytes +=
            u64::from(pointer.stored_len);
    }

    /// Compresses `value`, and appends it to the new blob file.
    fn write_value(&mut self, value: &[u8]) -> Result<BlobPointer> {
        let output = OutputFile::get_or_create_file(&mut self.current, self.context)?;
        output.writer.add_dictionary(self.compressor.prepare_dictionary()?)?;
        let (codec, stored) = self.compressor.compress_value(value)?;
        let pointer =
            output.writer.add_value(stored, BlobPointer::new(stored, codec, value.len()))?;
        self.record_write(pointer).map(|()| pointer)
    }

    /// Appends `stored`, which `pointer` describes, to the new blob file.
    fn copy_value(&mut self, stored: &[u8], pointer: BlobPointer) -> Result<BlobPointer> {
        let output = OutputFile::get_or_create_file(&mut self.current, self.context)?;
        let pointer = output.writer.add_value(stored, pointer)?;
        self.record_write(pointer).map(|()| pointer)
    }

    /// Follows each append to the new blob file, and ends that file if it is full.
    fn record_write(&mut self, pointer: BlobPointer) -> Result<()> {
        let (context, stored_bytes) = (self.context, u64::from(pointer.stored_len));
        if let Some(output) = &mut self.current {
            output.early_sync.record_len(output.writer.get_len(), &context.early_syncs)?;
            if output.writer.get_len() >= context.sizes.get_table_bytes() {
                self.finish_file()?;
            }
        }
        self.written_bytes += stored_bytes;
        context.check_cancelled(self.written_bytes)?;
        context.charge_rate_limiter(stored_bytes)
    }

    fn finish_file(&mut self) -> Result<()> {
        if let Some(OutputFile { temporary_file, early_sync, writer }) = self.current.take() {
            early_sync.finish()?;
            let size = writer.finish()?;
            let live_bytes = size.file_bytes - size.overhead_bytes;
            let file = BlobFile::from_new_file(&self.context.table_cache, temporary_file, size)?;
            self.references.insert(file.number, BlobReference { file, live_bytes });
        }
        Ok(())
    }
}

impl OutputFile {
    fn get_or_create_file<'a>(
        current: &'a mut Option<Self>,
        context: &OutputContext,
    ) -> Result<&'a mut Self> {
        if let Some(output) = current {
            return Ok(output);
        }
        let temporary_file = TemporaryFile::new(context.table_cache.get_context(), FileName::Blob);
        let file = temporary_file.create_file()?;
        let early_sync = EarlySync::new(&file);
        let writer = BlobWriter::new(file, temporary_file.number);
        Ok(current.insert(Self { writer, early_sync, temporary_file }))
    }
}

/// `None` if the value is corrupt. Its pointer is then kept, so only reads of that one key fail.
fn tolerate_corruption(file: &BlobFile, value: Result<BlobValue>) -> Result<Option<BlobValue>> {
    match value {
        Err(error) if error.kind() == ErrorKind::Corruption => {
            tracing::error!(%error, "a value could not be moved");
            file.corruption.get_or_init(|| error);
            Ok(None)
        }
        value => value.map(Some),
    }
}
