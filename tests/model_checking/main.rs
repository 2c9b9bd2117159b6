//! Model checks of the engine's synchronization. `loom` runs each test under the thread
//! interleavings, and with the stale loads, that the memory model allows.
//!
//! The modules under test are the library's own source files. They import their primitives from
//! `crate::util::sync`, which in this crate is built on `loom`.

#[path = "../../src/wal/group_commit.rs"]
#[expect(dead_code, reason = "accessors that take part in no protocol are not checked")]
mod group_commit;
#[path = "../../src/base/visibility.rs"]
mod visibility;
#[path = "../../src/engine/write_lock.rs"]
mod write_lock;

mod durability;
mod reads;
mod util;
mod write_pause;

/// The part of the library's `base` that the modules under test import.
mod base {
    pub mod key {
        #[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
        pub struct SequenceNumber(pub u64);

        impl SequenceNumber {
            pub const ZERO: Self = Self(0);
        }
    }
}

/// Runs `model` under every schedule with at most `max_preemptions` involuntary context switches.
/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
fn check_model(max_preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(max_preemptions);
    builder.check(model);
}

/// Runs `work` on a new thread of the model.
fn spawn_with<Shared: 'static, Output: 'static>(
    shared: &std::sync::Arc<Shared>,
    work: impl FnOnce(&Shared) -> Output + 'static,
) -> loom::thread::JoinHandle<Output> {
    let shared = shared.clone();
    loom::thread::spawn(move || work(&shared))
}
