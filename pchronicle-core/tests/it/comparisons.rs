//! Comparing two sides, task by task.

use bundle::{AttemptId, EventSink, Outcome};
use pchronicle_core::report::{Comparison, PageOptions, Report, Side, TaskChange};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Script, atif};

/// One try for each letter: `p` passed, `f` failed, and any other has no verdict.
fn tries(model: &str, task: &str, results: &str, cost: Option<f64>) -> String {
    let run = |(at, result)| {
        let mut run = atif(&format!("{model}-{task}-{at}"), 9);
        run["trajectory_id"] = run["session_id"].clone();
        run["agent"]["model_name"] = model.into();
        run["extra"] = json!({"task_id": task, "reward": "fp".find(result)});
        run["steps"][1]["metrics"]["cost_usd"] = cost.into();
        format!("{run}\n")
    };
    results.chars().enumerate().map(run).collect()
}

fn changes(comparison: &Comparison) -> Value {
    comparison.tasks.iter().map(|task| json!([task.name, task.change])).collect()
}

#[tokio::test]
async fn two_models_are_compared_on_the_tasks_that_both_tried() {
    let it = Fixture::memory().await;
    for (task, old, new, cost) in [
        ("a", "ff", "pp", Some(3.0)),
        ("b", "ppp", "fff", Some(5.0)),
        ("c", "pfff", "ppf?", None),
        ("d", "pp", "pf", None),
        ("e", "pf", "ppff", None),
        ("f", "p", "?", None),
        ("g", "", "p", Some(99.0)),
    ] {
        it.write(&format!("{task}.jsonl"), tries("old", task, old, Some(1.0)) + &tries("new", task, new, cost));
    }
    let mut helper: Value = serde_json::from_str(&tries("old", "helping", "f", Some(2.0))).unwrap();
    helper["extra"]["parent_trajectory"] = json!({"id": "new-a-0", "relation": "subagent"});
    it.write("helper.json", helper);
    let snapshot = it.ingest().await.snapshot;
    let side = |model: &str| Side::new(model, &snapshot).model(model);
    let found = side("old").compare(side("new")).await.unwrap();

    let expected = [
        ("b", "broke"),
        ("d", "worse"),
        ("a", "fixed"),
        ("c", "better"),
        ("e", "same"),
        ("f", "unpaired"),
        ("g", "unpaired"),
    ];
    assert_eq!(changes(&found), json!(expected));
    let passes = found
        .pass_at
        .iter()
        .map(|(k, it)| (*k, it.tasks, format!("{:.4} {:.4}", it.baseline.value, it.candidate.value)));
    // (0 + 1 + 1/4 + 1 + 1/2) / 5 and (1 + 0 + 2/3 + 1/2 + 1/2) / 5; (0 + 1 + 1/2 + 1 + 1) / 5 and (1 + 0 + 1 + 1 + 5/6) / 5
    let expected = [(1, 5, "0.5500 0.5333"), (2, 5, "0.7000 0.7667"), (3, 2, "0.8750 0.5000")];
    assert_eq!(json!(passes.collect::<Vec<_>>()), json!(expected));
    // Only a and b have a cost on both sides, and the subagent's is part of its parent's.
    let cost = found.cost_usd.unwrap();
    assert_eq!((cost.tasks, cost.baseline.value, cost.candidate.value, cost.difference.value), (2, 1.0, 4.5, 3.5));
    let markdown = found.markdown();
    for text in [
        "could be chance",
        "Left out: 2 tasks with",
        "Left out: 2 tries with no verdict",
        "| broke | b | 3 of 3 | 0 of 3 | \\$1.00 | \\$5.00 |",
    ] {
        assert!(markdown.contains(text), "{text} in {markdown}");
    }
    let first: Value = serde_json::from_str(found.jsonl().lines().next().unwrap()).unwrap();
    let low = found.pass_at[&1].difference.low.unwrap();
    assert!(first["name"] == "pass@1" && (first["difference_low"].as_f64().unwrap() - low).abs() < 1e-12);

    assert_eq!(json!(found)["pass_at"]["1"]["difference"]["low"], low);
    let header = "version,section,name,tasks,baseline_name,candidate_name,baseline,baseline_low,baseline_high,\
        candidate,candidate_low,candidate_high,difference,difference_low,difference_high,change,\
        baseline_passed,baseline_failed,baseline_unjudged,candidate_passed,candidate_failed,candidate_unjudged,\
        baseline_cost_usd,baseline_tokens,candidate_cost_usd,candidate_tokens";
    assert_eq!(found.csv().lines().next(), Some(header));

    let same = Side::new("old", &snapshot).compare(Side::new("new", &snapshot)).await;
    assert!(same.unwrap_err().to_string().contains("hold the same runs"));
    let apart = side("old").filter("task_id = 'a'").compare(side("new").filter("task_id = 'b'")).await;
    assert!(apart.unwrap_err().to_string().contains("no task has a verdict on both sides"));
    let lenient = side("old").success("true").compare(side("new").success("true")).await.unwrap();
    assert_eq!(lenient.tasks.iter().filter(|task| task.change == TaskChange::Same).count(), 6);
}

