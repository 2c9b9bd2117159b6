//! What the compression of blocks and of large values have in common.

/// An LZ4 block expands to at most this many times its size.
pub(crate) const MAX_LZ4_RATIO: usize = 255;

/// Whether compression has saved over an eighth. Less would not pay for the decompression.
pub(crate) fn is_worth_storing(compressed_len: usize, input_len: usize) -> bool {
    compressed_len < input_len - input_len / 8
}

pub(crate) struct ZstdFrame<'a> {
    pub bytes: &'a [u8],
    pub needs_dictionary: bool,
}
