//! Writing a Bundle.

use std::{
    borrow::Cow,
    io::Read,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, OnceLock},
};

use cap_std::fs::Dir;
use serde::Serialize;

use crate::{
    Artifact, AttemptId, Bundle, Delivery, Error, EventSink, Evidence, Identity, Outcome, Record, Result, RunId,
    Timestamp, blobs, delivery,
    error::During,
    event,
    internal::{folder, lock},
    journal::{Tip, Writer},
    layout::{BLOBS, JOURNAL, Layout, MANIFEST, UNSEALED},
    lifecycle::{Finished, Started, Stop},
    manifest::Summary,
    provisional::{self, Log, Provisional, ProvisionalGuard},
    run_record::{self, Decision},
    secrets::Secrets,
};

/// Writes the Bundle of one live Attempt. Clones share it, from any thread.
///
/// A record outlives the host's process as soon as the call returns, and a power cut once the Bundle
/// is sealed. If the last clone is dropped unsealed, [`Bundle::recover`] finishes the job.
#[derive(Clone, Debug)]
pub struct Recorder(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    layout: Arc<Layout>,
    run_id: RunId,
    attempt_id: AttemptId,
    state: Mutex<State>,
    secrets: Mutex<Arc<Secrets>>,
    provisional: OnceLock<Arc<Mutex<Log>>>,
}

#[derive(Debug)]
struct State {
    journal: Writer,
    summary: Summary,
    unrecorded: u64,
    closed: bool,
}

impl Drop for State {
    fn drop(&mut self) {
        let _ = self.journal.file.unlock();
    }
}

impl State {
    fn append(&mut self, layout: &Layout, at: Timestamp, kind: &str, payload: &[u8]) -> Result<u64> {
        if self.closed || self.summary.finished.is_some() {
            return Err(Error::Sealed { path: layout.path.clone() });
        }
        let appended = self.journal.append(at, kind, payload);
        if appended.is_ok() {
            self.summary.canonical_events += u64::from(event::is_canonical(kind));
        } else {
            self.unrecorded += 1;
        }
        appended.or_else(|cause| Err(cause).during("appending to", layout.at(JOURNAL)))
    }
}

fn encode<R: Record + Serialize>(record: &R) -> Result<Vec<u8>> {
    let mut payload = Vec::with_capacity(1024);
    serde_json::to_writer(&mut payload, record).map_err(event::invalid::<R>)?;
    Ok(payload)
}

impl Recorder {
    /// Begins the first Attempt of a new Run, in a folder that is new or empty.
    pub fn create(path: impl AsRef<Path>, identity: Identity) -> Result<Self> {
        Self::begin(path.as_ref(), RunId::generate(), identity, run_record::create)
    }

    /// Begins a further Attempt of the Run of `earlier`, which must have no result yet.
    pub fn retry(path: impl AsRef<Path>, earlier: &Bundle) -> Result<Self> {
        if let Some(Decision { outcome, .. }) = run_record::read(&earlier.layout)? {
            return Err(Error::AlreadyDecided { outcome });
        }
        let manifest = earlier.manifest();
        let identity = Identity { retry_of: Some(manifest.attempt_id), ..manifest.identity.clone() };
        Self::begin(path.as_ref(), manifest.run_id, identity, |retry| run_record::share(&earlier.layout, retry))
    }

    fn begin(
        path: &Path,
        run_id: RunId,
        identity: Identity,
        make_run_record: impl FnOnce(&Layout) -> Result<()>,
    ) -> Result<Self> {
        let payload = encode(&identity)?;
        let (layout, file) = Layout::claim(path)?;
        let summary = Summary::new(run_id, AttemptId::generate(), identity, Timestamp::now());
        let mut journal = Writer::new(file, run_id, summary.attempt_id, Tip::EMPTY);
        let begun = make_run_record(&layout).and_then(|()| {
            layout.dir.create(UNSEALED).during("creating", layout.at(UNSEALED))?;
            journal.append(summary.started_at, Identity::KIND, &payload).during("writing", layout.at(JOURNAL))
        });
        if let Err(cause) = begun {
            let _ = folder::clear(&layout.dir);
            return Err(cause);
        }
        Ok(Self::resume(layout, journal, summary))
    }

