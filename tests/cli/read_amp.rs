use std::collections::HashMap;

use serde_json::Value;
use siftdb::Filter;
use siftdb::lab::{Experiment, Workload};

use crate::{Shell, as_people_save_it};

/// Everything in a report but its times.
fn list_counts(report: &Value) -> Vec<&Value> {
    let trials = report["filters"].as_array().expect("a list of filters").iter();
    trials.flat_map(|t| [&t["runs"], &t["missing"]["counts"], &t["present"]["counts"]]).collect()
}

/// The value of `field` in each point.
fn list_numbers(report: &Value, field: &str) -> Vec<f64> {
    let points = report["points"].as_array().expect("a list of points").iter();
    points.map(|point| point[field].as_f64().unwrap_or_else(|| panic!("no {field}"))).collect()
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = |(actual, expected): (&f64, &f64)| (actual / expected - 1.0).abs() <= tolerance;
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{actual:?} against {expected:?}"
    );
}

#[test]
fn bloom_reads_ninety_times_fewer_blocks_for_missing_keys() {
    let report = Shell::new().json("read-amp --keys 60000 --lookups 30000");
    let get_figure = |filter: usize, kind: &str, name: &str| {
        report["filters"][filter][kind][name].as_f64().unwrap()
    };
    let names = [0, 1, 2, 3, 4].map(|index| report["filters"][index]["filter"].as_str());
    assert_eq!(names, ["none", "leveldb", "bloom", "monkey", "fuse"].map(Some));
    let get_memory = |filter: usize| report["filters"][filter]["filter_bytes"].as_f64().unwrap();
    assert!(get_memory(3) <= 1.03 * get_memory(2));
    assert!(
        get_figure(3, "missing", "blocks_per_get")
            < 0.9 * get_figure(2, "missing", "blocks_per_get")
    );
    assert!(get_figure(0, "missing", "blocks_per_get") > 5.9, "missing keys fall inside every run");
    assert!(
        get_figure(0, "missing", "blocks_per_get")
            >= 90.0 * get_figure(2, "missing", "blocks_per_get")
    );
    assert!((0.008..=0.0105).contains(&get_figure(2, "missing", "false_positive_rate")));
    assert!((1.0..1.1).contains(&get_figure(2, "present", "blocks_per_get")));
    assert!((0.003..=0.0045).contains(&get_figure(4, "missing", "false_positive_rate")));
    let times = ["ns_low", "ns_per_get", "ns_high"].map(|field| list_numbers(&report, field)[0]);
    assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
}

#[test]
fn equal_arguments_give_equal_counts_and_leave_nothing_behind() {
    let shell = Shell::new();
    let run = |seed: u8| {
        shell.json(&format!("read-amp --keys 3000 --lookups 3000 --dir work --seed {seed}"))
    };
    assert_eq!(list_counts(&run(7)), list_counts(&run(7)));
    assert_ne!(list_counts(&run(7)), list_counts(&run(8)));
    assert_eq!(shell.path("work").read_dir().unwrap().count(), 0);
}

#[test]
fn the_table_goes_to_standard_output_and_progress_to_standard_error() {
    let output = Shell::new().run("read-amp --keys 2 --lookups 10");
    assert!(output.out.contains("predicted") && !output.out.contains("NaN"), "{}", output.out);
    assert!(output.err.contains("building") && !output.out.contains("building"));
}

