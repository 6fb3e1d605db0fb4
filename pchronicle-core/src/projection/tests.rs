mod agents;

use bundle::{
    AttemptId, Digest, Event, Identity, Lineage, Outcome, Record, RunId,
    exchange::{Api, Dialogue, Encoder, Ending, Exchange, Operation},
    lifecycle::{self, Finished, Scored},
    transcript::{Message, Part, Role, Usage},
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{Projection, project};
use crate::model::{Relation, Target};

/// `s:`, `u:` and `a:` are texts, `i:` is an image, `c:ID:ARGUMENT` is a call, and `r:ID:TEXT` its result.
fn message(code: &str) -> Message {
    let (kind, rest) = code.split_once(':').unwrap();
    let (id, text) = rest.split_once(':').unwrap_or_default();
    match kind {
        "s" => Message::text(Role::System, rest),
        "u" => Message::text(Role::User, rest),
        "a" => Message::text(Role::Assistant, rest),
        "c" => Message::new(Role::Assistant, vec![Part::tool_call(id, "f", serde_json::json!({"x": text}))]),
        "i" => Message::new(Role::User, vec![Part::other(serde_json::json!({"image": rest}))]),
        _ => Message::new(Role::Tool, vec![Part::tool_result(id, text)]),
    }
}

struct Journal {
    run: RunId,
    attempt: AttemptId,
    encoder: Encoder,
    events: Vec<Event>,
}

impl Journal {
    fn of(run: RunId, identity: &Identity) -> Self {
        let mut journal = Self { run, attempt: AttemptId::generate(), encoder: Encoder::new(), events: Vec::new() };
        journal.add(identity);
        journal
    }

    fn new() -> Self {
        Self::of(RunId::generate(), &Identity::new())
    }

    fn add<R: Record + serde::Serialize>(&mut self, record: &R) {
        self.events.push(Event::new(self.run, self.attempt, self.events.len() as u64 + 1, record).unwrap());
    }

    /// A call that costs 10 prompt tokens, or one that fails if there is no reply.
    fn call_with(&mut self, history: &str, reply: Option<Message>, change: impl FnOnce(&mut Exchange)) {
        let mut exchange = Exchange::new(Api::Chat, Operation::Generate, "POST /");
        exchange.usage = reply.as_ref().map(|_| Usage::new(10, 1));
        exchange.ending = if reply.is_some() { Ending::Complete } else { Ending::Failed };
        let replies = usize::from(reply.is_some());
        let all: Vec<_> = history.split_terminator('|').map(message).chain(reply).collect();
        let digests: Vec<_> = all.iter().map(|said| Digest::of(&serde_json::to_vec(said).unwrap())).collect();
        exchange.dialogue = Some(Dialogue::new(self.encoder.encode(&digests, |at| all[at].clone()), replies));
        change(&mut exchange);
        self.add(&exchange);
    }

    /// Each call is `HISTORY > REPLY`.
    fn calls(mut self, calls: &[&str]) -> Self {
        for (history, reply) in calls.iter().map(|call| call.split_once(" >").unwrap()) {
            self.call_with(history, reply.strip_prefix(' ').map(message), |_| {});
        }
        self
    }

    /// Each run as its link and its steps. `*` marks a copy and `~` a superseded reply.
    fn outline(&self) -> Vec<String> {
        let projection = project(&self.events);
        let spent = self.events.iter().filter_map(|event| event.record::<Exchange>().unwrap()?.usage?.prompt_tokens);
        assert_eq!(prompt_tokens(&projection), spent.sum::<u64>(), "each token counts once");
        let outline = |trajectory: &crate::model::Trajectory| {
            let link = trajectory.run.links.parent.iter().map(|link| {
                let call = link.tool_call_id.as_ref().map(|id| format!(" {id}")).unwrap_or_default();
                format!("({} of {:?} at {}{call})", link.relation.as_str(), link.target, link.step_id.unwrap())
            });
            let steps = trajectory.steps.iter().map(|step| {
                let mark = if step.extra.get("superseded").is_some() { "~" } else { "" };
                let calls = step
                    .tool_calls
                    .iter()
                    .map(|call| format!("{}={}", call.tool_call_id, call.result_text().unwrap_or_default()));
                let copied = if step.is_copied { "*" } else { "" };
                format!("{copied}{mark}{:.6}{}", step.message.text, calls.collect::<Vec<_>>().join("+"))
            });
            link.chain(steps).collect::<Vec<_>>().join(" ")
        };
        projection.trajectories.iter().map(outline).collect()
    }
}

fn prompt_tokens(projection: &Projection) -> u64 {
    projection.trajectories.iter().filter_map(|trajectory| trajectory.run.totals.usage.prompt_tokens).sum()
}

#[test]
fn a_history_that_is_resent_gives_each_step_once_with_results_joined() {
    let calls = ["s:S|u:Go > c:1:", "s:S|u:Go|c:1:|r:1:one > c:1:", "s:S|u:Go|c:1:|r:1:one|c:1:|r:1:two > a:Done"];
    assert_eq!(Journal::new().calls(&calls).outline(), ["S Go 1=one 1=two Done"]);
}

#[test]
fn a_reply_is_recognized_when_it_comes_back_trimmed_split_and_without_its_reasoning() {
    let mut journal = Journal::new();
    let mut parts = vec![Part::reasoning("Hm"), Part::text("A B\n")];
    parts.extend([Part::tool_call("1", "f", "{ }"), Part::tool_call("2", "f", "{")]);
    journal.call_with("u:Go", Some(Message::new(Role::Assistant, parts)), |_| {});
    let journal = journal.calls(&["u:Go|a:A|a:B|c:1:|c:2:|r:2:two|r:1:one > a:Done"]);
    assert_eq!(journal.outline(), ["Go A B\n1=one+2=two Done"]);
    assert_eq!(project(&journal.events).trajectories[0].steps[1].reasoning.as_deref(), Some("Hm"));
}

#[test]
fn calls_without_ids_are_joined_by_name_and_order() {
    let journal = Journal::new().calls(&[
        "u:Go > c::",
        "u:Go|c::|r:f:one > c::",
        "u:Go|c::|r:f:one|c:made-up:|r:made-up:two > a:Done",
    ]);
    assert_eq!(journal.outline(), ["Go step-2-tool-0=one step-3-tool-0=two Done"]);
}

#[test]
fn retries_stay_in_their_run_and_keep_what_they_spent() {
    let calls = ["u:Go >", "u:Go > c:1:", "u:Go|c:1:|r:1:x >", "u:Go|c:1:|r:1:x > c:2:", "u:Go|c:1:|r:1:x > c:3:"];
    let journal = Journal::new().calls(&calls).calls(&["u:Go|c:1:|r:1:x|c:3:|r:3:last >"]);
    assert_eq!(journal.outline(), ["Go 1=x ~2= 3=last"]);
    assert_eq!(project(&journal.events).trajectories[0].run.extra.get("unanswered_calls").unwrap().as_json_text(), "3");
}

#[test]
fn interleaved_conversations_are_runs_of_their_own_even_with_equal_replies() {
    let calls = [
        "u:Title > a:T",
        "u:A > c:1:",
        "u:B > c:1:",
        "u:A|c:1:|r:1:a > a:ok",
        "u:B|c:1:|r:1:b > a:ok",
        "u:A|c:1:|r:1:a|a:ok|u:More > a:End",
    ];
    assert_eq!(Journal::new().calls(&calls).outline(), ["A 1=a ok More End", "Title T", "B 1=b ok"]);
}

#[test]
fn a_subagent_is_linked_to_the_call_that_holds_its_prompt() {
    let calls = [
        "u:Go > c:7:Search the whole tree",
        "s:Sub|u:Task: Search the whole tree > c:8:",
        "s:Sub|u:Task: Search the whole tree|c:8:|r:8:x > a:Found",
        "u:Go|c:7:|r:7:Found > a:Done",
    ];
    assert_eq!(
        Journal::new().calls(&calls).outline(),
        ["Go 7=Found Done", "(subagent of Index(0) at 2 7) Sub Task:  8=x Found"]
    );
}

#[test]
fn a_subagent_that_mentions_what_its_sibling_read_is_still_the_main_agents() {
    let calls = [
        "u:Go > c:7:Check /repo/src/parser.rs for bugs",
        "s:Sub|u:Other > c:8:/repo/src/parser.rs",
        "s:Sub|u:Check /repo/src/parser.rs for bugs > a:None",
    ];
    assert_eq!(Journal::new().calls(&calls).outline()[2], "(subagent of Index(0) at 2 7) Sub Check  None");
}

#[test]
fn calls_that_share_their_examples_or_differ_only_in_an_image_are_separate_runs() {
    let examples = Journal::new().calls(&["u:ex|a:yes|u:Q1 > a:yes", "u:ex|a:yes|u:Q2 > a:no"]);
    assert_eq!(examples.outline(), ["*ex *yes Q1 yes", "*ex *yes Q2 no"]);
    let images = Journal::new().calls(&["u:What|i:A > a:cat", "u:What|i:B > a:dog"]);
    assert_eq!(images.outline(), ["What  cat", "What  dog"]);
}

#[test]
fn labels_link_subagents_that_quote_nothing() {
    let mut journal = Journal::new().calls(&["u:Go > c:1:"]);
    journal.call_with("u:Sub", Some(message("c:2:")), |exchange| exchange.agent = Some("a".into()));
    journal.call_with("u:Subsub", Some(message("a:ok")), |exchange| {
        (exchange.agent, exchange.parent_agent) = (Some("b".into()), Some("a".into()));
    });
    assert_eq!(
        journal.outline(),
        ["Go 1=", "(subagent of Index(0) at 2) Sub 2=", "(subagent of Index(1) at 2) Subsub ok"]
    );
}

#[test]
fn a_summary_that_replaces_the_history_starts_a_continuation() {
    let calls = [
        "s:S|u:Go > c:1:",
        "s:S|u:Go|c:1:|r:1:x|u:Sum up > a:<summary>\nWe listed the files so far\n</summary>",
        "s:S|u:Before: We listed the files so far. Go on > a:Done",
    ];
    assert_eq!(
        Journal::new().calls(&calls).outline(),
        ["S Go 1=x Sum up <summa", "(continuation of Index(0) at 5) S Before Done"]
    );
}

#[test]
fn a_history_that_is_cut_or_edited_stays_one_run() {
    let calls = [
        "s:S1|u:Go > c:1:",
        "s:S1|u:Go|c:1:|r:1:x > c:2:",
        "s:S1|u:Go|c:1:|r:1:elided|c:2:|r:2:y > c:3:",
        "s:S2|u:Recap|c:3:|r:3:z > a:Done",
    ];
    assert_eq!(Journal::new().calls(&calls).outline(), ["S1 Go 1=x 2=y 3=z S2 Recap Done"]);
}

#[test]
fn a_branch_is_a_fork_and_the_longer_way_is_the_run() {
    let calls = ["u:Go > a:A", "u:Go|a:A|u:Aside > a:B", "u:Go|a:A|u:On > a:C", "u:Go|a:A|u:On|a:C|u:End > a:D"];
    assert_eq!(Journal::new().calls(&calls).outline(), ["Go A On C End D", "(fork of Index(0) at 2) Aside B"]);
}

#[test]
fn history_from_before_the_run_is_copied_and_a_stray_result_is_kept() {
    let journal = Journal::new().calls(&["s:S|u:Old|c:1:|r:1:x|r:9:stray|u:New > a:Done"]);
    assert_eq!(journal.outline(), ["S *Old *1=x  New Done"]);
    let Projection { trajectories, problems } = project(&journal.events);
    assert_eq!(
        (trajectories[0].run.task.as_deref(), &*trajectories[0].steps[3].results[0].content.text),
        (Some("New"), "stray")
    );
    assert!(problems[0].to_string().contains("`9`"));
}

#[test]
fn history_that_the_provider_keeps_is_followed_by_id() {
    for links in [[None, Some("r0"), Some("r1")], [Some("conv"); 3]] {
        let mut journal = Journal::new();
        for (at, (history, reply)) in [("u:Go", "c:1:"), ("r:1:x", "c:2:"), ("r:2:y", "a:Done")].into_iter().enumerate()
        {
            journal.call_with(history, Some(message(reply)), |exchange| {
                (exchange.reply_id, exchange.continues) = (Some(format!("r{at}")), links[at].map(str::to_owned));
            });
        }
        assert_eq!(journal.outline(), ["Go 1=x 2=y Done"]);
    }
}

#[test]
fn metadata_alone_gives_steps_with_tokens_and_no_text() {
    let mut journal = Journal::new();
    (0..3).for_each(|_| journal.call_with("", Some(message("a:x")), |exchange| exchange.dialogue = None));
    assert_eq!(journal.outline(), ["  "]);
}

#[test]
fn the_hosts_steps_take_their_place_among_the_calls() {
    let mut journal = Journal::new().calls(&["u:Go > c:1:"]);
    journal.add(&lifecycle::Step::from(message("r:1:x")));
    journal.add(&lifecycle::Step::from(message("s:Note")));
    assert_eq!(journal.calls(&["u:Go|c:1:|r:1:x > a:Done"]).outline(), ["Go 1=x Note Done"]);
}

#[test]
fn attempts_carry_their_outcome_and_lineage_in_any_order_of_events() {
    let parent = Lineage::new(RunId::generate(), AttemptId::generate(), Relation::Fork);
    let mut identity = Identity::new().task("Fix it").parent(parent.clone());
    let mut first = Journal::of(RunId::generate(), &identity).calls(&["u:Go > a:A"]);
    first.add(&Finished::new(Outcome::Interrupted, false));
    identity.retry_of = Some(first.attempt);
    let mut second = Journal::of(first.run, &identity).calls(&["u:Go > a:B"]);
    second.add(&Scored::new(0.5).unwrap());
    second.add(&Finished::new(Outcome::Succeeded, true));

    let projection = project(first.events.iter().chain(&second.events));
    assert_eq!(projection, project(second.events.iter().chain(&first.events).chain(&second.events).rev()));
    let runs = projection.trajectories.iter().map(|trajectory| {
        let (run, link) = (&trajectory.run, trajectory.run.links.parent.clone().unwrap());
        (run.task.as_deref().unwrap(), run.outcome.as_deref().unwrap(), run.reward, link.relation, link.target)
    });
    assert!(runs.eq([
        ("Fix it", "interrupted", None, Relation::Fork, Target::Name(parent.attempt_id.to_string())),
        ("Fix it", "succeeded", Some(0.5), Relation::Continuation, Target::Index(0)),
    ]));
}

#[test]
fn a_missing_or_broken_event_is_reported_and_later_tokens_still_count() {
    let mut journal = Journal::new().calls(&["u:Go > a:A", "u:Go|a:A|u:On > a:B"]);
    journal.events[1].payload = serde_json::value::to_raw_value(&7).unwrap();
    let projection = project(&journal.events);
    assert_eq!(
        (projection.problems.iter().map(|problem| problem.seq).collect(), prompt_tokens(&projection)),
        (vec![2, 3], 10)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]
    #[test]
    fn whatever_is_resent_each_token_counts_once(calls in vec((any::<prop::sample::Index>(), 0..3usize, 0..4usize, 0..5usize, any::<bool>()), 0..16)) {
        let (mut journal, mut histories) = (Journal::new(), vec![Vec::new()]);
        for (base, dropped, next, reply, labelled) in calls {
            let mut history: Vec<&str> = base.get(&histories).iter().copied().skip(dropped / 2).collect();
            history.extend(["u:A", "r:1:x", "s:S"].get(next));
            let reply = ["a:ok", "c:1:A", "c::", "a:"].get(reply);
            journal.call_with(&history.join("|"), reply.copied().map(message), |exchange| exchange.agent = labelled.then(|| "a".into()));
            history.extend(reply);
            histories.push(history);
        }
        prop_assert!(!journal.outline().is_empty());
    }
}

#[test]
fn the_task_id_and_the_metadata_reach_the_run() {
    let identity = Identity::new().task("Fix it").task_id("t-1").metadata("attempt_id", 3);
    let projection = project(&Journal::of(RunId::generate(), &identity).events);
    let run = &projection.trajectories[0].run;
    assert_eq!((run.task.as_deref(), run.task_id.as_deref()), (Some("Fix it"), Some("t-1")));
    let extra: serde_json::Value = run.extra_json().unwrap().deserialize_as().unwrap();
    assert_eq!(
        (&extra["metadata"]["attempt_id"], extra["attempt_id"].as_str()),
        (&3.into(), run.attempt_id.as_deref())
    );
}
