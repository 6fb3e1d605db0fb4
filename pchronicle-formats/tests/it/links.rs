//! Parents and copied context across files.

use std::collections::BTreeMap;

use pchronicle_core::model::{LinkedRun, Links, resolve};

use crate::harness::*;

/// For each file's run: its own prompt tokens, and `relation parent@step`. Checks that order is immaterial,
/// and that links survive being stored.
pub(crate) fn resolved(files: &[(&str, String)]) -> Vec<(u64, String)> {
    let once = |files: Vec<&(&str, String)>| {
        let mut runs: Vec<_> =
            files.iter().flat_map(|(name, text)| read(text).trajectories.into_iter().map(|run| (*name, run))).collect();
        let stored: Vec<Links> = runs
            .iter()
            .map(|(_, t)| serde_json::from_str(&serde_json::to_string(&t.run.links).unwrap()).unwrap())
            .collect();
        let linked: Vec<_> =
            runs.iter().zip(&stored).map(|((name, t), links)| LinkedRun::new(name, t.run.index, links)).collect();
        let mut outcome = BTreeMap::new();
        for (at, resolution) in resolve(&linked).into_iter().enumerate() {
            let tokens = |run: &pchronicle_core::model::Trajectory| run.run.totals.usage.prompt_tokens.unwrap_or(0);
            resolution.apply(&mut runs[at].1);
            let parent = resolution.parent.map(|parent| {
                format!("{} {}@{}", parent.relation.as_str(), runs[parent.run].0, parent.step_id.unwrap_or(0))
            });
            outcome.insert(
                (runs[at].0.to_owned(), runs[at].1.run.index),
                (tokens(&runs[at].1), parent.unwrap_or_default()),
            );
        }
        outcome.into_values().collect::<Vec<_>>()
    };
    let forward = once(files.iter().collect());
    assert_eq!(forward, once(files.iter().rev().collect()));
    forward
}

fn expect<const N: usize>(rows: [(u64, &str); N]) -> Vec<(u64, String)> {
    rows.map(|(tokens, parent)| (tokens, parent.to_owned())).to_vec()
}

#[test]
fn a_claude_fork_pays_only_for_what_is_new() {
    let fork = claude_reply("f", "m1", 0, 70, "") + &claude_reply("f", "m2", 9, 30, "");
    assert_eq!(
        resolved(&[("z", claude_reply("p", "m1", 0, 70, "")), ("a", fork.clone())]),
        expect([(30, "fork z@1"), (70, "")])
    );
    let went_on = claude_reply("p", "m1", 0, 70, "") + &claude_reply("p", "m3", 5, 1, "");
    assert_eq!(resolved(&[("z", went_on), ("a", fork.clone())]), expect([(30, "fork z@1"), (71, "")]));
    assert_eq!(resolved(&[("a", fork.clone())]), expect([(100, "")]));
    assert_eq!(
        resolved(&[("one", claude_reply("p", "m1", 0, 70, "") + &fork)]),
        expect([(70, ""), (30, "fork one@1")])
    );
}

