//! A cache that admits a key only on its second sighting, so that keys asked for once do not push
//! out the popular ones. A false positive merely admits a key early.

use std::collections::{HashSet, VecDeque};

use siftdb::sketch::BloomFilter;

const CAPACITY: usize = 1_000;
const SIGHTINGS_REMEMBERED: u64 = 20_000;

/// Evicts the oldest key.
#[derive(Default)]
struct Cache {
    keys: HashSet<u64>,
    order: VecDeque<u64>,
    hits: u32,
}

impl Cache {
    fn request(&mut self, key: u64, admit: impl FnOnce() -> bool) {
        if self.keys.contains(&key) {
            self.hits += 1;
        } else if admit() {
            self.keys.insert(key);
            self.order.push_back(key);
            if self.order.len() > CAPACITY {
                self.order.pop_front().map(|oldest| self.keys.remove(&oldest));
            }
        }
    }
}

fn main() -> siftdb::Result<()> {
    let (mut plain, mut guarded) = (Cache::default(), Cache::default());
    let mut seen = BloomFilter::with_rate(SIGHTINGS_REMEMBERED, 0.01)?;
    let mut rng = fastrand::Rng::with_seed(1);
    for request in 0..200_000 {
        // Half of the requests are for 800 popular keys, and the rest never come again.
        let key = if rng.bool() { rng.u64(..800) } else { rng.u64(..) };
        plain.request(key, || true);
        guarded.request(key, || !seen.insert(key.to_le_bytes()));
        // A filter cannot forget, so it starts afresh before it fills.
        if request % SIGHTINGS_REMEMBERED == 0 {
            seen.clear();
        }
    }
    println!(
        "hits in 200000 requests: {} admitting all, {} on second sighting",
        plain.hits, guarded.hits
    );
    Ok(())
}
