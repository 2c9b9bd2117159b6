//! Cursors, which borrow each entry.

use std::fmt;

use crate::base::value::Value;
use crate::engine::DbIterator;
use crate::iterator::Direction;
use crate::util::error::Result;

/// A position among the entries as they were when the cursor was made. It borrows each entry, so a
/// scan allocates nothing for it.
///
/// A new cursor is on no entry, as is one that has run off either end or met an error. Only a seek
/// puts it on one. While it lives it keeps its memtables and tables from being freed.
///
/// ```
/// # let db = siftdb::Db::in_memory()?;
/// # for key in ["a", "b", "c"] { db.put(key, "12")?; }
/// let mut cursor = db.cursor();
/// let mut bytes = 0;
/// cursor.seek("b")?;
/// while let Some((_key, value)) = cursor.current() {
///     bytes += value.len();
///     cursor.move_next()?;
/// }
/// assert_eq!(bytes, 4);
/// # Ok::<(), siftdb::Error>(())
/// ```
pub struct Cursor {
    /// `None` if the cursor's range is known to be empty.
    iterator: Option<Box<DbIterator>>,
}

impl Cursor {
    pub(crate) fn new(iterator: Option<Box<DbIterator>>) -> Self {
        Self { iterator }
    }

    /// Goes to the first key at or after `key`.
    pub fn seek(&mut self, key: impl AsRef<[u8]>) -> Result<()> {
        self.move_with(|iterator| iterator.seek_to_key(key.as_ref()))
    }

    /// Goes to the first key.
    #[inline]
    pub fn seek_to_first(&mut self) -> Result<()> {
        self.move_with(|iterator| iterator.seek_to_start(Direction::Forward))
    }

    /// Goes to the last key.
    #[inline]
    pub fn seek_to_last(&mut self) -> Result<()> {
        self.move_with(|iterator| iterator.seek_to_start(Direction::Backward))
    }

    /// The key and value that the cursor is on.
    #[inline(always)]
    pub fn current(&self) -> Option<(&[u8], &[u8])> {
        let (key, value) = self.iterator.as_ref()?.get_entry()?;
        Some((key, value.bytes))
    }

    /// Moves to the next key.
    #[inline(always)]
    pub fn move_next(&mut self) -> Result<()> {
        self.step_iterator(Direction::Forward)
    }

    /// Moves to the previous key.
    #[inline(always)]
    pub fn move_prev(&mut self) -> Result<()> {
        self.step_iterator(Direction::Backward)
    }

    /// It takes no closure, which the compiler would leave as a call for each entry.
    #[inline(always)]
    fn step_iterator(&mut self, direction: Direction) -> Result<()> {
        match &mut self.iterator {
            Some(iterator) => iterator.step(direction),
            None => Ok(()),
        }
    }

    #[inline]
    fn move_with(&mut self, movement: impl FnOnce(&mut DbIterator) -> Result<()>) -> Result<()> {
        self.iterator.as_deref_mut().map_or(Ok(()), movement)
    }
}

impl fmt::Debug for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cursor").field(&self.current().map(|(key, _)| Value::from(key))).finish()
    }
}
