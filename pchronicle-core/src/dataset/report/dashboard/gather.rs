//! Counting a dashboard's figures from the tables.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use arrow::array::timezone::Tz;
use bundle::Timestamp;
use chrono::NaiveDate;

use super::failures::Failures;
use super::{Dashboard, DashboardOptions, Details, Figures, ToolFigures};
use crate::dataset::browse::RunInfo;
use crate::dataset::error::{Error, Result};
use crate::dataset::progress::Meter;
use crate::dataset::report::day::{in_zone, zone};
use crate::dataset::report::each_row;
use crate::dataset::report::runs::{self, Judge};
use crate::dataset::revision::redact::Mask;
use crate::dataset::tables::Tables;

const LATEST_RUNS: usize = 15;

/// Every zone's days start on a quarter of an hour, so steps can be summed that far in UTC.
/// The order keeps the sums of costs the same from one time to the next.
const STEPS: &str = "\
SELECT run_key, model_name, min(timestamp) AS time, count(CASE WHEN source = 'agent' THEN 1 END) AS replies,
    count(CASE WHEN source = 'agent' THEN coalesce(prompt_tokens, completion_tokens) END) AS with_tokens,
    count(CASE WHEN source = 'agent' THEN cost_usd END) AS with_cost,
    sum(CAST(prompt_tokens AS DOUBLE)) AS prompt, sum(CAST(completion_tokens AS DOUBLE)) AS completion,
    sum(CAST(cached_tokens AS DOUBLE)) AS cached, sum(cost_usd) AS cost
FROM steps WHERE NOT is_copied GROUP BY run_key, model_name, CAST(timestamp AS BIGINT) / 900000000
ORDER BY run_key, time, model_name";

const CALLS: &str = "\
SELECT run_key, step_id, call_index, function_name, is_error, duration_ms, timestamp
FROM tool_calls JOIN steps USING (run_key, step_id) WHERE NOT is_copied";

/// Leaves out a log that only repeats what other Sources hold, as that of a captured Run does.
const NO_REPEAT: &str = "\
run_id IS NOT NULL OR run_key NOT IN \
(SELECT run_key FROM steps WHERE source <> 'system' GROUP BY run_key HAVING bool_and(is_copied))";

/// The days that a dashboard covers.
#[derive(Clone, Copy)]
pub(super) struct Period {
    zone: Tz,
    since: Option<NaiveDate>,
    until: Option<NaiveDate>,
}

impl Period {
    fn of(options: &DashboardOptions) -> Result<Self> {
        let DashboardOptions { view, since, until, .. } = options;
        match since.zip(*until).filter(|(since, until)| since > until) {
            Some((since, until)) => Err(Error::invalid("period", format!("{since} is after {until}"))),
            None => Ok(Self { zone: zone(&view.zone)?, since: *since, until: *until }),
        }
    }

    fn day(&self, time: Timestamp) -> NaiveDate {
        in_zone(time, &self.zone).date_naive()
    }

    pub(super) fn holds(&self, time: Option<Timestamp>) -> bool {
        let is_within =
            |day| self.since.is_none_or(|since| since <= day) && self.until.is_none_or(|until| day <= until);
        self.since.or(self.until).is_none() || time.is_some_and(|time| is_within(self.day(time)))
    }

    pub(super) fn is_over_by(&self, time: Timestamp) -> bool {
        self.until.is_some_and(|until| self.day(time) > until)
    }

    /// As many days, just before.
    fn before(&self) -> Option<Self> {
        let (since, until) = (self.since?, self.since?.pred_opt()?);
        Some(Self { since: Some(until.checked_sub_signed(self.until? - since)?), until: Some(until), ..*self })
    }
}

#[derive(Default)]
struct Tally {
    total: Figures,
    before: Figures,
    undated: Figures,
    days: BTreeMap<NaiveDate, Figures>,
    agents: BTreeMap<Option<String>, Figures>,
    models: BTreeMap<Option<String>, Figures>,
}

