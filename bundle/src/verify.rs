//! Checking a Bundle against its seal.

use std::{collections::BTreeMap, fmt, io};

use crate::{
    Artifact, Attachment, Bundle, Digest, Error, Event, Result,
    error::During,
    internal::folder,
    journal::{self, Link, Reader, Tip},
    layout::JOURNAL,
    manifest::Summary,
    reader::blob_name,
    run_record,
};

/// The part of a Bundle that a [`Fault`] is in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultSite {
    /// The events from the first `seq` to the second, both included.
    Events(u64, u64),
    /// The contents of the Artifact with this name.
    Artifact(String),
    /// The driver's file at this path of the Bundle, such as the staged contents.
    Attachment(String),
    /// This field of the manifest.
    Manifest(String),
    /// The Run record.
    RunRecord,
}

/// One way in which a Bundle differs from what was sealed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It has other contents.
    Altered(FaultSite),
    /// It is gone.
    Removed(FaultSite),
    /// It is out of its place.
    Reordered(FaultSite),
    /// This line of the journal was not there.
    Inserted(u64),
}

impl fmt::Display for FaultSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Events(first, last) if first == last => write!(f, "event {first}"),
            Self::Events(first, last) => write!(f, "events {first} to {last}"),
            Self::Artifact(name) => write!(f, "Artifact {name:?}"),
            Self::Attachment(path) => write!(f, "the file {path:?}"),
            Self::Manifest(field) => write!(f, "`{field}` in the manifest"),
            Self::RunRecord => f.write_str("the Run record"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Altered(item) => write!(f, "altered: {item}"),
            Self::Removed(item) => write!(f, "removed: {item}"),
            Self::Reordered(item) => write!(f, "reordered: {item}"),
            Self::Inserted(line) => write!(f, "inserted: line {line} of the journal"),
        }
    }
}

/// The result of [`Bundle::verify`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Verification {
    faults: Vec<Fault>,
}

impl Verification {
    /// Whether the Bundle is as it was sealed.
    pub fn is_intact(&self) -> bool {
        self.faults.is_empty()
    }

    /// Everything that differs.
    pub fn faults(&self) -> &[Fault] {
        &self.faults
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_intact() {
            return writeln!(f, "intact");
        }
        self.faults.iter().try_for_each(|fault| writeln!(f, "{fault}"))
    }
}

/// What one pass over the journal found.
#[derive(Default)]
struct Scan {
    /// The lines that match their own hash, by `seq`.
    links: BTreeMap<u64, Link>,
    /// The lines that do not, each with the `seq` that belongs in its place.
    unsound: Vec<(u64, u64)>,
    artifacts: Vec<Artifact>,
    attachments: Vec<Attachment>,
    summary: Option<Summary>,
}

impl Bundle {
    /// Checks the journal, the manifest, every Artifact and the stage, and names what differs from the seal.
    ///
    /// A Bundle has no signature. To notice one that was rewritten as a whole, keep
    /// [`Manifest::head`](crate::Manifest::head) elsewhere and compare it too.
    pub fn verify(&self) -> Result<Verification> {
        let mut faults = Vec::new();
        let scan = self.scan(&mut faults)?;
        self.check_chain(&scan, &mut faults);
        if faults.is_empty() {
            self.check_manifest(&scan, &mut faults);
        }
        self.check_run_record(&mut faults)?;
        let artifacts =
            scan.artifacts.iter().map(|one| (blob_name(one), one.digest, FaultSite::Artifact(one.name.clone())));
        let attachments = self.held_attachments(scan.attachments)?.into_iter();
        let attachments = attachments.map(|one| (one.path.clone(), one.digest, FaultSite::Attachment(one.path)));
        let mut found = BTreeMap::new();
        for (name, sealed, item) in artifacts.chain(attachments) {
            let digest = match found.get(&name) {
                Some(&digest) => digest,
                None => self.digest_of(&name)?,
            };
            found.insert(name, digest);
            match digest {
                None => faults.push(Fault::Removed(item)),
                Some(digest) if digest != sealed => faults.push(Fault::Altered(item)),
                Some(_) => {}
            }
        }
        Ok(Verification { faults })
    }

    /// The digest of a file of the Bundle, or `None` if it is gone.
    fn digest_of(&self, name: &str) -> Result<Option<Digest>> {
        if !self.dir().symlink_metadata(name).is_ok_and(|found| found.is_file()) {
            return Ok(None);
        }
        folder::open_regular(self.dir(), name)
            .and_then(Digest::of_reader)
            .map(Some)
            .during("reading", self.layout.at(name))
    }

