//! The limits on bytes.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use crate::{NetworkLimits, lock};

/// A twentieth of a second's bytes may go at once.
const BURSTS_A_SECOND: u64 = 20;
const BURST: Duration = Duration::from_millis(1000 / BURSTS_A_SECOND);

/// Counts and paces the bytes of all connections, in both directions.
#[derive(Debug)]
pub(crate) struct Meter {
    used: AtomicU64,
    total: AtomicU64,
    /// Zero for no limit.
    rate: AtomicU64,
    /// When the bytes taken so far will have been paid for.
    paid_at: Mutex<Instant>,
    rate_changed: Notify,
}

impl Meter {
    pub(crate) fn new(limits: NetworkLimits) -> Self {
        let meter = Self {
            used: 0.into(),
            total: 0.into(),
            rate: 0.into(),
            paid_at: Instant::now().into(),
            rate_changed: Notify::new(),
        };
        meter.set(limits);
        meter
    }

    pub(crate) fn set(&self, limits: NetworkLimits) {
        self.total.store(limits.total_bytes.unwrap_or(u64::MAX), Relaxed);
        let rate = limits.bytes_per_second.map_or(0, Into::into);
        if self.rate.swap(rate, Relaxed) != rate {
            *lock(&self.paid_at) = Instant::now();
            self.rate_changed.notify_waiters();
        }
    }

    /// The limit, in an Effect's words, once it is used up.
    pub(crate) fn exhausted(&self) -> Option<String> {
        let total = self.total.load(Relaxed);
        (self.used.load(Relaxed) >= total).then(|| format!("limit of {total} bytes in total"))
    }

    /// How much to read at once, so that connections take short turns.
    pub(crate) fn turn(&self) -> usize {
        match self.rate.load(Relaxed) {
            0 => usize::MAX,
            rate => usize::try_from(rate.div_ceil(BURSTS_A_SECOND)).unwrap_or(usize::MAX),
        }
    }

    /// Waits until `bytes` may go, and returns how many of them the total has room for.
    pub(crate) async fn take(&self, bytes: usize) -> usize {
        while self.rate.load(Relaxed) != 0 {
            let changed = self.rate_changed.notified();
            let Some(due) = self.book(bytes) else { break };
            if tokio::time::timeout_at(due, changed).await.is_err() {
                break;
            }
        }
        let total = self.total.load(Relaxed);
        let room = |used: u64| total.saturating_sub(used).min(bytes as u64);
        let (Ok(before) | Err(before)) = self.used.fetch_update(Relaxed, Relaxed, |used| Some(used + room(used)));
        room(before) as usize
    }

    /// When `bytes` may go, unless that is now.
    fn book(&self, bytes: usize) -> Option<Instant> {
        let nanos = (bytes as u64).saturating_mul(1_000_000_000).checked_div(self.rate.load(Relaxed))?;
        let (now, mut paid_at) = (Instant::now(), lock(&self.paid_at));
        *paid_at = now.max(*paid_at) + Duration::from_nanos(nanos);
        paid_at.checked_sub(BURST).filter(|due| *due > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NetworkPolicy;

    #[tokio::test(start_paused = true)]
    async fn takers_share_the_bandwidth_and_cannot_save_it_up() {
        let meter = Meter::new(NetworkPolicy::deny_all().max_bytes_per_second(1000).get_limits());
        tokio::time::sleep(Duration::from_secs(60)).await;
        let start = Instant::now();
        let taker = || async {
            for _ in 0..100 {
                assert_eq!(meter.take(meter.turn()).await, 50);
            }
        };
        tokio::join!(taker(), taker());
        assert!((9_900..=10_000).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
    }

    #[tokio::test(start_paused = true)]
    async fn lifting_the_bandwidth_limit_frees_those_who_wait() {
        let meter = Meter::new(NetworkPolicy::deny_all().max_bytes_per_second(1).get_limits());
        let start = Instant::now();
        tokio::join!(meter.take(1000), async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            meter.set(NetworkLimits::default());
        });
        assert_eq!(start.elapsed().as_secs(), 1);
    }
}
