//! Line diffs.

use std::{io::Read, ops::Range};

use imara_diff::{Algorithm, Diff, InternedInput};

use super::{Lines, Sources, outline::Row};
use crate::{
    Result,
    contents::{self, TEXT_LIMIT},
    error::During,
    node::Node,
    survey::Item,
};

const CONTEXT: u32 = 3;

/// The two sides of a change.
pub(super) enum Texts {
    Text {
        old: Vec<u8>,
        new: Vec<u8>,
    },
    Binary,
    /// Neither side is a file, or one is too large or not to be had.
    None,
}

/// Changed lines with their context.
pub(super) struct Hunk<'a> {
    pub(super) old: Range<u32>,
    pub(super) new: Range<u32>,
    /// Each with its sign, and with its line break if it has one.
    pub(super) lines: Vec<(char, &'a [u8])>,
}

impl Hunk<'_> {
    pub(super) fn header(&self) -> String {
        let span = |lines: &Range<u32>| format!("{},{}", lines.start + u32::from(!lines.is_empty()), lines.len());
        format!("@@ -{} +{} @@", span(&self.old), span(&self.new))
    }
}

impl Texts {
    pub(super) fn of(row: &Row<'_>, sources: &mut Sources<'_>) -> Result<Self> {
        let sides = [(row.old(), row.old().before()), (row.item, row.item.after.as_ref())];
        if sides.iter().all(|(_, node)| node.and_then(Node::blob).is_none()) {
            return Ok(Self::None);
        }
        let [old, new] = sides.map(|(item, node)| side(item, node, sources));
        Ok(match (old?, new?) {
            (Self::Text { new: old, .. }, Self::Text { new, .. }) => Self::Text { old, new },
            (Self::Binary, _) | (_, Self::Binary) => Self::Binary,
            _ => Self::None,
        })
    }

    pub(super) fn lines(&self) -> Option<Lines> {
        let Self::Text { old, new } = self else { return None };
        if old.is_empty() || new.is_empty() {
            let count = |text: &[u8]| text.split_inclusive(|&byte| byte == b'\n').count();
            return Some(Lines { added: count(new), removed: count(old) });
        }
        let diff = Diff::compute(Algorithm::Myers, &InternedInput::new(&old[..], &new[..]));
        Some(Lines { added: diff.count_additions() as usize, removed: diff.count_removals() as usize })
    }
}

/// One side, as the `new` of a [`Texts`]. Whatever is no file counts as empty.
fn side(item: &Item, node: Option<&Node>, sources: &mut Sources<'_>) -> Result<Texts> {
    let text = |new| Texts::Text { old: Vec::new(), new };
    let Some(blob) = node.and_then(Node::blob) else { return Ok(text(Vec::new())) };
    if blob.sparse {
        return Ok(Texts::Binary);
    }
    if let Some(bytes) = sources.read(&item.key, node, TEXT_LIMIT)? {
        return Ok(if contents::is_text(&bytes) { text(bytes) } else { Texts::Binary });
    }
    let mut head = Vec::new();
    if let Some(reader) = sources.stream(item, blob)? {
        reader.take(8000).read_to_end(&mut head).during("reading", || sources.stage.setup.shown(&item.key))?;
    }
    Ok(if contents::is_text(&head) { Texts::None } else { Texts::Binary })
}

pub(super) fn hunks<'a>(old: &'a [u8], new: &'a [u8]) -> Vec<Hunk<'a>> {
    let input = InternedInput::new(old, new);
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_lines(&input);
    let old_lines = |sign, lines: Range<u32>| {
        lines.map(move |at| (sign, at)).map(|(sign, at)| (sign, input.interner[input.before[at as usize]]))
    };
    let changes: Vec<_> = diff.hunks().collect();
    let near = |one: &imara_diff::Hunk, next: &imara_diff::Hunk| next.before.start - one.before.end <= 2 * CONTEXT;
    let hunk = |run: &[imara_diff::Hunk]| {
        let (first, last) = (&run[0], &run[run.len() - 1]);
        let (lead, trail) =
            (first.before.start.min(CONTEXT), (input.before.len() as u32 - last.before.end).min(CONTEXT));
        let (mut lines, mut at) = (Vec::new(), first.before.start - lead);
        for change in run {
            lines.extend(old_lines(' ', at..change.before.start).chain(old_lines('-', change.before.clone())));
            lines.extend(change.after.clone().map(|at| ('+', input.interner[input.after[at as usize]])));
            at = change.before.end;
        }
        lines.extend(old_lines(' ', at..at + trail));
        Hunk {
            old: first.before.start - lead..at + trail,
            new: first.after.start - lead..last.after.end + trail,
            lines,
        }
    };
    changes.chunk_by(near).map(hunk).collect()
}

/// A line without its line break, with escapes.
pub(super) fn printable(line: &[u8]) -> String {
    crate::printable::line(line.strip_suffix(b"\n").unwrap_or(line))
}
