//! SSTables: immutable sorted files (LevelDB's `table/`). `docs/formats.md` has the layout.
//!
//! A table's filter and index are verified once and kept in memory, so a get decides without I/O
//! whether to read, and which one block. A block is verified each time it is read from the file or
//! its mapping. The block cache holds verified copies, which are not checked again.
//!
//! LevelDB keeps a filter for each 2 KiB of data and searches the index to find the right one. Here
//! one filter covers the table, so a key that it rejects accesses nothing else.

mod blob_sizes;
mod block;
mod block_cache;
mod block_reader;
mod buffer;
mod builder;
mod compression;
mod describe;
mod entry_listing;
mod filter;
mod format;
mod index;
mod iterator;
mod pinned_blocks;
mod prefix_filter;
mod reader;
mod salvage;
mod scan_observer;
mod verify;

pub(crate) use block_reader::TableContext;
pub(crate) use builder::{TableBuilder, TableWriterOptions};
pub(crate) use entry_listing::EntryListing;
pub(crate) use format::{Properties, RepairHints};
pub(crate) use iterator::TableIterator;
pub(crate) use reader::{Table, TableView};
pub(crate) use salvage::SalvageReader;
