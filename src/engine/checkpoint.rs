//! Copying a live database.
//!
//! Tables and blob files never change, so they are shared by hard link. The memtables are written as
//! new tables in the copy, which therefore has no WAL. The source is only read, so it may be read-only.

use std::path::Path;

use super::{Engine, ReadState, require_no_database};
use crate::base::key::SequenceNumber;
use crate::compaction::{BlobInput, OutputContext, TargetSizes, write_level0_run};
use crate::fs::{Directory, FileName, FileNumber, ReadMode};
use crate::table::TableContext;
use crate::util::allocation::reserve_items;
use crate::util::error::Result;
use crate::version::{ManifestWriter, SnapshotStripes, TableCache, VersionBuilder, VersionEdit};

/// Manifest log 1 without a `MANIFEST` would be taken for an interrupted creation.
const MANIFEST_NUMBER: FileNumber = FileNumber(2);

impl Engine {
    pub fn checkpoint(&self, path: &Path) -> Result<()> {
        self.check_open()?;
        // The copy's file system need not support direct reads.
        let is_mapped = self.options.read_mode == ReadMode::Mapped;
        let read_mode = if is_mapped { ReadMode::Mapped } else { ReadMode::Positional };
        let directory = Directory::new(self.options.file_system.clone(), path)?;
        let table_cache = TableCache::new(TableContext::new(directory, read_mode, 0));
        table_cache.set_hash_seed(self.table_cache.get_hash_seed());
        let target = table_cache.get_directory();
        require_no_database(target)?;
        target.create_if_missing()?;
        let _lock = target.lock()?;
        require_no_database(target)?;
        target.restrict_permissions(self.get_directory())?;

        let (state, read_sequence) = self.read_state.load_consistent();
        self.write_checkpoint(&state, read_sequence, &table_cache).inspect_err(|_| {
            // The error that caused the removal is the one to report.
            let _ = remove_database_files(target);
        })
    }

    fn write_checkpoint(
        &self,
        state: &ReadState,
        read_sequence: SequenceNumber,
        table_cache: &TableCache,
    ) -> Result<()> {
        let (source, target) = (self.get_directory(), table_cache.get_directory());
        for file in state.version.iter_stored_files() {
            if !source.try_link_into(file.name, target) {
                file.copy_file(target.create(file.name)?)?;
            }
        }
        target.skip_file_numbers_below(source.next_file_number());

        let output = OutputContext::new(table_cache.clone(), TargetSizes::new(&self.options));
        let (mut version, mut new_files) = (state.version.clone(), Vec::new());
        let oldest_first = state
            .immutables
            .iter()
            .rev()
            .map(|immutable| &immutable.memtable)
            .chain([&state.active]);
        for memtable in oldest_first {
            let log_number = Some(target.next_file_number());
            let mut edit = VersionEdit {
                last_sequence: Some(read_sequence),
                log_number,
                ..VersionEdit::default()
            };
            for (keyspace, input) in memtable.split_for_flush(Some(read_sequence))? {
                if let Some(tree) = version.get_tree(keyspace) {
                    let files = write_level0_run(
                        input,
                        &BlobInput::default(),
                        tree,
                        &SnapshotStripes::SINGLE,
                        &output,
                    )?;
                    edit.add_files(keyspace, tree.create_run_id(0), files);
                }
            }
            version = VersionBuilder::apply_edits(version, [&edit])
                .map_err(|cause| cause.at(&target.get_path(FileName::Manifest), 0))?
                .0;
            reserve_items(&mut new_files, edit.new_files.len())?;
            new_files.extend(edit.new_files);
        }
        for change in new_files {
            change.file.handle.persist_file();
            for reference in &change.file.blob_references {
                reference.file.persist_file();
            }
        }
        ManifestWriter::create(target, MANIFEST_NUMBER, &version)?;
        ManifestWriter::install_pointer(target)
    }
}

/// Removes `MANIFEST` first, so that files that cannot be removed are not taken for a database.
fn remove_database_files(directory: &Directory) -> Result<()> {
    directory.remove(FileName::Manifest)?;
    directory.sync()?;
    for name in directory.list()?.iter().filter_map(|name| FileName::parse(name)) {
        if name != FileName::Lock {
            directory.remove(name)?;
        }
    }
    Ok(())
}
