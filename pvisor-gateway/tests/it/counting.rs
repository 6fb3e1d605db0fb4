//! What is billed is counted, however a server reports it and whatever form the request has.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, Ordering},
};

use bundle::exchange::Ending;
use futures::future::join_all;
use pvisor_core::{
    Error, Outcome, Run,
    policy::{ModelBudget, Policy},
};
use pvisor_gateway::{Api, Body, BoxError, Budget, Call, Gateway, Price, Upstream, async_trait};
use serde_json::{Value, json};

use crate::harness::*;

type Reply = (u16, &'static str, String);

/// Answers each request with a status, a content type and a body, and keeps the requests.
struct Server {
    answer: Box<dyn Fn(&Value) -> Reply + Send + Sync>,
    requests: Mutex<Vec<Value>>,
    in_flight: AtomicU64,
    most_in_flight: AtomicU64,
}

fn serving(answer: impl Fn(&Value) -> Reply + Send + Sync + 'static) -> Arc<Server> {
    let (requests, in_flight, most_in_flight) = Default::default();
    Arc::new(Server { answer: Box::new(answer), requests, in_flight, most_in_flight })
}

fn replying(reply: Value) -> Arc<Server> {
    serving(move |_| (200, "application/json", reply.to_string()))
}

impl Server {
    fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }
}

