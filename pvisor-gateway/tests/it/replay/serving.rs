//! Replaying, stopping, going live, and what the report says.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use bundle::{Digest, Dimension, Effect, EffectState, exchange::Exchange};
use pvisor_gateway::{
    BoxError, Budget, Error, Recording, async_trait,
    replay::{Fidelity, Observation::*, ReplayError, ReplayVerdict, ToolOutput, Tools, Warning},
};

use super::*;

fn texts(answers: &[Answer]) -> Vec<(&str, &http::HeaderValue)> {
    answers.iter().map(|answer| (answer.text.as_str(), &answer.headers["content-type"])).collect()
}

#[tokio::test]
async fn a_full_capture_comes_back_byte_for_byte_under_another_prompt_with_no_upstream() {
    for form in APIS.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        let (_rig, bundle, first) = record(Gateway::builder(), form).await;
        let replay = Replay::new(&Original::from_bundle(&bundle).unwrap().whole());
        let rig = serving(&replay).await;
        assert_eq!(texts(&agent(&rig, form, "Work.", echo).await), texts(&first), "{form:?}");
        let fidelity = Fidelity::from_bundle(&replay, &rig.seal()).unwrap();
        assert!(fidelity.is_verified() && fidelity.steps.iter().all(|step| step.byte_exact), "{form:?} {fidelity}");
        assert_eq!(observations(&replay), [Equal, Equal, Final]);
    }
}

#[tokio::test]
async fn a_providers_own_spelling_survives() {
    let reply =
        "{ \"zebra\": 1.50, \"choices\": [{\"finish_reason\": \"stop\", \"message\": {\"content\": \"\\u0041\"}}] }\n";
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    tokio::join!(rig.post(CHAT, hi()), provider.answer(reply));
    let replay = Replay::new(&Original::from_bundle(&rig.seal()).unwrap().whole());
    assert_eq!(serving(&replay).await.post(CHAT, hi()).await.text, reply);
}

#[tokio::test]
async fn a_transcript_or_a_dialogue_is_answered_in_whichever_api_the_agent_speaks() {
    let (_rig, bundle, _) = record(Gateway::builder().recording(Recording::Dialogue), (Api::Anthropic, true)).await;
    let dialogue = Original::from_bundle(&bundle).unwrap().whole();
    assert_eq!(dialogue.warnings(), [Warning::NotByteExact(3)]);
    for prefix in [Original::from_transcript(conversation()).unwrap().whole(), dialogue] {
        for form in APIS.into_iter().flat_map(|api| [(api, false), (api, true)]) {
            let replay = Replay::new(&prefix);
            let answers = agent(&serving(&replay).await, form, "Work.", echo).await;
            assert!(answers.len() == 3 && answers[2].text.contains("Done."), "{form:?} {answers:?}");
            let fidelity = replay.fidelity();
            assert!(fidelity.is_verified() && !fidelity.steps[0].byte_exact, "{form:?} {fidelity}");
        }
    }
}

#[tokio::test]
async fn without_an_upstream_it_stops_after_step_n_with_an_error_that_is_not_retried() {
    let replay = Replay::new(&recorded(1).await);
    let rig = serving(&replay).await;
    let answers = agent(&rig, PLAIN, "Work.", echo).await;
    assert_eq!(answers.len(), 2);
    answers[1].assert_refused(400, "the replay ends after step 1");
    soon(replay.stopped()).await;
    assert!(replay.fidelity().is_verified());
    let error = rig.gateway.chat("m", &conversation()[..3], &[]).await.unwrap_err();
    assert!(matches!(error, Error::ReplayStopped { .. }), "{error}");
}

