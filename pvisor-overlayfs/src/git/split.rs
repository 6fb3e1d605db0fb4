//! Puts a split index together: its own entries replace, delete and add to those of a shared file.

use super::index::Meaning;

/// The set bits of one of git's compressed bitmaps, all of which must lie below `limit`.
fn bits(rest: &mut &[u8], limit: usize) -> Option<Vec<usize>> {
    let count = u32::from_be_bytes(rest.split_off(..8)?[4..].try_into().ok()?) as usize;
    let mut words = rest.split_off(..count.checked_mul(8)?)?.as_chunks().0.iter().map(|word| u64::from_be_bytes(*word));
    rest.split_off(..4)?;
    let (mut set, mut at) = (Vec::new(), 0usize);
    // A marker has a bit, how many words are full of it, and how many words follow as they are.
    while let Some(marker) = words.next() {
        let end = at.checked_add(64 * (marker >> 1) as u32 as usize).filter(|&end| end < limit + 64)?;
        set.extend(if marker & 1 == 1 { at..end } else { 0..0 });
        at = end;
        for word in words.by_ref().take((marker >> 33) as usize) {
            set.extend((0..64).filter(|bit| word >> bit & 1 == 1).map(|bit| at + bit).take_while(|&bit| bit <= limit));
            at += 64;
        }
    }
    set.last().is_none_or(|&last| last < limit).then_some(set)
}

/// All entries in order. `bitmaps` says which shared ones are deleted, and then which are replaced by the first `own`.
pub(super) fn join(mut shared: Vec<Meaning>, own: &[Meaning], mut bitmaps: &[u8]) -> Option<Vec<Meaning>> {
    let (deleted, replaced) = (bits(&mut bitmaps, shared.len())?, bits(&mut bitmaps, shared.len())?);
    let (replacements, added) = own.split_at_checked(replaced.len())?;
    for (at, entry) in replaced.into_iter().zip(replacements) {
        shared[at].rest.clone_from(&entry.rest);
    }
    let kept = shared.into_iter().enumerate().filter(|(at, _)| deleted.binary_search(at).is_err());
    let mut entries: Vec<_> = kept.map(|(_, entry)| entry).chain(added.iter().cloned()).collect();
    entries.sort_unstable();
    Some(entries)
}
