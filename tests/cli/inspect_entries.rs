//! `siftdb inspect --entries`

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use siftdb::{Background, Compression, Db, Options};

use crate::Shell;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const KEY_COUNT: usize = 2000;

/// Opens `db` in the shell's directory, without compactions that could replace its tables.
fn open_database(shell: &Shell, options: Options) -> Outcome<Db> {
    Ok(Db::open_with(shell.path("db"), options.background(Background::Stepped))?)
}

/// Flushes `db`, and returns the relative path of its newest table.
fn flush_to_table(db: &Db) -> Outcome<String> {
    db.flush()?;
    Ok(format!("db/{}", db.layout()?.runs[0].tables[0].file))
}

fn create_large_table(shell: &Shell, compression: Compression) -> Outcome<String> {
    let db = open_database(shell, Options::default().compression(compression))?;
    for index in 0..KEY_COUNT {
        db.put(format!("key{index:05}"), format!("value {index} ").repeat(8))?;
    }
    flush_to_table(&db)
}

/// Runs `inspect` with `arguments`, and returns its exit status and its JSON lines.
fn run_inspect(shell: &Shell, arguments: &str) -> Outcome<(i32, Vec<Value>)> {
    let output = shell.run(&format!("inspect {arguments} --json"));
    Ok((output.status, output.out.lines().map(str::parse).collect::<Result<_, _>>()?))
}

fn filter_by_kind<'a>(parts: &'a [Value], kind: &str) -> Vec<&'a Value> {
    parts.iter().filter(|part| part["kind"] == kind).collect()
}

fn get_offset(block: &Value) -> usize {
    block["place"][0].as_u64().expect("an offset") as usize
}

fn get_entry_count(block: &Value) -> usize {
    block["fields"]["entries"].as_u64().expect("an entry count") as usize
}

/// Checks that the listing of `table` has as many entries as its data blocks, and that it loses
/// exactly the entries of its last data block but one when that block is corrupt.
fn check_listing_skips_corrupt_block(shell: &Shell, table: &str) -> Outcome {
    let (_, parts) = run_inspect(shell, table)?;
    let blocks = filter_by_kind(&parts, "data block");
    let (status, mut expected) = run_inspect(shell, &format!("{table} --entries"))?;
    assert_eq!((status, expected.len()), (0, blocks.iter().copied().map(get_entry_count).sum()));

    let [.., corrupt_block, last_block] = blocks[..] else { panic!("{table} has under 2 blocks") };
    let offset = get_offset(corrupt_block);
    let mut bytes = fs::read(shell.path(table))?;
    bytes[offset + 1] ^= 1;
    shell.save(table, bytes);
    let (status, mut actual) = run_inspect(shell, &format!("{table} --entries"))?;
    let gap_end = expected.len() - get_entry_count(last_block);
    let gap_start = gap_end - get_entry_count(corrupt_block);
    expected.drain(gap_start..gap_end);
    let unreadable = actual.remove(gap_start);
    assert_eq!((status, actual), (1, expected));
    let file_name = table.trim_start_matches("db/");
    assert_eq!(unreadable["kind"], "unreadable");
    assert_eq!(unreadable["fields"]["file"], file_name);
    assert_eq!(unreadable["fields"]["offset"], offset);

    let output = shell.run(&format!("inspect {table} --entries"));
    let line = output.out.lines().find(|line| line.starts_with("unreadable: ")).unwrap();
    for text in [file_name, &format!("offset {offset}")] {
        assert_eq!(line.matches(text).count(), 1, "{line}");
    }
    assert!(output.err.contains(&format!("{file_name} at offset {offset}")), "{}", output.err);
    Ok(())
}

fn copy_fixture(shell: &Shell, fixture: &str) -> Outcome {
    fs::create_dir(shell.path("db"))?;
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture);
    for (name, bytes) in crate::contents_of(&source) {
        fs::write(shell.path("db").join(name), bytes)?;
    }
    Ok(())
}

#[test]
fn tombstones_and_superseded_versions_are_listed_as_documented() -> Outcome {
    let shell = Shell::new();
    let db = open_database(&shell, Options::default())?;
    db.put("apple", "red")?;
    db.put("banana", "yellow")?;
    let _snapshot = db.snapshot();
    db.put("apple", "green")?;
    db.delete("banana")?;
    db.delete_range("m".."p")?;
    let table = flush_to_table(&db)?;
    let text = shell.ok(&format!("inspect {table} --entries"));
    assert!(include_str!("../../docs/cli.md").contains(&format!("```text\n{text}```")), "{text}");
    let (_, parts) = run_inspect(&shell, &format!("{table} --entries"))?;
    assert_eq!(parts[0]["fields"], json!({ "from": "m", "before": "p", "sequence": 5 }));
    let expected = json!({ "key": "apple", "sequence": 0, "superseded_at": 3, "value": "red" });
    assert_eq!(parts[2]["fields"], expected);
    Ok(())
}