#[tokio::test]
async fn it_goes_live_on_another_model_with_no_extra_message_and_only_that_is_charged() {
    let opened = Arc::new(AtomicU64::new(0));
    let count = Arc::clone(&opened);
    let hook = move || std::future::ready(Ok(_ = count.fetch_add(1, Ordering::SeqCst)));
    let replay = Replay::builder(&recorded(2).await).after_prefix(hook).build();
    let builder = Gateway::builder().replay(&replay).alias("*", "other").budget(Budget::new().calls(1));
    let (rig, provider) = Rig::steered(builder).await;
    let tool = |command: &str| {
        assert_eq!(opened.load(Ordering::SeqCst), 0, "the tools of the prefix run before the hook");
        echo(command)
    };
    let (_, asked) = tokio::join!(agent(&rig, PLAIN, "Work.", tool), provider.answer(chat_reply("Not done.", 5, 2)));
    assert_eq!(asked.json()["messages"], request(Api::Chat, false, &conversation()[..5]).1["messages"]);
    assert_eq!((&asked.json()["model"], opened.load(Ordering::SeqCst)), (&json!("other"), 1));
    assert_eq!((rig.gateway.spent().calls, rig.gateway.spent().tokens), (1, 7));

    let (bundle, fidelity) = (rig.seal(), replay.fidelity());
    let live = fidelity.first_live_reply.unwrap();
    assert!(live.step == 3 && live.diff.unwrap().contains("-Done.\n+Not done.\n") && fidelity.live_calls == 1);
    let marks: Vec<_> = bundle.records::<Exchange>().unwrap().iter().map(|exchange| exchange.replayed).collect();
    assert_eq!(marks, [Some(1), Some(2), None]);
    assert_eq!(bundle.effects().unwrap().len(), 1, "only the live call is an Effect");
}

#[tokio::test]
async fn a_live_reply_with_other_ids_equals_the_original() {
    let replay = Replay::new(&recorded(1).await);
    let live = Scripted::new([call("z", "two"), model("Other.")]);
    agent(&Rig::new(Gateway::builder().replay(&replay).upstream(live)).await, PLAIN, "Work.", echo).await;
    let fidelity = replay.fidelity();
    assert_eq!(fidelity.first_live_reply.map(|live| (live.step, live.diff)), Some((2, None)));
    assert_eq!((fidelity.live_calls, fidelity.verdict), (2, ReplayVerdict::Verified));
}

#[tokio::test]
async fn a_divergence_is_named_with_its_diff_and_stops_the_replay_only_if_the_host_says() {
    let (prefix, drifted) = (recorded(3).await, |command: &str| echo(command).replace("one", "\u{1b}1"));
    let lenient = Replay::new(&prefix);
    assert_eq!(agent(&serving(&lenient).await, PLAIN, "Work.", drifted).await.len(), 3);
    let fidelity = lenient.fidelity();
    assert_eq!((fidelity.verdict, fidelity.first_divergence), (ReplayVerdict::Diverged, Some(1)));
    assert!(
        matches!(&observations(&lenient)[..], [Differs { diff, .. }, Equal, Final] if diff.contains("-ran one\n+ran"))
    );
    assert!(fidelity.to_string().contains("first at step 1") && !fidelity.to_string().contains('\u{1b}'));

    let (strict, live) = (Replay::builder(&prefix).stop_on_divergence().build(), always("live"));
    let rig = Rig::new(Gateway::builder().replay(&strict).upstream(live.clone())).await;
    agent(&rig, PLAIN, "Work.", drifted).await[1].assert_refused(400, "diverged at step 1");
    ask(&rig, PLAIN, &conversation()[..3]).await.1.assert_refused(400, "diverged at step 1");
    assert_eq!((strict.fidelity().verdict, live.replies_given()), (ReplayVerdict::Diverged, 0));

    let masked = Replay::builder(&prefix).normalize(|text| text.replace("\u{1b}1", "one")).build();
    agent(&serving(&masked).await, PLAIN, "Work.", drifted).await;
    assert_eq!(observations(&masked), [EqualNormalized, Equal, Final]);
}

#[tokio::test]
async fn an_agent_that_gives_up_early_is_not_verified() {
    let replay = Replay::new(&recorded(3).await);
    ask(&serving(&replay).await, PLAIN, &[user("Work.")]).await;
    assert_eq!(observations(&replay), [Missing, NotReached, NotReached]);
    assert_eq!(Replay::new(&recorded(0).await).fidelity().verdict, ReplayVerdict::Unverified, "nothing was compared");
    assert_eq!(replay.fidelity().verdict, ReplayVerdict::Unverified);
}

