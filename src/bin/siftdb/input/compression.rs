//! Reading gzip and zstd files, which are recognized by their extensions.

use std::io::{self, Read};
use std::path::Path;

use anyhow::Result;

#[derive(Clone, Copy)]
enum Codec {
    Gzip,
    Zstd,
}

impl Codec {
    fn from_path(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "gz" | "gzip" => Some(Self::Gzip),
            "zst" | "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// Adds the codec's name to its errors.
struct Decompressor<R> {
    codec_name: &'static str,
    decoder: R,
}

impl<R: Read> Read for Decompressor<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(buffer).map_err(|cause| {
            let problem = match cause.kind() {
                io::ErrorKind::UnexpectedEof => "is truncated",
                _ => "could not be decompressed",
            };
            io::Error::new(cause.kind(), format!("the {} data {problem}: {cause}", self.codec_name))
        })
    }
}

/// Decompresses `source`, the contents of `path`, if that has the extension of a codec.
pub fn decompress_source(path: &Path, source: impl Read + 'static) -> Result<Box<dyn Read>> {
    Ok(match Codec::from_path(path) {
        None => Box::new(source),
        Some(Codec::Gzip) => Box::new(Decompressor {
            codec_name: "gzip",
            decoder: flate2::read::MultiGzDecoder::new(source),
        }),
        Some(Codec::Zstd) => {
            Box::new(Decompressor { codec_name: "zstd", decoder: zstd::Decoder::new(source)? })
        }
    })
}

/// The extension of the decompressed file, in lowercase: `csv` for `a.csv` and for `a.CSV.gz`.
pub fn get_content_extension(path: &Path) -> String {
    let stem = Codec::from_path(path).and(path.file_stem());
    let extension = stem.map_or(path, Path::new).extension().unwrap_or_default();
    extension.to_string_lossy().to_lowercase()
}
