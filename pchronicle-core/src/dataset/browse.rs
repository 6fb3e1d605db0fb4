//! The usual questions, without SQL.

use bundle::{RunId, Timestamp};
use serde::Serialize;

use super::batch::{self, Row};
use super::error::{Error, Missing, Result};
use super::id::SourceId;
use super::normalize::split_run_key;
use super::sql::{Param, Query};
use super::tables::Tables;
use crate::model::{Relation, Usage};

/// How many bytes of text a [`Hit`] shows on each side of the match.
const CONTEXT: usize = 60;

/// One row of `runs`, but for its JSON columns. `None` means that the Source does not say.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RunInfo {
    /// Names the run in every table and call: its `source_id`, a colon, and its position in the Source.
    pub run_key: String,
    /// The pVisor Run. One Run may give several runs: see [`Tables::main_run`].
    pub run_id: Option<String>,
    /// That Run's Attempt.
    pub attempt_id: Option<String>,
    /// The session, as the Source has it. Runs may share it.
    pub session_id: Option<String>,
    /// The parent, if it is in the Dataset.
    pub parent_run_key: Option<String>,
    /// How it descends from the parent.
    pub parent_relation: Option<Relation>,
    /// The parent's step at which it began.
    pub parent_step: Option<i64>,
    /// The parent's call that started it.
    pub parent_tool_call_id: Option<String>,
    /// The agent.
    pub agent_name: Option<String>,
    /// The agent's model.
    pub model_name: Option<String>,
    /// The name under which tries at one task are grouped.
    pub task_id: Option<String>,
    /// The task as stated, or else the first prompt.
    pub task: Option<String>,
    /// How it ended, such as `succeeded`.
    pub outcome: Option<String>,
    /// Its score.
    pub reward: Option<f64>,
    /// When it began.
    pub started_at: Option<Timestamp>,
    /// When it ended.
    pub finished_at: Option<Timestamp>,
    /// How many steps it has, copied ones included.
    pub step_count: u64,
    /// How many calls those make, without the calls that are only copied context.
    pub tool_call_count: u64,
    /// The columns of tokens and cost, which leave out copied steps and children.
    #[serde(flatten)]
    pub usage: Usage,
}

impl RunInfo {
    pub(crate) fn read(row: Row<'_>) -> Self {
        Self {
            run_key: row.string("run_key").unwrap_or_default(),
            run_id: row.string("run_id"),
            attempt_id: row.string("attempt_id"),
            session_id: row.string("session_id"),
            parent_run_key: row.string("parent_run_key"),
            parent_relation: row.text("parent_relation").and_then(|name| name.parse().ok()),
            parent_step: row.int("parent_step"),
            parent_tool_call_id: row.string("parent_tool_call_id"),
            agent_name: row.string("agent_name"),
            model_name: row.string("model_name"),
            task_id: row.string("task_id"),
            task: row.string("task"),
            outcome: row.string("outcome"),
            reward: row.number("reward"),
            started_at: row.time("started_at"),
            finished_at: row.time("finished_at"),
            step_count: row.count("step_count").unwrap_or_default(),
            tool_call_count: row.count("tool_call_count").unwrap_or_default(),
            usage: row.usage(),
        }
    }

    /// The Source that the run came from.
    pub fn source_id(&self) -> Option<SourceId> {
        SourceId::of_run_key(&self.run_key)
    }
}

/// Which runs [`Tables::runs`] lists. The default is all of them; each condition narrows it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RunFilter {
    conditions: Vec<(&'static str, Param)>,
    roots: bool,
    limit: Option<u64>,
    offset: u64,
}

impl RunFilter {
    /// All runs.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, test: &'static str, value: impl Into<Param>) -> Self {
        self.conditions.push((test, value.into()));
        self
    }

    /// Only the runs of this agent.
    pub fn agent(self, name: &str) -> Self {
        self.with("agent_name =", name)
    }

    /// Only the runs of this model.
    pub fn model(self, name: &str) -> Self {
        self.with("model_name =", name)
    }

    /// Only the runs of this session.
    pub fn session(self, session_id: &str) -> Self {
        self.with("session_id =", session_id)
    }

    /// Only the runs that one pVisor Run gave. It takes a [`RunId`], or the text of one.
    pub fn run_id(self, run_id: impl ToString) -> Self {
        self.with("run_id =", run_id.to_string())
    }

    /// Only the runs with this outcome.
    pub fn outcome(self, outcome: &str) -> Self {
        self.with("outcome =", outcome)
    }

    /// Only the direct children of this run.
    pub fn children_of(self, run_key: &str) -> Self {
        self.with("parent_run_key =", run_key)
    }

    /// Only the runs that started at this time or later.
    pub fn since(self, time: Timestamp) -> Self {
        self.with("started_at >=", time)
    }

    /// Only the runs that started before this time.
    pub fn before(self, time: Timestamp) -> Self {
        self.with("started_at <", time)
    }

    /// Only the runs that have no parent.
    pub fn roots(self) -> Self {
        Self { roots: true, ..self }
    }

    /// At most this many.
    pub fn limit(self, limit: u64) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// Skips this many first.
    pub fn offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }
}

/// A place where [`Tables::search`] found its text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Hit {
    /// The run.
    pub run_key: String,
    /// The step.
    pub step_id: i64,
    /// The tool call, if the text is in one.
    pub call_index: Option<u64>,
    /// The column: `message`, `reasoning`, `arguments` or `result`.
    pub column: String,
    /// The first match, with some text round it.
    pub excerpt: String,
}

