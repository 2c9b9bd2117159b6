//! Each directory of `src` imports only from the layers before it.

use std::path::{Path, PathBuf};

/// Lowest layer first. The directories of one layer do not import from each other.
const LAYERS: &[&[&str]] = &[
    &["util"],
    &["base"],
    &["fs", "sketch", "iterator"],
    &["options"],
    &["blob"],
    &["wal"],
    &["memtable"],
    &["table"],
    &["version"],
    &["compaction"],
    &["engine"],
    &["db"],
    &["tools"],
];

fn get_layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

fn list_source_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(list_source_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// The lines of `source` that reach a module that `module` may not use. `depth` is the number of
/// `super::` segments that lead from the file to the crate root.
fn find_violations<'a>(module: &str, depth: usize, source: &'a str) -> Vec<&'a str> {
    let own_layer = get_layer(module).unwrap_or_else(|| panic!("{module} is not in LAYERS"));
    let is_allowed = |path: &str| {
        let imported = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
        // A re-export at the crate root may come from any layer, so only the top layer uses one.
        imported == module || get_layer(imported).unwrap_or(LAYERS.len() - 2) < own_layer
    };
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    code.filter(|line| {
        let roots = ["crate::".to_owned(), "super::".repeat(depth)];
        roots.iter().any(|root| !line.split(root).skip(1).all(is_allowed))
    })
    .collect()
}

#[test]
fn no_directory_imports_from_a_later_layer() {
    let source_root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut checked_file_count = 0;
    for path in list_source_files(&source_root) {
        let relative_path = path.strip_prefix(&source_root).unwrap();
        let module = relative_path.iter().next().unwrap().to_str().unwrap();
        if matches!(module, "lib.rs" | "bin") {
            continue;
        }
        let source = std::fs::read_to_string(&path).unwrap();
        // Unit tests are one module deeper, so `super` means something else in them.
        let source = source.split("#[cfg(test)]\nmod tests").next().unwrap();
        let depth = relative_path.iter().count() - usize::from(path.ends_with("mod.rs"));
        assert_eq!(find_violations(module, depth, source), [""; 0], "in {}", path.display());
        checked_file_count += 1;
    }
    assert!(checked_file_count > 50);
}

#[test]
fn the_check_detects_each_form_of_import() {
    for line in [
        "use crate::engine::Engine;",
        "use crate::{Db, Options};",
        "let db = crate::Db::open(path);",
        "use super::super::version::Run;",
    ] {
        assert_eq!(find_violations("table", 2, line), [line]);
    }
    assert_eq!(find_violations("fs", 2, "use crate::sketch::hash;").len(), 1);
    assert!(find_violations("table", 2, "use crate::util::hash; use super::block;").is_empty());
}
