use pchronicle_core::format::Severity;

use crate::harness::*;

#[test]
fn chats_link_results_by_id_and_by_name() {
    let read = read(CHATS);
    assert_eq!(dialogue(&read.trajectories[0]), ["system: Be brief.", "user: Weather?", "agent: ", "agent: Rain."]);
    let calls = read.trajectories.iter().flat_map(|run| &run.steps).flat_map(|step| &step.tool_calls);
    let calls: Vec<_> =
        calls.map(|call| format!("{} {} {}", call.tool_call_id, call.arguments, call.result_text().unwrap())).collect();
    assert_eq!(calls, [r#"call_1 {"city":"Oslo"} rain"#, r#"call_2 "print(1)" 1"#, r#"step-2-tool-0 "{broken" noon"#]);
    assert_eq!((read.trajectories[0].run.reward, read.diagnostics.len()), (Some(1.0), 0));
}

#[test]
fn every_container_of_chats_is_read() {
    let message = r#"{"role":"user","content":"a"}"#;
    let (array, record) = (format!("[{message},{message}]"), format!(r#"{{"messages":[{message},{message}]}}"#));
    for (text, runs) in [
        (array.clone(), 1),
        (format!("{array}\n{array}"), 2),
        (format!("[{array},{array}]"), 2),
        (format!("{message}\n{message}"), 1),
        (record.clone(), 1),
        (format!("[{record},{record}]"), 2),
    ] {
        assert_eq!(
            read(&text).trajectories.iter().map(|run| run.steps.len()).collect::<Vec<_>>(),
            vec![2; runs],
            "{text}"
        );
        assert!(same_json(&convert(&text, "openai-messages"), &text), "{text}");
    }
}

#[test]
fn a_result_that_comes_first_goes_to_the_next_step() {
    let read =
        read(r#"{"messages":[{"role":"tool","tool_call_id":"x","content":"early"},{"role":"user","content":"a"}]}"#);
    assert_eq!((read.trajectories[0].steps[0].results[0].content.text.as_str(), read.report.warnings), ("early", 1));
}

#[test]
fn unsorted_rows_of_a_tool_loop_give_each_step_once() {
    let read = read(ROWS);
    let run = &read.trajectories[0];
    assert_eq!(dialogue(run), ["system: Be brief.", "user: List.", "agent: ", "agent: One file."]);
    assert_eq!(
        run.steps.iter().map(|step| (step.step_id, step.is_copied)).collect::<Vec<_>>(),
        [(1, true), (2, false), (3, false), (5, false)]
    );
    assert_eq!(run.steps[2].tool_calls[0].result_text().as_deref(), Some("f"));
    assert_eq!((run.run.totals.usage.prompt_tokens, run.run.reward), (Some(40), Some(0.5)));
    assert_eq!((run.run.agent.name.as_deref(), run.run.outcome.as_deref()), (Some("harness"), Some("completed")));
    let call = &read.trajectories[1].steps[1].tool_calls[0];
    assert_eq!((call.tool_call_id.as_str(), call.arguments.as_json_text()), ("embedded-1-run", r#"{"cmd":"ls"}"#));
}

#[test]
fn bad_rows_are_named_and_the_rest_are_read() {
    let row = |session: &str, step: &str, reply: &str| {
        format!(
            r#"{{"session_id":"{session}","step_id":{step},"response":{{"role":"assistant","content":"{reply}"}}}}"#
        )
    };
    let rows = [
        row("a", "1", "ok"),
        row("a", "1", "twice"),
        row("", "2", "x"),
        row("a", "0", "x"),
        row("a", "3", ""),
        row("a", &i64::MAX.to_string(), "x"),
    ];
    let read = read(rows.join("\n"));
    assert_eq!(dialogue(&read.trajectories[0]), ["agent: ok"]);
    assert_eq!(reported(&read, Severity::Error).iter().map(|error| error.0).collect::<Vec<_>>(), [2, 3, 4, 5, 6]);
    assert_eq!(faults(&rows.join("\n")), ["$.step_id", "$.session_id", "$.step_id", "$", "$.step_id"]);
    assert!(refusal(r#"{"session_steps":[]}"#).contains("no rows"));
}

#[test]
fn a_response_may_be_text_or_a_whole_completion() {
    let row = |response: &str| {
        let history =
            r#"[{"role":"user","content":"Q1"},{"role":"assistant","content":"A"},{"role":"user","content":"Q2"}]"#;
        format!(r#"{{"session_id":"s","step_id":2,"messages":{history},"response":{response}}}"#)
    };
    for response in [r#""B""#, r#"{"choices":[{"message":{"role":"assistant","content":"B"}}]}"#] {
        assert_eq!(dialogue(&read(row(response)).trajectories[0]).last().unwrap(), "agent: B");
    }
    assert!(refusal(row(r#"{"text":"B"}"#)).contains("neither a message"));
}

#[test]
fn rows_come_back_as_they_were_under_either_name() {
    assert!(["openai-rows", "openai-messages"].iter().all(|format| same_json(&convert(ROWS, format), ROWS)));
}

#[test]
fn written_rows_carry_the_last_results_and_distinct_sessions() {
    let written = convert(ATIF, "openai-rows");
    let sessions: Vec<_> = read(&written).trajectories.iter().map(|run| run.run.session_id.clone().unwrap()).collect();
    assert_eq!(sessions, ["s-1", "s-1#2"]);
    let ends_on_a_result = &read(convert(CHATS, "openai-rows")).trajectories[1];
    assert_eq!(ends_on_a_result.steps[1].tool_calls[0].result_text().as_deref(), Some("noon"));
}

#[test]
fn validation_wants_each_call_answered() {
    assert_eq!((faults(CHATS), faults(ROWS)), (vec![], vec![]));
    let unanswered = CHATS.replace(r#""tool_call_id": "call_2""#, r#""tool_call_id": "call_9""#);
    assert_eq!(faults(&unanswered), ["$.messages[3].tool_call_id", "$.messages[5]"]);
}

#[test]
fn validation_refuses_a_repeated_call_id_and_a_call_without_the_body_of_its_type() {
    let call = r#"{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}"#;
    let chat = |calls: &str| {
        let (asked, answered) =
            (r#"{"role": "user", "content": "Hi"}"#, r#"{"role": "tool", "tool_call_id": "c", "content": "ok"}"#);
        format!(r#"{{"messages": [{asked}, {{"role": "assistant", "tool_calls": [{calls}]}}, {answered}]}}"#)
    };
    assert!(faults(&chat(call)).is_empty());
    assert_eq!(faults(&chat(&format!("{call}, {call}"))), ["$.messages[1].tool_calls[1].id"]);
    let mistyped = call.replace(r#""type": "function""#, r#""type": "custom""#);
    assert_eq!(faults(&chat(&mistyped)), ["$.messages[1].tool_calls[0].custom"]);
}
