//! The engine through its public API. One binary, so that the suite links once.

mod allocator;
mod api;
mod bulk_load;
mod checkpoints;
mod compaction;
mod compression;
mod crashes;
mod damage;
mod estimates;
mod explain;
mod faults;
mod filters;
mod formats;
mod keyspaces;
mod model;
mod nonsense;
mod processes;
mod races;
mod range_deletion;
mod recovery;
mod resources;
mod script;
mod stored_data;
mod support;
mod threads;
mod transactions;
