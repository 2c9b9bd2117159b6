use std::io::Write;
use std::process::{Command, Stdio};

use crate::{Shell, as_people_save_it};

const SAMPLE_CSV: &str = "key,value\na,1\n\"b,c\",\"say \"\"é\"\"\nagain\"\nd,\n";
const EXPECTED_SCAN: &str = "a\t1\nb,c\tsay \"é\"\\nagain\nd\t\n";

/// Loads `contents` into a new database, and scans it.
#[track_caller]
pub fn load_and_scan(name: &str, contents: impl AsRef<[u8]>, options: &str) -> String {
    let shell = Shell::new();
    shell.save(name, contents);
    shell.ok(format!("load db {name} {options}").trim_end());
    shell.ok("scan db")
}

#[track_caller]
pub fn assert_rejected(name: &str, contents: impl AsRef<[u8]>, options: &str, cause: &str) {
    let shell = Shell::new();
    shell.save(name, contents);
    shell.fails(format!("load new/db {name} {options}").trim_end(), cause);
    assert_eq!(shell.0.path().read_dir().unwrap().count(), 1, "nothing is created");
}

#[test]
fn csv_dialects_and_encodings_load_the_same_entries() {
    let rows = "a;1\nb,c;\"say \"\"é\"\"\nagain\"\nd;\n";
    let mut variants = as_people_save_it(SAMPLE_CSV);
    variants.extend(
        [
            SAMPLE_CSV.into(),
            format!("sep=;\nKey;VALUE\n{rows}"),
            format!("Stock report, 2026\n;\n key ; value \n;\n{rows}\n"),
            format!("key;value\n{rows}").replace(';', "\t"),
            "id,Value,Key,\n1,1,a,\n2,\"say \"\"é\"\"\nagain\",\"b,c\",\n3,,d,\n".into(),
        ]
        .map(String::into_bytes),
    );
    for variant in variants {
        assert_eq!(
            load_and_scan("in.csv", &variant, ""),
            EXPECTED_SCAN,
            "{}",
            variant.escape_ascii()
        );
        assert_eq!(load_and_scan("in", &variant, ""), EXPECTED_SCAN);
    }
    assert_eq!(load_and_scan("in.csv", rows, "--no-header"), EXPECTED_SCAN);
    assert_eq!(load_and_scan("in.csv", format!("sep=;\n{rows}"), "--no-header"), EXPECTED_SCAN);
    assert_eq!(
        load_and_scan("in.tsv", "key\tvalue\na\t\"\nb\t\"\n", "--no-quotes"),
        "a\t\"\nb\t\"\n"
    );
}

#[test]
fn columns_and_fields_can_be_named() {
    assert_eq!(
        load_and_scan("in.csv", "City:Pop\nOslo:7\n", "--key city --value POP --delimiter :"),
        "Oslo\t7\n"
    );
    assert_eq!(load_and_scan("in.tsv", "x\t1,5\ta\n", "--no-header --key 3"), "a\t1,5\n");
    let json = "{\"ID\": 7, \"doc\": {\"a\": [1.50]}}\n\n{\"doc\": \"x\\ny\", \"id\": \"k\"}\n";
    for variant in as_people_save_it(json) {
        assert_eq!(
            load_and_scan("in", variant, "--key id --value doc"),
            "7\t{\"a\": [1.50]}\nk\tx\\ny\n"
        );
    }
}

