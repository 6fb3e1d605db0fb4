//! Counts attempts that came to nothing, so that a flood of them makes few Effects.

use std::{collections::HashMap, time::Duration};

use bundle::{Connection, Dimension, Effect, EffectState};
use pvisor_core::driver::Origin;
use tokio::time::Instant;

use super::LOOKUP;

/// Long enough for a client's tries over IPv4 and IPv6 to become one Effect.
const FIRST_REPORT: Duration = Duration::from_millis(50);
/// Long enough for the connection that follows a lookup, whose Effect says more.
const LOOKUP_REPORT: Duration = Duration::from_secs(1);
const SLOWEST_REPORT: Duration = Duration::from_secs(60);
/// How many different attempts get Effects of their own in a burst. One more is earned each second.
const BURST: u64 = 256;
/// What each command gets at least, whatever flood came before.
const AFTER_FLOOD: u64 = 32;

/// An attempt that was denied, or that was allowed and failed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Miss {
    pub(crate) action: &'static str,
    pub(crate) host: String,
    pub(crate) port: Option<u16>,
    pub(crate) rule: String,
    /// Why it failed, if it was allowed.
    pub(crate) error: Option<String>,
    pub(crate) origin: Origin,
}

impl Miss {
    pub(super) fn effect(&self, count: u64) -> Effect {
        let state = if self.error.is_some() { EffectState::Failed } else { EffectState::Denied };
        let mut connection = Connection::new(&self.host, self.port, self.error.is_some(), &self.rule);
        connection.count = count;
        let effect = network_effect(self.action, state, connection);
        match &self.error {
            Some(error) => effect.with("error", error.as_str()),
            None => effect,
        }
    }

    /// Stands for all attempts beyond the burst.
    fn among_many(self) -> Self {
        let error = self.error.map(|_| "various".to_owned());
        Self { host: "*".to_owned(), port: None, rule: "too many different attempts to list".to_owned(), error, ..self }
    }
}

pub(super) fn network_effect(action: &str, state: EffectState, connection: Connection) -> Effect {
    let target = match (&connection.host, connection.port) {
        (host, None) => host.clone(),
        (host, Some(port)) if host.contains(':') => format!("[{host}]:{port}"),
        (host, Some(port)) => format!("{host}:{port}"),
    };
    let mut effect = Effect::new(Dimension::Network, action, target, state);
    effect.connection = Some(connection);
    effect
}

#[derive(Debug)]
struct Count {
    unreported: u64,
    first: Instant,
    due: Instant,
    /// Doubles while the attempts go on.
    interval: Duration,
}

#[derive(Debug)]
pub(super) struct Tally {
    counts: HashMap<Miss, Count>,
    room: u64,
    earned_at: Instant,
}

impl Tally {
    pub(super) fn new() -> Self {
        Self { counts: HashMap::new(), room: BURST, earned_at: Instant::now() }
    }

    /// Returns whether this began a new count.
    pub(super) fn add(&mut self, mut miss: Miss) -> bool {
        let now = Instant::now();
        if !self.counts.contains_key(&miss) {
            let earned = (now - self.earned_at).as_secs();
            self.earned_at += Duration::from_secs(earned);
            match (self.room + earned).min(BURST).checked_sub(1) {
                Some(room) => self.room = room,
                None => miss = miss.among_many(),
            }
        }
        let due = now + if miss.action == LOOKUP { LOOKUP_REPORT } else { FIRST_REPORT };
        let count = Count { unreported: 0, first: now, due, interval: Duration::from_secs(1) };
        let count = self.counts.entry(miss).or_insert(count);
        count.unreported += 1;
        count.first == now && count.unreported == 1
    }

    /// A connection to `host` has been tried, so its lookups need no Effect.
    pub(super) fn withdraw_lookups(&mut self, host: &str) {
        let before = self.counts.len();
        self.counts.retain(|miss, _| miss.action != LOOKUP || miss.host != host);
        self.room += (before - self.counts.len()) as u64;
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.counts.values().map(|count| count.due).min()
    }

    /// The counts that are due, oldest first. One that has gone quiet is forgotten.
    pub(super) fn take_due(&mut self) -> Vec<(Miss, u64)> {
        let (now, mut due) = (Instant::now(), Vec::new());
        self.counts.retain(|miss, count| {
            if count.due > now || count.unreported == 0 {
                return count.due > now;
            }
            due.push((count.first, miss.clone(), std::mem::take(&mut count.unreported)));
            (count.due, count.interval) = (now + count.interval, SLOWEST_REPORT.min(count.interval * 2));
            true
        });
        oldest_first(due)
    }

    /// Every count, oldest first.
    pub(super) fn take_all(&mut self) -> Vec<(Miss, u64)> {
        self.room = self.room.max(AFTER_FLOOD);
        let counts = self.counts.drain().filter(|(_, count)| count.unreported > 0);
        oldest_first(counts.map(|(miss, count)| (count.first, miss, count.unreported)).collect())
    }
}

fn oldest_first(mut counts: Vec<(Instant, Miss, u64)>) -> Vec<(Miss, u64)> {
    counts.sort_by_key(|(first, ..)| *first);
    counts.into_iter().map(|(_, miss, count)| (miss, count)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn denial(port: u16) -> Miss {
        let (host, rule) = ("a.test".to_owned(), "default deny".to_owned());
        Miss { action: "connect", host, port: Some(port), rule, error: None, origin: Origin::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn ten_minutes_of_one_denial_make_few_records_and_lose_no_count() {
        let (mut tally, mut records) = (Tally::new(), Vec::new());
        for _ in 0..6000 {
            tally.add(denial(1));
            tokio::time::advance(Duration::from_millis(100)).await;
            records.extend(tally.take_due());
        }
        records.extend(tally.take_all());
        assert!(records.len() <= 20, "{}", records.len());
        assert_eq!(records.iter().map(|(_, count)| count).sum::<u64>(), 6000);
    }

    #[tokio::test(start_paused = true)]
    async fn a_scan_is_summed_up_and_the_next_command_is_still_told_its_denial() {
        let mut tally = Tally::new();
        (1..=10_000).for_each(|port| _ = tally.add(denial(port)));
        let records = tally.take_all();
        assert_eq!(records.len() as u64, BURST + 1);
        assert_eq!(records.iter().map(|(_, count)| count).sum::<u64>(), 10_000);
        tally.add(denial(7));
        assert_eq!(tally.take_all(), [(denial(7), 1)]);
    }
}
