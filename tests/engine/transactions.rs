//! Transactions: what conflicts, what does not, and what they keep true.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use siftdb::fs::FileOperation;
use siftdb::{Db, Durability, Error, ErrorKind, Filter, Options, ReadMode, Result, Transaction};

use crate::allocator::peak_heap;
use crate::instrumentation::run_with_timeout;
use crate::support::{TestResult, inline, key, kind_of, open, simulated, stepped};

pub const ACCOUNTS: u64 = 10;

pub fn open_accounts(db: &Db) -> Result<()> {
    (0..ACCOUNTS).try_for_each(|account| db.put(key(account), 100i64.to_le_bytes()))
}

fn amount(value: &[u8]) -> i64 {
    i64::from_le_bytes(value.try_into().expect("eight bytes"))
}

pub fn total(db: &Db) -> Result<i64> {
    db.iter().map(|entry| Ok(amount(&entry?.1))).sum()
}

pub fn transfer_at_random(db: &Db, rng: &mut fastrand::Rng) -> Result<()> {
    let (from, to, sum) = (rng.u64(..ACCOUNTS), rng.u64(..ACCOUNTS), rng.i64(1..50));
    db.transaction(|tx| {
        [(from, -sum), (to, sum)].into_iter().try_for_each(|(account, change)| {
            let balance = tx.get(key(account))?.map_or(0, |value| amount(&value));
            tx.put(key(account), (balance + change).to_le_bytes())
        })
    })
}

#[test]
fn concurrent_transfers_keep_the_total() -> TestResult {
    for durability in [Durability::Process, Durability::Power] {
        let (_dir, db) =
            open(Options::default().write_buffer_size(4 << 10).durability(durability))?;
        open_accounts(&db)?;
        thread::scope(|scope| {
            for seed in 0..4 {
                let (db, mut rng) = (&db, fastrand::Rng::with_seed(seed));
                scope.spawn(move || {
                    for _ in 0..1000 {
                        transfer_at_random(db, &mut rng).unwrap();
                        assert_eq!(total(db).unwrap(), 100 * ACCOUNTS as i64);
                    }
                });
            }
        });
    }
    Ok(())
}

#[test]
fn write_skew_is_a_conflict() -> TestResult {
    let db = Db::in_memory()?;
    ["on call/ann", "on call/bo"].iter().try_for_each(|doctor| db.put(doctor, ""))?;
    let leave = |doctor: &str| {
        let tx = db.begin();
        assert_eq!(tx.prefix("on call/").count(), 2, "the other one stays");
        tx.delete(doctor).map(|()| tx)
    };
    let (ann, bo) = (leave("on call/ann")?, leave("on call/bo")?);
    ann.commit()?;
    assert_eq!((kind_of(bo.commit()), db.iter().count()), (Some(ErrorKind::Conflict), 1));
    Ok(())
}

/// Whether a transaction that did `read` conflicts with `write`, wherever that write has got to.
fn conflicts(read: impl Fn(&Transaction), write: impl Fn(&Db) -> Result<()>) -> TestResult<bool> {
    let mut outcomes = Vec::new();
    for then in [|_: &Db| Ok(()), Db::flush, Db::compact_all] {
        let (_disk, db) = simulated(inline())?;
        ["b", "d", "f", "h"].iter().try_for_each(|key| db.put(key, ""))?;
        let tx = db.begin();
        read(&tx);
        tx.put("result", "")?;
        write(&db).and_then(|()| then(&db))?;
        outcomes.push(kind_of(tx.commit()));
        assert_eq!(db.contains_key("result")?, outcomes.ends_with(&[None]));
    }
    outcomes.dedup();
    assert!(matches!(outcomes[..], [None | Some(ErrorKind::Conflict)]), "{outcomes:?}");
    Ok(outcomes[0].is_some())
}

fn load(db: &Db, key: &str) -> Result<()> {
    let mut load = db.bulk_load()?;
    load.put(key, "").and_then(|()| load.finish().map(drop))
}

