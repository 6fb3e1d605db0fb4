//! Decides which tool call, or which model turn, the file changes between two checkpoints belong to.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use super::background::{Background, Moment, ProcessActivity};

/// What is known of the cause of a file change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attribution {
    /// The tool call that made it.
    pub tool_call_id: Option<String>,
    /// The model turn during which it was made: the number of the reply, from 1.
    pub turn: Option<u64>,
}

/// The [`Attribution`] of each file that changed since the last checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributions {
    /// For each path that is not in [`by_path`](#structfield.by_path).
    pub default: Attribution,
    /// By a path as a tool call spelt it: absolute, or from the workspace.
    pub by_path: BTreeMap<PathBuf, Attribution>,
}

impl Attributions {
    /// Gives every change to this call.
    pub fn of_call(tool_call_id: Option<&str>) -> Self {
        let default = Attribution { tool_call_id: tool_call_id.map(str::to_owned), turn: None };
        Self { default, by_path: BTreeMap::new() }
    }
}

/// A model's reply that an agent may be acting on, as a [`ModelDriver`](super::ModelDriver) reports it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Turn {
    /// The number of the reply, once it is complete.
    pub number: Option<u64>,
    /// The numbers of the turns that started its subagent, from the outermost.
    pub ancestors: Vec<u64>,
    /// Whether it went to a program inside the boundary, and not to the host.
    pub is_inside: bool,
    /// Whether tool calls have begun to arrive, and are not yet in [`calls`](#structfield.calls).
    pub is_streaming: bool,
    /// Its tool calls, but for those that only wait for a subagent.
    pub calls: Vec<TurnCall>,
    /// Whether the agent has come back from it. It then counts up to the next checkpoint.
    pub is_over: bool,
}

/// One tool call of a [`Turn`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TurnCall {
    /// Its id.
    pub id: Option<String>,
    /// The files that its arguments say it writes.
    pub writes: Vec<PathBuf>,
}

impl TurnCall {
    /// The call with these fields.
    pub fn new(id: Option<String>, writes: Vec<PathBuf>) -> Self {
        Self { id, writes }
    }
}

impl Turn {
    fn is_working(&self) -> bool {
        self.is_streaming || !self.calls.is_empty()
    }

    /// It names a call only if no other ran beside it.
    fn attribution(&self) -> Attribution {
        let tool_call_id = if let [only] = &self.calls[..] { only.id.clone() } else { None };
        Attribution { tool_call_id, turn: self.number }
    }
}

/// The tool calls with which the host has tagged some commands and file tools.
#[derive(Debug, Default)]
enum Writers {
    #[default]
    Nobody,
    One(String),
    Unknown,
}

impl Writers {
    fn add(&mut self, tool_call_id: Option<&str>) {
        *self = match (&*self, tool_call_id) {
            (Self::Nobody, Some(call)) => Self::One(call.to_owned()),
            (Self::One(only), Some(call)) if only == call => return,
            _ => Self::Unknown,
        };
    }
}

/// All that may have changed files since the last checkpoint.
#[derive(Debug, Default)]
pub(super) struct Suspects {
    /// Every command and file tool, and those among them that began since the checkpoint.
    writers: Writers,
    newcomers: Writers,
    /// By their driver's key.
    pub(super) turns: BTreeMap<u64, Turn>,
    background: Background,
    /// Something from before the checkpoint may have written as well.
    is_disturbed: bool,
    /// A checkpoint was missed, so the changes may be of any earlier turn.
    is_behind: bool,
}

impl Suspects {
    pub(super) fn enter(&mut self, tool_call_id: Option<&str>) {
        self.writers.add(tool_call_id);
        self.newcomers.add(tool_call_id);
    }

    /// Notes a command or a file tool that goes on past a checkpoint. Only a command's processes can be watched.
    pub(super) fn carry(&mut self, tool_call_id: Option<&str>, is_command: bool) {
        self.writers.add(tool_call_id);
        self.is_disturbed |= !is_command;
    }

    /// The changes of a checkpoint that failed go into the next one, which must not credit them to another call.
    pub(super) fn restore(&mut self, lost: &Attributions) {
        self.enter(lost.default.tool_call_id.as_deref());
        self.is_behind = true;
    }

