//! The review as one HTML page, with no script and nothing to load.

use std::io::Write;

use askama::Template;

use super::{
    Review,
    diff::{self, Texts},
    text,
};
use crate::{Error, Result, Stage, printable};

/// Beyond these, a page gets slow, and the patch is the better tool.
const LINES_PER_FILE: usize = 2_000;
const LINES_PER_PAGE: usize = 40_000;
const LINE_LENGTH: usize = 2_000;
/// A longer diff starts out closed.
const OPEN_LINES: usize = 300;

#[derive(Template)]
#[template(path = "review.html")]
struct Page<'a> {
    review: &'a Review,
    title: String,
    headline: String,
    facts: Vec<(&'static str, String)>,
    files: Vec<File>,
    connections: Vec<Connection>,
    external: Vec<External>,
    evidence: Vec<Claim>,
}

struct File {
    title: String,
    kind: String,
    counts: Option<super::Lines>,
    details: Vec<String>,
    warnings: Vec<String>,
    lines: Vec<Line>,
    omitted: usize,
    open: bool,
}

struct Line {
    class: &'static str,
    old: String,
    new: String,
    text: String,
}

struct Connection {
    address: String,
    allowed: bool,
    rule: String,
    count: u64,
    traffic: String,
    origin: String,
}

struct External {
    state: String,
    cells: [String; 3],
}

struct Claim {
    dimension: String,
    level: String,
    mechanism: String,
    notes: Vec<String>,
}

impl Stage {
    /// Writes the review as a self-contained HTML page: diffs, flags, connections, external actions and Evidence.
    ///
    /// It shows up to 2,000 lines of each diff and 40,000 in all, and says where it leaves some out.
    /// It needs the feature `html`.
    ///
    /// # Errors
    /// [`Error::Write`] if `out` fails, and those of [`review`](Self::review).
    pub fn write_html(&self, mut out: impl Write) -> Result<()> {
        self.look(|outline, ignored, sources| {
            let review = self.summarize(outline, ignored, sources)?;
            let (mut files, mut budget) = (Vec::new(), LINES_PER_PAGE);
            for (row, change) in outline.rows.iter().zip(&review.changes) {
                let warnings = change.warnings();
                let room = if warnings.is_empty() { budget.min(LINES_PER_FILE) } else { LINES_PER_FILE };
                let (lines, omitted) = lines(&Texts::of(row, sources)?, room);
                budget = budget.saturating_sub(lines.len());
                files.push(File {
                    title: change.title(),
                    kind: change.kind.to_string(),
                    counts: change.lines.filter(|lines| lines.added + lines.removed > 0),
                    details: change.details().into_iter().chain(change.attribution()).collect(),
                    open: !warnings.is_empty() || (lines.len() <= OPEN_LINES && budget > LINES_PER_PAGE - 5_000),
                    warnings,
                    lines,
                    omitted,
                });
            }
            let page = self.page(&review, files).render().map_err(std::io::Error::other);
            page.and_then(|page| out.write_all(page.as_bytes())).and_then(|()| out.flush()).map_err(Error::write)
        })
    }

    fn page<'a>(&self, review: &'a Review, files: Vec<File>) -> Page<'a> {
        let manifest = self.bundle.manifest();
        let shown = |text: &Option<String>| text.as_deref().map(printable::text);
        let backend = review.backend.map(|backend| match shown(&review.backend_reason) {
            Some(reason) => format!("{backend}, because {reason}"),
            None => backend.to_string(),
        });
        let facts = [
            ("Workspace", Some(printable::path(&review.workspace))),
            ("Agent", shown(&manifest.identity.agent)),
            ("Outcome", Some(review.ending())),
            ("Started", Some(format!("{:.19} UTC", manifest.started_at.to_string()))),
            (
                "Took",
                manifest
                    .finished_at
                    .duration_since(manifest.started_at)
                    .map(|took| format!("{:.1} s", took.as_secs_f64())),
            ),
            ("Stage", backend),
            ("Run", Some(manifest.run_id.to_string())),
            ("Parent", manifest.identity.parent.as_ref().map(|parent| parent.run_id.to_string())),
        ];
        let connections = self.connections.iter().filter_map(|effect| {
            let connection = effect.connection.as_ref()?;
            Some(Connection {
                address: text::address(connection),
                allowed: connection.allowed,
                rule: printable::text(&connection.rule),
                count: connection.count,
                traffic: match effect.state {
                    bundle::EffectState::Unknown => "unknown".to_owned(),
                    _ => format!("{} / {}", text::size(connection.bytes_sent), text::size(connection.bytes_received)),
                },
                origin: shown(&effect.tool_call_id).or(shown(&effect.command)).unwrap_or_default(),
            })
        });
        let external = self
            .external
            .iter()
            .map(|effect| External { state: effect.state.to_string(), cells: text::external(effect) });
        let evidence = manifest.evidence.iter().map(|(dimension, claim)| Claim {
            dimension: dimension.to_string().replace('_', " "),
            level: claim.level.to_string(),
            mechanism: printable::text(&claim.mechanism),
            notes: claim.notes.iter().map(printable::text).collect(),
        });
        Page {
            review,
            title: shown(&manifest.identity.task).unwrap_or_else(|| "Review of a Run".to_owned()),
            headline: review.headline(),
            facts: facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
            files,
            connections: connections.collect(),
            external: external.collect(),
            evidence: evidence.collect(),
        }
    }
}

/// The first `room` lines of a diff, and how many more it has.
fn lines(texts: &Texts, room: usize) -> (Vec<Line>, usize) {
    let Texts::Text { old, new } = texts else { return (Vec::new(), 0) };
    let (mut lines, mut omitted) = (Vec::new(), 0);
    for hunk in diff::hunks(old, new) {
        if lines.len() < room {
            lines.push(Line { class: "hunk", old: String::new(), new: String::new(), text: hunk.header() });
        }
        let shown = hunk.lines.len().min(room.saturating_sub(lines.len()));
        omitted += hunk.lines.len() - shown;
        let (mut old, mut new) = (hunk.old.start + 1.., hunk.new.start + 1..);
        for &(sign, line) in &hunk.lines[..shown] {
            let number = |numbers: &mut std::ops::RangeFrom<u32>, absent: char| {
                if sign == absent { String::new() } else { numbers.next().unwrap_or_default().to_string() }
            };
            let mut text = format!("{sign}{}", diff::printable(&line[..line.len().min(LINE_LENGTH)]));
            if line.len() > LINE_LENGTH {
                text += &format!(" … and {} more", text::size((line.len() - LINE_LENGTH) as u64));
            }
            let class = match sign {
                '+' => "add",
                '-' => "remove",
                _ => "same",
            };
            lines.push(Line { class, old: number(&mut old, '+'), new: number(&mut new, '-'), text });
        }
    }
    (lines, omitted)
}
