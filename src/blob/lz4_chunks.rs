//! LZ4 for a long value, on two threads.
//!
//! Compression is most of the time that a put of text takes, and the put cannot return before it
//! ends. So the value is split into pairs of chunks. The writer compresses the first of each pair,
//! and offers the second to a helper thread. After a timeout, the writer compresses that too.
//! So the writer never blocks, and the output is the same with or without the helper.
//!
//! Each chunk is stored as its uncompressed and its compressed length, in four bytes each, and an
//! LZ4 block. A block may refer to the bytes before its chunk, so the split costs only 1% or 2%.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};

use lz4_flex::block as lz4;
use parking_lot::Mutex;

use crate::util::allocation::reserve_bytes;
use crate::util::coding::Decoder;
use crate::util::error::{Decoded, Malformed, require};

/// For a shorter value, the synchronization would cost about as much as it saves.
pub(super) const MIN_VALUE_BYTES: usize = 128 << 10;
const MAX_PAIR_BYTES: usize = 256 << 10;
/// How far before its chunk the compressor searches. It indexes these bytes for each chunk.
const HISTORY_BYTES: usize = 16 << 10;
const CHUNK_HEADER_BYTES: usize = 8;
/// Waking a thread takes a good part of the time of a chunk. So after a task, the
/// helper polls for this long before it sleeps.
const POLL_DURATION: Duration = Duration::from_micros(100);

/// The state that writers share with the helper thread.
#[derive(Default)]
pub(crate) struct CompressionHelper {
    thread: OnceLock<Thread>,
    /// Held by the one writer that is using the helper. Other writers compress both chunks.
    writer_lock: Mutex<()>,
    /// Locked while either side works on it.
    task: Mutex<Task>,
    /// A hint for the helper, which polls it.
    has_task: AtomicBool,
}

/// The helper works on a copy, so it borrows nothing from the writer.
#[derive(Default)]
struct Task {
    /// The history, and then the chunk.
    input: Vec<u8>,
    /// The start of the chunk in `input`, until either side has taken the task.
    pending_start: Option<usize>,
    output: Vec<u8>,
    /// Set once the helper has written the chunk.
    output_len: Option<usize>,
}

impl CompressionHelper {
    /// `thread` calls [`run_next_task`](Self::run_next_task) whenever it is unparked.
    pub fn set_thread(&self, thread: Thread) {
        self.thread.get_or_init(|| thread);
    }

    /// Waits briefly for a task, and returns whether there was one.
    pub fn run_next_task(&self) -> bool {
        let poll_task = || self.has_task.load(Ordering::Relaxed).then_some(());
        if poll_until_some(POLL_DURATION, poll_task, std::thread::yield_now).is_none() {
            return false;
        }
        self.has_task.store(false, Ordering::Relaxed);
        let task = &mut *self.task.lock();
        if let Some(start) = task.pending_start.take() {
            task.output_len = Some(write_chunk(&task.input, start, &mut task.output));
        }
        true
    }

    /// Returns the length of the output. `output` has [`get_max_output_len`] bytes.
    pub(super) fn compress_chunks(&self, value: &[u8], output: &mut [u8]) -> usize {
        let writer_guard = self.writer_lock.try_lock();
        let thread = self.thread.get().filter(|_| writer_guard.is_some());
        let pair_bytes = value.len().div_ceil(value.len().div_ceil(MAX_PAIR_BYTES));
        let mut len = 0;
        for start in (0..value.len()).step_by(pair_bytes) {
            let end = value.len().min(start + pair_bytes);
            // The second chunk is shorter, since it is copied first and always has history to index.
            let middle = start + (end - start) / 16 * 9;
            let is_offered =
                thread.is_some_and(|thread| self.offer_chunk(&value[..end], middle, thread));
            let start_time = Instant::now();
            len += write_chunk(&value[..middle], start, &mut output[len..]);
            let helper_len = if is_offered {
                self.collect_chunk(start_time.elapsed(), &mut output[len..])
            } else {
                None
            };
            len += helper_len
                .unwrap_or_else(|| write_chunk(&value[..end], middle, &mut output[len..]));
        }
        len
    }