#[tokio::test]
async fn equal_observations_with_other_files_are_a_divergence() {
    let leave = |rig: &Rig, contents: &str| {
        let mut effect = Effect::new(Dimension::FileWrite, "added", "out.txt", EffectState::Staged);
        effect.content = Some(Digest::of(contents.as_bytes()));
        rig.recorder.record(&effect).unwrap();
        rig.seal()
    };
    let first = Rig::new(Gateway::builder().upstream(Scripted::new(script()))).await;
    agent(&first, PLAIN, "Work.", echo).await;
    let prefix = Original::from_bundle(&leave(&first, "same")).unwrap().whole();
    for (contents, verdict, differences) in
        [("same", ReplayVerdict::Verified, 0), ("other", ReplayVerdict::Diverged, 1)]
    {
        let replay = Replay::new(&prefix);
        let rig = serving(&replay).await;
        agent(&rig, PLAIN, "Work.", echo).await;
        assert_eq!(replay.fidelity().verdict, ReplayVerdict::Unverified, "the files are not known yet");
        let fidelity = Fidelity::from_bundle(&replay, &leave(&rig, contents)).unwrap();
        assert_eq!((fidelity.verdict, fidelity.files.unwrap().len()), (verdict, differences));
    }
}

#[tokio::test]
async fn side_calls_need_no_upstream_either() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let embed = |text: &str| json!({"model": "m", "input": text});
    for text in ["x", "y"] {
        tokio::join!(rig.post("/v1/embeddings", embed(text)), provider.answer(json!({"data": [text]})));
    }
    tokio::join!(rig.post(CHAT, hi()), provider.answer(chat_reply("Hello", 1, 1)));
    let rig = serving(&Replay::new(&Original::from_bundle(&rig.seal()).unwrap().whole())).await;
    for text in ["y", "x"] {
        assert_eq!(rig.post("/v1/embeddings", embed(text)).await.json(), json!({"data": [text]}));
    }
    rig.post("/v1/embeddings", embed("z")).await.assert_refused(400, "no reply to this call");
    assert!(rig.post("/v1/messages/count_tokens", hi()).await.json()["input_tokens"].is_u64());
    assert_eq!(rig.send(rig.request("GET", "/v1/models"), "").await.status, 200);
}

