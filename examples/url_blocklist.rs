//! A URL blocklist that probes a filter before the database.
//!
//! The filter is small enough to hand to every client. It clears nearly all URLs there, and the
//! database settles the few that it cannot.

use std::error::Error;

use siftdb::Db;
use siftdb::sketch::CacheLineFilter;

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let db = Db::open(dir.path())?;
    let url = |site: u32| format!("https://site{site}.example/login");

    let mut filter = CacheLineFilter::with_rate(10_000, 0.01)?;
    for site in (0..1_000_000).step_by(100) {
        db.put(url(site), "phishing")?;
        filter.insert(url(site));
    }
    let download = filter.to_bytes();

    let filter = CacheLineFilter::from_bytes(&download)?;
    let mut blocked = 0;
    for visited in (0..100_000).map(url) {
        if filter.contains(&visited) && db.contains_key(&visited)? {
            blocked += 1;
        }
    }
    println!("the filter takes {} bytes", download.len());
    println!(
        "of 100000 visits, {} reached the database and {blocked} were blocked",
        db.stats().reads.gets
    );
    Ok(())
}