#[test]
fn any_kind_of_write_to_what_was_read_is_a_conflict() -> TestResult {
    let reads: [fn(&Transaction); 3] = [
        |tx| drop(tx.get("c")),
        |tx| drop(tx.get_many(["a", "c"])),
        |tx| _ = tx.range("c".."d").count(),
    ];
    for read in reads {
        assert!(conflicts(read, |db| db.put("c", ""))?);
        assert!(conflicts(read, |db| db.put("c", "").and_then(|()| db.delete("c")))?);
        assert!(conflicts(read, |db| db.delete_range("b".."e"))?);
        assert!(conflicts(read, |db| load(db, "c"))?);
        assert!(!conflicts(read, |db| db.put("d", "").and_then(|()| db.delete_range("d"..)))?);
        assert!(!conflicts(read, |db| db.keyspace("other")?.put("c", ""))?);
    }
    Ok(())
}

#[test]
fn only_the_part_of_a_range_that_was_iterated_can_conflict() -> TestResult {
    let first_two = |tx: &Transaction| _ = tx.iter().take(2).count();
    let last_two = |tx: &Transaction| _ = tx.iter().rev().take(2).count();
    for (key, with_first, with_last) in [
        ("a", true, false),
        ("d", true, false),
        ("e", false, false),
        ("f", false, true),
        ("z", false, true),
    ] {
        assert_eq!(conflicts(first_two, |db| db.put(key, ""))?, with_first, "{key}");
        assert_eq!(conflicts(last_two, |db| db.put(key, ""))?, with_last, "{key}");
    }
    let own_write_only = |tx: &Transaction| drop((tx.put("c", ""), tx.get("c")));
    assert!(!conflicts(own_write_only, |db| db.put("c", ""))?);
    Ok(())
}

#[test]
fn the_closure_form_retries_a_bounded_number_of_times_and_only_for_conflicts() -> TestResult {
    let (db, mut attempts) = (Db::in_memory()?, 0);
    let always_beaten = db.transaction(|tx| {
        attempts += 1;
        tx.get("k")?;
        db.put("k", "theirs")?;
        tx.put("k", "ours")
    });
    assert_eq!((kind_of::<()>(always_beaten), attempts), (Some(ErrorKind::Conflict), 100));

    let refused = db.transaction(|tx| {
        tx.put("discarded", "")?;
        Err::<(), Box<dyn std::error::Error>>("not enough money".into())
    });
    assert!(refused.is_err_and(|error| !error.is::<Error>()) && !db.contains_key("discarded")?);
    Ok(())
}

#[test]
fn compare_and_swap_loses_no_increment() -> TestResult {
    let db = Db::in_memory()?;
    let increment = || loop {
        let old = db.get("n").unwrap();
        let new = old.as_deref().map_or(0, amount) + 1;
        if db.compare_and_swap("n", old.as_deref(), Some(&new.to_le_bytes())).is_ok() {
            break;
        }
    };
    thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| (0..2000).for_each(|_| increment()))))
    });
    db.compare_and_swap("n", Some(&8000i64.to_le_bytes()), None)?;
    assert!(!db.contains_key("n")?);
    Ok(())
}

fn increment_counter(transaction: &Transaction) -> Result<()> {
    let count = transaction.get("counter")?.map_or(0, |value| amount(&value));
    transaction.put("counter", (count + 1).to_le_bytes())
}

#[test]
fn contending_durable_transactions_all_commit() -> TestResult {
    run_with_timeout(|| {
        for (thread_count, call_count, sync_micros) in
            [(2, 1000, 0), (64, 10, 0), (2, 150, 500), (64, 5, 500)]
        {
            let (disk, db) = simulated(Options::default().durability(Durability::Power))?;
            disk.observe(move |_, operation, _| {
                if operation == FileOperation::Sync {
                    thread::sleep(Duration::from_micros(sync_micros));
                }
                None
            });
            let (max_attempts, barrier) = (AtomicU64::new(0), Barrier::new(thread_count));
            let run_calls = || {
                barrier.wait();
                for _ in 0..call_count {
                    let mut attempt_count = 0;
                    let result = db.transaction(|transaction| {
                        attempt_count += 1;
                        increment_counter(transaction)
                    });
                    result.unwrap();
                    max_attempts.fetch_max(attempt_count, SeqCst);
                }
            };
            thread::scope(|scope| (0..thread_count).for_each(|_| drop(scope.spawn(run_calls))));
            println!("{thread_count} threads, {sync_micros} us: {max_attempts:?} attempts at most");
            assert_eq!(amount(&db.get("counter")?.unwrap()), thread_count as i64 * call_count);
            assert!(max_attempts.into_inner() <= 25);
        }
        Ok(())
    })
}

