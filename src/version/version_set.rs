//! Owns the manifest and the current version (LevelDB's `VersionSet::LogAndApply`), and removes
//! obsolete files.
//!
//! Invariants:
//!
//! 1. The manifest names a file before any reader or writer uses it.
//! 2. A file is removed only when no manifest that a crash could leave names it, and no reader
//!    holds it.
//! 3. A manifest log is never appended to after an error, or by a later open.

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::version_builder::ObsoleteFiles;
use super::{ManifestWriter, TableCache, Version, VersionBuilder, VersionEdit};
use crate::fs::{Directory, FileName, FileNumber};
use crate::util::allocation::{MAP_ENTRY_BYTES, allocate_items, check_headroom};
use crate::util::error::{Error, Result};
use crate::util::unwind::catch_panic;

/// A new manifest log is started once the old one is this much longer than twice the live state.
/// So the bytes written are proportional to the edits, and the size to the live state.
const MANIFEST_SLACK_BYTES: u64 = 8 << 10;

type VersionListener = Box<dyn Fn(&Version) + Send + Sync>;

pub(crate) struct VersionSet {
    table_cache: TableCache,
    current: ArcSwap<Version>,
    /// Called with each new version, in order, before the edit's caller returns. `Engine::open` sets
    /// it to call `SharedReadState::install_version`.
    listener: VersionListener,
    /// Edits that arrived during a sync. The next thread to lock `state` commits them together.
    pending_edits: Mutex<Vec<PendingEdit>>,
    state: Mutex<State>,
}

struct PendingEdit {
    edit: VersionEdit,
    result: Arc<OnceLock<Result<()>>>,
}

struct State {
    /// The directory's lock. Without it, nothing may be changed.
    directory_lock: Option<Box<dyn Any + Send>>,
    /// `None` after an open and after an error. The manifest on disk may then differ from the
    /// current version.
    manifest: Option<ManifestWriter>,
    last_manifest_number: FileNumber,
    /// Files that no manifest names, whichever one a crash leaves.
    obsolete_files: ObsoleteFiles,
    /// Files that only the manifest on disk may name. A new manifest log makes them obsolete.
    possibly_live_files: ObsoleteFiles,
}

impl VersionSet {
    /// `version` comes from the manifest log `manifest_number`. A read-only database has no lock.
    pub fn new(
        table_cache: TableCache,
        version: Version,
        manifest_number: FileNumber,
        directory_lock: Option<Box<dyn Any + Send>>,
        listener: VersionListener,
    ) -> Self {
        let state = State {
            directory_lock,
            manifest: None,
            last_manifest_number: manifest_number,
            obsolete_files: ObsoleteFiles::new(),
            possibly_live_files: ObsoleteFiles::new(),
        };
        let (current, pending_edits) = (ArcSwap::from_pointee(version), Mutex::default());
        Self { table_cache, current, listener, pending_edits, state: Mutex::new(state) }
    }

    pub fn get_current(&self) -> Arc<Version> {
        self.current.load_full()
    }

    /// Makes `edit` durable, and then installs the new version. After an error the current version
    /// is unchanged, but a crash may still apply the edit until [`ensure_manifest_current`](Self::ensure_manifest_current)
    /// or another edit succeeds. Either way, new files that end up unused are removed.
    pub fn log_and_apply(&self, edit: VersionEdit) -> Result<()> {
        let result = Arc::new(OnceLock::new());
        self.pending_edits.lock().push(PendingEdit { edit, result: result.clone() });
        let mut state = self.state.lock();
        result.get().cloned().unwrap_or_else(|| {
            let group = std::mem::take(&mut *self.pending_edits.lock());
            let group_result =
                catch_panic("update the manifest of", self.get_directory().path(), || {
                    self.commit_group(&mut state, &group)
                });
            for pending in group {
                pending.result.get_or_init(|| group_result.clone());
            }
            group_result
        })
    }

    /// Frees the space of obsolete files, and ensures that the manifest on disk describes the current
    /// version. Jobs call it before they create files, so that a full disk or a failing manifest
    /// cannot make files accumulate.
    pub fn ensure_manifest_current(&self) -> Result<()> {
        self.remove_obsolete_files();
        self.replace_failed_manifest()
    }

    /// Starts a new manifest log, if there is none or a write to it has failed.
    pub fn replace_failed_manifest(&self) -> Result<()> {
        if self.state.lock().manifest.is_none() {
            self.log_and_apply(VersionEdit::default())?;
            self.remove_obsolete_files();
        }
        Ok(())
    }

    /// The caller holds the lock on `state`.
    fn commit_group(&self, state: &mut State, group: &[PendingEdit]) -> Result<()> {
        let directory = self.get_directory();
        if state.directory_lock.is_none() {
            return Err(Error::closed());
        }
        let edits = group.iter().map(|pending| &pending.edit);
        // Only a table whose contents contradict its metadata can make an edit invalid.
        let (version, obsolete_files) =
            VersionBuilder::apply_edits(Version::clone(&self.current.load()), edits.clone())
                .map_err(|cause| cause.at(&directory.get_path(FileName::Manifest), 0))?;

        // The new files enter two maps, and nothing may fail once the edits are durable.
        let new_file_count: usize = edits.clone().map(|edit| edit.new_files.len()).sum();
        check_headroom((2 * new_file_count + obsolete_files.len()) * MAP_ENTRY_BYTES)?;

        // From here on, the disk may name the new files. They are obsolete unless the write succeeds.
        let created_files = list_created_files(edits.clone(), &self.current.load());
        state.possibly_live_files.extend(created_files.clone());
        let max_len = 2 * version.estimate_encoded_bytes() + MANIFEST_SLACK_BYTES;
        state.manifest = match state.manifest.take() {
            Some(mut manifest) if manifest.get_len() <= max_len => {
                manifest.append_edits(directory, edits)?;
                // The edits are durable. If this fails, the next edit starts a new log.
                manifest.append_sync_point(directory).ok().map(|()| manifest)
            }
            _ => Some(self.start_manifest(state, &version)?),
        };
        for name in created_files.keys() {
            state.possibly_live_files.remove(name);
        }
        state.obsolete_files.extend(std::mem::take(&mut state.possibly_live_files));
        state.obsolete_files.extend(obsolete_files);

        // A flush takes its keyspaces from `current`, so that must never lag behind what writers see.
        let version = Arc::new(version);
        self.current.store(version.clone());
        (self.listener)(&version);
        Ok(())
    }

