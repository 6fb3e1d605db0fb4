//! Grouping failed calls, and flagging the groups that recur.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use bundle::Timestamp;
use serde::Serialize;

use super::gather::Period;
use super::signature::signature;
use crate::dataset::batch::Row;
use crate::dataset::error::{Error, Result};
use crate::dataset::progress::Meter;
use crate::dataset::report::each_row;
use crate::dataset::report::page::ends;
use crate::dataset::revision::redact::Mask;
use crate::dataset::tables::Tables;

/// How many calls a [`Failure`] names.
const EXAMPLES: usize = 5;

/// The calls of one tool that failed with the same error.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The tool.
    pub tool: String,
    /// The telling line of the result, with paths, numbers, ids and quoted text taken out.
    pub error: String,
    /// How many calls failed so in the period.
    pub count: u64,
    /// In how many runs.
    pub runs: u64,
    /// The most of them in one window, which may reach back before the period. Calls with no time are in none.
    pub peak: u64,
    /// Whether `peak` reaches the threshold.
    pub is_flagged: bool,
    /// Whether the threshold was last reached within a window of the period's end.
    pub is_ongoing: bool,
    /// The earliest in the period.
    pub first_seen: Option<Timestamp>,
    /// The latest in the period.
    pub last_seen: Option<Timestamp>,
    /// The latest five, latest first. Some may be from the window before the period.
    #[serde(skip)]
    pub(super) calls: Vec<FailedCall>,
}

/// It serializes to an item of the column `steps`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct FailedCall {
    pub(super) run_key: String,
    pub(super) step_id: i64,
    pub(super) call_index: u64,
    /// That of its step, or else the start of its run.
    #[serde(skip)]
    pub(super) time: Option<Timestamp>,
    #[serde(skip)]
    pub(super) arguments: String,
    #[serde(skip)]
    pub(super) result: String,
}

type Place = (String, i64, u64);

fn place(row: Row<'_>) -> Place {
    (row.string("run_key").unwrap_or_default(), row.int("step_id").unwrap_or(0), row.count("call_index").unwrap_or(0))
}

#[derive(Default)]
struct Group {
    times: Vec<Timestamp>,
    count: u64,
    runs: HashSet<String>,
    calls: Vec<FailedCall>,
}

pub(super) struct Failures {
    period: Period,
    times: u64,
    window: Duration,
    failed: HashMap<Place, Option<Timestamp>>,
}

impl Failures {
    pub(super) fn new(period: Period, times: u64, window: Duration) -> Result<Self> {
        if times == 0 || window.is_zero() {
            return Err(Error::invalid("recurrence", "the count and the window must be more than zero"));
        }
        Ok(Self { period, times, window, failed: HashMap::new() })
    }

    /// Takes note of a row of `tool_calls` that failed. Its text is read later, so that no join holds it.
    pub(super) fn note(&mut self, call: Row<'_>, time: Option<Timestamp>) {
        let reaches_period = |time: Timestamp| {
            let end = time + self.window;
            let is_too_early = !self.period.holds(Some(end)) && !self.period.is_over_by(end);
            !self.period.is_over_by(time) && !is_too_early
        };
        if self.period.holds(time) || time.is_some_and(reaches_period) {
            self.failed.insert(place(call), time);
        }
    }

    /// `age` says how many days before the period's end a time is.
    pub(super) fn finish(
        self,
        tables: &Tables,
        age: impl Fn(Timestamp) -> Option<Duration>,
        mask: &mut Mask,
        meter: &Meter,
    ) -> Result<Vec<Failure>> {
        let mut failures = Vec::new();
        for ((tool, error), mut group) in
            self.groups(tables, mask, meter)?.into_iter().filter(|(_, group)| group.count > 0)
        {
            group.times.sort_unstable();
            let (mut peak, mut reached, mut first_seen, mut last_seen) = (0, None, None, None);
            for (at, time) in group.times.iter().enumerate().filter(|(_, time)| self.period.holds(Some(**time))) {
                let within = (at + 1
                    - group.times.partition_point(|earlier| time.duration_since(*earlier) >= Some(self.window)))
                    as u64;
                reached = (within >= self.times).then_some(*time).or(reached);
                (peak, first_seen, last_seen) = (peak.max(within), first_seen.or(Some(*time)), Some(*time));
            }
            failures.push(Failure {
                tool: mask.masked(&tool),
                error,
                count: group.count,
                runs: group.runs.len() as u64,
                peak,
                is_flagged: reached.is_some(),
                is_ongoing: reached.and_then(&age).is_some_and(|age| age < self.window),
                first_seen,
                last_seen,
                calls: group.calls,
            });
        }
        failures.sort_by_key(|failure| Reverse((failure.is_ongoing, failure.is_flagged, failure.count)));
        Ok(failures)
    }

    fn groups(&self, tables: &Tables, mask: &Mask, meter: &Meter) -> Result<BTreeMap<(String, String), Group>> {
        let mut groups = BTreeMap::<_, Group>::new();
        if self.failed.is_empty() {
            return Ok(groups);
        }
        let sql =
            "SELECT run_key, step_id, call_index, function_name, arguments, result FROM tool_calls WHERE is_error";
        let mut masked = Ok(());
        each_row(tables.sql(sql), meter, |row| {
            let Some(((run_key, step_id, call_index), &time)) = self.failed.get_key_value(&place(row)) else { return };
            let text = |column| row.text(column).unwrap_or_default();
            // Before anything is cut or generalized, which would leave a part of a key that no rule knows.
            let [mut arguments, mut result] = ["arguments", "result"].map(|column| text(column).to_owned());
            if let Err(error) = mask.call(&mut arguments, &mut result) {
                masked = Err(error);
            }
            let group = groups.entry((text("function_name").to_owned(), signature(&result))).or_default();
            group.times.extend(time);
            if self.period.holds(time) {
                group.count += 1;
                group.runs.insert(run_key.clone());
            }
            let rank = (time, run_key, step_id, call_index);
            let at =
                group.calls.partition_point(|call| (call.time, &call.run_key, &call.step_id, &call.call_index) > rank);
            if at < EXAMPLES {
                let (arguments, result) = (ends(&arguments, 600).into(), ends(&result, 1600).into());
                let (run_key, step_id, call_index) = (run_key.clone(), *step_id, *call_index);
                group.calls.insert(at, FailedCall { run_key, step_id, call_index, time, arguments, result });
                group.calls.truncate(EXAMPLES);
            }
        })?;
        masked.map(|()| groups)
    }
}
