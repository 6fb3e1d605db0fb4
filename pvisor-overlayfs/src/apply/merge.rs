//! Three-way merges of one file.

use super::diff3::{self, pick};
use crate::{
    ConflictKind, Result, Stage,
    contents::{self, TEXT_LIMIT},
    git::Place,
    node::{Blob, Node},
    survey::Item,
    tree::Tree,
};

/// The outcome of a merge.
pub(crate) struct Merged {
    pub(crate) node: Node,
    /// Its contents, unless they are those of one side.
    pub(crate) text: Option<Vec<u8>>,
}

/// Merges a conflicting change with the host's file, or says which conflict remains.
pub(crate) fn merge(stage: &Stage, item: &Item, host: &mut Tree) -> Result<Result<Merged, ConflictKind>> {
    let conflict = item.conflict.unwrap_or(ConflictKind::Modified);
    let file = |node: Option<&Node>| node.and_then(Node::blob).zip(node.and_then(Node::mode));
    let (Some(base), Some(ours), Some(theirs)) =
        (file(item.base.node()), file(item.now.as_ref()), file(item.after.as_ref()))
    else {
        return Ok(Err(conflict));
    };
    // Git's own files are not text to be merged, even where they look it. Its config is.
    let is_gits = Place::of(&stage.setup, &item.key).is_some() && item.flag.is_none();
    let Some(mode) = pick(base.1, ours.1, theirs.1).filter(|_| !is_gits) else { return Ok(Err(conflict)) };
    let merged = |blob, text| Ok(Merged { node: Node::File { blob, mode, mtime: i64::MAX }, text });
    if let Some(blob) = pick(base.0, ours.0, theirs.0) {
        return Ok(merged(blob, None));
    }
    let sides = [
        stage.contents.read(base.0, TEXT_LIMIT)?,
        host.read(&item.key.path, TEXT_LIMIT)?.filter(|bytes| Blob::of(bytes) == ours.0),
        stage.contents.read(theirs.0, TEXT_LIMIT)?,
    ];
    let [Some(base), Some(ours), Some(theirs)] = sides.map(|side| side.filter(|bytes| contents::is_text(bytes))) else {
        return Ok(Err(conflict));
    };
    Ok(diff3::join(&base, &ours, &theirs)
        .map_or(Err(ConflictKind::Overlapping), |text| merged(Blob::of(&text), Some(text))))
}
