//! Keeps records of what has begun, which enter the journal only if the host dies before the true ones are written.
//!
//! They are lines of the file `unsealed`. A line with only an `id` withdraws the earlier one.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Write},
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Record, Result, event, internal::lock, layout::VERSION};

/// With nothing open, the file is emptied once it has this size.
const SPENT: u64 = 1 << 20;

/// What the Bundle is to say of an action if the host dies during it: see [`Recorder::hold`](crate::Recorder::hold).
#[derive(Debug, Default, Serialize, Deserialize)]
#[must_use]
pub struct Provisional {
    version: u64,
    id: u64,
    /// Each with its kind.
    #[serde(default)]
    pub(crate) records: Vec<(String, Box<RawValue>)>,
    /// Each with its name.
    #[serde(default)]
    pub(crate) artifacts: Vec<(String, String)>,
}

impl Provisional {
    /// One that says nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a record.
    pub fn record<R: Record + Serialize>(mut self, record: &R) -> Result<Self> {
        event::check_unreserved(R::KIND)?;
        self.records.push((R::KIND.to_owned(), serde_json::value::to_raw_value(record).map_err(event::invalid::<R>)?));
        Ok(self)
    }

    /// Adds an Artifact.
    pub fn artifact(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.artifacts.push((name.into(), text.into()));
        self
    }
}

/// Withdraws a [`Provisional`] when it is dropped. Drop it after the true record is written.
#[derive(Debug)]
#[must_use]
pub struct ProvisionalGuard(pub(crate) Option<(Arc<Mutex<Log>>, u64)>);

#[derive(Debug)]
pub(crate) struct Log {
    /// It is open for appending.
    file: File,
    bytes: u64,
    last_id: u64,
    open: usize,
}

impl Log {
    pub(crate) fn new(file: File) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { file, bytes: 0, last_id: 0, open: 0 }))
    }

    fn append(&mut self, line: &[u8]) -> io::Result<()> {
        if let Err(cause) = self.file.write_all(line) {
            // Half a line would spoil the next one too.
            return self.file.set_len(self.bytes).and(Err(cause));
        }
        self.bytes += line.len() as u64;
        Ok(())
    }
}

fn withdrawal(id: u64) -> String {
    format!("{{\"version\":{VERSION},\"id\":{id}}}\n")
}

pub(crate) fn hold(
    log: &Arc<Mutex<Log>>,
    provisional: Provisional,
    mask: impl FnOnce(Vec<u8>) -> Vec<u8>,
) -> io::Result<ProvisionalGuard> {
    let id = {
        let mut log = lock(log);
        log.last_id += 1;
        log.last_id
    };
    let mut line = mask(serde_json::to_vec(&Provisional { version: VERSION, id, ..provisional })?);
    line.push(b'\n');
    let mut locked = lock(log);
    locked.append(&line)?;
    locked.open += 1;
    Ok(ProvisionalGuard(Some((Arc::clone(log), id))))
}

impl Drop for ProvisionalGuard {
    fn drop(&mut self) {
        let Some((log, id)) = &self.0 else { return };
        let mut log = lock(log);
        log.open -= 1;
        if log.open == 0 && log.bytes > SPENT && log.file.set_len(0).is_ok() {
            log.bytes = 0;
        } else {
            // If this fails and the host then dies, the action is in the Bundle twice, which loses nothing.
            let _ = log.append(withdrawal(*id).as_bytes());
        }
    }
}

/// Those that were never withdrawn, oldest first. A line that is cut was never acted on.
pub(crate) fn standing(file: File) -> io::Result<Vec<Provisional>> {
    let mut standing = BTreeMap::new();
    for line in BufReader::new(file).split(b'\n') {
        let Ok(read) = serde_json::from_slice::<Provisional>(&line?) else { continue };
        if standing.remove(&read.id).is_none() && read.version <= VERSION {
            standing.insert(read.id, read);
        }
    }
    Ok(standing.into_values().collect())
}