#[test]
fn malformed_input_is_rejected_with_its_line_and_cause() {
    for (contents, cause) in [
        (&b"name,age\nann,3\n"[..], "line 1: expected a header"),
        (b"key,value\r\n\r\na,\"1\r\n2\"\r\nb,1,5\r\n", "line 5: the row has 3 columns"),
        (b"key,value\ra,1\rtotal\r", "line 3: the row has 1 of 2"),
        (b"key,value\na,\"never closed\nb,2\n", "line 2: a field opens with a quote"),
        (b"key,value\na,\"half\" quoted\n", "line 2: a field opens with a quote"),
        (b"key,value\na,caf\xe9\n", "line 2: the text is not UTF-8"),
        (b"key,value\na,1\nkey,value\n", "line 3: the header comes again"),
        (b"key,value,value\n", "several columns"),
        (b"key,value,\na,1,5\n", "line 2: the row has 3 columns"),
        (b"key,value\na,1\n,1\n", "line 3: the key is blank"),
        (b"key, value\na, \"1\"\n", "line 2: there is a space before an opening quote"),
        (b"key,value\na,1\n\xef\xbb\xbfkey,value\n", "line 3: a byte-order mark"),
        (b"PK\x03\x04\0", "workbook"),
        (b"k\0e\0y\0", "UTF-16"),
    ] {
        assert_rejected("in.csv", contents, "", cause);
    }
    assert_rejected("in.csv", "a;1,5\nb;2,5\n", "--no-header", "could be the delimiter");
    assert_rejected(
        "in.jsonl",
        "{\"key\":\"a\",\"value\":1}\n{\"key\":\"b\"}\n",
        "",
        "line 2: there is no field \"value\"",
    );
    assert_rejected("in.json", "[\n{}\n]\n", "", "line 1: expected one JSON object");
    assert_rejected("in.txt", "10\t20\n", "", "hexadecimal or plain numbers");
    assert_rejected("in.jsonl", r#"{"key":"a","key_hex":"62","value":1}"#, "", "there is both");
    assert_rejected("in.hex", "61\t62\n6\t62\n", "", "line 2: the key is not hexadecimal");
    assert_rejected(
        "in.csv",
        format!("key,value\n{},1\n", "k".repeat(70_000)),
        "",
        "line 2: a key of 70000 bytes",
    );
}

#[test]
fn a_failed_load_changes_no_entry_keyspace_or_setting() {
    let shell = Shell::new();
    shell.ok("put db a old");
    let rows: String = (0..500).rev().map(|i| format!("a{i},new\n")).collect();
    shell.save("bad.csv", format!("key,value\na,new\n{rows}broken\n"));
    shell.fails("load db bad.csv --filter none --write-buffer-size 1KiB", "line 503");
    shell.fails("load db bad.csv --keyspace fresh", "line 503");
    let stats = shell.json("stats db");
    assert_eq!(shell.ok("scan db"), "a\told\n");
    assert!(stats["keyspaces"] == serde_json::json!([]) && stats["filter"]["monkey"] == 10.0);
}

#[test]
fn hex_and_jsonl_round_trip_any_bytes_through_a_pipe() -> Result<(), Box<dyn std::error::Error>> {
    let shell = Shell::new();
    let db = siftdb::Db::open(shell.path("source"))?;
    (0..=255).try_for_each(|byte: u8| db.put([byte, b'"'], vec![byte; usize::from(byte % 3)]))?;
    db.put("", "")?;
    db.put("\u{feff}\u{9b}", " \r\n\u{2028}")?;
    for format in ["hex", "jsonl"] {
        let dump = shell.ok(&format!("scan source --format {format}"));
        assert!(!dump.contains(['\x1b', '\x7f', '\u{9b}']));
        let mut load = shell
            .command(&format!("load {format} -"))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()?;
        load.stdin.take().ok_or("a pipe")?.write_all(dump.as_bytes())?;
        assert!(load.wait()?.success());
        assert_eq!(
            shell.ok(&format!("scan {format} --format hex")),
            shell.ok("scan source --format hex")
        );
    }
    assert_eq!(shell.ok("scan hex --format hex --limit 2"), "\t\n0022\t\n");
    Ok(())
}

#[test]
fn a_staging_directory_is_removed_only_after_its_process_has_exited() -> std::io::Result<()> {
    let shell = Shell::new();
    let staged = || -> Vec<_> {
        let paths = shell.0.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.join("new").exists()).collect()
    };
    let mut running = shell.command("load first - --format hex").stdin(Stdio::piped()).spawn()?;
    running.stdin.as_mut().expect("it is piped").write_all(&b"61\t62\n".repeat(100_000))?;
    assert_eq!(staged().len(), 1);
    shell.ok("put second k v");
    assert_eq!(staged().len(), 1);
    running.kill()?;
    running.wait()?;
    shell.ok("put third k v");
    assert_eq!(shell.0.path().read_dir()?.count(), 2);
    Ok(())
}

