//! The handles that exist, by file number, so that all users of a file share one.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::fs::FileNumber;
use crate::util::allocation::allocate_items;
use crate::util::error::{Decoded, Malformed};

pub(super) struct HandleRegistry<Handle>(Mutex<HashMap<FileNumber, Weak<Handle>>>);

impl<Handle> HandleRegistry<Handle> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn find_handle(&self, number: FileNumber) -> Option<Arc<Handle>> {
        self.0.lock().get(&number).and_then(Weak::upgrade)
    }

    pub fn insert_handle(&self, number: FileNumber, handle: Handle) -> Decoded<Arc<Handle>> {
        // It is declared first, because dropping it takes the lock.
        let handle = Arc::new(handle);
        let mut handles = self.0.lock();
        let map_bytes = 2 * handles.len() * size_of::<(FileNumber, Weak<Handle>)>();
        handles.try_reserve(1).map_err(|_| Malformed::OutOfMemory(map_bytes))?;
        handles.insert(number, Arc::downgrade(&handle));
        drop(handles);
        Ok(handle)
    }

    /// Called by the destructor of the handle of `number`.
    pub fn remove_dropped_handle(&self, number: FileNumber) {
        let mut handles = self.0.lock();
        if handles.get(&number).is_some_and(|handle| handle.strong_count() == 0) {
            handles.remove(&number);
        }
    }

    /// In order of file number. Without memory for the list, it is empty.
    pub fn list_handles(&self) -> impl Iterator<Item = Arc<Handle>> {
        let handles = self.0.lock();
        let mut list = Vec::new();
        if let Ok(space) = allocate_items(handles.len()) {
            list = space;
            list.extend(
                handles.iter().filter_map(|(&number, handle)| Some((number, handle.upgrade()?))),
            );
        }
        drop(handles);
        list.sort_unstable_by_key(|&(number, _)| number);
        list.into_iter().map(|(_, handle)| handle)
    }
}
