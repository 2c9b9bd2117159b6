//! Writers that are killed, and a reader beside a writer in another process.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use fastrand::Rng;
use siftdb::{Db, Durability, Options};

use super::{CHILD, Running, start_child};
use crate::script::{self, Step};
use crate::support::{Contents, TestResult, contents, scratch_dir};

/// The endless script that writers run. Each step but the rare ones also stores its own number.
fn nth_step(number: u64) -> Step {
    let mut rng = Rng::with_seed(number);
    let mark = ("", script::Edit::Put(b"step".into(), number.to_le_bytes().into()));
    match rng.u32(..3000) {
        0 => Step::BulkLoad(
            "",
            vec![(script::key(&mut rng), vec![1]), (b"step".into(), number.to_le_bytes().into())],
        ),
        1..100 => Step::Transaction(vec![script::write(&mut rng), script::write(&mut rng), mark]),
        _ => Step::Batch(vec![script::write(&mut rng), script::write(&mut rng), mark]),
    }
}

fn steps_in(db: &Db) -> TestResult<u64> {
    db.get("step")?.map_or(Ok(0), |number| Ok(u64::from_le_bytes(number[..].try_into()?)))
}

/// The child's part: carries the script on from where the database has it, until killed.
fn write_for_ever(argument: &str) -> TestResult {
    let (seed, dir) = argument.split_once(' ').ok_or("a seed and a directory")?;
    let mut rng = Rng::with_seed(seed.parse()?);
    let options = Options::default()
        .write_buffer_size([4 << 10, 64 << 10, 2 << 20][rng.usize(..3)])
        .durability(if rng.u8(..4) == 0 { Durability::Power } else { Durability::Process });
    let db = Db::open_with(dir, options)?;
    for number in steps_in(&db)? + 1.. {
        nth_step(number).run(&db)?;
        writeln!(std::io::stdout(), "\ndone {number}")?;
    }
    Ok(())
}

/// The script's state, which only moves forwards.
#[derive(Default)]
struct Replay {
    steps: u64,
    model: Contents,
}

impl Replay {
    fn check(&mut self, db: &Db) -> TestResult {
        let steps = steps_in(db)?;
        assert!(steps >= self.steps, "time went backwards");
        (self.steps + 1..=steps).for_each(|number| nth_step(number).apply(&mut self.model));
        self.steps = steps;
        assert!(contents(db)? == self.model, "the contents are not those after step {steps}");
        Ok(())
    }
}

/// Starts a writer, and a thread that ends with the last step that it acknowledged.
fn start_writer(seed: u64, dir: &Path) -> TestResult<(Running, thread::JoinHandle<Option<u64>>)> {
    let mut child = start_child("true", &format!("{seed} {}", dir.display()))?;
    let lines =
        BufReader::new(child.0.stdout.take().ok_or("a pipe")?).lines().map_while(Result::ok);
    Ok((
        child,
        thread::spawn(|| lines.filter_map(|line| line.strip_prefix("done ")?.parse().ok()).max()),
    ))
}

fn kill_writers(kills: u64) -> TestResult {
    if let Ok(argument) = env::var(CHILD) {
        return write_for_ever(&argument);
    }
    let (dir, mut rng, mut replay) =
        (tempfile::tempdir()?, Rng::with_seed(kills), Replay::default());
    Db::open(dir.path())?;
    for seed in 0..kills {
        let (mut child, acknowledged) = start_writer(seed, dir.path())?;
        thread::sleep(Duration::from_micros(rng.u64(..[15_000, 150_000][seed as usize % 2])));
        assert_eq!(child.0.try_wait()?, None, "the writer stopped by itself");
        drop(child);
        // Read-only, so that the next child does the real recovery, and may be killed during it.
        replay.check(&Db::open_with(dir.path(), Options::default().read_only(true))?)?;
        assert!(acknowledged.join().expect("no panic") <= Some(replay.steps), "a write was lost");
    }
    replay.check(&Db::open(dir.path())?)?;
    println!("{kills} kills during {} writes lost nothing", replay.steps);
    assert!(replay.steps > 0 && siftdb::verify(dir.path(), &Options::default())?.damage.is_empty());
    Ok(())
}

#[test]
fn a_killed_process_loses_no_acknowledged_write() -> TestResult {
    kill_writers(40)
}

#[test]
#[ignore = "the long version"]
fn a_thousand_killed_processes_lose_no_acknowledged_write() -> TestResult {
    kill_writers(1000)
}

#[test]
fn a_reader_beside_another_process_sees_one_moment_and_keeps_it() -> TestResult {
    if let Ok(argument) = env::var(CHILD) {
        return write_for_ever(&argument);
    }
    let (dir, mut replay) = (scratch_dir(), Replay::default());
    Db::open(dir.path())?.put("step", 0u64.to_le_bytes())?;
    replay.model.insert((String::new(), b"step".into()), vec![0; 8]);
    let read_only = || Db::open_with(dir.path(), Options::default().read_only(true));
    for seed in 0..6 {
        let (mut writer, _) = start_writer(seed, dir.path())?;
        let early = read_only()?;
        let (first_seen, goal) = (contents(&early)?, replay.steps + 5000);
        while replay.steps < goal {
            assert_eq!(writer.0.try_wait()?, None, "the writer stopped by itself");
            replay.check(&read_only()?)?;
        }
        assert_eq!(contents(&early)?, first_seen);
    }
    Ok(())
}
