//! `load` with composite keys, whole rows, nested fields, lists of keys and compressed files.

use std::io::Write;

use crate::load::{assert_rejected, load_and_scan};
use crate::{Shell, as_people_save_it};

const PEOPLE_CSV: &str = "city,id,name,email\nOslo,007,\"Å, B\",a@example.org\nRome,8,C,\n";
const USERS_JSONL: &str = concat!(
    r#"{"user":{"id":7,"home":{"city":"Oslo"}},"name":"A","score":1.50}"#,
    "\n",
    r#"{"user":{"id":"x","home":{"city":"Rome"}},"score":null}"#,
    "\n"
);

#[test]
fn csv_row_is_stored_as_json_under_a_composite_key() {
    let expected = concat!(
        "Oslo:007\t",
        r#"{"city":"Oslo","id":"007","name":"Å, B","email":"a@example.org"}"#,
        "\nRome:8\t",
        r#"{"city":"Rome","id":"8","name":"C","email":""}"#,
        "\n"
    );
    let mut variants = as_people_save_it(PEOPLE_CSV);
    let semicolons = "Export\ncity;id;name;email;\nOslo;007;Å, B;a@example.org;\nRome;8;C;;\n";
    variants.push(semicolons.into());
    for variant in variants {
        assert_eq!(load_and_scan("in.csv", variant, "--key city,id --value ."), expected);
    }
}

#[test]
fn chosen_columns_are_stored_as_json_in_the_given_order() {
    assert_eq!(
        load_and_scan("in.csv", PEOPLE_CSV, "--key id,city --key-separator / --value email,city"),
        "007/Oslo\t{\"email\":\"a@example.org\",\"city\":\"Oslo\"}\n8/Rome\t{\"email\":\"\",\"city\":\"Rome\"}\n"
    );
    let options = r"--no-header --key 2,1 --key-separator \x00 --value";
    assert_eq!(
        load_and_scan("in", "a,b,c\n", &format!("{options} 3,1")),
        "b\\x00a\t[\"c\",\"a\"]\n"
    );
    assert_eq!(load_and_scan("in", "a,b\n", &format!("{options} .")), "b\\x00a\t[\"a\",\"b\"]\n");
}

