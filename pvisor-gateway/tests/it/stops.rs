//! What stops an agent does so once, and the Bundle names it.

use bundle::{
    Outcome,
    lifecycle::StopCause,
    transcript::{Message, Role},
};
use pvisor_core::{Attempt, Run};
use pvisor_gateway::{Api, Budget, Error, Gateway, GatewayBuilder, Scripted};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::join;

use crate::{
    denials::{calling, no_deploys},
    harness::*,
};

const SEND: &str = r#"exec 3<>"/dev/tcp/127.0.0.1/${ANTHROPIC_BASE_URL##*:}"
    printf 'POST /v1/chat/completions HTTP/1.0\r\nx-api-key: %s\r\nuser-agent: %s\r\ncontent-length: %s\r\n\r\n%s' \
        "$OPENAI_API_KEY" "$2" "${#1}" "$1" >&3"#;

struct Site {
    attempt: Attempt,
    gateway: Gateway,
    _folder: TempDir,
}

impl Site {
    async fn new(builder: GatewayBuilder) -> Self {
        let (folder, gateway) = (tempfile::tempdir().unwrap(), builder.build().unwrap());
        let run = Run::builder(folder.path().join("bundle")).policy(no_deploys()).model(gateway.clone());
        Self { attempt: run.start().await.unwrap(), gateway, _folder: folder }
    }

    /// A command that makes one call, and exits with 0 whatever comes of it.
    async fn call(&self, body: Value) {
        self.call_as("", body).await;
    }

    async fn call_as(&self, user_agent: &str, body: Value) {
        let script = format!("{SEND}; cat <&3");
        let arguments = ["-c", &script, "bash", &body.to_string(), user_agent];
        let output = self.attempt.command("bash").args(arguments).output().await;
        assert!(output.unwrap().stdout.starts_with(b"HTTP/1.0 "));
    }

    async fn finish(self, outcome: Outcome) -> (String, String) {
        let bundle = self.attempt.finish(outcome).await.unwrap();
        assert!(bundle.verify().unwrap().is_intact());
        let stop = bundle.manifest().stop.as_ref();
        assert!(stop.is_none_or(|stop| bundle.outcome() == Outcome::Failed && stop.cause != StopCause::Unknown));
        (bundle.outcome().name(stop), stop.map(|stop| stop.reason.clone()).unwrap_or_default())
    }
}

fn at_work(model: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": "Work."}], "tools": [{"type": "function"}]})
}

fn on_the_side(model: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": "Give it a title."}]})
}

#[tokio::test]
async fn a_command_that_was_stopped_has_failed_whatever_its_exit_status_and_one_that_went_on_has_not() {
    let (list, deploy, done) = (|| calling(1, &["list"]), || calling(1, &["deploy"]), || calling(1, &[]));
    let cases = [
        (vec![list(), list()], vec![at_work("m"), at_work("m"), at_work("m")], "budget_spent", "budget of 2 calls"),
        (vec![], vec![at_work("other")], "model_denied", "`other`"),
        (vec![], vec![on_the_side("other")], "model_denied", "`other`"),
        (vec![done()], vec![at_work("other"), on_the_side("m")], "model_denied", "`other`"),
        (vec![deploy()], vec![at_work("m")], "tool_denied", "`deploy` was denied"),
        (vec![deploy(), done()], vec![at_work("m"), at_work("m")], "succeeded", ""),
        (vec![done()], vec![at_work("other"), at_work("m")], "succeeded", ""),
        (vec![done()], vec![on_the_side("other"), at_work("m"), on_the_side("other")], "succeeded", ""),
    ];
    for (case, (replies, calls, outcome, reason)) in cases.into_iter().enumerate() {
        let builder = Gateway::builder().upstream(Scripted::new(replies)).allow_models(["m"]);
        let site = Site::new(builder.budget(Budget::new().calls(2))).await;
        for body in calls {
            site.call(body).await;
        }
        let ended = site.finish(Outcome::Succeeded).await;
        assert!(ended.0 == outcome && ended.1.contains(reason), "case {case}: {ended:?}");
    }
}

#[tokio::test]
async fn a_loop_of_the_hosts_keeps_the_outcome_that_it_gives_and_its_failure_is_named() {
    for (given, name) in
        [(Outcome::Succeeded, "succeeded"), (Outcome::Failed, "budget_spent"), (Outcome::Cancelled, "cancelled")]
    {
        let site = Site::new(Gateway::builder().upstream(always("x")).budget(Budget::new().calls(0))).await;
        let history = [Message::text(Role::User, "Hi")];
        assert!(matches!(site.gateway.chat("m", &history, &[]).await, Err(Error::BudgetSpent { .. })));
        assert_eq!(site.finish(given).await.0, name);
    }
}

