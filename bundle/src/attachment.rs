//! Files that a driver keeps in the Bundle's folder, and that the seal covers.

use serde::{Deserialize, Serialize};

use crate::{Bundle, Digest, Record, Result};

pub(crate) const LEDGER: &str = "state/attachments.json";
pub(crate) const IMPORTED: &str = "state/imported.json";

/// A driver's file, such as the staged contents. Recording it puts it under [`Bundle::verify`], and
/// into the Bundle's archive. The driver makes the file durable first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attachment {
    /// The driver's folder in the Bundle, a `/`, and the file's name.
    pub path: String,
    /// The digest of its contents.
    pub digest: Digest,
    /// Its size.
    pub bytes: u64,
}

impl Attachment {
    /// Describes a file that will not change again.
    pub fn new(path: impl Into<String>, digest: Digest, bytes: u64) -> Self {
        Self { path: path.into(), digest, bytes }
    }
}

impl Record for Attachment {
    const KIND: &'static str = "attachment";
}

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    late: Option<Vec<Attachment>>,
    released: Vec<String>,
}

impl Bundle {
    fn attachment_ledger(&self) -> Result<Ledger> {
        Ok(self.layout.load(LEDGER)?.unwrap_or_default())
    }

    /// Adds the files that a driver finished after the seal, because its host died during the Attempt.
    /// They are verified like the others, though the journal's chain does not vouch for their digests.
    #[doc(hidden)]
    pub fn attach(&self, attachments: Vec<Attachment>) -> Result<()> {
        let mut ledger = self.attachment_ledger()?;
        ledger.late.get_or_insert_default().extend(attachments);
        self.layout.store(LEDGER, &ledger)
    }

    /// What was given to [`attach`](Self::attach), or `None` if that was never called.
    #[doc(hidden)]
    pub fn late_attachments(&self) -> Result<Option<Vec<Attachment>>> {
        Ok(self.attachment_ledger()?.late)
    }

    /// Notes that a driver removes the attachments in its `folder` on purpose. The Bundle verifies without them.
    pub fn release(&self, folder: &str) -> Result<()> {
        let mut ledger = self.attachment_ledger()?;
        ledger.released.push(folder.to_owned());
        self.layout.store(LEDGER, &ledger)
    }

    /// Whether `folder` was given to [`release`](Self::release).
    #[doc(hidden)]
    pub fn is_released(&self, folder: &str) -> Result<bool> {
        Ok(self.attachment_ledger()?.released.iter().any(|released| released == folder))
    }

    /// Whether this Bundle came out of an archive. The paths in it are then another machine's.
    pub fn is_imported(&self) -> bool {
        self.dir().symlink_metadata(IMPORTED).is_ok()
    }

    /// The attachments that must be there, given those that the journal has.
    pub(crate) fn held_attachments(&self, recorded: Vec<Attachment>) -> Result<Vec<Attachment>> {
        let Ledger { late, released } = self.attachment_ledger()?;
        let is_held = |attachment: &Attachment| {
            attachment
                .path
                .split_once('/')
                .is_none_or(|(folder, _)| !released.iter().any(|released| released == folder))
        };
        // The last one of a path stands, and the journal, which the chain vouches for, must have the last word.
        let all = late.into_iter().flatten().chain(recorded).filter(is_held);
        let by_path: std::collections::BTreeMap<_, _> =
            all.map(|attachment| (attachment.path.clone(), attachment)).collect();
        Ok(by_path.into_values().collect())
    }
}