/// What a run spent, alone and with all that descends from it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FamilyTotals {
    /// The run's own tokens and cost.
    pub own: Usage,
    /// Those of the run and all its descendants. Copied context counts once.
    pub with_children: Usage,
    /// How many descendants it has: subagents, continuations, forks and replays, at any depth.
    pub descendants: u64,
}

async fn map_rows<T>(query: Query, read: impl Fn(Row<'_>) -> T) -> Result<Vec<T>> {
    Ok(query.collect().await?.iter().flat_map(batch::rows).map(read).collect())
}

impl Tables {
    /// The runs that pass `filter`, latest first. Those with no time come last.
    pub async fn runs(&self, filter: RunFilter) -> Result<Vec<RunInfo>> {
        let mut sql =
            format!("SELECT * FROM runs WHERE {}", if filter.roots { "parent_run_key IS NULL" } else { "true" });
        sql.extend(filter.conditions.iter().zip(1..).map(|((test, _), at)| format!(" AND {test} ${at}")));
        sql.push_str(" ORDER BY started_at DESC NULLS LAST, run_key");
        sql.extend(filter.limit.map(|limit| format!(" LIMIT {}", limit.min(u32::MAX.into()))));
        sql.push_str(&format!(" OFFSET {}", filter.offset.min(u32::MAX.into())));
        let query = filter.conditions.into_iter().fold(self.sql(sql), |query, (_, value)| query.bind(value));
        map_rows(query, RunInfo::read).await
    }

    /// The run that stands for a captured Run: the main conversation of its latest Attempt, which
    /// carries the outcome and the reward. In a Revision, it is the first run that is left of that Attempt.
    pub async fn main_run(&self, run_id: RunId) -> Result<RunInfo> {
        let runs = self.runs(RunFilter::new().with("source_id =", SourceId::of_run(run_id))).await?;
        // Attempt ids sort by time, and an Attempt's main conversation comes before its others.
        let rank = |run: &RunInfo| (run.attempt_id.clone(), std::cmp::Reverse(split_run_key(&run.run_key)));
        runs.into_iter().max_by_key(rank).ok_or_else(|| Error::not_found(Missing::CapturedRun, run_id))
    }

    /// The first `limit` places, in the order of runs and steps, where a message, reasoning, or a
    /// call's arguments or result holds `text`. Case is ignored, and no character is special.
    pub async fn search(&self, text: &str, limit: u32) -> Result<Vec<Hit>> {
        let invalid = |error| Error::invalid("search text", error);
        // Arguments are JSON, where quotes, backslashes and line breaks are escaped.
        let quoted = crate::json::Json::of(text).to_string();
        let spellings = [text, &quoted[1..quoted.len() - 1]].map(regex::escape);
        let patterns = [format!("(?i){}", spellings[0]), format!("(?i){}", spellings.join("|"))];
        let finder = regex::Regex::new(&patterns[1]).map_err(invalid)?;
        let places = [
            ("steps", "CAST(NULL AS BIGINT)", "message", 1),
            ("steps", "CAST(NULL AS BIGINT)", "reasoning", 1),
            ("tool_calls", "call_index", "arguments", 2),
            ("tool_calls", "call_index", "result", 1),
        ];
        let selects = places.map(|(table, call, column, pattern)| {
            format!(
                "SELECT run_key, step_id, {call} AS call_index, '{column}' AS place, {column} AS found \
                 FROM {table} WHERE regexp_like({column}, ${pattern})"
            )
        });
        let sql = format!(
            "{} ORDER BY run_key, step_id, call_index NULLS FIRST, place LIMIT {limit}",
            selects.join(" UNION ALL ")
        );
        let [plain, escaped] = patterns;
        map_rows(self.sql(sql).bind(plain).bind(escaped), |row| {
            let found = row.text("found").unwrap_or_default();
            let at = finder.find(found).map_or(0..0, |at| at.range());
            let (start, end) = (at.start.saturating_sub(CONTEXT), at.end + CONTEXT);
            Hit {
                run_key: row.string("run_key").unwrap_or_default(),
                step_id: row.int("step_id").unwrap_or_default(),
                call_index: row.count("call_index"),
                column: row.string("place").unwrap_or_default(),
                excerpt: found[found.floor_char_boundary(start)..found.ceil_char_boundary(end)].to_owned(),
            }
        })
        .await
    }

    /// A run's tokens and cost, alone and with its children.
    pub async fn totals(&self, run_key: &str) -> Result<FamilyTotals> {
        let sql = "SELECT run_key, parent_run_key, prompt_tokens, completion_tokens, cached_tokens, cost_usd \
                   FROM runs WHERE run_key = $1 OR parent_run_key IS NOT NULL ORDER BY run_key";
        let batches = self.sql(sql).bind(run_key).collect().await?;
        let mut children = std::collections::HashMap::<_, Vec<_>>::new();
        let mut root = None;
        for row in batches.iter().flat_map(batch::rows) {
            match row.text("run_key") == Some(run_key) {
                true => root = Some(row),
                false => children.entry(row.text("parent_run_key")).or_default().push(row),
            }
        }
        let root = root.ok_or_else(|| Error::not_found(Missing::Run, run_key))?;
        let mut totals = FamilyTotals { own: root.usage(), with_children: root.usage(), descendants: 0 };
        let mut parents = vec![root];
        while let Some(parent) = parents.pop() {
            for child in children.remove(&parent.text("run_key")).unwrap_or_default() {
                totals.with_children.add(&child.usage());
                totals.descendants += 1;
                parents.push(child);
            }
        }
        Ok(totals)
    }
}
