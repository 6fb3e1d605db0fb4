use pchronicle_core::format::Severity;
use pchronicle_core::model::{Relation, Target};

use crate::harness::*;

#[test]
fn every_column_is_filled() {
    let read = read(ATIF);
    let [root, child] = &read.trajectories[..] else { panic!("{read:?}") };
    let run = &root.run;
    assert_eq!(
        (run.task.as_deref(), run.outcome.as_deref(), run.reward),
        (Some("parser-7"), Some("succeeded"), Some(1.0))
    );
    assert_eq!(run.finished_at.unwrap().duration_since(run.started_at.unwrap()).unwrap().as_secs(), 4);
    assert_eq!(
        (run.totals.usage.prompt_tokens, run.totals.usage.cached_tokens, run.totals.usage.cost_usd),
        (Some(250), Some(80), Some(0.001))
    );
    assert_eq!(dialogue(root), ["user: Fix the naïve parser.", "agent: Looking.", "agent: Fixed."]);
    let (step, call) = (&root.steps[1], &root.steps[1].tool_calls[0]);
    assert_eq!((step.model_name.as_deref(), step.latency_ms), (Some("model-a"), Some(812.0)));
    assert_eq!(call.arguments.as_json_text(), r#"{"command":"make test","timeout":1.50}"#);
    assert_eq!(
        (call.result_text().as_deref(), call.is_error(), call.duration_ms),
        (Some("1 failed"), Some(true), Some(40.5))
    );
    let link = child.run.links.parent.as_ref().unwrap();
    assert_eq!(
        (&link.target, link.relation, link.step_id, link.tool_call_id.as_deref()),
        (&Target::Index(0), Relation::Subagent, Some(2), Some("c2"))
    );
    assert_eq!(
        (child.run.session_id.as_deref(), child.run.reward, child.run.totals.usage.prompt_tokens),
        (Some("s-1"), None, None)
    );
}

#[test]
fn copied_context_is_kept_flagged_and_left_out_of_totals() {
    let run = &read(atif(
        r#"{"step_id":1,"source":"agent","message":"","is_copied_context":true,"metrics":{"prompt_tokens":100}},
           {"step_id":2,"source":"agent","message":"","metrics":{"prompt_tokens":20}}"#,
    ))
    .trajectories[0];
    assert_eq!((run.run.totals.usage.prompt_tokens, run.steps.len(), run.steps[0].is_copied), (Some(20), 2, true));
}

#[test]
fn a_result_for_no_call_is_kept_unlinked_and_exported_validly() {
    let read = read(atif(
        r#"{"step_id":1,"source":"agent","message":"","tool_calls":[{"tool_call_id":"a","function_name":"f","arguments":{}}],
            "observation":{"results":[{"source_call_id":"ghost","content":"boo"}]}}"#,
    ));
    assert_eq!(reported(&read, Severity::Warning), [(2, "no call has the id \"ghost\"; the result is kept unlinked")]);
    let (written, _) = write(&read.trajectories, "atif", false);
    assert_eq!(faults(&written), [""; 0]);
    for step in [&read.trajectories[0].steps[0], &self::read(written).trajectories[0].steps[0]] {
        assert_eq!((step.results[0].content.text.as_str(), step.tool_calls[0].results.len()), ("boo", 0));
        assert!(step.extra_json().unwrap().as_json_text().contains("boo"));
    }
}

