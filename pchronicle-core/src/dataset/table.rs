//! The tables, and their columns.

use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use serde::{Deserialize, Serialize};

/// A table that is stored as Parquet. [`schema`](crate::schema) has the columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Table {
    /// One row for each file, Bundle and captured Run.
    Sources,
    /// What went wrong, or was repaired, in reading them.
    Diagnostics,
    /// One row for each run.
    Runs,
    /// One row for each step.
    Steps,
    /// One row for each tool call, with its result.
    ToolCalls,
    /// The canonical events of captured Runs.
    Events,
    /// The Effects of ingested Bundles.
    Effects,
    /// The pinned bytes of each Source, in chunks. SQL does not show it.
    #[doc(hidden)]
    Originals,
    /// The hashes by which each run of a file is known again. SQL does not show it.
    Fingerprints,
    /// The rows of `runs` that are copies of other runs. SQL does not show it.
    RunCopies,
    /// The steps of those copies. SQL does not show it.
    StepCopies,
    /// Their tool calls. SQL does not show it.
    ToolCallCopies,
}

/// What a column holds, which decides its type and how it is encoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Text with few distinct values.
    Name,
    /// Text that seldom repeats.
    Text,
    Bytes,
    Count,
    Number,
    Flag,
    Time,
}

impl Kind {
    fn data_type(self) -> DataType {
        match self {
            Name | Text => DataType::Utf8View,
            Bytes => DataType::BinaryView,
            Count => DataType::Int64,
            Number => DataType::Float64,
            Flag => DataType::Boolean,
            Time => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        }
    }
}

use Kind::{Bytes, Count, Flag, Name, Number, Text, Time};

pub(crate) type Columns = &'static [(&'static str, Kind)];

// A column whose name starts with `_` is bookkeeping, and so is a `source_id` at the end. SQL does
// not show them: the extra `source_id`s would make the usual joins ambiguous.
#[rustfmt::skip]
mod columns {
    use super::*;

    pub(super) const SOURCES: Columns = &[
        ("source_id", Text), ("path", Text), ("format", Name), ("digest", Text), ("bytes", Count),
        ("status", Name), ("reason", Text), ("source_run_id", Text),
        ("_reader", Name), ("_version", Text), ("_projected", Count), ("_arrived", Count),
    ];
    pub(super) const DIAGNOSTICS: Columns = &[
        ("source_id", Name), ("line", Count), ("byte_offset", Count), ("severity", Name), ("message", Text),
    ];
    pub(super) const RUNS: Columns = &[
        ("run_key", Text), ("source_id", Text), ("run_id", Text), ("session_id", Text),
        ("parent_run_key", Text), ("parent_relation", Name), ("parent_step", Count),
        ("agent_name", Name), ("model_name", Name), ("task", Text), ("outcome", Name), ("reward", Number),
        ("started_at", Time), ("finished_at", Time), ("step_count", Count),
        ("prompt_tokens", Count), ("completion_tokens", Count), ("cached_tokens", Count), ("cost_usd", Number),
        ("evidence", Name), ("extra", Text),
        ("task_id", Name), ("tool_call_count", Count), ("parent_tool_call_id", Text), ("attempt_id", Text),
        ("_links", Text), ("_copied", Text),
    ];
    pub(super) const STEPS: Columns = &[
        ("run_key", Name), ("step_id", Count), ("source", Name), ("timestamp", Time), ("model_name", Name),
        ("message", Text), ("reasoning", Text),
        ("prompt_tokens", Count), ("completion_tokens", Count), ("cached_tokens", Count), ("cost_usd", Number),
        ("is_copied", Flag), ("extra", Text), ("source_id", Name),
    ];
    pub(super) const TOOL_CALLS: Columns = &[
        ("run_key", Name), ("step_id", Count), ("call_index", Count), ("tool_call_id", Text),
        ("function_name", Name), ("arguments", Text), ("result", Text), ("is_error", Flag),
        ("duration_ms", Number), ("attempt_id", Name), ("call_extra", Text), ("source_id", Name),
    ];
    pub(super) const EVENTS: Columns = &[
        ("run_id", Name), ("attempt_id", Name), ("seq", Count), ("timestamp", Time), ("kind", Name),
        ("payload", Text), ("source_id", Name),
        ("_nanos", Count), ("_digest", Text), ("_terminal", Flag),
    ];
    pub(super) const EFFECTS: Columns = &[
        ("run_id", Name), ("attempt_id", Name), ("tool_call_id", Name), ("dimension", Name), ("action", Name),
        ("target", Text), ("state", Name), ("command", Text), ("detail", Text), ("source_id", Name),
    ];
    pub(super) const ORIGINALS: Columns = &[
        ("source_id", Name), ("byte_offset", Count), ("chunk", Bytes),
    ];
    pub(super) const FINGERPRINTS: Columns = &[
        ("source_id", Text), ("position", Count), ("reader", Name), ("fingerprint", Text),
    ];
    /// Not stored as Parquet: it is made from the Revisions' records.
    pub(crate) const REVISIONS: Columns = &[
        ("revision_id", Text), ("parents", Text), ("snapshot_id", Text), ("kind", Name), ("recipe", Text),
        ("created_at", Time), ("run_count", Count), ("changes", Text),
    ];
    /// Made likewise, from the files of labels.
    pub(crate) const LABELS: Columns = &[
        ("run_key", Text), ("seq", Count), ("author", Name), ("created_at", Time), ("verdict", Name),
        ("score", Number), ("tags", Text), ("note", Text), ("output", Text), ("run_digest", Text),
    ];
}

