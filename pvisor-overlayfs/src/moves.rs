//! Finds the changes that must wait for others, because together they move a file, and half of a move would lose it.
//!
//! A wrong guess here only leaves a change staged. So more counts as a move than review shows as a rename: one onto
//! an existing file, into another root, with something new left in the old place, or with any edit if the name stayed.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    Flag, Result,
    contents::Contents,
    git::Place,
    history::Base,
    node::Node,
    record::Setup,
    renames::{self, FILES, PAIRS, common, identity, lines, similarity, size},
    survey::Item,
};

/// Flags the old place of each file that was moved to a flagged path.
pub(crate) fn flag(setup: &Setup, items: &mut [Item], contents: &Contents) -> Result<()> {
    let left: Vec<bool> = items.iter().map(|item| item.flag.is_some()).collect();
    for (old, new) in stranded(setup, items, contents, &left, |_| true)? {
        (items[old].flag, items[old].moved_to) = (Some(Flag::Moved), Some(new));
    }
    Ok(())
}

/// For each item that would take a moved file away, the item that is `left` out and on which it waits.
///
/// `by_name` says for which old places an equal name is proof enough.
pub(crate) fn stranded(
    setup: &Setup,
    items: &[Item],
    contents: &Contents,
    left: &[bool],
    by_name: impl Fn(usize) -> bool,
) -> Result<BTreeMap<usize, usize>> {
    // Of git's own files, people move only hooks and settings.
    let is_file = |at: usize, node: Option<&Node>| {
        let is_users = |node| Place::of(setup, &items[at].key).is_none_or(|place| place.flag(node).is_some());
        identity(node).is_some()
            && node.is_some_and(is_users)
            && identity(items[at].base.node()) != identity(items[at].after.as_ref())
    };
    let arrives = |&at: &usize| is_file(at, items[at].after.as_ref());
    let mut found = BTreeMap::new();
    let mut come: Vec<usize> = (0..items.len()).filter(|&at| left[at]).filter(arrives).collect();
    if come.is_empty() {
        return Ok(found);
    }
    let mut gone: Vec<usize> = (0..items.len()).filter(|&at| !left[at] && is_file(at, items[at].base.node())).collect();
    let renamed: HashMap<usize, usize> = renames::find(setup, items, contents)?
        .into_iter()
        .filter(|&(new, _)| !left[new])
        .map(|(new, old)| (old, new))
        .collect();
    gone.retain(|old| {
        renamed.get(old).is_none_or(|&new| identity(items[new].after.as_ref()) != identity(items[*old].base.node()))
    });
    // An old place that waits can itself be the new place of another file.
    while !come.is_empty() {
        let mut pairs = equal(items, contents, &gone, &come)?;
        let is_vacated = |old: &usize| !matches!(items[*old].after, Some(Node::File { .. }));
        let open = |pairs: &BTreeMap<usize, usize>| -> Vec<usize> {
            let is_open = |old: &usize| !pairs.contains_key(old) && !renamed.contains_key(old);
            gone.iter().copied().filter(is_vacated).filter(is_open).collect()
        };
        let named: Vec<usize> = open(&pairs).into_iter().filter(|&old| by_name(old)).collect();
        pairs.extend(namesakes(items, &named, &come, &pairs));
        pairs.extend(edited(items, contents, &open(&pairs), &come)?);
        gone.retain(|old| !pairs.contains_key(old));
        come = pairs.keys().copied().filter(arrives).collect();
        for (old, new) in pairs {
            found.insert(old, found.get(&new).copied().unwrap_or(new));
        }
    }
    Ok(found)
}

/// Pairs equal files, unless the old place has merely been edited since it was copied.
fn equal(items: &[Item], contents: &Contents, gone: &[usize], come: &[usize]) -> Result<BTreeMap<usize, usize>> {
    let mut places = HashMap::new();
    for &new in come {
        for name in [Some(items[new].key.path.name()), None] {
            places.entry((identity(items[new].after.as_ref()), name)).or_insert(new);
        }
    }
    let mut pairs = BTreeMap::new();
    for &old in gone {
        let (before, after) = (items[old].base.node(), items[old].after.as_ref());
        let place = |name| places.get(&(identity(before), name));
        let is_empty = before.and_then(Node::blob).is_some_and(|blob| blob.size == 0);
        if let Some(&new) = place(Some(items[old].key.path.name())).or_else(|| place(None).filter(|_| !is_empty)) {
            let (before, after) = (lines(before, contents)?, lines(after, contents)?);
            if after.is_empty() || common(&before, &after) * 2 < size(&before) {
                pairs.insert(old, new);
            }
        }
    }
    Ok(pairs)
}

/// Pairs files by name, unless the name is so common that more such files came than went.
fn namesakes(items: &[Item], gone: &[usize], come: &[usize], known: &BTreeMap<usize, usize>) -> Vec<(usize, usize)> {
    let known: HashSet<&usize> = known.values().collect();
    let added = come.iter().filter(|&new| items[*new].base == Base::Absent && !known.contains(new));
    let mut names: HashMap<_, [Vec<usize>; 2]> = HashMap::new();
    for (side, &at) in gone.iter().map(|old| (0, old)).chain(added.map(|new| (1, new))) {
        names.entry(items[at].key.path.name()).or_default()[side].push(at);
    }
    let groups = names.into_values().filter(|[gone, come]| come.len() <= gone.len());
    groups.flat_map(|[gone, come]| gone.into_iter().zip(come.into_iter().cycle())).collect()
}

/// Pairs each text file with the one that has gained most of its lines, if that now has half of its bytes.
fn edited(items: &[Item], contents: &Contents, gone: &[usize], come: &[usize]) -> Result<Vec<(usize, usize)>> {
    if !(1..=PAIRS).contains(&(gone.len() * come.len())) || gone.len() + come.len() > FILES {
        return Ok(Vec::new());
    }
    let texts = gone.iter().map(|&old| lines(items[old].base.node(), contents)).collect::<Result<Vec<_>>>()?;
    let mut best = vec![None; gone.len()];
    for &new in come {
        let (before, after) = (lines(items[new].base.node(), contents)?, lines(items[new].after.as_ref(), contents)?);
        for (text, best) in texts.iter().zip(&mut best) {
            let shared = common(text, &after);
            if shared * 2 >= size(text) && shared > common(text, &before) {
                *best = (*best).max(Some((shared, similarity(text, &after), new)));
            }
        }
    }
    Ok(gone.iter().zip(best).filter_map(|(&old, best)| Some((old, best?.2))).collect())
}
