//! Finds the replies that a piece of a split log shares with the whole log or with another piece.
//!
//! A piece may lack the ids that the log's first lines give. Its replies are known by their times instead. The first may
//! have lost its beginning, and so its time: it is known by what it shares with a reply that was under way just then.

use std::collections::{BTreeSet, HashMap};

use super::{ModelCalls, Reply};

/// How many replies that share a time or a key are compared with one, so that time stays linear.
const CANDIDATES: usize = 64;

struct Logged<'a> {
    log: usize,
    calls: &'a ModelCalls,
    reply: &'a Reply,
    /// When the reply began, as far as any log shows.
    began: i64,
    /// Until when its lines may have been written.
    until: i64,
}

impl Logged<'_> {
    fn is_billed(&self) -> bool {
        self.reply.2[2].is_some()
    }

    /// What even the end of a reply has: its token counts or, without them, a call.
    fn key(&self) -> Option<u64> {
        self.reply.2[2].or(self.reply.2[1])
    }

    /// Whether nothing tells the two apart. The end of a reply need not have its first call.
    fn may_be(&self, other: &Self) -> bool {
        let agree = |kind: usize| self.reply.2[kind].zip(other.reply.2[kind]).is_none_or(|(a, b)| a == b);
        let is_same_session = self.calls.scopes.iter().zip(&other.calls.scopes).all(|(a, b)| a == b);
        let is_cut = self.reply.1 != other.reply.1;
        is_same_session && agree(0) && agree(2) && (is_cut || (agree(1) && self.log != other.log))
    }
}

/// Changes the logs' copied steps so that each reply of a piece counts once, and where it has its tokens.
pub(super) fn mark_pieces(logs: &mut [(&ModelCalls, &mut Vec<i64>)]) {
    if !logs.iter().any(|(calls, _)| calls.is_piece) {
        return;
    }
    let mut all = Vec::new();
    for (log, (calls, _)) in logs.iter().enumerate() {
        for (at, reply) in calls.replies.iter().enumerate() {
            let next = calls.replies.get(at + 1).map(|next| next.1).filter(|next| *next >= reply.1);
            let until = next.unwrap_or(reply.1.saturating_add(super::LONGEST_REPLY));
            all.push(Logged { log, calls, reply, began: reply.1, until });
        }
    }
    all.sort_by_key(|it| it.began);
    date_cut_replies(&mut all);
    all.sort_by_key(|it| (it.began, it.calls.is_piece, !it.is_billed(), it.reply.1));

    let mut copied: Vec<BTreeSet<i64>> = logs.iter().map(|(_, copied)| copied.iter().copied().collect()).collect();
    for alike in all.chunk_by(|a, b| a.began == b.began) {
        for (at, ours) in alike.iter().enumerate().filter(|(_, it)| it.calls.is_piece) {
            let counts = |other: &&Logged<'_>| !copied[other.log].contains(&other.reply.0) && ours.may_be(other);
            // What an identity has made a copy may be the only one with the tokens.
            let others = if copied[ours.log].contains(&ours.reply.0) { alike } else { &alike[..at] };
            let Some(theirs) = others.iter().take(CANDIDATES).find(counts) else { continue };
            let copy = if theirs.is_billed() || !ours.is_billed() {
                ours
            } else if theirs.reply.2[1].is_none() || theirs.reply.2[1] == ours.reply.2[1] {
                copied[ours.log].remove(&ours.reply.0);
                theirs
            } else {
                continue;
            };
            copied[copy.log].insert(copy.reply.0);
            if theirs.reply.3.len() >= ours.reply.3.len() {
                copied[ours.log].extend(&ours.reply.3);
            }
        }
    }
    logs.iter_mut().zip(copied).for_each(|((_, steps), copied)| **steps = copied.into_iter().collect());
}

/// Gives the first reply of each piece the time of the reply that it is the end of. `all` is in the order of time.
fn date_cut_replies(all: &mut [Logged<'_>]) {
    let mut by_key = HashMap::<u64, Vec<usize>>::new();
    for at in 0..all.len() {
        let ours = &all[at];
        if ours.calls.is_piece && ours.calls.replies[0].0 == ours.reply.0 {
            let earlier = ours.key().and_then(|key| by_key.get(&key)).into_iter().flatten().rev().take(CANDIDATES);
            let whole = earlier.map(|&other| &all[other]).find(|other| ours.began <= other.until && ours.may_be(other));
            all[at].began = whole.unwrap_or(ours).began;
        }
        all[at].reply.2[1..].iter().flatten().for_each(|key| by_key.entry(*key).or_default().push(at));
    }
}
