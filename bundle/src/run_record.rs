//! The Run record, where the Attempts of one Run agree on its single result.
//!
//! It is one file with a hard link in each Attempt's Bundle, so it outlives any of them. It is empty
//! until a result is appended, under its lock.

use std::io::{Read, Write};

use serde::{Deserialize, Serialize};

use crate::{
    AttemptId, Outcome, Result,
    error::During,
    layout::{Layout, RUN_RECORD, versioned_line},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decision {
    pub(crate) attempt_id: AttemptId,
    pub(crate) outcome: Outcome,
}

pub(crate) fn create(layout: &Layout) -> Result<()> {
    layout.dir.create(RUN_RECORD).map(drop).during("creating", layout.at(RUN_RECORD))
}

pub(crate) fn share(earlier: &Layout, retry: &Layout) -> Result<()> {
    earlier
        .dir
        .hard_link(RUN_RECORD, &retry.dir, RUN_RECORD)
        .during("linking the Run record (the Attempts of a Run must be on one filesystem) as", retry.at(RUN_RECORD))
}

pub(crate) fn read(layout: &Layout) -> Result<Option<Decision>> {
    parse(layout, &layout.read(RUN_RECORD)?)
}

/// Makes `proposal` the Run's result unless it has one, and returns the result that stands.
pub(crate) fn decide(layout: &Layout, proposal: Decision) -> Result<Decision> {
    let file = layout.append(RUN_RECORD)?;
    file.lock().during("locking", layout.at(RUN_RECORD))?;
    let decided = parse(layout, &file).and_then(|standing| match standing {
        Some(standing) => Ok(standing),
        None => versioned_line(&proposal)
            .and_then(|line| {
                file.set_len(0)?;
                (&file).write_all(&line)?;
                file.sync_all()
            })
            .map(|()| proposal)
            .during("writing", layout.at(RUN_RECORD)),
    });
    let _ = file.unlock();
    decided
}

fn parse(layout: &Layout, mut file: &std::fs::File) -> Result<Option<Decision>> {
    let mut line = Vec::new();
    file.read_to_end(&mut line).during("reading", layout.at(RUN_RECORD))?;
    // Without its line break, a result was never reported to anyone.
    if line.ends_with(b"\n") { layout.parse(RUN_RECORD, &line).map(Some) } else { Ok(None) }
}