#[tokio::test]
async fn a_cut_stream_is_a_stop_unless_a_retry_mends_it_and_so_is_a_reply_that_the_budget_capped() {
    let streamed = || json!({"model": "m", "messages": [], "stream": true});
    let (start, capped) = (delta("Hal"), "data: {\"choices\":[{\"finish_reason\":\"length\"}]}\n\n");
    let overloaded = "data: {\"error\":{\"message\":\"overloaded\"}}\n\n";
    for (streams, outcome) in [
        (vec![vec![&*start]], "stream_cut"),
        (vec![vec![&start, overloaded]], "stream_cut"),
        (vec![vec![&start], vec![&start, "data: [DONE]\n\n"]], "succeeded"),
        (vec![vec![&start, capped]], "budget_spent"),
    ] {
        let provider = Provider::new().await;
        let site = Site::new(Gateway::builder().upstream(provider.upstream()).budget(Budget::new().tokens(9000))).await;
        for reads in &streams {
            join!(site.call(streamed()), provider.stream(reads));
        }
        assert_eq!(site.finish(Outcome::Succeeded).await.0, outcome, "{streams:?}");
    }
}

#[tokio::test]
async fn a_request_that_is_cut_again_and_again_is_refused_with_the_cause_and_others_are_not() {
    for api in APIS {
        let (rig, provider) = Rig::steered(Gateway::builder()).await;
        let (path, body) = call_of(api, true);
        for _ in 0..3 {
            let cut = join!(rig.post(path, &body), provider.stream(&["data: {}\n\n"])).0;
            // Gemini's JavaScript SDK sees no error in a `data` field.
            assert_eq!(cut.text.contains("\n\n{\"error\""), api == Api::Gemini, "{}", cut.text);
        }
        // Some agents fall back on a call without a stream.
        let (path, body) = call_of(api, false);
        rig.post(path, &body).await.assert_refused(400, "the reply was cut off");
        let other = body.to_string().replace("Hi", "Again");
        assert_eq!(join!(rig.post(path, other), provider.answer("{}")).0.status, 200);
    }
}

#[tokio::test]
async fn an_agent_whose_last_call_failed_has_failed_unless_its_work_was_done() {
    let aider = json!({"model": "m", "messages": [{"role": "system",
        "content": "Act as an expert software developer. Take requests for changes to the supplied code."}]});
    for (calls, outcome) in [
        (vec![(on_the_side("m"), 401)], "model_failed"),
        (vec![(at_work("m"), 200), (at_work("m"), 401)], "model_failed"),
        (vec![(at_work("m"), 401), (at_work("m"), 200)], "succeeded"),
        (vec![(at_work("m"), 200), (on_the_side("m"), 401)], "succeeded"),
        (vec![(aider, 200), (on_the_side("m"), 401)], "succeeded"),
    ] {
        let provider = Provider::new().await;
        let site = Site::new(Gateway::builder().upstream(provider.upstream())).await;
        for (body, status) in &calls {
            let reply =
                if *status == 200 { chat_reply("Done", 1, 1) } else { json!({"error": {"message": "Bad key"}}) };
            let answer = async { provider.next().await.reply(*status, "", reply.to_string().as_bytes()).await };
            join!(site.call(body.clone()), answer);
        }
        let (name, reason) = site.finish(Outcome::Succeeded).await;
        assert!(
            name == outcome && reason.contains("401: Bad key") == (name != "succeeded"),
            "{calls:?}: {name} {reason}"
        );
    }
}

#[tokio::test]
async fn a_call_in_flight_at_the_end_is_abandoned_work_unless_it_is_on_the_side() {
    let mut title = at_work("m");
    title["messages"][0]["content"] = "Generate a concise, single-line task title of at most 36 characters".into();
    for (last, outcome) in [(at_work("m"), "abandoned"), (on_the_side("m"), "succeeded"), (title, "succeeded")] {
        let provider = Provider::new().await;
        let site = Site::new(Gateway::builder().upstream(provider.upstream())).await;
        join!(site.call(at_work("m")), provider.answer(chat_reply("Done", 1, 1)));
        let arguments = ["-c", &format!("{SEND}; cat <&3"), "bash", &last.to_string()];
        let _waiting = site.attempt.command("bash").args(arguments).spawn().await.unwrap();
        let _unanswered = provider.next().await;
        assert_eq!(site.finish(Outcome::Succeeded).await.0, outcome, "{last}");
    }
}

#[tokio::test]
async fn a_coding_agent_that_ends_during_a_tool_call_has_not_finished() {
    for (user_agent, tools, outcome) in [
        ("claude-cli/2", vec![&["list"][..]], "abandoned"),
        ("claude-cli/2", vec![&["list"], &[]], "succeeded"),
        ("claude-cli/2", vec![&["StructuredOutput"]], "succeeded"),
        ("OpenAI/Python", vec![&["submit"]], "succeeded"),
    ] {
        let site =
            Site::new(Gateway::builder().upstream(Scripted::new(tools.iter().map(|names| calling(1, names))))).await;
        for _ in &tools {
            site.call_as(user_agent, at_work("m")).await;
        }
        assert_eq!(site.finish(Outcome::Succeeded).await.0, outcome, "{tools:?}");
    }
}
