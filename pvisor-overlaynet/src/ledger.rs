//! The open connections, and the Effects that every attempt leaves.

mod entry;
mod tally;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use bundle::{Effect, Provisional};
use pvisor_core::{
    driver::{Context, Origin},
    governance::{ActionKind, Gate},
};
use tokio::sync::Notify;

pub(crate) use entry::Entry;
pub(crate) use tally::Miss;

use crate::lock;

// The actions of network Effects, which are stored.
pub(crate) const OUTBOUND: &str = "connect";
/// From the host to an exposed port.
pub(crate) const INBOUND: &str = "accept";
pub(crate) const LOOKUP: &str = "resolve";
pub(crate) const DATAGRAM: &str = "send";

pub(crate) struct Ledger {
    context: Context,
    /// Decides each connection that the policy allows, and hears of those that it does not.
    pub(crate) gate: Option<Gate>,
    /// Held while an Effect is reported, so that a flush or a stop never overtakes one.
    books: Mutex<Books>,
    counted: Notify,
}

struct Books {
    open: HashMap<usize, Arc<Entry>>,
    /// Those of `open` that count towards the policy's limit. The others wait to.
    placed: HashSet<usize>,
    tally: tally::Tally,
    closed: bool,
    failure: Option<bundle::Error>,
}

fn key(entry: &Arc<Entry>) -> usize {
    Arc::as_ptr(entry).addr()
}

impl Books {
    fn remove(&mut self, entry: &Arc<Entry>) -> bool {
        self.placed.remove(&key(entry));
        self.open.remove(&key(entry)).is_some()
    }
}

impl Ledger {
    pub(crate) fn new(context: Context) -> Self {
        let books = Books {
            open: HashMap::new(),
            placed: HashSet::new(),
            tally: tally::Tally::new(),
            closed: false,
            failure: None,
        };
        Self { gate: context.gate(ActionKind::Connection), context, books: books.into(), counted: Notify::new() }
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// Enters a connection. Nothing leaves once it could not be recorded.
    pub(crate) fn open(&self, entry: &Arc<Entry>) -> Result<(), String> {
        let mut books = lock(&self.books);
        if books.closed || books.failure.is_some() {
            return Err("the Attempt's journal takes no more records".to_owned());
        }
        books.open.insert(key(entry), Arc::clone(entry));
        Ok(())
    }

    /// Notes a connection that is about to be made, so that the death of the host does not hide it.
    pub(crate) fn announce(&self, entry: &Entry) -> bundle::Result<()> {
        let held = self.context.recorder().hold(Provisional::new().record(&entry.unfinished_effect())?)?;
        lock(&entry.state).held = Some(held);
        Ok(())
    }

    /// Gives a connection one of `most` places, if one is free.
    pub(crate) fn place(&self, entry: &Arc<Entry>, most: u64) -> bool {
        let placed = &mut lock(&self.books).placed;
        (placed.len() as u64) < most && placed.insert(key(entry))
    }

    pub(crate) fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.books).open.values().cloned().collect()
    }

    /// Takes a connection out, with its Effect.
    pub(crate) fn settle(&self, entry: &Arc<Entry>) {
        let mut books = lock(&self.books);
        if books.remove(entry) {
            self.report_entry(&mut books, entry);
        }
    }

    /// Takes out a connection that came to nothing, and counts `miss` in its place.
    pub(crate) fn replace(&self, entry: &Arc<Entry>, miss: Miss) {
        let mut books = lock(&self.books);
        books.remove(entry);
        self.count_in(&mut books, miss);
    }

    /// As [`replace`](Self::replace), for a denial that the gate knows of, since it is its own.
    pub(crate) fn replace_ruled(&self, entry: &Arc<Entry>, miss: Miss) {
        let mut books = lock(&self.books);
        books.remove(entry);
        self.tally(&mut books, miss);
    }

    pub(crate) fn count(&self, miss: Miss) {
        self.count_in(&mut lock(&self.books), miss);
    }

    fn count_in(&self, books: &mut Books, miss: Miss) {
        // A lookup waits to see whether a connection follows, which says more.
        if miss.action != LOOKUP && !books.closed {
            self.tell_gate(&miss, 1);
        }
        self.tally(books, miss);
    }

    fn tell_gate(&self, miss: &Miss, times: u64) {
        if let Some(gate) = self.gate.as_ref().filter(|_| miss.error.is_none()) {
            gate.report_refusal(ActionKind::Connection, &miss.effect(times).target, &miss.rule, times);
        }
    }

    fn tally(&self, books: &mut Books, miss: Miss) {
        if miss.action != LOOKUP {
            books.tally.withdraw_lookups(&miss.host);
        }
        if !books.closed && books.tally.add(miss) {
            self.counted.notify_one();
        }
    }

    /// Reports counts as they fall due, for ever.
    pub(crate) async fn report_counts(&self) {
        loop {
            let due = {
                let mut books = lock(&self.books);
                let counts = books.tally.take_due();
                self.report_all(&mut books, counts);
                books.tally.next_due()
            };
            match due {
                Some(due) => drop(tokio::time::timeout_at(due, self.counted.notified()).await),
                None => self.counted.notified().await,
            }
        }
    }

    /// Reports all counts, and `entries` although they are still open.
    pub(crate) fn flush(&self, entries: &[Arc<Entry>]) {
        let mut books = lock(&self.books);
        for entry in entries {
            if books.open.contains_key(&key(entry))
                && let Some(effect) = entry.take_effect()
            {
                self.report(&mut books, effect, &entry.origin);
                // If this fails, the earlier note stands.
                let _ = self.announce(entry);
            }
        }
        let counts = books.tally.take_all();
        self.report_all(&mut books, counts);
    }

    /// Cuts and reports all that is left. Nothing is recorded afterwards.
    pub(crate) fn close(&self, reason: &str) -> bundle::Result<()> {
        let mut books = lock(&self.books);
        books.closed = true;
        for entry in std::mem::take(&mut books.open).into_values() {
            entry.cut(reason);
            self.report_entry(&mut books, &entry);
        }
        let counts = books.tally.take_all();
        self.report_all(&mut books, counts);
        books.failure.take().map_or(Ok(()), Err)
    }

    fn report_entry(&self, books: &mut Books, entry: &Entry) {
        if let Some(effect) = entry.take_effect() {
            self.report(books, effect, &entry.origin);
        }
        lock(&entry.state).held = None;
    }

    fn report_all(&self, books: &mut Books, counts: Vec<(Miss, u64)>) {
        for (miss, count) in counts {
            if miss.action == LOOKUP {
                self.tell_gate(&miss, count);
            }
            self.report(books, miss.effect(count), &miss.origin);
        }
    }

    fn report(&self, books: &mut Books, effect: Effect, origin: &Origin) {
        if let Err(cause) = self.context.report(effect, origin) {
            tracing::error!(%cause, "a network Effect could not be recorded; further connections are refused");
            books.failure.get_or_insert(cause);
        }
    }
}
