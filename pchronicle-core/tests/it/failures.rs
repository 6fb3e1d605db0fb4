//! Which failures a dashboard flags, and which runs it counts as successes.

use std::time::Duration;

use bundle::Timestamp;
use pchronicle_core::Label;
use pchronicle_core::report::{Dashboard, DashboardOptions, Report};
use serde_json::{Value, json};

use crate::fixture::{Fixture, atif};
use crate::labels::key;

fn failing(tool: &str, error: &str, hours: Option<i64>) -> Value {
    let time = hours.map(|hours| {
        "2026-01-01T00:00:00Z".parse::<Timestamp>().unwrap()
            + std::time::Duration::from_hours(hours.try_into().unwrap())
    });
    json!({"schema_version": "ATIF-v1.7", "agent": {"name": "a", "version": "1"}, "steps": [{
        "step_id": 7, "source": "agent", "timestamp": time, "message": "",
        "tool_calls": [{"tool_call_id": "c", "function_name": tool, "arguments": {}}],
        "observation": {"results": [{"source_call_id": "c", "content": error, "extra": {"is_error": true}}]},
    }]})
}

fn section(dashboard: &Dashboard, name: &str) -> Vec<Value> {
    let rows: Vec<Value> = dashboard.jsonl().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    rows.into_iter().filter(|row| row["section"] == name).collect()
}

fn flags(dashboard: &Dashboard) -> Value {
    dashboard.failures.iter().map(|it| json!([it.tool, it.count, it.peak, it.is_flagged, it.is_ongoing])).collect()
}

#[tokio::test]
async fn three_in_fourteen_days_are_flagged() {
    let (it, mut log) = (Fixture::memory().await, String::new());
    let fortnight = 14 * 24;
    for (tool, hours) in [
        ("inside", [Some(500), Some(501), Some(500 + fortnight - 1)]),
        ("outside", [Some(500), Some(501), Some(500 + fortnight)]),
        ("stopped", [Some(0), Some(1), Some(2)]),
        ("undated", [None; 3]),
    ] {
        let runs = hours
            .iter()
            .zip(1..)
            .map(|(hours, n)| failing(tool, &format!("cannot open /tmp/{n}/x after {n}0ms"), *hours));
        log.extend(runs.map(|run| format!("{run}\n")));
    }
    let mut copied = failing("outside", "cannot open /a/b after 1ms", Some(502));
    copied["steps"][0]["is_copied_context"] = true.into();
    it.write("log.jsonl", format!("{log}{copied}\n{}\n", failing("outside", "permission denied", Some(502))));
    let snapshot = it.ingest().await.snapshot;
    let dashboard = async |options| snapshot.dashboard(options).await.unwrap();

    let all = dashboard(DashboardOptions::new().pages("runs")).await;
    let expected = json!([
        ["inside", 3, 3, true, true],
        ["stopped", 3, 3, true, false],
        ["outside", 3, 2, false, false],
        ["undated", 3, 0, false, false],
        ["outside", 1, 1, false, false],
    ]);
    assert_eq!((flags(&all), all.failures[0].error.as_str()), (expected, "cannot open <path> after <n>"));
    let source = snapshot.sources().await.unwrap()[0].id;
    let steps = [2, 1, 0].map(|run| json!({"run_key": format!("{source}:{run}"), "step_id": 7, "call_index": 0}));
    assert_eq!(section(&all, "failure")[0]["steps"], json!(steps));
    assert!(all.markdown().contains(&format!("[step 7](runs/{source}-2.html#step-7)")));

    // A daily report looks back beyond its day, and never ahead.
    let day = dashboard(DashboardOptions::new().day("2026-02-04".parse().unwrap())).await;
    assert_eq!(flags(&day), json!([["inside", 1, 3, true, true], ["outside", 1, 2, false, false]]));
    let early = dashboard(DashboardOptions::new().day("2026-01-21".parse().unwrap())).await;
    assert!(early.failures.len() == 3 && early.failures.iter().all(|it| !it.is_flagged));
    assert!(section(&early, "failure").iter().all(|row| row["steps"].as_array().unwrap().len() <= 2));
    let eager = dashboard(DashboardOptions::new().recurring(2, Duration::from_secs(7200))).await;
    assert_eq!(eager.failures.iter().filter(|it| it.is_flagged).count(), 3);
    let ever = DashboardOptions::new().time_zone("+09:00").day("2026-02-05".parse().unwrap());
    assert_eq!(dashboard(ever.recurring(3, Duration::MAX)).await.failures[0].peak, 3);

    let header = "version,section,name,runs,child_runs,succeeded,failed,success_rate,replies,replies_with_tokens,\
        replies_with_cost,tokens,prompt_tokens,cached_tokens,completion_tokens,token_coverage,cost_usd,cost_coverage,\
        time_zone,first_day,last_day,calls,calls_with_status,failed_calls,failure_rate,timed_calls,median_ms,p95_ms,\
        total_ms,error,peak,is_flagged,is_ongoing,first_seen,last_seen,steps";
    assert!([&all, &day].iter().all(|dashboard| dashboard.csv().lines().next() == Some(header)));
}

