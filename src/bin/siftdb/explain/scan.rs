//! The text that `siftdb explain` prints for a scan.

use std::io::Write;

use anyhow::Result;
use siftdb::inspect::{ScanExplanation, ScanStep, SourceSelection};

use super::{describe_block, describe_probe};
use crate::output::{Stdout, count, counted, quoted};

pub fn print_explanation(out: &mut Stdout, explanation: &ScanExplanation) -> Result<()> {
    let ScanExplanation { steps, omitted_steps, entries_returned, cost, .. } = explanation;
    for step in steps {
        writeln!(out, "{}", describe_step(step))?;
    }
    if *omitted_steps > 0 {
        writeln!(out, "...       {} not shown", counted(*omitted_steps, "more step"))?;
    }
    writeln!(
        out,
        "entries   {} returned{}, {} skipped as deleted or invisible",
        count(*entries_returned),
        if explanation.has_reached_limit { " up to the limit" } else { "" },
        count(cost.entries_skipped),
    )?;
    Ok(writeln!(
        out,
        "cost      {} probed, {}, {}, {} read, {}{}",
        counted(cost.prefix_filters_probed, "prefix filter"),
        counted(cost.prefix_filter_rejections, "rejection"),
        counted(cost.prefix_false_positives, "false positive"),
        counted(cost.blocks_read, "block"),
        counted(cost.bytes_read, "byte"),
        super::describe_blob_cost(cost),
    )?)
}

fn describe_step(step: &ScanStep) -> String {
    match step {
        ScanStep::Memtable { selection } => format!("memtable  {}", describe_selection(*selection)),
        ScanStep::Run { level, table_count, tables_in_range, first_file, selection } => {
            let all_tables = counted(*table_count, "table");
            let tables = match (first_file, tables_in_range) {
                (None, _) => all_tables,
                (Some(file), 1) => format!("1 of {all_tables} in range, {file}"),
                (Some(file), _) => {
                    format!("{} of {all_tables} in range, from {file}", count(*tables_in_range))
                }
            };
            format!("level {level}   {tables}: {}", describe_selection(*selection))
        }
        ScanStep::PrefixFilter { prefix, bits, may_contain } => {
            format!("  filter  {}, {}", quoted(prefix), describe_probe(bits, *may_contain))
        }
        ScanStep::Block { file, offset, size, is_cached } => {
            format!("read      {file}: {}", describe_block(*offset, *size, *is_cached))
        }
        ScanStep::FalsePositive { file } => {
            format!("seek      {file}: no key has the prefix: a FALSE POSITIVE")
        }
        other => format!("{other:?}"),
    }
}

fn describe_selection(selection: SourceSelection) -> String {
    let description = match selection {
        SourceSelection::Empty => "skipped, empty",
        SourceSelection::OutOfRange => "skipped by key range",
        SourceSelection::PrefixAbsent => "skipped by prefix filter",
        SourceSelection::PrefixMayBePresent => "searched, the prefix filter says maybe",
        SourceSelection::PrefixAtTableBoundary => "searched, a table starts or ends in the prefix",
        SourceSelection::NoCommonPrefix => {
            "searched, the range is not within one of the extractor's prefixes (a shorter prefix spans several)"
        }
        SourceSelection::NoPrefixFilter => "searched, no prefix filter",
        other => return format!("{other:?}"),
    };
    description.into()
}
