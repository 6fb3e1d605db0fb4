use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::input::Position;
use super::original::Keeping;
use super::{Diagnostic, Place, ReadError, ReadErrorKind, ReadOptions, Severity};
use crate::json::{Node, path_step};
use crate::model::{Run, Speaker, Step, Summary, Trajectory, answers_to};

/// About what a reader keeps for a run that it has not ended.
const OPEN_RUN_BYTES: usize = 4 << 10;
/// No model has a longer name, and each step gets a copy.
const LONGEST_MODEL_NAME: usize = 1 << 10;

/// What a reader hands out, piece by piece.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Item {
    /// The next steps of a run, final as they are. Pieces of several runs may alternate.
    #[non_exhaustive]
    Steps {
        /// The run's [`index`](Run::index).
        run: usize,
        /// The steps, in order.
        steps: Vec<Step>,
    },
    /// A run, once, after the last of its steps.
    Run(Box<Run>),
    /// The runs since the last such item belong together, and none is still open.
    EndOfGroup,
    /// A repair, a doubt, or a record that was left out.
    Diagnostic(Diagnostic),
}

/// Where a [`SourceFormat`](super::SourceFormat) puts what it reads, and what it has to say.
///
/// Take each run from [`new_run`](Self::new_run), then:
///
/// | The Source has | Call |
/// |---|---|
/// | Whole runs in each record | [`document`](Self::document) for each record, then [`end_group`](Self::end_group) |
/// | Runs spread over records | [`steps`](Self::steps) as they come and then [`end_run`](Self::end_run), or [`trajectory`](Self::trajectory) for both at once |
/// | The same, and the format has a writer | Also [`keep`](Self::keep) for each record |
///
/// A value of the current record is reported with [`info`](Self::info), [`warn`](Self::warn) or
/// [`error`](Self::error), which find its line and JSON path. Anything else goes to [`report_line`](Self::report_line).
pub struct Output<'a> {
    pub(super) name: Arc<str>,
    pub(super) format: &'static str,
    options: &'a ReadOptions,
    sink: &'a mut dyn FnMut(Item) -> ControlFlow<()>,
    stopped: bool,
    /// The current record: its start, its place, and the address of its text.
    record: (Position, Place, usize),
    next_index: usize,
    open: BTreeMap<usize, Summary>,
    group_is_open: bool,
    /// What the reader says that it holds, in bytes.
    held: usize,
    pub(super) keeping: Option<Keeping>,
    pub(super) runs: u64,
    /// By severity.
    pub(super) counts: [u64; 3],
    pub(super) first_error: Option<Diagnostic>,
}

impl<'a> Output<'a> {
    pub(super) fn new(
        name: Arc<str>,
        options: &'a ReadOptions,
        sink: &'a mut dyn FnMut(Item) -> ControlFlow<()>,
    ) -> Self {
        Self {
            name,
            format: "",
            options,
            sink,
            stopped: false,
            record: (Position::START, Place::Root, 0),
            next_index: 0,
            open: BTreeMap::new(),
            group_is_open: false,
            held: 0,
            keeping: None,
            runs: 0,
            counts: [0; 3],
            first_error: None,
        }
    }

    /// The Source's name: its path or URL, as the caller gave it.
    pub fn source_name(&self) -> &str {
        &self.name
    }

    /// Whether the caller wants [what only a writer needs](ReadOptions::lossless).
    pub fn is_lossless(&self) -> bool {
        self.options.lossless
    }

    /// Whether the runs may yet be written in this format, so that their records are worth keeping.
    #[doc(hidden)]
    pub fn may_be_written_as(&self, format: &str) -> bool {
        self.is_lossless() && self.options.target.as_ref().is_none_or(|target| target == format)
    }

    /// A new run, with the next [`index`](Run::index).
    pub fn new_run(&mut self) -> Run {
        self.next_index += 1;
        self.hold(OPEN_RUN_BYTES);
        Run { index: self.next_index - 1, format: Some(self.format.to_owned()), ..Run::default() }
    }