#[test]
fn results_find_their_calls() {
    let call = |id: &str| format!(r#"{{"tool_call_id":"{id}","function_name":"f","arguments":{{}}}}"#);
    let steps = [
        format!(r#"{{"step_id":1,"source":"agent","message":"","tool_calls":[{}],"observation":{{"results":[{{"content":"sole"}}]}}}}"#, call("x")),
        format!(r#"{{"step_id":2,"source":"agent","message":"","tool_calls":[{},{}],"observation":{{"results":[{{"content":"whose?"}}]}}}}"#, call("x"), call("y")),
        r#"{"step_id":3,"source":"system","message":null,"observation":{"results":[{"source_call_id":"x","content":{"late":1}}]}}"#.to_owned(),
        r#"{"step_id":4,"source":"agent","message":"","tool_calls":[{"id":"z","name":"g","arguments":[1],"result":"inside"}]}"#.to_owned(),
        r#"{"step_id":5,"source":"agent","message":"","tool_calls":[{"id":"w","name":"g"}],"observation":{"content":"bare"}}"#.to_owned(),
    ];
    let run = &read(atif(&steps.join(","))).trajectories[0];
    let results: Vec<_> = run
        .steps
        .iter()
        .flat_map(|step| &step.tool_calls)
        .map(|call| call.result_text().unwrap_or("-".into()))
        .collect();
    assert_eq!(results, ["sole", r#"{"late":1}"#, "-", "inside", "bare"]);
    assert_eq!(run.steps[1].results[0].content.text, "whose?");
}

#[test]
fn free_form_facts_may_have_any_type() {
    let facts = |extra: &str| {
        let read = read(ATIF.replace(r#"{"task": "parser-7", "reward": 1.0, "success": true}"#, extra));
        let run = read.trajectories[0].run.clone();
        (run.task.unwrap(), run.outcome, run.reward)
    };
    assert_eq!(
        facts(r#"{"task": 7, "reward": "0.5", "status": "timeout"}"#),
        ("7".into(), Some("timeout".into()), Some(0.5))
    );
    assert_eq!(facts(r#"{"task": {"id": "t"}, "reward": {"value": true}}"#), ("t".into(), None, Some(1.0)));
    assert_eq!(facts(r#"["no object"]"#), ("Fix the naïve parser.".into(), None, None));
}

#[test]
fn repeated_step_ids_are_made_unique() {
    let read =
        read(atif(r#"{"step_id":1,"source":"user","message":""},{"step_id":1,"source":"assistant","message":""}"#));
    assert_eq!(read.trajectories[0].steps.iter().map(|step| step.step_id).collect::<Vec<_>>(), [1, 2]);
    assert_eq!(read.report.warnings, 2);
}

#[test]
fn validation_gives_the_path_of_each_fault() {
    assert_eq!(faults(ATIF), ["$.steps[1].metrics.latency_ms", "$.unlisted"]);
    let broken = atif(
        r#"{"step_id":2,"source":"user","message":null,"model_name":"m","timestamp":"noon"},
           {"step_id":2,"source":"agent","message":[{"type":"image"}],"llm_call_count":0,"metrics":{},
            "observation":{"results":[{"source_call_id":"x","subagent_trajectory_ref":[{"session_id":"s"}]}]}}"#,
    );
    let expected = [
        "[0].message",
        "[0].timestamp",
        "[1].message[0]",
        "[0].step_id",
        "[0].model_name",
        "[1].metrics",
        "[1].observation.results[0].source_call_id",
        "[1].observation.results[0].subagent_trajectory_ref[0]",
    ];
    let sound = atif(r#"{"step_id":1,"source":"user","message":"q"}"#);
    assert_eq!(faults(&format!("[{sound},{broken}]")), expected.map(|path| format!("$[1].steps{path}")));
    assert_eq!(faults(&sound.replace("1.7", "1.6")), ["$.session_id"]);
}

#[test]
fn data_that_only_resembles_parts_or_messages_stays_searchable() {
    for data in [r#"[{"type":"file","name":"a.rs"}]"#, r#"[{"role":"admin","name":"Ann"}]"#, r#"["a","b"]"#] {
        let read = read(atif(&format!(r#"{{"step_id":1,"source":"user","message":{data}}}"#)));
        assert_eq!(read.trajectories[0].steps[0].message.text, data);
    }
}

#[test]
fn a_reward_that_is_no_plain_number_is_reported() {
    let read = read(ATIF.replace(r#""reward": 1.0"#, r#""reward": "0,5""#));
    assert_eq!((read.trajectories[0].run.reward, read.diagnostics[0].path.as_deref()), (None, Some("$.extra.reward")));
}