    pub(super) fn observe(&mut self, processes: Option<&[ProcessActivity]>, commands: usize, is_request: bool) {
        let turns: BTreeSet<_> = self.turns.iter().filter(|(_, turn)| turn.is_working()).map(|(key, _)| *key).collect();
        self.is_disturbed |= self.background.observe(processes, &Moment { commands, turns, is_request });
    }

    /// Whether changes wait for a checkpoint that would be credited to nobody once this call has begun.
    pub(super) fn has_other_writer(&self, tool_call_id: Option<&str>, is_idle: bool) -> bool {
        match if is_idle { &self.writers } else { &self.newcomers } {
            Writers::Nobody => false,
            Writers::One(call) => Some(call.as_str()) != tool_call_id,
            Writers::Unknown => tool_call_id.is_some(),
        }
    }

    /// Whether no tool call that a model asked for is still running.
    pub(super) fn is_at_rest(&self) -> bool {
        self.turns.values().all(|turn| turn.is_over || !turn.is_working())
    }

    /// Gives the verdict, and starts afresh with the turns that go on.
    pub(super) fn take(&mut self) -> Attributions {
        let mut attributions = self.attribute();
        if self.is_behind && !matches!(self.writers, Writers::One(_)) {
            attributions.default = Attribution::default();
        }
        self.turns.retain(|_, turn| !turn.is_over);
        (self.writers, self.newcomers, self.is_disturbed, self.is_behind) = Default::default();
        attributions
    }

    fn attribute(&self) -> Attributions {
        let (inside, outside): (Vec<_>, Vec<_>) = self.turns.values().partition(|turn| turn.is_inside);
        match (&self.writers, &self.newcomers) {
            (Writers::One(call), _) => self.tagged(call, true),
            (_, Writers::Nobody) if !inside.is_empty() => among(inside, !self.is_disturbed),
            _ if !inside.is_empty() => among(inside, false),
            (_, Writers::One(call)) => self.tagged(call, !self.is_disturbed),
            // The host may have run commands of its own beside the model's.
            _ => Attributions {
                default: Attribution { tool_call_id: None, ..among(outside, false).default },
                by_path: BTreeMap::new(),
            },
        }
    }

    fn tagged(&self, id: &str, is_alone: bool) -> Attributions {
        let mut calls = self.turns.values().rev().flat_map(|turn| turn.calls.iter().map(move |call| (turn, call)));
        let asked = calls.find(|(_, call)| call.id.as_deref() == Some(id));
        let own = Attribution { tool_call_id: Some(id.to_owned()), turn: asked.and_then(|(turn, _)| turn.number) };
        let writes = asked.iter().filter(|_| !is_alone).flat_map(|(_, call)| &call.writes);
        let by_path = writes.map(|path| (path.clone(), own.clone())).collect();
        Attributions { default: Attribution { tool_call_id: own.tool_call_id.filter(|_| is_alone), ..own }, by_path }
    }
}

/// `is_alone` says that nothing but these turns can have written.
fn among(mut turns: Vec<&Turn>, is_alone: bool) -> Attributions {
    if turns.iter().any(|turn| turn.is_working()) {
        turns.retain(|turn| turn.is_working());
    }
    if let (&[only], true) = (&turns[..], is_alone) {
        return Attributions { default: only.attribution(), by_path: BTreeMap::new() };
    }
    let default = Attribution { tool_call_id: None, turn: common_turn(&turns) };
    let mut by_path = BTreeMap::new();
    for turn in turns {
        let writes: BTreeSet<&Path> = turn.calls.iter().flat_map(|call| &call.writes).map(PathBuf::as_path).collect();
        for path in writes {
            by_path
                .entry(path.to_owned())
                .and_modify(|both| *both = default.clone())
                .or_insert_with(|| turn.attribution());
        }
    }
    Attributions { default, by_path }
}

/// The innermost turn that is, or has started, all of these.
fn common_turn(turns: &[&Turn]) -> Option<u64> {
    let lines =
        turns.iter().map(|turn| turn.ancestors.iter().copied().map(Some).chain([turn.number]).collect::<Vec<_>>());
    let common = lines.reduce(|one, other| {
        one.into_iter().zip(other).map_while(|(one, other)| (one == other).then_some(one)).collect()
    });
    common?.into_iter().flatten().last()
}
