//! General-purpose code that knows nothing of the database (LevelDB's `util/`).

pub(crate) mod allocation;
pub(crate) mod bytewise;
pub(crate) mod coding;
pub(crate) mod compression;
pub(crate) mod error;
pub(crate) mod hash;
pub(crate) mod huge_page_pool;
pub(crate) mod memory;
pub(crate) mod search_tree;
pub(crate) mod sync;
pub(crate) mod unwind;
#[cfg_attr(not(feature = "zstd"), path = "zstd_unavailable.rs")]
pub(crate) mod zstd;
