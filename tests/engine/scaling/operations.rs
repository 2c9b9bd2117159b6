//! The public operations. Reads check their results, so that they cannot pass by doing nothing.

use siftdb::{Batch, Db, Filter, Iter, KeyspaceOptions};

use super::fixture::{Fixture, TARGET_KEY, TARGET_KEYS, TARGET_PREFIX, TARGET_RANGE};
use crate::support::TestResult;

/// The second argument is the index of the call.
type Step = fn(&mut Fixture, usize) -> TestResult;

pub struct Operation {
    pub name: &'static str,
    /// Runs before each call, and is not measured.
    pub prepare: Step,
    pub run: Step,
}

const fn define(name: &'static str, run: Step) -> Operation {
    Operation { name, prepare: |_, _| Ok(()), run }
}

impl Operation {
    const fn with_preparation(self, prepare: Step) -> Self {
        Self { prepare, ..self }
    }
}

fn check_result(is_correct: bool) -> TestResult {
    if is_correct { Ok(()) } else { Err("the result is incorrect".into()) }
}

fn check_scan(mut entries: impl Iterator<Item = <Iter as Iterator>::Item>) -> TestResult {
    let entry_count = entries.try_fold(0, |count, entry| entry.map(|_| count + 1))?;
    check_result(entry_count == TARGET_KEYS.len())
}

fn put_target_key(fixture: &mut Fixture, _: usize) -> TestResult {
    Ok(fixture.db.put(TARGET_KEY, "value")?)
}

fn release_old_readers(fixture: &mut Fixture) {
    fixture.old_snapshot = None;
    fixture.old_transactions.clear();
}

pub const OPERATIONS: &[Operation] = &[
    define("get", |f, _| check_result(f.db.get(TARGET_KEY)?.is_some())),
    define("get missing", |f, _| check_result(f.db.get("055/missing")?.is_none())),
    define("get_many", |f, _| {
        check_result(f.db.get_many(TARGET_KEYS)?.iter().all(Option::is_some))
    }),
    define("contains_key", |f, _| check_result(f.db.contains_key(TARGET_KEY)?)),
    define("range", |f, _| check_scan(f.db.range(TARGET_RANGE))),
    define("range reverse", |f, _| check_scan(f.db.range(TARGET_RANGE).rev())),
    define("prefix", |f, _| check_scan(f.db.prefix(TARGET_PREFIX))),
    define("prefix reverse", |f, _| check_scan(f.db.prefix(TARGET_PREFIX).rev())),
    define("cursor", |f, _| {
        let mut cursor = f.db.cursor();
        cursor.seek(TARGET_KEY)?;
        cursor.move_next()?;
        cursor.move_prev()?;
        check_result(cursor.current().is_some_and(|(key, _)| key == TARGET_KEY.as_bytes()))
    }),
    define("snapshot", |f, _| {
        drop(f.db.snapshot());
        Ok(())
    }),
    define("snapshot get", |f, _| check_result(f.get_old_snapshot().get(TARGET_KEY)?.is_some())),
    define("snapshot range", |f, _| check_scan(f.get_old_snapshot().range(TARGET_RANGE))),
    define("snapshot range reverse", |f, _| {
        check_scan(f.get_old_snapshot().range(TARGET_RANGE).rev())
    }),
    define("put", put_target_key),
    define("delete", |f, _| Ok(f.db.delete(TARGET_KEY)?)),
    define("delete_range", |f, _| Ok(f.db.delete_range(TARGET_RANGE)?)),
    define("batch", |f, _| {
        let mut batch = Batch::new();
        batch.put(TARGET_KEY, "value").delete("056").delete_prefix("057");
        batch.keyspace(&f.db.keyspace("existing")?).put(TARGET_KEY, "value");
        Ok(f.db.write(&batch)?)
    }),
    define("compare_and_swap", |f, _| {
        Ok(f.db.compare_and_swap(TARGET_KEY, Some("value"), Some("value"))?)
    }),
    // A read that follows a write has to update the memtable's indexes.
    define("range after writes", |f, _| check_scan(f.db.range(TARGET_RANGE))).with_preparation(
        |f, call_index| {
            f.db.delete_prefix("055/missing")?;
            put_target_key(f, call_index)
        },
    ),
    define("transaction", |f, _| {
        let transaction = f.db.begin();
        check_result(transaction.contains_key(TARGET_KEY)?)?;
        check_scan(transaction.range(TARGET_RANGE))?;
        transaction.put(TARGET_KEY, "value")?;
        Ok(transaction.commit()?)
    }),
    define("old transaction commit", |f, _| {
        Ok(f.old_transactions.pop().ok_or("no transaction is left")?.commit()?)
    }),
    define("sync", |f, _| Ok(f.db.sync()?)).with_preparation(put_target_key),
    define("flush", |f, _| Ok(f.db.flush()?)).with_preparation(put_target_key),
    define("bulk_load", |f, _| {
        let mut load = f.db.bulk_load()?;
        TARGET_KEYS.iter().try_for_each(|key| load.put(key, "value"))?;
        check_result(load.finish()? == TARGET_KEYS.len() as u64)
    }),
    define("compact_range", |f, _| Ok(f.db.compact_range(TARGET_RANGE)?))
        .with_preparation(put_target_key),
    define("create keyspace", |f, call_index| {
        f.db.keyspace(&format!("new{call_index}"))?;
        Ok(())
    }),
    define("configure", |f, call_index| {
        let filter = Filter::bloom(5.0 + call_index as f64);
        Ok(f.db.configure(KeyspaceOptions::default().filter(filter))?)
    }),
    define("drop_keyspace", |f, _| check_result(f.db.drop_keyspace("existing")?))
        .with_preparation(|f, _| Ok(f.db.keyspace("existing")?.put(TARGET_KEY, "value")?)),
    // The estimate may include one block, with all the values that its blob pointers refer to.
    define("approximate_size", |f, _| {
        check_result(f.db.approximate_size(TARGET_RANGE) < 320 << 10)
    }),
    define("estimate_stored_keys", |f, _| check_result(f.db.estimate_stored_keys() >= 90)),
    define("stats", |f, _| check_result(f.db.stats().file_bytes() > 0)),
    define("layout", |f, _| check_result(!f.db.layout()?.runs.is_empty())),
    define("explain", |f, _| check_result(f.db.explain(TARGET_KEY)?.value.is_some())),
    define("checkpoint", |f, call_index| Ok(f.db.checkpoint(format!("/copy{call_index}"))?)),
    define("open", |f, _| {
        f.db = Db::open_with("/db", f.options.clone())?;
        check_result(f.db.contains_key("000")?)
    })
    .with_preparation(|f, _| {
        release_old_readers(f);
        f.readers.clear();
        Ok(f.db.close()?)
    }),
    define("close", |f, _| Ok(f.db.close()?)).with_preparation(|f, call_index| {
        if call_index > 0 {
            *f = Fixture::open(f.options.clone())?;
        }
        release_old_readers(f);
        // A WAL of more than one page is flushed, so both sizes take the same path.
        Ok(f.db.put(TARGET_KEY, [0; 4096])?)
    }),
];
