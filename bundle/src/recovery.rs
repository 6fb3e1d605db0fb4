//! Sealing the Bundle of an Attempt whose host died.

use std::{
    fs::TryLockError,
    io::{Read, Seek, SeekFrom},
    path::Path,
    time::Duration,
};

use crate::{
    Bundle, Error, Outcome, Recorder, Result, blobs,
    error::During,
    event,
    internal::folder::RESERVE,
    journal::{Reader, Tip, Writer},
    layout::{BLOBS, JOURNAL, Layout, MANIFEST, UNSEALED},
    manifest::Summary,
    provisional, run_record,
};

impl Bundle {
    /// Opens a Bundle, and first seals it as [`Outcome::Interrupted`] if its Attempt never finished.
    ///
    /// The journal and the stage are kept, and what was [held](Recorder::hold) is added. Half a last line becomes the Artifact `journal-tail`.
    /// A live Attempt is left alone, with [`Error::InUse`]. For the Bundle of a pVisor Run, call
    /// `pvisor_core`'s `recover`, which also clears what the boundary left.
    pub fn recover(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        match Self::open(path) {
            Err(Error::Unsealed { .. }) => {}
            settled => return settled,
        }
        let layout = Layout::open(path)?;
        let mut file = layout.append(JOURNAL)?;
        lock(&layout, &file)?;
        if layout.dir.exists(MANIFEST) {
            let _ = file.unlock();
            return Self::open(path);
        }

        // The disk may be full, and the reserve was kept for this.
        let _ = layout.dir.remove_file(RESERVE);
        let (summary, tip) = scan(&layout)?;
        let mut tail = Vec::new();
        let read = file.seek(SeekFrom::Start(tip.bytes)).and_then(|_| file.read_to_end(&mut tail));
        read.during("reading", layout.at(JOURNAL))?;
        if !tail.is_empty() {
            blobs::put(&layout.subfolder(BLOBS)?, &tail[..])
                .and_then(|_| file.set_len(tip.bytes))
                .during("setting aside the end of", layout.at(JOURNAL))?;
        }
        // The host may have died between deciding the Run's result and recording it.
        let decided = run_record::read(&layout)?.filter(|decision| decision.attempt_id == summary.attempt_id);
        let finished = summary.finished.is_some();
        let mut begun = Vec::new();
        if !finished && layout.dir.exists(UNSEALED) {
            begun = provisional::standing(layout.read(UNSEALED)?).during("reading", layout.at(UNSEALED))?;
        }
        let journal = Writer::new(file, summary.run_id, summary.attempt_id, tip);
        let recorder = Recorder::resume(layout, journal, summary);
        if !tail.is_empty() && !finished {
            recorder.add_artifact("journal-tail", None, &tail[..])?;
        }
        for held in begun {
            for (kind, payload) in held.records.iter().filter(|(kind, _)| event::check_unreserved(kind).is_ok()) {
                recorder.append_json(kind, payload.get().as_bytes())?;
            }
            for (name, text) in &held.artifacts {
                recorder.add_artifact(name, None, text.as_bytes())?;
            }
        }
        recorder.seal(decided.map_or(Outcome::Interrupted, |decision| decision.outcome))
    }
}

/// Takes the journal's lock, waiting out anyone who only looks whether it is held.
fn lock(layout: &Layout, file: &std::fs::File) -> Result<()> {
    for _ in 0..50 {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(cause)) => {
                return Err(cause).during("locking", layout.at(JOURNAL));
            }
        }
    }
    Err(Error::InUse { path: layout.path.clone() })
}

/// Reads the journal up to its last whole line.
fn scan(layout: &Layout) -> Result<(Summary, Tip)> {
    let mut reader = Reader::open(layout, 0)?;
    let (mut summary, mut tip) = (None, Tip::EMPTY);
    loop {
        match reader.next_event() {
            Ok(Some(_)) | Err(Error::Damaged { .. }) if !reader.line_was_whole() => break,
            Ok(None) => break,
            Ok(Some((event, link))) => {
                if link.prev != tip.head {
                    return Err(layout.damaged(JOURNAL, format!("the chain breaks at event {}", event.seq)));
                }
                Summary::fold(&mut summary, &event)?;
                tip = Tip { events: event.seq, bytes: reader.offset, head: link.hash };
            }
            Err(cause) => return Err(cause),
        }
    }
    let summary = summary.ok_or_else(|| layout.damaged(JOURNAL, "its host died before the Attempt began"))?;
    Ok((summary, tip))
}