#[test]
fn stray_quotes_in_tsv_do_not_merge_rows() {
    let rows = "t1\t\"Unfinished\nt2\tplain\nt3\tVinyl 12\"\nt4\tx\n";
    let table = format!("key\tvalue\n{rows}");
    let cause = "the quotes could enclose one field, or be ordinary characters of separate fields; \
                 pass --quotes for one field, or --no-quotes";
    assert_rejected("in.tsv", rows, "--no-header", &format!("line 1: {cause}"));
    for contents in [
        &table,
        &table.replace('\t', "|"),
        &table.replace("plain\n", "plain\r\n\r\n"),
        "key\tvalue\na\t\"open\n12\"\t\n",
        "key\tvalue\tnote\na\t\"open\t12\"\n",
    ] {
        assert_rejected("in.tsv", contents, "", &format!("line 2: {cause}"));
    }
    assert_eq!(load_and_scan("in.tsv", &table, "--no-quotes"), rows);
    assert_eq!(
        load_and_scan("in.tsv", &table, "--quotes"),
        "t1\tUnfinished\\nt2\\tplain\\nt3\\tVinyl 12\nt4\tx\n"
    );
}

#[test]
fn quoted_multiline_fields_in_tsv_load_without_a_flag() {
    for (contents, expected) in [
        ("key\tvalue\na\t\"one\ntwo\"\nb\t\"x\ty\"\n", "a\tone\\ntwo\nb\tx\\ty\n"),
        ("key\tvalue\na\t\"one\n\ttwo\nthree\"\n", "a\tone\\n\\ttwo\\nthree\n"),
        ("key\tvalue\tnote\na\t\"one\ntwo\"\tz\n", "a\tone\\ntwo\n"),
        ("value\tkey\n\"one\ntwo\"\ta\n", "a\tone\\ntwo\n"),
    ] {
        assert_eq!(load_and_scan("in.tsv", contents, ""), expected);
    }
}

#[test]
fn malformed_utf16_is_rejected_with_its_line() {
    let encode_utf16 = |text: &str| text.encode_utf16().collect::<Vec<_>>();
    for (name, header, row) in
        [("in.csv", "key,value", "k,1"), ("in.jsonl", "", r#"{"key":"k","value":1}"#)]
    {
        // The larger count puts the fault beyond the sample that is read first.
        for row_count in [1, 70_000] {
            let text = format!("\u{feff}{header}\n{}", format!("{row}\n").repeat(row_count));
            let cause = format!("line {}: the text is not UTF-16", row_count + 2);
            let (before_key, after_key) = row.rsplit_once('k').unwrap();
            for surrogate in [0xd800, 0xdc00] {
                let units = [
                    encode_utf16(&text),
                    encode_utf16(before_key),
                    vec![surrogate],
                    encode_utf16(after_key),
                ]
                .concat();
                let to_bytes =
                    if surrogate == 0xd800 { u16::to_le_bytes } else { u16::to_be_bytes };
                assert_rejected(
                    name,
                    units.into_iter().flat_map(to_bytes).collect::<Vec<_>>(),
                    "",
                    &cause,
                );
            }
            let odd_length = text.encode_utf16().flat_map(u16::to_le_bytes).chain(*b"k");
            assert_rejected(name, odd_length.collect::<Vec<_>>(), "", &cause);
        }
    }
    let valid = "\u{feff}key,value\n\u{fffd},\u{1f600}".encode_utf16().flat_map(u16::to_le_bytes);
    assert_eq!(load_and_scan("in.csv", valid.collect::<Vec<_>>(), ""), "\u{fffd}\t\u{1f600}\n");
}

/// Pipes `prefix` and then repetitions of `byte` into `command`, which must fail with a short
/// message that contains `cause` before it has read `max_mebibytes`.
#[track_caller]
fn assert_stream_rejected(
    mut command: Command,
    prefix: &str,
    byte: u8,
    max_mebibytes: usize,
    cause: &str,
) {
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stdin, chunk) = (child.stdin.take().unwrap(), vec![byte; 1 << 20]);
    let write_result = stdin
        .write_all(prefix.as_bytes())
        .and_then(|()| (0..max_mebibytes).try_for_each(|_| stdin.write_all(&chunk)));
    drop(stdin);
    let output = child.wait_with_output().unwrap();
    assert!(output.stderr.len() < 400, "{prefix}: a message of {} bytes", output.stderr.len());
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(2) && message.contains(cause), "{prefix}: {message}");
    assert!(write_result.is_err(), "{prefix}: all input was read");
}

