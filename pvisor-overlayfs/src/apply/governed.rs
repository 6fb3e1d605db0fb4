//! Putting an apply to the Run's gate.

use std::path::Path;

use bundle::Digest;
use pvisor_core::governance::{Action, Gate, Governor};

use super::{Applied, batch::Batch, plan::is_implied};
use crate::{Error, Result, Selection, Stage, git::Place, node::Node, record::Setup};

/// What a batch would do, unless that is nothing. It is the same for as long as the batch would do the same.
pub(super) fn action(setup: &Setup, workspace: &Path, batch: &Batch) -> Result<Option<Action>> {
    if batch.moves.is_empty() {
        return Ok(None);
    }
    let named = batch.moves.iter().enumerate().filter(|(at, _)| !is_implied(batch, *at));
    let mut paths: Vec<_> = named
        .map(|(_, one)| match Place::of(setup, &one.key).filter(Place::is_object) {
            Some(place) => setup.shown(&place.repository.join("objects")),
            None => setup.shown(&one.key),
        })
        .collect();
    paths.dedup();
    let links = batch.moves.iter().filter(|one| matches!(one.to, Some(Node::Link { .. })));
    let links: Vec<_> = links.map(|one| setup.shown(&one.key)).collect();
    // Each plan gives the files fresh times.
    let timeless = |node: &Option<Node>| match node {
        Some(Node::File { blob, mode, .. }) => Some(Node::File { blob: *blob, mode: *mode, mtime: 0 }),
        other => other.clone(),
    };
    let moves: Vec<_> = batch.moves.iter().map(|one| (&one.key, timeless(&one.from), timeless(&one.to))).collect();
    let changes = serde_json::to_vec(&(&batch.roots, moves)).map_err(|cause| Error::damaged(workspace, cause))?;
    Ok(Some(Action::apply(workspace, &paths, &links, Digest::of(&changes))))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|cause| std::panic::resume_unwind(cause.into_panic()))
}

impl Stage {
    pub(super) fn gate(&self) -> Result<Gate> {
        Gate::from_bundle(&self.bundle).map_err(|cause| match cause {
            pvisor_core::Error::Bundle(cause) => cause.into(),
            other => Error::damaged(self.bundle.path(), other),
        })
    }

    /// [`apply`](Self::apply), once the Run's rules and this governor have allowed it.
    ///
    /// Unlike the other methods, it does not block, and it needs a Tokio runtime. If the future is dropped while the
    /// batch is being written, that goes on to its end.
    ///
    /// Nothing is locked while an approver decides. An approval holds for these very paths and contents, so
    /// if the batch has changed by then, as a merge can, the governor is asked again.
    pub async fn apply_governed(&self, selection: Selection, governor: impl Governor) -> Result<Applied> {
        let stage = self.clone();
        let (gate, mut allowed) = (blocking(move || stage.gate()).await?.governor(governor), None);
        loop {
            let (stage, selection) = (self.clone(), selection.clone());
            let is_allowed = move |action: Action| if allowed.as_ref() == Some(&action) { Ok(()) } else { Err(action) };
            match blocking(move || stage.apply_if(&selection, Some(is_allowed))).await? {
                Ok(applied) => return Ok(applied),
                Err(action) => {
                    gate.check(action.clone()).await?;
                    allowed = Some(action);
                }
            }
        }
    }
}