    /// Offers `input[start..]` to the helper. Returns false if the helper is still on an abandoned
    /// task, or there is no memory.
    fn offer_chunk(&self, input: &[u8], start: usize, thread: &Thread) -> bool {
        let history_start = start.saturating_sub(HISTORY_BYTES);
        let (input, output_len) =
            (&input[history_start..], get_max_output_len(input.len() - start));
        let Some(mut task) = self.task.try_lock() else { return false };
        task.input.clear();
        let missing_bytes = output_len.saturating_sub(task.output.len());
        if reserve_bytes(&mut task.input, input.len())
            .and(reserve_bytes(&mut task.output, missing_bytes))
            .is_err()
        {
            return false;
        }
        task.input.extend_from_slice(input);
        task.output.extend(std::iter::repeat_n(0, missing_bytes));
        (task.pending_start, task.output_len) = (Some(start - history_start), None);
        drop(task);
        self.has_task.store(true, Ordering::Relaxed);
        thread.unpark();
        true
    }

    /// Copies the offered chunk's output. Returns `None` if the helper has not started on the chunk,
    /// or does not finish it within `timeout` because it was preempted.
    fn collect_chunk(&self, timeout: Duration, output: &mut [u8]) -> Option<usize> {
        let mut task = poll_until_some(timeout, || self.task.try_lock(), std::hint::spin_loop)?;
        task.pending_start = None;
        let len = task.output_len?;
        output[..len].copy_from_slice(&task.output[..len]);
        Some(len)
    }
}

/// Calls `pause` between polls, and returns `None` after `timeout`.
fn poll_until_some<T>(
    timeout: Duration,
    mut poll: impl FnMut() -> Option<T>,
    pause: fn(),
) -> Option<T> {
    let start = Instant::now();
    loop {
        match poll() {
            None if start.elapsed() < timeout => pause(),
            result => return result,
        }
    }
}

/// Enough for `value_len` bytes as one LZ4 block, or as chunks.
pub(super) fn get_max_output_len(value_len: usize) -> usize {
    let chunk_count = 2 * value_len.div_ceil(MAX_PAIR_BYTES);
    lz4::get_maximum_output_size(value_len)
        + chunk_count * (CHUNK_HEADER_BYTES + lz4::get_maximum_output_size(1))
}

/// Writes the chunk `input[start..]`, and returns its stored length.
fn write_chunk(input: &[u8], start: usize, output: &mut [u8]) -> usize {
    let (history, chunk) = (&input[start.saturating_sub(HISTORY_BYTES)..start], &input[start..]);
    let (header, block) = output.split_at_mut(CHUNK_HEADER_BYTES);
    let block_len = match history {
        [] => lz4::compress_into(chunk, block),
        _ => lz4::compress_into_with_dict(chunk, block, history),
    }
    .expect("the output has room for the worst case");
    header.copy_from_slice(
        [chunk.len(), block_len].map(|len| (len as u32).to_le_bytes()).as_flattened(),
    );
    CHUNK_HEADER_BYTES + block_len
}

