//! Creating, configuring and dropping keyspaces (RocksDB's column families). Each is a tree in the
//! version. All share one memtable and one WAL, so an idle keyspace holds no buffer and no WAL.

use super::Engine;
use crate::base::key::KeyspaceId;
use crate::options::KeyspaceOptions;
use crate::util::error::{Error, ErrorKind, Result};
use crate::version::{FileMetadata, KeyspaceDescriptor, VersionEdit};

const MAX_NAME_BYTES: usize = 255;

fn check_name(name: &str) -> Result<()> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    let message =
        format!("a keyspace's name takes 1 to {MAX_NAME_BYTES} bytes, not {}", name.len());
    Err(Error::invalid_input(message))
}

impl Engine {
    /// Finds the keyspace `name`, or creates it with `options`.
    pub fn open_keyspace(&self, name: &str, options: KeyspaceOptions) -> Result<KeyspaceId> {
        self.check_open()?;
        check_name(name)?;
        options.validate()?;
        if let Some(keyspace) = self.read_state.load().version.find_keyspace(name) {
            return Ok(keyspace);
        }
        if self.options.read_only {
            let message = format!("has no keyspace {name:?}");
            return Err(Error::for_path(
                ErrorKind::NotFound,
                self.get_directory().path(),
                &message,
            ));
        }

        let _guard = self.keyspace_lock.lock();
        let state = self.get_read_state();
        // Another thread may have created it meanwhile.
        if let Some(keyspace) = state.version.find_keyspace(name) {
            return Ok(keyspace);
        }
        if state.version.last_keyspace == KeyspaceId::MAX {
            return Err(Error::invalid_input("all keyspace ids have been used"));
        }
        let id = KeyspaceId(state.version.last_keyspace.0 + 1);
        let settings = options.apply_to(state.get_tree(KeyspaceId::DEFAULT)?.keyspace.settings);
        drop(state);
        self.snapshots.start_epoch(id);
        let keyspaces = vec![KeyspaceDescriptor { id, name: name.into(), settings }];
        self.versions.log_and_apply(VersionEdit {
            last_keyspace: Some(id),
            keyspaces,
            ..VersionEdit::default()
        })?;
        self.versions.remove_obsolete_files();
        Ok(id)
    }

    pub fn configure_keyspace(&self, keyspace: KeyspaceId, options: KeyspaceOptions) -> Result<()> {
        self.check_open()?;
        options.validate()?;
        let get_changed_descriptor = || -> Result<Option<KeyspaceDescriptor>> {
            let current = self.read_state.load().get_tree(keyspace)?.keyspace.clone();
            let settings = options.apply_to(current.settings);
            Ok((settings != current.settings).then_some(KeyspaceDescriptor { settings, ..current }))
        };
        if get_changed_descriptor()?.is_none() {
            return Ok(());
        }
        self.check_writable()?;
        let guard = self.keyspace_lock.lock();
        let keyspaces = get_changed_descriptor()?.into_iter().collect();
        self.versions.log_and_apply(VersionEdit { keyspaces, ..VersionEdit::default() })?;
        drop(guard);
        self.versions.remove_obsolete_files();
        self.scheduler.notify_changed([keyspace]);
        self.run_inline_compactions();
        Ok(())
    }

    /// Returns whether the keyspace existed.
    pub fn drop_keyspace(&self, name: &str) -> Result<bool> {
        self.check_writable()?;
        check_name(name)?;
        let guard = self.keyspace_lock.lock();
        let Some(keyspace) = self.read_state.load().version.find_keyspace(name) else {
            return Ok(false);
        };
        let pipeline = &self.commit_pipeline;
        let pause = pipeline.pause_writes();
        pipeline.replace_wal_if_needed(&pause)?;
        // The drop is durable at once, so the writes before it must be too.
        pipeline.group_commit.sync_appended()?;

        let state = self.get_read_state();
        let last_keyspace = state.version.last_keyspace;
        self.snapshots.retain_keyspace(&state, keyspace)?;
        let blob_files = FileMetadata::list_blob_files(state.get_tree(keyspace)?.iter_files());
        drop(state);
        let edit = VersionEdit { dropped_keyspaces: vec![keyspace], ..VersionEdit::default() };
        // After an error a crash could still drop the keyspace, and with it any later writes.
        let result = self.versions.log_and_apply(edit).inspect_err(|_| pipeline.invalidate_wal());
        self.snapshots.start_epoch(last_keyspace);
        drop((pause, guard));
        if result.is_ok() {
            self.versions.seal_manifest_best_effort();
            self.scheduler.notify_blob_garbage(blob_files);
        }
        self.versions.remove_obsolete_files();
        result.map(|()| true)
    }
}
