//! Reading an immutable file through a memory mapping, which needs no descriptor.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};

use super::mapping_budget::{MappingBudget, Reservation};
use crate::fs::ReadFile;
#[cfg(target_os = "linux")]
use crate::util::memory::{MAX_HUGE_PAGE_BYTES, get_huge_page_bytes};

struct Mapping {
    bytes: Mmap,
    _reservation: Reservation,
}

impl Mapping {
    fn try_new(file: &File, len: usize, budget: MappingBudget) -> Option<Self> {
        let reservation = budget.try_reserve(len)?;
        // SAFETY: only finished tables and blob files are mapped, and siftdb never writes to one again.
        let bytes = unsafe { MmapOptions::new().len(len).map(file) }.ok()?;
        Some(Self { bytes, _reservation: reservation })
    }
}

/// A second mapping of a large file, in which a fault reads a whole huge page and starts on the
/// next. The kernel reads, maps and evicts those much faster than the pages of `MADV_WILLNEED`.
#[cfg(target_os = "linux")]
struct HugePageView {
    mapping: Mapping,
    page_bytes: usize,
}

#[cfg(target_os = "linux")]
impl HugePageView {
    fn try_new(file: &File, len: usize, budget: MappingBudget) -> Option<Self> {
        // With larger huge pages, one fault would read far beyond a scan's readahead window.
        let page_bytes = get_huge_page_bytes().filter(|&bytes| bytes <= MAX_HUGE_PAGE_BYTES)?;
        if len < 4 * page_bytes {
            return None;
        }
        let mapping = Mapping::try_new(file, len, budget.halve())?;
        mapping.bytes.advise(memmap2::Advice::HugePage).ok()?;
        Some(Self { mapping, page_bytes })
    }

    fn prefault_range(&self, range: Range<usize>) {
        if range.len() >= self.page_bytes {
            let bytes = &self.mapping.bytes[range];
            for byte in bytes.iter().step_by(self.page_bytes).chain(bytes.last()) {
                std::hint::black_box(*byte);
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct MappedReader {
    mapping: Arc<Mapping>,
    #[cfg(target_os = "linux")]
    huge_page_view: Option<Arc<HugePageView>>,
}

impl MappedReader {
    /// Returns `None` if `size` bytes exceed the remaining budget, or if `mmap` fails.
    pub fn try_map(file: &File, size: u64) -> Option<Self> {
        let (len, budget) = (usize::try_from(size).ok()?, MappingBudget::get_current());
        let mapping = Mapping::try_new(file, len, budget)?;
        // Without this, each fault of a point read also reads the device's whole readahead window,
        // which costs far more than the less accurate eviction that the advice causes.
        #[cfg(unix)]
        let _ = mapping.bytes.advise(memmap2::Advice::Random);
        Some(Self {
            mapping: Arc::new(mapping),
            #[cfg(target_os = "linux")]
            huge_page_view: HugePageView::try_new(file, len, budget).map(Arc::new),
        })
    }
}

impl AsRef<[u8]> for MappedReader {
    fn as_ref(&self) -> &[u8] {
        &self.mapping.bytes
    }
}

impl ReadFile for MappedReader {
    fn size(&self) -> u64 {
        self.mapping.bytes.len() as u64
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        self.will_need(range.clone());
        let bytes = self.mapping.bytes.get(range.start as usize..range.end as usize);
        super::copy_bytes(bytes.ok_or(io::ErrorKind::UnexpectedEof)?)
    }

    fn mapping(&self) -> Option<Bytes> {
        Some(Bytes::from_owner(self.clone()))
    }

    #[cfg(unix)]
    fn will_need(&self, range: Range<u64>) {
        let range = range.start as usize..range.end.min(self.size()) as usize;
        #[cfg(target_os = "linux")]
        if let Some(view) = &self.huge_page_view {
            view.prefault_range(range.clone());
        }
        // This reads whatever those faults did not, which on an old kernel is nearly everything.
        super::readahead::issue_readahead(&self.mapping.bytes, range);
    }

    /// Files that do not fit in memory together would evict each other before they are used.
    #[cfg(target_os = "linux")]
    fn preload(&self, total_bytes: u64) -> bool {
        let is_worthwhile = !super::readahead::is_mostly_resident(&self.mapping.bytes)
            && total_bytes <= super::memory_limit::read_memory_limit() / 2;
        if is_worthwhile {
            self.will_need(0..self.size());
        }
        is_worthwhile
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn preload_reads_only_a_file_that_is_evicted_and_fits_in_memory() -> io::Result<()> {
        // The system's temporary directory may be a tmpfs, which evicts nothing.
        let mut file = tempfile::tempfile_in(env!("CARGO_MANIFEST_DIR"))?;
        let contents = vec![1; 1 << 20];
        file.write_all(&contents)?;
        file.sync_all()?;
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
        let reader = MappedReader::try_map(&file, 1 << 20).ok_or(io::ErrorKind::OutOfMemory)?;
        assert!(!reader.preload(u64::MAX));
        assert!(reader.preload(reader.size()));
        assert!(reader.as_ref() == contents);
        assert!(!reader.preload(reader.size()));
        Ok(())
    }
}