    /// Says that the reader keeps this many more bytes in memory, until it [releases](Self::release) them.
    /// Past the [limit](super::ReadLimits::record_bytes), asking for the next record refuses the Source.
    pub fn hold(&mut self, bytes: usize) {
        self.held = self.held.saturating_add(bytes);
    }

    /// Takes back what was [held](Self::hold).
    pub fn release(&mut self, bytes: usize) {
        self.held = self.held.saturating_sub(bytes);
    }

    /// Hands out the next steps of a run. If all their ids are 0, they are numbered by position.
    /// An agent step that names no model gets the run's. So does one that spells it with or without a route or a date,
    /// and its own spelling goes to `stated_model_name` in its `extra`.
    pub fn steps(&mut self, run: &Run, mut steps: Vec<Step>) {
        let summary = self.open.entry(run.index).or_default();
        let unnumbered = steps.iter().all(|step| step.step_id == 0);
        let model = run.agent.model_name.as_ref().filter(|name| name.len() <= LONGEST_MODEL_NAME);
        for step in &mut steps {
            if unnumbered {
                step.step_id = summary.steps() as i64 + 1;
            }
            if step.source == Speaker::Agent
                && let Some(model) = model
                && step.model_name.as_ref().is_none_or(|own| own != model && answers_to(own, model))
            {
                let own = step.model_name.replace(model.clone());
                step.extra.keep_some("stated_model_name", own);
            }
            summary.add(step);
        }
        if !steps.is_empty() {
            self.send(Item::Steps { run: run.index, steps });
        }
    }

    /// Ends a run, filling in its totals, and its times, model and task where they are unset.
    pub fn end_run(&mut self, mut run: Run) {
        self.open.remove(&run.index).unwrap_or_default().apply(&mut run);
        if let Some(keeping) = &mut self.keeping {
            run.original = keeping.share();
        }
        self.release(OPEN_RUN_BYTES);
        self.runs += 1;
        self.group_is_open = true;
        self.send(Item::Run(Box::new(run)));
    }

    /// Hands out a whole run.
    pub fn trajectory(&mut self, trajectory: Trajectory) {
        self.steps(&trajectory.run, trajectory.steps);
        self.end_run(trajectory.run);
    }

    /// Says that no later run belongs in one document with those so far, so that a converter need not
    /// hold them. Ignored while a run is open, and once records are [kept](Self::keep).
    pub fn end_group(&mut self) {
        if self.open.is_empty() && self.keeping.is_none() && std::mem::take(&mut self.group_is_open) {
            self.send(Item::EndOfGroup);
        }
    }

    /// Reports an unusual spelling that was understood.
    pub fn info(&mut self, at: Node<'_>, message: impl Display) {
        self.report_node(Severity::Info, at, None, message);
    }

    /// Reports a value of the current record that was repaired, or that made no sense.
    pub fn warn(&mut self, at: Node<'_>, message: impl Display) {
        self.report_node(Severity::Warning, at, None, message);
    }

    /// Reports a value of the current record that was left out, or that breaks a strict rule.
    pub fn error(&mut self, at: Node<'_>, message: impl Display) {
        self.report_node(Severity::Error, at, None, message);
    }

    /// Reports that an object of the current record lacks a key.
    #[doc(hidden)]
    pub fn missing(&mut self, severity: Severity, object: Node<'_>, key: &str, message: impl Display) {
        self.report_node(severity, object, Some(key), message);
    }

    /// Reports on a line: that of an earlier record, or by default the current one.
    pub fn report_line(&mut self, severity: Severity, line: Option<u64>, message: impl Display) {
        if self.admit(severity) {
            let start = self.record.0;
            let (line, byte_offset) = (line.or(Some(start.line)), line.is_none().then_some(start.offset));
            self.emit(Diagnostic { line, byte_offset, ..self.diagnostic(severity, None, message) });
        }
    }

    /// An error at the current record, for `read` to return when the Source as a whole cannot be read.
    pub fn refuse(&self, kind: ReadErrorKind) -> ReadError {
        let Position { line, offset } = self.record.0;
        ReadError { line: Some(line), byte_offset: Some(offset), ..ReadError::new(&self.name, kind) }
    }