#[tokio::test]
async fn a_later_snapshot_is_judged_by_its_new_runs() {
    let it = Fixture::memory().await;
    it.write("night-1.jsonl", tries("m", "rerun", "f", None) + &tries("m", "untouched", "p", None));
    it.write("rescored.json", tries("m", "rescored", "p", None));
    let earlier = it.ingest().await.snapshot;
    it.write("night-2.json", tries("m", "rerun", "p", None));
    it.write("rescored.json", tries("m", "rescored", "f", None) + " ");
    let later = it.ingest().await.snapshot;
    let found = Side::new("earlier", &earlier).compare(Side::new("later", &later)).await.unwrap();
    assert_eq!(changes(&found), json!([["rescored", "broke"], ["rerun", "fixed"], ["untouched", "same"]]));
    assert!(found.cost_usd.is_none() && found.html().contains("not stated on both sides"));

    // The rescored run has one key, and a different page on each side.
    let write = async |old: &str, new: &str| {
        let candidate = Side::new("later", &later).pages(new).time_zone("+09:00");
        let found = Side::new("earlier", &earlier).pages(old).compare(candidate).await.unwrap();
        found.write_html(it.scratch.path().join("comparison.html")).await.map(|()| found)
    };
    assert!(write("runs", "runs").await.unwrap_err().to_string().contains("needs a folder of its own"));
    assert!(!it.scratch.path().join("comparison.html").exists());
    let markdown = write("old", "new").await.unwrap().markdown();
    let links: Vec<_> = markdown.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).collect();
    assert_eq!(links.len(), 4);
    for link in links {
        let page = std::fs::read_to_string(it.scratch.path().join(link)).unwrap();
        assert!(page.contains(if link.starts_with("new") { "05:00 (+09:00)" } else { "20:00 (UTC)" }), "{link}");
    }
}

#[tokio::test]
async fn a_retried_run_is_one_try_and_a_clear_gain_is_called_one() {
    let it = Fixture::memory().await;
    let (first, sink) = (Script::new(), it.dataset.event_sink());
    sink.append(&[first.created("t0"), first.finished(2, Outcome::Interrupted)]).await.unwrap();
    sink.append(&Script { attempt: AttemptId::generate(), ..first }.whole("t0")).await.unwrap();
    it.write("old.jsonl", (0..12).map(|task| tries("old", &format!("t{task}"), "f", None)).collect::<String>());
    it.write("new.jsonl", (1..12).map(|task| tries("new", &format!("t{task}"), "p", None)).collect::<String>());
    let snapshot = it.ingest().await.snapshot;
    let new = Side::new("new", &snapshot).filter("model_name IS DISTINCT FROM 'old'");
    let found = Side::new("old", &snapshot).model("old").compare(new).await.unwrap();
    assert_eq!((found.tasks[0].candidate.passed.len(), found.tasks[0].candidate.unjudged.len()), (1, 0));
    assert!(found.markdown().contains("new passes more often: pass\\@1 is +100.0"), "{}", found.markdown());

    let new = Side::new("new", &snapshot).filter("model_name IS DISTINCT FROM 'old'").success("outcome = 'succeeded'");
    let found = Side::new("old", &snapshot).model("old").compare(new).await.unwrap();
    assert_eq!(found.tasks[0].candidate.passed.len(), 1, "the interrupted Attempt does not outvote its retry");
}

