//! Every reply, total, reward and task counts once.

use pchronicle_core::format::Severity;
use pchronicle_core::model::{LinkedRun, Trajectory, resolve};
use serde_json::{Value, json};

use crate::harness::*;

/// The prompt tokens and the calls that some files come to, once copies are flagged.
fn totals(files: &[String]) -> (u64, u64) {
    let mut runs: Vec<(String, Trajectory)> = Vec::new();
    for (at, file) in files.iter().enumerate() {
        runs.extend(read(file).trajectories.into_iter().map(|run| (at.to_string(), run)));
    }
    let linked: Vec<_> = runs.iter().map(|(name, it)| LinkedRun::new(name, it.run.index, &it.run.links)).collect();
    resolve(&linked).iter().zip(&mut runs).for_each(|(resolution, (_, run))| resolution.apply(run));
    let totals = || runs.iter().map(|(_, it)| it.run.totals);
    (
        totals().filter_map(|it| it.usage.prompt_tokens).sum(),
        totals().map(|it| it.tool_calls - it.copied_tool_calls).sum(),
    )
}

/// A line that calls a tool, and the line of its result.
fn call(id: &str, request: Option<&str>, call: &str, prompt: u64) -> String {
    let line = |kind: &str, message: Value| json!({"type": kind, "uuid": format!("{kind}-{call}-{request:?}"), "sessionId": "s", "requestId": request, "message": message});
    let block = json!([{"type": "tool_use", "id": call, "name": "Read", "input": {}}]);
    let reply =
        line("assistant", json!({"id": id, "content": block, "usage": {"input_tokens": prompt, "output_tokens": 1}}));
    format!(
        "{reply}\n{}\n",
        line("user", json!({"content": [{"type": "tool_result", "tool_use_id": call, "content": "x"}]}))
    )
}

