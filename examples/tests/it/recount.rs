//! A made-up history, and its figures counted from the files with none of pChronicle's code.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use chrono::{DateTime, FixedOffset, TimeDelta, Utc};
use serde_json::{Value, json};

use crate::programs::{example, stdout};

/// Its clocks go forward in the middle of the history.
pub(crate) const ZONE: &str = "America/New_York";

/// Each with its model, its price if it states costs, and its skill.
const HARNESSES: [(&str, &str, Option<f64>, u64); 5] = [
    ("planner", "model-large", Some(3.0), 78),
    ("planner", "model-small", Some(0.8), 60),
    ("shell-loop", "model-small", Some(0.8), 55),
    ("reviewer", "model-medium", Some(1.5), 68),
    ("local-agent", "model-local", None, 45),
];

/// Each with its usual time, its failures in a thousand calls, its error, and what should be left of that.
const TOOLS: [(&str, Option<u64>, u64, &str, &str); 7] = [
    (
        "bash",
        Some(2400),
        90,
        "Exit code 1\nTraceback (most recent call last):\nModuleNotFoundError: No module named 'pkg_#'",
        "ModuleNotFoundError: No module named <text>",
    ),
    ("bash", Some(900), 40, "Command timed out after #s", "Command timed out after <n>"),
    (
        "read_file",
        Some(12),
        30,
        "cat: /app/src/part_#.py: No such file or directory",
        "cat: <path>: No such file or directory",
    ),
    ("edit_file", Some(35), 60, "The text to replace was found # times", "The text to replace was found <n> times"),
    ("web_fetch", Some(1300), 3, "HTTP 503 from https://docs.example.com/#", "HTTP 503 from <url>"),
    ("grep", Some(140), 0, "", ""),
    ("think", None, 0, "", ""),
];

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % limit
    }
}

/// ATIF runs over 36 days. Some lack times, tokens, costs or a verdict, and some go on past midnight.
pub(crate) fn history(runs: u64) -> Vec<Value> {
    let (mut dice, epoch) = (Dice(11), "2026-02-16T05:00:00Z".parse::<DateTime<Utc>>().unwrap());
    let run = |number: u64| {
        let day = loop {
            let day = dice.below(36);
            if day != 12 && dice.below(if day % 7 > 4 { 300 } else { 100 }) < 45 + day {
                break day;
            }
        };
        let (agent, model, price, skill) = HARNESSES[dice.below(5).min(dice.below(7)) as usize];
        let (task, is_dated, has_tokens) = (dice.below(60), dice.below(150) > 0, day != 3);
        let mut clock = epoch + TimeDelta::seconds((day * 86_400 + dice.below(86_400)) as i64);
        let mut steps = Vec::new();
        for id in 1..=2 + dice.below(5) {
            clock += TimeDelta::seconds(1 + dice.below(900) as i64);
            let mut step = json!({"step_id": id, "source": "user", "message": format!("Fix case {task}.")});
            if id > 1 {
                let (tool, millis, failures, error, left) = TOOLS[dice.below(7) as usize];
                let failed = dice.below(1000) < failures;
                let text = if failed { error.replace('#', &dice.below(500).to_string()) } else { "ok".into() };
                let (prompt, completion) = (4000 * id + dice.below(9000), 300 + dice.below(2500));
                let cost = price.filter(|_| day > 5).map(|price| price * (prompt + 5 * completion) as f64 / 1e6);
                step = json!({
                    "step_id": id, "source": "agent", "message": "Next.", "is_copied_context": dice.below(25) == 0,
                    "model_name": if dice.below(30) == 0 { "model-small" } else { model },
                    "tool_calls": [{"tool_call_id": "c", "function_name": tool, "arguments": {"n": number},
                        "extra": {"duration_ms": millis.map(|usual| usual / 2 + dice.below(usual) * (1 + dice.below(3)) / 2)}}],
                    "observation": {"results": [{"source_call_id": "c", "content": text,
                        "extra": {"is_error": millis.map(|_| failed), "left": left}}]},
                    "metrics": has_tokens.then(|| json!({"prompt_tokens": prompt, "completion_tokens": completion,
                        "cached_tokens": price.map(|_| prompt * 3 / 5), "cost_usd": cost})),
                });
            }
            step["timestamp"] = json!(is_dated.then_some(clock));
            steps.push(step);
        }
        let passed = dice.below(100) + task < skill + 15 + day / 2;
        let mut extra = match dice.below(4) {
            _ if day == 5 || (day < 9 && dice.below(4) == 0) => json!({"outcome": "completed"}),
            0 => json!({"outcome": if passed { "succeeded" } else { "failed" }}),
            _ => json!({"reward": u8::from(passed)}),
        };
        extra["task_id"] = format!("case-{task:02}").into();
        if number % 20 == 19 {
            extra["parent_trajectory"] = json!({"id": format!("run-{}", number - 1), "relation": "fork"});
        }
        json!({"schema_version": "ATIF-v1.7", "trajectory_id": format!("run-{number}"), "session_id": format!("run-{number}"),
            "agent": {"name": agent, "version": "1", "model_name": model}, "steps": steps, "extra": extra})
    };
    (0..runs).map(run).collect()
}

