//! `siftdb inspect`

use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use siftdb::inspect::{Field, Part, RunLayout, TreeLayout};
use siftdb::{ErrorKind, leveldb};

use crate::Negative;
use crate::database::ReadArgs;
use crate::output::{
    Stdout, Text, count, counted, note, percent, print_json, print_with, quoted, size,
    stream_json_line, table,
};

/// Show a directory's tree, a table's blocks or entries, or a log's or manifest's records: siftdb's or LevelDB's
#[derive(clap::Args)]
pub struct Inspect {
    /// A database's directory, or one of its files
    path: PathBuf,
    /// For a directory: only this keyspace
    #[arg(long, value_name = "NAME")]
    keyspace: Option<String>,
    /// For a table: list its entries and range tombstones with their sequence numbers, and continue
    /// past corrupt blocks
    #[arg(long, conflicts_with = "keyspace")]
    entries: bool,
    /// Print JSON; for a file, one line for each block, record or entry
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let metadata = self
            .path
            .metadata()
            .with_context(|| format!("could not open {}", self.path.display()))?;
        if self.entries {
            self.check_is_table(metadata.is_dir())?;
            print_with(|out| self.print_entries(out))
        } else if metadata.is_dir() {
            self.print_directory()
        } else {
            print_with(|out| self.print_file(out))
        }
    }

    fn check_is_table(&self, is_directory: bool) -> Result<()> {
        let (description, contents) = match self.path.extension().and_then(OsStr::to_str) {
            _ if is_directory => ("a directory", "its tables"),
            Some("sst" | "ldb") => return Ok(()),
            Some("log") => ("a WAL", "its writes"),
            _ => ("not one", "a manifest's records"),
        };
        bail!(
            "--entries needs a table file (.sst or .ldb), and {} is {description}; without --entries, inspect lists {contents}",
            self.path.display()
        )
    }

    fn print_entries(&self, out: &mut Stdout) -> Result<()> {
        let mut print_result = Ok(());
        let visit = |part: Part| {
            print_result =
                if self.json { stream_json_line(out, &part) } else { print_entry(out, &part) };
            print_result.is_ok()
        };
        let list_result = match leveldb::recognises(&self.path) {
            true => leveldb::list_entries(&self.path, visit),
            false => siftdb::inspect::list_entries(&self.path, visit),
        };
        print_result?;
        match list_result {
            Err(error) if error.kind() == ErrorKind::Corruption => {
                bail!(Negative(error.to_string()))
            }
            result => Ok(result?),
        }
    }

    fn print_directory(self) -> Result<()> {
        let target = ReadArgs { dir: self.path, keyspace: self.keyspace };
        let trees = match target.leveldb()? {
            Some(leveldb) => vec![leveldb.layout()?],
            None => {
                let (db, keyspace) = target.open()?;
                let others = db.keyspace_names().into_iter().filter(|_| target.keyspace.is_none());
                let keyspaces =
                    [Ok(keyspace)].into_iter().chain(others.map(|name| db.keyspace(&name)));
                keyspaces.map(|keyspace| keyspace?.layout()).collect::<Result<_, _>>()?
            }
        };
        if self.json {
            return print_json(&json!({ "keyspaces": trees }));
        }
        print_with(|out| trees.iter().try_for_each(|tree| print_tree(out, tree)))
    }

    fn print_file(&self, out: &mut Stdout) -> Result<()> {
        ensure!(self.keyspace.is_none(), "--keyspace is for a directory");
        let (mut print_result, mut is_first, mut is_intact) = (Ok(()), true, true);
        let visit = |part: Part| {
            is_intact &= part.kind != "unreadable";
            let header = if std::mem::take(&mut is_first) { "    offset     size\n" } else { "" };
            print_result = match self.json {
                true => stream_json_line(out, &part),
                false => write!(out, "{header}")
                    .map_err(Into::into)
                    .and_then(|()| print_part(out, &part, 0)),
            };
            print_result.is_ok()
        };
        match leveldb::recognises(&self.path) {
            true => leveldb::inspect_file(&self.path, visit)?,
            false => siftdb::inspect::file(&self.path, visit)?,
        }
        print_result?;
        if is_first {
            note("the file has no records");
        }
        ensure!(
            is_intact,
            Negative("part of the log is torn or damaged, or it was renamed".into())
        );
        Ok(())
    }
}

