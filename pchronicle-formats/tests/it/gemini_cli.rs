use pchronicle_core::format::{ReadErrorKind, ReadOptions};
use pchronicle_core::model::{LinkedRun, Relation, Trajectory, resolve};
use serde_json::{Value, json};

use crate::harness::*;

fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

#[test]
fn a_reply_that_is_written_three_times_is_one_step_and_a_rewound_one_still_counts() {
    let read = read(GEMINI);
    assert_eq!(read.diagnostics, []);
    let [Trajectory { run, steps, .. }] = &read.trajectories[..] else { panic!("{read:?}") };
    let said = ["user: Fix it.", "agent: Looking.", "user: ask a helper", "agent: ", "agent: Done."];
    assert_eq!(dialogue(&read.trajectories[0])[1..], said);
    assert_eq!((run.agent.name.as_deref(), run.session_id.as_deref()), (Some("gemini-cli"), Some("g-1")));
    assert_eq!((run.task.as_deref(), steps[2].reasoning.as_deref()), (Some("Fix it."), Some("Plan\nBuild first.")));
    let used = run.totals.usage;
    assert_eq!((used.prompt_tokens, used.completion_tokens, used.cached_tokens), (Some(600), Some(16), Some(60)));
    assert_eq!(
        endings(steps),
        [("c1", Some(true), Some(1500.0)), ("c2", Some(true), Some(1500.0)), ("c3", Some(false), Some(1000.0))]
    );
    assert_eq!(steps[2].tool_calls[1].result_text().unwrap(), "No such file.");
}

#[test]
fn a_subagent_is_linked_by_its_folder_and_to_the_call_that_names_it() {
    let child = lines(&[
        json!({"sessionId": "g-2", "projectHash": "p", "kind": "subagent"}),
        json!({"id": "k1", "type": "user", "content": "Help."}),
    ]);
    let child =
        pchronicle_formats::registry().read_all("chats/g-1/g-2.jsonl", child.as_bytes(), &ReadOptions::new()).unwrap();
    let cut = GEMINI.lines().take(3).collect::<Vec<_>>().join("\n");
    for (parent, call) in [(GEMINI, Some("c3")), (&cut, None)] {
        let parent = read(parent);
        let runs =
            [("a", &parent), ("b", &child)].map(|(path, it)| LinkedRun::new(path, 0, &it.trajectories[0].run.links));
        let found = resolve(&runs).remove(1).parent.unwrap();
        assert_eq!((found.relation, found.tool_call_id.as_deref()), (Relation::Subagent, call));
    }
}

#[test]
fn history_that_a_compression_writes_again_is_copied() {
    let again = lines(&[
        json!({"id": "n1", "type": "user", "content": [{"text": "So far, a fix."}]}),
        json!({"id": "n2", "type": "gemini", "content": [{"text": "Got it. Thanks for the additional context!"}], "tokens": null}),
        json!({"id": "n3", "type": "user", "content": [{"text": "Fix it."}]}),
        json!({"id": "n4", "type": "gemini", "content": [{"functionCall": {"id": "c1", "name": "run_shell_command"}}]}),
        json!({"id": "n5", "type": "user", "content": [{"functionResponse": {"id": "c1", "response": {"output": "cut"}}}]}),
        json!({"$patch": {"removeIds": ["m1"]}}),
        json!({"id": "n6", "type": "user", "content": [{"text": "Fix it."}]}),
    ]);
    let (before, after) =
        (read(GEMINI).trajectories.remove(0), read(GEMINI.to_owned() + &again).trajectories.remove(0));
    let added: Vec<_> =
        after.steps[before.steps.len()..].iter().map(|step| (step.source.as_str(), step.is_copied)).collect();
    assert_eq!(added, [("system", false), ("agent", true), ("user", true), ("agent", true), ("user", false)]);
    assert_eq!((after.run.totals.usage, endings(&after.steps)), (before.run.totals.usage, endings(&before.steps)));
}

#[test]
fn the_one_document_of_earlier_versions_and_its_migrated_copy_count_once() {
    let mut records = values(GEMINI);
    let mut document = records.remove(0);
    document["messages"] = records.into_iter().filter(|record| record["id"].is_string()).collect();
    let (old, new) = (read(format!("{document:#}")).trajectories.remove(0), read(GEMINI).trajectories.remove(0));
    assert_eq!((dialogue(&old), old.run.totals), (dialogue(&new), new.run.totals));
    let copies = resolve(&[LinkedRun::new("s.json", 0, &old.run.links), LinkedRun::new("s.jsonl", 0, &new.run.links)]);
    assert_eq!((copies[0].copied_steps.len(), &copies[1].copied_steps[..]), (0, &[2, 3, 4, 5, 6][..]));
}

#[test]
fn the_task_is_what_was_typed_and_not_what_it_expanded_to() {
    let expanded = json!({"id": "m", "type": "user", "content": "Review the diff with care.", "displayContent": [{"text": "/review"}]});
    let read = read(lines(&[json!({"sessionId": "g", "projectHash": "p"}), expanded]));
    assert_eq!(read.trajectories[0].run.task.as_deref(), Some("/review"));
}

#[test]
fn a_session_that_was_only_opened_has_no_run() {
    let opened = GEMINI.lines().take(2).collect::<Vec<_>>().join("\n");
    assert!(matches!(try_read(opened).unwrap_err().kind, ReadErrorKind::NoRuns("gemini-cli")));
}