/// Ingests runs into a Dataset in `folder`.
pub(crate) fn dataset(folder: &Path, runs: &[Value]) -> PathBuf {
    let (logs, dataset) = (folder.join("logs"), folder.join("dataset"));
    fs::create_dir_all(&logs).unwrap();
    for (number, runs) in runs.chunks(100).enumerate() {
        fs::write(logs.join(format!("{number}.jsonl")), runs.iter().map(|run| format!("{run}\n")).collect::<String>())
            .unwrap();
    }
    stdout(example("ingest").arg(&dataset).arg(logs));
    dataset
}

pub(crate) fn local(step: &Value) -> Option<DateTime<FixedOffset>> {
    let time: DateTime<Utc> = step["timestamp"].as_str()?.parse().unwrap();
    let is_summer = time >= "2026-03-08T07:00:00Z".parse::<DateTime<Utc>>().unwrap();
    Some(time.with_timezone(&FixedOffset::west_opt(if is_summer { 4 } else { 5 } * 3600).unwrap()))
}

fn day(step: &Value) -> Option<String> {
    local(step).map(|time| time.date_naive().to_string())
}

/// Rows by their section, their name and, for a failure, its error.
pub(crate) type Rows = BTreeMap<[String; 3], Value>;

pub(crate) fn key(row: &Value) -> [String; 3] {
    ["section", "name", "error"].map(|part| row[part].as_str().unwrap_or_default().to_owned())
}

fn sum<'a>(values: impl IntoIterator<Item = &'a Value>) -> Option<f64> {
    values.into_iter().filter_map(Value::as_f64).reduce(|sum, value| sum + value)
}

fn figures(runs: &[&Value], replies: &[&Value]) -> Value {
    let ended = |reward: u8, word: &str| {
        runs.iter().filter(|run| run["extra"]["reward"] == reward || run["extra"]["outcome"] == word).count()
    };
    let (succeeded, failed) = (ended(1, "succeeded"), ended(0, "failed"));
    let stating = |name: &str| replies.iter().filter(|step| !step["metrics"][name].is_null()).count();
    let total = |name: &str| sum(replies.iter().map(|step| &step["metrics"][name]));
    // 0 / 0 becomes null.
    let share = |part: usize, whole: usize| part as f64 / whole as f64;
    json!({
        "runs": runs.len(), "child_runs": runs.iter().filter(|run| !run["extra"]["parent_trajectory"].is_null()).count(),
        "succeeded": succeeded, "failed": failed, "success_rate": share(succeeded, succeeded + failed),
        "replies": replies.len(), "replies_with_tokens": stating("prompt_tokens"), "replies_with_cost": stating("cost_usd"),
        "token_coverage": share(stating("prompt_tokens"), replies.len()), "cost_coverage": share(stating("cost_usd"), replies.len()),
        "tokens": total("prompt_tokens").map(|prompt| prompt + total("completion_tokens").unwrap()),
        "prompt_tokens": total("prompt_tokens"), "cached_tokens": total("cached_tokens"),
        "completion_tokens": total("completion_tokens"), "cost_usd": total("cost_usd"),
    })
}

