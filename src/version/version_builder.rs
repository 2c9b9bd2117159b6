//! Applies edits to a version (LevelDB's `VersionSet::Builder`).
//!
//! Recovery and the running database use the same code, so an edit means the same to both. Only the
//! runs that the edits name are rebuilt, and each only once.

use std::any::Any;
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use super::{BlobReference, FileChange, FileMetadata, Run, RunId, Tree, Version, VersionEdit};
use crate::base::key::KeyspaceId;
use crate::fs::{FileName, FileNumber};
use crate::util::allocation::{
    HeadroomProbe, MAP_ENTRY_BYTES, check_headroom_decoded, reserve_decoded,
};
use crate::util::error::{Decoded, Malformed, require};

/// An estimate of the memory for a keyspace: its tree, its tree builder and their map entries.
const KEYSPACE_BYTES: usize = 1 << 10;
/// An estimate of the memory for a file change, which may allocate a map for a new run.
const FILE_CHANGE_BYTES: usize = 256;

/// Files that a version no longer names. A table or a blob file has its handle, whose reference
/// count shows whether it is in use.
pub(crate) type ObsoleteFiles = BTreeMap<FileName, Option<Arc<dyn Any + Send + Sync>>>;

pub(crate) struct VersionBuilder {
    version: Version,
    changed_trees: BTreeMap<KeyspaceId, TreeBuilder>,
    pub(super) obsolete_files: ObsoleteFiles,
    probe: HeadroomProbe,
}

impl VersionBuilder {
    pub(super) fn new(base: Version) -> Self {
        Self {
            version: base,
            changed_trees: BTreeMap::new(),
            obsolete_files: ObsoleteFiles::new(),
            probe: HeadroomProbe::default(),
        }
    }

    /// The version that results from `edits`, and the files that they make obsolete.
    pub fn apply_edits<'a>(
        base: Version,
        edits: impl IntoIterator<Item = &'a VersionEdit>,
    ) -> Decoded<(Version, ObsoleteFiles)> {
        let mut builder = Self::new(base);
        edits.into_iter().try_for_each(|edit| builder.apply_edit(edit))?;
        builder.finish()
    }

    pub(super) fn apply_edit(&mut self, edit: &VersionEdit) -> Decoded<()> {
        let version = &mut self.version;
        version.hash_seed = edit.hash_seed.unwrap_or(version.hash_seed);
        version.last_sequence = version.last_sequence.max(edit.last_sequence.unwrap_or_default());
        version.last_keyspace = version.last_keyspace.max(edit.last_keyspace.unwrap_or_default());
        version.log_number = version.log_number.max(edit.log_number.unwrap_or_default());
        let change_count = edit.logs.len() + edit.deleted_files.len() + edit.new_files.len();
        self.probe.add_decoded_bytes(change_count * FILE_CHANGE_BYTES)?;
        reserve_decoded(&mut version.logs, edit.logs.len())?;
        for log in &edit.logs {
            match version.logs.binary_search_by_key(&log.number, |live| live.number) {
                Ok(index) => version.logs[index] = *log,
                Err(index) => version.logs.insert(index, *log),
            }
        }
        let is_obsolete = |number| number < version.log_number || Some(number) == edit.unused_log;
        for log in version.logs.extract_if(.., |log| is_obsolete(log.number)) {
            self.obsolete_files.insert(FileName::Log(log.number), None);
        }

        for keyspace in &edit.keyspaces {
            let is_valid = keyspace.id <= version.last_keyspace
                && keyspace.name.is_empty() == (keyspace.id == KeyspaceId::DEFAULT)
                && version.find_keyspace(&keyspace.name).is_none_or(|id| id == keyspace.id);
            require(is_valid, "a keyspace has an invalid id or name")?;
            let runs = copy_runs(
                version.get_tree(keyspace.id).map_or(&[], |tree| &tree.runs),
                &mut self.probe,
            )?;
            version.insert_tree(Arc::new(Tree::new(keyspace.clone(), runs)));
        }
        for &keyspace in &edit.dropped_keyspaces {
            require(keyspace != KeyspaceId::DEFAULT, "the default keyspace is dropped")?;
            self.finish_tree(keyspace)?;
            let tree = self.version.get_tree(keyspace).cloned().unwrap_or_default();
            self.probe.add_decoded_bytes(tree.iter_files().count() * MAP_ENTRY_BYTES)?;
            tree.iter_files().try_for_each(|file| self.remove_file(file))?;
            self.version.remove_tree(keyspace);
        }

        for FileChange { keyspace, run, file } in &edit.deleted_files {
            if let Some(tree) = self.get_tree_builder(*keyspace)? {
                let file = tree.remove_file(*run, *file)?;
                self.remove_file(&file)?;
            }
        }
        for FileChange { keyspace, run, file } in &edit.new_files {
            require(
                file.max_sequence <= self.version.last_sequence,
                "a table is newer than the manifest",
            )?;
            if let Some(tree) = self.get_tree_builder(*keyspace)? {
                tree.add_file(*run, file.clone())?;
                self.add_file(*keyspace, file)?;
            } else {
                self.mark_obsolete(file);
            }
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Decoded<(Version, ObsoleteFiles)> {
        while let Some(&keyspace) = self.changed_trees.keys().next() {
            self.finish_tree(keyspace)?;
        }
        Ok((self.version, self.obsolete_files))
    }

    /// Accounts for a table that has joined a run of `keyspace`.
    fn add_file(&mut self, keyspace: KeyspaceId, file: &FileMetadata) -> Decoded<()> {
        self.probe.add_decoded_bytes(file.blob_references.len() * FILE_CHANGE_BYTES)?;
        self.obsolete_files.remove(&file.get_name());
        for reference in &file.blob_references {
            self.version.blob_files.add_reference(reference);
            self.obsolete_files.remove(&reference.file.name);
            reference.file.keyspaces.lock().insert(keyspace);
        }
        Ok(())
    }

    /// Accounts for a table that has left its run.
    fn remove_file(&mut self, file: &FileMetadata) -> Decoded<()> {
        self.probe.add_decoded_bytes(file.blob_references.len() * FILE_CHANGE_BYTES)?;
        for reference in &file.blob_references {
            self.version.blob_files.remove_reference(reference);
        }
        self.mark_obsolete(file);
        Ok(())
    }

    /// Marks a table that is in no run, and those of its blob files that no other table needs.
    fn mark_obsolete(&mut self, file: &FileMetadata) {
        self.obsolete_files.insert(file.get_name(), Some(file.handle.clone()));
        for BlobReference { file, .. } in &file.blob_references {
            if self.version.blob_files.get(file.number).is_none() {
                self.obsolete_files.insert(file.name, Some(file.clone()));
            }
        }
    }

    /// `None` if the keyspace does not exist.
    fn get_tree_builder(&mut self, keyspace: KeyspaceId) -> Decoded<Option<&mut TreeBuilder>> {
        let Some(tree) = self.version.get_tree(keyspace) else { return Ok(None) };
        Ok(Some(match self.changed_trees.entry(keyspace) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(TreeBuilder::new(tree, &mut self.probe)?),
        }))
    }

    fn finish_tree(&mut self, keyspace: KeyspaceId) -> Decoded<()> {
        if let Some(builder) = self.changed_trees.remove(&keyspace)
            && let Some(tree) = self.version.get_tree(keyspace)
        {
            let tree = Tree::new(tree.keyspace.clone(), builder.finish(&mut self.probe)?);
            self.version.insert_tree(Arc::new(tree));
        }
        Ok(())
    }
}