fn print_tree(out: &mut Stdout, tree: &TreeLayout) -> Result<()> {
    if !tree.keyspace.is_empty() {
        write!(out, "keyspace \"{}\": ", Text(tree.keyspace.as_bytes()))?;
    }
    let sum =
        |measure: fn(&RunLayout) -> usize| tree.runs.iter().map(measure).sum::<usize>() as u64;
    write!(
        out,
        "{} in {}",
        counted(sum(|run| run.tables.len()), "table"),
        counted(sum(|_| 1), "run")
    )?;
    match sum(|run| run.range_deletions) {
        0 => writeln!(out, "; newer writes may be in a .log file")?,
        deletions => writeln!(out, ", with {}", counted(deletions, "range deletion"))?,
    }
    let rows = (1..).zip(&tree.runs).flat_map(|(number, run)| {
        run.tables.iter().map(move |table| {
            [
                run.level.to_string(),
                count(number),
                table.file.clone(),
                quoted(&table.smallest),
                quoted(&table.largest),
                table.filter.into(),
                size(table.filter_bytes),
                percent(table.predicted_false_positive_rate),
                table.keys.map_or("-".into(), count),
                size(table.file_bytes),
            ]
        })
    });
    if !tree.runs.is_empty() {
        let header = [
            "level",
            "run",
            "table",
            "from",
            "to",
            "filter",
            "its size",
            "predicted",
            "keys",
            "file",
        ];
        writeln!(out, "{}", table(header, 6, rows))?;
    }
    Ok(())
}

fn print_part(out: &mut Stdout, part: &Part, depth: usize) -> Result<()> {
    let (offset, len) =
        part.place.map(|(offset, len)| (offset.to_string(), len.to_string())).unwrap_or_default();
    write!(out, "{offset:>10} {len:>8}  {}", "  ".repeat(depth))?;
    print_fields(out, part, |_, bytes| quoted(bytes))?;
    part.parts.iter().try_for_each(|part| print_part(out, part, depth + 1))
}

/// Only values are truncated, since adjacent keys often differ only at their ends.
fn print_entry(out: &mut Stdout, part: &Part) -> Result<()> {
    // The error message of an unreadable block already has its file and offset.
    if let Some((_, Field::Words(error))) = part.fields.iter().find(|(name, _)| *name == "error") {
        return Ok(writeln!(out, "{}: {}", part.kind, escape_control_characters(error))?);
    }
    print_fields(out, part, |name, bytes| match name {
        "value" => quoted(bytes),
        _ => format!("\"{}\"", Text(bytes)),
    })
}

/// Prints the kind and the fields of `part`, and ends the line.
fn print_fields(
    out: &mut Stdout,
    part: &Part,
    format_bytes: fn(&str, &[u8]) -> String,
) -> Result<()> {
    write!(out, "{}", get_display_name(part.kind))?;
    for (index, (name, field)) in part.fields.iter().enumerate() {
        let text = match field {
            Field::Number(number) => number.to_string(),
            Field::Rate(rate) => percent(*rate),
            Field::Words(words) => escape_control_characters(words),
            Field::Bytes(bytes) => format_bytes(name, bytes),
            other => format!("{other:?}"),
        };
        let separator = if index == 0 { ":" } else { "," };
        write!(out, "{separator} {} {text}", get_display_name(name).replace('_', " "))?;
    }
    Ok(writeln!(out)?)
}

/// An error message quotes a path, which may hold any character.
fn escape_control_characters(text: &str) -> String {
    // `Text` would double the backslashes of text that is already escaped, as a delimiter is.
    text.split('\\')
        .map(|segment| Text(segment.as_bytes()).to_string())
        .collect::<Vec<_>>()
        .join("\\")
}

/// Text uses the terms of `docs/formats.md`, where JSON keeps the released names.
fn get_display_name(json_name: &str) -> &str {
    match json_name {
        "section list" => "metaindex",
        "sections" => "meta blocks",
        "unknown section" => "unknown meta block",
        _ => json_name,
    }
}
