//! The Effects of a page's runs, by the call that caused them.

use std::collections::{BTreeMap, HashMap};

use crate::dataset::batch::Row;
use crate::dataset::browse::RunInfo;
use crate::dataset::error::Result;
use crate::dataset::progress::Meter;
use crate::dataset::report::cell::Cell;
use crate::dataset::report::each_row;
use crate::dataset::report::page::{counted, one_line};
use crate::dataset::revision::redact::Mask;
use crate::dataset::tables::Tables;
use crate::json::Json;
use crate::model::Trajectory;

/// How many Effects one list shows. An install can change tens of thousands of files.
const SHOWN: usize = 200;

pub(super) struct Effect {
    pub(super) action: String,
    pub(super) target: String,
    pub(super) state: String,
    pub(super) tone: &'static str,
    pub(super) detail: String,
}

impl Effect {
    fn read(row: Row<'_>, mask: &mut Mask) -> Self {
        let text = |column| row.text(column).unwrap_or_default();
        let detail = Json::decode(text("detail"));
        let tree = detail.tree();
        let [from, code, connection] = tree.root().pick(["from", "exit_code", "connection"]);
        let [sent, received, times] =
            connection.pick(["bytes_sent", "bytes_received", "count"]).map(|count| count.as_i64()?.try_into().ok());
        let traffic = sent.zip(received).filter(|traffic| *traffic != (0, 0));
        let details = [
            from.as_str().map(|from| format!("from {from}")),
            code.as_i64().map(|code| format!("exit code {code}")),
            connection.get("rule").as_str().map(str::to_owned),
            times.filter(|times| *times > 1).map(|times| counted(times, "time")),
            traffic.map(|(sent, received)| {
                format!("{} bytes sent, {} received", Cell::Count(sent), Cell::Count(received))
            }),
        ];
        Self {
            action: one_line(text("action"), 40),
            target: one_line(&mask.masked(text("target")), 400),
            state: one_line(text("state"), 40),
            tone: match text("state") {
                "denied" | "failed" => "bad",
                "applied" => "good",
                "staged" => "note",
                _ => "plain",
            },
            detail: one_line(&mask.masked(&details.into_iter().flatten().collect::<Vec<_>>().join("; ")), 400),
        }
    }
}

fn cut(mut effects: Vec<Effect>) -> Vec<Effect> {
    if effects.len() > SHOWN {
        let detail =
            format!("And {}, which the effects table has.", counted((effects.len() - SHOWN) as u64, "more Effect"));
        let (action, target, state) = Default::default();
        effects.truncate(SHOWN);
        effects.push(Effect { action, target, state, tone: "plain", detail });
    }
    effects
}

/// One Attempt's Effects, by call id. Those whose call is not known, or shares its id with another, are under none.
type ByCall = BTreeMap<Option<String>, Vec<Effect>>;

#[derive(Default)]
pub(super) struct Effects {
    attempts: HashMap<String, ByCall>,
    /// The Attempt of the page's own run.
    root: Option<String>,
}

/// The Attempt that a run was captured from. A file's `attempt_id` is something else.
fn attempt(trajectory: &Trajectory) -> Option<&str> {
    trajectory.run.run_id.as_ref().and(trajectory.run.attempt_id.as_deref())
}

impl Effects {
    pub(super) fn read(
        tables: &Tables,
        runs: &[(Trajectory, RunInfo)],
        mask: &mut Mask,
        meter: &Meter,
    ) -> Result<Self> {
        let root = runs.first().and_then(|(trajectory, _)| attempt(trajectory)).map(str::to_owned);
        let mut attempts = HashMap::new();
        for id in runs.iter().filter_map(|(trajectory, _)| attempt(trajectory)) {
            if attempts.contains_key(id) {
                continue;
            }
            let sql = "SELECT e.*, c.tool_call_id AS call FROM effects e LEFT JOIN \
                (SELECT tool_call_id FROM tool_calls WHERE attempt_id = $1 GROUP BY 1 HAVING count(*) = 1) c \
                ON c.tool_call_id = e.tool_call_id WHERE attempt_id = $1 AND dimension <> 'model' \
                ORDER BY dimension <> 'process', dimension DESC, target, action";
            let mut own = ByCall::new();
            each_row(tables.sql(sql).bind(id), meter, |row| {
                own.entry(row.string("call")).or_default().push(Effect::read(row, mask))
            })?;
            attempts.insert(id.to_owned(), own);
        }
        Ok(Self { attempts, root })
    }

    pub(super) fn has_any(&self) -> bool {
        self.attempts.values().any(|attempt| !attempt.is_empty())
    }

    pub(super) fn take(&mut self, trajectory: &Trajectory, call: &str) -> Vec<Effect> {
        let own = attempt(trajectory).and_then(|id| self.attempts.get_mut(id));
        cut(own.and_then(|own| own.get_mut(&Some(call.to_owned()))).map(std::mem::take).unwrap_or_default())
    }

    /// The Effects of no known call, in the Attempt of the page's run, if that run is the Attempt's main one.
    pub(super) fn rest(mut self, is_main: bool) -> Vec<Effect> {
        let own = self.root.filter(|_| is_main).and_then(|id| self.attempts.remove(&id));
        cut(own.and_then(|mut own| own.remove(&None)).unwrap_or_default())
    }
}