#[tokio::test]
async fn a_subagent_of_unknown_cost_makes_the_whole_cost_unknown() {
    let it = Fixture::memory().await;
    for task in ["a", "b"] {
        it.write(&format!("{task}.jsonl"), tries("old", task, "p", Some(1.0)) + &tries("new", task, "p", Some(3.0)));
    }
    let mut helper: Value = serde_json::from_str(&tries("local", "helping", "?", None)).unwrap();
    helper["extra"]["parent_trajectory"] = json!({"id": "new-a-0", "relation": "subagent"});
    it.write("helper.json", helper);
    let snapshot = it.ingest().await.snapshot;
    let side = |model: &str| Side::new(model, &snapshot).model(model);
    let found = side("old").compare(side("new")).await.unwrap();
    let each: Vec<_> = found.tasks.iter().map(|task| (task.candidate.cost_usd, task.candidate.tokens)).collect();
    assert_eq!((each, found.cost_usd.unwrap().tasks), (vec![(None, Some(20.0)), (Some(3.0), Some(10.0))], 1));

    let page = snapshot.trajectory_page(&found.tasks[0].candidate.passed[0], PageOptions::new()).await.unwrap();
    assert!(page.contains("18 with 1 subagent") && !page.contains("$3.00 with"));
}

#[tokio::test]
async fn the_higher_score_wins_where_both_sides_pass_or_both_fail() {
    for (weak, strong) in [(0.1, 0.9), (2.0, 9.0)] {
        let it = Fixture::memory().await;
        let runs = (0..12).flat_map(|task| {
            [("weak", "succeeded", weak), ("strong", "failed", strong + f64::from(task) / 1000.0)].map(
                |(model, outcome, reward)| {
                    let mut run: Value = serde_json::from_str(&tries(model, &task.to_string(), "p", None)).unwrap();
                    run["extra"] = json!({"task_id": task, "outcome": outcome, "reward": reward});
                    format!("{run}\n")
                },
            )
        });
        it.write("a.jsonl", runs.collect::<String>());
        let snapshot = it.ingest().await.snapshot;
        let side = |model: &str| Side::new(model, &snapshot).model(model);
        let comparison = side("weak").compare(side("strong")).await.unwrap();
        assert!((comparison.reward.unwrap().difference.value - (strong - weak + 0.0055)).abs() < 1e-9);
        assert!(comparison.markdown().contains("strong scores higher"), "{}", comparison.markdown());
    }
}

#[tokio::test]
async fn a_stated_reward_decides_and_one_model_is_one_row() {
    let it = Fixture::memory().await;
    let scored = |model: &str, task: &str, outcome: &str, reward: f64| {
        let mut run: Value = serde_json::from_str(&tries(model, task, "p", None)).unwrap();
        run["extra"] = json!({"task_id": task, "outcome": outcome, "reward": reward});
        format!("{run}\n")
    };
    let runs = [
        scored("old", "a", "completed", 0.9),
        scored("new", "a", "succeeded", 0.1),
        scored("old", "b", "failed", 1.0),
        scored("new", "b", "succeeded", 0.5),
        scored("openai/New", "c", "succeeded", 1.0),
    ];
    it.write("a.jsonl", runs.concat());
    let snapshot = it.ingest().await.snapshot;
    let side = |model: &str| Side::new(model, &snapshot).model(model);
    assert_eq!(changes(&side("old").compare(side("new")).await.unwrap()), json!([["b", "broke"], ["a", "same"]]));
    let dashboard = snapshot.dashboard(pchronicle_core::report::DashboardOptions::new()).await.unwrap();
    let rows = dashboard.jsonl();
    let rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let models =
        rows.filter(|row| row["section"] == "model").map(|row| json!([row["name"], row["runs"], row["succeeded"]]));
    assert_eq!(models.collect::<Value>(), json!([["new", 3, 1], ["old", 2, 1]]));
}