#[async_trait]
impl Upstream for Server {
    async fn send(&self, call: Call) -> Result<http::Response<Body>, BoxError> {
        let request = serde_json::from_slice(call.request.body())?;
        let (status, content_type, body) = (self.answer)(&request);
        self.requests.lock().unwrap().push(request);
        self.most_in_flight.fetch_max(self.in_flight.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        tokio::task::yield_now().await;
        self.in_flight.fetch_sub(1, Ordering::SeqCst);
        Ok(http::Response::builder().status(status).header("content-type", content_type).body(body.into())?)
    }
}

fn events(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

#[tokio::test]
async fn an_advisors_tokens_reach_the_budget_at_its_own_price() {
    let advice = json!({"type": "advisor_message", "model": "big", "input_tokens": 9000, "output_tokens": 1000});
    let usage = json!({"input_tokens": 100, "output_tokens": 10, "iterations": [advice]});
    let server = replying(json!({"content": [], "stop_reason": "end_turn", "usage": usage}));
    let prices =
        Gateway::builder().price("m", Price::per_million(1.0, 1.0)).price("big", Price::per_million(10.0, 10.0));
    let rig = Rig::new(prices.upstream(Arc::clone(&server)).budget(Budget::new().tokens(5000))).await;
    let (path, body) = call_of(Api::Anthropic, false);
    assert_eq!(rig.post(path, &body).await.status, 200);
    rig.post(path, &body).await.assert_refused(400, "budget");
    assert_eq!((rig.gateway.spent().tokens, server.requests().len()), (10_110, 1));
    assert!((rig.exchanges()[0].cost_usd.unwrap() - 0.10011).abs() < 1e-9);
}

#[tokio::test]
async fn a_stream_is_counted_whatever_its_content_type_and_wherever_its_usage_stands() {
    let counts = json!({"prompt_tokens": 70, "completion_tokens": 7, "cost": 0.25});
    let end = json!([{"delta": {"content": "hi"}, "finish_reason": "stop"}]);
    let start = json!({"type": "message_start", "message": {"usage": {"input_tokens": 70, "output_tokens": 1}}});
    let filler = json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": 0, "output_tokens": 7, "cost": 0.25}});
    let streams = [
        (Api::Chat, events(&[json!({"choices": end, "usage": counts})])),
        (Api::Chat, events(&[json!({"choices": end, "x_groq": {"usage": counts}})])),
        (Api::Chat, events(&[json!({"choices": [{"delta": {}, "finish_reason": "stop", "usage": counts}]})])),
        (Api::Anthropic, events(&[start, filler, json!({"type": "message_stop"})])),
        (Api::Responses, events(&[json!({"type": "response.completed", "response": {"usage": counts}})])),
        (
            Api::Chat,
            json!({"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}], "usage": counts}).to_string(),
        ),
    ];
    for (api, sent) in streams {
        for content_type in ["text/plain; charset=utf-8", "application/json"] {
            let reply = sent.clone();
            let rig = Rig::new(Gateway::builder().upstream(serving(move |_| (200, content_type, reply.clone())))).await;
            let (path, body) = call_of(api, true);
            assert_eq!(rig.post(path, body).await.text, sent);
            let exchange = &rig.exchanges()[0];
            assert_eq!((exchange.ending, exchange.cost_usd), (Ending::Complete, Some(0.25)), "{sent}");
            assert_eq!((rig.gateway.spent().tokens, exchange.estimated_tokens), (77, None), "{sent}");
        }
    }
}

#[tokio::test]
async fn usage_that_cannot_be_read_is_charged_as_an_estimate() {
    let said = "word ".repeat(600);
    let with =
        |usage: Value| json!({"choices": [{"message": {"content": said}, "finish_reason": "stop"}], "usage": usage});
    for reply in [
        with(json!({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0})),
        with(json!({"prompt_tokens": 9, "completion_tokens": 0})),
        with(json!({"units": 5})),
        with(json!({"total_tokens": 1000})),
        json!({"answer": said}),
    ] {
        let rig = Rig::new(Gateway::builder().upstream(replying(reply.clone()))).await;
        rig.post(CHAT, hi()).await;
        let charged = rig.gateway.spent().tokens;
        assert!((1000..2200).contains(&charged), "{charged} for {reply}");
        assert_eq!(rig.exchanges()[0].estimated_tokens, Some(charged));
    }
}

#[tokio::test]
async fn the_count_with_which_a_stream_opens_is_not_taken_for_its_output() {
    let stream = events(&[
        json!({"type": "message_start", "message": {"usage": {"input_tokens": 70, "output_tokens": 1}}}),
        json!({"type": "content_block_delta", "index": 0, "delta": {"text": "word ".repeat(60)}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}),
        json!({"type": "message_stop"}),
    ]);
    let rig = Rig::new(Gateway::builder().upstream(serving(move |_| (200, "text/event-stream", stream.clone())))).await;
    let (path, body) = call_of(Api::Anthropic, true);
    rig.post(path, body).await;
    assert_eq!((rig.gateway.spent().tokens, rig.exchanges()[0].usage.unwrap().completion_tokens), (170, None));
}

#[tokio::test]
async fn a_request_in_any_form_that_is_not_known_to_show_its_prompt_runs_alone() {
    let user = json!({"role": "user", "content": "hi"});
    let added = json!({"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_definition"}}]});
    let listed = json!({"type": "additional_tools", "role": "developer", "tools": [{"type": "web_search"}]});
    let tool = json!({"name": "a", "input_schema": {"type": "object"}});
    for (api, more, at_once) in [
        (
            Api::Anthropic,
            json!({"tools": [tool], "context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}),
            4,
        ),
        (
            Api::Gemini,
            json!({"tools": [{"functionDeclarations": [tool]}], "generationConfig": {"maxOutputTokens": 50}}),
            4,
        ),
        (Api::Anthropic, json!({"thread": {"type": "continue", "previous_message_id": "msg_0"}}), 1),
        (Api::Anthropic, json!({"messages": [user, added]}), 1),
        (Api::Anthropic, json!({"context_management": {"edits": [{"type": "compact_20260112"}]}}), 1),
        (Api::Responses, json!({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}), 1),
        (Api::Responses, json!({"input": [listed, user]}), 1),
        (Api::Responses, json!({"input": [{"id": "msg_0"}]}), 1),
        (Api::Chat, json!({"next_years_setting": "x"}), 1),
        (Api::Gemini, json!({"contents": [{"parts": [{"nextYearsPart": {}}]}]}), 1),
    ] {
        let (path, mut body) = call_of(api, false);
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        if api == Api::Anthropic {
            body["max_tokens"] = 50.into();
        }
        let server = replying(json!({}));
        let gateway =
            Gateway::builder().upstream(Arc::clone(&server)).budget(Budget::new().tokens(100_000)).build().unwrap();
        join_all((0..4).map(|_| gateway.post(path, &body))).await;
        assert_eq!((server.requests().len(), server.most_in_flight.load(Ordering::SeqCst)), (4, at_once), "{body}");
    }
}

#[tokio::test]
async fn a_budget_never_raises_a_cap() {
    for (api, name) in
        [(Api::Anthropic, "max_tokens"), (Api::Chat, "max_tokens"), (Api::Responses, "max_output_tokens")]
    {
        for cap in [0, 1, 15] {
            let (server, (path, mut body)) = (replying(json!({})), call_of(api, false));
            body[name] = cap.into();
            let rig =
                Rig::new(Gateway::builder().upstream(Arc::clone(&server)).budget(Budget::new().tokens(2000))).await;
            rig.post(path, &body).await;
            assert_eq!(server.requests(), [body]);
        }
    }
}

#[tokio::test]
async fn a_server_that_rejects_stream_options_is_asked_again_without_them_and_then_no_more() {
    let stream = events(&[json!({"choices": [{"delta": {"content": "hi"}, "finish_reason": "stop"}]})]);
    let sent = stream.clone();
    let server = serving(move |request| match request.get("stream_options") {
        Some(_) => (422, "application/json", r#"{"detail": "extra fields are forbidden"}"#.into()),
        None => (200, "text/event-stream", sent.clone()),
    });
    let rig = Rig::new(Gateway::builder().upstream(Arc::clone(&server))).await;
    let (path, mut body) = call_of(Api::Chat, true);
    for _ in 0..2 {
        assert_eq!(rig.post(path, &body).await.text, stream);
    }
    assert_eq!(server.requests()[1..], [body.clone(), body.clone()]);
    body["stream_options"] = json!({"include_usage": true});
    assert_eq!(rig.post(path, &body).await.status, 422, "the client's own request is its own business");
}

#[tokio::test]
async fn a_budget_binds_retries_and_forks_whatever_gateway_they_get() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let gateway =
        |budget| Gateway::builder().upstream(replying(chat_reply("x", 100, 10))).budget(budget).build().unwrap();
    // Makes up to this many calls, and says how many were served.
    let spend = async |run: Run, gateway: Gateway, calls, outcome| {
        let attempt = run.model(gateway.clone()).start().await.unwrap();
        let mut served = 0;
        for _ in 0..calls {
            served += u32::from(gateway.post(CHAT, &hi()).await.is_ok());
        }
        (served, attempt.finish(outcome).await.unwrap())
    };
    let policy = Policy::new().budget(ModelBudget::new().tokens(570));
    for (name, policy, own) in [("policy", policy, Budget::new()), ("gateway", Policy::new(), Budget::new().calls(5))] {
        let at = |step: &str| at(&format!("{name}-{step}"));
        let (run, unlimited) = (Run::builder(at("first")).policy(policy), || gateway(Budget::new()));
        let (_, first) = spend(run, gateway(own), 2, Outcome::Interrupted).await;
        let (_, second) = spend(Run::retry(&first, at("retry")).unwrap(), unlimited(), 2, Outcome::Interrupted).await;
        let fork = Run::fork(&second, at("fork")).unwrap();
        let (served, finished) = spend(fork, gateway(Budget::new().calls(99)), 9, Outcome::Failed).await;
        assert_eq!(served, 1, "{name}");

        let fork = |step| Run::fork(&finished, at(step)).unwrap();
        assert_eq!(spend(fork("afresh").policy(Policy::new()), unlimited(), 9, Outcome::Failed).await.0, 5, "{name}");
        let raised = fork("raised").narrow(|policy| policy.budget(ModelBudget::new().tokens(9999).calls(999)));
        assert!(matches!(raised.start().await, Err(Error::Refused { .. })));
    }
}

#[tokio::test]
async fn a_call_that_was_in_flight_when_the_host_died_is_charged_to_the_fork() {
    let (folder, provider) = (tempfile::tempdir().unwrap(), Provider::new().await);
    let at = |name: &str| folder.path().join(name);
    let gateway = Gateway::builder().upstream(provider.upstream()).budget(Budget::new().tokens(2500)).build().unwrap();
    let _attempt = Run::builder(at("live")).model(gateway.clone()).start().await.unwrap();
    let body = json!({"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "abc".repeat(2000)}]});
    tokio::select! {
        _ = gateway.post(CHAT, &body) => panic!("it was not sent"),
        // A copy is what a host leaves that dies now.
        _ = async {
            let _asked = provider.next().await;
            assert!(std::process::Command::new("cp").arg("-a").args([at("live"), at("dead")]).status().unwrap().success());
        } => {}
    }
    let gateway = Gateway::new(always("x"));
    let fork = Run::fork(&Run::recover(at("dead")).unwrap(), at("fork")).unwrap();
    let _fork = fork.model(gateway.clone()).start().await.unwrap();
    assert!(gateway.post(CHAT, &body).await.unwrap_err().to_string().contains("budget of 2500 tokens"));
    gateway.post(CHAT, &hi()).await.unwrap();
}
