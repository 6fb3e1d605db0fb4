//! A Run that is captured and also read from its agent's own log, and the calls inside a script.

use bundle::exchange::{Api, Exchange, Operation};
use bundle::transcript::Usage;
use bundle::{Event, EventSink, Outcome, Timestamp};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Script, atif};

const TOTALS: &str = "SELECT sum(prompt_tokens), sum(tool_call_count) FROM runs";

fn at(minute: u32) -> Timestamp {
    format!("2026-01-01T00:{minute:02}:00Z").parse().unwrap()
}

/// An Attempt from minute 10 to minute 20, whose calls spend these tokens.
fn captured(user_agent: &str, session: Option<&str>, calls: &[(u32, u64)]) -> Vec<Event> {
    let script = Script::new();
    let mut events = vec![script.created("Go")];
    for (&(minute, tokens), seq) in calls.iter().zip(2..) {
        let mut exchange = Exchange::new(Api::Chat, Operation::Generate, "POST /");
        (exchange.started_at, exchange.usage) = (at(minute), Some(Usage::new(tokens, 1)));
        (exchange.user_agent, exchange.session) = (Some(user_agent.into()), session.map(Into::into));
        exchange.reply_id = Some(format!("reply-{minute}"));
        events.push(Event::new(script.run, script.attempt, seq, &exchange).unwrap());
    }
    events.push(script.finished(99, Outcome::Succeeded));
    (events[0].timestamp, events[calls.len() + 1].timestamp) = (at(10), at(20));
    events
}

/// A log in which each reply follows a prompt, spends these tokens and makes one call.
fn log(agent: &str, session: &str, calls: &[(u32, u64)]) -> Value {
    let mut log = atif(session, 0);
    let pair = log["steps"].take();
    let steps = calls.iter().flat_map(|&(minute, tokens)| [0, 1].map(|half| (half, minute, tokens))).zip(1..);
    let steps = steps.map(|((half, minute, tokens), id)| {
        let mut step = pair[half].clone();
        (step["step_id"], step["timestamp"]) = (id.into(), json!(at(minute)));
        step.get_mut("metrics").into_iter().for_each(|metrics| metrics["prompt_tokens"] = tokens.into());
        step
    });
    (log["agent"]["name"], log["steps"]) = (agent.into(), steps.collect());
    log
}

async fn capture(it: &Fixture, events: &[Event]) {
    assert!(it.reopen().await.event_sink().append(events).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_session_that_ran_partly_outside_counts_once_in_either_order_and_after_either_is_erased() {
    for (log_is_first, log_is_erased) in [(true, true), (false, false)] {
        let it = Fixture::folder().await;
        // The title at minute 11 is in no log, and the calls outside spend just what one inside does.
        let events = captured("opencode/1.19.5", Some("s"), &[(11, 7), (12, 100), (13, 100), (14, 2000)]);
        it.write("log.json", log("opencode", "s", &[(5, 100), (12, 100), (13, 100), (14, 2000), (25, 100)]));
        if log_is_first {
            it.ingest().await;
        }
        capture(&it, &events).await;
        it.ingest().await;
        assert_eq!(it.rows(TOTALS).await, json!([[2407, 2]]));
        let copies = "SELECT step_id FROM steps WHERE is_copied ORDER BY 1";
        assert_eq!(it.rows(copies).await, json!([[3], [4], [5], [6], [7], [8]]));
        it.dataset.rebuild().await.unwrap();
        assert_eq!(it.rows(TOTALS).await, json!([[2407, 2]]));

        if log_is_erased {
            let source = it.rows("SELECT source_id FROM runs WHERE run_id IS NULL").await;
            it.dataset.erase_source(source[0][0].as_str().unwrap().parse().unwrap(), "asked").await.unwrap();
        } else {
            it.dataset.erase_run(events[0].run_id, "asked").await.unwrap();
        }
        assert_eq!(it.rows(TOTALS).await, if log_is_erased { json!([[2207, 0]]) } else { json!([[2400, 5]]) });
    }
}

#[tokio::test]
async fn a_call_is_known_by_its_reply_its_session_or_its_agent_and_another_is_not_taken_for_it() {
    let mut by_reply = log("claude-code", "forked", &[(12, 130)]);
    by_reply["steps"][1]["extra"] = json!({"message_id": "reply-12"});
    for (user_agent, session, log, tokens) in [
        ("claude-cli/2", Some("s"), by_reply, 100),
        ("GeminiCLI/0.72", None, log("gemini-cli", "s", &[(12, 100)]), 100),
        ("GeminiCLI/0.72", None, log("gemini-cli", "s", &[(12, 100), (13, 100)]), 200),
        ("GeminiCLI/0.72", None, log("codex", "s", &[(12, 100)]), 200),
        ("codex_exec/0.177", Some("s"), log("codex", "another", &[(12, 100)]), 200),
    ] {
        let it = Fixture::memory().await;
        capture(&it, &captured(user_agent, session, &[(12, 100)])).await;
        it.write("log.json", &log);
        it.ingest().await;
        assert_eq!(it.rows(TOTALS).await[0][0], tokens, "{log}");
        #[cfg(feature = "report")]
        {
            let dashboard =
                it.dataset.snapshot().await.unwrap().dashboard(pchronicle_core::report::DashboardOptions::new());
            assert_eq!(dashboard.await.unwrap().total.runs, tokens / 100, "{log}");
        }
    }
}

#[tokio::test]
async fn the_commands_in_a_script_can_be_queried_and_it_is_still_one_call() {
    let (it, mut run) = (Fixture::memory().await, atif("s", 1));
    let call = &mut run["steps"][1]["tool_calls"][0];
    call["function_name"] = "exec".into();
    call["arguments"] = "await tools.exec_command({cmd: 'ls'}); await tools.exec_command({cmd: 'pwd'})".into();
    it.write("run.json", run);
    it.ingest().await;
    let sql = "SELECT call->>'function_name' AS tool, json_get_str(call, 'arguments', 'cmd') AS command \
               FROM (SELECT unnest(json_get_array(call_extra, 'inner_calls')) AS call FROM tool_calls) ORDER BY 2";
    assert_eq!(it.rows(sql).await, json!([["exec_command", "ls"], ["exec_command", "pwd"]]));
    assert_eq!(it.rows(TOTALS).await, json!([[1, 1]]));
}
