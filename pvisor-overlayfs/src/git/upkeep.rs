//! Host changes in a git folder that are only git's upkeep, and so no conflict.

use std::collections::{BTreeMap, HashSet};

use super::{
    Place,
    index::{self, Comparer, Index},
};
use crate::{
    Result,
    contents::{Contents, TEXT_LIMIT},
    history::Base,
    node::{Blob, Node},
    path::Key,
    survey::Item,
    tree::Tree,
};

/// What to do with a change at a path that differs from its base.
pub(crate) enum Verdict {
    /// The host's change is somebody's work.
    Conflict,
    /// Nothing is lost by writing over it.
    Write,
    /// What the host has will do.
    Leave,
    /// This joins both.
    Join(Vec<u8>),
}

pub(crate) fn judge(place: &Place<'_>, item: &Item, host: &mut Tree, contents: &Contents) -> Result<Verdict> {
    let write_if = |harmless| if harmless { Verdict::Write } else { Verdict::Conflict };
    Ok(match place.own_names() {
        // An object's name says what it holds.
        _ if place.is_object() && item.now.is_some() => Verdict::Leave,
        _ if place.is_object() => Verdict::Write,
        _ if place.is_index() => write_if(was_only_refreshed(item, host, contents)?),
        [b"COMMIT_EDITMSG" | b"ORIG_HEAD" | b"FETCH_HEAD" | b"AUTO_MERGE"] => {
            write_if(item.now.as_ref().is_none_or(|now| now.blob().is_some()))
        }
        [b"logs", ..] => join_reflog(item, host, contents)?.map_or(Verdict::Conflict, Verdict::Join),
        [b"refs", ..] => write_if(was_only_packed(place, item, host, contents)?),
        _ => Verdict::Conflict,
    })
}

fn stored(node: Option<&Node>, contents: &Contents) -> Result<Option<Vec<u8>>> {
    Ok(node.and_then(Node::blob).map(|blob| contents.read(blob, TEXT_LIMIT)).transpose()?.flatten())
}

/// The host's file, if it still is what was surveyed.
fn present(item: &Item, host: &mut Tree, limit: u64) -> Result<Option<Vec<u8>>> {
    let surveyed = item.now.as_ref().and_then(Node::blob);
    Ok(host.read(&item.key.path, limit)?.filter(|bytes| surveyed == Some(Blob::of(bytes))))
}

/// `git status` rewrites the index, and leaves its entries alone.
fn was_only_refreshed(item: &Item, host: &mut Tree, contents: &Contents) -> Result<bool> {
    let path = &item.key.path;
    let Some(index) = present(item, host, index::LIMIT)?.and_then(|bytes| Index::parse_at(&bytes, host, path)) else {
        return Ok(false);
    };
    if item.base == Base::Lost {
        // The host's git may have deleted the shared file that the Attempt's split index needs.
        return Ok(index.is_stored && index.shared.is_none());
    }
    Ok(Comparer::default().meaning(item.base.node(), contents, host, path)? == Some(index.meaning))
}

/// `git gc` moves a ref into `packed-refs`, and leaves its value alone.
fn was_only_packed(place: &Place<'_>, item: &Item, host: &mut Tree, contents: &Contents) -> Result<bool> {
    let Some(value) = stored(item.base.node(), contents)?.filter(|_| item.now.is_none()) else { return Ok(false) };
    Ok(packed_on_host(place, host)?.as_deref() == Some(value.trim_ascii()))
}

/// Whether the host has moved a ref that had no file of its own, and has packed it again. Nothing at the
/// ref's own path shows that.
pub(crate) fn moved_while_packed(
    place: &Place<'_>,
    bases: &BTreeMap<Key, Base>,
    host: &mut Tree,
    contents: &Contents,
) -> Result<bool> {
    let Some(base) = place.packed_refs().and_then(|packed| bases.get(&packed)) else { return Ok(false) };
    Ok(packed_value(place, &stored(base.node(), contents)?.unwrap_or_default()) != packed_on_host(place, host)?)
}

fn packed_on_host(place: &Place<'_>, host: &mut Tree) -> Result<Option<Vec<u8>>> {
    let packed = host.read(&place.repository.path.join("packed-refs"), TEXT_LIMIT)?;
    Ok(packed_value(place, &packed.unwrap_or_default()))
}

fn packed_value(place: &Place<'_>, packed: &[u8]) -> Option<Vec<u8>> {
    let ending = [b" ", &place.names.join(&b'/')[..], b"\n"].concat();
    lines(packed).find_map(|line| line.strip_suffix(&ending[..])).map(<[u8]>::to_vec)
}

/// The host's reflog with the Attempt's new lines after it, if those start from the commit at which it ends.
/// Another clone, or one whose reflogs have expired, has other lines and the same commit.
fn join_reflog(item: &Item, host: &mut Tree, contents: &Contents) -> Result<Option<Vec<u8>>> {
    let (Some(ours), Some(theirs)) = (present(item, host, TEXT_LIMIT)?, stored(item.after.as_ref(), contents)?) else {
        return Ok(None);
    };
    let base = stored(item.base.node(), contents)?.unwrap_or_default();
    let known: HashSet<&[u8]> = lines(&base).chain(lines(&ours)).collect();
    let gained: Vec<&[u8]> = lines(&theirs).filter(|line| !known.contains(line)).collect();
    let word = |line, at| <[u8]>::split(line, |&byte| byte == b' ').nth(at);
    let continues = match (gained.first(), lines(&ours).next_back()) {
        (Some(first), Some(last)) => word(first, 0) == word(last, 1),
        (Some(_), None) => true,
        (None, _) => false,
    };
    Ok(continues.then(|| [&ours[..], &gained.concat()].concat()))
}

fn lines(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}
