//! Limits the rate at which compactions write.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::util::error::{Error, Result};

/// How often a waiting job checks for cancellation.
const MAX_SLEEP: Duration = Duration::from_millis(20);
/// A job may catch up on this much time in which it wrote nothing. It covers the time that the job
/// spent producing the bytes that it pays for.
const MAX_BURST: Duration = Duration::from_millis(50);

/// A token bucket that all the compactions of a database share.
pub(crate) struct RateLimiter {
    bytes_per_second: u64,
    /// When the bytes charged so far will have been paid for.
    deadline: Mutex<Instant>,
}

impl RateLimiter {
    /// `None` if `bytes_per_second` is 0, which means no limit.
    pub fn new(bytes_per_second: u64) -> Option<Self> {
        (bytes_per_second > 0)
            .then(|| Self { bytes_per_second, deadline: Mutex::new(Instant::now()) })
    }

    /// Charges `bytes`, and sleeps until the average rate is within the limit.
    pub(super) fn acquire_bytes(&self, bytes: u64, is_cancelled: &AtomicBool) -> Result<()> {
        let deadline = self.charge_bytes(bytes, Instant::now());
        while let Some(remaining) = deadline.checked_duration_since(Instant::now()) {
            if is_cancelled.load(Ordering::Relaxed) {
                return Err(Error::closed());
            }
            std::thread::sleep(remaining.min(MAX_SLEEP));
        }
        Ok(())
    }

    fn charge_bytes(&self, bytes: u64, now: Instant) -> Instant {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        let mut deadline = self.deadline.lock();
        *deadline = (*deadline).max(now.checked_sub(MAX_BURST).unwrap_or(now)) + cost;
        *deadline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn charges_accumulate_and_idle_time_earns_only_a_short_burst() {
        let limiter = RateLimiter::new(1000).unwrap();
        let start = *limiter.deadline.lock();
        assert_eq!(limiter.charge_bytes(500, start), start + Duration::from_millis(500));
        assert_eq!(limiter.charge_bytes(1500, start), start + Duration::from_secs(2));
        let later = start + Duration::from_secs(60);
        assert_eq!(limiter.charge_bytes(1000, later), later + Duration::from_secs(1) - MAX_BURST);
        assert!(RateLimiter::new(0).is_none());
    }
}
