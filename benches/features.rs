//! Each feature beside the plain way of doing the same, on 5 million entries or the number given.
//! These are ratios between long, one-off runs, which criterion's sampling does not suit.

use std::error::Error;
use std::time::Instant;

use siftdb::lab::{KeyList, Workload};
use siftdb::{Batch, Compression, Db, Options};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const LOOKUPS: usize = 300_000;
const RANGE_DELETIONS: usize = 10_000;

/// The median over `passes`, in nanoseconds for each of `count` operations.
fn time(passes: usize, count: usize, mut work: impl FnMut() -> Outcome) -> Outcome<f64> {
    let mut times = Vec::new();
    for _ in 0..passes {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed().as_nanos() as f64 / count as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[passes / 2])
}

fn report(what: &str, ns: f64, baseline_ns: f64) {
    println!("  {what:<44}{ns:>8.0} ns{:>7.2}x", baseline_ns / ns);
}

struct Bench {
    workload: Workload,
    options: Options,
}

impl Bench {
    /// Times `fill` on a new database, until all that it wrote is durable in tables.
    fn time_filling(&self, fill: impl Fn(&Db) -> Outcome) -> Outcome<f64> {
        let mut times = Vec::new();
        for _ in 0..3 {
            let dir = tempfile::tempdir()?;
            let db = Db::open_with(dir.path(), self.options.clone())?;
            times.push(time(1, self.workload.keys().len(), || {
                fill(&db).and_then(|()| Ok(db.flush()?))
            })?);
            assert_eq!(db.iter().count(), self.workload.keys().len());
        }
        times.sort_by(f64::total_cmp);
        Ok(times[1])
    }

    fn loading(&self, order: &str, keys: &KeyList) -> Outcome {
        let batched = self.time_filling(|db| {
            let mut batch = Batch::new();
            for key in keys.iter() {
                if batch.put(key, self.workload.value(key)).len() == 1000 {
                    db.write(&batch)?;
                    batch.clear();
                }
            }
            Ok(db.write(&batch)?)
        })?;
        let loaded = self.time_filling(|db| {
            let mut load = db.bulk_load()?;
            keys.iter().try_for_each(|key| load.put(key, self.workload.value(key)))?;
            Ok(load.finish().map(drop)?)
        })?;
        report(&format!("batches of 1,000, {order}"), batched, batched);
        report(&format!("bulk load, {order}"), loaded, batched);
        Ok(())
    }

    fn time_gets(
        &self,
        keys: &KeyList,
        get: impl Fn(&[u8]) -> siftdb::Result<Option<siftdb::Value>>,
    ) -> Outcome<f64> {
        time(5, keys.len(), || {
            for key in keys.iter() {
                assert_eq!(get(key)?.as_deref(), Some(self.workload.value(key)));
            }
            Ok(())
        })
    }

    fn reading(&self) -> Outcome {
        let dir = tempfile::tempdir()?;
        let db = Db::open_with(dir.path(), self.options.clone())?;
        self.workload.keys().iter().try_for_each(|key| db.put(key, self.workload.value(key)))?;
        db.wait_for_compactions()?;
        let present = self.workload.present(LOOKUPS);
        let get = self.time_gets(&present, |key| db.get(key))?;
        report("get", get, get);

        let keys: Vec<_> = present.iter().collect();
        let many = time(5, keys.len(), || {
            for group in keys.chunks(100) {
                let mut pairs = group.iter().zip(db.get_many(group)?);
                assert!(
                    pairs.all(|(key, value)| value.as_deref() == Some(self.workload.value(key)))
                );
            }
            Ok(())
        })?;
        report("get_many of 100", many, get);
        let entries = self.workload.keys().len();
        let by_cursor = time(5, entries, || {
            let (mut cursor, mut count) = (db.cursor(), 0);
            cursor.seek_to_first()?;
            while cursor.current().is_some() {
                count += 1;
                cursor.move_next()?;
            }
            assert_eq!(count, entries);
            Ok(())
        })?;
        report("full scan by cursor", by_cursor, by_cursor);
        let by_iterator = time(5, entries, || {
            assert_eq!(db.iter().try_fold(0, |count, entry| entry.map(|_| count + 1))?, entries);
            Ok(())
        })?;
        report("full scan by the owning iterator", by_iterator, by_cursor);

        let snapshot = db.snapshot();
        report("get through a snapshot", self.time_gets(&present, |key| snapshot.get(key))?, get);
        report(
            "a transaction of one get",
            self.time_gets(&present, |key| db.transaction(|tx| tx.get(key)))?,
            get,
        );

        // Spread over all the data, yet deleting none of the keys looked up. The snapshot keeps
        // compaction from clearing them away.
        for key in self.workload.missing(RANGE_DELETIONS).iter() {
            db.delete_prefix(key)?;
        }
        report(
            "get under 10,000 range deletions",
            self.time_gets(&present, |key| db.get(key))?,
            get,
        );
        Ok(())
    }
}

fn main() -> Outcome {
    let entries = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(5_000_000);
    let workload = Workload::generated(entries, 100, 1)?;
    let sorted = workload.sorted_keys();
    let mut bench = Bench { workload, options: Options::default() };
    for compression in [Compression::None, Compression::Lz4] {
        println!("{entries} entries, compression {compression:?}");
        bench.options = Options::default().compression(compression);
        bench.loading("sorted", &sorted)?;
        bench.loading("random order", bench.workload.keys())?;
        bench.reading()?;
    }
    Ok(())
}