#[test]
fn a_subagent_file_is_a_child_of_its_session() {
    let call =
        claude_reply("s", "m1", 0, 10, "").replace(r#""type":"text""#, r#""type":"tool_use","id":"t","name":"Agent""#);
    let result = r#"{"type":"user","sessionId":"s","toolUseResult":{"agentId":"x","totalTokens":90},"message":{"content":[{"type":"tool_result","tool_use_id":"t"}]}}"#;
    let child = ("s/subagents/agent-x.jsonl", claude_reply("s", "m2", 1, 90, r#","isSidechain":true,"agentId":"x""#));
    assert_eq!(
        resolved(&[("s.jsonl", call.clone() + result), child.clone()]),
        expect([(10, ""), (90, "subagent s.jsonl@1")])
    );
    assert_eq!(resolved(&[("s.jsonl", call), child]), expect([(10, ""), (90, "subagent s.jsonl@0")]));
}

#[test]
fn a_subagents_subagent_is_its_child() {
    let within = |agent: &str| format!(r#","isSidechain":true,"agentId":"{agent}""#);
    let call = claude_reply("s", "m2", 1, 20, &within("a"))
        .replace(r#""type":"text""#, r#""type":"tool_use","id":"t","name":"Agent""#);
    let result = r#"{"type":"user","sessionId":"s","isSidechain":true,"agentId":"a","toolUseResult":{"agentId":"b"},"message":{"content":[{"type":"tool_result","tool_use_id":"t"}]}}"#;
    let files = [
        ("a", call + result),
        ("b", claude_reply("s", "m3", 2, 30, &within("b"))),
        ("s", claude_reply("s", "m1", 0, 10, "")),
    ];
    assert_eq!(resolved(&files), expect([(20, "subagent s@0"), (30, "subagent a@1"), (10, "")]));
}

#[test]
fn a_fork_that_is_concatenated_before_its_parent_stays_apart() {
    let parent = codex_line("session_meta", r#"{"id":"p"}"#) + &turn("1", 70, 70);
    let fork = codex_line("session_meta", r#"{"id":"f","forked_from_id":"p"}"#) + &parent + &turn("2", 30, 100);
    let both = fork.replace("15:00:00", "16:00:00") + &parent;
    assert_eq!(resolved(&[("both", both)]), expect([(30, "fork both@1"), (70, "")]));
}

#[test]
fn a_path_wins_over_a_name_in_another_folder() {
    let step = r#"{"step_id":1,"source":"system","message":"","observation":{"results":[{"subagent_trajectory_ref":[{"session_id":"sub","trajectory_path":"kid.json"}]}]}}"#;
    let main = atif(step).replace("v1.7", "v1.6");
    let kid = atif("").replacen('{', r#"{"session_id":"sub","#, 1);
    let files = [("a/main.json", main.clone()), ("b/kid.json", kid), ("b/main.json", main)];
    assert_eq!(resolved(&files), expect([(0, ""), (0, "subagent b/main.json@1"), (0, "")]));
}

fn turn(id: &str, last: u64, total: u64) -> String {
    codex_line("turn_context", &format!(r#"{{"turn_id":"{id}"}}"#)) + &codex_reply(id) + &codex_count(last, total)
}

#[test]
fn a_codex_fork_pays_only_for_what_is_new() {
    for first in ["1", "019f8fd1-0cf7-7d32-b7cb-86d980f60d88"] {
        let parent = codex_line("session_meta", r#"{"id":"p"}"#) + &turn(first, 70, 70);
        let fork = |id: &str| {
            codex_line("session_meta", &format!(r#"{{"id":"{id}","forked_from_id":"p"}}"#))
                + &parent
                + &turn(id, 30, 100)
        };
        assert_eq!(resolved(&[("a", fork("f")), ("z", parent.clone())]), expect([(30, "fork z@1"), (70, "")]));
        let orphans = resolved(&[("a", fork("f")), ("b", fork("g"))]);
        assert_eq!(orphans[0].0 + orphans[1].0, 130);
    }
}

#[test]
fn threads_that_merely_count_their_turns_alike_share_nothing() {
    let thread = |header: &str| codex_line("session_meta", header) + &turn("1", 5, 5);
    let child = r#"{"id":"c","source":{"subagent":{"thread_spawn":{"parent_thread_id":"p"}}}}"#;
    let files = [("c", thread(child)), ("p", thread(r#"{"id":"p"}"#)), ("q", thread(r#"{"id":"q"}"#))];
    assert_eq!(resolved(&files), expect([(5, "subagent p@0"), (5, ""), (5, "")]));
}

#[test]
fn inherited_lines_below_the_stated_ordinal_are_copies() {
    let header = codex_line("session_meta", r#"{"id":"c","subagent_history_start_ordinal":4}"#);
    assert_eq!(resolved(&[("c", header + &turn("1", 70, 70) + &turn("2", 30, 100))]), expect([(30, "")]));
}

#[test]
fn atif_files_link_by_path_and_never_by_a_shared_session() {
    let step = r#"{"step_id":1,"source":"system","message":"","observation":{"results":[{"subagent_trajectory_ref":[{"trajectory_path":"./sub/../kid.json"}]}]}}"#;
    let with = |keys: &str, steps: &str| atif(steps).replacen('{', &format!(r#"{{"session_id":"same",{keys}"#), 1);
    let files = [
        ("a/kid.json.gz", with("", "")),
        ("a/main.json", with(r#""continued_trajectory_ref":"next.json","#, step)),
        ("a/next.json", with(r#""continued_trajectory_ref":"main.json","#, "")),
        ("b/kid.json", with("", "")),
    ];
    assert_eq!(
        resolved(&files),
        expect([(0, "subagent a/main.json@1"), (0, ""), (0, "continuation a/main.json@1"), (0, "")])
    );
}

#[test]
fn links_between_files_survive_conversion() {
    let child = claude_reply("s", "m2", 1, 90, r#","isSidechain":true,"agentId":"x""#);
    for format in ["atif", "storyline"] {
        let files =
            [("child", convert(&child, format)), ("main", convert(&claude_reply("s", "m1", 0, 10, ""), format))];
        assert_eq!(resolved(&files), expect([(90, "subagent main@0"), (10, "")]));
    }
}