impl Tally {
    fn add(&mut self, period: &Period, time: Option<Timestamp>, run: &RunInfo, model: Option<&str>, more: &Figures) {
        if time.is_none() {
            self.undated.add(more);
        } else if period.before().is_some_and(|before| before.holds(time)) {
            self.before.add(more);
        }
        if period.holds(time) && *more != Figures::default() {
            self.total.add(more);
            time.into_iter().for_each(|time| self.days.entry(period.day(time)).or_default().add(more));
            self.agents.entry(run.agent_name.clone()).or_default().add(more);
            self.models.entry(model.map(str::to_owned).or_else(|| run.model_name.clone())).or_default().add(more);
        }
    }
}

pub(super) fn dashboard(tables: &Tables, options: DashboardOptions, meter: &Meter) -> Result<Dashboard> {
    let period = Period::of(&options)?;
    let mut failures = Failures::new(period, options.times, options.window)?;
    let (mut all, judge) = (runs::all(tables, meter)?, Judge::new(tables, options.view.success.as_deref(), meter)?);
    for condition in options.filters.iter().map(String::as_str).chain([NO_REPEAT]) {
        let kept = runs::passing(tables, condition, meter)?;
        all.retain(|run| kept.contains(&run.run_key));
    }
    let mut tally = Tally::default();
    for run in &all {
        let (verdict, child_runs) = (judge.of(run), run.parent_run_key.is_some().into());
        let (succeeded, failed) = ((verdict == Some(true)).into(), (verdict == Some(false)).into());
        let one = Figures { runs: 1, child_runs, succeeded, failed, ..Figures::default() };
        tally.add(&period, run.started_at, run, None, &one);
    }
    let by_key: HashMap<_, _> = all.iter().map(|run| (run.run_key.as_str(), run)).collect();
    each_row(tables.sql(STEPS).memory_limit(usize::MAX), meter, |row| {
        let Some(run) = row.text("run_key").and_then(|key| by_key.get(key)) else { return };
        let [replies, replies_with_tokens, replies_with_cost] =
            ["replies", "with_tokens", "with_cost"].map(|name| row.count(name).unwrap_or_default());
        let mut more = Figures { replies, replies_with_tokens, replies_with_cost, ..Figures::default() };
        // They were summed as doubles, which saturate where integers would wrap.
        [more.usage.prompt_tokens, more.usage.completion_tokens, more.usage.cached_tokens] =
            ["prompt", "completion", "cached"].map(|name| row.number(name).map(|tokens| tokens as u64));
        more.usage.cost_usd = row.number("cost");
        tally.add(&period, row.time("time").or(run.started_at), run, row.text("model_name"), &more);
    })?;
    let mut mask = Mask::new(options.view.shows_secrets);
    let mut tools = tools(tables, &period, &by_key, &mut failures, meter)?;
    tools.iter_mut().for_each(|tool| mask.text(&mut tool.name));

    let mut incomplete_sources = 0;
    let incomplete =
        tables.sql("SELECT count(*) AS sources FROM sources WHERE status IN ('partial', 'stale', 'set_aside')");
    each_row(incomplete, meter, |row| incomplete_sources = row.count("sources").unwrap_or_default())?;
    all.retain(|run| run.parent_run_key.is_none() && period.holds(run.started_at));
    all.sort_by_key(|run| Reverse(run.started_at));
    all.truncate(LATEST_RUNS);
    let mut latest: Vec<_> = all.iter().map(|run| (run.clone(), judge.of(run))).collect();
    latest.iter_mut().for_each(|(run, _)| runs::mask(run, &mut mask));
    let Tally { total, before, undated, days, agents, models } = tally;
    let last_day = period.until.or(days.keys().next_back().copied());
    let age = |time| last_day.map(|last| (last - period.day(time)).to_std().unwrap_or_default());
    let details = Details {
        before: period.before().map(|_| before),
        days_before: period.before().map_or([None; 2], |before| [before.since, before.until]),
        undated,
        days,
        agents: ranked(agents, &mut mask),
        models: ranked(by_model(models), &mut mask),
        latest,
        incomplete_sources,
        tables: tables.clone(),
        zone: period.zone,
        options,
    };
    Ok(Dashboard { total, tools, failures: failures.finish(tables, age, &mut mask, meter)?, details })
}