struct Shell(Vec<(u64, String)>, &'static str);

#[async_trait]
impl Tools for Shell {
    async fn call(&mut self, step: u64, call: ToolCall<'_>) -> Result<ToolOutput, BoxError> {
        self.0.push((step, call.id.to_owned()));
        let arguments: Value = call.parse_arguments()?;
        Ok(ToolOutput::new(format!("{} {}", self.1, arguments["command"].as_str().ok_or("none")?)))
    }
}

#[tokio::test]
async fn a_loop_outside_re_executes_the_calls_through_its_own_tools_and_goes_on() {
    let prefix = recorded(2).await;
    let (replay, mut shell) = (Replay::new(&prefix), Shell(Vec::new(), "ran"));
    let rig = Rig::new(Gateway::builder().replay(&replay).upstream(always("Done."))).await;
    let history = replay.re_execute(&rig.gateway, &mut shell).await.unwrap();
    assert_eq!((&history, shell.0), (&prefix.transcript().unwrap(), vec![(1, "a".into()), (2, "b".into())]));
    assert!(replay.fidelity().is_verified());
    rig.gateway.chat("m", &history, &[]).await.unwrap();
    assert_eq!(replay.fidelity().first_live_reply.unwrap().diff, None);
    assert_eq!(Original::from_bundle(&rig.seal()).unwrap().steps(), 3, "a replay can be replayed");

    let (strict, mut other) = (Replay::builder(&prefix).stop_on_divergence().build(), Shell(Vec::new(), "broke"));
    assert!(matches!(strict.re_execute(&rig.gateway, &mut other).await, Err(ReplayError::OtherGateway)));
    let stopped = strict.re_execute(&serving(&strict).await.gateway, &mut other).await;
    assert!(matches!(stopped, Err(ReplayError::Diverged { step: 1, .. })) && other.0.len() == 1);
    assert!(Gateway::builder().replay(&strict).build().unwrap_err().to_string().contains("another Gateway"));
}

#[tokio::test]
async fn an_imported_image_is_neither_verified_nor_a_divergence() {
    let showing = |text: &str, data: Value| Message::new(Role::User, vec![Part::text(text), Part::other(data)]);
    let said = [
        user("Look."),
        model("screenshot"),
        showing("Here.", json!({"type": "image", "path": "a.png"})),
        model("Done."),
    ];
    for (text, verdict) in [("Here.", ReplayVerdict::Unverified), ("No screen.", ReplayVerdict::Diverged)] {
        let replay = Replay::new(&Original::from_transcript(said.clone()).unwrap().whole());
        let gateway = Gateway::builder().replay(&replay).build().unwrap();
        let mut history = said[..2].to_vec();
        gateway.chat("m", &history[..1], &[]).await.unwrap();
        history.push(showing(text, json!({"type": "image_url", "image_url": {"url": "data:,"}})));
        assert_eq!(gateway.chat("m", &history, &[]).await.unwrap().message, said[3]);
        assert_eq!(replay.fidelity().verdict, verdict, "{}", replay.fidelity());
    }
}

#[tokio::test]
async fn a_call_after_the_whole_record_is_not_verified() {
    let rig = Rig::new(Gateway::builder().upstream(always("make test"))).await;
    rig.gateway.chat("m", &[user("Work.")], &[]).await.unwrap();
    let replay = Replay::new(&Original::from_bundle(&rig.seal()).unwrap().whole());
    let gateway = Gateway::builder().replay(&replay).build().unwrap();
    gateway.chat("m", &[user("Work.")], &[]).await.unwrap();
    gateway.chat("m", &[user("Work. The tests failed.")], &[]).await.unwrap_err();
    assert!(replay.fidelity().unexpected_calls == 1 && !replay.fidelity().is_verified());
}

#[tokio::test]
async fn commands_in_text_are_not_re_executed_and_so_not_verified() {
    let said = [user("Work."), model("RUN: ls"), user("a.txt"), model("Done.")];
    let replay = Replay::new(&Original::from_transcript(said).unwrap().whole());
    replay.re_execute(&serving(&replay).await.gateway, &mut Shell(Vec::new(), "ran")).await.unwrap();
    assert_eq!((observations(&replay), replay.fidelity().is_verified()), (vec![Skipped, Final], false));
}

#[tokio::test]
async fn re_executing_compares_an_observation_before_it_is_reshaped() {
    let mut said = conversation();
    said.insert(3, Message::new(Role::User, vec![Part::text("One."), Part::text("Two.")]));
    let replay = Replay::new(&Original::from_transcript(said).unwrap().whole());
    replay.re_execute(&serving(&replay).await.gateway, &mut Shell(Vec::new(), "ran")).await.unwrap();
    assert_eq!(observations(&replay), [Equal, Equal, Final]);
}

#[tokio::test]
#[should_panic = "gets no result"]
async fn tools_that_give_up_on_a_bad_call_do_not_conform() {
    pvisor_gateway::conformance::tools(&mut Shell(Vec::new(), "ran")).await;
}

struct Failing;

#[async_trait]
impl Tools for Failing {
    async fn call(&mut self, _: u64, _: ToolCall<'_>) -> Result<ToolOutput, BoxError> {
        Ok(ToolOutput::new("").failed(true))
    }
}

#[tokio::test]
async fn a_tool_that_now_fails_with_the_same_words_is_a_divergence() {
    pvisor_gateway::conformance::tools(&mut Failing).await;
    for (failed, verdict) in [(true, ReplayVerdict::Verified), (false, ReplayVerdict::Diverged)] {
        let result = Message::new(Role::Tool, vec![Part::tool_result_with_status("a", "", failed)]);
        let said = [user("Work."), call("a", "one"), result, model("Done.")];
        let replay = Replay::new(&Original::from_transcript(said).unwrap().whole());
        let mut tools: Box<dyn Tools> = Box::new(Failing);
        replay.re_execute(&serving(&replay).await.gateway, &mut tools).await.unwrap();
        assert_eq!(replay.fidelity().verdict, verdict);
    }
}

#[tokio::test]
async fn the_report_serializes_as_it_is_specified() {
    let replay = Replay::new(&recorded(1).await);
    agent(&serving(&replay).await, PLAIN, "Work.", |_| "other".to_owned()).await;
    let diff = "--- recorded\n+++ fresh\n@@ -1 +1 @@\n-ran one\n+other\n";
    let expected = json!({
        "version": 1, "verdict": "diverged", "first_divergence": 1,
        "steps": [{"step": 1, "byte_exact": true, "observation": "differs", "diff": diff}],
        "files": null, "files_must_agree": false, "first_live_reply": null, "live_calls": 0, "unexpected_calls": 0,
    });
    assert_eq!(json!(replay.fidelity()), expected);
}