/// What a dashboard should hold: of everything, or of one day, which comes with the day before it.
pub(crate) fn recount(history: &[Value], period: Option<[&str; 2]>) -> Rows {
    let replies = history.iter().flat_map(|run| run["steps"].as_array().unwrap().iter().map(move |step| (run, step)));
    let all: Vec<_> =
        replies.filter(|(_, step)| step["source"] == "agent" && step["is_copied_context"] == false).collect();
    let is_in = |step: &Value| period.is_none_or(|[wanted, _]| day(step).as_deref() == Some(wanted));
    let mut groups = BTreeMap::<_, [Vec<&Value>; 2]>::new();
    let starts = history.iter().map(|run| (0, run, &run["steps"][0], run, &run["agent"]["model_name"]));
    for (kind, run, step, item, model) in
        starts.chain(all.iter().map(|&(run, step)| (1, run, step, step, &step["model_name"])))
    {
        let own = [
            ("total", json!("total")),
            ("day", json!(day(step))),
            ("agent", run["agent"]["name"].clone()),
            ("model", model.clone()),
        ];
        let is_before = period.is_some_and(|[_, before]| day(step).as_deref() == Some(before));
        for (section, name) in
            own.into_iter().filter(|_| is_in(step)).chain(is_before.then(|| ("before", json!("before"))))
        {
            groups.entry((section, name.as_str().map(str::to_owned))).or_default()[kind].push(item);
        }
    }
    let days: Vec<_> =
        groups.keys().filter(|(section, _)| *section == "day").filter_map(|(_, day)| day.clone()).collect();
    let mut rows = Vec::new();
    for ((section, name), [runs, replies]) in groups {
        let mut row = figures(&runs, &replies);
        if ["total", "before"].contains(&section) {
            let before = period.filter(|_| section == "before").map(|[_, before]| before);
            let end = |day: Option<&String>| json!(before.or(day.map(String::as_str)));
            (row["time_zone"], row["first_day"], row["last_day"]) = (ZONE.into(), end(days.first()), end(days.last()));
        }
        (row["section"], row["name"]) = (section.into(), name.into());
        rows.push(row);
    }

    let said = |step: &'_ Value, name: &str| step["observation"]["results"][0]["extra"][name].clone();
    for tool in TOOLS.iter().map(|tool| tool.0).collect::<BTreeSet<_>>() {
        let calls = all.iter().filter(|(_, step)| step["tool_calls"][0]["function_name"] == tool);
        let own: Vec<_> = calls.clone().map(|(_, step)| *step).filter(|step| is_in(step)).collect();
        let stated: Vec<_> = own.iter().filter_map(|step| said(step, "is_error").as_bool()).collect();
        let failed = (!stated.is_empty()).then(|| stated.iter().filter(|failed| **failed).count());
        let mut times: Vec<_> =
            own.iter().filter_map(|step| step["tool_calls"][0]["extra"]["duration_ms"].as_u64()).collect();
        times.sort();
        let middle =
            times.iter().zip(times.iter().rev()).nth(times.len() / 2).map(|(one, other)| (one + other) as f64 / 2.0);
        let slow = times.iter().zip(1..).find(|(_, rank)| rank * 100 >= times.len() * 95).map(|(time, _)| time);
        rows.extend((!own.is_empty()).then(|| {
            json!({"section": "tool", "name": tool, "calls": own.len(), "calls_with_status": stated.len(), "failed_calls": failed,
                "failure_rate": failed.map(|failed| failed as f64 / own.len() as f64), "timed_calls": times.len(),
                "median_ms": middle, "p95_ms": slow, "total_ms": times.iter().copied().reduce(|sum, time| sum + time)})
        }));

        for (.., left) in TOOLS.iter().filter(|other| other.0 == tool) {
            let alike = calls.clone().filter(|(_, step)| said(step, "is_error") == true && said(step, "left") == *left);
            let (ever, within): (Vec<_>, Vec<_>) = (
                alike.clone().filter_map(|(_, step)| local(step)).collect(),
                alike.filter(|(_, step)| is_in(step)).collect(),
            );
            let seen: Vec<_> = within.iter().filter_map(|(_, step)| local(step)).collect();
            let fortnight = |end: &DateTime<FixedOffset>| {
                ever.iter().filter(|time| *time <= end && (*end - **time).num_days() < 14).count()
            };
            let reached = seen.iter().filter(|time| fortnight(time) >= 3).max();
            let end: chrono::NaiveDate = days.last().unwrap().parse().unwrap();
            rows.extend((!within.is_empty()).then(|| {
                json!({"section": "failure", "name": tool, "error": left, "failed_calls": within.len(),
                    "runs": within.iter().map(|(run, _)| run["session_id"].as_str()).collect::<BTreeSet<_>>().len(),
                    "peak": seen.iter().map(fortnight).max().unwrap_or(0), "is_flagged": reached.is_some(),
                    "is_ongoing": reached.is_some_and(|time| (end - time.date_naive()).num_days() < 14),
                    "first_seen": seen.iter().min(), "last_seen": seen.iter().max()})
            }));
        }
    }
    rows.into_iter().map(|row| (key(&row), row)).collect()
}

/// Whether two figures are the same, but for the order in which they were summed.
pub(crate) fn same(one: &Value, other: &Value) -> bool {
    one.as_f64().zip(other.as_f64()).map_or(one == other, |(one, other)| (one - other).abs() <= one.abs() * 1e-9)
}
