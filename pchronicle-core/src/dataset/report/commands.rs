//! How tool calls ended, by the commands that an ingested Bundle records for them. The model APIs,
//! and so captured events, seldom say.

use std::collections::HashMap;

use super::each_row;
use crate::dataset::error::Result;
use crate::dataset::progress::Meter;
use crate::dataset::tables::Tables;

/// Whether a call failed, and how long it took.
#[derive(Clone, Copy, Default)]
pub(super) struct Ending {
    pub(super) failed: Option<bool>,
    pub(super) millis: Option<f64>,
}

impl Ending {
    /// What the trajectory says, and where it is silent, what the commands do.
    pub(super) fn or(self, commands: Option<Self>) -> Self {
        let commands = commands.unwrap_or_default();
        let millis = self.millis.filter(|millis| millis.is_finite() && *millis >= 0.0);
        Self { failed: self.failed.or(commands.failed), millis: millis.or(commands.millis) }
    }
}

/// By Attempt and call id. An id that several calls of an Attempt share has no ending.
pub(super) struct Commands(HashMap<(String, String), Ending>);

impl Commands {
    /// Those of one Attempt, or of all.
    pub(super) fn read(tables: &Tables, attempt: Option<&str>, meter: &Meter) -> Result<Self> {
        let query = |select: &str, rest: &str| match attempt {
            Some(attempt) => tables.sql(format!("{select} WHERE attempt_id = $1 {rest}")).bind(attempt),
            None => tables.sql(format!("{select} WHERE attempt_id IS NOT NULL {rest}")),
        };
        let commands = query(
            "SELECT attempt_id, tool_call_id, sum(json_get_int(detail, 'duration_ms')) AS millis, \
             bool_or(state <> 'performed' OR json_get_int(detail, 'exit_code') <> 0 \
                     OR nullif(json_get_int(detail, 'signal') IS NOT NULL, false)) AS failed, \
             count(*) = count(json_get_int(detail, 'exit_code')) AS all_exited FROM effects",
            "AND dimension = 'process' AND action = 'execute' AND tool_call_id IS NOT NULL GROUP BY 1, 2",
        );
        let mut endings = HashMap::new();
        each_row(commands, meter, |row| {
            let failed = row.flag("failed").or(row.flag("all_exited").filter(|exited| *exited).map(|_| false));
            let ending = Ending { failed, millis: row.count("millis").map(|millis| millis as f64) };
            endings.extend(row.string("attempt_id").zip(row.string("tool_call_id")).map(|key| (key, ending)));
        })?;
        if !endings.is_empty() {
            let shared = query("SELECT attempt_id, tool_call_id FROM tool_calls", "GROUP BY 1, 2 HAVING count(*) > 1");
            each_row(shared, meter, |row| {
                row.string("attempt_id").zip(row.string("tool_call_id")).and_then(|key| endings.remove(&key));
            })?;
        }
        Ok(Self(endings))
    }

    pub(super) fn get(&self, attempt: Option<&str>, call: &str) -> Option<Ending> {
        self.0.get(&(attempt?.to_owned(), call.to_owned())).copied()
    }
}