#[test]
fn quotes_and_line_breaks_are_escaped_in_json_values() {
    let shell = Shell::new();
    shell.save("in.csv", "key,\"a\"\"b\"\nk,\"say \"\"\\\r\n\"\n");
    shell.ok("load db in.csv --value .");
    assert_eq!(shell.ok("get db k --raw"), r#"{"key":"k","a\"b":"say \"\\\n"}"#);
}

#[test]
fn nested_json_fields_make_keys_and_values() {
    for variant in as_people_save_it(USERS_JSONL) {
        assert_eq!(
            load_and_scan("in", &variant, "--key user.home.city,user.id --value name,score"),
            "Oslo:7\t{\"name\":\"A\",\"score\":1.50}\nRome:x\t{\"score\":null}\n"
        );
        let lines: Vec<_> = USERS_JSONL.lines().collect();
        assert_eq!(
            load_and_scan("in", &variant, "--key user.id --value ."),
            format!("7\t{}\nx\t{}\n", lines[0], lines[1])
        );
    }
}

#[test]
fn field_with_exactly_the_given_name_takes_precedence() {
    let line = r#"{"a":{"b":1},"a.b":2,"b":3,"a,b":4,".":5,"c.d":{"e":6}}"#;
    assert_eq!(load_and_scan("in.jsonl", line, "--key a.b --value ."), "2\t5\n");
    assert_eq!(load_and_scan("in.jsonl", line, "--key a,b --value c.d.e"), "4\t6\n");
    let table = "a,b,\"a,b\",.\n1,2,3,4\n";
    assert_eq!(load_and_scan("in.csv", table, "--key a,b --value ."), "3\t4\n");
    assert_eq!(load_and_scan("in.csv", table, "--key a --value a,b"), "1\t3\n");
    assert_eq!(load_and_scan("in.csv", "a,b\n1,2\n", "--key a,b --no-value"), "1:2\t\n");
}

#[test]
fn title_that_names_the_key_is_not_the_header() {
    for table in ["City\ncity;pop\nOslo;7\n", "City\ncity,pop\nOslo,7\n"] {
        assert_eq!(
            load_and_scan("in.csv", table, "--key city --value ."),
            "Oslo\t{\"city\":\"Oslo\",\"pop\":\"7\"}\n"
        );
    }
}

#[test]
fn listed_field_that_ends_in_hex_is_an_ordinary_field() {
    let line = r#"{"key":"k","color":"red","color_hex":"f00"}"#;
    assert_eq!(
        load_and_scan("in.jsonl", line, "--value color,color_hex"),
        "k\t{\"color\":\"red\",\"color_hex\":\"f00\"}\n"
    );
}

#[test]
fn ambiguous_or_incomplete_records_are_rejected() {
    let separator_cause = "line 2: the key field \"x:\" contains or overlaps the separator";
    for (contents, options, cause) in [
        ("a,b\nx:,y\n", "--key a,b --value .", separator_cause),
        ("a,b\nx:,y\n", "--key a,b --value . --key-separator ::", separator_cause),
        ("a,b,c\n,,z\n", "--key a,b --value c", "line 2: the key is blank"),
        ("a,b,b\n1,2,3\n", "--key a --value .", "line 1: several columns are called \"b\""),
        ("a,b,c\n1,2\n", "--key a --value .", "line 2: the row has 2 of 3 columns"),
        ("a,b\n1,2\n", "--key a --value b,c", "expected a header"),
        ("1,2\n", "--no-header --key ,", "take column numbers"),
        (USERS_JSONL, "--key user.id --value name,emial", "no line has the field \"emial\""),
        (USERS_JSONL, "--key user.id,name --value .", "line 2: there is no field \"name\""),
        (USERS_JSONL, "--key user.id.x --value .", "line 1: there is no field \"user.id.x\""),
        (r#"{"a":{"b":1,"b":2}}"#, "--key a.b --value .", "several fields are called \"b\""),
        ("a\nb\tc\n", "--format keys", "line 2: the line has a tab"),
        ("pear\napple\n", "", "--format keys"),
        ("a;b\nc\n", "--no-header --no-value", "only some rows are split alike by ';'"),
        (r#"{"a":"","b":""}"#, "--key a,b --value .", "the key is blank"),
        ("a,b\n1,2\n", r"--key a,b --value . --key-separator \0", "one escaped byte"),
    ] {
        assert_rejected("in", contents, options, cause);
    }
}

#[test]
fn list_of_keys_loads_with_empty_values() {
    for variant in as_people_save_it("pear\napple\n") {
        assert_eq!(load_and_scan("in.txt", variant, "--format keys"), "apple\t\npear\t\n");
    }
    assert_eq!(load_and_scan("in.txt", "key\n\"a\", b\n", "--format keys"), "\"a\", b\t\nkey\t\n");
    assert_eq!(load_and_scan("in.txt", "key\na\n", "--no-value"), "a\t\n");
    assert_eq!(load_and_scan("in.csv", "\"a,b\"\nc\n", "--no-header --no-value"), "a,b\t\nc\t\n");
    assert_eq!(load_and_scan("in", USERS_JSONL, "--key user.id --no-value"), "7\t\nx\t\n");
}

fn compress_with_gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).expect("a vector")
}

fn compress_with_zstd(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).expect("a vector")
}

#[test]
fn compressed_file_loads_whole_or_not_at_all() {
    type Compress = fn(&str) -> Vec<u8>;
    let codecs: [(&str, &str, Compress); 2] =
        [("in.TSV.gz", "gzip", compress_with_gzip), ("in.tsv.zst", "zstd", compress_with_zstd)];
    for (name, codec_name, compress) in codecs {
        let first_member = compress("a\t1,5\n");
        let joined = [&first_member[..], &compress("b\t2,5\n")].concat();
        assert_eq!(load_and_scan(name, joined, "--no-header"), "a\t1,5\nb\t2,5\n");
        for len in 0..first_member.len() {
            let cause = format!("the {codec_name} data is truncated");
            assert_rejected(name, &first_member[..len], "--no-header", &cause);
        }
        // This one ends after the sample that is read first.
        let long = compress(&"a\t1\n".repeat(100_000));
        assert_rejected(name, &long[..long.len() - 1], "--no-header", "is truncated");
        assert_rejected(name, "key\tvalue\na\t1\n", "", "could not be decompressed");
        assert_rejected("in.tsv", &first_member, "", "end its name in .gz or .zst");
    }
}