/// Adds files to the runs of one tree, and removes files from them.
pub(crate) struct TreeBuilder {
    /// The runs that have not changed.
    runs: Vec<Arc<Run>>,
    changed_runs: BTreeMap<RunId, BTreeMap<FileNumber, Arc<FileMetadata>>>,
}

impl TreeBuilder {
    fn new(base: &Tree, probe: &mut HeadroomProbe) -> Decoded<Self> {
        Ok(Self { runs: copy_runs(&base.runs, probe)?, changed_runs: BTreeMap::new() })
    }

    /// The runs of `base` after the file changes in `edit`, for a tree that is in no version.
    pub fn apply_file_changes(base: &Tree, edit: &VersionEdit) -> Decoded<Vec<Arc<Run>>> {
        let probe = &mut HeadroomProbe::default();
        let mut builder = Self::new(base, probe)?;
        for change in &edit.deleted_files {
            builder.remove_file(change.run, change.file)?;
        }
        for change in &edit.new_files {
            builder.add_file(change.run, change.file.clone())?;
        }
        builder.finish(probe)
    }

    fn add_file(&mut self, run: RunId, file: Arc<FileMetadata>) -> Decoded<()> {
        self.get_files(run)?.insert(file.get_number(), file);
        Ok(())
    }

    fn remove_file(&mut self, run: RunId, number: FileNumber) -> Decoded<Arc<FileMetadata>> {
        let file = self.get_files(run)?.remove(&number);
        file.ok_or(Malformed::Corrupt("a version edit deletes a table that is not in its run"))
    }

    /// The tree's runs, newest first.
    fn finish(mut self, probe: &mut HeadroomProbe) -> Decoded<Vec<Arc<Run>>> {
        reserve_decoded(&mut self.runs, self.changed_runs.len())?;
        for (id, files) in self.changed_runs {
            // For the sorted list, and the run with its file index.
            probe.add_decoded_bytes(size_of::<Run>() + files.len() * MAP_ENTRY_BYTES)?;
            let mut files: Vec<_> = files.into_values().collect();
            files.sort_unstable_by(|a, b| a.span.start.cmp(&b.span.start));
            require(Run::are_disjoint_and_sorted(&files), "the tables of a run overlap")?;
            self.runs.extend(Run::new(id, files));
        }
        self.runs.sort_unstable_by_key(|run| run.id);
        Ok(self.runs)
    }

    fn get_files(&mut self, id: RunId) -> Decoded<&mut BTreeMap<FileNumber, Arc<FileMetadata>>> {
        let entry = match self.changed_runs.entry(id) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let index = self.runs.binary_search_by_key(&id, |run| run.id);
        let run = index.ok().map(|index| self.runs.remove(index));
        let files = run.as_ref().map_or(&[][..], |run| &run.files);
        check_headroom_decoded(files.len() * MAP_ENTRY_BYTES)?;
        Ok(entry.insert(files.iter().map(|file| (file.get_number(), file.clone())).collect()))
    }
}

/// The runs for a new tree. It also checks that there is memory for the tree itself.
fn copy_runs(runs: &[Arc<Run>], probe: &mut HeadroomProbe) -> Decoded<Vec<Arc<Run>>> {
    probe.add_decoded_bytes(KEYSPACE_BYTES + size_of_val(runs))?;
    Ok(runs.to_vec())
}
