use pchronicle_core::model::{LinkedRun, Relation, Trajectory, resolve};
use serde_json::json;

use crate::harness::*;

fn only(text: impl ToString) -> Trajectory {
    let mut read = read(text.to_string());
    assert_eq!((read.trajectories.len(), read.diagnostics), (1, Vec::new()));
    read.trajectories.remove(0)
}

#[test]
fn an_export_is_known_whatever_its_ids_look_like() {
    assert_eq!(dialogue(&only(OPENCODE.replace("ses_", "session-"))), dialogue(&only(OPENCODE)));
}

#[test]
fn an_export_has_its_prompts_calls_failures_and_tokens() {
    let session = only(OPENCODE);
    assert_eq!(
        dialogue(&session),
        ["user: Fix it.", "system: 1: all:", "agent: Looking.", "user: Be quick.", "agent: Done."]
    );
    let Trajectory { run, steps, .. } = &session;
    let facts = [&run.agent.name, &run.agent.model_name, &run.session_id, &run.task, &run.outcome]
        .map(|it| it.as_deref().unwrap());
    assert_eq!(facts, ["opencode", "model-o", "ses_1", "Fix it.", "completed"]);
    let used = run.totals.usage;
    assert_eq!((used.prompt_tokens, used.completion_tokens, used.cached_tokens), (Some(300), Some(11), Some(60)));
    assert_eq!((used.cost_usd, steps[4].usage.cost_usd), (Some(0.5), None));
    assert_eq!(
        endings(steps),
        [("c1", Some(true), Some(1500.0)), ("c2", Some(true), Some(4.0)), ("c3", Some(false), Some(2000.0))]
    );
    let as_served = only(&values(OPENCODE)[0]["messages"]);
    assert_eq!((dialogue(&as_served), as_served.run.totals), (dialogue(&session), run.totals));
}

#[test]
fn a_message_of_an_earlier_version_has_a_step_for_each_model_call() {
    let call = |input: u64| {
        let tokens = json!({"input": input, "output": 10, "reasoning": 4, "cache": {"read": 0, "write": 0}});
        [json!({"type": "step-start"}), json!({"type": "step-finish", "tokens": tokens})]
    };
    let info = json!({"sessionID": "ses_1", "role": "assistant", "tokens": call(70)[1]["tokens"]});
    let parts = [call(50), call(70)].concat();
    let session = only(json!({"info": info, "parts": parts}));
    let billed: Vec<_> =
        session.steps.iter().map(|step| (step.usage.prompt_tokens, step.usage.completion_tokens)).collect();
    assert_eq!(billed, [(Some(50), Some(10)), (Some(70), Some(10))]);
}

#[test]
fn a_failed_model_call_has_unknown_tokens_and_ends_the_run() {
    let info = json!({"sessionID": "ses_1", "role": "assistant", "error": {"name": "APIError"}, "tokens": {"input": 0, "output": 0}});
    let session = only(json!({"info": info, "parts": []}));
    assert_eq!((session.run.outcome.as_deref(), session.run.totals.usage.prompt_tokens), (Some("error"), None));
}

#[test]
fn a_subagent_names_its_parent_and_a_fork_is_known_by_its_copies() {
    let prompt = |session: &str| json!({"info": {"sessionID": session, "role": "user", "agent": "general", "time": {"created": 1769871609000u64}}, "parts": [{"type": "text", "text": session}]});
    let child = only(json!({"info": {"id": "ses_2", "parentID": "ses_1"}, "messages": [prompt("ses_2")]}));
    let mut fork = values(&OPENCODE.replace("ses_1", "ses_3").replace("msg_", "msg_9")).remove(0);
    fork["messages"].as_array_mut().unwrap().push(prompt("ses_3"));
    fork["info"]["time"]["created"] = 1769871608000u64.into();
    // The original goes on only after the fork has.
    let (mut original, mut later) = (values(OPENCODE).remove(0), prompt("ses_1"));
    later["info"]["time"]["created"] = 1769871700000u64.into();
    original["messages"].as_array_mut().unwrap().push(later);
    let sessions = [("a", only(original)), ("b", child), ("c", only(fork))];
    let found = resolve(&sessions.each_ref().map(|(path, it)| LinkedRun::new(path, 0, &it.run.links)));
    let parent = |at: usize| found[at].parent.as_ref().map(|it| (it.run, it.relation, it.tool_call_id.as_deref()));
    assert_eq!([parent(1), parent(2)], [Some((0, Relation::Subagent, Some("c3"))), Some((0, Relation::Fork, None))]);
    assert_eq!(found[2].copied_steps, [1, 2, 3, 4, 5]);
    assert_eq!(sessions[1].1.run.extra.get("agent_type").unwrap().as_json_text(), "\"general\"");
}

#[test]
fn the_event_stream_is_refused_by_name() {
    assert!(refusal(r#"{"type":"text","sessionID":"ses_1","part":{}}"#).contains("opencode run --format json"));
}
