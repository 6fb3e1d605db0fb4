//! Decides which runs are copies of which, from their fingerprints alone.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use crate::dataset::fingerprint::{Fingerprint, Proof};
use crate::dataset::id::SourceId;

/// How many runs that share a hash with a run are compared with it, so that time stays linear. The fullest come first.
const CANDIDATES: usize = 64;

/// A run, and where it lies.
pub(super) struct Held<'a> {
    pub(super) print: &'a Fingerprint,
    pub(super) source: SourceId,
    pub(super) index: usize,
    pub(super) path: &'a str,
    pub(super) arrived: u64,
}

/// For each run, the position of the one that counts for it: the fullest of its copies, and of equal ones the first
/// to arrive. That is its own position unless it is a copy.
pub(super) fn originals(runs: &[Held<'_>]) -> Vec<usize> {
    let mut originals: Vec<_> = (0..runs.len()).collect();
    let (anonymous, known) = (0..runs.len()).partition(|&at| runs[at].print.proof == Proof::None);
    match_known(runs, known, &mut originals);
    match_anonymous(runs, anonymous, &mut originals);
    originals
}

/// A run with ids or times is the same run wherever it stands.
fn match_known(runs: &[Held<'_>], mut order: Vec<usize>, originals: &mut [usize]) {
    let mut namesakes = HashMap::<u64, usize>::new();
    order.iter().for_each(|&at| *namesakes.entry(runs[at].print.name).or_default() += 1);
    order.retain(|&at| namesakes[&runs[at].print.name] > 1);
    order.sort_by_key(|&at| (Reverse(runs[at].print.extent()), runs[at].arrived, runs[at].path, runs[at].index));
    let end = |print: &Fingerprint| (print.name, print.lasting_marks().last().copied());
    let mut passing: HashMap<_, Vec<usize>> = order.iter().map(|&at| (end(runs[at].print), Vec::new())).collect();
    let mut equal = HashMap::new();
    for at in order {
        let run = &runs[at];
        let fuller = || {
            // Without times, records of one file that extend each other may be separate calls.
            let is_apart = |other: &Held<'_>| run.print.proof > Proof::RunId || other.source != run.source;
            let mut others = passing.get(&end(run.print))?.iter().copied();
            others.find(|&other| is_apart(&runs[other]) && run.print.is_part_of(runs[other].print))
        };
        originals[at] = *equal.entry(run.print.digest).or_insert_with(|| fuller().unwrap_or(at));
        for mark in run.print.marks.iter().copied().map(Some).chain([None]).filter(|_| originals[at] == at) {
            if let Some(others) = passing.get_mut(&(run.print.name, mark)).filter(|it| it.len() < CANDIDATES) {
                others.push(at);
            }
        }
    }
}

/// Equal runs that have nothing but text may be separate tries. They are copies only if their files show it: the later
/// one has nothing new, or has all of the earlier one, or took its place, or one begins as the other ends.
fn match_anonymous(runs: &[Held<'_>], mut order: Vec<usize>, originals: &mut [usize]) {
    order.sort_unstable_by_key(|&at| (runs[at].source, runs[at].index));
    let mut files: Vec<_> = order.chunk_by(|&a, &b| runs[a].source == runs[b].source).collect();
    files.sort_by_key(|file| (runs[file[0]].arrived, Reverse(file.len()), runs[file[0]].path));
    let (mut counted, mut sizes) = (HashMap::<_, Vec<usize>>::new(), HashMap::<SourceId, usize>::new());
    let digests = |file: &[usize]| file.iter().map(|&at| runs[at].print.digest).collect::<Vec<_>>();
    let contents: HashMap<_, _> = files.iter().map(|file| (runs[file[0]].source, digests(file))).collect();
    for file in files {
        let mut alike = HashMap::<_, Vec<usize>>::new();
        file.iter().for_each(|&at| alike.entry(runs[at].print.digest).or_default().push(at));
        let earlier =
            |digest, ours: &[usize]| counted.get(digest).into_iter().flatten().copied().take(ours.len() + CANDIDATES);
        let has_nothing_new = alike.iter().all(|(digest, ours)| earlier(digest, ours).count() >= ours.len());
        let mut shared = HashMap::<SourceId, usize>::new();
        for other in alike.iter().flat_map(|(digest, ours)| earlier(digest, ours)) {
            *shared.entry(runs[other].source).or_default() += 1;
        }
        let own = &contents[&runs[file[0]].source];
        let overlaps = |id| runs_into(&contents[id], own) || runs_into(own, &contents[id]);
        let included = shared.iter().filter(|(id, count)| sizes[*id] == **count || (**count > 1 && overlaps(*id)));
        let included: HashSet<_> = included.map(|it| it.0).collect();
        let is_copied =
            |other: &Held<'_>| has_nothing_new || included.contains(&other.source) || other.path == runs[file[0]].path;
        for (digest, ours) in &alike {
            let theirs = earlier(digest, ours).filter(|&other| is_copied(&runs[other]));
            ours.iter().zip(theirs).for_each(|(&at, other)| originals[at] = other);
        }
        for &at in file.iter().filter(|&&at| originals[at] == at) {
            counted.entry(runs[at].print.digest).or_default().push(at);
            *sizes.entry(runs[at].source).or_default() += 1;
        }
    }
}

/// Whether `second` begins with the runs that end `first`, as two windows on one log do. A single run, or one that is
/// only repeated, may be there by chance.
fn runs_into(first: &[(u64, u64)], second: &[(u64, u64)]) -> bool {
    let starts = (first.len().saturating_sub(second.len())..first.len()).filter(|&at| first[at] == second[0]);
    let mut ends = starts.take(CANDIDATES).map(|at| &first[at..]);
    ends.any(|end| second.starts_with(end) && end.iter().any(|run| *run != end[0]))
}
