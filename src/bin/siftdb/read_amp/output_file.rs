//! Output files that appear only once they are complete.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// A temporary file beside `path`, which is renamed to it once written.
pub struct OutputFile {
    path: PathBuf,
    temporary_file: NamedTempFile,
}

impl OutputFile {
    pub fn create(path: &Path) -> Result<Self> {
        ensure!(!path.is_dir(), "could not write {}: it is a directory", path.display());
        // The rename would replace a device, a FIFO or a symbolic link instead of writing to it.
        ensure!(
            path.is_file() || path.symlink_metadata().is_err(),
            "could not write {}: it is not a regular file",
            path.display()
        );
        let absolute_path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let temporary_file = tempfile::Builder::new()
            .make_in(absolute_path.parent().unwrap_or(&absolute_path), |path| {
                File::create_new(path)
            })
            .with_context(|| format!("could not write {}", path.display()))?;
        Ok(Self { path: absolute_path, temporary_file })
    }

    pub fn write_contents(mut self, contents: &str) -> Result<()> {
        let result = self.temporary_file.write_all(contents.as_bytes());
        let result = result.and_then(|()| Ok(self.temporary_file.persist(&self.path)?));
        result.map(drop).with_context(|| format!("could not write {}", self.path.display()))
    }
}

/// Creates the directory if necessary, and checks that files can be created in it.
pub fn prepare_directory(path: &Path) -> Result<()> {
    ensure!(
        !path.is_file(),
        "could not write charts to {}: it is a file, not a directory",
        path.display()
    );
    let result = std::fs::create_dir_all(path).and_then(|()| NamedTempFile::new_in(path));
    result.map(drop).with_context(|| format!("could not write to the directory {}", path.display()))
}