    fn report_node(&mut self, severity: Severity, node: Node<'_>, key: Option<&str>, message: impl Display) {
        // A node of JSON that was decoded from a string has no place in the record.
        match node.offset().filter(|_| node.record_text().as_ptr().addr() == self.record.2) {
            Some(offset) if self.admit(severity) => {
                let mut diagnostic = self.located(severity, node, offset, message);
                diagnostic.path = diagnostic.path.map(|path| path + &key.map(path_step).unwrap_or_default());
                self.emit(diagnostic);
            }
            Some(_) => {}
            None => self.report(severity, Some(self.record.0), message),
        }
    }

    pub(super) fn report_offset(&mut self, severity: Severity, record: Node<'_>, offset: usize, message: &str) {
        if self.admit(severity) {
            self.emit(self.located(severity, record, offset, message));
        }
    }

    pub(super) fn report(&mut self, severity: Severity, at: Option<Position>, message: impl Display) {
        if self.admit(severity) {
            self.emit(self.diagnostic(severity, at, message));
        }
    }

    fn located(&self, severity: Severity, node: Node<'_>, offset: usize, message: impl Display) -> Diagnostic {
        let (start, place, _) = self.record;
        let root = match place {
            Place::Item { index, .. } => format!("$[{index}]"),
            Place::Wrapped { key, index } => format!("${}[{index}]", path_step(key)),
            _ => "$".to_owned(),
        };
        let at = start.after(&node.record_text().as_bytes()[..offset]);
        Diagnostic { path: Some(root + &node.path_to(offset)), ..self.diagnostic(severity, Some(at), message) }
    }

    fn diagnostic(&self, severity: Severity, at: Option<Position>, message: impl Display) -> Diagnostic {
        let (line, byte_offset) = (at.map(|at| at.line), at.map(|at| at.offset));
        Diagnostic { line, byte_offset, ..Diagnostic::new(self.name.clone(), severity, message.to_string()) }
    }

    fn admit(&mut self, severity: Severity) -> bool {
        self.counts[severity as usize] += 1;
        self.counts[severity as usize] <= self.options.limits.diagnostics
    }

    fn emit(&mut self, diagnostic: Diagnostic) {
        if diagnostic.severity == Severity::Error && self.first_error.is_none() {
            self.first_error = Some(diagnostic.clone());
        }
        self.send(Item::Diagnostic(diagnostic));
    }

    fn send(&mut self, item: Item) {
        self.stopped = self.stopped || (self.sink)(item).is_break();
    }

    pub(super) fn enter(&mut self, start: Position, place: Place, text: &str) {
        self.record = (start, place, text.as_ptr().addr());
    }

    pub(super) fn check(&self) -> Result<(), ReadErrorKind> {
        let limit = self.options.limits.held_bytes;
        match self.stopped {
            true => Err(ReadErrorKind::Stopped),
            false if self.held > limit => {
                Err(ReadErrorKind::Limit { what: "bytes held for runs that have not ended", limit: limit as u64 })
            }
            false => Ok(()),
        }
    }

    /// Ends what the format left open, and accounts for the diagnostics beyond the limit.
    pub(super) fn close(&mut self) {
        while let Some(&index) = self.open.keys().next() {
            self.report(Severity::Error, None, format!("the `{}` reader did not end run {index}", self.format));
            self.end_run(Run { index, format: Some(self.format.to_owned()), ..Run::default() });
        }
        if let Some(keeping) = self.keeping.take() {
            keeping.seal();
        }
        self.held = 0;
        self.end_group();
        for severity in [Severity::Info, Severity::Warning, Severity::Error] {
            let rest = self.counts[severity as usize].saturating_sub(self.options.limits.diagnostics);
            if rest > 0 {
                let message =
                    format!("{rest} more of this severity are not listed; raise `ReadLimits::diagnostics` to see them");
                self.emit(self.diagnostic(severity, None, message));
            }
        }
    }
}