pub(crate) use columns::{LABELS, REVISIONS};

pub(crate) fn schema_of(columns: &[(&str, Kind)]) -> SchemaRef {
    let field = |(name, kind): &(&str, Kind)| Field::new(*name, kind.data_type(), true);
    Arc::new(Schema::new(columns.iter().map(field).collect::<Vec<_>>()))
}

impl Table {
    pub(crate) const ALL: [Self; 12] = [
        Self::Sources,
        Self::Diagnostics,
        Self::Runs,
        Self::Steps,
        Self::ToolCalls,
        Self::Events,
        Self::Effects,
        Self::Originals,
        Self::Fingerprints,
        Self::RunCopies,
        Self::StepCopies,
        Self::ToolCallCopies,
    ];

    /// The tables that SQL shows, beside `revisions` and `labels`.
    pub(crate) fn public() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|table| *table < Self::Originals)
    }

    /// The table's name in SQL and in a commit.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sources => "sources",
            Self::Diagnostics => "diagnostics",
            Self::Runs => "runs",
            Self::Steps => "steps",
            Self::ToolCalls => "tool_calls",
            Self::Events => "events",
            Self::Effects => "effects",
            Self::Originals => "originals",
            Self::Fingerprints => "fingerprints",
            Self::RunCopies => "run_copies",
            Self::StepCopies => "step_copies",
            Self::ToolCallCopies => "tool_call_copies",
        }
    }

    pub(crate) fn columns(self) -> Columns {
        match self {
            Self::Sources => columns::SOURCES,
            Self::Diagnostics => columns::DIAGNOSTICS,
            Self::Runs | Self::RunCopies => columns::RUNS,
            Self::Steps | Self::StepCopies => columns::STEPS,
            Self::ToolCalls | Self::ToolCallCopies => columns::TOOL_CALLS,
            Self::Events => columns::EVENTS,
            Self::Effects => columns::EFFECTS,
            Self::Originals => columns::ORIGINALS,
            Self::Fingerprints => columns::FINGERPRINTS,
        }
    }

    /// The columns that SQL shows.
    pub(crate) fn sql_schema(self) -> SchemaRef {
        static SCHEMAS: LazyLock<[SchemaRef; Table::ALL.len()]> = LazyLock::new(|| {
            Table::ALL.map(|table| {
                let columns = table.columns();
                let is_shown = |(at, (name, _)): &(usize, &(&str, Kind))| {
                    !name.starts_with('_') && (*name != "source_id" || *at < 2)
                };
                schema_of(&columns[..columns.iter().enumerate().take_while(is_shown).count()])
            })
        });
        Arc::clone(&SCHEMAS[self as usize])
    }

    /// How many rows to decode at once, given how large they can be.
    pub(crate) fn batch_rows(self) -> usize {
        match self {
            Self::Originals => 8,
            Self::Events => 128,
            _ => 2048,
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