    fn scan(&self, faults: &mut Vec<Fault>) -> Result<Scan> {
        let mut scan = Scan::default();
        if !self.dir().exists(JOURNAL) {
            return Ok(scan);
        }
        let mut reader = Reader::open(&self.layout, 0)?;
        let (mut number, mut last, mut place) = (0, 0, 0u64);
        while let Some(line) = reader.next_line()? {
            number += 1;
            let (Some(link), Ok(event)) = (journal::link(line), serde_json::from_slice::<Event>(line)) else {
                place = place.saturating_add(1);
                scan.unsound.push((number, place));
                continue;
            };
            let seq = event.seq;
            if seq == 0 || seq > self.manifest.events || scan.links.contains_key(&seq) {
                faults.push(Fault::Inserted(number));
                continue;
            }
            if seq < last {
                faults.push(Fault::Reordered(FaultSite::Events(seq, seq)));
            }
            (last, place) = (seq, seq);
            scan.links.insert(seq, link);
            match Summary::fold(&mut scan.summary, &event).and_then(|()| Ok((event.record()?, event.record()?))) {
                Ok((artifact, attachment)) => {
                    scan.artifacts.extend::<Option<_>>(artifact);
                    scan.attachments.extend::<Option<_>>(attachment);
                }
                Err(_) => faults.push(Fault::Altered(FaultSite::Events(seq, seq))),
            }
        }
        Ok(scan)
    }

    fn check_chain(&self, scan: &Scan, faults: &mut Vec<Fault>) {
        let mut present: Vec<u64> = scan.links.keys().copied().collect();
        for &(line, seq) in &scan.unsound {
            if seq > self.manifest.events || scan.links.contains_key(&seq) {
                faults.push(Fault::Inserted(line));
            } else {
                faults.push(Fault::Altered(FaultSite::Events(seq, seq)));
                present.push(seq);
            }
        }
        present.sort_unstable();
        let mut last = 0;
        for seq in present {
            if seq - last > 1 {
                faults.push(Fault::Removed(FaultSite::Events(last + 1, seq - 1)));
            }
            last = seq;
        }
        if last < self.manifest.events {
            faults.push(Fault::Removed(FaultSite::Events(last + 1, self.manifest.events)));
        }
        // A line that was edited and hashed again gives itself away in whatever names its old hash.
        for (&seq, link) in &scan.links {
            let named = if seq == self.manifest.events {
                Some(self.manifest.head)
            } else {
                scan.links.get(&(seq + 1)).map(|next| next.prev)
            };
            if named.is_some_and(|hash| hash != link.hash) {
                faults.push(Fault::Altered(FaultSite::Events(seq, seq)));
            }
        }
    }

    fn check_manifest(&self, scan: &Scan, faults: &mut Vec<Fault>) {
        let tip = Tip { events: self.manifest.events, bytes: 0, head: self.manifest.head };
        let derived = scan.summary.as_ref().and_then(|summary| summary.manifest(tip));
        match (serde_json::to_value(&self.manifest), derived.map(serde_json::to_value)) {
            (Ok(serde_json::Value::Object(stored)), Some(Ok(derived))) => {
                let differing = stored.into_iter().filter(|(field, value)| derived.get(field) != Some(value));
                faults.extend(differing.map(|(field, _)| Fault::Altered(FaultSite::Manifest(field))));
            }
            _ => faults.push(Fault::Altered(FaultSite::Manifest("events".to_owned()))),
        }
    }

    fn check_run_record(&self, faults: &mut Vec<Fault>) -> Result<()> {
        match run_record::read(&self.layout) {
            Ok(decision) => {
                let ours = decision.filter(|decision| decision.attempt_id == self.manifest.attempt_id);
                if ours.map(|decision| decision.outcome) != self.manifest.terminal.then_some(self.outcome()) {
                    faults.push(Fault::Altered(FaultSite::RunRecord));
                }
            }
            Err(Error::Damaged { .. }) => faults.push(Fault::Altered(FaultSite::RunRecord)),
            Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => {
                faults.push(Fault::Removed(FaultSite::RunRecord));
            }
            Err(other) => return Err(other),
        }
        Ok(())
    }
}
