//! The report as tables: one for each kind of lookup, with a row for each point.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use siftdb::Filter;

use super::advice::describe_advice;
use super::dimension::Dimension;
use super::report::{Point, Report};
use crate::output::{count, percent, print_with, rounded, size, table, times};

#[derive(Serialize)]
pub struct Section {
    title: String,
    /// Each has two lines.
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

/// Builds a section one column at a time.
struct SectionBuilder<'a> {
    points: &'a [&'a Point],
    section: Section,
}

impl SectionBuilder<'_> {
    /// A cell of `None` is shown as a dash.
    fn add_column(&mut self, header: &str, format_cell: impl Fn(&Point) -> Option<String>) {
        let (first_line, second_line) = header.split_once('\n').unwrap_or(("", header));
        self.section.header.push(format!("{first_line}\n{second_line}"));
        for (row, point) in self.section.rows.iter_mut().zip(self.points) {
            row.push(format_cell(point).unwrap_or_else(|| "-".into()));
        }
    }
}

pub fn list_sections(report: &Report) -> Vec<Section> {
    report.group_by_kind().into_iter().map(|(kind, points)| build_section(kind, &points)).collect()
}

fn build_section(title: String, points: &[&Point]) -> Section {
    let section = Section { title, header: Vec::new(), rows: vec![Vec::new(); points.len()] };
    let mut builder = SectionBuilder { points, section };
    let (is_get, parameters) = (points[0].is_get(), &points[0].parameters);
    let format_count = |number: f64| count(number.round() as u64);

    builder.add_column("filter", |point| Some(point.tree.format_filter()));
    for dimension in Dimension::ALL {
        let is_shown = match dimension {
            Dimension::Filter | Dimension::Bits => false,
            Dimension::PrefixFilter if !is_get => points[0].tree.parameters.is_some(),
            Dimension::CacheSize => parameters.cache_bytes.is_some(),
            _ => dimension.is_varied(points),
        };
        if is_shown {
            let header = dimension.get_name().replace(' ', "\n");
            builder.add_column(&header, |point| dimension.format_value(point));
        }
    }
    if is_get {
        builder.add_column("actual\nbits", |point| {
            Some(format!("{:.1}", point.tree.compute_bits_per_key()))
        });
        builder.add_column("filter\nmemory", |point| Some(size(point.tree.stats.filter_bytes())));
    } else {
        builder.add_column("prefix\nmemory", |point| {
            Some(size(point.tree.stats.prefix_filter_bytes()))
        });
    }
    builder.add_column(if is_get { "ns\nper get" } else { "ns\nper scan" }, |point| {
        Some(format_count(point.measurement.ns_per_get))
    });
    builder.add_column("95%\ninterval", |point| {
        Some(point.measurement.ns_interval.map(format_count).join("-"))
    });
    builder.add_column("speed-up", |point| Some(times(compute_speedup(point, points))));
    if is_get {
        builder.add_column("runs\nprobed", |point| {
            Some(format!("{:.2}", point.measurement.runs_probed_per_get))
        });
    }
    builder.add_column("filters\nprobed", |point| {
        Some(format!("{:.2}", point.measurement.filters_probed_per_get))
    });
    builder.add_column("blocks\nread", |point| {
        Some(format!("{:.3}", point.measurement.blocks_per_get))
    });
    if parameters.get_full_tree().is_some() && points[0].model.is_some() {
        builder.add_column("model", |point| Some(format!("{:.3}", point.model?.blocks_per_get)));
    }
    if parameters.cache_bytes.is_some() {
        builder.add_column("uncached\nblocks", |point| {
            Some(format!("{:.3}", point.measurement.uncached_blocks_per_get))
        });
    }
    builder.add_column("bytes\nread", |point| Some(format_count(point.measurement.bytes_per_get)));
    builder.add_column("bytes per\nuseful byte", |point| {
        point.measurement.bytes_per_useful_byte.map(rounded)
    });
    builder.add_column("false\npositives", |point| {
        point.has_filter_rate().then(|| percent(point.measurement.false_positive_rate))
    });
    builder.add_column("95%\ninterval", |point| {
        let [low, high] = point.measurement.false_positive_interval;
        point.has_filter_rate().then(|| format!("{}-{}", rounded(100.0 * low), percent(high)))
    });
    if is_get {
        builder.add_column("predicted", |point| {
            point
                .has_filter_rate()
                .then(|| percent(point.measurement.predicted_false_positive_rate))
        });
    }
    builder.section
}

/// Against the same lookups without a point filter, or for scans without a prefix filter.
fn compute_speedup(point: &Point, points: &[&Point]) -> Option<f64> {
    let mut unfiltered = point.parameters;
    if point.is_get() {
        (unfiltered.tree.filter, unfiltered.tree.has_optimal_allocation) = (Filter::None, false);
        unfiltered.requested_bits = None;
    } else {
        unfiltered.tree.prefix_extractor = siftdb::PrefixExtractor::None;
    }
    point.tree.parameters?;
    let baseline = points.iter().find(|other| other.parameters == unfiltered)?;
    let (baseline_ns, ns) = (baseline.measurement.ns_per_get, point.measurement.ns_per_get);
    (ns > 0.0).then(|| baseline_ns / ns)
}

pub fn print_tables(report: &Report) -> Result<()> {
    let shapes = report.group_by_shape();
    let descriptions: Vec<_> = shapes.iter().map(|trees| report.describe_tree(trees[0])).collect();
    let mut paragraphs = vec![descriptions.join("\n")];
    for Section { title, header, rows } in list_sections(report) {
        paragraphs.push(format!("{title}\n{}", table(header, 1, rows)));
    }
    paragraphs.extend(report.advice.as_ref().map(|advice| describe_advice(advice).join("\n")));
    print_with(|out| Ok(writeln!(out, "{}", paragraphs.join("\n\n"))?))
}