    fn start_manifest(&self, state: &mut State, version: &Version) -> Result<ManifestWriter> {
        let (directory, previous_number) = (self.get_directory(), state.last_manifest_number);
        let number = FileNumber(previous_number.0 + 1);
        state.obsolete_files.remove(&FileName::ManifestLog(number));
        // Nothing names the new log yet, so a retry replaces it instead of adding another.
        let manifest = ManifestWriter::create(directory, number, version)?;
        if previous_number.0 > 0 {
            state.possibly_live_files.insert(FileName::ManifestLog(previous_number), None);
        }
        state.last_manifest_number = number;
        ManifestWriter::install_pointer(directory)?;
        Ok(manifest)
    }

    /// Removes the files in `listing` that the manifest does not name. Those in `possibly_live` are
    /// kept until a new manifest log is durable. The others go at once, because they may be
    /// occupying the space that the open needs.
    pub fn remove_unreferenced_files(
        &self,
        listing: &[FileName],
        possibly_live: &[FileName],
    ) -> Result<()> {
        let mut state = self.state.lock();
        let current_manifest = FileName::ManifestLog(state.last_manifest_number);
        check_headroom((listing.len() + possibly_live.len()) * MAP_ENTRY_BYTES)?;
        let mut live: HashSet<_> = self.current.load().iter_file_names().collect();
        live.extend([FileName::Lock, FileName::Manifest, FileName::NextManifest, current_manifest]);
        let unreferenced = listing.iter().filter(|name| !live.contains(name));
        if listing.contains(&FileName::Manifest) {
            // A killed process may have renamed `MANIFEST` without syncing the directory. No file
            // may be removed or created until that rename is durable.
            self.get_directory().sync()?;
        }
        let possibly_live: HashSet<_> = possibly_live.iter().collect();
        for &name in unreferenced {
            if possibly_live.contains(&name) {
                state.possibly_live_files.insert(name, None);
            } else if self.get_directory().remove(name).is_err() {
                state.obsolete_files.insert(name, None);
            }
        }
        Ok(())
    }

    /// Removes the obsolete files that no reader holds.
    pub fn remove_obsolete_files(&self) {
        self.remove_files(false);
    }

    /// Records the manifest log's length, so that any later truncation is detected as corruption.
    pub fn seal_manifest(&self) -> Result<()> {
        self.ensure_manifest_current()?;
        let mut state = self.state.lock();
        let manifest = state.manifest.take().ok_or_else(Error::closed)?;
        manifest.write_pointer(self.get_directory())?;
        state.manifest = Some(manifest);
        Ok(())
    }

    /// Seals the manifest after an edit whose loss no other file would reveal. The edit is already
    /// durable, so a failure is only logged, and the next edit starts a new manifest log.
    pub fn seal_manifest_best_effort(&self) {
        let path = self.get_directory().path();
        if let Err(error) = catch_panic("seal the manifest of", path, || self.seal_manifest()) {
            tracing::warn!(%error, "sealing the manifest failed");
        }
    }

    /// Removes all obsolete files, even those that readers hold, and unlocks the directory.
    pub fn release_directory(&self) {
        self.remove_files(true);
        self.get_directory().release();
        let mut state = self.state.lock();
        (state.manifest, state.directory_lock) = (None, None);
    }

    fn remove_files(&self, includes_used_files: bool) {
        let mut state = self.state.lock();
        if state.directory_lock.is_none() {
            return;
        }
        // Without memory, the files stay until the next call or the next open.
        let Ok(mut removable) = allocate_items(state.obsolete_files.len()) else { return };
        removable.extend(state.obsolete_files.extract_if(.., |_, handle| {
            includes_used_files
                || handle.as_ref().is_none_or(|handle| Arc::strong_count(handle) == 1)
        }));
        drop(state);
        for (name, handle) in removable {
            // Unmapping is slow, so it happens here and not in the last reader.
            drop(handle);
            if self.get_directory().remove(name).is_err() {
                self.state.lock().obsolete_files.insert(name, None);
            }
        }
    }

    fn get_directory(&self) -> &Directory {
        self.table_cache.get_directory()
    }
}

/// The WALs, tables and blob files that `edits` add to `current`. From now on the version set removes them.
fn list_created_files<'a>(
    edits: impl Iterator<Item = &'a VersionEdit>,
    current: &Version,
) -> ObsoleteFiles {
    let mut files = ObsoleteFiles::new();
    for edit in edits {
        for log in &edit.logs {
            if current.logs.iter().all(|live| live.number != log.number) {
                files.insert(FileName::Log(log.number), None);
            }
        }
        for change in &edit.new_files {
            if change.file.handle.persist_file() {
                files.insert(change.file.get_name(), Some(change.file.handle.clone()));
            }
            for reference in &change.file.blob_references {
                if reference.file.persist_file() {
                    files.insert(reference.file.name, Some(reference.file.clone()));
                }
            }
        }
    }
    files
}