#[test]
fn retried_closure_can_write_its_key_outside_the_transaction() -> TestResult {
    let writes: [fn(&Db) -> Result<()>; 2] = [
        |db| db.put("counter", (amount(&db.get("counter")?.unwrap()) + 1).to_le_bytes()),
        |db| db.transaction(increment_counter),
    ];
    run_with_timeout(move || {
        for write in writes {
            for is_on_other_thread in [false, true] {
                let (_disk, db) = simulated(inline().durability(Durability::Power))?;
                db.transaction(increment_counter)?;
                let mut attempt_count = 0;
                // From the second attempt on, the closure runs while it holds a retry ticket.
                db.transaction(|transaction| {
                    attempt_count += 1;
                    increment_counter(transaction)?;
                    match attempt_count {
                        4.. => Ok(()),
                        _ if is_on_other_thread => {
                            thread::scope(|scope| scope.spawn(|| write(&db)).join().unwrap())
                        }
                        _ => write(&db),
                    }
                })?;
                assert_eq!((attempt_count, amount(&db.get("counter")?.unwrap())), (4, 5));
            }
        }
        Ok(())
    })
}

#[test]
fn commit_fails_if_a_keyspace_that_was_read_is_dropped() -> TestResult {
    let reads: [fn(&Transaction); 3] = [
        |source| drop(source.get("k")),
        |source| drop(source.get_many(["absent"])),
        |source| _ = source.iter().count(),
    ];
    for read in reads {
        for intervene in [|_: &Db| Ok(()), |db: &Db| db.put("unrelated", ""), Db::flush] {
            let (_disk, db) = simulated(inline())?;
            let source = db.keyspace("source")?;
            source.put("k", "v")?;
            let transaction = db.begin();
            read(&transaction.keyspace(&source));
            transaction.put("result", "")?;
            db.drop_keyspace("source")?;
            intervene(&db)?;
            assert_eq!(kind_of(transaction.commit()), Some(ErrorKind::NotFound));
            assert!(!db.contains_key("result")?);
        }
    }
    Ok(())
}

#[test]
fn repeated_reads_in_a_transaction_take_constant_memory() -> TestResult {
    let (_disk, db) = simulated(inline())?;
    open_accounts(&db)?;
    let reads: [fn(&Transaction); 4] = [
        |transaction| assert!(transaction.get(key(1)).unwrap().is_some()),
        |transaction| assert_eq!(transaction.range(key(2)..key(5)).count(), 3),
        |transaction| assert!(transaction.iter().next_back().is_some()),
        |transaction| transaction.cursor().seek(key(3)).unwrap(),
    ];
    for read in reads {
        let transaction = db.begin();
        read(&transaction);
        let ((), heap_bytes) = peak_heap(|| (0..10_000).for_each(|_| read(&transaction)));
        println!("10,000 reads took {heap_bytes} bytes");
        assert!(heap_bytes < 10_000);
    }
    Ok(())
}

#[test]
fn commit_validates_against_tables_without_the_write_lock() -> TestResult {
    run_with_timeout(|| {
        let options = stepped().read_mode(ReadMode::Positional).cache_size(0);
        let (disk, db) = simulated(options.filter(Filter::None))?;
        let transaction = db.begin();
        transaction.get_many((0..5000).map(|index| key(2 * index)))?;
        transaction.put("result", "")?;
        (0..1000).try_for_each(|index| db.delete_prefix(key(10 * index + 1)))?;
        db.put(key(4999), "")?;
        db.put(key(5001), "")?;
        db.flush()?;
        let (writer, read_count) = (db.clone(), Arc::new(AtomicU64::new(0)));
        let shared_count = read_count.clone();
        disk.observe(move |_, operation, _| {
            if operation == FileOperation::Read {
                shared_count.fetch_add(1, SeqCst);
                writer.put("concurrent", "").unwrap();
            }
            None
        });
        transaction.commit()?;
        disk.observe(|_, _, _| None);
        println!("the commit made {read_count:?} file reads");
        assert!((1..10).contains(&read_count.load(SeqCst)));
        Ok(())
    })
}
