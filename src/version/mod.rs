//! Which tables exist, and their order of age (LevelDB's `db/version_set.cc`).
//!
//! A [`Version`] has a [`Tree`] for each keyspace. A tree is a list of sorted [`Run`]s, newest
//! first, and a run is a list of [`FileMetadata`]. One invariant underlies everything: **every
//! version of a key in one run is newer than every version of it in the later runs.** Each of
//! LevelDB's level 0 files corresponds to a run in level 0, and each of its deeper levels to one
//! run. Tiered compaction allows several runs in any level.
//!
//! These types are immutable. [`VersionSet`] appends a [`VersionEdit`] to the manifest and builds a
//! new version that shares whatever the edit left unchanged. Readers keep the old version.

mod blob_file;
mod blob_file_set;
mod file_index;
mod file_metadata;
mod format_v1;
mod handle_registry;
mod manifest;
mod run;
mod run_iterator;
mod snapshot_list;
mod stored_file;
mod table_cache;
mod tree;
mod version_builder;
mod version_edit;
mod version_set;

use std::sync::Arc;

pub(crate) use blob_file::{BlobAccess, BlobFile, BlobValue, ReadPurpose};
pub(crate) use blob_file_set::{BlobFileSet, BlobReference};
pub(crate) use file_metadata::{FileMetadata, TableTotals};
pub(crate) use manifest::{ManifestWriter, StoredManifest, read_manifest_edits};
use rpds::RedBlackTreeMapSync;
pub(crate) use run::{Run, RunId};
pub(crate) use run_iterator::RunIterator;
pub(crate) use snapshot_list::{SnapshotList, SnapshotStripes};
pub(crate) use stored_file::{StoredFile, TemporaryFile};
pub(crate) use table_cache::TableCache;
pub(crate) use tree::{KeyspaceDescriptor, Tree};
pub(crate) use tree::{LEVEL0_SLOWDOWN_TRIGGER, LEVEL0_STOP_TRIGGER};
pub(crate) use version_builder::{TreeBuilder, VersionBuilder};
pub(crate) use version_edit::{FileChange, LiveLog, VersionEdit};
pub(crate) use version_set::VersionSet;

use crate::base::key::{HashSeed, KeyspaceId, SequenceNumber};
use crate::fs::{FileName, FileNumber};
use crate::options::settings::Settings;
use crate::util::allocation::{collect_items, push_item, reserve_items};
use crate::util::error::Result;

/// Everything that the manifest records. The maps are persistent, so a clone takes constant time
/// and a change to one keyspace takes logarithmic time.
#[derive(Clone)]
pub(crate) struct Version {
    /// Also in `trees`. Most reads use it, and save the search.
    default_tree: Arc<Tree>,
    trees: RedBlackTreeMapSync<KeyspaceId, Arc<Tree>>,
    keyspaces_by_name: RedBlackTreeMapSync<Arc<str>, KeyspaceId>,
    pub hash_seed: HashSeed,
    /// The last write that has been flushed or bulk loaded. Later writes are only in the WALs.
    pub last_sequence: SequenceNumber,
    /// Ids are never reused, so a WAL's writes to a dropped keyspace stay dropped.
    pub last_keyspace: KeyspaceId,
    /// The WALs with lower numbers are obsolete.
    pub log_number: FileNumber,
    /// The live WALs, oldest first.
    pub logs: Vec<LiveLog>,
    pub blob_files: BlobFileSet,
    /// No keyspace has a smaller `min_blob_size`.
    pub smallest_blob_size: usize,
    /// Sums over all trees, which are maintained so that nothing has to visit every keyspace.
    pub totals: TableTotals,
    /// The number of trees with more than [`LEVEL0_SLOWDOWN_TRIGGER`] runs to compact.
    pub backlogged_tree_count: usize,
    keyspace_metadata_bytes: u64,
}

impl Version {
    /// A version with only an empty default keyspace.
    pub fn new(hash_seed: HashSeed) -> Self {
        let default_tree = Arc::new(Tree::default());
        Self {
            trees: RedBlackTreeMapSync::new_sync()
                .insert(KeyspaceId::DEFAULT, default_tree.clone()),
            default_tree,
            keyspaces_by_name: RedBlackTreeMapSync::new_sync(),
            hash_seed,
            last_sequence: SequenceNumber::ZERO,
            last_keyspace: KeyspaceId::DEFAULT,
            log_number: FileNumber(0),
            logs: Vec::new(),
            blob_files: BlobFileSet::default(),
            smallest_blob_size: Settings::default().min_blob_size,
            totals: TableTotals::default(),
            backlogged_tree_count: 0,
            keyspace_metadata_bytes: KeyspaceDescriptor::default().estimate_encoded_bytes(),
        }
    }

