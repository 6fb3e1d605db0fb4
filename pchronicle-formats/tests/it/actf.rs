use crate::harness::*;

#[test]
fn attempts_are_runs_in_file_order_with_their_verdicts() {
    let read = read(ACTF);
    let facts: Vec<_> = read
        .trajectories
        .iter()
        .map(|t| {
            (
                t.run.session_id.as_deref().unwrap(),
                t.run.task.as_deref().unwrap(),
                t.run.outcome.as_deref().unwrap(),
                t.run.reward,
            )
        })
        .collect();
    assert_eq!(
        facts,
        [("sort#attempt-10", "sort", "failed", None), ("sort#attempt-2", "sort", "succeeded", Some(0.75))]
    );
    let paths: Vec<_> = read.diagnostics.iter().map(|it| it.path.as_deref()).collect();
    assert_eq!(paths, [Some(r#"$.attempts["10"].trajectory[3].message.usage"#)]);
}

#[test]
fn calls_of_every_style_count_once() {
    let run = &read(ACTF).trajectories[1];
    let calls: Vec<_> = run.steps.iter().flat_map(|step| &step.tool_calls).collect();
    let seen: Vec<_> =
        calls.iter().map(|call| (&*call.tool_call_id, &*call.function_name, call.arguments.as_json_text())).collect();
    assert_eq!(
        seen,
        [
            ("i1", "command_execution", r#"{"command":"sort f"}"#),
            ("step-7-tool-0", "submit", r#"{"ok":true}"#),
            ("step-7-tool-1", "note", r#"{"text":"hi"}"#)
        ]
    );
    assert_eq!(
        (calls[0].result_text().as_deref(), calls[0].is_error(), calls[0].duration_ms),
        (Some("a\nb"), Some(false), Some(3.0))
    );
    assert_eq!((run.steps[1].step_id, run.steps[1].usage.prompt_tokens), (7, None));
}

#[test]
fn an_event_log_gives_steps_and_no_tokens() {
    let run = &read(ACTF).trajectories[0];
    assert_eq!(dialogue(run), ["user: Sort it.", "agent: One\nTwo"]);
    let (step, call) = (&run.steps[1], &run.steps[1].tool_calls[0]);
    assert_eq!(
        (step.reasoning.as_deref(), step.model_name.as_deref(), step.usage.prompt_tokens),
        (Some("Look first."), Some("model-a"), None)
    );
    assert_eq!(
        (call.result_text().as_deref(), call.is_error(), call.duration_ms),
        (Some("denied"), Some(true), Some(7.0))
    );
    assert_eq!(run.run.finished_at.unwrap().duration_since(run.run.started_at.unwrap()).unwrap().as_secs(), 9);
}

#[test]
fn the_bare_form_is_one_run_with_no_outcome() {
    let bare = r#"{"schema_version":"ACTF_v1.0","system_prompt":"Be brief.","tools":[{"type":"function"}],"steps":[{"step_id":1,
        "user_content":[{"type":"text","text":"Go."}],"assistant_content":{"content":"Gone."},"metric":{"prompt_tokens_len":9,"cache_read_tokens_len":4}}]}"#;
    let run = &read(bare).trajectories[0];
    assert_eq!(
        (run.run.session_id.as_deref(), &run.run.outcome, run.run.totals.usage.cached_tokens),
        (Some("file"), &None, Some(4))
    );
    assert_eq!(
        dialogue(&read(convert(bare, "atif")).trajectories[0]),
        ["system: Be brief.", "user: Go.", "agent: Gone."]
    );
}

#[test]
fn repeated_prompts_become_one_step_each() {
    assert_eq!(
        dialogue(&read(convert(ACTF, "atif")).trajectories[1]),
        ["system: Be brief.", "user: Sort it.", "agent: ", "agent: Done."]
    );
}

#[test]
fn other_formats_fold_into_prompts_and_invent_no_verdict() {
    let written = convert(CHATS, "actf");
    let task = &values(&written)[0];
    let step = &task["attempts"]["1"]["trajectory"]["steps"][0];
    assert_eq!(
        (&step["system_prompt"], &step["user_content"], &task["category"]),
        (&"Be brief.".into(), &"Weather?".into(), &"unknown".into())
    );
    assert_eq!(step["tools"], step["assistant_content"]["tool_calls"]);
    let run = &read(written).trajectories[0].run;
    assert_eq!((&run.outcome, run.started_at, run.reward), (&None, None, Some(1.0)));
}

#[test]
fn validation_gives_the_path_of_each_fault() {
    assert_eq!(faults(ACTF), [""; 0]);
    let broken = ACTF.replace(r#""k": 12"#, r#""k": 1"#).replace(r#""step_id": 7"#, r#""step_id": 3"#).replacen(
        r#""id": "i1""#,
        r#""id": "other""#,
        1,
    );
    let steps = r#"$.attempts["2"].trajectory.steps"#;
    assert_eq!(
        faults(&broken),
        [
            "$.attempts_tried".to_owned(),
            format!("{steps}[0].assistant_content.tool_calls"),
            format!("{steps}[1].step_id")
        ]
    );
}

#[test]
fn an_outcome_among_the_extra_data_does_not_overrule_the_verdict() {
    let mut task = values(ACTF).remove(0);
    for attempt in task["attempts"].as_object_mut().unwrap().values_mut() {
        (attempt["correct"], attempt["extra"]) = (true.into(), serde_json::json!({"outcome": "submitted"}));
    }
    assert_eq!(read(task.to_string()).trajectories[0].run.outcome.as_deref(), Some("succeeded"));
}

#[test]
fn a_change_of_model_does_not_reach_back_to_earlier_replies() {
    let reply = r#"{"type":"message","message":{"role":"assistant","content":"Hi"}}"#;
    let events = format!(r#"[{reply},{{"type":"model_change","modelId":"late"}},{reply}]"#);
    let runs = read(format!(r#"{{"task_id":"t","attempts":{{"1":{{"trajectory":{events}}}}}}}"#)).trajectories;
    let models: Vec<_> = runs[0].steps.iter().map(|step| step.model_name.as_deref()).collect();
    assert_eq!((models, runs[0].run.agent.model_name.as_deref()), (vec![None, Some("late")], Some("late")));
}