#[test]
fn keys_are_escaped_in_full_and_values_are_truncated_only_in_text() -> Outcome {
    let shell = Shell::new();
    let (db, key_prefix, value) = (
        open_database(&shell, Options::default().min_blob_size(usize::MAX))?,
        "k".repeat(60),
        "v".repeat(5000),
    );
    db.put([key_prefix.as_bytes(), b"\x1b[2J\xff\n\xc2\x9b"].concat(), &value)?;
    let table = flush_to_table(&db)?;
    let key = format!(r"{key_prefix}\x1b[2J\xff\n\xc2\x9b");
    let expected =
        format!("put: key \"{key}\", sequence 0, value \"{}\"... (5,000 bytes)\n", &value[..40]);
    assert_eq!(shell.ok(&format!("inspect {table} --entries")), expected);
    let fields = shell.json(&format!("inspect {table} --entries"))["fields"].take();
    assert_eq!(fields, json!({ "key": key, "sequence": 0, "value": value }));
    Ok(())
}

#[test]
fn the_listing_continues_after_a_corrupt_data_block() -> Outcome {
    for compression in [Compression::None, Compression::Lz4] {
        let shell = Shell::new();
        check_listing_skips_corrupt_block(&shell, &create_large_table(&shell, compression)?)?;
    }
    Ok(())
}

#[test]
fn corrupt_metadata_is_reported_once_and_loses_no_entry() -> Outcome {
    let shell = Shell::new();
    let table = create_large_table(&shell, Compression::Lz4)?;
    let intact_bytes = fs::read(shell.path(&table))?;
    let (_, parts) = run_inspect(&shell, &table)?;
    for block in parts.iter().filter(|part| part["kind"] != "data block") {
        let mut bytes = intact_bytes.clone();
        bytes[get_offset(block) + 1] ^= 1;
        shell.save(&table, bytes);
        let (status, entries) = run_inspect(&shell, &format!("{table} --entries"))?;
        let put_count = filter_by_kind(&entries, "put").len();
        assert_eq!((status, put_count, entries.len()), (1, KEY_COUNT, KEY_COUNT + 1), "{block}");
        assert_eq!(entries[0]["fields"]["offset"], get_offset(block), "{block}");
    }
    Ok(())
}

#[test]
fn an_empty_file_is_corrupt_and_its_path_is_escaped() -> Outcome {
    let shell = Shell::new();
    fs::create_dir(shell.path("\x1b[2J"))?;
    shell.save("\x1b[2J/000007.sst", "");
    let output = shell.run("inspect \x1b[2J/000007.sst --entries");
    assert_eq!(output.status, 1, "{}", output.err);
    assert!(output.out.contains(r"\x1b[2J") && !(output.out + &output.err).contains('\x1b'));
    Ok(())
}

#[test]
fn the_library_stops_when_the_callback_returns_false() -> Outcome {
    let shell = Shell::new();
    let table = create_large_table(&shell, Compression::None)?;
    let mut call_count = 0;
    siftdb::inspect::list_entries(shell.path(&table), |_| {
        call_count += 1;
        call_count < 3
    })?;
    assert_eq!(call_count, 3);
    Ok(())
}

#[test]
fn format_1_tables_list_as_many_entries_as_their_properties_record() -> Outcome {
    let shell = Shell::new();
    copy_fixture(&shell, "format-1/closed")?;
    let mut tombstone_count = 0;
    for name in shell.contents("db").keys().filter_map(|name| name.to_str()) {
        if name.ends_with(".sst") {
            let (_, parts) = run_inspect(&shell, &format!("db/{name}"))?;
            let properties = filter_by_kind(&parts, "properties")[0];
            let (status, entries) = run_inspect(&shell, &format!("db/{name} --entries"))?;
            assert_eq!((status, entries.len()), (0, get_entry_count(properties)), "{name}");
            let tombstones = filter_by_kind(&entries, "delete");
            assert_eq!(properties["fields"]["tombstones"], tombstones.len(), "{name}");
            tombstone_count += tombstones.len();
        }
    }
    assert!(tombstone_count > 0);
    Ok(())
}

#[test]
fn a_leveldb_table_is_listed_past_a_corrupt_block() -> Outcome {
    let shell = Shell::new();
    copy_fixture(&shell, "leveldb/db")?;
    check_listing_skips_corrupt_block(&shell, "db/000005.ldb")
}

#[test]
fn other_paths_are_errors_that_name_the_alternative() {
    let shell = Shell::new();
    shell.ok("put db k v");
    shell.save("db/000099.log", "");
    shell.save("renamed.sst", "");
    shell.fails("inspect db --entries", "without --entries, inspect lists its tables");
    shell.fails("inspect db/000099.log --entries", "inspect lists its writes");
    shell.fails("inspect db/MANIFEST --entries", "inspect lists a manifest's records");
    shell.fails("inspect renamed.sst --entries", "original NNNNNN.sst name");
    shell.fails("inspect renamed.sst", "original NNNNNN.sst name");
    shell.fails("inspect db/000098.sst --entries", "could not open");
}

#[test]
fn value_in_a_blob_file_is_listed_as_its_pointer() -> Outcome {
    let shell = Shell::new();
    let db = open_database(&shell, Options::default())?;
    db.put("k", "v".repeat(5000))?;
    let listing = shell.ok(&format!("inspect {} --entries", flush_to_table(&db)?));
    assert!(listing.starts_with("blob pointer: key \"k\", sequence 0, file 0"), "{listing}");
    assert!(
        listing.contains(".blob, offset ") && listing.ends_with(", value bytes 5000\n"),
        "{listing}"
    );
    Ok(())
}
