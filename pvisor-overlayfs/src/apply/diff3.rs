//! Joins two edits of one text, line by line.

use std::ops::Range;

use imara_diff::{Algorithm, Diff, InternedInput};

/// One side's text, and how it differs from the base.
struct Side<'a> {
    lines: Vec<&'a [u8]>,
    /// The changes that are still to come, the last first.
    hunks: Vec<imara_diff::Hunk>,
    /// The line of the base, and this side's, after the last change that was taken.
    passed: (u32, u32),
}

impl<'a> Side<'a> {
    fn new(base: &[u8], text: &'a [u8]) -> Self {
        let input = InternedInput::new(base, text);
        let mut diff = Diff::compute(Algorithm::Myers, &input);
        diff.postprocess_no_heuristic(&input);
        let mut hunks: Vec<_> = diff.hunks().collect();
        hunks.reverse();
        Self { lines: lines(text), hunks, passed: (0, 0) }
    }

    /// Where a line of the base stands in this side, if no change lies between it and the last that was taken.
    fn place(&self, line: u32) -> usize {
        (self.passed.1 + (line - self.passed.0)) as usize
    }

    /// Takes the next change if it touches `region`, which grows to hold it.
    fn take(&mut self, region: &mut Range<u32>) -> bool {
        let Some(hunk) = self.hunks.pop_if(|hunk| hunk.before.start <= region.end) else { return false };
        region.end = region.end.max(hunk.before.end);
        self.passed = (hunk.before.end, hunk.after.end);
        true
    }
}

fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}

/// The base with both sides' changes, or `None` if they change the same or adjacent lines in different ways.
pub(super) fn join(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    let mut sides = [ours, theirs].map(|text| Side::new(base, text));
    let (base, mut joined, mut done) = (lines(base), Vec::new(), 0);
    while let Some(start) = sides.iter().filter_map(|side| Some(side.hunks.last()?.before.start)).min() {
        let (starts, mut region) = (sides.each_ref().map(|side| side.place(start)), start..start);
        while sides.iter_mut().any(|side| side.take(&mut region)) {}
        let [ours, theirs] = [0, 1].map(|at| &sides[at].lines[starts[at]..sides[at].place(region.end)]);
        joined.extend(&base[done..start as usize]);
        done = region.end as usize;
        joined.extend(pick(&base[start as usize..done], ours, theirs)?);
    }
    joined.extend(&base[done..]);
    Some(<[&[u8]]>::concat(&joined))
}

/// Takes the side that changed, if only one did.
pub(super) fn pick<T: PartialEq>(base: T, ours: T, theirs: T) -> Option<T> {
    if ours == base || ours == theirs { Some(theirs) } else { (theirs == base).then_some(ours) }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_text_whose_every_line_changed_merges_with_an_edit_elsewhere() {
        let text = |title: &str, indent: &str| {
            let keys = (0..100_000).map(|key| format!("{indent}\"k{key}\": {key},\n\n"));
            format!("{title}\n{{\n{}}}", keys.collect::<String>()).into_bytes()
        };
        assert!(join(&text("a", " "), &text("A", " "), &text("a", "\t")) == Some(text("A", "\t")));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// The lines differ from each other, so there is only one way to align them.
        #[test]
        fn it_agrees_with_another_merge(edits in prop::collection::vec([0..14u8, 0..14u8], 0..10)) {
            let side = |side: Option<usize>| -> Vec<u8> {
                let line = |(at, edit): (usize, &[u8; 2])| match side.map(|side| edit[side]) {
                    Some(0) => String::new(),
                    Some(1) => format!("{at}\n{at} more\n"),
                    Some(kind @ 2..4) => format!("{at} as {kind}\n"),
                    _ => format!("{at}\n"),
                };
                edits.iter().enumerate().map(line).collect::<String>().into()
            };
            let [base, ours, theirs] = [None, Some(0), Some(1)].map(side);
            prop_assert_eq!(join(&base, &ours, &theirs), diffy::merge_bytes(&base, &ours, &theirs).ok());
        }
    }
}