#[test]
fn a_huge_malformed_line_is_rejected_before_it_is_buffered() {
    let shell = Shell::new();
    for (format, prefix, byte, cause) in [
        ("csv", "key,value\n", b',', "line 2: the row has more than the limit of 1048576 columns"),
        ("hex", "", b'6', "line 1: expected a key of at most 64 KiB"),
        ("hex", "61\t", b'z', "line 1: the value is not hexadecimal"),
        ("jsonl", "\"", b'x', "line 1: expected one JSON object"),
        ("jsonl", "", b'[', "line 1: expected one JSON object"),
        ("jsonl", "{\"key\":", b'x', "at column 8"),
    ] {
        let command = shell.command(&format!("load db - --format {format}"));
        assert_stream_rejected(command, prefix, byte, 4, cause);
    }
    assert!(!shell.path("db").exists());
}

#[cfg(target_os = "linux")]
#[test]
fn a_row_that_exceeds_the_address_space_is_an_error() {
    let shell = Shell::new();
    for (format, prefix) in
        [("csv", "key,value\na,\""), ("hex", "61\t"), ("jsonl", "{\"value\":\"")]
    {
        let script = format!(
            "ulimit -v 250000; exec \"$0\" load db - --format {format} --write-buffer-size 1MiB"
        );
        let mut command = Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_siftdb")]).current_dir(shell.0.path());
        // glibc would reserve 64 MiB of address space for each thread.
        command.env("MALLOC_ARENA_MAX", "1");
        assert_stream_rejected(command, prefix, b'6', 256, "bytes; free some memory");
    }
}

#[test]
fn values_longer_than_the_sample_load_in_every_format() {
    let value = "é".repeat(200_000);
    for (name, contents) in [
        ("in.csv", format!("key,value\nk,\"{value}\"")),
        ("in.hex", format!("6b\t{}", hex::encode(&value))),
        ("in.jsonl", format!(r#"{{"key":"k","value":"{value}"}}"#)),
        ("in.jsonl", format!(r#"{{"key":"k", "value":"{}"}}"#, r"\u00e9".repeat(200_000))),
    ] {
        assert!(load_and_scan(name, contents, "") == format!("k\t{value}\n"), "{name}");
    }
}

#[test]
fn a_repeated_json_field_is_rejected() {
    for line in [r#"{"key":"a","key":"b","value":1}"#, r#"{"Key":"a","KEY":"b","value":1}"#] {
        assert_rejected("in.jsonl", line, "", "line 1: several fields are called \"key\"");
    }
    let line = r#"{"Key":"a","KEY":"b","key":"c","kEy":"d","value":1}"#;
    assert_eq!(load_and_scan("in.jsonl", line, ""), "c\t1\n");
}

#[test]
fn a_directory_of_hidden_files_gets_a_database_only_from_a_successful_load() -> std::io::Result<()>
{
    let shell = Shell::new();
    std::fs::create_dir(shell.path("db"))?;
    shell.save("db/.DS_Store", "");
    shell.save("bad.csv", "key,value\nbroken\n");
    shell.fails("load db bad.csv", "line 2");
    assert_eq!(shell.path("db").read_dir()?.count(), 1);
    shell.save("in.csv", SAMPLE_CSV);
    shell.ok("load db in.csv");
    assert_eq!(shell.ok("scan db"), EXPECTED_SCAN);
    assert!(shell.path("db/.DS_Store").exists());
    Ok(())
}