    #[inline]
    pub fn get_tree(&self, keyspace: KeyspaceId) -> Option<&Arc<Tree>> {
        if keyspace == KeyspaceId::DEFAULT {
            Some(&self.default_tree)
        } else {
            self.trees.get(&keyspace)
        }
    }

    /// In order of keyspace id.
    pub fn iter_trees(&self) -> impl Iterator<Item = &Arc<Tree>> {
        self.trees.values()
    }

    pub fn find_keyspace(&self, name: &str) -> Option<KeyspaceId> {
        self.keyspaces_by_name.get(name).copied()
    }

    /// The names of all keyspaces but the default one, in order.
    pub fn iter_keyspace_names(&self) -> impl Iterator<Item = &str> {
        self.keyspaces_by_name.keys().map(|name| &**name)
    }

    pub fn iter_files(&self) -> impl Iterator<Item = &Arc<FileMetadata>> {
        self.iter_trees().flat_map(|tree| tree.iter_files())
    }

    /// The live tables, and then the live blob files.
    pub fn iter_stored_files(&self) -> impl Iterator<Item = &StoredFile> {
        let tables = self.iter_files().map(|file| &**file.handle);
        tables.chain(self.blob_files.iter().map(|total| &**total.file))
    }

    /// The live WALs, tables and blob files.
    pub fn iter_file_names(&self) -> impl Iterator<Item = FileName> {
        let logs = self.logs.iter().map(|log| FileName::Log(log.number));
        logs.chain(self.iter_stored_files().map(|file| file.name))
    }

    pub fn update_settings(
        &mut self,
        keyspace: KeyspaceId,
        update: impl FnOnce(Settings) -> Settings,
    ) {
        if let Some(tree) = self.get_tree(keyspace) {
            let mut tree = Tree::new(tree.keyspace.clone(), tree.runs.clone());
            tree.keyspace.settings = update(tree.keyspace.settings);
            self.insert_tree(Arc::new(tree));
        }
    }

    /// A version with the same counters in which only `tree` has tables.
    pub fn isolate_tree(&self, tree: Arc<Tree>) -> Self {
        let mut version = Self { last_sequence: self.last_sequence, ..Self::new(self.hash_seed) };
        for reference in tree.iter_files().flat_map(|file| &file.blob_references) {
            version.blob_files.add_reference(reference);
        }
        version.insert_tree(tree);
        version
    }

    /// The edit that builds this version from an empty one.
    pub fn to_edit(&self) -> Result<VersionEdit> {
        let mut edit = VersionEdit {
            hash_seed: Some(self.hash_seed),
            last_sequence: Some(self.last_sequence),
            last_keyspace: Some(self.last_keyspace),
            logs: collect_items(self.logs.iter().copied())?,
            ..VersionEdit::default()
        };
        for tree in self.iter_trees() {
            push_item(&mut edit.keyspaces, tree.keyspace.clone())?;
            for run in &tree.runs {
                reserve_items(&mut edit.new_files, run.files.len())?;
                edit.add_files(tree.keyspace.id, run.id, run.files.iter().cloned());
            }
        }
        Ok(edit)
    }

    /// The approximate encoded size of [`to_edit`](Self::to_edit).
    fn estimate_encoded_bytes(&self) -> u64 {
        self.keyspace_metadata_bytes + self.totals.metadata_bytes
    }

    /// Adds or replaces a tree.
    fn insert_tree(&mut self, tree: Arc<Tree>) {
        let KeyspaceDescriptor { id, name, .. } = &tree.keyspace;
        self.remove_tree(*id);
        self.totals += tree.compute_totals();
        self.smallest_blob_size = self.smallest_blob_size.min(tree.keyspace.settings.min_blob_size);
        self.backlogged_tree_count +=
            usize::from(tree.get_level0_backlog() > LEVEL0_SLOWDOWN_TRIGGER);
        self.keyspace_metadata_bytes += tree.keyspace.estimate_encoded_bytes();
        if *id == KeyspaceId::DEFAULT {
            self.default_tree = tree.clone();
        } else {
            self.keyspaces_by_name.insert_mut(name.clone(), *id);
        }
        self.trees.insert_mut(*id, tree.clone());
    }

    fn remove_tree(&mut self, keyspace: KeyspaceId) {
        let Some(tree) = self.trees.get(&keyspace).cloned() else { return };
        self.totals -= tree.compute_totals();
        self.backlogged_tree_count -=
            usize::from(tree.get_level0_backlog() > LEVEL0_SLOWDOWN_TRIGGER);
        self.keyspace_metadata_bytes -= tree.keyspace.estimate_encoded_bytes();
        self.keyspaces_by_name.remove_mut(&tree.keyspace.name);
        self.trees.remove_mut(&keyspace);
    }
}
