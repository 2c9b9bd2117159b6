//! Iterators, which copy each entry.

use std::fmt;
use std::iter::FusedIterator;

use super::Cursor;
use crate::base::value::{Value, ValueRef};
use crate::engine::DbIterator;
use crate::iterator::Direction;
use crate::util::error::Result;

/// Keys and values in key order, from either end, as they were when the iterator was made.
///
/// After an error it ends. While it lives it keeps its memtables and tables from being freed.
///
/// ```
/// # let db = siftdb::Db::in_memory()?;
/// # for key in ["log/1", "log/2", "user/1"] { db.put(key, "")?; }
/// let (newest, _) = db.prefix("log/").next_back().expect("there are two")?;
/// assert_eq!(&*newest, b"log/2");
/// assert_eq!(db.range("log/2"..).count(), 2);
/// # Ok::<(), siftdb::Error>(())
/// ```
#[must_use = "an iterator reads nothing until it is advanced"]
pub struct Iter {
    /// Each end, once it has started, is positioned on the entry that it last returned. `front` is
    /// `None` if the range is known to be empty.
    front: Option<Box<DbIterator>>,
    back: Option<Box<DbIterator>>,
    is_finished: bool,
}

impl Iter {
    #[inline]
    pub(crate) fn new(front: Option<Box<DbIterator>>) -> Self {
        Self { is_finished: front.is_none(), front, back: None }
    }

    /// An unpositioned cursor over this iterator's whole range, which no seek or move leaves. It
    /// skips the same memtables and tables by their prefix filters.
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// # for key in ["log/1", "log/2", "user/1"] { db.put(key, "")?; }
    /// let mut cursor = db.prefix("log/").into_cursor();
    /// cursor.seek("log/2")?;
    /// assert_eq!(cursor.current().map(|(key, _)| key), Some(&b"log/2"[..]));
    /// cursor.move_next()?;
    /// assert_eq!(cursor.current(), None);
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    #[inline]
    pub fn into_cursor(mut self) -> Cursor {
        self.front.iter_mut().for_each(|iterator| iterator.invalidate_position());
        Cursor::new(self.front)
    }

    /// The keys alone. It reads no value from a blob file, and copies none.
    ///
    /// ```
    /// # let db = siftdb::Db::in_memory()?;
    /// # for key in ["log/1", "log/2", "user/1"] { db.put(key, "")?; }
    /// let keys = db.prefix("log/").keys().collect::<Result<Vec<_>, _>>()?;
    /// assert_eq!(keys, ["log/1", "log/2"]);
    /// # Ok::<(), siftdb::Error>(())
    /// ```
    pub fn keys(mut self) -> Keys {
        self.front.iter_mut().chain(&mut self.back).for_each(|end| end.reads_blobs = false);
        Keys(self)
    }

    #[inline]
    fn next_entry<T>(
        &mut self,
        direction: Direction,
        copy: impl Fn(&[u8], ValueRef<'_>) -> Result<T>,
    ) -> Option<Result<T>> {
        if self.is_finished {
            return None;
        }
        let item = self.try_next_entry(direction, copy).transpose();
        self.is_finished = !matches!(item, Some(Ok(_)));
        item
    }

    #[inline]
    fn try_next_entry<T>(
        &mut self,
        direction: Direction,
        copy: impl Fn(&[u8], ValueRef<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(front) = self.front.as_deref_mut() else { return Ok(None) };
        let (iterator, other_end) = match direction {
            Direction::Forward => (front, self.back.as_deref()),
            Direction::Backward => {
                (&mut **self.back.get_or_insert_with(|| front.clone_unpositioned()), Some(&*front))
            }
        };
        iterator.start_or_step(direction)?;
        let other_key = other_end.and_then(DbIterator::get_entry).map(|(key, _)| key);
        match iterator.get_entry() {
            Some((key, value)) if Some(key) != other_key => copy(key, value).map(Some),
            _ => Ok(None),
        }
    }
}

#[inline]
fn copy_entry(key: &[u8], value: ValueRef<'_>) -> Result<(Value, Value)> {
    Ok((key.into(), value.to_value()?))
}

impl Iterator for Iter {
    type Item = Result<(Value, Value)>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.next_entry(Direction::Forward, copy_entry)
    }

    fn last(mut self) -> Option<Self::Item> {
        self.next_back()
    }
}

impl DoubleEndedIterator for Iter {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        self.next_entry(Direction::Backward, copy_entry)
    }
}

impl FusedIterator for Iter {}

impl fmt::Debug for Iter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Iter").finish_non_exhaustive()
    }
}

/// The keys of an [`Iter`], from [`Iter::keys`].
#[derive(Debug)]
#[must_use = "an iterator reads nothing until it is advanced"]
pub struct Keys(Iter);

impl Iterator for Keys {
    type Item = Result<Value>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.next_entry(Direction::Forward, |key, _| Ok(key.into()))
    }

    fn last(mut self) -> Option<Self::Item> {
        self.next_back()
    }
}

impl DoubleEndedIterator for Keys {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        self.0.next_entry(Direction::Backward, |key, _| Ok(key.into()))
    }
}

impl FusedIterator for Keys {}