#[test]
fn a_key_file_reads_the_same_however_it_was_saved() {
    let shell = Shell::new();
    let run = |contents: &[u8]| {
        shell.save("keys.txt", contents);
        shell.json("read-amp --keys-from keys.txt --lookups 500")
    };
    let text: String = (0..200).chain(0..50).map(|i| format!("naïve {i}\n")).collect();
    let clean = run(text.as_bytes());
    assert_eq!(clean["keys"], 200);
    for variant in as_people_save_it(&text) {
        assert_eq!(list_counts(&run(&variant)), list_counts(&clean));
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let shell = Shell::new();
    shell.save("one.txt", "same\nsame\n");
    shell.save("long.txt", format!("a\r\n\r\n{}\r\n", "x".repeat(70_000)));
    shell.save("unmarked.txt", "a\0\n\0b\0\n\0");
    shell.fails("read-amp --keys-from one.txt", "two distinct keys");
    shell.fails("read-amp --keys-from long.txt", "line 3");
    shell.fails("read-amp --keys-from unmarked.txt", "UTF-16");
    shell.fails("read-amp --keys-from absent.txt", "absent.txt");
    shell.fails("read-amp --bits-per-key 0", "1 to 64");
    shell.fails("read-amp --keys 0", "--keys");
    shell.save("scan.txt", "key\tvalue\n");
    shell.fails("read-amp --lookups-from scan.txt", "line 1 has more than one column");
    shell.fails("read-amp --lookups-from one.txt --html ./one.txt", "being read");
    shell.fails("read-amp --keyspace users", "--db");
}

#[test]
fn a_sweep_gives_a_row_for_each_point() -> Result<(), csv::Error> {
    let arguments = "read-amp --keys 6000 --lookups 4000 --filter none,bloom --bits-per-key 4,12 --compaction tiered,leveled --missing 1,25% --csv";
    let text = Shell::new().ok(arguments);
    let rows: Vec<HashMap<String, String>> =
        csv::Reader::from_reader(text.as_bytes()).deserialize().collect::<Result<_, _>>()?;
    let get_number = |row: usize, column: &str| rows[row][column].parse::<f64>().expect("a number");
    assert_eq!(rows.len(), 2 * 3 * 2);
    assert_eq!([0, 1].map(|row| get_number(row, "missing_share")), [1.0, 0.25]);
    assert_eq!(rows[0]["arguments"], format!("siftdb {arguments}"));
    assert!(
        rows[0]["bytes_per_useful_byte"].is_empty()
            && get_number(1, "bytes_per_useful_byte") > 10.0
    );
    assert!(get_number(2, "false_positive_rate") > 10.0 * get_number(4, "false_positive_rate"));
    assert!(
        ["low", "rate", "high"]
            .map(|end| get_number(2, &format!("false_positive_{end}")))
            .is_sorted()
    );
    assert!(
        (get_number(2, "predicted_false_positive_rate") / get_number(2, "false_positive_rate")
            - 1.0)
            .abs()
            < 0.1
    );
    // Leveling buys fewer runs with more writing.
    assert!(get_number(6, "runs_probed_per_get") < get_number(0, "runs_probed_per_get"));
    assert!(get_number(6, "write_amplification") > get_number(0, "write_amplification"));
    Ok(())
}

#[test]
fn the_prediction_for_a_mix_lies_between_those_for_its_parts() {
    let report = Shell::new().json(
        "read-amp --keys 20000 --lookups 8000 --filter monkey --bits-per-key 5 --missing 0,0.5,1",
    );
    let [present, mixed, missing] = [0, 1, 2]
        .map(|point| report["points"][point]["predicted_false_positive_rate"].as_f64().unwrap());
    assert!(present * 1.03 < mixed && mixed * 1.03 < missing, "{present} {mixed} {missing}");
}

#[test]
fn a_users_database_is_measured_on_their_own_lookups_and_left_alone() {
    let shell = Shell::new();
    let demo = shell.json("demo tree");
    let [present, wasted] = ["present", "false_positive"].map(|name| demo[name].as_str().unwrap());
    shell.save("gets.txt", format!("{wasted}\r\n{present}\r\n{wasted}\r\n"));
    shell.save("gets.hex", [wasted, present, wasted].map(hex::encode).join("\n"));
    let before = shell.contents("tree");
    for lookups in ["gets.txt", "gets.hex --hex"] {
        let point =
            &shell.json(&format!("read-amp --db tree --lookups-from {lookups}"))["points"][0];
        assert_eq!(
            ["gets", "false_positives", "blocks_read"].map(|name| point[name].as_u64()),
            [3, 2, 3].map(Some)
        );
    }
    let tree = &shell.json("read-amp --db tree --lookups 2000")["filters"][0];
    assert!(
        tree["missing"]["blocks_per_get"].as_f64() < Some(0.1)
            && tree["present"]["blocks_per_get"].as_f64() > Some(0.9)
    );
    assert!(shell.contents("tree") == before);
    shell.fails("read-amp --db tree --lookups-from gets.txt --hex", "line 1 is not hexadecimal");
}

#[test]
fn the_page_keeps_keys_as_text_and_fetches_nothing() -> std::io::Result<()> {
    let shell = Shell::new();
    shell.save(
        "keys.txt",
        (0..500).map(|i| format!("\"><script>{i}</script>\n")).collect::<String>(),
    );
    shell.ok("read-amp --keys-from keys.txt --lookups 500 --bits-per-key 4,8 --html page.html");
    let page = std::fs::read_to_string(shell.path("page.html"))?;
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script"));
    assert!(!page.contains("src=") && !page.contains("href=") && !page.contains("NaN"));
    assert_eq!(page.matches("<svg").count(), 5);
    shell.fails("read-amp --html absent/page.html", "absent/page.html");
    Ok(())
}

#[test]
fn bad_values_and_oversized_sweeps_are_refused_before_any_tree_is_built() {
    let shell = Shell::new();
    shell.save("file", "");
    let seeds: Vec<_> = (0..300).map(|seed| seed.to_string()).collect();
    for (options, cause) in [
        ("--size-ratio 1", "--size-ratio"),
        ("--size-ratio 4,13", "2 to 12"),
        ("--size-ratio 10 --levels 2,9", "10^9 - 1 flushes"),
        ("--levels 1,4 --keys 1000", "at least 16320 keys"),
        ("--levels 1 --keys 100000000", "write buffer"),
        ("--block-size 1MiB", "64B to 64KiB"),
        ("--cache-size lots", "0B to 64GiB"),
        ("--skew -1", "0 to 3"),
        ("--skew NaN", "0 to 3"),
        ("--filter optimal", "needs --size-ratio or --levels"),
        ("--range-length 8", "needs --mode"),
        ("--mode empty-prefix --missing 1", "needs --mode get"),
        ("--mode short-range --keys 100 --prefix-length 17", "17 bytes"),
        ("--keys 200000000 --value-size 1MiB", "in total"),
        ("--lookups 100000000 --sweep", "lookups, and the limit"),
        ("--size-ratio 2 --levels 13 --sweep", "flushes, and the limit"),
        (&format!("--seed {}", seeds.join(",")), "combinations"),
        ("--svg file", "it is a file, not a directory"),
        ("--filter fuse:8", "--filter fuse --bits-per-key 8"),
        ("--filter none,bloom:12", "--filter bloom --bits-per-key 12"),
        ("--filter cuckoo", "possible values: none, leveldb"),
    ] {
        let output = shell.run(&format!("read-amp {options}"));
        let is_refused = output.status == 2 && output.err.contains(cause);
        assert!(is_refused && !output.err.contains("building"), "{options}: {}", output.err);
    }
}

#[test]
fn full_trees_have_the_textbook_shape_and_write_cost() {
    let report = Shell::new().json(
        "read-amp --keys 5200 --value-size 1000 --lookups 2000 --filter none --missing 1 --compaction tiered,leveled --size-ratio 3 --levels 1,3",
    );
    let shapes = [0, 1, 2, 3].map(|index| report["points"][index]["shape"].as_str().unwrap());
    let expected_shapes = [
        "L0:2600 L0:2600",
        "L0:200 L0:200 L1:600 L1:600 L2:1800 L2:1800",
        "L0:5200",
        "L0:400 L1:1200 L2:3600",
    ];
    assert_eq!(shapes, expected_shapes);
    for figure in ["write_amplification", "blocks_per_get"] {
        let model = list_numbers(&report, &format!("model_{figure}"));
        assert_close(&list_numbers(&report, figure), &model, 0.04);
    }
}

#[test]
fn a_missing_keys_cost_grows_with_the_levels_only_under_equal_bits() {
    let report = Shell::new().json(
        "read-amp --keys 100000 --value-size 0 --lookups 20000 --missing 1 --compaction leveled --levels 2,4 --filter bloom,optimal --bits-per-key 5",
    );
    let blocks = list_numbers(&report, "blocks_per_get");
    assert!(blocks[2] > 1.8 * blocks[0] && blocks[3] < 1.35 * blocks[1], "{blocks:?}");
    assert_close(&blocks, &list_numbers(&report, "model_blocks_per_get"), 0.06);
    assert_close(&list_numbers(&report, "actual_bits_per_key"), &[5.0; 4], 0.01);
}

#[test]
fn every_filter_follows_its_model() {
    let report = Shell::new().json(
        "read-amp --keys 50000 --value-size 0 --lookups 50000 --missing 1,0 --bits-per-key 5",
    );
    for figure in ["false_positive_rate", "blocks_per_get"] {
        let model = list_numbers(&report, &format!("model_{figure}"));
        assert_close(&list_numbers(&report, figure), &model, 0.1);
    }
}

#[test]
fn prefix_filters_save_the_reads_of_empty_prefixes_and_short_ranges() {
    let report =
        Shell::new().json("read-amp --keys 20000 --lookups 5000 --mode empty-prefix,short-range");
    assert_eq!(list_numbers(&report, "missing_share"), [1.0, 0.0, 1.0, 0.0]);
    let blocks = list_numbers(&report, "blocks_per_get");
    assert!(blocks[0] > 5.9 && blocks[2] < 0.06, "{blocks:?}");
    assert!(blocks[1] > 5.9 && (1.0..3.0).contains(&blocks[3]), "{blocks:?}");
    let get_number = |field: &str| report["points"][3][field].as_f64().unwrap();
    let useful_bytes = get_number("bytes_per_get") / get_number("bytes_per_useful_byte");
    assert_close(&[useful_bytes], &[4.0 * 116.0], 0.001);
}

#[test]
fn block_size_cache_size_and_skew_change_what_is_read() {
    let shell = Shell::new();
    let base = "read-amp --keys 20000 --lookups 5000 --filter bloom --missing 0";
    let report = shell.json(&format!("{base} --block-size 2KiB,16KiB"));
    assert_close(&list_numbers(&report, "bytes_per_get"), &[2048.0, 16384.0], 0.1);
    let report = shell.json(&format!("{base} --skew 0,1.2 --cache-size 0,256KiB"));
    let uncached = list_numbers(&report, "uncached_blocks_per_get");
    assert!(uncached[0] >= 1.0 && uncached[2] >= 1.0, "{uncached:?}");
    assert!((0.85..1.0).contains(&uncached[1]) && uncached[3] < 0.4, "{uncached:?}");
    assert_eq!(list_numbers(&report, "gets"), [5000.0; 4]);
}

#[test]
fn each_chart_is_written_to_a_file_of_its_own() -> std::io::Result<()> {
    let shell = Shell::new();
    shell.ok("read-amp --keys 2000 --lookups 500 --filter bloom --missing 1 --compaction tiered,leveled --size-ratio 2,3 --seed 1,2 --svg charts --html page.html");
    let files = shell.contents("charts");
    let expected_names = ["blocks", "time", "trade-off"]
        .map(|metric| [1, 2].map(|seed| format!("{metric}-by-size-ratio-with-seed-{seed}.svg")));
    assert!(files.keys().map(|name| name.to_str().unwrap()).eq(expected_names.as_flattened()));
    let page = std::fs::read_to_string(shell.path("page.html"))?;
    for contents in files.values() {
        let svg = str::from_utf8(contents).unwrap();
        assert!(page.contains(svg) && !svg.contains("NaN"));
        assert!(svg.contains("bloom:10, tiered") && svg.contains("bloom:10, leveled"));
        assert!(svg.contains("<circle") && svg.contains("<polygon"), "the markers differ");
    }
    Ok(())
}

#[test]
fn progress_lines_and_chart_names_include_the_swept_parameters() {
    let shell = Shell::new();
    let output = shell.run("read-amp --keys 500 --lookups 10 --mode short-range --prefix-filter on --block-size 256,4KiB --prefix-length 8,12 --svg charts");
    for (block_size, length) in [("256B", 8), ("256B", 12), ("4KiB", 8), ("4KiB", 12)] {
        let expected = format!("prefix filters; block size {block_size}; prefix length {length}\n");
        assert!(output.err.contains(&expected), "{}", output.err);
    }
    shell.ok("read-amp --keys 1000 --lookups 10 --filter bloom --missing 1 --size-ratio 2,3 --levels 1,2 --svg charts");
    assert!(shell.path("charts/blocks-by-size-ratio-with-levels-2.svg").is_file());
}

#[test]
fn the_advice_identifies_a_current_setting_that_is_already_the_best() -> siftdb::Result<()> {
    let shell = Shell::new();
    let experiment = Experiment { workload: Workload::generated(60_000, 0, 1)?, is_cold: false };
    experiment
        .build(&shell.path("db"), Filter::binary_fuse(8), Experiment::TIERED, |_| {})?
        .close()?;
    let text = shell.ok("read-amp --db db --lookups 10");
    assert!(text.contains("The current setting, fuse:8, is the best in that memory."), "{text}");
    Ok(())
}

#[test]
fn the_advice_predicts_what_its_settings_then_measure() -> siftdb::Result<()> {
    let shell = Shell::new();
    let experiment = Experiment { workload: Workload::generated(60_000, 0, 1)?, is_cold: false };
    let measure_tree = |name: &str, filter: Filter| -> siftdb::Result<Value> {
        experiment.build(&shell.path(name), filter, Experiment::TIERED, |_| {})?.close()?;
        Ok(shell.json(&format!("read-amp --db {name} --lookups 30000 --missing 1")))
    };
    let report = measure_tree("original", Filter::leveldb(5))?;
    let get_number = |value: &Value, field: &str| value[field].as_f64().unwrap();
    let mut previous_blocks = get_number(&report["points"][0], "blocks_per_get");
    for (name, extra_bytes) in [("same_memory", 0.0), ("two_more_bits", 15_000.0)] {
        let advice = &report["advice"][name];
        assert_eq!(advice["filter"], "monkey");
        let filter = Filter::monkey(get_number(advice, "bits_per_key"));
        let point = &measure_tree(name, filter)?["points"][0];
        let blocks = get_number(point, "blocks_per_get");
        assert_close(&[blocks], &[get_number(advice, "wasted_reads_per_get")], 0.1);
        assert!(blocks < previous_blocks);
        let budget_bytes = get_number(&report["points"][0], "filter_bytes") + extra_bytes;
        assert!(get_number(point, "filter_bytes") <= 1.01 * budget_bytes);
        previous_blocks = blocks;
    }
    let advice = &measure_tree("large", Filter::bloom(11.0))?["advice"];
    assert_eq!(advice["same_memory"]["setting"], "fuse:8");
    assert!(shell.ok("read-amp --db large --lookups 10").contains("same memory: fuse:8"));
    Ok(())
}

#[test]
fn a_negligible_skew_has_the_cache_hit_rate_of_uniform_gets() {
    let report = Shell::new().json(
        "read-amp --keys 4000 --value-size 1000 --lookups 8000 --filter bloom --missing 0 --skew 0,0.001 --cache-size 2MB",
    );
    let uncached_blocks = list_numbers(&report, "uncached_blocks_per_get");
    assert_close(&uncached_blocks[1..], &uncached_blocks[..1], 0.1);
}

#[test]
fn a_sampled_database_has_the_cache_hit_rate_of_all_its_keys() -> siftdb::Result<()> {
    let shell = Shell::new();
    let experiment = Experiment { workload: Workload::generated(20_000, 1000, 1)?, is_cold: false };
    experiment.build(&shell.path("db"), Filter::None, Experiment::TIERED, |_| {})?.close()?;
    shell.ok("compact db");
    // The cache holds under a fifth of the keyspace, but all of a sample of 2,000 keys.
    let report = shell.json(
        "read-amp --db db --lookups 2000 --mode get,empty-prefix,short-range --cache-size 4MB",
    );
    assert_eq!(list_numbers(&report, "missing_share"), [1.0, 0.0, 1.0, 0.0]);
    let uncached_blocks = list_numbers(&report, "uncached_blocks_per_get");
    assert!(uncached_blocks.iter().all(|&blocks| blocks > 0.75), "{uncached_blocks:?}");
    Ok(())
}

#[test]
fn keys_without_a_gap_for_missing_keys_are_rejected() {
    let shell = Shell::new();
    shell.save("keys.hex", "61\n6100\n");
    shell.fails("read-amp --keys-from keys.hex --hex --lookups 10", "found no missing key");
    shell.ok("read-amp --keys-from keys.hex --hex --lookups 10 --missing 0");
}

#[test]
fn filters_share_a_chart_when_leveldb_rounds_the_bits() -> std::io::Result<()> {
    let shell = Shell::new();
    shell.ok("read-amp --keys 1000 --lookups 100 --missing 1 --levels 1,2 --filter leveldb,bloom --bits-per-key 7.5 --svg charts");
    let svg = std::fs::read_to_string(shell.path("charts/blocks-by-levels.svg"))?;
    assert!(svg.contains("leveldb:8") && svg.contains("bloom:7.5"));
    Ok(())
}

#[test]
fn the_page_does_not_overwrite_a_database_file() {
    let shell = Shell::new();
    shell.ok("demo db");
    let original_files = shell.contents("db");
    for name in ["MANIFEST", "000999.sst"] {
        let command = format!("read-amp --db db --lookups 10 --html db/{name}");
        shell.fails(&command, "a file of the database");
    }
    assert!(shell.contents("db") == original_files);
    for _ in 0..2 {
        shell.ok("read-amp --db db --lookups 10 --html db/page.html");
    }
}

#[test]
#[cfg(unix)]
fn the_page_follows_a_symbolic_link_and_preserves_a_special_file() -> std::io::Result<()> {
    let shell = Shell::new();
    let arguments = "read-amp --keys 100 --lookups 10 --filter none --html";
    shell.save("page.html", "");
    std::os::unix::fs::symlink("page.html", shell.path("link.html"))?;
    shell.ok(&format!("{arguments} link.html"));
    assert!(shell.path("link.html").is_symlink());
    assert!(std::fs::read_to_string(shell.path("page.html"))?.contains("<svg"));

    assert!(std::process::Command::new("mkfifo").arg(shell.path("fifo")).status()?.success());
    shell.fails(&format!("{arguments} fifo"), "not a regular file");
    Ok(())
}