#[tokio::test]
async fn only_a_reward_or_a_verdict_makes_a_success_or_a_failure() {
    let (it, mut expected) = (Fixture::memory().await, Vec::new());
    for (at, (extra, rate)) in [
        (json!({"reward": 1}), Some(1.0)),
        (json!({"reward": 0.5}), Some(0.0)),
        (json!({"reward": 0.5, "outcome": "succeeded"}), Some(0.0)),
        (json!({"reward": 0, "status": "success"}), Some(0.0)),
        (json!({"outcome": "time_limit_exceeded"}), Some(0.0)),
        (json!({"outcome": "completed"}), None),
        (json!({"outcome": "interrupted"}), None),
        (json!({}), None),
    ]
    .into_iter()
    .enumerate()
    {
        let mut run = atif("s", u64::MAX / 4);
        (run["agent"]["name"], run["extra"]) = (at.to_string().into(), extra);
        it.write(&format!("{at}.json"), run);
        expected.push(rate);
    }
    let dashboard = it.ingest().await.snapshot.dashboard(DashboardOptions::new()).await.unwrap();
    assert_eq!(
        section(&dashboard, "agent").iter().map(|row| row["success_rate"].as_f64()).collect::<Vec<_>>(),
        expected
    );
    assert_eq!((dashboard.total.usage.prompt_tokens, dashboard.total.usage.cost_usd), (Some(u64::MAX), None));
    assert!(dashboard.tools[0].failed_calls.is_none() && dashboard.html().contains("none says if it failed"));
}

#[tokio::test]
async fn a_linked_page_has_the_dashboards_verdict_and_marks_a_label_of_other_steps() {
    let (it, mut run) = (Fixture::memory().await, atif("a", 1));
    run["extra"] = json!({"reward": 0.8});
    it.write("a.json", &run);
    let snapshot = it.ingest().await.snapshot;
    let key = key(&snapshot, "a").await;
    snapshot.label([Label::new(&key, "lead").accepted()]).await.unwrap();
    run["steps"][1]["message"] = "Something that nobody reviewed.".into();
    it.write("a.json", &run);
    for (snapshot, label) in [(snapshot, "these steps"), (it.ingest().await.snapshot, "other steps")] {
        let dashboard =
            snapshot.dashboard(DashboardOptions::new().success("reward > 0.5").pages("runs")).await.unwrap();
        dashboard.write_pages(it.scratch.path()).await.unwrap();
        let file = it.scratch.path().join(format!("runs/{}.html", key.replace(':', "-")));
        let page = std::fs::read_to_string(file).unwrap();
        assert!(page.contains(">succeeded<") && page.contains(label));
    }
}