#[test]
fn separate_replies_with_one_message_id_each_count() {
    for id in ["msg_same", "msg_01AAAAAAAAAAAAAAAAAAAAAA"] {
        for requests in [[Some("a"), Some("b"), Some("c")], [None; 3]] {
            let log = call(id, requests[0], "t1", 100)
                + &call(id, requests[1], "t2", 200)
                + &call(id, requests[2], "t3", 300);
            assert_eq!(totals(std::slice::from_ref(&log)), (600, 3), "{log}");
            assert_eq!(totals(&[log.repeat(2), log.replace(r#""s""#, r#""fork""#)]), (600, 3), "{log}");
        }
    }
    let other = call("chatcmpl-1", None, "t2", 200).replace(r#""s""#, r#""other""#);
    assert_eq!(totals(&[call("chatcmpl-1", None, "t1", 100), other]), (300, 2));
}

#[test]
fn one_reply_counts_once_across_results_and_replays() {
    for request in [Some("a"), None] {
        assert_eq!(totals(&[call("m", request, "t1", 100) + &call("m", request, "t2", 100)]), (100, 2));
    }
    assert_eq!(totals(&[call("m", Some("a"), "t1", 100) + &call("m", Some("b"), "t1", 100)]), (100, 1));
}

#[test]
fn a_fork_and_its_parent_count_once_when_converted_apart() {
    let parent = claude_reply("parent", "m1", 1, 70, "");
    let fork = claude_reply("fork", "m1", 1, 70, "") + &claude_reply("fork", "m2", 2, 30, "");
    for target in ["atif", "storyline", "actf", "openai-rows"] {
        assert_eq!(totals(&[convert(&parent, target), convert(&fork, target)]).0, 100, "{target}");
        assert_eq!(totals(&[parent.clone(), convert(&convert(&fork, target), "atif")]).0, 100, "{target}");
    }
}

#[test]
fn a_codex_fork_that_is_converted_apart_counts_as_the_original_does() {
    let turn = codex_reply("one") + &codex_count(70, 70);
    let header = |payload| codex_line("session_meta", payload);
    let fork = header(r#"{"id":"f","forked_from_id":"p"}"#) + &turn + &codex_reply("two") + &codex_count(30, 100);
    let files = [header(r#"{"id":"p"}"#) + &turn, fork, header(r#"{"id":"stranger"}"#) + &turn];
    assert_eq!(totals(&files).0, 170);
    for target in ["atif", "storyline"] {
        assert_eq!(totals(&files.each_ref().map(|file| convert(file, target))).0, 170, "{target}");
    }
}

fn with_totals(metrics: Value, totals: Value) -> Value {
    let steps = json!([
        {"step_id": 1, "source": "agent", "message": "a", "metrics": metrics},
        {"step_id": 2, "source": "user", "message": "thanks"},
    ]);
    json!({"schema_version": "ATIF-v1.7", "trajectory_id": "t", "agent": {"name": "a", "version": "1"}, "steps": steps, "final_metrics": totals})
}

#[test]
fn final_metrics_count_where_the_steps_have_none() {
    let stated = json!({"total_prompt_tokens": 5000, "total_completion_tokens": 700, "total_cost_usd": 1.25});
    for (metrics, prompt) in
        [(Value::Null, 5000), (json!({"prompt_tokens": 0}), 5000), (json!({"prompt_tokens": 40}), 40)]
    {
        let text = with_totals(metrics, stated.clone()).to_string();
        assert_eq!(convert(&text, "atif").trim(), text);
        for text in [convert(&text, "storyline"), write(&read(&text).trajectories, "atif", true).0, text] {
            let read = read(text);
            let usage = read.trajectories[0].steps[0].usage;
            assert_eq!(
                (usage.prompt_tokens, usage.completion_tokens, usage.cost_usd),
                (Some(prompt), Some(700), Some(1.25))
            );
            assert_eq!(read.trajectories[0].run.totals.usage, usage);
            assert_eq!(reported(&read, Severity::Info).len(), usize::from(prompt == 40));
        }
    }
    for total in [5000, 1000] {
        let mut parent = with_totals(Value::Null, json!({"total_prompt_tokens": total}));
        parent["subagent_trajectories"] = json!([with_totals(Value::Null, json!({"total_prompt_tokens": 1000}))]);
        assert_eq!(totals(&[parent.to_string()]).0, total);
        assert_eq!(totals(&[convert(&parent.to_string(), "storyline")]).0, total);
    }
}

#[test]
fn a_run_and_its_steps_spell_one_model_alike() {
    for (asked, answered, is_same) in [
        ("openai/gpt-4o", "gpt-4o", true),
        ("openai/gpt-4o", "gpt-4o-2024-08-06", true),
        ("claude-sonnet-4-5", "anthropic/Claude-Sonnet-4-5-20250929", true),
        ("openai/gpt-4o", "gpt-4o-mini", false),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", false),
        ("ann/tuned", "bob/tuned", false),
    ] {
        let mut run = with_totals(Value::Null, Value::Null);
        (run["agent"]["model_name"], run["steps"][0]["model_name"]) = (asked.into(), answered.into());
        let step = &read(run.to_string()).trajectories[0].steps[0];
        assert_eq!(step.model_name.as_deref(), Some(if is_same { asked } else { answered }));
        assert_eq!(step.extra.get("stated_model_name"), is_same.then(|| answered.into()));
    }
}

#[test]
fn atif_needs_a_step() {
    assert_eq!(faults(&atif("")), ["$.steps"]);
    assert_eq!(faults(&write(&read(atif("")).trajectories, "atif", true).0), [""; 0]);
}

fn chat(members: &str) -> String {
    format!(r#"{{{members},"messages":[{{"role":"user","content":"q"}},{{"role":"assistant","content":"a"}}]}}"#)
}

#[test]
fn a_named_reward_counts_if_it_is_the_only_one() {
    for (rewards, reward, warnings) in
        [(r#"{"pass":1}"#, Some(1.0), 0), (r#"{"style":0.5,"reward":0}"#, Some(0.0), 0), (r#"{"a":1,"b":0}"#, None, 1)]
    {
        let read = read(chat(&format!(r#""rewards":{rewards}"#)));
        assert_eq!((read.trajectories[0].run.reward, read.report.warnings), (reward, warnings), "{rewards}");
    }
}

#[test]
fn a_whole_number_names_one_task_however_it_is_spelt() {
    for (id, name) in [("7", "7"), ("7.0", "7"), ("7e0", "7"), ("7.5", "7.5"), (r#""7.0""#, "7.0")] {
        let run = &read(chat(&format!(r#""task_id":{id}"#))).trajectories[0].run;
        assert_eq!((run.task_id.as_deref(), run.task.as_deref()), (Some(name), Some(name)));
    }
}

#[test]
fn actf_is_correct_by_the_reward() {
    let written = convert(&chat(r#""outcome":"succeeded","reward":0.1"#), "actf");
    assert_eq!(values(&written)[0]["attempts"]["1"]["correct"], false);
}
