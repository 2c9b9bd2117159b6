//! Compares the `siftdb` command, as a child process, with a minimal equivalent on each peer's
//! library, which validates no input, escapes no output and starts no process.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use siftdb::lab::Outcome;
use tempfile::TempDir;

use crate::database::create_temp_directory;
use crate::engines::{self, Engine, EntrySink, SIFTDB, Settings};
use crate::suite::Suite;
use crate::system;

const LEVELDB: &str = "leveldb-64M";

/// Returns the time at which the process exited.
fn run_siftdb(program: &Path, command: &str, paths: &[&Path]) -> Outcome<Instant> {
    let status = Command::new(program).arg(command).args(paths).stdout(Stdio::null()).status()?;
    status.success().then(Instant::now).ok_or_else(|| format!("siftdb {command} failed").into())
}

fn read_rows(file: &Path, sink: EntrySink<'_>) -> Outcome {
    let text = std::fs::read_to_string(file)?;
    let mut rows = text.lines().skip(1).filter_map(|line| line.split_once('\t'));
    rows.try_for_each(|(key, value)| sink(key.as_bytes(), value.as_bytes()))
}

fn export_entries(engine: &dyn Engine, sink: EntrySink<'_>) -> Outcome {
    let mut outcome = Ok(());
    engine.scan_from(&[], &mut |key, value| {
        outcome = sink(key, value);
        outcome.is_ok()
    })?;
    outcome
}

fn print_rows(engine: &dyn Engine) -> Outcome {
    let mut out = BufWriter::with_capacity(1 << 16, File::create("/dev/null")?);
    export_entries(engine, &mut |key, value| {
        Ok([key, b"\t", value, b"\n"].iter().try_for_each(|part| out.write_all(part))?)
    })
}

impl Suite<'_> {
    pub fn run_command_phase(&mut self) -> Outcome {
        let program = self.args.siftdb.as_deref().ok_or("the command phase needs --siftdb")?;
        // The command's defaults.
        let settings = Settings {
            cache_bytes: 64 << 20,
            compression: siftdb::Compression::Lz4,
            ..self.settings
        };
        let verifying = Settings { verifies: true, ..settings };
        let input_directory = self.write_inputs(settings)?;
        let file = input_directory.path().join("rows.tsv");
        for name in self.list_runs(self.args.passes) {
            let directories = [
                create_temp_directory(self.args)?,
                create_temp_directory(self.args)?,
                create_temp_directory(self.args)?,
            ];
            // Opening a LevelDB database modifies it, so each engine gets a copy.
            let leveldb = directories[2].path().join("leveldb");
            Command::new("cp")
                .arg("-r")
                .args([&input_directory.path().join("leveldb"), &leveldb])
                .status()?;
            let (directory, imported) = (directories[0].path(), directories[1].path());
            let open = |directory: &Path, settings: Settings| {
                engines::open_engine(name, directory, settings)
            };
            for row in ["load", "scan", "verify", "import"] {
                system::sync_file_system(directory)?;
                let start = Instant::now();
                let end = match (row, name) {
                    ("load", SIFTDB) => run_siftdb(program, row, &[directory, &file])?,
                    ("import", SIFTDB) => run_siftdb(program, row, &[&leveldb, imported])?,
                    (_, SIFTDB) => run_siftdb(program, row, &[directory])?,
                    ("load", _) => {
                        let engine = open(directory, settings)?;
                        engine.load_unsorted(&|sink| read_rows(&file, sink))?;
                        engine.wait_for_background_work()?
                    }
                    ("import", _) => {
                        let (source, engine) = (
                            engines::open_engine(LEVELDB, &leveldb, verifying)?,
                            open(imported, settings)?,
                        );
                        engine.load_sorted(&|sink| export_entries(&*source, sink))?;
                        engine.wait_for_background_work()?
                    }
                    _ => {
                        let engine =
                            open(directory, if row == "verify" { verifying } else { settings })?;
                        if row == "scan" {
                            print_rows(&*engine)
                        } else {
                            export_entries(&*engine, &mut |_, _| Ok(()))
                        }?;
                        Instant::now()
                    }
                };
                self.record_interval(&format!("command: {row}"), name, start, end);
                // This empties a peer's WAL, which the next row would otherwise have to replay.
                open(directory, settings)?.wait_for_background_work()?;
            }
            for directory in [directory, imported] {
                assert_eq!(open(directory, settings)?.count_entries()?, self.entry_count, "{name}");
            }
        }
        Ok(())
    }

    /// Writes the entries as TSV, in random order with printable values, and as a LevelDB database.
    fn write_inputs(&self, settings: Settings) -> Outcome<TempDir> {
        let (workload, input_directory) = (&self.workload, create_temp_directory(self.args)?);
        let file = input_directory.path().join("rows.tsv");
        let mut out = BufWriter::new(File::create(&file)?);
        writeln!(out, "key\tvalue")?;
        for key in workload.keys().iter() {
            let letters: Vec<_> = workload.value(key).iter().map(|byte| b'a' + byte % 26).collect();
            writeln!(out, "{}\t{}", key.escape_ascii(), str::from_utf8(&letters)?)?;
        }
        out.flush()?;
        let leveldb =
            || engines::open_engine(LEVELDB, &input_directory.path().join("leveldb"), settings);
        leveldb()?.put_in_batches(&|sink| read_rows(&file, sink))?;
        leveldb()?.wait_for_background_work()?;
        Ok(input_directory)
    }
}
