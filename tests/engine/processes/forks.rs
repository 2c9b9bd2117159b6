//! A database handle in a forked child.

use std::fs;

use siftdb::{Db, ErrorKind, Options, ReadMode};

use super::run_in_child;
use crate::directory::{get_small_table_options, load_tables};
use crate::support::{TestResult, contents, key, kind_of, scratch_dir, stepped};

/// Forks, and calls `test` with `value` in the child. Returns the parent's `value` if it passed.
#[allow(unsafe_code)]
fn run_in_fork<T>(value: T, test: impl FnOnce(T) -> TestResult) -> TestResult<T> {
    // SAFETY: the caller is the only test in its process, and the child exits without returning.
    let child_id = unsafe { libc::fork() };
    assert!(child_id >= 0);
    if child_id == 0 {
        // SAFETY: the call only sets a timer, which kills a child that hangs.
        unsafe { libc::alarm(60) };
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            test(value).expect("no error in the child");
        }));
        // SAFETY: the call ends the process, and runs none of the parent's exit handlers.
        unsafe { libc::_exit(result.is_err().into()) };
    }
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    assert_eq!(unsafe { libc::waitpid(child_id, &mut status, 0) }, child_id);
    assert_eq!(status, 0, "the forked child failed");
    Ok(value)
}

#[test]
fn forked_child_gets_an_error_that_names_the_fork() -> TestResult {
    run_in_child("true", || {
        let (directory, other_directory) = (scratch_dir(), scratch_dir());
        let db = Db::open(directory.path())?;
        db.put("parent", "")?;
        let reader = Db::open_with(directory.path(), Options::default().read_only(true))?;
        run_in_fork((), |()| {
            for result in [
                db.put("child", ""),
                db.sync(),
                db.flush(),
                db.get("parent").map(drop),
                db.keyspace("new").map(drop),
                db.bulk_load().map(drop),
                db.checkpoint(other_directory.path()),
                db.close(),
            ] {
                let error = result.expect_err("the handle is the parent's");
                assert!(error.kind() == ErrorKind::Closed && error.to_string().contains("fork"));
            }
            assert!(reader.contains_key("parent")?);
            let options = get_small_table_options(ReadMode::Positional);
            load_tables(&Db::open_with(other_directory.path(), options)?, 2).map(drop)
        })?;
        db.close()?;
        assert_eq!(crate::support::keys(Db::open(directory.path())?.iter())?, ["parent"]);
        Ok(())
    })
}

#[test]
fn drop_in_a_forked_child_does_not_affect_the_parent() -> TestResult {
    run_in_child("true", || {
        for options in [Options::default().write_buffer_size(4 << 20), stepped()] {
            let directory = scratch_dir();
            let db = Db::open_with(directory.path(), options)?;
            db.put("before", "")?;
            // Large enough to have threads and unfinished tables at the fork.
            let mut load = db.bulk_load()?;
            (0..5000).try_for_each(|index| load.put(key(index), [0; 1000]))?;
            let manifest = fs::read(directory.path().join("MANIFEST"))?;
            let (_, _, load, db) = run_in_fork((db.snapshot(), db.iter(), load, db), |handles| {
                drop(handles);
                Ok(())
            })?;
            assert_eq!(fs::read(directory.path().join("MANIFEST"))?, manifest);
            assert_eq!(kind_of(Db::open(directory.path())), Some(ErrorKind::Locked));
            load.finish()?;
            db.put("after", "")?;
            db.close()?;
            assert_eq!(contents(&Db::open(directory.path())?)?.len(), 5002);
        }
        Ok(())
    })
}
