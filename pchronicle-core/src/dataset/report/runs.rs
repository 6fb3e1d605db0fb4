//! The runs, and which of them succeeded.

use std::collections::{HashMap, HashSet};

use super::cell::Cell;
use super::each_row;
use crate::dataset::browse::RunInfo;
use crate::dataset::error::Result;
use crate::dataset::progress::Meter;
use crate::dataset::revision::redact::Mask;
use crate::dataset::tables::Tables;
use crate::model::{Usage, passed};

pub(super) fn tag(succeeded: Option<bool>) -> Cell {
    succeeded
        .map(|succeeded| if succeeded { Cell::Tag("succeeded", "good") } else { Cell::Tag("failed", "bad") })
        .into()
}

/// What some runs spent together. The cost is unknown if one of them spent tokens and states none.
pub(super) fn usage<'a>(runs: impl IntoIterator<Item = &'a RunInfo>) -> Usage {
    let (mut sum, mut is_priced) = (Usage::default(), true);
    for run in runs {
        sum.add(&run.usage);
        is_priced &= run.usage.cost_usd.is_some() || run.usage.is_empty();
    }
    sum.cost_usd = sum.cost_usd.filter(|_| is_priced);
    sum
}

/// Masks the texts of a run that reports show.
pub(super) fn mask(run: &mut RunInfo, mask: &mut Mask) {
    let texts = [&mut run.task, &mut run.task_id, &mut run.agent_name, &mut run.model_name, &mut run.outcome];
    texts.into_iter().flatten().for_each(|text| mask.text(text));
}

/// A call's duration, if it can be one.
pub(super) fn millis(stated: Option<f64>) -> Option<f64> {
    stated.filter(|millis| millis.is_finite() && *millis >= 0.0)
}

/// The keys of the runs for which an SQL condition holds.
pub(super) fn passing(tables: &Tables, condition: &str, meter: &Meter) -> Result<HashSet<String>> {
    let (query, mut keys) = (tables.sql(format!("SELECT run_key FROM runs WHERE ({condition}\n)")), HashSet::new());
    each_row(query, meter, |row| keys.extend(row.string("run_key")))?;
    Ok(keys)
}

/// Every run, in the order of their keys, with no JSON read.
pub(super) fn all(tables: &Tables, meter: &Meter) -> Result<Vec<RunInfo>> {
    let sql = "SELECT * EXCEPT (evidence, extra) FROM runs";
    let mut runs = Vec::new();
    each_row(tables.sql(sql), meter, |row| runs.push(RunInfo::read(row)))?;
    runs.sort_unstable_by(|one, other| one.run_key.cmp(&other.run_key));
    Ok(runs)
}

/// Decides which runs succeeded: by the host's condition, or else by [`passed`].
pub(super) struct Judge(Option<HashMap<String, bool>>);

impl Judge {
    pub(super) fn new(tables: &Tables, condition: Option<&str>, meter: &Meter) -> Result<Self> {
        let Some(condition) = condition else { return Ok(Self(None)) };
        let (good, bad) =
            (passing(tables, condition, meter)?, passing(tables, &format!("NOT ({condition}\n)"), meter)?);
        Ok(Self(Some(good.into_iter().map(|key| (key, true)).chain(bad.into_iter().map(|key| (key, false))).collect())))
    }

    pub(super) fn of(&self, run: &RunInfo) -> Option<bool> {
        self.0
            .as_ref()
            .map_or_else(|| passed(run.outcome.as_deref(), run.reward), |verdicts| verdicts.get(&run.run_key).copied())
    }
}
