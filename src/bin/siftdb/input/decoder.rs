//! Strict streaming conversion of an input file to UTF-8.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, DecoderResult, UTF_8};

const BUFFER_BYTES: usize = 64 << 10;

/// Yields the UTF-8 form of UTF-8 input, or of UTF-16 input that has a byte-order mark.
///
/// It yields all text before a malformed sequence and then fails with `InvalidData`. A replacement
/// character would merge distinct keys.
pub struct TextDecoder<R> {
    source: BufReader<R>,
    decoder: Decoder,
    last_result: DecoderResult,
    is_source_exhausted: bool,
    output: io::Cursor<Vec<u8>>,
}

impl<R: Read> TextDecoder<R> {
    pub fn new(source: R) -> Self {
        Self {
            source: BufReader::with_capacity(BUFFER_BYTES, source),
            decoder: UTF_8.new_decoder(),
            last_result: DecoderResult::InputEmpty,
            is_source_exhausted: false,
            output: io::Cursor::default(),
        }
    }

    fn decode_chunk(&mut self) -> io::Result<()> {
        let input = self.source.fill_buf()?;
        self.is_source_exhausted = input.is_empty();
        let output = self.output.get_mut();
        output.resize(BUFFER_BYTES, 0);
        let (result, read_bytes, written_bytes) =
            self.decoder.decode_to_utf8_without_replacement(input, output, input.is_empty());
        output.truncate(written_bytes);
        self.output.set_position(0);
        self.source.consume(read_bytes);
        self.last_result = result;
        Ok(())
    }
}

impl<R: Read> Read for TextDecoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.output.fill_buf()?.is_empty() {
            if let DecoderResult::Malformed(..) = self.last_result {
                let encoding = self.decoder.encoding().name();
                let message = format!(
                    "the text is not {encoding}; save the file as UTF-8, or if it is compressed, decompress it or end its name in .gz or .zst"
                );
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
            if self.is_source_exhausted {
                break;
            }
            self.decode_chunk()?;
        }
        self.output.read(buffer)
    }
}
