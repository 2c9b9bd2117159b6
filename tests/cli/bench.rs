use siftdb::lab::{Benchmark, Model, Outcome, Shape, Workload};

use crate::Shell;

#[test]
fn every_workload_runs_and_leaves_the_directory_as_it_was() {
    let shell = Shell::new();
    shell.ok("put mine k v");
    let before = shell.contents("mine");
    let names: Vec<_> = Benchmark::ALL.iter().map(|benchmark| benchmark.name()).collect();
    for flags in ["--threads=1", "--threads=3 --batch_size=7 --seek_nexts=5 --compression=0"] {
        let report = shell.json(&format!(
            "bench --benchmarks={} --num=2000 --write_buffer_size=65536 --db=mine {flags}",
            names.join(",")
        ));
        let rows = report["benchmarks"].as_array().expect("a list");
        assert_eq!(
            rows.iter().filter_map(|row| row["benchmark"].as_str()).collect::<Vec<_>>(),
            names
        );
        let latency = ["p50", "p99", "p99_9", "max"]
            .map(|name| rows[1]["latency_ns"][name].as_u64().unwrap());
        assert!(rows[1]["operations"] == 2000 && latency.is_sorted());
        assert!(rows[1]["amplification"]["write"].as_f64() > Some(0.5));
    }
    assert!(shell.contents("mine") == before);
    shell.fails("bench --benchmarks=readall", "readrandom");
}

#[test]
fn every_workload_that_reads_notices_a_wrong_answer() -> Outcome {
    let workload = Workload::generated(200, 20, 1)?;
    // The writer of `readwhilewriting` could put the values right before they are read.
    let reads = |benchmark: &&Benchmark| {
        !benchmark.only_writes() && **benchmark != Benchmark::ReadWhileWriting
    };
    for &benchmark in Benchmark::ALL.iter().filter(reads) {
        let (mut model, store) =
            (Model::new(&workload), siftdb::Db::in_memory()?.default_keyspace());
        model.script(Benchmark::FillRandom, Shape::new(200));
        let mut batch = siftdb::Batch::new();
        for key in workload.keys().iter().chain(workload.missing(100_000).iter()) {
            batch.put(key, "wrong");
        }
        store.write(&batch)?;
        assert!(model.script(benchmark, Shape::new(200)).run(&store).is_err(), "{benchmark:?}");
    }
    Ok(())
}