/// Fails unless the chunks of `stored` fill `value` exactly.
pub(super) fn decompress_chunks(stored: &[u8], value: &mut [u8]) -> Decoded<()> {
    const MESSAGE: &str = "a chunk of a value does not decompress";
    let (mut decoder, mut start) = (Decoder(stored), 0);
    while start < value.len() {
        let (chunk_len, block_len) = (decoder.u32()? as usize, decoder.u32()? as usize);
        let (history, remainder) = value.split_at_mut(start);
        let chunk = remainder.get_mut(..chunk_len).ok_or(Malformed::Corrupt(MESSAGE))?;
        let result = lz4::decompress_into_with_dict(decoder.take(block_len)?, chunk, history);
        require(result.is_ok_and(|len| len == chunk_len), MESSAGE)?;
        start += chunk_len;
    }
    decoder.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compress(helper: &CompressionHelper, value: &[u8]) -> Vec<u8> {
        let mut output = vec![0; get_max_output_len(value.len())];
        let len = helper.compress_chunks(value, &mut output);
        output.truncate(len);
        output
    }

    /// Repeats earlier bytes if `is_compressible`.
    fn create_value(rng: &mut fastrand::Rng, len: usize, is_compressible: bool) -> Vec<u8> {
        let mut value = vec![0; len];
        rng.fill(&mut value);
        for start in (1000..len - 50).step_by(64).filter(|_| is_compressible) {
            let source = start - rng.usize(50..1000);
            value.copy_within(source..source + 50, start);
        }
        value
    }

    #[test]
    fn concurrent_writers_get_the_same_chunks_with_and_without_the_helper() {
        let (helper, is_done) = (CompressionHelper::default(), AtomicBool::new(false));
        let write_values = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let edge_lengths = [MIN_VALUE_BYTES, MAX_PAIR_BYTES, MAX_PAIR_BYTES + 1];
            for index in 0..40 {
                let len = edge_lengths.get(index).copied();
                let len = len.unwrap_or_else(|| rng.usize(MIN_VALUE_BYTES..3 * MAX_PAIR_BYTES));
                let value = create_value(&mut rng, len, (index as u64 + seed).is_multiple_of(2));
                let (stored, mut restored) = (compress(&helper, &value), vec![0; len]);
                assert!(stored == compress(&CompressionHelper::default(), &value));
                assert!(decompress_chunks(&stored, &mut restored).is_ok() && restored == value);
            }
        };
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    helper.run_next_task();
                }
            });
            helper.set_thread(thread.thread().clone());
            let results = [1, 2]
                .map(|seed| scope.spawn(move || write_values(seed)))
                .map(|writer| writer.join());
            is_done.store(true, Ordering::Relaxed);
            assert!(results.iter().all(Result::is_ok));
        });
    }

    #[test]
    fn writer_uses_a_finished_chunk_and_withdraws_an_unstarted_one() {
        let (helper, value) = (CompressionHelper::default(), [7; MIN_VALUE_BYTES]);
        let mut output = vec![0; get_max_output_len(value.len())];
        for is_started in [true, false] {
            assert!(helper.offer_chunk(&value, 20_000, &std::thread::current()));
            assert!(!is_started || helper.run_next_task());
            let expected_len = is_started.then(|| write_chunk(&value, 20_000, &mut output));
            assert_eq!(helper.collect_chunk(Duration::ZERO, &mut output), expected_len);
            assert_eq!(helper.task.lock().pending_start, None);
        }
    }

    #[test]
    fn writer_compresses_both_chunks_if_the_helper_is_stalled() {
        let (helper, value) = (CompressionHelper::default(), [7; MIN_VALUE_BYTES]);
        let expected = compress(&helper, &value);
        helper.set_thread(std::thread::current());
        let _stalled_task = helper.task.lock();
        assert_eq!(helper.collect_chunk(Duration::ZERO, &mut []), None);
        assert_eq!(compress(&helper, &value), expected);
    }

    #[test]
    fn malformed_chunks_are_errors() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut value = create_value(&mut rng, MIN_VALUE_BYTES, true);
        let stored = compress(&CompressionHelper::default(), &value);
        assert!(decompress_chunks(&stored, &mut value[1..]).is_err());
        for len in (0..stored.len()).step_by(97) {
            assert!(decompress_chunks(&stored[..len], &mut value).is_err());
        }
        for header_index in 0..CHUNK_HEADER_BYTES {
            let mut mutated = stored.clone();
            mutated[header_index] ^= 0x81;
            assert!(decompress_chunks(&mutated, &mut value).is_err());
        }
    }
}