/// Joins the spellings of each model, under the one that has most runs.
fn by_model(spellings: BTreeMap<Option<String>, Figures>) -> BTreeMap<Option<String>, Figures> {
    let mut spellings: Vec<_> = spellings.into_iter().collect();
    spellings.sort_by_key(|(_, figures)| Reverse(figures.runs));
    let mut models = BTreeMap::<_, (_, Figures)>::new();
    for (name, figures) in spellings {
        models.entry(name.as_deref().map(unrouted)).or_insert((name, Figures::default())).1.add(&figures);
    }
    models.into_values().collect()
}

/// A model's name without the providers that clients put before it. Any other prefix may be its maker, and stays.
fn unrouted(name: &str) -> String {
    const ROUTES: &str = "anthropic azure bedrock deepseek fireworks_ai gemini google groq hosted_vllm litellm_proxy \
        mistral models ollama ollama_chat openai openrouter together_ai vertex_ai xai";
    let name = name.to_lowercase();
    let mut rest = name.as_str();
    while let Some((_, after)) = rest.split_once('/').filter(|(route, _)| ROUTES.split(' ').any(|it| it == *route)) {
        rest = after;
    }
    rest.to_owned()
}

fn ranked(groups: BTreeMap<Option<String>, Figures>, mask: &mut Mask) -> Vec<(Option<String>, Figures)> {
    let mut groups: Vec<_> = groups.into_iter().map(|(name, it)| (name.map(|name| mask.masked(&name)), it)).collect();
    groups.sort_by_key(|(_, figures)| Reverse((figures.runs, figures.replies)));
    groups
}

fn tools(
    tables: &Tables,
    period: &Period,
    runs: &HashMap<&str, &RunInfo>,
    failures: &mut Failures,
    meter: &Meter,
) -> Result<Vec<ToolFigures>> {
    let mut tools = BTreeMap::<String, (ToolFigures, Vec<f64>)>::new();
    each_row(tables.sql(CALLS).memory_limit(usize::MAX), meter, |row| {
        let Some(run) = row.text("run_key").and_then(|key| runs.get(key)) else { return };
        let (failed, time) = (row.flag("is_error"), row.time("timestamp").or(run.started_at));
        if failed == Some(true) {
            failures.note(row, time);
        }
        if period.holds(time) {
            let (tool, times) = tools.entry(row.string("function_name").unwrap_or_default()).or_default();
            tool.calls += 1;
            if let Some(failed) = failed {
                tool.calls_with_status += 1;
                *tool.failed_calls.get_or_insert(0) += u64::from(failed);
            }
            times.extend(runs::millis(row.number("duration_ms")));
        }
    })?;
    let finish = |(name, (tool, mut times)): (String, (ToolFigures, Vec<f64>))| {
        times.sort_unstable_by(f64::total_cmp);
        let count = times.len();
        let timed = |figure: &dyn Fn() -> f64| (count > 0).then(figure);
        ToolFigures {
            name,
            timed_calls: count as u64,
            median_ms: timed(&|| times[(count - 1) / 2].midpoint(times[count / 2])),
            p95_ms: timed(&|| times[(count * 95).div_ceil(100) - 1]),
            total_ms: timed(&|| times.iter().sum()),
            ..tool
        }
    };
    let mut tools: Vec<_> = tools.into_iter().map(finish).collect();
    tools.sort_by_key(|tool| Reverse(tool.calls));
    Ok(tools)
}