    pub(crate) fn resume(layout: Layout, journal: Writer, summary: Summary) -> Self {
        Self(Arc::new(Shared {
            layout: Arc::new(layout),
            run_id: summary.run_id,
            attempt_id: summary.attempt_id,
            state: Mutex::new(State { journal, summary, unrecorded: 0, closed: false }),
            secrets: Mutex::default(),
            provisional: OnceLock::new(),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    /// The Run.
    pub fn run_id(&self) -> RunId {
        self.0.run_id
    }

    /// The Attempt.
    pub fn attempt_id(&self) -> AttemptId {
        self.0.attempt_id
    }

    /// The Bundle's folder, as an absolute path without links.
    pub fn path(&self) -> &Path {
        &self.0.layout.path
    }

    /// The Bundle's folder, for a driver that keeps files of its own there.
    pub fn dir(&self) -> &Dir {
        &self.0.layout.dir
    }

    /// Appends a record to the journal, and returns its `seq`.
    pub fn record<R: Record + Serialize>(&self, record: &R) -> Result<u64> {
        event::check_unreserved(R::KIND)?;
        self.append(record)
    }

    fn append<R: Record + Serialize>(&self, record: &R) -> Result<u64> {
        let payload = encode(record)?;
        // These are read back to find files and to restrict a fork, or must equal the manifest.
        let is_exact = matches!(R::KIND, "policy" | "attachment" | Evidence::KIND) || R::KIND.starts_with("stage.");
        self.append_json(R::KIND, &if is_exact { payload } else { self.masked(payload) })
    }

    pub(crate) fn append_json(&self, kind: &str, payload: &[u8]) -> Result<u64> {
        self.state().append(&self.0.layout, Timestamp::now(), kind, payload)
    }

    /// Keeps records of an action that is about to begin, until the guard is dropped. If the host dies before that,
    /// [`Bundle::recover`] puts them into the journal.
    pub fn hold(&self, provisional: Provisional) -> Result<ProvisionalGuard> {
        let layout = &self.0.layout;
        let log = match self.0.provisional.get() {
            Some(log) => log,
            // A sealed Bundle is never recovered.
            None if self.state().closed => return Ok(ProvisionalGuard(None)),
            None => {
                let file = layout.append(UNSEALED)?;
                self.0.provisional.get_or_init(|| Log::new(file))
            }
        };
        provisional::hold(log, provisional, |line| self.masked(line))
            .or_else(|cause| Err(cause).during("appending to", layout.at(UNSEALED)))
    }

    /// Overwrites this value with asterisks in every later record and Artifact: as it is, as JSON, a URL or a shell
    /// quote it, and in base64 and hexadecimal, also across line breaks. A value of under 8 bytes gives false.
    pub fn add_secret(&self, secret: &str) -> bool {
        Arc::make_mut(&mut lock(&self.0.secrets)).add(secret)
    }

    fn secrets(&self) -> Arc<Secrets> {
        Arc::clone(&lock(&self.0.secrets))
    }

    /// These bytes with each [secret](Self::add_secret) overwritten. Their length stays.
    pub fn mask<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        self.secrets().mask(bytes)
    }

    /// As [`mask`](Self::mask), for JSON that must stay valid.
    pub fn mask_json<'a>(&self, json: &'a [u8]) -> Cow<'a, [u8]> {
        self.secrets().mask_json(json)
    }

    fn masked(&self, json: Vec<u8>) -> Vec<u8> {
        if let Cow::Owned(masked) = self.mask_json(&json) { masked } else { json }
    }

    /// Records that the Attempt was admitted, with what is installed for it.
    pub fn admit(&self, evidence: &Evidence) -> Result<()> {
        self.append(evidence)?;
        self.state().summary.evidence = evidence.clone();
        self.append(&Started { evidence: evidence.without_notes() }).map(drop)
    }

    /// Records what stopped the agent, for the manifest too. Call it just before [`seal`](Self::seal).
    pub fn stop(&self, stop: &Stop) -> Result<()> {
        let mut stop = stop.clone();
        stop.reason = String::from_utf8_lossy(&self.mask(stop.reason.as_bytes())).into_owned();
        self.append(&stop)?;
        self.state().summary.stop = Some(stop);
        Ok(())
    }

    /// Stores an Artifact, in bounded memory.
    pub fn add_artifact(&self, name: &str, tool_call_id: Option<&str>, contents: impl Read) -> Result<Artifact> {
        let layout = &self.0.layout;
        if self.state().closed {
            return Err(Error::Sealed { path: layout.path.clone() });
        }
        let contents = Secrets::clone(&self.secrets()).reader(contents);
        let (digest, bytes) =
            blobs::put(&layout.subfolder(BLOBS)?, contents).during("storing an Artifact in", layout.at(BLOBS))?;
        let artifact = Artifact { name: name.to_owned(), digest, bytes, tool_call_id: tool_call_id.map(str::to_owned) };
        self.append(&artifact)?;
        Ok(artifact)
    }

    /// Sends `sink` the canonical events that it has not had, up to the journal's present end.
    pub async fn deliver(&self, sink: &dyn EventSink) -> Result<Delivery> {
        let (end, canonical) = {
            let state = self.state();
            (state.journal.tip.bytes, state.summary.canonical_events)
        };
        delivery::deliver(&self.0.layout, end, canonical, sink).await
    }

    /// Ends the Attempt and makes its Bundle durable.
    ///
    /// If another Attempt has already ended the Run, this one is sealed all the same, with
    /// [`Manifest::terminal`](crate::Manifest::terminal) false.
    pub fn seal(self, outcome: Outcome) -> Result<Bundle> {
        let layout = &self.0.layout;
        let mut state = self.state();
        if state.closed {
            return Err(Error::Sealed { path: layout.path.clone() });
        }
        if state.summary.finished.is_none() {
            let ours = Decision { attempt_id: self.attempt_id(), outcome };
            let terminal = outcome.is_terminal() && run_record::decide(layout, ours)? == ours;
            let (at, finished) = (Timestamp::now(), Finished { outcome, terminal, unrecorded: state.unrecorded });
            state.append(layout, at, Finished::KIND, &encode(&finished)?)?;
            state.summary.finished = Some((at, finished));
        }
        let manifest = state.summary.manifest(state.journal.tip);
        let manifest = manifest.ok_or_else(|| layout.damaged(JOURNAL, "it has no ending"))?;
        if layout.dir.exists(BLOBS) {
            blobs::sync(&layout.subfolder(BLOBS)?).during("syncing", layout.at(BLOBS))?;
        }
        state.journal.file.sync_all().during("syncing", layout.at(JOURNAL))?;
        layout.store(MANIFEST, &manifest)?;
        layout.dir.remove_file(UNSEALED).during("removing", layout.at(UNSEALED))?;
        // A parent that cannot be read cannot be synced, and that is no reason to fail a sealed Bundle.
        if let Some(Ok(parent)) = layout.path.parent().filter(|_| cfg!(unix)).map(std::fs::File::open) {
            parent.sync_all().during("syncing the parent of", &layout.path)?;
        }
        state.closed = true;
        state.journal.file.unlock().during("unlocking", layout.at(JOURNAL))?;
        Ok(Bundle { layout: Arc::clone(layout), manifest })
    }

    /// Empties the folder of an Attempt that never started.
    pub fn discard(self) -> Result<()> {
        let mut state = self.state();
        if std::mem::replace(&mut state.closed, true) {
            return Err(Error::Sealed { path: self.path().to_owned() });
        }
        folder::clear(self.dir()).during("emptying", self.path())
    }
}
